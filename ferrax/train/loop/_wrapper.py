"""How `precision=` and `frozen=` reach the layers of another library's model."""

from collections.abc import Collection
from typing import Any

from flax import nnx

Path = tuple[Any, ...]


class Wrapper(nnx.Module):
    """Holds a model whose layers are no NNX modules. `fit` sets its attributes on a view.

    Attributes:
        compute_dtype: The half precision for a call to give the layers, or None.
        frozen_paths: The paths of the parameters that are not trained.
    """

    compute_dtype: Any = None
    frozen_paths: frozenset[Path] = frozenset()


def parameter_paths(module: nnx.Module) -> list[Path]:
    return [path for path, _ in nnx.to_flat_state(nnx.state(module, nnx.Param))]


def is_frozen(layer: Path, params: Collection[Path], frozen: Collection[Path]) -> bool:
    """Whether all parameters of a layer are frozen.

    A layer that has none goes by the nearest module around it that has some.
    """
    for length in range(len(layer), -1, -1):
        if own := [path for path in params if path[:length] == layer[:length]]:
            return all(path in frozen for path in own)
    return False
