"""Rows for a model whose columns have no names, and the header that pandas writes above them."""

import json

import numpy as np
import pandas as pd
import pytest
from data.tables import new_rows, read, values
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrax.cli import _bundle, main
from ferrax.data.dataset import read_dataset
from ferrax.data.files import DataError
from ferrax.data.preprocessing import Encoder, Target
from ferrax.data.tabular.examples import TableOptions

RNG = np.random.default_rng(0)
FEATURES = {
    "floats": RNG.normal(5, 1, (60, 4)).round(2),
    "integers": RNG.integers(0, 50, (60, 4)),
    "words": RNG.choice(["red", "green"], (60, 4)),
}
LABELS = RNG.integers(0, 3, 60)


def frame(kind, place, labels=LABELS):
    table = pd.DataFrame(FEATURES[kind])
    table.insert(place, "y", labels)
    return table.set_axis(range(5), axis=1)


def bare(table):
    return table.to_csv(header=False, index=False)


@pytest.mark.slow
@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(FEATURES)),
    st.sampled_from([0, 2, 4]),
    st.sampled_from(["all", "dropped", "renumbered"]),
    st.sampled_from([{}, {"index": False}, {"sep": ";"}, {"header": False, "index": False}]),
    st.sampled_from([{"header": False, "index": False}, {"index": False}, {}]),
    st.integers(3, 30),
)
def test_each_way_that_pandas_writes_rows(tmp_path_factory, kind, place, form, new, old, rows):
    folder, table = tmp_path_factory.mktemp("t"), frame(kind, place)
    dataset = read(folder, table.to_csv(**old), str(place))
    part = table.sample(rows, random_state=rows)
    inputs = part.drop(columns=place)
    given = {"all": part, "dropped": inputs, "renumbered": inputs.set_axis(range(4), axis=1)}[form]
    options = {"header": False} if "header" in new and "header" not in old else {}
    assert new_rows(folder, dataset, given.to_csv(**new), **options)[0] == inputs.T.values.tolist()


@pytest.mark.parametrize("content", ["0,1,2,3\n1,2,3,4\n2,3,4,5\n", "0,1,2,3\n0,1,1,3\n2,1,2,3\n"])
def test_a_first_row_that_could_be_data_needs_an_option(tmp_path, content):
    dataset = read(tmp_path, bare(frame("integers", 4)), "4")
    for call in (
        lambda: new_rows(tmp_path, dataset, content),
        lambda: read(tmp_path, content, "3"),
    ):
        with pytest.raises(DataError, match=r"row 1: .* Pass --header or --no-header"):
            call()
    for header in (True, False):
        assert len(new_rows(tmp_path, dataset, content, header=header)[0][0]) == 3 - header


def test_training_keeps_a_row_that_only_starts_as_a_header_does(tmp_path):
    assert values(read(tmp_path, "0,1,2,92\n5,6,7,8\n", "3"))[-1] == [92, 8]
    assert values(read(tmp_path, "0,1\n0.5,7\n1.5,8\n2.5,9\n", "1"))[-1] == [7, 8, 9]


@pytest.mark.parametrize("header", [False, True])
def test_a_title_gets_no_prediction(tmp_path, header):
    table = frame("floats", 0)
    content = "Report,,,,\n,,,,\n" + table.to_csv(header=header, index=False)
    got, _ = new_rows(tmp_path, read(tmp_path, bare(table), "0"), content)
    assert got == FEATURES["floats"].T.tolist()


def test_a_header_in_another_order_is_followed(tmp_path):
    dataset = read(tmp_path, "0,5,6\n1,7,8\n", "0")
    assert new_rows(tmp_path, dataset, "2,1\n20,10\n", header=True)[0] == [[10], [20]]


@pytest.mark.parametrize("names", [[2, 0, 3, 1], [1, 2, 3, 4], [7, 8, 9, 10], [4, 0, 1, 2, 3]])
@pytest.mark.parametrize(
    ("kind", "rows"), [("floats", 1), ("words", 1), ("integers", 20), ("hundreds", 1)]
)
def test_a_reordered_or_shifted_header_gets_no_prediction(tmp_path, names, kind, rows):
    table = frame("integers", 4) + 100 if kind == "hundreds" else frame(kind, 4)
    dataset, new = read(tmp_path, bare(table), "4"), table.iloc[:rows, : len(names)]
    for index in (False, True):
        with pytest.raises(DataError, match="Pass --header or --no-header"):
            new_rows(tmp_path, dataset, new.to_csv(header=names, index=index))


