"""Telling a wrong rule from one that relies on the structure of its input.

A solver for symmetric matrices need not be right about an asymmetric change of its matrix. That is
harmless if the function around it can make no such change.
"""

from collections.abc import Iterable

import numpy as np

from ferrax.verify.numerics._comparison import LARGE_DIFFERENCE, Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._traced import Arrays


def is_unreachable(
    comparison: DerivativeComparison, found: Mismatch, directions: Iterable[Arrays]
) -> bool:
    """Whether the rule is right along `directions`, in a way that accounts for the mismatch.

    Either no direction moves the element that differs, or one moves it enough that the difference
    would show if the other elements did not cancel it.
    """
    if found.index is None or not np.isfinite(found.got):
        return False
    moved, would_show = [], False
    for moves in directions:
        slopes = comparison.slopes_along(dict(enumerate(moves)), np.array(0.25), summed=True)
        pairs = zip(comparison.exact.rule.grads, moves, strict=True)
        terms = np.concatenate([(grad * move).ravel() for grad, move in pairs])
        slack = 2 * comparison.traced.tolerance * np.linalg.norm(terms)
        if not slopes.distance(terms.sum()) <= slack:
            return False
        moved.append(abs(moves[found.argument][found.index]))
        effect = abs(found.got - found.expected) * moved[-1]
        would_show |= bool(effect > LARGE_DIFFERENCE * (slack + slopes.error))
    return would_show or (bool(moved) and not any(moved))
