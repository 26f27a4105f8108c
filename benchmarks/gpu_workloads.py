"""Four models of a size for a GPU, in Ferrax and in Flax NNX, with float32 parameters.

`library` is `ferrax.nn` or `flax.nnx`. Flax gets cuDNN's attention.
"""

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


class FlaxAttention(nnx.Module):
    """Causal self-attention through `jax.nn.dot_product_attention`."""

    def __init__(
        self, width: int, heads: int, key_heads: int, kernel: Any, rope: bool, **common: Any
    ) -> None:
        self.kernel, self.rope, size = kernel, rope, width // heads
        self.query = nnx.LinearGeneral(width, (heads, size), **common)
        self.key = nnx.LinearGeneral(width, (key_heads, size), **common)
        self.value = nnx.LinearGeneral(width, (key_heads, size), **common)
        self.out = nnx.LinearGeneral((heads, size), width, axis=(-2, -1), **common)

    def __call__(self, x: jax.Array, is_causal: bool) -> jax.Array:
        q, k, v = self.query(x), self.key(x), self.value(x)
        if self.rope:
            q, k = _rotated(q), _rotated(k)
        if self.kernel is None:
            k, v = (jnp.repeat(a, q.shape[2] // k.shape[2], 2) for a in (k, v))
            mask = jnp.tri(x.shape[1], dtype=bool)[None, None] if is_causal else None
            return self.out(nnx.dot_product_attention(q, k, v, mask=mask, dtype=q.dtype))
        odd = x.shape[1] % 2  # which cuDNN refuses
        q, k, v = (jnp.pad(a, [(0, 0), (0, odd), (0, 0), (0, 0)]) for a in (q, k, v))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=self.kernel)
        return self.out(y[:, : x.shape[1]])


def _rotated(x: jax.Array) -> jax.Array:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(length), 1e4 ** (-jnp.arange(half) / half))[None, :, None]
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class FlaxGPTBlock(nnx.Module):
    def __init__(self, width: int, heads: int, attention: Any, **common: Any) -> None:
        self.attention = FlaxAttention(width, heads, heads, attention, False, **common)
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, **common)
        self.mlp_in = nnx.Linear(width, 4 * width, **common)
        self.mlp_out = nnx.Linear(4 * width, width, **common)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), is_causal=True)
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))


class FlaxGPT(nnx.Module):
    def __init__(
        self,
        vocabulary: int,
        length: int,
        width: int,
        heads: int,
        depth: int,
        attention: Any,
        **common: Any,
    ) -> None:
        self.tokens = nnx.Embed(vocabulary, width, **common)
        self.positions = nnx.Embed(length, width, **common)
        self.blocks = nnx.List(
            FlaxGPTBlock(width, heads, attention, **common) for _ in range(depth)
        )
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, **common)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1])[None])
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def gpt2(
    library: Any,
    attention: Any,
    *,
    length: int,
    vocabulary: int,
    width: int,
    heads: int,
    depth: int,
    **common: Any,
) -> nnx.Module:
    if library is nnx:
        return FlaxGPT(vocabulary, length, width, heads, depth, attention, **common)
    return fx.models.GPT(
        vocabulary,
        context_length=length,
        features=width,
        num_heads=heads,
        num_layers=depth,
        **common,
    )


