"""Rewrites that fuse several ops into one, which avoids an overflow or saves memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

from ferrax import losses, ops
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.jaxprs import bind, jax_function
from ferrax.graph.rewrites import _norms, _substitutions
from ferrax.graph.rewrites._patterns import (
    Call,
    NearMiss,
    arguments_of,
    call,
    declared,
    feeds_only,
    is_one,
    match,
    operands,
)
from ferrax.graph.rewrites._substitutions import exponent_of, one_plus
from ferrax.graph.rewrites._views import is_float
from ferrax.ops.fused_norms import pooled_batch_norm, rectified_batch_norm
from ferrax.rules.selection import current

Finder = Callable[[Node], Call | None]

# Fewer logits than this fit in the cache, so computing them in chunks would only cost time.
LARGE_LOGITS = 2**21


def _is_cast(node: Node) -> bool:
    return node.primitive == "convert_element_type" and is_float(node) and is_float(node.args[0])


def _indexing(node: Node) -> Callable[..., Any] | None:
    """`node` as a function of its arguments, if it only indexes or rearranges the first one.

    Such a step commutes with a log. An index out of range may give NaN, but no other fill value.
    """
    if node.equation and jax_function(node.equation) == "take_along_axis":
        types = {"arr": node.args[0].type, "indices": node.args[1].type}
        axes = (
            i for i in range(node.type.ndim) if match(node, jnp.take_along_axis, **types, axis=i)
        )
        return next((functools.partial(jnp.take_along_axis, axis=i) for i in axes), None)
    moves = ("broadcast_in_dim", "dynamic_slice", "reshape", "slice", "squeeze", "transpose")
    if node.primitive == "gather":
        mode, fill = node.equation.params["mode"], node.equation.params["fill_value"]
        if mode == GatherScatterMode.FILL_OR_DROP and fill is not None and not math.isnan(fill):
            return None
    elif node.primitive not in moves:
        return None
    return lambda *xs: bind(node.equation, xs)[0]


def _through_indexing(node: Node, find: Finder) -> Call | None:
    """Apply `find` to the value that `node` is indexed, reshaped or cast from, and apply the same
    indexing to the replacement.

    The replacement is computed in the widest dtype among those steps, and rounded once.
    """
    moves, dtype, source = [], node.type.dtype, node
    while (move := _indexing(source)) or _is_cast(source):
        moves += [(move, source.args[1:])] if move else []
        source = source.args[0]
        dtype = max(dtype, source.type.dtype, key=lambda each: each.itemsize)
    found = find(source)
    if found is None:
        return None
    is_cast = not dtype == source.type.dtype == node.type.dtype
    found = _widened(found, dtype) if is_cast else found
    for move, others in reversed(moves):
        found = call(move, found, *others)
    return call(jnp.astype, found, node.type.dtype) if is_cast else found


def _widened(x: Any, dtype: Any) -> Any:
    """A node, or a call with all its nodes, in `dtype` where they have a narrower float."""
    if isinstance(x, Call):
        kwargs = {name: _widened(arg, dtype) for name, arg in x.kwargs.items()}
        return Call(x.fn, [_widened(arg, dtype) for arg in x.args], kwargs)
    narrow = isinstance(x, Node) and is_float(x) and x.type.dtype.itemsize < dtype.itemsize
    return call(jnp.astype, x, dtype) if narrow else x


def _log_of(node: Node, logarithm: Finder) -> Call | None:
    """If `node` is log(x), apply `logarithm` to x. Indexing in between is moved after the log."""
    args = operands(node, "log", ops.log)
    return _through_indexing(args[0], logarithm) if args else None


def log_of_softmax(node: Node) -> Call | None:
    """`log(softmax(x))` becomes `log_softmax(x)`."""

    def logarithm(inner: Node) -> Call | None:
        found = arguments_of(inner, ops.softmax, _substitutions.softmax)
        return Call(ops.log_softmax, kwargs=found) if found else None

    return _log_of(node, logarithm)


def log_of_sigmoid(node: Node) -> Call | None:
    """`log(sigmoid(x))` and `log(1 - sigmoid(x))` become `log_sigmoid(x)` and `log_sigmoid(-x)`."""

    def of_complement(p: Node) -> Call | None:
        found = arguments_of(p, ops.sigmoid, _substitutions.sigmoid)
        return call(ops.log_sigmoid, call(jnp.negative, found["x"])) if found else None

    def logarithm(inner: Node) -> Call | None:
        args = operands(inner, "sub", ops.sub)
        if args and is_one(args[0]) and args[1].type.shape == inner.type.shape:
            return of_complement(args[1])
        found = arguments_of(inner, ops.sigmoid, _substitutions.sigmoid)
        return call(ops.log_sigmoid, found["x"]) if found else None

    if args := operands(node, "log1p", ops.log1p):
        negated = operands(args[0], "neg", ops.neg)
        return of_complement(negated[0]) if negated else None
    return _log_of(node, logarithm)


def log_of_sum_exp(node: Node) -> Call | None:
    """`log(sum(exp(x)))`, `log(exp(a) + exp(b))` and `log(1 + exp(x))` cannot overflow."""

    def softplus(power: Node | None) -> Call | None:
        x = power and exponent_of(power)
        return call(ops.softplus, x) if x else None

    def logarithm(inner: Node) -> Call | None:
        if inner.primitive == "reduce_sum":
            terms = inner.args[0]  # in half precision, they are widened first
            x = exponent_of(terms.args[0] if terms.primitive == "convert_element_type" else terms)
            wide = x and call(jnp.astype, x, terms.type.dtype)
            return call(ops.logsumexp, wide, tuple(inner.equation.params["axes"])) if x else None
        if total := declared(inner, ops.sum):
            x = exponent_of(total["x"])
            return Call(ops.logsumexp, kwargs=total | {"x": x}) if x else None
        exponents = [exponent_of(arg) for arg in operands(inner, "add", ops.add) or ()]
        if exponents and all(exponents):
            return call(ops.logaddexp, *exponents)
        return softplus(one_plus(inner))

    args = operands(node, "log1p", ops.log1p)
    return softplus(args[0]) if args else _log_of(node, logarithm)


def sigmoid_into_bce(node: Node) -> Call | None:
    """`binary_cross_entropy(sigmoid(x), y)` becomes `binary_cross_entropy_with_logits(x, y)`."""
    loss = declared(node, losses.binary_cross_entropy)
    if loss is None:
        return None

    def logits(inner: Node) -> Call | None:
        found = arguments_of(inner, ops.sigmoid, _substitutions.sigmoid)
        return call(lambda x: x, found["x"]) if found else None

    x = _through_indexing(loss.pop("probabilities"), logits)
    return x and call(losses.binary_cross_entropy_with_logits, x, **loss)


def _projection(node: Node) -> dict[str, Any] | None:
    """x, kernel and bias, if `node` is x @ kernel + bias, maybe cast or with its rows reshaped."""
    if _is_cast(node):
        return _projection(node.args[0]) if feeds_only(node.args[0], node) else None
    if node.primitive == "reshape" and node.equation.params["dimensions"] is None:
        found = _projection(node.args[0])
        if not (found and feeds_only(node.args[0], node)):
            return None
        if node.args[0].type.shape[-1:] != node.type.shape[-1:]:
            return None
        rows = (*node.type.shape[:-1], found["kernel"].type.shape[0])
        return found | {"x": call(jnp.reshape, found["x"], rows)}
    args = operands(node, "add", ops.add) or ()
    for product, bias in zip(args, args[::-1], strict=True):
        found = _product(product)
        if found and bias.type.shape[-1:] == node.type.shape[-1:] == (bias.type.size,):
            return found | {"bias": call(jnp.ravel, bias)} if feeds_only(product, node) else None
    return _product(node)


def _product(node: Node) -> dict[str, Any] | None:
    if _is_cast(node):
        return _product(node.args[0]) if feeds_only(node.args[0], node) else None
    if node.primitive == "dot_general":
        (x, kernel), params = node.args, node.equation.params
        if params["dimension_numbers"] != (((x.type.ndim - 1,), (0,)), ((), ())):
            return None
        precision = params["precision"]
    elif found := declared(node, ops.matmul):
        x, kernel, precision = found["a"], found["b"], found["precision"]
    else:
        return None
    if kernel.type.ndim != 2 or not all(is_float(each) for each in (x, kernel)):
        return None
    options = {"precision": precision, "logits_dtype": node.type.dtype}
    return {"x": x, "kernel": kernel, "tied": kernel.primitive == "transpose", **options}


def linear_into_cross_entropy(node: Node) -> Call | None:
    """A linear layer joins its cross-entropy, if 2^21 logits or more have no other use."""
    loss = arguments_of(node, losses.cross_entropy, _substitutions.cross_entropy)
    if loss is None:
        return None
    logits = loss.pop("logits")
    if jax.export.is_symbolic_dim(logits.type.size) or logits.type.size < LARGE_LOGITS:
        return None
    if not feeds_only(logits, node):
        raise NearMiss("the logits are also used elsewhere")
    if (projection := _projection(logits)) is None:
        raise NearMiss("the logits are not x @ kernel + bias, or that is also used elsewhere")
    # Logits are often cast up for the sake of the loss. The products keep the dtype that they had.
    return Call(losses.linear_cross_entropy, kwargs=projection | loss | {"dtype": node.type.dtype})


def _relu_input(node: Node) -> Node | None:
    """x, if `node` is relu(x)."""
    found = declared(node, ops.relu)
    if not found and node.equation and jax_function(node.equation) == "relu":
        found = match(node, jax.nn.relu, x=node.type)
    return found["x"] if found else None


def _training_batch_norm(y: Node, user: Node) -> tuple[dict[str, Any], Sequence[Node]] | None:
    """The arguments and the statistics that it returns, if `y` is a plain batch norm with its
    channels last that only `user` reads."""
    plain = _norms.normalization(y)
    norm = dict(plain.kwargs) if plain else declared(y, ops.batch_norm)
    if not norm or "feature_axis" not in norm or not feeds_only(y, user):
        return None
    if any(norm.get(name) is not None for name in ("mean", "where", "axis_name")):
        return None
    if norm["feature_axis"] % y.type.ndim != y.type.ndim - 1:
        return None
    arguments = {name: norm.get(name) for name in ("x", "scale", "bias", "epsilon")}
    return arguments, plain.extra_outputs if plain else y.outputs[1:]


def batch_norm_into_pool(node: Node) -> Call | None:
    """`max_pool(relu(batch_norm(x)))` pools first, and normalizes only the maxima."""
    pool = arguments_of(node, ops.max_pool, _substitutions.max_pool)
    if pool is None:
        return None
    pooled = pool.pop("x")
    y = _relu_input(pooled) or pooled
    if (found := _training_batch_norm(y, node)) is None:
        return None
    norm, returned = found

    def fused(**arguments: Any) -> Any:
        maxima, *statistics = pooled_batch_norm(**arguments)
        maxima = maxima.astype(y.type.dtype)
        return [maxima if y is pooled else ops.relu(maxima), *statistics[: len(returned)]]

    return Call(fused, kwargs=norm | pool, extra_outputs=returned)


def batch_norm_into_relu(node: Node) -> Call | None:
    """On a GPU, `relu(batch_norm(x))` is one op, which saves only x and recomputes the mask."""
    y = _relu_input(node) if current.value.device.platform == "cuda" else None
    if y is None or (found := _training_batch_norm(y, node)) is None:
        return None
    norm, returned = found

    def fused(**arguments: Any) -> Any:
        outputs: Any = rectified_batch_norm(**arguments)
        return [outputs[0].astype(node.type.dtype), *outputs[1 : 1 + len(returned)]]

    return Call(fused, kwargs=norm, extra_outputs=returned)
