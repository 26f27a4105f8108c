"""Telling a wrong rule from one that relies on the structure of its input.

A solver for symmetric matrices need not be right about an asymmetric change of its matrix. That is
harmless if the function around it can make no such change.
"""

from collections.abc import Iterable

import numpy as np

from ferrax.verify.inputs._custom_rules import has_surrogate, outer_rules, stopped_gradients
from ferrax.verify.numerics._comparison import LARGE_DIFFERENCE, Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._traced import Arrays, TracedFunction


def is_unreachable(
    comparison: DerivativeComparison,
    found: Mismatch,
    directions: Iterable[Arrays],
    whole: TracedFunction,
) -> bool:
    """Whether the rule is right along `directions`, in a way that accounts for the mismatch.

    Either no direction moves the element that differs, or one moves it enough that the difference
    would show if the other elements did not cancel it. Behind straight-through rounding, an element
    does not move and still passes its gradient on, so there the first is no excuse.

    Args:
        whole: The function that gives the rule its inputs.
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
    return would_show or (bool(moved) and not any(moved) and not _is_straight_through(whole))


def _is_straight_through(whole: TracedFunction) -> bool:
    """Whether the user's code may pass a gradient through a step function."""
    has_step = not whole.primitives.isdisjoint(("round", "floor", "ceil", "sign"))
    is_declared = any(map(has_surrogate, outer_rules(whole.forward)))
    return is_declared or (has_step and bool(stopped_gradients(whole.forward)))
