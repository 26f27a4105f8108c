"""The forward and backward passes of attention. `tiles` names the axes and runs the loops."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.gpu.sums import peak_and_sum
from ferrax.kernels.portable import tiles
from ferrax.kernels.portable.softmax import exp_below, shift, softmax_grad
from ferrax.kernels.portable.tiles import Arrays, Budget, Plan
from ferrax.rules.arrays import is_sharded, vary_with, widen
from ferrax.rules.selection import on_cpu, on_platform

# For an accelerator. Compiled for an H100, computing the weights again moves a third more bytes, and
# each further band costs a dozen kernel launches.
BUDGET = Budget(
    whole=2**24, tile=2**27, rows=256, most_rows=1024, bands=4, kept=512, most_kept=2**27
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static options of one call. A query sees `behind` keys back and `ahead` forward."""

    scale: float
    behind: int | None
    ahead: int | None
    dropout_rate: float
    broadcast_dropout: bool
    precision: jax.lax.PrecisionLike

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


def keeps_weights(operands: Arrays, settings: Settings, budget: Budget) -> bool:
    """Whether the forward pass saves the weights, in place of computing them again."""
    q, keys = operands["q"], operands["k"].shape[-3]
    scores = math.prod(q.shape[:-1]) * keys
    if not isinstance(scores, int) or is_sharded(jax.typeof(q)) or "query_offset" in operands:
        return False
    skips = settings.behind is not None or settings.ahead is not None
    most = min(budget.kept, budget.rows) if skips else budget.kept
    return keys <= most and scores <= budget.most_kept


def is_masked(operands: Arrays, settings: Settings) -> bool:
    by_position = settings.behind is not None or settings.ahead is not None
    return by_position or any(name in operands for name in (*_MASKS, "bias"))


def forward(
    operands: Arrays, settings: Settings, budget: Budget = BUDGET, *, guarded: bool = True
) -> tuple[Array, Arrays]:
    """The output, and the operands with whatever else is saved.

    With `guarded=False`, a masked value that is not finite may reach the output.
    """
    keep = keeps_weights(operands, settings, budget)  # here, where an explicit mesh still shows

    def run(operands: Arrays) -> Arrays:
        q, v, arrays = operands["q"], operands["v"], _arranged(operands, settings)
        plan = Plan() if keep else _plan(arrays, settings, operands, budget)
        found = _forward(settings, plan, arrays, keep, guarded)
        return {**found, "y": found["y"].astype(q.dtype).reshape(*q.shape[:-1], v.shape[-1])}

    found = on_auto_axes(run, operands, lambda: {"y": jax.typeof(operands["q"]).sharding})
    return found.pop("y"), operands | found


def backward(g: Array, operands: Arrays, settings: Settings, budget: Budget = BUDGET) -> Arrays:
    names = [name for name in ("q", "k", "v", "bias") if name in operands]

    def run(operands: Arrays) -> Arrays:
        arrays = _arranged(operands, settings)
        arrays["y"] = operands["y"].reshape(*arrays["q"].shape[:-1], g.shape[-1])
        saved = {name: operands[name] for name in ("weights", "total") if name in operands}
        plan = Plan() if saved else _plan(arrays, settings, operands, budget)
        if plan.bands and not budget.splits_heads:  # or XLA keeps the forward pass's scores
            arrays["q"], arrays["y"] = jax.lax.optimization_barrier((arrays["q"], arrays["y"]))
        grads = _backward(settings, plan, arrays | saved)
        return {name: grads[name].reshape(operands[name].shape) for name in names}

    return on_auto_axes(
        run, {**operands, "y": g}, lambda: {n: jax.typeof(operands[n]).sharding for n in names}
    )


def on_auto_axes(
    run: Callable[[Arrays], Arrays], operands: Arrays, shardings: Callable[[], Mapping[str, Any]]
) -> Arrays:
    """On an explicit mesh, leave the inside to the compiler and give the results `shardings()`."""
    if not is_sharded(jax.typeof(operands["q"])):
        return run(operands)
    return jax.sharding.auto_axes(run, out_sharding=shardings())(operands)


