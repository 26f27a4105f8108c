"""Matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax.kernels import products
from ferrax.rules import rule
from ferrax.rules.arrays import accumulator


def _validate(a: Array, b: Array) -> None:
    left, right = np.shape(a), np.shape(b)
    if not left or not right:
        raise ValueError("both operands need at least one axis. Use ops.mul for a scalar.")
    inner = right[-2:][0]
    if left[-1] != inner:
        raise ValueError(
            f"a has {left[-1]} columns but b has {inner} rows. Transpose or reshape one of them."
        )
    try:
        jnp.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(
            f"the batch shapes {left[:-2]} and {right[:-2]} do not broadcast."
        ) from None


@rule(
    grads={"a": products.left_gradient, "b": products.right_gradient},
    value=products.matmul,
    formula="a: g @ b^T; b: a^T @ g",
    integers=True,
    widen=False,
    validate=_validate,
    samples=[
        {"a": (3, 3), "b": (3, 3)},
        {"a": (2, 3, 4), "b": (4, 5)},
        {"a": (2, 1, 3, 4), "b": (5, 4, 1)},
        {"a": (4,), "b": (2, 4, 3)},
        {"a": (3, 4), "b": (4,)},
    ],
)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """a @ b, as `jnp.matmul`. Half-precision operands accumulate in float32.

    Shapes: `a` is `(..., n, k)`, `b` is `(..., k, m)`, and the result is `(..., n, m)`. The leading
    axes broadcast. An operand may also be a vector `(k,)`, and the result then lacks its n or m.

    >>> print(matmul(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([10.0, 1.0])))
    [12. 34.]
    """
    dtype = preferred_element_type or jnp.result_type(a, b)
    return jnp.matmul(
        a,
        b,
        precision=precision,
        preferred_element_type=accumulator(dtype),
        out_sharding=out_sharding,
    ).astype(dtype)
