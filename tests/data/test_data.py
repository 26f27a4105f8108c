import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrax import data


def test_digits_have_the_published_class_counts():
    x, y = data.digits()
    assert (x.shape, x.dtype, x.min(), x.max()) == ((1797, 64), np.float32, 0, 1)
    assert np.bincount(y).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@given(st.integers(1, 50), st.integers(1, 60), st.none() | st.integers(0, 9))
def test_batches_hold_each_row_once_and_keep_rows_together(rows, size, seed):
    ids = np.arange(rows)
    parts = list(data.batches({"a": ids, "b": -ids}, size, seed=seed))
    assert sorted(np.concatenate([part["a"] for part in parts])) == ids.tolist()
    assert all((part["a"] == -part["b"]).all() for part in parts)
    assert all(len(part["a"]) == size for part in parts[:-1])


@given(st.lists(st.integers(0, 3), min_size=5, max_size=80), st.integers(0, 9))
def test_a_stratified_split_is_a_partition_with_equal_shares(labels, seed):
    y = np.array(labels)
    (train, _), (test, held) = data.split(np.arange(len(y)), y, stratify=True, seed=seed)
    assert sorted([*train, *test]) == list(range(len(y)))
    assert len(test) == round(len(y) / 5)
    assert (
        np.abs(
            np.bincount(held, minlength=4) - np.bincount(y, minlength=4) * len(test) / len(y)
        ).max()
        <= 1
    )


@given(st.permutations(range(20)), st.sampled_from([lambda i: i, lambda i: i // 3, str]))
def test_pandas_rows_keep_their_labels_whatever_the_index(order, label):
    frame = pd.DataFrame({0: order, "b": 1.5, "y": [-i for i in order]}, map(label, order))
    for x in (frame[[0, "b"]], frame[[0, "b"]].to_numpy()):
        for parts in (data.split(x, frame["y"]), list(data.batches((x, frame["y"]), 6, seed=1))):
            ids = np.concatenate([np.asarray(inputs)[:, 0] for inputs, _ in parts])
            assert np.concatenate([y for _, y in parts]).tolist() == (-ids).tolist()
            assert sorted(ids) == list(range(20))


def test_a_series_of_text_stratifies():
    y = pd.Series(["a"] * 5 + ["b"] * 10, range(15, 0, -1))
    assert data.split(y, y, stratify=True)[1][1].tolist() == ["a", "b", "b"]
    with pytest.raises(ValueError, match="Remove the rows with no label"):
        data.split(y, y.where(y == "b"), stratify=True)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match=r"\(3,\), \(4,\)"):
        data.split(np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="leaves one side empty"):
        data.split(np.ones(2), np.ones(2))
    with pytest.raises(TypeError, match=r"np\.asarray"):
        data.batches([1, 2], 1)
