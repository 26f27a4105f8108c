"""Attention on a packed row as XLA optimizes it for a GPU, executed on the CPU."""

import jax
import numpy as np
import pytest
from hlo import compiled_for
from support import assert_close, both_passes, in_float64, normal, wide
from trees import paths, subtree_sizes

from ferrax.ops import dot_product_attention as attention


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["t4", "l4"])
def test_values_and_gradients(gpu):
    length, rows = 8195, np.array([1, 1700, 5999, 6001, 6600, 8194])
    index = np.arange(length)
    ids = np.int32(np.digitize(index, [6000, 6500]))
    g, q = normal(2, length, 2, 8, dtype=np.float16)
    k, v = normal(2, length, 2, 8, seed=1, dtype=np.float16)
    g[np.setdiff1d(index, rows)] = 0  # so that the reference needs only those rows

    def passes(ids, *arrays):
        return both_passes(attention, segment_ids=ids, is_causal=True)(*arrays)

    program = compiled_for(gpu, passes, ids, g, q, k, v)
    y, dq, dk, dv = wide(program(ids, g, q, k, v))
    seen = (index <= rows[:, None]) & (ids == ids[rows, None])
    want = in_float64(both_passes(jax.nn.dot_product_attention, mask=seen), g[rows], q[rows], k, v)
    assert_close((y[rows], dq[rows], dk, dv), want, dtype=np.float16, terms=0.5)
    targets = {call.attributes["custom_call_target"] for call in program.library_calls}
    assert sum("fmha" in target for target in targets) == 4 * (gpu == "l4")  # masked and whole


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["t4", "l4"])
def test_a_tree_with_a_window(gpu):
    branches, length, window = [(0, 500), (300, 400), (100, 331), (0, 300)], 1531, 350
    rows = np.array([1, 499, 500, 899, 905, 1230, 1231, 1530])
    g, q = normal(2, length, 8, 8, dtype=np.float16)  # enough heads for tiles
    k, v = normal(2, length, 2, 8, seed=1, dtype=np.float16)
    g[np.setdiff1d(np.arange(length), rows)] = 0
    seen = np.zeros((len(rows), length), bool)
    for keys, row in zip(seen, rows, strict=True):
        path = next(path for path in paths(branches) if row in path)
        keys[path[: path.index(row) + 1][-window - 1 :]] = True

    def passes(sizes, *arrays):
        options = {"subtree_sizes": sizes, "is_causal": True, "local_window_size": window}
        return both_passes(attention, **options)(*arrays)

    arguments = subtree_sizes(branches), g, q, k, v
    y, dq, dk, dv = wide(compiled_for(gpu, passes, *arguments)(*arguments))
    want = in_float64(both_passes(jax.nn.dot_product_attention, mask=seen), g[rows], q[rows], k, v)
    assert_close((y[rows], dq[rows], dk, dv), want, dtype=np.float16, terms=0.5)
