"""Automatic mutants of any function's gradient: one operation of its pullback is changed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.jaxprs import equations, location, opened, with_equations, without_dead_code

Change = Callable[[Any], Any]  # from an equation to the one that replaces it


def _as(primitive: Any, operands: int) -> Change:
    return lambda e: e.replace(primitive=primitive, invars=e.invars[:operands], params={})


_SUMS = ("add", "add_any", "sub")
# For each kind of mutation, what replaces each primitive.
MUTATIONS: dict[str, dict[str, Change]] = {
    "a flipped sign": {
        **dict.fromkeys(("add", "add_any"), _as(jax.lax.sub_p, 2)),
        "sub": _as(jax.lax.add_p, 2),
        "neg": _as(jax.lax.copy_p, 1),
    },
    "a dropped term": dict.fromkeys(_SUMS, _as(jax.lax.copy_p, 1)),
    "a dropped factor": dict.fromkeys(("mul", "div"), _as(jax.lax.copy_p, 1)),
}


@dataclasses.dataclass(frozen=True)
class Mutant:
    """A function with the original's values and another backward pass."""

    description: str
    fn: Callable[..., Any]


def mutants(fn: Callable[..., Any], args: Sequence[Any], scale: float) -> Iterator[Mutant]:
    """One mutant of each kind, at a random place, and one with a gradient multiplied by `scale`.

    The place may be inside a loop or a Pallas kernel. `fn` takes float arrays and returns one.
    """
    like = jax.eval_shape(fn, *args)
    traced = jax.make_jaxpr(lambda g, *xs: jax.vjp(fn, *xs)[1](g))(like, *args)
    live, rng = without_dead_code(traced), np.random.default_rng(0)

    def with_backward(jaxpr: Any, factor: float = 1) -> Callable[..., Any]:
        def backward(xs: Sequence[Any], g: Any) -> tuple[Any, ...]:
            first, *others = jax.core.eval_jaxpr(jaxpr, traced.consts, g, *xs)
            return (factor * first.astype(jnp.result_type(first, jnp.float32))).astype(
                first.dtype
            ), *others

        @jax.custom_vjp
        def mutant(*xs: Any) -> Any:
            return fn(*xs)

        mutant.defvjp(lambda *xs: (fn(*xs), xs), backward)
        return mutant

    for kind, changes in MUTATIONS.items():
        places = [e for e in equations(live) if e.primitive.name in changes and _is_mutable(e)]
        if places:
            target = places[rng.integers(len(places))]
            changed = _replaced(live, target, changes[target.primitive.name](target))
            source = (location(target) or "JAX").rpartition("site-packages/")[2]
            yield Mutant(f"{kind} at {source}", with_backward(changed))
    yield Mutant(f"a factor of {scale}", with_backward(live, scale))


def _is_mutable(equation: Any) -> bool:
    first, result = equation.invars[0].aval, equation.outvars[0].aval
    same = (first.shape, first.dtype) == (result.shape, result.dtype)
    return same and jnp.issubdtype(result.dtype, jnp.inexact)


def _replaced(x: Any, old: Any, new: Any) -> Any:
    """A jaxpr, or any parameter of an equation, with one equation replaced at any depth."""
    if type(x) is tuple:
        return tuple(_replaced(item, old, new) for item in x)
    if not hasattr(opened(x), "eqns") or not any(e is old for e in equations(x)):
        return x

    def rebuilt(e: Any) -> Any:
        return e.replace(params={k: _replaced(v, old, new) for k, v in e.params.items()})

    return with_equations(x, [new if e is old else rebuilt(e) for e in opened(x).eqns])
