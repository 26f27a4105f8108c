"""What `check` returns."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ferrax.verify.report import _render

Verdict = Literal["pass", "fragile", "wrong", "inconclusive"]
SEVERITY: tuple[Verdict, ...] = ("wrong", "inconclusive", "fragile", "pass")

_MAX_JSON_ELEMENTS = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One thing that is amiss. Fields that do not apply are `None`.

    Attributes:
        verdict: What it amounts to.
        message: What is amiss.
        rule: The name of the rule at fault.
        location: The `file:line` of its backward pass, or else of its definition.
        argument: The input whose gradient is off.
        index: The element of that input.
        got: What the rule gives there.
        expected: What it should give.
        cause: The likely slip.
        inputs: The float inputs at which it fails, by name.
        cotangents: One for each float output.
        function: The rule as a function of just `inputs`, giving a list of outputs.
        reproduce: Code that shows the fault.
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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `check`. It prints as text, and shows as HTML in a notebook.

    Attributes:
        name: What was checked.
        findings: What is amiss, the worst first.
        warnings: What passed but is worth knowing.
        rules: The names of the rules that were tested.
        probes: How many inputs were tried.
        saved_bytes: What the rules keep for the backward pass, at the example.
        plain_saved_bytes: What plain autodiff keeps there, if it can differentiate the function.
    """

    name: str
    findings: tuple[Finding, ...] = ()
    _: dataclasses.KW_ONLY
    warnings: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    probes: int = 0
    saved_bytes: int | None = None
    plain_saved_bytes: int | None = None
    _curves: _render.Curves | None = None

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fragile"`, `"wrong"` or `"inconclusive"`: that of the worst finding."""
        return self.findings[0].verdict if self.findings else "pass"

    def ok(self, *, strict: bool = False) -> bool:
        """Whether the verdict is `"pass"` or, unless `strict`, `"fragile"`."""
        return self.verdict == "pass" or (self.verdict == "fragile" and not strict)

    def assert_ok(self, *, strict: bool = False) -> None:
        """Raise `AssertionError`, with the report as its message, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok(strict=strict):
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain data. NaN and infinities become strings, and a large array becomes its shape."""
        return {"name": self.name, "verdict": self.verdict} | _plain(self)

    def to_json(self) -> str:
        """`to_dict` as JSON text."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def __repr__(self) -> str:
        return _render.as_text(self)

    def _repr_html_(self) -> str:
        return _render.as_html(self, self._curves)


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        names = [f.name for f in dataclasses.fields(x) if f.name not in ("function", "_curves")]
        return {name: _plain(getattr(x, name)) for name in names}
    if isinstance(x, np.ndarray | np.generic):
        if x.size > _MAX_JSON_ELEMENTS:
            return {"shape": list(x.shape)}
        return _plain(x.astype(np.float64).tolist())
    if isinstance(x, Mapping):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_plain(item) for item in x]
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
