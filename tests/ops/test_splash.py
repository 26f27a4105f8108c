"""Attention on a TPU: JAX's splash kernel, interpreted where there is none, and lowered for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import HAS_TPU, as_on_a_tpu, chosen, running
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import AxisType
from support import assert_close, both_passes, in_ci, in_float64, normal, quick_jit, wide

import ferrax as fx
from ferrax.graph.ir.jaxprs import equations, without_dead_code
from ferrax.kernels.tpu import attention as tpu
from ferrax.ops import dot_product_attention as attention
from ferrax.ops._attention_passes import passes
from ferrax.rules import KernelWarning, _self_test
from ferrax.rules.signatures import supply

pytestmark = pytest.mark.slow
plain = attention.rule.body
HALF = jnp.bfloat16


def draw(batch=(2,), queries=150, keys=None, heads=2, key_heads=1, features=8):
    """A cotangent, then q, k and v."""
    rows = (*batch, queries, heads, features)
    columns = (*batch, keys or queries, key_heads, features)
    return [normal(*s, seed=i, dtype=HALF) for i, s in enumerate([rows, rows, columns, columns])]


def with_splash(fn, *args):
    with running("splash"):
        assert chosen(fn, *args) == {"splash"}
        return wide(quick_jit(fn)(*args))


def assert_all_close(got, want):
    # The scaled queries, the weights, the output and the results are each rounded once.
    assert_close(got, want, dtype=HALF, terms=0.5)


def assert_matches(arrays, **options):
    got = with_splash(both_passes(attention, **options), *arrays)
    assert_all_close(got, in_float64(both_passes(plain, **options), *arrays))


def lengths(queries, keys):
    return {"query_seq_lengths": np.int32(queries), "key_value_seq_lengths": np.int32(keys)}


IDS = np.int32([np.arange(150) // 40, np.arange(150) % 3 - 1])
LEFT_PADDING = (np.arange(150) >= np.array([[0], [140]]))[:, None, None]
CALLS = {
    "plain": ({"queries": 128}, {}),
    "padded": ({"keys": 300}, {"scale": 0.7}),
    "causal and grouped": ({"heads": 4, "key_heads": 2}, {"is_causal": True}),
    "causal with more keys": ({"queries": 100, "keys": 300}, {"is_causal": True}),
    "causal with more queries": ({"queries": 300, "keys": 100}, {"is_causal": True}),
    "window over blocks": ({"batch": (), "queries": 1100}, {"local_window_size": (200, 0)}),
    "two-sided window": ({"queries": 100, "keys": 400}, {"local_window_size": (7, 60)}),
    "endless window": ({}, {"local_window_size": 2**40}),
    "segments": ({}, {"segment_ids": IDS}),
    "extreme ids": ({}, {"segment_ids": np.int32([-(2**31), 2**31 - 1, 0, 1])[IDS]}),
    "lengths": ({"batch": (4,)}, lengths([150, 0, 30, 20], [20, 40, 0, 150])),
    "left padding": ({}, {"mask": LEFT_PADDING, "is_causal": True}),
    "padding and segments": ({}, {"mask": LEFT_PADDING, "segment_ids": IDS}),
    "window past the lengths": ({}, {"local_window_size": (9, 0), **lengths([150, 9], [20, 150])}),
    "mask value": ({}, {"mask": LEFT_PADDING, "is_causal": True, "mask_value": -1e9}),
    "lowest mask value": ({}, {"is_causal": True, "mask_value": float(jnp.finfo(HALF).min)}),
    "soft cap": ({}, {"softcap": 1.5, "scale": 0.7, "is_causal": True}),
    "soft cap and padding": ({}, {"softcap": 1.5, "mask": LEFT_PADDING, "mask_value": -1e9}),
    "two batch axes": ({"batch": (2, 3)}, {"mask": normal(3, 1, 1, 150) > 0}),
}
ALWAYS = ("causal and grouped", "window over blocks", "padding and segments", "mask value")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in ALWAYS)) for n in CALLS]
)
def test_agrees_with_the_declared_body(name):
    sizes, options = CALLS[name]
    assert_matches(draw(**sizes), **options)


@pytest.mark.exhaustive
@settings(max_examples=15)
@given(
    queries=st.integers(2, 270),
    more_keys=st.sampled_from([0, 0, 1, 140]),
    is_causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(1, 200), st.integers(0, 200)),
    masks=st.sets(st.sampled_from(["mask", "segment_ids", "query_seq_lengths"])),
)
def test_any_small_call(queries, more_keys, is_causal, window, masks):
    keys = queries + more_keys * ("segment_ids" not in masks)
    options = {
        "mask": (normal(2, 1, 1, keys) > -0.5) | (np.arange(keys) < 2),
        "segment_ids": np.int32([np.arange(queries) // 50] * 2),
        "query_seq_lengths": np.int32([queries, queries // 2]),
    }
    options = {name: options[name] for name in masks}
    arrays = draw(queries=queries, keys=keys)
    assert_matches(arrays, is_causal=is_causal, local_window_size=window, **options)


@pytest.mark.parametrize(
    "options",
    [pytest.param(lengths([3, 3], [4, 4]), marks=in_ci(2)), {"mask": np.arange(7) < 4}],
    ids=["lengths", "mask"],
)
def test_padding_contributes_nothing_whatever_it_holds(options):
    g, q, k, v = draw(queries=5, keys=7)
    want = in_float64(both_passes(plain), g[:, :3], q[:, :3], k[:, :4], v[:, :4])
    q[:, 3], q[:, 4], g[:, 3:] = np.nan, np.inf, 0
    k[:, 4], k[:, 5], k[:, 6] = np.nan, -np.inf, 3e38
    v[:, 4], v[:, 5], v[:, 6] = np.inf, np.nan, 3e38
    got = with_splash(both_passes(attention, **options), g, q, k, v)
    assert_all_close([x[:, : y.shape[1]] for x, y in zip(got, want, strict=True)], want)
    assert all((x[:, y.shape[1] :] == 0).all() for x, y in zip(got[1:], want[1:], strict=True))


@pytest.mark.exhaustive
def test_a_query_whose_scores_are_below_those_of_masked_keys_gets_nan():
    g, q, k, v = draw(batch=(), queries=4)
    q[0, 0, 0], k[0, 0, 0] = 1e19, -3e19
    y, dq, _, _ = with_splash(both_passes(attention, is_causal=True, scale=1.0), g, q, k, v)
    assert np.isnan([y[0, 0], dq[0, 0]]).all()
    assert np.isfinite(y[1:]).all()


def on_a_mesh(kind):
    """Both passes over examples and heads, and a context and a sharding for their arrays."""
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))
    spec, run = jax.P("data", None, "model"), both_passes(attention, is_causal=True)
    if kind.endswith("shard_map"):
        spec = jax.P("data") if kind == "partial shard_map" else spec
        manual = {"axis_names": set(jax.tree.leaves(tuple(spec))), "check_vma": False}
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, **manual)
    return run, jax.set_mesh(None if kind == "inputs" else mesh), jax.NamedSharding(mesh, spec)


MESHES = ["auto", "inputs", "explicit", "shard_map", "partial shard_map"]


@pytest.mark.skipif(HAS_TPU, reason="it needs four devices that interpret the kernel")
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.exhaustive] * (k != "auto")) for k in MESHES]
)
def test_a_mesh_over_examples_and_heads(kind):
    arrays = draw(queries=9, heads=4, key_heads=2)
    run, context, sharding = on_a_mesh(kind)
    with context, running("splash"):
        sharded = jax.device_put(arrays, sharding)
        assert chosen(run, *sharded) == {"splash"}
        compiled = quick_jit(run).lower(*sharded).compile()
        got = compiled(*sharded)
    assert "all-gather" not in compiled.as_text()
    assert_all_close(got, in_float64(both_passes(plain, is_causal=True), *arrays))


def lowered(fn, *args, **options):
    with fx.target("v6e"):
        traced = jax.jit(fn, **options).trace(*args)
    return traced.lower(lowering_platforms=("tpu",)).as_text(debug_info=True)


def long(dtype=HALF, sharding=None, length=1100, features=128):
    q, k = (
        jax.ShapeDtypeStruct((2, length, n, features), dtype, sharding=sharding) for n in (4, 2)
    )
    return q, q, k, k


@pytest.mark.parametrize("kind", MESHES)
def test_it_is_lowered_on_a_mesh(kind):
    run, context, sharding = on_a_mesh(kind)
    with context:
        assert "tpu_custom_call" in lowered(run, *long(sharding=sharding))


def test_a_program_that_is_spread_without_a_known_mesh_gets_portable_code():
    _, context, sharding = on_a_mesh("inputs")
    with context:
        text = lowered(both_passes(attention), *long(), out_shardings=sharding)
    assert "tpu_custom_call" not in text


def test_it_is_lowered_with_64_bit_numbers_and_the_highest_precision():
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        assert "tpu_custom_call" in lowered(both_passes(attention, is_causal=True), *long())


@pytest.mark.exhaustive
def test_it_is_lowered_with_a_soft_cap():
    assert "tpu_custom_call" in lowered(both_passes(attention, softcap=50.0), *long())


@pytest.mark.exhaustive
def test_the_self_test_notices_a_kernel_that_ignores_a_wide_cap(monkeypatch):
    def choice(**forced):
        monkeypatch.setattr(_self_test, "_faults", {})
        monkeypatch.setattr(_self_test, "_warned", set())
        jax.clear_caches()
        with as_on_a_tpu(self_test=True), monkeypatch.context() as patch:
            make = splash_attention.make_splash_mha_single_device
            patch.setattr(
                splash_attention,
                "make_splash_mha_single_device",
                lambda *args, **options: make(*args, **options | forced),
            )
            return chosen(functools.partial(attention, softcap=50.0), *long()[1:])

    assert choice() == {"splash"}
    with pytest.warns(KernelWarning, match="splash"):
        assert choice(attn_logits_soft_cap=None) == {"portable"}
    jax.clear_caches()


def test_the_backward_pass_does_not_repeat_the_forward_one():
    arguments = {name: p.default for name, p in attention.rule.signature.parameters.items()}
    both = passes(tpu.forward, tpu.backward)

    def run(g, q, k, v):
        y, saved = supply(both["forward"], arguments | {"q": q, "k": k, "v": v})
        return y, supply(both["backward"], arguments | {"g": g, "saved": saved})

    live = equations(without_dead_code(jax.make_jaxpr(run)(*long())))
    names = [str(e.params["name"]) for e in live if e.primitive.name == "pallas_call"]
    assert sorted(name.split("_")[2] for name in names) == ["dkv", "dq", "fwd"]


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"dtype": np.float32}, {}, "bfloat16, not float32"),
        ({"length": 1000}, {}, "at least 1024"),
        ({"features": 512}, {}, "not 512"),
        ({}, {"mask": np.tri(1100, dtype=bool)}, "one entry a key"),
        ({}, {"bias": np.zeros(1100, HALF)}, "no bias"),
        ({}, {"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2])}, "no dropout"),
    ],
)
def test_other_calls_fall_back_and_say_why(sizes, options, reason):
    text = lowered(functools.partial(attention, **options), *long(**sizes)[1:])
    assert "tpu_custom_call" not in text
    assert reason in text.partition("implementation=portable[splash: ")[2].partition("]")[0]


def test_a_shard_map_that_checks_its_types_gets_portable_code():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    run = jax.shard_map(attention, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert "check_vma" in lowered(run, *long()[1:]).partition("portable[splash: ")[2][:200]
