"""Keeping a copy of arrays in the host's memory, where it takes none of a device's."""

from typing import Any

import jax
import numpy as np

from ferrax.train.loop._sharding import put

_PINNED = "pinned_host"


def to_host(tree: Any) -> Any:
    """A copy that shares no memory with `tree`. It keeps its shards, unless it is NumPy's."""

    def copy(x: jax.Array) -> Any:
        if _suits_numpy(x):
            host = np.array(x)
            host.flags.writeable = False
            return host
        return jax.device_put(x, x.sharding.with_memory_kind(_PINNED), may_alias=False)

    return jax.block_until_ready(jax.tree.map(copy, tree))


def _suits_numpy(x: jax.Array) -> bool:
    """An accelerator copies fastest to pinned memory. A CPU has no such thing to gain."""
    device: Any = next(iter(x.sharding.addressable_devices))
    can_pin = any(memory.kind == _PINNED for memory in device.addressable_memories())
    return x.is_fully_addressable and (device.platform == "cpu" or not can_pin)


def readable(x: Any) -> Any:
    """A host copy as NumPy if that needs no gathering, as JAX does not compute on pinned memory."""
    return np.asarray(x) if getattr(x, "is_fully_replicated", False) else x


def home_of(x: jax.Array) -> Any:
    """The sharding with which `to_device` brings a copy of `x` back, or None for the default."""
    return x.sharding if x.committed else None


def to_device(x: Any, home: Any) -> jax.Array:
    """`x` in device memory. A host array is copied, so the result may be donated."""
    if home is None and isinstance(x, jax.Array):
        if x.sharding.memory_kind != _PINNED:
            return x
        x = np.asarray(x)
    if isinstance(x, np.ndarray):
        x = x.copy()  # a CPU device would share its memory
    return jax.device_put(x) if home is None else put(x, home)


def as_dtype(x: Any, dtype: Any) -> Any:
    """`x.astype(dtype)`, in the kind of memory that `x` is in."""
    if isinstance(x, np.ndarray) or x.sharding.memory_kind != _PINNED:
        return x.astype(dtype)
    return to_host(put(x, x.sharding.with_memory_kind("device")).astype(dtype))
