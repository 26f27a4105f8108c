"""The passes of a chosen implementation, with the portable ones behind them.

The choice is made while tracing, for the device that is expected. The trace may still be lowered
for another platform, exported, or differentiated twice, so each pass also holds portable code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules._forward_mode import moving, with_some
from ferrax.rules.arrays import spread, vary_with
from ferrax.rules.contexts import inside_a_rule
from ferrax.rules.implementations import Implementation
from ferrax.rules.kernel_call import kernel_call
from ferrax.rules.selection import PORTABLE, selecting_for
from ferrax.rules.tangents import with_jvp


class Passes(Protocol):
    def forward(self, *xs: Array) -> tuple[Any, Any]:
        """The output and the saved values."""

    def backward(self, saved: Any, g: Any) -> tuple[Array | None, ...]:
        """A gradient for each argument, or `None` for a discrete one."""


class _Branch:
    """Passes whose saved values are split into the op's arguments and the arrays that are new.

    An argument that came back out of a branch would be a copy, which a `scan` would store too.
    """

    def __init__(self, passes: Passes, **selection: Any) -> None:
        self._forward = selecting_for(passes.forward, **selection)
        self._backward = selecting_for(passes.backward, **selection)
        self.forward = jax.jit(self._split_forward)  # so that it is traced only once
        self.argument_places: list[int | None] = []
        self._structure: Any = None

    def _split_forward(self, xs: Sequence[Array]) -> tuple[Any, list[Array]]:
        y, saved = self._forward(*xs)
        leaves, self._structure = jax.tree.flatten(saved)
        places = {id(x): i for i, x in enumerate(xs)}
        self.argument_places = [places.get(id(leaf)) for leaf in leaves]
        return y, [leaf for leaf in leaves if id(leaf) not in places]

    def backward(self, xs: Sequence[Any], new: Sequence[Array], g: Any) -> Any:
        rest = iter(new)
        leaves = [next(rest) if i is None else xs[i] for i in self.argument_places]
        return self._backward(jax.tree.unflatten(self._structure, leaves), g)

    def backward_from_arguments(self, xs: Sequence[Array], g: Any) -> Any:
        return self._backward(self._forward(*xs)[1], g)

    def types(self, xs: Sequence[Array]) -> tuple[Any, list[Any]]:
        traced, shapes = jax.make_jaxpr(self.forward, return_shape=True)(xs)
        return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)


class Dispatch:
    """The passes of one call that has an implementation other than the portable one."""

    def __init__(
        self, op_name: str, implementation: Implementation, chosen: Passes, portable: Passes
    ) -> None:
        self._op_name, self._implementation = op_name, implementation
        self._chosen = _Branch(chosen, platform=implementation.platform)
        self._portable = _Branch(portable, name=PORTABLE)
        # If both save arrays of the same types, the portable passes can use those places too.
        self._saves_alike = False

    def reduces_over_a_vmap_axis(self, *xs: Array) -> bool:
        """Whether the call has a collective, such as `psum`, over an axis that `vmap` named.

        JAX traces a backward pass after `vmap` has returned. A branch in it cannot see the name.
        """
        with inside_a_rule(True):  # as in `forward`, which then reuses this trace
            effects = jax.make_jaxpr(self._portable.forward)(xs).effects
        names = {effect.name for effect in effects if hasattr(effect, "name")}
        return bool(names - set(jax.sharding.get_abstract_mesh().axis_names))

    def forward(self, *xs: Array) -> tuple[Any, Any]:
        (y_type, new_types), (portable_y_type, portable_types) = (
            branch.types(xs) for branch in (self._chosen, self._portable)
        )
        self._require_same_output(y_type, portable_y_type)
        self._saves_alike = new_types == portable_types

        def chosen(xs: Sequence[Array]) -> tuple[Any, list[Array]]:
            y, new = self._chosen.forward(xs)
            return jax.tree.map(_typed, y, portable_y_type), new

        def portable(xs: Sequence[Array]) -> tuple[Any, list[Array]]:
            y, new = self._portable.forward(xs)
            return y, new if self._saves_alike else [_typed(0, like) for like in new_types]

        if not self._implementation.plain_jax:  # `_backward_with_tangents` stands in for these
            y, new = self._branch(chosen, portable, jax.lax.stop_gradient(xs))
            return y, (xs, new)
        y, new = self._branch(chosen, portable, xs)
        read = {*self._chosen.argument_places, *self._portable.argument_places}
        kept = [x if i in read or not self._saves_alike else None for i, x in enumerate(xs)]
        return y, (kept, new)

    def backward(self, saved: Any, g: Any) -> tuple[Array | None, ...]:
        xs, new = saved
        if self._implementation.plain_jax:
            return self._backward(xs, new, g)
        return self._backward_with_tangents(xs, new, g)

    def _backward(self, xs: Sequence[Any], new: Sequence[Array], g: Any) -> Any:
        def portable(xs: Sequence[Any], new: Sequence[Array], g: Any) -> Any:
            if self._saves_alike:
                return self._portable.backward(xs, new, g)
            return self._portable.backward_from_arguments(xs, g)

        return self._branch(self._chosen.backward, portable, xs, new, g)

    def _backward_with_tangents(self, xs: Sequence[Array], new: Sequence[Array], g: Any) -> Any:
        """The backward pass, whose own derivative is that of the portable passes."""
        gs, structure = jax.tree.flatten(g)
        count = len(xs)  # JAX keeps the functions below, which so must hold no tracer

        def portable(*arrays: Array) -> Any:
            g = jax.tree.unflatten(structure, arrays[count:])
            return self._portable.backward_from_arguments(arrays[:count], g)

        def backward(new: Sequence[Array], *arrays: Array) -> Any:
            g = jax.tree.unflatten(structure, arrays[count:])
            return self._backward(arrays[:count], new, g)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            arrays, given = primals[1:], moving(tangents[1:])
            with inside_a_rule(True):
                chosen = {i: arrays[i] for i in given}
                return ruled(*primals), jax.jvp(with_some(portable, arrays), [chosen], [given])[1]

        ruled = with_jvp(backward, jvp, symbolic_zeros=True)
        return ruled(new, *xs, *gs)

    def _branch(self, chosen: Callable[..., Any], portable: Callable[..., Any], *args: Any) -> Any:
        platform = self._implementation.platform
        if self._implementation.plain_jax:
            return jax.lax.platform_dependent(*args, **{platform: chosen}, default=portable)
        return kernel_call(platform, chosen, portable, *args)

    def _require_same_output(self, chosen: Any, portable: Any) -> None:
        show = functools.partial(jax.tree.map, lambda x: f"{x.dtype}{list(x.shape)}")
        if show(chosen) != show(portable):
            raise TypeError(
                f"{self._op_name}: the implementation {self._implementation.name!r} returns "
                f"{show(chosen)}, but the op returns {show(portable)}. Reshape or cast its output."
            )


def _typed(x: Any, like: Any) -> Array:
    """`x` with the shape, dtype and sharding of a type."""
    return vary_with(spread(jnp.asarray(x, like.dtype), like), [like])
