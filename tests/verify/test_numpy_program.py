"""Small float64 programs run in NumPy, and must give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import ferrax as fx
from ferrax.graph.ir.jaxprs import equations
from ferrax.verify.numerics import _float64, _numpy_primitives
from ferrax.verify.numerics._float64 import BoundedInterpreter, Float64Interpreter, Program
from ferrax.verify.numerics._numpy_program import NumpyProgram

EDGES = np.array([0, 0.5, -0.75, 1, -1, 2, -3, 40, -720, 720, 1e-200, np.inf, -np.inf, np.nan])
X = np.random.default_rng(0).normal(size=(2, 3, 4))
INTEGERS = np.array([0, 1, -1, 5, -77, 31, 32, 2**31 - 1], np.int32)


def assert_same_as_xla(fn, *args):
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(fn)(*args)
        got, want = NumpyProgram(jaxpr)(*args), jax.tree.leaves(jax.jit(fn)(*args))
    for ours, theirs in zip(got, want, strict=True):
        rtol = 1e-13 if theirs.dtype == np.float64 else 0
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol, strict=True)
    return jaxpr


BINARY = "add sub mul max min eq ne lt le gt ge div rem pow atan2 and or xor shift_left".split()  # noqa: SIM905
BITWISE = {"and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"}
ELEMENTWISE = {*_numpy_primitives._FOR_ANY_DTYPE, *_numpy_primitives._FOR_FLOATS, *BITWISE}


@pytest.mark.parametrize("name", sorted(ELEMENTWISE - {"add_any", "clamp", "one_minus_square"}))
def test_elementwise_primitives_at_the_edges(name):
    x = INTEGERS if name in BITWISE else EDGES
    args = np.meshgrid(x, x) if name in BINARY or "shift" in name else [x]
    fn = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}")
    (equation,) = equations(assert_same_as_xla(fn, *args))
    assert _numpy_primitives.numpy_function(equation)


def scanned(x, **options):
    return lax.scan(lambda c, row: (c * 0.5 + row, c * row), x[0], x, **options)


def with_keys(x):
    keys = jax.random.split(jax.random.key(0), 2)
    return lax.scan(lambda _, key: (0, x * jax.random.bernoulli(key)), 0, keys)[1]


CASES = {
    "clamp": lambda x: lax.clamp(-0.5, x, x * x),
    "powers": lambda x: (x**3, x**-2, jnp.arccos(jnp.tanh(x) / 2)),
    "shapes": lambda x: (x.T.reshape(-1, 2)[::2, ::-1], x[:1].squeeze(0), lax.rev(x, [0, 2])),
    "transposing reshape": lambda x: lax.reshape(x, (24,), (2, 0, 1)),
    "joins": lambda x: (jnp.stack([x, -x], 1), jnp.concatenate([x, x], 2), jnp.split(x, [1], 2)),
    "broadcasts": lambda x: x[:, :1] * lax.broadcasted_iota(x.dtype, (2, 5, 4), 1),
    "pads": lambda x: [lax.pad(x, 7.0, [(1, 2, 0), (0, 1, 2), (k, 0, 1)]) for k in (0, -1)],
    "windows": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (1, 9, 1), (1, 2, 2)), (5, 0, 3)
    ),
    "window of a scalar": lambda x: lax.dynamic_update_slice(x.sum(), x.prod(), ()),
    "products": lambda x: (jnp.einsum("abc,adc->adb", x, x), jnp.einsum("abc,abd->dc", x, x)),
    "reductions": lambda x: (x.sum((0, 2)), x.prod(1), x.max(), x.min(0), (x > 0).all(0)),
    "no elements": lambda x: (x[:0].sum(0), jnp.max(x[:0], 0, initial=1.0), x[..., :0] @ x[0, :0]),
    "casts": lambda x: ((1e12 * x).astype(np.int32), (1e-38 * x).astype(np.float32)),
    "bits": lambda x: lax.bitcast_convert_type(x, np.uint64) & np.uint64(255),
    "indexing": lambda x: (x[jnp.array([1, 1])], x.at[jnp.array([1, 1])].add(x), x.at[:, 0].max(0)),
    "scan": scanned,
    "reversed scan": lambda x: scanned(x, reverse=True),
    "long scan": lambda x: scanned(x.ravel()),
    "while": lambda x: lax.while_loop(lambda y: y.max() < 50, lambda y: 2 * y, x),
    "switch": lambda x: [lax.switch((x.max() > k) + 1, [jnp.sin, jnp.log, abs], x) for k in (0, 9)],
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "keys": with_keys,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_programs(name):
    assert_same_as_xla(CASES[name], X)


def test_a_primitive_is_not_known_by_its_name():
    impostor = Primitive("sin")
    impostor.def_abstract_eval(lambda x: x)
    mlir.register_lowering(impostor, mlir.lower_fun(jnp.cos, multiple_results=False))
    assert_same_as_xla(impostor.bind, X)


def test_parameters_are_told_apart_by_name():
    affine = Primitive("affine")
    affine.def_abstract_eval(lambda x, **_: x)
    lowering = mlir.lower_fun(lambda x, a, b: a * x + b, multiple_results=False)
    mlir.register_lowering(affine, lowering)
    assert_same_as_xla(lambda x: (affine.bind(x, a=2, b=3), affine.bind(x, b=2, a=3)), X)


def test_the_sign_of_zero():
    def reciprocals(a, b):
        pair = jnp.stack([a, b])
        extremes = lax.max(a, b), lax.min(a, b), pair.max(0), pair.min(0)
        return [1 / y for y in (*extremes, lax.clamp(a, b, 1.0), lax.sign(a), a**0.5)]

    values = np.array([0.0, -0.0, 1, -1, -np.inf, np.nan])
    assert_same_as_xla(reciprocals, *np.meshgrid(values, values))


def test_a_discarded_nan_is_no_error_under_debug_nans():
    def masked(x):
        return jnp.sum(x * jnp.where(x > 0, lax.stop_gradient(lax.erf(jnp.log(x))), 0))

    with jax.debug_nans(True):
        assert fx.check_rewrites(masked, np.float32([0.5, -1, 2])).verdict == "pass"


def test_subnormal_results_do_not_make_a_right_rule_wrong():
    @jax.custom_vjp
    def identity(x):
        return jnp.log(2 * jnp.exp(x))

    identity.defvjp(lambda x: (identity(x), None), lambda _, g: (g,))
    jaxpr = jax.make_jaxpr(jnp.exp)(np.float32(0))
    assert Program((jaxpr, Float64Interpreter()))(-740.0) == [[0]]
    assert fx.check(identity, jnp.ones(8), domain=(-750, -700)).verdict != "wrong"


@pytest.mark.parametrize(
    ("fn", "size", "interpreter", "in_numpy"),
    [
        (jnp.sin, 3, Float64Interpreter, True),
        (jnp.sin, 3, BoundedInterpreter, False),
        (lambda x: jnp.outer(x, x), 200, Float64Interpreter, False),
        (lambda x: jax.pure_callback(np.sin, x, x), 3, Float64Interpreter, False),
    ],
)
def test_only_small_plain_float64_programs_leave_xla(monkeypatch, fn, size, interpreter, in_numpy):
    made = []
    monkeypatch.setattr(_float64, "NumpyProgram", lambda j: made.append(j) or NumpyProgram(j))
    x = np.ones(size, np.float32)
    Program((jax.make_jaxpr(fn)(x), interpreter()))(x)
    assert bool(made) == in_numpy


def test_a_program_that_runs_often_is_compiled(monkeypatch):
    runs, call = [], NumpyProgram.__call__
    monkeypatch.setattr(_float64, "_NUMPY_RUNS", 2)
    monkeypatch.setattr(NumpyProgram, "__call__", lambda *args: runs.append(args) or call(*args))
    program = Program((jax.make_jaxpr(jnp.square)(np.float32(0)), Float64Interpreter()))
    assert [program(x) for x in (1.0, 2.0, 3.0, 4.0)] == [[[1]], [[4]], [[9]], [[16]]]
    assert len(runs) == 2
