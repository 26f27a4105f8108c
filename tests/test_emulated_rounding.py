"""Commands and tools on a device that rounds its products and has no float64.

tests/verify/test_accelerators.py has the checker itself.
"""

import json

import emulation
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from flax import nnx
from manual import blocks
from support import normal

import ferrax as fx
from ferrax.cli import _train, main
from ferrax.verify import Report

pytestmark = [pytest.mark.slow, pytest.mark.same_on_any_jax]
exhaustive = pytest.mark.exhaustive
EPSILON = 2.0**-23


@pytest.fixture(
    autouse=True, scope="module", params=["tpu", pytest.param("tf32", marks=exhaustive)]
)
def device(request):
    platform = {"tpu": "tpu", "tf32": "cuda"}[request.param]
    with emulation.rounding_as(request.param), emulation.accelerator(platform) as played:
        yield played
    assert not played.refused


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_predictions_are_those_of_the_exported_file(capsys, monkeypatch):
    monkeypatch.setattr(_train, "check", lambda op, quick: Report(op.rule.name, ()))
    a, b = np.random.default_rng(0).normal(size=(2, 40))
    table = pd.DataFrame({"a": a, "b": b, "y": a - 2 * b})
    table.to_csv("t.csv", index=False)
    result = run(
        capsys, "train", "t.csv", "--target", "y", "--epochs", "30", "--out", "m", "--onnx"
    )
    assert result["test_r2"] > 0.8
    manual = {"np": np, "onnxruntime": onnxruntime}
    exec(next(code for _, code in blocks("docs/export.md") if "def prepare" in code), manual)
    want = manual["predict"]("m/model.onnx", table.to_dict("records"))
    got = run(capsys, "predict", "m", "t.csv")["predictions"]
    np.testing.assert_allclose(got, want, atol=256**0.5 * EPSILON * np.abs(want).max())


@exhaustive
def test_the_first_command_checks_its_rules_and_learns_the_digits(capsys):
    result = run(capsys, "train", "--epochs", "4", "--out", "m", "--onnx")
    assert "matmul" in result["rules"]
    assert set(result["rules"].values()) == {"pass"}
    assert result["test_accuracy"] > 0.9


@exhaustive
@pytest.mark.parametrize("name", ["matmul", "conv", "lstm", "linear_cross_entropy", "batch_norm"])
def test_ferrax_check_passes_its_own_ops(name, capsys):
    assert run(capsys, "check", name)["verdict"] == "pass"


def test_attributions_keep_their_digits_beside_a_near_baseline():
    x, kernel = np.asarray(normal(3, 16)), np.asarray(normal(16, 2))
    baseline = x * np.float32(1 - 2.0**-9)  # which bfloat16 can hardly tell from x
    found = fx.attribute(lambda x: jnp.dot(x, kernel), x, 0, baseline=baseline, steps=2)
    np.testing.assert_allclose(found.values, (x - baseline) * kernel[:, 0], rtol=4 * EPSILON)
    sizes = np.abs(x) @ np.abs(kernel[:, 0])
    assert np.all(np.abs(found.completeness_error) < 4 * EPSILON * sizes)


@pytest.mark.parametrize("precision", [pytest.param(None, marks=exhaustive), "bfloat16"])
def test_an_export_is_compared_with_the_model_in_float32_on_the_cpu(precision, device):
    layer = fx.nn.Linear(16, 4, precision=precision, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.device_put(nnx.state(layer), device.device))
    x, scale = np.asarray(normal(3, 16)), jax.device_put(jnp.full((1, 4), 2.0), device.device)
    want = x.astype(float) @ np.asarray(layer.kernel[...], float)
    for model, expected in [(layer, want), (lambda x: scale * layer(x), 2 * want)]:
        device.programs.clear()
        fx.export_onnx(model, x, path="m.onnx")
        assert not any("dot_general" in text for text in device.programs)
        (got,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x})
        np.testing.assert_allclose(got, expected, atol=16 * EPSILON * np.abs(expected).max())


@exhaustive
def test_a_model_on_a_mesh_is_exported():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[1:3])):
        layer, x = fx.nn.Linear(4, 2, rngs=nnx.Rngs(0)), np.ones((2, 4), np.float32)
        fx.export_onnx(layer, x, path="m.onnx")
    (got,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x})
    np.testing.assert_allclose(got, x @ np.asarray(layer.kernel[...], float), atol=4 * EPSILON)


def test_class_weights_of_soft_labels_are_not_rounded():
    labels, weights = jax.nn.softmax(normal(8, 3)), np.float32([1.003, 2.007, 0.501])
    logits = np.asarray(normal(8, 3)) * np.arange(8, dtype=np.float32)[:, None]

    def loss(logits, labels):
        return fx.losses.cross_entropy(logits, labels, class_weights=weights)

    model = nnx.Sequential(lambda x: x)
    got = fx.evaluate(model, (logits, np.asarray(labels)), loss=loss, batch_size=2)["loss"]
    assert got == pytest.approx(float(loss(logits, labels)), rel=16 * EPSILON)
