"""The linear layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax import ops
from ferrax.nn.module import Module


class Linear(Module, nnx.Linear):
    """y = x @ kernel + bias, with the arguments and parameters of `nnx.Linear`.

    It maps `(..., in_features)` to `(..., out_features)`, and the kernel is
    `(in_features, out_features)`. `dot_general=` is not supported.

    >>> Linear(3, 2, rngs=nnx.Rngs(0))(jnp.ones((5, 3))).shape
    (5, 2)
    """

    @functools.wraps(nnx.Linear.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dot_general is not jax.lax.dot_general:
            raise NotImplementedError(
                "Linear does not support dot_general=, which would replace its gradient rule. "
                "Use nnx.Linear for this layer."
            )

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if jnp.shape(inputs)[-1:] != (self.in_features,):
            raise ValueError(
                f"Linear({self.in_features}, {self.out_features}) expects {self.in_features} "
                f"features on the last axis, but the input has shape {jnp.shape(inputs)}. "
                "Reshape the input, or change in_features."
            )
        bias = None if self.bias is None else self.bias[...]
        inputs, kernel, bias = self.promote_dtype(
            (inputs, self.kernel[...], bias), dtype=self.dtype
        )
        y = ops.matmul(
            inputs,
            kernel,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )
        return y if bias is None else ops.add(y, bias)
