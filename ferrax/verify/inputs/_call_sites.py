"""Recording the inputs that each rule gets inside a function, so that it can be tested alone."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CustomRule, bind, equations, literals
from ferrax.verify.inputs._custom_rules import autodiff_reference, is_transparent
from ferrax.verify.inputs._definitions import rule_of
from ferrax.verify.inputs._search import cotangents, masked
from ferrax.verify.numerics._derivative import DECOMPOSITIONS
from ferrax.verify.numerics._differences import scale_at_zero
from ferrax.verify.numerics._float64 import BoundedInterpreter, Program, is_inexact, is_opaque
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction, pullback_of, real_parts

# A rule in a loop is called many times. The first two calls and the last one are kept.
_MAX_RECORDED_CALLS = 3
# The relative step of a central difference in float32, whose two errors are then near 1e-5.
_STEP = 3e-3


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
        types = [v.aval for v in self.equation.invars]

        def fn(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            own, others = iter(xs), iter(rest)

            def argument(i: int) -> Any:
                if i not in self.active:
                    return next(others)
                x = next(own)
                return jax.lax.complex(x, next(own)) if _is_complex(types[i]) else x

            outputs = bind(self.equation, [argument(i) for i in range(len(types))])
            return [part for i in sorted(self.live) for part in real_parts(outputs[i])]

        first = self.equation.params.get("num_consts", 0)
        parts: dict[str, Any] = {}
        for i in sorted(self.active):
            if _is_complex(types[i]):
                real = types[i].update(dtype=jnp.finfo(types[i].dtype).dtype)
                parts |= {f"input {i - first}.{part}": real for part in ("real", "imag")}
            else:
                parts[f"input {i - first}"] = types[i]
        return TracedFunction(
            fn,
            list(parts),
            list(parts.values()),
            [like for i, like in enumerate(types) if i not in self.active],
            lambda traced: autodiff_reference(traced, [self.rule]),
        )

    @functools.cached_property
    def variant(self) -> Hashable:
        """What tells apart the rules that one piece of code makes, such as a factory's closures.

        That is the operations of the pullback and their constants, without the shapes.
        """
        steps = equations(self.traced.rule)
        return self.rule, frozenset((e.primitive.name, *map(str, literals(e))) for e in steps)

    @property
    def may_have_a_gauge(self) -> bool:
        """Whether its outputs may be one answer among many, so that a part of them has no slope.

        A complex singular vector has an arbitrary phase, and the potentials that Sinkhorn's
        iteration finds have an arbitrary shift. The function around it then cancels that part.
        """
        return self.traced.iterates or has_arbitrary_phase(self.traced)

    def inputs(self, call: Sequence[Any]) -> Arrays:
        """The active inputs of a recorded call, as `traced` takes them."""
        parts = (part for i in sorted(self.active) for part in real_parts(np.asarray(call[i])))
        return [part.astype(np.float64) for part in parts]

    def probes(self, like: Probe, rng: np.random.Generator) -> dict[int, Probe]:
        """The recorded calls by position, with cotangents like those of `like`."""
        sizes = np.abs(np.concatenate([g.ravel() for g in like.gs]))
        size = float(np.median(sizes)) if like.output is None and like.kind != "masked" else 1
        probes = {}
        for position, call in enumerate(self.calls):
            xs = self.inputs(call)
            rest = [x for i, x in enumerate(call) if i not in self.active]
            if not any(np.isnan(x).any() for x in xs):
                gs = cotangents(self.traced, rng, size, like.output)
                gs = masked(gs, rng, wholly=not sizes.any()) if like.kind == "masked" else gs
                probes[position] = dataclasses.replace(like, xs=xs, gs=gs, rest=rest)
        return probes

    def record(self, *args: Any) -> None:
        self.calls[_MAX_RECORDED_CALLS - 1 :] = [args]


def has_arbitrary_phase(traced: TracedFunction) -> bool:
    """Whether it takes complex arrays from a decomposition, or from code that may be one."""
    return any(
        (e.primitive.name in DECOMPOSITIONS or is_opaque(e))
        and any(_is_complex(v.aval) for v in e.outvars)
        for e in equations(traced.forward)
    )


def _is_complex(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jnp.complexfloating)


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
        self._record.attempt(*probe.xs, *probe.rest)
        jax.effects_barrier()

    def has_hidden_inputs(self, site: CallSite, probe: Probe) -> bool:
        """Whether a site takes floats that depend on the function's inputs, but carry no gradient.

        A solver may get the factors of its matrix in that way, or even its answer.
        """

        def passive(at: Probe) -> list[Any]:
            self.record_at(at)
            given = (x for call in site.calls for i, x in enumerate(call) if i not in site.active)
            return [x for x in given if is_inexact(x.dtype)]

        moved = probe.at([x + _STEP * np.where(x == 0, 1, x) for x in probe.xs])
        pairs = zip(passive(probe), passive(moved), strict=False)
        return any(not np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def directions(
        self, site: CallSite, call: int, probe: Probe, rng: np.random.Generator
    ) -> Iterator[Arrays]:
        """Three random directions in which the function can move the inputs of one call."""
        for _ in range(3):
            moves = [
                _STEP * rng.uniform(-1, 1, x.shape) * np.where(x == 0, scale_at_zero(x), x)
                for x in (np.nan_to_num(x, posinf=0, neginf=0) for x in probe.xs)
            ]
            ends = []
            for sign in (1, -1):
                self.record_at(
                    probe.at([x + sign * m for x, m in zip(probe.xs, moves, strict=True)])
                )
                ends += [site.inputs(args) for args in site.calls[call : call + 1]]
            if len(ends) == 2:
                yield [np.nan_to_num(a - b) / (2 * _STEP) for a, b in zip(*ends, strict=True)]

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        rule = rule_of(equation)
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
