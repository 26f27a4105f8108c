"""Rewrites that give plain JAX code Ferrax's rules. Each replaces a node by the equal op."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ferrax import ops
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.jaxprs import jax_function
from ferrax.graph.rewrites._patterns import (
    Call,
    call,
    is_one,
    match,
    nearest,
    operands,
)
from ferrax.ops.pooling import max_pool as _max_pool
from ferrax.rules import Op


def _replace_primitive(node: Node, name: str, op: Op[...]) -> Call | None:
    args = operands(node, name, op) if node.primitive == name else None
    return None if args is None else Call(op, kwargs=dict(zip(op.rule.operands, args, strict=True)))


def replace_function(
    node: Node, plain: Callable[..., Any], op: Op[...], **arguments: Any
) -> Call | None:
    found = match(node, plain, **arguments)
    return None if found is None else Call(op, kwargs=found)


def exponent_of(node: Node) -> Node | None:
    """x, if `node` is exp(x)."""
    args = operands(node, "exp", ops.exp)
    return args[0] if args and args[0].type.shape == node.type.shape else None


def one_plus(node: Node) -> Node | None:
    """x, if `node` is 1 + x."""
    args = operands(node, "add", ops.add) or ()
    for a, b in zip(args, args[::-1], strict=True):
        if is_one(a) and b.type.shape == node.type.shape:
            return b
    return None


def sigmoid(node: Node) -> Call | None:
    """`jax.nn.sigmoid(x)` and `1 / (1 + exp(-x))`."""
    if node.primitive == "div" and is_one(node.args[0]):
        power = one_plus(node.args[1])
        x = power and exponent_of(power)
        if x and x.type.shape == node.type.shape:
            return call(ops.sigmoid, x=call(jnp.negative, x))
    return _replace_primitive(node, "logistic", ops.sigmoid)


def tanh(node: Node) -> Call | None:
    """`jnp.tanh(x)`."""
    return _replace_primitive(node, "tanh", ops.tanh)


def expm1(node: Node) -> Call | None:
    """`jnp.expm1(x)`, and so `jax.nn.elu`, `celu` and `selu`."""
    return _replace_primitive(node, "expm1", ops.expm1)


def div(node: Node) -> Call | None:
    """`a / b`, where `b` gets a gradient."""
    if node.primitive != "div" or not (divisor := node.args[1]).active:
        return None
    # JAX's own derivative of this quotient is then part of the function. The op would sum in
    # float32 what must cancel against terms that were rounded, as in a saturated softmax.
    is_differentiated = any(
        user and user.primitive == "integer_pow" and user.equation.params["y"] == -2
        for user in divisor.users
    )
    if is_differentiated and node.type.dtype == jax.dtypes.bfloat16:
        return None
    return _replace_primitive(node, "div", ops.div)


def swish(node: Node) -> Call | None:
    """`jax.nn.silu(x)`."""
    if jax_function(node.equation) != "silu":
        return None
    return replace_function(node, jax.nn.silu, ops.swish, x=node.args[0].type)


def gelu(node: Node) -> Call | None:
    """`jax.nn.gelu(x)` in its tanh form."""
    if node.primitive != "mul" or not nearest(node, lambda each: each.primitive == "tanh", 3):
        return None
    return replace_function(node, jax.nn.gelu, ops.gelu, x=node.args[0].type)


def max_pool(node: Node) -> Call | None:
    """`nnx.max_pool`, and any `lax.reduce_window` of maxima with its channels last."""
    if node.primitive != "reduce_window_max":
        return None
    params = node.equation.params
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    axes = list(
        zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
    )
    untouched = (1, 1, (0, 0))
    if not axes or axes.pop() != untouched:
        return None
    while len(axes) > 1 and axes[0] == untouched:
        del axes[0]
    if not axes:
        return None
    sizes, strides, padding = zip(*axes, strict=True)
    return call(_max_pool, x=node.args[0], window_shape=sizes, strides=strides, padding=padding)


def conv(node: Node) -> Call | None:
    """On a CPU, a convolution with its channels last, as `nnx.Conv` has them."""
    if node.primitive != "conv_general_dilated":
        return None
    params, rank = node.equation.params, node.type.ndim
    data, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    is_plain = rank > 2 and params["batch_group_count"] == 1
    if not is_plain or params["dimension_numbers"] != (data, kernel, data):
        return None
    return call(
        ops.conv,
        *node.args,
        strides=params["window_strides"],
        padding=params["padding"],
        input_dilation=params["lhs_dilation"],
        kernel_dilation=params["rhs_dilation"],
        feature_group_count=params["feature_group_count"],
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
