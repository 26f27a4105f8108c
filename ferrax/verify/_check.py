"""`check`, which checks each example call of a function and merges the reports."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax._util.nodes import is_node, leaves
from ferrax.rules import Op
from ferrax.verify.checks._example import ExampleCheck
from ferrax.verify.inputs import samples
from ferrax.verify.inputs._call import Domain, example_call_of, name_of
from ferrax.verify.report._finding import Finding
from ferrax.verify.report.results import SEVERITY, Report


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
        fn: Any JAX function, or an NNX module, whose parameters are then checked too and whose
            state is left as it is.
        *example_args: One call. Float arrays are differentiated and varied, also inside pytrees,
            and all else stays fixed. A declared op needs none, as it has its own samples.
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
    reports: list[Report] = []
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        for args, keywords in calls:
            example_check = ExampleCheck(
                example_call_of(fn, args, keywords), reference, domain, rng
            )
            reports.append(example_check.report(thorough=not (reports or quick)))
            if quick or reports[-1].verdict == "wrong":
                break
        report = _merged(reports)
        if report.rules and report.ok() and not (quick or isinstance(fn, Op)):
            hints = _with_other_indices(fn, calls[0], reference, domain, rng)
            report = dataclasses.replace(report, warnings=(*report.warnings, *hints))
    return report


def _with_other_indices(
    fn: Callable[..., Any], example: Any, reference: Any, domain: Domain, rng: np.random.Generator
) -> list[str]:
    """Check the example again with repeated indices, and with every third mask element false.

    A rule may legitimately assume that neither occurs, so a failure is only a warning.
    """

    def vary(x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray) or x.size < 2:
            return x
        if x.dtype == bool:
            return np.asarray(x) & (np.arange(x.size).reshape(x.shape) % 3 != 1)
        signed = jnp.issubdtype(x.dtype, jnp.signedinteger)  # raw random keys are unsigned
        return np.full(x.shape, np.asarray(x).flat[0]) if signed else x

    varied = jax.tree.map(vary, example, is_leaf=is_node)
    if all(a is b for a, b in zip(leaves(example), leaves(varied), strict=True)):
        return []
    try:
        report = ExampleCheck(example_call_of(fn, *varied), reference, domain, rng).report(
            thorough=False
        )
    except Exception:  # the function may reject these arguments with any error
        return []
    wrong = any(finding.verdict == "wrong" for finding in report.findings)
    return ["with repeated indices or a partly false mask, the gradient is wrong"] * wrong


def _merged(reports: Sequence[Report]) -> Report:
    """Combine reports, keeping the first finding of each verdict for each rule.

    A "wrong" finding drops the milder findings about the same rule, and those that name no rule.
    """
    first: dict[tuple[str | None, str], Finding] = {}
    for finding in (finding for report in reports for finding in report.findings):
        first.setdefault((finding.rule, finding.verdict), finding)
    wrong = {rule for rule, verdict in first if verdict == "wrong"}
    silenced = wrong | {None} if wrong else wrong
    kept = [f for f in first.values() if f.verdict == "wrong" or f.rule not in silenced]
    return dataclasses.replace(
        reports[0],
        findings=tuple(sorted(kept, key=lambda f: SEVERITY.index(f.verdict))),
        warnings=tuple(dict.fromkeys(w for report in reports for w in report.warnings)),
        probes=sum(report.probes for report in reports),
    )
