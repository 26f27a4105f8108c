"""The arrays that a run never changes, such as frozen weights. A resumed run must have the same."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax._util.text import printable
from ferrax.train.checkpoints._processes import summed

Pairs = Mapping[str, tuple[Any, Any]]

# Another device or version of XLA rounds the same random initial weights differently.
_ROUNDINGS = 32
_SMALL_ARRAY = 2**20  # bytes, which NumPy compares in less time than XLA compiles


def differing(pairs: Pairs, roundings: int = 0) -> set[str]:
    """The names of the pairs of arrays that differ. Every process must make the same call."""
    flags = [not (a is b or _are_close(a, b, roundings)) for a, b in pairs.values()]
    return {name for name, count in zip(pairs, summed(flags), strict=True) if count}


def require_same(pairs: Pairs, folder: Any) -> set[str]:
    """Refuse arrays that differ by more than rounding. Returns the names of the identical ones."""
    inexact = differing(pairs)
    if names := differing({k: x for k, x in pairs.items() if k in inexact}, _ROUNDINGS):
        raise ValueError(
            f"The run in {folder} had other frozen weights or constants than this model, such as "
            f"{printable(min(names).removeprefix('model.'))}, and was left as it is. Build the "
            "model from the same seed or files as before, or use another folder. To go on with "
            "the stored ones, unless they are a pretrained base under adapters, first call "
            "fx.train.Checkpoints(folder).restore(model)."
        )
    return pairs.keys() - inexact


def _are_close(a: Any, b: Any, roundings: int) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if all(isinstance(x, jax.Array) for x in (a, b)) and (
        a.nbytes > _SMALL_ARRAY or not (a.is_fully_addressable and b.is_fully_addressable)
    ):
        with jax.enable_x64(True), jax.set_mesh(None):
            return bool(_compiled_close(a, b, roundings=roundings))
    with np.errstate(all="ignore"):
        return bool(_close(np, np.asarray(a), np.asarray(b), roundings=roundings))


def _close(xp: Any, a: Any, b: Any, *, roundings: int) -> Any:
    same = (a == b) | ((a != a) & (b != b))
    if roundings and a.size and jnp.issubdtype(a.dtype, jnp.inexact):
        dtype = np.promote_types(a.dtype, np.float32)
        a, b = a.astype(dtype), b.astype(dtype)
        # An entry near 0 has the error of a large one. A mask's -1e9 must not set that scale.
        scale = xp.minimum(abs(a), abs(b)) + xp.fmin(abs(a), 1).max()
        same |= abs(a - b) < roundings * np.finfo(dtype).eps * scale
    return same.all()


# On the devices, the comparison is one pass that allocates no array, however they are sharded.
_compiled_close = jax.jit(functools.partial(_close, jnp), static_argnames="roundings")
