"""The value of a node that depends on no input, such as a causal mask or 1 / sqrt(features)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ferrax.graph.ir.dataflow import Node, inlined

_MOST_ELEMENTS = 2**28  # a mask of 16,384 tokens
_MOST_STEPS = 64  # one after another, which keeps the recursion within Python's limit

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "div": np.divide},
    **dict.fromkeys(("convert_element_type", "stop_gradient", "copy", "pvary"), lambda x: x),
    "select_n": lambda which, if_false, if_true: np.where(which, if_true, if_false),
}


class _Unknown(Exception):
    pass


def constant_value(node: Node) -> np.ndarray | None:
    """An array that broadcasts to the value of `node`, or None if that is not known.

    It has size 1 along each axis that only repeats it, so that a mask costs no more for a batch.
    """
    try:
        with np.errstate(all="ignore"):
            return None if node.active else _evaluate(node, {})
    except _Unknown:
        return None


def constant_scalar(node: Node) -> float | None:
    """The number in every element of `node`, if there is one."""
    value = constant_value(node)
    is_real = value is not None and value.size == 1 and not np.iscomplexobj(value)
    return float(value.item()) if value is not None and is_real else None


def _evaluate(node: Node, known: dict[Node, np.ndarray], depth: int = 0) -> np.ndarray:
    if depth > _MOST_STEPS:
        raise _Unknown
    if node not in known:
        known[node] = np.asarray(_compute(inlined(node), known, depth), node.type.dtype)
    return known[node]


def _compute(node: Node, known: dict[Node, np.ndarray], depth: int) -> Any:
    name, shape = node.primitive, node.type.shape
    is_key = jax.dtypes.issubdtype(node.type.dtype, jax.dtypes.extended)
    if is_key or not all(isinstance(size, int) for size in shape):
        raise _Unknown
    if name is None:
        if (value := node.constant if node.literal is None else node.literal) is None:
            raise _Unknown
        return value
    params = node.equation.params
    if name == "iota":
        size = shape[params["dimension"]]
        return np.arange(size).reshape(_placed([size], [params["dimension"]], len(shape)))
    moves = ("broadcast_in_dim", "transpose", "squeeze", "reshape", "slice")
    if name not in (*_ELEMENTWISE, *moves) or (name == "select_n" and len(node.args) > 3):
        raise _Unknown
    args = [_evaluate(arg, known, depth + 1) for arg in node.args]
    if name in _ELEMENTWISE:
        if math.prod(np.broadcast_shapes(*(x.shape for x in args))) > _MOST_ELEMENTS:
            raise _Unknown
        is_integer = jax.dtypes.issubdtype(node.type.dtype, np.integer)
        if name == "div" and is_integer and not args[1].all():  # XLA and NumPy differ there
            raise _Unknown
        return _ELEMENTWISE[name](*args)  # a quotient of integers is truncated by the caller's cast
    x = args[0]
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        return x.transpose(np.argsort(axes)).reshape(_placed(x.shape, axes, len(shape)))
    if name == "transpose":
        return x.transpose(params["permutation"])
    if name == "squeeze":
        return x.squeeze(params["dimensions"])
    if name == "slice":
        steps = params["strides"] or [1] * x.ndim
        slices = map(slice, params["start_indices"], params["limit_indices"], steps)
        return x[tuple(s if n > 1 else slice(None) for s, n in zip(slices, x.shape, strict=True))]
    if params["dimensions"] is not None or (x.size > 1 and node.type.size > _MOST_ELEMENTS):
        raise _Unknown
    whole = np.broadcast_to(x, node.args[0].type.shape)
    return x.reshape((1,) * len(shape)) if x.size == 1 else whole.reshape(shape)


def _placed(sizes: Any, axes: Any, rank: int) -> list[int]:
    """A shape with these sizes on these axes, and 1 on the others."""
    by_axis = dict(zip(axes, sizes, strict=True))
    return [by_axis.get(axis, 1) for axis in range(rank)]
