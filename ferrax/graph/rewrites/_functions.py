"""Rewrites of the less common functions whose JAX gradient loses digits or overflows.

`benchmarks/sweep.py` finds them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax import ops
from ferrax.graph.ir.constants import constant_scalar
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.ir.jaxprs import bind, body, equations, jax_function, opened
from ferrax.graph.rewrites._kinds import is_elementwise
from ferrax.graph.rewrites._patterns import Call, call, match, nearest_sum
from ferrax.kernels.portable.numerics import exponent, power_of_two

_PRIMITIVES: dict[str, Callable[..., Array]] = {
    **{"asin": ops.arcsin, "acos": ops.arccos, "atan2": ops.arctan2},
    **{"asinh": ops.arcsinh, "acosh": ops.arccosh},
}
_CUSTOM_RULES = {"logaddexp": ops.logaddexp, "logaddexp2": ops.logaddexp2}
_CALLS = {
    plain.__name__: (plain, getattr(ops, plain.__name__))
    for plain in (
        jnp.sinc,
        jnp.i0,
        jax.nn.soft_sign,
        jax.nn.squareplus,
        jax.nn.mish,
        jax.nn.softplus,
    )
}


def elementwise(node: Node) -> Call | None:
    """`logaddexp`, `softplus`, `mish`, `sinc`, `arcsin`, `arctan2` and the like."""
    name = jax_function(node.equation)
    if node.primitive in _PRIMITIVES:
        return Call(_PRIMITIVES[node.primitive], node.args)
    if node.primitive == "custom_jvp_call" and name in _CUSTOM_RULES:
        return Call(_CUSTOM_RULES[name], node.args) if is_elementwise(body(node.equation)) else None
    if name not in _CALLS:
        return None
    plain, op = _CALLS[name]
    types = dict(zip(("x", "b"), (arg.type for arg in node.args), strict=False))
    for depth in range(node.type.ndim + 1):
        if match(node, _vmapped, plain=plain, depth=depth, **types):
            return Call(op, node.args)
    return None


def _vmapped(plain: Callable[..., Array], depth: int, x: Array, **others: Array) -> Array:
    def fn(x: Array) -> Array:
        return plain(x, *others.values())

    return functools.reduce(lambda f, _: jax.vmap(f), range(depth), fn)(x)


def prod(node: Node) -> Call | None:
    """`jnp.prod` and `jnp.cumprod`."""
    params = node.equation.params
    if node.primitive == "reduce_prod":
        return call(ops.prod, node.args[0], tuple(map(int, params["axes"])))
    if node.primitive == "cumprod" and not params["reverse"]:
        return call(ops.cumprod, node.args[0], int(params["axis"]))
    return None


def _can_be_rescaled(node: Node, power: float) -> bool:
    """Whether scaling the rows of a call's first argument scales its results, in the same order."""
    x, *others = node.args
    # The largest element becomes 1/2 or more, and its power must not underflow. In float16 the
    # cotangent, which is scaled the other way, would overflow.
    if x.type.dtype == jnp.float16 or not 1 < power < -jnp.finfo(x.type.dtype).minexp / 2:
        return False
    inner = opened(body(node.equation))
    # A given mean would not be scaled, and an element that `where` hides could set the scale.
    names = inner.debug_info.arg_names
    if others and not (names and {*names[1:]} <= {"ddof", "correction"}):
        return False
    is_reordered = any(step.primitive.name == "transpose" for step in equations(inner))  # by `vmap`
    return not (is_reordered or any(other.active or other.type.ndim for other in others))


def rescaled(node: Node) -> Call | None:
    """`jnp.nanstd` and p-norms with p > 1, on a row scaled so that its powers stay in range.

    Both are proportional to the size of their argument, and a power of two scales it exactly.
    """
    name = jax_function(node.equation)
    is_p_norm = name == "norm" and inlined(node).primitive == "pow"
    if not (is_p_norm or name in ("nanstd", "_nanstd")):
        return None
    power = 1 / (constant_scalar(inlined(node).args[1]) or -1) if is_p_norm else 2
    total = nearest_sum(node, 0) if _can_be_rescaled(node, power) else None
    if total is None or total[0].shape != node.args[0].type.shape:
        return None
    kept = [size for axis, size in enumerate(total[0].shape) if axis not in total[1] and size != 1]
    if kept != [size for size in node.type.shape if size != 1]:
        return None

    def run(x: Array, *others: Any) -> Array:
        peak = jnp.nanmax(jnp.abs(jax.lax.stop_gradient(x)), total[1], keepdims=True, initial=0)
        unit = power_of_two(-exponent(peak), x.dtype)
        return bind(node.equation, [x * unit, *others])[0] / unit.reshape(node.type.shape)

    return Call(run, node.args)
