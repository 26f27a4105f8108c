"""The arithmetic of attention on arrays in the layouts of `tiles`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import accurate, tiles
from ferrax.kernels.portable.numerics import exponent, power_of_two, with_tangents_of
from ferrax.kernels.portable.softcap import cap_slope, capped
from ferrax.kernels.portable.softmax import exp_below, masked, peak, peak_and_sum, shift
from ferrax.kernels.portable.tiles import Arrays, Plan, Stage
from ferrax.rules.arrays import accumulator, vary_with, widen
from ferrax.rules.selection import on_platform


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static options of one call. A query sees `behind` keys back and `ahead` forward.

    Attributes:
        mask_value: The score of a key that is not seen, if it is not -inf.
        as_written: The call stands for a user's own products and softmax. As in those, a masked NaN
            among the values spreads, a bias masks nothing, and scores that overflow give NaN.
        assume_finite: The forward pass does not keep a masked value that is not finite out of the
            output.
        softcap: The bound on the scaled products, before the bias and the masks.
    """

    scale: float
    behind: int | None
    ahead: int | None
    dropout_rate: float
    broadcast_dropout: bool
    precision: jax.lax.PrecisionLike
    mask_value: float | None = None
    as_written: bool = False
    assume_finite: bool = False
    softcap: float | None = None

    def _dot(self, a: Array, b: Array, left: int, right: int) -> Array:
        """Matrix products over the axis `left` of a and `right` of b, with operands in the dtype
        of b. `jnp.einsum` would swap the operands, and then transpose the scores."""
        heads = tuple(range(a.ndim - 2))
        return jax.lax.dot_general(
            a.astype(b.dtype),
            b,
            (((a.ndim + left,), (b.ndim + right,)), (heads, heads)),
            precision=self.precision,
            preferred_element_type=jnp.promote_types(b.dtype, jnp.float32),
        )

    def over_features(self, rows: Array, columns: Array) -> Array:
        product = self._dot(_ungrouped(rows), columns, -1, -1)
        return product.reshape(*rows.shape[:-1], columns.shape[-2])

    def over_keys(self, scores: Array, columns: Array) -> Array:
        product = self._dot(_ungrouped(scores), columns, -1, -2)
        return product.reshape(*scores.shape[:-1], columns.shape[-1])

    def over_queries(self, scores: Array, rows: Array) -> Array:
        return self._dot(_ungrouped(scores), _ungrouped(rows), -2, -2)


def _ungrouped(x: Array) -> Array:
    """The query heads that share a key head, as one head with more queries."""
    return jax.lax.collapse(x, x.ndim - 3, x.ndim - 1)


def seeds(rng: Array, rows: tuple[int, ...], columns: int) -> tuple[Array, Array]:
    """A random word for each query and for each key, shaped to broadcast over the scores."""
    if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key):
        rng = jax.random.key_data(rng)
    key = jax.random.wrap_key_data(rng[:2], impl="threefry2x32")
    words = jax.random.bits(key, (columns + math.prod(rows),), jnp.uint32)
    across = jax.lax.broadcast_to_rank(words[:columns], len(rows) + 1)
    return words[columns:].reshape(*rows, 1), across


def kept(row_seed: Array, column_seed: Array, rate: float) -> Array:
    """Which weights survive dropout. A hash of the two words gives any tile its part of the mask,
    again in the backward pass, for a few integer operations a weight."""
    bits = row_seed + column_seed
    for multiplier, distance in ((0x85EBCA6B, 16), (0xC2B2AE35, 13)):  # MurmurHash3's finalizer
        bits = (bits ^ (bits >> distance)) * jnp.uint32(multiplier)
    return bits >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))


_MOST_UNSCALED = 2**12  # keys, whose mean weight is then 4 times float16's least normal number
STATISTICS = ("peak", "total", "top")
MASKS = ("mask", "query_seq_lengths", "key_value_seq_lengths")


