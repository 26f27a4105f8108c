import functools
import inspect
import json
import math
import xml.etree.ElementTree as ET
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import CORRECT, FAULTY, M, Net, V, custom, normal, on_host, sine
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrax as fx
from ferrax import nn, ops
from ferrax.verify.targets import resolve


@jax.custom_vjp
def bad_tanh(x):
    return jnp.tanh(x)


def bad_tanh_backward(y, g):
    return (g * (1 - y),)


bad_tanh.defvjp(lambda x: (bad_tanh(x), bad_tanh(x)), bad_tanh_backward)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("body", "formula"),
    [
        (lambda x: jnp.tanh(x), lambda g, y: g * (1 - y)),
        (lambda x: jax.nn.softmax(x, 0), lambda g, y: y * (g - (y * g).sum(-1, keepdims=True))),
        (lambda x: jnp.prod(x), lambda g, x, y: jnp.where(x == 0, 0, g * y / x)),
    ],
    ids=["tanh", "softmax", "prod"],
)
def test_ferrites_forms_fail_as_declared_ops(body, formula):
    assert fx.check(fx.rule(grads={"x": formula})(body)).verdict == "wrong"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (bad_tanh, jnp.ones(3)),
        (custom(jnp.exp, lambda g, y, x: g * (y + 1)), jnp.zeros(3)),
        (custom(jnp.linalg.norm, lambda g, y, x: g * x / y**2), V),
    ],
    ids=["equal inputs", "zeros", "a ratio that all elements share"],
)
def test_a_ratio_that_changes_with_the_input_is_not_called_constant(fn, x):
    report = fx.check(fn, x, quick=True)
    assert report.verdict == "wrong"
    assert "constant factor" not in str(report)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (sine(2), jnp.ones(3)),
        (sine(2), jnp.zeros(3)),
        (custom(jnp.arccosh, lambda g, y, x: 2 * g / jnp.sinh(y)), jnp.array([1.05, 1.1])),
    ],
    ids=["equal inputs", "zeros", "near the edge of the domain"],
)
def test_a_constant_factor_is_named(fn, x):
    assert "a constant factor of 2\n" in str(fx.check(fn, x, quick=True))


def test_the_report_gives_the_place_the_numbers_and_code_that_reproduces_them(capsys):
    report = fx.check(bad_tanh, V)
    found = report.findings[0]
    assert (found.rule, found.argument) == ("bad_tanh", "x")
    assert found.location == f"{__file__}:{inspect.getsourcelines(bad_tanh_backward)[1]}"
    x, g = float(found.inputs["x"]), float(found.cotangents[0])
    assert found.got == pytest.approx(g * (1 - math.tanh(x)))
    assert found.expected == pytest.approx(g / math.cosh(x) ** 2)
    exec(found.reproduce, {"jax": jax, "jnp": jnp, "bad_tanh": bad_tanh})
    assert float(capsys.readouterr().out) == pytest.approx(found.got, rel=1e-5)


@pytest.mark.slow
def test_the_one_bad_rule_in_a_model_is_named_and_can_be_reproduced(capsys):
    rngs = nnx.Rngs(0)
    model = nn.Sequential(nn.Linear(4, 4, rngs=rngs), sine(), bad_tanh, nn.Linear(4, 2, rngs=rngs))
    report = fx.check(model, M)
    assert [(f.rule, f.verdict) for f in report.findings] == [("bad_tanh", "wrong")]
    exec(report.findings[0].reproduce, {"jax": jax, "report": report})
    assert float(capsys.readouterr().out) == pytest.approx(report.findings[0].got, rel=1e-5)


@pytest.mark.slow
def test_a_module_and_jax_settings_are_left_as_they_were():
    model = Net(sine())
    before, settings = nnx.clone(nnx.state(model)), dict(jax.config.values)
    fx.check(model, normal(6, 4), quick=True).assert_ok()
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), nnx.state(model), before))
    assert dict(jax.config.values) == settings
    assert jnp.ones(1).dtype == jnp.float32


@pytest.mark.slow
def test_unused_parameters_and_stop_gradient_pass_with_a_warning():
    class Partly(nnx.Module):
        def __init__(self):
            self.used, self.spare, self.frozen = (nnx.Param(jnp.ones(6)) for _ in range(3))

        def __call__(self, x):
            return ops.sin(x * self.used * jax.lax.stop_gradient(self.frozen[...]))

    report = fx.check(Partly(), V)
    assert report.verdict == "pass"
    assert "no gradient reaches frozen, spare:" in report.warnings[-1]
    assert f"stop_gradient at {__file__}" in report.warnings[0]


