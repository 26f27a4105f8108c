"""A kernel proves itself at its first use, with stand-ins that raise, give NaN or are a bit off."""

import contextlib
import functools
import importlib
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu, as_on_a_tpu, chosen, strict_attention
from jax.experimental import pallas
from jax.experimental.pallas.tpu import force_tpu_interpret_mode
from jax.sharding import AxisType
from support import assert_close, both_passes, in_ci, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.kernels.tpu.attention import _Splash
from ferrax.ops import dot_product_attention as attention
from ferrax.rules import Implementation, KernelWarning, _self_test

pytestmark = pytest.mark.slow
X = normal(3, 5)
HALF = jnp.bfloat16


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(_self_test, "_faults", {})
    monkeypatch.setattr(_self_test, "_warned", set())
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def on_host(fn, x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda x: fn(x).astype(x.dtype), like, x, vmap_method="expand_dims")


def wave(value=np.sin, slope=np.cos, **fields):
    """A user's op whose kernel computes its value and its slope with these functions."""
    kernel = Implementation(
        "host",
        platform="cpu",
        forward=lambda x: (on_host(value, x), x),
        backward=lambda g, saved: {"x": g * on_host(slope, saved)},
        **fields,
    )

    @fx.rule(grads={"x": lambda g, x: g * jnp.cos(x)}, implementations=[kernel])
    def wave(x):
        return jnp.sin(x)

    return wave


def broken(x):
    raise RuntimeError("no kernel image")


def assert_right(op, x=X, run=lambda f: f):
    assert_close(run(both_passes(op))(np.ones_like(x), x), (np.sin(x), np.cos(x)))


