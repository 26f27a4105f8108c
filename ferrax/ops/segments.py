"""Reductions over the rows that share an id.

As in `jax.ops`, a row whose id is negative, or `num_segments` or more, is in no segment. It
contributes exactly 0, even if it is NaN, and its gradient is 0.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable.segments import (
    as_ids,
    in_range,
    largest,
    per_row,
    rows,
    sizes,
    total,
)
from ferrax.kernels.portable.softmax import exp_below, masked, mended, nonzero
from ferrax.rules import rule
from ferrax.rules.arrays import spread

_SAMPLES: list[dict[str, Any]] = [
    {"x": (6, 2), "segment_ids": [2, 0, 2, -1, 1, 2], "num_segments": 3},
    {"x": (4,), "segment_ids": [1, 1, 2, 0], "num_segments": 2},
    {"x": (3, 2, 2), "segment_ids": [0, 0, 0], "num_segments": 1},
]
_WITH_AN_EMPTY_SEGMENT = {"x": (3, 2), "segment_ids": [2, 0, 2], "num_segments": 3}


def check_ids(name: str, ids: Any) -> None:
    dtype = jnp.result_type(ids)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"{name} must be integers. Convert them with .astype(int).")
    # JAX would keep the low 32 bits, which can be an id that is in range.
    is_narrowed = isinstance(ids, np.ndarray) and ids.dtype != dtype
    if is_narrowed and (wrapped := ids[ids != ids.astype(dtype)]).size:
        raise ValueError(
            f"{name} holds {wrapped[0]}, which does not fit {dtype}. Count the ids from 0, as "
            "np.unique(ids, return_inverse=True) does."
        )


def _validate(x: Array, segment_ids: Any, num_segments: int) -> None:
    check_ids("segment_ids", segment_ids)
    if np.ndim(segment_ids) != 1 or np.shape(segment_ids) != np.shape(x)[:1]:
        raise ValueError(
            "segment_ids must hold one id for each row of x. For a batch, use jax.vmap."
        )
    whole = isinstance(num_segments, numbers.Integral) and int(num_segments) >= 0
    if not (whole or jax.export.is_symbolic_dim(num_segments)):
        raise ValueError("num_segments must be a Python integer, and not negative.")


def _kept(x: Array, ids: Array, num_segments: int, fill: float) -> Array:
    return masked(x, per_row(in_range(ids, num_segments), x), fill)


@rule(
    grads={"x": lambda g, segment_ids: rows(g, segment_ids)},
    formula="g of the row's segment",
    discrete=["segment_ids"],
    integers=True,
    validate=_validate,
    samples=[*_SAMPLES, _WITH_AN_EMPTY_SEGMENT],
)
def segment_sum(x: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The sum of the rows that have each id.

    y[s] = the sum of x[i] where segment_ids[i] == s. An empty segment gives 0. The ids may come in
    any order, and a row whose id is out of range, such as -1, is left out.

    Shapes: `x` is `(rows, ...)`, `segment_ids` is `(rows,)`, and the result is
    `(num_segments, ...)`.

    >>> print(segment_sum(jnp.array([1.0, 2.0, 4.0, 8.0]), jnp.array([2, 0, 2, -1]), 3))
    [2. 0. 5.]

    A row that is left out adds nothing even if it is NaN, and its gradient is 0. Half precision
    accumulates in float32. Where segments average 256 rows or more, the four segment ops add them
    in partial sums, so millions of rows keep their digits. The error of one long segment among many
    short ones still grows with its length, as does that of a node with very many edges in
    `neighbor_sum`. On a GPU, the order of the additions can differ between runs.
    """
    x = jnp.asarray(x)
    dtype = jnp.sum(jnp.zeros((), x.dtype)).dtype  # narrow integers are widened
    return total(x.astype(dtype), as_ids(segment_ids), num_segments)


def _per_member(totals: Array, segment_ids: Array, num_segments: int) -> Array:
    return totals / per_row(jnp.maximum(sizes(segment_ids, num_segments), 1), totals)


def _mean(x: Array, segment_ids: Array, num_segments: int) -> Array:
    # The sum can overflow where the mean does not, but always scaling down would lose tiny values.
    shrink = 2.0 ** -(x.shape[0].bit_length() if isinstance(x.shape[0], int) else 31)
    size = jnp.abs(_kept(x, segment_ids, num_segments, 0))
    is_huge = ((size > jnp.finfo(x.dtype).max * shrink) & jnp.isfinite(size)).any(0, keepdims=True)
    scale = jnp.where(is_huge, shrink, 1).astype(x.dtype)
    totals = total(x * scale, segment_ids, num_segments)
    return _per_member(totals, segment_ids, num_segments) / scale


