"""Recording the inputs that each rule gets inside a function, so that it can be tested alone."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CustomRule, bind, custom_rule
from ferrax.verify.inputs._custom_rules import autodiff_reference, is_transparent
from ferrax.verify.inputs._search import cotangents
from ferrax.verify.numerics._float64 import BoundedInterpreter, Program, is_inexact
from ferrax.verify.numerics._traced import Probe, TracedFunction, pullback_of

# A rule in a loop is called many times. The first two calls and the last one are kept.
_MAX_RECORDED_CALLS = 3


@dataclasses.dataclass(eq=False)
class CallSite:
    """One place where a function calls a rule.

    Attributes:
        active: The positions of the inputs that depend on what is being differentiated.
        live: The positions of the outputs that a gradient reaches.
        calls: The arguments of its calls during the latest `CallSites.record_at`.
    """

    rule: CustomRule
    equation: Any
    active: set[int] = dataclasses.field(default_factory=set)
    live: set[int] = dataclasses.field(default_factory=set)
    calls: list[Sequence[Any]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def traced(self) -> TracedFunction:
        """This call alone, as a function from its active inputs to its live outputs."""
        active, types = sorted(self.active), [v.aval for v in self.equation.invars]

        def fn(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            own, others = iter(xs), iter(rest)
            args = [next(own if i in self.active else others) for i in range(len(types))]
            return [y for i, y in enumerate(bind(self.equation, args)) if i in self.live]

        first = self.equation.params["num_consts"]
        return TracedFunction(
            fn,
            [f"input {i - first}" for i in active],
            [types[i] for i in active],
            [like for i, like in enumerate(types) if i not in self.active],
            lambda traced: autodiff_reference(traced, [self.rule]),
        )

    def probes(self, like: Probe, rng: np.random.Generator) -> list[Probe]:
        """The recorded calls, with cotangents of the size of those in `like`."""
        size = float(np.median(np.abs(np.concatenate([g.ravel() for g in like.gs]))))
        probes = []
        for call in self.calls:
            xs = [np.asarray(call[i]).astype(np.float64) for i in sorted(self.active)]
            rest = [x for i, x in enumerate(call) if i not in self.active]
            if not any(np.isnan(x).any() for x in xs):
                gs = cotangents(self.traced, rng, size)
                probes.append(Probe(like.kind, xs, gs, rest))
        return probes

    def record(self, *args: Any) -> None:
        self.calls[_MAX_RECORDED_CALLS - 1 :] = [args]


class CallSites(Interpreter):
    """Finds where a function calls the target rules, and with what arguments."""

    def __init__(self, traced: TracedFunction, targets: Collection[CustomRule]) -> None:
        self._traced, self._targets = traced, targets
        self._sites: dict[int, CallSite] = {}

        def instrumented(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            return self.run(traced.forward, *xs, *rest)

        # Tracing the pullback fills in each site's `active` and `live`.
        traced.trace(pullback_of(instrumented))
        recording = jax.make_jaxpr(instrumented)(traced.types, traced.rest_types)
        self._record = Program((recording, _Recording()))
        self.all = [site for site in self._sites.values() if site.active and site.live]

    def record_at(self, probe: Probe) -> None:
        """Fill each site's `calls` by running the function at `probe`."""
        for site in self._sites.values():
            site.calls.clear()
        self._record(*probe.xs, *probe.rest)
        jax.effects_barrier()

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        rule = custom_rule(equation)
        if rule and is_transparent(equation):
            return self.run(equation.params["call_jaxpr"], *args)
        if rule is None or rule not in self._targets:
            return super().equation(equation, args)
        site = self._sites.setdefault(id(equation), CallSite(rule, equation))

        @jax.custom_vjp
        def recorded(*args: Any) -> list[Any]:
            jax.debug.callback(site.record, *args)
            return bind(equation, args)

        def forward(*primals: Any) -> tuple[list[Any], Any]:
            site.active |= {
                i for i, p in enumerate(primals) if p.perturbed and is_inexact(p.value.dtype)
            }
            values = [p.value for p in primals]
            return bind(equation, values), values

        def backward(values: Any, gs: list[Any]) -> tuple[Any, ...]:
            site.live |= {
                i
                for i, g in enumerate(gs)
                if not isinstance(g, SymbolicZero) and is_inexact(g.dtype)
            }
            return tuple(
                jnp.zeros_like(x) if i in site.active else None for i, x in enumerate(values)
            )

        recorded.defvjp(forward, backward, symbolic_zeros=True)
        return recorded(*args)


class _Recording(BoundedInterpreter):
    """Keeps the debug callbacks, which record the calls and which its base class would drop."""

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        if equation.primitive.name == "debug_callback":
            return bind(equation, args)
        return super().equation(equation, args)
