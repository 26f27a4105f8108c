"""Dropout. The mask is cheap to compute, so the backward pass recomputes it from the seed."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import axes_of
from ferrax.rules import rule
from ferrax.rules.arrays import spread


def _murmur_mix(h: Array) -> Array:
    """MurmurHash3's finalizer: a bijection of uint32 in which each bit affects all the others."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def _random_bits(seed: Array, shape: Sequence[Any]) -> Array:
    """32 random bits for each element: a hash of its position, keyed by the two words of `seed`.

    JAX's Threefry generator would cost many times the dropout itself, and on CPU it does not fuse.
    """
    axes = [jax.lax.broadcasted_iota(jnp.uint32, shape, i) for i in range(len(shape))]
    position = row = axes[0] if axes else jnp.uint32(0)
    for size, index in zip(shape[1:], axes[1:], strict=True):
        position = position * jnp.asarray(size, jnp.uint32) + index
    # Positions wrap after 2^32 elements. Mixing in the index along the first axis keeps later
    # rows from repeating the masks of earlier ones.
    return _murmur_mix(_murmur_mix(position ^ seed[0]) + (seed[1] + row * np.uint32(0x9E3779B9)))


def _keep_mask(seed: Array, x: Array, rate: float, broadcast_dims: Sequence[int]) -> Array:
    shared = axes_of(x, broadcast_dims)
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    threshold = round(float(rate) * 2**32)
    keep = _random_bits(seed, shape) >= np.uint32(threshold) if threshold < 2**32 else False
    return spread(keep, jax.typeof(x))


def _is_typed_key(key: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(key), jax.dtypes.prng_key)


def _seed(key: Any) -> Array:
    """Derives two random uint32 values from a key of any implementation, or from its key data."""
    words = jax.random.key_data(key) if _is_typed_key(key) else key
    folded = jax.random.wrap_key_data(words.reshape(-1, 2).sum(0, jnp.uint32), impl="threefry2x32")
    return jax.random.bits(folded, (2,), jnp.uint32)


def _drop_and_rescale(x: Array, seed: Array, rate: float, broadcast_dims: Sequence[int]) -> Array:
    gain = 1 / (1 - float(rate)) if rate < 1 else 0.0
    return jnp.where(_keep_mask(seed, x, rate, broadcast_dims), x * gain, 0)


def _forward(x: Array, key: Array, rate: float, broadcast_dims: Sequence[int]) -> Any:
    seed = _seed(key)
    return _drop_and_rescale(x, seed, rate, broadcast_dims), seed


def _backward(g: Array, saved: Array, rate: float, broadcast_dims: Sequence[int]) -> Any:
    return {"x": _drop_and_rescale(g, saved, rate, broadcast_dims)}


def validate_rate(rate: Any) -> None:
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(
            f"the dropout rate is the share of elements to drop: a number from 0 to 1, "
            f"not {rate!r}."
        )


def _validate(x: Array, key: Any, rate: float, broadcast_dims: Sequence[int]) -> None:
    validate_rate(rate)
    axes_of(x, broadcast_dims)
    raw = jnp.result_type(key) == jnp.uint32 and np.shape(key) in ((2,), (4,))
    if not (raw or (_is_typed_key(key) and np.ndim(key) == 0)):
        raise TypeError(
            "key must be one random key, such as jax.random.key(0). "
            "For an array of keys, use jax.vmap."
        )


_KEY = np.array([0, 7], np.uint32)


@rule(
    grads=["x"],
    forward=_forward,
    backward=_backward,
    formula="g / (1 - rate) where x was kept, and 0 elsewhere",
    discrete=["key"],
    validate=_validate,
    samples=[
        {"x": (4, 6), "key": _KEY, "rate": 0.25},
        {"x": (2, 3, 4), "key": _KEY, "rate": 0.5, "broadcast_dims": (1,)},
        {"x": (3,), "key": _KEY, "rate": 0.0},
    ],
)
def dropout(x: ArrayLike, key: ArrayLike, rate: float, broadcast_dims: Sequence[int] = ()) -> Array:
    """Set each element to 0 with probability `rate`, and divide the others by 1 - rate.

    The axes in `broadcast_dims` share one mask. A dropped element and its gradient are 0, even if
    they were NaN or infinite. The probability of a drop is within 2^-33 of `rate`, and the backward
    pass saves only an 8-byte seed. The same key always gives the same mask, but not the mask of
    `jax.random.bernoulli` or `nnx.Dropout`.

    Shapes: `key` is a single random key, and the result has the shape of `x`.

    >>> y = dropout(jnp.ones(1000), jax.random.key(0), 0.75)
    >>> print(jnp.unique(y))
    [0. 4.]

    The mask is a hash of each element's position, so it does not depend on the dtype or the
    sharding. The hash is not cryptographic. `rate` is a Python number from 0 to 1, and cannot be
    traced.
    """
    x = jnp.asarray(x)
    keep = _keep_mask(_seed(key), x, rate, broadcast_dims)
    return jnp.where(keep, x / (1 - float(rate) or 1), 0)
