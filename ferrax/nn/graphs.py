"""Graph layers, with the formulas, defaults and parameter names of PyTorch Geometric's.

Edge e carries a message from node `senders[e]` to node `receivers[e]`. Between its linear layers,
each layer computes in at least float32.
"""

import functools
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from ferrax import ops
from ferrax.nn._edges import Edges
from ferrax.nn.dropout import Dropout
from ferrax.nn.linear import Linear
from ferrax.nn.module import Module
from ferrax.rules.arrays import widen

_GLOROT = nnx.initializers.glorot_uniform()


def _with_bias(y: Array, bias: nnx.Param[Array] | None) -> Array:
    return y if bias is None else ops.add(y, bias[...])


class GCNConv(Module):
    """A graph convolution (Kipf and Welling, 2017).

    y[i] = bias + the sum over edges from j to i of w / sqrt(d[i] * d[j]) * lin(x[j]), where w is
    the edge's weight, and d is the total weight of the edges to a node. It maps
    `(..., nodes, in_features)` to `(..., nodes, out_features)`. `senders`, `receivers` and
    `edge_weights` are `(..., edges)`, and an edge with the id -1 is padding.

    >>> GCNConv(3, 2, rngs=nnx.Rngs(0))(jnp.ones((4, 3)), [0, 1, 2], [1, 2, 3]).shape
    (4, 2)

    Args:
        normalize: Divide by the square roots of the degrees.
        add_self_loops: Give each node one edge to itself, of weight 1 unless it has one already.
            By default this follows `normalize`.

    In all three graph layers, edges may come in any order, and one list without batch axes serves
    every graph. An edge is padding if either id is negative, or if both are past the last node. An
    edge between a node and an id past the last node is an error, and under `jit` makes that graph's
    output NaN. A padded node has an output like any node without edges, so mask it when pooling, or
    give it the loss's `ignore_index`.

    They have the formulas, defaults and parameter names of PyTorch Geometric, so
    `fx.load(from_torch=True)` reads its weights, and `layer(x, *edge_index)` takes its edges. Their
    linear layers start as Glorot uniform, as PyTorch Geometric's do, except for its `SAGEConv`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        normalize: bool = True,
        add_self_loops: bool | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _GLOROT,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.normalize = in_features, out_features, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        options = {"dtype": dtype, "param_dtype": param_dtype, "kernel_init": kernel_init}
        self.lin = Linear(in_features, out_features, use_bias=False, **options, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else None

    def __call__(
        self, x: Array, senders: Array, receivers: Array, edge_weights: Array | None = None
    ) -> Array:
        edges, weights = Edges.of(self, x, senders, receivers), None
        if edge_weights is not None:
            if jnp.shape(edge_weights) not in (senders.shape, edges.senders.shape):
                raise ValueError(
                    f"GCNConv needs one weight for each edge, {tuple(senders.shape)}, "
                    f"but edge_weights has shape {jnp.shape(edge_weights)}."
                )
            weights = jnp.broadcast_to(widen(edge_weights), edges.senders.shape)
        if self.add_self_loops:
            if weights is not None:
                weights = jnp.concatenate([weights, edges.loop_weights(weights)], -1)
            edges = edges.with_self_loops()
        h = self.lin(x)
        if self.normalize:
            # Scaling the nodes before and after the sum is cheaper than weighting each edge.
            d = edges.degrees() if weights is None else edges.by_receiver(ops.segment_sum, weights)
            d = d.astype(jnp.result_type(d, widen(h)))[..., None]
            scale = jnp.where(d == 0, 0, ops.rsqrt(jnp.where(d == 0, 1, d)))
            y = scale * edges.neighbor_sum(scale * h, weights)
        else:
            y = edges.neighbor_sum(widen(h), weights)
        return edges.unless_broken(_with_bias(y, self.bias)).astype(h.dtype)


class SAGEConv(Module):
    """A GraphSAGE layer (Hamilton, Ying and Leskovec, 2017).

    y[i] = lin_l(the mean over edges from j to i of x[j]) + lin_r(x[i]), where the mean of no edges
    is 0. It maps `(..., nodes, in_features)` to `(..., nodes, out_features)`. `senders` and
    `receivers` are `(..., edges)`, and an edge with the id -1 is padding.

    >>> SAGEConv(3, 2, rngs=nnx.Rngs(0))(jnp.ones((4, 3)), [0, 1, 2], [1, 2, 3]).shape
    (4, 2)

    Args:
        aggr: How to combine the neighbors. Only `"max"` stores a message for each edge.
        normalize: Scale each node's output to length 1.
        root_weight: Add the term `lin_r(x[i])`.

    `GCNConv` describes padding, ids out of range and the weights of PyTorch Geometric.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        aggr: Literal["mean", "sum", "max"] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _GLOROT,
        rngs: nnx.Rngs,
    ) -> None:
        if aggr not in ("mean", "sum", "max"):
            raise ValueError(f"SAGEConv's aggr must be 'mean', 'sum' or 'max', not {aggr!r}.")
        self.in_features, self.out_features = in_features, out_features
        self.aggr, self.normalize = aggr, normalize
        options = {"dtype": dtype, "param_dtype": param_dtype, "kernel_init": kernel_init}
        linear = functools.partial(Linear, in_features, out_features, **options, rngs=rngs)
        self.lin_l = linear(use_bias=use_bias)
        self.lin_r = linear(use_bias=False) if root_weight else None

    def __call__(self, x: Array, senders: Array, receivers: Array) -> Array:
        edges, wide = Edges.of(self, x, senders, receivers), widen(x)
        if self.aggr == "max":
            neighbors = edges.by_receiver(ops.segment_max, edges.at_senders(wide), empty=0)
        else:
            neighbors = edges.neighbor_sum(wide)
        if self.aggr == "mean":
            neighbors /= jnp.maximum(edges.degrees(), 1)[..., None]
        y = self.lin_l(neighbors.astype(jnp.result_type(x, float)))
        if self.lin_r is not None:
            y += self.lin_r(x)
        if self.normalize:
            length = jnp.maximum(ops.norm(widen(y), -1, keepdims=True), 1e-12)
            y = ops.div(y, length).astype(y.dtype)
        return edges.unless_broken(y)


