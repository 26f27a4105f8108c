"""Rows of trees for tests. A branch is how many tokens it shares with the last, and has itself."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def branches(draw, length):
    """The first has a few tokens, so that some query has a choice of keys."""
    found = [(0, draw(st.integers(4, length)))]
    while left := length - sum(own for _, own in found):
        found.append((draw(st.integers(0, sum(found[-1]))), draw(st.integers(1, left))))
    return found


def paths(branches):
    """The indices of each branch's tokens, from its root."""
    found, end = [[]], 0
    for shared, own in branches:
        found.append([*found[-1][:shared], *range(end, end := end + own)])
    return found[1:]


def subtree_sizes(branches):
    rows = paths(branches)
    below = [
        {j for path in rows if i in path for j in path if j >= i} for i in range(rows[-1][-1] + 1)
    ]
    return np.int32(list(map(len, below)))
