"""A table as people save it reads as the clean one does, and a faulty one says where."""

import csv
import gzip
import io
import zipfile

import numpy as np
import pytest
from data.tables import read, values
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrax.data import files, read_idx, read_npz
from ferrax.data.dataset import read_dataset, read_inputs, rows_of
from ferrax.data.files import DataError
from ferrax.data.preprocessing import Encoder, Target
from ferrax.data.tabular.examples import TableOptions

CLEAN = "size,größe,kind\n1.5,1200,café\n-2.25,3,tea\n0.125,45,café\n4,6,tea\n"
WANT = [[1.5, -2.25, 0.125, 4], [1200, 3, 45, 6], ["café", "tea"] * 2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": GERMAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "a title": "Drinks, by size\nJuly\n\n" + CLEAN,
    "a title with a number": "Year:,2024,\n" + CLEAN,
    "a padded title": "sep=;\nKind;;\n" + GERMAN,
    "quotes and spaces": "\n".join('"' + row.replace(",", ' " , "') + '"' for row in CLEAN.split()),
    "a last delimiter": CLEAN.replace("\n", ",\n"),
    "an index": "".join(f"{i - 1 if i else ''},{row}\n" for i, row in enumerate(CLEAN.split())),
    "a shuffled id": "".join(
        f"{i},{row}\n" for i, row in zip(["OrderID", 7, 3, 90, 4], CLEAN.split(), strict=True)
    ),
    "totals": CLEAN + "3.375,1254,Total\n",
    "totals, labelled among numbers": CLEAN + "Total,1254,\n",
    "accounting": "size,größe,kind\n$1.5,1200,café\n($2.25),3,tea\n$ .125,45,café\n$4,6,tea\n",
    "no-break spaces": CLEAN.replace(",", "\xa0,\xa0").replace("1200", "1\xa0200"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, form):
    dataset = read(tmp_path, FORMS[form])
    assert (list(dataset.inputs), values(dataset)) == (["size", "größe"], WANT)


@pytest.mark.parametrize("content", [CLEAN, GERMAN])
@pytest.mark.parametrize("target", [None, "2", "-1"])
def test_no_header(tmp_path, content, target):
    assert values(read(tmp_path, content.partition("\n")[2], target)) == WANT


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        ("R$ 1.234,5", 1234.5),
        ("2,5 zł", 2.5),
        ("USD -3", -3),
        ("(1,5) €", -1.5),
        ("\N{EN DASH}4", -4),
        ("₹12,34,567", 1234567),
    ],
)
def test_ways_to_write_a_number(tmp_path, cell, number):
    assert values(read(tmp_path, f'a,kind\n"{cell}",x\n'))[0] == [number]


def test_totals_with_no_label_are_told_by_their_sums(tmp_path):
    content = "a,kind\n" + "".join(f"{i},{i * i}\n" for i in range(1, 10))
    dataset = read(tmp_path, content + "45,285\n")
    assert (len(dataset.targets), dataset.notes[0]) == (9, "left out row 11, which holds totals")
    assert len(read(tmp_path, content + "45,100\n").targets) == 10
    assert len(read(tmp_path, "a,kind\n1,Total\n").targets) == 1


def test_a_first_row_with_gaps_is_no_title(tmp_path):
    assert values(read(tmp_path, "a,,,kind\n1,2,3,4\n5,6,7,8\n"))[-1] == [4, 8]
    assert values(read(tmp_path, "x,,,4\n" + "x,6,7,8\n" * 2, "3"))[-1] == [4, 8, 8]


def test_a_column_s_number_is_no_name(tmp_path):
    assert values(read(tmp_path, "-1,5\n2,6\n3,7\n", "-1")) == [[-1, 2, 3], [5, 6, 7]]


def test_another_delimiter_inside_the_cells(tmp_path):
    assert values(read(tmp_path, "a,kind\n" + "1,x;y\n" * 20)) == [[1] * 20, ["x;y"] * 20]


def test_names_that_look_like_values_and_values_that_look_like_names(tmp_path):
    assert values(read(tmp_path, "land,2019,2020\nx,1,2\ny,3,4\n", "2020")) == [
        ["x", "y"],
        [1, 3],
        [2, 4],
    ]
    assert len(read(tmp_path, "a,y,n\nb,n,n\n" * 5, None).targets) == 10


