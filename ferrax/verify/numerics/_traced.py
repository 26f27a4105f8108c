"""A function under test, and the programs that evaluate it, its gradient and its reference."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CALLS, RULES, equations
from ferrax.graph.ir.precision import Rounding, fixed_rounding, with_full_precision
from ferrax.rules.selection import current, selecting
from ferrax.verify.numerics._anchoring import Anchor, anchored
from ferrax.verify.numerics._devices import equations_that_run
from ferrax.verify.numerics._float64 import (
    ARITHMETIC,
    FLOAT64_EPSILON,
    BoundedInterpreter,
    Float64Interpreter,
    Program,
    bitcast_epsilon,
    constant_epsilon,
    is_inexact,
    is_opaque,
    names,
    opaque_epsilon,
)
from ferrax.verify.numerics._loops import iterations
from ferrax.verify.numerics._rounding import PerturbedInterpreter

Arrays = list[np.ndarray]
# Maps the differentiated arrays and a list of other arrays to a list of float arrays.
FlatFunction = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
# Takes the same arguments and then the cotangents. Returns the outputs and then the gradients.
Pullback = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]

TOLERANCE = 1e-4
LIKE_EXAMPLE = ("example", "generic")  # kinds of probe

_ELEMENTWISE = ARITHMETIC | {*CALLS, *RULES} | names(
    "neg abs sign max min clamp floor ceil round is_finite eq ne lt le gt ge and or not xor "
    "convert_element_type bitcast_convert_type shift_left shift_right_logical stop_gradient copy "
    "select_n shift_right_arithmetic broadcast_in_dim reduce_precision name platform_index"
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Probe:
    """A test point: the inputs and cotangents at which a gradient is checked.

    Attributes:
        kind: How the search made it. "example" is the user's input, and "generic" is random with
            the example's signs and sizes. "scaled" has other sizes or signs, and "extreme" very
            large or very small ones. "zeros", "ties" and "threshold" contain such values exactly.
            In a "sweep", each element of one input is a different point on the real line.
            "masked" is like "generic", but some or all of its cotangents are 0.
        xs: The differentiated inputs.
        gs: A cotangent for each output.
        rest: Inputs that are not differentiated.
        output: If given, only the output at this position, modulo their number, has a cotangent.
        beside_threshold: It lies just to one side of a point at which a comparison flips.
        anchor: If given, `TracedFunction.values` holds each `stop_gradient` at its value there.
    """

    kind: str
    xs: Arrays
    gs: Arrays
    rest: Sequence[Any] = ()
    output: int | None = None
    beside_threshold: bool = False
    anchor: Anchor | None = None

    @property
    def like_example(self) -> bool:
        return self.kind in LIKE_EXAMPLE

    def at(self, xs: Arrays) -> "Probe":
        return dataclasses.replace(self, xs=xs)


@dataclasses.dataclass(frozen=True)
class Result:
    """Outputs and gradients at one probe.

    If a callback refuses the inputs, all are NaN, and `error` is what it raised.
    """

    ys: Arrays
    grads: Arrays
    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The function's outputs, what its rules give, and what the reference gives if there is one."""

    ys: Arrays
    rule: Result
    reference: Result | None


def pullback_of(fn: FlatFunction) -> Pullback:
    def run(xs: Sequence[Any], rest: Sequence[Any], gs: Sequence[Any]) -> list[Any]:
        ys, pullback = jax.vjp(lambda xs: fn(xs, rest), list(xs))
        return [*ys, *pullback([g.astype(y.dtype) for g, y in zip(gs, ys, strict=True)])[0]]

    return run


