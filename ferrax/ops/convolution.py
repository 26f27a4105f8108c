"""Convolutions. Inputs are `(*batch, *spatial, in)`, and kernels `(*spatial, in, out)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax._util.windows import (
    ZERO_PADDINGS,
    Padding,
    Pairs,
    Sizes,
    as_pairs,
    is_integer,
    pad,
    parse_padding,
    per_axis,
)
from ferrax.kernels.cpu import convolution as cpu
from ferrax.kernels.cpu.kernel_gradient import kernel_gradient as cpu_kernel_gradient
from ferrax.kernels.portable import convolution as portable
from ferrax.kernels.portable.convolution import Geometry, dilated
from ferrax.ops.arithmetic import add
from ferrax.rules import Implementation, rule
from ferrax.rules.arrays import like_sharded

_COPYING = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


class _Plan(NamedTuple):
    """A resolved call: any circular or reflect padding, then a convolution with one batch axis."""

    batch: tuple[int, ...]
    geometry: Geometry
    mode: str | None

    def flatten(self, x: Array) -> Array:
        return x.reshape(math.prod(self.batch), *x.shape[len(self.batch) :])

    def extend(self, x: Array) -> Array:
        if self.mode is None:
            return self.flatten(x)
        halves = [((span - 1) // 2, span // 2) for span in self.geometry.spans]
        return jnp.pad(self.flatten(x), [(0, 0), *halves, (0, 0)], self.mode)

    def extent(self, shape: Sequence[int]) -> list[int]:
        """The spatial shape that `extend` gives an input of `shape`."""
        axes = zip(shape[len(self.batch) : -1], self.geometry.spans, strict=True)
        return [n + span - 1 if self.mode else n for n, span in axes]

    def run(self, correlate: Callable[..., Array], x: Array, kernel: Array, bias: Any) -> Array:
        y = correlate(self.extend(x), kernel, self.geometry)
        y = y.reshape(*self.batch, *y.shape[1:])
        return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def _check_features(x: Sequence[int], expected: int, rank: int) -> None:
    if len(x) > rank and x[-1] == expected:
        return
    fix = "Change the input's channels, or the number of input features."
    if len(x) > rank and x[-1 - rank] == expected:
        fix = f"It looks channels-first: pass jnp.moveaxis(x, {-1 - rank}, -1)."
    elif expected == 1 and len(x) in (rank, rank + 1):
        fix = "For a single channel, pass x[..., None]."
    elif len(x) <= rank:
        fix = "The kernel needs one size for each spatial axis of the input."
    raise ValueError(
        f"a {rank}-dimensional convolution expects (*batch, *spatial, {expected}), with "
        f"{expected} features on the last axis, but the input has shape {tuple(x)}. {fix}"
    )


def _check_kernel(kernel: Sequence[int], groups: int) -> None:
    if len(kernel) < 3 or 0 in kernel:
        raise ValueError(
            f"the kernel must have the shape (*spatial, in, out), with at least one spatial axis "
            f"and no empty one, not {tuple(kernel)}."
        )
    if not is_integer(groups) or groups < 1 or kernel[-1] % groups:
        raise ValueError(
            f"feature_group_count must be a positive integer that divides the {kernel[-1]} "
            f"features on the kernel's last axis, not {groups!r}."
        )


def _plan(
    x: Sequence[int],
    kernel: Sequence[int],
    strides: Sizes,
    padding: Padding,
    input_dilation: Sizes,
    kernel_dilation: Sizes,
    groups: int,
    precision: Any = None,
) -> _Plan:
    """Check a call with arrays of these shapes, and resolve its options."""
    _check_kernel(kernel, groups)
    rank = len(kernel) - 2
    _check_features(x, kernel[-2] * groups, rank)
    geometry = Geometry(
        tuple(kernel[:-2]),
        per_axis("strides", strides, rank),
        ((0, 0),) * rank,
        per_axis("input_dilation", input_dilation, rank),
        per_axis("kernel_dilation", kernel_dilation, rank),
        groups,
        precision,
    )
    batch, extent = tuple(x[: -1 - rank]), tuple(x[-1 - rank : -1])
    parsed = parse_padding(padding, rank, (*ZERO_PADDINGS, *_COPYING, "CAUSAL"))
    if isinstance(parsed, str) and parsed != "VALID" and max(geometry.input_dilation) > 1:
        raise ValueError(
            f"padding={padding!r} has no meaning with input_dilation. Give the padding as "
            "numbers, or use a transposed convolution."
        )
    if parsed == "CAUSAL":
        if rank != 1:
            raise ValueError(
                f"padding='CAUSAL' is for one spatial axis, and the kernel has {rank}. Give "
                "(before, after) pairs, with (kernel size - 1, 0) for the time axis."
            )
        parsed = ((geometry.spans[0] - 1, 0),)
    mode = _COPYING.get(parsed) if isinstance(parsed, str) else None
    if mode is None:
        pairs = as_pairs(parsed, extent, geometry.spans, geometry.strides)
        geometry = geometry._replace(padding=pairs)
    plan = _Plan(batch, geometry, mode)
    if 0 in extent or any(is_integer(n) and n < 0 for n in geometry.spare(plan.extent(x))):
        raise ValueError(
            f"a kernel that spans {geometry.spans} does not fit in the input's spatial shape "
            f"{extent} with padding={padding!r}. Pad more, or use a larger input."
        )
    return plan


def _validate(
    x: Array,
    kernel: Array,
    bias: Any,
    strides: Sizes,
    padding: Padding,
    input_dilation: Sizes,
    kernel_dilation: Sizes,
    feature_group_count: int,
) -> None:
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count
    _plan(np.shape(x), np.shape(kernel), *options)
    _check_bias(bias, np.shape(kernel)[-1])


def _check_bias(bias: Any, features: int) -> None:
    if bias is not None and np.shape(bias) != (features,):
        raise ValueError(
            f"bias must have one value for each output feature, the shape ({features},), "
            f"not {np.shape(bias)}."
        )


def _forward(
    x: Array,
    kernel: Array,
    bias: Any,
    strides: Sizes,
    padding: Padding,
    input_dilation: Sizes,
    kernel_dilation: Sizes,
    feature_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any,
    correlate: Callable[..., Array] = portable.correlate,
) -> tuple[Array, tuple[Array, Array]]:
    """Saves x as it was given, without padding and without extracting patches."""
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count, precision
    plan = _plan(x.shape, kernel.shape, *options)
    dtype = jnp.dtype(preferred_element_type or x.dtype)
    run = functools.partial(plan.run, functools.partial(correlate, dtype=dtype))
    y = like_sharded(run, jax.typeof(x), out_sharding)(x, kernel, bias)
    return y.astype(dtype), (x, kernel)


def _backward(
    g: Array,
    saved: tuple[Array, Array],
    like: Any,
    strides: Sizes,
    padding: Padding,
    input_dilation: Sizes,
    kernel_dilation: Sizes,
    feature_group_count: int,
    precision: Any,
    input_gradient: Callable[..., Array] = portable.input_gradient,
    kernel_gradient: Callable[..., Array] = portable.kernel_gradient,
    bias_gradient: Callable[..., Array] = portable.bias_gradient,
) -> dict[str, Array]:
    g, x, kernel = (a.astype(jnp.result_type(g, *saved)) for a in (g, *saved))
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count, precision
    plan = _plan(x.shape, kernel.shape, *options)
    if 0 in plan.batch:
        return {name: jnp.zeros(array.shape, g.dtype) for name, array in like.items()}

    def of_x(g: Array, kernel: Array) -> Array:
        extent = plan.extent(x.shape)
        grad = input_gradient(plan.flatten(g), kernel, extent, plan.geometry)
        return jax.vjp(plan.extend, jnp.zeros_like(grad, shape=x.shape))[1](grad)[0]

    def of_kernel(g: Array, x: Array) -> Array:
        return kernel_gradient(plan.extend(x), plan.flatten(g), plan.geometry)

    grads = {
        "x": like_sharded(of_x, like["x"])(g, kernel),
        "kernel": like_sharded(of_kernel, like["kernel"])(g, x),
    }
    if "bias" in like:
        grads["bias"] = like_sharded(bias_gradient, like["bias"])(g)
    return grads


_CPU = Implementation(
    "cpu",
    platform="cpu",
    forward=functools.partial(_forward, correlate=cpu.correlate),
    backward=functools.partial(
        _backward,
        input_gradient=cpu.input_gradient,
        kernel_gradient=cpu_kernel_gradient,
        bias_gradient=cpu.bias_gradient,
    ),
    why_unsupported=cpu.why_unsupported,
    plain_jax=True,
)


@rule(
    grads=["x", "kernel", "bias"],
    forward=_forward,
    backward=_backward,
    implementations=[_CPU],
    formula=(
        "x: g convolved with the reversed, transposed kernel; kernel: patches(x)^T @ g; "
        "bias: the sum of g"
    ),
    widen=False,
    validate=_validate,
    samples=[
        {"x": (1, 3, 4, 2), "kernel": (2, 2, 2, 2), "bias": (2,), "strides": (1, 2)},
        {"x": (2, 5, 2), "kernel": (3, 1, 2), "feature_group_count": 2, "padding": "REFLECT"},
        {"x": (4, 4), "kernel": (2, 2, 4), "feature_group_count": 2, "kernel_dilation": 2},
        {"x": (1, 3, 2), "kernel": (3, 2, 1), "input_dilation": 2, "padding": ((2, 1),)},
    ],
)
def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    input_dilation: Sizes = 1,
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """y[p, o] = bias[o] + the sum over k and i of x[p * strides + k, i] * kernel[k, i, o].

    Shapes: `x` is `(*batch, *spatial, in)`, with any number of batch axes. `kernel` is
    `(*window, in / feature_group_count, out)`, `bias` is `(out,)`, and the result is
    `(*batch, *new_spatial, out)`. With `"SAME"` padding, a spatial size n becomes ceil(n / stride).

    >>> x, kernel = jnp.arange(4.0).reshape(4, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> print(conv(x, kernel, padding="VALID")[:, 0])
    [10. 21. 32.]

    The options are those of `flax.nnx.Conv`. Half-precision operands accumulate in float32.

    Args:
        strides: One step for each spatial axis, or one for all. Dilations are given the same way.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, `"CIRCULAR"`, `"REFLECT"`, `"CAUSAL"` (in one
            dimension), an integer, or an integer or `(before, after)` pair for each spatial axis.

    The backward pass saves the input and the kernel. Integer inputs become float32, and a kernel
    larger than the padded input is an error. In half precision, the `"cpu"` implementation adds the
    bias before rounding. The portable one adds it after, as Flax does.

    On a CPU the algorithm depends on the shapes. A depthwise kernel becomes a sum of shifted
    slices. The kernel's gradient is computed a few examples at a time, so the input patches of a
    whole batch are in memory only if they are smaller than the output. An accelerator uses XLA's
    convolutions, and so does a CPU with a symbolic batch size or a mesh of several devices.
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count, precision
    run = functools.partial(_plan(x.shape, kernel.shape, *options).run, portable.native)
    y = like_sharded(run, jax.typeof(x), out_sharding)(x, kernel, bias)
    return y.astype(preferred_element_type or x.dtype)


def _transposed_padding(name: str, span: int, stride: int) -> tuple[int, int]:
    """The padding that turns a size n into n * stride, or for VALID into the full output size."""
    if name != "SAME":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    before = min(span - 1, -(-total // 2))
    return before, total - before


def _wrap_around(y: Array, periods: Sequence[int], lean_right: bool) -> Array:
    """Crops each axis to a centred period, and adds what is cut off one end to the other end."""
    pairs = []
    for n, period in zip(y.shape[-1 - len(periods) : -1], periods, strict=True):
        missing = (period - n) % (2 * period)
        before = (missing + lean_right) // 2
        pairs.append((before, missing - before))
    y = pad(y, pairs)
    for axis, period in enumerate(periods, y.ndim - 1 - len(periods)):
        turns = y.shape[axis] // period
        y = y.reshape(*y.shape[:axis], turns, period, *y.shape[axis + 1 :]).sum(axis)
    return y


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = None,
    padding: Padding = "SAME",
    kernel_dilation: Sizes = None,
    feature_group_count: int = 1,
    transpose_kernel: bool = False,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`conv` over an input with `strides - 1` zeros between its elements, as `nnx.ConvTranspose`.

    Shapes: `x` is `(*batch, *spatial, in)`, `kernel` is `(*window, in / feature_group_count, out)`,
    `bias` is `(out,)`, and the result is `(*batch, *new_spatial, out)`. With `"SAME"` padding, a
    spatial size n becomes n * stride.

    >>> conv_transpose(jnp.ones((8, 7, 7, 4)), jnp.ones((3, 3, 4, 2)), strides=2).shape
    (8, 14, 14, 2)
    >>> x, kernel = jnp.array([[1.0], [2.0]]), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> print(conv_transpose(x, kernel, strides=2, transpose_kernel=True)[:, 0])
    [ 1. 10.  2. 20.]

    Args:
        padding: `"SAME"`, `"VALID"`, `"CIRCULAR"`, or numbers as for `conv`, which pad the
            spread-out input: more of them give a larger output.
        transpose_kernel: The kernel is `(*window, out / feature_group_count, in)`, and the result
            is the input's gradient of a `conv` with that kernel.
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    _check_kernel(kernel.shape, feature_group_count)
    if transpose_kernel:
        kernel = portable.transpose_kernel(kernel, feature_group_count)
    rank = kernel.ndim - 2
    steps = per_axis("strides", strides, rank)
    dilation = per_axis("kernel_dilation", kernel_dilation, rank)
    parsed = parse_padding(padding, rank, ("SAME", "VALID", "CIRCULAR"))
    pairs: Pairs
    if isinstance(parsed, str):
        spans = map(dilated, kernel.shape, dilation)
        pairs = tuple(map(functools.partial(_transposed_padding, parsed), spans, steps))
    else:
        pairs = parsed
    spread_out = functools.partial(
        conv,
        padding=pairs,
        input_dilation=steps,
        kernel_dilation=dilation,
        feature_group_count=feature_group_count,
        precision=precision,
    )
    if parsed != "CIRCULAR":
        return spread_out(x, kernel, bias, preferred_element_type=preferred_element_type)

    _check_bias(bias, kernel.shape[-1])
    operands = [a for a in (x, kernel, bias) if a is not None]
    dtype = preferred_element_type or jnp.result_type(float, *operands)
    y = spread_out(x, kernel, preferred_element_type=jnp.promote_types(dtype, jnp.float32))
    periods = [n * step for n, step in zip(x.shape[-1 - rank : -1], steps, strict=True)]
    y = _wrap_around(y, periods, lean_right=not transpose_kernel)
    return (y if bias is None else add(y, bias)).astype(dtype)
