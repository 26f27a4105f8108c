"""Saying why a function was compiled again."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx
from jax.extend.backend import register_backend_cache

from ferrax._util.nodes import dotted, is_node, is_variable

# Training and evaluation, each with a full batch and a short one, need three recompiles.
_RECOMPILES_WITHOUT_WARNING = 4
_MAX_CHANGES_SHOWN = 3
_FLAX_ATTRIBUTES = frozenset(vars(nnx.Module()))  # its bookkeeping, which every object has


class RecompileWarning(UserWarning):
    """A compiled function keeps being compiled again."""


class _Text(str):
    """A string whose repr has no quotes."""

    __repr__ = str.__str__


_ABSENT = _Text("absent")


class Recompiles:
    """Compares the arguments of each trace with those of the one before.

    Attributes:
        reasons: What had changed, for each trace but the first.
    """

    def __init__(self, name: str) -> None:
        self.reasons: list[str] = []
        self._name = name
        self._last: dict[str, Any] | None = None
        register_backend_cache(self, "ferrax.compile")

    def cache_clear(self) -> None:
        """`jax.clear_caches` calls this. The last arguments may hold a lambda over their model."""
        self._last = None

    def record(self, arguments: Mapping[str, Any]) -> None:
        new = dict(pair for name, x in arguments.items() for pair in _describe(name, x, set()))
        last, self._last = self._last, new
        if last is None or not (changes := list(_changes(last, new))):
            return
        more = (
            f"; and {len(changes) - _MAX_CHANGES_SHOWN} more"
            if len(changes) > _MAX_CHANGES_SHOWN
            else ""
        )
        self.reasons.append("; ".join(changes[:_MAX_CHANGES_SHOWN]) + more)
        if len(self.reasons) == _RECOMPILES_WITHOUT_WARNING + 1:
            warnings.warn(
                f"{self._name} has been compiled {len(self.reasons) + 1} times, this time because "
                f"{self.reasons[-1]}. Pad batches to a few fixed shapes, pass changing numbers as "
                "arrays, and build each optax transformation once. Its .recompiles has each cause.",
                RecompileWarning,
                stacklevel=1,
            )


def _describe(name: str, x: Any, visited: set[int]) -> Iterator[tuple[str, Any]]:
    """What `jit` compares about a value, by path. No array or tracer is kept."""
    if is_variable(x):
        yield f"the kind of {name}", (type(x), x.get_metadata())
        yield from _describe(name, x.get_raw_value(), visited)
    elif isinstance(x, nnx.Pytree):
        if id(x) in visited:
            yield name, _Text("shared")
            return
        visited.add(id(x))
        yield name, _Text(type(x).__name__)
        for key, value in vars(x).items():
            if key not in _FLAX_ATTRIBUTES:
                yield from _describe(f"{name}.{key}", value, visited)
    elif isinstance(x, jax.Array):
        weak = " (a Python scalar)" if jax.typeof(x).weak_type else ""
        yield name, _Text(f"{x.dtype} {x.shape}{weak}")
    elif x is None or jax.tree_util.all_leaves([x]):
        yield name, x
    else:
        for path, leaf in jax.tree.leaves_with_path(x, is_leaf=lambda y: y is None or is_node(y)):
            yield from _describe(f"{name}.{dotted(path)}", leaf, visited)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for path in {**new, **old}:
        before, after = old.get(path, _ABSENT), new.get(path, _ABSENT)
        if before is after or (type(before) is type(after) and (before == after) is True):
            continue
        if callable(before) and callable(after):
            yield f"{path} is another object"
        else:
            yield f"{path} changed from {before!r:.60} to {after!r:.60}"
