"""The check of one example call: its reference, its search and its report."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.jaxprs import CustomRule
from ferrax.rules import Op
from ferrax.verify.checks._runner import Investigation
from ferrax.verify.checks._transforms import brief
from ferrax.verify.inputs import samples
from ferrax.verify.inputs._call import Domain, Problem, name_of, subject_of
from ferrax.verify.inputs._custom_rules import (
    all_rules,
    is_deliberate,
    outer_rules,
    plain_reference,
    rules_to_test,
    stopped_gradients,
    without_rules,
)
from ferrax.verify.inputs._search import Search
from ferrax.verify.numerics._float64 import Exact, Program
from ferrax.verify.numerics._traced import Probe, Subject, peak, pullback_of
from ferrax.verify.report._finding import Finding
from ferrax.verify.report._measurements import curves, saved_bytes
from ferrax.verify.report.results import Report

_LARGE = 100_000  # input elements above which the search is thinned


class Case:
    """The check of one example call."""

    def __init__(
        self, problem: Problem, reference: Any, domain: Domain, rng: np.random.Generator
    ) -> None:
        self.problem, self.reference, self.rng = problem, reference, rng
        self.name = name_of(problem.fn)
        self.declaration = problem.fn.rule if isinstance(problem.fn, Op) else None
        if domain is None and self.declaration:
            arguments = {x.argument for x in problem.inputs}
            domain = {k: v for k, v in self.declaration.domain.items() if k in arguments}
        self.domains = problem.domains(domain)
        self.subject = subject_of(problem, reference=self._reference_of)

    def report(self, thorough: bool) -> Report:
        if untraceable := self._untraceable():
            return Report(self.name, (untraceable,))
        self.subject.reference  # noqa: B018  (a bad reference= raises here, as it should)
        try:
            return self._investigate(thorough)
        except Exception as error:  # any primitive can be in the function, and any callback
            reason = f"it cannot be run in float64 ({brief(error)})"
            return Report(self.name, (Finding("inconclusive", reason),))

    @functools.cached_property
    def _targets(self) -> list[CustomRule]:
        forward = self.subject.forward
        return outer_rules(forward) if self.declaration else rules_to_test(forward)

    def _untraceable(self) -> Finding | None:
        problem, subject = self.problem, self.subject
        xs = [jnp.asarray(x.value) for x in problem.inputs]
        try:
            subject.forward  # noqa: B018
        except Exception as error:
            subject.fn(xs, [])  # if the call fails without jit too, that is the user's to see
            return Finding(
                "inconclusive", f"it cannot be traced, so jit fails too ({brief(error)})"
            )
        if not subject.output_types:
            raise TypeError(f"{self.name} returns no float array, so it has no gradient.")
        try:
            subject.rule  # noqa: B018
        except Exception as error:
            return self._broken_backward(error, xs)
        return None

    def _broken_backward(self, error: Exception, xs: list[Any]) -> Finding:
        whole = self._investigation(self.subject).whole
        if not self._targets:
            return Finding("inconclusive", f"it cannot be differentiated ({brief(error)})")
        try:
            gs = [jnp.ones(y.shape, y.dtype) for y in self.subject.output_types]
            pullback_of(self.subject.fn)(xs, [], gs)
        except Exception:
            cause = None
            if "shape" in str(error):
                cause = "a missing sum over a broadcast axis, or a missing transpose"
            return whole.finding("wrong", f"the gradient raises {brief(error)}", cause=cause)
        message = f"the rule works only without jit, so it cannot be analysed ({brief(error)})"
        return whole.finding("inconclusive", message)

    def _reference_of(self, subject: Subject) -> Any:
        if self.reference is not None:
            return self._given_reference(subject)
        if self.declaration and self.declaration.surrogate:
            return subject.trace(samples.intended(self.declaration, self.problem, subject))
        return plain_reference(subject, self._targets)

    def _given_reference(self, subject: Subject) -> Any:
        flat = self.problem.flat(self.reference)
        forward = jax.make_jaxpr(flat)(subject.types, [])
        shared = set(all_rules(forward)) & set(self._targets)
        if shared or self.reference is self.problem.fn:
            name = shared.pop().name if shared else self.name
            raise ValueError(
                f"reference= contains the rule under test, {name}, so it would agree with it "
                "whatever it does. Write it in plain JAX, or leave it out."
            )
        shapes = [[y.shape for y in ys] for ys in (forward.out_avals, subject.output_types)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"reference= returns shapes {shapes[0]}, but {self.name} returns {shapes[1]}."
            )
        return subject.trace(pullback_of(flat))

    def _investigation(self, subject: Subject, **options: bool) -> Investigation:
        return Investigation(subject, self._targets, self.problem.source(), self.rng, **options)

    def _probes(self, subject: Subject, thorough: bool) -> Iterator[Probe]:
        inputs = self.problem.inputs
        kinks = (
            [k for ks in self.declaration.kinks.values() for k in ks] if self.declaration else []
        )
        varied = [x.role == "data" for x in inputs]
        search = Search(subject, self.problem.example, self.domains, varied, kinks, self.rng)
        large = sum(x.value.size for x in inputs) > _LARGE
        for i, probe in enumerate(search):
            if probe.typical or (thorough and (not large or i % 4 == 0)):
                yield probe

    def _is_deliberate(self) -> bool:
        """Whether the reference states an intended gradient that is not the derivative."""
        if self.reference is None:
            return bool(self.declaration and self.declaration.surrogate)
        forward = jax.make_jaxpr(self.problem.flat(self.reference))(self.subject.types, [])
        if stopped_gradients(forward):
            return True
        both = Program((self.subject.forward, Exact()), (forward, Exact()))
        generic = [p for p in self._probes(self.subject, False) if p.kind == "generic"]
        return any(
            np.any(np.abs(a - b) > 1e-3 * peak(a, b))
            for probe in generic
            for a, b in zip(*both(*probe.xs), strict=True)
        )

    def _wider(self) -> Subject | None:
        """A half-precision call traced in float32, where its constants keep their digits."""
        if all(like.dtype.itemsize >= 4 for like in self.subject.types):
            return None
        wider = subject_of(self.problem, jnp.float32, reference=self._reference_of)
        try:
            wider.rule, wider.reference  # noqa: B018
        except Exception:  # the function insists on its dtype
            return None
        return wider

    def _investigate(self, thorough: bool) -> Report:
        subject, wider, deliberate = self.subject, self._wider(), self._is_deliberate()
        options = {"believe_reference": deliberate, "own_reference": self.reference is not None}
        main = self._investigation(wider or subject, **options)
        main.run(self._probes(wider or subject, thorough), once=thorough, precision=not wider)
        findings = list(main.findings.values())
        if wider:
            half = self._investigation(subject, **options)
            half.run(self._probes(subject, thorough), formula=False, once=thorough)
            findings += half.findings.values()
        if not main.confirmed:
            reason = "no input gave a finite gradient that could be confirmed"
            findings.append(Finding("inconclusive", reason))
        if deliberate and self.reference is not None:
            findings = [self._unless_derivative(finding) for finding in findings]
        report = Report(
            self.name,
            tuple(findings),
            warnings=(*main.warnings, *(self._warnings(main, deliberate) if thorough else ())),
            rules=tuple(dict.fromkeys(rule.name for rule in self._targets)),
            probes=main.probes,
        )
        return self._with_extras(report) if thorough else report

    def _unless_derivative(self, finding: Finding) -> Finding:
        """A rule that differs from an odd reference may be right, and the reference mistaken."""
        if finding.verdict != "wrong":
            return finding
        alone = Case(self.problem, None, None, self.rng).report(thorough=False)
        if not alone.ok():
            return finding
        message = "the rule is the function's derivative, but reference= has another gradient"
        return dataclasses.replace(finding, verdict="inconclusive", message=message)

    def _warnings(self, main: Investigation, deliberate: bool) -> Iterator[str]:
        forward = self.subject.forward
        if not self._targets and self.reference is None:
            yield "it has no custom rule to test (one under an inner jax.grad needs its own check)"
        for rule in [] if main.findings else main.untested:
            yield f"{rule.name} was not tested: no gradient went through it at any input tried"
        for name in self.problem.held:
            yield f"{name} was held fixed, as it gets no gradient. Pass an array to test it"
        if deliberate:
            yield "compared with the intended gradient, which is not the derivative"
        elif not self.declaration:
            for rule in filter(is_deliberate, outer_rules(forward)):
                yield f"{rule.name} changes the gradient on purpose, and was left in place"
        for place in stopped_gradients(forward):
            yield f"stop_gradient at {place} cuts part of the gradient"
        silent = [
            n for n, reached in zip(self.subject.names, main.reached, strict=True) if not reached
        ]
        if silent and not self.declaration and not main.findings:
            yield f"no gradient reaches {', '.join(silent)}: unused, flat, or behind stop_gradient"

    def _with_extras(self, report: Report) -> Report:
        subject, plain, drawn = self.subject, None, None
        if self.reference is None and subject.reference is not None:
            plain = saved_bytes(without_rules(subject, self._targets), subject)
        pointwise = [i for i, own in enumerate(subject.pointwise) if own and subject.types[i].size]
        if pointwise:
            blamed = [f.argument for f in report.findings]
            i = next((i for i in pointwise if subject.names[i] in blamed), pointwise[0])
            low, high = self.domains[i]
            low = low if math.isfinite(low) else min(-4, high - 8)
            span = (low, high if math.isfinite(high) else max(4, low + 8))
            drawn = curves(subject, next(self._probes(subject, False)), i, span)
        return dataclasses.replace(
            report,
            saved_bytes=saved_bytes(subject.fn, subject),
            plain_saved_bytes=plain,
            _curves=drawn,
        )
