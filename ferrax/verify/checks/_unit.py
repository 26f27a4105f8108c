"""The rule or function that a check is about, and the findings that name it."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax import rules
from ferrax._util.internals import place_of
from ferrax._util.text import readable
from ferrax.graph.ir.jaxprs import JAX, CustomRule
from ferrax.rules.selection import selecting_for
from ferrax.verify.inputs._custom_rules import is_declared
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction, pullback_of
from ferrax.verify.report._finding import THIS_FINDING, Finding, Verdict
from ferrax.verify.report._render import MAX_PRINTED_ELEMENTS, literal, subscript


@dataclasses.dataclass(frozen=True)
class UnitUnderTest:
    """One rule, or the whole function if no single rule can be named.

    Attributes:
        source: Code that calls it, with a format field for each input, if it can be called by name.
    """

    traced: TracedFunction
    rule: CustomRule | None
    source: str | None = None

    def finding(self, verdict: Verdict, message: str, **details: Any) -> Finding:
        return finding_about(self.rule, verdict, message, **details)

    def mismatch_finding(
        self, verdict: Verdict, message: str, mismatch: Mismatch, cause: str | None, **details: Any
    ) -> Finding:
        """A finding with the failing inputs, and with code that reproduces the mismatch."""
        traced, probe, i, index = self.traced, mismatch.probe, mismatch.argument, mismatch.index
        xs, gs, shown_index = probe.xs, probe.gs, index
        scalar = index is not None and self.source is not None and _takes_scalars(traced)
        if scalar:  # the failing element alone is the smallest example
            xs, gs = ([x[index] if x.ndim else x for x in arrays] for arrays in (xs, gs))
            shown_index = None
        inputs = self._inputs(xs)
        cotangents = tuple(
            np.asarray(g).astype(like.dtype)
            for g, like in zip(gs, traced.output_types, strict=True)
        )
        if index is None:
            message += ", along a direction that keeps the ties and zeros"
        return self.finding(
            verdict,
            message,
            argument=traced.names[i],
            index=shown_index,
            got=float(mismatch.got),
            expected=float(mismatch.expected),
            cause=cause,
            inputs=inputs,
            cotangents=cotangents,
            function=self._function(probe),
            reproduce=self._reproduce(list(inputs.values()), cotangents, i, shown_index),
            _failure=(traced, mismatch) if index is not None and traced.elementwise[i] else None,
            **details,
        )

    def value_finding(
        self, probe: Probe, output: int, index: Any, got: float, expected: float, **details: Any
    ) -> Finding:
        """The finding that the forward rule gives another value at one element of an output."""
        return self.finding(
            "wrong",
            "the forward rule gives another value than the function",
            got=float(got),
            expected=float(expected),
            inputs=self._inputs(probe.xs),
            function=self._function(probe),
            reproduce=(
                f"found = {THIS_FINDING}\n"
                "outputs, _ = jax.vjp(found.function, *found.inputs.values())\n"
                f"print(outputs[{output}]{subscript(index)})"
            ),
            **details,
        )

    def _inputs(self, xs: Arrays) -> dict[str, np.ndarray]:
        named = zip(self.traced.names, xs, self.traced.types, strict=True)
        return {name: np.asarray(x).astype(like.dtype) for name, x, like in named}

    def _function(self, probe: Probe) -> Callable[..., Any]:
        """The unit as a function of its inputs, with the implementations that were tested."""
        fn = self.traced.fn
        return selecting_for(lambda *xs: fn([jnp.asarray(x) for x in xs], probe.rest))

    def _reproduce(
        self, xs: Sequence[np.ndarray], gs: Sequence[np.ndarray], i: int, index: Any
    ) -> str:
        """Code that prints the bad gradient. It has the inputs as literals if they are small."""

        def array(x: np.ndarray) -> str:
            return f"jnp.array({literal(x)}, jnp.{x.dtype})"

        element = subscript(index)
        pullback = "jax.jit(pullback)" if self.traced.has_jaxprs else "pullback"
        if (
            self.source is None
            or len(gs) > 1
            or sum(x.size for x in (*xs, *gs)) > 3 * MAX_PRINTED_ELEMENTS
        ):
            return (
                f"found = {THIS_FINDING}\n"
                "_, pullback = jax.vjp(found.function, *found.inputs.values())\n"
                f"print({pullback}(list(found.cotangents))[{i}]{element})"
            )
        names = self.traced.names
        lines = [f"{name} = {array(x)}" for name, x in zip(names, xs, strict=True)]
        listed, expression = ", ".join(names), self.source.format(*names)
        callee = (
            expression.removesuffix(f"({listed})")
            if expression.endswith(f"({listed})")
            else f"lambda {listed}: {expression}"
        )
        lines += [
            f"_, pullback = jax.vjp({callee}, {listed})",
            f"print(pullback({array(gs[0])})[{i}]{element})",
        ]
        return "\n".join(lines)


def finding_about(
    rule: CustomRule | None, verdict: Verdict, message: str, **details: Any
) -> Finding:
    if rule is None:
        return Finding(verdict, message, **details)
    return Finding(verdict, message, rule=rule.name, location=readable(_location(rule)), **details)


def _takes_scalars(traced: TracedFunction) -> bool:
    if not all(own or not x.shape for own, x in zip(traced.elementwise, traced.types, strict=True)):
        return False
    scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in traced.types]
    output = [jax.ShapeDtypeStruct((), traced.output_types[0].dtype)]
    try:
        results = jax.eval_shape(pullback_of(traced.fn), scalars, [], output)
    except Exception:  # the user's function may reject another shape with any error
        return False
    return all(traced.elementwise) and not any(x.shape for x in results)


def _location(rule: CustomRule) -> str:
    op = rules.registry().get(rule.name) if is_declared(rule) else None
    if op is not None and (place := place_of(inspect.unwrap(op.rule.body))):
        return place
    return rule.backward if rule.backward and not rule.backward.startswith(JAX) else rule.defined
