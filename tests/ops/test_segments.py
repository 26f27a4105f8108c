"""Segment ops and neighbor_sum at their edge cases. test_generic.py does the rest."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from devices import chosen
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_each_close, both_passes, normal

from ferrax import ops
from ferrax.kernels.cpu import segments as cpu

NAN, INF = np.nan, np.inf
ALL = [ops.segment_sum, ops.segment_mean, ops.segment_max, ops.segment_softmax]


@functools.partial(jax.jit, static_argnums=(0, 4))
def passes(op, g, x, ids, count):
    return both_passes(lambda x: op(x, ids, count))(jnp.asarray(g), jnp.asarray(x))


def by_hand(op, g, x, ids, count):
    """One segment at a time, in float64."""
    y = np.full((count, 2), -INF if op is ops.segment_max else 0.0)
    y, grad = np.zeros(x.shape) if op is ops.segment_softmax else y, np.zeros(x.shape)
    for s in set(ids) & set(range(count)):
        part = x[ids == s].astype(float)
        if op is ops.segment_softmax:
            y[ids == s] = p = np.exp(part) / np.exp(part).sum(0)
            grad[ids == s] = p * (g[ids == s] - (p * g[ids == s]).sum(0))
            continue
        share = part == part.max(0) if op is ops.segment_max else np.ones_like(part)
        share = share if op is ops.segment_sum else share / share.sum(0)
        y[s], grad[ids == s] = (share * part).sum(0), share * g[s]
    return y, grad


@pytest.mark.sampled
@pytest.mark.parametrize("op", ALL, ids=lambda op: op.__name__)
@given(ids=st.lists(st.integers(-2, 5), min_size=7, max_size=7), seed=st.integers(0, 99))
def test_any_ids_with_ties_and_nan_in_the_padding(op, ids, seed):
    ids, x = np.array(ids), normal(7, 2, seed=seed).round()
    g = normal(7 if op is ops.segment_softmax else 4, 2)
    x[(ids < 0) | (ids >= 4)] = NAN
    assert_close(passes(op, g, x, ids, 4), by_hand(op, g, x, ids, 4), terms=7)


@pytest.mark.sampled
@pytest.mark.parametrize("op", ALL, ids=lambda op: op.__name__)
@pytest.mark.parametrize(("rows", "count"), [(0, 2), (3, 0)])
def test_no_rows_or_no_segments(op, rows, count):
    x, ids = normal(rows, 2), np.zeros(rows, int)
    g = normal(rows if op is ops.segment_softmax else count, 2)
    for got, want in zip(passes(op, g, x, ids, count), by_hand(op, g, x, ids, count), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_half_precision_accumulates_in_float32():
    ids = np.zeros(4096, np.uint8)
    ones = jnp.ones(4096, jnp.bfloat16)
    assert ops.segment_sum(ones, ids, 300)[0] == 4096
    assert ops.segment_softmax(ones, ids, 1)[0] == 1 / 4096
    assert ops.segment_mean(jnp.full(4096, 60000, jnp.float16), ids, 1)[0] == 60000
    assert ops.neighbor_sum(ones[:1], ids, ids)[0] == 4096


def test_softmax_keeps_the_gradient_of_a_confident_element():
    slope = float(mpmath.exp(-30) / (1 + mpmath.exp(-30)) ** 2)
    x, g = np.float32([30, 7, 0]), np.float32([1, 1, 0])
    assert_each_close(
        passes(ops.segment_softmax, g, x, np.array([0, 1, 0]), 2)[1], [slope, 0, -slope]
    )


def test_infinities_and_nan_stay_in_their_segment():
    x, ids = np.float32([INF, INF, 0, -INF, NAN, 1, 5]), np.array([0, 0, 0, 1, 2, 2, 3])
    y, _ = passes(ops.segment_softmax, np.ones(7, np.float32), x, ids, 4)
    np.testing.assert_array_equal(y, [0.5, 0.5, 0, 0, NAN, NAN, 1])
    y, grad = passes(ops.segment_max, np.ones(4, np.float32), x, ids, 4)
    np.testing.assert_array_equal(y, [INF, -INF, NAN, 5])
    np.testing.assert_array_equal(grad, [0.5, 0.5, 0, 1, NAN, NAN, 1])


def test_integers_stay_exact():
    x, ids = np.int32([2**24 + 1, 2]), np.array([0, 0])
    assert ops.segment_sum(x, ids, 2).tolist() == [2**24 + 3, 0]
    assert ops.segment_max(x, ids, 2, empty=0).tolist() == [2**24 + 1, 0]


@pytest.mark.parametrize(
    ("ids", "count", "message"),
    [([0.0, 1.0], 2, "must be integers"), ([0], 2, "one id for each"), ([0, 1], -1, "negative")],
)
def test_bad_arguments(ids, count, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.segment_sum(np.ones(2), np.array(ids), count)


def test_ids_that_would_wrap_into_range_are_refused():
    x, ids = np.ones(2), np.array([2**32, 0])
    with pytest.raises(ValueError, match="segment_ids holds 4294967296"):
        ops.segment_sum(x, ids, 1)
    with pytest.raises(ValueError, match="receivers holds 4294967296"):
        ops.neighbor_sum(x, ids * 0, ids)


def test_narrow_integers_do_not_wrap():
    for dtype in (np.int8, np.uint8):
        assert ops.segment_sum(np.full(3, 100, dtype), np.zeros(3, int), 1).tolist() == [300]


def test_a_mean_whose_sum_would_overflow():
    x = np.float32([[3e38, 2e-38], [2e38, 2e-38], [1, 1], [np.inf, 3e38]])
    mean = ops.segment_mean(x, np.array([0, 0, 1, -1]), 2)
    np.testing.assert_allclose(mean, [[2.5e38, 2e-38], [1, 1]], rtol=2**-22)


def test_long_segments_keep_their_digits():
    ids = np.arange(400_000) // 100_000 - 1  # a quarter is below the range, and a quarter above
    x = np.where((ids == 0) | (ids == 1), np.float32(0.1) * (ids + 1), NAN).astype(np.float32)
    bound = 128 * 2.0**-24  # of one partial sum; a single running sum is 20 times as far off
    np.testing.assert_allclose(ops.segment_sum(x, ids, 2), [1e4, 2e4], rtol=bound)
    np.testing.assert_allclose(ops.segment_mean(x, ids, 2), [0.1, 0.2], rtol=bound)


def test_neighbor_sum_in_uneven_chunks_is_a_product_with_the_adjacency_matrix(monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK", 64)
    senders, receivers = np.random.default_rng(0).integers(-1, 10, (2, 47))
    x, g, w = normal(9, 2, 3), normal(9, 2, 3, seed=1), normal(47, 2)
    out, into = (ids[:, None] == np.arange(9) for ids in (senders, receivers))
    want = (
        np.einsum("es,er,eh,shf->rhf", out, into, w, x, dtype=float),
        np.einsum("es,er,eh,rhf->shf", out, into, w, g, dtype=float),
        np.einsum("es,er,shf,rhf->eh", out, into, x, g, dtype=float),
    )
    w[~(out.any(1) & into.any(1))] = NAN
    run = both_passes(lambda x, w: ops.neighbor_sum(x, senders, receivers, w))
    assert chosen(run, g, x, w) == {"cpu"}
    assert_close(jax.jit(run)(g, x, w), want, terms=10)
    unweighted = jax.jit(lambda x: ops.neighbor_sum(x, senders, receivers))(x)
    assert_close(unweighted, np.einsum("es,er,shf->rhf", out, into, x, dtype=float), terms=10)


@pytest.mark.parametrize("weighted", [False, True])
def test_neighbor_sum_edge_by_edge_leaves_out_padding(monkeypatch, weighted):
    monkeypatch.setattr(cpu, "_CHUNK", 64)
    senders, receivers = np.random.default_rng(0).integers(-1, 10, (2, 47))
    senders[senders == 0] = -1  # padding reads the first row, and no edge does
    x, g, w = normal(9, 64), normal(9, 64, seed=1), normal(47) if weighted else np.ones(47)
    assert x[0].nbytes in cpu._SINGLE_EDGE_ROW_BYTES
    out, into = (ids[:, None] == np.arange(9) for ids in (senders, receivers))
    adjacency = np.einsum("es,er,e->rs", out, into, w, dtype=float)
    want = adjacency @ x, adjacency.T @ g
    x[0] = w[~(out.any(1) & into.any(1))] = NAN
    run = both_passes(lambda x: ops.neighbor_sum(x, senders, receivers, w if weighted else None))
    assert chosen(run, g, x) == {"cpu"}
    assert_close(jax.jit(run)(g, x), want, terms=10)


@pytest.mark.slow
def test_neighbor_sum_stores_no_message_for_each_edge():
    x, ids = jax.ShapeDtypeStruct((1000, 64), "float32"), jax.ShapeDtypeStruct((200_000,), "int32")
    step = jax.jit(jax.value_and_grad(lambda *args: (ops.neighbor_sum(*args) ** 2).sum(), (0, 3)))
    compiled = step.lower(x, ids, ids, ids.update(dtype="float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000 * 64 * 4 / 4
