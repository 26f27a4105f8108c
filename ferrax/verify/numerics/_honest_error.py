"""How far honest rounding can move the results of a kernel that works in one dtype.

A kernel cannot be run in float64, but its reference can. The reference is run again and again with
the error of one rounding added to each input and each intermediate value, and the spread of the
results is the tolerance. So it follows from the dtype, the length of each sum and the conditioning
of each element, and nothing is tuned to a kernel.
"""

import dataclasses
import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.jaxprs import equations
from ferrax.graph.ir.precision import Rounding
from ferrax.verify.numerics._comparison import ABSOLUTE_TOLERANCE
from ferrax.verify.numerics._devices import platform
from ferrax.verify.numerics._differences import scale_at_zero
from ferrax.verify.numerics._float64 import (
    BoundedInterpreter,
    Float64Interpreter,
    Program,
    is_inexact,
)
from ferrax.verify.numerics._rounding import ROUNDING
from ferrax.verify.numerics._traced import TOLERANCE, Arrays, Probe, TracedFunction, max_abs

_FLOAT32_ROUNDOFF = 2.0**-24
# A kernel may round a running sum to its dtype after each block of this many terms.
_TERMS_PER_BLOCK = 128
# Past about 1,000 terms that would lose too much to be honest, so the allowance stops growing.
_MAX_GROWTH = 3
# An element may lie this many standard deviations beyond every run, and the norm of an array's
# error may be this multiple of the largest in any run.
_ELEMENT_MARGIN, _NORM_MARGIN = 6, 3
# A few runs clear most results. A difference is reported only after many.
_FEW_RUNS, _MANY_RUNS = 3, 16
_MEDIAN_TO_DEVIATION = 1.48  # for the absolute value of a normal variable


class _RoundingAtRandom(Float64Interpreter):
    """Runs a program in float64, adding to each result an error like that of rounding.

    The error is a hash of the value, so that equal values stay equal, as they do under rounding.
    """

    def __init__(self, rounding: Rounding) -> None:
        self._roundoff = rounding.roundoff
        self._underflow = float(jnp.finfo(rounding.dtype).smallest_subnormal)

    def operation(self, equation: Any, args: list[Any]) -> list[Any]:
        name, outputs = equation.primitive.name, super().operation(equation, args)
        if name not in ROUNDING:
            return outputs
        terms = _terms_summed(equation)
        growth = min(math.sqrt(1 + (terms - 1) / _TERMS_PER_BLOCK), _MAX_GROWTH)
        accumulator = min(self._roundoff, _FLOAT32_ROUNDOFF) * math.sqrt(terms)
        size = math.hypot(self._roundoff * growth, accumulator)
        return [self._rounded(y, size, name) if is_inexact(y.dtype) else y for y in outputs]

    def _rounded(self, y: Any, size: float, salt: str) -> Any:
        if jnp.iscomplexobj(y):
            return y + jnp.abs(y) * size * (_hashed(y.real, salt) + 1j * _hashed(y.imag, salt))
        return y * (1 + jnp.clip(self._underflow / jnp.abs(y), size, 1) * _hashed(y, salt))


def _hashed(y: Any, salt: str) -> Any:
    """For each element, a number between -1 and 1 that depends on all of its bits."""
    bits = jax.lax.bitcast_convert_type(y, np.uint64) + np.uint64(zlib.crc32(salt.encode()))
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio
    return (bits >> np.uint64(40)).astype(np.float64) * 2.0**-23 - 1


