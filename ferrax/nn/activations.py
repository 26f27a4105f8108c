"""Activations as layers. Each calls the op of the same name, which has its gradient rule."""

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
    """y = 1 if x >= 0, else 0, for `x` of any shape.

    >>> print(BinaryStep()(jnp.array([-1.0, 0.0, 2.0])))
    [0. 1. 1.]
    """

    def __call__(self, x: Array) -> Array:
        return ops.binary_step(x)


class Sigmoid(Module):
    """y = 1 / (1 + exp(-x)), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(Sigmoid()(jnp.array([-1.0, 0.0, 2.0])))
    [0.269 0.5   0.881]
    """

    def __call__(self, x: Array) -> Array:
        return ops.sigmoid(x)


class Tanh(Module):
    """y = tanh(x), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(Tanh()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.762  0.     0.964]
    """

    def __call__(self, x: Array) -> Array:
        return ops.tanh(x)


class ReLU(Module):
    """y = max(x, 0), for `x` of any shape.

    >>> print(ReLU()(jnp.array([-1.0, 0.0, 2.0])))
    [0. 0. 2.]
    """

    def __call__(self, x: Array) -> Array:
        return ops.relu(x)


class Swish(Module):
    """y = x * sigmoid(x), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(Swish()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.269  0.     1.762]
    """

    def __call__(self, x: Array) -> Array:
        return ops.swish(x)


SiLU = Swish


class Softplus(Module):
    """y = log(1 + exp(x)), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(Softplus()(jnp.array([-1.0, 0.0, 2.0])))
    [0.313 0.693 2.127]
    """

    def __call__(self, x: Array) -> Array:
        return ops.softplus(x)


class LogSigmoid(Module):
    """y = -log(1 + exp(-x)), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(LogSigmoid()(jnp.array([-1.0, 0.0, 2.0])))
    [-1.313 -0.693 -0.127]
    """

    def __call__(self, x: Array) -> Array:
        return ops.log_sigmoid(x)


class Mish(Module):
    """y = x * tanh(softplus(x)), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(Mish()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.303  0.     1.944]
    """

    def __call__(self, x: Array) -> Array:
        return ops.mish(x)


class SELU(Module):
    """y = 1.0507 * (x if x > 0, else 1.6733 * (exp(x) - 1)), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(SELU()(jnp.array([-1.0, 0.0, 2.0])))
    [-1.111  0.     2.101]
    """

    def __call__(self, x: Array) -> Array:
        return ops.selu(x)


class ReLU6(Module):
    """y = min(max(x, 0), 6), for `x` of any shape.

    >>> print(ReLU6()(jnp.array([-1.0, 2.0, 7.0])))
    [0. 2. 6.]
    """

    def __call__(self, x: Array) -> Array:
        return ops.relu6(x)


class HardSigmoid(Module):
    """y = relu6(x + 3) / 6, for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(HardSigmoid()(jnp.array([-1.0, 0.0, 2.0])))
    [0.333 0.5   0.833]
    """

    def __call__(self, x: Array) -> Array:
        return ops.hard_sigmoid(x)


class HardSwish(Module):
    """y = x * relu6(x + 3) / 6, for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(HardSwish()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.333  0.     1.667]
    """

    def __call__(self, x: Array) -> Array:
        return ops.hard_swish(x)


class HardTanh(Module):
    """y = min(max(x, -1), 1), for `x` of any shape.

    >>> print(HardTanh()(jnp.array([-2.0, 0.5, 2.0])))
    [-1.   0.5  1. ]
    """

    def __call__(self, x: Array) -> Array:
        return ops.hard_tanh(x)


class GELU(Module):
    """y = x * P(x), with P the normal distribution function, for `x` of any shape.

    By default P is its tanh approximation, as in JAX. `approximate=False` is PyTorch's default.

    >>> with jnp.printoptions(precision=3):
    ...     print(GELU()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.159  0.     1.955]
    """

    def __init__(self, approximate: bool = True) -> None:
        self.approximate = approximate

    def __call__(self, x: Array) -> Array:
        return ops.gelu(x, self.approximate)


class CELU(Module):
    """y = x if x > 0, else alpha * (exp(x / alpha) - 1), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(CELU(alpha=2.0)(jnp.array([-1.0, 0.0, 2.0])))
    [-0.787  0.     2.   ]
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __call__(self, x: Array) -> Array:
        return ops.celu(x, self.alpha)


class GLU(Module):
    """y = a * sigmoid(b), where a and b are the two halves of `x` along `axis`.

    By default, `(..., 2 * features)` becomes `(..., features)`.

    >>> with jnp.printoptions(precision=3):
    ...     print(GLU()(jnp.array([2.0, 6.0, 0.0, 0.0])))
    [1. 3.]
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def __call__(self, x: Array) -> Array:
        return ops.glu(x, self.axis)


class LeakyReLU(Module):
    """y = x if x > 0, else negative_slope * x, for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(LeakyReLU()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.1  0.   2. ]
    """

    def __init__(self, negative_slope: float = 0.1) -> None:
        self.negative_slope = negative_slope

    def __call__(self, x: Array) -> Array:
        return ops.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """y = x if x > 0, else alpha * (exp(x) - 1), for `x` of any shape.

    >>> with jnp.printoptions(precision=3):
    ...     print(ELU()(jnp.array([-1.0, 0.0, 2.0])))
    [-0.632  0.     2.   ]
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __call__(self, x: Array) -> Array:
        return ops.elu(x, self.alpha)


class Softmax(Module):
    """y = exp(x) / sum(exp(x)) over `axis`, for `x` of any shape.

    Entries at which `where` is false are left out of the sum, and give 0.

    >>> with jnp.printoptions(precision=3):
    ...     print(Softmax()(jnp.log(jnp.array([1.0, 3.0]))))
    [0.25 0.75]
    """

    def __init__(self, axis: int | Sequence[int] | None = -1) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: Array, *, where: Array | None = None) -> Array:
        return ops.softmax(x, self.axis, where)


class LogSoftmax(Module):
    """y = x - log(sum(exp(x))) over `axis`, for `x` of any shape.

    Entries at which `where` is false are left out of the sum, and give -inf.

    >>> with jnp.printoptions(precision=3):
    ...     print(LogSoftmax()(jnp.array([0.0, 1.0])))
    [-1.313 -0.313]
    """

    def __init__(self, axis: int | Sequence[int] | None = -1) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: Array, *, where: Array | None = None) -> Array:
        return ops.log_softmax(x, self.axis, where)


class PReLU(Module, nnx.PReLU):
    """y = x if x > 0, else negative_slope * x, with a learned slope, for `x` of any shape.

    It takes the arguments of `nnx.PReLU`. An array for `negative_slope_init` gives each channel its
    own slope. At 0 the input's gradient is that slope, where NNX's is 1.

    >>> print(PReLU(0.25)(jnp.array([-2.0, 3.0])))
    [-0.5  3. ]
    """

    @functools.wraps(nnx.PReLU.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(slope := args[0], int) and slope > 0:
            raise TypeError(
                f"PReLU's first argument is the initial slope, and {slope} looks like PyTorch's "
                f"num_parameters. For one slope per channel, pass jnp.full({slope}, 0.25). For "
                "a single slope, pass a float."
            )
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: Array) -> Array:
        slope = self.negative_slope[...]
        if self.dtype is not None:
            inputs, slope = self.promote_dtype((inputs, slope), dtype=self.dtype)
        y = ops.prelu(inputs, slope)
        # Rounding after the op, not the slope before it, keeps the slope's gradient in float32.
        return y.astype(jnp.result_type(inputs)) if is_float(inputs) else y
