"""New rows are read as the training rows were, and each gets a prediction."""

import io

import pandas as pd
import pytest
from data.tables import listed, new_rows, read
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrax.data.files import DataError

POINTS, COMMAS = "a,b,y\n1.5,2,0\n3,4,1\n", "a;b;y\n1,5;2;0\n3;4;1\n"


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.none() | st.integers(-9, 9)] * 2), min_size=1, max_size=5),
    st.sampled_from([["a"], ["a", "b"]]),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_each_row_that_pandas_writes_is_kept(tmp_path_factory, rows, names, delimiter, newline):
    folder, frame = tmp_path_factory.mktemp("t"), pd.DataFrame(rows, columns=["a", "b"])[names]
    dataset = read(folder, POINTS, "y", ignore=[*{"b"} - set(names)])
    frame.to_csv(text := io.StringIO(), sep=delimiter, index=False, lineterminator=newline)
    want = [listed(frame[name].to_numpy(float)) for name in names]
    assert new_rows(folder, dataset, text.getvalue())[0] == want


def test_empty_lines_are_rows_only_between_the_rows_of_one_column(tmp_path):
    two, one = read(tmp_path, POINTS, "y"), read(tmp_path, POINTS, "y", ignore=["b"])
    assert new_rows(tmp_path, two, ",\nTitle,\n,\na,b\n\n,\n2,0\n\n-2,0\n\n") == (
        [[None, 2, -2], [None, 0, 0]],
        ["skipped 1 row above the table", "predicted rows of empty cells too: 1, the first row 6"],
    )
    assert new_rows(tmp_path, one, "a\n1\n\n2\n\n\n")[0] == [[1, None, 2]]
    assert new_rows(tmp_path, one, "a\r\r\n1\r\r\n2\r\r\n")[0] == [[1, 2]]


def test_a_last_column_that_was_ignored_does_not_shift_the_others(tmp_path):
    dataset = read(tmp_path, "0,5,6,90\n1,7,8,91\n", "0", ignore=["3"])
    assert new_rows(tmp_path, dataset, "0,1,2,92\n")[0] == [[1], [2]]
    assert new_rows(tmp_path, dataset, "1,2\n")[0] == [[1], [2]]
    with pytest.raises(DataError, match="needs 2, or 4 with the target and those that training"):
        new_rows(tmp_path, dataset, "1,2,92\n")


def test_rows_with_gaps_at_the_top_of_a_table_with_no_header(tmp_path):
    dataset = read(tmp_path, "red,1,2,0\nred,3,4,1\n", "3")
    got, _ = new_rows(tmp_path, dataset, ",,\nred,,\nNA,,\nred,5,6\nred,7,8\nred,9,0\n")
    assert got[:2] == [[None, "red", None, "red", "red", "red"], [None, None, None, 5, 7, 9]]
    assert new_rows(tmp_path, read(tmp_path, "0,5,6\n1,7,8\n", "0"), "1,2\n")[0] == [[1], [2]]
    with pytest.raises(DataError, match="could be the target"):
        new_rows(tmp_path, read(tmp_path, "0,5,6\n1,7,8\n", "0"), "1,2,\n")


@pytest.mark.parametrize(
    ("training", "content", "number", "is_noted"),
    [
        (COMMAS, "a;b\n1.251;3\n", 1251, True),
        (COMMAS, "a;b\n1,251;3\n", 1.251, True),
        (COMMAS, "a,b\n1.251,0.5\n", 1.251, False),
        (COMMAS, "a,b\n1.251,3\n", None, None),
        (POINTS, "a,b\n1.251,3\n", 1.251, False),
        (POINTS, 'a,b\n"1,251",3\n', 1251, True),
        (POINTS, "a;b\n1,251;3\n", None, None),
        ("a;y\n1,5;0\n3;1\n", "a\n1.251\n", None, None),
        ("a,y\n1.5,0\n3,1\n", "a\n1,251\n", None, None),
    ],
)
def test_the_training_rows_settle_a_decimal_mark_unless_the_delimiter_disagrees(
    tmp_path, training, content, number, is_noted
):
    dataset = read(tmp_path, training, "y")
    if number is None:
        with pytest.raises(DataError, match=r"could be 1\.251 or 1251\. Pass --decimal"):
            new_rows(tmp_path, dataset, content)
    else:
        got, notes = new_rows(tmp_path, dataset, content)
        assert (got[0], f"in 'a' as {number}," in "".join(notes)) == ([number], is_noted)


def test_units_and_names_must_be_those_of_the_training_rows(tmp_path):
    assert new_rows(tmp_path, read(tmp_path, "a,y\n$5,0\n$6,1\n", "y"), "a\n7\n")[0] == [[7]]
    for old, new in [("%", ""), ("", "%"), ("$", "€")]:
        dataset = read(tmp_path, f"a,y\n5{old},0\n6{old},1\n", "y")
        with pytest.raises(DataError, match=r"row 2, column 'a': .* not written as the training"):
            new_rows(tmp_path, dataset, f"a\n0.35{new}\n")
    with pytest.raises(DataError, match="lacks the column 'A'"):
        new_rows(tmp_path, read(tmp_path, "a,A,y\n1,2,0\n3,4,1\n", "y"), "a,y\n1,0\n")


def test_na_is_a_category_only_if_it_was_one_in_training(tmp_path):
    training = "land,y\n" + "NA,0\nEU,1\n" * 2
    for text, want in [(["land"], "NA"), ([], None)]:
        dataset = read(tmp_path, training, "y", text=text)
        assert new_rows(tmp_path, dataset, "land\nNA\n?\nEU\n")[0] == [[want, None, "EU"]]
