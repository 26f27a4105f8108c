"""Each heavy layer, forward plus backward, against its Flax twin, at a range of shapes.

Arguments choose the rows whose names contain them.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from harness import hardware, markdown, take_turns

from ferrax import losses, nn, ops

# A name, the input's shape, and how to make the layer from `ferrax.nn` or `flax.nnx`.
Case = tuple[str, tuple[int, ...], Callable[[Any], Any]]


def layer(name: str, *args: Any, **options: Any) -> Callable[[Any], Any]:
    return lambda library: getattr(library, name)(*args, **options, rngs=nnx.Rngs(0))


def function(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any) -> Any:
    return lambda library: nnx.Sequential(lambda x: (ours if library is nn else theirs)(x, *args))


def recurrence(name: str, cell: Any, inputs: int, hidden: int) -> Callable[[Any], Any]:
    def make(library: Any) -> Any:
        if library is nnx:
            return nnx.RNN(cell(inputs, hidden, rngs=nnx.Rngs(0)))
        return nnx.Sequential(layer(name, inputs, hidden)(nn), lambda outputs, state: outputs)

    return make


def attention(heads: int, width: int, causal: bool) -> Callable[[Any], Any]:
    class Attend(nnx.Module):
        def __init__(self, library: Any) -> None:
            self.inner = layer("MultiHeadAttention", heads, width, decode=False)(library)

        def __call__(self, x: jax.Array) -> jax.Array:
            if isinstance(self.inner, nn.MultiHeadAttention):
                return self.inner(x, is_causal=causal)
            return self.inner(
                x, mask=jnp.tri(x.shape[1], dtype=bool)[None, None] if causal else None
            )

    return Attend


def cases() -> Iterator[Case]:
    for shape, out in [((128, 784), 256), ((8, 256, 256), 1024), ((37, 51, 333), 77)]:
        yield f"Linear to {out}", shape, layer("Linear", shape[-1], out)
    for shape, out, size, step in [
        ((128, 28, 28, 1), 32, 3, 1),
        ((128, 14, 14, 32), 64, 3, 1),
        ((32, 33, 31, 3), 24, 5, 1),
        ((8, 56, 56, 64), 64, 3, 1),
        ((16, 7, 7, 256), 256, 3, 1),
        ((32, 15, 15, 48), 40, 3, 1),
        ((32, 32, 32, 16), 32, 3, 2),
        ((16, 28, 28, 64), 128, 3, 2),
        ((4, 128, 128, 3), 64, 7, 2),
        ((16, 28, 28, 128), 64, 1, 1),
        ((8, 128, 128, 3), 192, 16, 16),
    ]:
        make = layer("Conv", shape[-1], out, (size, size), step)
        yield f"Conv {size}x{size} to {out}, stride {step}", shape, make
    yield "Conv depthwise", (16, 28, 28, 96), layer("Conv", 96, 96, (3, 3), feature_group_count=96)
    yield "ConvTranspose to 16", (32, 14, 14, 32), layer("ConvTranspose", 32, 16, (4, 4), 2)
    for shape, size, step in [
        ((128, 28, 28, 32), 2, 2),
        ((8, 57, 57, 64), 3, 2),
        ((16, 31, 31, 24), 3, 1),
    ]:
        for name in ("max_pool", "avg_pool"):
            make = function(getattr(ops, name), getattr(nnx, name), (size, size), (step, step))
            yield f"{name} {size}x{size}, stride {step}", shape, make
    for shape in [(128, 28, 28, 32), (17, 13, 13, 100), (512, 1024)]:
        yield "BatchNorm", shape, layer("BatchNorm", shape[-1])
    for shape in [(8, 256, 256), (4, 333, 777)]:
        yield "LayerNorm", shape, layer("LayerNorm", shape[-1])
        yield "RMSNorm", shape, layer("RMSNorm", shape[-1])
    yield "GroupNorm", (16, 28, 28, 64), layer("GroupNorm", 64, 8)
    yield "Dropout", (8, 256, 256), layer("Dropout", 0.1)
    exact = (functools.partial(f, approximate=False) for f in (ops.gelu, nnx.gelu))
    yield "gelu, exact", (8, 256, 1024), function(*exact)
    for shape, hidden in [((64, 100, 64), 256), ((7, 500, 33), 50), ((16, 64, 512), 512)]:
        make = recurrence("LSTM", nnx.OptimizedLSTMCell, shape[-1], hidden)
        yield f"LSTM to {hidden}", shape, make
    yield "GRU to 256", (64, 100, 64), recurrence("GRU", nnx.GRUCell, 64, 256)
    for shape, heads, causal in [
        ((8, 256, 256), 4, True),
        ((8, 256, 256), 4, False),
        ((16, 128, 256), 8, False),
        ((8, 197, 192), 3, False),
        ((32, 50, 64), 4, True),
        ((1, 2048, 256), 4, True),
    ]:
        yield (
            f"Attention, {heads} heads{', causal' * causal}",
            shape,
            attention(heads, shape[-1], causal),
        )
    for rows, classes in [(2048, 8192), (4096, 1000)]:
        pair = losses.cross_entropy, optax.softmax_cross_entropy_with_integer_labels
        make = function(
            lambda x, y, f=pair[0]: f(x, y, reduction="none"), pair[1], np.arange(rows) % classes
        )
        yield "cross_entropy", (rows, classes), make
    ours = functools.partial(losses.cross_entropy, reduction="none")
    soft = np.random.default_rng(0).dirichlet(np.ones(1000), 512).astype(np.float32)
    make = function(ours, optax.softmax_cross_entropy, soft)
    yield "cross_entropy, soft labels", soft.shape, make
    confident = [lambda x, y, f=f: f(5 * x, y) for f in (ours, optax.softmax_cross_entropy)]
    yield "cross_entropy, soft labels, confident rows", soft.shape, function(*confident, soft)


def both_passes(module: Any, x: jax.Array) -> Callable[[], Any]:
    """The output, and the gradients of the parameters and the input for a dense cotangent."""
    graphdef, params, rest = nnx.split(module, nnx.Param, ...)

    def forward(params: Any, x: jax.Array, rest: Any) -> jax.Array:
        return nnx.merge(graphdef, params, rest, copy=True)(x)

    @jax.jit
    def run(params: Any, rest: Any, x: jax.Array, g: jax.Array) -> Any:
        y, pullback = jax.vjp(functools.partial(forward, rest=rest), params, x)
        return y, pullback(g)

    g = jax.random.normal(jax.random.key(1), jax.eval_shape(forward, params, x, rest).shape)
    return functools.partial(run, *jax.tree.map(jnp.asarray, (params, rest)), x, g)


def measure(name: str, shape: tuple[int, ...], make: Callable[[Any], Any]) -> list[str]:
    x = jax.random.normal(jax.random.key(0), shape)
    calls = {"ours": both_passes(make(nn), x), "theirs": both_passes(make(nnx), x)}
    ours, theirs = (timing.median for timing in take_turns(calls, 40).values())
    return [name, "x".join(map(str, shape)), f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    chosen = [case for case in cases() if any(word in case[0] for word in sys.argv[1:] or [""])]
    header = ["Layer", "Input", "Ferrax, ms", "Speed against Flax"]
    print(hardware(), markdown(header, [measure(*case) for case in chosen]), sep="\n")
