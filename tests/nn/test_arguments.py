"""The checks that all layers make of their arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import normal

from ferrax import nn

X = normal(2, 3, 4)
LAYERS = [getattr(nn, name) for name in nn.__all__ if name != "Module" and name[0].isupper()]


def required(layer):
    """A value for each argument that has no default, but for `rngs`."""
    _, *parameters = inspect.signature(layer.__init__).parameters.values()
    return {
        p.name: 1 for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty
    }


@pytest.mark.parametrize(
    "layer", [layer for layer in LAYERS if "rngs" in inspect.signature(layer.__init__).parameters]
)
def test_a_seed_is_not_an_rngs(layer):
    with pytest.raises(TypeError, match=rf"^{layer.__name__}'s rngs.*not int.*nnx.Rngs\(0\)"):
        layer(**required(layer), rngs=0)


def test_a_seed_is_not_an_rngs_in_a_call():
    with pytest.raises(TypeError, match=r"not int.*nnx.Rngs\(0\)"):
        nn.Dropout(0.5)(X, rngs=0)


@pytest.mark.parametrize("layer", [x for x in LAYERS if x is not nn.Sequential])
def test_a_ragged_list_is_explained(layer):
    memory = [X] * (layer is nn.TransformerDecoderBlock)
    memory += [X, X] * (layer in (nn.GATConv, nn.GCNConv, nn.SAGEConv))
    with pytest.raises(ValueError, match=rf"^{layer.__name__}'s call.*Pad sequences"):
        layer.__call__(None, [[1, 2], [3]], *memory)


def test_a_recurrent_result_is_explained():
    with pytest.raises(ValueError, match=r"outputs, state = layer\(x\)"):
        nn.ReLU()((X, X[:, -1]))


def test_a_list_of_ids_is_looked_up_and_checked_even_under_jit():
    layer = nn.Embed(3, 2, embedding_init=lambda *_: jnp.eye(3, 2), rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer([1, 0]), [[0, 1], [1, 0]])
    with pytest.raises(ValueError, match="id 3 is out of range"):
        jax.eval_shape(lambda: layer([3]))


@pytest.mark.parametrize(
    ("layer", "args", "options", "message"),
    [
        (
            nn.TransformerDecoderBlock,
            (4, 2),
            {"dropout": 0.1},
            "Block has no dropout=.*dropout_rate=",
        ),
        (nn.TransformerEncoderBlock, (), {"d_model": 4}, "Use features="),
        (nn.TransformerEncoderBlock, (4, 2), {"batch_first": True}, r"Leave it out\.$"),
        (nn.TransformerEncoderBlock, (4, 2), {"activation": nn.ReLU}, "a function, a layer or"),
        (nn.LSTM, (4, 2), {"proj_size": 1}, "LSTM has no proj_size=.*num_layers.*kernel_init"),
        (nn.LSTM, (4, 2, 2), {}, "By position it takes in_features, hidden_features"),
        (nn.Conv, (4, 2, (3,)), {"stride": 2}, r"strides=\?"),
        (nn.Linear, (4.0, 2), {}, "integer in_features of 1 or more, not 4.0"),
        (nn.LayerNorm, ((3, 4),), {}, "product of their sizes"),
    ],
)
def test_a_constructor_explains(layer, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*args, **options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GELU("none")(X), "False for the exact one"),
        (lambda: nn.PReLU(4), r"jnp.full\(4, 0.25\)"),
        (lambda: nn.SinusoidalPositions(4), "by name"),
        (lambda: nn.Upsample(2), "by name"),
    ],
)
def test_an_argument_in_the_manner_of_pytorch_is_not_misread(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_subclass_has_its_own_arguments():
    class Seeded(nn.Linear):
        def __init__(self, features, rngs):
            super().__init__(sum(features), 1, rngs=nnx.Rngs(rngs))

        def __call__(self, inputs: jax.Array):
            return super().__call__(jnp.concatenate(inputs))

    assert jax.eval_shape(lambda: Seeded([1, 2], rngs=0)([np.ones(1), np.ones(2)])).shape == (1,)
