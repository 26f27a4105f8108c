"""The transformer blocks, against the same blocks made of NNX's layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, join_key_bias, normal, quick_jit

from ferrax.nn.positions import RoPE
from ferrax.nn.transformer import TransformerDecoderBlock, TransformerEncoderBlock

X, MEMORY = normal(2, 4, 8), normal(2, 3, 6)
TERMS = 32  # the hidden width
slow = pytest.mark.slow


def run(f, block):
    return quick_jit(lambda block: f(nnx.clone(block)))(block)


class FlaxGPTBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)
        self.mlp_in = nnx.Linear(8, 32, rngs=rngs)
        self.mlp_out = nnx.Linear(32, 8, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x), is_causal=True)
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x)), approximate=False))


@pytest.mark.slow
def test_a_gpt_block_follows_the_loss_curve_of_flax():
    def curve(block):
        graph, params = nnx.split(block)

        def step(params, _):
            error = lambda p: jnp.mean((nnx.merge(graph, p)(X) - X[:, ::-1]) ** 2)  # noqa: E731
            loss, grads = jax.value_and_grad(error)(params)
            return optax.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, grads)), loss

        return jax.lax.scan(step, params, length=20)[1]

    ours = TransformerEncoderBlock(8, 2, is_causal=True, rngs=nnx.Rngs(0))
    theirs = FlaxGPTBlock(nnx.Rngs(1))
    nnx.update(ours, nnx.state(theirs))
    got, want = run(curve, ours), run(curve, theirs)
    assert want[-1] < want[0] / 2
    assert_close(got, want, terms=TERMS)


@pytest.mark.slow
def test_decoding_with_a_cache_is_one_causal_call():
    options = {"rope": RoPE(), "num_kv_heads": 1, "rngs": nnx.Rngs(0)}
    block = TransformerDecoderBlock(8, 2, memory_features=6, **options)

    def both(block):
        whole = block(X, MEMORY)
        block.init_cache(X.shape)
        block.set_attributes(decode=True)
        return jnp.hstack([block(x, MEMORY) for x in np.split(X, 2, 1)]), whole

    assert_close(*run(both, block), terms=TERMS)


@slow
@pytest.mark.parametrize("site", ["dropout_rate", "attention_dropout_rate", "hidden_dropout_rate"])
def test_each_dropout_acts_in_training_only(site):
    rates = {"attention_dropout_rate": 0.0, "hidden_dropout_rate": 0.0, site: 0.5}

    def calls(block):
        training, off = block(X), block(X, deterministic=True)
        block.eval()
        return training, off, block(X)

    training, *off = run(calls, TransformerEncoderBlock(8, 2, **rates, rngs=nnx.Rngs(0)))
    assert not np.allclose(training, off[0], atol=0.01)
    assert_close(*off, terms=0)


@slow
def test_bfloat16_with_float32_parameters():
    def results(dtype):
        def loss(block):
            y = block(X.astype(dtype))
            return jnp.sum(y * X), y

        block = TransformerEncoderBlock(8, 2, dtype=dtype, rngs=nnx.Rngs(0))
        return run(nnx.grad(loss, has_aux=True), block)

    (grads, y), want = results(jnp.bfloat16), results(jnp.float32)
    assert y.dtype == jnp.bfloat16
    assert {g.dtype for g in jax.tree.leaves(grads)} == {np.dtype(np.float32)}
    for each in (grads, want[0]):
        join_key_bias(each["attention"])
    assert_close((grads, y), want, dtype=jnp.bfloat16)


def test_mistakes_are_explained():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"gelu, gelu_tanh, relu, silu, not 'GELU'"):
        TransformerEncoderBlock(8, 2, activation="GELU", rngs=rngs)
    with pytest.raises(ValueError, match="8 features among 3 heads"):
        TransformerEncoderBlock(8, 3, rngs=rngs)
    with pytest.raises(ValueError, match=r"length, 8\), not \(2, 3, 6\)"):
        TransformerEncoderBlock(8, 2, rngs=rngs)(MEMORY)
    with pytest.raises(ValueError, match=r"keys, 8\), not \(2, 3, 6\).*memory_features"):
        TransformerDecoderBlock(8, 2, rngs=rngs)(X, MEMORY)
