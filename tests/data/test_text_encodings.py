"""A table reads the same in each supported encoding, however short it is."""

import gzip

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from ferrax.data.files import DataError
from ferrax.data.tabular._csv import read_table

UNICODE = ["utf-8", "utf-16-le", "utf-16-be"]
FORMS = [*UNICODE, *(f"{name} BOM" for name in [*UNICODE, "utf-32-le", "utf-32-be"]), "cp1252"]
GUESSED = ["not valid UTF-8, so read as Windows-1252. If that is wrong, pass --encoding"]


def as_text(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def read(folder, content, **options):
    (path := folder / "table.csv").write_bytes(content)
    table = read_table(path, header=True, **options)
    return [list(table.columns), *map(list, zip(*table.columns.values(), strict=True))], table.notes


def assert_reads_back(folder, rows, form, text=None):
    text = text or as_text(rows)
    encoding, _, bom = form.partition(" ")
    content = ("\ufeff" * bool(bom) + text).encode(encoding)
    assert read(folder, content) == (rows, GUESSED * (form == "cp1252" and not text.isascii()))


SMALL = {
    "ASCII": [["a", "b"], ["1", "2"]],
    "one letter": [["a"], ["é"]],
    "one sign": [["a", "item"], ["tea", "€3"]],
    "one letter in the header": [["größe"], ["1"]],
    "an even number of bytes": [["red0", "y"], ["ü", "0.89"]],
    "prices": [["a", "b"], ["£5", "£7"]],
    "dense with signs": [["a", "b", "c"], *[["7°C", "5°C", "£3"]] * 400],
    "a cell that names a charset": [["a", "b"], ["charset=cp1252", "é"]],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SMALL)
def test_small_tables(tmp_path, name, form):
    assert_reads_back(tmp_path, SMALL[name], form)


@pytest.mark.parametrize("form", FORMS)
def test_a_sign_whose_utf_16_bytes_are_both_ascii(tmp_path, form):
    assert_reads_back(tmp_path, [["™"], ["™"]], form, "™\r\n™\r\n")


@pytest.mark.parametrize("form", FORMS[:-1])
def test_other_scripts(tmp_path, form):
    assert_reads_back(tmp_path, [["city", "n"], ["東京", "1"], ["Москва", "2"], ["😀", "3"]], form)


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("size", [10**5, 11 * 10**6])  # the library decodes lazily from 10 MB on
def test_the_only_accent_is_at_the_end_of_a_large_file(tmp_path, size, form):
    rows = [["a", "b"], *[["1", "2.5 " * 249 + "x"]] * (size // 1000), ["2", "café"]]
    assert_reads_back(tmp_path, rows, form)


# Words and amounts. Cells of arbitrary signs can look like noise, which needs --encoding.
CELLS = st.from_regex(r"[XYÉ]?[ab][abéüßñ]{1,4}™?|[-€£]?[0189]{1,3}(\.9)?[%°½]?", fullmatch=True)


@pytest.mark.slow
@example([[".", "0É€"], ["É", "0€0."]], "utf-8", ",", "\n")
@settings(max_examples=300)
@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(FORMS),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_short_table(tmp_path_factory, rows, form, delimiter, newline):
    rows = [["a", "b"], *rows]
    text = as_text(rows, delimiter, newline)
    if form == "cp1252":  # "ß™" has the bytes of a UTF-8 character, so no reader could tell
        assume(text.isascii() or "\ufffd" in text.encode(form).decode("utf-8", "replace"))
    assert_reads_back(tmp_path_factory.mktemp("t"), rows, form, text)


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_table_that_looks_like_noise_asks_for_its_encoding(tmp_path, encoding):
    rows = [["a", "b"], *[["ÉÉ", "ÀÖ"]] * 400]
    with pytest.raises(DataError, match="--encoding"):
        read(tmp_path, as_text(rows).encode(encoding))
    assert read(tmp_path, as_text(rows).encode(encoding), encoding=encoding) == (rows, [])


def test_the_encoding_is_that_of_the_unpacked_bytes(tmp_path):
    assert read(tmp_path, gzip.compress("a\né\n".encode("cp1252"))) == ([["a"], ["é"]], GUESSED)


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ("cp1251", "windows-1251"),
        ("shift_jis", "sjis"),
        ("utf-8-sig", "utf-8"),
        ("utf-16", "utf16"),
    ],
)
def test_a_given_encoding_is_used_without_a_note(tmp_path, written, given):
    rows = [["a", "b"], ["1", "Москва"]]
    assert read(tmp_path, as_text(rows).encode(written), encoding=given) == (rows, [])


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"a,b\n1,\x81\n", None, "not UTF-16, name its encoding with --encoding"),
        (b"a,b\n1,\x81x\n", None, "not UTF-8, UTF-16 or Windows-1252.*--encoding"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], None, "cut short"),
        (b"a,b\n1,\x002\n3,4\n", None, "row 2 has a NUL"),
        (b"a,b\n1,\xe9\n", "utf-8", "is not 'utf-8' text.*--encoding"),
        ("a,b\n1,2\n".encode("utf-16-le"), "utf-8", "row 1 has a NUL.*--encoding"),
    ],
)
def test_bytes_that_cannot_be_decoded(tmp_path, content, encoding, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, encoding=encoding)
