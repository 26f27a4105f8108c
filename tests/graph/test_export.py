import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses, nn
from ferrax.graph import state_arrays

X, Y = normal(6, 4), np.arange(6, dtype=np.int32) % 3


def build():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.Linear(4, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nn.Swish(),
        nnx.Dropout(0.2, rngs=rngs),
        nn.Linear(8, 3, rngs=rngs),
    )
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


@fx.compile(static_argnums=4)
def step(model, optimizer, x, y, reduction="mean"):
    loss = lambda m: losses.cross_entropy(m(x), y, reduction=reduction)  # noqa: E731
    value, grads = fx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


@pytest.mark.slow
def test_a_model_and_a_step_run_with_only_jax(tmp_path):
    model, optimizer = build()
    fx.export(step, model, optimizer, X, Y, "sum", symbolic_batch=True, path=tmp_path / "step")
    np.savez(tmp_path / "model.npz", **state_arrays(model))
    np.savez(tmp_path / "optimizer.npz", **state_arrays(optimizer))
    np.savez(tmp_path / "data.npz", x=X[:5], y=Y[:5])
    want = [step(model, optimizer, X[:5], Y[:5], "sum") for _ in range(3)]
    model.eval()
    exported = fx.export(model, X, symbolic_batch=True, path=tmp_path / "model")
    assert exported.platforms == ("cpu", "cuda", "tpu")

    code = """
import sys; sys.modules.update(dict.fromkeys(["ferrax", "flax", "optax"]))
import jax, numpy as np
step, model = (jax.export.deserialize(bytearray(open(f, "rb").read())) for f in ["step", "model"])
*state, data = (dict(np.load(f"{name}.npz")) for name in ["model", "optimizer", "data"])
losses = []
for _ in range(3):
    loss, *state = step.call(*state, data["x"], data["y"])
    losses.append(loss)
np.savez("out.npz", losses=losses, logits=model.call(data["x"][:2]))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    with np.load(tmp_path / "out.npz") as out:
        assert_close(out["losses"], np.array(want), terms=24)
        assert_close(out["logits"], model(X[:2]), terms=8)


@pytest.mark.slow
def test_exporting_changes_nothing_and_gradients_come_out_as_plain_dicts():
    model, _ = build()
    exported = fx.export(fx.grad(lambda m, x: m(x).sum()), model, x=X, platforms="cpu")
    assert model.layers[3].rngs.count[...] == 0
    grads, state = jax.export.deserialize(exported.serialize()).call(state_arrays(model), x=X)
    assert_close(grads["layers.4.bias"], np.full(3, 6.0))
    assert state["layers.3.rngs.count"] == 1


def test_a_stored_export_still_runs():
    """The file holds tanh(x @ ones((4, 3)) + 1), with a symbolic batch."""
    stored = (Path(__file__).parents[1] / "fixtures" / "export-1.jax").read_bytes()
    got = jax.export.deserialize(bytearray(stored)).call(X)
    assert_close(got, np.tanh(X.astype(float) @ np.ones((4, 3)) + 1), terms=4)


def test_mistakes(tmp_path, monkeypatch):
    model, _ = build()
    model.eval()
    with pytest.raises(ValueError, match="cpu, cuda, rocm, tpu"):
        fx.export(model, X, platforms=["gpu"])
    with pytest.raises(ValueError, match="share their first axis"):
        fx.export(lambda a, b: a @ b, X, X.T, symbolic_batch=True)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "old").write_text("kept")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="Nothing was written: No space"):
        fx.export(model, X, path=tmp_path / "old")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["kept"]
