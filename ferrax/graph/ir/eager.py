"""Keeping arrays real while an eager `grad` traces its function.

Under `jax.grad`, what does not depend on the differentiated arguments is a real array, and code may
keep it in a cache. In a trace it would be a tracer, which is useless once the trace has ended.
`jax.ensure_compile_time_eval` would cure that, but it would also drop those steps from the jaxpr,
and rewrites need them: the indexing by labels in a cross-entropy is one. So they are both run and
recorded.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import find_top_trace, set_current_trace, take_current_trace


def is_eager() -> bool:
    """Whether an operation without traced arguments runs at once."""
    return _are_real([jax.lax.iota("int32", 1)])


def is_transformed() -> bool:
    """Whether this runs within `jit`, `grad`, `vmap` or any other transformation."""
    return find_top_trace(()) is not _plain_trace()


@functools.cache
def _plain_trace() -> Any:
    with jax.core.eval_context():
        return find_top_trace(())


@contextlib.contextmanager
def keeping_arrays_real() -> Iterator[None]:
    """Within a trace, let an operation on real arrays give real arrays."""
    with take_current_trace() as trace:
        both: Any = _RunAndRecord(trace)
    with set_current_trace(both):
        yield


def _are_real(values: Sequence[Any]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in values)


class _RunAndRecord:
    """Stands in for a JAX trace, and passes on to it whatever it does not define."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self._plain = _plain_trace()
        self._twins: dict[int, tuple[Any, Any]] = {}  # each array is held, so its id stays its own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def stage_value(self, value: Any) -> Any:
        recorded = self._trace.stage_value(*self._recorded([value]))
        if not _are_real([value]):
            return recorded
        with set_current_trace(self._plain):
            return self._paired(self._plain.stage_value(value), recorded)

    def process_primitive(self, primitive: Any, args: Any, params: Any) -> Any:
        recorded = self._trace.process_primitive(primitive, self._recorded(args), params)
        if not _are_real(args) or _must_run_once(primitive, args, params):
            return recorded
        with set_current_trace(self._plain):
            return self._paired(self._plain.process_primitive(primitive, args, params), recorded)

    def process_custom_jvp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom(self._trace.process_custom_jvp_call, primitive, fn, *rest, **params)

    def process_custom_vjp_call(self, primitive: Any, fn: Any, *rest: Any, **params: Any) -> Any:
        return self._custom(self._trace.process_custom_vjp_call, primitive, fn, *rest, **params)

    def _custom(self, record: Any, primitive: Any, fn: Any, /, *rest: Any, **params: Any) -> Any:
        *rules, args = rest
        if not _are_real(args):
            return record(primitive, fn, *rules, self._recorded(args), **params)
        with set_current_trace(self):  # no gradient reaches it, so its body is all that counts
            return fn.call_wrapped(*args)

    def _recorded(self, args: Sequence[Any]) -> list[Any]:
        return [self._twins[id(x)][1] if id(x) in self._twins else x for x in args]

    def _paired(self, real: Any, recorded: Any) -> Any:
        for x, twin in zip(jax.tree.leaves(real), jax.tree.leaves(recorded), strict=True):
            self._twins.setdefault(id(x), (x, twin))
        return real


def _must_run_once(primitive: Any, args: Sequence[Any], params: Any) -> bool:
    _, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
    return bool(effects) or any(params.get("donated_invars", ()))
