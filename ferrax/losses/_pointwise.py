"""Builds a loss's rule from its formula for one element and the derivatives of that formula."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.numerics import times
from ferrax.losses._weighting import Weighting
from ferrax.ops.arithmetic import div
from ferrax.rules.arrays import spread
from ferrax.rules.signatures import supply

Formula = Callable[..., Array]


def pointwise(term: Formula, *, over_classes: bool = False, **slopes: Formula) -> dict[str, Any]:
    """Builds `value=` and `grads=` of `rule`, for a loss that takes `weights` and `reduction`.

    Args:
        term: The loss of each element. Its parameters are all the op's other arguments, with the
            predictions first. The arrays are broadcast to the shape of the predictions.
        over_classes: Sum the terms along the last axis before they are weighted and reduced.
        **slopes: For each array, the derivative of the term with respect to it. Each function takes
            by name the arguments that it needs.
    """
    names = list(inspect.signature(term).parameters)

    def prepared(call: dict[str, Any]) -> tuple[dict[str, Any], Array, Weighting]:
        like = jax.typeof(call[names[0]])
        arrays = {name: spread(call[name], like) for name in slopes if call[name] is not None}
        values = {**call, **arrays}
        terms = supply(term, values)
        terms = jnp.sum(terms, -1) if over_classes else terms
        return values, terms, Weighting(terms, call["reduction"], call["weights"])

    def value(**call: Any) -> Array:
        _, terms, weighting = prepared(call)
        return weighting.reduce(terms, again=lambda: prepared(call)[1])

    def weights_grad(g: Array, **call: Any) -> Array:
        _, terms, weighting = prepared(call)
        return weighting.weights_grad(g, terms)

    def grad_from(slope: Formula) -> Formula:
        def grad(g: Array, **call: Any) -> Array:
            values, _, weighting = prepared(call)
            g = weighting.terms_grad(g)
            g = spread(g[..., None] if over_classes else g, jax.typeof(values[names[0]]))
            return times(g, supply(slope, values))

        return grad

    needed = [*names, "weights", "reduction"]
    grads = {name: grad_from(slope) for name, slope in slopes.items()} | {"weights": weights_grad}
    return {
        "value": _with_signature(needed, value),
        "grads": {name: _with_signature(["g", *needed], grad) for name, grad in grads.items()},
    }


def ratio(a: Array, b: Array) -> Array:
    """a / b for a b that is not negative, and 0 for 0 / 0."""
    b = jnp.where(b == 0, b - jax.lax.stop_gradient(b), b)  # -0 would flip the sign of a / 0
    return div(a, jnp.where((a == 0) & (b == 0), 1, b))


def _with_signature(names: Sequence[str], function: Formula) -> Formula:
    """Gives a function of `**kwargs` a signature, from which `rule` learns what to pass it."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
