"""`check`, which checks each example call of a function and merges the reports."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ferrax.rules import Op, registry
from ferrax.rules.selection import current
from ferrax.verify.checks._suite import SIZES, Call, Suite
from ferrax.verify.checks._unit import finding_about
from ferrax.verify.inputs import samples
from ferrax.verify.inputs._call import Domain, name_of
from ferrax.verify.inputs._custom_rules import has_surrogate, is_ferrax, outer_rules
from ferrax.verify.report.progress import step, task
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
    examples: Callable[[int], Any] | None = None,
    sizes: Iterable[int] | None = None,
    progress: bool = True,
) -> Report:
    """Test the custom gradient rules in a function or a module.

    >>> import jax, jax.numpy as jnp, ferrax as fx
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
            With a reference, a Pallas, FFI or library kernel is run as it is, in its own dtype.
        domain: An open interval `(low, high)` for all inputs, or a dict of them by name or
            position. By default, wherever the function is finite.
        seed: The seed of the random inputs and cotangents.
        kwargs: Keyword arguments of the example.
        quick: Test only the first derivative, and only at inputs like the first example.
        examples: A function from a size, such as a number of tokens, to a tuple of arguments. It
            may stand in place of `example_args`. A size that `fn` refuses gives a warning.
        sizes: The sizes to pass to it. By default, one that the usual block sizes divide, two that
            leave a partial block, and one that is less than a block.
        progress: Show what a long check is doing, on standard error or in the notebook.
    """
    if not callable(fn):
        raise TypeError(f"check takes a function or a module, not {type(fn).__name__}.")
    sizes = _validated_sizes(examples, sizes)
    suite = Suite(fn, reference, domain, seed, quick)
    calls: list[Call] = []
    if example_args or (kwargs and not examples):
        calls = [(example_args, kwargs or {})]
    elif not examples:
        calls = _declared_calls(fn, suite.rng)
    calls = calls[: 1 if quick else None]
    steps = len(calls) + (len(sizes or SIZES) if examples else 0)
    with (
        task(name_of(fn), steps, progress),
        np.errstate(all="ignore"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        for number, call in enumerate(calls, 1):
            if not suite.is_wrong:
                step(f"example {number} of {len(calls)}" if calls[1:] else "")
                suite.add(call)
        if examples:
            suite.add_sizes(examples, sizes, kwargs or {})
        # Ferrax's own ops declare samples with masks and repeated indices.
        if not (quick or (isinstance(fn, Op) and fn.rule.package == "ferrax")):
            suite.add_variations()
        if suite.reports[0].probes and not isinstance(fn, Op):
            suite.reports += _deliberate_ops(suite.checks[0].traced.forward, seed)
    return suite.report()


def _validated_sizes(examples: Any, sizes: Iterable[int] | None) -> list[int] | None:
    if examples is not None and not callable(examples):
        raise TypeError(
            "examples= must be a function from a size to a tuple of arguments, such as "
            f"lambda n: (jnp.ones((n, 64)),), not {type(examples).__name__}."
        )
    if sizes is None:
        return None
    if examples is None:
        raise ValueError("sizes= lists the sizes to pass to examples=. Add examples=.")
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if not listed or not all(isinstance(n, int | np.integer) and n > 0 for n in listed):
        raise ValueError(f"sizes= must list positive integers, such as [128, 129], not {sizes!r}.")
    return listed


def _declared_calls(fn: Any, rng: np.random.Generator) -> list[Call]:
    """An op's samples. If an implementation is selected by name, those that it supports."""
    if not isinstance(fn, Op):
        raise TypeError(
            f"check needs example arguments for {name_of(fn)}, as in check(fn, jnp.ones(3)). "
            "Only an op declared with ferrax.rule brings its own."
        )
    selected = [each for each in fn.rule.implementations if each.name == current.value.name]
    supported = selected and samples.supported_calls(fn, selected[0], rng)[0]
    bound = (fn.rule.signature.bind(**call) for call in supported or samples.calls(fn.rule, rng))
    return [(call.args, call.kwargs) for call in bound]


def _deliberate_ops(forward: Any, seed: int) -> Iterator[Report]:
    """Check each of the user's ops that declares a surrogate gradient, on its own samples.

    Inside a function such an op is left in place, as it is not meant to be the derivative.
    """
    for rule in outer_rules(forward):
        if has_surrogate(rule) and not is_ferrax(rule):
            step(rule.name)
            try:
                report = check(registry()[rule.name], seed=seed, quick=True)
            except TypeError as error:
                report = Report("", (finding_about(rule, "inconclusive", str(error)),))
            yield dataclasses.replace(report, warnings=())