class TracedFunction:
    """A flat function with its jaxprs, which are traced and compiled on first use.

    So the first use of `forward`, `rule` or `reference` can raise whatever the user's code raises.

    Args:
        fn: The function.
        names: A name for each differentiated input.
        types: The shape and dtype of each of those.
        rest_types: The shape and dtype of each other input.
        reference: Given this object, returns the jaxpr of the reference pullback or `None`.
    """

    has_jaxprs = True

    def __init__(
        self,
        fn: FlatFunction,
        names: Sequence[str],
        types: Sequence[Any],
        rest_types: Sequence[Any] = (),
        reference: Callable[["TracedFunction"], Any] = lambda traced: None,
    ) -> None:
        self.fn, self.names = fn, list(names)
        self.types, self.rest_types = list(types), list(rest_types)
        self._reference = reference
        self._anchored_programs: dict[bool, Program] = {}

    @functools.cached_property
    def forward(self) -> Any:
        """The jaxpr of the function alone."""
        return jax.make_jaxpr(self.fn)(self.types, self.rest_types)

    @functools.cached_property
    def output_types(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.forward.out_avals]

    def trace(self, pullback: Pullback) -> Any:
        return jax.make_jaxpr(pullback)(self.types, self.rest_types, self.output_types)

    @functools.cached_property
    def rule(self) -> Any:
        """The jaxpr of the pullback, with the custom rules applied."""
        return self.trace(pullback_of(self.fn))

    @functools.cached_property
    def reference(self) -> Any:
        """The jaxpr of the pullback to compare with, or `None` if there can be none."""
        return self._reference(self)

    @functools.cached_property
    def primitives(self) -> set[str]:
        return {equation.primitive.name for equation in equations(self.forward)}

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether it has a loop that may be a solver."""
        return bool(iterations(self.forward))

    def with_jaxprs(self, forward: Any, rule: Any) -> "TracedFunction":
        """A function of the same arguments with these jaxprs, and with no reference."""
        other = TracedFunction(
            lambda xs, rest: Interpreter().run(forward, *xs, *rest),
            self.names,
            self.types,
            self.rest_types,
        )
        other.forward, other.rule = forward, rule
        return other

    def at_full_precision(self) -> "TracedFunction":
        """The same function and reference, with the precision of every product overruled."""
        forward, rule, reference = with_full_precision(
            (self.forward, self.rule, self.reference), True
        )
        other = self.with_jaxprs(forward, rule)
        other.reference = reference
        return other

    @functools.cached_property
    def elementwise(self) -> list[bool]:
        """For each input, whether each element affects only that element of the only output."""
        separate = len(self.output_types) == 1 and all(
            e.primitive.name in _ELEMENTWISE or e.params.get("branches_platforms")
            for e in equations(self.forward)
        )
        return [separate and like.shape == self.output_types[0].shape for like in self.types]

    @functools.cached_property
    def epsilon(self) -> float:
        """The epsilon of `evaluate`: that of float64, unless an opaque operation is coarser."""
        return opaque_epsilon(self.forward)

    @functools.cached_property
    def rounding(self) -> Rounding:
        """The format of fewest digits in the function or its rules, inside their kernels too."""
        own, fixed = self._coarsest_dtype, self.fixed_rounding
        if fixed is None:
            return own
        return fixed._replace(dtype=min(own.dtype, fixed.dtype, key=lambda dtype: dtype.itemsize))

    @functools.cached_property
    def fixed_rounding(self) -> Rounding | None:
        """A format that it asks for, as by `precision="bfloat16"`, below all of its dtypes."""
        asked = max(filter(None, map(fixed_rounding, self._steps())), default=None)
        return asked if asked and asked.roundoff > self._coarsest_dtype.roundoff else None

    @functools.cached_property
    def _coarsest_dtype(self) -> Rounding:
        avals = [*self.types, *(v.aval for e in self._steps() for v in e.outvars)]
        dtypes = {getattr(aval, "dtype", bool) for aval in avals}
        return max(map(Rounding.to, filter(is_inexact, dtypes)))

    def _steps(self) -> Iterator[Any]:
        return (step for jaxpr in (self.forward, self.rule) for step in equations_that_run(jaxpr))

    @functools.cached_property
    def bitcast_epsilon(self) -> float:
        return bitcast_epsilon(self.forward)

    @functools.cached_property
    def tolerance(self) -> float:
        """The relative difference above which a gradient counts as wrong.

        It is 1e-4, a tenth of the 0.1% error that the checker has to find, and never less than 8
        epsilons of the coarsest rounded constant or opaque operation.
        """
        coarsest = max(
            epsilon(jaxpr)
            for epsilon in (constant_epsilon, opaque_epsilon)
            for jaxpr in (self.forward, self.rule)
        )
        return max(TOLERANCE, 8 * coarsest)

    def evaluate(self, probe: Probe) -> Evaluation:
        """The outputs, the rule's gradients and the reference's gradients, in float64."""
        return self._evaluation(*self._float64.attempt(*self._arguments(probe)))

    def values(self, probe: Probe) -> Arrays:
        """The outputs alone, in float64."""
        if anchor := probe.anchor:
            program = self._anchored(anchor.libraries)
            return program.attempt(*anchor.xs, *probe.xs, *probe.rest)[0][0]
        return self._values.attempt(*probe.xs, *probe.rest)[0][0]

    def in_working_precision(self, probe: Probe) -> Result:
        (flat,), error = self._working.attempt(*self._arguments(probe))
        return self._result(flat, error)

    def without_jit(self, probe: Probe) -> Result:
        """An eager run, on the device and with the implementations of `in_working_precision`."""
        with (
            selecting(target=current.value.device),
            self._working.place(),
            eager_precision(self.rounding.dtype),
        ):
            xs, gs = as_types(probe.xs, self.types), as_types(probe.gs, self.output_types)
            results = pullback_of(self.fn)(xs, probe.rest, gs)
            return self._result([np.asarray(x).astype(float) for x in results])

    def noise(self, probe: Probe, exact: Evaluation) -> Evaluation:
        """How far rounding can move each number in `exact`, the result of `evaluate(probe)`.

        It is the larger change in two perturbed runs, and infinite where either gives NaN.
        """
        runs, size = self._perturbed.attempt(*self._arguments(probe))[0], len(self._jaxprs)
        perturbed = [self._evaluation(runs[i : i + size]) for i in range(0, len(runs), size)]
        return spread(perturbed, exact)

    def sensitivity(self, probe: Probe, exact: Evaluation) -> Arrays:
        """How far each gradient moves if every operation has a relative error of about 1.

        That is to first order: it is the size of the terms that a small gradient is the sum of.
        """
        if any(map(is_opaque, equations(self.rule))):  # its rounding would swamp that of float64
            return [np.zeros(like.shape) for like in self.types]
        runs = self._perturbed_rule(*self._arguments(probe))
        gaps = _largest_gaps([self._result(run).grads for run in runs], exact.rule.grads)
        return [np.nan_to_num(gap, posinf=0) / FLOAT64_EPSILON for gap in gaps]

    @functools.cached_property
    def _jaxprs(self) -> list[Any]:
        forward = self.trace(lambda xs, rest, gs: self.fn(xs, rest))
        return [forward, self.rule, *([] if self.reference is None else [self.reference])]

    @functools.cached_property
    def _float64(self) -> Program:
        return self._program(*((jaxpr, Float64Interpreter()) for jaxpr in self._jaxprs))

    @functools.cached_property
    def _values(self) -> Program:
        return self._program((self.forward, Float64Interpreter()))

    def _anchored(self, libraries: bool) -> Program:
        if libraries not in self._anchored_programs:
            jaxpr = anchored(self.forward, len(self.types), libraries)
            self._anchored_programs[libraries] = self._program((jaxpr, Float64Interpreter()))
        return self._anchored_programs[libraries]

    @functools.cached_property
    def _working(self) -> Program:
        return Program((self.rule, BoundedInterpreter()))

    @functools.cached_property
    def _perturbed(self) -> Program:
        # The function itself (i = 0) keeps its constants. A rounded constant shifts it smoothly,
        # which adds no noise to finite differences.
        rng = np.random.default_rng(0)
        return self._program(
            *(
                (j, PerturbedInterpreter(rng, i > 0))
                for _ in range(2)
                for i, j in enumerate(self._jaxprs)
            )
        )

    @functools.cached_property
    def _perturbed_rule(self) -> Program:
        # In one run the errors of two operations can cancel, for every element alike.
        rng = np.random.default_rng(0)
        return self._program(*((self.rule, PerturbedInterpreter(rng, False)) for _ in range(4)))

    def _program(self, *runs: tuple[Any, Interpreter]) -> Program:
        # A solver's steps are told from a slope by results that are equal to the last bit, so its
        # runs must not change from NumPy to XLA. Its loops would have to be compiled anyway.
        return Program(*runs, compiled=self.iterates)

    def _arguments(self, probe: Probe) -> list[Any]:
        return [*probe.xs, *probe.rest, *probe.gs]

    def _result(self, flat: Arrays, error: Exception | None = None) -> Result:
        return Result(flat[: -len(self.types)], flat[-len(self.types) :], error)

    def _evaluation(self, runs: list[Arrays], error: Exception | None = None) -> Evaluation:
        reference = self._result(runs[2]) if runs[2:] else None
        return Evaluation(runs[0], self._result(runs[1], error), reference)


def spread(runs: Sequence[Evaluation], exact: Evaluation) -> Evaluation:
    """For each number in `exact`, its largest change in any run. A NaN counts as infinite."""

    def of(pick: Callable[[Any], Arrays]) -> Arrays:
        return _largest_gaps(list(map(pick, runs)), pick(exact))

    rule = Result(of(lambda e: e.rule.ys), of(lambda e: e.rule.grads))
    reference = exact.reference and Result(
        of(lambda e: e.reference.ys), of(lambda e: e.reference.grads)
    )
    return Evaluation(of(lambda e: e.ys), rule, reference)


def _largest_gaps(runs: Sequence[Arrays], exact: Arrays) -> Arrays:
    gaps = [
        np.max([np.where(x == want, 0, np.abs(x - want)) for x in xs], 0)
        for want, *xs in zip(exact, *runs, strict=True)
    ]
    return [np.where(np.isnan(gap), np.inf, gap) for gap in gaps]


def eager_precision(*dtypes: Any) -> AbstractContextManager[None]:
    """The highest precision for eager code, unless a kernel in half precision might refuse it."""
    is_wide = all(dtype.itemsize >= 4 for dtype in dtypes)
    return jax.default_matmul_precision("highest" if is_wide else None)


def as_types(xs: Arrays, types: Sequence[Any]) -> list[jax.Array]:
    return [
        jnp.asarray(x.astype(like.dtype))
        for x, like in zip(map(np.asarray, xs), types, strict=True)
    ]


def finfo(like: Any) -> tuple[float, float, float]:
    """The epsilon, the smallest normal number and the largest number of an array's dtype."""
    info = jnp.finfo(like.dtype)
    return float(info.eps), float(info.tiny), float(info.max)


def real_parts(x: Any) -> list[Any]:
    """A real array alone, or the two parts of a complex one.

    Gradients with respect to the parts are the same under every convention for complex numbers.
    """
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def max_abs(*arrays: np.ndarray) -> float:
    """The largest finite magnitude."""
    return max(
        (float(np.max(np.abs(x), initial=0, where=np.isfinite(x))) for x in arrays), default=0
    )


def as_stored(x: np.ndarray, like: Any) -> np.ndarray:
    """`x` rounded to the dtype of `like` and kept well inside its normal range, as float64."""
    _, tiny, largest = finfo(like)
    clipped = np.sign(x) * np.clip(np.abs(x), 16 * tiny, largest / 4)
    return np.asarray(np.where(np.isfinite(x), clipped, x)).astype(like.dtype).astype(np.float64)
