"""Screening all the elements of a gradient at once, where no reference can rank them."""

import numpy as np

from ferrax.verify.numerics._differences import central_change, longest_step
from ferrax.verify.numerics._traced import Evaluation, Probe, TracedFunction

# A central difference in float64 is good to about 1e-10, and a gradient is wrong from 1e-4. An
# error below this share of the whole is within the tolerance even if it lies in a small element.
_CLEAR = 1e-8


def find_suspect(
    traced: TracedFunction, probe: Probe, exact: Evaluation, argument: int, rng: np.random.Generator
) -> tuple[int, ...] | None:
    """The element whose gradient is most likely wrong, or `None` if they are clearly all right.

    It takes a central difference along a random direction, and then bisects that direction. So a
    fault in one row of a large array is found in a few dozen runs.
    """
    x, grad = probe.xs[argument], exact.rule.grads[argument]
    sizes = np.where(np.isfinite(x), longest_step(x), 0) * traced.epsilon ** (1 / 3)
    move = (sizes * rng.choice([-1, 1], x.shape) * rng.uniform(1, 2, x.shape)).ravel()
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
