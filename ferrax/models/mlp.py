"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax import nn, ops


class MLP(nn.Module):
    """Linear layers with an activation between them: `(..., in_features)` to `(..., out_features)`.

    >>> import jax.numpy as jnp
    >>> MLP(784, [256, 128], 10, rngs=nnx.Rngs(0))(jnp.ones((5, 784))).shape
    (5, 10)

    Args:
        hidden_features: The width of each hidden layer, or of a single one.
        dropout: The dropout rate after each activation, in training.
        dtype: The dtype to compute in. The parameters are float32.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        out_features: int,
        *,
        activation: Callable[[Array], Array] = ops.relu,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        hidden = hidden_features if isinstance(hidden_features, Sequence) else [hidden_features]
        pairs = itertools.pairwise([in_features, *hidden, out_features])
        self.layers = nnx.List([nn.Linear(a, b, dtype=dtype, rngs=rngs) for a, b in pairs])
        self.activation = activation
        self.dropout = nn.Dropout(dropout, rngs=rngs) if dropout else None

    def __call__(self, x: Array) -> Array:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
            x = x if self.dropout is None else self.dropout(x)
        return last(x)
