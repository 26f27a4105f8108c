"""Four models, each written once for both Ferrax and Flax NNX, as their users would write them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ferrax as fx
from ferrax import nn, ops

VOCABULARY, WIDTH, HEADS, BLOCKS, TOKENS = 8192, 256, 4, 4, 256


def mlp(library: Any, rngs: nnx.Rngs) -> nnx.Module:
    relu = ops.relu if library is nn else nnx.relu
    a, b, c = (library.Linear(*shape, rngs=rngs) for shape in [(784, 256), (256, 128), (128, 10)])
    return library.Sequential(a, relu, b, relu, c)


def cnn(library: Any, rngs: nnx.Rngs) -> nnx.Module:
    functions = ops if library is nn else nnx

    def stage(before: int, after: int) -> list[Any]:
        return [
            library.Conv(before, after, (3, 3), rngs=rngs),
            library.BatchNorm(after, rngs=rngs),
            functions.relu,
            lambda x: functions.max_pool(x, (2, 2), (2, 2)),
        ]

    return library.Sequential(
        *stage(1, 32),
        *stage(32, 64),
        lambda x: x.reshape(len(x), -1),
        library.Linear(3136, 128, rngs=rngs),
        functions.relu,
        library.Linear(128, 10, rngs=rngs),
    )


class LSTM(nnx.Module):
    def __init__(self, library: Any, rngs: nnx.Rngs) -> None:
        if library is nn:
            self.rnn: Any = nn.LSTM(64, 256, rngs=rngs)
        else:
            self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(64, 256, rngs=rngs))
        self.top = library.Linear(256, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        outputs = self.rnn(x)[0] if isinstance(self.rnn, nn.LSTM) else self.rnn(x)
        return self.top(outputs[:, -1])


class FlaxBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.mlp_in = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        mask = jnp.tri(x.shape[1], dtype=bool)[None, None]
        x += self.dropout(self.attention(self.attention_norm(x), mask=mask))
        hidden = nnx.gelu(self.mlp_in(self.mlp_norm(x)), approximate=False)
        return x + self.dropout(self.mlp_out(hidden))


class GPT(nnx.Module):
    """Dropout is on the two residual branches of each block."""

    def __init__(self, library: Any, rngs: nnx.Rngs, blocks: int = BLOCKS) -> None:
        def block() -> nnx.Module:
            if library is nnx:
                return FlaxBlock(rngs)
            return nn.TransformerEncoderBlock(
                WIDTH,
                HEADS,
                is_causal=True,
                dropout_rate=0.1,
                attention_dropout_rate=0.0,
                hidden_dropout_rate=0.0,
                rngs=rngs,
            )

        self.embed = library.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((1, TOKENS, WIDTH)))
        self.blocks = library.Sequential(*(block() for _ in range(blocks)))
        self.norm = library.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.top = library.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.top(self.norm(self.blocks(self.embed(ids) + self.positions[...])))


@dataclasses.dataclass(frozen=True)
class Workload:
    build: Callable[[Any, nnx.Rngs], nnx.Module]
    shape: tuple[int, ...]

    def model(self, library: Any) -> nnx.Module:
        return self.build(library, nnx.Rngs(0))

    def batch(self, times: int = 1) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (times * self.shape[0], *self.shape[1:])
        if self.build is GPT:
            return tuple(rng.integers(0, VOCABULARY, (2, *shape), np.int32))
        return rng.normal(size=shape).astype(np.float32), rng.integers(0, 10, shape[0], np.int32)


WORKLOADS = {
    "mlp": Workload(mlp, (128, 784)),
    "cnn": Workload(cnn, (128, 28, 28, 1)),
    "lstm": Workload(LSTM, (64, 100, 64)),
    "gpt": Workload(GPT, (8, TOKENS)),
}


def with_optimizer(model: nnx.Module) -> tuple[Any, Any]:
    return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


def ferrax_gradient(model: Any, x: Any, y: Any) -> Any:
    return fx.value_and_grad(lambda m: fx.losses.cross_entropy(m(x), y))(model)


def flax_gradient(model: Any, x: Any, y: Any, library: Any = nnx) -> Any:
    def loss(model: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    return library.value_and_grad(loss)(model)


def step_with(gradient: Callable[..., Any]) -> Callable[..., Any]:
    def step(model: Any, optimizer: Any, x: Any, y: Any) -> Any:
        loss, grads = gradient(model, x, y)
        optimizer.update(model, grads)
        return loss

    return step
