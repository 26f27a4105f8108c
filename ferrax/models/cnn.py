"""A small convolutional classifier."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax import nn, ops
from ferrax.models.mlp import MLP


class CNN(nn.Module):
    """Stages of 3x3 convolution, batch norm, 2x2 max pooling and ReLU, and then an MLP.

    >>> CNN((28, 28, 1), 10, rngs=nnx.Rngs(0))(jnp.ones((5, 28, 28, 1))).shape
    (5, 10)

    Args:
        image_shape: `(height, width, channels)`. Each stage halves the first two, rounding up.
        channels: The number of output channels of each stage.
        hidden_features: The hidden layers of the MLP.
        dropout: The dropout rate in the MLP, in training.
        dtype: The dtype to compute in. The parameters are float32.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        out_features: int,
        *,
        channels: Sequence[int] = (32, 64),
        hidden_features: int | Sequence[int] = 128,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(image_shape, Sequence) or len(image_shape) != 3:
            raise ValueError(
                f"image_shape must be (height, width, channels), not {image_shape!r}. "
                "A gray image has 1 channel."
            )
        self.image_shape = tuple(image_shape)
        height, width, *widths = *image_shape, *channels
        stages = []
        for a, b in itertools.pairwise(widths):
            # Batch norm would cancel a bias. Its low momentum suits runs of a few hundred steps.
            conv = nn.Conv(a, b, (3, 3), use_bias=False, dtype=dtype, rngs=rngs)
            norm = nn.BatchNorm(b, momentum=0.9, dtype=dtype, rngs=rngs)
            # ReLU commutes with max pooling, and after it has a quarter as many elements.
            stages.append(nn.Sequential(conv, norm, nn.MaxPool((2, 2), (2, 2), "SAME"), ops.relu))
            height, width = -(-height // 2), -(-width // 2)
        self.stages = nn.Sequential(*stages)
        self.features = height * width * widths[-1]
        self.head = MLP(
            self.features, hidden_features, out_features, dropout=dropout, dtype=dtype, rngs=rngs
        )

    def __call__(self, images: Array) -> Array:
        if jnp.shape(images)[-3:] != self.image_shape:
            raise ValueError(
                f"CNN expects images of shape (batch, {', '.join(map(str, self.image_shape))}), "
                f"channels last, but got {jnp.shape(images)}. Use jnp.moveaxis(x, 1, -1) if the "
                "channels come first, or x[..., None] if there is no axis for them."
            )
        x = self.stages(images) if len(self.stages.layers) else images
        return self.head(x.reshape(*x.shape[:-3], self.features))
