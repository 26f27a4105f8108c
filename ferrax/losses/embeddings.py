"""Losses on vectors, which lie along the last axis. No epsilon is added to a norm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable.numerics import exponent, unit_for
from ferrax.losses._checks import (
    Shape,
    check_binary,
    check_broadcast,
    check_pairs,
    check_signs,
    check_weighting,
    first_bad,
)
from ferrax.losses._composed import composed, weigh
from ferrax.losses._labels import binary, signs
from ferrax.losses._weighting import Reduction, reduce
from ferrax.losses.classification import cross_entropy
from ferrax.ops import add, div, matmul, minimum, mul, norm, relu, square, sub
from ferrax.rules.arrays import is_sharded, spread


def _check_vectors(reduction: str, margin: Any, weights: Any, **vectors: Any) -> Shape:
    """Checks the arguments of a loss on vectors, and returns the shape of the unreduced loss."""
    shapes = {name: np.shape(x) for name, x in vectors.items()}
    shape, *others = shapes.values()
    if not shape or any(other != shape for other in others):
        given = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{given} must have the same shape, (..., features). Reshape them.")
    check_broadcast("margin", margin, shape[:-1], "the unreduced loss")
    check_weighting(shape[:-1], weights, reduction)
    return shape[:-1]


def _normalized(x: ArrayLike) -> tuple[Array, Array]:
    """Returns x / |x| and a mask of the zero vectors, whose result and gradient are 0."""
    peak = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), -1, keepdims=True, initial=0)
    # Without this scaling, the norm itself could overflow or underflow.
    x = x * unit_for(exponent(peak), peak.dtype)
    length = norm(x, -1, keepdims=True)
    zero = length == 0
    unit = div(x, jnp.where(zero, 1, length))
    return jnp.where(spread(zero, jax.typeof(unit)), 0, unit), zero[..., 0]


def _validate_contrastive(
    a: Any, b: Any, targets: Any, reduction: str, margin: Any, weights: Any
) -> None:
    check_pairs(_check_vectors(reduction, margin, weights, a=a, b=b), targets)
    check_binary(targets, weights)


@composed(_validate_contrastive, discrete=["targets"])
def contrastive(
    a: ArrayLike,
    b: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    margin: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """d^2 / 2 for a pair whose target is 1, and max(0, margin - d)^2 / 2 for a target of 0.

    d is the Euclidean distance between `a` and `b`.

    Shapes: `a` and `b` are `(..., features)`, and `targets` and the unreduced result are `(...)`.

    >>> a, b = jnp.zeros((2, 2)), jnp.array([[3.0, 4.0], [3.0, 4.0]])
    >>> print(contrastive(a, b, jnp.array([1, 0]), "none", margin=7.0))
    [12.5  2. ]
    """
    difference = sub(a, b)
    t = binary(jnp.asarray(targets), difference.dtype)
    # Unlike the square of the norm, the sum of squares has the right second derivative at 0.
    if_similar = jnp.sum(square(difference), -1)
    if_dissimilar = square(relu(sub(margin, norm(difference, -1))))
    return reduce(
        add(weigh(t / 2, if_similar), weigh((1 - t) / 2, if_dissimilar)), weights, reduction
    )


def _validate_cosine(
    a: Any, b: Any, targets: Any, reduction: str, margin: Any, weights: Any
) -> None:
    check_pairs(_check_vectors(reduction, margin, weights, a=a, b=b), targets)
    check_signs(targets, weights)


@composed(_validate_cosine, discrete=["targets"])
def cosine_embedding(
    a: ArrayLike,
    b: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    margin: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
) -> Array:
    """1 - cos(a, b) for a pair whose target is 1, and max(0, cos(a, b) - margin) for -1.

    A target in between blends the two. A zero vector has cosine 0 with any other, and gradient 0.

    Shapes: `a` and `b` are `(..., features)`, and `targets` and the unreduced result are `(...)`.

    >>> a, b = jnp.array([[1.0, 0.0], [1.0, 0.0]]), jnp.array([[3.0, 4.0], [3.0, 4.0]])
    >>> print(jnp.array_str(cosine_embedding(a, b, jnp.array([1, -1]), "none"), precision=3))
    [0.4 0.6]
    """
    (u, a_is_zero), (v, b_is_zero) = _normalized(a), _normalized(b)
    t = signs(jnp.asarray(targets), u.dtype)
    cosine = jnp.sum(mul(u, v), -1)
    # 1 - cosine would cancel for vectors that are nearly parallel.
    if_similar = jnp.where(a_is_zero | b_is_zero, 1 - cosine, jnp.sum(square(sub(u, v)), -1) / 2)
    if_dissimilar = relu(sub(cosine, margin))
    return reduce(
        add(weigh((1 + t) / 2, if_similar), weigh((1 - t) / 2, if_dissimilar)), weights, reduction
    )


def _validate_triplet(
    anchors: Any, positives: Any, negatives: Any, reduction: str, margin: Any, weights: Any
) -> None:
    _check_vectors(
        reduction, margin, weights, anchors=anchors, positives=positives, negatives=negatives
    )


@composed(_validate_triplet, options=["swap"])
def triplet(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    reduction: Reduction = "mean",
    *,
    margin: ArrayLike = 1.0,
    swap: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """max(0, |anchors - positives| - |anchors - negatives| + margin), with Euclidean distances.

    Shapes: `anchors`, `positives` and `negatives` are `(..., features)`, and the unreduced result
    is `(...)`.

    >>> print(triplet(jnp.zeros(2), jnp.array([3.0, 4.0]), jnp.array([0.0, 2.0])))
    4.0

    With `swap`, the negative's distance is to the nearer of the anchor and the positive.
    """
    negative_distance = norm(sub(anchors, negatives), -1)
    if swap:
        negative_distance = minimum(negative_distance, norm(sub(positives, negatives), -1))
    excess = sub(norm(sub(anchors, positives), -1), negative_distance)
    return reduce(relu(add(excess, margin)), weights, reduction)


def _validate_info_nce(
    queries: Any, keys: Any, reduction: str, temperature: Any, symmetric: bool, weights: Any
) -> None:
    q, k = np.shape(queries), np.shape(keys)
    if len(q) < 2 or len(k) != len(q) or (q[:-2], q[-1]) != (k[:-2], k[-1]):
        raise ValueError(
            f"queries {q} and keys {k} must have the shapes (..., n, features) and "
            "(..., m, features). Reshape them."
        )
    if q[-2] != k[-2] and (symmetric or k[-2] < q[-2]):
        need = "exactly" if symmetric else "at least"
        raise ValueError(
            f"key i is the positive of query i, so {q[-2]} queries need {need} {q[-2]} keys, "
            f"not {k[-2]}."
        )
    check_weighting(q[:-1], weights, reduction)
    if np.ndim(temperature) or first_bad(temperature, lambda t: t <= 0) is not None:
        raise ValueError(f"temperature must be a scalar above 0, not {temperature}.")


@composed(_validate_info_nce, options=["normalize", "symmetric"])
def info_nce(
    queries: ArrayLike,
    keys: ArrayLike,
    reduction: Reduction = "mean",
    *,
    temperature: ArrayLike = 0.1,
    normalize: bool = True,
    symmetric: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """The cross-entropy of picking key i for query i, from their similarity over `temperature`.

    For query i it is -log_softmax(s[i])[i], with s[i, j] = similarity(i, j) / temperature.

    Shapes: `queries` is `(..., n, features)`, `keys` is `(..., m, features)` with m >= n, and the
    unreduced result is `(..., n)`.

    >>> print(f"{info_nce(jnp.eye(2), jnp.eye(2), temperature=1.0):.4f}")  # log(1 + exp(-1))
    0.3133

    Args:
        keys: Key i is the positive of query i, and a negative for the other queries. The keys after
            the first n are further negatives.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each query.
        temperature: A scalar, which may be learned.
        normalize: If True, the similarity is the cosine. Otherwise it is the dot product.
        symmetric: Average with the loss of picking query i for key i, as CLIP does.
        weights: One for each pair. A pair of weight 0 also stops being a negative for the others.
    """
    q, k = jnp.asarray(queries), jnp.asarray(keys)
    if k.shape[-2] == 0:
        return reduce(jnp.sum(q + k, -1), weights, reduction)
    # A traced temperature cannot be checked. One of 0 or less gives NaN, because a negative one
    # would silently reward the wrong keys.
    temperature = mul(temperature, jnp.where(jnp.asarray(temperature) > 0, 1, jnp.nan))
    terms = _query_losses(q, k, temperature, normalize, weights)
    if symmetric:
        terms = add(terms, _query_losses(k, q, temperature, normalize, weights)) / 2
    return reduce(terms, weights, reduction)


def _query_losses(
    q: Array, k: Array, temperature: ArrayLike, normalize: bool, weights: ArrayLike | None
) -> Array:
    """The cross-entropy of each query. Every device needs all the keys, so they are gathered."""
    rows = jax.typeof(jnp.sum(q, -1))
    k, absent = _gathered(k), None
    if weights is not None:
        dropped = spread(weights, rows)[..., None] == 0
        extra = [*[(0, 0)] * (k.ndim - 2), (0, k.shape[-2] - q.shape[-2]), (0, 0)]
        absent = jnp.pad(_gathered(dropped), extra)
        q = jnp.where(spread(dropped, jax.typeof(q)), 0, q)
        k = jnp.where(spread(absent, jax.typeof(k)), 0, k)
    if normalize:
        q, k = _normalized(q)[0], _normalized(k)[0]
    logits = matmul(div(q, temperature), k.mT)
    if absent is not None:
        logits = jnp.where(spread(absent.mT, jax.typeof(logits)), -jnp.inf, logits)
    return cross_entropy(logits, spread(jnp.arange(q.shape[-2]), rows), reduction="none")


def _gathered(x: Array) -> Array:
    """Under explicit sharding, replicates the last two axes of `x` on every device."""
    like = jax.typeof(x)
    if not is_sharded(like):
        return x
    return jax.sharding.reshard(x, like.sharding.update(spec=jax.P(*like.sharding.spec[:-2])))
