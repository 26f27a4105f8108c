"""One problem that `check` found."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

Verdict = Literal["pass", "fragile", "wrong", "inconclusive"]

# Stands for a finding in its own `reproduce`, until a report gives it its position.
THIS_FINDING = "report.findings[i]"


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One problem that `check` found. Fields that do not apply are `None`.

    Attributes:
        verdict: `"wrong"`, `"inconclusive"` or `"fragile"`.
        message: A description of the problem.
        rule: The name of the rule at fault.
        location: The `file:line` of its backward pass, or else of its definition.
        argument: The input whose gradient is at fault.
        index: The element of that input.
        got: What the rule gives there.
        expected: What it should give.
        cause: The likely mistake.
        inputs: The float inputs at which it fails, by name.
        cotangents: One for each float output.
        function: The rule as a function of just `inputs`, giving a list of outputs.
        reproduce: Code that shows the fault.
        where: For a kernel, the rows or the block in which the errors lie.
    """

    verdict: Verdict
    message: str
    _: dataclasses.KW_ONLY
    rule: str | None = None
    location: str | None = None
    argument: str | None = None
    index: tuple[int, ...] | None = None
    got: float | None = None
    expected: float | None = None
    cause: str | None = None
    inputs: Mapping[str, np.ndarray] | None = None
    cotangents: tuple[np.ndarray, ...] | None = None
    function: Callable[..., Any] | None = None
    reproduce: str | None = None
    where: str | None = None
    _failure: Any = dataclasses.field(default=None, repr=False)  # what to plot, if elementwise
