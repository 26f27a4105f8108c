"""`attribute` against closed forms. tests/torch compares it with Captum."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from support import assert_close, assert_each_close, normal

import ferrax as fx
from ferrax import nn

X = normal(3, 4)


def cubes(x):
    return jnp.stack([(x**3).sum(1), -2 * x.sum(1)], 1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("method", "options", "first", "second"),
    [
        ("integrated_gradients", {"baseline": X[0], "steps": 5}, X**3 - X[0] ** 3, 2 * (X[0] - X)),
        ("saliency", {}, 3 * X**2, 2 + 0 * X),
        ("gradient_times_input", {}, 3 * X**3, -2 * X),
    ],
)
def test_each_example_has_its_own_target_in_uneven_batches(method, options, first, second):
    result = fx.attribute(cubes, X, [0, 1, 0], method, batch_size=2, **options)
    assert_close(result.values, np.stack([first[0], second[1], first[2]]))


def test_the_completeness_error_is_that_of_the_quadrature():
    result = fx.attribute(lambda x: (x**3).sum(), np.float32([1, 2]), steps=1)  # the midpoint rule
    assert_each_close(result.values, [0.75, 6])
    assert_each_close(result.completeness_error, 6.75 - 9)
    assert "completeness error up to 2.2" in repr(result)


@pytest.mark.slow
def test_smoothgrad_is_the_mean_over_noise_whatever_the_batch_size():
    options = {"method": "smoothgrad", "noise": 0.5, "samples": 4000}
    one, other = (fx.attribute(cubes, X, 0, batch_size=n, **options).values for n in (999, 4096))
    assert_close(one, other)
    spread = 3 * np.sqrt(4 * X**2 * 0.5**2 + 2 * 0.5**4)  # of 3 (x + noise)^2
    assert (np.abs(one - 3 * (X**2 + 0.5**2)) < 4 * spread / np.sqrt(4000)).all()


@pytest.mark.slow
def test_a_confident_probability_keeps_its_gradient():
    x, slope = np.float32([[30, 0]]), float(mpmath.exp(-30) / (1 + mpmath.exp(-30)) ** 2)
    assert jax.jit(jax.grad(lambda x: jax.nn.softmax(x)[0, 0]))(x)[0, 0] == 0
    for model, probability in [(jax.nn.softmax, False), (lambda x: x, True)]:
        result = fx.attribute(model, x, method="saliency", probability=probability)
        assert_each_close(result.values, [[slope, slope]])


@pytest.mark.slow
def test_a_module_runs_in_eval_mode_and_stays_as_it_was():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(nn.BatchNorm(4, epsilon=3.0, rngs=rngs), nn.Dropout(0.5, rngs=rngs))
    assert_close(fx.attribute(model, X, 1).values, X * np.eye(4)[1] / 2)
    assert not model.layers[1].deterministic
    assert not model.layers[0].mean[...].any()


@pytest.mark.slow
def test_further_arguments_follow_their_examples():
    mask = X > 0
    result = fx.attribute(lambda x, mask: (x * mask).sum(1), X, args=[mask], batch_size=7)
    assert_close(result.values, X * mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (jax.nn.softmax, X[0]),
        (lambda x: x - x.mean(0, keepdims=True), X),
        (lambda x: x + x[jnp.array([1, 2, 0])[: len(x)]], X),
    ],
    ids=["no batch axis", "batch statistics", "neighbors"],
)
def test_a_model_that_mixes_its_rows_gives_a_warning(model, x):
    with pytest.warns(UserWarning, match="each row of x alone"):
        fx.attribute(model, x, method="saliency")


@pytest.mark.slow
def test_a_baseline_is_matched_to_the_columns_by_name():
    table, baseline = pd.DataFrame({"a": [5.0], "b": [7.0]}), pd.Series({"b": 2.0, "a": 1.0})
    for each in (baseline, baseline.to_frame().T):
        assert_close(
            fx.attribute(lambda x: x.sum(1), table, baseline=each).values, np.float32([[4, 5]])
        )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "must be one of"),
        ({"target": 2}, "outputs run from 0 to 1"),
        ({"target": [0, 1]}, "each of the 3 examples"),
        ({"method": "saliency", "baseline": 0}, "baseline= is for"),
        ({"steps": 0}, "steps must be"),
        ({"baseline": np.zeros(3)}, "does not broadcast"),
        ({"x": np.ones((3, 4), int)}, "pass their embeddings"),
        ({"model": lambda x: x[..., None]}, "picks the output"),
        ({"model": lambda x: (x, x)}, "one float array, not tuple"),
        ({"model": lambda x: x * (X > 0)}, "do not close over them"),
        ({"args": X > 0}, "a list of arrays"),
        ({"args": [None]}, "a list of arrays"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.attribute(**{"model": cubes, "x": X} | options)


@pytest.mark.slow
def test_plots_show_the_values_and_keep_names_as_text(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    table = pd.DataFrame([[1.0, -3.0]], columns=[r"$\bad$", "two\nlines"])
    figure = fx.attribute(lambda x: x.sum(1), table, method="gradient_times_input").plot()
    figure.savefig(tmp_path / "table.png")
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == [r"$\bad$ = 1", r"two\nlines = -3"]
    assert [bar.get_width() for bar in figure.axes[0].patches] == [1, -3]
    images = normal(1, 4, 5, 3)
    figure = fx.attribute(lambda x: x.sum((1, 2, 3)), images, steps=1).plot()
    heat = images[0].sum(-1)
    assert_close(figure.axes[1].images[0].get_array().data, heat / np.abs(heat).max())
    pyplot.close("all")
