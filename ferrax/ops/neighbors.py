"""Passing messages along the edges of a graph, without storing one for each edge."""

import functools
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.cpu import segments as cpu
from ferrax.kernels.portable import segments as portable
from ferrax.ops.segments import check_ids
from ferrax.rules import Implementation, rule


def _validate(x: Array, senders: Any, receivers: Any, weights: Any) -> None:
    check_ids("senders", senders)
    check_ids("receivers", receivers)
    if np.ndim(x) < 1 or np.ndim(senders) != 1 or np.shape(senders) != np.shape(receivers):
        raise ValueError(
            "x must have a row for each node, and senders and receivers an id for each edge. "
            "For a batch of graphs, use jax.vmap."
        )
    full = (*np.shape(senders), *np.shape(x)[1:])
    if weights is not None and np.shape(weights) != full[: max(np.ndim(weights), 1)]:
        raise ValueError(f"weights must have the shape {full}, or its first axes.")


def _forward(
    kernels: ModuleType, x: Array, senders: Array, receivers: Array, weights: Array | None
) -> tuple[Array, Any]:
    edges = portable.only_edges_within(x.shape[0], senders, receivers)
    saved = senders, receivers, weights, None if weights is None else x
    return kernels.neighbor_sum(x, *edges, weights), saved


def _backward(kernels: ModuleType, g: Array, saved: Any) -> dict[str, Array]:
    senders, receivers, weights, x = saved
    senders, receivers = portable.only_edges_within(g.shape[0], senders, receivers)
    grads = {"x": kernels.neighbor_sum(g, receivers, senders, weights)}
    if weights is not None:
        grads["weights"] = kernels.edge_products(x, g, senders, receivers, weights.ndim)
    return grads


_EDGES = {"senders": [0, 1, 1, 3, -1, 2], "receivers": [1, 0, 1, 1, 2, 3]}


@rule(
    grads=["x", "weights"],
    forward=functools.partial(_forward, portable),
    backward=functools.partial(_backward, portable),
    formula="x: the same sum of g, along the reversed edges; weights: x[sender] . g[receiver]",
    discrete=["senders", "receivers"],
    validate=_validate,
    samples=[
        {"x": (4, 3), **_EDGES, "weights": (6,)},
        {"x": (4, 2, 3), **_EDGES, "weights": (6, 2)},
        {"x": (4,), **_EDGES},
    ],
    implementations=[
        Implementation(
            "cpu",
            platform="cpu",
            forward=functools.partial(_forward, cpu),
            backward=functools.partial(_backward, cpu),
            why_unsupported=cpu.why_unsupported,
            why_slower=cpu.why_slower,
            plain_jax=True,
        )
    ],
)
def neighbor_sum(
    x: ArrayLike, senders: ArrayLike, receivers: ArrayLike, weights: ArrayLike | None = None
) -> Array:
    """For each node of a graph, the weighted sum of the nodes that have an edge to it.

    y[n] = the sum of weights[e] * x[senders[e]] where receivers[e] == n. An edge with an end out of
    range, such as -1, is left out. The backward pass saves no message for each edge.

    Shapes: `x` is `(nodes, ...)`, `senders` and `receivers` are `(edges,)`, and the result has the
    shape of `x`. `weights` is `(edges,)`, or goes on with axes of `x`, as in `(edges, heads)`.

    >>> print(neighbor_sum(jnp.array([1.0, 2.0, 4.0]), jnp.array([1, 2, 0]), jnp.array([0, 0, 1])))
    [6. 1. 0.]
    """
    x = jnp.asarray(x)
    edges = portable.only_edges_within(x.shape[0], jnp.asarray(senders), jnp.asarray(receivers))
    return portable.neighbor_sum(x, *edges, None if weights is None else jnp.asarray(weights))
