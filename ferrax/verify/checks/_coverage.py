"""Which of a function's rules were compared, over all of its examples."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from ferrax.graph.ir.jaxprs import JAX, CustomRule
from ferrax.verify.checks._unit import finding_about
from ferrax.verify.inputs._custom_rules import is_from_a_library
from ferrax.verify.report._finding import Finding


@dataclasses.dataclass(frozen=True)
class Coverage:
    """What the check of one example reached.

    Attributes:
        variants: The rules that a gradient can go through, by `CallSite.variant`.
        exercised: The variants that were compared at an ordinary input.
        without_gradient: The rules that no gradient can go through.
    """

    variants: Mapping[Hashable, CustomRule] = dataclasses.field(default_factory=dict)
    exercised: Collection[Hashable] = ()
    without_gradient: Collection[CustomRule] = ()


def gaps(coverages: Sequence[Coverage]) -> Iterator[Finding | str]:
    """A finding for each rule that no example exercised.

    A library's rule that acts on constants alone is only a warning. It cannot affect the gradient,
    and the user did not ask about it.
    """
    variants = {key: rule for each in coverages for key, rule in each.variants.items()}
    exercised = {key for each in coverages for key in each.exercised}
    for key, rule in variants.items():
        if key not in exercised:
            yield finding_about(
                rule,
                "inconclusive",
                f"{rule.name} was not tested: no input reached it with a gradient that could be "
                "confirmed. Pass an example that takes its branch, or check it directly",
            )
    harmless = []
    for rule in dict.fromkeys(rule for each in coverages for rule in each.without_gradient):
        if rule in variants.values():
            continue
        if rule.defined.startswith(JAX) or (exercised and is_from_a_library(rule)):
            harmless.append(rule.name)
        else:
            message = f"{rule.name} was not tested: no gradient goes through it"
            yield finding_about(rule, "inconclusive", message)
    if harmless:
        yield f"no gradient goes through these rules of libraries: {', '.join(harmless)}"


def untested(coverages: Sequence[Coverage]) -> set[str]:
    """The names of the rules that no gradient went through in any example."""
    idle = {rule.name for each in coverages for rule in each.without_gradient}
    return idle - {rule.name for each in coverages for rule in each.variants.values()}