def test_a_python_float_without_a_gradient_is_a_constant():
    report = fx.check(custom(jnp.multiply, lambda g, y, x, a: (g * a, None)), V, 2.0)
    assert report.verdict == "pass"
    assert "arg1 was held fixed" in " ".join(report.warnings)


@pytest.mark.slow
def test_a_reference_is_used_and_may_not_contain_the_rule():
    assert fx.check(sine(), V, reference=jnp.sin).verdict == "pass"
    assert fx.check(bad_tanh, V, reference=jnp.tanh).verdict == "wrong"
    for reference in (bad_tanh, jax.jit(lambda x: bad_tanh(x) + 0)):
        with pytest.raises(ValueError, match="contains the rule under test, bad_tanh"):
            fx.check(bad_tanh, V, reference=reference)


@pytest.mark.slow
def test_a_reference_can_state_a_deliberate_gradient():
    straight = custom(jnp.round, lambda g, y, x: g)
    assert fx.check(straight, V).verdict == "wrong"
    assert fx.check(straight, V, reference=lambda x: x).verdict == "pass"
    idiom = lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x)  # noqa: E731
    assert fx.check(straight, V, reference=idiom).verdict == "pass"
    assert fx.check(straight, V, reference=lambda x: 2 * x).verdict == "wrong"


def test_a_mistaken_reference_does_not_make_a_right_rule_wrong():
    assert fx.check(sine(), V, reference=jnp.cos).verdict == "inconclusive"


def test_a_deliberate_op_inside_a_function_passes():
    report = fx.check(lambda x: sine()(ops.reverse_gradient(x)), V)
    assert report.verdict == "pass"
    assert "ferrax.reverse_gradient" in report.warnings[0]


@pytest.mark.sampled
@pytest.mark.parametrize("domain", [(0, math.inf), (0.5, 2), {0: (0, None)}, {"arg0": (0, 9)}])
def test_the_search_stays_inside_a_given_domain(domain):
    fn, args, _ = FAULTY["abs_right_only_when_positive"]
    assert fx.check(fn, *args, domain=domain).verdict == "pass"


def test_nan_on_both_sides_is_no_pass():
    root = custom(lambda x: jnp.sqrt(-1 - x * x), lambda g, y, x: -g * x / y)
    report = fx.check(root, V)
    assert report.verdict == "inconclusive"
    with pytest.raises(AssertionError, match="NaN"):
        report.assert_ok()


@pytest.mark.slow
def test_a_callback_may_refuse_inputs():
    def log(x):
        if (x <= 0).any():
            raise ValueError("not positive")
        return np.log(x)

    assert fx.check(custom(on_host(log), lambda g, y, x: g / x), jnp.exp(V)).verdict == "pass"


@pytest.mark.slow
def test_a_rule_under_shard_map_is_still_tested():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    for factor, verdict in [(1, "pass"), (1.01, "wrong")]:
        fn = jax.shard_map(sine(factor), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        assert fx.check(fn, V).verdict == verdict


@pytest.mark.slow
def test_only_strict_fails_a_fragile_rule():
    fn, args, _ = CORRECT["documented_div"]
    report = fx.check(fn, *args)
    report.assert_ok()
    with pytest.raises(AssertionError, match="fragile"):
        report.assert_ok(strict=True)


@pytest.mark.slow
def test_saved_bytes():
    report = fx.check(ops.swish, jnp.ones(100))
    assert report.saved_bytes == 400
    assert report.plain_saved_bytes >= 800


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(-20, 20), st.sampled_from([(), (1,), (2, 3)]), st.integers(0, 99))
def test_a_thousandth_decides_at_any_size(exponent, shape, seed):
    verdicts = [
        fx.check(sine(factor, 10.0**exponent), normal(*shape), seed=seed, quick=True).verdict
        for factor in (1, 1.001)
    ]
    assert verdicts == ["pass", "wrong"]


def test_json_html_and_text_keep_names_as_text():
    def fn(tree):
        return bad_tanh(tree["<b>\x1b"])

    fn.__name__ = "<script>\x1b[31m"
    report = fx.check(fn, {"<b>\x1b": V})
    assert "\x1b" not in str(report)
    page = report._repr_html_()
    assert "<script>" not in page
    assert json.loads(report.to_json())["name"] == fn.__name__


