"""Recognising common mistakes from the pattern of a wrong gradient."""

import dataclasses

import numpy as np

from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._traced import Probe, TracedFunction, max_abs

# Two gradients are the same within this relative difference, a fifth of the usual tolerance.
_RTOL = 2e-5
_PLACES = {
    "zeros": "at exact zeros",
    "ties": "at ties",
    "threshold": "at one of its own thresholds",
}


def likely_cause(traced: TracedFunction, mismatch: Mismatch) -> str | None:
    probe, i = mismatch.probe, mismatch.argument
    exact = traced.evaluate(probe)
    got = exact.rule.grads[i]
    if probe.kind == "masked":
        return at_zero_cotangents(mismatch.got)
    if not np.isfinite(mismatch.got):
        return "0/0 or 0 * inf: guard the division, or avoid it"
    if probe.beside_threshold:
        return "a comparison with a constant in the rule, which takes the wrong branch here"
    if probe.kind in _PLACES:
        return f"right for ordinary inputs, but not {_PLACES[probe.kind]}"
    if _is_conjugated(traced, probe, i):
        return (
            "PyTorch's convention for complex numbers, or a stray conj. In JAX the rule of a "
            "holomorphic f is g * f'(z), with no conjugate"
        )
    if probe.output is not None:
        return "the term of one output, which is small beside the terms of the others"
    if not probe.like_example:
        return "right near the example only. If such inputs never occur, say so with domain="
    want = None if exact.reference is None else exact.reference.grads[i]
    if want is not None and mismatch.index is not None:
        # Use the reference only if it agrees with the finite differences.
        confirmed = _same(want[mismatch.index], np.array(mismatch.expected))
        want = want if confirmed else None
    if cause := _cotangent_cause(traced, probe, i, got):
        return cause
    if want is not None and (cause := _cause_from_reference(traced, probe, i, got, want)):
        return cause
    if not got.any():
        return "the gradient is dropped: the rule returns zeros or None"
    if want is None and mismatch.expected and np.isclose(mismatch.got, -mismatch.expected, 1e-3, 0):
        return "a flipped sign"
    return None


def at_zero_cotangents(got: np.ndarray | float) -> str:
    how = "0/0" if np.isnan(got).any() else "a special case"
    return f"{how} where the cotangent is 0, as for an example that is masked or has no weight"


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.all(np.abs(a - b) <= _RTOL * max_abs(a, b)))


def _gradient(
    traced: TracedFunction, probe: Probe, i: int, **changes: list[np.ndarray]
) -> np.ndarray:
    return traced.evaluate(dataclasses.replace(probe, **changes)).rule.grads[i]  # type: ignore[arg-type]


def _is_conjugated(traced: TracedFunction, probe: Probe, i: int) -> bool:
    """Whether the rule would be right with its cotangent and its result conjugated."""
    reference = traced.evaluate(probe).reference
    if reference is None or not traced.names[i].endswith((".real", ".imag")):
        return False
    sign = -1 if traced.names[i].endswith(".imag") else 1
    conjugates = [-g if k % 2 else g for k, g in enumerate(probe.gs)]
    candidates = (_gradient(traced, probe, i, gs=gs) for gs in (probe.gs, conjugates))
    return any(_same(sign * got, reference.grads[i]) for got in candidates)


def _cotangent_cause(traced: TracedFunction, probe: Probe, i: int, got: np.ndarray) -> str | None:
    if not got.any():
        return None
    other = _gradient(traced, probe, i, gs=[-3 * g for g in probe.gs])
    if _same(other, got):
        return "the cotangent is ignored: multiply by it"
    if not _same(other, -3 * got):
        return "not linear in the cotangent: it is clipped, squared or used twice"
    if max(g.size for g in probe.gs) > 1:
        first = [np.where(np.arange(g.size).reshape(g.shape) == 0, g, 0) for g in probe.gs]
        # Compare each element relative to its own size. Relative to the largest, a change to a
        # small element, as in a tail, would go unnoticed.
        unchanged = np.allclose(_gradient(traced, probe, i, gs=first), got, _RTOL, 0)
        if got.size >= probe.gs[0].size and unchanged and got.ravel()[1:].any():
            return "only the first element of the cotangent is read"
    return None


def _cause_from_reference(
    traced: TracedFunction, probe: Probe, i: int, got: np.ndarray, want: np.ndarray
) -> str | None:
    if not (np.isfinite(want).all() and want.any() and got.any()):
        return None
    factor = float(np.sum(got * want) / np.sum(want * want))
    proportional = _same(got, factor * want)
    if proportional and np.isclose(factor, -1):
        return "a flipped sign"
    if any(_same(got, g) for g in probe.gs):
        return "the cotangent is returned unchanged"
    stretch = max(g.size for g in probe.gs) / got.size
    if proportional and _holds_elsewhere(traced, probe, i, factor):
        averaged = stretch > 1 and np.isclose(factor, 1 / stretch)
        hint = ": a mean over the broadcast axis where a sum is needed" if averaged else ""
        return f"a constant factor of {factor:.6g}{hint}"
    if stretch > 1 and len(probe.gs) == 1 and _broadcasts(got.shape, probe.gs[0].shape):
        return "a sum over a broadcast axis is missing, or is over the wrong axis"
    if _is_transposed(traced, probe, i, got, want):
        return "a missing or extra transpose"
    if len(probe.gs) > 1:
        for k in range(len(probe.gs)):
            gs = [g * (j != k) for j, g in enumerate(probe.gs)]
            partial = traced.evaluate(dataclasses.replace(probe, gs=gs)).reference
            if partial and _same(got, partial.grads[i]):
                return f"the cotangent of output {k} is ignored"
    return None


def _holds_elsewhere(traced: TracedFunction, probe: Probe, i: int, factor: float) -> bool:
    """Whether the rule is `factor` times the reference at a second point too.

    Any two numbers have some ratio, so one point cannot show that it is constant. Nor can several
    elements of one point: they may be equal, or share a term such as a norm.
    """
    for stretch in (0.83, 1.17):  # shrinking or growing the inputs may leave the domain
        moved = [np.where(x == 0, stretch - 1, stretch * x) for x in probe.xs]
        other = traced.evaluate(probe.at(moved))
        if other.reference and np.isfinite(want := other.reference.grads[i]).all():
            return _same(other.rule.grads[i], factor * want)
    return False


def _is_transposed(
    traced: TracedFunction, probe: Probe, i: int, got: np.ndarray, want: np.ndarray
) -> bool:
    def square(x: np.ndarray) -> bool:
        return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1

    candidates = [got.mT] if square(got) else []
    for field in ("xs", "gs"):
        arrays = getattr(probe, field)
        for k in (k for k, x in enumerate(arrays) if square(x)):
            flipped = [x.mT if j == k else x for j, x in enumerate(arrays)]
            candidates.append(_gradient(traced, probe, i, **{field: flipped}))
    return any(_same(candidate, want) for candidate in candidates)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in pairs)
