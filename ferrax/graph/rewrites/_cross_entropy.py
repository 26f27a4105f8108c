"""Rewrites of a cross-entropy, however it is spelled, alone or with the layer before it.

The classes lie along the last axis. Reshapes keep the order of the rows, so the labels are matched
as one flat list.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax import losses, ops
from ferrax.graph.ir.constants import constant_scalar
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.ir.jaxprs import body, equations, jax_function
from ferrax.graph.rewrites import _softmaxes
from ferrax.graph.rewrites._labels import Labels, gathered, weighted, weighted_sums
from ferrax.graph.rewrites._patterns import (
    Call,
    NearMiss,
    call,
    declared,
    feeds_only,
    operands,
    with_conventions_of,
)
from ferrax.graph.rewrites._views import ANNOTATIONS, View, is_cast, is_float, is_reshape

# Fewer logits than this fit in the cache, so computing them in chunks would only cost time.
LARGE_LOGITS = 2**21


@dataclasses.dataclass(frozen=True)
class _Loss:
    """`sign` times the cross-entropy of each row or, if it `is_summed`, of all.

    Attributes:
        obstacle: Why no op gives the same gradient, if none does.
    """

    logits: Node
    labels: Labels
    sign: int
    is_summed: bool = False
    obstacle: str | None = None

    def call(self, node: Node, op: Callable[..., Array], **arguments: Any) -> Call:
        """The loss by an op that takes flat rows, in the place of `node`."""
        reduction = "sum" if self.is_summed else "none"
        options = {"ignore_index": self.labels.ignore_index, "reduction": reduction}

        def run(labels: Array, in_range: Any, is_class: Any, **arguments: Any) -> Array:
            y = op(labels=labels, **options, **arguments)
            if is_class is not None:
                y += jnp.where(is_class.all() if self.is_summed else is_class, 0, jnp.nan)
            y = y if in_range is None else jnp.where(in_range, y, jax.lax.stop_gradient(y))
            return (y if self.sign > 0 else -y).reshape(node.type.shape).astype(node.type.dtype)

        labels = self.labels
        return Call(run, (labels.values, labels.in_range, labels.is_class), arguments)


def cross_entropy(node: Node) -> Call | None:
    """`logsumexp(logits)` less the label's logit, as optax writes it for integer labels."""
    loss = _difference(node)
    if loss is None or loss.obstacle:
        return None
    dtype = jnp.promote_types(loss.logits.type.dtype, node.type.dtype)
    rows = call(lambda x: x.astype(dtype).reshape(-1, x.shape[-1]), loss.logits)
    return loss.call(node, losses.cross_entropy, logits=rows)


def linear_into_cross_entropy(node: Node) -> Call | None:
    """A linear layer joins its cross-entropy, if 2^21 logits or more have no other use."""
    own = declared(node, losses.cross_entropy)
    loss = None if own else _loss(node)
    logits = own.pop("logits") if own else loss and loss.logits
    if not (logits and isinstance(logits.type.size, int) and logits.type.size >= LARGE_LOGITS):
        return None
    if loss and loss.obstacle:
        raise NearMiss(loss.obstacle)
    if (found := _projection(logits)) is None:
        raise NearMiss("the logits are not x @ kernel + bias")
    product, x, arguments = found
    # Logits are often cast up for the sake of the loss. The products keep the dtype that they had.
    arguments |= {"logits_dtype": product.type.dtype, "dtype": node.type.dtype}
    rows = (-1,) if loss else logits.type.shape[:-1]
    arguments["x"] = call(jnp.reshape, x, (*rows, x.type.shape[-1]))
    op = with_conventions_of(node, losses.linear_cross_entropy)
    fused = loss.call(node, op, **arguments) if loss else Call(op, kwargs=arguments | (own or {}))
    if not feeds_only(product, node, set(fused.nodes())):
        if loss and _loss(node.args[0]):
            return None  # the step before may be what is used twice, and is tried next
        raise NearMiss("the logits are also used elsewhere")
    return fused


def _loss(node: Node) -> _Loss | None:
    """The cross-entropy that `node` is, maybe negated, reshaped, cast or summed."""
    node, sign = _same_rows(node)
    found = _difference(node) or _picked_log_probability(node) or _safe_cross_entropy(node)
    if found is None and node.primitive == "reduce_sum" and node.type.size == 1:
        rows = _loss(node.args[0])
        if rows and not rows.labels.in_range:
            found = dataclasses.replace(rows, is_summed=True)
    return found and dataclasses.replace(found, sign=sign * found.sign)


def _same_rows(node: Node) -> tuple[Node, int]:
    """The earliest node with the same elements in the same order, and the sign between them."""
    sign = 1
    while True:
        if node.primitive == "jit" and jax_function(node.equation) in ("take_along_axis", "take"):
            node = inlined(node)
        if node.primitive == "neg":
            sign = -sign
        elif not _keeps_order(node):
            return node, sign
        node = node.args[0]


def _keeps_order(node: Node) -> bool:
    """Whether a step only casts, names or reshapes its first argument."""
    if not node.args or node.args[0].type.size != node.type.size:
        return False
    if node.primitive == "gather":  # optax drops an axis of size 1 by taking its element 0
        is_whole = tuple(node.equation.params["slice_sizes"]) == node.args[0].type.shape
        return is_whole and constant_scalar(node.args[1]) == 0
    return is_cast(node) or is_reshape(node) or node.primitive in ("slice", *ANNOTATIONS)


