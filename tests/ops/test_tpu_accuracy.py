"""A TPU's programs hold no function of default accuracy, and what stands in for those is right."""

import contextlib
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from exact import allowance, evaluate, ulps
from support import OPS, assert_close, in_ci, quick_jit

import ferrax as fx
from ferrax import losses, ops
from ferrax.kernels.portable import accurate
from ferrax.rules import Device
from ferrax.rules.selection import selecting
from ferrax.verify.inputs.samples import calls

A_TPU = Device("tpu", "TPU v5 lite")
# What is far off on some TPU by default. Of these, only exp is known to have a good form on all.
INEXACT = re.compile(r" (exp[\w-]+|log[\w-]*|power|a?(?:sin|cos|tan)h)\(.*")
EXCUSED = {
    "arcsinh": ("asinh", "log"),  # the value, which the slope does not use
    "arccosh": ("acosh", "log"),
    "prod": "log",  # it estimates a power of two, to factor out
    "cumprod": "log",
}


def inexact_forms(fn, *args):
    """The names of those in `fn` as it is lowered for a TPU, and whether each asks for accuracy."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text("hlo")
    return {(found[1], "mode=highest" in found[0]) for found in INEXACT.finditer(text)}


def forms_of(op):
    """In the value and the gradients of its samples. Those of a layer differ only in shapes."""
    samples = calls(op.rule, np.random.default_rng(0))
    is_layer = not op.rule.elementwise and ".losses." not in op.rule.body.__module__
    # JAX's lgamma and digamma have no accurate form.
    samples = [call | {"full": False} if "full" in call else call for call in samples]
    by_options = {
        str([(n, x) for n, x in call.items() if n not in op.rule.operands]): call
        for call in reversed(samples[:1] if is_layer else samples)
    }

    def both_passes(call, floats):
        y, pullback = jax.vjp(lambda floats: op(**call | floats), floats)
        return y, pullback(y)

    floats = [
        {n: x for n, x in call.items() if getattr(x, "dtype", 0) == np.float32}
        for call in by_options.values()
    ]
    forms = inexact_forms(lambda xs: list(map(both_passes, by_options.values(), xs)), floats)
    excused = EXCUSED.get(op.rule.name, "none")
    return {form for form in forms if not form[0].startswith(excused)}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_traced_for_a_tpu_an_op_has_only_the_accurate_exp(name):
    with selecting(target=A_TPU), fx.implementation("portable"):
        assert forms_of(OPS[name]) <= {("exponential", True), ("exp2", True)}


@pytest.mark.parametrize("name", [pytest.param(name, marks=in_ci(10)) for name in OPS])
def test_traced_elsewhere_an_op_still_asks_for_each_accurate_form(name):
    if name in ("gelu", "gated_activation", "pow", "focal"):
        pytest.skip("erfc and power take no accuracy")
    assert all(asks for _, asks in forms_of(OPS[name]))


def test_a_default_form_would_be_seen():
    def slope(x):
        return jnp.exp(x) + jnp.log1p(x) + jnp.tanh(x) + x**x + accurate.log(x)

    found = inexact_forms(slope, np.float32(1))
    assert found == {
        *((name, False) for name in ("exponential", "log-plus-one", "tanh", "power")),
        ("log", True),
    }


@contextlib.contextmanager
def with_the_forms_of_a_tpu():
    def for_tpu(*args, default=None, **branches):
        return branches.get("tpu", default)(*args)

    device = Device("tpu", "a CPU that runs the forms of a TPU")
    with selecting(target=device), mock.patch.object(jax.lax, "platform_dependent", for_tpu):
        yield


def spread(low, high, signs=(-1, 1), count=400):
    rng = np.random.default_rng([int(low * 10) + 1000, len(signs)])
    return (rng.choice(signs, count) * 10 ** rng.uniform(low, high, count)).astype(np.float32)


def positive(low, high):
    return spread(low, high, [1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "exact", "arrays", "ill_conditioned"),
    [
        (accurate.expm1, mp.expm1, [np.r_[spread(-35, 1.9), spread(-1, 0.5)]], False),
        (accurate.tanh, mp.tanh, [np.r_[spread(-35, 38), spread(-2, 1)]], False),
        (accurate.log, mp.log, [np.r_[positive(-37, 38.5), 1 + spread(-7, -0.2)]], False),
        (accurate.log1p, mp.log1p, [np.r_[positive(-35, 38.5), spread(-2, -1e-6)]], False),
        (accurate.normal_cdf, mp.ncdf, [spread(-3, 1.2)], True),
        (accurate.power, mp.power, [positive(-35, 38), spread(-3, 0.7)], True),
        (accurate.power, mp.power, [1 + spread(-6, -0.2), spread(-1, 3)], True),
        (accurate.divide, mp.fdiv, [spread(-1, 38), spread(25, 38.5)], False),
    ],
)
def test_the_forms_of_a_tpu_are_within_4_ulp(function, exact, arrays, ill_conditioned):
    """That is half of what a slope may be off by."""
    with with_the_forms_of_a_tpu():
        got = jax.jit(function)(*arrays)
    want = evaluate(exact, *arrays)
    allowed = allowance(exact, want, *arrays) if ill_conditioned else 0
    assert ulps(got, want, np.float32, allowed).max() <= 4


@pytest.mark.slow
def test_the_forms_of_a_tpu_at_special_values():
    sizes = [0, 0.5, 1, 2, 3, 1e30, np.inf]
    special = np.float32([*sizes, *np.negative(np.float32(sizes)), np.nan])
    x, p = np.float32(list(itertools.product(special, repeat=2))).T
    names = ["expm1", "tanh", "log", "log1p"]

    def results(library, x, p):
        pairs = [library.power(x, p), library.divide(x, p)]
        return [getattr(library, name)(x) for name in names] + pairs

    with with_the_forms_of_a_tpu():
        got = np.array(quick_jit(lambda x, p: results(accurate, x, p))(x, p))
    with np.errstate(all="ignore"):
        want = np.array(results(np, x, p))
    np.testing.assert_allclose(got, want, rtol=8 * 2.0**-23)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.exhaustive
def test_the_forms_of_a_tpu_have_derivatives():
    def loss(x):
        terms = ops.log(x) * ops.pow(x, x) + ops.div(ops.tanh(x), ops.softplus(x))
        return terms.sum() * losses.cross_entropy(ops.log_softmax(x)[None], np.array([1]))

    def derivatives(x):
        return jax.hessian(loss)(x), jax.jacfwd(fx.forward_mode(loss))(x)

    x = np.float32([0.5, 3])
    with with_the_forms_of_a_tpu():
        got = quick_jit(derivatives)(x)
    assert_close(got, quick_jit(derivatives)(x), terms=4)


def test_the_forms_of_a_tpu_keep_weak_types():
    with selecting(target=A_TPU):
        assert jax.eval_shape(lambda: ops.log(3.0)).weak_type
