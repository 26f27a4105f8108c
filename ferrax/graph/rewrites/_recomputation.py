"""The rewrites that save memory by computing activations again in the backward pass.

In `gelu(x) @ w`, gelu saves x and the product saves gelu(x). Putting both in a `jax.checkpoint`
leaves only x. These run after the other rewrites, so they also find the ops that they put in.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.jaxprs import bind
from ferrax.graph.rewrites._patterns import (
    Call,
    call,
    called_op,
    declared,
    feeds_only,
    with_conventions_of,
)
from ferrax.rules.contexts import ALWAYS_SAVED

# On an H100, a smaller array takes less time to write than a kernel takes to launch, about 3 us.
_MIN_BYTES = 2**23

_PRODUCTS = ("matmul", "conv", "dot_general", "conv_general_dilated")
# These ops save their input anyway, so their output can be recomputed with no more memory. Layer
# and RMS norms are left out, as their outputs are small beside a transformer's other activations.
_SAVE_THEIR_INPUT = (
    *("gelu", "swish", "mish", "softplus", "sigmoid", "tanh", "elu", "selu", "celu", "hard_swish"),
    *("group_norm", "batch_norm", "_rectified_batch_norm"),
)
_GATES = ("sigmoid", "tanh")
_CONVERSIONS = ("convert_element_type", "reshape")
# These are cheap, but do not save their input. They are recomputed only after one of the above.
_SAVE_NO_INPUT = (*_CONVERSIONS, "relu", "relu6", "dropout")


def _name(node: Node) -> str | None:
    """The name of the built-in op or the primitive that computes a node."""
    op = node.equation and called_op(node)
    return op.rule.name if op else node.primitive


def _operand(node: Node) -> Node:
    """The array that a step acts on. A trace sorts an op's arguments by name, so x is last."""
    return node.args[0] if _name(node) in _CONVERSIONS else node.args[-1]


def _steps_to(node: Node, product: Node) -> list[Node]:
    """The steps, in order, that recompute `node` from values that are saved anyway.

    The list is empty if there are none, or if anything but `product` needs the node.
    """
    name = _name(node)
    if not node.active or not feeds_only(node, product) or node not in node.outputs[:1]:
        return []
    if name in _SAVE_THEIR_INPUT:
        return [node]
    if name in _SAVE_NO_INPUT:
        before = _steps_to(_operand(node), product)
    elif name == "mul" and all(factor.active for factor in node.args):  # mul saves both factors
        before = [step for factor in node.args for step in _steps_to(factor, product)]
    else:
        return []
    return list(dict.fromkeys([*before, node])) if before else []


def _from_inputs(node: Node) -> Call | Node | None:
    """`node` as casts and reshapes of an input of the jaxpr, which can run at any point in it."""
    if node.equation is None:
        return node
    source = node.primitive in _CONVERSIONS and len(node.args) == 1 and _from_inputs(node.args[0])
    return call(lambda x: bind(node.equation, [x])[0], source) if source else None


def _apply_step(step: Node, args: Sequence[Any], as_matrix: bool) -> list[Any]:
    """Apply a step to other arguments.

    With `as_matrix`, an activation is applied to its input reshaped to two axes. Only then does XLA
    compute a gated activation's output and its two gradients in one kernel.
    """
    op = called_op(step)
    if not (as_matrix and op and op.rule.elementwise and len(args) == 1 and step.type.ndim > 2):
        return bind(step.equation, args)
    options = declared(step, op)
    if options is None or not step.type.sharding.mesh.empty:
        return bind(step.equation, args)
    y = with_conventions_of(step, op)(**options | {"x": jax.lax.collapse(args[0], 0, -1)})
    return [y.reshape(step.type.shape)]


def recompute_activations(node: Node) -> Call | None:
    """On a GPU, a large activation or norm that feeds one product is computed again, not saved."""
    if _name(node) not in _PRODUCTS:
        return None
    data, weight = node.args[:-3:-1] if _name(node) == "conv" else node.args
    if not weight.active or data.type.size * data.type.dtype.itemsize < _MIN_BYTES:
        return None
    steps = _steps_to(data, node)
    with_statistics = [step for step in steps if len(step.outputs) > 1]
    if not steps or len(with_statistics) > 1:
        return None
    gated = any(_name(step) == "mul" for step in steps)
    steps.append(node)
    inputs = list(dict.fromkeys(x for step in steps for x in step.args if x not in steps))
    arguments: Sequence[Any] = inputs
    statistics = with_statistics[0].outputs[1:] if with_statistics else ()
    if statistics:  # the call then takes the place of the norm, so its arguments must exist there
        available = with_statistics[0].args
        arguments = [x if x in available else _from_inputs(x) for x in inputs]
        if None in arguments:
            return None

    # XLA would merge the recomputation with the original, so `jax.checkpoint` normally puts a
    # barrier on every argument, which forces each into memory. Here the barrier is only on a scalar
    # 1 that multiplies the inputs. That prevents the merge too, and stores no array.
    def run(one: Any, *values: Any) -> list[Any]:
        known = dict(zip(inputs, values, strict=True))
        for step in steps:
            args = [known[x] for x in step.args]
            if _name(step) in _SAVE_THEIR_INPUT:
                args[-1] *= one.astype(args[-1].dtype)
            known.update(zip(step.outputs, _apply_step(step, args, gated), strict=True))
        return [known[x] for x in (node, *statistics)]

    recomputed = jax.checkpoint(
        run,
        prevent_cse=(True, *[False] * len(inputs)),
        policy=jax.checkpoint_policies.save_only_these_names(ALWAYS_SAVED),
    )
    return Call(
        lambda *values: recomputed(jnp.ones((), data.type.dtype), *values),
        arguments,
        extra_outputs=statistics,
    )


def recompute_gates(node: Node) -> Call | None:
    """In a `scan`, a sigmoid or tanh that multiplies a value is computed again, not saved."""
    if _name(node) != "mul" or not all(factor.active for factor in node.args):
        return None
    gates = [x for x in dict.fromkeys(node.args) if _name(x) in _GATES and feeds_only(x, node)]
    if not gates:
        return None
    steps = [*gates, node]
    inputs = list(dict.fromkeys(x for step in steps for x in step.args if x not in steps))

    def run(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=True))
        for step in steps:
            (known[step],) = bind(step.equation, [known[x] for x in step.args])
        return known[node]

    # The backward pass is a loop of its own, so XLA cannot merge the two computations.
    return Call(jax.checkpoint(run, prevent_cse=False), inputs)