class LlamaBlock(nnx.Module):
    def __init__(
        self,
        library: Any,
        attention: Any,
        width: int,
        heads: int,
        key_heads: int,
        hidden: int,
        **common: Any,
    ) -> None:
        plain = {**common, "use_bias": False}
        if library is nn:
            self.attention: Any = nn.MultiHeadAttention(
                heads, width, num_kv_heads=key_heads, rope=nn.RoPE(), **plain
            )
        else:
            self.attention = FlaxAttention(width, heads, key_heads, attention, True, **plain)
        self.silu = ops.silu if library is nn else nnx.silu
        self.attention_norm, self.mlp_norm = (library.RMSNorm(width, **common) for _ in range(2))
        self.gate, self.up = (library.Linear(width, hidden, **plain) for _ in range(2))
        self.down = library.Linear(hidden, width, **plain)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), is_causal=True)
        h = self.mlp_norm(x)
        return x + self.down(self.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(
        self,
        library: Any,
        attention: Any,
        *,
        length: int,
        vocabulary: int,
        width: int,
        heads: int,
        key_heads: int,
        hidden: int,
        depth: int,
        **common: Any,
    ) -> None:
        self.tokens = library.Embed(vocabulary, width, **common)
        sizes = width, heads, key_heads, hidden
        self.blocks = nnx.List(
            LlamaBlock(library, attention, *sizes, **common) for _ in range(depth)
        )
        self.norm = library.RMSNorm(width, **common)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


class FlaxConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, **common: Any) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, **common
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class FlaxResidual(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, bottleneck: bool, **common: Any
    ) -> None:
        narrow = outputs // 4
        plan = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1, 1)]
        plan = plan if bottleneck else [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        self.branch = nnx.List(FlaxConvNorm(*step, **common) for step in plan)
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = FlaxConvNorm(inputs, outputs, 1, stride, **common) if reshapes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.branch[0](x)
        for layer in self.branch[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class FlaxResNet(nnx.Module):
    def __init__(self, depth: int, classes: int, **common: Any) -> None:
        counts, bottleneck = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth], depth == 50
        self.stem, self.stages, inputs = FlaxConvNorm(3, 64, 7, 2, **common), nnx.List(), 64
        for stage, count in enumerate(counts):
            outputs, blocks = (256 if bottleneck else 64) * 2**stage, []
            for i in range(count):
                stride = 2 if stage and not i else 1
                blocks.append(FlaxResidual(inputs, outputs, stride, bottleneck, **common))
                inputs = outputs
            self.stages.append(nnx.Sequential(*blocks))
        self.head = nnx.Linear(inputs, classes, **common)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            x = stage(x)
        return self.head(x.mean((1, 2)))


def resnet(library: Any, attention: Any, *, side: int, depth: int, **common: Any) -> nnx.Module:
    return (fx.models.ResNet if library is nn else FlaxResNet)(depth, 1000, **common)


class LSTM(nnx.Module):
    def __init__(
        self, library: Any, attention: Any, *, length: int, inputs: int, hidden: int, **common: Any
    ) -> None:
        if library is nn:
            self.rnn: Any = nn.LSTM(inputs, hidden, **common)
        else:
            self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(inputs, hidden, **common))
        self.top = library.Linear(hidden, 10, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        outputs = self.rnn(x)[0] if isinstance(self.rnn, nn.LSTM) else self.rnn(x)
        return self.top(outputs[:, -1])


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, by the keyword arguments `sizes` of `build`, and a batch for it."""

    build: Callable[..., nnx.Module]
    examples: int
    sizes: dict[str, int]
    dtype: Any = jnp.bfloat16
    attention: str | None = "cudnn"  # Flax's; with `None` it is `nnx.dot_product_attention`

    def but(self, examples: int | None = None, dtype: Any = None, **sizes: int) -> "Workload":
        changes = {"examples": examples or self.examples, "dtype": dtype or self.dtype}
        return dataclasses.replace(self, sizes=self.sizes | sizes, **changes)

    def without_cudnn(self) -> "Workload":
        return dataclasses.replace(self, attention=None)

    def model(self, library: Any) -> nnx.Module:
        common = {"dtype": self.dtype, "rngs": nnx.Rngs(0)}
        return self.build(library, self.attention, **self.sizes, **common)

    def batch_types(self) -> list[jax.ShapeDtypeStruct]:
        array, n, sizes = jax.ShapeDtypeStruct, self.examples, self.sizes
        if "vocabulary" in sizes:
            return [array((n, sizes["length"]), np.int32)] * 2
        shape = (
            (sizes["side"], sizes["side"], 3)
            if "side" in sizes
            else (sizes["length"], sizes["inputs"])
        )
        return [array((n, *shape), np.float32), array((n,), np.int32)]

    def batch(self) -> tuple[np.ndarray, ...]:
        rng, classes = np.random.default_rng(0), self.sizes.get("vocabulary", 10)
        return tuple(
            rng.integers(0, classes, like.shape, np.int32)
            if like.dtype == np.int32
            else rng.standard_normal(like.shape, np.float32)
            for like in self.batch_types()
        )


WORKLOADS = {
    "gpt2": Workload(
        gpt2, 8, {"length": 1024, "vocabulary": 50257, "width": 768, "heads": 12, "depth": 12}
    ),
    "llama": Workload(
        Llama,
        2,
        {"length": 4096, "vocabulary": 49152, "width": 1024, "heads": 16, "key_heads": 4}
        | {"hidden": 2816, "depth": 8},
    ),
    "resnet50": Workload(resnet, 128, {"side": 224, "depth": 50}),
    "lstm": Workload(LSTM, 128, {"length": 256, "inputs": 512, "hidden": 1024}),
}
SMALL = {
    "gpt2": WORKLOADS["gpt2"].but(2, length=7, vocabulary=33, width=16, heads=2, depth=1),
    "llama": WORKLOADS["llama"].but(
        2, length=7, vocabulary=33, width=32, heads=4, key_heads=2, hidden=24, depth=1
    ),
    "resnet50": WORKLOADS["resnet50"].but(4, side=64),
    "lstm": WORKLOADS["lstm"].but(2, length=5, inputs=3, hidden=4),
}
SMALL = {name: workload.without_cudnn() for name, workload in SMALL.items()}


def ferrax_gradient(model: Any, x: Any, y: Any) -> Any:
    return fx.value_and_grad(lambda m: fx.losses.cross_entropy(m(x).astype(jnp.float32), y))(model)


def flax_gradient(model: Any, x: Any, y: Any, library: Any = nnx) -> Any:
    def loss(model: Any) -> Any:
        logits = model(x).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return library.value_and_grad(loss)(model)
