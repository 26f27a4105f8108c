"""What a report shows beside its findings: the size of the residuals, and the curves to plot."""

import jax
import numpy as np

from ferrax.verify.numerics._traced import FlatFunction, Probe, TracedFunction
from ferrax.verify.report._plot import Curves


def saved_bytes(fn: FlatFunction, traced: TracedFunction) -> int:
    """The bytes of residuals that the pullback of `fn` holds."""
    pullback = jax.eval_shape(lambda xs: jax.vjp(lambda xs: fn(xs, []), xs)[1], traced.types)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))


def curves(traced: TracedFunction, example: Probe, i: int, span: tuple[float, float]) -> Curves:
    """The rule's derivative and a forward difference, as input `i` runs over `span`.

    Every other input is fixed at its first element in the example.
    """
    # The ends are left out, because a domain is an open interval.
    grid, shape = np.linspace(*span, 163)[1:-1], example.xs[i].shape
    fixed = [np.full(x.shape, x.flat[0]) for x in example.xs]
    ones = [np.ones(g.shape) for g in example.gs]
    rule, true = [], []
    for start in range(0, grid.size, example.xs[i].size):
        x = np.resize(np.roll(grid, -start), shape)

        def at(x: np.ndarray) -> Probe:
            return Probe(
                "sweep", [x if k == i else v for k, v in enumerate(fixed)], ones, example.rest
            )

        exact, step = traced.evaluate(at(x)), 1e-6 * (span[1] - span[0])
        slope = (traced.evaluate(at(x + step)).ys[0] - exact.ys[0]) / step
        rule.append(np.where(np.isfinite(exact.ys[0]), exact.rule.grads[i], np.nan).ravel())
        true.append(slope.ravel())
    return Curves(traced.names[i], grid, *(np.concatenate(c)[: grid.size] for c in (rule, true)))
