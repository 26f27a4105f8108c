"""Keeping arrays concrete while an eager `grad` traces its function.

Under `jax.grad`, a value that does not depend on the differentiated arguments is a concrete array,
and user code may cache it. In a trace it would be a tracer, which is invalid once the trace ends.

`jax.ensure_compile_time_eval` keeps such values concrete, but it also leaves their operations out
of the jaxpr. Rewrites need some of them, such as the indexing by labels in a cross-entropy. So
`_RunAndRecord` both runs and records those operations. It relies on the methods of JAX's trace
objects, which are not a stable interface, so it is tested at first use. If the test fails,
`jax.ensure_compile_time_eval` is used, and only the patterns that span such operations are missed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import find_top_trace, set_current_trace, take_current_trace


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


def keeping_arrays_concrete() -> contextlib.AbstractContextManager[None]:
    """Within a trace, make an operation on concrete arrays return concrete arrays."""
    return _running_and_recording() if can_run_and_record() else jax.ensure_compile_time_eval()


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
            recorded = primitives(_running_and_recording, with_jvp, with_vjp)
        return recorded == expected and [x.tolist() for x in constants] == [[0, 1], [3]]
    except Exception:
        return False


@contextlib.contextmanager
def _running_and_recording() -> Iterator[None]:
    with take_current_trace() as trace:
        wrapper: Any = _RunAndRecord(trace)
    with set_current_trace(wrapper):
        yield


def _are_concrete(values: Sequence[Any]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in values)


class _RunAndRecord:
    """Wraps a JAX trace. The trace records every operation, and one on concrete arrays also runs.

    The caller gets the concrete result. When that is used again, the trace gets its tracer instead.
    """

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self._eval = _eval_trace()
        # By id, an array and its tracer. Holding the array keeps its id from being reused.
        self._tracers: dict[int, tuple[Any, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def stage_value(self, value: Any) -> Any:
        recorded = self._trace.stage_value(*self._as_tracers([value]))
        if not _are_concrete([value]):
            return recorded
        with set_current_trace(self._eval):
            return self._remember(self._eval.stage_value(value), recorded)

    def process_primitive(self, primitive: Any, args: Any, params: Any) -> Any:
        recorded = self._trace.process_primitive(primitive, self._as_tracers(args), params)
        if not _are_concrete(args) or _must_run_once(primitive, args, params):
            return recorded
        with set_current_trace(self._eval):
            return self._remember(self._eval.process_primitive(primitive, args, params), recorded)

    def process_custom_jvp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom(self._trace.process_custom_jvp_call, primitive, fn, *rest, **params)

    def process_custom_vjp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom(self._trace.process_custom_vjp_call, primitive, fn, *rest, **params)

    def _custom(self, record: Any, primitive: Any, fn: Any, /, *rest: Any, **params: Any) -> Any:
        *rules, args = rest
        if not _are_concrete(args):
            return record(primitive, fn, *rules, self._as_tracers(args), **params)
        with set_current_trace(self):  # no gradient reaches this call, so its rules are not needed
            return fn.call_wrapped(*args)

    def _as_tracers(self, args: Sequence[Any]) -> list[Any]:
        return [self._tracers[id(x)][1] if id(x) in self._tracers else x for x in args]

    def _remember(self, concrete: Any, recorded: Any) -> Any:
        for x, tracer in zip(jax.tree.leaves(concrete), jax.tree.leaves(recorded), strict=True):
            self._tracers.setdefault(id(x), (x, tracer))
        return concrete


def _must_run_once(primitive: Any, args: Sequence[Any], params: Any) -> bool:
    """Whether an operation has a side effect or donates an argument. It is then only recorded."""
    _, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
    return bool(effects) or any(params.get("donated_invars", ()))