@pytest.mark.parametrize(
    "rows",
    [
        [[2, 0, 3, 1], *RNG.integers(0, 10, (40, 4))],
        [[1, 2, 3, 4], *RNG.integers(0, 6, (40, 4))],
        RNG.permuted(np.tile(np.arange(7), (40, 1)), axis=1),  # rankings
        np.arange(1, 41)[:, None] + np.arange(4),  # windows of a series
    ],
)
def test_small_integers_in_another_order_are_data(tmp_path, rows):
    inputs = pd.DataFrame(np.array(rows))
    table = inputs.assign(y=LABELS[: len(rows)])
    dataset = read(tmp_path, bare(table), "-1", header=False, keep=["0"])
    for count in (1, 2, 5, 40):
        assert (
            new_rows(tmp_path, dataset, bare(inputs[:count]))[0] == inputs[:count].T.values.tolist()
        )


def test_an_index_does_not_take_the_place_of_the_target(tmp_path):
    table = frame("floats", 4)
    dataset = read(tmp_path, bare(table), "4")
    with pytest.raises(DataError, match="seems to start with an index"):
        new_rows(tmp_path, dataset, table.drop(columns=4).to_csv(header=False))


@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("labels", [LABELS, np.array(["a", "b", "c"])[LABELS], LABELS + 99.5])
def test_format_1_refuses_rows_that_end_in_an_ignored_column(tmp_path, kind, place, labels):
    table = frame(kind, place, labels)
    dataset, want = read(tmp_path, bare(table), str(place)), FEATURES[kind].T.tolist()
    shifted = table.drop(columns=place).assign(last=table[4])
    for rows in (1, 60):
        with pytest.raises(DataError, match=r"format 1 .* Give only the model's 4 inputs"):
            new_rows(tmp_path, dataset, bare(shifted[:rows]), exact_width=False)
    for rows in (table, table.drop(columns=place)):
        assert new_rows(tmp_path, dataset, bare(rows), exact_width=False)[0] == want


def test_format_1_refuses_a_feature_that_looks_like_the_labels(tmp_path):
    content = bare(pd.DataFrame(RNG.integers(0, 2, (60, 4))))
    with pytest.raises(DataError, match="format 1"):
        new_rows(tmp_path, read(tmp_path, content, "0"), content, exact_width=False)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_the_command_knows_the_format(tmp_path, capsys, version):
    table = frame("floats", 0)
    dataset = read(tmp_path, bare(table), "0")
    encoder, target = Encoder.learn(dataset.inputs, dataset), Target.choose(dataset, None)[0]
    bundle = _bundle.Bundle(encoder, target, {"hidden_features": [2]}, version)
    bundle.save(bundle.model(), tmp_path)
    table[0] = 5.5
    table.to_csv(tmp_path / "new.csv")
    code = main(["predict", str(tmp_path), str(tmp_path / "new.csv"), "--json"])
    out, err = capsys.readouterr()
    assert (code == 2 and "format 1" in err) if version == 1 else json.loads(out)["rows"] == 60


@pytest.mark.parametrize(
    "x", [np.ones((20, 3)), np.full((20, 3), np.nan), np.tile(np.eye(4, dtype="u1"), (20, 1, 1))]
)
def test_arrays_whose_rows_are_all_alike_are_refused(tmp_path, x):
    np.savez(tmp_path / "a.npz", x=x, y=LABELS[:20])
    dataset = read_dataset(tmp_path / "a.npz", None, TableOptions())
    with pytest.raises(DataError, match="inputs are constant"):
        Encoder.learn(dataset.inputs, dataset)


def test_constant_features_of_arrays_get_a_note(tmp_path):
    np.savez(tmp_path / "a.npz", x=FEATURES["floats"] * [1, 0, 1, np.nan], y=LABELS)
    assert read_dataset(tmp_path / "a.npz", None, TableOptions()).notes == [
        "no effect from 2 of the features, which are constant: index 1, 3"
    ]
