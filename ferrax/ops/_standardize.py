"""The forward and backward pass that every normalization shares."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import after, in_memory, is_large
from ferrax.kernels.portable.moments import Frame
from ferrax.kernels.portable.numerics import exponent, power_of_two, times
from ferrax.ops._population import Population, total
from ferrax.rules.arrays import is_sharded, spread, widen


class Saved(NamedTuple):
    """x in its own dtype, and four numbers a population. The normalized x is computed again."""

    x: Array
    scale: Array | None
    where: Array | None
    frame: Frame
    gain: Array  # 1 / sqrt(var + epsilon), in the frame's unit

    def normalized(self) -> Array:
        return self.frame.center(widen(self.x)) * self.gain


def affine(y: Array, scale: Any, bias: Any) -> Array:
    if scale is not None:
        y = y * jax.lax.broadcast_to_rank(scale, y.ndim)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def mask_of(where: Any, x: Array) -> Array | None:
    return None if where is None else spread(where, jax.typeof(x)).astype(bool)


def _only(mask: Array | None, v: Array) -> Array:
    return v if mask is None else jnp.where(mask, v, 0)


def _statistics(
    x: Array, over: Population, mask: Array | None, epsilon: float, center: bool
) -> tuple[Frame, Array]:
    """A frame for each population, and the variance in its unit."""
    n = over.count(x, mask)
    # Of a range of members, the point nearest 0: taking it away cancels a large mean exactly,
    # and leaves zeros in a constant row.
    pivot = jnp.clip(0, *over.sample_range(x, mask)) if center else jnp.zeros((), x.dtype)

    def moments(x: Array, unit: Any) -> tuple[Array, ...]:
        """The mean as a float and a remainder, and the variance."""
        if not center:
            return pivot, pivot, over.sum(jnp.square(_only(mask, x * unit))) / n
        start = pivot * unit
        step = over.sum(_only(mask, x * unit - start)) / n
        mean = jax.lax.stop_gradient(start + step)
        rest = (start - mean) + step
        # No float is nearer the true mean than `mean`, so this cancels one bit at most.
        return mean, rest, over.sum(jnp.square(_only(mask, x * unit - mean))) / n - rest * rest

    def rescaled(x: Array) -> tuple[Array, ...]:
        peak = over.max(_only(mask, jnp.abs(x / 2 - pivot / 2)))
        size = exponent(jnp.maximum(peak, math.sqrt(epsilon)))
        unit = power_of_two(jnp.where(peak > 0, -size, 0), x.dtype)
        return unit, *moments(x, unit)

    def rescaled_if_needed(x: Array) -> tuple[Array, ...]:
        *mean, variance = moments(x, 1)
        info = jnp.finfo(x.dtype)
        in_range = (variance < info.max) & (variance + epsilon > info.tiny / info.eps)
        return jax.lax.cond(
            in_range.all(), lambda x: (jnp.ones_like(variance), *mean, variance), rescaled, x
        )

    if is_large(x) and over.axis_name is None and not is_sharded(jax.typeof(x)):
        # A branch saves a pass over x, but would make an accelerator wait for its host. JAX cannot
        # vmap it over an explicitly sharded axis.
        found = jax.lax.platform_dependent(x, cpu=rescaled_if_needed, default=rescaled)
    else:
        found = rescaled(x)
    return Frame(*found[:3]), found[3]


def forward(
    x: Array,
    scale: Any,
    bias: Any,
    where: Any,
    over: Population,
    epsilon: float,
    *,
    center: bool = True,
) -> tuple[Array, Saved, Array]:
    """The output, what `backward` needs, and the variance."""
    x = in_memory(x)
    frame, variance = _statistics(widen(x), over, mask_of(where, x), epsilon, center)
    gain = jax.lax.rsqrt(variance + epsilon * frame.unit * frame.unit)
    saved = Saved(x, scale, where, frame, gain)
    inverse = 1 / frame.unit
    y = affine(saved.normalized(), scale, bias).astype(x.dtype)
    return y, saved, variance * inverse * inverse


def affine_grads(g: Array, saved: Saved, shared: tuple[int, ...]) -> tuple[Array, Array]:
    """The gradients of bias and scale, summed along `shared`."""
    return total(g, shared), total(times(g, saved.normalized()), shared)


def backward(
    g: Array,
    saved: Saved,
    over: Population,
    shared: tuple[int, ...],
    *,
    center: bool = True,
    moment_grads: tuple[Array, Array] | None = None,
    sums: tuple[Array, Array] | None = None,
) -> dict[str, Array]:
    """The gradients of x, scale and bias, the last two yet to be summed to their shapes.

    Scale and bias are constant along the axes `shared` of the population, so one sum over those
    serves both their gradients and that of x. `moment_grads` are cotangents of the mean and the
    variance, and `sums` are `affine_grads`, if the caller has a cheaper way to them.
    """
    x, scale, where, frame, gain = saved
    g, mask, normalized = widen(g), mask_of(where, x), saved.normalized()
    n = over.count(widen(x), mask)
    dbias, dscale = sums or affine_grads(g, saved, shared)
    shift = over.sum(affine(dbias, scale, None))
    stretch = over.sum(affine(dscale, None if scale is None else after(dscale, scale), None))
    if moment_grads is not None:
        deviation = 1 / (gain * frame.unit)
        shift -= times(moment_grads[0], deviation)
        stretch -= 2 * times(times(moment_grads[1], deviation), deviation)
    # Every output depends on the statistics, though only unmasked inputs make them.
    projected = affine(g, scale, None) - times(_only(mask, stretch / n), normalized)
    if center:
        projected -= _only(mask, shift / n)
    return {
        "x": in_memory((times(projected, gain) * frame.unit).astype(x.dtype)),
        "scale": dscale,
        "bias": dbias,
    }
