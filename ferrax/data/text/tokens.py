"""Tokenizing records with a tokenizer of transformers, and finding the assistant's tokens."""

import dataclasses
import datetime
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ferrax._util.arguments import require_whole
from ferrax.data.files import DataError
from ferrax.data.text.chats import Chats, Step, last_text
from ferrax.data.text.records import Message, Record, checked
from ferrax.data.text.templates import ChatTemplate
from ferrax.data.text.token_ids import TokenIds

_Span = tuple[int, int]  # of tokens
_MARGIN = 16  # tokens. An edit of a text changes none that is so far before it


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """One sequence to train on.

    Attributes:
        token_ids: Its tokens.
        learned: True at each token that the loss counts. Nothing predicts the first.
        cut: How many more tokens it had before it was cut to `max_length`.
        rejected: For a preference, the worse answer to the same prompt.
        continues: It is from the same record as the example before it, so `pack` may keep the two
            together.
    """

    token_ids: np.ndarray
    learned: np.ndarray
    cut: int = 0
    rejected: "Example | None" = None
    continues: bool = False


def tokenize(
    records: Iterable[Record | Mapping[str, Any]],
    tokenizer: Any,
    max_length: int = 2048,
    *,
    today: datetime.datetime | None = None,
) -> list[Example]:
    """Tokenize records for `pack`, and mark the tokens that the loss counts.

    In a chat those are the assistant's turns, each with the token that ends it. A prompt and a
    completion are a chat if the tokenizer has a template. Otherwise they are joined, and the
    completion is counted. Plain text is counted whole. Both end with the tokenizer's `eos_token`.

    Each answer follows exactly the tokens that ask for it. Some templates write a turn differently
    once another follows it, as Qwen3's does. Such a chat gives an example for each of the
    assistant's turns, so that each is learned as it is generated.

    A preference gives one example, with the worse answer as its `rejected`. As in TRL, the line
    break that a template writes after these answers is counted too.

    Args:
        records: From `read_jsonl`, or dicts of the same forms, such as the rows of a `Dataset`.
        tokenizer: From `transformers.AutoTokenizer`.
        max_length: Plain text is split into examples of this many tokens, and others are cut.
        today: The date for a template that writes one. By default the time of the call.

    The template need not mark the assistant's turns. A turn with `"weight": 0`, or a greeting that
    opens the chat, is only context. A record is refused if the template leaves out a message, a
    tool, a tool call or an answer's reasoning, except as follows.

    | If | Then |
    |---|---|
    | The template has no `developer` role | The message is a `system` message |
    | It drops reasoning, but knows `</think>` | The reasoning is learned within those tags |
    | Its prompt opens a thought, and there is no reasoning | The answer closes the thought first |
    | It needs a call's arguments as text, or other ids | It gets those |
    | It refuses a greeting that opens the chat | The greeting is left out |
    | It ends no answer with a token | The next turn's first token does, or else `eos_token` |
    | An answer spells out an end token before its end | That is learned as text |
    """
    encoder = Encoder(tokenizer, max_length, today)
    examples = []
    for i, given in enumerate(records):
        examples += encoder(given if isinstance(given, Record) else checked(given, f"Record {i}"))
    return examples


