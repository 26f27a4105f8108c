"""JAX primitives that are one ONNX operator, or nearly.

Each entry takes the builder, the type of the result, the operands and the primitive's parameters.
It returns the name of the result, or a list of names.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ferrax.graph.onnx._builder import Builder, Value, element_type

_ELEMENTWISE = {
    **{
        name: name.title()
        for name in (
            *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "cos"),
            *("cosh", "div", "erf", "exp", "floor", "log", "max", "min", "mul", "neg", "pow"),
            *("sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh"),
        )
    },
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_UNCHANGED = (
    *("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint"),
    "stop_gradient",
)


def _elementwise(kind: str, b: Builder, out: Any, *xs: Value, **_: Any) -> str:
    return b.op(kind, *xs)


def _logical(kind: str, b: Builder, out: Any, *xs: Value) -> str:
    return b.op(kind if out.dtype == bool else f"Bitwise{kind}", *xs)


def _cast(b: Builder, out: Any, x: Value, **_: Any) -> str:
    return x.name if x.dtype == out.dtype else b.op("Cast", x, to=element_type(out.dtype))


def _reshape(b: Builder, out: Any, x: Value, **params: Any) -> str:
    order = params.get("dimensions")
    name = x.name if order is None else b.op("Transpose", x, perm=order)
    return b.op("Reshape", name, b.ints(out.shape), allowzero=1)


def _broadcast(b: Builder, out: Any, x: Value, broadcast_dimensions: Any, **_: Any) -> str:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        raise NotImplementedError("a broadcast that reorders axes")
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    new = [axis for axis in range(out.ndim) if axis not in sizes]
    name = b.op("Unsqueeze", x, b.ints(new)) if new else x.name
    if out.shape == tuple(sizes.get(axis, 1) for axis in range(out.ndim)):
        return name
    return b.op("Expand", name, b.ints(out.shape))


def _select(b: Builder, out: Any, which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise NotImplementedError("select_n with an integer index")
    no, yes = cases
    if out.dtype == bool:  # onnxruntime has no Where for booleans
        return b.op("Or", b.op("And", which, yes), b.op("And", b.op("Not", which), no))
    return b.op("Where", which, yes, no)


def _slice(
    b: Builder, out: Any, x: Value, start_indices: Any, limit_indices: Any, strides: Any
) -> str:
    vectors = start_indices, limit_indices, range(out.ndim), strides or [1] * out.ndim
    return b.op("Slice", x, *map(b.ints, vectors)) if out.ndim else x.name


def flip(b: Builder, x: Value | str, axes: Sequence[int]) -> str:
    last, before_first = [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes)
    return b.op("Slice", x, *map(b.ints, (last, before_first, axes, last)))


def _split(b: Builder, out: Any, x: Value, sizes: Any, axis: int) -> list[str]:
    names = [b.fresh("Split") for _ in sizes]
    b.node("Split", [x, b.ints(sizes)], names, axis=axis)
    return names


def _dynamic_slice(b: Builder, out: Any, x: Value, *starts: Value, slice_sizes: Any) -> str:
    """As in JAX, the window is moved to lie within the array."""
    vectors = (b.op("Unsqueeze", start, b.ints([0])) for start in starts)
    start = b.op("Cast", b.op("Concat", *vectors, axis=0), to=element_type(np.int64))
    room = b.ints([size - taken for size, taken in zip(x.shape, slice_sizes, strict=True)])
    start = b.op("Min", b.op("Max", start, b.ints([0])), room)
    return b.op("Slice", x, start, b.op("Add", start, b.ints(slice_sizes)))


def _size_as_value(b: Builder, out: Any, dim: Any) -> str:
    return b.op("Cast", b.op("Squeeze", b.ints([dim])), to=element_type(out.dtype))


def _iota(b: Builder, out: Any, dimension: int, **_: Any) -> str:
    zero, length, one = (b.op("Squeeze", b.ints([n])) for n in (0, out.shape[dimension], 1))
    line = b.op("Cast", b.op("Range", zero, length, one), to=element_type(out.dtype))
    return _broadcast(b, out, Value(line, (out.shape[dimension],), out.dtype), [dimension])


def _as_numbers(b: Builder, x: Value) -> str:
    """ONNX reduces no booleans."""
    return b.op("Cast", x, to=element_type(np.int32)) if x.dtype == bool else x.name


def _reduce(kind: str, b: Builder, out: Any, x: Value, axes: Any, **_: Any) -> str:
    name = b.op(kind, _as_numbers(b, x), b.ints(axes), keepdims=0, noop_with_empty_axes=1)
    return b.op("Cast", name, to=element_type(bool)) if x.dtype == bool else name


def _arg_reduce(kind: str, b: Builder, out: Any, x: Value, axes: Any, **_: Any) -> str:
    index = b.op(kind, _as_numbers(b, x), axis=axes[0], keepdims=0)
    return b.op("Cast", index, to=element_type(out.dtype))


def _top_k(b: Builder, out: Any, x: Value, k: int, axis: int = -1, **_: Any) -> list[str]:
    values, indices = b.fresh("TopK"), b.fresh("TopK")
    b.node("TopK", [x, b.ints([k])], [values, indices], axis=axis)
    return [values, b.op("Cast", indices, to=element_type(np.int32))]


def _round(b: Builder, out: Any, x: Value, rounding_method: Any) -> str:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise NotImplementedError("rounding ties away from zero")
    return b.op("Round", x)


def _platform_index(b: Builder, out: Any, platforms: Sequence[Any]) -> str:
    """The index of the default branch, or else that of the CPU's."""
    usable = [i for i, names in enumerate(platforms) if names is None or "cpu" in names]
    if not usable:
        raise NotImplementedError("code that is only for an accelerator")
    return b.constant(np.array(usable[-1], out.dtype))


def _native(b: Builder, out: Any, *xs: Value, kind: str, attributes: Any, **_: Any) -> str:
    """The primitive that decompositions bind."""
    if kind == "Pad":  # its widths are an input, between the array and the fill value
        return b.op(kind, xs[0], b.ints(dict(attributes)["pads"]), xs[1])
    return b.op(kind, *xs, **dict(attributes))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, kind) for name, kind in _ELEMENTWISE.items()},
    **{name: functools.partial(_logical, name.title()) for name in ("and", "not", "or", "xor")},
    **{
        f"reduce_{name}": functools.partial(_reduce, f"Reduce{name.title()}")
        for name in ("max", "min", "prod", "sum")
    },
    **dict.fromkeys(_UNCHANGED, lambda b, out, /, *xs, **_: [x.name for x in xs]),
    "argmax": functools.partial(_arg_reduce, "ArgMax"),
    "argmin": functools.partial(_arg_reduce, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda b, out, *xs, dimension: b.op("Concat", *xs, axis=dimension),
    "convert_element_type": _cast,
    "cumsum": lambda b, out, x, axis, reverse: b.op(
        "CumSum", x, b.constant(np.array(axis)), reverse=int(reverse)
    ),
    "dim_as_value": _size_as_value,
    "dynamic_slice": _dynamic_slice,
    "iota": _iota,
    "onnx_operator": _native,
    "platform_index": _platform_index,
    "rem": lambda b, out, x, y: b.op("Mod", x, y, fmod=1),
    "reshape": _reshape,
    "rev": lambda b, out, x, dimensions: flip(b, x, dimensions) if dimensions else x.name,
    "round": _round,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda b, out, x, dimensions: b.op("Squeeze", x, b.ints(dimensions)),
    "top_k": _top_k,
    "transpose": lambda b, out, x, permutation: b.op("Transpose", x, perm=permutation),
}
