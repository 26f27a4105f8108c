"""Screening all the elements of a gradient at once, where no reference can rank them."""

import math

import numpy as np

from ferrax.verify.numerics._differences import central_change, longest_step
from ferrax.verify.numerics._traced import Evaluation, Probe, TracedFunction

# A central difference in float64 is good to about 1e-10, and a gradient is wrong from 1e-4. An
# error below this share of the whole is within the tolerance even if it lies in a small element.
_CLEAR = 1e-8


def is_clearly_right(
    traced: TracedFunction, probe: Probe, exact: Evaluation, argument: int, rng: np.random.Generator
) -> bool:
    """Whether a central difference along a random direction confirms one input's gradient.

    It tries a second, shorter step, as in a large network the first is apt to cross some kink.
    """
    outputs = zip(probe.gs, exact.ys, strict=True)
    size = math.hypot(*(np.linalg.norm(np.where(g == 0, 0, g * y)) for g, y in outputs))
    for power in (1 / 3, 1 / 2):
        move = _random_move(probe.xs[argument], traced.epsilon**power, rng)
        terms = np.where(move == 0, 0, exact.rule.grads[argument] * move)
        allowed = traced.tolerance / 100 * np.linalg.norm(terms) + 16 * traced.epsilon * size
        if abs(central_change(traced, probe, argument, move) - terms.sum()) <= allowed < np.inf:
            return True
    return False


def _random_move(x: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    sizes = np.where(np.isfinite(x), longest_step(x), 0) * share
    return sizes * rng.choice([-1, 1], x.shape) * rng.uniform(1, 2, x.shape)


def find_suspect(
    traced: TracedFunction, probe: Probe, exact: Evaluation, argument: int, rng: np.random.Generator
) -> tuple[int, ...] | None:
    """The element whose gradient is most likely wrong, or `None` if they are clearly all right.

    It takes a central difference along a random direction, and then bisects that direction. So a
    fault in one row of a large array is found in a few dozen runs.
    """
    x, grad = probe.xs[argument], exact.rule.grads[argument]
    move = _random_move(x, traced.epsilon ** (1 / 3), rng).ravel()
    terms = np.where(move == 0, 0, grad.ravel() * move)

    def gap(start: int, end: int) -> float:
        step = np.zeros(x.size)
        step[start:end] = move[start:end]
        change = central_change(traced, probe, argument, step.reshape(x.shape))
        return float(np.nan_to_num(abs(change - terms[start:end].sum()), nan=np.inf))

    start, end = 0, x.size
    if np.isfinite(terms).all() and gap(start, end) <= _CLEAR * np.linalg.norm(terms):
        return None
    while end - start > 1:
        middle = (start + end) // 2
        start, end = max((start, middle), (middle, end), key=lambda half: gap(*half))
    return tuple(map(int, np.unravel_index(start, x.shape)))
