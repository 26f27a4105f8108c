"""A tokenizer's output as the inputs of `fit`, `evaluate` and `predict`."""

import collections
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close

import ferrax as fx
from ferrax import models

IDS = np.random.default_rng(0).integers(2, 9, (2, 4))
MASK, TYPES, LABELS = np.array([[1, 1, 1, 1], [1, 1, 0, 0]]), np.tri(2, 4, dtype=int), np.arange(2)
ENCODED = {"input_ids": IDS, "attention_mask": MASK}
SIZES = {"features": 4, "mlp_features": 4, "num_heads": 1, "num_layers": 1}
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "head_dropout": 0.0}
pytestmark = pytest.mark.slow


@functools.cache
def bert():
    model = models.Bert(models.BertConfig(9, **SIZES, **NO_DROPOUT), 2, rngs=nnx.Rngs(0))
    model.eval()
    return model


@jax.jit
def call(ids, mask, types):
    return bert()(ids, mask, token_type_ids=types)


def test_each_form_gives_the_logits_of_ids_and_mask():
    model = bert()
    want = call(IDS, MASK, 0 * TYPES)
    assert not np.allclose(want, call(IDS, MASK | 1, 0 * TYPES), rtol=1e-3, atol=0)
    as_lists = collections.UserDict({name: x.tolist() for name, x in ENCODED.items()})
    for inputs in as_lists, (IDS, MASK), [[IDS, MASK]]:
        assert_close(fx.predict(model, inputs), want, terms=4)
    typed = fx.predict(model, ENCODED | {"token_type_ids": TYPES, "label": LABELS})
    assert_close(typed, call(IDS, MASK, TYPES), terms=4)


def test_a_classifier_trains_with_metrics():
    model = nnx.clone(bert())
    logits = np.array(call(IDS, MASK, 0 * TYPES), float)
    want = {
        "loss": np.mean(np.log(np.exp(logits).sum(1)) - logits[[0, 1], LABELS]),
        "accuracy": np.mean(logits.argmax(1) == LABELS),
    }
    options = {"loss": fx.losses.cross_entropy, "metrics": ["accuracy"]}
    data, held_out = (collections.UserDict(ENCODED), LABELS), ENCODED | {"labels": LABELS}
    options |= {"optimizer": optax.sgd(0.1), "epochs": 1, "progress": False}
    history = fx.fit(model, data, validation=held_out, **options)
    assert_close({name: history[name][0] for name in want}, want, terms=4)
    assert history["val_loss"][0] < want["loss"]


@pytest.mark.exhaustive
def test_a_language_model_and_a_model_with_the_names_of_transformers():
    class Named(nnx.Module):
        def __call__(self, input_ids, attention_mask=None):
            return input_ids * attention_mask

    np.testing.assert_array_equal(fx.predict(Named(), ENCODED), IDS * MASK)
    model = models.Llama(models.LlamaConfig(9, **SIZES), rngs=nnx.Rngs(0))
    left = MASK[:, ::-1]
    assert_close(fx.predict(model, (IDS, left)), fx.compile(model)(IDS, left), terms=4)


def test_a_tokenizers_output_is_split_and_batched():
    (inputs, labels), _ = fx.data.split(collections.UserDict(ENCODED), LABELS, held_out=0.5)
    np.testing.assert_array_equal(inputs["attention_mask"], MASK[labels])
    _, last = fx.data.batches(collections.UserDict(ENCODED), 1)
    np.testing.assert_array_equal(last["input_ids"], IDS[1:])


@pytest.mark.parametrize(
    ("inputs", "advice"),
    [
        ((MASK, IDS), "may hold only 1"),
        ([IDS, MASK], r"pass the tuple \(ids, mask\)"),
        ((IDS, TYPES, MASK), r"must be \(ids, mask\)"),
        ({"input_ids": IDS, "mask": MASK}, "Rename or remove"),
    ],
)
def test_what_could_be_misread_is_refused(inputs, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        fx.predict(bert(), inputs)


def test_labels_that_may_not_be_shifted_yet_are_not_taken_for_targets():
    with pytest.raises(TypeError, match="must be a pair"):
        fx.evaluate(bert(), ENCODED | {"labels": IDS}, loss=fx.losses.cross_entropy)
