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
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.jaxprs import bind, body, equations, jax_function, literals
from ferrax.graph.rewrites._kinds import is_elementwise
from ferrax.graph.rewrites._patterns import Call, call, match, nearest_sum
from ferrax.graph.rewrites._views import is_float
from ferrax.kernels.portable.numerics import exponent, power_of_two, times_unit


def _arccosh(x: Array) -> Array:
    """Below -1 the value is NaN, but JAX's slope is finite, and so is harmless if it is dropped."""
    return ops.arccosh(jnp.where(x < -1, jax.lax.stop_gradient(x), x))


_PRIMITIVES: dict[str, Callable[..., Array]] = {
    **{"asin": ops.arcsin, "acos": ops.arccos, "atan2": ops.arctan2},
    **{"asinh": ops.arcsinh, "acosh": _arccosh},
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
    depths = range(node.type.ndim + 1)
    return (
        Call(op, node.args) if any(_is_call_of(node, plain, n, **types) for n in depths) else None
    )


def _is_call_of(node: Node, plain: Callable[..., Array], depth: int, **arguments: Any) -> bool:
    """Whether `node` is `plain(**arguments)`, under `depth` `vmap`s over the leading axes of x."""
    return match(node, _vmapped, plain=plain, depth=depth, **arguments) is not None


def _vmapped(plain: Callable[..., Array], depth: int, x: Array, **others: Any) -> Array:
    def fn(x: Array) -> Array:
        return plain(x, **others)

    return functools.reduce(lambda f, _: jax.vmap(f), range(depth), fn)(x)


def prod(node: Node) -> Call | None:
    """`jnp.prod` and `jnp.cumprod`."""
    params = node.equation.params
    if node.primitive == "reduce_prod":
        return call(ops.prod, node.args[0], tuple(map(int, params["axes"])))
    if node.primitive == "cumprod" and not params["reverse"]:
        return call(ops.cumprod, node.args[0], int(params["axis"]))
    return None


def _scaled_axes(node: Node) -> tuple[int, ...] | None:
    """The axes of x that `node` reduces, if it is `nanstd` or a p-norm that may be rescaled."""
    name = jax_function(node.equation)
    total = nearest_sum(node, 0) if name in ("norm", "nanstd") else None
    if total is None:
        return None
    (x, *others), axes = node.args, total[1]
    options: dict[str, Any] = {"x": x.type, "keepdims": node.type.ndim == x.type.ndim}
    plain: Any = jnp.linalg.norm if name == "norm" else jnp.nanstd
    if name == "norm":
        powers = (literals(e) for e in equations(body(node.equation)) if e.primitive.name == "pow")
        options["ord"] = float(next(iter(next(powers, ())), 0))
    elif len(others) == 1 and not others[0].active:
        options["ddof"] = others[0].type
    # The largest element becomes 1/2 or more, and its power must not underflow. In float16 the
    # cotangent, which is scaled the other way, would overflow.
    if not is_float(x) or x.type.dtype == jnp.float16:
        return None
    if not 1 < options.get("ord", 2) < -jnp.finfo(x.type.dtype).minexp / 2:
        return None
    for depth in range(min(axes, default=0) + 1):
        axis = tuple(i - depth for i in axes)
        if _is_call_of(node, plain, depth, axis=axis, **options):
            return axes
    return None


def rescaled(node: Node) -> Call | None:
    """`jnp.nanstd` and p-norms with p > 1, on a row scaled so that its powers stay in range.

    Both are proportional to the size of their argument, and a power of two scales it exactly.
    """
    if (axes := _scaled_axes(node)) is None:
        return None

    def run(x: Array, *others: Any) -> Array:
        peak = jnp.nanmax(jnp.abs(jax.lax.stop_gradient(x)), axes, keepdims=True, initial=0)
        unit = power_of_two(-exponent(peak), x.dtype)
        scaled = times_unit(x, unit)
        return bind(node.equation, [scaled, *others])[0] / unit.reshape(node.type.shape)

    return Call(run, node.args)
