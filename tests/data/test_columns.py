"""What a column is taken for: numbers, codes, labels or row numbers."""

import numpy as np
import pytest
from data.tables import read, values
from hypothesis import given
from hypothesis import strategies as st

from ferrax.data.dataset import from_arrays
from ferrax.data.files import DataError
from ferrax.data.preprocessing import Encoder, Target

NOISE = np.random.default_rng(0).normal(size=40).round(2).tolist()


def table(delimiter=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def predicted_labels(folder, labels, task=None, **options):
    """What a model that is always right would print."""
    dataset = read(folder, table(";", a=NOISE[: len(labels)], kind=labels), **options)
    target, indices, _ = Target.choose(dataset, task)
    return [target.classes[i] for i in indices]


@pytest.mark.parametrize(
    "labels",
    [
        ["3.1", "3.10", "3.9"],
        ["3.10", "3.9"],
        ["007", "7"],
        ["+1", "-1"],
        ["0,5", "1"],
        ["5%", "9%"],
    ],
)
def test_classes_keep_their_spelling(tmp_path, labels):
    assert predicted_labels(tmp_path, labels * 4) == labels * 4


@pytest.mark.slow
@given(st.lists(st.from_regex(r"0?[1-9](\.[1-9]0?)?", fullmatch=True), min_size=2, unique=True))
def test_any_labels_come_back_as_they_were_written(tmp_path_factory, labels):
    got = predicted_labels(tmp_path_factory.mktemp("t"), labels[:40], "classification")
    assert list(map(str, got)) == labels[:40]


def test_plain_numbers_stay_numbers_and_a_whole_number_is_one_class(tmp_path):
    assert predicted_labels(tmp_path, ["1", "1.0", "1", "10", "2"] * 2) == [1, 1, 1, 10, 2] * 2
    assert predicted_labels(tmp_path, ["0.5", "1.5"] * 5) == [0.5, 1.5] * 5
    prices = read(tmp_path, table(a=NOISE, kind=["3.1", "3.10", *NOISE[2:]]))
    assert Target.choose(prices, None)[0].classes is None


def test_a_class_named_na(tmp_path):
    labels = ["NA", "EU", "null"] * 4
    assert predicted_labels(tmp_path, [*labels, ""], text=["kind"]) == labels
    (note,) = read(tmp_path, table(a=NOISE[:12], kind=labels)).notes
    assert note.endswith("If 'NA' is a class, pass --text 'kind'")
    assert from_arrays("a", [(np.ones(2), np.array(["NA", "EU"]))]).targets.names == ["NA", "EU"]


def test_a_no_break_space_is_a_space(tmp_path):
    labels = ["New\xa0York", "New York\u202f", "Rome"] * 4
    assert predicted_labels(tmp_path, labels) == ["New York", "New York", "Rome"] * 4


def test_lists_do_not_multiply_the_prices_beside_them(tmp_path):
    content = 'price,tags,kind\n1.503,"1,2",x\n2.499,"3,4",y\n'
    with pytest.raises(DataError, match=r"'1\.503' could be 1\.503 or 1503"):
        read(tmp_path, content)
    with pytest.raises(DataError, match="--text 'tags'"):
        read(tmp_path, content, decimal=".")
    assert values(read(tmp_path, content, text=["tags"]))[:2] == [[1.503, 2.499], ["1,2", "3,4"]]


@pytest.mark.parametrize(
    ("content", "guess"),
    [
        ("a;b;kind\n1.503;1,2;x\n", "'1.503' in 'a' as 1503"),
        ("a\tb\tkind\n1.503\t1,2\tx\n", "'1.503' in 'a' as 1503"),
        ("a;kind\n1,503;x\n", "'1,503' in 'a' as 1.503"),
        ('a,b,kind\n"1,503",0.5,x\n', "'1,503' in 'a' as 1503"),
        ('a,kind\n"1,2",x\n', "'1,2' in 'a' as 1.2"),
    ],
)
def test_a_guess_that_changes_a_number_is_noted(tmp_path, content, guess):
    (note,) = read(tmp_path, content).notes
    assert guess in note


def test_numbers_among_codes_are_text_but_not_among_typos_or_units(tmp_path):
    numbers = [str(347082 + 13 * i) for i in range(30)]
    tickets = [*numbers, "LINE", *(f"{a} {n}" for a in ("PC", "A/5", "C.A.") for n in (1, 22, 333))]
    dataset = read(tmp_path, table(ticket=tickets, kind=NOISE))
    assert values(dataset)[0] == tickets
    assert dataset.notes == ["read 'ticket' as text, as it has codes such as 'LINE'"]
    for cells in (
        [*numbers, *numbers[:9], "PC 1"],
        [*numbers, *(f"{i} kg" for i in range(10))],
        [*NOISE[:30], *tickets[30:]],
    ):
        with pytest.raises(DataError, match="stands in a column of numbers"):
            read(tmp_path, table(ticket=cells, kind=NOISE))


SORTED, MIXED = ["x"] * 20 + ["y"] * 20, ["x", "y"] * 20


@pytest.mark.parametrize(
    ("name", "cells", "labels", "note"),
    [
        *((name, range(500, 580, 2), MIXED, "left out") for name in ("No.", "#", "S.No", "Nr")),
        ("No.", [*range(1, 40), ""], SORTED, "left out"),
        ("序号", range(1, 41), SORTED, "left out"),
        ("year", range(1980, 2020), SORTED, "the rows are sorted by both"),
        ("day", range(40), sorted(NOISE), "the rows are sorted by both"),
        ("day", range(40), MIXED, ""),
        ("No.", [1, 2] * 20, SORTED, ""),
    ],
)
def test_row_numbers(tmp_path, name, cells, labels, note):
    content = table(a=NOISE, **{name: cells}, kind=labels)
    dataset = read(tmp_path, content)
    assert (name in dataset.inputs) == (note != "left out")
    assert [text.partition(f" '{name}'")[0] for text in dataset.notes] == [note] * bool(note)
    kept = read(tmp_path, content, keep=[name])
    assert (list(kept.inputs), kept.notes) == (["a", name], [])


@pytest.mark.parametrize("as_table", [True, False])
def test_an_outlier_neither_sets_the_scale_nor_passes_unclipped(tmp_path, as_table):
    column = np.array([*NOISE[1:], 999999])
    dataset = read(tmp_path, table(a=column, kind=MIXED))
    inputs = dataset.inputs if as_table else column[:, None]
    encoder, rest = Encoder.learn(inputs, dataset), column[:-1]
    want = (np.append(rest, rest.max() + np.ptp(rest) / 2) - rest.mean()) / rest.std()
    np.testing.assert_allclose(encoder(inputs)[:, 0], want, rtol=2**-23)
    (note,) = encoder.notes(inputs)[1]
    assert ("'a' (1, such as 999999)" if as_table else "the first at index 39") in note


def test_a_feature_that_is_rarely_set_has_no_outliers(tmp_path):
    inputs = np.array([[0]] * 299 + [[255]], np.uint8)
    encoder = Encoder.learn(inputs, None)
    assert (encoder(inputs)[-1, 0], encoder.notes(inputs)) == (pytest.approx(299**0.5), (0, []))