@rule(
    grads={
        "x": lambda g, segment_ids, num_segments: rows(
            _per_member(g, segment_ids, num_segments), segment_ids
        )
    },
    value=_mean,
    formula="g / n of the row's segment",
    discrete=["segment_ids"],
    validate=_validate,
    samples=[*_SAMPLES, _WITH_AN_EMPTY_SEGMENT],
)
def segment_mean(x: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The mean of the rows that have each id.

    y[s] = the mean of x[i] where segment_ids[i] == s. An empty segment gives 0, and a row whose id
    is out of range is left out.

    Shapes: `x` is `(rows, ...)`, `segment_ids` is `(rows,)`, and the result is
    `(num_segments, ...)`.

    >>> print(segment_mean(jnp.array([1.0, 2.0, 4.0, 8.0]), jnp.array([2, 0, 2, -1]), 3))
    [2.  0.  2.5]
    """
    ids = as_ids(segment_ids)
    return _per_member(total(jnp.asarray(x), ids, num_segments), ids, num_segments)


def _shared_by_ties(g: Array, x: Array, y: Array, segment_ids: Array, num_segments: int) -> Array:
    tied = x == rows(y, segment_ids)
    ties = total(tied.astype(jnp.int32), segment_ids, num_segments)
    share = rows(g / jnp.maximum(ties, 1), segment_ids)
    lost = rows(jnp.where(jnp.isnan(y) & (g != 0), jnp.nan, 0), segment_ids)
    return masked(spread(share, jax.typeof(x)), tied, 0) + lost


@rule(
    grads={"x": _shared_by_ties},
    formula="g, shared equally among the segment's largest elements",
    discrete=["segment_ids"],
    integers=True,
    validate=_validate,
    samples=[
        *_SAMPLES,
        {**_WITH_AN_EMPTY_SEGMENT, "empty": 0},
        {"x": [3.0, 1.0, 3.0], "segment_ids": [0, 0, 0], "num_segments": 1},
    ],
)
def segment_max(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, empty: float | None = None
) -> Array:
    """The largest element among the rows that have each id.

    y[s] = the maximum of x[i] where segment_ids[i] == s. Tied elements share the gradient equally,
    and a row whose id is out of range is left out. An empty segment gives `empty`, which by default
    is -inf or the lowest integer.

    Shapes: `x` is `(rows, ...)`, `segment_ids` is `(rows,)`, and the result is
    `(num_segments, ...)`.

    >>> print(segment_max(jnp.array([1.0, 2.0, 4.0, 8.0]), jnp.array([2, 0, 2, -1]), 3))
    [  2. -inf   4.]
    """
    x, ids = jnp.asarray(x), as_ids(segment_ids)
    y = largest(x.astype(int) if x.dtype == bool else x, ids, num_segments)
    return y if empty is None else masked(y, per_row(sizes(ids, num_segments) > 0, y), empty)


def _softmax(x: Array, segment_ids: Array, num_segments: int) -> Array:
    peak = largest(jax.lax.stop_gradient(x), segment_ids, num_segments)
    e = exp_below(_kept(x, segment_ids, num_segments, -jnp.inf), rows(peak, segment_ids))
    return e / rows(nonzero(total(e, segment_ids, num_segments)), segment_ids, 1)


def _softmax_grad(g: Array, y: Array, segment_ids: Array, num_segments: int) -> Array:
    def segment_total(x: Array) -> Array:
        return rows(total(x, segment_ids, num_segments), segment_ids)

    g = _kept(g, segment_ids, num_segments, 0)
    return mended(y * (g - segment_total(y * g)), y, segment_total)


@rule(
    grads={"x": _softmax_grad},
    value=_softmax,
    formula="y * (g - the segment's sum of y * g)",
    discrete=["segment_ids"],
    validate=_validate,
    samples=[
        *_SAMPLES,
        _WITH_AN_EMPTY_SEGMENT,
        {"x": [20.0, 1000.0, 0.0, 1000.0], "segment_ids": [0, 1, 0, 1], "num_segments": 2},
    ],
)
def segment_softmax(x: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The softmax over the rows that have each id.

    y[i] = exp(x[i]) / the sum of exp(x[j]) where segment_ids[j] == segment_ids[i]. A row whose id
    is out of range gives 0, and so does a segment that is all -inf. Elements at +inf share the
    whole probability equally.

    Shapes: `x` is `(rows, ...)`, `segment_ids` is `(rows,)`, and the result has the shape of `x`.

    >>> print(segment_softmax(jnp.array([5.0, 2.0, 5.0, 8.0]), jnp.array([2, 0, 2, -1]), 3))
    [0.5 1.  0.5 0. ]
    """
    x, ids = jnp.asarray(x), as_ids(segment_ids)
    peak = largest(jax.lax.stop_gradient(x), ids, num_segments)
    e = jnp.exp(_kept(x, ids, num_segments, -jnp.inf) - rows(peak, ids))
    return e / rows(total(e, ids, num_segments), ids, 1)
