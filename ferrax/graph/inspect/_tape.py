"""Running a program one primitive at a time, and tracking where each NaN and infinity began.

Every element that is not finite is labelled with the index of its origin. To find which origin an
output element comes from, the step is run again once for each, with the elements of the other
origins made finite. This needs no knowledge of the primitive, and a masked element is never blamed
for another one in the same array.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import (
    CALLS,
    bind,
    custom_rule,
    declared_op,
    jax_function,
    location,
    scan_layout,
    scope,
)

# Labels other than an origin's index. MASK is an infinity that the code uses on purpose.
FINITE, MASK = -1, -2
_FINITE_STAND_IN = 0.75  # in the domain of log, sqrt, arcsin and atanh


@dataclasses.dataclass(frozen=True)
class Site:
    """Where in the program a step is."""

    op: str = ""
    scope: str = ""
    location: str | None = None
    within: str | None = None  # the JAX function that it is part of
    iterations: tuple[int, ...] = ()
    operands: tuple[str, ...] = ()  # the names of a declared op's inputs


@dataclasses.dataclass(frozen=True)
class Origin:
    """A step that made something not finite, and the arrays that it was given."""

    site: Site
    backward: bool
    inputs: Sequence[Any]
    cotangents: Sequence[Any] = ()


@dataclasses.dataclass(eq=False)
class Value:
    """An array, with the origin of each element if some are not finite."""

    array: Any
    origins: np.ndarray | None = None
    active: bool = False


@dataclasses.dataclass(eq=False)
class _RefCell:
    """The contents of a `jax.Ref`. A step gets a new ref with this value, and then updates it."""

    value: Value


def _is_ref(variable: Any) -> bool:
    return isinstance(variable.aval, jax.ref.AbstractRef)


def _without_refs(equation: Any, *xs: Any) -> list[Any]:
    """Run an equation with arrays in place of refs. Returns its outputs, followed by the final
    contents of the refs among its inputs."""
    pairs = zip(equation.invars, xs, strict=True)
    args = [jax.new_ref(x) if _is_ref(v) else x for v, x in pairs]
    refs = [x for v, x in zip(equation.invars, args, strict=True) if _is_ref(v)]
    return [y[...] if isinstance(y, jax.Ref) else y for y in (*bind(equation, args), *refs)]


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype, jnp.inexact)


def not_finite(x: Any) -> np.ndarray:
    return ~np.isfinite(np.asarray(x)) if is_inexact(x) else np.zeros((), bool)


class _Step:
    """A function of arrays and its pullback, compiled once for all steps of a loop."""

    def __init__(self, fn: Callable[..., Sequence[Any]]) -> None:
        def pullback(active: tuple[int, ...], used: tuple[int, ...], *arrays: Any) -> list[Any]:
            xs, gs = arrays[: -len(used)], arrays[-len(used) :]

            def of_active(*active_xs: Any) -> list[Any]:
                changes = dict(zip(active, active_xs, strict=True))
                ys = fn(*(changes.get(*pair) for pair in enumerate(xs)))
                return [ys[i] for i in used]

            return list(jax.vjp(of_active, *(xs[i] for i in active))[1](list(gs)))

        self.forward = jax.jit(fn)
        self.backward = jax.jit(pullback, static_argnums=(0, 1))


_ROW = _Step(lambda x, i: [x[i]])
_STACK = _Step(lambda *xs: [jnp.stack(xs)])


class Tape(Interpreter):
    """Evaluates a jaxpr with its loops unrolled, and can then run its backward pass."""

    def __init__(self, *, masks: bool) -> None:
        self._masks = masks
        self.origins: list[Origin] = []
        self._site = Site()
        self._steps: dict[Any, _Step] = {}
        self._taped: list[tuple[Site, _Step, list[Value], list[Value]]] = []

    def input(self, x: Any, name: str | None, active: bool = False) -> Value:
        """Label an input. An argument's -inf counts as a mask, and so does any infinite literal."""
        value = Value(x, active=active and is_inexact(x))
        if (bad := not_finite(x)).any():
            is_mask = np.asarray(x) == -np.inf if name else np.isinf(np.asarray(x))
            is_mask &= self._masks
            # A NaN literal is blamed on the step that uses it.
            other = len(self.origins) if name else FINITE
            value.origins = np.where(bad, np.where(is_mask, MASK, other), FINITE)
            self.origins.append(Origin(Site("input", within=name), False, [x]))
        return value

    def constant(self, value: Any) -> Any:
        if isinstance(value, jax.Ref):
            return _RefCell(self.constant(value[...]))
        return self.input(value, "a constant" if np.size(value) > 1 else None)

    def equation(self, equation: Any, args: list[Value]) -> list[Value]:
        outer, op, rule = self._site, declared_op(equation), custom_rule(equation)
        name = op.rule.name if op else rule.name if rule else equation.primitive.name
        self._site = Site(
            name.strip("_"),
            f"{outer.scope}/{scope(equation)}",
            # JAX traces its own functions once, so lines within them are those of the first call.
            outer.location if outer.within else location(equation) or outer.location,
            outer.within or (None if rule else jax_function(equation)),
            outer.iterations,
            _operands(op, args) if op else (),
        )
        try:
            return self._dispatch(equation, args, is_op=op is not None)
        finally:
            self._site = outer

    def _dispatch(self, equation: Any, args: list[Any], is_op: bool) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        cells = [arg for arg in args if isinstance(arg, _RefCell)]
        if not (equation.outvars or cells):
            return []
        if name in ("freeze", "free_ref"):
            return [cells[0].value][: len(equation.outvars)]
        if name in CALLS and not is_op:
            return self.run(params[CALLS[name]], *args)
        if name == "cond":
            return self.run(params["branches"][int(args[0].array)], *args[1:])
        if name == "scan" and params["length"]:
            return self._scan(equation, args)
        if name == "while":
            return self._while(params, args)
        if equation not in self._steps:
            self._steps[equation] = _Step(functools.partial(_without_refs, equation))
        values = [arg.value if isinstance(arg, _RefCell) else arg for arg in args]
        outputs = self._apply(self._steps[equation], values, differentiable=name != "stop_gradient")
        for cell, value in zip(cells, outputs[len(equation.outvars) :], strict=True):
            cell.value = value
        pairs = zip(equation.outvars, outputs, strict=False)
        return [_RefCell(y) if _is_ref(v) else y for v, y in pairs]

    def _iteration(self, i: int, jaxpr: Any, *args: Value) -> list[Value]:
        site = self._site
        self._site = dataclasses.replace(site, iterations=(*site.iterations, i))
        outputs = self.run(jaxpr, *args)
        self._site = site
        return outputs

    def _scan(self, equation: Any, args: list[Value]) -> list[Value]:
        first, count = scan_layout(equation)
        fixed, carry, xs = args[:first], args[first : first + count], args[first + count :]
        direction, rows = -1 if equation.params["reverse"] else 1, []
        for i in range(equation.params["length"])[::direction]:
            sliced = [self._apply(_ROW, [x, Value(np.int32(i))])[0] for x in xs]
            outputs = self._iteration(i, equation.params["jaxpr"], *fixed, *carry, *sliced)
            carry = outputs[:count]
            rows.append(outputs[count:])
        columns = zip(*rows[::direction], strict=True)
        return [*carry, *(self._apply(_STACK, list(column))[0] for column in columns)]

    def _while(self, params: Any, args: list[Value]) -> list[Value]:
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, i = args[b:], 0
        while self.run(params["cond_jaxpr"], *args[:a], *carry)[0].array:
            carry, i = self._iteration(i, params["body_jaxpr"], *args[a:b], *carry), i + 1
        return carry

    def _apply(self, step: _Step, args: list[Value], differentiable: bool = True) -> list[Value]:
        origin = Origin(self._site, "transpose(" in self._site.scope, [x.array for x in args])
        outputs = self._tracked(step.forward, args, origin)
        if differentiable and any(arg.active for arg in args):
            for output in outputs:
                output.active = is_inexact(output.array)
            self._taped.append((self._site, step, args, outputs))
        return outputs

    def gradients(self, result: Value) -> dict[Value, Value]:
        """The gradient of the sum of `result`, for each active input that it depends on."""
        grads = {result: Value(jnp.ones_like(result.array))}
        for site, step, args, outputs in reversed(self._taped):
            used = tuple(i for i, y in enumerate(outputs) if y.active and y in grads)
            if not used:
                continue
            active = tuple(i for i, x in enumerate(args) if x.active)
            gs = [grads.pop(outputs[i]) for i in used]
            origin = Origin(site, True, [x.array for x in args], [g.array for g in gs])
            pullback = functools.partial(step.backward, active, used)
            for i, grad in zip(active, self._tracked(pullback, [*args, *gs], origin), strict=True):
                if args[i] in grads:
                    (grad,) = self._tracked(lambda a, b: [a + b], [grads[args[i]], grad], origin)
                grads[args[i]] = grad
        return grads

    def _tracked(self, fn: Callable[..., Any], args: list[Value], origin: Origin) -> list[Value]:
        outputs = [Value(y) for y in fn(*(arg.array for arg in args))]
        non_finite = [not_finite(y.array) for y in outputs]
        if not any(bad.any() for bad in non_finite):
            return outputs
        here = len(self.origins)
        self.origins.append(origin)
        present = {
            int(i) for arg in args if arg.origins is not None for i in np.unique(arg.origins)
        }
        suspects = sorted(present - {FINITE, MASK})
        masks = [np.asarray(x.array)[x.origins == MASK] for x in args if x.origins is not None]
        mask_values = np.unique(np.concatenate([[], *masks]))
        labels = [np.full(bad.shape, FINITE) for bad in non_finite]

        # First run with finite inputs, except for infinities that the code uses as masks. What is
        # still not finite began at this step. Then put back the inputs of one origin at a time.
        for suspect in [None, *suspects]:
            probes = fn(*(_isolate_origin(arg, suspect) for arg in args))
            for y, probe, bad, label in zip(outputs, probes, non_finite, labels, strict=True):
                found = bad & not_finite(probe) & (label == FINITE)
                if suspect is not None:
                    label[found] = suspect
                elif found.any():
                    is_mask_value = np.isin(np.asarray(probe), mask_values)
                    same = np.asarray(probe) == np.asarray(y.array)
                    label[found & ~is_mask_value] = here
                    label[found & is_mask_value & same] = MASK
        for y, bad, label in zip(outputs, non_finite, labels, strict=True):
            label[bad & (label == FINITE)] = suspects[0] if suspects else here
            y.origins = label if bad.any() else None
        return outputs


def _operands(op: Any, args: Sequence[Value]) -> tuple[str, ...]:
    known = {names for names, _ in op._traced.get(tuple(np.shape(x.array) for x in args), ())}
    return known.pop() if len(known) == 1 else ()


def _isolate_origin(value: Value, origin: int | None) -> Any:
    """The array with its elements made finite, except for masks and those of one origin."""
    if value.origins is None:
        return value.array
    other = (value.origins >= 0) & (value.origins != origin)
    return jnp.where(other, _FINITE_STAND_IN, value.array) if other.any() else value.array