FAULTS = {
    "raises": ({"slope": broken}, "Error"),
    "NaN": ({"value": lambda x: np.where(x > 1, np.nan, np.sin(x))}, "output is not finite"),
    "off": ({"slope": lambda x: 1.001 * np.cos(x)}, "gradient of x is off by 0.001,"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_warns_once_and_gives_way(fault):
    functions, message = FAULTS[fault]
    op = wave(**functions)
    with pytest.warns(KernelWarning, match=f"wave does not use 'host' .*{message}"):
        assert_right(op)
    assert_right(op, X[0])  # a second warning would be an error
    with fx.implementation("host"):
        (use,) = fx.explain(op, X).implementations
    assert use.name == "portable"
    assert use.reason.startswith("host: it failed its self-test")


def test_a_right_kernel_is_tested_once_for_each_kind_of_call():
    seen = []
    op = wave(lambda x: seen.append(x.shape) or np.sin(x), samples=[{"x": (7,)}])
    for x in (X, X[0], X[:2]):
        assert chosen(op, x) == {"host"}
    assert seen == [(7,)]
    with jax.enable_x64(True):
        assert chosen(op, X.astype(np.float64)) == {"host"}
    assert seen == [(7,), (7,)]


@pytest.mark.parametrize(
    "setting",
    [
        jax.ensure_compile_time_eval,
        functools.partial(jax.enable_x64, True),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
    ids=["constants", "x64", "promotion"],
)
def test_a_verdict_holds_only_for_the_settings_that_it_was_reached_under(setting):
    def kernel(x, y):
        assert jnp.arange(1).dtype == np.int32
        y[...] = jnp.sin(x[...]) + pallas.program_id(0)

    def forward(x):
        return pallas.pallas_call(kernel, jax.typeof(x), grid=1, interpret=True)(x), x

    op = with_kernel(jnp.sin, forward)
    with pytest.warns(KernelWarning), setting():
        assert_close(op(X), np.sin(X))
    assert chosen(op, X) == {"own"}
    with setting():
        assert_close(op(X[0]), np.sin(X[0]))


def under_a_mesh(f):
    mesh = jax.make_mesh((3,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:3])

    def run(*args):
        with jax.set_mesh(mesh):
            return jax.jit(jax.shard_map(f, in_specs=jax.P("rows"), out_specs=jax.P("rows")))(*args)

    return run


def with_strict_settings(f):
    def run(*args):
        with jax.checking_leaks(), jax.debug_nans(True), jax.disable_jit():
            return f(*args)

    return run


@pytest.mark.parametrize(
    "run",
    [
        lambda f: jax.jit(lambda *xs: jax.lax.map(lambda xs: jax.checkpoint(f)(*xs), xs)),
        jax.vmap,
        under_a_mesh,
        with_strict_settings,
    ],
    ids=["scan", "vmap", "mesh", "settings"],
)
def test_it_runs_from_inside_a_trace(run):
    with pytest.warns(KernelWarning, match="off by"):
        assert_right(wave(slope=lambda x: 1.001 * np.cos(x)), run=run)


@pytest.mark.exhaustive
def test_a_kernel_leaks_no_tracer():
    with jax.checking_leaks():
        assert_right(wave(self_test=False), run=jax.jit)


def test_a_kernel_may_import_the_module_that_is_calling_it(tmp_path, monkeypatch):
    def forward(x):
        importlib.import_module("calls_an_op")
        return jnp.sin(x), x

    monkeypatch.setattr(sys, "op", with_kernel(jnp.sin, forward), raising=False)
    (tmp_path / "calls_an_op.py").write_text("import sys\ny = sys.op(1.0)")
    monkeypatch.syspath_prepend(tmp_path)
    importer = threading.Thread(target=__import__, args=["calls_an_op"], daemon=True)
    importer.start()
    importer.join(120)  # only so that a deadlock fails
    assert_close(sys.modules.pop("calls_an_op").y, np.sin(np.float32(1)))


def with_kernel(value, forward):
    kernel = Implementation(
        "own", platform="cpu", forward=forward, backward=lambda g, saved: {"x": g * jnp.cos(saved)}
    )
    declare = fx.rule(grads={"x": lambda g, x: g * jnp.cos(x)}, implementations=[kernel])
    return declare(lambda x: value(x))


def test_it_runs_with_the_callers_settings():
    def kernel(x, y):
        y[...] = jnp.sin(x[...])

    op = with_kernel(jnp.sin, lambda x: (pallas.pallas_call(kernel, jax.typeof(x))(x), x))
    with force_tpu_interpret_mode():
        assert_close(op(X), np.sin(X))


def declared(body, kernel=None, samples=()):
    """An op of `x`, `w` and `key`, and a kernel for it, which JAX both differentiates."""

    def passes(fn):
        def forward(x, w, key, c):
            return fn(x, w, key, c), (x, w, key)

        def backward(g, saved, c):
            grads = jax.vjp(lambda x, w: fn(x, w, saved[2], c), *saved[:2])[1](g)
            return dict(zip("xw", grads, strict=True))

        return {"forward": forward, "backward": backward}

    own = Implementation("own", platform="cpu", samples=samples, **passes(kernel or body))

    @fx.rule(grads=["x", "w"], discrete=["key"], widen=False, implementations=[own], **passes(body))
    def op(x, w=None, key=None, c=1):
        return body(x, w, key, c)

    return op


def shifted(x, w, key, c):
    return jnp.sin(c * x if w is None else x + w), jnp.argmax(x)


def only_in_float32(x, *rest):
    return shifted(x if x.dtype == np.float32 else -x, *rest)


WRONG_FOR = {
    "an option": (lambda x, w, key, c: shifted(x, w, key, 1), {"c": 2}),
    "an optional array": (lambda x, w, key, c: shifted(x, None, key, c), {"w": X}),
    "a dtype": (only_in_float32, {"x": X.astype(HALF)}),
    "integers": (lambda *args: (shifted(*args)[0], jnp.argmin(args[0])), {}),
}


@pytest.mark.parametrize("name", WRONG_FOR)
def test_a_sample_is_made_like_the_call(name):
    kernel, arguments = WRONG_FOR[name]
    op = declared(shifted, kernel, samples=[{"x": [0.5, 2.0]}])
    with pytest.warns(KernelWarning, match="its output . is off by"):
        op(**{"x": X} | arguments)


def test_a_call_that_cannot_be_tested_does_not_excuse_later_ones():
    op = wave(np.cos)
    for shape in [(0,), (2**23,)]:
        jax.eval_shape(op, jax.ShapeDtypeStruct(shape, np.float32))
    with pytest.warns(KernelWarning):
        assert_right(op)


def test_ill_conditioned_results_are_no_fault_of_the_kernel():
    sharp = declared(lambda x, w, *_: jax.nn.softmax(x @ w.T) @ w)
    assert chosen(sharp, *[normal(8, 128, dtype=HALF)] * 2) == {"own"}
    flat_in_w = declared(
        lambda x, w, *_: jax.nn.softmax(x + w), lambda x, w, *_: jnp.exp(jax.nn.log_softmax(x + w))
    )
    assert chosen(flat_in_w, normal(32, 128), normal(32, 1)) == {"own"}


def test_a_sample_may_hold_a_random_key():
    key = jax.random.key(0)
    op = declared(
        lambda x, w, key, c: x * jax.random.uniform(key, x.shape), samples=[{"x": (4,), "key": key}]
    )
    assert chosen(lambda x: op(x, key=key), X) == {"own"}
    assert list(_self_test._faults.values()) == [None]


def test_the_checker_examines_the_kernel_and_not_its_fallback():
    op = wave(slope=lambda x: 1.01 * np.cos(x))
    with pytest.warns(KernelWarning):
        assert_right(op)
    assert fx.check(op, X, quick=True).verdict == "wrong"


def test_a_kernel_for_an_absent_target_is_not_tested():
    kernel = Implementation("fails", platform="cuda", forward=broken, backward=lambda g: g)
    op = fx.rule(grads={"x": lambda g: g}, implementations=[kernel])(lambda x: x)
    with fx.target("t4"), pytest.raises(RuntimeError, match="no kernel image"):
        op(X)


@pytest.mark.parametrize("where", [(0, 0), (-1, -1)])
def test_one_wrong_element_among_many_is_found(where):
    want = normal(300, 300)
    got = want.astype(HALF)
    assert _self_test.difference({"y": got}, {"y": want}, 0) is None
    got[where] += 0.5
    assert "y is off by" in _self_test.difference({"y": got}, {"y": want}, 0)


def with_a_fault(kernel, backward):
    """An attention kernel whose gradient of the keys is changed."""

    @jax.custom_vjp
    def key(k):
        return k

    key.defvjp(lambda k: (k, None), lambda _, dk: (backward(dk),))
    return lambda q, k, v, **options: kernel(q, key(k), v, **options)


def refused_when_compiled(dk):
    return jax.ffi.ffi_call("no_such_kernel", dk, vmap_method="sequential")(dk)


KERNEL_FAULTS = {
    "raises": (refused_when_compiled, "no_such_kernel"),
    "NaN": (lambda dk: dk.at[-1, 1, 1, 0].set(jnp.nan), "gradient of k is not finite"),
    "off": (lambda dk: (dk.astype(np.float32) * 1.015).astype(dk.dtype), "k is off by 0.01"),
}


@contextlib.contextmanager
def library(name, backward, monkeypatch):
    if name == "cudnn":
        stand_in = with_a_fault(strict_attention, backward=backward)
        stand_in.__name__ = f"fault {id(backward)}"
        context = as_on_a_gpu(stand_in, self_test=True)
    else:
        kernel = _Splash.kernel

        def stand_in(self, *args, **masks):
            return with_a_fault(functools.partial(kernel, self), backward=backward)(*args, **masks)

        jax.clear_caches()
        monkeypatch.setattr(_Splash, "kernel", stand_in)
        context = as_on_a_tpu(self_test=True)
    with context, fx.implementation(name):
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(("cudnn", fault) for fault in KERNEL_FAULTS),
        *(pytest.param("splash", fault, marks=in_ci(3)) for fault in KERNEL_FAULTS),
    ],
)
def test_attention_survives_a_faulty_library(name, fault, monkeypatch):
    backward, message = KERNEL_FAULTS[fault]
    arrays = [normal(1, 6, 2, 8, seed=i, dtype=HALF) for i in range(4)]
    run = both_passes(attention, is_causal=True)
    with library(name, backward, monkeypatch), pytest.warns(KernelWarning, match=message):
        got = quick_jit(run)(*arrays)
    want = in_float64(both_passes(attention.rule.body, is_causal=True), *arrays)
    assert_close(got, want, dtype=HALF, terms=0.5)


def shapes(queries=1100, keys=None, heads=8, key_heads=2, features=64, dtype=HALF):
    rows, columns = (3, queries, heads, features), (3, keys or queries, key_heads, features)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in (rows, columns, columns)]


