"""Moving weights between a model and the tensors of transformers, by one table of names."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferrax.models.pretrained.hub import Stored
from ferrax.nn.linear import GroupedLinear
from ferrax.nn.quantized_kernel import QuantizedKernel
from ferrax.weights.storage import fitted

Placement = Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None]

_COPIED_COLUMNS = 64  # a transposing copy is several times faster in strips that fit the cache
_ALIGNMENT = 64  # bytes, as XLA needs on a CPU
_CAST_AT_ONCE = 2**20  # numbers, as the check for an overflow makes several copies of them


class Place(NamedTuple):
    """Where a layer of transformers is in a model.

    Attributes:
        paths: The layer's path, or that of a lone parameter. If there are several, transformers
            has one layer whose outputs are theirs, side by side.
        layer: Its index on the leading axis, if the model stacks its blocks.
        input_first: Its matrix is stored as `(in, out)`, as GPT-2's are, and not as `(out, in)`.
        expert: If the layer holds experts, and the file has a matrix for each: the expert's index,
            the index of a part of its outputs, and the number of equal parts.
    """

    paths: tuple[str, ...]
    layer: int | None = None
    input_first: bool = False
    expert: tuple[int, int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One stored tensor, and the parameters that it holds.

    Attributes:
        params: The parameters or 4-bit kernels, by their paths.
        index: Selects what it holds of each parameter, such as one layer of a stack.
        part: The shape of each parameter once its axes of heads are merged.
        axes: The transposition from those parts, joined on their last axis, to the stored tensor.
    """

    params: dict[str, Any]
    index: tuple[Any, ...]
    part: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.part[:-1], self.part[-1] * len(self.params))
        return tuple(joined[axis] for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.params.values())).dtype

    @property
    def key(self) -> str:
        """Equal for tensors that hold the same part of a model, whatever their names."""
        return repr((*self.params, self.index))

    def split(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        """A view of the stored tensor for each parameter."""
        parts = np.split(stored.transpose(np.argsort(self.axes)), len(self.params), -1)
        return dict(zip(self.params, parts, strict=True))

    def joined(self, on_host: Callable[[Any], np.ndarray]) -> np.ndarray:
        """The tensor to store."""
        arrays = (x[(*self.index, ...)] for x in self.params.values())
        parts = [on_host(x).reshape(self.part) for x in arrays]
        whole = (parts[0] if len(parts) == 1 else np.concatenate(parts, -1)).transpose(self.axes)
        return (
            whole if whole.flags.c_contiguous else _copy(np.empty(self.shape, whole.dtype), whole)
        )


def table(model: nnx.Module, places: Mapping[str, Place]) -> dict[str, Tensor]:
    """The model's tensors, by their names in transformers."""
    return {
        f"{name}{suffix}": tensor
        for name, place in places.items()
        for suffix, tensor in _tensors_at(model, place)
    }


def _tensors_at(model: nnx.Module, place: Place) -> Iterator[tuple[str, Tensor]]:
    index = () if place.layer is None else (place.layer,)

    def tensor(field: str, part: tuple[int, ...] = (), axes: tuple[int, ...] = ()) -> Tensor:
        params = {path + field: _at(model, path + field) for path in place.paths}
        shape = next(iter(params.values())).shape[len(index) :]
        part = part or shape
        part = (math.prod(shape),) if part == (-1,) else part
        return Tensor(params, index, part, axes or tuple(range(len(part))))

    layer = _at(model, place.paths[0])
    if isinstance(layer, nnx.Param):
        yield "", tensor("")
    elif place.expert:
        expert, part, parts = place.expert
        width = layer.out_features // parts
        columns = (expert, slice(None), slice(part * width, (part + 1) * width))
        matrix = tensor(".kernel", (layer.in_features, width), (1, 0))
        yield ".weight", dataclasses.replace(matrix, index=index + columns)
    elif isinstance(layer, GroupedLinear):
        yield "", tensor(".kernel", axes=(0, 2, 1))
    elif isinstance(layer, nnx.Linear | nnx.LinearGeneral):
        sizes = int(np.prod(layer.in_features)), int(np.prod(layer.out_features))
        yield ".weight", tensor(".kernel", sizes, (0, 1) if place.input_first else (1, 0))
    elif isinstance(layer, nnx.Conv):
        spatial = len(layer.kernel_size)
        yield ".weight", tensor(".kernel", axes=(spatial + 1, spatial, *range(spatial)))
    else:
        yield ".weight", tensor(".embedding" if isinstance(layer, nnx.Embed) else ".scale")
    if isinstance(layer, nnx.BatchNorm):
        yield from ((f".running_{field}", tensor(f".{field}")) for field in ("mean", "var"))
    if not isinstance(layer, nnx.Param) and getattr(layer, "bias", None) is not None:
        yield ".bias", tensor(".bias", (-1,))


def _at(model: nnx.Module, path: str) -> Any:
    def child(node: Any, key: str) -> Any:
        return node[int(key)] if key.isdigit() else getattr(node, key)

    return functools.reduce(child, path.split("."), model)


def sources(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For the path of each parameter, the names of the tensors that hold it."""
    names = collections.defaultdict(list)
    for name, tensor in tensors.items():
        for path in tensor.params:
            names[path].append(name)
    return dict(names)


def fill(
    tensors: Mapping[str, Tensor], stored: Mapping[str, Stored], refusal: str, placement: Placement
) -> None:
    """Give abstract parameters their values, after checking all names and shapes.

    The host holds one parameter at a time, and each device gets only its own part of it. The
    largest go first, while little else is in memory. 4-bit kernels are left to `quantizing.fill`.
    """
    require_match(tensors, stored, refusal)
    names = sources(tensors)
    params = {path: x for tensor in tensors.values() for path, x in tensor.params.items()}
    for path, param in sorted(params.items(), key=lambda item: -math.prod(item[1].shape)):
        if isinstance(param, QuantizedKernel):
            continue
        value = _aligned(param.shape, param.dtype)
        for name in names[path]:
            tensor = tensors[name]
            target = value[(*tensor.index, ...)]
            x = cast(floats(stored[name], refusal), value.dtype, stored[name].name, refusal)
            part = tensor.split(x)[path]
            _copy(target.reshape(tensor.part), part)
            del x, part, target
        param.set_value(on_devices(value, placement(path, value.shape)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that a CPU device takes as it is. It would copy one from `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def require_match(
    tensors: Mapping[str, Tensor], stored: Mapping[str, Stored], refusal: str
) -> None:
    def blanks(shaped: Mapping[str, Tensor] | Mapping[str, Stored]) -> dict[str, np.ndarray]:
        return {name: np.broadcast_to(False, x.shape) for name, x in shaped.items()}

    if {k: x.shape for k, x in tensors.items()} != {k: x.shape for k, x in stored.items()}:
        fitted(blanks(tensors), {name: name for name in tensors}, blanks(stored), refusal)


def floats(stored: Stored, refusal: str, index: tuple[int, ...] = ()) -> np.ndarray:
    """`stored.read(index)`, if it holds floats."""
    x = stored.read(index)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"{refusal}\n  unfit: {stored.name!r} is {x.dtype}, and not a float")
    return x


def cast(x: np.ndarray, dtype: np.dtype, name: str, refusal: str) -> np.ndarray:
    """`x` in `dtype`, or as it is if that holds all its values. An overflow is refused."""
    if np.can_cast(x.dtype, dtype):
        return x
    flat, result = x.reshape(-1), np.empty(x.size, dtype)
    for start in range(0, x.size, _CAST_AT_ONCE):
        at = slice(start, start + _CAST_AT_ONCE)
        wanted = jax.ShapeDtypeStruct(result[at].shape, dtype)
        result[at] = fitted({name: wanted}, {name: name}, {name: flat[at]}, refusal)[name]
    return result.reshape(x.shape)


def _copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    width = source.shape[-1] if source.flags.c_contiguous else _COPIED_COLUMNS
    for start in range(0, source.shape[-1], width):
        target[..., start : start + width] = source[..., start : start + width]
    return target


def on_devices(x: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """`x` on its devices, each of which gets only its part. It waits, so that `x` can be freed."""
    if sharding is None:
        return jax.device_put(x).block_until_ready()
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__).block_until_ready()