def _plan(arrays: Arrays, settings: Settings, operands: Arrays, budget: Budget) -> Plan:
    # With an offset that is only known at run time, any tile may need any key.
    reach = (None, None) if "query_offset" in operands else (settings.behind, settings.ahead)
    return tiles.plan(arrays["q"], arrays["k"], *reach, budget)


def _arranged(operands: Arrays, settings: Settings) -> Arrays:
    """The operands in the layouts of `tiles`. Whatever masks is left as small as it came."""
    q, k = operands["q"], operands["k"]
    *batch, length, heads, features = q.shape
    keys, key_heads = k.shape[-3:-1]
    grouped = (key_heads, heads // key_heads)

    def as_scores(x: Array) -> Array:
        x = jax.lax.broadcast_to_rank(x, q.ndim)
        split = (1, 1) if x.shape[-3] == 1 else grouped
        return x.reshape(*x.shape[:-3], *split, *x.shape[-2:])

    scores: Arrays = {name: operands[name] for name in ("bias", "mask") if name in operands}
    rows, columns = jnp.arange(length)[:, None], jnp.arange(keys)[None, :]
    if settings.behind is not None or settings.ahead is not None:
        offset = jnp.asarray(operands.get("query_offset", 0), rows.dtype)
        scores |= {"row": rows + offset, "column": columns}
    for name, index in {"query_seq_lengths": rows, "key_value_seq_lengths": columns}.items():
        if name in operands:
            lengths = operands[name].reshape(*batch, 1, 1, 1)
            scores[name] = jax.lax.broadcast_to_rank(index, q.ndim) < lengths
    if settings.dropout_rate:
        shape = (length,) if settings.broadcast_dropout else (*batch, heads, length)
        scores["row_seed"], scores["column_seed"] = seeds(operands["dropout_rng"], shape, keys)
    return {
        "q": q.reshape(*batch, length, *grouped, features),
        "k": k,
        "v": operands["v"],
        **{name: as_scores(x) for name, x in scores.items()},
    }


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


_MASKS = ("mask", "query_seq_lengths", "key_value_seq_lengths")


def _weights(settings: Settings, tile: Arrays) -> tuple[Array, Array]:
    """The softmax of a tile, exactly 0 where it is masked, and each row's sum before division."""
    q, k = tile["q"], tile["k"]
    if q.dtype.itemsize < 4:  # scaling the queries is cheaper, but would round them again
        scores = settings.over_features(q, k) * settings.scale
    else:
        scores = settings.over_features(q * settings.scale, k)
    visible = [tile[name].astype(bool) for name in _MASKS if name in tile]
    if "bias" in tile:
        scores = scores + widen(tile["bias"])
        visible.append(tile["bias"] != -jnp.inf)
    if settings.behind is not None:
        visible.append(tile["column"] >= tile["row"] - settings.behind)
    if settings.ahead is not None:
        visible.append(tile["column"] <= tile["row"] + settings.ahead)
    seen = functools.reduce(jnp.logical_and, visible) if visible else True
    scores = jnp.where(seen, scores, -jnp.inf)
    if is_sharded(jax.typeof(scores)):
        e, total = _exponentials(scores)
    else:
        e, total = on_platform("cuda", _exponentials_in_one_pass, _exponentials, scores)
    # Not maximum(total, 1), whose slope is halved where a lone key makes the two equal.
    return jnp.where(seen, e * (1 / jnp.where(total == 0, 1, total)), 0), total


def _exponentials(scores: Array) -> tuple[Array, Array]:
    e = jnp.exp(shift(scores, -1))
    return e, jnp.sum(e, -1, keepdims=True)


@jax.custom_jvp
def _exponentials_in_one_pass(scores: Array) -> tuple[Array, Array]:
    peak, total = peak_and_sum(scores, True)
    return exp_below(scores, peak[..., None]), total[..., None]


_exponentials_in_one_pass.defjvp(functools.partial(jax.jvp, _exponentials))


def _scores_gradient(dp: Array, p: Array, masked: bool) -> Array:
    """`softmax_grad`, with all its sums in one pass over the tile."""
    products = jnp.where(p == 0, 0, p * dp) if masked else p * dp
    top = p > 2 / 3
    total, others, weight = (
        jnp.sum(v, -1, keepdims=True)
        for v in (products, jnp.where(top, 0, products), jnp.where(top, 0, p))
    )
    # At a weight near 1, dp - total would cancel. A row's gradient sums to 0.
    ds = jnp.where(top, total * weight - others, p * (dp - total))
    return jnp.where(p == 0, 0, ds) if masked else ds


def _dropped(settings: Settings, tile: Arrays, x: Array) -> Array:
    if not settings.dropout_rate:
        return x
    keep = kept(tile["row_seed"], tile["column_seed"], settings.dropout_rate)
    return jnp.where(keep, x * (1 / (1 - settings.dropout_rate)), 0)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _is_masked(arrays: Arrays) -> bool:
    return any(name in arrays for name in (*_MASKS, "bias", "row"))


def _quarantined(arrays: Arrays) -> Arrays:
    """A matrix product cannot skip a masked value, and 0 * NaN is NaN. So a value that is not
    finite becomes 0, and its key becomes NaN: that reaches only the queries that see it."""
    if not _is_masked(arrays):
        return arrays
    v = arrays["v"]
    poison = jnp.sum(jax.lax.stop_gradient(v - v), -1, keepdims=True)
    return {**arrays, "k": arrays["k"] + poison, "v": _finite(v)}


def _zeros(shape: tuple[int, ...], dtype: Any, arrays: Arrays) -> Array:
    return vary_with(jnp.zeros(shape, dtype), [jax.typeof(x) for x in arrays.values()])


def _forward(settings: Settings, plan: Plan, arrays: Arrays, keep: bool, guarded: bool) -> Arrays:
    def zeros(arrays: Arrays) -> Arrays:
        q, v = arrays["q"], arrays["v"]
        return {"y": _zeros((*q.shape[:-1], v.shape[-1]), q.dtype, arrays)}

    def attend(tile: Arrays) -> Arrays:
        p, total = _weights(settings, tile)
        y = settings.over_keys(_dropped(settings, tile, p), tile["v"]).astype(tile["q"].dtype)
        return {"y": y, "weights": p, "total": total} if keep else {"y": y}

    rows = tiles.over_queries(attend, plan, zeros)
    stage = (lambda heads: rows(_quarantined(heads))) if guarded else rows
    return tiles.over_heads(stage, plan, zeros)(arrays)


def _backward(settings: Settings, plan: Plan, arrays: Arrays) -> Arrays:
    """The gradients by operand. `arrays["y"]` holds that of the output."""

    def zeros(arrays: Arrays) -> Arrays:
        dtype = jnp.promote_types(arrays["q"].dtype, jnp.float32)
        names = [name for name in ("q", "k", "v", "bias") if name in arrays]
        return {name: _zeros(arrays[name].shape, dtype, arrays) for name in names}

    def gradients(tile: Arrays) -> Arrays:
        g = tile["y"]
        p, total = (tile["weights"], tile["total"]) if "total" in tile else _weights(settings, tile)
        # A padded query may be NaN. It passes nothing back if its output was not used.
        unused = jnp.all(g == 0, -1, keepdims=True)
        p = jnp.where(jnp.isnan(total) & unused, 0, p)
        g = jnp.where(total == 0, 0, g)

        dp = _dropped(settings, tile, settings.over_features(g, tile["v"]))
        masked = _is_masked(tile)
        ds = on_cpu(
            lambda: softmax_grad(dp, p, -1, where=p != 0 if masked else None),
            lambda: _scores_gradient(dp, p, masked),
        )
        scaled = ds * settings.scale
        grads = {
            "q": settings.over_keys(scaled, _finite(tile["k"])),
            "k": settings.over_queries(scaled, _finite(tile["q"])),
            "v": settings.over_queries(_dropped(settings, tile, p), g),
        }
        if "bias" in tile:
            shared = [axis for axis, size in enumerate(tile["bias"].shape) if size == 1]
            # A bias that is the same for every key changes nothing. The sum would be rounding.
            along_keys = tile["bias"].shape[-1] != 1
            grads["bias"] = jnp.sum(ds if along_keys else 0 * ds, shared, keepdims=True)
        return grads

    rows = tiles.over_queries(gradients, plan, zeros)
    return tiles.over_heads(lambda heads: rows(_quarantined(heads)), plan, zeros)(arrays)
