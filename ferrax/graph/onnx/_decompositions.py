"""JAX primitives that ONNX lacks or lays out otherwise, written in JAX with simpler ones.

Each entry takes the type of the result, the operands and the primitive's parameters.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

_OPERATOR = Primitive("onnx_operator")
_OPERATOR.def_abstract_eval(lambda x, *_, shape, **__: jax.core.ShapedArray(shape, x.dtype))


def native(kind: str, shape: Sequence[Any], *xs: Array, **attributes: Any) -> Array:
    """An ONNX operator whose result has this shape, and the dtype of its first operand."""
    return _OPERATOR.bind(*xs, kind=kind, shape=tuple(shape), attributes=tuple(attributes.items()))


def _log1p(x: Array) -> Array:
    """Kahan's form, in which the rounding of 1 + x cancels."""
    u = 1 + x
    return jnp.where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


def _expm1(x: Array) -> Array:
    """Near 0, where exp(x) - 1 would cancel, Taylor's series."""
    series: Any = 1
    for n in range(10 if x.dtype == np.float32 else 16, 1, -1):
        series = 1 + x / n * series
    return jnp.where(jnp.abs(x) < 0.5, x * series, jnp.exp(x) - 1)


def _logistic(x: Array) -> Array:
    """onnxruntime's Sigmoid loses the digits of the left tail, and is 0 from -18 down."""
    return 1 / (1 + jnp.exp(-x))


def _integer_pow(out: Any, x: Array, y: int) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


def _dot_general(out: Any, a: Array, b: Array, dimension_numbers: Any, **_: Any) -> Array:
    (a_sum, b_sum), (a_batch, b_batch) = dimension_numbers
    a_free = [i for i in range(a.ndim) if i not in (*a_sum, *a_batch)]
    b_free = [i for i in range(b.ndim) if i not in (*b_sum, *b_batch)]

    def grouped(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[i] for i in group) for group in groups]
        return x.astype(out.dtype).transpose([i for g in groups for i in g]).reshape(sizes)

    # Without batch axes, MatMul takes any number of axes on the left, as a linear layer does.
    rows = [[i] for i in a_free] if a_free and not a_batch else [a_free]
    a = grouped(a, *([i] for i in a_batch), *rows, a_sum)
    b = grouped(b, *([i] for i in b_batch), b_sum, b_free)
    return native("MatMul", (*a.shape[:-1], b.shape[-1]), a, b).reshape(out.shape)


def _padded(x: Array, fill: Any, pairs: Sequence[tuple[int, int]]) -> Array:
    if not any(before != 0 or after != 0 for before, after in pairs):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    befores, afters = zip(*pairs, strict=True)
    return native("Pad", shape, x, jnp.asarray(fill, x.dtype), pads=(*befores, *afters))


def _pad(out: Any, x: Array, fill: Any, padding_config: Any) -> Array:
    for axis, (_, _, between) in enumerate(padding_config):
        if between and (size := x.shape[axis]):
            gaps = [(0, between * (i == axis + 1)) for i in range(x.ndim + 1)]
            x = lax.collapse(_padded(jnp.expand_dims(x, axis + 1), fill, gaps), axis, axis + 2)
            x = lax.slice_in_dim(x, 0, size * (between + 1) - between, axis=axis)
    x = _padded(x, fill, [(max(before, 0), max(after, 0)) for before, after, _ in padding_config])
    for axis, (before, after, _) in enumerate(padding_config):
        if min(before, after) < 0:
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    return x


def _conv(out: Any, x: Array, kernel: Array, dimension_numbers: Any, **params: Any) -> Array:
    if params["batch_group_count"] != 1:
        raise NotImplementedError("a convolution with batch groups")
    x_axes, kernel_axes, out_axes = dimension_numbers
    x, kernel = x.transpose(x_axes), kernel.transpose(kernel_axes)
    pairs = params["padding"]
    spread = [
        (min(before, 0), min(after, 0), dilation - 1)
        for (before, after), dilation in zip(pairs, params["lhs_dilation"], strict=True)
    ]
    y = native(
        "Conv",
        [out.shape[i] for i in out_axes],
        _pad(None, x, 0, [(0, 0, 0), (0, 0, 0), *spread]).astype(out.dtype),
        kernel.astype(out.dtype),
        strides=params["window_strides"],
        pads=tuple(max(pair[side], 0) for side in (0, 1) for pair in pairs),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return y.transpose(np.argsort(out_axes))


def _pool(kind: str, fill: float, out: Any, x: Array, **params: Any) -> Array:
    """ONNX pools the last axes of (batch, channels, ...), so the others are moved to the front."""
    edges = zip(params["padding"], params["base_dilation"], strict=True)
    x = _pad(None, x, fill, [(*pair, dilation - 1) for pair, dilation in edges])
    window, strides = params["window_dimensions"], params["window_strides"]
    pooled = [i for i in range(x.ndim) if window[i] != 1 or strides[i] != 1]
    others = [i for i in range(x.ndim) if i not in pooled]
    if not pooled:
        return x
    front = [math.prod(x.shape[i] for i in axes) for axes in (others[:-1], others[-1:])]
    y = native(
        kind,
        [*front, *(out.shape[i] for i in pooled)],
        x.transpose([*others, *pooled]).reshape(*front, *(x.shape[i] for i in pooled)),
        kernel_shape=tuple(window[i] for i in pooled),
        strides=tuple(strides[i] for i in pooled),
        dilations=tuple(params["window_dilation"][i] for i in pooled),
    )
    y = y.reshape([out.shape[i] for i in (*others, *pooled)])
    y = y.transpose(np.argsort([*others, *pooled]))
    return y * math.prod(window) if kind == "AveragePool" else y


def _unstack(out: Any, x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _tile(out: Any, x: Array, reps: Sequence[int]) -> Array:
    shape = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(out.shape)


def _of_arrays(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda out, *xs, **_: fn(*xs)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "clamp": _of_arrays(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "conv_general_dilated": _conv,
    "dot_general": _dot_general,
    "erfc": _of_arrays(lambda x: 1 - lax.erf(x)),
    "exp2": _of_arrays(lambda x: lax.pow(jnp.asarray(2, x.dtype), x)),
    "expm1": _of_arrays(_expm1),
    "integer_pow": _integer_pow,
    "is_finite": _of_arrays(lambda x: jnp.abs(x) < jnp.inf),
    "log1p": _of_arrays(_log1p),
    "logistic": _of_arrays(_logistic),
    "ne": _of_arrays(lambda x, y: ~lax.eq(x, y)),
    "pad": _pad,
    "reduce_and": lambda out, x, axes, **_: jnp.sum(~x, axes, np.int32) == 0,
    "reduce_or": lambda out, x, axes, **_: jnp.sum(x, axes, np.int32) > 0,
    "reduce_window_max": functools.partial(_pool, "MaxPool", -np.inf),
    "reduce_window_min": lambda out, x, **params: -_pool("MaxPool", -np.inf, out, -x, **params),
    "reduce_window_sum": functools.partial(_pool, "AveragePool", 0),
    "rsqrt": _of_arrays(lambda x: 1 / lax.sqrt(x)),
    "square": _of_arrays(lambda x: x * x),
    "stack": lambda out, *xs, axis: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "tile": _tile,
    "unstack": _unstack,
}
