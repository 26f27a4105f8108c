"""The edges of a graph, or of a batch of graphs, as the graph layers use them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax import ops
from ferrax.kernels.portable.segments import as_ids, only_edges_within, per_row, rows, sizes


@dataclasses.dataclass(frozen=True)
class Edges:
    """Checked edges. Every array that the methods take has the same batch axes as they do.

    Attributes:
        senders: `(*batch, edges)`, with -1 for padding, as in `receivers`.
        is_broken: For each graph, whether an edge joins a node to an id past the last node.
    """

    senders: Array
    receivers: Array
    nodes: int
    is_broken: Array

    @classmethod
    def of(cls, layer: Any, x: Array, senders: Array, receivers: Array) -> "Edges":
        name, senders, receivers = type(layer).__name__, _as_array(senders), _as_array(receivers)
        _check_types(name, layer.in_features, x, senders, receivers)
        *batch, nodes, _ = x.shape
        _check_values(name, nodes, senders, receivers)
        ends = [jnp.broadcast_to(as_ids(a), (*batch, a.shape[-1])) for a in (senders, receivers)]
        is_broken = _is_loose(nodes, *ends).any(-1)
        return cls(*only_edges_within(nodes, *ends), nodes, is_broken)

    def with_self_loops(self) -> "Edges":
        """These edges, with their own loops as padding, and then one loop for each node."""
        loops = jnp.broadcast_to(jnp.arange(self.nodes), (*self.senders.shape[:-1], self.nodes))
        senders, receivers = (
            jnp.concatenate([jnp.where(self.senders == self.receivers, -1, ids), loops], -1)
            for ids in (self.senders, self.receivers)
        )
        return dataclasses.replace(self, senders=senders, receivers=receivers)

    def loop_weights(self, weights: Array) -> Array:
        """The weight of each node's edge to itself, and 1 if it has none."""
        looped = jnp.where(self.senders == self.receivers, self.senders, -1)
        loops = dataclasses.replace(self, receivers=looped)
        return jnp.where(loops.degrees() > 0, loops.by_receiver(ops.segment_mean, weights), 1)

    def degrees(self) -> Array:
        """The number of edges to each node."""
        return self._each_graph(functools.partial(sizes, segments=self.nodes))(self.receivers)

    def at_senders(self, x: Array) -> Array:
        return self._each_graph(rows)(x, self.senders)

    def at_receivers(self, x: Array) -> Array:
        return self._each_graph(rows)(x, self.receivers)

    def by_receiver(self, op: Callable[..., Array], x: Array, **options: Any) -> Array:
        """A segment op on `x`, which has a row for each edge."""
        each = functools.partial(op, num_segments=self.nodes, **options)
        return self._each_graph(each)(x, self.receivers)

    def neighbor_sum(self, x: Array, weights: Array | None = None) -> Array:
        return self._each_graph(ops.neighbor_sum)(x, self.senders, self.receivers, weights)

    def unless_broken(self, y: Array) -> Array:
        return jnp.where(per_row(self.is_broken, y), jnp.nan, y)

    def _each_graph(self, fn: Callable[..., Array]) -> Callable[..., Array]:
        for _ in self.senders.shape[:-1]:
            fn = jax.vmap(fn)
        return fn


def _as_array(ids: Any) -> Any:
    """PyTorch's tensors convert, and an empty list, which is of floats, holds no edges."""
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    return ids.astype(int) if ids.size == 0 else ids


def _is_loose(nodes: int, senders: Any, receivers: Any) -> Any:
    return (senders >= 0) & (receivers >= 0) & ((senders < nodes) != (receivers < nodes))


def _check_types(name: str, features: int, x: Array, senders: Array, receivers: Array) -> None:
    shape, edges = jnp.shape(x), jnp.shape(senders)
    if len(shape) < 2 or shape[-1] != features:
        raise ValueError(f"{name} expects x of shape (..., nodes, {features}), not {shape}.")
    if not edges or edges != jnp.shape(receivers) or edges[:-1] not in ((), shape[:-2]):
        raise ValueError(
            f"{name} expects senders and receivers of one shape: (edges,), or that after the batch "
            f"axes of x, {shape[:-2]}. They are {edges} and {jnp.shape(receivers)}. For PyTorch "
            "Geometric's edge_index, call layer(x, *edge_index)."
        )
    if not all(jnp.issubdtype(ids.dtype, jnp.integer) for ids in (senders, receivers)):
        raise TypeError(f"{name}'s senders and receivers must be integers. Use .astype(int).")


def _check_values(name: str, nodes: int, *ends: Array) -> None:
    for ids in ends:
        if isinstance(ids, jax.core.Tracer) or not getattr(ids, "is_fully_addressable", True):
            return
    senders, receivers = map(np.asarray, ends)
    if isinstance(nodes, int) and (loose := _is_loose(nodes, senders, receivers)).any():
        raise ValueError(
            f"{name} got an edge from {senders[loose][0]} to {receivers[loose][0]}, but the nodes "
            f"run from 0 to {nodes - 1}. Count each graph's nodes from 0, and pad edges with -1."
        )
