"""Packing for a model. tests/models/test_packed_rows.py has the losses of such rows."""

import collections
import dataclasses
import math
import types
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrax.data import pack
from ferrax.data.text.rows import is_trainable, sides, size
from ferrax.data.text.tokens import Example

pytestmark = pytest.mark.same_on_any_jax
SHARING, APART = (types.SimpleNamespace(max_shared_length=n) for n in (math.inf, 0))


def example(prompt, answer, rejected=None):
    ids = np.int32([*prompt, *answer])
    other = None if rejected is None else example(prompt, rejected)
    return Example(ids, np.arange(len(ids)) >= len(prompt), rejected=other)


def predictions(rows):
    """For each target, the tokens that it follows, and its row and `pair_ids`."""
    for row, column in np.argwhere(rows["targets"] != -100):
        before = np.arange(column + 1)
        if "segment_ids" in rows:
            seen = rows["segment_ids"][row, before] == rows["segment_ids"][row, column]
        else:
            seen = column - before < rows["subtree_sizes"][row, before]
        tokens = (*rows["token_ids"][row, before[seen]], rows["targets"][row, column])
        yield tokens, row, rows["pair_ids"][row, column] if "pair_ids" in rows else 0


def learned(x):
    return [tuple(x.token_ids[: i + 1]) for i in np.flatnonzero(x.learned) if i]


# Few letters and long runs of them, so that many prefixes are shared.
runs = st.lists(
    st.tuples(st.integers(1, 2), st.booleans(), st.sampled_from([1, 2, 18])), min_size=1, max_size=5
)
sequences = runs.map(
    lambda found: [np.repeat(x, [n for *_, n in found]) for x in [*zip(*found, strict=True)][:2]]
)
singles = st.builds(lambda x, y: Example(*x, continues=y), sequences, st.booleans())
pairs = st.builds(lambda x, y: Example(*x, rejected=y), sequences, singles)


@settings(max_examples=60, deadline=None)
@given(
    examples=st.lists(singles, max_size=12) | st.lists(pairs, max_size=6),
    extra=st.integers(0, 300),
    multiple=st.integers(1, 3),
    model=st.sampled_from([SHARING, SHARING, APART]),
)
def test_every_target_follows_its_own_tokens_once(examples, extra, multiple, model):
    if not (kept := list(filter(is_trainable, examples))):
        return
    rows = pack(examples, length := max(map(size, kept)) + extra, multiple, model=model)
    count, width = rows["targets"].shape
    assert count % multiple == 0
    assert width <= length
    found = list(predictions(rows))
    want = [tokens for x in kept for side in sides(x) for tokens in learned(side)]
    assert sorted(tokens for tokens, *_ in found) == sorted(want)
    if kept[0].rejected:
        answers = collections.defaultdict(lambda: ([], []))
        for tokens, row, pair in found:
            answers[row, abs(pair)][int(pair < 0)].append(tokens)
        assert sorted(answers.values()) == sorted(tuple(map(learned, sides(x))) for x in kept)
    for indices, targets in zip(rows.get("target_indices", ()), rows["targets"], strict=False):
        assert indices[indices < width].tolist() == np.flatnonzero(targets != -100).tolist()


def chats(count, prompts, prompt_length, seed=0):
    """Each answer ends with the number of its system prompt, and one more token."""
    rng = np.random.RandomState(seed)  # whose stream is frozen

    def words(mean):
        return rng.randint(100, 1000, int(2 + rng.lognormal(math.log(mean), 0.6)))

    systems = rng.randint(100, 1000, (prompts, prompt_length))
    return [
        example([*systems[i % prompts], *words(25)], [*words(25), 1 + i % prompts])
        for i in range(count)
    ]


@pytest.mark.parametrize(
    ("prompts", "prompt_length", "most"), [(1, 64, 0.56), (8, 64, 0.85), (1, 0, 1.02)]
)
def test_rows_are_full_and_hold_few_copies_of_a_prompt(prompts, prompt_length, most):
    """A prompt is half of a chat. By chance, a row's 9 or 10 chats have about 6 of 8 prompts."""
    examples = chats(200, prompts, prompt_length)
    rows = pack(examples, 1024, model=SHARING)
    assert (rows["token_ids"] != 0).mean() > 0.95
    assert rows["token_ids"].size < most * sum(map(size, examples))
    assert (rows["targets"] != -100).sum() > 0.7 * rows["target_indices"].size


def test_a_row_has_as_many_prompts_as_a_random_choice_of_its_size():
    examples = sorted(chats(400, 8, 64), key=lambda x: x.token_ids[-1])
    rows = [x[(x > 0) & (x < 100)] for x in pack(examples, 1024, model=SHARING)["targets"]]
    by_chance = np.mean([8 * (1 - (7 / 8) ** len(row)) for row in rows])
    assert np.mean([len(set(row)) for row in rows]) > 0.9 * by_chance


def test_the_turns_of_a_chat_share_its_history():
    def turns(history):
        return [
            dataclasses.replace(example(history[:n], [1] * 10), continues=n > 40)
            for n in (40, 80, 120, 160)
        ]

    examples = [x for i in range(2, 62) for x in turns([i] * 160)]
    assert pack(examples, 1024, model=SHARING)["token_ids"].size < 0.55 * sum(map(size, examples))


def test_examples_of_one_length_get_rows_that_they_fill():
    examples = [example([i] * 200, [i] * 58) for i in range(1, 97)]
    assert (pack(examples, 1000, model=APART)["token_ids"] != 0).mean() > 0.95


def test_a_pair_fits_a_row_that_holds_its_prompt_once():
    rows = pack([example([5] * 20, [6, 7], [8, 9, 9])], 24, model=SHARING)
    assert rows["subtree_sizes"][0].tolist() == [*range(24, 5, -1), 2, 1, 3, 2, 1]
    with pytest.raises(ValueError, match="A pair has 45 tokens"):
        pack([example([5] * 20, [6, 7], [8, 9, 9])], 24, model=APART)


def test_one_example_beyond_the_models_limit_ends_all_sharing():
    examples = chats(20, 1, 64)
    longest = max(map(size, examples))
    for limit, name in {longest: "subtree_sizes", longest - 1: "segment_ids"}.items():
        assert name in pack(examples, 512, model=types.SimpleNamespace(max_shared_length=limit))
    with pytest.raises(TypeError, match="not a str"):
        pack(examples, 512, model="gpt2")


@pytest.mark.parametrize(("model", "checksum"), [(SHARING, 3484791891), (APART, 2483173059)])
def test_a_seed_gives_the_rows_with_which_stored_runs_resume(model, checksum):
    def of(seed):
        rows = pack(chats(60, 3, 40), 512, 2, model=model, seed=seed)
        return zlib.crc32(b"".join(x.tobytes() for x in rows.values()))

    assert of(0) == checksum != of(1)
