"""The custom rules inside a function: taking them out, and taking one aside to test it alone."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ferrax import rules
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CustomRule, bind, custom_rule, equations
from ferrax.verify.inputs._search import cotangents
from ferrax.verify.numerics._float64 import Bounded, Program, is_inexact
from ferrax.verify.numerics._traced import Flat, Probe, Subject, pullback_of

_JAX = os.path.dirname(jax.__file__) + os.sep
_RULES = os.path.dirname(rules.__file__) + os.sep
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("jax", "flax", "optax"))
_RECORDS = 3  # calls kept of a rule in a loop


def is_declared(rule: CustomRule) -> bool:
    return rule.defined.startswith(_RULES) and "." in rule.name and "<" not in rule.name


def _is_plumbing(rule: CustomRule) -> bool:
    """One of the `custom_jvp` functions that `ferrax.rules` wraps around others."""
    return rule.defined.startswith(_RULES) and not is_declared(rule)


def _is_transparent(equation: Any) -> bool:
    rule = custom_rule(equation)
    return rule is None or rule.defined.startswith(_RULES + "_forward_mode")


def is_deliberate(rule: CustomRule) -> bool:
    op = rules.registry().get(rule.name) if is_declared(rule) else None
    return op is not None and op.rule.surrogate is not None


def outer_rules(jaxpr: Any) -> list[CustomRule]:
    """The rules that differentiating `jaxpr` calls on directly."""
    found = (custom_rule(e) for e in equations(jaxpr, _is_transparent) if not _is_transparent(e))
    return [rule for rule in dict.fromkeys(found) if rule and not _is_plumbing(rule)]


def all_rules(jaxpr: Any) -> list[CustomRule]:
    """Also those inside other rules, but not JAX's own."""
    found = map(custom_rule, equations(jaxpr))
    return [rule for rule in found if rule and not rule.defined.startswith(_JAX)]


def rules_to_test(jaxpr: Any) -> list[CustomRule]:
    """The user's rules. Failing those Ferrax's, and failing those JAX's, are put to the test."""
    found = [rule for rule in outer_rules(jaxpr) if not is_deliberate(rule)]
    not_jax = [rule for rule in found if not rule.defined.startswith(_JAX)]
    users = [r for r in not_jax if not (is_declared(r) and r.name.startswith("ferrax."))]
    return users or not_jax or found


def is_one_call(jaxpr: Any) -> bool:
    """Whether the function does nothing but call one rule."""
    steps = [e for e in equations(jaxpr, _is_transparent) if e.primitive.name != "jit"]
    return len(steps) == 1 and custom_rule(steps[0]) is not None


def stopped_gradients(jaxpr: Any) -> list[str]:
    """The `file:line` of each `stop_gradient` that is outside rules and libraries."""
    places: list[str] = []
    for equation in equations(jaxpr, _is_transparent):
        if equation.primitive.name == "stop_gradient" and equation.source_info.traceback:
            frames = equation.source_info.traceback.frames
            calls = [i for i, frame in enumerate(frames) if frame.function_name == "stop_gradient"]
            caller = frames[calls[0] + 1] if calls else None
            if caller and not any(library in caller.file_name for library in _LIBRARIES):
                places.append(f"{caller.file_name}:{caller.line_num}")
    return list(dict.fromkeys(places))


class _WithoutRules(Interpreter):
    def __init__(self, targets: Collection[CustomRule]) -> None:
        self.targets, self.inside = targets, False

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        rule = custom_rule(equation)
        if rule is None:
            return super().equation(equation, args)
        # A body may be built on further rules, and those are no more to be trusted.
        trusted = rule.defined.startswith(_JAX) or _is_plumbing(rule) or is_deliberate(rule)
        if rule in self.targets or _is_transparent(equation) or (self.inside and not trusted):
            before, self.inside = self.inside, self.inside or rule in self.targets
            outputs = self.run(equation.params["call_jaxpr"], *args)
            self.inside = before
            return outputs
        return bind(equation, args)


