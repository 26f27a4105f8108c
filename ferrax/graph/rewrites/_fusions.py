"""Rewrites that fuse several ops into one, which avoids an overflow or saves memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

from ferrax import losses, ops
from ferrax.graph.ir.constants import constant_scalar
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.ir.jaxprs import bind, jax_function
from ferrax.graph.rewrites import _norms, _softmaxes, _substitutions
from ferrax.graph.rewrites._patterns import (
    Call,
    NearMiss,
    arguments_of,
    call,
    declared,
    feeds_only,
    is_one,
    match,
    nearest,
    operands,
    typed_as,
    with_conventions_of,
)
from ferrax.graph.rewrites._substitutions import exponent_of, one_plus
from ferrax.graph.rewrites._views import View, is_cast, is_float
from ferrax.ops.fused_norms import can_pool, pooled_batch_norm, rectified_batch_norm

Finder = Callable[[Node], Call | None]

_MOST_SUMS = 6  # one within another, that are searched for the two halves of a softplus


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
    while (move := _indexing(source)) or is_cast(source):
        moves += [(move, source.args[1:])] if move else []
        source = source.args[0]
        dtype = max(dtype, source.type.dtype, key=lambda each: each.itemsize)
    found = find(source)
    if found is None:
        return None
    has_casts = not dtype == source.type.dtype == node.type.dtype
    found = _widened(found, dtype) if has_casts else found
    for move, others in reversed(moves):
        found = call(move, found, *others)
    return call(jnp.astype, found, node.type.dtype) if has_casts else found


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
        found = arguments_of(inner, ops.softmax, _softmaxes.plain_softmax)
        return Call(with_conventions_of(inner, ops.log_softmax), kwargs=found) if found else None

    return _log_of(node, logarithm)


def log_of_sigmoid(node: Node) -> Call | None:
    """`log(sigmoid(x))` and `log(1 - sigmoid(x))` become `log_sigmoid(x)` and `log_sigmoid(-x)`."""

    def of_complement(p: Node) -> Call | None:
        found = arguments_of(p, ops.sigmoid, _substitutions.sigmoid)
        op = with_conventions_of(p, ops.log_sigmoid)
        return call(op, call(jnp.negative, found["x"])) if found else None

    def logarithm(inner: Node) -> Call | None:
        args = operands(inner, "sub", ops.sub)
        if args and is_one(args[0]) and args[1].type.shape == inner.type.shape:
            return of_complement(args[1])
        found = arguments_of(inner, ops.sigmoid, _substitutions.sigmoid)
        return call(with_conventions_of(inner, ops.log_sigmoid), found["x"]) if found else None

    if args := operands(node, "log1p", ops.log1p):
        negated = operands(args[0], "neg", ops.neg)
        return of_complement(negated[0]) if negated else None
    return _log_of(node, logarithm)


def log_of_sum_exp(node: Node) -> Call | None:
    """`log(sum(exp(x)))`, `log(exp(a) + exp(b))` and `log(1 + exp(x))` cannot overflow."""

    def softplus(power: Node | None) -> Call | None:
        x = power and exponent_of(power)
        return call(with_conventions_of(power, ops.softplus), x) if power and x else None

    def logarithm(inner: Node) -> Call | None:
        if inner.primitive == "reduce_sum":
            terms = inner.args[0]  # in half precision, they are widened first
            x = exponent_of(View.of(terms).uncast().node)
            wide = x and call(jnp.astype, x, terms.type.dtype)
            return call(ops.logsumexp, wide, tuple(inner.equation.params["axes"])) if x else None
        if total := declared(inner, ops.sum):
            x, op = exponent_of(total["x"]), with_conventions_of(inner, ops.logsumexp)
            return Call(op, kwargs=total | {"x": x}) if x else None
        exponents = [exponent_of(arg) for arg in operands(inner, "add", ops.add) or ()]
        if exponents and all(exponents):
            return call(with_conventions_of(inner, ops.logaddexp), *exponents)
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
    return x and call(with_conventions_of(node, losses.binary_cross_entropy_with_logits), x, **loss)


def softplus_kink(node: Node) -> Call | None:
    """`maximum(x, 0) + log1p(exp(-abs(x)))`, in any sum, has its true slope at 0.

    The kinks of the two terms cancel. JAX takes the slope of each from another side, so all such
    terms are written again with the side of x >= 0. The order of the sum stays, and so its digits.
    """
    if node.primitive not in ("add", "sub") or not nearest(node, _is_logarithm, _MOST_SUMS):
        return None
    terms, new = _terms(node, 1), dict[Node, Call]()
    arguments = {term: _argument_of_tail(term) for term, _ in terms}
    for x in dict.fromkeys(filter(None, arguments.values())):
        tails = [(term, sign) for term, sign in terms if arguments[term] is x]
        hinges = [(term, sign, found) for term, sign in terms if (found := _hinge(term, x))]
        if any(sign * rise == other for _, sign, (_, rise) in hinges for _, other in tails):
            smooth = call(lambda x: ops.softplus(jnp.where(x < 0, x, -x)), x)
            new |= {term: smooth for term, _ in tails}
            new |= {term: call(one_sided, x) for term, _, (one_sided, _) in hinges}
    return _with_terms(node, new) if new else None


def _is_logarithm(node: Node) -> bool:
    is_softplus = node.primitive == "jit" and jax_function(node.equation) == "softplus"
    return is_softplus or node.primitive in ("log", "log1p")


def _terms(node: Node, sign: int, depth: int = _MOST_SUMS) -> list[tuple[Node, int]]:
    """The terms of a sum, each with its sign."""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.primitive or "")
    if signs is None or not depth:
        return [(node, sign)]
    pairs = zip(node.args, signs, strict=True)
    return [term for arg, each in pairs for term in _terms(arg, sign * each, depth - 1)]


def _with_terms(node: Node, new: dict[Node, Call], depth: int = _MOST_SUMS) -> Any:
    """A sum with some of its terms replaced."""
    if node in new or not (depth and any(term in new for term, _ in _terms(node, 1, depth))):
        return new.get(node, node)
    args = (_with_terms(arg, new, depth - 1) for arg in node.args)
    return call(lambda *xs: bind(node.equation, xs)[0], *args)


def _argument_of_tail(node: Node) -> Node | None:
    """x, if `node` is log(1 + exp(-abs(x)))."""
    if not _is_logarithm(node):
        return None
    if node.primitive == "jit":
        power = node.args[0] if match(node, jax.nn.softplus, x=node.type) else None
    else:
        term = node.args[0] if node.primitive == "log1p" else one_plus(node.args[0])
        power = term and exponent_of(term)
    if power is None or power.primitive != "neg" or power.args[0].primitive != "abs":
        return None
    x = power.args[0].args[0]
    return x if x.type.dtype == node.type.dtype else None


def _hinge(node: Node, x: Node) -> tuple[Callable[..., Any], int] | None:
    """If `node` is the maximum or minimum of 0 and x or -x: the same with the side of x >= 0 at
    its kink, and by how much its slope rises there."""
    if node.equation is None or node.type.shape != x.type.shape:
        return None
    inner, arg = inlined(node), node.args[0] if node.args else None
    if node.primitive == "custom_jvp_call" and jax_function(node.equation) == "relu":
        name = "max"
    elif (name := inner.primitive or "") in ("max", "min"):
        others = [each for each in inner.args if constant_scalar(each) != 0]
        arg = others[0] if len(others) == 1 else None
    else:
        return None
    is_negated = arg is not None and arg.primitive == "neg" and arg.args[0] is x
    if arg is not x and not is_negated:
        return None

    def one_sided(x: jax.Array) -> jax.Array:
        y = -x if is_negated else x
        return jnp.where(x < 0, 0, y) if (name == "max") != is_negated else jnp.where(x >= 0, 0, y)

    return one_sided, 1 if name == "max" else -1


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
        if not can_pool(arguments["x"], **pool):
            raise NearMiss
        maxima, *statistics = pooled_batch_norm(**arguments)
        maxima = maxima.astype(y.type.dtype)
        return [maxima if y is pooled else ops.relu(maxima), *typed_as(statistics, returned)]

    return Call(with_conventions_of(y, fused), kwargs=norm | pool, extra_outputs=returned)


def batch_norm_into_relu(node: Node) -> Call | None:
    """On a GPU, `relu(batch_norm(x))` is one op, which saves only x and recomputes the mask."""
    y = _relu_input(node)
    if y is None or (found := _training_batch_norm(y, node)) is None:
        return None
    norm, returned = found

    def fused(**arguments: Any) -> Any:
        return typed_as(rectified_batch_norm(**arguments), [node, *returned])

    return Call(with_conventions_of(y, fused), kwargs=norm, extra_outputs=returned)
