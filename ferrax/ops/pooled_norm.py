"""Batch normalization and the max pooling after it as one op, which the graph compiler puts in.

Within a channel the normalization rises or falls with x, so x alone tells which element wins a
window. Only the winners are normalized, and only they enter the sums of the backward pass.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import after, in_memory
from ferrax.kernels.windows import Windows
from ferrax.ops import _pooling, _standardize
from ferrax.ops._population import Population
from ferrax.ops._standardize import Saved, affine
from ferrax.ops.normalization import _batch, _per_feature, _statistics_of, batch_norm
from ferrax.ops.pooling import max_pool
from ferrax.rules import rule
from ferrax.rules.arrays import is_sharded, widen


def _validate(x: Array, window_shape: Any, strides: Any, padding: Any) -> None:
    windows = Windows.over(x.shape, window_shape, strides, padding)
    filled = all(max(pair) < n for pair, n in zip(windows.padding, windows.sizes, strict=True))
    small = windows.volume <= _pooling.MOST_AT_ONCE
    if not (filled and small and x.size and min(windows.counts)) or is_sharded(jax.typeof(x)):
        raise ValueError("it takes small windows, none empty, and no explicit sharding.")


def _population(x: Array) -> Population:
    return _batch(x, -1, None, None)


def _forward(
    x: Array, scale: Any, bias: Any, epsilon: float, window_shape: Any, strides: Any, padding: Any
) -> Any:
    windows, over = Windows.over(x.shape, window_shape, strides, padding), _population(x)
    scale, bias = _per_feature(over, scale, bias)
    _, saved, variance = _standardize.forward(x, scale, bias, None, over, epsilon)
    rising = saved.x if scale is None else saved.x * jnp.sign(scale)
    winner = in_memory(_pooling.maxima(jax.lax.stop_gradient(rising), windows)[1])
    winners = _pooling.at_winners(saved.x, winner, windows)
    y = affine(saved._replace(x=winners).normalized(), scale, bias).astype(x.dtype)
    return (y, *_statistics_of(saved, variance, over)), (saved, winner)


def _backward(
    g: Any, saved: tuple[Saved, Array], window_shape: Any, strides: Any, padding: Any
) -> dict[str, Array]:
    (g, *of_moments), (norm, winner) = g, saved
    windows, over = Windows.over(norm.x.shape, window_shape, strides, padding), _population(norm.x)
    g = in_memory(widen(g))
    winners = _pooling.at_winners(norm.x, after(g, winner), windows)
    grads = _standardize.backward(
        _pooling.to_winners(g, winner, windows),
        norm,
        over,
        over.axes,
        moment_grads=tuple(_per_feature(over, *of_moments)),
        sums=_standardize.affine_grads(g, norm._replace(x=winners), over.axes),
    )
    return {name: v if name == "x" else v.squeeze(over.axes) for name, v in grads.items()}


@rule(
    grads=["x", "scale", "bias"],
    forward=_forward,
    backward=_backward,
    formula="as batch_norm, with g at the maximum of each window",
    widen=False,
    validate=_validate,
    samples=[
        {"x": (2, 4, 5, 3), "scale": (3,), "bias": (3,), "window_shape": (2, 2), "strides": 2},
        {"x": (2, 5, 2), "window_shape": (3,), "strides": 2, "padding": "SAME"},
    ],
)
def _pooled_batch_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
) -> Any:
    """`max_pool(batch_norm(x))`, with the mean and the variance of the batch."""
    y, *moments = batch_norm.rule.body(x, scale, bias, epsilon=epsilon, return_statistics=True)
    return max_pool.rule.body(y, window_shape, strides, padding), *moments