def _seen(settings: Settings, tile: Arrays) -> Array | bool:
    """Where the queries of a tile see its keys."""
    visible = [tile[name].astype(bool) for name in MASKS if name in tile]
    if "bias" in tile and settings.mask_value is None and not settings.as_written:
        visible.append(tile["bias"] != -jnp.inf)
    if "row_segment" in tile:
        visible.append(tile["row_segment"] == tile["column_segment"])
    if "column_end" in tile:
        visible.append(tile["row"] < tile["column_end"])
    if settings.behind is not None:
        row, column = (tile.get(f"{name}_depth", tile[name]) for name in ("row", "column"))
        visible.append(column >= row - settings.behind)
    if settings.ahead is not None:
        visible.append(tile["column"] <= tile["row"] + settings.ahead)
    return functools.reduce(jnp.logical_and, visible) if visible else True


def _scales_queries(settings: Settings, q: Array) -> bool:
    """Scaling the queries is cheaper, but would round them again in half precision, or overflow."""
    return q.dtype.itemsize >= 4 and abs(settings.scale) <= 1


def _products(settings: Settings, tile: Arrays) -> Array:
    """scale * q @ k^T."""
    if _scales_queries(settings, tile["q"]):
        return settings.over_features(tile["q"] * settings.scale, tile["k"])
    return settings.over_features(tile["q"], tile["k"]) * settings.scale


def _scores(settings: Settings, tile: Arrays, seen: Array | bool) -> Array:
    scores = _products(settings, tile)
    if settings.softcap is not None:
        scores = capped(scores, settings.softcap)
    if "bias" in tile:
        if settings.softcap is not None or not _scales_queries(settings, tile["q"]):
            # XLA would fuse the last multiplication and the bias into one rounding for some readers
            # only. A huge score could then be far above its own peak.
            scores = jnp.where(jnp.isnan(scores), jnp.nan, scores)
        scores = scores + widen(tile["bias"])
    return jnp.where(seen, scores, -jnp.inf if settings.mask_value is None else settings.mask_value)


def _columns(scores: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)


def _statistics(scores: Array) -> Arrays:
    """Each row's `peak`, its `total` of exp(score - peak), and the column `top` of the peak."""

    def in_passes(scores: Array) -> tuple[Array, ...]:
        largest = peak(scores, -1)
        total = jnp.sum(exp_below(scores, largest), -1)
        return largest[..., 0], total, jnp.argmax(scores, -1).astype(jnp.int32)

    in_one_pass = with_tangents_of(in_passes, lambda x: peak_and_sum(x, True, _columns(x)))
    found = on_platform("cuda", in_one_pass, in_passes, scores)
    return {name: x[..., None] for name, x in zip(STATISTICS, found, strict=True)}


def _softmax(settings: Settings, tile: Arrays, skipped: int, with_peak: bool = False) -> Arrays:
    """The `weights` of a tile, and each row's `total` before the division. What the forward pass
    saved of them is in the tile.

    Without a `mask_value`, a masked weight is exactly 0. With one, the `skipped` keys outside the
    tile have that score too, and `outside` is their weight together.
    """
    if "weights" in tile:
        return tile
    seen = _seen(settings, tile)
    fill: Any = settings.mask_value
    scores = _scores(settings, tile, seen)
    found: Arrays = {name: tile[name] for name in ("peak", "total") if name in tile}
    is_saved = bool(found)
    if with_peak:
        found = _statistics(scores)
    elif not is_saved and (skipped or settings.as_written):
        found = {"peak": peak(scores, -1)}
    if skipped and not is_saved:
        own, found["peak"] = found["peak"], jnp.maximum(found["peak"], fill)
        if with_peak:
            found["total"] *= exp_below(own, found["peak"])
    e = exp_below(scores, found["peak"]) if found else accurate.exp(shift(scores, -1))
    total = found["total"] if "total" in found else jnp.sum(e, -1, keepdims=True)
    outside = skipped * exp_below(jnp.asarray(fill, e.dtype), found["peak"]) if skipped else 0
    if not is_saved:
        total = total + outside if skipped else total
        if settings.as_written:
            has_keys = fill is not None or seen is True or jnp.any(seen, -1, keepdims=True)
            is_lost = jnp.isinf(found["peak"]) | (total == 0)
            total = jnp.where(is_lost & has_keys, jnp.nan, total)
    # Not maximum(total, 1), whose slope is halved where a lone key makes the two equal.
    share = 1 / jnp.where(total == 0, 1, total)
    weights = jnp.where(seen, e * share, 0) if fill is None else e * share
    return {**found, "weights": weights, "total": total, "outside": outside * share}