def test_mnist_has_its_label_first(tmp_path):
    dataset = read(tmp_path, "".join(f"{i % 3},0,{7 * i},0\n" for i in range(12)), None)
    assert (dataset.target_name, len(dataset.targets)) == ("0", 12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("45", "many"),
            "row 4, column 'größe': 'many' stands in a column of numbers",
        ),
        (CLEAN.replace("45", "inf"), "row 4, column 'größe'"),
        (CLEAN.replace("45", "1e999"), "row 4, column 'größe'"),
        (CLEAN.replace("45", "4_5"), "row 4, column 'größe'"),
        (CLEAN.replace("45", "45%"), "row 2, column 'größe'.*not in %"),
        (GERMAN.replace("-2,25", "-2.25"), "row 3, column 'size'.*another decimal mark"),
        ('a,kind\n"1,200",x\n3,y\n', "row 2, column 'a': '1,200' could be 1.2 or 1200"),
        ("a;kind\n1.200;x\n3;y\n", "row 2, column 'a': '1.200' could be 1.2 or 1200"),
        ("a,kind\n" + "".join(f"{i},x\n-,y\n--,y\n" for i in range(10)), "row 3, column 'a': '-'"),
        ("0,1,2\n0.5,1.5,0\n", "row 1: this row could be the columns' numbers"),
        (CLEAN[:-7], "row 5: it has 1 cells"),
        (CLEAN.replace("45", "4,5"), "row 4: it has 4 cells"),
        (CLEAN.replace("tea", '"tea', 1), "row 3: a quote is never closed"),
        (CLEAN.replace("tea", '"tea'), "row 3: a quote is never closed"),
        ("a,kind\n" + "".join(f"{i},x\n-,y\n-,y\n" for i in range(9)), "row 3, column 'a': '-'"),
        (CLEAN.replace("größe", "size"), "two columns are named 'size'"),
        (CLEAN.replace("kind", "sort"), "--target 'KIND' is no column.*'sort'"),
        (CLEAN.split()[0], "no rows"),
        ("\n\n", "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (b"PK\x03\x04", "not text"),
    ],
    ids=lambda x: x if " " in str(x) and isinstance(x, str) and "\n" not in x else "",
)
def test_faults(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


def test_options_settle_what_is_ambiguous(tmp_path):
    content = 'a,b,c,kind\n"1,200",1,?,x\n3,2+,z,y\n'
    dataset = read(tmp_path, content, decimal=",", text=["B"], ignore=["c"])
    assert values(dataset) == [[1.2, 3], ["1", "2+"], ["x", "y"]]


def test_missing_cells_and_scaling_from_the_training_rows(tmp_path):
    dataset = read(tmp_path, "a,b,kind\n1,x,p\n3,x,q\nNA,,p\n9,y,\n100,z,q\n")
    assert dataset.notes == ["left out 1 row with a missing target, first row 5"]
    encoder = Encoder.learn(rows_of(dataset.inputs, np.arange(3)), dataset)
    assert encoder(dataset.inputs).tolist() == [[-1, 1], [1, 1], [0, 0], [2, 0]]
    assert encoder.notes(dataset.inputs)[0] == 2
    (tmp_path / "new.csv").write_text("extra;B;A\n0;x;2,5\n")
    assert encoder(read_inputs(tmp_path / "new.csv", encoder, TableOptions())[0]).tolist() == [
        [0.5, 1]
    ]


def test_columns_that_taught_nothing_have_no_effect_on_new_rows(tmp_path):
    dataset = read(
        tmp_path, "same,empty,name,flag,kind\n0.1,,Al,True,p\n0.1,,Bo,True,q\n0.1,,Cy,,q\n"
    )
    encoder = Encoder.learn(dataset.inputs, dataset)
    assert "no effect from 'same', 'empty', 'name':" in encoder.notes(dataset.inputs)[1][1]
    (path := tmp_path / "new.csv").write_text("same,empty,flag\n5000,word,TRUE\n")
    assert encoder(read_inputs(path, encoder, TableOptions())[0]).tolist() == [[0, 0, 1]]
    arrays = Encoder.learn(np.array([[7, 1], [7, 3]]), dataset)
    assert arrays(np.array([[5000, 4]])).tolist() == [[0, 2]]


@pytest.mark.parametrize(("trained", "new"), [("", ".0"), (".0", "")])
def test_a_whole_number_is_one_category_with_or_without_a_point(tmp_path, trained, new):
    rows = f"3{trained},p\n30{trained},q\n" * 2
    dataset = read(tmp_path, f"zone,kind\n{rows}", text=["zone"])
    encoder = Encoder.learn(dataset.inputs, dataset)
    (path := tmp_path / "new.csv").write_text(f"zone\n30{new}\n3{new}\n03\n")
    features = encoder(read_inputs(path, encoder, TableOptions())[0])
    assert features.tolist() == [[0, 1], [1, 0], [0, 0]]


def test_doubtful_classes(tmp_path):
    def choose(*labels):
        return Target.choose(read(tmp_path, "a,kind\n" + "".join(f"1,{y}\n" for y in labels)), None)

    target, indices, _ = choose(*["Yes", "yes", "No"] * 3, "N")
    assert target.notes(indices) == [
        "classes with only one row: 'N'",
        "classes that differ only in letter case or spaces: 'Yes', 'yes'",
    ]
    with pytest.raises(DataError, match="text with 9 values in 9 rows"):
        choose(*(f"{i} kg" for i in range(9)))
    with pytest.raises(DataError, match="too many digits"):
        choose(*[2**53, 2**53 + 1, 0] * 3)


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        ([3, 5, 9] * 4, [3, 5, 9]),
        (range(12), None),
        ([0.5, 1.5, 2.5] * 4, None),
        ([*range(30)] * 10, [*range(30)]),
    ],
)
def test_the_task(tmp_path, targets, classes):
    dataset = read(tmp_path, "a,kind\n" + "".join(f"1,{y}\n" for y in targets))
    assert Target.choose(dataset, None)[0].classes == classes


