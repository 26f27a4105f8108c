"""Other values for the masks and indices of an example, which the search holds fixed."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax._util.nodes import leaves
from ferrax.graph.ir.jaxprs import equations
from ferrax.verify.inputs._call import is_module


@dataclasses.dataclass(frozen=True)
class Variation:
    """An example with other masks or indices.

    Attributes:
        description: What was changed, as in "with repeated indices".
        example: Its positional and its keyword arguments.
        may_be_invalid: The example has a pattern, such as a permutation, that this one lacks.
    """

    description: str
    example: Any
    may_be_invalid: bool = False


def variations(example: Any, forward: Any) -> Iterator[Variation]:
    """Each change applies to all the arrays that it suits. `forward` is the function's jaxpr."""

    def changed(
        description: str, suits: Callable[[Any], bool], change: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[Variation]:
        chosen = [x for x in jax.tree.leaves(example, is_module) if _is_array(x) and suits(x)]
        # A NumPy array stays one, as the function may need its values while it is traced.
        new = {
            id(x): (jnp if isinstance(x, jax.Array) else np).asarray(change(np.array(x)))
            for x in chosen
        }
        if any(not np.array_equal(x, new[id(x)]) for x in chosen):
            varied = jax.tree.map(lambda x: new.get(id(x), x), example, is_leaf=is_module)
            yield Variation(description, varied, any(map(_is_permutation, chosen)))

    def is_mask(x: Any) -> bool:
        # Integers that are all 1 are a mask too, as a tokenizer gives it for text with no padding.
        return x.size > 1 and (x.dtype == bool or (_is_index(x) and bool(np.all(x == 1))))

    yield from changed("with a partly false mask", is_mask, _partly_false)
    yield from changed("with fully masked rows", is_mask, _with_false_rows)
    yield from changed(
        "with each flag flipped", lambda x: x.dtype == bool and x.size == 1, np.invert
    )
    if any(map(_is_index, leaves(example))) and not _promises_unique_indices(forward):
        yield from changed("with repeated indices", _is_index, lambda x: np.full_like(x, x.flat[0]))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _is_index(x: Any) -> bool:
    if not _is_array(x) or not jnp.issubdtype(x.dtype, jnp.integer):
        return False
    is_raw_key = x.dtype == np.uint32 and x.shape[-1:] == (2,)
    return x.size > 1 and not is_raw_key


def _is_permutation(x: Any) -> bool:
    if not _is_index(x):
        return False
    return bool(np.all(np.sort(np.asarray(x), -1) == np.arange(x.shape[-1])))


def _partly_false(mask: np.ndarray) -> np.ndarray:
    """Every third element becomes false, unless its row would be left with no true one."""
    thinned = mask & (np.arange(mask.size).reshape(mask.shape) % 3 != 1)
    return np.where(thinned.any(-1, keepdims=True), thinned, mask)


def _with_false_rows(mask: np.ndarray) -> np.ndarray:
    """The last row becomes false, and so does the first if there are more than two."""
    rows = mask.reshape(-1, mask.shape[-1])
    rows[[0, -1] if len(rows) > 2 else -1] = False
    return rows.reshape(mask.shape)


def _promises_unique_indices(forward: Any) -> bool:
    """Whether each gather and scatter says `unique_indices=True`, which a rule may rely on."""
    promises = [
        e.params["unique_indices"] for e in equations(forward) if "unique_indices" in e.params
    ]
    return bool(promises) and all(promises)
