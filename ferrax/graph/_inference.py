"""A model as a pure function of its weights, for tools that must not change it."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from ferrax.graph.inspect._program import plain_call


def for_inference(model: Callable[..., Any]) -> tuple[Callable[..., Any], Any]:
    """`call(state, *args, **kwargs)` and the state, of a copy of the model in `eval()` mode.

    `model` is a module, a module's method, or a function, whose state is empty.
    """
    fn, owners = plain_call(model, ())
    owners = nnx.clone(owners)
    for module in owners:
        if isinstance(module, nnx.Module):
            module.eval()
    graphdef, state = nnx.split(owners)

    def call(state: Any, /, *args: Any, **kwargs: Any) -> Any:
        copies = nnx.merge(graphdef, state, copy=True)
        before = jax.tree.leaves(nnx.state(copies, nnx.Cache))
        result = fn(*copies, *args, **kwargs)
        after = jax.tree.leaves(nnx.state(copies, nnx.Cache))
        if list(map(id, before)) != list(map(id, after)):
            raise ValueError(
                "The call changes the model's cache, so its result is not a function of its "
                "inputs alone. Call it with decode=False."
            )
        return result

    return call, state
