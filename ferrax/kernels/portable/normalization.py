"""The forward and backward pass that every normalization shares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ferrax.kernels.portable.moments import Frame
from ferrax.kernels.portable.numerics import exponent, times, unit_for
from ferrax.kernels.portable.population import Population
from ferrax.rules.arrays import spread, widen
from ferrax.rules.contexts import ALWAYS_SAVED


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


def moments(
    x: Array, over: Population, mask: Array | None, pivot: Array, unit: Any, center: bool
) -> tuple[Array, Array, Array]:
    """In two passes over `x * unit`: its mean as a float and a remainder, and its variance."""
    n = over.count(x, mask)
    if not center:
        return pivot, pivot, over.sum(jnp.square(_only(mask, x * unit))) / n
    start = pivot * unit
    step = over.sum(_only(mask, x * unit - start)) / n
    mean = jax.lax.stop_gradient(start + step)
    rest = (start - mean) + step
    # No float is nearer the true mean than `mean`, so this cancels one bit at most.
    return mean, rest, over.sum(jnp.square(_only(mask, x * unit - mean))) / n - rest * rest


def pivot_in_range(x: Array, over: Population, mask: Array | None, center: bool) -> Array:
    """Of a range of members, the point nearest 0. Taking it away cancels a large mean exactly,
    and leaves zeros in a constant row."""
    return jnp.clip(0, *over.sample_range(x, mask)) if center else jnp.zeros((), x.dtype)


def in_three_passes(
    x: Array, over: Population, mask: Array | None, epsilon: float, center: bool
) -> tuple[Frame, Array]:
    """The statistics from the range, then the mean, and then the squares around that."""
    pivot = pivot_in_range(x, over, mask, center)
    peak = over.max(_only(mask, jnp.abs(x / 2 - pivot / 2)))
    size = exponent(jnp.maximum(peak, math.sqrt(epsilon)))
    unit = unit_for(jnp.where(peak > 0, size, 0), x.dtype)
    mean, rest, variance = moments(x, over, mask, pivot, unit, center)
    return Frame(unit, mean, rest), variance


class Passes:
    """The passes over the populations `over`, with or without taking their means away."""

    def __init__(self, over: Population, *, center: bool = True) -> None:
        self.over, self.center = over, center

    def statistics(self, x: Array, mask: Array | None, epsilon: float) -> tuple[Frame, Array]:
        """A frame for each population, and the variance in its unit."""
        member = None if mask is not None else self.over.typical_member(x)
        if member is None:
            return in_three_passes(widen(x), self.over, mask, epsilon, self.center)
        return self._in_one_pass(x, member, epsilon)

    def _in_one_pass(self, x: Array, member: Array, epsilon: float) -> tuple[Frame, Array]:
        """The statistics from sums of the deviations from a typical member, and of their squares.

        With that member z standard deviations from the mean, the variance's rounding error grows
        by 1 + z^2. Where squares can leave the range, the same pass also takes them in other units.
        """
        info = jnp.finfo(member.dtype)
        # 2^-84 in float32: the sum of 2^32 squares then fits, and none that matters underflows.
        small, tiny = 2.0 ** -(info.maxexp * 21 // 32), float(info.tiny / info.eps)
        units = [1.0] if x.dtype == jnp.float16 else [1.0, small, *[1 / small] * (epsilon < tiny)]
        x = widen(x)
        totals, n = self.deviation_sums(x, member, units), self.over.count(x, None)
        means = [self.over.merged_sum(total) / n for total in totals]

        unit, squares = jnp.ones_like(means[0]), means[0]
        offset = means[len(units)] if self.center else jnp.zeros_like(squares)
        for i, size in enumerate(units[1:], 1):
            needed = ~(means[0] < info.max) if size < 1 else (means[0] < tiny) & (means[i] > 0)
            unit, squares = jnp.where(needed, size, unit), jnp.where(needed, means[i], squares)
            offset = jnp.where(needed, means[len(units) + i], offset) if self.center else offset
        if not self.center:
            zero = jnp.zeros((), x.dtype)
            return Frame(unit, zero, zero), squares
        mean, variance = jax.lax.stop_gradient(member * unit + offset), squares - offset * offset
        frame = Frame(unit, mean, (member * unit - mean) + offset)
        return frame, jnp.where(variance < 0, 0, variance)

    def deviation_sums(self, x: Array, member: Array, units: Sequence[float]) -> list[Array]:
        """For each unit the total of the squared deviations, and then for each that of the
        deviations. Without `center` these are from 0, and only their squares are summed."""
        pivot = member if self.center else 0

        def deviations(unit: float) -> Array:
            if unit == 1:
                return x - pivot
            # XLA would take a constant factor out of a square. One that depends on x stays inside.
            factor = jnp.where(jnp.isnan(x), jnp.nan, unit)
            return x * factor - pivot * factor if unit < 1 else (x - pivot) * factor

        terms = list(map(deviations, units))
        return self.over.totals([*map(jnp.square, terms), *terms * self.center], self.over.axes)

    def stored(self, x: Array) -> Array:
        """Marks an array that is better read from memory than computed again for each reader."""
        return x

    def after(self, first: Array, x: Array) -> Array:
        """Marks that work on `x` should wait for `first`."""
        return x

    def forward(
        self, x: Array, scale: Any, bias: Any, where: Any, epsilon: float
    ) -> tuple[Array, Saved, Array]:
        """The output, what `backward` needs, and the variance."""
        x = self.stored(x)
        frame, variance = self.statistics(x, mask_of(where, x), epsilon)
        gain = jax.lax.rsqrt(variance + epsilon * frame.unit * frame.unit)
        frame, gain = jax.tree.map(lambda v: checkpoint_name(v, ALWAYS_SAVED), (frame, gain))
        saved = Saved(x, scale, where, frame, gain)
        inverse = 1 / frame.unit
        y = affine(saved.normalized(), scale, bias).astype(x.dtype)
        return y, saved, variance * inverse * inverse

    def affine_grads(self, g: Array, saved: Saved, shared: tuple[int, ...]) -> tuple[Array, Array]:
        """The gradients of bias and scale, summed along `shared`."""
        dbias, dscale = self.over.totals([g, times(g, saved.normalized())], shared)
        return dbias, dscale

    def backward(
        self,
        g: Array,
        saved: Saved,
        shared: tuple[int, ...],
        *,
        moment_grads: tuple[Array, Array] | None = None,
        sums: tuple[Array, Array] | None = None,
    ) -> dict[str, Array]:
        """The gradients of x, scale and bias, the last two yet to be summed to their shapes.

        Scale and bias are constant along the axes `shared` of the population, so one sum over those
        serves both their gradients and that of x. `moment_grads` are cotangents of the mean and the
        variance, and `sums` are `affine_grads`, if the caller has a cheaper way to them.
        """
        over, (x, scale, where, frame, gain) = self.over, saved
        g, mask, normalized = widen(g), mask_of(where, x), saved.normalized()
        n = over.count(widen(x), mask)
        dbias, dscale = sums or self.affine_grads(g, saved, shared)
        shift = over.sum(affine(dbias, scale, None))
        late_scale = None if scale is None else self.after(dscale, scale)
        stretch = over.sum(affine(dscale, late_scale, None))
        if moment_grads is not None:
            deviation = 1 / (gain * frame.unit)
            shift -= times(moment_grads[0], deviation)
            stretch -= 2 * times(times(moment_grads[1], deviation), deviation)
        # Every output depends on the statistics, though only unmasked inputs make them.
        projected = affine(g, scale, None) - times(_only(mask, stretch / n), normalized)
        if self.center:
            projected -= _only(mask, shift / n)
        return {
            "x": self.stored((times(projected, gain) * frame.unit).astype(x.dtype)),
            "scale": dscale,
            "bias": dbias,
        }
