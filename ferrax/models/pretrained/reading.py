"""Filling an abstract model from a checkpoint, on the devices that it is meant for."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ferrax.models.pretrained import tensors
from ferrax.models.pretrained.base import Origin, PretrainedModel
from ferrax.models.pretrained.hub import Pretrained, Stored
from ferrax.models.pretrained.tensors import Placement

Devices = Mesh | Sharding | Placement | None


def placement(sharding: Any) -> Placement:
    """The `sharding=` of `load`, as a function of a parameter's path and shape."""
    if isinstance(sharding, Mesh):
        mesh = Mesh(sharding.devices, sharding.axis_names)  # with automatic axes
        return lambda path, shape: NamedSharding(mesh, _along_longest(shape, mesh))
    if isinstance(sharding, jax.Device):
        sharding = jax.sharding.make_single_device_sharding(sharding)
    if isinstance(sharding, Sharding | None):
        return lambda path, shape: sharding
    if not callable(sharding):
        raise TypeError(
            "sharding must be a device, a Sharding, a Mesh, or a function from a parameter's path "
            f"and shape to a Sharding, not {type(sharding).__name__}."
        )
    return sharding


def _along_longest(shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    even = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    if not even:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(even, key=shape.__getitem__), mesh.axis_names)


def stored(found: Pretrained, renamed: Callable[[str], str | None]) -> dict[str, Stored]:
    """The checkpoint's tensors under new names, without those that are renamed to `None`."""
    files: dict[str, Stored] = {}
    for old, tensor in found.stored().items():
        if (name := renamed(old)) in files:
            raise ValueError(f"{found.name} holds both {old!r} and {files[name].name!r}. Drop one.")
        if name is not None:
            files[name] = tensor
    return files


def untie(files: dict[str, Stored], table: str, found: Pretrained) -> None:
    """Remove the second copy of a tied embedding table, which some checkpoints store."""
    head = files.pop("lm_head.weight", None)
    if head is None or files.setdefault(table, head) is head:
        return
    if not np.array_equal(files[table].read(), head.read()):
        raise ValueError(
            f"{found.name} ties lm_head.weight to {table}, but they differ. "
            "Set tie_word_embeddings to false in its config.json."
        )


def fill(
    model: PretrainedModel,
    files: dict[str, Stored],
    found: Pretrained,
    place: Placement,
    rngs: nnx.Rngs,
    new: Collection[str] = (),
    prefix: str = "",
) -> None:
    """Give an abstract model its weights, random streams and origin, and put it in eval mode.

    The linear layers whose paths are in `new` are initialized, whatever the checkpoint holds.
    `prefix` starts the model's names, and is not in those of `files`.
    """
    model.origin = Origin.of(found)
    names = {name.removeprefix(prefix): x for name, x in model.pretrained_names().items()}
    fresh = {name: names.pop(name) for name, x in list(names.items()) if x.paths[0] in new}
    files = {name: x for name, x in files.items() if name.rpartition(".")[0] not in fresh}
    refusal = f"The weights of {found.name} do not fit its config.json."
    tensors.fill(tensors.table(model, names), files, refusal, place)
    for tensor in tensors.table(model, fresh).values():
        for path, param in tensor.params.items():
            spread = 0.02 * path.endswith("kernel")  # as transformers initializes a head
            value = spread * jax.random.normal(rngs.params(), param.shape, param.dtype)
            param.set_value(tensors.on_devices(np.asarray(value), place(path, param.shape)))
    for _, stream in nnx.iter_graph(model):
        if isinstance(stream, nnx.RngStream):
            shape = stream.key.shape
            stream.key.set_value(jax.random.split(rngs.dropout(), shape))
            stream.count.set_value(jnp.zeros(shape, stream.count.dtype))
    model.eval()
