"""A function that cannot be traced, such as one with a rule in NumPy, run as `jax.grad` runs it."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.verify.numerics._anchoring import place_of_call
from ferrax.verify.numerics._devices import host, is_host_apart, on_host
from ferrax.verify.numerics._differences import longest_step
from ferrax.verify.numerics._float64 import FLOAT64_EPSILON, Float64Interpreter, Program
from ferrax.verify.numerics._traced import (
    TOLERANCE,
    Arrays,
    Evaluation,
    Probe,
    Result,
    TracedFunction,
    as_types,
    eager_precision,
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

    Attributes:
        stops: The `file:line` of each `stop_gradient` that it calls at the example.
    """

    has_jaxprs = False

    def __init__(
        self, like: TracedFunction, example: Arrays, reference: Callable[[TracedFunction], Any]
    ) -> None:
        super().__init__(like.fn, like.names, like.types, reference=reference)
        self.forward = self.rule = jax.make_jaxpr(lambda xs: xs)(self.types)
        ys = self.fn(as_types(example, self.types), [])
        self.output_types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in ys]
        probe = Probe("example", example, [np.ones(y.shape) for y in ys])
        narrow = self._run(probe, wide=False)
        try:
            wide = self._run(probe, wide=True)
            self._wide = all(x.dtype == np.float64 for x in wide)
            if is_host_apart():  # on the CPU it may take another path than on its device
                share = max(TOLERANCE, *(8 * finfo(like)[0] for like in self.types))
                pairs = zip(narrow, wide, strict=True)
                self._wide &= all(max_abs(a - b) <= share * max_abs(b) for a, b in pairs)
            self._wide = self._wide and self._is_smooth(probe, True, (1e-9, 1e-5), TOLERANCE / 4)
        except Exception:  # it may refuse the dtype with any error
            self._wide = False
        self.elementwise = [False] * len(self.types)
        self.epsilon = max(finfo(like)[0] for like in (*self.types, *self.output_types))
        if self._wide:
            self.epsilon = FLOAT64_EPSILON
        elif not self._is_smooth(probe, False, (2.0**-11, 2.0**-6), 0.2):
            self.epsilon = max(self.epsilon, float(jnp.finfo(jnp.bfloat16).eps))
        self.stops = _stops_in(lambda: self._run(probe, wide=False, gradient=False))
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

    def _is_smooth(self, probe: Probe, wide: bool, steps: Sequence[float], share: float) -> bool:
        """Whether a short step gives the slope of a long one, so that no rounding hides it."""
        rng = np.random.default_rng(0)
        moves = [longest_step(x) * rng.uniform(0.5, 1, x.shape) for x in probe.xs]

        def at(step: float) -> np.ndarray:  # a little off the example, which may lie on a kink
            xs = [x + (0.01 + step) * move for x, move in zip(probe.xs, moves, strict=True)]
            ys = self._attempt(probe.at(xs), wide, gradient=False)[0]
            return np.concatenate([y.ravel() for y in ys])

        short, long = ((at(h) - at(-h)) / h for h in steps)
        return max_abs(short - long) <= share * max_abs(long)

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
        """Float64 is committed to the host, so that it fails if the function needs a device."""
        is_apart = is_host_apart()
        with (
            on_host() if wide else contextlib.nullcontext(),
            jax.enable_x64(wide or jax.enable_x64.value),
            eager_precision(*(like.dtype for like in self.types)),
        ):
            if wide:
                xs, gs = jax.device_put((probe.xs, probe.gs), host() if is_apart else None)
            else:
                xs, gs = as_types(probe.xs, self.types), as_types(probe.gs, self.output_types)
            ys = pullback_of(self.fn)(xs, [], gs) if gradient else self.fn(xs, [])
            return list(map(np.asarray, ys))


def _stops_in(run: Callable[[], Any]) -> list[str]:
    """Where `run` calls `stop_gradient`. It gets a thread, so as not to displace a profiler."""
    places = []

    def watch(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "stop_gradient":
            callers = traceback.walk_stack(frame.f_back)
            places.append(place_of_call((each.f_code.co_filename, line) for each, line in callers))

    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as pool:
        pool.submit(run).exception()
    return list(filter(None, places))
