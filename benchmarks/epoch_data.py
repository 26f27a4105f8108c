"""Seeded files of chats for `epochs.py`, cut from the prose of Python's own documentation.

An answer continues its question, so there is something to learn, and no sentence is used twice.
The words differ between versions of Python, but the lengths hardly do.
"""

import argparse
import ast
import itertools
import json
import operator
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The share of the tokens that is in the answers.
ANSWERS = {"system": 1 / 4, "plain": 2 / 3, "pairs": 1 / 2, "distinct": 2 / 3}
TITLES = {
    "system": "A shared system prompt",
    "plain": "No system prompt but the template's own",
    "pairs": "Preference pairs",
    "distinct": "A different system prompt in each chat",
}
# Lengths are log-normal. These are the deviations of a record's scale, and of a turn's within it.
RECORD_SPREAD, TURN_SPREAD = 0.5, 0.25
Record = dict[str, list[dict[str, str]]]


class Chat(NamedTuple):
    """The tokens up to the last that is learned, and the index of the first that is."""

    ids: list[int]
    start: int

    @property
    def learned(self) -> int:
        return len(self.ids) - self.start


class Files(NamedTuple):
    training: Path
    held_out: Path

    @classmethod
    def write(cls, stem: Path, training: list[Record], held_out: list[Record]) -> "Files":
        files = cls(Path(f"{stem}.jsonl"), Path(f"{stem}-held-out.jsonl"))
        for path, records in zip(files, (training, held_out), strict=True):
            path.write_text("".join(json.dumps(x) + "\n" for x in records))
        return files


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--files", nargs="+", choices=TITLES, default=["system", "plain", "pairs"])
    parser.add_argument("--chats", type=int, default=400, help="in a file, with those held out")
    parser.add_argument("--mean", type=int, default=160, help="tokens in a chat, with its template")
    parser.add_argument("--model", default=MODEL, help="one whose turns end with its EOS token")


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def chats(record: Record, tokenizer: Any) -> list[Chat]:
    """One chat, or the two of a pair."""

    def encode(turns: list[dict[str, str]], **options: Any) -> list[int]:
        return tokenizer.apply_chat_template(turns, **options)["input_ids"]

    prompt = record.get("prompt") or record["messages"][:-1]
    start = len(encode(prompt, add_generation_prompt=True))
    if "chosen" in record:  # Ferrax and TRL both count the line break after such an answer
        return [Chat(encode(prompt + record[side]), start) for side in ("chosen", "rejected")]
    ids = encode(record["messages"])
    return [Chat(ids[: ids.index(tokenizer.eos_token_id, start) + 1], start)]


def size(record: list[Chat]) -> int:
    return sum(len(chat.ids) for chat in record)


def documents() -> list[str]:
    found = [topics[name] for name in sorted(topics)]
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        named = (x for x in nodes if isinstance(x, ast.Module | ast.ClassDef | ast.FunctionDef))
        found.append("\n\n".join(filter(None, map(ast.get_docstring, named))))
    return found


def sentences(rng: np.random.Generator) -> Iterator[list[str]]:
    """The words of each distinct sentence, without the documents' code and tables."""
    found, seen = documents(), set()
    paragraphs = (x for i in rng.permutation(len(found)) for x in re.split(r"\n\s*\n", found[i]))
    for paragraph in paragraphs:
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split())):
            words, letters = sentence.split(), re.sub("[^a-z]", "", sentence.lower())
            is_prose = re.fullmatch(r"[A-Z].*\.", sentence) and len(letters) > 0.7 * len(sentence)
            if is_prose and len(words) > 5 and letters not in seen:
                seen.add(letters)
                yield words
    raise SystemExit("Python's documentation is too short for that. Ask for fewer --chats.")


def passage(source: Iterator[list[str]], lengths: list[float], tokenizer: Any) -> list[str]:
    """Consecutive texts of about these numbers of tokens, from the start of a sentence."""
    words, parts = itertools.chain.from_iterable(source), []
    for length in lengths:
        part = [next(words)]
        while len(tokenizer.encode(" ".join(part))) < length - 0.5:
            part.append(next(words))
        parts.append(" ".join(part))
    return parts


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def records(kind: str, count: int, mean: int, tokenizer: Any) -> list[Record]:
    """`count` chats of `mean` tokens on average, with the template. A pair counts as two."""
    rng = np.random.default_rng(list(ANSWERS).index(kind))
    source = sentences(rng)

    def overhead(*turns: dict[str, str]) -> int:
        return len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])

    system = [turn("system", "")] if kind in ("system", "distinct") else []
    if kind == "system":
        markup = len(tokenizer.apply_chat_template(system)["input_ids"])
        system = [turn("system", *passage(source, [mean / 2 - markup], tokenizer))]
    answer = mean * ANSWERS[kind]
    question = mean - answer - overhead(*system, turn("user", ""))
    if question < 2:
        raise SystemExit(f"The template leaves no room for a question in {mean} tokens.")
    means = {
        "pairs": [question, answer - 2, answer - 2],  # the end of a turn is learned too
        "distinct": [question / 2, question / 2, answer - 1],
    }.get(kind, [question, answer - 1])
    count //= 2 if kind == "pairs" else 1
    scales = rng.lognormal(0, RECORD_SPREAD, (count, 1))
    scales = scales * rng.lognormal(0, TURN_SPREAD, (count, len(means)))
    passages = [passage(source, x, tokenizer) for x in scales / scales.mean(0) * np.array([means])]

    if kind == "pairs":
        # A rejected answer continues another question. It has about the length drawn for it.
        order = np.argsort(scales[:, 2])
        other = dict(zip(order, np.roll(order, 1), strict=True))
        made = [
            {
                "prompt": [turn("user", asked)],
                "chosen": [turn("assistant", chosen)],
                "rejected": [turn("assistant", passages[other[i]][2])],
            }
            for i, (asked, chosen, _) in enumerate(passages)
        ]
    else:
        shared = system if kind == "system" else []
        roles = ("system", "user", "assistant")[-len(means) :]
        made = [{"messages": [*shared, *map(turn, roles, parts)]} for parts in passages]
    return [made[i] for i in rng.permutation(count)]


def write(folder: Path, kind: str, count: int, mean: int, tokenizer: Any) -> Files:
    """A tenth of the records is held out."""
    made = records(kind, count, mean, tokenizer)
    held = max(len(made) // 10, 1)
    return Files.write(folder / kind, made[held:], made[:held])


def common_length(a: list[int], b: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


SUMMARY = ["Chats", "Tokens", "Shortest, median, longest", "Learned", "Common prefix", "Repeated"]


def summary(files: Files, tokenizer: Any) -> list[str]:
    """All chats have the common prefix. A token is repeated if another chat starts the same way."""
    found = [chat for path in files for x in read(path) for chat in chats(x, tokenizer)]
    ids = sorted(chat.ids for chat in found)
    lengths = list(map(len, ids))
    learned, common = sum(chat.learned for chat in found), common_length(ids[0], ids[-1]) * len(ids)
    repeated = sum(itertools.starmap(common_length, itertools.pairwise(ids)))
    return [
        f"{len(ids):,}",
        f"{sum(lengths):,}",
        ", ".join(f"{x:.0f}" for x in np.percentile(lengths, [0, 50, 100])),
        *(f"{x / sum(lengths):.0%}" for x in (learned, common, repeated)),
    ]