def without_rules(subject: Subject, targets: Collection[CustomRule]) -> Flat:
    return lambda xs, rest: _WithoutRules(targets).run(subject.forward, *xs, *rest)


def plain_reference(subject: Subject, targets: Collection[CustomRule]) -> Any:
    """The pullback of `subject` with JAX differentiating the bodies, if it can."""
    plain = without_rules(subject, targets)
    if set(targets) & set(outer_rules(jax.make_jaxpr(plain)(subject.types, subject.rest_types))):
        return None  # a rule is out of reach, as under shard_map, and would agree with itself
    try:
        return subject.trace(pullback_of(plain))
    except Exception:  # callbacks and while loops, each with an error type of its own
        return None


@dataclasses.dataclass(eq=False)
class Site:
    """One call of a rule.

    Attributes:
        active: The inputs that depend on what is being differentiated.
        live: The outputs that a gradient reaches.
        calls: The inputs that it was last run on.
    """

    rule: CustomRule
    equation: Any
    active: set[int] = dataclasses.field(default_factory=set)
    live: set[int] = dataclasses.field(default_factory=set)
    calls: list[Sequence[Any]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def subject(self) -> Subject:
        active, types = sorted(self.active), [v.aval for v in self.equation.invars]

        def fn(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            own, others = iter(xs), iter(rest)
            args = [next(own if i in self.active else others) for i in range(len(types))]
            return [y for i, y in enumerate(bind(self.equation, args)) if i in self.live]

        first = self.equation.params["num_consts"]
        return Subject(
            fn,
            [f"input {i - first}" for i in active],
            [types[i] for i in active],
            [like for i, like in enumerate(types) if i not in self.active],
            lambda subject: plain_reference(subject, [self.rule]),
        )

    def probes(self, like: Probe, rng: np.random.Generator) -> list[Probe]:
        """The recorded calls, with cotangents of the size of those in `like`."""
        size = float(np.median(np.abs(np.concatenate([g.ravel() for g in like.gs]))))
        probes = []
        for call in self.calls:
            xs = [np.asarray(call[i]).astype(np.float64) for i in sorted(self.active)]
            rest = [x for i, x in enumerate(call) if i not in self.active]
            if not any(np.isnan(x).any() for x in xs):
                gs = cotangents(self.subject, rng, size)
                probes.append(Probe(like.kind, xs, gs, rest))
        return probes

    def record(self, *args: Any) -> None:
        self.calls[_RECORDS - 1 :] = [args]


class Sites(Interpreter):
    """Finds where a subject calls the target rules, and with what."""

    def __init__(self, subject: Subject, targets: Collection[CustomRule]) -> None:
        self._subject, self._targets = subject, targets
        self._sites: dict[int, Site] = {}

        def tapped(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            return self.run(subject.forward, *xs, *rest)

        subject.trace(pullback_of(tapped))  # marks what is active and live
        recording = jax.make_jaxpr(tapped)(subject.types, subject.rest_types)
        self._record = Program((recording, _Recording()))
        self.all = [site for site in self._sites.values() if site.active and site.live]

    def visit(self, probe: Probe) -> None:
        """Fill each site's `calls` by running the subject at `probe`."""
        for site in self._sites.values():
            site.calls.clear()
        self._record(*probe.xs, *probe.rest)
        jax.effects_barrier()

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        rule = custom_rule(equation)
        if rule and _is_transparent(equation):
            return self.run(equation.params["call_jaxpr"], *args)
        if rule is None or rule not in self._targets:
            return super().equation(equation, args)
        site = self._sites.setdefault(id(equation), Site(rule, equation))

        @jax.custom_vjp
        def tap(*args: Any) -> list[Any]:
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

        tap.defvjp(forward, backward, symbolic_zeros=True)
        return tap(*args)


class _Recording(Bounded):
    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        if equation.primitive.name == "debug_callback":
            return bind(equation, args)
        return super().equation(equation, args)
