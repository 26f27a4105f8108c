"""Keeping arrays concrete while an eager `grad` traces its function.

Under `jax.grad`, a value that no gradient flows through is a concrete array: a constant, `y > 0` or
`stop_gradient(y)`. User code may keep it or branch on it. In a trace it would be a tracer, which is
invalid once the trace ends.

`jax.ensure_compile_time_eval` keeps only the constants concrete, and leaves their operations out of
the jaxpr. Rewrites need some of them, such as the indexing by labels in a cross-entropy. So
`_RunAndRecord` both runs and records operations. It relies on the methods of JAX's trace objects,
which are not a stable interface, so it is tested at first use. If the test fails, an eager `grad`
applies no rewrites.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace, set_current_trace, take_current_trace

from ferrax.graph.ir.dataflow import activity


def is_eager() -> bool:
    """Whether an operation on concrete arrays runs at once, as it does outside `jit`."""
    return _are_concrete([jax.lax.iota("int32", 1)])


def is_transformed() -> bool:
    """Whether this runs within `jit`, `grad`, `vmap` or any other transformation."""
    return find_top_trace(()) is not _eval_trace()


@functools.cache
def _eval_trace() -> Any:
    """The trace that is current outside all transformations."""
    with jax.core.eval_context():
        return find_top_trace(())


@functools.cache
def can_run_and_record() -> bool:
    """Whether `_RunAndRecord` works on the installed JAX, for each kind of call that it handles."""
    with_jvp, with_vjp = jax.custom_jvp(jax.lax.neg), jax.custom_vjp(jax.lax.neg)
    with_jvp.defjvp(lambda xs, tangents: (-xs[0], -tangents[0]))
    with_vjp.defvjp(lambda x: (-x, None), lambda _, g: (-g,))
    constants: list[Any] = []

    def primitives(context: Callable[[], Any], first: Any, second: Any) -> list[str]:
        def fn(x: Any) -> Any:
            with context():
                constants[:] = second(first(jax.lax.iota("float32", 2))), jnp.asarray([3.0])
                return with_vjp(with_jvp(jax.lax.mul(x, constants[0])))

        traced = jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((2,), "float32"))
        return [equation.primitive.name for equation in traced.eqns]

    try:
        with jax.check_tracer_leaks(False):  # the first trace leaves tracers in `constants`
            # A custom rule on concrete arrays is recorded as its body.
            expected = primitives(contextlib.nullcontext, jax.lax.neg, jax.lax.neg)
            recording = functools.partial(running_and_recording, _eval_trace())
            recorded = primitives(recording, with_jvp, with_vjp)
        return recorded == expected and [x.tolist() for x in constants] == [[0, 1], [3]]
    except Exception:
        return False


@contextlib.contextmanager
def running_and_recording(outer: Any) -> Iterator[None]:
    """Within a trace, return concrete arrays wherever the trace around it, `outer`, would."""
    with take_current_trace() as trace:
        wrapper: Any = _RunAndRecord(trace, outer)
    with set_current_trace(wrapper):
        yield


def _are_concrete(values: Sequence[Any]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in values)


class _RunAndRecord:
    """Wraps a JAX trace, which records every operation. One that gives no gradient also runs.

    The caller gets the concrete result. When that is used again, the trace gets its tracer instead.
    Other operations run only once such a result is wanted.
    """

    def __init__(self, trace: Any, outer: Any) -> None:
        self._trace, self._outer = trace, outer
        # Both are keyed by id. They also hold the keyed object, so that its id is not reused.
        self._tracers: dict[int, tuple[Any, Any]] = {}
        self._values: dict[int, tuple[Any, Any]] = {}
        self._not_run: collections.deque[tuple[Any, ...]] = collections.deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def stage_value(self, value: Any) -> Any:
        value = _copied_if_mutable(value)
        recorded = self._trace.stage_value(*self._as_tracers([value]))
        if not _are_concrete([value]):
            if recorded is not value:
                self._not_run.append((lambda xs: xs, [value], [recorded]))
            return recorded
        with set_current_trace(_eval_trace()):
            return self._remember(_eval_trace().stage_value(value), recorded)

    def process_primitive(self, primitive: Any, args: Any, params: Any) -> Any:
        args = list(map(_copied_if_mutable, args))
        recorded = self._trace.process_primitive(primitive, self._as_tracers(args), params)
        return self._with_values(primitive, args, params, recorded)

    def process_custom_jvp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom("process_custom_jvp_call", primitive, fn, *rest, **params)

    def process_custom_vjp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom("process_custom_vjp_call", primitive, fn, *rest, **params)

    def _custom(self, method: str, primitive: Any, fn: Any, /, *rest: Any, **params: Any) -> Any:
        *rules, args = rest
        if _are_concrete(args):
            with set_current_trace(self):  # no gradient reaches it, so its rules are not needed
                return fn.call_wrapped(*args)

        def call(*xs: Any) -> Any:
            return getattr(find_top_trace(()), method)(primitive, fn, *rules, xs, **params)

        # `fn` can be called only once, but its jaxpr can be both recorded and run.
        with set_current_trace(self._trace):
            traced = jax.make_jaxpr(call)(*map(jax.typeof, args))
        args = list(map(_copied_if_mutable, [*traced.consts, *args]))
        count = len(traced.consts)

        def run(xs: Sequence[Any]) -> Any:
            return jax.core.eval_jaxpr(traced.jaxpr, xs[:count], *xs[count:])

        with set_current_trace(self._trace):
            recorded = run(self._as_tracers(args))
        if not traced.effects:
            self._not_run.append((run, args, recorded))
        return recorded

    def _with_values(self, primitive: Any, args: Any, params: Any, recorded: Any) -> Any:
        """`recorded`, with a concrete array in place of each output that carries no gradient."""
        if _must_run_once(primitive, args, params):
            return recorded
        outputs = list(recorded) if primitive.multiple_results else [recorded]

        def run(xs: Sequence[Any]) -> Any:
            return jax.tree.leaves(_eval_trace().process_primitive(primitive, xs, params))

        if _are_concrete(args):
            with set_current_trace(_eval_trace()):
                outputs = list(map(self._remember, run(args), outputs))
            return outputs if primitive.multiple_results else outputs[0]
        self._not_run.append((run, args, outputs))
        typed = [types.SimpleNamespace(aval=jax.typeof(x)) for x in args]
        step: Any = types.SimpleNamespace(
            primitive=primitive, params=params, invars=typed, outvars=outputs
        )
        _, active = activity(step, [not _are_concrete([x]) for x in args])
        if not all(active):
            self._run_the_rest()
            outputs = [
                x if flag or id(x) not in self._values else self._remember(self._value(x), x)
                for x, flag in zip(outputs, active, strict=True)
            ]
        return outputs if primitive.multiple_results else outputs[0]

    def _run_the_rest(self) -> None:
        while self._not_run:
            run, args, outputs = self._not_run.popleft()
            values = list(map(self._value, args))
            if _are_concrete(values):
                with set_current_trace(_eval_trace()):
                    results = run(values)
                self._values |= {id(x): (x, y) for x, y in zip(outputs, results, strict=True)}

    def _value(self, x: Any) -> Any:
        """The concrete value of `x`, or a tracer if it has none, as under `vmap`."""
        if id(x) in self._values:
            return self._values[id(x)][1]
        if _are_concrete([x]) or x._trace is self._trace:
            return x
        with set_current_trace(self._outer):
            return jax.lax.stop_gradient(x)

    def _as_tracers(self, args: Sequence[Any]) -> list[Any]:
        return [self._tracers[id(x)][1] if id(x) in self._tracers else x for x in args]

    def _remember(self, concrete: Any, recorded: Any) -> Any:
        self._tracers.setdefault(id(concrete), (concrete, recorded))
        return concrete


def _copied_if_mutable(x: Any) -> Any:
    """The trace reads its constants only at the end, when a NumPy array may have been refilled."""
    return x.copy() if isinstance(x, np.ndarray) else x


def _must_run_once(primitive: Any, args: Sequence[Any], params: Any) -> bool:
    """Whether an operation has a side effect or donates an argument. It is then only recorded."""
    _, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
    return bool(effects) or any(params.get("donated_invars", ()))