IDS = np.zeros((3, 1100), np.int32)
KINDS = {
    "packed": ({"features": 128}, {"is_causal": True, "segment_ids": IDS}),
    "plain": ({"queries": 1024, "key_heads": 8}, {}),
    "window": ({"queries": 2048, "key_heads": 1}, {"local_window_size": (500, 0)}),
    "two-sided": ({"keys": 1301}, {"local_window_size": 500}),
    "more queries": ({"keys": 1024, "features": 256}, {"is_causal": True}),
    "key mask": ({}, {"mask": IDS[:, None, None] == 0, "is_causal": True, "mask_value": -1e9}),
    "lengths": ({}, dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths"], IDS[:, 0])),
    "narrow heads": ({"features": 8}, {"is_causal": True}),
}
FOR_CUDNN = {
    "float16": ({"dtype": np.float16}, {"mask": np.ones((1, 8, 1100, 1100), bool)}),
    "offset": ({"queries": 100, "keys": 1100}, {"is_causal": True, "query_offset": 7}),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=[pytest.mark.exhaustive] * (kind != "packed"))
        for name, kinds in {"cudnn": KINDS | FOR_CUDNN, "splash": KINDS}.items()
        for kind in kinds
    ],
)
def test_a_right_library_passes_for_each_kind_of_call(name, kind):
    sizes, options = (KINDS | FOR_CUDNN)[kind]
    with (as_on_a_gpu if name == "cudnn" else as_on_a_tpu)(self_test=True):
        assert chosen(functools.partial(attention, **options), *shapes(**sizes)) == {name}
    assert list(_self_test._faults.values()) == [None]


@pytest.mark.exhaustive
def test_a_length_that_is_padded_is_tested_with_padding():
    def ignores_lengths(*args, query_seq_lengths=None, key_value_seq_lengths=None, **options):
        return strict_attention(*args, **options)

    with as_on_a_gpu(ignores_lengths, self_test=True), pytest.warns(KernelWarning, match="off by"):
        assert chosen(attention, *shapes(192, features=8)) == {"portable"}


def test_other_lengths_and_batches_of_one_kind_are_not_tested_again(monkeypatch):
    monkeypatch.setattr(_self_test, "_fault", lambda *args: None)
    with as_on_a_gpu(self_test=True):
        for length in (40, 200, 3000):
            assert chosen(functools.partial(attention, scale=length), *shapes(length)) == {"cudnn"}
    assert len(_self_test._faults) == 1
