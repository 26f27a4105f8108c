"""What the transformers share: building a repeated block, running it, and recomputing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax import nn

Block = TypeVar("Block", bound=nnx.Module)
Carry = TypeVar("Carry")


def dropout(rate: float, rngs: nnx.Rngs) -> nn.Dropout:
    """Dropout that holds a random stream only if it needs one."""
    return nn.Dropout(rate, rngs=rngs if rate else None)


def embedded(table: nn.Embed, ids: Array, pad: int | None) -> Array:
    """`table(ids)`, with no gradient for the row `pad`, as with PyTorch's `padding_idx`."""
    x = table(ids)
    return x if pad is None else jnp.where((ids == pad)[..., None], jax.lax.stop_gradient(x), x)


def encoder(config: Any, **options: Any) -> nnx.List[nn.TransformerEncoderBlock]:
    """The blocks of a `BertConfig` or a `ViTConfig`."""
    return nnx.List(
        nn.TransformerEncoderBlock(
            config.features,
            config.num_heads,
            config.mlp_features,
            activation=config.activation,
            epsilon=config.epsilon,
            dropout_rate=config.dropout,
            attention_dropout_rate=config.attention_dropout,
            hidden_dropout_rate=0.0,
            **options,
        )
        for _ in range(config.num_layers)
    )


def stacked(make: Callable[[nnx.Rngs], Block], count: int, rngs: nnx.Rngs) -> Block:
    """One block that stands for `count` of them: each of its variables has that leading axis."""
    return jax.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def scan(
    blocks: Block, step: Callable[[Block, Carry, Array], Carry], carry: Carry, remat: bool = False
) -> Carry:
    """`carry = step(block, carry, index)` for each of the stacked blocks, compiled once."""
    graph, state = nnx.split(blocks)

    def body(carry: Carry, layer: tuple[nnx.State, Array]) -> tuple[Carry, nnx.State]:
        block = nnx.merge(graph, layer[0], copy=True)
        return step(block, carry, layer[1]), nnx.state(block, nnx.RngCount)

    indices = jnp.arange(len(jax.tree.leaves(state)[0]))
    # The loop already keeps XLA from merging the recomputation with the forward pass.
    run: Any = jax.checkpoint(body, prevent_cse=False) if remat else body
    carry, counts = jax.lax.scan(run, carry, (state, indices))
    nnx.update(blocks, counts)
    return carry


def chain(blocks: Any, x: Array, remat: bool, **options: Any) -> Array:
    """`x = block(x, **options)` for each of a list of blocks."""

    def call(block: Any, x: Array) -> Array:
        return block(x, **options)

    for block in blocks:
        x = nnx.remat(call)(block, x) if remat else call(block, x)
    return x
