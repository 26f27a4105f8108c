"""Moving tokens to their experts and back.

Each choice of an expert by a token is one row, and the rows are sorted by expert. Each move is a
gather, and so is its gradient, where JAX's own would be a scatter that adds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules import rule
from ferrax.rules.arrays import widen

T = TypeVar("T")


class Route(NamedTuple):
    """A permutation between the tokens' choices and the rows.

    Attributes:
        choices: For each row, its index among the flattened choices.
        rows: For each choice its row, `(tokens, active)`.
        sizes: The number of rows of each expert.
    """

    choices: Array
    rows: Array
    sizes: Array


def on_each_device(fn: Callable[[Any, Array], T], weights: Any, tokens: Array) -> T:
    """`fn(weights, tokens)`, where each device of a mesh takes its own tokens and all the weights.

    `fn` treats tokens independently, and its results have a row for each. Left to itself, XLA would
    sort all tokens together, and every device would then do all the work.
    """
    like = jax.typeof(tokens)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((tokens, weights)))
    mesh = next((mesh for mesh in meshes if not mesh.empty), like.sharding.mesh)
    # What an automatic axis divides is not known while tracing, so it takes tokens if it can.
    axes = jax.tree.leaves(like.sharding.spec[0])
    for axis in mesh.auto_axes:
        devices = math.prod(map(mesh.shape.get, (*axes, axis)))
        if mesh.shape[axis] > 1 and tokens.shape[0] % devices == 0:
            axes.append(axis)
    if not axes and not mesh.explicit_axes:
        return fn(weights, tokens)
    if mesh.explicit_axes:
        weights = jax.sharding.reshard(weights, jax.NamedSharding(mesh, jax.P()))
        tokens = jax.sharding.reshard(tokens, jax.NamedSharding(mesh, jax.P(like.sharding.spec[0])))
    if mesh.manual_axes:  # JAX cannot lower the gradient of this shard_map inside the caller's
        return fn(weights, tokens)
    rows, manual = jax.P(tuple(axes) or None), {*axes, *mesh.explicit_axes}
    return jax.shard_map(
        fn, mesh=mesh, axis_names=manual, in_specs=(jax.P(), rows), out_specs=rows
    )(weights, tokens)


def likeliest(probabilities: Array, active: int) -> Array:
    """The experts that each token chooses, `(tokens, active)`."""
    return jax.lax.top_k(jax.lax.stop_gradient(probabilities), active)[1]


def route(chosen: Array, count: int) -> Route:
    """The route of tokens that chose the experts `chosen`, out of `count`."""
    flat = chosen.ravel()
    choices = jnp.argsort(flat).astype(jnp.int32)
    index = jnp.arange(flat.size, dtype=jnp.int32)
    rows = jnp.zeros_like(choices).at[choices].set(index, unique_indices=True)
    sizes = jnp.sum(flat[:, None] == jnp.arange(count)[None], 0, dtype=jnp.int32)
    return Route(choices, rows.reshape(chosen.shape), sizes)


def dispatch(tokens: Array, route: Route) -> Array:
    """Each row's token."""
    return _copied(tokens, route.choices // route.rows.shape[1], route.rows)


def combine(rows: Array, route: Route) -> Array:
    """The sum of each token's rows."""
    return _summed(rows, route.choices // route.rows.shape[1], route.rows)


def in_row_order(values: Array, route: Route) -> Array:
    """A number for each choice, `(tokens, active)`, as a column with one for each row."""
    return _copied(values.reshape(-1, 1), route.choices, route.rows.reshape(-1, 1))


def _copy(x: Array, sources: Array) -> Array:
    return x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum(x: Array, copies: Array) -> Array:
    # As terms and not along an axis, so that a CPU fuses the gathers into the sum.
    first, *others = (widen(_copy(x, column)) for column in copies.T)
    return sum(others, first).astype(x.dtype)


@rule(grads={"x": lambda g, copies: _sum(g, copies)}, discrete=["sources", "copies"], widen=False)
def _copied(x: Array, sources: Array, copies: Array) -> Array:
    """`x[sources]`, where `copies[i]` lists the places at which `sources` holds i."""
    return _copy(x, sources)


@rule(
    grads={"x": lambda g, sources: _copy(g, sources)}, discrete=["sources", "copies"], widen=False
)
def _summed(x: Array, sources: Array, copies: Array) -> Array:
    """The transpose of `_copied`."""
    return _sum(x, copies)
