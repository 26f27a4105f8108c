"""Small models in Ferrax, each with the same loss in plain JAX, for a reference in float64.

A reference takes the model's parameters as nested dicts, and uses nothing of Ferrax.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from support import normal

import ferrax as fx
from ferrax import nn, ops


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and a batch.

    Attributes:
        build: Makes the model, given the dtype that it computes in.
        loss: A function of the model and the batch, which gives the loss and further results.
        reference: The same, of the parameters and the batch.
        longest_sum: The most terms in any sum of the step.
    """

    build: Callable
    batch: tuple
    loss: Callable
    reference: Callable
    longest_sum: int


def _coarse(x):
    """Rounded to 8 bits, so that neither half precision changes the numbers that go in."""
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)


def parameters(shapes):
    """Random values for abstract parameters. No bias is 0 and no scale is 1, to hide a fault."""
    leaves, structure = jax.tree.flatten_with_path(shapes)

    def draw(index, path, shape):
        x, name = normal(*shape, seed=index), jax.tree_util.keystr(path)
        if "exact" in name:
            return np.clip(np.round(x), -1, 1) / 4
        if "scale" in name or "bias" in name:
            return _coarse(("scale" in name) + x / 4)
        inputs = np.prod(shape[:-1]) if "conv" in name else shape[-1 if "embedding" in name else -2]
        return _coarse(x / np.sqrt(inputs))

    return structure.unflatten(draw(i, path, x.shape) for i, (path, x) in enumerate(leaves))


def _cross_entropy(logits, labels):
    each = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[..., None], -1)
    return -jnp.mean(each[..., 0], where=labels >= 0)


# A packed Llama

_LLAMA = fx.models.LlamaConfig(
    72, features=64, mlp_features=96, num_heads=4, num_kv_heads=2, num_layers=2
)
_LENGTHS = [(50, 1, 60, 17), (100, 28)]  # of the examples in each row


def _packed_batch():
    segments = np.stack([np.repeat(np.arange(len(row)), row) for row in _LENGTHS]).astype(np.int32)
    ids = np.random.default_rng(0).integers(_LLAMA.vocab_size, size=segments.shape, dtype=np.int32)
    is_last = segments != np.roll(segments, -1, 1)
    return ids, np.where(is_last, -100, np.roll(ids, -1, 1)), segments


def _llama_loss(model, ids, targets, segments):
    return model.loss(ids, targets, segment_ids=segments), model(ids, segment_ids=segments)


def _llama_reference(params, ids, targets, segments):
    size, groups = _LLAMA.head_size, _LLAMA.num_heads // _LLAMA.key_heads
    visible = jnp.tril(segments[:, :, None] == segments[:, None, :])
    positions = visible.sum(-1) - 1
    angles = positions[..., None, None] * _LLAMA.theta ** (-jnp.arange(0, size, 2) / size)

    def norm(x, layer):
        return x * layer["scale"] / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + _LLAMA.epsilon)

    def rotated(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, layer):
        attention, mlp, h = layer["self_attn"], layer["mlp"], norm(x, layer["input_layernorm"])
        q, k, v = (
            (h @ attention[f"{n}_proj"]["kernel"]).reshape(*ids.shape, -1, size) for n in "qkv"
        )
        scores = jnp.einsum("btnd,bsnd->bnts", rotated(q), rotated(k).repeat(groups, 2)) / size**0.5
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        mixed = jnp.einsum("bnts,bsnd->btnd", weights, v.repeat(groups, 2)).reshape(x.shape)
        x += mixed @ attention["o_proj"]["kernel"]
        h = norm(x, layer["post_attention_layernorm"])
        gated = jax.nn.silu(h @ mlp["gate_proj"]["kernel"]) * (h @ mlp["up_proj"]["kernel"])
        return x + gated @ mlp["down_proj"]["kernel"], None

    x, _ = jax.lax.scan(block, params["embed_tokens"]["embedding"][ids], params["layers"])
    logits = norm(x, params["norm"]) @ params["lm_head"]["embedding"].T
    return _cross_entropy(logits, targets), logits


