"""The forms in which batches come."""

import collections

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx


class GraphLayer(nnx.Linear):
    def __call__(self, graph):
        nodes, (senders, receivers) = graph["nodes"], graph["edges"].T
        return jax.ops.segment_sum(super().__call__(nodes)[senders], receivers, len(nodes))


def graph(nodes, edges):
    ends = np.random.default_rng(edges).integers(0, nodes, (edges, 2))
    return {"nodes": normal(nodes, 4), "edges": ends, "count": np.int32(1)}, normal(nodes, 2)


def mse(predictions, targets):
    return ((predictions - targets) ** 2).mean()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, pytest.param(4, marks=pytest.mark.slow)])
def test_a_ready_batch_with_nodes_and_edges_counts_by_its_targets(devices):
    batches, model = [graph(16, 41), graph(8, 4)], GraphLayer(4, 2, rngs=nnx.Rngs(0))
    mesh = devices and jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu"))

    def whole(model):
        return sum(len(t) * mse(model(g), t) for g, t in batches) / 24

    loss, grads = nnx.jit(nnx.value_and_grad(whole))(model)
    want = jax.tree.map(lambda x, g: x - 0.1 * g, nnx.state(model), grads)
    assert fx.predict(model, [g for g, _ in batches], mesh=mesh).shape == (24, 2)
    options = {"optimizer": optax.sgd(0.1), "accumulate": 2, "epochs": 1, "progress": False}
    history = fx.fit(model, batches, loss=mse, mesh=mesh, **options)
    assert_close((history["loss"][0], nnx.state(model)), (loss, want), terms=45)


class Sum(nnx.Module):
    def __call__(self, x):
        return x["a"] + x["b"] if isinstance(x, dict) else x.sum(1)


@pytest.mark.parametrize("ready", [False, True])
def test_a_mapping_that_is_no_pytree_inside_a_tuple(ready):
    data = collections.UserDict(a=[1.0, 2.0], b=np.ones(2)), np.array([2.0, 5.0])
    assert fx.evaluate(Sum(), [data] if ready else data, loss=mse) == {"loss": 2}


def test_a_data_frame_with_boolean_and_nullable_columns():
    frame = pd.DataFrame({"a": [True, False], "b": pd.array([1, 2], "Int64"), "c": [0.5, 1]})
    np.testing.assert_array_equal(fx.predict(Sum(), frame), [2.5, 3])
