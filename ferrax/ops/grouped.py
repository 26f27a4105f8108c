"""A product in which each run of rows has its own kernel, as in a mixture of experts."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.cpu import grouped as cpu
from ferrax.kernels.grouped import backward, forward
from ferrax.kernels.portable import grouped as portable
from ferrax.rules import Implementation, rule
from ferrax.rules.arrays import accumulator


def _validate(x: Any, kernels: Any, group_sizes: Any) -> None:
    if np.ndim(x) != 2 or np.ndim(kernels) != 3 or np.shape(x)[1] != np.shape(kernels)[1]:
        raise ValueError(
            "x must have shape (rows, in) and the kernels (groups, in, out). For a batch, use "
            "jax.vmap."
        )
    if np.shape(group_sizes) != np.shape(kernels)[:1]:
        raise ValueError("group_sizes must hold one size for each kernel.")
    if not jnp.issubdtype(jnp.result_type(group_sizes), jnp.integer):
        raise TypeError("group_sizes must be integers. Convert them with .astype(int).")
    is_traced = isinstance(group_sizes, jax.core.Tracer)
    if is_traced or not getattr(group_sizes, "is_fully_addressable", True):
        return
    sizes, rows = np.asarray(group_sizes).tolist(), np.shape(x)[0]
    if min(sizes, default=0) < 0:
        raise ValueError(f"group_sizes holds {min(sizes)}. Give an empty group the size 0.")
    if sum(sizes) > rows:
        raise ValueError(
            f"group_sizes add up to {sum(sizes)}, but x has {rows} rows. Pass the number of rows "
            "in each group, and not where each ends."
        )


def _passes(form: ModuleType) -> dict[str, Any]:
    return {
        "forward": functools.partial(forward, form=form),
        "backward": functools.partial(backward, form=form),
    }


@rule(
    grads=["x", "kernels"],
    **_passes(portable),
    implementations=[Implementation("cpu", platform="cpu", **_passes(cpu), plain_jax=True)],
    formula="x: g @ (the row's kernel)^T; each kernel: x^T @ g over its group's rows",
    discrete=["group_sizes"],
    widen=False,
    validate=_validate,
    samples=[
        {"x": (7, 2), "kernels": (2, 2, 3), "group_sizes": [4, 2]},
        {"x": (3, 3), "kernels": (4, 3, 3), "group_sizes": [0, 2, 0, 1]},
    ],
)
def grouped_matmul(
    x: ArrayLike,
    kernels: ArrayLike,
    group_sizes: ArrayLike,
    *,
    precision: jax.lax.PrecisionLike = None,
) -> Array:
    """Each run of consecutive rows times its own kernel, as `jax.lax.ragged_dot`.

    The first `group_sizes[0]` rows of `x` are multiplied by `kernels[0]`, the next `group_sizes[1]`
    by `kernels[1]`, and so on. Rows after the last group give 0. The sizes may be traced, and as
    uneven as you like: no row is dropped, and the FLOPs follow the rows, not rows times groups.

    Shapes: `x` is `(rows, in)`, `kernels` is `(groups, in, out)`, `group_sizes` is `(groups,)`, and
    the result is `(rows, out)`.

    >>> kernels = jnp.array([[[10.0]], [[20.0]], [[30.0]]])
    >>> print(grouped_matmul(jnp.ones((4, 1)), kernels, jnp.array([2, 0, 1]))[:, 0])
    [10. 10. 30.  0.]

    A negative size, or a total above the number of rows, is an error. Under `jit` it makes the
    result and the gradients NaN. A NaN in one group never reaches another, and half precision
    accumulates in float32.
    """
    x, kernels, sizes = jnp.asarray(x), jnp.asarray(kernels), jnp.asarray(group_sizes).astype(int)
    dtype = jnp.result_type(x, kernels)
    ends, row = jnp.cumsum(sizes)[:, None, None], jnp.arange(x.shape[0])[None, :, None]
    is_member = (ends - sizes[:, None, None] <= row) & (row < ends)
    apart = jnp.where(is_member, x[None], 0)
    y = jnp.matmul(apart, kernels, precision=precision, preferred_element_type=accumulator(dtype))
    is_valid = jnp.all((sizes >= 0) & (sizes <= x.shape[0])) & jnp.all(ends <= x.shape[0])
    return (jnp.where(is_member, y, 0).sum(0) * jnp.where(is_valid, 1, jnp.nan)).astype(dtype)