# A convolutional network

_MOMENTUM, _EPSILON = 0.5, 1e-5


class _Cnn(nn.Module):
    """The first layer adds a few quarters, which is exact in any dtype. So rounding cannot move a
    value across the kinks of the ReLU and the maximum, and many values lie right on them."""

    def __init__(self, dtype):
        common = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        self.exact = nn.Conv(3, 8, (3, 3), **common)
        self.conv = nn.Conv(8, 16, (3, 3), strides=2, use_bias=False, **common)
        self.norm = nn.BatchNorm(16, momentum=_MOMENTUM, epsilon=_EPSILON, **common)
        self.head = nn.Linear(64, 5, **common)

    def __call__(self, x):
        x = ops.max_pool(ops.relu(self.exact(x)), (3, 3), (2, 2), "SAME")
        x = ops.avg_pool(ops.silu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def _cnn_loss(model, images, labels):
    logits = model(images)
    loss = fx.losses.cross_entropy(logits.astype(jnp.float32), labels)
    return loss, (logits, model.norm.mean[...], model.norm.var[...])


def _cnn_reference(params, images, labels):
    def conv(x, layer, stride):
        axes = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, layer["kernel"], (stride, stride), "SAME", dimension_numbers=axes
        )

    x = jax.nn.relu(conv(images, params["exact"], 1) + params["exact"]["bias"])
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    x = conv(x, params["conv"], 2)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    x = (x - mean) / jnp.sqrt(variance + _EPSILON) * params["norm"]["scale"]
    x = jax.nn.silu(x + params["norm"]["bias"]).reshape(len(x), 2, 2, 2, 2, -1).mean((2, 4))
    logits = x.reshape(len(x), -1) @ params["head"]["kernel"] + params["head"]["bias"]
    running = (1 - _MOMENTUM) * mean, _MOMENTUM + (1 - _MOMENTUM) * variance
    return _cross_entropy(logits, labels), (logits, *running)


# An LSTM, on rows of several lengths


class _Recurrent(nn.Module):
    def __init__(self, dtype):
        common = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        self.lstm, self.head = nn.LSTM(24, 32, **common), nn.Linear(32, 8, **common)


def _lstm_loss(model, x, lengths, labels):
    _, (c, h) = model.lstm(x, seq_lengths=lengths)
    return fx.losses.cross_entropy(model.head(h).astype(jnp.float32), labels), (c, h)


def _lstm_reference(params, x, lengths, labels):
    inputs, hidden = params["lstm"]["dense_i"], params["lstm"]["dense_h"]

    def step(state, time):
        c, h = state
        sums = x[:, time] @ inputs["kernel"] + h @ hidden["kernel"] + hidden["bias"]
        i, f, n, o = jnp.split(sums, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(n)
        new = c, jax.nn.sigmoid(o) * jnp.tanh(c)
        return jax.tree.map(lambda a, b: jnp.where(time < lengths[:, None], a, b), new, state), None

    zeros = jnp.zeros((len(x), len(hidden["kernel"])))
    (c, h), _ = jax.lax.scan(step, (zeros, zeros), jnp.arange(x.shape[1]))
    return _cross_entropy(h @ params["head"]["kernel"] + params["head"]["bias"], labels), (c, h)


_ROWS = np.arange(8, dtype=np.int32)
WORKLOADS = {
    "llama": Workload(
        lambda dtype: fx.models.Llama(_LLAMA, dtype=dtype, rngs=nnx.Rngs(0)),
        _packed_batch(),
        _llama_loss,
        _llama_reference,
        longest_sum=2 * 128,
    ),
    "cnn": Workload(
        _Cnn,
        (np.clip(np.round(normal(8, 16, 16, 3)), -2, 2), _ROWS % 5),
        _cnn_loss,
        _cnn_reference,
        longest_sum=8 * 16 * 16,
    ),
    "lstm": Workload(
        _Recurrent,
        (_coarse(normal(8, 7, 24)), 7 - _ROWS % 7, _ROWS),
        _lstm_loss,
        _lstm_reference,
        longest_sum=4 * 32,
    ),
}
