"""Position encodings: sinusoidal and rotary."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax.ops.ambiguity import warn_if_ambiguous
from ferrax.rules import rule

_PHASE_UNIT = 2 * math.pi / 2**32  # in this unit, a 32-bit integer wraps around at exactly 2 * pi

Scaling = float | tuple[float, ...]


def _frequencies(features: int, theta: float, scaling: Scaling = 1.0) -> np.ndarray:
    return float(theta) ** (-np.arange(0, features, 2) / features) / np.asarray(scaling, float)


def _angles(positions: Array, frequencies: np.ndarray, dtype: DTypeLike) -> Array:
    """Each position times each frequency, reduced modulo 2 * pi.

    A float32 product would be off by 0.03 at position 10^6. So each frequency is split into an
    integer multiple of `_PHASE_UNIT` and a small remainder. The integer part is multiplied in
    32-bit integers, whose wraparound removes multiples of 2 * pi exactly. Only the remainder is
    multiplied as a float.
    """
    in_units = np.round(frequencies / _PHASE_UNIT)
    whole, rest = (
        jax.lax.broadcast_to_rank(part, positions.ndim + 1)
        for part in (
            (in_units % 2**32).astype(np.uint32),
            (frequencies - in_units * _PHASE_UNIT).astype(dtype),
        )
    )
    positions = positions[..., None]
    phase = (positions.astype(jnp.uint32) * whole).astype(jnp.int32)
    return phase.astype(dtype) * _PHASE_UNIT + positions.astype(dtype) * rest


def _join_pairs(first: Array, second: Array, interleaved: bool) -> Array:
    if not interleaved:
        return jnp.concatenate([first, second], -1)
    return jax.lax.collapse(jnp.stack([first, second], -1), first.ndim - 1)


def _validate_integers(name: str, x: Any) -> None:
    if x is not None and not jnp.issubdtype(jnp.result_type(x), jnp.integer):
        raise TypeError(f"{name} must be integer, not {jnp.result_type(x)}. Use .astype(int).")


def _validate_encoding(positions: Any, offset: Any, theta: float) -> None:
    _validate_integers("positions", positions)
    _validate_integers("offset", offset)
    if np.ndim(offset):
        raise ValueError("offset must be one integer. For one an example, pass the positions.")
    if not 0 < theta < math.inf:
        raise ValueError(f"theta must be positive and finite, such as 10000, not {theta}.")


def _add_offset(positions: ArrayLike, offset: ArrayLike | None) -> Array:
    positions = jnp.asarray(positions).astype(int)  # a narrow type would overflow
    return positions if offset is None else positions + jnp.asarray(offset).astype(int)


def sinusoidal_positions(
    positions: ArrayLike,
    features: int,
    *,
    offset: ArrayLike | None = None,
    theta: float = 10000.0,
    interleaved: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    """sin(a) and cos(a) for a = (position + offset) / theta^(2i / features), with i = 0, 1, ...

    Sines and cosines alternate, or with `interleaved=False` all the sines come first.

    Shapes: `positions` are integers of shape `(...)`, and the result is `(..., features)`.

    >>> print(jnp.array_str(sinusoidal_positions(jnp.arange(2), 2), precision=3))
    [[0.    1.   ]
     [0.841 0.54 ]]
    """
    positions = jnp.asarray(positions)
    _validate_encoding(positions, offset, theta)
    if features < 1:
        raise ValueError(f"features must be at least 1, not {features}.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, not {jnp.dtype(dtype)}.")
    wide = jax.dtypes.canonicalize_dtype(jnp.promote_types(dtype, jnp.float32))
    angles = _angles(_add_offset(positions, offset), _frequencies(features, theta), wide)
    return _join_pairs(jnp.sin(angles), jnp.cos(angles), interleaved)[..., :features].astype(dtype)


def _validate(x: Any, positions: Any, offset: Any, theta: float, scaling: Scaling) -> None:
    shape = np.shape(x)
    if len(shape) < 3:
        raise ValueError(
            "x must be (batch..., length, heads, features). "
            "For a single head, add its axis with x[..., None, :]."
        )
    if shape[-1] % 2:
        raise ValueError(
            f"features turn in pairs, so a head needs an even number, not {shape[-1]}."
        )
    _validate_encoding(positions, offset, theta)
    factors = np.asarray(scaling, float)
    if factors.shape not in ((), (shape[-1] // 2,)) or not np.all(
        (factors > 0) & (factors < np.inf)
    ):
        raise ValueError(
            "scaling must be a positive number, or a tuple with one for each of the "
            f"{shape[-1] // 2} pairs of features."
        )
    if positions is None:
        return
    given, tokens = np.shape(positions), shape[:-2]
    pairs = zip(reversed(given), reversed(tokens), strict=False)
    if (
        given[-1:] != tokens[-1:]
        or len(given) > len(tokens)
        or any(a not in (1, b) for a, b in pairs)
    ):
        raise ValueError(f"positions must have one entry a token, as in {tokens} or {tokens[-1:]}.")
    if len(given) > 1:
        warn_if_ambiguous("positions", positions, tokens)


def _token_positions(x: Array, positions: Any, offset: Any) -> Array:
    """The positions, shaped as `x` without its features."""
    positions = _add_offset(jnp.arange(x.shape[-3]) if positions is None else positions, offset)
    return jax.lax.broadcast_to_rank(positions[..., None], x.ndim - 1)


def _rotate_pairs(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    return _join_pairs(a * cos - b * sin, a * sin + b * cos, interleaved)


def _rotate(
    x: Array,
    positions: Any,
    offset: Any,
    theta: float,
    scaling: Scaling,
    interleaved: bool,
    sign: int,
) -> Array:
    frequencies = _frequencies(x.shape[-1], theta, scaling)
    angles = _angles(_token_positions(x, positions, offset), frequencies, x.dtype)
    return _rotate_pairs(x, jnp.cos(angles), sign * jnp.sin(angles), interleaved)


@rule(
    grads={
        "x": lambda g, positions, offset, theta, scaling, interleaved: _rotate(
            g, positions, offset, theta, scaling, interleaved, -1
        )
    },
    value=lambda x, positions, offset, theta, scaling, interleaved: _rotate(
        x, positions, offset, theta, scaling, interleaved, 1
    ),
    formula="g, turned back by the same angles",
    discrete=["positions", "offset"],
    validate=_validate,
    samples=[
        {"x": (3, 2, 4)},
        {"x": (2, 2, 1, 4), "positions": [[0, 5], [7, -2]], "interleaved": True},
        {"x": (2, 1, 6), "offset": 3, "theta": 100.0},
        {"x": (3, 1, 4), "scaling": (1.0, 8.0)},
    ],
)
def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    theta: float = 10000.0,
    scaling: Scaling = 1.0,
    interleaved: bool = False,
) -> Array:
    """Rotary positions: turns feature pair i by (position + offset) / theta^(2i / features).

    For that angle t, the pair (a, b) becomes (a * cos(t) - b * sin(t), a * sin(t) + b * cos(t)).
    Feature i is paired with feature i + features / 2, or with its neighbour if `interleaved=True`.
    `scaling` divides the angles, which stretches a model's context. It is one number, or a tuple
    with one for each pair.

    Shapes: `x` and the result are `(batch..., length, heads, features)`, like the queries and keys
    of attention. `positions` are integers of shape `(batch..., length)` or `(length,)`, by default
    0, 1, 2 and so on. `offset` is one integer.

    >>> print(jnp.array_str(rope(jnp.array([[[1.0, 0.0]]]), offset=1), precision=3))
    [[[0.54  0.841]]]

    Angles are reduced in integer arithmetic, so they keep float32 accuracy at any int32 position,
    whatever the dtype of `x`.
    """
    x = jnp.asarray(x)
    tokens = _token_positions(x, positions, offset)[..., None].astype(x.dtype)
    frequencies = _frequencies(x.shape[-1], theta, scaling).astype(x.dtype)
    angles = tokens * jax.lax.broadcast_to_rank(frequencies, x.ndim)
    return _rotate_pairs(x, jnp.cos(angles), jnp.sin(angles), interleaved)
