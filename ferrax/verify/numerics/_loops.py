"""Finding the loops that may be iterative solvers, and running them past their end."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from ferrax.graph.ir.jaxprs import equations, opened, scan_layout
from ferrax.verify.numerics._float64 import BoundedInterpreter, is_inexact, is_opaque

_LOOPS = ("while", "scan")
_INDEXING = {"dynamic_slice", "gather"}


def iterations(jaxpr: Any) -> list[Any]:
    """The loops that apply one function again and again, as a solver does.

    A loop that walks over data is not among them, and nor is one inside a kernel.
    """
    found = {}
    for equation in equations(jaxpr, lambda e: not is_opaque(e)):
        if equation.primitive.name in _LOOPS and not _walks_over_data(equation):
            found[id(equation)] = equation
    return list(found.values())


def _layout(loop: Any) -> tuple[Any, slice, slice, slice]:
    """A loop's body, and which of its inputs are constants, the carry and scanned arrays."""
    if loop.primitive.name == "while":
        first = loop.params["cond_nconsts"]
        start = first + loop.params["body_nconsts"]
        return loop.params["body_jaxpr"], slice(first, start), slice(start, None), slice(0)
    start, count = scan_layout(loop)
    end = start + count
    return loop.params["jaxpr"], slice(start), slice(start, end), slice(end, None)


def _walks_over_data(loop: Any) -> bool:
    """Whether a loop scans over floats, or indexes an outer array of them with its counter."""
    body, constants, _, scanned = _layout(loop)
    if any(is_inexact(v.aval.dtype) or not v.aval.size for v in loop.invars[scanned]):
        return True
    count, inputs = len(loop.invars[constants]), opened(body).invars
    outer = {id(v) for v in (*opened(body).constvars, *inputs[:count]) if is_inexact(v.aval.dtype)}
    counters = {id(v) for v in inputs[count:] if not is_inexact(v.aval.dtype)}
    for equation in equations(body, lambda _: False):
        reads = set(map(id, equation.invars))
        if reads & counters and equation.primitive.name not in _LOOPS:
            inner = equations(equation.params["jaxpr"]) if "jaxpr" in equation.params else ()
            if reads & outer and _INDEXING & {e.primitive.name for e in (equation, *inner)}:
                return True
            counters |= {id(v) for v in equation.outvars if not is_inexact(v.aval.dtype)}
    return False


def run_on(jaxpr: Any, loops: Collection[Any], steps: int) -> Any:
    """A jaxpr in which each of `loops` takes `steps` more steps after it would have ended.

    A scan inside another of them keeps its length. Solvers use one to take several steps between
    their tests of convergence, and lengthening both would square the work.
    """
    inner = (e for loop in loops for e in equations(_layout(loop)[0]))
    blocks = {id(e) for e in inner if e.primitive.name == "scan"}
    interpreter = _RunningOn({id(loop) for loop in loops} - blocks, steps)
    return jax.make_jaxpr(lambda *args: interpreter.run(jaxpr, *args))(*jaxpr.in_avals)


class _RunningOn(BoundedInterpreter):
    def __init__(self, loops: Collection[int], steps: int) -> None:
        self._loops, self._steps = loops, steps

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        with source_info_util.user_context(equation.source_info.traceback):  # for `_anchoring`
            outputs = super().equation(equation, args)
        if id(equation) not in self._loops:
            return outputs
        body, constants, carried, scanned = _layout(equation)
        count, last = len(args[carried]), [x[-1] for x in args[scanned]]

        def step(_: Any, carry: Sequence[Any]) -> list[Any]:
            new = self.run(body, *args[constants], *carry, *last)[:count]
            # At the exact answer, a step of Newton's method or of conjugate gradients is 0 / 0.
            broken = [jnp.any(jnp.isnan(x)) for x in new if is_inexact(x.dtype)]
            keep = jnp.any(jnp.array(broken, bool))
            return [jnp.where(keep, a, b) for a, b in zip(carry, new, strict=True)]

        return [*jax.lax.fori_loop(0, self._steps, step, outputs[:count]), *outputs[count:]]
