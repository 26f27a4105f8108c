import io
import math
import re
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses, nn

X = normal(50, 4)
Y = (X[:, 0] > 0).astype(np.int32)


def linear():
    return nn.Linear(4, 2, rngs=nnx.Rngs(0))


def fit(model, data=(X, Y), **options):
    defaults = {"loss": losses.cross_entropy, "optimizer": optax.sgd(0.5), "progress": False}
    return fx.fit(model, data, **{"epochs": 2, "batch_size": 16, **defaults, **options})


def test_full_batches_follow_gradient_descent_in_numpy():
    model = linear()
    w, b, t, want = np.array(model.kernel[...], float), np.zeros(2), X[:, :2], []
    for _ in range(4):
        error = X @ w + b - t
        want.append(np.mean(error**2))
        w, b = w - X.T @ error / error.size, b - error.sum(0) / error.size
    history = fit(model, (X, t), loss=losses.mse, epochs=4, batch_size=50)
    assert_close(history["loss"], want, terms=50)
    assert_close(model.kernel[...], w, terms=50)


@pytest.mark.slow
def test_a_short_last_batch_counts_with_its_true_weight():
    model = linear()
    history = fit(model, optimizer=optax.sgd(0.0), validation=(X, Y), metrics=["accuracy"])
    loss = optax.softmax_cross_entropy_with_integer_labels(model(X), Y).mean()
    accuracy = np.mean(np.argmax(model(X), 1) == Y)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert_close(
        np.array(list(history.values())), [np.array([[loss] * 2, [accuracy] * 2] * 2)], terms=50
    )


@pytest.mark.slow
def test_an_optimizer_that_reads_the_loss():
    optimizer = optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau())
    first, second = fit(linear(), optimizer=optimizer)["loss"]
    assert second < first


@pytest.mark.slow
def test_the_seed_sets_the_run():
    first, again, other = (fit(linear(), seed=seed)["loss"] for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.slow
def test_modes_and_batch_statistics():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), linear())
    model.eval()
    history = fit(model, (X + 3, Y), validation=(X + 3, Y))
    assert model.layers[1].deterministic
    assert (model.layers[0].mean[...] > 0.1).all()
    assert_close(history["val_loss"][-1], losses.cross_entropy(model(X + 3), Y), terms=50)


def test_a_bad_label_is_named_and_the_weights_are_kept():
    model, labels = linear(), np.where(np.arange(50) == 40, 7, Y)
    with pytest.raises(ValueError, match="label 7 is outside the range 0 to 1"):
        fit(model, (X, labels))
    assert np.isfinite(model.kernel[...]).all()
    with pytest.raises(ValueError, match="label 7"):
        fit(model, validation=(X, labels))


@pytest.mark.slow
def test_divergence_stops_the_run_with_finite_weights():
    model = linear()
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        fit(model, (X, X[:, :2]), loss=losses.mse, optimizer=optax.sgd(1e3), epochs=20)
    assert np.isfinite(model.kernel[...]).all()


@pytest.mark.slow
def test_progress_in_a_log_is_short_and_stays_text(capsys, monkeypatch):
    monkeypatch.setattr("ferrax.train.loop._progress._Log.PERIOD", math.inf)  # no line by the clock
    fit(linear(), epochs=30, progress=True, metrics={"[red]\x1b": lambda p, y: jnp.ones(())})
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 11)
    assert "epoch 30/30 [####################]" in err
    assert r"[red]\x1b 1.000" in err


@pytest.mark.slow
def test_progress_in_a_terminal_is_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for name, value in {"TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    fit(linear(), progress=True, metrics={name * 30: "grad_norm" for name in "abc"})
    assert re.search("epoch 2/2.*a{30}.* rows/s", terminal.getvalue())
    assert "━" in terminal.getvalue()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": X}, TypeError, "pair"),
        ({"data": (X, Y[:3])}, ValueError, "same number of rows"),
        ({"data": (X[:0], Y[:0])}, ValueError, "no rows"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"epochs": 0}, ValueError, "epochs must be"),
        ({"batch_size": 2.5}, ValueError, "batch_size must be"),
        ({"metrics": ["acc"]}, ValueError, "Unknown metric 'acc'"),
        ({"metrics": ["accuracy"] * 2}, ValueError, "a name twice"),
        ({"optimizer": optax.adam}, TypeError, "optax transformation"),
        ({"loss": "mse"}, TypeError, "loss must be a function"),
        ({"loss": lambda p, y: p}, ValueError, "Take its mean"),
        ({"loss": lambda model, batch: 0}, TypeError, "as objective="),
        ({"data": iter([(X, Y)])}, TypeError, "Pass the generator function"),
        ({"data": lambda: []}, ValueError, "gave no batches"),
        ({"data": lambda: (X, Y)}, TypeError, r"return \[batch\]"),
        ({"data": list(zip(X, Y, strict=True))}, TypeError, "must be a whole batch"),
        ({"data": ([[1, 2], [3]], [0, 1])}, ValueError, "Pad them"),
        ({"data": "train.csv"}, TypeError, "pair of arrays"),
        ({"data": (X, Y.astype(str))}, TypeError, "Encode them as numbers"),
        ({"frozen": "kern"}, ValueError, "matches no parameter"),
        ({"frozen": ["kernel", "bias"]}, ValueError, "no parameter to train"),
        ({"average": 1}, ValueError, "average must be"),
        ({"precision": "half"}, ValueError, "precision must be"),
        ({"mesh": 4}, TypeError, "jax.make_mesh"),
        ({"shard_state": True}, ValueError, "needs mesh="),
        ({"data_axes": "data"}, ValueError, "needs mesh="),
        ({"drop_last": True, "batch_size": 51}, ValueError, "leaves no batch"),
        ({"batch_weight": 3}, TypeError, "function of a batch"),
        ({"batch_weight": lambda batch: batch[1]}, ValueError, "Take its sum"),
        ({"batch_weight": lambda batch: -batch[1].sum()}, ValueError, "0 or more"),
        ({"data": [(X[0], X[0, :2])]}, TypeError, "must be a whole batch"),
        ({"callbacks": [fx.train.EarlyStopping()]}, ValueError, "Pass validation="),
    ],
)
def test_mistakes_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        fit(linear(), **options)