class Encoder:
    """Gives the examples of one record at a time, as `tokenize` describes.

    Attributes:
        end_tokens: The ids that have ended a learned answer or text.
        notes: From a sentence about what was changed or left out, to the number of records that
            it concerns and the place of the first.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, today: datetime.datetime | None = None
    ) -> None:
        require_whole(2, max_length=max_length)
        self.tokenizer, self.max_length, self._ids = tokenizer, max_length, TokenIds(tokenizer)
        self.today = today or datetime.datetime.now()
        self.end_tokens: set[int] = set()
        self.notes: dict[str, tuple[int, str]] = {}

    def __call__(self, record: Record) -> list[Example]:
        if record.needs_template and not self.tokenizer.chat_template:
            what = "is a chat" if record.kind == "messages" else 'has "tools"'
            raise DataError(
                f"{record.place} {what}, but the tokenizer has no chat template. Give one with "
                '--chat-template, use a model that was tuned for chat, or records of "prompt" and '
                '"completion".'
            )
        notes: list[str] = []
        try:
            examples = self._examples(record, record.messages, notes)
            if record.rejected is not None:
                examples = [_pair(examples, self._examples(record, record.rejected, notes), notes)]
        except DataError as error:
            raise DataError(f"{record.place}: {error}") from None
        for note in dict.fromkeys(notes):
            count, first = self.notes.get(f"{note}.", (0, record.place))
            self.notes[f"{note}."] = count + 1, first
        return [*examples[:1], *(dataclasses.replace(x, continues=True) for x in examples[1:])]

    @functools.cached_property
    def _chats(self) -> Chats:
        return Chats(ChatTemplate(self.tokenizer, self.today))

    @functools.cached_property
    def _end_of_turn(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(self._chats.template.ending.token))

    def _examples(self, record: Record, messages: list[Message], notes: list[str]) -> list[Example]:
        if record.kind == "text":
            return list(self._pieces(self._plain("", messages[0]["content"], notes)[0]))
        if not self.tokenizer.chat_template:
            if record.template_options:
                notes.append('There is no chat template, so "chat_template_kwargs" is ignored')
            ids, start = self._plain(*record.joined(messages), notes)
            if self._ids.eos is not None and len(ids) <= self.max_length:
                self.end_tokens.add(self._ids.eos)
            return [self._example(ids, [(start, len(ids))])]
        options = record.template_options or {}
        steps = self._chats.steps(messages, record.tools, options, notes)
        to_the_end = record.rejected is not None
        joined = self._joined(steps, to_the_end)
        return [joined] if joined else list(self._each_turn(steps, to_the_end))

    def _plain(self, prompt: str, completion: str, notes: list[str]) -> tuple[np.ndarray, int]:
        """The tokens of a text with no template, and how many of them the prompt has."""
        text, eos = prompt + completion, self._ids.eos
        ids, _, (start, _) = self._asked(text, len(prompt), len(text))
        opened = self._ids.opened(ids)
        start = max(start + len(opened) - len(ids), 0)
        if eos is None:
            notes.append("The tokenizer has no eos_token, so the model does not learn to stop")
        elif opened[-1:].tolist() != [eos] or start == len(opened):
            opened = np.append(opened, np.int32(eos))
        return opened, start

    def _pieces(self, ids: np.ndarray) -> Iterator[Example]:
        """They overlap by one token, so that every token but the first is predicted once."""
        if self._ids.eos is not None:
            self.end_tokens.add(self._ids.eos)
        for start in range(0, max(len(ids) - 1, 1), self.max_length - 1):
            piece = ids[start : start + self.max_length]
            yield self._example(piece, [(0, len(piece))])

    def _asked(self, text: str, start: int, end: int) -> tuple[np.ndarray, np.ndarray, _Span]:
        """The tokens of a text, where they start, and the span of the answer `text[start:end]`.

        If the prompt's last token would merge with the answer, the two are tokenized apart. Only
        the starts of the prompt's tokens are right then.
        """
        ids, starts = self._ids.encode(text)
        last = int(np.searchsorted(starts, end)) if end < len(text) else len(ids)
        if (first := self._ids.prompt_length(text, ids, starts, start)) is not None:
            return ids, starts, (first, last)
        prompt, starts = self._ids.encode(text[:start])
        answer = np.array(self._ids.continuation(text[start:end]), np.int32)
        span = len(prompt), len(prompt) + len(answer)
        return np.concatenate([prompt, answer, ids[last:]]), starts, span

    def _joined(self, steps: list[Step], to_the_end: bool) -> Example | None:
        """One example for all turns, if each is asked with the tokens that the last is."""
        if len(steps) == 1 or any(step.spelled for step in steps):
            return None
        if any(later.kept < earlier.end for earlier, later in itertools.pairwise(steps)):
            return None
        text, spans = last_text(steps), []
        ids, starts = self._ids.encode(text)
        for step in steps:
            if (
                len(ids) > self.max_length + _MARGIN
                and step.start > starts[self.max_length + _MARGIN]
            ):
                break
            if (first := self._ids.prompt_length(text, ids, starts, step.start)) is None:
                return None
            last = int(np.searchsorted(starts, step.end))
            self._record_end(ids, (first, last))
            spans.append((first, len(ids) if to_the_end and step is steps[-1] else last))
        return self._example(ids, spans)

    def _each_turn(self, steps: list[Step], to_the_end: bool) -> Iterator[Example]:
        """An example for each turn.

        Those that start after `max_length` have the same tokens and learn nothing. They share
        their arrays, and only their edits are tokenized, to count the tokens that are cut.
        """
        text, skipped, settled = io.StringIO(), None, 0
        for step in steps:
            step.apply(text)
            if skipped and min(step.kept, step.start) > settled:
                added, removed = (self._ids.ids(step.lead + x) for x in (step.added, step.removed))
                skipped = dataclasses.replace(skipped, cut=skipped.cut + len(added) - len(removed))
                yield skipped
                continue
            ids, starts, span = self._asked(text.getvalue(), step.start, step.end)
            is_beyond = span[0] > self.max_length + _MARGIN
            if step.spelled and not is_beyond:
                ids, span = self._spelled_out(ids, span, step.spelled)
            self._record_end(ids, span)
            example = self._example(ids, [(span[0], len(ids)) if to_the_end else span])
            skipped = example if is_beyond else None
            settled = starts[self.max_length + _MARGIN] if is_beyond else 0
            yield example

    def _spelled_out(
        self, ids: np.ndarray, span: _Span, counts: Mapping[str, int]
    ) -> tuple[np.ndarray, _Span]:
        """Replace the end tokens within an answer by their text, or the model would stop there."""
        first, last = span
        left = {self.tokenizer.convert_tokens_to_ids(x): [x] * n for x, n in counts.items()}
        spelled = functools.cache(self._ids.spelled)
        answer: list[int] = []
        for token in ids[first : last - 1].tolist():
            answer += spelled(left[token].pop()) if left.get(token) else [token]
        ids = np.concatenate([ids[:first], np.array(answer, np.int32), ids[last - 1 :]])
        return ids, (first, first + len(answer) + 1)

    def _record_end(self, ids: np.ndarray, span: _Span) -> None:
        first, last = span
        if first < last <= self.max_length:
            self.end_tokens.add(int(ids[last - 1]))
            if self._end_of_turn in ids[first:last]:  # Phi-3's template writes the EOS after it
                self.end_tokens.add(self._end_of_turn)

    def _example(self, ids: np.ndarray, spans: list[_Span]) -> Example:
        kept = ids[: self.max_length].copy()  # a view would keep the whole array in memory
        learned = np.zeros(len(kept), bool)
        for first, last in spans:
            learned[max(first, 1) : last] = True
        return Example(kept, learned, len(ids) - len(kept))


def _pair(chosen: list[Example], rejected: list[Example], notes: list[str]) -> Example:
    if len(chosen) > 1 or len(rejected) > 1:
        raise DataError(
            "an answer of this preference has several turns, which the chat template does not "
            "write as one text. Move all but the last turn to the prompt."
        )
    if chosen[0].learned.any() and np.array_equal(chosen[0].token_ids, rejected[0].token_ids):
        notes.append("Both answers of a preference have the same tokens, up to where they are cut")
    return dataclasses.replace(chosen[0], rejected=rejected[0])
