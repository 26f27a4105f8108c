"""The base of every layer, with a forward and a backward pass to call by hand."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferrax._util.nodes import is_node
from ferrax.nn._arguments import add_argument_checks


@dataclasses.dataclass
class _Tape:
    """What one module remembers between `forward` and `backward`."""

    pullback: Callable[..., Any] | None = None
    output: Any = None
    grads: nnx.State | None = None


# Kept beside the modules, not in them: NNX would make an attribute part of the state or of the
# structure that jit compares. The key is the id, as a dataclass module need not be hashable.
_TAPES: dict[int, _Tape] = {}


class Module(nnx.Module):
    """A `flax.nnx.Module` whose backward pass can also be run by hand. Define `__call__`.

    >>> from ferrax import nn
    >>> layer = nn.Linear(3, 2, rngs=nnx.Rngs(0))
    >>> y = layer.forward(jnp.ones((4, 3)))
    >>> layer.backward(jnp.ones_like(y)).shape
    (4, 3)
    >>> print(layer.grads["bias"][...])
    [4. 4.]
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        nearest = next(c for c in cls.__mro__ if {"forward", "__call__"} & vars(c).keys())
        if nearest is not Module and "__call__" not in vars(nearest):
            raise TypeError(
                f"{nearest.__name__} defines forward, but a Ferrax module computes its output in "
                "__call__. Rename forward to __call__: model(x) and model.forward(x) then both "
                "work, and model.backward(g) follows from it."
            )
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("ferrax.nn.") and not cls.__name__.startswith("_"):
            add_argument_checks(cls)

    def forward(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module, and remember what `backward` needs.

        State changes as in a call, batch statistics and random streams included. Further
        arguments are passed on, and get no gradient.

        What it remembers is kept outside NNX state, so it is not written to checkpoints and causes
        no retracing.
        """
        if not callable(self):
            raise TypeError(f"{type(self).__name__} has nothing to run. Define its __call__.")
        tape = self._tape()
        tape.pullback = None  # so that `backward` cannot use an older pass if this one fails
        # Modules and random streams among the arguments have state to carry too.
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_node)
        stateful = {i: leaf for i, leaf in enumerate(leaves) if is_node(leaf)}
        tag = object()

        def call(params: nnx.State, x: Any) -> tuple[Any, Any]:
            with nnx.merge_context(tag, True) as merger:
                module, inner = merger.merge(graphdef, params, rest)
            args, kwargs = jax.tree.unflatten(tree, [inner.get(*p) for p in enumerate(leaves)])
            y = module(x, *args, **kwargs)
            with nnx.split_context(tag) as splitter:
                return y, splitter.split((module, inner))

        with nnx.update_context(tag):
            with nnx.split_context(tag) as splitter:
                graphdef, params, rest = splitter.split((self, stateful), _is_own_param, ...)
            y, pullback, after = jax.vjp(call, params, x, has_aux=True)
            with nnx.merge_context(tag, False) as merger:
                merger.merge(*after)
        tape.pullback, tape.output = pullback, jax.tree.map(jax.typeof, y)
        return y

    def backward(self, g: Any) -> Any:
        """From the gradient of the last `forward`'s output, return that of its input.

        `grads` is replaced, not added to. An integer input has the gradient `None`.
        """
        name, tape = type(self).__name__, self._tape()
        if tape.pullback is None:
            fix = (
                "Call y = module.forward(x) first: module(x) remembers nothing."
                if type(self).forward is Module.forward
                else f"{name} overrides forward, which is what remembers it. Define only __call__."
            )
            raise RuntimeError(f"{name}.backward has no forward pass to go back through. {fix}")
        expected = jax.tree.map(lambda like: like.shape, tape.output)
        if (got := jax.tree.map(np.shape, g)) != expected:
            raise ValueError(
                f"{name}.backward needs a gradient with the shape of the output, {expected}, "
                f"not {got}. For the gradient of the output's sum, pass jnp.ones_like(y)."
            )
        grads, dx = tape.pullback(jax.tree.map(_as_cotangent, g, tape.output))
        tape.grads = grads.get(0, nnx.State({}))
        return jax.tree.map(lambda d: None if d.dtype == jax.dtypes.float0 else d, dx)

    @property
    def grads(self) -> nnx.State | None:
        """The parameters' gradients from the last `backward`, as `nnx.Optimizer` takes them."""
        tape = _TAPES.get(id(self))
        return tape.grads if tape else None

    def _tape(self) -> _Tape:
        if id(self) not in _TAPES:
            _TAPES[id(self)] = _Tape()
            weakref.finalize(self, _TAPES.pop, id(self))
        return _TAPES[id(self)]


def _is_own_param(path: tuple[Any, ...], x: Any) -> bool:
    return path[0] == 0 and isinstance(x, nnx.Param)


def _as_cotangent(g: Any, like: Any) -> Any:
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return jnp.asarray(g, like.dtype)
    return np.zeros(like.shape, jax.dtypes.float0)
