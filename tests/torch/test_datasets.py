"""Hugging Face's data sets and encodings, and PyTorch's samplers and tensors, as the data."""

import datasets
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.utils import data as loaders
from train.job import X, Y, run
from transformers import BatchEncoding

import ferrax as fx
from ferrax.train.loop._source import Source

TABLE = datasets.Dataset.from_dict({"x": X, "y": Y})


def linear():
    return nnx.Linear(8, 2, rngs=nnx.Rngs(0))


def objective(model, batch):
    return fx.losses.cross_entropy(model(batch["x"]), batch["y"])


def trained(data, **options):
    return run(linear(), data, loss=None, objective=objective, **options)


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
def test_a_dataset_trains_as_its_arrays_do(kind, tmp_path):
    table = TABLE.with_format(kind)
    trained(table, validation=table, epochs=1, checkpoint_dir=tmp_path)
    got = trained(table, validation=table, checkpoint_dir=tmp_path)
    assert got == trained({"x": X, "y": Y}, validation={"x": X, "y": Y})


def test_streams_of_examples_and_data_sets_of_batches():
    want = trained(list(fx.data.batches({"x": X, "y": Y}, 16)))
    assert trained(TABLE.to_iterable_dataset()) == want
    assert trained(TABLE.to_iterable_dataset().batch(16)) == want
    assert trained(lambda: TABLE.batch(16)) == want
    with pytest.warns(UserWarning, match="taken for a whole batch"):
        assert trained(TABLE.batch(16)) == want


@pytest.mark.parametrize(
    ("column", "advice"), [(["a", "b"], r"remove_columns\(\['c'\]\)"), ([[1], [1, 2]], "'c'.*Pad")]
)
def test_a_column_that_is_no_array_is_named(column, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        trained(datasets.Dataset.from_dict({"x": X[:2], "y": Y[:2], "c": column}))


def stream():
    return datasets.Dataset.from_dict({"i": range(32)}).to_iterable_dataset(4).shuffle(seed=0)


def nested_sampler():
    rows = [{"i": i} for i in range(32)]
    sampler = loaders.DistributedSampler(rows, num_replicas=1, rank=0)
    return loaders.DataLoader(rows, batch_sampler=loaders.BatchSampler(sampler, 8, False))


@pytest.mark.parametrize(
    "build", [lambda: stream().batch(8), lambda: loaders.DataLoader(stream(), 8), nested_sampler]
)
def test_each_epoch_has_a_new_order_that_can_be_repeated(build):
    source = Source("data", build(), 8)
    first, second, again = ([i for b in source.epoch(e) for i in b["i"]] for e in (0, 1, 0))
    assert first == again != second
    assert sorted(second) == list(range(32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_tensors_that_numpy_cannot_take(dtype):
    x = torch.tensor(X).to(dtype).T.requires_grad_()
    for inputs in x, [x[:3], x[3:]]:
        got = fx.predict(nnx.Sequential(lambda x: x), inputs)
        assert f"torch.{got.dtype}" == str(dtype)
        np.testing.assert_array_equal(got.astype(np.float32), x.detach().float())


def test_a_tokenizers_output_in_a_tuple():
    class Classifier(nnx.Linear):
        def __call__(self, encoded):
            return super().__call__(encoded["input_ids"])

    def losses(data):
        options = {"loss": fx.losses.cross_entropy, "optimizer": optax.sgd(0.1), "progress": False}
        return fx.fit(Classifier(8, 2, rngs=nnx.Rngs(0)), data, **options)["loss"]

    encoded = BatchEncoding({"input_ids": torch.tensor(X)})
    assert losses((encoded, Y)) == losses(({"input_ids": X}, Y))
    assert losses([(encoded, Y)]) == losses([({"input_ids": X}, Y)])


def test_rows_of_token_ids_are_examples():
    table = datasets.Dataset.from_dict({name: [[1, 2, 3]] * 4 for name in ("input_ids", "labels")})
    for data in table, table.to_iterable_dataset(), lambda: table:
        assert [batch["labels"].shape for batch in Source("data", data, 2).epoch()] == [(2, 3)] * 2
    with pytest.raises(TypeError, match=r"data\['train'\]"):
        trained(datasets.DatasetDict(train=table))


@pytest.mark.parametrize("kind", [None, "numpy", "torch", "jax"])
@pytest.mark.parametrize("column", [[1, 3_000_000_000], [[1.0], [1e39]]])
def test_a_number_that_does_not_fit_32_bits_is_refused_in_any_format(kind, column):
    table = datasets.Dataset.from_dict({"t": column}).with_format(kind)
    with pytest.raises(ValueError, match=r"column 't'.*does not fit"):
        fx.predict(nnx.Sequential(lambda x: x), table)
    assert fx.predict(nnx.Sequential(lambda x: x), table.select([0]))["t"].item() == 1
