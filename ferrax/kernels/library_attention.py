"""The passes of attention around a library's fused kernel: cuDNN's, or splash on a TPU.

Such a kernel masks with a large negative number, multiplies masked values by 0, and gives anything
for a query that sees nothing. So padding is zeroed on the way in, and what comes back for it is
never read.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.attention import on_auto_axes
from ferrax.kernels.portable.packing import Tree
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules.arrays import widen
from ferrax.rules.implementations import REFUSED_BY_JAX

LENGTHS = frozenset({"query_seq_lengths", "key_value_seq_lengths"})
PACKING = frozenset({"segment_ids", "subtree_sizes"})
# A kernel cannot give masked keys a weight. It takes a `mask_value` only so low that a query would
# have to be out of all range to leave them one, and such a query gets NaN.
_HIGHEST_FILL = {"bfloat16": -5e8, "float16": -3e4}
_NO_WEIGHT = 128  # exp(-104) is 0 in float32, and the rest is for a sum over 2^32 keys


class LibraryCall(abc.ABC):
    """One call as a library takes it, made from the operands and the settings.

    Attributes:
        sizes: The numbers of queries and of keys, with the padding that the kernel needs.
        masks: The kernel's other arrays than q, k and v.
        query_has_keys: `(batch, queries, heads, 1)`, where the batch and the heads may have size 1.
            It is `None` if there is no padding, and every query sees a key.
        key_is_used: Likewise `(batch, keys, key_heads, 1)`, for the keys that some query sees.
    """

    sizes: tuple[int, int]
    masks: Arrays
    query_has_keys: Array | None = None
    key_is_used: Array | None = None

    @abc.abstractmethod
    def kernel(self, q: Array, k: Array, v: Array, **masks: Array) -> Array:
        """The library's function, which JAX can differentiate."""

    @abc.abstractmethod
    def run(self, fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]) -> Arrays:
        """`fn(arrays)` in the kernel's layout, on each device's examples and heads."""

    @abc.abstractmethod
    def highest_masked_score(self, arrays: Arrays) -> Array | float | None:
        """A bound on a masked key's score, for each head and query, or `None` for -inf."""


Library = Callable[[Arrays, Settings], LibraryCall]


def why_unsupported(operands: dict[str, Any], settings: Settings, widest: int) -> str | None:
    """What no library takes. Its heads have up to `widest` features."""
    q, k, v = (operands[name] for name in "qkv")
    if not all(isinstance(n, int) and n for n in (*q.shape, *k.shape, *v.shape)):
        return "a size is symbolic or 0"
    if q.shape[-1] % 8 or q.shape[-1] > widest:
        return f"it needs a multiple of 8 features a head, up to {widest}, not {q.shape[-1]}"
    if v.shape[-1] != q.shape[-1]:
        return "it needs values as wide as the keys"
    if settings.dropout_rate:
        return "JAX gives it no dropout"
    if settings.mask_value is not None and settings.mask_value > _HIGHEST_FILL[q.dtype.name]:
        return f"a score of {settings.mask_value:g} may leave masked keys a weight"
    if not 0 < settings.scale < math.inf:
        return "it needs a positive scale"
    return None


def why_jax_refuses(library: Library, operands: dict[str, Any], settings: Settings) -> str | None:
    """JAX raises while it traces a call that its version, or the installed library, cannot run."""

    def both_passes(operands: Arrays) -> Arrays:
        return backward(library, *forward(library, operands, settings), settings)

    try:
        jax.make_jaxpr(both_passes)(operands)
    except Exception as error:
        return f"{REFUSED_BY_JAX}: {str(error).partition(chr(10))[0]}"
    return None


def forward(library: Library, operands: Arrays, settings: Settings) -> tuple[Array, Arrays]:
    """The output, and the operands with the kernel's output and the log of each row's divisor."""

    def run(operands: Arrays) -> Arrays:
        call, q = library(operands, settings), operands["q"]
        arrays, is_finite = _kernel_arguments(call, operands)
        masked = call.highest_masked_score(arrays)
        one_pass = functools.partial(_kernel_forward, call.kernel, needs_total=masked is not None)
        found = call.run(one_pass, arrays, ["y", "log_total"])
        y, log_total = found["y"][:, : q.shape[-3]], found["log_total"]
        if masked is not None:
            is_unclear = ~(log_total - masked > _NO_WEIGHT).swapaxes(1, 2)[..., None]
            is_unclear = _only(call.query_has_keys, is_unclear[:, : q.shape[-3]])
            y = jnp.where(is_unclear, jnp.nan, y)
            is_unclear = padded(is_unclear[..., 0], call.sizes[0]).swapaxes(1, 2)
            log_total = jnp.where(is_unclear, jnp.nan, log_total)
        if is_finite is not None:
            y = _only(call.query_has_keys, jnp.where(is_finite, y, jnp.nan))
        if settings.mask_value is not None and call.query_has_keys is not None:
            # A query that sees nothing has equal scores.
            y = jnp.where(call.query_has_keys, y, _mean_value(operands["v"], q.shape[-2]))
        return {"y": y.reshape(q.shape), "raw": found["y"], "log_total": log_total}

    found = on_auto_axes(run, operands, functools.partial(forward_shardings, operands["q"]))
    return found.pop("y"), operands | found


