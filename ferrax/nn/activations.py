"""Activations as layers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax import ops
from ferrax.nn.module import Module
from ferrax.rules.arrays import is_float


class BinaryStep(Module):
    """`ops.binary_step` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.binary_step(x)


class Sigmoid(Module):
    """`ops.sigmoid` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.sigmoid(x)


class Tanh(Module):
    """`ops.tanh` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.tanh(x)


class ReLU(Module):
    """`ops.relu` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.relu(x)


class Swish(Module):
    """`ops.swish` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.swish(x)


SiLU = Swish


class Softplus(Module):
    """`ops.softplus` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.softplus(x)


class LogSigmoid(Module):
    """`ops.log_sigmoid` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.log_sigmoid(x)


class Mish(Module):
    """`ops.mish` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.mish(x)


class SELU(Module):
    """`ops.selu` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.selu(x)


class ReLU6(Module):
    """`ops.relu6` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.relu6(x)


class HardSigmoid(Module):
    """`ops.hard_sigmoid` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.hard_sigmoid(x)


class HardSwish(Module):
    """`ops.hard_swish` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.hard_swish(x)


class HardTanh(Module):
    """`ops.hard_tanh` as a layer."""

    def __call__(self, x: Array) -> Array:
        return ops.hard_tanh(x)


class GELU(Module):
    """`ops.gelu` as a layer."""

    def __init__(self, approximate: bool = True) -> None:
        self.approximate = approximate

    def __call__(self, x: Array) -> Array:
        return ops.gelu(x, self.approximate)


class CELU(Module):
    """`ops.celu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __call__(self, x: Array) -> Array:
        return ops.celu(x, self.alpha)


class GLU(Module):
    """`ops.glu` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def __call__(self, x: Array) -> Array:
        return ops.glu(x, self.axis)


class LeakyReLU(Module):
    """`ops.leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.1) -> None:
        self.negative_slope = negative_slope

    def __call__(self, x: Array) -> Array:
        return ops.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`ops.elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __call__(self, x: Array) -> Array:
        return ops.elu(x, self.alpha)


class Softmax(Module):
    """`ops.softmax` as a layer."""

    def __init__(self, axis: int | Sequence[int] | None = -1) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: Array, *, where: Array | None = None) -> Array:
        return ops.softmax(x, self.axis, where)


class LogSoftmax(Module):
    """`ops.log_softmax` as a layer."""

    def __init__(self, axis: int | Sequence[int] | None = -1) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: Array, *, where: Array | None = None) -> Array:
        return ops.log_softmax(x, self.axis, where)


class PReLU(Module, nnx.PReLU):
    """`ops.prelu` with the learned slope `negative_slope`: the twin of `nnx.PReLU`.

    An array for `negative_slope_init` gives each channel its own slope. At 0 the input's gradient
    has that slope, where NNX's has 1.
    """

    @functools.wraps(nnx.PReLU.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(slope := args[0], int) and slope > 0:
            raise TypeError(
                f"PReLU's first argument is the initial slope, and {slope} looks like PyTorch's "
                f"num_parameters. For a slope a channel, pass jnp.full({slope}, 0.25). For one "
                "slope, pass a float."
            )
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: Array) -> Array:
        slope = self.negative_slope[...]
        if self.dtype is not None:
            inputs, slope = self.promote_dtype((inputs, slope), dtype=self.dtype)
        y = ops.prelu(inputs, slope)
        # Rounding after the op, not the slope before it, keeps the slope's gradient in float32.
        return y.astype(jnp.result_type(inputs)) if is_float(inputs) else y
