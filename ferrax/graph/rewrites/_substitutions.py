"""Rewrites that give plain JAX code Ferrax's rules. Each replaces a node by the equal op."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ferrax import losses, ops
from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import body, jax_function
from ferrax.graph.rewrites._patterns import (
    Call,
    call,
    is_one,
    match,
    nearest,
    nearest_sum,
    operands,
)
from ferrax.ops.pooling import max_pool as _max_pool
from ferrax.rules import Op
from ferrax.rules.selection import current


def _replace_primitive(node: Node, name: str, op: Op[...]) -> Call | None:
    args = operands(node, name, op) if node.primitive == name else None
    return None if args is None else Call(op, kwargs=dict(zip(op.rule.operands, args, strict=True)))


def _replace_function(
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
    return (
        _replace_primitive(node, "div", ops.div) if node.args[1:] and node.args[1].active else None
    )


def swish(node: Node) -> Call | None:
    """`jax.nn.silu(x)`."""
    if jax_function(node.equation) != "silu":
        return None
    return _replace_function(node, jax.nn.silu, ops.swish, x=node.args[0].type)


def gelu(node: Node) -> Call | None:
    """`jax.nn.gelu(x)` in its tanh form."""
    if node.primitive != "mul" or not nearest(node, lambda each: each.primitive == "tanh", 3):
        return None
    return _replace_function(node, jax.nn.gelu, ops.gelu, x=node.args[0].type)


def _replace_reduction(
    node: Node, plain: Callable[..., Any], op: Op[...], depth: int
) -> Call | None:
    total = nearest_sum(node, depth)
    if total is None:
        return None
    x, axes = total
    mask = nearest(node, lambda each: each.type.dtype == bool, 1)
    found = _replace_function(node, plain, op, x=x, axis=axes, where=mask and mask.type)
    return found or _replace_vmapped(node, plain, op, axis=axes)


def _replace_vmapped(
    node: Node, plain: Callable[..., Any], op: Op[...], **options: Any
) -> Call | None:
    """Match `plain` under a `vmap` over an inner axis, which adds a transpose to its trace."""

    def is_shift(each: Node) -> bool:
        return each.primitive == "sub" and each.args[0].primitive == "transpose"

    result = Graph(body(node.equation)).outputs[0] if jax_function(node.equation) else node
    shift = nearest(result, is_shift, 7)
    if shift is None:
        return None
    moved = shift.args[0]
    order = tuple(map(int, moved.equation.params["permutation"]))
    x = moved.args[0].type.update(dtype=node.type.dtype)
    found = match(node, _vmapped, plain=plain, order=order, x=x, **options)
    return call(op, x=call(jnp.transpose, found["x"], order), **options) if found else None


def _vmapped(plain: Any, order: tuple[int, ...], x: jax.Array, axis: Any, **options: Any) -> Any:
    """`plain(x.transpose(order), axis)`, with a `vmap` for each axis that goes to the front."""
    count = next(n for n in range(len(order)) if list(order[n:]) == sorted(order[n:]))
    fn = functools.partial(plain, axis=tuple(i - count for i in axis), **options)
    for n in reversed(range(count)):
        fn = jax.vmap(fn, sorted(order[n:]).index(order[n]))
    return fn(x)


def softmax(node: Node) -> Call | None:
    """`jax.nn.softmax(x)` and `exp(x) / exp(x).sum(axis, keepdims=True)`."""
    if node.primitive not in ("div", "jit", "custom_jvp_call"):
        return None
    depth = {"div": 2, "jit": 3, "custom_jvp_call": 0}[node.primitive]
    found = _replace_reduction(node, jax.nn.softmax, ops.softmax, depth)
    if found or node.primitive != "div" or not (total := nearest_sum(node.args[1], 1)):
        return found
    return _replace_function(
        node, _naive_softmax, ops.softmax, x=total[0], axis=total[1]
    ) or _replace_function(node, _naive_flat_softmax, ops.softmax, x=total[0], axis=total[1])


def _naive_softmax(x: jax.Array, axis: Any) -> jax.Array:
    return jnp.exp(x) / jnp.exp(x).sum(axis, keepdims=True)


def _naive_flat_softmax(x: jax.Array, axis: Any) -> jax.Array:
    return jnp.exp(x) / jnp.exp(x).sum()


def log_softmax(node: Node) -> Call | None:
    """`jax.nn.log_softmax(x)`."""
    if jax_function(node.equation) != "log_softmax":
        return None
    return _replace_reduction(node, jax.nn.log_softmax, ops.log_softmax, 0)


def logsumexp(node: Node) -> Call | None:
    """`jax.nn.logsumexp(x)`."""
    if node.primitive == "add" and node.args[0].primitive == "log":
        total = nearest_sum(node.args[0], 3)
    else:
        total = nearest_sum(node, 0) if node.primitive == "custom_jvp_call" else None
    if total is None:
        return None
    x, axes = total
    options = {"axis": axes, "keepdims": x.ndim == node.type.ndim}
    found = _replace_function(node, _logsumexp, ops.logsumexp, x=x, **options)
    return found or _replace_vmapped(node, _logsumexp, ops.logsumexp, **options)


def _logsumexp(x: jax.Array, axis: Any, keepdims: bool) -> jax.Array:
    return jax.nn.logsumexp(x, axis, keepdims=keepdims)


def cross_entropy(node: Node) -> Call | None:
    """`optax.softmax_cross_entropy_with_integer_labels`, with the mean or sum of its rows."""
    rows = node
    while rows.primitive in ("div", "reduce_sum"):
        rows = rows.args[0]
    if rows.primitive != "sub" or rows.args[1].primitive != "jit":
        return None
    logits = nearest_sum(rows.args[0], 3)
    labels = nearest(
        rows.args[1],
        lambda each: (
            jnp.issubdtype(each.type.dtype, jnp.integer)
            and each.type.shape == rows.type.shape
            and each.literal is None
        ),
        3,
    )
    if logits is None or labels is None:
        return None
    reduction = {"div": "mean", "reduce_sum": "sum", "sub": "none"}[node.equation.primitive.name]
    found = match(node, _optax_loss, logits=logits[0], labels=labels.type, reduction=reduction)
    if found is None:
        return None
    wrapped = call(_wrap_negative, found["labels"], logits[0].shape[-1])
    return Call(losses.cross_entropy, kwargs=found | {"labels": wrapped})


def _optax_loss(logits: jax.Array, labels: jax.Array, reduction: str) -> jax.Array:
    rows = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return rows if reduction == "none" else getattr(rows, reduction)()


def _wrap_negative(labels: jax.Array, classes: int) -> jax.Array:
    """Add `classes` to negative labels. optax counts those from the end, and code that masks
    padding relies on that."""
    labels = labels.astype(int)
    return jnp.where(labels < 0, labels + classes, labels)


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
    if node.primitive != "conv_general_dilated" or current.value.device.platform != "cpu":
        return None
    params, rank = node.equation.params, node.type.ndim
    data, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    if params["dimension_numbers"] != (data, kernel, data) or params["batch_group_count"] != 1:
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
