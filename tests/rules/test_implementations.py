"""How an op chooses among implementations, shown on ops that a user might declare."""

import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import chosen
from support import assert_close, normal

import ferrax as fx
from ferrax.rules import Implementation
from ferrax.rules.selection import BUILT_IN_NAMES

X = normal(4)


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def on_host(fn, x):
    """Like a library kernel, a callback can be neither differentiated nor exported."""
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(fn, like, x, vmap_method="expand_dims")


def declared(*implementations):
    @fx.rule(grads={"x": lambda g, x: g * jnp.cos(x)}, implementations=implementations)
    def wave(x):
        return jnp.sin(x)

    return wave


def kernel(name="host", *, platform="cpu", gain=1, **fields):
    """With a gain other than 1 it is wrong, which shows where it ran."""
    return Implementation(
        name,
        platform=platform,
        forward=lambda x: (gain * on_host(np.sin, x), on_host(np.cos, x)),
        backward=lambda g, saved: {"x": gain * on_host(np.copy, g * saved)},
        self_test=False,
        **fields,
    )


def gain_of(op, x=X):
    """By how much the output and the gradient exceed the true ones, which must be alike."""
    y, pullback = jax.vjp(op, x)
    gain = round(float(y.ravel()[0] / np.sin(x.ravel()[0])))
    assert_close((y, *pullback(np.ones_like(x))), (gain * np.sin(x), gain * np.cos(x)))
    return gain


@pytest.mark.slow
def test_the_first_implementation_that_suits_the_device_and_the_call_runs():
    op = declared(
        kernel("elsewhere", platform="tpu", gain=2),
        kernel("even", gain=3, why_unsupported=lambda x: "odd" if x.size % 2 else None),
        kernel("long", gain=4, why_slower=lambda x: "short" if x.size < 3 else None),
    )
    assert [gain_of(op, X[:n]) for n in (4, 3, 1)] == [3, 4, 1]
    uses = fx.explain(lambda x: (op(x), op(x[:1]), op(x[1:2])), X).implementations
    assert set(uses) == {("wave", "even", "", 1), ("wave", "portable", "even: odd; long: short", 2)}
    with fx.implementation("long"):  # by name it runs where it is slower
        assert gain_of(op, X[:1]) == 4
    with fx.implementation("even"):  # but never where it cannot
        assert gain_of(op, X[:1]) == 1


def test_a_compiled_function_follows_the_context_and_returns_to_its_old_trace():
    op, traces = declared(kernel(gain=2)), []

    @jax.jit
    def compiled(x):
        traces.append(x)
        return op(x)

    assert gain_of(compiled) == 2
    for context in (fx.implementation("portable"), fx.target("h100")):
        with context:
            assert gain_of(compiled) == 1
    with pytest.raises(KeyError), fx.implementation("portable"):
        raise KeyError
    assert gain_of(compiled) == 2
    assert len(traces) == 3


def test_a_backward_pass_matches_its_forward_pass_after_the_context_has_ended():
    op = declared(kernel(gain=2))
    with fx.implementation("portable"):
        _, pullback = jax.vjp(op, X)
    assert_close(pullback(np.ones_like(X)), [np.cos(X)])


def test_a_kernel_for_the_target_gives_way_to_portable_code_on_this_machine():
    seen = []
    op = declared(
        kernel(platform="cuda", gain=2, why_unsupported=lambda device: seen.append(device))
    )
    with fx.target("T4"):
        assert chosen(op, X) == {"host"}
        assert gain_of(op) == 1
    assert {device.compute_capability for device in seen} == {(7, 5)}


@pytest.mark.slow
def test_higher_derivatives_and_forward_mode_need_nothing_of_a_kernel():
    op = declared(kernel())
    assert_close(jax.hessian(lambda x: (op(x) ** 2).sum())(X), np.diag(2 * np.cos(2 * X)))
    assert_close(jax.grad(jax.grad(jax.grad(op)))(X[0]), -np.cos(X[0]))
    assert_close(jax.jacfwd(fx.forward_mode(op))(X), np.diag(np.cos(X)))


def test_a_kernel_runs_under_vmap_scan_and_checkpoint():
    op = declared(kernel(gain=2))
    assert gain_of(jax.vmap(op)) == 2
    assert gain_of(lambda x: jax.lax.map(jax.checkpoint(op), x)) == 2


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]])
def test_an_export_holds_no_kernel(platforms):
    op = declared(kernel(gain=2))
    step = jax.jit(jax.value_and_grad(lambda x: op(x).sum()))
    exported = jax.export.export(step, platforms=platforms)(X)
    assert_close(exported.call(X), (np.sin(X).sum(), np.cos(X)), terms=4)


