"""`fx.value_and_grad` against JAX on generated programs. `nox -s generated` runs thousands."""

import dataclasses
import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from generated import bounds, oracle
from generated.inputs import Input
from generated.programs import generate
from generated.reports import described, judge_seeds
from generated.running import under_ferrax

import ferrax as fx


def assert_no_difference(seeds):
    reports = judge_seeds(seeds)
    if found := [described(report) for report in reports if report.differences]:
        pytest.fail("\n".join(found), pytrace=False)
    assert any(report.verdicts[bounds.CLOSE] for report in reports)


def test_ten_programs_agree_with_jax():
    assert_no_difference(range(10))


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", range(10, 210, 10))
def test_more_programs_agree_with_jax(first):
    assert_no_difference(range(first, first + 10))


@pytest.mark.exhaustive
def test_every_rewrite_is_reached():
    missing = set(fx.graph.REWRITES)
    for program in map(generate, range(1000)):
        missing -= under_ferrax(program).fired(program.arguments(0)) or set()
        if not missing:
            break
    assert not missing


def written(loss, hazard=None):
    """A program with this loss of x, in place of a generated one."""
    source = (
        "def program(value_and_grad, p, d):\n"
        "    def loss(p, d):\n"
        "        x = p['x']\n"
        f"        y = {loss}\n"
        "        return y.sum()\n"
        "    return value_and_grad(loss)(p, d)\n"
    )
    inputs = {"p": {"x": Input((3, 4), "f32")}, "d": {}}
    plain = {"on_gpu": False, "in_float64": False, "turned_off": (), "is_calculus": True}
    return dataclasses.replace(
        generate(0), source=source, inputs=inputs, hazards=(hazard,), eager=False, **plain
    )


def with_gradient(change):
    """An `fx.value_and_grad` that changes each gradient."""

    def value_and_grad(fn, **options):
        def both(*args):
            value, grads = fx.value_and_grad(fn, **options)(*args)
            return value, jax.tree.map(change, grads)

        return both

    return value_and_grad


def kinds(program, value_and_grad):
    return {difference.kind for difference in oracle.judge(program, value_and_grad).differences}


def warning(g):
    warnings.warn("A rewrite failed.", stacklevel=1)
    return g


SOFTMAX, ROOT = "jax.nn.softmax(x) * x", "jnp.where(x > 0, jnp.sqrt(x), x)"
OVERFLOW = "jnp.log(jnp.exp(x + 100).sum(-1))"
FAULTS = {
    "slightly off": (SOFTMAX, lambda g: g * 1.0001, "another number"),
    "NaN": (SOFTMAX, lambda g: g.at[0, 0].set(jnp.nan), "no number where JAX has one"),
    "dtype": (SOFTMAX, lambda g: g.astype(jnp.float16), "other types"),
    "warning": (SOFTMAX, warning, "a warning"),
    "error": (SOFTMAX, lambda g: g @ g, "only Ferrax raises"),
    "last bit": ("jnp.sin(x)", lambda g: jnp.nextafter(g, 2), "not JAX's bits, with no rewrite"),
    "overflow": (OVERFLOW, jnp.zeros_like, "a wrong number where JAX overflows"),
    "dropped branch": (ROOT, lambda g: g * (g != 1), "a wrong number where JAX has none"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    loss, change, kind = FAULTS[name]
    assert kinds(written(loss), fx.value_and_grad) == set()
    assert kinds(written(loss), with_gradient(change)) == {kind}


@pytest.mark.exhaustive
def test_a_planted_fault_is_found_in_generated_programs():
    """A tenth of a percent is far beyond the rounding of float32."""
    programs = (
        program
        for program in map(generate, range(1000))
        if program.inputs["p"]["x1"].dtype == "f32" and "jax.nn.softmax(scores" in program.source
    )
    program = dataclasses.replace(next(programs), hazards=(None,))
    assert "another number" in kinds(program, with_gradient(lambda g: g * 1.001))


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "found"), [(4, set()), (0, {"a wrong number where JAX raises"})])
def test_where_jax_raises_finite_differences_decide(slope, found):
    def value_and_grad(fn):
        return lambda p, d: (fn(p, d), {"x": jnp.full_like(p["x"], slope)})

    loop = "lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]"
    assert kinds(written(loop), value_and_grad) == found


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "found"), [(0.5, set()), (1, {"another number"})])
def test_the_true_slope_of_softplus_is_accepted_at_its_kink(slope, found):
    def value_and_grad(fn):
        def both(p, d):
            value, _ = fx.value_and_grad(lambda x: jax.nn.softplus(x).sum())(p["x"])
            return value, {"x": jnp.where(p["x"] == 0, slope, jax.nn.sigmoid(p["x"]))}

        return both

    program = written("jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))", hazard="zeros")
    assert kinds(dataclasses.replace(program, is_calculus=False), value_and_grad) == found


@pytest.mark.slow
def test_the_command_prints_a_script_that_runs():
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    run = functools.partial(subprocess.check_output, env=environment, text=True)
    script = run([sys.executable, "-m", "generated", "--show", "1"])
    assert script.strip() == generate(1).script(0).strip()
    assert "Ferrax: (" in run([sys.executable, "-c", script])