def _scores_gradient(settings: Settings, dp: Array, p: Array, tile: Arrays, dtype: Any) -> Array:
    """`softmax_grad` in one pass, given the `mean` of `dp` under `p` and each row's `top`."""
    is_top, is_zero = _columns(p) == tile["top"], p == 0
    has_fill = None  # whether masked keys have a weight, which then leaves the textbook form
    if settings.mask_value is not None:
        has_fill = exp_below(jnp.asarray(settings.mask_value, p.dtype), tile["peak"]) > 0
        is_top, is_zero = is_top & ~has_fill, is_zero | jnp.logical_not(_seen(settings, tile))
    ds = jnp.where(is_top | is_zero, 0, p * (dp - tile["mean"]))
    ds = jax.lax.optimization_barrier(ds.astype(dtype))  # or XLA also stores it in float32
    # At a weight near 1, dp - mean would cancel. A row sums to 0, so the others give that entry.
    entry = -jnp.sum(widen(ds), -1, keepdims=True).astype(dtype)
    if not all(isinstance(n, int) for n in ds.shape):  # put_along_axis takes no symbolic size
        return jnp.where(is_top, entry, ds)
    if has_fill is not None:
        entry = jnp.where(has_fill, jnp.take_along_axis(ds, tile["top"], -1), entry)
    return jnp.put_along_axis(ds, tile["top"], entry, -1, inplace=False)


def _balanced_gradient(
    dp: Array, p: Array, total: Array, outside: Any = 0, outside_dp: Any = 0
) -> Array:
    """`softmax_grad` where keys outside the tile have the weight `outside` together.

    Rounding the mean leaves a row with a sum that is not 0, which a common part of the keys would
    magnify. That sum is taken from the entry with nearly all the weight, or else from all.
    """
    mean = jnp.sum(p * dp, -1, keepdims=True) + outside * outside_dp
    top, has_no_top = jnp.floor(1.5 * p), jnp.floor(1.5 * (1 / total)) == 0
    others = p * (dp - mean) * (1 - top)
    excess = jnp.sum(others, -1, keepdims=True) + outside * (outside_dp - mean)
    return others - (top + has_no_top.astype(p.dtype) * p) * excess


def _dropped(settings: Settings, tile: Arrays, x: Array) -> Array:
    if not settings.dropout_rate:
        return x
    keep = kept(tile["row_seed"], tile["column_seed"], settings.dropout_rate)
    return jnp.where(keep, x * (1 / (1 - settings.dropout_rate)), 0)


def _may_underflow(x: Array, keys: Any) -> bool:
    return x.dtype == jnp.float16 and not (isinstance(keys, int) and keys <= _MOST_UNSCALED)


def _gradient_scale(settings: Settings, g: Array, v: Array) -> Array:
    """For each key head, a power of 2 that keeps the scores' gradients clear of float16's limits.

    They are as small as the weights, and at most twice the largest product of `g` and `v`.
    """

    def longest(x: Array) -> Array:
        squares = jnp.square(widen(_finite(jax.lax.stop_gradient(x))))
        return jnp.sqrt(squares.sum(-1, keepdims=True).max(-2, keepdims=True, initial=0))

    bound = longest(_ungrouped(g)) * longest(v)
    bound *= 2 * max(abs(settings.scale), 1) / (1 - settings.dropout_rate)
    return power_of_two(jnp.maximum(15 - exponent(bound), 0), bound.dtype)[..., None]


def _weighted(
    product: Callable[[Array, Array], Array],
    weights: Array,
    x: Array,
    tile: Arrays,
    settings: Settings,
    whole: Arrays,
) -> Array:
    """`product(weights, x)` after dropout.

    The weights of a long row would be subnormal in float16, so they are multiplied by a power of 2
    for the product, which sums in float32.
    """
    weights = _dropped(settings, tile, weights)
    if not _may_underflow(x, whole["k"].shape[-3]):
        return product(weights, x)
    scale = 2.0 ** math.floor(15 + math.log2(1 - settings.dropout_rate))
    return product(weights * scale, x) / scale


