"""A function that cannot be traced, such as one with a rule in NumPy, run as `jax.grad` runs it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.verify.numerics._differences import longest_step
from ferrax.verify.numerics._float64 import FLOAT64_EPSILON, Float64Interpreter, Program
from ferrax.verify.numerics._traced import (
    TOLERANCE,
    Arrays,
    Evaluation,
    Probe,
    Result,
    TracedFunction,
    finfo,
    max_abs,
    pullback_of,
    spread,
)

_FLOAT32_EPSILON = 2.0**-23


class EagerFunction(TracedFunction):
    """It runs in float64 if it keeps all the digits of float64, and otherwise in its own dtypes.

    Nothing can be read from it, so its `forward` and `rule` are jaxprs without equations. Making
    one raises whatever the function or its gradient raises at the example.
    """

    has_jaxprs = False

    def __init__(
        self, like: TracedFunction, example: Arrays, reference: Callable[[TracedFunction], Any]
    ) -> None:
        super().__init__(like.fn, like.names, like.types, reference=reference)
        self.forward = self.rule = jax.make_jaxpr(lambda xs: xs)(self.types)
        ys = self.fn(_as_types(example, self.types), [])
        self.output_types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in ys]
        probe = Probe("example", example, [np.ones(y.shape) for y in ys])
        self._run(probe, wide=False)
        try:
            self._wide = self._keeps_float64(probe)
        except Exception:  # it may refuse the dtype with any error
            self._wide = False
        own = max(finfo(like)[0] for like in (*self.types, *self.output_types))
        self.elementwise = [False] * len(self.types)
        self.epsilon = FLOAT64_EPSILON if self._wide else own
        self.tolerance = max(TOLERANCE, 8 * self.epsilon)

    def evaluate(self, probe: Probe) -> Evaluation:
        reference = None
        if self.reference is not None:
            reference = self._result(self._reference_program(*self._arguments(probe))[0])
        rule = self._result(*self._attempt(probe, self._wide))
        return Evaluation(self.values(probe), rule, reference)

    def values(self, probe: Probe) -> Arrays:
        return self._attempt(probe, self._wide, gradient=False)[0]

    def in_working_precision(self, probe: Probe) -> Result:
        return self._result(*self._attempt(probe, wide=False))

    def noise(self, probe: Probe, exact: Evaluation) -> Evaluation:
        """The changes from moving the inputs by one rounding, which gives all results new ones.

        A backward pass may round to float32 inside, so it gets that error too.
        """
        rng = np.random.default_rng(0)

        def moved(x: np.ndarray) -> np.ndarray:
            return x * (1 + self.epsilon * rng.choice([-1, 1], x.shape))

        noise = spread([self.evaluate(probe.at(list(map(moved, probe.xs)))) for _ in "12"], exact)
        pairs = zip(noise.rule.grads, exact.rule.grads, strict=True)
        grads = [gap + _FLOAT32_EPSILON * max_abs(grad) for gap, grad in pairs]
        return Evaluation(noise.ys, Result(noise.rule.ys, grads), noise.reference)

    def sensitivity(self, probe: Probe, exact: Evaluation) -> Arrays:
        """The difference from the rule in its own dtypes, in units of their rounding."""
        pairs = zip(self.in_working_precision(probe).grads, exact.rule.grads, strict=True)
        return [np.nan_to_num(np.abs(a - b), posinf=0) / _FLOAT32_EPSILON for a, b in pairs]

    @functools.cached_property
    def _reference_program(self) -> Program:
        return Program((self.reference, Float64Interpreter()))

    def _keeps_float64(self, probe: Probe) -> bool:
        """Whether a step that float32 would not see gives the slope that a longer one gives."""
        rng = np.random.default_rng(0)
        moves = [longest_step(x) * rng.uniform(0.5, 1, x.shape) for x in probe.xs]

        def at(step: float) -> np.ndarray:  # a little off the example, which may lie on a kink
            xs = [x + (0.01 + step) * move for x, move in zip(probe.xs, moves, strict=True)]
            ys = self._run(probe.at(xs), wide=True, gradient=False)
            return np.concatenate([y.ravel() for y in ys])

        short, long = ((at(h) - at(-h)) / h for h in (1e-9, 1e-5))
        is_wide = all(x.dtype == np.float64 for x in self._run(probe, wide=True))
        return is_wide and max_abs(short - long) <= TOLERANCE / 4 * max_abs(long)

    def _attempt(
        self, probe: Probe, wide: bool, gradient: bool = True
    ) -> tuple[Arrays, Exception | None]:
        types = [*self.output_types, *(self.types if gradient else ())]
        try:
            results = zip(self._run(probe, wide, gradient), types, strict=True)
            return [x.astype(np.float64).reshape(like.shape) for x, like in results], None
        except Exception as error:  # it may refuse an input with any error, or change its shape
            return [np.full(like.shape, np.nan) for like in types], error

    def _run(self, probe: Probe, wide: bool, gradient: bool = True) -> Arrays:
        with jax.enable_x64(wide or jax.enable_x64.value):
            xs = _arrays(probe.xs) if wide else _as_types(probe.xs, self.types)
            if gradient:
                return list(map(np.asarray, pullback_of(self.fn)(xs, [], _arrays(probe.gs))))
            return list(map(np.asarray, self.fn(xs, [])))


def _arrays(xs: Arrays) -> list[jax.Array]:
    return list(map(jnp.asarray, xs))


def _as_types(xs: Arrays, types: list[Any]) -> list[jax.Array]:
    return [jnp.asarray(x, like.dtype) for x, like in zip(xs, types, strict=True)]
