"""Variables in nested modules, under the names that another library gives them."""

from collections.abc import Sequence
from typing import Any

from flax import nnx


class Group(nnx.Module):
    """Holds variables and further groups. Unlike in a dict, `frozen=` and `precision=` see them."""


def insert(root: nnx.Module, path: Sequence[str], variable: nnx.Variable[Any]) -> None:
    for name in path[:-1]:
        if name not in vars(root):
            setattr(root, name, Group())
        root = vars(root)[name]
    setattr(root, path[-1], variable)


def lookup(root: nnx.Module, path: Sequence[str]) -> Any:
    node: Any = root
    for name in path:
        node = vars(node)[name]
    return node
