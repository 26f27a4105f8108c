"""Layer, RMS, group and batch normalization. They differ in which elements share statistics."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis, axes_of, fits, one_axis
from ferrax.kernels.cpu import normalization as cpu
from ferrax.kernels.gpu import normalization as gpu
from ferrax.kernels.portable.moments import Frame
from ferrax.kernels.portable.normalization import Passes, Saved, affine, mask_of
from ferrax.kernels.portable.population import Population
from ferrax.rules import Implementation, rule
from ferrax.rules.arrays import widen


def declared_passes(
    forward: Callable[..., Any], backward: Callable[..., Any], *, over_leading_axes: bool = False
) -> dict[str, Any]:
    """The fields of a declaration, from two functions that take the class of their `passes`."""

    def using(passes: type[Passes]) -> dict[str, Any]:
        return {
            "forward": functools.partial(forward, passes=passes),
            "backward": functools.partial(backward, passes=passes),
        }

    on_cpu = Implementation("cpu", platform="cpu", **using(cpu.Passes), plain_jax=True)
    on_gpu = Implementation(
        "gpu",
        platform="cuda",
        **using(gpu.Passes),
        why_unsupported=gpu.why_unsupported,
        plain_jax=True,
    )
    return {**using(Passes), "implementations": [on_cpu, on_gpu][: 1 + over_leading_axes]}


def _validate_common(x: Array, epsilon: float, **arrays: Any) -> None:
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError("epsilon must be a small number, 0 or more, such as 1e-6.")
    for name, array in arrays.items():
        fits(name, array, x)


def _shared(over: Population, like: Mapping[str, Any]) -> tuple[int, ...]:
    """The axes of a population along which neither scale nor bias varies."""
    rank = like["x"].ndim
    shapes = [((1,) * rank + like[p].shape)[like[p].ndim :] for p in ("scale", "bias") if p in like]
    return tuple(axis for axis in over.axes if all(shape[axis] == 1 for shape in shapes))


def _layer_validate(x: Array, scale: Any, bias: Any, axis: Axis, epsilon: Any, where: Any) -> None:
    axes_of(x, axis)
    _validate_common(x, epsilon, scale=scale, bias=bias, where=where)


def _layer_forward(
    x: Array, scale: Any, bias: Any, axis: Axis, epsilon: float, where: Any, passes: type[Passes]
) -> Any:
    return passes(Population(axes_of(x, axis))).forward(x, scale, bias, where, epsilon)[:2]


def _layer_backward(
    g: Array, saved: Saved, like: Any, axis: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = Population(axes_of(g, axis))
    return passes(over).backward(g, saved, _shared(over, like))


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(_layer_forward, _layer_backward),
    formula=(
        "x: (h - mean(h) - n * mean(h * n)) / sqrt(var + epsilon); scale: g * n; bias: g; "
        "with n the normalized x and h = g * scale"
    ),
    discrete=["where"],
    widen=False,
    validate=_layer_validate,
    samples=[
        {"x": (3, 5), "scale": (5,), "bias": (5,)},
        {"x": (4, 4), "axis": 0, "epsilon": 0.5},
        {"x": (2, 3, 4), "scale": (3, 1), "axis": (1, 2)},
        {"x": (2, 4), "bias": (4,), "where": [True, False, True, True]},
        {"x": [[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3], [0.0, 0.0, 0.0, 0.0]]},
    ],
)
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """(x - mean) / sqrt(var + epsilon) * scale + bias, with the statistics over `axis`.

    `scale` and `bias` broadcast to `x`. With `where`, the statistics come from the elements that
    it marks, and all elements are normalized by them.

    >>> print(layer_norm(jnp.array([1e7, 1e7 + 2]), epsilon=0.0).round(5))
    [-1.  1.]
    """
    x = jnp.asarray(x)
    mask = mask_of(where, x)
    centered = x - jnp.mean(x, axis, keepdims=True, where=mask)
    variance = jnp.mean(jnp.square(centered), axis, keepdims=True, where=mask)
    return affine(centered / jnp.sqrt(variance + epsilon), scale, bias)


def _rms_validate(x: Array, scale: Any, axis: Axis, epsilon: float, where: Any) -> None:
    _layer_validate(x, scale, None, axis, epsilon, where)


def _rms_forward(
    x: Array, scale: Any, axis: Axis, epsilon: float, where: Any, passes: type[Passes]
) -> Any:
    over = Population(axes_of(x, axis))
    return passes(over, center=False).forward(x, scale, None, where, epsilon)[:2]


def _rms_backward(
    g: Array, saved: Saved, like: Any, axis: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = Population(axes_of(g, axis))
    return passes(over, center=False).backward(g, saved, _shared(over, like))


@rule(
    grads=["x", "scale"],
    **declared_passes(_rms_forward, _rms_backward),
    formula=(
        "x: (h - n * mean(h * n)) / sqrt(mean(x^2) + epsilon); scale: g * n; "
        "with n the normalized x and h = g * scale"
    ),
    discrete=["where"],
    widen=False,
    validate=_rms_validate,
    samples=[
        {"x": (3, 5), "scale": (5,)},
        {"x": (2, 3, 4), "scale": (3, 1), "axis": (1, 2), "epsilon": 0.5},
        {"x": (2, 4), "where": [True, False, True, True]},
    ],
)
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """x / sqrt(mean(x^2) + epsilon) * scale. The arguments are those of `layer_norm`.

    >>> print(rms_norm(jnp.array([1e30, -1e30])).round(5))
    [ 1. -1.]
    """
    x = jnp.asarray(x)
    squares = jnp.mean(jnp.square(x), axis, keepdims=True, where=mask_of(where, x))
    return affine(x / jnp.sqrt(squares + epsilon), scale, None)


def _groups(x: Array, num_groups: int, reduction_axes: Axis) -> Population:
    if np.ndim(x) == 0:
        raise ValueError("x needs a last axis of channels.")
    *_, channels = np.shape(x)
    if not isinstance(num_groups, numbers.Integral) or num_groups < 1 or channels % num_groups:
        raise ValueError(
            f"num_groups must divide the {channels} channels on the last axis. "
            "If the channels come first, move them with jnp.moveaxis(x, 1, -1)."
        )
    last = np.ndim(x) - 1
    axes = (*range(1, last), last) if reduction_axes is None else axes_of(x, reduction_axes)
    if last not in axes:
        raise ValueError("reduction_axes must include the last axis, which holds the groups.")
    return Population(axes[:-1], channels // num_groups)


def _group_validate(
    x: Array, num_groups: int, scale: Any, bias: Any, reduction_axes: Axis, epsilon: Any, where: Any
) -> None:
    _groups(x, num_groups, reduction_axes)
    _validate_common(x, epsilon, scale=scale, bias=bias, where=where)


def _group_forward(
    x: Array,
    num_groups: int,
    scale: Any,
    bias: Any,
    reduction_axes: Axis,
    epsilon: Any,
    where: Any,
    passes: type[Passes],
) -> Any:
    over = _groups(x, num_groups, reduction_axes)
    return passes(over).forward(x, scale, bias, where, epsilon)[:2]


def _group_backward(
    g: Array, saved: Saved, like: Any, num_groups: int, reduction_axes: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = _groups(g, num_groups, reduction_axes)
    return passes(over).backward(g, saved, _shared(over, like))


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(_group_forward, _group_backward, over_leading_axes=True),
    formula="as layer_norm, with the means over each group",
    discrete=["where"],
    widen=False,
    validate=_group_validate,
    samples=[
        {"x": (2, 2, 4), "num_groups": 2, "scale": (4,), "bias": (4,)},
        {"x": (2, 6), "num_groups": 2, "epsilon": 0.5},
        {"x": (2, 2, 3), "num_groups": 1, "reduction_axes": (0, 2), "where": [1, 0, 1]},
    ],
)
def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axis = None,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """`layer_norm` within each of `num_groups` runs of channels, for `x` of `(batch, ..., C)`.

    By default the statistics span every axis but the first. With one channel a group, this is
    instance normalization.

    >>> print(group_norm(jnp.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(5))
    [[-1.  1. -1.  1.]]
    """
    x = jnp.asarray(x)
    over = _groups(x, num_groups, reduction_axes)
    shape = (*x.shape[:-1], num_groups, over.group_size)
    mask = mask_of(where, x)
    mask = None if mask is None else mask.reshape(shape)
    y = layer_norm.rule.body(x.reshape(shape), axis=(*over.axes, -1), epsilon=epsilon, where=mask)
    return affine(y.reshape(x.shape), scale, bias)


def _batch(x: Array, feature_axis: int, axis_name: Hashable, axis_index_groups: Any) -> Population:
    others = tuple(axis for axis in range(x.ndim) if axis != feature_axis % x.ndim)
    return Population(others, 1, axis_name, axis_index_groups)


def _per_feature(over: Population, *arrays: Any) -> list[Any]:
    return [None if v is None else jnp.expand_dims(v, over.axes) for v in arrays]


def _batch_validate(
    x: Array,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    feature_axis: int,
    epsilon: float,
    where: Any,
    return_statistics: bool,
) -> None:
    one_axis(x, feature_axis)
    _validate_common(x, epsilon, where=where)
    if (mean is None) != (var is None):
        raise ValueError("give both mean and var, or neither to use those of the batch.")
    if mean is not None and return_statistics:
        raise ValueError("return_statistics is for those of the batch. Leave out mean and var.")
    features = np.shape(x)[feature_axis]
    for name, array in {"scale": scale, "bias": bias, "mean": mean, "var": var}.items():
        if array is not None and np.shape(array) != (features,):
            raise ValueError(
                f"{name} must have shape ({features},), one value for each feature on axis "
                f"{feature_axis}. If the channels come first, pass feature_axis=1."
            )


def _batch_forward(
    x: Array,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    feature_axis: int,
    epsilon: float,
    where: Any,
    axis_name: Hashable,
    axis_index_groups: Any,
    return_statistics: bool,
    passes: type[Passes],
) -> Any:
    over = _batch(x, feature_axis, axis_name, axis_index_groups)
    scale, bias, mean, var = _per_feature(over, scale, bias, mean, var)
    if mean is not None:
        gain = jax.lax.rsqrt(widen(var) + epsilon)
        frame = Frame(jnp.ones((), gain.dtype), widen(mean), jnp.zeros((), gain.dtype))
        saved = Saved(x, scale, None, frame, gain)
        return affine(saved.normalized(), scale, bias).astype(x.dtype), saved
    y, saved, var = passes(over).forward(x, scale, bias, where, epsilon)
    return (y, *_statistics_of(saved, var, over)) if return_statistics else y, saved


def _statistics_of(saved: Saved, var: Array, over: Population) -> tuple[Array, Array]:
    mean = (saved.frame.pivot + saved.frame.offset) / saved.frame.unit
    return mean.squeeze(over.axes), var.squeeze(over.axes)


def _fixed_backward(g: Array, saved: Saved, passes: Passes) -> dict[str, Array]:
    slope = affine(saved.gain, saved.scale, None)
    dbias, dscale = passes.affine_grads(g, saved, passes.over.axes)
    dmean, dvar = -dbias * slope, -dscale * slope * saved.gain / 2
    return {"x": g * slope, "scale": dscale, "bias": dbias, "mean": dmean, "var": dvar}


def _batch_backward(
    g: Any,
    saved: Saved,
    like: Any,
    feature_axis: int,
    axis_name: Hashable,
    axis_index_groups: Any,
    return_statistics: bool,
    passes: type[Passes],
) -> dict[str, Array]:
    over = _batch(saved.x, feature_axis, axis_name, axis_index_groups)
    g, *others = g if return_statistics else (g,)
    if "mean" in like:
        grads = _fixed_backward(widen(g), saved, passes(over))
    else:
        moment_grads = tuple(_per_feature(over, *others)) if others and axis_name is None else None
        grads = passes(over).backward(g, saved, over.axes, moment_grads=moment_grads)
        grads |= dict.fromkeys(("mean", "var"), jnp.zeros_like(saved.gain))  # neither was given
    return {name: v if name == "x" else v.squeeze(over.axes) for name, v in grads.items()}


@rule(
    grads=["x", "scale", "bias", "mean", "var"],
    **declared_passes(_batch_forward, _batch_backward, over_leading_axes=True),
    formula=(
        "as layer_norm, with the means over the batch; with given statistics, "
        "x: h / sqrt(var + epsilon); mean: minus that; var: -h * n / (2 * (var + epsilon))"
    ),
    discrete=["where"],
    widen=False,
    validate=_batch_validate,
    domain={"var": (0, math.inf)},
    samples=[
        {"x": (2, 3, 3), "scale": (3,), "bias": (3,)},
        {"x": (4, 3), "scale": (3,), "bias": (3,), "mean": (3,), "var": (3,)},
        {"x": (2, 2, 3), "feature_axis": 1, "where": [1, 0, 1], "return_statistics": True},
    ],
)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    *,
    feature_axis: int = -1,
    epsilon: float = 1e-5,
    where: ArrayLike | None = None,
    axis_name: Hashable = None,
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None,
    return_statistics: bool = False,
) -> Any:
    """(x - mean) / sqrt(var + epsilon) * scale + bias, with one of each for every feature.

    Unless `mean` and `var` are given, they are those of the batch: over all other axes, the
    elements that `where` marks, and the `vmap` or `shard_map` axis `axis_name`. With
    `return_statistics` the result is `(y, mean, var)`. Those two are in at least float32, and with
    `axis_name` they carry no gradient of their own.

    >>> y, mean, var = batch_norm(jnp.array([[1.0], [5.0]]), return_statistics=True)
    >>> print(mean, var)
    [3.] [4.]
    """
    x = jnp.asarray(x)
    over = _batch(x, feature_axis, axis_name, axis_index_groups)
    scale, bias, center, variance = _per_feature(over, scale, bias, mean, var)
    mask = mask_of(True if where is None else where, x)

    def average(v: Array) -> Array:
        sums = [jnp.sum(u, over.axes, keepdims=True, where=mask) for u in (v, jnp.ones_like(v))]
        if axis_name is not None:
            sums = jax.lax.psum(sums, axis_name, axis_index_groups=axis_index_groups)
        return sums[0] / sums[1]

    if center is None:
        center = average(widen(x))
        variance = average(jnp.square(x - center))
    y = affine((x - center) / jnp.sqrt(variance + epsilon), scale, bias).astype(x.dtype)
    if not return_statistics:
        return y
    statistics = center.squeeze(over.axes), variance.squeeze(over.axes)
    return y, *(statistics if axis_name is None else jax.lax.stop_gradient(statistics))
