"""Data parallelism: placing weights and batches on a mesh."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from ferrax._util.nodes import is_key
from ferrax.data.batching import count_rows


def with_auto_axes(mesh: Mesh | None) -> Mesh | None:
    """`mesh` with every axis set to `Auto`, as many layers need annotations on explicit axes."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. "
            "For every device, use jax.make_mesh((jax.device_count(),), ('data',))."
        )
    return Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * mesh.devices.ndim)


def mesh_context(mesh: Mesh | None) -> Any:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def state_sharding(x: Any, mesh: Mesh, split: bool) -> NamedSharding:
    """Replicate `x` or, with `split`, shard its longest axis that the device count divides."""
    axes = [axis for axis, size in enumerate(np.shape(x)) if size and size % mesh.size == 0]
    if not (split and axes and jnp.issubdtype(x.dtype, jnp.inexact)):
        return NamedSharding(mesh, jax.P())
    longest = max(axes, key=np.shape(x).__getitem__)
    return NamedSharding(mesh, jax.P(*[None] * longest, mesh.axis_names))


def put(x: Any, sharding: Any) -> jax.Array:
    """Like `jax.device_put`, for an array that each process holds whole or that spans them."""
    if is_key(x):
        return jax.random.wrap_key_data(
            put(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x)
        )
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    whole = np.asarray(x)
    whole = whole.astype(jax.dtypes.canonicalize_dtype(whole.dtype), copy=False)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def on_host(x: Any) -> np.ndarray:
    whole = getattr(x, "is_fully_addressable", True) or x.is_fully_replicated
    return np.asarray(x if whole else multihost_utils.process_allgather(x, tiled=True))


def shard(state: Any, mesh: Mesh, *, split: bool = False) -> None:
    """Put a model, an optimizer or a tuple of them on a mesh, in place.

    Each device gets a copy. With `split`, each array that divides evenly is sharded instead.
    """
    auto = with_auto_axes(mesh)
    assert auto is not None
    place: Callable[[Any], Any] = lambda x: put(x, state_sharding(x, auto, split))  # noqa: E731
    nnx.update(state, jax.tree.map(place, nnx.state(state)))


def shard_batch(batch: Any, mesh: Mesh, *, local: bool = False) -> Any:
    """Spread the rows of a batch over all devices of a mesh.

    If they do not divide evenly, every device gets all of them, so nothing is padded. With several
    processes, each passes the same whole batch or, with `local`, its own equal share.
    """
    auto = with_auto_axes(mesh)
    assert auto is not None
    by_rows, whole = NamedSharding(auto, jax.P(auto.axis_names)), NamedSharding(auto, jax.P())
    if local and auto.is_multi_process:
        if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(batch)):
            return batch
        if count_rows(batch) % len(auto.local_devices) == 0:
            return jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(by_rows, np.asarray(x)), batch
            )
        with jax.set_mesh(None):
            batch = multihost_utils.process_allgather(batch, tiled=True)
    sharding = whole if count_rows(batch) % auto.size else by_rows
    return jax.tree.map(lambda x: put(x, sharding), batch)
