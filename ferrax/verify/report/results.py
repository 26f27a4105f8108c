"""What `check` returns."""

import abc
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrax.verify.report import _render
from ferrax.verify.report._finding import Finding, Verdict
from ferrax.verify.report._plot import Curves

# The verdicts, from the worst to the best.
SEVERITY: tuple[Verdict, ...] = ("wrong", "inconclusive", "fragile", "pass")

_MAX_JSON_ELEMENTS = 4096  # `to_dict` gives only the shape and the range of a larger array


NOT_RUN = "not run"


class HasVerdict(abc.ABC):
    """What every report can be asked in a test."""

    @property
    @abc.abstractmethod
    def verdict(self) -> Verdict: ...

    def ok(self, *, strict: bool = False) -> bool:
        """Whether the verdict is `"pass"` or, unless `strict`, `"fragile"`."""
        return self.verdict == "pass" or (self.verdict == "fragile" and not strict)

    def assert_ok(self, *, strict: bool = False) -> None:
        """Raise `AssertionError`, with the report as its message, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok(strict=strict):
            raise AssertionError(str(self))


@dataclasses.dataclass(frozen=True)
class KernelError:
    """How far one result of a kernel is from its reference in float64, relative to its norm.

    Attributes:
        name: Which output or gradient.
        dtype: The coarsest dtype that the kernel computes in, or a format such as `"TF32"`.
        error: The error of the kernel.
        reference_error: The error of the reference, run in the dtypes that it is written for.
        tolerance: The most that rounding to `dtype` explains.
    """

    name: str
    dtype: str
    error: float
    reference_error: float
    tolerance: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(HasVerdict):
    """The result of `check`. It prints as text, and shows as HTML in a notebook.

    There it also plots an elementwise rule's derivative beside the true one, around the input at
    which it fails. The verdicts are:

    - `wrong`: the gradient differs from the derivative by over 1 part in 10,000, is NaN where the
      slope is finite, has the wrong shape or dtype, raises where the function does not, or changes
      without `jit` or under `vmap`. Or the second derivative is wrong, or the forward pass returns
      another value than the function.
    - `fragile`: the formula is right, but in its own dtype it gives NaN or infinity, or loses all
      its digits. Or its second derivative is NaN, or it is wrong only at inputs below 1e-4 or above
      1e7, or within about 1e-5 of a threshold, or where its terms cancel and by no more than their
      rounding in float32. An epsilon in a denominator does those.
    - `inconclusive`: something was not confirmed. For example, no input took the branch that holds
      a rule, a rule is behind `stop_gradient` or under an inner `jax.grad`, both the rule and the
      reference give NaN, or rounding noise could hide a clear difference. Or the gradient of the
      whole function is off at the example, and no rule is at fault.
    - `pass`: every rule under test was exercised and agreed.

    A warning names something that cannot make this call's gradient silently wrong:

    - An unused parameter, or a `stop_gradient`: the code asks for that gradient.
    - A Python float that gets no gradient: it is a constant. Pass an array to test it.
    - A library's rule that no gradient goes through.
    - A rule that cannot be traced, batched or differentiated twice, or that refuses a size, a mask
      or some inputs of its solver: JAX raises.
    - A rule that is the derivative only along the changes that the function can make, as one for
      symmetric matrices is, or only for the cotangents that it gives: it was confirmed for those.
    - A reference that disagrees where finite differences agree: the rule is the more accurate.
    - A solver that does not converge far from the example: there is no answer to differentiate.
    - Two runs of a kernel that differ by rounding: both are within the tolerance.
    - A kernel that rounds to a coarser dtype inside, or a product that names a low precision:
      `errors` shows what that costs a kernel.

    Attributes:
        name: What was checked.
        findings: The problems that were found, the worst first.
        warnings: Remarks that do not affect the verdict.
        rules: The names of the rules that were tested.
        probes: How many inputs were tried.
        saved_bytes: The bytes that the rules keep for the backward pass, at the example.
        plain_saved_bytes: The same for plain autodiff, if it can differentiate the function.
        errors: For a compiled kernel, the error of each output and gradient at the example, or
            at the input where it is wrong.
        implementations: From `ferrax check`, the verdict on each implementation of an op, or
            `"not run: "` and the reason.
    """

    name: str
    findings: tuple[Finding, ...] = ()
    _: dataclasses.KW_ONLY
    warnings: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    probes: int = 0
    saved_bytes: int | None = None
    plain_saved_bytes: int | None = None
    errors: tuple[KernelError, ...] = ()
    implementations: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _curves: Curves | None = None

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fragile"`, `"wrong"` or `"inconclusive"`: that of the worst finding."""
        return self.findings[0].verdict if self.findings else "pass"

    def to_dict(self) -> dict[str, Any]:
        """Plain data. NaN and infinities become strings, and a large array its shape and range."""
        return {"name": self.name, "verdict": self.verdict} | _plain(self)

    def to_json(self) -> str:
        """`to_dict` as JSON text."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def __repr__(self) -> str:
        return _render.as_text(self.name, self.verdict, self.findings, self._footer())

    def _repr_html_(self) -> str:
        return _render.as_html(self.name, self.verdict, self.findings, self._footer(), self._curves)

    def _footer(self) -> list[str]:
        lines = [f"warning: {warning}" for warning in self.warnings]
        lines += [f"implementation {name}: {how}" for name, how in self.implementations.items()]
        lines += [
            f"{each.name}: error {each.error:.1e} (reference in {each.dtype}: "
            f"{each.reference_error:.1e}; tolerance: {each.tolerance:.1e})"
            for each in self.errors
        ]
        if self.probes:
            tested = f"; rules tested: {', '.join(self.rules)}" if self.rules else ""
            lines.append(f"inputs tried: {self.probes}{tested}")
        if self.saved_bytes is not None:
            plain = self.plain_saved_bytes
            beside = "" if plain is None else f" (plain autodiff: {plain:,})"
            lines.append(f"bytes saved for the backward pass: {self.saved_bytes:,}{beside}")
        return lines


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        names = [f.name for f in dataclasses.fields(x) if f.name != "function" and f.name[0] != "_"]
        return {name: _plain(getattr(x, name)) for name in names}
    if isinstance(x, np.ndarray | np.generic):
        if x.size > _MAX_JSON_ELEMENTS:
            return {"shape": list(x.shape), "range": _plain(list(_render.extent(np.asarray(x))))}
        return _plain(x.astype(np.float64).tolist())
    if isinstance(x, Mapping):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_plain(item) for item in x]
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
