"""Products along an axis.

Dividing the product by an element fails at zeros, so each gradient is computed as the product of
the other elements. Powers of two are factored out first and their exponents added as integers.
Otherwise a partial product of [1e-30, 1e-30, 1e30, 1e30] would underflow.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import (
    Axis,
    axes_of,
    count,
    dropped,
    kept,
    one_axis_or_flat,
    reduction_samples,
)
from ferrax.kernels.portable.numerics import exponent, scaled, times
from ferrax.rules import rule


def _factor_out_exponents(x: Array) -> tuple[Array, Array]:
    """Returns `(u, k)` with x = u * 2^k.

    The integers k are chosen so that any consecutive elements of u, along the last axis, have a
    product of about 1.
    """
    whole = exponent(x)
    fraction = jnp.log2(jnp.abs(scaled(jax.lax.stop_gradient(x), -whole)))
    carried = jnp.cumsum(jnp.where(jnp.isfinite(fraction), fraction, 0), -1).round()
    k = whole + (carried - _shift_right(carried, 0)).astype(whole.dtype)
    return scaled(x, -k), k


def _shift_right(x: Array, first: float) -> Array:
    """`x` shifted one place along its last axis, with `first` inserted at the start."""
    return jnp.concatenate([jnp.full_like(x[..., :1], first), x[..., :-1]], -1)


def _exclusive_cumprod(u: Array) -> Array:
    """For each element, the product of those before it."""
    return jnp.cumprod(_shift_right(u, 1), -1)


def _to_rows(x: Array, axis: Axis) -> Array:
    """`x` with the reduced axes merged into a last one."""
    axes = axes_of(x, axis)
    moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], count(x, axis))


def _from_rows(rows: Array, x: Array, axis: Axis) -> Array:
    axes = axes_of(x, axis)
    moved = rows.reshape((*rows.shape[:-1], *(x.shape[a] for a in axes)))
    return jnp.moveaxis(moved, range(-len(axes), 0), axes)


def _prod(x: Array, axis: Axis, keepdims: bool) -> Array:
    if x.size == 0:
        return jnp.prod(x, axis, keepdims=keepdims)
    u, k = _factor_out_exponents(_to_rows(x, axis))
    # Only products of consecutive elements stay near 1, and jnp.prod may multiply in any order.
    total = scaled(jnp.cumprod(u, -1)[..., -1], k.sum(-1))
    return dropped(kept(total, x, axis, keepdims=False), axis, keepdims)


def _prod_grad(g: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    u, k = _factor_out_exponents(_to_rows(x, axis))
    others = _exclusive_cumprod(u) * _exclusive_cumprod(u[..., ::-1])[..., ::-1]
    g = _to_rows(kept(g, x, axis, keepdims), axis)
    return _from_rows(scaled(times(g, others), k.sum(-1, keepdims=True) - k), x, axis)


@rule(
    grads={"x": _prod_grad},
    value=_prod,
    formula="g times the product of the other elements",
    integers=True,
    validate=axes_of,
    samples=reduction_samples([2.0, 0.0, 3.0], [0.0, 2.0, 0.0], [1e-30, 1e-30]),
)
def prod(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The product over `axis`.

    y = x[0] * x[1] * ... * x[n - 1].

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> x = jnp.array([2.0, 0.0, 3.0])
    >>> print(prod(x), jax.grad(prod)(x))
    0.0 [0. 6. 0.]
    """
    return jnp.prod(x, axis, keepdims=keepdims)


def _cumprod(x: Array, axis: int | None) -> Array:
    u, k = _factor_out_exponents(_to_rows(x, axis))
    running = scaled(jnp.cumprod(u, -1), jnp.cumsum(k, -1))
    return running if axis is None else jnp.moveaxis(running, -1, axis)


def _reverse_recurrence(
    factors: Array, terms: Array, plus: Callable[..., Array], by: Callable[..., Array]
) -> Array:
    """Solve s[i] = terms[i] + factors[i] * s[i + 1] along the last axis, in logarithmic depth."""

    def join(later: tuple[Array, Array], here: tuple[Array, Array]) -> tuple[Array, Array]:
        return by(here[0], later[0]), plus(here[1], by(here[0], later[1]))

    return jax.lax.associative_scan(join, (factors, terms), reverse=True, axis=terms.ndim - 1)[1]


def _zero_absorbing_mul(a: Array, b: Array) -> Array:
    """a * b, and 0 where either is 0, even if the other is infinite or NaN."""
    return jnp.where(a == 0, times(a, b), times(b, a))


def _cumprod_grad(g: Array, x: Array, axis: int | None) -> Array:
    """dx[i] = (the product before i) * s[i], where s[i] = g[i] + x[i + 1] * s[i + 1]."""
    if x.size == 0:
        return x
    rows, g = _to_rows(x, axis), _to_rows(g, axis)

    def shift_left(v: Array) -> Array:
        return _shift_right(v[..., ::-1], 0)[..., ::-1]

    # The same recurrence on logarithms estimates the exponent of each s[i]. Dividing that power
    # of two out keeps s from overflowing or underflowing.
    log_x, log_g = (jnp.log2(jnp.abs(jax.lax.stop_gradient(v))) for v in (shift_left(rows), g))
    size = _reverse_recurrence(log_x, log_g, jnp.maximum, jnp.add)
    size = jnp.where(jnp.isfinite(size), size, 0).round().astype(jnp.int32)
    factors = scaled(shift_left(rows), shift_left(size) - size)
    s = _reverse_recurrence(factors, scaled(g, -size), jnp.add, _zero_absorbing_mul)
    u, k = _factor_out_exponents(rows)
    return _from_rows(
        scaled(times(s, _exclusive_cumprod(u)), size + jnp.cumsum(k, -1) - k), x, axis
    )


@rule(
    grads={"x": _cumprod_grad},
    value=_cumprod,
    formula="for each element, the sum of g times the product of the other factors of each output",
    integers=True,
    validate=one_axis_or_flat,
    samples=[
        {"x": (2, 3)},
        {"x": (3, 3), "axis": 0},
        {"x": [[0.0, 2.0, 3.0], [2.0, 0.0, 0.0], [1e-30, 1e-30, 1e30]], "axis": -1},
    ],
)
def cumprod(x: ArrayLike, axis: int | None = None) -> Array:
    """The running product along `axis`, or along the flattened array.

    y[i] = x[0] * x[1] * ... * x[i].

    Shapes: the result has the shape of `x`, or is `(x.size,)` if `axis` is None.

    >>> print(cumprod(jnp.array([2.0, 3.0, 4.0])))
    [ 2.  6. 24.]
    """
    return jnp.cumprod(x, axis)
