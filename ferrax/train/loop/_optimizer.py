"""Calling any optax optimizer, and clipping its gradients."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ferrax._util import internals

# The fields in which Adam, RMSProp, Adagrad, Adadelta, Adafactor and their kin keep squares.
_SQUARES = {"nu", "sum_of_squares", "e_g", "v", "v_row", "v_col"}


class Optimizer:
    """A user's optimizer, after any clipping. Its state is that of `optax.chain(clip, it)`."""

    def __init__(self, given: Any, clip_norm: float | None) -> None:
        self._given, self._clip_norm = given, clip_norm
        self._refused: set[str] = set()

    def init(self, params: Any) -> Any:
        state = self._given.init(params)
        if internals.needs_each_example(self._given, state):
            raise ValueError(
                "This optimizer needs a gradient for each example, as optax.contrib.dpsgd does, "
                "and fit computes one for each batch. Write the step yourself, with "
                "jax.vmap(fx.grad(loss), in_axes=(None, 0)) under fx.compile."
            )
        return state if self._clip_norm is None else (optax.EmptyState(), state)

    def update(self, grads: Any, state: Any, params: Any, **offered: Any) -> tuple[Any, Any]:
        """Like optax's `update`. The optimizer gets the `offered` keywords that it takes.

        Complex `grads` are the conjugates of JAX's, as optax expects.
        """
        # Of optax's two line searches, only the backtracking one conjugates `grad` itself.
        backtracks = any(map(_is_backtracking, jax.tree.leaves(state, is_leaf=_is_backtracking)))
        offered["grad"] = optax.tree.conj(grads) if backtracks else grads
        if self._clip_norm is None:
            return self._update(grads, state, params, offered)
        updates, own = self._update(clipped(grads, self._clip_norm), state[1], params, offered)
        return updates, (state[0], own)

    def _update(self, grads: Any, state: Any, params: Any, offered: dict[str, Any]) -> Any:
        # A chain takes any keyword and hands it to each member, so only a call shows which fit.
        while True:
            extra = {k: x for k, x in offered.items() if k not in self._refused}
            extra = _accepted_by(self._given.update, extra)
            try:
                return self._given.update(grads, state, params, **extra)
            except TypeError as error:
                said = re.search("unexpected keyword(.*?)(did you mean|$)", str(error).lower())
                if not (refused := {k for k in extra if said and f"'{k}'" in said[1]}):
                    raise
                self._refused |= refused

    def learning_rate(self, before: Any, after: Any) -> Array:
        """The rate of the update that led from one state to the other."""
        if self._clip_norm is not None:
            before, after = before[1], after[1]
        if "learning_rate" in getattr(after, "hyperparams", ()):  # optax's only public record
            return abs(jnp.asarray(after.hyperparams["learning_rate"], float))
        if (rate := internals.rate_in_closures(self._given, before, after)) is None:
            raise ValueError(
                "The learning rate of this optimizer cannot be read. Leave out that metric, or "
                "build the optimizer as optax.inject_hyperparams(optax.adamw)(learning_rate=...) "
                "does."
            )
        return rate


def _is_backtracking(state: Any) -> bool:
    return isinstance(state, optax.ScaleByBacktrackingLinesearchState)


def holds_squares(name: str) -> bool:
    """Whether the array of this name in an optimizer's state is made of squared gradients."""
    return not _SQUARES.isdisjoint(name.split("."))


def kept_by_sam(names: Sequence[str], params: Sequence[str]) -> dict[int, tuple[int, int]]:
    """For each parameter that SAM perturbs between updates, two indices in the optimizer's state.

    They are those of the steps since the last update, and of the parameter's value at that update.
    """
    index, field = {name: i for i, name in enumerate(names)}, "steps_since_sync"
    return {
        i: (index[counter], index[kept])
        for counter in names
        if counter.endswith(field)
        for i, param in enumerate(params)
        if (kept := f"{counter.removesuffix(field)}cache.{param}") in index
    }


def injected_hyperparameters(state: Any) -> list[int]:
    """The indices of the leaves in which `optax.inject_hyperparams` keeps its options."""
    field = jax.tree_util.GetAttrKey("hyperparams")
    return [i for i, (path, _) in enumerate(jax.tree.leaves_with_path(state)) if field in path]


def _accepted_by(update: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(update).parameters
    if any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        return extra
    return {name: x for name, x in extra.items() if name in parameters}


def global_norm(tree: Any) -> Array:
    """The norm of all arrays together, in at least float32. Its squares stay in range."""
    norm, unit = _norm_and_unit(tree)
    return norm / unit


def clipped(tree: Any, limit: float) -> Any:
    """`tree`, scaled down to a global norm of at most `limit`."""
    norm, unit = _norm_and_unit(tree)

    def clip(x: Array) -> Array:
        scaled = _widened(x) * unit / norm * limit
        return jnp.where(norm / unit < limit, x, scaled.astype(x.dtype))

    return jax.tree.map(clip, tree)


def _norm_and_unit(tree: Any) -> tuple[Array, Array]:
    """The norm of `tree * unit`, and `unit`: a power of two that keeps the squares in range.

    The unit is chosen by the largest element. XLA would fold a constant one into the squares.
    """
    arrays = list(map(_widened, jax.tree.leaves(tree)))
    parts = [y for x in arrays for y in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    largest = jnp.max(jnp.array([jnp.max(abs(x), initial=0) for x in parts]))
    # In float32 this is 2^40. It leaves the largest square between 2^-92 and 2^96.
    bound = jnp.asarray(2.0 ** (jnp.finfo(largest.dtype).maxexp * 5 // 16), largest.dtype)
    unit = jnp.where(largest > bound, bound**-2, jnp.where(largest < 1 / bound, bound**2, 1))
    # The minimum changes no value. It keeps XLA from squaring a constant factor of x on its own.
    sizes = (jnp.minimum(abs(x * unit), largest * unit) for x in parts)
    return jnp.sqrt(sum(jnp.sum(jnp.square(x)) for x in sizes)), unit


def _widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
