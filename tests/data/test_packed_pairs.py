"""Packing preferences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from preferences import answered, pair

from ferrax.data import count_pairs, pack
from ferrax.data.text.rows import is_trainable, size


def test_the_layout_of_a_row():
    rows = pack([pair([5], [6], [7]), pair([1, 2], [3], [4, 4])], 12, multiple_of=2)
    assert {name: x[0].tolist() for name, x in rows.items()} == {
        "token_ids": [1, 2, 3, 1, 2, 4, 4, 5, 6, 5, 7, 0],
        "targets": [-100, 3, -100, -100, 4, 4, -100, 6, -100, 7, -100, -100],
        "segment_ids": [1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 4, 0],
        "pair_ids": [0, 1, 0, 0, -1, -1, 0, 2, 0, -2, 0, 0],
    }
    assert {x.dtype for x in rows.values()} == {np.dtype(np.int32)}
    assert not rows["pair_ids"][1].any()


tokens = st.lists(st.integers(0, 9), max_size=4)


@given(st.lists(st.tuples(tokens.filter(bool), tokens, tokens), max_size=12), st.integers(16, 40))
def test_every_pair_with_two_answers_comes_back_whole(triples, length):
    triples = [([1], [2], [3]), *triples]
    examples = [pair(*x) for x in triples]
    rows, found = pack(examples, length), []
    for ids, targets, segments, pairs in zip(*rows.values(), strict=True):
        for n in range(1, pairs.max() + 1):
            sides = [targets[pairs == k].tolist() for k in (n, -n)]
            texts = [ids[segments == segments[pairs == k][0]].tolist() for k in (n, -n)]
            prompt = texts[0][: -len(sides[0])]
            assert texts == [prompt + side for side in sides]
            found.append((prompt, *sides))
    assert sorted(found) == sorted(x for x in triples if x[1] and x[2])
    assert count_pairs(rows) == len(found)
    assert np.count_nonzero(rows["segment_ids"]) == sum(map(size, filter(is_trainable, examples)))


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([pair([1], [2], [3]), answered([1], [2])], "1 of the 2 examples are preferences"),
        ([pair([1], [2], [])], "No pair has a token to learn in both answers"),
        ([pair([1, 2, 3], [4, 5], [6])], "A pair has 9 tokens, and a row only 8.*max_length=4"),
    ],
)
def test_what_is_refused(examples, message):
    with pytest.raises(ValueError, match=message):
        pack(examples, 8)
