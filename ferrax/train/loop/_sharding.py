"""Placing weights and batches on a mesh."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from ferrax._util.nodes import dotted, is_key, is_variable
from ferrax._util.text import printable
from ferrax.train.loop._narrowing import require_narrowable

Axes = str | Sequence[str] | None
# For each dimension of an array, the mesh axes that it is split over.
Spec = list[tuple[str, ...]]

# These take the batch even if weights are split over them, which is fully sharded data parallelism.
_DATA_AXIS_NAMES = ("data", "batch", "fsdp", "dp", "replica")


def with_auto_axes(mesh: Mesh) -> Mesh:
    """`mesh` with every axis set to `Auto`, as many layers need annotations on explicit axes."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. "
            "For every device, use jax.make_mesh((jax.device_count(),), ('data',))."
        )
    return Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * mesh.devices.ndim)


def mesh_context(mesh: Mesh | None) -> Any:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where on a mesh the state and the batches go.

    Attributes:
        data_axes: The axes that the rows of a batch are spread over.
        split: Split the state over the data axes too, besides following its annotations.
        explicit_axes: The axes that were explicit in the user's mesh.
        requested: The path and the `PartitionSpec` of each array that the user has split.
    """

    mesh: Mesh
    data_axes: tuple[str, ...]
    split: bool = False
    explicit_axes: tuple[str, ...] = ()
    requested: tuple[tuple[Any, Any], ...] = ()

    @classmethod
    def of(cls, node: Any, mesh: Mesh, data_axes: Axes = None, split: bool = False) -> "Layout":
        """The layout for a model. It warns of each annotation that the mesh cannot follow."""
        given, mesh = mesh, with_auto_axes(mesh)
        arrays = list(_arrays(nnx.state(node)))
        found = [(path, *_requested(variable, x, mesh)) for path, variable, x in arrays]
        faults = [f"{dotted(path[:-1])} {fault}" for path, _, fault in found if fault]
        if faults:
            warnings.warn(
                f"{printable(faults[0])}, so it is replicated there"
                + f", as are {len(faults) - 1} more arrays" * (len(faults) > 1)
                + ". Change the annotation or the mesh.",
                stacklevel=3,
            )
        if data_axes is None:
            model_axes = _model_axes(arrays, mesh)
            data_axes = [a for a in mesh.axis_names if a in _DATA_AXIS_NAMES or a not in model_axes]
        requested = tuple((path, _named(mesh, spec).spec) for path, spec, _ in found if any(spec))
        return cls(mesh, _checked_axes(data_axes, mesh), split, given.explicit_axes, requested)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P())

    def shardings(self, state: Any) -> list[NamedSharding]:
        """The sharding of each array in an `nnx.State`."""
        specs = ((x, _requested(variable, x, self.mesh)[0]) for _, variable, x in _arrays(state))
        return [_named(self.mesh, self._with_split(x, spec)) for x, spec in specs]

    def sharding_like(self, x: Any, param: Any = None) -> NamedSharding:
        """The sharding of optimizer state: that of its parameter, if it ends in the same shape."""
        if param is not None and param.ndim and x.shape[-param.ndim :] == param.shape:
            return NamedSharding(
                self.mesh, jax.P(*[None] * (x.ndim - param.ndim), *param.sharding.spec)
            )
        return _named(self.mesh, self._with_split(x, [()] * x.ndim))

    def _with_split(self, x: Any, spec: Spec) -> Spec:
        """With `split`, put the unused data axes on the longest dimension that they divide."""
        unused = tuple(a for a in self.data_axes if not any(a in axes for axes in spec))
        if not (self.split and unused and spec and jnp.issubdtype(x.dtype, jnp.inexact)):
            return spec
        left = [size // _size(self.mesh, axes) for size, axes in zip(x.shape, spec, strict=True)]
        fitting = [i for i, size in enumerate(left) if size and not size % _size(self.mesh, unused)]
        chosen = max(fitting, key=lambda i: (not spec[i], left[i]), default=None)
        return [axes + unused if i == chosen else axes for i, axes in enumerate(spec)]

    def place(self, node: Any) -> None:
        """Move the arrays of a model or an optimizer, in place."""
        state = nnx.state(node)
        arrays, tree = jax.tree.flatten(state)
        nnx.update(node, jax.tree.unflatten(tree, map(put, arrays, self.shardings(state))))

    def place_batch(self, batch: Any, local: bool = False) -> Any:
        """See `shard_batch`."""
        if local and self.mesh.is_multi_process:
            if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(batch)):
                return batch
            batch = self._joined(batch)
        return jax.tree.map(lambda x: put(x, self.batch_sharding(x)), batch)

    def batch_sharding(self, x: Any) -> NamedSharding:
        divides = np.ndim(x) and not len(x) % _size(self.mesh, self.data_axes)
        return _named(self.mesh, [self.data_axes] if divides else [])

    def _joined(self, share: Any) -> Any:
        """The whole batch, from the share of each process."""
        lengths = {np.shape(x)[:1] for x in jax.tree.leaves(share)}
        if len(lengths) > 1 or () in lengths:
            raise ValueError(
                "The arrays of this batch differ in length, so the shares of several processes "
                "cannot be joined. Give each array a leading axis with one row for each example."
            )
        if lengths.pop()[0] % len(self.mesh.local_devices):
            with jax.set_mesh(None):
                return multihost_utils.process_allgather(share, tiled=True)
        # All axes are used here, as an axis for weights may span processes too.
        by_rows = _named(self.mesh, [self.mesh.axis_names])
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(by_rows, np.asarray(x)), share
        )


def layout_for(
    model: nnx.Module, mesh: Mesh | None, data_axes: Axes = None, split: bool = False
) -> Layout | None:
    """The layout on `mesh` or else on the automatic mesh that the weights are split over."""
    if mesh is None:
        shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(nnx.state(model)))
        meshes = {s.mesh for s in shardings if isinstance(s, NamedSharding) and any(s.spec)}
        own: Any = meshes.pop() if len(meshes) == 1 else None
        if isinstance(own, Mesh) and own.are_all_axes_auto and not own.is_multi_process:
            mesh = own
    if mesh is not None:
        return Layout.of(model, mesh, data_axes, split)
    if split or data_axes is not None:
        name = "shard_state" if split else "data_axes"
        raise ValueError(f"{name}= needs mesh=, the devices to spread the work over.")
    return None


def _model_axes(arrays: Sequence[tuple[Any, Any, Any]], mesh: Mesh) -> set[str]:
    """The axes that the user has split weights over, leaving out what an earlier `split` did."""
    annotated = (_annotated(variable, x, mesh)[0] for _, variable, x in arrays)
    if found := {axis for spec in annotated for axes in spec for axis in axes}:
        return found
    for _, variable, x in arrays:
        spec = _requested(variable, x, mesh)[0]
        if spec != Layout(mesh, mesh.axis_names, True)._with_split(x, [()] * len(spec)):
            found.update(*spec)
    return found


def _arrays(state: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each array, with its path and the variable that holds it."""
    for path, variable in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        for inner, x in jax.tree.leaves_with_path(variable):
            yield (*path, *inner), variable, x