def forward_shardings(q: Array) -> dict[str, Any]:
    """Those of the output and of the saved values, on an explicit mesh."""
    sharding = jax.typeof(q).sharding
    *batch, _, heads, _ = sharding.spec
    rows = tuple(jax.tree.leaves(batch)) or None
    return {
        "y": sharding,
        "raw": sharding.update(spec=jax.P(rows, None, heads, None)),
        "log_total": sharding.update(spec=jax.P(rows, heads, None)),
    }


def backward(library: Library, g: Array, saved: Arrays, settings: Settings) -> Arrays:
    def run(saved: Arrays) -> Arrays:
        call, g = library(saved, settings), one_batch_axis(saved["g"])
        arrays, is_finite = _kernel_arguments(call, saved)
        if is_finite is not None:
            # A padded query may be NaN. It passes nothing back if its output was not used.
            is_poisoned = ~is_finite & jnp.any(g != 0, -1, keepdims=True)
            g = _only(call.query_has_keys, jnp.where(is_poisoned, jnp.nan, g))
        arrays |= {
            "g": padded(g, call.sizes[0]),
            "y": saved["raw"],
            "log_total": saved["log_total"],
        }
        grads = call.run(functools.partial(_kernel_backward, call.kernel), arrays, "qkv")
        for name in "qkv":
            is_real = call.query_has_keys if name == "q" else call.key_is_used
            grad = grads[name][:, : saved[name].shape[-3]]
            grads[name] = _only(is_real, grad).reshape(saved[name].shape)
        if settings.mask_value is not None and call.query_has_keys is not None:
            blind = jnp.where(call.query_has_keys, 0, widen(one_batch_axis(saved["g"])))
            _, to_values = jax.vjp(lambda v: _mean_value(v, g.shape[-2]), widen(saved["v"]))
            grads["v"] += to_values(jnp.sum(blind, 1, keepdims=True))[0].astype(g.dtype)
        return grads

    return on_auto_axes(
        run, {**saved, "g": g}, lambda: {name: jax.typeof(saved[name]).sharding for name in "qkv"}
    )


def _kernel_arguments(call: LibraryCall, operands: Arrays) -> tuple[Arrays, Array | None]:
    """The arrays for the kernel and, in a call with padding, which queries are finite."""
    q, k, v = (one_batch_axis(operands[name]) for name in "qkv")
    is_finite = None
    if call.query_has_keys is not None:
        is_finite = jnp.all(jnp.isfinite(q), -1, keepdims=True)
        q = _only(call.query_has_keys & is_finite, q)
        k, v = _only(call.key_is_used, k), _only(call.key_is_used, v)
    queries, keys = call.sizes
    arrays = {"q": padded(q, queries), "k": padded(k, keys), "v": padded(v, keys)}
    return arrays | call.masks, is_finite


def _kernel_forward(kernel: Callable[..., Array], arrays: Arrays, needs_total: bool) -> Arrays:
    """If JAX does not give `log_total`, it is 0, or an error if the caller `needs_total`."""
    y, _, leaves, places = _linearized(kernel, arrays)
    if places is None and needs_total:
        raise NotImplementedError("the divisor of the softmax is not among the saved values")
    if places is None:
        return {"y": y, "log_total": jnp.zeros_like(y[..., 0], jnp.float32).swapaxes(1, 2)}
    return {"y": y, "log_total": leaves[places[1]]}


def _kernel_backward(kernel: Callable[..., Array], arrays: Arrays) -> Arrays:
    arrays = dict(arrays)
    g, y, log_total = (arrays.pop(name) for name in ("g", "y", "log_total"))
    _, structure, leaves, places = _linearized(kernel, arrays)
    if places is not None:  # nothing then reads this second forward pass, so XLA drops it
        leaves[places[0]], leaves[places[1]] = y, log_total
    return dict(zip("qkv", jax.tree.unflatten(structure, leaves)(g), strict=True))


