"""Modules that hold other modules."""

import functools
from typing import Any

from flax import nnx

from ferrax.nn.module import Module
from ferrax.nn.recurrent import GRU, LSTM, SimpleRNN


class Sequential(Module, nnx.Sequential):
    """Layers and plain functions applied in order, as in `nnx.Sequential`: y = h(g(f(x))).

    Each takes the shape that the one before returns, and all are in `layers`. A tuple that one
    returns, as a recurrent layer does, becomes the arguments of the next.

    >>> import jax.numpy as jnp
    >>> from ferrax import nn
    >>> Sequential(nn.Linear(3, 8, rngs=nnx.Rngs(0)), nn.GLU())(jnp.ones((5, 3))).shape
    (5, 4)
    """

    @functools.wraps(nnx.Sequential.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *fns: Any) -> None:
        for i, fn in enumerate(fns):
            if isinstance(fn, list | tuple | dict):
                raise TypeError(
                    "Sequential takes each layer as an argument of its own. "
                    "Unpack them: Sequential(*layers), or for a dict *layers.values()."
                )
            if isinstance(fn, type) and issubclass(fn, nnx.Module):
                raise TypeError(
                    f"Sequential's layer {i} is the class {fn.__name__}. "
                    f"Call it to make a layer: {fn.__name__}(...)."
                )
            if i and (recurrent := _final_recurrent_layer(fns[i - 1])) and _takes_one_array(fn):
                raise TypeError(
                    f"{recurrent} returns (outputs, state), and Sequential's layer {i} takes one "
                    "array. Put a function between them, such as lambda outputs, state: outputs."
                )
        super().__init__(*fns)


def _final_recurrent_layer(fn: Any) -> str | None:
    """The name of the recurrent layer that `fn` is, or ends in."""
    if type(fn) is Sequential and len(fn.layers):
        return _final_recurrent_layer(fn.layers[-1])
    return type(fn).__name__ if type(fn) in (LSTM, GRU, SimpleRNN) else None


def _takes_one_array(fn: Any) -> bool:
    """Whether `fn` starts with a layer or op of Ferrax's. Given a recurrent layer's state as its
    second argument, that would take it for an option, a slope or its own initial state."""
    if type(fn) is Sequential:
        return len(fn.layers) > 0 and _takes_one_array(fn.layers[0])
    return str(getattr(fn, "__module__", "")).startswith(("ferrax.nn.", "ferrax.ops."))
