"""What the sublayers of a block share: their norms, projections and recomputation."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from ferrax import nn, ops
from ferrax.rules.arrays import widen

Norm = Callable[[Array], Array]


class _ZeroCenteredRMSNorm(nn.RMSNorm):
    """Multiplies by 1 + scale. Half precision would round most of the scale out of that sum."""

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        assert self.scale is not None
        x, _ = self.promote_dtype((x, scale := self.scale[...]), dtype=self.dtype)
        return ops.rms_norm(x, 1 + widen(scale), epsilon=self.epsilon).astype(x.dtype)


def rms_norm(features: int, epsilon: float, zero_centered: bool, **common: Any) -> nn.RMSNorm:
    if zero_centered:
        common["scale_init"] = nnx.initializers.zeros
    kind = _ZeroCenteredRMSNorm if zero_centered else nn.RMSNorm
    return kind(features, epsilon=epsilon, **common)


def linear(inputs: int, outputs: int, use_bias: bool = False, **common: Any) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, use_bias=use_bias, **common)
    layer._is_scanned = True
    return layer


def recomputed(fn: Callable[..., Any], *inputs: Array) -> Any:
    """`fn(*inputs)`, for a norm or an activation and the projections that read its output.

    The backward pass computes that output again, and not the projections, whose results it does
    not need. This saves a third of a block's activations.
    """
    return jax.checkpoint(fn, prevent_cse=False)(*inputs)  # type: ignore[arg-type]


def projected(norm: Norm, x: Array, *layers: nn.Linear) -> list[Array]:
    def project(x: Array) -> list[Array]:
        x = norm(x)
        return [layer(x) for layer in layers]

    return recomputed(project, x)
