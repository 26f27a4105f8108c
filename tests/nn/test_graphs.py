"""Graph layers with padding, batches and `fit`. tests/torch compares them with PyG."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import nn

LAYERS = {
    "gcn": nn.GCNConv,
    "sage": nn.SAGEConv,
    "sage-max": functools.partial(nn.SAGEConv, aggr="max"),
    "gat": functools.partial(nn.GATConv, num_heads=2, concat=False),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
call = nnx.jit(lambda layer, *args: layer(*args))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=k, marks=[pytest.mark.exhaustive] * (k != "gat"))
        for k, make in LAYERS.items()
    ],
)
def test_a_padded_batch_is_its_graphs_side_by_side(make):
    layer, x = make(3, 2, rngs=nnx.Rngs(0)), normal(2, 4, 3)
    senders = np.array([[0, 1, 3, 2, 2], [0, 1, -1, 4, 2]])
    receivers = np.array([[1, 1, 0, 0, 3], [1, 0, -1, 4, -1]])
    together = np.array([[0, 1, 3, 2, 2, 4, 5], [1, 1, 0, 0, 3, 5, 4]])

    @nnx.jit
    def passes(layer, x, *edges):
        def loss(layer):
            y = layer(x, *edges).reshape(8, 2)
            return jnp.sin(y).sum(), y

        return fx.grad(loss, has_aux=True)(layer)

    want = passes(layer, x.reshape(8, 3), *together)
    assert_close(passes(layer, x, senders, receivers), want, terms=8)


@pytest.mark.slow
@each_layer
def test_an_edge_to_a_missing_node_is_an_error_or_nan(make):
    layer, edges = make(3, 2, rngs=nnx.Rngs(0)), np.array([[[0], [0]], [[1], [4]]])
    with pytest.raises(ValueError, match="edge from 0 to 4, but the nodes run from 0 to 3"):
        layer(normal(2, 4, 3), *edges)
    y = call(layer, normal(2, 4, 3), *edges)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.slow
@each_layer
def test_a_hub_of_many_edges_in_half_precision(make):
    """Every node is alike, so the hub's 3,000 messages must average to what one would give."""
    layer = make(1, 1, dtype=jnp.float16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    y = call(layer, jnp.full((2, 1), 100, jnp.float16), *np.tile([[1, 0], [0, 1]], 3000))
    assert y.dtype == jnp.float16
    assert_close(
        y,
        np.full((2, 1), 200 if isinstance(layer, nn.SAGEConv) else 100),
        terms=1 / 8,
        dtype=y.dtype,
    )


@pytest.mark.slow
def test_empty_lists_are_a_graph_without_edges():
    layer, x = nn.GCNConv(3, 2, rngs=nnx.Rngs(0)), normal(4, 3)
    assert_close(layer(x, [], []), x.astype(float) @ np.asarray(layer.lin.kernel[...]), terms=3)


def test_bad_shapes_are_explained():
    layer, ids = nn.GCNConv(3, 2, rngs=nnx.Rngs(0)), np.zeros(5, int)
    for arguments, message in [
        ((normal(4, 2), ids, ids), r"\(\.\.\., nodes, 3\)"),
        ((normal(4, 3), np.zeros((2, 5), int), ids), r"\*edge_index"),
        ((normal(4, 3), ids * 1.0, ids), "must be integers"),
        ((normal(4, 3), ids, ids, normal(4)), "one weight for each edge"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*arguments)


@pytest.mark.slow
def test_fit_learns_what_only_the_edges_tell():
    """Each node's label is the sign of its one neighbor's feature."""

    class Network(nn.Module):
        def __init__(self, rngs):
            self.layers = nnx.List(
                [
                    nn.GCNConv(1, 2, add_self_loops=False, rngs=rngs),
                    nn.SAGEConv(1, 2, rngs=rngs),
                    nn.GATConv(1, 2, add_self_loops=False, dropout_rate=0.1, rngs=rngs),
                ]
            )

        def __call__(self, graph):
            return jnp.stack([layer(*graph) for layer in self.layers], 1)

    x = np.sign(normal(32, 6, 1))
    senders, receivers = np.tile([[[1, 2, 3, 4, 5, 0, -1]], [[0, 1, 2, 3, 4, 5, -1]]], (32, 1))
    labels = np.repeat(np.roll(x[:, None, :, 0] > 0, -1, -1), 3, 1).astype(int)
    data = (x, senders, receivers), labels
    history = fx.fit(
        Network(nnx.Rngs(0)),
        data,
        loss=fx.losses.cross_entropy,
        optimizer=optax.adam(0.1),
        epochs=12,
        batch_size=8,
        validation=data,
        metrics=["accuracy"],
        mesh=jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)),
        progress=False,
    )
    assert history["val_accuracy"][-1] == 1
