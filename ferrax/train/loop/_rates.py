"""The learning rate that an optax optimizer applies.

optax records the rate only under `inject_hyperparams`. Otherwise it is the factor of the `scale` or
`scale_by_schedule` in the optimizer's chain, which this finds in the closures of its functions. An
optimizer that is built in any other way is refused, and never guessed at.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

# For each of optax's wrappers: its variable for the inner optimizer, and the field for its state.
_WRAPPERS = {
    "masked": ("inner", "inner_state"),
    "apply_if_finite": ("inner", "inner_state"),
    "conditionally_transform": ("inner", "inner_state"),
    "conditionally_mask": ("inner", "inner_state"),
    "flatten": ("inner", None),
    "with_extra_args_support": ("tx", None),
    "sam": ("optimizer", "opt_state"),
}


class _Unknown(Exception):
    """A part of the optimizer has a rate that cannot be read."""


def applied_rate(optimizer: Any, before: Any, after: Any) -> Array:
    """The rate of the update between two states. Of several groups of weights, the largest."""
    try:
        factors = _factors(optimizer.update, before, after)
    except _Unknown:
        factors = []
    if not factors:
        raise ValueError(
            "The learning rate of this optimizer cannot be read. Leave out that metric, or build "
            "the optimizer as optax.inject_hyperparams(optax.adamw)(learning_rate=...) does."
        )
    return _product(factors)


def _factors(update: Callable[..., Any], before: Any, after: Any) -> list[Any]:
    """The numbers whose product is the rate. There are none if `update` applies no rate."""
    own = _closure(update)
    maker = getattr(update, "__qualname__", "").partition(".")[0]
    if "learning_rate" in getattr(after, "hyperparams", ()):
        return [after.hyperparams["learning_rate"]]
    if maker == "inject_hyperparams":
        inner = own["inner_factory"](**own["other_hps"], **after.hyperparams)
        return _factors(inner.update, before.inner_state, after.inner_state)
    if maker in ("scale", "scale_by_schedule"):
        return [update(jnp.ones(()), before)[0]]
    if maker == "reduce_on_plateau":
        return [after.scale]
    if maker == "scale_by_optimistic_gradient":  # `optimistic_adam` passes its rate as alpha
        if callable(own["alpha"]):
            raise _Unknown
        return [own["alpha"]]
    if maker == "chain":
        return _of_members(own["update_fns"], before, after)
    if maker == "named_chain":
        updates = [member.update for _, member in own["transforms"]]
        names = [name for name, _ in own["transforms"]]
        return _of_members(updates, *([state[n] for n in names] for state in (before, after)))
    if maker == "partition":
        return _largest_of_groups(own["transforms"], before.inner_states, after.inner_states)
    if maker == "MultiSteps":
        inner = update.__self__.inner_opt  # type: ignore[attr-defined]
        return _factors(inner.update, before.inner_opt_state, after.inner_opt_state)
    if maker in _WRAPPERS and (name := _WRAPPERS[maker][0]) in own:
        field = _WRAPPERS[maker][1]
        states = (getattr(state, field) if field else state for state in (before, after))
        return _factors(own[name].update, *states)
    names = [*own, *getattr(after, "_fields", ())]
    hides_a_rate = any("learning_rate" in name or "step_size" in name for name in names)
    if hides_a_rate or any(hasattr(x, "update") and hasattr(x, "init") for x in own.values()):
        raise _Unknown
    return []


def _of_members(updates: Any, before: Any, after: Any) -> list[Any]:
    return [x for member in zip(updates, before, after, strict=True) for x in _factors(*member)]


def _largest_of_groups(groups: Any, before: Any, after: Any) -> list[Any]:
    found = [
        _factors(group.update, before[label].inner_state, after[label].inner_state)
        for label, group in groups.items()
    ]
    rates = [_product(factors) for factors in found if factors]
    return [jnp.max(jnp.stack(rates))] if rates else []


def _product(factors: list[Any]) -> Array:
    return abs(jnp.asarray(math.prod(factors), float))


def _closure(fn: Callable[..., Any]) -> dict[str, Any]:
    cells = getattr(fn, "__closure__", None) or ()
    names = fn.__code__.co_freevars if cells else ()
    return {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}
