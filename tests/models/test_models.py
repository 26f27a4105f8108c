"""Whole models follow the loss curves of their Flax twins, from the same weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses, nn, ops
from ferrax.models import CNN, MLP

LABELS = np.arange(6) % 3


class FlaxCNN(nnx.Module):
    def __init__(self, rngs):
        def stage(a, b):
            return nnx.Sequential(
                nnx.Conv(a, b, (3, 3), use_bias=False, rngs=rngs),
                nnx.BatchNorm(b, momentum=0.9, rngs=rngs),
                nnx.relu,
                lambda x: nnx.max_pool(x, (2, 2), (2, 2), "SAME"),
            )

        self.stages = nnx.Sequential(stage(1, 2), stage(2, 4))
        self.head = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))

    def __call__(self, x):
        first, last = self.head.layers
        return last(nnx.relu(first(self.stages(x).reshape(len(x), -1))))


class Recurrent(nnx.Module):
    def __init__(self, library, rngs):
        self.rnn = (nn.LSTM if library is nn else nnx.OptimizedLSTMCell)(4, 5, rngs=rngs)
        self.head = library.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        if isinstance(self.rnn, nn.LSTM):
            return self.head(self.rnn(x)[0][:, -1])
        start = (jnp.zeros((len(x), 5)),) * 2
        return self.head(jax.lax.scan(lambda c, x: self.rnn(c, x), start, x.swapaxes(0, 1))[1][-1])


class FlaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(8, rngs=rngs) for _ in range(2))
        self.mlp_in, self.mlp_out = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))


def transformer(library, rngs):
    block = FlaxBlock(rngs)
    if library is nn:
        block = nn.TransformerEncoderBlock(
            8, 2, is_causal=True, norm_first=True, activation=ops.gelu, epsilon=1e-6, rngs=rngs
        )
    layers = library.Embed(7, 8, rngs=rngs), block, library.Linear(8, 3, rngs=rngs)
    return library.Sequential(*layers, lambda logits: logits.mean(1))


TWINS = {
    "cnn": lambda library, rngs: (
        CNN((7, 6, 1), 3, channels=(2, 4), hidden_features=8, rngs=rngs)
        if library is nn
        else FlaxCNN(rngs)
    ),
    "lstm": Recurrent,
    "transformer": transformer,
}
INPUTS = {
    "cnn": normal(6, 7, 6, 1),
    "lstm": normal(6, 5, 4),
    "transformer": np.arange(30).reshape(6, 5) ** 2 % 7,
}


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_the_loss_curve_is_that_of_the_flax_twin(name):
    x, tx, steps = INPUTS[name], optax.sgd(0.1, momentum=0.5), 20
    ours, twin = TWINS[name](nn, nnx.Rngs(0)), TWINS[name](nnx, nnx.Rngs(1))
    nnx.update(ours, nnx.state(twin, nnx.Param))

    @nnx.jit
    def step(model, optimizer):
        loss = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), LABELS).mean()  # noqa: E731
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    optimizer = nnx.Optimizer(twin, tx, wrt=nnx.Param)
    want = np.array([step(twin, optimizer) for _ in range(steps)])
    options = {"loss": losses.cross_entropy, "optimizer": tx, "epochs": steps, "progress": False}
    assert_close(np.array(fx.fit(ours, [(x, LABELS)], **options)["loss"]), want, terms=steps)
    assert want[-1] < 0.95 * want[0]


def filled(build):
    """A model with made-up weights, as each of its initializers would compile a program."""
    leaves, tree = jax.tree.flatten(nnx.eval_shape(build))
    return jax.tree.unflatten(tree, [normal(*x.shape, seed=i) for i, x in enumerate(leaves)])


@pytest.mark.slow
def test_the_cnn_computes_what_its_flax_twin_does():
    ours, twin = (filled(lambda x=x: TWINS["cnn"](x, nnx.Rngs(0))) for x in (nn, nnx))
    nnx.update(ours, nnx.state(twin))
    outputs = jax.jit(lambda *models: [model(INPUTS["cnn"]) for model in models])(ours, twin)
    assert_close(*outputs, terms=18)  # the products in one output of the second convolution


@pytest.mark.slow
def test_the_mlp():
    model, x = MLP(4, [5, 6], 2, activation=ops.tanh, dropout=0.5, rngs=nnx.Rngs(0)), normal(3, 4)
    a, b, c = (np.array(layer.kernel[...], float) for layer in model.layers)
    assert_close(fx.predict(model, x), np.tanh(np.tanh(x @ a) @ b) @ c, terms=6)


def test_channels_first_is_explained():
    with pytest.raises(ValueError, match="moveaxis"):
        jax.eval_shape(lambda: CNN((8, 8, 3), 2, rngs=nnx.Rngs(0))(np.ones((1, 3, 8, 8))))
