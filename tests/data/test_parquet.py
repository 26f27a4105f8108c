"""A Parquet file reads as the CSV file of the same rows does, but its types need no guess."""

import datetime
import decimal
import io
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.tables import new_rows, read, values
from hypothesis import given
from hypothesis import strategies as st

from ferrax.data.files import DataError
from ferrax.data.tabular import _parquet


def parquet(**columns):
    pq.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


@given(st.lists(st.none() | st.floats(-1e100, 1e100), min_size=1))
def test_numbers_come_back_exactly(tmp_path_factory, numbers):
    content = parquet(a=numbers, kind=["x"] * len(numbers))
    assert values(read(tmp_path_factory.mktemp("t"), content))[0] == numbers


def test_a_data_frame_reads_as_its_csv_file_does(tmp_path):
    columns = {
        "size": np.array([1.503, np.nan, 2.25], np.float32),
        "count": pd.array([1, None, 4], "Int64"),
        "color": pd.Categorical(["red", None, "red"]),
        "flag": [True, True, False],
        "kind": ["x", "y", "x"],
    }
    frame = pd.DataFrame(columns, index=[7, 3, 5])
    dataset = read(tmp_path, frame.to_parquet())
    assert values(dataset) == values(read(tmp_path, frame.to_csv(index=False)))
    assert (list(dataset.inputs), dataset.notes) == (list(columns)[:-1], [])
    for content in (frame.to_parquet(), frame.to_csv()):
        assert new_rows(tmp_path, dataset, content)[0] == values(dataset)[:-1]


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_times_are_spelled_alike_in_every_unit(tmp_path, unit):
    times = ["2024-02-10", "2024-02-10 08:30:00", "2024-02-10 08:30:00.05"]
    content = parquet(at=np.array(times, f"datetime64[{unit}]"), kind=["x"] * 3)
    assert values(read(tmp_path, content))[0] == times


def test_types_decide(tmp_path):
    content = parquet(
        code=["007", "NA"],
        price=[decimal.Decimal("1.503"), None],
        half=np.array([0.5, np.nan], np.float16),
        day=[datetime.date(2024, 2, 1)] * 2,
        wait=[datetime.timedelta(seconds=1.5), None],
        tags=[[1, 2], []],
        kind=["Total", "Sum"],
    )
    dataset = read(tmp_path, content, header=True)
    assert values(dataset)[:-1] == [
        ["007", "NA"],
        [1.503, None],
        [0.5, None],
        ["2024-02-01"] * 2,
        [1.5, None],
    ]
    assert dataset.notes == [
        "left out 'tags', whose cells are list<element: int64>",
        "--header and --encoding have no effect on a Parquet file",
    ]


def test_faults(tmp_path, monkeypatch):
    content = parquet(a=[1.0, np.inf], kind=["x", "y"])
    for faulty, message in [
        (content, "row 2, column 'a': 'inf' is past"),
        (content[:-9], "cut short"),
        (parquet(a=[], kind=[]), "has no rows"),
    ]:
        with pytest.raises(DataError, match=message):
            read(tmp_path, faulty)
    monkeypatch.setattr(_parquet, "MOST_BYTES", 9)
    with pytest.raises(DataError, match="unpacks to at least"):
        read(tmp_path, content)
    monkeypatch.setattr(_parquet, "MOST_CELLS", 3)
    with pytest.raises(DataError, match="2 rows of 2 columns"):
        read(tmp_path, content)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"pip install 'ferrax\[parquet\]'"):
        read(tmp_path, content)
