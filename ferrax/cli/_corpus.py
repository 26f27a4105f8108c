"""The examples that a command's data gives, and an account of what they leave out."""

import argparse
import collections
import dataclasses
import datetime
import functools
import hashlib
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ferrax import data
from ferrax._util import progress
from ferrax._util.text import printable
from ferrax.cli._output import BadInput, one_line
from ferrax.data.files import DataError, shown
from ferrax.data.text import rows, templates
from ferrax.data.text.records import Record, Unwanted, is_learned
from ferrax.data.text.tokens import Encoder, Example

Say = Callable[..., None]

_BETA = 0.1
_CHECKED_FIRST = 100  # records, before the model is looked for
_MOST_HELD_OUT = 256  # records, which already give a steady mean
# Public files have a few records that cannot be learned. More suggest that a file is misread.
_MOST_SKIPPED = 0.05
_SAMPLE = 2000  # records, after which that share is judged before the end
_MOST_NAMED = 20  # unused keys, or causes to skip a record
_SHOWN = 72  # characters of each part of the first example


@dataclasses.dataclass
class Part:
    """The examples of some records. Add none once its `sizes` or `token_ids` have been read.

    Attributes:
        keys: For each record, a digest that its copies share.
        groups: For each record, its examples.
    """

    keys: list[bytes] = dataclasses.field(default_factory=list)
    groups: list[list[Example]] = dataclasses.field(default_factory=list)

    @property
    def examples(self) -> list[Example]:
        return list(itertools.chain.from_iterable(self.groups))

    @property
    def sequences(self) -> list[Example]:
        """The examples, with both answers of a preference."""
        return [side for x in self.examples for side in rows.sides(x)]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The tokens that each example takes in a row, unless it is left out."""
        return [rows.size(x) for x in self.examples if rows.is_trainable(x)]

    @functools.cached_property
    def token_ids(self) -> set[int]:
        found: set[int] = set()
        for x in self.sequences:
            found.update(x.token_ids.tolist())
        return found

    def checksum(self) -> int:
        checksum = 0
        for x in self.sequences:
            checksum = zlib.crc32(x.token_ids.tobytes() + x.learned.tobytes(), checksum)
        return checksum

    def split(self, seed: int) -> tuple["Part", "Part"]:
        """The records to train on, and those to hold out. Copies of a record stay together."""
        distinct = list(dict.fromkeys(self.keys))
        count = min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT) if len(distinct) >= 5 else 0
        held = {distinct[i] for i in np.random.default_rng(seed).permutation(len(distinct))[:count]}
        parts = Part(), Part()
        for key, group in zip(self.keys, self.groups, strict=True):
            parts[key in held].keys.append(key)
            parts[key in held].groups.append(group)
        return parts


class Stream:
    """The records of one source. It skips the few that cannot be learned, and refuses more.

    Attributes:
        first: The first record that can be read.
        skipped: By cause, the number of records and the message about the first.
    """

    def __init__(self, source: str, **options: Any) -> None:
        """The first records are checked at once, as most faults are in all of a file's."""
        self.skipped: dict[str, tuple[int, str]] = {}
        self._faults, self._seen = collections.Counter[str](), 0
        records = data.read_records(source, **options, on_skip=self._skip)
        start = list(itertools.islice(records, _CHECKED_FIRST))
        self.first, self._records = start[0], itertools.chain(start, records)

    def encoded(self, encoder: Encoder) -> Iterator[tuple[Record, list[Example]]]:
        for record in self._records:
            try:
                examples = encoder(record)
            except DataError as error:
                self._skip(error)
                continue
            self._seen += 1
            yield record, examples
        self._require_few_faults(self._seen)

    def _skip(self, error: DataError) -> None:
        cause = re.sub(r"\d+", "", str(error))  # without its line, or the number of its turn
        count, first = self.skipped.get(cause, (0, str(error)))
        self.skipped[cause] = count + 1, first
        if not isinstance(error, Unwanted):
            self._faults[cause] += 1
            self._seen += 1
            self._require_few_faults(max(self._seen, _SAMPLE))

    def _require_few_faults(self, total: int) -> None:
        if (count := self._faults.total()) > _MOST_SKIPPED * total:
            ((commonest, _),) = self._faults.most_common(1)
            raise BadInput(
                f"{self.skipped[commonest][1]} Records that cannot be learned are skipped only up "
                f"to {_MOST_SKIPPED:.0%}, and here they are {count:,} of {self._seen:,}."
            )


