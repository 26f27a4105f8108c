"""Losses on scores, for targets of -1 and 1."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.losses._checks import check_broadcast, check_pairs, check_signs, check_weighting
from ferrax.losses._composed import composed
from ferrax.losses._labels import signs
from ferrax.losses._weighting import Reduction, reduce
from ferrax.ops import mul, relu, sub


def _validate(scores: Any, targets: Any, reduction: str, margin: Any, weights: Any) -> None:
    check_pairs(np.shape(scores), targets)
    check_broadcast("margin", margin, np.shape(scores), "the scores")
    check_weighting(np.shape(scores), weights, reduction)
    check_signs(targets, weights)


def _shortfall(scores: Array, targets: ArrayLike, margin: ArrayLike) -> Array:
    return relu(sub(margin, mul(signs(jnp.asarray(targets), scores.dtype), scores)))


@composed(_validate, discrete=["targets"])
def hinge(
    scores: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    margin: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """max(0, margin - targets * scores) for targets of -1 and 1, averaged over all elements.

    Shapes: `scores` and the unreduced result have the same shape. `targets` has it too, or is a
    scalar.

    >>> print(hinge(jnp.array([2.0, 0.5]), jnp.array([1, -1])))
    0.75
    """
    return reduce(_shortfall(jnp.asarray(scores), targets, margin), weights, reduction)


def _validate_ranking(
    a: Any, b: Any, targets: Any, reduction: str, margin: Any, weights: Any
) -> None:
    check_pairs(np.shape(a), b, "b")
    _validate(a, targets, reduction, margin, weights)


@composed(_validate_ranking, discrete=["targets"])
def margin_ranking(
    a: ArrayLike,
    b: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    margin: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
) -> Array:
    """max(0, margin - targets * (a - b)), averaged over all elements.

    The target is 1 where a should be the larger, and -1 where b should be.

    Shapes: `b` and `targets` have the shape of `a` or are scalars. The unreduced result has the
    shape of `a`.

    >>> print(margin_ranking(jnp.array([3.0, 3.0]), 1.0, jnp.array([1, -1]), "none"))
    [0. 2.]
    """
    return reduce(_shortfall(sub(a, b), targets, margin), weights, reduction)
