"""Looking up rows of a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax.rules import rule
from ferrax.rules.arrays import is_sharded, widen

# NumPy's indexing would wrap a negative id, and JAX's would clamp a large one.
_NO_WRAP_OR_CLAMP: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}


def _validate(table: Array, ids: Any, dtype: DTypeLike | None) -> None:
    if np.ndim(table) != 2:
        raise ValueError("table must have the shape (rows, features).")
    if not jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        raise TypeError("ids must be integers. Convert them with .astype(int).")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError("dtype must be a float dtype, or None for that of the table.")
    if isinstance(ids, jax.core.Tracer) or not getattr(ids, "is_fully_addressable", True):
        return
    values, rows = np.asarray(ids), np.shape(table)[0]
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not 0 <= value < rows:
            raise ValueError(
                f"id {value} is out of range: the table has {rows} rows, so ids run from 0 to "
                f"{rows - 1}. Enlarge the table, or give padding and unknown tokens an id in range."
            )


def _indices(ids: ArrayLike) -> Array:
    """Ids in a dtype that can hold the number of rows."""
    ids = jnp.asarray(ids)
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def _gather_rows(
    table: ArrayLike, ids: ArrayLike, dtype: DTypeLike | None, out_sharding: Any
) -> Array:
    table, ids = jnp.asarray(table), _indices(ids)
    if out_sharding is None and is_sharded(like := jax.typeof(table)):
        batch, features = jax.typeof(ids).sharding.spec, like.sharding.spec[1]
        taken = set(jax.tree.leaves(tuple(batch))) & set(jax.tree.leaves(features))
        out_sharding = like.sharding.update(spec=jax.P(*batch, None if taken else features))
    rows = table.at[ids].get(**_NO_WRAP_OR_CLAMP, fill_value=np.nan, out_sharding=out_sharding)
    return rows.astype(table.dtype if dtype is None else dtype)


def _table_grad(g: Array, ids: Array, like: Any) -> Array:
    # In bfloat16, the total for a frequent id would stop growing at 256 times one term.
    g = widen(g).astype(jnp.promote_types(like.dtype, jnp.float32))
    sharding = like.sharding if is_sharded(like) else None
    total = jnp.zeros(like.shape, g.dtype, out_sharding=sharding)
    return total.at[_indices(ids)].add(g, **_NO_WRAP_OR_CLAMP, out_sharding=sharding)


@rule(
    grads={"table": _table_grad},
    formula="each row: the sum of g over the places that hold its id",
    discrete=["ids"],
    widen=False,
    validate=_validate,
    samples=[
        {"table": (5, 3), "ids": [[0, 4, 4], [2, 0, 4]]},
        {"table": (3, 3), "ids": 1},
        {"table": (1, 2), "ids": [0, 0]},
    ],
)
def embedding(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """table[ids]: from `(rows, features)` and ids of any shape, to `(*ids.shape, features)`.

    An id outside 0 to rows - 1 is an error. Under `jit` it gives a row of NaN, and adds to no row
    of the gradient. `dtype` converts only the selected rows, so the gradient keeps the precision
    of the table. Repeated ids accumulate in at least float32.

    Shapes: `table` is `(rows, features)`, `ids` is `(...)`, and the result is `(..., features)`.

    >>> print(embedding(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.array([1, 1, 0])))
    [[2. 3.]
     [2. 3.]
     [0. 1.]]
    """
    return _gather_rows(table, ids, dtype, out_sharding)
