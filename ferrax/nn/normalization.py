"""Normalization layers. The variance is always the stable one, whatever `use_fast_variance` is."""

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax._util.axes import axes_of, fits
from ferrax.nn.module import Module
from ferrax.ops.ambiguity import warn_if_per_example
from ferrax.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm


def _refuse_axis_name(layer: Any) -> None:
    if layer.axis_name is not None or layer.axis_index_groups is not None:
        name = type(layer).__name__
        raise NotImplementedError(
            f"{name} does not support axis_name= or axis_index_groups=. "
            f"Shard the features under jit, which needs neither, or use nnx.{name}."
        )


def _check_groups(features: int, groups: int | None) -> None:
    if groups is not None and (groups < 1 or features % groups):
        raise ValueError(
            f"GroupNorm cannot split num_features={features} into num_groups={groups} equal "
            "groups. Pass a num_groups that divides the features: it is the second argument, "
            "unlike in PyTorch, and 32 by default."
        )


def _feature_shape(layer: Any, x: Array, features: int, axis: Any) -> list[int]:
    """The shape in which one value per feature broadcasts to `x`."""
    axes, given = axes_of(x, axis), jnp.shape(x)
    shape = [size if i in axes else 1 for i, size in enumerate(given)]
    if math.prod(shape) != features:
        fix = "Move the features to that axis, or change num_features."
        if len(given) > 2 and given[1] == features and axes == (len(given) - 1,):
            fix = "If its channels come first, move them last with jnp.moveaxis(x, 1, -1)."
        raise ValueError(
            f"{type(layer).__name__}({features}) expects {features} features on axis {axis}, "
            f"but the input has shape {given}. {fix}"
        )
    return shape


def _with_all_axes(mask: Any, x: Array) -> Any:
    """The mask for the op, checked here so that a message has the layer's name for it."""
    if mask is None:
        return None
    fits("mask", mask, x)
    warn_if_per_example("mask", mask, jnp.shape(x))
    return jax.lax.broadcast_to_rank(jnp.asarray(mask), jnp.ndim(x))


def _values(*params: nnx.Variable[Array] | None) -> list[Any]:
    return [None if p is None else p[...] for p in params]


def _along_features(layer: Any, x: Array, *params: nnx.Variable[Array] | None) -> list[Any]:
    return [
        v if v is None else v.reshape(_feature_shape(layer, x, v.size, layer.feature_axes))
        for v in _values(*params)
    ]


