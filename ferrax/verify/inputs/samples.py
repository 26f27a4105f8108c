"""The example calls and the surrogate gradient that an op's declaration implies."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.rules.declaration import Rule
from ferrax.rules.signatures import supply
from ferrax.verify.inputs._call import ExampleCall
from ferrax.verify.inputs._search import EVERYWHERE, within
from ferrax.verify.numerics._traced import Pullback, TracedFunction


def calls(rule: Rule, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The keyword arguments of each example call of a declared op.

    Default calls come first if the op is elementwise or declares no samples. A tuple that is given
    for an operand is a shape, and becomes a random array inside the operand's domain.
    """
    samples = list(rule.samples)
    if rule.elementwise or not samples:
        defaults: list[dict[str, Any]] = [dict.fromkeys(rule.grads, (4, 6))]
        if rule.elementwise and len(rule.grads) > 1:
            # These shapes differ, so that the sums over broadcast axes are tested.
            shapes = [(3, 1, 3), (3, 1), (3,), ()]
            defaults.append({name: shapes[min(i, 3)] for i, name in enumerate(rule.grads)})
        required = {n for n, p in rule.signature.parameters.items() if p.default is p.empty}
        if required <= defaults[0].keys():
            samples = [*defaults, *samples]
        elif not samples:
            missing = ", ".join(sorted(required - defaults[0].keys()))
            raise TypeError(
                f"{rule.name} declares no samples, and there is no default for {missing}. "
                "Add samples= to its declaration, or pass example arguments to check."
            )

    def argument(name: str, given: Any) -> Any:
        if name not in rule.operands or given is None:
            return given
        if isinstance(given, tuple):
            given = within(rng.normal(size=given), rule.domain.get(name, EVERYWHERE), rng)
        array = np.asarray(given)
        narrow = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
        return array.astype(narrow.get(array.dtype, array.dtype))

    return [{name: argument(name, given) for name, given in s.items()} for s in samples]


def surrogate_pullback(rule: Rule, call: ExampleCall, traced: TracedFunction) -> Pullback:
    """The pullback that an op declares with `surrogate`, in place of its true derivative."""
    surrogate = rule.surrogate
    assert surrogate is not None

    def run(xs: Sequence[Any], rest: Sequence[Any], gs: Sequence[Any]) -> list[Any]:
        def objective(*args: Any, **kwargs: Any) -> jax.Array:
            bound = rule.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with jax.numpy_rank_promotion("allow"):
                return jnp.sum(supply(surrogate, {**bound.arguments, "g": gs[0]}))

        grads = jax.grad(lambda xs: call.flat(objective)(xs, rest)[0])(list(xs))
        return [*traced.fn(xs, rest), *grads]

    return run
