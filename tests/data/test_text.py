"""Reading records of text, and packing their tokens."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrax import data
from ferrax.data.files import DataError
from ferrax.data.text.records import checked

TURNS = [{"role": "user", "content": "Où?\u2028"}, {"role": "assistant", "content": "Là 🙂"}]
RECORDS = [{"messages": TURNS}, {"prompt": "a", "completion": "b", "id": 7}, {"text": "c\nd"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
SAVED = {
    "clean": "\n".join(LINES).encode(),
    "Windows": "\r\n".join(LINES).encode("utf-8-sig"),
    "PowerShell": "\r\n".join(LINES).encode("utf-16"),
    "joined files": b"".join(f"{line}\n\n".encode("utf-8-sig") for line in LINES),
    "trailing commas": ",\n".join([*LINES, ""]).encode(),
    "indented": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "an array": json.dumps(RECORDS, indent=1).encode(),
    "from a table": "\n".join(json.dumps({"messages": None} | x) for x in RECORDS).encode(),
    "gzipped": gzip.compress("\n".join(LINES).encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "chats.jsonl").write_bytes(content)
        return data.read_jsonl(tmp_path / "chats.jsonl")

    return read


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_same_records(read, form):
    records = read(SAVED[form])
    assert [record.kind for record in records] == ["messages", "completion", "text"]
    contents = [[turn["content"] for turn in record.messages] for record in records]
    assert contents == [["Où?\u2028", "Là 🙂"], ["a", "b"], ["c\nd"]]


def chat(*turns):
    return json.dumps({"messages": [{"role": role, "content": x} for role, x in turns]}).encode()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON.* at line 4"),
        (b"{'text': 'a'}", "not valid JSON.*straight double quotes"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "a", "text": "b"}', "the key 'text' twice"),
        (b'{"text": " "}', "not empty"),
        (b'{"question": "\\u001b"}', "has 'question'. A record needs"),
        (b'{"prompt": "a", "text": "b"}', "has 'prompt', 'text'"),
        (b'{"prompt": "a", "completion": 4}', "expected text"),
        (b"[" * 100_000, "cannot be read"),
        (b'"a"', "expected a JSON object"),
        (chat(("user", "a")), "nothing to learn"),
        (chat(("assistant", "a")), "has no prompt"),
        (chat(("user", "a"), ("bot", "b")), "message 2 has the role 'bot'"),
        (chat(("user", "a"), ("assistant", "")), "message 2 is empty"),
        (chat(("user", [{"type": "image"}]), ("assistant", "b")), "message 1 needs text"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_record_is_named_by_its_line(read, line, cause):
    with pytest.raises(ValueError, match=rf"chats\.jsonl, line 3\b.*{cause}"):
        read(b'{"text": "fine"}\r\n\n' + line + b'\n{"text": "fine"}')


def test_an_empty_file_or_an_array_that_is_cut_short_is_refused(read):
    with pytest.raises(ValueError, match="holds no records"):
        read(b"\n")
    with pytest.raises(ValueError, match="not valid JSON"):
        read(json.dumps(RECORDS).encode()[:-1])


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=8), min_size=1), st.integers(1, 3))
def test_packing_keeps_each_example_whole_with_its_own_targets(masks, multiple):
    examples = [
        data.Example(np.arange(len(mask) + 2) + 20 * i, np.array([False, True, *mask]))
        for i, mask in enumerate(masks)
    ]
    rows = data.pack(examples, 10, multiple)
    found = [
        (ids[segments == n].tolist(), targets[segments == n].tolist())
        for ids, targets, segments in zip(*rows.values(), strict=True)
        for n in range(1, segments.max() + 1)
    ]
    want = [
        (x.token_ids.tolist(), [*np.where(x.learned, x.token_ids, -100)[1:].tolist(), -100])
        for x in examples
    ]
    assert sorted(found) == want
    assert data.count_targets(rows) == sum(x.learned.sum() for x in examples)
    used = (rows["segment_ids"] > 0).sum(1)
    assert len(used) % multiple == 0
    assert np.sum((used > 0) & (used <= 5)) <= 1  # two such rows would have fitted in one


def test_packing_refuses_to_cut_an_example():
    with pytest.raises(ValueError, match="has 5 tokens, and a row only 4"):
        data.pack([data.Example(np.arange(5), np.ones(5, bool))], 4)


def test_a_system_key_becomes_the_first_message():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    want = [{"role": "system", "content": "Be a pirate."}, *chat]
    for form in ({"messages": chat}, {"messages": want}, {"prompt": "Hi", "completion": "Ahoy"}):
        record = checked(form | {"system": "Be a pirate."}, "here")
        assert record.kind == "messages"
        assert [{"role": x["role"], "content": x["content"]} for x in record.messages] == want


@pytest.mark.parametrize("extra", [{"label": False}, {"input": "2 + 2"}, {"history": [["a", "b"]]}])
def test_a_key_that_changes_the_answer_s_meaning_is_refused(extra):
    record = {"prompt": "Solve this.", "completion": "4", "id": 7, "context": "this"}
    assert checked(record, "here").kind == "completion"
    with pytest.raises(DataError, match=f'"{next(iter(extra))}"'):
        checked(record | extra, "here")
