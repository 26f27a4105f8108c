"""The `weights=` and `reduction=` arguments that all losses share, and their gradients."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.losses import finite_or
from ferrax.kernels.portable.numerics import exponent, power_of_two, times, times_unit
from ferrax.rules import rule
from ferrax.rules.arrays import spread

Reduction = Literal["mean", "sum", "none"]


def weight_unit(weights: Array, counted: Array | None = None) -> Array:
    """The power of two that brings the largest weight to about 1, which does not change a mean.

    The sum of the weights and their products with the terms then neither overflow nor underflow.
    If only the weights `counted` are in the mean's divisor, it goes by those, as far as that
    leaves the others far from overflowing.
    """
    power = -exponent(jnp.max(jnp.abs(weights), initial=0))
    if counted is not None:
        room = jnp.maximum(power + jnp.finfo(weights.dtype).maxexp // 2, 0)
        power = jnp.minimum(-exponent(jnp.max(jnp.abs(counted), initial=0)), room)
    return power_of_two(power, weights.dtype)


class Weighting:
    """Weights the unreduced losses, called the terms, and reduces them to the result.

    The mean is `sum(weights * terms) / sum(weights * mass)` over the entries kept, and 0 where
    that divisor is 0. An entry of weight 0 contributes exactly 0, even if its term is NaN.

    Args:
        like: An array with the shape, dtype and sharding of the terms.
        reduction: `"mean"`, `"sum"` or `"none"`.
        weights: Broadcast to the terms. 1 by default.
        kept: False for the entries to leave out.
        mass: A further factor in the mean's divisor only, such as a row's class weight, which the
            term already includes. 1 by default.
    """

    def __init__(
        self,
        like: Array,
        reduction: Reduction,
        weights: ArrayLike | None = None,
        kept: Array | None = None,
        mass: Array | None = None,
    ) -> None:
        self._type = jax.typeof(like)
        self._reduction = reduction
        self._kept = None if kept is None else spread(kept, self._type)
        self._mass = None if mass is None else spread(mass, self._type)
        self._weights: Array | None = None
        self._weight_scale: Any = 1
        self._total: Any = jax.core.max_dim(math.prod(like.shape), 1)
        if weights is None and kept is None and mass is None:
            return
        given = jnp.asarray(1 if weights is None else weights).astype(like.dtype)
        self._weights = self._only_kept(spread(given, self._type))
        if reduction == "mean":
            counted = None if mass is None else jnp.where(self._mass == 0, 0, self._weights)
            self._weight_scale = weight_unit(self._weights, counted)
            scaled = times_unit(self._weights, self._weight_scale)
            total = jnp.sum(scaled if self._mass is None else times(scaled, self._mass))
            self._weights = jnp.where(total == 0, 0, scaled)
            self._weight_scale = jnp.where(total == 0, 0, self._weight_scale)
            self._total = jnp.where(total == 0, 1, total)

    def reduce(self, terms: Array, again: Callable[[], Array] | None = None) -> Array:
        """The reduced loss. `again` recomputes the terms, so that they need not stay in memory."""
        if self._reduction == "none":
            return self._weighted(terms)
        if self._reduction == "sum":
            return jnp.sum(self._weighted(terms))

        # The sum can overflow where the mean does not, but dividing first loses tiny terms.
        def divided_first() -> Array:
            return jnp.sum(self._weighted(again() if again else terms) / self._total)

        return finite_or(jnp.sum(self._weighted(terms)) / self._total, divided_first, terms.size)

    def terms_grad(self, g: Array) -> Array:
        return self._weighted(self._cotangent_per_term(g))

    def weights_grad(self, g: Array, terms: Array) -> Array:
        assert self._weights is not None
        slope = terms
        if self._reduction == "mean":
            mean = self.reduce(terms)
            slope = terms - (mean if self._mass is None else mean * self._mass)
        slope = jnp.where((self._weights == 0) & ~jnp.isfinite(slope), 0, slope)
        return self._only_kept(times(self._cotangent_per_term(g), slope) * self._weight_scale)

    def mass_grad(self, g: Array, terms: Array) -> Array:
        if self._reduction != "mean":
            return jnp.zeros_like(terms)
        return times(self.terms_grad(g), spread(-self.reduce(terms), self._type))

    def _weighted(self, x: Array) -> Array:
        return x if self._weights is None else times(self._weights, x)

    def _cotangent_per_term(self, g: Array) -> Array:
        return spread(g / self._total if self._reduction == "mean" else g, self._type)

    def _only_kept(self, x: Array) -> Array:
        return x if self._kept is None else jnp.where(self._kept, x, 0)


def plainly_reduced(
    terms: Array, weights: ArrayLike | None, reduction: Reduction, mass: ArrayLike = 1
) -> Array:
    """The textbook form of `Weighting.reduce`, for the bodies that serve as references."""
    weights = spread(1 if weights is None else weights, jax.typeof(terms)).astype(terms.dtype)
    terms = times(weights, terms)
    if reduction != "mean":
        return terms if reduction == "none" else jnp.sum(terms)
    total = jnp.sum(weights * mass)
    return jnp.where(total == 0, 0, jnp.sum(terms) / jnp.where(total == 0, 1, total))


def _forward(terms: Array, weights: Any, reduction: Reduction, mass: Any) -> tuple[Array, Any]:
    return Weighting(terms, reduction, weights, mass=mass).reduce(terms), (terms, weights, mass)


def _backward(g: Array, saved: Any, reduction: Reduction) -> dict[str, Array]:
    terms, weights, mass = saved
    weighting = Weighting(terms, reduction, weights, mass=mass)
    grads = {"terms": weighting.terms_grad(g)}
    if weights is not None:
        grads["weights"] = weighting.weights_grad(g, terms)
    if mass is not None:
        grads["mass"] = weighting.mass_grad(g, terms)
    return grads


@rule(
    grads=["terms", "weights", "mass"], forward=_forward, backward=_backward, discrete=["weights"]
)
def _reduce(
    terms: Array,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    mass: Array | None = None,
) -> Array:
    return plainly_reduced(terms, weights, reduction, 1 if mass is None else mass)


reduce = _reduce  # the reduction as an op, for the losses that are composed of other ops
