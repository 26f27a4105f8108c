"""Running a small float64 program in NumPy, one equation at a time.

XLA takes about a millisecond for each equation that it compiles, and NumPy about a microsecond to
run one on small arrays. Most programs of a check run fewer than a hundred times.
"""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CALLS, RULES, bind, equations, scan_layout
from ferrax.verify.numerics._numpy_primitives import Function, numpy_function

# A scan of more steps, counting those of the scans inside it, is compiled.
_MAX_UNROLLED = 16
# These guide a transformation or the compiler, and return their last operands.
_IDENTITIES = ("stop_gradient", "copy", "name", "optimization_barrier", "ferrax_batch_axes")

# The slot of a result, the function that computes it, and the slots of its operands.
_Step = tuple[int, Function, Sequence[int]]


def without_optimization() -> dict[str, Any] | None:
    """Compiler options for a small program, which takes far longer to optimize than to run."""
    return {"xla_backend_optimization_level": 0} if get_default_device().platform == "cpu" else None


class NumpyProgram:
    """A jaxpr without effects, as a function of NumPy arrays. Use it under `jax.enable_x64`.

    An equation that NumPy has no function for is compiled alone.
    """

    def __init__(self, jaxpr: Any) -> None:
        plan = _Plan()
        self._inputs = [plan.slot() for _ in jaxpr.in_avals]
        outputs = plan.run(jaxpr, *self._inputs)
        self._steps, self._outputs = _compacted(plan.steps, outputs)
        self._values = plan.values

    def __call__(self, *args: Any) -> list[Any]:
        values = self._values.copy()
        for slot, x in zip(self._inputs, args, strict=True):
            values[slot] = _flushed(_on_host(x))
        _execute(self._steps, values)
        return [values[slot] for slot in self._outputs]


def _compacted(steps: Sequence[_Step], outputs: Sequence[int]) -> tuple[list[_Step], list[int]]:
    """The steps that the outputs need, and the slots of the outputs.

    A result takes the slot of one that has had its last use, and so frees its memory.
    """
    last_use = dict.fromkeys(outputs, -1)
    for slot, _, operands in reversed(steps):
        for operand in operands if slot in last_use else ():
            last_use.setdefault(operand, slot)
    kept: list[_Step] = []
    moved: dict[int, int] = {}
    free: list[int] = []
    for slot, function, operands in steps:
        if slot in last_use:
            free += {moved[i] for i in operands if i in moved and last_use[i] == slot}
            moved[slot] = free.pop() if free else slot
            kept.append((moved[slot], function, [moved.get(i, i) for i in operands]))
    return kept, [moved.get(i, i) for i in outputs]


def _execute(steps: Sequence[_Step], values: list[Any]) -> None:
    read = values.__getitem__
    with np.errstate(all="ignore", under="raise"):
        for slot, function, operands in steps:
            try:
                values[slot] = function(*map(read, operands))
            except FloatingPointError:
                with np.errstate(under="ignore"):
                    values[slot] = _flushed(function(*map(read, operands)))


def _flushed(x: Any) -> Any:
    """`x` with 0 for subnormal numbers, as in XLA.

    They have fewer digits than the estimate of rounding noise assumes, so finite differences of a
    function such as `log(exp(x))` would contradict its true slope.
    """
    return x * ~(np.abs(x) < np.finfo(x.dtype).tiny) if x.dtype in (np.float32, np.float64) else x


def _on_host(x: Any) -> Any:
    """A NumPy array, unless it is of a dtype that only JAX has, such as that of random keys."""
    is_extended = isinstance(x, jax.Array) and not isinstance(x.dtype, np.dtype)
    return x if is_extended else np.asarray(x)


class _Plan(Interpreter):
    """Flattens a jaxpr into steps on numbered slots. A repeated calculation becomes one step.

    Attributes:
        values: The value of each slot that depends on no input, and `None` for the others.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.steps: list[_Step] = []
        self._known: dict[Hashable, Any] = {}

    def slot(self, value: Any = None) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def constant(self, value: Any) -> int:
        value = _on_host(value)
        if not isinstance(value, np.ndarray):
            return self.slot(value)
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._known:
            self._known[key] = self.slot(value)
        return int(self._known[key])

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in CALLS or name in RULES:
            return self.run(equation.params[CALLS.get(name, "call_jaxpr")], *args)
        if name == "scan" and 0 < _steps_of(equation) <= _MAX_UNROLLED:
            return self._unrolled(equation, args)
        if name == "cond":
            return self._branched(equation.params["branches"], *args)
        if name in _IDENTITIES:
            return args[len(args) - len(equation.outvars) :]
        if name == "convert_element_type" and _keeps_dtype(equation):
            return args
        operation = _Operation.of(equation)
        key = operation, *args
        if key not in self._known:
            result = self._step(numpy_function(equation) or _compiled(operation), *args)
            parts = (self._step(operator.itemgetter(i), result) for i in range(operation.results))
            self._known[key] = list(parts) if equation.primitive.multiple_results else [result]
        return list(self._known[key])

    def _step(self, function: Function, *operands: int) -> int:
        slot = self.slot()
        if any(self.values[operand] is None for operand in operands):
            self.steps.append((slot, function, operands))
        else:
            _execute([(slot, function, operands)], self.values)
        return slot

    def _branched(self, branches: Sequence[Any], index: int, *args: int) -> list[int]:
        if self.values[index] is not None:  # as for the choice of a platform
            return self.run(branches[self.values[index]], *args)
        # Without effects, a branch that is not taken can do no harm.
        results = zip(*(self.run(branch, *args) for branch in branches), strict=True)
        return [self._step(lambda i, *cases: cases[i], index, *cases) for cases in results]

    def _unrolled(self, scan: Any, args: list[int]) -> list[int]:
        start, count = scan_layout(scan)
        carry, scanned = args[start : start + count], args[start + count :]
        order, rows = range(scan.params["length"]), {}
        for i in reversed(order) if scan.params["reverse"] else order:
            xs = [self._step(operator.itemgetter(i), x) for x in scanned]
            results = self.run(scan.params["jaxpr"], *args[:start], *carry, *xs)
            carry, rows[i] = results[:count], results[count:]
        columns = zip(*(rows[i] for i in order), strict=True)
        return [*carry, *(self._step(_stack, *column) for column in columns)]


def _keeps_dtype(equation: Any) -> bool:
    return bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)


def _stack(*rows: Any) -> Any:
    return (jax.numpy if isinstance(rows[0], jax.Array) else np).stack(rows)


def _steps_of(scan: Any) -> int:
    inner = (_steps_of(e) for e in equations(scan.params["jaxpr"]) if e.primitive.name == "scan")
    return int(scan.params["length"]) * max(inner, default=1)


@dataclasses.dataclass(frozen=True)
class _Operation:
    """What an equation does to its operands. Two that are equal do the same."""

    primitive: Any
    params: Hashable
    results: int
    equation: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, equation: Any) -> "_Operation":
        # Each scatter has its own copy of the jaxpr that combines two elements.
        items = equation.params.items()
        params = tuple((k, str(v) if k == "update_jaxpr" else v) for k, v in items)
        return cls(equation.primitive, (params, equation.ctx), len(equation.outvars), equation)


@functools.lru_cache(256)
def _compiled(operation: _Operation) -> Function:
    equation = operation.equation
    run = jax.jit(lambda *args: bind(equation, args), compiler_options=without_optimization())
    if equation.primitive.multiple_results:
        return lambda *args: list(map(_on_host, run(*args)))
    return lambda *args: _on_host(run(*args)[0])