def _requested(variable: Any, x: Any, mesh: Mesh) -> tuple[Spec, str]:
    """How the user has split or annotated an array, and what keeps the mesh from following that."""
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and any(sharding.spec):
        spec, fault = _fitted(sharding.spec, x.shape, mesh)
        if not fault:
            return spec, ""
    return _annotated(variable, x, mesh)


def _annotated(variable: Any, x: Any, mesh: Mesh) -> tuple[Spec, str]:
    """The same for the variable's `out_sharding` alone, with logical axis names resolved."""
    given = variable.get_metadata().get("out_sharding") if is_variable(variable) else None
    if isinstance(given, tuple | list | jax.P):
        entries = nnx.get_partition_spec(variable).get_raw_value() or ()
    else:
        entries = getattr(given, "spec", ())
    # A factored optimizer's state inherits annotations for more dimensions than it has.
    return _fitted(entries if len(entries) <= np.ndim(x) else (), np.shape(x), mesh)


def _fitted(entries: Any, shape: tuple[int, ...], mesh: Mesh) -> tuple[Spec, str]:
    spec: Spec = [()] * len(shape)
    fault = ""
    for i, entry in enumerate(entries):
        axes = (entry,) if isinstance(entry, str) else entry if isinstance(entry, tuple) else ()
        if not set(axes) <= set(mesh.axis_names):
            fault = f"is annotated {entry!r}, but the mesh has the axes {mesh.axis_names}"
        elif shape[i] % _size(mesh, axes):
            fault = f"has a size of {shape[i]}, which the mesh axis {entry!r} does not divide"
        else:
            spec[i] = axes
    return spec, fault


def _checked_axes(axes: str | Sequence[str], mesh: Mesh) -> tuple[str, ...]:
    names = (axes,) if isinstance(axes, str) else tuple(axes)
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(f"data_axes must be some of the axes {mesh.axis_names}, not {axes!r}.")
    return names


def _size(mesh: Mesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _named(mesh: Mesh, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, jax.P(*(axes or None for axes in spec)) if any(spec) else jax.P())


def put(x: Any, sharding: Any) -> jax.Array:
    """Like `jax.device_put`, for an array that each process holds whole or that spans them."""
    if getattr(x, "sharding", None) == sharding:
        return x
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


def shard(state: Any, mesh: Mesh, *, split: bool = False, data_axes: Axes = None) -> None:
    """Put a model, an optimizer or a tuple of them on a mesh, in place.

    An array that is annotated or already split stays so, and each device gets a copy of the others.
    With `split`, each array that divides evenly is also split over the `data_axes`, which are
    chosen as in `fit`.
    """
    Layout.of(state, mesh, data_axes, split).place(state)


def shard_batch(batch: Any, mesh: Mesh, *, local: bool = False, data_axes: Axes = None) -> Any:
    """Spread the rows of a batch over the `data_axes` of a mesh, which by default are all its axes.

    If an array's rows do not divide evenly, every device gets all of them, so nothing is padded.
    With several processes, each passes the same whole batch or, with `local`, its own equal share.
    """
    require_narrowable(batch, "The batch")
    mesh = with_auto_axes(mesh)
    axes = _checked_axes(mesh.axis_names if data_axes is None else data_axes, mesh)
    return Layout(mesh, axes).place_batch(batch, local)
