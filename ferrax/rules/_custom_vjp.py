"""From a declaration to a `jax.custom_vjp`.

A higher derivative differentiates the forward and backward passes themselves, often in forward
mode, which a `custom_vjp` refuses. So inside those passes every op is a `custom_jvp` made from the
same rule. Formulas may then call other ops, and second derivatives keep the rules' accuracy.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax._util.internals import is_mapped_numpy_array
from ferrax.rules._batch_axes import with_batch_axes_of
from ferrax.rules._call import Call
from ferrax.rules._dispatch import Dispatch, Passes
from ferrax.rules._forward_mode import push_forward
from ferrax.rules._self_test import why_it_fails
from ferrax.rules.arrays import (
    on_mesh_of,
    vary_with,
)
from ferrax.rules.contexts import in_rewritten_code, inside_a_rule, needs_the_body
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import Choice, choose
from ferrax.rules.selection import PORTABLE, current
from ferrax.rules.tangents import with_jvp


def apply_rule(rule: Rule, operands: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """Run an op on checked arguments, with its hand-written backward pass attached."""
    arrays = {name: jnp.asarray(x) for name, x in operands.items()}
    types = [jax.typeof(x) for x in arrays.values()]
    arrays = {name: vary_with(on_mesh_of(x, types), types) for name, x in arrays.items()}
    call = Call(rule, arrays, options, lambda arrays: apply_rule(rule, arrays, options))
    if call.integral:
        return rule.body(**call.aligned(arrays), **options)

    passes = _Differentiable(rule.label, call, None if rule.forward else call.save)
    if not rule.implementations:
        return _applied(rule, call, passes, *arrays.values())
    why_unproven = functools.partial(why_it_fails, call, functools.partial(apply_rule, rule))
    implementation, choice = choose(rule.implementations, call.abstract_arguments(), why_unproven)
    if implementation:
        portable = _Differentiable(rule.label, call, passes.save, name=PORTABLE)
        dispatch = Dispatch(rule.name, implementation, call.using(implementation), portable)
        if dispatch.reduces_over_a_vmap_axis(*arrays.values()):
            passes, choice = portable, Choice(PORTABLE, "it reduces over an axis of vmap")
        else:
            passes = _Differentiable(rule.label, dispatch, None)
    with jax.named_scope(choice.scope()):
        return _applied(rule, call, passes, *arrays.values())


def _applied(rule: Rule, call: Call, passes: "_Differentiable", *arrays: Array) -> Any:
    """The op's result, by a `custom_vjp`, or within a rule by a `custom_jvp`."""
    if inside_a_rule.value:
        return passes.with_tangents(*arrays)
    if is_unfit := needs_the_body.value:
        with needs_the_body(None):
            value = jax.make_jaxpr(passes.primal)(*arrays)
        if is_unfit(value):
            return call.body(*arrays)

    # Whoever replaces the custom_vjp by what it wraps, as the checker does, must get the
    # derivative of the declared body, and not that of a faster or more careful `value`.
    with_plain_tangents = jax.custom_jvp(passes.primal)

    @with_plain_tangents.defjvp
    def jvp(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        y, change = jax.jvp(call.body, xs, tangents)
        return with_batch_axes_of(passes.primal, xs, y), change

    def wrapped(*xs: Array) -> Any:
        return with_plain_tangents(*xs)

    wrapped.__name__ = wrapped.__qualname__ = rule.label  # how a jaxpr shows the op
    op = jax.custom_vjp(wrapped)
    op.defvjp(passes.forward, passes.backward)
    return op(*arrays)


class _Differentiable:
    """An op's passes in named scopes, with an output whose tangent also comes from the rule.

    Attributes:
        save: For the short form, which picks its saved values from the arguments and the output.
        with_tangents: The op as a `custom_jvp`.
    """

    def __init__(
        self, label: str, passes: Passes, save: Callable[..., Any] | None, **changes: Any
    ) -> None:
        self._label, self._passes, self.save = label, passes, save
        # JAX may trace a pass later, when the context that the op was called in has ended.
        self._selection = dataclasses.replace(current.value, **changes)
        self._rewritten = in_rewritten_code.value
        self.with_tangents = with_jvp(self.primal, self._jvp, symbolic_zeros=True)

    @contextlib.contextmanager
    def _within(self, name: str) -> Iterator[None]:
        scope = jax.named_scope(f"{self._label}.{name}")
        rewritten = in_rewritten_code(self._rewritten)
        with scope, inside_a_rule(True), current(self._selection), rewritten:
            yield

    def primal(self, *xs: Array) -> Any:
        with self._within("forward"):
            return self._passes.forward(*xs)[0]

    def forward(self, *xs: Array) -> tuple[Any, Any]:
        if self.save:
            y = self.with_tangents(*xs)
            with self._within("forward"):
                return y, self.save(xs, y)
        with self._within("forward"):  # run it once: XLA does not merge two loops
            y, saved = self._passes.forward(*xs)
        return self._given_tangent(y, saved, xs), saved

    def backward(self, saved: Any, g: Any) -> tuple[Array | None, ...]:
        with self._within("backward"):
            # JAX may hand a saved constant back as a Python scalar.
            return self._passes.backward(*jax.tree.map(_as_array, (saved, g)))

    def _jvp(self, xs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        y, saved = self.forward(*xs)
        return y, push_forward(functools.partial(self.backward, saved), y, tangents)

    def _given_tangent(self, y: Any, saved: Any, xs: Sequence[Array]) -> Any:
        """`y`, with the tangent that the backward pass implies."""

        def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
            y = same(*primals)
            return y, push_forward(functools.partial(self.backward, primals[1]), y, tangents[2])

        same = with_jvp(lambda y, saved, xs: y, jvp, symbolic_zeros=True)
        return same(y, saved, xs)


def _as_array(x: Any) -> Any:
    if getattr(x, "dtype", None) == jax.dtypes.float0:
        return x
    # Under jit, jax 0.10 fails when a NumPy array that vmap maps over reaches a custom_jvp.
    return jnp.copy(x) if is_mapped_numpy_array(x) else jnp.asarray(x)
