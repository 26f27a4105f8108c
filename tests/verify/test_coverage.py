"""`pass` means that every rule was exercised and agreed."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import M, V, custom, in_scan, normal, on_host, sine
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import ferrax as fx

slow = pytest.mark.slow
Z = V[:3] + 1j * V[3:]


def square(slope):
    return custom(lambda z: z * z, lambda g, y, z: 2 * g * slope(z))


@pytest.mark.slow
def test_pytorchs_convention_is_wrong_inside_a_real_function():
    report = fx.check(lambda x: square(jnp.conj)(x[0] + 1j * x[1]).real, V[:2])
    assert report.verdict == "wrong"
    assert "PyTorch's convention" in report.findings[0].cause


@slow
@pytest.mark.parametrize(
    ("fn", "verdict"),
    [
        (square(lambda z: z), "pass"),
        (square(jnp.conj), "wrong"),
        (lambda z: square(lambda z: z)(jnp.sin(z)).imag, "pass"),
        (custom(lambda z: (z * z.conj()).real, lambda g, y, z: 2 * g * z.conj()), "pass"),
        (custom(lambda z: (z * z.conj()).real, lambda g, y, z: 2 * g * z), "wrong"),
        (custom(jnp.conj, lambda g, y, z: g), "wrong"),
    ],
)
def test_complex_arguments(fn, verdict):
    report = fx.check(fn, Z)
    assert report.verdict == verdict, report


def gather(combine, **options):
    return custom(
        lambda x, i: x.at[i].get(**options),
        lambda g, y, x, i: (getattr(jnp.zeros_like(x).at[i], combine)(g), None),
    )


def masked_mean(count):
    return custom(
        lambda x, m: (x * m).sum(-1) / jnp.maximum(m.sum(-1), 1),
        lambda g, y, x, m: (g[:, None] * m / count(m.sum(-1))[:, None], None),
    )


SOME, ALL = np.array([0, 2, 3]), np.ones((3, 4), bool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "args", "verdict", "words"),
    [
        (gather("set"), (V, SOME), "wrong", "with repeated indices"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (gather("set"), (V, SOME.astype(np.uint8)), "wrong", "with repeated indices"),
                (gather("add"), (V, SOME), "pass", ""),
                (gather("set", unique_indices=True), (V, SOME), "pass", ""),
                (gather("set"), (V, np.arange(6)[::-1]), "inconclusive", "close over it"),
                (masked_mean(lambda n: 0 * n + 4), (M, ALL), "wrong", "with a partly false mask"),
                (masked_mean(lambda n: n), (M, ALL), "wrong", "with fully masked rows"),
                (masked_mean(lambda n: jnp.maximum(n, 1)), (M, ALL), "pass", ""),
            ]
        ),
    ],
)
def test_masks_and_indices_are_varied(fn, args, verdict, words):
    report = fx.check(fn, *args)
    assert report.verdict == verdict, report
    assert words in str(report)


@slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_a_flag_is_flipped_to_reach_a_rule(factor, verdict):
    def fn(x, on):
        return jax.lax.cond(on, sine(factor), jnp.cos, x)

    assert fx.check(fn, V, np.False_).verdict == verdict


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.lax.cond(jnp.isnan(x).any(), sine(2), jnp.cos, x),
        lambda x: jax.lax.cond(jnp.isnan(x).any(), sine(2), sine(), x),
        lambda x: x * jax.lax.stop_gradient(sine(2)(x)),
        jax.grad(lambda x: sine(2)(x).sum()),
        jax.grad(lambda x: jax.jit(sine(2))(x).sum()),
    ],
    ids=["branch", "sibling", "stopped", "inner grad", "inner grad of jit"],
)
def test_a_rule_that_was_not_exercised_is_inconclusive(fn):
    report = fx.check(fn, V, quick=True)
    assert report.verdict == "inconclusive", report
    assert "tested" in report.findings[0].message


def test_an_inner_grad_of_plain_jax_hides_nothing():
    assert fx.check(jax.grad(lambda x: jax.nn.softplus(x).sum()), V, quick=True).verdict == "pass"


def test_a_rule_is_tested_though_what_follows_discards_its_error():
    assert fx.check(lambda x: x + jnp.zeros(6) * sine(2)(x), V, quick=True).verdict == "wrong"


FORGETS_ITS_CLIP = custom(lambda x: jnp.clip(x, -5, 5), lambda g, y, x: g)


@slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: sum(FORGETS_ITS_CLIP(f(x)) for f in (jnp.sin, jnp.cos, jnp.negative)),
        lambda x: in_scan(FORGETS_ITS_CLIP)(jnp.zeros((9, 6)).at[2].set(x)),
    ],
    ids=["third call", "middle of a scan"],
)
def test_a_fault_far_from_the_example_is_found_at_any_call(fn):
    assert fx.check(fn, V / 4).verdict == "wrong"


@slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_the_rule_of_a_new_primitive_is_tested(factor, verdict):
    wave = Primitive("wave")
    wave.def_impl(jnp.sin)
    wave.def_abstract_eval(lambda x: x)
    mlir.register_lowering(wave, mlir.lower_fun(jnp.sin, multiple_results=False))
    batching.defvectorized(wave)
    ad.defjvp(wave, lambda t, x: factor * t * jnp.cos(x))
    report = fx.check(lambda x: 2 * wave.bind(x), V)
    assert (report.verdict, report.rules) == (verdict, ("wave",))


@slow
def test_a_backward_pass_may_not_refuse_what_the_function_takes():
    def cosine(x):
        if (x < 0).any():
            raise ValueError("negative")
        return np.cos(x)

    report = fx.check(custom(jnp.sin, lambda g, y, x: g * on_host(cosine)(x)), jnp.abs(V))
    assert report.verdict == "wrong"
    assert "raises where the function does not" in report.findings[0].message


@slow
def test_a_second_derivative_that_is_nan_is_fragile():
    def backward(g, y, x):
        return g * jnp.where(x * x < 0, jnp.sqrt(-1 - x * x), jnp.cos(x))

    report = fx.check(custom(jnp.sin, backward), V)
    assert report.verdict == "fragile"
    assert "the second is nan" in report.findings[0].message


@slow
def test_a_users_deliberate_op_inside_a_function_is_held_to_its_declaration():
    @fx.rule(grads={"x": lambda g: 2 * g}, surrogate=lambda g, x: g * x, elementwise=True)
    def doubled_rounding(x):
        return jnp.round(x)

    assert fx.check(lambda x: jnp.sin(doubled_rounding(x)), V).verdict == "wrong"


@slow
def test_each_finding_has_code_that_reproduces_that_finding(capsys):
    @jax.custom_vjp
    def shifted(x):
        return jnp.cos(x)

    shifted.defvjp(lambda x: (jnp.cos(x) + 1, x), lambda x, g: (-g * jnp.sin(x),))
    report = fx.check(lambda x: sine(2)(x) + shifted(x), V, quick=True)
    assert len(report.findings) == 2
    for finding in report.findings:
        exec(finding.reproduce, {"jax": jax, "report": report})
        assert float(capsys.readouterr().out) == pytest.approx(finding.got, rel=1e-5)


class Layer(eqx.Module):
    """Its rule is wrong for the weight alone, and it has leaves of every kind."""

    weight: jax.Array
    order: jax.Array
    dropout: eqx.nn.Dropout
    product: object

    def __init__(self, factor):
        self.weight, self.order = normal(4), jnp.array([1, 0, 3, 2])
        self.dropout = eqx.nn.Dropout(0.25)
        self.product = custom(jnp.multiply, lambda g, y, w, x: (factor * g * x, g * w))

    def __call__(self, x, *, key):
        return self.dropout(self.product(self.weight, x[self.order]), key=key)

    def twice(self, x, *, key):
        return 2 * self(x, key=key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        lambda layer: (layer,),
        pytest.param(lambda layer: (layer.twice,), marks=slow),
        pytest.param(lambda layer: (eqx.filter_jit(layer),), marks=slow),
        pytest.param(lambda layer: (lambda m, x, key: m(x, key=key), layer), marks=slow),
    ],
    ids=["module", "method", "filter_jit", "argument"],
)
def test_an_equinox_module_is_taken_as_it_is(arguments):
    options = {"kwargs": {"key": jax.random.key(0)}, "quick": True}
    assert fx.check(*arguments(Layer(1)), M[0], **options).verdict == "pass"
    assert fx.check(*arguments(Layer(2)), M[0], **options).verdict == "wrong"


@slow
def test_the_reference_of_an_equinox_callable_may_take_the_module_or_not():
    assert fx.check(eqx.filter_jit(sine()), V, reference=jnp.sin, quick=True).verdict == "pass"

    def reference(layer, x, key):
        return layer.dropout(layer.weight * x[layer.order], key=key)

    options = {"kwargs": {"key": jax.random.key(0)}, "reference": reference, "quick": True}
    assert fx.check(Layer(2), M[0], **options).verdict == "wrong"


@slow
def test_a_filtered_rule_is_named_after_the_users_function():
    @eqx.filter_custom_vjp
    def wave(x):
        return jnp.sin(x)

    wave.def_fwd(lambda perturbed, x: (jnp.sin(x), None))
    wave.def_bwd(lambda saved, g, perturbed, x: -g * jnp.cos(x))
    model = eqx.nn.MLP(4, 2, 3, 1, activation=wave, key=jax.random.key(0))
    (finding,) = fx.check(model, M[0]).findings
    assert (finding.verdict, finding.rule) == ("wrong", "wave")
    assert "test_coverage.py" in finding.location


def test_one_wrong_row_among_many_is_found_without_a_reference():
    rule = custom(on_host(np.sin), lambda g, y, x: (g * jnp.cos(x)).at[-1].set(0))
    (finding,) = fx.check(rule, normal(500, 4), quick=True).findings
    assert (finding.verdict, finding.index[0]) == ("wrong", 499)


def with_a_small_output(slope):
    return custom(
        lambda x: (jnp.sin(x), 1e-7 * x.sum()), lambda g, y, x: g[0] * jnp.cos(x) + slope * g[1]
    )


@slow
@pytest.mark.parametrize(("slope", "verdict"), [(1e-7, "pass"), (0.0, "wrong")])
@pytest.mark.parametrize("summed", [False, True])
def test_a_small_output_is_tested_alone(slope, verdict, summed):
    rule = with_a_small_output(slope)

    def loss(x):
        y, penalty = rule(x)
        return y.sum() + 1e7 * penalty

    report = fx.check(loss if summed else rule, V)
    assert report.verdict == verdict, report


@slow
@pytest.mark.parametrize(
    ("gain", "slope", "verdict"),
    [(1.0, lambda a: a, "pass"), (1.0, lambda a: 1, "wrong"), (0.0, lambda a: -a, "wrong")],
)
def test_a_scalar_of_one_or_zero_hides_no_factor(gain, slope, verdict):
    rule = custom(lambda x, a: a * x, lambda g, y, x, a: (g * slope(a), jnp.sum(g * x)))

    class Gate(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(jnp.float32(gain))

        def __call__(self, x):
            return rule(x, self.gain[...])

    assert fx.check(rule, V, gain).verdict == verdict
    assert fx.check(Gate(), V).verdict == verdict


@slow
@pytest.mark.parametrize(("slope", "verdict"), [(lambda m: m, "pass"), (lambda m: 1, "wrong")])
def test_integers_that_are_all_one_are_varied_as_a_mask(slope, verdict):
    rule = custom(lambda x, m: x * m, lambda g, y, x, m: (g * slope(m), None))
    assert fx.check(rule, V, np.ones(V.shape, np.int32)).verdict == verdict
