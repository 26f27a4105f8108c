"""NumPy functions that compute what JAX's common primitives do."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, primitives

Function = Callable[..., Any]


def _maximum(a: Any, b: Any) -> Any:
    """XLA counts -0 as less than 0, and NumPy as equal. A later `1 / x` tells them apart."""
    return np.where((a == b) & np.signbit(b), a, np.where(a == b, b, np.maximum(a, b)))


def _minimum(a: Any, b: Any) -> Any:
    return -_maximum(-a, -b)


def _largest(x: Any, axes: tuple[int, ...]) -> Any:
    largest = np.maximum.reduce(x, axes)
    return np.where(np.signbit(x).all(axes), largest, largest + 0.0)  # -0 + 0 is 0


# These treat each element alone, and broadcast as NumPy does.
_FOR_ANY_DTYPE: dict[str, Function] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "abs": np.abs, "sign": np.sign, "square": np.square, "max": np.maximum, "min": np.minimum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "shift_left": np.left_shift,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}  # fmt: skip
_FOR_FLOATS: dict[str, Function] = {
    "div": np.divide, "rem": np.fmod, "sqrt": np.sqrt, "exp": np.exp,
    "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sin": np.sin,
    "cos": np.cos, "tan": np.tan, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh, "floor": np.floor,
    "ceil": np.ceil, "is_finite": np.isfinite, "max": _maximum, "min": _minimum,
    "pow": np.float_power,  # np.power takes a square root for 0.5, which differs at -0 and -inf
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "sign": lambda x: np.copysign(np.sign(x), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum,
    "reduce_min": np.minimum, "reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or,
}  # fmt: skip


def numpy_function(equation: Any) -> Function | None:
    """A function from an equation's operands to its result, or `None` if there is none here.

    Arithmetic on floats narrower than float64 is left to XLA, whose rounding it has to show.
    """
    name, avals = equation.primitive.name, [v.aval for v in (*equation.invars, *equation.outvars)]
    if equation.primitive not in _own_primitives():
        return None
    if not all(isinstance(aval.dtype, np.dtype) for aval in avals):  # such as random keys
        return None
    if function := _moving(name, equation.params, avals[: len(equation.invars)], avals[-1]):
        return function
    floats = (np.float32, np.float64) if name == "convert_element_type" else (np.float64,)
    if not all(aval.dtype.kind in "biu" or aval.dtype in floats for aval in avals):
        return None
    if name in _FOR_FLOATS and avals[0].dtype == np.float64:
        return _FOR_FLOATS[name]
    if name in _FOR_ANY_DTYPE:
        widens = equation.params.get("out_dtype") not in (None, avals[0].dtype)
        return None if widens else _FOR_ANY_DTYPE[name]
    return _computing(name, equation.params, avals[:-1], avals[-1])


@functools.cache
def _own_primitives() -> set[Any]:
    """JAX's primitives. A user's may have the same name as one of them."""
    members = (*vars(jax.lax).values(), *vars(primitives).values())
    return {member for member in members if isinstance(member, Primitive)}


def _computing(name: str, params: Any, inputs: Sequence[Any], output: Any) -> Function | None:
    shape, dtype = output.shape, output.dtype
    match name:
        case "convert_element_type" if inputs[0].dtype.kind != "f" or dtype.kind in "fb":
            return lambda x: x.astype(dtype)  # from a float to an integer, only XLA saturates
        case "integer_pow" if dtype.kind == "f":
            return lambda x: np.power(x, float(params["y"]))
        case "shift_right_arithmetic" | "shift_right_logical":
            kind = np.dtype(f"{'u' if name.endswith('logical') else 'i'}{dtype.itemsize}")
            return lambda x, places: (x.view(kind) >> places.view(kind)).view(dtype)
        case "dot_general" if all(x.dtype == np.float64 for x in inputs):
            return _dot(params["dimension_numbers"], [x.shape for x in inputs], shape)
        case "reduce_max" if dtype.kind == "f" and inputs[0].size:
            return lambda x: _largest(x, params["axes"])
        case "reduce_min" if dtype.kind == "f" and inputs[0].size:
            return lambda x: -_largest(-x, params["axes"])
        case _ if name in _REDUCTIONS and inputs[0].size:
            return functools.partial(_REDUCTIONS[name].reduce, axis=params["axes"], dtype=dtype)
    return None


def _moving(name: str, params: Any, inputs: Sequence[Any], output: Any) -> Function | None:
    """A function for a primitive that does no arithmetic, and so takes any dtype."""
    shape, dtype = output.shape, output.dtype
    match name:
        case "bitcast_convert_type" if inputs[0].shape == shape:
            return lambda x: x.view(dtype)
        case "select_n" if len(inputs) == 3:
            return lambda which, first, second: np.where(which, second, first)
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(shape)
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "rev":
            return lambda x: np.flip(x, params["dimensions"]).copy()
        case "concatenate":
            return lambda *xs: np.concatenate(xs, params["dimension"])
        case "stack":
            return lambda *xs: np.stack(xs, params["axis"])
        case "empty" | "empty2":
            return lambda: np.zeros(shape, dtype)
        case "iota":
            return lambda: np.indices(shape, dtype)[params["dimension"]]
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            window = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: x[window]
        case "split":
            cuts = np.cumsum(params["sizes"][:-1], dtype=int)
            return lambda x: np.split(x, cuts, params["axis"])
        case "dynamic_slice":
            return lambda x, *starts: x[_window(x.shape, starts, shape)]
        case "dynamic_update_slice":
            return lambda x, new, *starts: _written(
                np.array(x), _window(shape, starts, new.shape), new
            )
        case "pad" if all(min(config) >= 0 for config in params["padding_config"]):
            pairs = zip(params["padding_config"], shape, strict=True)
            inside = tuple(slice(low, n - high, gap + 1) for (low, high, gap), n in pairs)
            return lambda x, padding: _written(np.full(shape, padding), inside, x)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            if list(sizes) == sorted(sizes):
                if output.size == inputs[0].size > 0:
                    return lambda x: x.reshape(shape)
                kept = [sizes.get(axis, 1) for axis in range(len(shape))]
                return lambda x: _written(np.empty(shape, dtype), ..., x.reshape(kept))
    return None


def _written(x: np.ndarray, where: Any, new: Any) -> np.ndarray:
    x[where] = new
    return x


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    """A window that would reach outside the array is moved inside it."""
    axes = zip(shape, starts, sizes, strict=True)
    moved = (min(max(int(start), 0), n - size) for n, start, size in axes)
    return tuple(slice(start, start + size) for start, size in zip(moved, sizes, strict=True))


def _dot(numbers: Any, shapes: Sequence[tuple[int, ...]], result: tuple[int, ...]) -> Function:
    def as_matrices(side: int) -> Function:
        """Gives an operand the shape (batch, free, contracted)."""
        contracted, batch, shape = numbers[0][side], numbers[1][side], shapes[side]
        free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
        sizes = [math.prod(shape[axis] for axis in axes) for axes in (batch, free, contracted)]
        return lambda x: x.transpose((*batch, *free, *contracted)).reshape(sizes)

    left, right = as_matrices(0), as_matrices(1)
    return lambda a, b: (left(a) @ right(b).swapaxes(1, 2)).reshape(result)