def _terms_summed(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    shapes = [v.aval.shape for v in equation.invars]
    if name == "dot_general":
        terms = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        terms = math.prod(shapes[1]) // max(shapes[1][params["dimension_numbers"].rhs_spec[0]], 1)
    elif name.startswith("cum"):
        terms = shapes[0][params["axis"]]
    else:
        terms = math.prod(shapes[0][axis] for axis in params.get("axes", ()))
    return max(terms, 1)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The errors that one output or gradient may have.

    Attributes:
        low: The least error of each element.
        high: The greatest error of each element.
        norm: The greatest norm of the whole error.
    """

    low: np.ndarray
    high: np.ndarray
    norm: float

    def exceeded_at(self, error: np.ndarray) -> np.ndarray:
        return ~((self.low <= error) & (error <= self.high))

    def allows(self, error: np.ndarray) -> bool:
        return not self.exceeded_at(error).any() and bool(np.linalg.norm(error) <= self.norm)


class Reference:
    """A kernel's reference as three programs: in float64, as written, and rounding at random.

    Attributes:
        format: The name of the coarsest format that the kernel rounds to.
        dtype: One that has the range of that format.
    """

    def __init__(self, traced: TracedFunction) -> None:
        self.roundoff, self.format, self.dtype = traced.rounding
        self.exact = Program((traced.reference, Float64Interpreter()))
        # A TPU's exp and log are off by up to thousands of roundings, in a right kernel too.
        on_tpu = platform() == "tpu"
        self.as_written = Program((traced.reference, BoundedInterpreter()), on_device=on_tpu)
        self.rounding = Program((traced.reference, _RoundingAtRandom(traced.rounding)))
        self.has_exponential = any(
            equation.primitive.name in ("exp", "exp2") for equation in equations(traced.reference)
        )


class Expected:
    """What a kernel should give at one probe. Each list has the outputs and then the gradients.

    Attributes:
        exact: The reference in float64.
        as_written: The reference in its own dtypes.
        known: Which elements of `exact` are finite, and well within the range of their dtype.
    """

    def __init__(
        self, reference: Reference, traced: TracedFunction, probe: Probe, rng: np.random.Generator
    ) -> None:
        self._reference, self._rng = reference, rng
        types = [*traced.output_types, *traced.types]

        def evaluate(probe: Probe) -> None:
            self.probe, self.exact = probe, reference.exact(*probe.xs, *probe.gs)[0]
            pairs = zip(self.exact, types, strict=True)
            self.known = [np.abs(x) <= float(jnp.finfo(like.dtype).max) / 4 for x, like in pairs]

        evaluate(probe)
        if not all(map(np.all, outputs := self.known[: len(probe.gs)])):
            # An infinite output, like a masked log-probability, gets no cotangent.
            gs = [np.where(ok, g, 0) for ok, g in zip(outputs, probe.gs, strict=True)]
            evaluate(dataclasses.replace(probe, gs=gs))
        self.as_written = reference.as_written(*self.probe.xs, *self.probe.gs)[0]
        self._runs: list[Arrays] = []

    def error(self, i: int, got: np.ndarray) -> np.ndarray:
        """The error of a result. It is 0 where nothing is known or the reference overflows too."""
        overflows = ~np.isfinite(got) & ~np.isfinite(self.as_written[i])
        return np.where(self.known[i] & ~overflows, got - self.exact[i], 0)

    def size(self, i: int) -> float:
        return float(np.linalg.norm(np.where(self.known[i], self.exact[i], 0)))

    def tolerance(self, i: int, *, thorough: bool = False) -> Tolerance:
        """With `thorough`, it comes from more runs, and includes both sides of any nearby kink."""
        runs = self.deviations(i, thorough)
        spread = np.median(np.abs(runs), 0) if thorough else np.abs(runs).mean(0)
        if thorough:
            typical = [gaps[i] for gaps in self._errors_for_other_cotangents]
            spread = np.maximum(spread, np.median(np.abs(typical), 0))
        spread = spread * _MEDIAN_TO_DEVIATION
        want = np.abs(np.where(self.known[i], self.exact[i], 0))
        if want.ndim and want.size:
            # A kernel sums in another order, so a small element gets the error of its row.
            spread = np.maximum(spread, np.median(spread, -1, keepdims=True))
            want = np.maximum(want, np.sqrt(np.mean(want**2, -1, keepdims=True)))
        others = [self.as_written, *(self._runs_across_kinks if thorough else ())]
        runs = np.concatenate([runs, [self._deviation(i, run) for run in others]])
        underflow = max(
            ABSOLUTE_TOLERANCE, float(jnp.finfo(self._reference.dtype).smallest_subnormal)
        )
        slack = self._relative * want + underflow
        margin = _ELEMENT_MARGIN * spread + slack
        largest = max(float(np.linalg.norm(run)) for run in runs)
        return Tolerance(
            np.minimum(runs.min(0), 0) - margin,
            np.maximum(runs.max(0), 0) + margin,
            # The norm of a few elements varies as much as one element does.
            (_NORM_MARGIN + _ELEMENT_MARGIN / math.sqrt(max(want.size, 1))) * largest
            + float(np.linalg.norm(slack)),
        )

    def deviations(self, i: int, thorough: bool) -> np.ndarray:
        """The errors of one result in runs that keep the ties and zeros of the inputs, stacked."""
        count = _MANY_RUNS if thorough else _FEW_RUNS
        while len(self._runs) < count:
            self._runs.append(self._run(self._rounded_alike(), self.probe.gs))
        return np.stack([self._deviation(i, run) for run in self._runs[:count]])

    @functools.cached_property
    def _errors_for_other_cotangents(self) -> list[Arrays]:
        """The errors of runs in which the cotangents have other signs.

        A sum may be small by chance, and so have a small error in the reference. A kernel that
        groups its terms otherwise, as flash attention does, still has the error of a typical one.
        """
        errors = []
        for _ in range(_MANY_RUNS // 2):
            gs = [g * self._rng.choice([-1, 1], g.shape) for g in self.probe.gs]
            exact = self._reference.exact(*self.probe.xs, *gs)[0]
            pairs = zip(self._run(self._rounded_alike(), gs), exact, strict=True)
            errors.append([np.nan_to_num(a - b, posinf=0, neginf=0) for a, b in pairs])
        return errors

    @functools.cached_property
    def _runs_across_kinks(self) -> list[Arrays]:
        def moved(x: np.ndarray) -> np.ndarray:
            off_zero = 1e-9 * scale_at_zero(x) * self._rng.normal(size=x.shape)
            return np.where(x == 0, off_zero, self._rounded(x, 2))

        return [
            self._run(list(map(moved, self.probe.xs)), self.probe.gs) for _ in range(_MANY_RUNS)
        ]

    @functools.cached_property
    def _relative(self) -> float:
        """The relative error that is always allowed.

        A backward pass computes its logits again in float32, and the exponential turns their
        absolute error into a relative one. A logit is taken to be a product of two inputs.
        """
        logits = max_abs(*self.probe.xs) ** 2 * self._reference.has_exponential
        near = self.probe.like_example
        return TOLERANCE + (0 if near else 8 * _FLOAT32_ROUNDOFF * logits)

    def _rounded(self, x: np.ndarray, roundings: int = 1) -> np.ndarray:
        return x * (1 + roundings * self._reference.roundoff * self._rng.uniform(-1, 1, x.shape))

    def _rounded_alike(self) -> Arrays:
        """The inputs with errors that are a fast sawtooth of their mantissa, so ties stay ties."""
        rate, xs = self._rng.uniform(1e9, 2e9), self.probe.xs
        phases = (rate * np.abs(np.frexp(np.nan_to_num(x))[0]) for x in xs)
        errors = (self._reference.roundoff * (2 * (p - np.floor(p)) - 1) for p in phases)
        return [x * (1 + error) for x, error in zip(xs, errors, strict=True)]

    def _run(self, xs: Arrays, gs: Arrays) -> Arrays:
        return self._reference.rounding(*xs, *map(self._rounded, gs))[0]

    def _deviation(self, i: int, run: Arrays) -> np.ndarray:
        gap = run[i] - self.exact[i]
        return np.where(self.known[i] & np.isfinite(gap), gap, 0)