def _same_table(node: Node) -> Node:
    """The earliest node with the same rows of classes."""
    while _keeps_order(node) and node.args[0].type.shape[-1:] == node.type.shape[-1:]:
        node = node.args[0]
    return node


def _over_classes(node: Node, find: Callable[[Node], Call | None]) -> Node | None:
    """x, if `find` takes `node` for a function of x along its last axis, with no mask."""
    found = find(node) if node.equation else None
    x = found and found.kwargs["x"]
    if not (found and isinstance(x, Node)) or found.kwargs.get("where") is not None:
        return None
    return _same_table(x) if tuple(found.kwargs["axis"]) == (x.type.ndim - 1,) else None


def _difference(node: Node) -> _Loss | None:
    """logsumexp(logits) - logits[label], or its negative."""
    if node.primitive != "sub" or any(arg.type.shape != node.type.shape for arg in node.args):
        return None
    terms = [_same_rows(arg) for arg in node.args]
    for sign, ((total, total_sign), (chosen, chosen_sign)) in ((1, terms), (-1, terms[::-1])):
        if chosen.primitive != "gather" or total_sign != chosen_sign:
            continue
        logits = _over_classes(total, _softmaxes.logsumexp)
        if logits is _same_table(chosen.args[0]) and logits and (labels := gathered(chosen)):
            obstacle = (
                "a label out of range would get another gradient" if labels.in_range else None
            )
            labels = dataclasses.replace(labels, ignore_index=None)  # logsumexp reads every row
            return _Loss(logits, labels, sign * total_sign, obstacle=obstacle)
    return None


def _logits_of(table: Node) -> tuple[Node, int] | None:
    """The logits, if a table is their `log_softmax` or its negative, and that sign."""
    node, sign = _same_table(table), 1
    if node.primitive == "neg":
        node, sign = _same_table(node.args[0]), -1
    if node.primitive == "log":
        logits = _over_classes(_same_table(node.args[0]), _softmaxes.plain_softmax)
    elif node.primitive == "sub" and node.args[1].type.shape == (*node.type.shape[:-1], 1):
        total, total_sign = _same_rows(node.args[1])
        logits = _over_classes(total, _softmaxes.logsumexp)
        is_own = total_sign > 0 and node.args[0].type.shape == node.type.shape
        logits = logits if is_own and logits is _same_table(node.args[0]) else None
    else:
        logits = _over_classes(node, _softmaxes.log_softmax)
    return (logits, sign) if logits else None


def _picked_log_probability(node: Node) -> _Loss | None:
    """A gather from log-probabilities, or their sum under weights such as one-hot labels."""
    if node.primitive == "gather":
        found = _logits_of(node.args[0])
        labels = found and gathered(node)
        return _Loss(found[0], labels, -found[1]) if found and labels else None
    for table, weights, is_summed in weighted_sums(node):
        if found := _logits_of(table):
            return _Loss(found[0], weighted(weights, table), -found[1], is_summed)
    return None


def _safe_cross_entropy(node: Node) -> _Loss | None:
    """The sum over classes in `optax.safe_softmax_cross_entropy`, which has a rule of its own."""
    terms = View.of(node.args[0]).uncast().node if node.primitive == "reduce_sum" else node
    if (
        terms.primitive != "custom_jvp_call"
        or jax_function(terms.equation) != "weighted_logsoftmax"
    ):
        return None
    # Under `vmap` its classes may lie along another axis, or its arguments in other orders.
    steps = list(equations(body(terms.equation)))
    sums = {
        tuple(e.params["axes"]) for e in (node.equation, *steps) if e.primitive.name == "reduce_sum"
    }
    if sums != {(terms.type.ndim - 1,)} or any(e.primitive.name == "transpose" for e in steps):
        return None
    if node is terms or [arg.type.shape for arg in terms.args] != [terms.type.shape] * 2:
        return None
    return _Loss(terms.args[0], weighted(View.of(terms.args[1]), terms), -1)


def _projection(logits: Node) -> tuple[Node, Node, dict[str, Any]] | None:
    """If the logits are x @ kernel + bias: the product, x, and the op's other arguments."""
    node = _same_table(logits)
    arguments: dict[str, Any] = {}
    terms = operands(node, "add", ops.add) or () if node.equation else ()
    for product, bias in zip(terms, terms[::-1], strict=True):
        if bias.type.shape[-1:] == node.type.shape[-1:] == (bias.type.size,) and is_float(bias):
            node, arguments = _same_table(product), {"bias": call(jnp.ravel, bias)}
            break
    kernel: Any
    if node.primitive == "dot_general":
        (x, kernel), params = node.args, node.equation.params
        ((features, of_kernel), batch), precision = params["dimension_numbers"], params["precision"]
        if tuple(features) != (x.type.ndim - 1,) or batch[0]:
            return None
        is_transposed = tuple(of_kernel) == (1,)
    elif node.equation and (found := declared(node, ops.matmul)):
        x, kernel, precision, is_transposed = found["a"], found["b"], found["precision"], False
    else:
        return None
    if kernel.type.ndim != 2 or node.type.size != logits.type.size:
        return None
    if not (is_float(x) and is_float(kernel)):
        return None
    arguments |= {"precision": precision, "tied": is_transposed or kernel.primitive == "transpose"}
    return node, x, arguments | {"kernel": call(jnp.transpose, kernel) if is_transposed else kernel}
