"""The softmax family. An entry where `where` is False contributes exactly 0, even if it is NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis, dropped, kept, reduction_samples, validate_masked
from ferrax.kernels.portable.numerics import times
from ferrax.kernels.portable.softmax import (
    log_softmax_grad,
    log_softmax_value,
    log_total,
    masked,
    peak,
    shift,
    softmax_grad,
    softmax_value,
)
from ferrax.ops.ambiguity import warn_if_ambiguous
from ferrax.rules import rule
from ferrax.rules.contexts import in_rewritten_code

_SAMPLES: list[dict[str, Any]] = [
    {"x": (3, 4)},
    {"x": (3, 3), "axis": 0},
    {"x": (2, 3, 4), "axis": (0, -1)},
    {"x": (2, 3), "where": [True, True, False]},
    {"x": [[20.0, 0.0], [1000.0, 1000.0]]},
]


def _validate(x: Any, axis: Axis, where: Any) -> None:
    validate_masked(x, axis, where)
    if np.ndim(where) > 1:  # a mask of whole examples would make no sense here
        warn_if_ambiguous("where", where, np.shape(x))


@rule(
    grads={"x": softmax_grad},
    value=softmax_value,
    formula="y * (g - sum(y * g))",
    discrete=["where"],
    validate=_validate,
    samples=_SAMPLES,
)
def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """exp(x) / sum(exp(x)) over `axis`.

    An entry where `where` is False gives 0, and a row that is all masked gives zeros. Entries at
    +inf share the whole probability equally.

    Shapes: the result has the shape of `x`, to which `where` broadcasts.

    >>> y = softmax(jnp.array([0.0, 1.0, 9.0]), where=jnp.array([True, True, False]))
    >>> print(jnp.array_str(y, precision=3))
    [0.269 0.731 0.   ]
    """
    return jax.nn.softmax(x, axis, where)


@rule(
    grads={"x": log_softmax_grad},
    value=log_softmax_value,
    formula="g - exp(y) * sum(g)",
    discrete=["where"],
    validate=_validate,
    samples=_SAMPLES,
)
def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """x - log(sum(exp(x))) over `axis`. Masked entries give -inf.

    Shapes: the result has the shape of `x`, to which `where` broadcasts.

    >>> print(jnp.array_str(log_softmax(jnp.array([0.0, 1.0])), precision=3))
    [-1.313 -0.313]
    """
    return jax.nn.log_softmax(x, axis, where)


def _logsumexp(x: Array, axis: Axis, keepdims: bool, where: Array | None) -> Array:
    x = masked(x, where)
    return dropped(peak(x, axis) + log_total(shift(x, axis), axis), axis, keepdims)


def _logsumexp_grad(g: Array, x: Array, axis: Axis, keepdims: bool, where: Array | None) -> Array:
    g = kept(g, x, axis, keepdims)
    if in_rewritten_code.value:  # where the softmax of a row of -inf is NaN
        g = jnp.where(peak(masked(x, where), axis) == -jnp.inf, 0, g)
    # exp(x - y) would inherit the rounding error of y, which grows with |y|.
    return masked(times(g, softmax(x, axis, where)), where, 0)


@rule(
    grads={"x": _logsumexp_grad},
    value=_logsumexp,
    formula="g * softmax(x)",
    discrete=["where"],
    validate=_validate,
    samples=[
        *reduction_samples([1000.0, 1000.0, 980.0]),
        {"x": (2, 3), "axis": 1, "where": [True, True, False]},
    ],
)
def logsumexp(
    x: ArrayLike, axis: Axis = None, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """log(sum(exp(x))) over `axis`. A row with nothing left gives -inf, and the gradient 0.

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1. `where` broadcasts to `x`, and is False at the entries to
    leave out.

    >>> print(f"{logsumexp(jnp.array([1000.0, 1000.0])):.2f}")
    1000.69
    """
    return jax.nn.logsumexp(masked(jnp.asarray(x), where), axis, keepdims=keepdims)