def _in_row(plan: Plan, tile: Arrays, top: Array) -> Array:
    """A column of the tile as one of the row, which is what a saved `top` is. The keys of a packed
    tile depend on the whole batch, which `vmap` may divide otherwise for the backward pass."""
    return tile["column"].ravel().astype(jnp.int32)[top] if plan.widths else top


def _in_tile(plan: Plan, tile: Arrays, top: Array, keys: int) -> Array:
    if not plan.widths:
        return top
    columns = tile["column"].ravel()
    return jnp.zeros_like(columns, jnp.int32, keys).at[columns].set(_columns(columns))[top]


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _is_masked(arrays: Arrays) -> bool:
    return any(name in arrays for name in (*MASKS, "bias", "row", "row_segment"))


def _quarantined(settings: Settings, arrays: Arrays) -> Arrays:
    """A matrix product cannot skip a masked value, and 0 * NaN is NaN. So a value that is not
    finite becomes 0, and its key becomes NaN: that reaches only the queries that see it."""
    if not _is_masked(arrays) or settings.as_written or settings.mask_value is not None:
        return arrays
    v = arrays["v"]
    poison = jnp.sum(jax.lax.stop_gradient(v - v), -1, keepdims=True)
    return {**arrays, "k": arrays["k"] + poison, "v": _finite(v)}


def _with_skipped_keys(settings: Settings, plan: Plan, stage: Stage) -> Stage:
    """`stage`, given the `value_mean` over all keys, if its tiles skip some that have a weight.

    Those all have the score `mask_value`, so the mean of their values stands for them.
    """

    def run(heads: Arrays) -> Arrays:
        keys = heads["v"].shape[-2]
        if settings.mask_value is None or all(band.width == keys for band in plan.bands):
            return stage(heads)
        found = stage({**heads, "value_mean": jnp.sum(widen(heads["v"]) / keys, -2, keepdims=True)})
        if "value_mean" in found:  # which is then a gradient
            found["v"] += found.pop("value_mean") / keys
        return found

    return run


def _skipped(tile: Arrays, keys: int) -> tuple[int, Any]:
    """How many keys with a weight lie outside a tile, and the mean of their values."""
    count = keys - tile["v"].shape[-2] if "value_mean" in tile else 0
    if not count:
        return 0, None
    within = jnp.sum(widen(tile["v"]) / keys, -2, keepdims=True)
    return count, jnp.expand_dims((tile["value_mean"] - within) * (keys / count), -2)


def _zeros(shape: tuple[int, ...], dtype: Any, arrays: Arrays) -> Array:
    return vary_with(jnp.zeros(shape, dtype), [jax.typeof(x) for x in arrays.values()])


def forward(settings: Settings, plan: Plan, arrays: Arrays, saves: Sequence[str]) -> Arrays:
    """The output `y`, and those of `weights` and the statistics that `saves` names."""

    def zeros(arrays: Arrays) -> Arrays:
        q, v = arrays["q"], arrays["v"]
        dtypes = {name: jnp.int32 if name == "top" else accumulator(q.dtype) for name in saves}
        rows = {name: _zeros((*q.shape[:-1], 1), dtype, arrays) for name, dtype in dtypes.items()}
        return {"y": _zeros((*q.shape[:-1], v.shape[-1]), q.dtype, arrays), **rows}

    def attend(tile: Arrays) -> Arrays:
        skipped, their_value = _skipped(tile, arrays["k"].shape[-3])
        found = _softmax(settings, tile, skipped, "peak" in saves)
        y = _weighted(settings.over_keys, found["weights"], tile["v"], tile, settings, arrays)
        if "top" in saves:
            found["top"] = _in_row(plan, tile, found["top"])
        if skipped:
            y += found["outside"] * their_value
        return {"y": y.astype(tile["q"].dtype), **{name: found[name] for name in saves}}

    rows = _with_skipped_keys(settings, plan, tiles.over_queries(attend, plan, zeros))
    stage = rows if settings.assume_finite else lambda heads: rows(_quarantined(settings, heads))
    return tiles.over_heads(stage, plan, zeros)(arrays)