WORDS = st.text('ab ,;"\n\té', min_size=1).map(lambda text: f"w{text}w")
NUMBERS = st.floats(-1e9, 1e9).map(lambda x: round(x, 2))


@settings(max_examples=100)
@given(
    st.lists(st.tuples(NUMBERS, WORDS), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter, mark):
    text = io.StringIO()
    lines = [("a", "kind"), *((repr(x).replace(".", mark), word) for x, word in rows)]
    csv.writer(text, delimiter=delimiter).writerows(lines)
    assert values(read(tmp_path_factory.mktemp("t"), text.getvalue())) == [
        list(x) for x in zip(*rows, strict=True)
    ]


def idx(array, shape=None):
    sizes = b"".join(n.to_bytes(4) for n in shape or array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def test_idx_folders_and_npz_files_agree(tmp_path):
    x, y = np.arange(60).reshape(5, 3, 4), np.arange(5)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(x[:3])))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(y[:3]))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(x[3:]))
    with pytest.raises(DataError, match="no partner"):
        read_dataset(tmp_path, None, TableOptions())
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(y[3:]))
    np.savez(tmp_path / "a.npz", x_train=x[:3], y_train=y[:3], x_test=x[3:], y_test=y[3:])
    for path in (tmp_path, tmp_path / "a.npz"):
        dataset = read_dataset(path, None, TableOptions())
        np.testing.assert_array_equal(dataset.inputs, x[..., None])
        assert (dataset.targets.tolist(), dataset.test_rows) == (y.tolist(), 2)


def test_arrays_that_are_left_out_or_unusable(tmp_path):
    def read_arrays(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return read_dataset(tmp_path / "a.npz", None, TableOptions())

    x, y = np.eye(4, 2), np.arange(4)
    notes = read_arrays(x_train=x, y_train=y, x_test=x).notes
    assert notes == ["read 'x_train', 'y_train', and left out 'x_test'"]
    for arrays in ({"x": x * 1e200, "y": y}, {"x": x, "y": y * 1e200}):
        with pytest.raises(DataError, match=r"past 1e\+150"):
            read_arrays(**arrays)
    with pytest.raises(DataError, match="inputs are datetime64"):
        read_arrays(x_train=x, y_train=y, x_test=x.astype("M8[s]"), y_test=y)


def test_arrays_that_are_short_huge_or_pickled(tmp_path, monkeypatch):
    path, x = tmp_path / "file", np.zeros((2, 3))
    for content, message in [
        (idx(x)[:-1], "cut short"),
        (idx(x)[:6], "cut short"),
        (idx(x) + b"\0", "too long"),
        (idx(x, (2**31, 2**31)), "limit is 2 GiB"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            read_idx(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )
    with pytest.raises(DataError, match="limit is 2 GiB"):
        read_npz(path)
    np.savez(tmp_path / "a.npz", x=np.array([{}]))
    with pytest.raises(DataError, match="unpickles nothing"):
        read_npz(tmp_path / "a.npz")
    path.write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(DataError, match="cut short"):
        read_npz(path)
    # Only the last member of a gzip file gives its size, so the bytes are counted too.
    monkeypatch.setattr(files, "MOST_BYTES", 10_000)
    with pytest.raises(DataError, match="unpacks to at least"):
        read(tmp_path, gzip.compress(CLEAN.encode() * 1000) + gzip.compress(b""))
