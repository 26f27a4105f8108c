"""The transformer blocks against PyTorch's layers in float64: outputs and all gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from support import assert_close, join_key_bias, normal, quick_jit

from ferrax.nn.transformer import TransformerDecoderBlock, TransformerEncoderBlock

X, MEMORY, G = normal(2, 4, 8), normal(2, 3, 8), normal(2, 4, 8, seed=1)
PADDED = np.array([[0, 0, 0, 1], [0, 1, 0, 0]], bool)
BIAS = normal(4, 4)


def converted(layer, read):
    """What `read` gives for each of PyTorch's parameters, in the block's names and layouts."""

    def linear(weight, bias, kernel_shape=None, bias_shape=-1):
        kernel = weight.T.reshape(kernel_shape or weight.T.shape)
        return {"kernel": kernel} | ({} if bias is None else {"bias": bias.reshape(bias_shape)})

    def of(*parameters):
        return [None if p is None else read(p).detach().numpy() for p in parameters]

    def attention(module):
        weights, biases = of(module.in_proj_weight, module.in_proj_bias)
        biases = [None] * 3 if biases is None else np.split(biases, 3)
        parts = zip(("query", "key", "value"), np.split(weights, 3), biases, strict=True)
        out = linear(*of(module.out_proj.weight, module.out_proj.bias), (2, 4, 8))
        return {name: linear(w, b, (8, 2, 4), (2, 4)) for name, w, b in parts} | {"out": out}

    def norm(module):
        scale, bias = of(module.weight, module.bias)
        return {"scale": scale} | ({} if bias is None else {"bias": bias})

    state = {
        "attention": attention(layer.self_attn),
        "attention_norm": norm(layer.norm1),
        "mlp_in": linear(*of(layer.linear1.weight, layer.linear1.bias)),
        "mlp_out": linear(*of(layer.linear2.weight, layer.linear2.bias)),
        "mlp_norm": norm(layer.norm2),
    }
    if hasattr(layer, "multihead_attn"):
        state["cross_attention"] = attention(layer.multihead_attn)
        state["cross_attention_norm"], state["mlp_norm"] = norm(layer.norm2), norm(layer.norm3)
    return state


@pytest.mark.parametrize(
    ("decoder", "norm_first", "activation", "use_bias"),
    [
        (False, False, "relu", True),
        (False, True, "gelu", False),
        (True, False, "gelu", True),
        (True, True, (jnp.tanh, torch.tanh), True),
    ],
)
def test_block(decoder, norm_first, activation, use_bias):
    ours, theirs = activation if isinstance(activation, tuple) else (activation, activation)
    kind = torch.nn.TransformerDecoderLayer if decoder else torch.nn.TransformerEncoderLayer
    layer = kind(8, 2, 12, 0.0, theirs, batch_first=True, norm_first=norm_first, bias=use_bias)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = torch.tensor(normal(*parameter.shape, seed=seed) / 2).double()
    kind = TransformerDecoderBlock if decoder else TransformerEncoderBlock
    block = kind(
        8, 2, 12, activation=ours, norm_first=norm_first, use_bias=use_bias, rngs=nnx.Rngs(0)
    )
    graph, state = nnx.split(block)
    nnx.replace_by_pure_dict(state, jax.tree.map(np.float32, converted(layer, lambda p: p)))

    inputs = (X, MEMORY) if decoder else (X,)
    tensors = [torch.tensor(x).double().requires_grad_() for x in inputs]
    if decoder:
        masks = {"memory_mask": ~PADDED[:, None, None, :3]}
        if norm_first:
            masks = {"memory_key_mask": ~PADDED[:, :3]}
        future = torch.tensor(np.tri(4) == 0)
        y = layer(*tensors, tgt_mask=future, memory_key_padding_mask=torch.tensor(PADDED[:, :3]))
    else:
        masks = {"key_mask": ~PADDED} if norm_first else {"mask": ~PADDED[:, None, None]}
        masks["bias"] = BIAS
        padding = torch.tensor(np.where(PADDED, -np.inf, 0))
        y = layer(*tensors, src_mask=torch.tensor(BIAS).double(), src_key_padding_mask=padding)
    y.backward(torch.tensor(G).double())

    def both(state, inputs):
        y, pullback = jax.vjp(lambda s, xs: nnx.merge(graph, s)(*xs, **masks), state, inputs)
        return y, *pullback(G)

    output, grads, input_grads = quick_jit(both)(state, inputs)
    assert_close(output, y.detach().numpy(), terms=12)
    assert_close(input_grads, [x.grad.numpy() for x in tensors], terms=12)
    got, want = nnx.to_pure_dict(grads), converted(layer, lambda p: p.grad)
    for each in (got, want):
        for name in each.keys() & {"attention", "cross_attention"}:
            join_key_bias(each[name])
    assert_close(got, want, terms=12)
