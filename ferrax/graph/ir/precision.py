"""The precision of a jaxpr's matrix products and convolutions: reading it, and raising it.

Unless it is told otherwise, an accelerator rounds the float32 operands of a product: to TF32 on
Ampere and newer, and to bfloat16 on a TPU.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from ferrax.graph.ir.jaxprs import equations, opened, with_equations

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_FULL = (Precision.HIGHEST, Precision.HIGHEST)
# Mosaic GPU's products have no precision to choose, and read float32 as TF32.
_TENSOR_CORE_PRODUCTS = ("wgmma", "wgmma_ref", "tcgen05_mma")


class Rounding(NamedTuple):
    """A number format that values are rounded to.

    Attributes:
        roundoff: The largest relative error of one rounding.
        dtype: A dtype that has its range.
    """

    roundoff: float
    name: str
    dtype: Any = jnp.dtype("float32")

    @classmethod
    def to(cls, dtype: Any) -> "Rounding":
        info = jnp.finfo(dtype)
        return cls(float(info.eps) / 2, str(info.dtype), info.dtype)


_TF32 = Rounding(2.0**-10, "TF32")  # 10 bits, and Triton's kernels cut the rest off unrounded
_BFLOAT16 = Rounding(2.0**-8, "bfloat16")
# The coarsest that any back end makes of each, so that no judgement depends on the device.
_MEANINGS: dict[Any, Rounding] = {
    Precision.DEFAULT: _BFLOAT16,
    Precision.HIGH: _TF32,
    DotAlgorithmPreset.DEFAULT: _BFLOAT16,
    DotAlgorithmPreset.TF32_TF32_F32: _TF32,
    DotAlgorithmPreset.TF32_TF32_F32_X3: Rounding(_TF32.roundoff**2, "three-pass TF32"),
    DotAlgorithmPreset.BF16_BF16_BF16: _BFLOAT16,
    DotAlgorithmPreset.BF16_BF16_F32: _BFLOAT16,
    DotAlgorithmPreset.BF16_BF16_F32_X3: Rounding(_BFLOAT16.roundoff**2, "three-pass bfloat16"),
    DotAlgorithmPreset.F16_F16_F16: Rounding.to(jnp.float16),
    DotAlgorithmPreset.F16_F16_F32: Rounding.to(jnp.float16),
    DotAlgorithmPreset.F32_F32_F32: Rounding.to(jnp.float32),
}


def fixed_rounding(equation: JaxprEqn) -> Rounding | None:
    """What an equation asks for its operands to be rounded to, if that is coarser than they are."""
    name, precision = equation.primitive.name, equation.params.get("precision")
    may_round = name in (*PRODUCTS, *_TENSOR_CORE_PRODUCTS, "reduce_precision")
    if not may_round or not (dtypes := _float_dtypes(equation)):
        return None
    own = max(map(Rounding.to, dtypes))
    asked: list[Rounding | None]
    if name in _TENSOR_CORE_PRODUCTS:
        asked = [_TF32] if own.dtype == jnp.float32 else []
    elif name == "reduce_precision":  # to fewer bits than bfloat16 has, it is a quantizer
        bits = equation.params["mantissa_bits"]
        asked = [Rounding(2.0 ** -(bits + 1), f"{bits}-bit")] if bits >= 7 else []
    elif isinstance(precision, DotAlgorithm):
        types = precision.lhs_precision_type, precision.rhs_precision_type
        asked = [Rounding.to(dtype) for dtype in (*types, precision.accumulation_type)]
    elif isinstance(precision, tuple):
        asked = [_MEANINGS.get(each) for each in precision if own.dtype == jnp.float32]
    else:
        asked = [_MEANINGS.get(precision)]
    return max((each for each in asked if each and each.roundoff > own.roundoff), default=None)


def at_full_precision(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with its products changed as by `with_full_precision`. Do not differentiate it."""

    @functools.wraps(fn)
    def run(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        outputs = jaxpr_as_fun(with_full_precision(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return run


def with_full_precision(code: Any, overrule: bool = False) -> Any:
    """A jaxpr or an equation whose float32 products keep all their digits, inside kernels too.

    A product that names its own precision keeps it, unless `overrule`, which also undoes the
    `fixed_rounding` of a `reduce_precision`. Products of half-precision operands stay as they are,
    which `jax.default_matmul_precision` would not leave them: they have nothing to gain. In a
    kernel, so do those with one such operand, of which a TPU would be asked for a float32 product.
    """

    def raised(x: JaxprEqn, in_kernel: bool) -> dict[str, Any]:
        if x.primitive.name in PRODUCTS and (overrule or x.params["precision"] is None):
            sizes = [dtype.itemsize for dtype in _float_dtypes(x)]
            is_wide = (min if in_kernel else max)(sizes, default=0) >= 4
            return {"precision": _FULL} if is_wide else {}
        if overrule and x.primitive.name == "reduce_precision" and fixed_rounding(x):
            return {"mantissa_bits": int(jnp.finfo(*_float_dtypes(x)).nmant)}
        return {}

    return _with_params(code, raised)


def with_one_precision(jaxpr: Any) -> Any:
    """A jaxpr in which float32 matrix products with no precision get the lowest that one names."""

    def is_float32_dot(x: JaxprEqn) -> bool:
        return x.primitive.name == "dot_general" and _float_dtypes(x) == [jnp.float32] * 2

    named = {
        rounding: x.params["precision"]
        for x in filter(is_float32_dot, equations(jaxpr))
        if (rounding := fixed_rounding(x))
    }

    def lowered(x: JaxprEqn, in_kernel: bool) -> dict[str, Any]:
        is_free = named and is_float32_dot(x) and x.params["precision"] is None
        return {"precision": named[max(named)]} if is_free else {}

    return _with_params(jaxpr, lowered)


def names_an_algorithm(equation: JaxprEqn) -> bool:
    """Whether it is a product with a `DotAlgorithm` or a preset, of which a CPU has only some."""
    return isinstance(equation.params.get("precision"), DotAlgorithm | DotAlgorithmPreset)


def _with_params(code: Any, new: Callable[[JaxprEqn, bool], dict[str, Any]]) -> Any:
    """`code` with each equation's parameters updated by `new(equation, is inside a kernel)`."""
    done: dict[Any, Any] = {}  # calls that share a body go on sharing it, and so compile it once

    def changed(x: Any, in_kernel: bool) -> Any:
        if isinstance(x, JaxprEqn):
            inside = in_kernel or x.primitive.name == "pallas_call"
            params = {key: changed(value, inside) for key, value in x.params.items()}
            params |= new(x, in_kernel)
            return x if _same(params.values(), x.params.values()) else x.replace(params=params)
        if isinstance(x, Jaxpr | ClosedJaxpr):
            if (key := (id(x), in_kernel)) not in done:
                steps = [changed(step, in_kernel) for step in opened(x).eqns]
                done[key] = x if _same(steps, opened(x).eqns) else with_equations(x, steps)
            return done[key]
        if isinstance(x, tuple) and not _same(items := [changed(y, in_kernel) for y in x], x):
            return tuple(items) if type(x) is tuple else type(x)(*items)
        return x

    return changed(code, False)


def _same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def _float_dtypes(equation: JaxprEqn) -> list[Any]:
    dtypes = (getattr(v.aval, "dtype", bool) for v in equation.invars)
    return [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