def backward(settings: Settings, plan: Plan, arrays: Arrays) -> Arrays:
    """The gradients by operand. `arrays["y"]` holds that of the output."""

    def zeros(written_once: Sequence[str], arrays: Arrays) -> Arrays:
        narrow, wide = arrays["q"].dtype, accumulator(arrays["q"].dtype)
        return {
            name: _zeros(arrays[name].shape, narrow if name in written_once else wide, arrays)
            for name in ("q", "k", "v", "bias", "value_mean")
            if name in arrays
        }

    def gradients(tile: Arrays) -> Arrays:
        g, keys = tile["y"], arrays["k"].shape[-3]
        skipped, their_value = _skipped(tile, keys)
        found = _softmax(settings, tile, skipped)
        p, total = found["weights"], found["total"]
        # A padded query may be NaN. It passes nothing back if its output was not used.
        unused = jnp.all(g == 0, -1, keepdims=True)
        p = jnp.where(jnp.isnan(total) & unused, 0, p)
        g = jnp.where(total == 0, 0, g)

        dp = _dropped(settings, tile, settings.over_features(g, tile["v"]))
        outside = jnp.where(jnp.isnan(total) & unused, 0, found["outside"]) if skipped else 0
        early, late = settings.scale, 1.0
        is_scaled = _may_underflow(g, keys) and not skipped  # whose values it could not bound
        unit = _gradient_scale(settings, g, tile["v"]) if is_scaled else None
        dp = dp if unit is None else dp * unit
        if "mean" in tile:
            mean = tile["mean"] if unit is None else tile["mean"] * unit
            tile = {**tile, "mean": mean, "top": _in_tile(plan, tile, tile["top"], keys)}
            stays_wide = "bias" in tile or settings.softcap is not None  # to be rounded only once
            ds = _scores_gradient(settings, dp, p, tile, p.dtype if stays_wide else g.dtype)
            early, late = 1.0, settings.scale  # scaling ds would be one more pass over the tile
        elif settings.mask_value is None:
            has_weight = p != 0 if _is_masked(tile) else None
            ds = masked(_balanced_gradient(masked(dp, has_weight, 0), p, total), has_weight, 0)
        else:
            their_dp = jnp.sum(widen(g) * their_value, -1, keepdims=True) if skipped else 0
            ds = _balanced_gradient(dp, p, total, outside, their_dp)
            ds = jnp.where(_seen(settings, tile), ds, 0)
        of_products = ds
        if settings.softcap is not None:
            # Where the weights were saved, this costs a product. Saving slopes would double them.
            of_products = ds * cap_slope(_products(settings, tile), settings.softcap)
        grads = {
            "q": settings.over_keys(of_products * early, _finite(tile["k"])) * late,
            "k": settings.over_queries(of_products * early, _finite(tile["q"])) * late,
            "v": _weighted(settings.over_queries, p, g, tile, settings, arrays),
        }
        if unit is not None:
            ds = ds / unit if "bias" in tile else ds
            grads |= {"q": grads["q"] / unit, "k": grads["k"] / unit[..., 0]}
        if skipped:
            each = jnp.sum(outside * widen(g), (-3, -2))[..., None, :] / skipped
            grads |= {"v": grads["v"] - each, "value_mean": each * keys}
        elif "value_mean" in tile:
            grads["value_mean"] = jnp.zeros_like(tile["value_mean"])
        if "bias" in tile:
            shared = [axis for axis, size in enumerate(tile["bias"].shape) if size == 1]
            # A bias that is the same for every key changes nothing. The sum would be rounding.
            along_keys = tile["bias"].shape[-1] != 1 or settings.mask_value is not None
            grads["bias"] = jnp.sum(ds if along_keys else 0 * ds, shared, keepdims=True)
        return grads

    rows = tiles.over_queries(gradients, plan, functools.partial(zeros, ["q"]))
    rows = _with_skipped_keys(settings, plan, rows)
    all_heads = functools.partial(zeros, ["q", "k", "v"])
    return tiles.over_heads(lambda xs: rows(_quarantined(settings, xs)), plan, all_heads)(arrays)
