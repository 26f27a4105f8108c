"""Batch normalization fused with a following max pool or ReLU. Graph rewrites insert these ops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax._util.windows import Windows
from ferrax.kernels.cpu.pooling import MOST_AT_ONCE
from ferrax.kernels.pooling import maxima
from ferrax.kernels.portable.normalization import Passes, Saved, affine
from ferrax.kernels.portable.pooling import at_winners, to_winners
from ferrax.kernels.portable.population import Population
from ferrax.ops._norm_passes import batch_population, batch_statistics, declared_passes, per_feature
from ferrax.ops.normalization import batch_norm
from ferrax.ops.pooling import max_pool
from ferrax.rules import rule
from ferrax.rules.arrays import is_sharded, widen


def can_pool(x: Array, window_shape: Any, strides: Any, padding: Any) -> bool:
    """Whether `pooled_batch_norm` takes these windows."""
    windows = Windows.over(x.shape, window_shape, strides, padding)
    none_all_padding = all(
        max(pair) < n for pair, n in zip(windows.padding, windows.sizes, strict=True)
    )
    has_output = bool(x.size and min(windows.counts))
    is_small = windows.volume <= MOST_AT_ONCE
    return none_all_padding and is_small and has_output and not is_sharded(jax.typeof(x))


def _pooled_validate(x: Array, window_shape: Any, strides: Any, padding: Any) -> None:
    if not can_pool(x, window_shape, strides, padding):
        raise ValueError("it takes small windows, none empty, and no explicit sharding.")


def _population(x: Array) -> Population:
    return batch_population(x, -1, None, None)


def _pooled_forward(
    x: Array,
    scale: Any,
    bias: Any,
    epsilon: float,
    window_shape: Any,
    strides: Any,
    padding: Any,
    passes: type[Passes],
) -> Any:
    windows, over = Windows.over(x.shape, window_shape, strides, padding), _population(x)
    scale, bias = per_feature(over, scale, bias)
    _, saved, variance = passes(over).forward(x, scale, bias, None, epsilon)
    ranked = saved.x if scale is None else saved.x * jnp.sign(scale)
    winner = passes(over).stored(maxima(jax.lax.stop_gradient(ranked), windows)[1])
    winners = at_winners(saved.x, winner, windows)
    y = affine(saved._replace(x=winners).normalized(), scale, bias).astype(x.dtype)
    return (y, *batch_statistics(saved, variance, over)), (saved, winner)


def _pooled_backward(
    g: Any,
    saved: tuple[Saved, Array],
    window_shape: Any,
    strides: Any,
    padding: Any,
    passes: type[Passes],
) -> dict[str, Array]:
    (g, *statistics_grads), (norm, winner) = g, saved
    windows, over = Windows.over(norm.x.shape, window_shape, strides, padding), _population(norm.x)
    g = passes(over).stored(widen(g))
    winners = at_winners(norm.x, passes(over).after(g, winner), windows)
    grads = passes(over).backward(
        to_winners(g, winner, windows),
        norm,
        over.axes,
        moment_grads=tuple(per_feature(over, *statistics_grads)),
        sums=passes(over).affine_grads(g, norm._replace(x=winners), over.axes),
    )
    return {name: v if name == "x" else v.squeeze(over.axes) for name, v in grads.items()}


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(_pooled_forward, _pooled_backward, over_leading_axes=True),
    formula="as batch_norm, with g at the maximum of each window",
    widen=False,
    validate=_pooled_validate,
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
    """`max_pool(batch_norm(x))`, with the mean and the variance of the batch.

    Within a channel the normalization is monotonic in x, so x times the sign of `scale` tells which
    element is the maximum of a window. Only those elements, the winners, are normalized, and only
    they enter the sums of the backward pass.
    """
    y, *moments = batch_norm.rule.body(x, scale, bias, epsilon=epsilon, return_statistics=True)
    return max_pool.rule.body(y, window_shape, strides, padding), *moments


def _rectified_forward(
    x: Array, scale: Any, bias: Any, epsilon: float, passes: type[Passes]
) -> Any:
    over = _population(x)
    scale, bias = per_feature(over, scale, bias)
    y, saved, variance = passes(over).forward(x, scale, bias, None, epsilon)
    return (jnp.maximum(y, 0), *batch_statistics(saved, variance, over)), (saved, bias)


def _rectified_backward(g: Any, saved: tuple[Saved, Any], passes: type[Passes]) -> dict[str, Array]:
    (g, *statistics_grads), (norm, bias) = g, saved
    over = _population(norm.x)
    y = affine(norm.normalized(), norm.scale, bias).astype(norm.x.dtype)
    g_or_nan = jnp.where(jnp.isnan(y) & (g != 0), jnp.nan, g)
    # The ReLU mask is spelled in two ways on purpose. Given one expression, XLA would write the
    # masked g to memory and read it back for both uses.
    grads = passes(over).backward(
        jnp.where(y > 0, g, 0),
        norm,
        over.axes,
        moment_grads=tuple(per_feature(over, *statistics_grads)),
        sums=passes(over).affine_grads(widen(jnp.where(y <= 0, 0, g_or_nan)), norm, over.axes),
    )
    return {name: v if name == "x" else v.squeeze(over.axes) for name, v in grads.items()}


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(_rectified_forward, _rectified_backward, over_leading_axes=True),
    formula="as batch_norm, with g only where the output is above 0",
    widen=False,
    samples=[{"x": (2, 5, 3), "scale": (3,), "bias": (3,)}],
)
def _rectified_batch_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-5
) -> Any:
    """`relu(batch_norm(x))`, with the mean and the variance of the batch. It saves only x."""
    y, *moments = batch_norm.rule.body(x, scale, bias, epsilon=epsilon, return_statistics=True)
    return jax.nn.relu(y), *moments


# They are declared with a leading underscore, which keeps them out of the table of rules.
pooled_batch_norm, rectified_batch_norm = _pooled_batch_norm, _rectified_batch_norm