class LayerNorm(Module, nnx.LayerNorm):
    """y = (x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias, by default over the last axis.

    The input and the output are `(..., num_features)`. It has the arguments and parameters of
    `nnx.LayerNorm`, but `axis_name=` and `axis_index_groups=` are not supported.

    >>> with jnp.printoptions(precision=3):
    ...     print(LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([1.0, 5.0])))
    [-1.  1.]
    """

    @functools.wraps(nnx.LayerNorm.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_axis_name(self)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        scale, bias = _along_features(self, x, self.scale, self.bias)
        x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        return layer_norm(
            x,
            scale,
            bias,
            axis=self.reduction_axes,
            epsilon=self.epsilon,
            where=_with_all_axes(mask, x),
        )


class RMSNorm(Module, nnx.RMSNorm):
    """y = x / sqrt(mean(x^2) + epsilon) * scale, by default over the last axis.

    The input and the output are `(..., num_features)`. It has the arguments and parameters of
    `nnx.RMSNorm`, but `axis_name=` and `axis_index_groups=` are not supported.

    >>> with jnp.printoptions(precision=3):
    ...     print(RMSNorm(2, rngs=nnx.Rngs(0))(jnp.array([1.0, 7.0])))
    [0.2 1.4]
    """

    @functools.wraps(nnx.RMSNorm.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_axis_name(self)

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        (scale,) = _along_features(self, x, self.scale)
        x, scale = self.promote_dtype((x, scale), dtype=self.dtype)
        return rms_norm(
            x, scale, axis=self.reduction_axes, epsilon=self.epsilon, where=_with_all_axes(mask, x)
        )


class GroupNorm(Module, nnx.GroupNorm):
    """y = (x - mean) / sqrt(var + epsilon) * scale + bias, for each example and group of channels.

    The input and the output are `(batch, ..., channels)`. It has the arguments and parameters of
    `nnx.GroupNorm`, but `axis_name=` and `axis_index_groups=` are not supported.

    >>> layer = GroupNorm(4, num_groups=2, rngs=nnx.Rngs(0))
    >>> with jnp.printoptions(precision=3):
    ...     print(layer(jnp.array([[1.0, 3.0, 50.0, 10.0]])))
    [[-1.  1.  1. -1.]]

    The first axis is always the batch. Pass a single image as `image[None]`, or each of its rows is
    normalized alone.
    """

    @functools.wraps(nnx.GroupNorm.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(nnx.GroupNorm.__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        if bound.arguments["group_size"] is None:
            _check_groups(bound.arguments["num_features"], bound.arguments["num_groups"])
        super().__init__(*args, **kwargs)
        _refuse_axis_name(self)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        _feature_shape(self, x, self.num_groups * self.group_size, -1)
        x, scale, bias = self.promote_dtype((x, *_values(self.scale, self.bias)), dtype=self.dtype)
        return group_norm(
            x,
            self.num_groups,
            scale,
            bias,
            reduction_axes=self.reduction_axes,
            epsilon=self.epsilon,
            where=_with_all_axes(mask, x),
        )


class BatchNorm(Module, nnx.BatchNorm):
    """y = (x - mean) / sqrt(var + epsilon) * scale + bias, for each feature over the batch.

    The input and the output are `(batch, ..., num_features)`, and the arguments and parameters are
    those of `nnx.BatchNorm`. In training it uses the statistics of the batch, and moves the stored
    `mean` and `var` towards them by 1 - momentum. After `eval()` it uses the stored ones.

    >>> layer = BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    >>> y = layer(jnp.array([[1.0], [5.0]]))
    >>> print(layer.mean[...], layer.var[...])
    [1.5] [2.5]
    """

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        running = self.use_running_average if use_running_average is None else use_running_average
        if running is None:
            raise ValueError(
                "BatchNorm does not know whether it is training. "
                "Call model.train() or model.eval(), or pass use_running_average=."
            )
        _feature_shape(self, x, self.num_features, self.axis)
        mean, var, scale, bias = _values(self.mean, self.var, self.scale, self.bias)
        # The statistics take part in the choice of dtype, but are not rounded to half precision.
        x, _, _, scale, bias = self.promote_dtype((x, mean, var, scale, bias), dtype=self.dtype)
        normalize = functools.partial(
            batch_norm, x, scale, bias, feature_axis=self.axis, epsilon=self.epsilon
        )
        if running:
            return normalize(mean, var).astype(x.dtype)
        groups = self.axis_index_groups and tuple(map(tuple, self.axis_index_groups))
        y, *statistics = normalize(
            where=_with_all_axes(mask, x),
            axis_name=self.axis_name,
            axis_index_groups=groups,
            return_statistics=True,
        )
        seen = self._has_data(x, mask)
        for variable, new in zip((self.mean, self.var), statistics, strict=True):
            old = variable[...]
            moved = self.momentum * old + (1 - self.momentum) * new
            variable[...] = jax.lax.stop_gradient(jnp.where(seen, moved, old).astype(old.dtype))
        return y

    def _has_data(self, x: Array, mask: Array | None) -> Array | bool:
        """For each feature, whether it has an unmasked value. If not, its statistics are NaN."""
        if mask is None:
            return x.size != 0
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        seen = jnp.any(jax.lax.broadcast_to_rank(mask, x.ndim), others).astype(jnp.int32)
        if self.axis_name is not None:
            seen = jax.lax.psum(seen, self.axis_name, axis_index_groups=self.axis_index_groups)
        return (seen > 0) & (x.size != 0)
