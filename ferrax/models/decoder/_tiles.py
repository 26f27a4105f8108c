"""Running a sublayer that treats each token alone on a few of a long row's tokens at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax.models._blocks import Remat, straight_through
from ferrax.models.decoder._attention import Context
from ferrax.rules.arrays import vary_with, widen

# Each tile reads the weights again, and unpacks any that are quantized. So a tile has as many
# tokens as a short row has, which runs whole.
_FEWEST_TOKENS = 2048
# Under `remat=True` it also has this many hidden features in all, which is 32 MiB an array.
_FEWEST_FEATURES = 2**24
# With this many, a perceptron takes less memory than attention does, and more would save nothing.
_MOST_TILES = 16
# A row is padded by at most this share of its length, and by fewer than this many tokens.
_MOST_PADDING, _LARGEST_STEP = 1 / 64, 2048
# The features of an added token. A norm without an epsilon would make NaN of zeros.
_FILL = 1


def count(x: Array, hidden_features: int, remat: Remat) -> int:
    """Into how many tiles to divide `x`, `(..., length, features)`, for a perceptron this wide."""
    if not remat or not isinstance(x.size, int):
        return 1
    sharding = jax.typeof(x).sharding
    if sharding.spec[-2] is not None:  # the devices already divide each row
        return 1
    axes = {*sharding.mesh.auto_axes, *jax.tree.leaves(tuple(sharding.spec[:-1]))}
    rows = math.ceil(math.prod(x.shape[:-2]) / math.prod(sharding.mesh.shape[a] for a in axes))
    fewest = max(_FEWEST_TOKENS, 0 if remat == "offload" else _FEWEST_FEATURES // hidden_features)
    return _power_of_two_up_to(min(rows * x.shape[-2] // fewest, x.shape[-2], _MOST_TILES))


def _power_of_two_up_to(limit: float) -> int:
    return 2 ** (max(int(limit), 1).bit_length() - 1)


def streams(modules: Any) -> int:
    """How many streams of random numbers they hold. What those draw depends on the shapes."""
    return sum(isinstance(x, nnx.RngCount) for _, x in nnx.iter_graph(modules))


def padded(x: Array, at: Context) -> tuple[Array, Context]:
    """Long rows with tokens after their ends, which no other token sees, up to a round length.

    Otherwise the tiles and XLA's products would each pad copies of their own, in every block. At
    81,919 tokens of Llama 3.1 8B, those take 1.3 GiB.
    """
    length = x.shape[-2]
    extra = -length % _power_of_two_up_to(min(length * _MOST_PADDING, _LARGEST_STEP))
    if not extra:
        return x, at

    def longer(a: Array | None, mode: str, axis: int = -1, **fill: Any) -> Any:
        if a is None or a.shape[axis] != length:
            return a
        return jnp.pad(a, [(0, extra * (i == a.ndim + axis)) for i in range(a.ndim)], mode, **fill)

    return longer(x, "constant", -2, constant_values=_FILL), at._replace(
        positions=longer(at.positions, "edge"),
        lengths=longer(at.lengths, "edge"),
        real=longer(at.real, "constant"),
        segments=longer(at.segments, "edge"),
        subtree_sizes=longer(at.subtree_sizes, "constant", constant_values=1),
        given=jnp.arange(length + extra) < length,
    )


def mapped(
    fn: Callable[[Any, Array, Array | None], tuple[Array, Array | None]],
    modules: Any,
    x: Array,
    real: Array | None,
    tiles: int,
) -> tuple[Array, Array | None]:
    """`fn(modules, x, real)`, which gives an output for each token and a sum over the real ones.

    A tile takes the same tokens of every row, so a batch stays divided among devices. The backward
    pass computes one tile's activations again at a time. A block that is recomputed needs neither
    result for its own backward pass, so `fn` still runs only twice. It must draw no random numbers.
    """
    if tiles == 1:
        return fn(modules, x, real)
    axis, length = x.ndim - 2, x.shape[-2]
    size = math.ceil(length / tiles)
    tiles = math.ceil(length / size)

    def divided(a: Array, fill: int) -> Array:
        widths = [(0, (tiles * size - length) * (i == axis)) for i in range(a.ndim)]
        a = jnp.pad(a, widths, constant_values=fill)
        return jnp.moveaxis(a.reshape(*a.shape[:axis], tiles, size, *a.shape[axis + 1 :]), axis, 0)

    graph, state = nnx.split(modules)
    # Under shard_map, the devices then add up their gradients once, and not for each tile.
    state = jax.tree.map(lambda w: vary_with(w, [jax.typeof(x)]) if _is_float(w) else w, state)
    # Gradients go to float32 copies, so their sum is rounded once. XLA never computes the copies.
    wide = jax.tree.map(lambda w: widen(w) if _is_float(w) else w, state)

    def tile(inputs: tuple[Array, Array]) -> tuple[Array, Array | None]:
        weights = jax.tree.map(lambda w, c: w if w is c else straight_through(w, c), state, wide)
        return fn(nnx.merge(graph, weights, copy=True), *inputs)

    real = jnp.ones_like(x[..., 0], bool) if real is None else jnp.broadcast_to(real, x.shape[:-1])
    inputs = divided(x, _FILL), divided(real, False)
    y, sums = jax.lax.map(jax.checkpoint(tile, prevent_cse=False), inputs)
    y = jax.lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)[..., :length, :]
    return y, None if sums is None else sums.sum(0)


def _is_float(w: Array) -> bool:
    return jnp.issubdtype(w.dtype, jnp.floating)