def _linearized(kernel: Callable[..., Array], arrays: Arrays) -> tuple[Array, Any, list[Any], Any]:
    """The output, the pullback's structure and leaves, and the places of `y` and `log_total`.

    JAX has no public backward function. If its pullback ever holds other values, the places are
    `None`, and the backward pass runs the forward one again: that costs time, never correctness.
    """
    masks = {name: x for name, x in arrays.items() if name not in ("q", "k", "v")}
    y, pullback = jax.vjp(functools.partial(kernel, **masks), *(arrays[name] for name in "qkv"))
    leaves, structure = jax.tree.flatten(pullback)
    outputs = [i for i, leaf in enumerate(leaves) if leaf is y]
    wanted = 3, y[..., 0].size, jnp.float32
    totals = [i for i, leaf in enumerate(leaves) if (leaf.ndim, leaf.size, leaf.dtype) == wanted]
    found = len(outputs) == len(totals) == 1
    return y, structure, leaves, (outputs[0], totals[0]) if found else None


def _mean_value(v: Array, heads: int) -> Array:
    """The mean over the keys, for each query head."""
    mean = jnp.mean(one_batch_axis(v), 1, keepdims=True)
    return jnp.repeat(mean, heads // v.shape[-2], -2)


def _only(is_real: Array | None, x: Array) -> Array:
    return x if is_real is None else jnp.where(is_real, x, jnp.zeros((), x.dtype))


def one_batch_axis(x: Array) -> Array:
    return x.reshape(-1, *x.shape[-3:])


def padded(x: Array, size: int, axis: int = 1, fill: Any = 0) -> Array:
    """`x`, lengthened to `size` along an axis."""
    padding = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding, constant_values=fill) if size > x.shape[axis] else x


def lengths(operands: Arrays) -> list[Array]:
    """The number of real queries and of real keys in each example."""
    batch = math.prod(operands["q"].shape[:-3])
    sizes = {"query_seq_lengths": operands["q"], "key_value_seq_lengths": operands["k"]}
    found = (
        jnp.clip(jnp.ravel(operands.get(name, x.shape[-3])).astype(jnp.int32), 0, x.shape[-3])
        for name, x in sizes.items()
    )
    return [jnp.broadcast_to(n, (batch,)) for n in found]


def given_mask(operands: Arrays) -> Array:
    """The `mask` as `(batch, heads, queries, keys)`, of which any may have size 1."""
    batch = operands["q"].shape[:-3]
    mask = jax.lax.broadcast_to_rank(jnp.asarray(operands.get("mask", True), bool), len(batch) + 3)
    if math.prod(mask.shape[:-3]) > 1:
        mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
    return one_batch_axis(mask)


def visible(operands: Arrays, settings: Settings) -> Array:
    """All that masks, as `(batch, heads, queries, keys)`. The first two may have size 1."""
    queries, keys = (operands[name].shape[-3] for name in "qk")
    mask = given_mask(operands)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, (1, 1, queries, keys), i) for i in (2, 3))
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], queries, keys))
    if LENGTHS & operands.keys():
        rows, columns = (n[:, None, None, None] for n in lengths(operands))
        mask &= (row < rows) & (column < columns)
    if "segment_ids" in operands:
        ids = operands["segment_ids"].reshape(-1, 1, queries)
        mask &= ids[..., None] == ids[..., None, :]
    distance = column - row - jnp.asarray(operands.get("query_offset", 0), jnp.int32)
    if "subtree_sizes" in operands:
        tree = Tree.of(operands["subtree_sizes"].reshape(-1, 1, queries), settings.behind)
        mask &= tree.mask(0, 0, queries)
    elif settings.behind is not None:
        mask &= distance >= -settings.behind
    if settings.ahead is not None:
        mask &= distance <= settings.ahead
    return mask


def in_use(mask: Array, key_heads: int) -> tuple[Array, Array]:
    """`query_has_keys` and `key_is_used` of a `LibraryCall`, from what `visible` returns."""
    has_keys, is_used = jnp.any(mask, 3, keepdims=True), jnp.any(mask, 2)
    if is_used.shape[1] > 1:
        is_used = jnp.any(is_used.reshape(len(mask), key_heads, -1, mask.shape[3]), 2)
    return has_keys.swapaxes(1, 2), is_used.swapaxes(1, 2)[..., None]
