"""Matrix products."""

import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax.kernels.cpu.memory import in_memory, is_large
from ferrax.rules import rule
from ferrax.rules.arrays import is_sharded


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


def _accumulator(dtype: DTypeLike) -> DTypeLike:
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _subscripts(a_rank: int, b_rank: int) -> tuple[str, str, str]:
    """Einsum subscripts for a, b and a @ b."""
    batch = string.ascii_uppercase[: max(a_rank, b_rank, 2) - 2]
    m, n = "m" * (a_rank > 1), "n" * (b_rank > 1)
    return (batch + m + "k")[-a_rank:], (batch + "k" + n)[-b_rank:], batch + m + n


def _contract(u: Array, v: Array, inputs: str, output: str, like: Any, precision: Any) -> Array:
    """One gradient as one contraction: the axes that its operand was broadcast along are summed
    inside it, so a weight shared by a batch never has a gradient for each example."""
    full = [i for i, size in enumerate(like.shape) if size != 1]
    sharding = None
    if is_sharded(like):
        sharding = like.sharding.update(spec=jax.P(*(like.sharding.spec[i] for i in full)))
    grad = jnp.einsum(
        f"{inputs}->{''.join(output[i] for i in full)}",
        u,
        v,
        precision=precision,
        preferred_element_type=_accumulator(jnp.result_type(u, v)),
        out_sharding=sharding,
    )
    return jnp.expand_dims(grad, [i for i in range(like.ndim) if i not in full])


def _left_grad(g: Array, b: Array, like: Any, precision: Any) -> Array:
    of_a, of_b, of_y = _subscripts(like.ndim, b.ndim)
    return _contract(g, b, f"{of_y},{of_b}", of_a, like, precision)


def _right_grad(g: Array, a: Array, like: Any, precision: Any) -> Array:
    if like.ndim == 2 and a.ndim > 2 and not any(is_sharded(jax.typeof(x)) for x in (a, g)):
        # With several axes to sum over, XLA's CPU back end transposes both operands first.
        a, g = (jax.lax.collapse(x, 0, x.ndim - 1) for x in (a, g))
    of_a, of_b, of_y = _subscripts(a.ndim, like.ndim)

    def plain() -> Array:
        return _contract(a, g, f"{of_a},{of_y}", of_b, like, precision)

    def turned() -> Array:
        # A CPU transposes the left operand first, so let that be the narrower one.
        grad = jnp.matmul(
            g.T, a, precision=precision, preferred_element_type=_accumulator(jnp.result_type(a, g))
        )
        return in_memory(in_memory(grad).T)

    simple = a.ndim == g.ndim == like.ndim == 2 and like.sharding.mesh.empty
    if simple and is_large(g) and is_large(a) and len(a) >= a.shape[1] >= 2 * g.shape[1]:
        return jax.lax.platform_dependent(cpu=turned, default=plain)
    return plain()


@rule(
    grads={"a": _left_grad, "b": _right_grad},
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
    """a @ b, as `jnp.matmul`. Half-precision operands accumulate in float32."""
    dtype = preferred_element_type or jnp.result_type(a, b)
    return jnp.matmul(
        a,
        b,
        precision=precision,
        preferred_element_type=_accumulator(dtype),
        out_sharding=out_sharding,
    ).astype(dtype)
