"""Labels that are out of range or ignored, in scores, updates and early stopping."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses

IDENTITY = nnx.Sequential(lambda x: x)
LOGITS = normal(6, 3)
# In batches of two, these have two labels, none, and one.
LABELS = np.array([LOGITS[0].argmax(), LOGITS[1].argmin(), -1, -1, LOGITS[4].argmax(), -1])
KEPT = LABELS >= 0
LOG_P = LOGITS - np.log(np.exp(LOGITS.astype(float)).sum(1, keepdims=True))
LOSS = -LOG_P[KEPT, LABELS[KEPT]].mean()
IGNORING = functools.partial(losses.cross_entropy, ignore_index=-1)


def linear():
    return nnx.Linear(3, 3, rngs=nnx.Rngs(0))


def fit(model, data, **options):
    defaults = {"loss": IGNORING, "optimizer": optax.adamw(0.1), "epochs": 1, "progress": False}
    return fx.fit(model, data, **defaults | options)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [3, -1, 1.5, np.nan])
def test_accuracy_refuses_a_label_that_is_no_class(bad):
    labels = np.array([0, 1, bad, bad], np.asarray(bad).dtype)
    with pytest.raises(ValueError, match=f"label {bad} is not one of the classes 0 to 2"):
        fx.evaluate(IDENTITY, (np.eye(4, 3), labels), metrics="accuracy")


@pytest.mark.slow
def test_such_a_label_stops_a_run_whose_loss_does_not_notice():
    def loss(logits, labels):
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 3)).mean()

    with pytest.raises(ValueError, match="label 3 is not one of the classes"):
        fit(linear(), (LOGITS, np.arange(6) % 4), loss=loss, metrics="accuracy")


def masked_accuracy(logits, labels):
    return jnp.mean(logits.argmax(-1) == labels, where=labels >= 0)


def with_metric(model, batch):
    loss = losses.cross_entropy(model(batch[0]), batch[1], -1)
    return loss + 0 * jnp.ones(2).sum(), {"accuracy": model(batch[0]).argmax(-1) == batch[1]}


SPELLINGS = {
    "partial": {"loss": IGNORING, "metrics": "accuracy"},
    "lambda": {"loss": lambda z, y: IGNORING(z, y), "metrics": "accuracy"},
    "jitted nll": {
        "loss": jax.jit(lambda z, y: losses.nll(jax.nn.log_softmax(z), y, -1)),
        "metrics": "accuracy",
    },
    "weights": {
        "loss": lambda z, y: losses.cross_entropy(z, y, weights=y >= 0),
        "metrics": {"accuracy": lambda z, y: z.argmax(-1) == y},
    },
    "objective": {"objective": with_metric},
    "batch_weight": {
        "loss": IGNORING,
        "metrics": {"accuracy": masked_accuracy},
        "batch_weight": lambda b: (b[1] >= 0).sum(),
    },
}


@pytest.mark.slow
@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ignored_labels_count_for_nothing(spelling):
    options = SPELLINGS[spelling] | {"batch_size": 2}
    scores = fx.evaluate(IDENTITY, (LOGITS, LABELS), **options)
    assert_close(scores, {"loss": LOSS, "accuracy": 2 / 3}, terms=3)
    scores = fx.evaluate(IDENTITY, (LOGITS[2:4], LABELS[2:4]), **options)
    assert np.isnan([scores["loss"], scores["accuracy"]]).all()


@pytest.mark.slow
def test_each_call_of_a_loss_is_read_with_its_own_ignore_index():
    labels = np.array([0, 0, 1, 1, 0, 2])
    for ignored in 0, 1:
        kept, loss = labels != ignored, lambda z, y, i=ignored: losses.cross_entropy(z, y, i)
        scores = fx.evaluate(IDENTITY, (LOGITS, labels), loss=loss, batch_size=2)
        assert_close(scores["loss"], -LOG_P[kept, labels[kept]].mean(), terms=4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.nll])
def test_class_weights_inside_a_function_weigh_the_batches(loss):
    labels, weights = np.array([0, 0, 1, 1, 0, 2]), np.array([0.01, 2, 30])
    options = {"loss": lambda z, y: loss(z, y, class_weights=weights), "batch_size": 2}
    want = np.average(-LOG_P[range(6), labels], weights=weights[labels])
    assert_close(fx.evaluate(IDENTITY, (LOG_P, labels), **options)["loss"], want, terms=6)


@pytest.mark.slow
def test_a_metric_that_is_one_number_is_weighted_by_rows():
    metrics = {"labeled": lambda z, y: jnp.mean(y >= 0), "masked": masked_accuracy}
    scores = fx.evaluate(IDENTITY, (LOGITS, LABELS), loss=IGNORING, metrics=metrics, batch_size=2)
    assert_close(scores, {"loss": LOSS, "labeled": 1 / 2, "masked": (1 / 2 + 1) / 2}, terms=3)


def wrapped(z, y):
    """The loss twice, under remat, vmap, a loop and guards, and beside another term."""
    first = jax.lax.cond((y >= 0).any(), lambda: jax.checkpoint(IGNORING)(z, y + 0), lambda: 0.0)
    each = jax.vmap(lambda scale, y=y + 0: IGNORING(scale * z, y))
    second = jax.lax.map(each, jnp.ones((1, 2))).mean()
    return (first + jnp.nan_to_num(second)) / 2 + 1e-12 * (z**2).mean()


def normalized(z, y):
    return losses.cross_entropy(z, y, weights=(y >= 0) / (y >= 0).sum())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [wrapped, normalized])
def test_the_divisor_is_found_in_a_larger_loss(loss):
    scores = fx.evaluate(IDENTITY, (LOGITS, LABELS), loss=loss, batch_size=2)
    assert_close(scores["loss"], LOSS, terms=3)


def two_divisors(z, y):
    return IGNORING(z, y) + IGNORING(z, y[::-1])


def weighted_by_predictions(z, y):
    return IGNORING(z, y, weights=jnp.exp(z[:, 0]))


@pytest.mark.slow
def test_two_divisors_give_one_warning_and_nan_if_they_count_nothing():
    with pytest.warns(UserWarning, match="Pass batch_weight=") as caught:
        scores = fx.evaluate(
            IDENTITY, (LOGITS[:3], np.full(3, -1)), loss=two_divisors, batch_size=2
        )
    assert len(caught) == 1
    assert np.isnan(scores["loss"])


@pytest.mark.exhaustive
def test_a_divisor_that_does_not_follow_from_the_batch_gives_way_to_the_rows():
    with pytest.warns(UserWarning, match="Pass batch_weight="):
        scores = fx.evaluate(IDENTITY, (LOGITS, LABELS), loss=weighted_by_predictions, batch_size=2)
    each = -LOG_P[range(6), LABELS]
    want = (np.average(each[:2], weights=np.exp(LOGITS[:2, 0])) + 0 + each[4]) / 3
    assert_close(scores["loss"], want, terms=6)


@pytest.mark.exhaustive
def test_a_mean_for_each_row_weighs_the_rows():
    data, each = (LOGITS.reshape(3, 2, 3), LABELS.reshape(3, 2)), -LOG_P[range(6), LABELS]
    options = {"loss": lambda z, y: jax.vmap(IGNORING)(z, y).mean(), "batch_size": 2}
    want = (each[:2].mean() + 0 + each[4]) / 3
    assert_close(fx.evaluate(IDENTITY, data, **options)["loss"], want, terms=6)


@pytest.mark.slow
def test_the_other_terms_of_a_batch_without_labels_are_trained_on():
    x, model = LOGITS[2:4], linear()
    want = -(x @ np.asarray(model.kernel[...])).mean(0) * 2 / 3
    options = {"loss": lambda z, y: IGNORING(z, y) + (z**2).mean(), "optimizer": optax.sgd(1.0)}
    fit(model, (x, LABELS[2:4]), **options)
    assert_close(model.bias[...], want, terms=6)


@pytest.mark.exhaustive
def test_a_language_models_loss_over_no_target_is_nan():
    sizes = {"context_length": 3, "features": 4, "num_heads": 1, "num_layers": 1}
    model, ids = fx.models.GPT(5, **sizes, rngs=nnx.Rngs(0)), np.ones((2, 3), int)
    scores = fx.evaluate(model, (ids, -100 * ids), objective=lambda m, b: m.loss(*b))
    assert np.isnan(scores["loss"])


@pytest.mark.slow
def test_a_batch_without_labels_changes_nothing_in_a_run():
    batches, seen = list(fx.data.batches((LOGITS, LABELS), 2)), []
    watch = fx.train.Callback()
    watch.on_scores = lambda run, step, scores: seen.append(scores["loss"])
    options = {"loss": lambda z, y: IGNORING(z, y), "metrics": ["accuracy", "grad_norm"]}
    got = fit(model := linear(), batches, callbacks=[watch], **options)
    want = fit(without := linear(), batches[::2], **options)
    assert_close((dict(got), nnx.state(model)), (dict(want), nnx.state(without)))
    assert np.isnan(seen).tolist() == [False, True, False]
    found = fx.train.find_learning_rate(linear(), batches[1:], loss=IGNORING, steps=4, high=1e-5)
    assert_close(found.losses, [IGNORING(linear()(batches[2][0]), batches[2][1])] * 2, terms=100)


@pytest.mark.slow
def test_early_stopping_takes_no_empty_validation_for_the_best():
    none, data = (LOGITS[2:4], LABELS[2:4]), (LOGITS[:2], LABELS[:2])
    held_out, stopping = iter([none, data, none, none]), fx.train.EarlyStopping(patience=2)
    options = {"validation": lambda: [next(held_out)], "callbacks": [stopping], "epochs": 9}
    history = fit(model := linear(), data, **options)
    assert np.isnan(history["val_loss"]).tolist() == [True, False, True, True]
    assert_close(IGNORING(model(data[0]), data[1]), history["val_loss"][1], terms=3)
    with pytest.raises(ValueError, match="no best epoch"):
        fit(model, data, **options | {"validation": none})


def test_the_history_shows_control_characters_as_text():
    history = fx.History({"loss": [1.0], "a\x1b[2J\n": [2.0], "empty": []})
    assert repr(history) == r"History(epochs=1, loss=1, a\x1b[2J\n=2)"
    with pytest.raises(ValueError, match=r"'a\\x1b'"):
        fx.train.EarlyStopping("a\x1b")