@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (2, "wrong")])
@pytest.mark.slow
def test_the_checker_judges_the_implementation_that_runs(gain, verdict):
    faster = Implementation(
        "faster",
        platform="cpu",
        forward=lambda x: (jnp.sin(x), x),
        backward=lambda g, saved: {"x": gain * g * jnp.cos(saved)},
        plain_jax=True,
    )
    assert fx.check(declared(faster), X).verdict == verdict


def implementation(**changes):
    passes = {"forward": lambda x: (jnp.sin(x), x), "backward": lambda g: {"x": g}}
    return Implementation(
        **{"name": "mine", "platform": "cpu", **passes, **changes}, self_test=False
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: implementation(name="portable"), "cannot be named"),
        (lambda: implementation(platform="gpu"), "cpu, cuda, rocm, tpu"),
        (lambda: declared(implementation(), implementation()), "one name"),
        (lambda: declared(jnp.sin), "list of ferrax.rules.Implementation"),
        (lambda: declared(implementation(forward=lambda z: z)), "names 'z'"),
        (lambda: declared(implementation(backward=lambda x: x)), "read it from `saved`"),
        (lambda: declared(implementation(why_slower=lambda: False))(X), "a reason in words"),
        (lambda: declared(implementation(forward=lambda x: (x[1:], x)))(X), r"returns.*\[3\]"),
        (lambda: fx.implementation("cudn").__enter__(), "names are: .*cudnn"),
        (lambda: fx.target("h1000").__enter__(), "one of: h100"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_target_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with fx.target("a100-40gb"), pytest.raises(ImportError, match=r'pip install "\.\[target\]"'):
        fx.explain(jnp.sin, X)


@pytest.mark.parametrize("plain_jax", [True, False])
def test_an_op_that_sums_over_an_axis_of_vmap_has_its_gradient(plain_jax):
    def total(x):
        return jax.lax.psum(x, "rows")

    passes = {
        "forward": lambda x: (x * total(x), x),
        "backward": lambda g, saved: {"x": g * total(saved) + total(g * saved)},
    }
    other = Implementation("host", platform="cpu", plain_jax=plain_jax, **passes)

    @fx.rule(grads=["x"], **passes, implementations=[other])
    def energy(x):
        return x * total(x)

    def loss(op):
        return lambda x: jnp.sum(X * jax.vmap(op, axis_name="rows")(x))

    assert_close(jax.grad(loss(energy))(X), jax.grad(loss(energy.rule.body))(X), terms=4)


@pytest.mark.sampled
@pytest.mark.parametrize("fault", [lambda y: 0 * y, lambda y: y + 5, lambda y: jnp.nan * y])
def test_the_checker_compares_the_value_of_an_implementation_with_the_body(fault):
    faulty = Implementation(
        "host",
        platform="cpu",
        forward=lambda x: (fault(jnp.sin(x)), x),
        backward=lambda g, saved: {"x": g * jnp.cos(saved)},
    )
    op = declared(faulty)
    for fn in (op, lambda x: op(x) + x):
        (finding,) = (f for f in fx.check(fn, X, quick=True).findings if f.verdict == "wrong")
        assert finding.message == "the forward rule gives another value than the function"


def test_the_checker_says_when_the_selected_implementation_did_not_run():
    op = declared(kernel("elsewhere", platform="tpu", gain=2))
    with fx.implementation("elsewhere"):
        (warning,) = fx.check(op, X, quick=True).warnings
    assert warning.endswith("tested in place of elsewhere: it is for tpu, not cpu")


def test_mistakes_in_an_implementation_name_it():
    with pytest.raises(TypeError, match="why_slower= of 'host' must be a function, not 'no'"):
        kernel(why_slower="no")
    forgetful = implementation(name="host", forward=lambda x: x)
    with pytest.raises(TypeError, match=r"'host'\): forward= must return \(output, saved"):
        declared(forgetful)(X[:2])


def test_a_pullback_inside_vmap_over_a_numpy_constant():
    for op in (declared(), declared(kernel())):
        slopes = jax.jit(lambda op=op: jax.vmap(lambda x: jax.vjp(op, x)[1](x)[0])(X))()
        assert_close(slopes, X * np.cos(X))


def test_the_built_in_names_are_those_that_the_ops_declare():
    importlib.import_module("ferrax.losses")  # which imports the ops too
    ops = fx.rules.registry("ferrax").values()
    names = {each.name for op in ops for each in op.rule.implementations}
    assert {"portable", *names} == BUILT_IN_NAMES


def test_a_name_can_be_selected_before_any_op_is_imported():
    program = "import ferrax as fx\nwith fx.implementation('cudnn'), fx.implementation('cudn'): ..."
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (
        "'cudn'. The names are: cpu, cpu_features_first, cudnn, gpu, portable, splash."
        in result.stderr
    )