class GATConv(Module):
    """A graph attention layer (Veličković and others, 2018).

    y[i] = bias + the sum over edges from j to i of a[j, i] * h[j] for each head, where h = lin(x),
    and a is the softmax over those edges of leaky_relu(att_src . h[j] + att_dst . h[i]). It maps
    `(..., nodes, in_features)` to `(..., nodes, num_heads * out_features)`. `senders` and
    `receivers` are `(..., edges)`, and an edge with the id -1 is padding.

    >>> GATConv(3, 2, num_heads=4, rngs=nnx.Rngs(0))(jnp.ones((4, 3)), [0, 1], [1, 2]).shape
    (4, 8)

    Args:
        concat: With `False`, the heads are averaged into `out_features`.
        dropout_rate: The share of the attention weights to drop in training.
        add_self_loops: Give each node exactly one edge to itself.

    `GCNConv` describes padding, ids out of range and the weights of PyTorch Geometric.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_heads: int = 1,
        *,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout_rate: float = 0.0,
        add_self_loops: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _GLOROT,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.num_heads = in_features, out_features, num_heads
        self.concat, self.add_self_loops = concat, add_self_loops
        self.negative_slope = negative_slope
        options = {"dtype": dtype, "param_dtype": param_dtype, "kernel_init": kernel_init}
        width = num_heads * out_features
        self.lin = Linear(in_features, width, use_bias=False, **options, rngs=rngs)
        self.att_src = nnx.Param(_GLOROT(rngs.params(), (1, num_heads, out_features), param_dtype))
        self.att_dst = nnx.Param(_GLOROT(rngs.params(), (1, num_heads, out_features), param_dtype))
        width = width if concat else out_features
        self.bias = nnx.Param(jnp.zeros(width, param_dtype)) if use_bias else None
        self.dropout = Dropout(dropout_rate, rngs=rngs if dropout_rate else None)

    def __call__(self, x: Array, senders: Array, receivers: Array) -> Array:
        edges = Edges.of(self, x, senders, receivers)
        if self.add_self_loops:
            edges = edges.with_self_loops()
        h = self.lin(x)
        heads = widen(h).reshape(*h.shape[:-1], self.num_heads, self.out_features)
        sent, received = (
            jnp.einsum("...hf,hf->...h", heads, att[0]) for att in (self.att_src, self.att_dst)
        )
        scores = edges.at_senders(sent) + edges.at_receivers(received)
        scores = ops.leaky_relu(scores, self.negative_slope)
        y = edges.neighbor_sum(heads, self.dropout(edges.by_receiver(ops.segment_softmax, scores)))
        y = y.reshape(h.shape) if self.concat else y.mean(-2)
        return edges.unless_broken(_with_bias(y, self.bias)).astype(h.dtype)