class Corpus:
    """Streams records through an `Encoder`, so that only their tokens stay in memory.

    Attributes:
        has_preferences: Whether the records have a rejected answer. All or none of them do.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._unused: dict[str, None] = {}
        self._streams: list[Stream] = []

    @property
    def has_preferences(self) -> bool:
        return self._streams[0].first.rejected is not None

    def open(self, source: str, split: str | None) -> None:
        subset = self._args.subset if source == self._args.data else None
        self._streams.append(
            Stream(source, columns=dict(self._args.columns), split=split, subset=subset)
        )

    def beta(self, given: float | None, trained_with: float | None = None) -> float | None:
        """That of DPO, or `None` if the records are not preferences."""
        if given and not self.has_preferences:
            raise BadInput('--beta is for records with "chosen" and "rejected". Leave it out.')
        return given or trained_with or _BETA if self.has_preferences else None

    def encoder(self, tokenizer: Any, max_length: int, today: datetime.datetime) -> Encoder:
        if self._args.chat_template:
            tokenizer.chat_template = templates.read_template(self._args.chat_template)
        return Encoder(tokenizer, max_length, today)

    def encode(self, encoder: Encoder) -> list[Part]:
        """A part for each source that was opened."""
        return [self._encode(stream, encoder) for stream in self._streams]

    def _encode(self, stream: Stream, encoder: Encoder) -> Part:
        part, tokens = Part(), 0
        with progress.task("tokenizing", 0):
            for record, examples in stream.encoded(encoder):
                self._require_same_task(record)
                self._unused.update(dict.fromkeys(record.unused))
                part.keys.append(_key(record))
                part.groups.append(examples)
                tokens += sum(map(rows.size, examples))
                progress.doing(f"{len(part.keys):,} records, {tokens:,} tokens")
        return part

    def _require_same_task(self, record: Record) -> None:
        if (record.rejected is not None) != self.has_preferences:
            first = self._streams[0].first
            pair, plain = (first, record) if self.has_preferences else (record, first)
            raise BadInput(
                f"{pair.place} is a preference, and {plain.place} is not. They need different "
                "losses, so put them in two files, and tune on the preferences last."
            )

    def describe(self, say: Say, parts: list[Part], encoder: Encoder) -> dict[str, Any]:
        """Show what the first part teaches and what any leaves out. Returns the same for JSON."""
        max_length = encoder.max_length
        used = [x for x in parts[0].examples if rows.is_trainable(x)]
        if not used:
            raise BadInput(f"No answer starts within {max_length} tokens. Raise --max-length.")
        tokens = sum(len(x.token_ids) for x in parts[0].sequences)
        learned = sum(int(side.learned.sum()) for x in used for side in rows.sides(x))
        say("tokens", f"{learned:,} learned and {tokens - learned:,} masked, as in:")
        _show_example(say, used[0], encoder.tokenizer)
        cuts = [x.cut for part in parts for x in part.sequences if x.cut]
        cut = f"{sum(cuts):,} tokens from {len(cuts):,} examples" if cuts else "nothing"
        say("cut off", f"{cut}, at --max-length {max_length}")
        if late := sum(len(part.examples) - len(part.sizes) for part in parts):
            say("skipped", f"{late:,} examples whose answers start after that")
        skipped = [x for stream in self._streams for x in stream.skipped.values()]
        lines = [f"{count:,} like {first}" for count, first in skipped[:_MOST_NAMED]]
        if others := sum(count for count, _ in skipped[_MOST_NAMED:]):
            lines.append(f"{others:,} for other causes")
        for line in lines:
            say("skipped", one_line(line), style="yellow")
        if self._unused:
            names = [shown(key) for key in self._unused]
            more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
            say("not used", one_line(", ".join(names[:_MOST_NAMED]) + more), style="yellow")
        notes = [f"{text} Records: {n:,}, from {at}." for text, (n, at) in encoder.notes.items()]
        for note in notes:
            say("note", one_line(note), style="yellow")
        return {
            "tokens": tokens,
            "learned_tokens": learned,
            "cut_examples": len(cuts),
            "cut_tokens": sum(cuts),
            "skipped_examples": late,
            "skipped_records": sum(count for count, _ in skipped),
            "unused_keys": list(self._unused),
            "notes": notes,
            "max_length": max_length,
        }

    def row_length(self, parts: list[Part], max_length: int) -> int:
        """A length that is just enough for each example."""
        longest = max(size for part in parts for size in part.sizes)
        return min(max(longest + -longest % 64, 128), max_length * (1 + self.has_preferences))


def _key(record: Record) -> bytes:
    """Preferences count as copies if they share their prompt."""
    turns = [x for x in record.messages if record.rejected is None or not is_learned(x)]
    text = json.dumps(turns, sort_keys=True, default=str)  # Parquet may hold dates and bytes
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _show_example(say: Say, example: Example, tokenizer: Any) -> None:
    def show(label: str, token_ids: np.ndarray, style: str) -> None:
        text = tokenizer.decode(token_ids.tolist())
        text = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
        say(f"  {label}", printable(text), style=style)

    runs = np.split(np.arange(len(example.learned)), np.flatnonzero(np.diff(example.learned)) + 1)
    for run in runs[:6]:
        if example.learned[run[0]]:
            show("chosen" if example.rejected else "learned", example.token_ids[run], "green")
        else:
            show("masked", example.token_ids[run], "dim")
    if rejected := example.rejected:
        show("rejected", rejected.token_ids[rejected.learned], "red")
