"""The pooling layers and Flatten."""

import inspect

import jax
import numpy as np
import pytest
from flax import nnx
from support import assert_close, normal

from ferrax.nn import pooling as nn
from ferrax.ops import pooling as ops

X = normal(2, 4, 6, 2)
LAYERS = [
    (
        nn.MaxPool([2, 3], 2, [[1, 0], [0, 1]]),
        lambda x: nnx.max_pool(x, (2, 3), (2, 2), [(1, 0), (0, 1)]),
    ),
    (
        nn.AvgPool((3, 3), None, "SAME", False),
        lambda x: nnx.avg_pool(x, (3, 3), None, "SAME", False),
    ),
    (nn.AdaptiveMaxPool([2, 2]), lambda x: x.reshape(2, 2, 2, 2, 3, 2).max((2, 4))),
    (nn.AdaptiveAvgPool((1, 3)), lambda x: x.reshape(2, 1, 4, 3, 2, 2).mean((2, 4))),
    (nn.GlobalMaxPool(spatial_dims=1), lambda x: x.max(2)),
    (nn.GlobalAvgPool(keepdims=True), lambda x: x.mean((1, 2), keepdims=True)),
    (nn.Flatten(), lambda x: x.reshape(2, 48)),
]
NAMES = [type(layer).__name__ for layer, _ in LAYERS]


@pytest.mark.sampled
@pytest.mark.parametrize(("layer", "plain"), LAYERS, ids=NAMES)
def test_output(layer, plain):
    assert_close(nnx.jit(lambda layer: layer(X))(layer), jax.jit(plain)(X), terms=24)
    assert jax.eval_shape(layer, X.astype("bfloat16")).dtype == "bfloat16"
    assert jax.eval_shape(layer, X[:0]).shape == (0, *jax.eval_shape(plain, X).shape[1:])


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (nn.MaxPool, ops.max_pool),
        (nn.AvgPool, ops.avg_pool),
        (nn.AdaptiveMaxPool, ops.adaptive_max_pool),
        (nn.AdaptiveAvgPool, ops.adaptive_avg_pool),
        (nn.GlobalMaxPool, ops.global_max_pool),
        (nn.GlobalAvgPool, ops.global_avg_pool),
    ],
)
def test_a_layer_has_the_arguments_of_its_op(layer, op):
    ours, theirs = (list(inspect.signature(f).parameters.values()) for f in (layer.__init__, op))
    assert ours[1:] == theirs[1:]


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match=r"does not fit.*\(1, 28\).*moveaxis"):
        nn.MaxPool((2, 2))(np.ones((8, 1, 28, 28)))
    with pytest.raises(ValueError, match="batch axis"):
        nn.Flatten()(1.0)
