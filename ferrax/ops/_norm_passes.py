"""The forward and backward pass of each normalization op, as calls of the shared kernels.

Each op builds a `Population`, which says which elements share a mean and a variance. `Passes`, or
its subclass for the platform, then does the arithmetic.
"""

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.axes import Axis, axes_of
from ferrax.kernels.cpu import normalization as cpu
from ferrax.kernels.gpu import normalization as gpu
from ferrax.kernels.portable.moments import Frame
from ferrax.kernels.portable.normalization import Passes, Saved, affine
from ferrax.kernels.portable.population import Population
from ferrax.rules import Implementation
from ferrax.rules.arrays import widen


def declared_passes(
    forward: Callable[..., Any], backward: Callable[..., Any], *, over_leading_axes: bool = False
) -> dict[str, Any]:
    """Builds the `forward=`, `backward=` and `implementations=` arguments of `rule`.

    `forward` and `backward` each take `passes`, the subclass of `Passes` for a platform. The GPU
    implementation is listed only for an op that sums `over_leading_axes`.
    """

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


def _broadcast_axes(over: Population, like: Mapping[str, Any]) -> tuple[int, ...]:
    """The reduced axes along which both scale and bias are broadcast."""
    rank = like["x"].ndim
    shapes = [((1,) * rank + like[p].shape)[like[p].ndim :] for p in ("scale", "bias") if p in like]
    return tuple(axis for axis in over.axes if all(shape[axis] == 1 for shape in shapes))


def layer_forward(
    x: Array, scale: Any, bias: Any, axis: Axis, epsilon: float, where: Any, passes: type[Passes]
) -> Any:
    return passes(Population(axes_of(x, axis))).forward(x, scale, bias, where, epsilon)[:2]


def layer_backward(
    g: Array, saved: Saved, like: Any, axis: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = Population(axes_of(g, axis))
    return passes(over).backward(g, saved, _broadcast_axes(over, like))


def rms_forward(
    x: Array, scale: Any, axis: Axis, epsilon: float, where: Any, passes: type[Passes]
) -> Any:
    over = Population(axes_of(x, axis))
    return passes(over, center=False).forward(x, scale, None, where, epsilon)[:2]


def rms_backward(
    g: Array, saved: Saved, like: Any, axis: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = Population(axes_of(g, axis))
    return passes(over, center=False).backward(g, saved, _broadcast_axes(over, like))


def group_population(x: Array, num_groups: int, reduction_axes: Axis) -> Population:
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


def group_forward(
    x: Array,
    num_groups: int,
    scale: Any,
    bias: Any,
    reduction_axes: Axis,
    epsilon: Any,
    where: Any,
    passes: type[Passes],
) -> Any:
    over = group_population(x, num_groups, reduction_axes)
    return passes(over).forward(x, scale, bias, where, epsilon)[:2]


def group_backward(
    g: Array, saved: Saved, like: Any, num_groups: int, reduction_axes: Axis, passes: type[Passes]
) -> dict[str, Array]:
    over = group_population(g, num_groups, reduction_axes)
    return passes(over).backward(g, saved, _broadcast_axes(over, like))


def batch_population(
    x: Array, feature_axis: int, axis_name: Hashable, axis_index_groups: Any
) -> Population:
    others = tuple(axis for axis in range(x.ndim) if axis != feature_axis % x.ndim)
    return Population(others, 1, axis_name, axis_index_groups)


def per_feature(over: Population, *arrays: Any) -> list[Any]:
    """Reshapes arrays of `(features,)` so that they broadcast to the input. None stays None."""
    return [None if v is None else jnp.expand_dims(v, over.axes) for v in arrays]


def batch_forward(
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
    over = batch_population(x, feature_axis, axis_name, axis_index_groups)
    scale, bias, mean, var = per_feature(over, scale, bias, mean, var)
    if mean is not None:
        gain = jax.lax.rsqrt(widen(var) + epsilon)
        frame = Frame(jnp.ones((), gain.dtype), widen(mean), jnp.zeros((), gain.dtype))
        saved = Saved(x, scale, None, frame, gain)
        return affine(saved.normalized(), scale, bias).astype(x.dtype), saved
    y, saved, var = passes(over).forward(x, scale, bias, where, epsilon)
    return (y, *batch_statistics(saved, var, over)) if return_statistics else y, saved


def batch_statistics(saved: Saved, var: Array, over: Population) -> tuple[Array, Array]:
    mean = (saved.frame.pivot + saved.frame.offset) / saved.frame.unit
    return mean.squeeze(over.axes), var.squeeze(over.axes)


def _given_statistics_backward(g: Array, saved: Saved, passes: Passes) -> dict[str, Array]:
    """The gradients when mean and var are arguments, and so do not depend on x."""
    slope = affine(saved.gain, saved.scale, None)
    dbias, dscale = passes.affine_grads(g, saved, passes.over.axes)
    dmean, dvar = -dbias * slope, -dscale * slope * saved.gain / 2
    return {"x": g * slope, "scale": dscale, "bias": dbias, "mean": dmean, "var": dvar}


def batch_backward(
    g: Any,
    saved: Saved,
    like: Any,
    feature_axis: int,
    axis_name: Hashable,
    axis_index_groups: Any,
    return_statistics: bool,
    passes: type[Passes],
) -> dict[str, Array]:
    over = batch_population(saved.x, feature_axis, axis_name, axis_index_groups)
    g, *others = g if return_statistics else (g,)
    if "mean" in like:
        grads = _given_statistics_backward(widen(g), saved, passes(over))
    else:
        moment_grads = tuple(per_feature(over, *others)) if others and axis_name is None else None
        grads = passes(over).backward(g, saved, over.axes, moment_grads=moment_grads)
        grads |= dict.fromkeys(("mean", "var"), jnp.zeros_like(saved.gain))  # unused arguments
    return {name: v if name == "x" else v.squeeze(over.axes) for name, v in grads.items()}
