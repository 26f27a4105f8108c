"""`check`, which checks each example call of a function and merges the reports."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ferrax.rules import Op, registry
from ferrax.verify.checks._coverage import gaps
from ferrax.verify.checks._example import ExampleCheck
from ferrax.verify.checks._transforms import brief
from ferrax.verify.checks._unit import finding_about
from ferrax.verify.inputs import samples
from ferrax.verify.inputs._call import Domain, example_call_of, name_of
from ferrax.verify.inputs._custom_rules import has_surrogate, is_ferrax, outer_rules
from ferrax.verify.inputs._discrete import Variation, variations
from ferrax.verify.report._finding import Finding
from ferrax.verify.report._merging import merged
from ferrax.verify.report.results import Report


def check(
    fn: Callable[..., Any],
    /,
    *example_args: Any,
    reference: Callable[..., Any] | None = None,
    domain: Domain = None,
    seed: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    quick: bool = False,
) -> Report:
    """Test the custom gradient rules in a function or a module.

    >>> import ferrax as fx
    >>> @jax.custom_vjp
    ... def tanh(x):
    ...     return jnp.tanh(x)
    >>> tanh.defvjp(lambda x: (tanh(x), tanh(x)), lambda y, g: (g * (1 - y),))
    >>> fx.check(tanh, jnp.array([0.5, 1.0])).verdict
    'wrong'

    Args:
        fn: Any JAX function, or an NNX or Equinox module, whose parameters are then checked too
            and whose state is left as it is.
        *example_args: One call. Real and complex arrays are differentiated and varied, also inside
            pytrees. Masks and indices get a few other values, and all else stays fixed. A declared
            op needs no example, as it has its own samples.
        reference: A function of the same arguments whose `jax.grad` is right. For a module it
            takes the module first. By default, `fn` with each rule replaced by its plain body.
        domain: An open interval `(low, high)` for all inputs, or a dict of them by name or
            position. By default, wherever the function is finite.
        seed: The seed of the random inputs and cotangents.
        kwargs: Keyword arguments of the example.
        quick: Test only the first derivative, and only at inputs like the first example.
    """
    if not callable(fn):
        raise TypeError(f"check takes a function or a module, not {type(fn).__name__}.")
    rng = np.random.default_rng(seed)
    if example_args or kwargs:
        calls = [(example_args, kwargs or {})]
    elif isinstance(fn, Op):
        bound = (fn.rule.signature.bind(**sample) for sample in samples.calls(fn.rule, rng))
        calls = [(example.args, example.kwargs) for example in bound]
    else:
        raise TypeError(
            f"check needs example arguments for {name_of(fn)}, as in check(fn, jnp.ones(3)). "
            "Only an op declared with ferrax.rule brings its own."
        )
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        checks, reports = [], list[Report]()
        for call in calls:
            checks.append(ExampleCheck(example_call_of(fn, *call), reference, domain, rng))
            reports.append(checks[-1].report(thorough=not (reports or quick)))
            if quick or reports[-1].verdict == "wrong":
                break
        # Ferrax's own ops declare samples with masks and repeated indices.
        declares_its_own = isinstance(fn, Op) and fn.rule.package == "ferrax"
        if reports[0].rules and not (quick or declares_its_own):
            for variation in variations(calls[0], checks[0].traced.forward):
                if merged(reports).verdict == "wrong":
                    break
                checks.append(
                    ExampleCheck(example_call_of(fn, *variation.example), reference, domain, rng)
                )
                reports.append(_report_with(variation, checks[-1]))
        if reports[0].probes and not isinstance(fn, Op):
            reports += _deliberate_ops(checks[0].traced.forward, seed)
        missed = list(gaps([each.coverage for each in checks]))
    findings = tuple(gap for gap in missed if isinstance(gap, Finding))
    warnings = tuple(gap for gap in missed if isinstance(gap, str))
    if merged(reports).verdict != "wrong":  # or else the check may have ended before some rules
        reports.append(Report("", findings, warnings=warnings))
    return merged(reports)


def _report_with(variation: Variation, example_check: ExampleCheck) -> Report:
    """The report on an example with other masks or indices, with findings that say so."""
    try:
        report = example_check.report(thorough=False)
    except Exception as error:  # a function that refuses these arguments gives no wrong gradient
        return Report("", warnings=(f"{variation.description}, it raises {brief(error)}",))

    def explained(finding: Finding) -> Finding:
        advice = "If the rule never gets such an array, close over it to keep it fixed"
        doubtful = variation.may_be_invalid and finding.verdict == "wrong"
        return dataclasses.replace(
            finding,
            verdict="inconclusive" if doubtful else finding.verdict,
            message=f"{variation.description}, {finding.message}. {advice}",
        )

    # Where the function or the reference is NaN, as for a softmax of nothing, no gradient is right.
    findings = () if example_check.is_undefined else tuple(map(explained, report.findings))
    undefined = f"{variation.description}, the function or its reference is NaN"
    return dataclasses.replace(
        report,
        findings=findings or tuple(explained(f) for f in report.findings if f.verdict == "wrong"),
        warnings=(undefined,) * example_check.is_undefined,
    )


def _deliberate_ops(forward: Any, seed: int) -> Iterator[Report]:
    """Check each of the user's ops that declares a surrogate gradient, on its own samples.

    Inside a function such an op is left in place, as it is not meant to be the derivative.
    """
    for rule in outer_rules(forward):
        if has_surrogate(rule) and not is_ferrax(rule):
            try:
                report = check(registry()[rule.name], seed=seed, quick=True)
            except TypeError as error:
                report = Report("", (finding_about(rule, "inconclusive", str(error)),))
            yield dataclasses.replace(report, warnings=())
