"""A linear map with a low-rank update."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.products import left_gradient, matmul, right_gradient
from ferrax.rules import rule
from ferrax.rules.arrays import accumulator


def _validate(x: Any, kernel: Any, a: Any, b: Any) -> None:
    x, kernel, a, b = map(np.shape, (x, kernel, a, b))
    if len(kernel) != 2 or x[-1:] != kernel[:1]:
        raise ValueError("x must have shape (..., in) and the kernel (in, out).")
    if len(a) != 2 or (a[0], b) != (kernel[0], (a[1], kernel[1])):
        raise ValueError(
            f"a must have shape ({kernel[0]}, rank) and b (rank, {kernel[1]}). "
            "Transpose PEFT's lora_A and lora_B."
        )


def _forward(
    x: Array, kernel: Array, a: Array, b: Array, scale: float, precision: Any, out_sharding: Any
) -> tuple[Array, Any]:
    # The scale goes on the narrow activations, where it costs no pass over the output.
    h = matmul(x, a, precision, None, None) * scale
    y = matmul(x, kernel, precision, None, out_sharding)
    return y + matmul(h, b, precision, None, out_sharding), (x, kernel, a, b, h)


def _backward(g: Array, saved: Any, like: Any, scale: float, precision: Any) -> dict[str, Array]:
    x, kernel, a, b, h = saved
    dh = left_gradient(g, b, jax.typeof(h), precision) * scale
    dx = left_gradient(g, kernel, like["x"], precision) + left_gradient(dh, a, like["x"], precision)
    return {
        "x": dx,
        "kernel": right_gradient(g, x, like["kernel"], precision),  # dead code while it is frozen
        "a": right_gradient(dh, x, like["a"], precision),
        "b": right_gradient(g, h, like["b"], precision),
    }


@rule(
    grads=["x", "kernel", "a", "b"],
    forward=_forward,
    backward=_backward,
    formula=(
        "x: g @ kernel^T + d @ a^T; a: x^T @ d; b: h^T @ g; kernel, unless it is frozen: x^T @ g; "
        "with h = scale * x @ a and d = scale * g @ b^T"
    ),
    widen=False,
    validate=_validate,
    samples=[
        {"x": (3, 4), "kernel": (4, 3), "a": (4, 2), "b": (2, 3), "scale": 2.0},
        {"x": (2, 3, 3), "kernel": (3, 5), "a": (3, 1), "b": (1, 5)},
        {"x": (3,), "kernel": (3, 2), "a": (3, 2), "b": (2, 2), "scale": 0.5},
    ],
)
def lora(
    x: ArrayLike,
    kernel: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    scale: float = 1.0,
    precision: jax.lax.PrecisionLike = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """x @ kernel + scale * x @ a @ b, a linear map with a low-rank adapter.

    Besides its arguments, the rule saves `rank` numbers a row. It never forms `a @ b`, and
    computes an array of the kernel's size only if you differentiate with respect to the kernel.

    Shapes: `x` is `(..., in)`, `kernel` is `(in, out)`, `a` is `(in, rank)` and `b` is
    `(rank, out)`. The result is `(..., out)`.

    >>> a, b = jnp.array([[1.0], [1.0]]), jnp.array([[0.0, 10.0]])
    >>> print(lora(jnp.array([1.0, 2.0]), jnp.eye(2), a, b))
    [ 1. 32.]
    """
    dtype = jnp.result_type(x, kernel, a, b)
    options: dict[str, Any] = {"precision": precision, "preferred_element_type": accumulator(dtype)}
    h = scale * jnp.matmul(x, a, **options)
    y = jnp.matmul(x, kernel, out_sharding=out_sharding, **options)
    return (y + jnp.matmul(h, b, out_sharding=out_sharding, **options)).astype(dtype)
