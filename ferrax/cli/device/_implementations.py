"""Each implementation that suits this device against the portable one, in values and gradients."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.cli.device._rows import FAIL, NOT_RUN, Row, measured, or_failure, without_paths
from ferrax.rules import Implementation, Op, failed_self_tests, implementation
from ferrax.rules.implementations import FAILED_SELF_TEST, REFUSED_BY_JAX
from ferrax.rules.kernel_call import LEFT_OUT
from ferrax.rules.selection import PORTABLE
from ferrax.verify.inputs import samples
from ferrax.verify.targets import built_in

_Call = dict[str, Any]

# A CPU has 14 implementations, and each call takes up to 2 s to compile. An accelerator has few.
_MOST_CALLS_ON_A_CPU = 2


def rows(seed: int) -> Iterator[Row]:
    for target in built_in():
        op: Any = target.fn
        for candidate in op.rule.implementations:
            name = f"{op.rule.name} ({candidate.name})"
            yield from or_failure(name, _compared(name, op, candidate, seed))


def _compared(name: str, op: Op[...], candidate: Implementation, seed: int) -> Iterator[Row]:
    rng = np.random.default_rng(seed)
    with implementation(candidate.name):
        calls, reasons = _calls_that_it_gets(op, candidate, rng)
    failed = [reason for reason in reasons if reason.startswith((FAILED_SELF_TEST, REFUSED_BY_JAX))]
    failed += failed_self_tests(candidate)  # in a notebook, on the user's own kinds of call
    if failed:
        yield Row(name, FAIL, without_paths(failed[0]))
        return
    if not calls:
        # The first sample is the most suitable, so its refusals in the three dtypes say the most.
        yield Row(name, NOT_RUN, without_paths("; ".join(dict.fromkeys(reasons[:3]))))
        return

    calls = calls[:_MOST_CALLS_ON_A_CPU] if candidate.platform == "cpu" else calls

    def random_like(y: Any) -> np.ndarray:
        return rng.normal(size=y.shape).astype(y.dtype)

    with implementation(candidate.name):
        outputs = jax.eval_shape(lambda: [op(**call) for call in calls])
        cotangents = jax.tree.map(random_like, outputs)
        results = _both_passes(op, calls, cotangents)
    with implementation(PORTABLE):  # in float32, so that its own rounding needs no allowance
        expected = _both_passes(op, *jax.tree.map(_in_float32, (calls, cotangents)))

    found = []
    for number, (call, got, want) in enumerate(zip(calls, results, expected, strict=True), 1):
        terms = max(map(np.size, jax.tree.leaves([_floats(op, call), want])))
        for part in want:
            for a, b in zip(*map(jax.tree.leaves, (got[part], want[part])), strict=True):
                where = f"{part} in {a.dtype}, call {number} of {len(calls)}"
                found.append((*_difference(a, b, terms), where))
    yield measured(name, *max(found, key=lambda each: each[0] / each[1]))


def _difference(got: np.ndarray, want: np.ndarray, terms: int) -> tuple[float, float]:
    """The largest difference as a share of the largest element, and how much rounding explains.

    The two sum up to `terms` numbers in float32, in other orders, with errors that add up like a
    random walk. A kernel in half precision also rounds what it multiplies, saves and returns.
    """
    limit = 8 * math.sqrt(terms) * 2.0**-23 + 4 * float(jnp.finfo(got.dtype).eps)
    a, b = got.astype(np.float64), want.astype(np.float64)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf, limit
    size = max(np.max(np.abs(b), initial=0), float(jnp.finfo(got.dtype).tiny))
    return np.max(np.abs(a - b), initial=0) / size, limit


def _calls_that_it_gets(
    op: Op[...], candidate: Implementation, rng: np.random.Generator
) -> tuple[list[_Call], list[str]]:
    """The samples for which the op chooses it, and the reason for each time that it does not.

    A sample that it refuses in float32 runs in one half precision, and the next in the other.
    """
    rule, found, reasons = op.rule, list[_Call](), list[str]()
    with_its_own = dataclasses.replace(rule, samples=[*candidate.samples, *rule.samples])
    for call in samples.calls(with_its_own, rng):
        halves = [jnp.bfloat16, jnp.float16][:: -1 if len(found) % 2 else 1]
        for dtype in (jnp.float32, *halves):
            cast = call | {name: x.astype(dtype) for name, x in _floats(op, call).items()}
            choice = samples.choice_for(op, cast)
            if choice.name == candidate.name:
                found.append(cast)
                break
            reasons.append(choice.reason.removeprefix(f"{candidate.name}: "))
            if reasons[-1].startswith(f"it is for {candidate.platform}, "):
                return [], reasons
    return found, reasons


def _is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _floats(op: Op[...], call: _Call) -> dict[str, np.ndarray]:
    return {name: x for name, x in call.items() if name in op.rule.grads and _is_float(x)}


def _in_float32(x: Any) -> Any:
    return x.astype(np.float32) if _is_float(x) else x


def _both_passes(op: Op[...], calls: Sequence[_Call], cotangents: Sequence[Any]) -> list[Any]:
    """The output and the gradients of each call by name, from one program."""

    def passes(call: _Call, arrays: _Call, g: Any) -> dict[str, Any]:
        floats = {name: arrays[name] for name in _floats(op, call)}
        y, pullback = jax.vjp(lambda floats: op(**call | arrays | floats), floats)
        return {"output": y} | {f"gradient of {name}": x for name, x in pullback(g)[0].items()}

    arrays = [{name: x for name, x in c.items() if name in op.rule.operands} for c in calls]
    lowered = jax.jit(lambda *xs: list(map(passes, calls, *xs))).lower(arrays, cotangents)
    if LEFT_OUT in lowered.as_text(debug_info=True):  # it would agree with itself
        raise RuntimeError("the op chose the kernel, but its program holds the portable code")
    return jax.device_get(lowered.compile()(arrays, cotangents))
