"""Convolutional layers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax._util.windows import frozen, is_integer, per_axis
from ferrax.nn.module import Module
from ferrax.ops.convolution import conv, conv_transpose


def _check_arguments(name: str, arguments: Mapping[str, Any], groups: int) -> None:
    sizes = arguments["kernel_size"]
    rank = max(len(sizes), 1) if isinstance(sizes, list | tuple) else 1
    per_axis(f"{name}'s kernel_size", sizes, rank)
    inputs, outputs = arguments["in_features"], arguments["out_features"]
    if not is_integer(groups) or groups < 1 or inputs % groups or outputs % groups:
        raise ValueError(
            f"{name}'s feature_group_count must be a positive integer that divides both "
            f"in_features={inputs} and out_features={outputs}, not {groups!r}."
        )


def _bind(init: Callable[..., None], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    bound = inspect.signature(init).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def _operands(layer: Any, inputs: Array) -> tuple[Array, Array, Array | None]:
    """The input, the masked kernel and the bias, in the dtype that the layer computes in."""
    kernel = layer.kernel[...]
    if layer.mask is not None:
        if jnp.shape(layer.mask) != kernel.shape:
            raise ValueError(
                f"{type(layer).__name__}'s mask must have the kernel's shape {kernel.shape}, "
                f"not {jnp.shape(layer.mask)}."
            )
        kernel = kernel * layer.mask
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Conv(Module, nnx.Conv):
    """A convolution, with the arguments and parameters of `nnx.Conv`.

    y[p, o] = bias[o] + the sum over k and i of x[p * strides + k, i] * kernel[k, i, o], with x
    padded. It maps `(batch, *spatial, in_features)` to `(batch, *new_spatial, out_features)`.

    >>> Conv(3, 16, (3, 3), strides=2, rngs=nnx.Rngs(0))(jnp.ones((8, 32, 32, 3))).shape
    (8, 16, 16, 16)

    `kernel_size` has one size for each spatial axis, so a bare integer means one axis. The kernel
    has shape `(*kernel_size, in_features / feature_group_count, out_features)`.
    `conv_general_dilated=` is not supported.
    """

    @functools.wraps(nnx.Conv.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _bind(nnx.Conv.__init__, self, *args, **kwargs).arguments
        _check_arguments("Conv", arguments, arguments["feature_group_count"])
        super().__init__(*args, **kwargs)
        if self.conv_general_dilated is not jax.lax.conv_general_dilated:
            raise NotImplementedError(
                "Conv does not support conv_general_dilated=, which would replace its gradient "
                "rule. Use nnx.Conv for this layer."
            )

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        return conv(
            *_operands(self, inputs),
            strides=self.strides,
            padding=frozen(self.padding),
            input_dilation=self.input_dilation,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )


def _with_groups(init: Callable[..., None]) -> Callable[..., None]:
    """Give `init` the signature of `nnx.ConvTranspose`, plus `feature_group_count`."""
    signature = inspect.signature(nnx.ConvTranspose.__init__)
    extra = inspect.signature(init).parameters["feature_group_count"]
    init.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*signature.parameters.values(), extra]
    )
    return init


class ConvTranspose(Module, nnx.ConvTranspose):
    """A transposed convolution, with the arguments and parameters of `nnx.ConvTranspose`.

    y = conv(z, kernel) + bias, where z is x with `strides - 1` zeros between its elements. It maps
    `(batch, *spatial, in_features)` to `(batch, *new_spatial, out_features)`, and with the default
    padding each spatial size is multiplied by its stride.

    >>> ConvTranspose(16, 3, (4, 4), strides=2, rngs=nnx.Rngs(0))(jnp.ones((8, 7, 7, 16))).shape
    (8, 14, 14, 3)

    It also takes `feature_group_count`, which divides the kernel's second last axis.
    """

    @_with_groups
    def __init__(self, *args: Any, feature_group_count: int = 1, **kwargs: Any) -> None:
        arguments = _bind(nnx.ConvTranspose.__init__, self, *args, **kwargs).arguments
        _check_arguments("ConvTranspose", arguments, feature_group_count)

        def grouped(shape: tuple[int, ...]) -> tuple[int, ...]:
            return (*shape[:-2], shape[-2] // feature_group_count, shape[-1])

        def kernel_init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            return arguments["kernel_init"](key, grouped(shape), dtype)

        super().__init__(*args, **{**kwargs, "kernel_init": kernel_init})
        self.kernel_shape = grouped(self.kernel_shape)
        self.feature_group_count = feature_group_count

    def __call__(self, inputs: Array) -> Array:
        return conv_transpose(
            *_operands(self, inputs),
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
            transpose_kernel=self.transpose_kernel,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )
