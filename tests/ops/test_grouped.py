"""`grouped_matmul` against a NumPy loop over the groups, in float64."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, normal, quick_jit, wide

import ferrax as fx
from ferrax import ops

each_form = pytest.mark.parametrize("form", ["portable", "cpu"])
# Rows and groups for each way to multiply: row by row, in one tile a group, and in many tiles.
SHAPES = [(5, 7), (11, 3), (301, 5)]


def looped(g, x, kernels, sizes):
    g, x, kernels = wide((g, x, kernels))
    y, dx, dkernels = np.zeros_like(g), np.zeros_like(x), np.zeros_like(kernels)
    for i, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[i], end)
        y[rows], dx[rows] = x[rows] @ kernels[i], g[rows] @ kernels[i].T
        dkernels[i] = x[rows].T @ g[rows]
    return y, dx, dkernels


@quick_jit
def _passes(g, x, kernels, sizes):
    y, pullback = jax.vjp(functools.partial(ops.grouped_matmul, group_sizes=sizes), x, kernels)
    return y, *pullback(g)


def passes(form, g, x, kernels, sizes):
    with fx.implementation(form):
        return _passes(g, x, kernels, np.asarray(sizes, np.int32))


def arrays(rows, groups):
    return normal(rows, 4), normal(rows, 3), normal(groups, 3, 4)


@each_form
@pytest.mark.parametrize(
    "shape",
    [
        *(pytest.param(shape, marks=pytest.mark.slow) for shape in SHAPES),
        *(pytest.param(s, marks=pytest.mark.exhaustive) for s in [(1, 1), (260, 300), (999, 24)]),
    ],
    ids=str,
)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_sizes(form, shape, data):
    rows, groups = shape
    ends = data.draw(st.lists(st.integers(0, rows), min_size=groups, max_size=groups))
    if data.draw(st.booleans()):
        ends[0] = rows
    sizes = np.diff(sorted(ends), prepend=0)
    operands = arrays(rows, groups)
    assert_close(passes(form, *operands, sizes), looped(*operands, sizes), terms=4)