def test_the_notebook_view_plots_both_derivatives():
    page = fx.check(bad_tanh, V)._repr_html_()
    svg = ET.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    true, rule = (path.get("d") for path in svg.iter("{http://www.w3.org/2000/svg}path"))
    assert true != rule
    assert true.count("L") > 100
    labels = {text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert {"-2", "0", "0.5", "1", "2"} <= labels


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(50, 2000), (2e-4, 2e-3)])
@pytest.mark.parametrize("inside", [False, True])
def test_the_plot_includes_the_failing_input(low, high, inside):
    rule = custom(jnp.sin, lambda g, y, x: g * jnp.cos(x) * (1 + (x > low) * (x < high)))
    report = fx.check((lambda x: rule(x).sum()) if inside else rule, V)
    page = report._repr_html_()
    svg = ET.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert low < float(page.partition("fails at ")[2].partition("<")[0]) <= high
    marks = [c.attrib for c in svg.iter("{http://www.w3.org/2000/svg}circle")]
    assert len({mark["cy"] for mark in marks}) == 2
    assert all(60 < float(mark["cx"]) < 460 and 30 < float(mark["cy"]) < 190 for mark in marks)


@pytest.mark.slow
def test_a_report_gives_the_scale_of_a_large_input():
    rule = custom(lambda x: x.sum(0), lambda g, y, x: g[None] * (jnp.abs(x).max() < 5) + 0 * x)
    report = fx.check(rule, normal(80, 60) / 9)
    (finding,) = report.findings
    x = finding.inputs["arg0"]
    assert f"float32 (80, 60), from {x.min():.3g} to {x.max():.3g}" in str(report)
    assert f"{x[finding.index]!s} at {list(finding.index)}" in str(report)
    assert report.to_dict()["findings"][0]["inputs"]["arg0"]["range"] == [x.min(), x.max()]


@jax.custom_gradient
def bad_square(x):
    return x * x, lambda g: 3 * g * x


@jax.custom_gradient
def bad_identity(x):
    return x, lambda g: 3 * g


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bad_square", "bad_identity"])
def test_a_custom_gradient_is_the_users_rule(name):
    rule, lines = globals()[name], Path(__file__).read_text().splitlines()
    for fn in (rule, lambda x: sine()(rule(ops.tanh(x)))):
        (finding,) = fx.check(fn, V).findings
        assert (finding.verdict, finding.rule) == ("wrong", name)
        file, _, line = finding.location.rpartition(":")
        assert file == __file__
        assert f"def {name}(x):" in lines[int(line) - 2 : int(line) + 1]
    assert name in [target.name for target in resolve(__name__)]


def test_a_negative_seed_is_refused():
    with pytest.raises(ValueError, match="seed= must be"):
        fx.check(bad_tanh, V, seed=-1)


def test_json_holds_nan_as_a_string():
    fn, args, _ = FAULTY["nan_on_a_row_of_zeros"]
    assert json.loads(fx.check(fn, *args).to_json())["findings"][0]["got"] == "nan"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fx.check(jnp.sin), TypeError, "needs example arguments"),
        (lambda: fx.check(jnp.sin, 1), TypeError, "nothing to differentiate"),
        (lambda: fx.check(jnp.argmax, V), TypeError, "no float array"),
        (lambda: fx.check(jnp.sin, V, domain=(1, 0)), ValueError, "open interval"),
        (lambda: fx.check(bad_tanh, V, domain={"z": (0, 1)}), ValueError, "names 'z'"),
        (lambda: fx.check(bad_tanh, V, reference=jnp.sum), ValueError, "returns shapes"),
        (lambda: fx.check(ops.matmul, M, M), ValueError, "columns"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (0.01, "wrong")])
@pytest.mark.parametrize("axes", [(1,), (1, 2)])
def test_a_value_may_leave_a_batch_axis_elsewhere_than_the_body(offset, verdict, axes):
    @fx.rule(
        grads={"x": lambda g, x: g * jnp.cos(x)},
        value=lambda x: jnp.sin(x[None])[0] + offset,
        elementwise=True,
    )
    def reshaped_sine(x):
        return jnp.sin(x)

    mapped = functools.reduce(jax.vmap, axes, reshaped_sine)
    x = jnp.arange(8.0).reshape(2, 2, 2) / 4
    assert fx.check(mapped, x).verdict == verdict
