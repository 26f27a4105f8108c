"""The passes of attention: what they save, and how the operands are laid out for `tiles`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import packing, tile_attention, tiles
from ferrax.kernels.portable.numerics import times
from ferrax.kernels.portable.tile_attention import MASKS, STATISTICS, Settings, seeds
from ferrax.kernels.portable.tiles import Arrays, Budget, Plan
from ferrax.rules.arrays import is_sharded, widen
from ferrax.rules.tangents import unsplit

# For an accelerator, where each further band costs a dozen kernel launches.
BUDGET = Budget(
    whole=2**24, tile=2**27, rows=256, most_rows=1024, bands=4, kept=512, saves_statistics=True
)
_MOST_KEPT = 2**24  # weights, or 64 MiB


def keeps_weights(operands: Arrays, settings: Settings, budget: Budget) -> bool:
    """Whether the forward pass saves the weights, in place of computing them again."""
    q, keys = operands["q"], operands["k"].shape[-3]
    scores = math.prod(q.shape[:-1]) * keys
    if not isinstance(scores, int) or is_sharded(jax.typeof(q)) or "query_offset" in operands:
        return False
    skips = settings.behind is not None or settings.ahead is not None
    most = min(budget.kept, budget.rows) if skips else budget.kept
    return keys <= most and scores <= _MOST_KEPT


def _has_statistics(operands: Arrays) -> bool:
    """A row without keys has no peak, and an explicit mesh would need their shardings."""
    return operands["k"].shape[-3] != 0 and not is_sharded(jax.typeof(operands["q"]))


def is_masked(operands: Arrays, settings: Settings) -> bool:
    by_position = settings.behind is not None or settings.ahead is not None
    return by_position or any(name in operands for name in (*MASKS, "bias", "segment_ids"))


def forward(operands: Arrays, settings: Settings, budget: Budget = BUDGET) -> tuple[Array, Arrays]:
    """The output, and the operands with whatever else is saved."""
    keep = keeps_weights(operands, settings, budget)  # here, where an explicit mesh still shows
    saves = ["weights", "total"] if keep else []
    if budget.saves_statistics and not keep and _has_statistics(operands):
        saves = list(STATISTICS)

    def run(operands: Arrays) -> Arrays:
        q, v, arrays = operands["q"], operands["v"], _arranged(operands, settings)
        plan = Plan() if keep else _plan(arrays, settings, operands, budget)
        found = _in_tiles(
            lambda xs: tile_attention.forward(settings, plan, xs, saves), plan, arrays
        )
        return {**found, "y": found["y"].astype(q.dtype).reshape(*q.shape[:-1], v.shape[-1])}

    found = on_auto_axes(run, operands, lambda: {"y": jax.typeof(operands["q"]).sharding})
    y = found.pop("y")
    return y, operands | found | ({"output": y} if "peak" in saves else {})


def backward(g: Array, operands: Arrays, settings: Settings, budget: Budget = BUDGET) -> Arrays:
    names = [name for name in ("q", "k", "v", "bias") if name in operands]

    def run(operands: Arrays) -> Arrays:
        arrays = _arranged(operands, settings)
        arrays["y"] = operands["y"].reshape(*arrays["q"].shape[:-1], g.shape[-1])
        saved: Arrays = {
            name: operands[name] for name in ("weights", *STATISTICS) if name in operands
        }
        plan = Plan() if "weights" in saved else _plan(arrays, settings, operands, budget)
        if "peak" in saved:
            # Over a row, the sum of the weights times their gradients is that of g times y.
            along = jnp.sum(times(widen(operands["y"]), widen(operands["output"])), -1)
            saved["mean"] = along.swapaxes(-1, -2).reshape(saved["total"].shape)
        if plan.bands and "peak" in saved:  # or XLA keeps the forward pass's scores and masks
            late = {
                name: arrays[name]
                for name in ("q", "y", "row_seed", "row_segment", "column_end")
                if name in arrays
            }
            arrays |= jax.lax.optimization_barrier(late)
        grads = _in_tiles(
            lambda xs: tile_attention.backward(settings, plan, xs), plan, arrays | saved
        )
        return {name: grads[name].reshape(operands[name].shape) for name in names}

    return on_auto_axes(
        run, {**operands, "y": g}, lambda: {n: jax.typeof(operands[n]).sharding for n in names}
    )


def _in_tiles(run: Callable[[Arrays], Arrays], plan: Plan, arrays: Arrays) -> Arrays:
    """When it differentiates a scan or a checkpoint, JAX moves what all heads or all layers share
    out of their loop. That would be the masks of all tiles at once."""
    return unsplit(run, arrays) if plan.is_long or plan.widths else run(arrays)


def on_auto_axes(
    run: Callable[[Arrays], Arrays], operands: Arrays, shardings: Callable[[], Mapping[str, Any]]
) -> Arrays:
    """On an explicit mesh, leave the inside to the compiler and give the results `shardings()`."""
    if not is_sharded(jax.typeof(operands["q"])):
        return run(operands)
    return jax.sharding.auto_axes(run, out_sharding=shardings())(operands)


def _plan(arrays: Arrays, settings: Settings, operands: Arrays, budget: Budget) -> Plan:
    # With an offset that is only known at run time, any tile may need any key.
    # Dropout would tell apart the masked keys that have a weight.
    needs_all = "query_offset" in operands or (
        settings.mask_value is not None and settings.dropout_rate
    )
    reach = (None, None) if needs_all else (settings.behind, settings.ahead)
    mesh = jax.typeof(operands["q"]).sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    is_tree = "subtree_sizes" in operands
    is_packed = (is_tree or "segment_ids" in operands) and settings.mask_value is None
    return tiles.plan(arrays["q"], arrays["k"], *reach, budget, devices, is_packed, is_tree)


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
    if "segment_ids" in operands:
        ids = operands["segment_ids"][..., None, :]
        scores |= {"row_segment": ids[..., None], "column_segment": ids[..., None, :]}
        scores["column"] = columns
    if "subtree_sizes" in operands:
        tree = packing.Tree.of(operands["subtree_sizes"][..., None, None, :], settings.behind)
        scores["column_end"] = tree.ends
        if tree.depths is not None:
            scores |= {"row_depth": tree.depths.swapaxes(-1, -2), "column_depth": tree.depths}
    if settings.dropout_rate:
        shape = (length,) if settings.broadcast_dropout else (*batch, heads, length)
        scores["row_seed"], scores["column_seed"] = seeds(operands["dropout_rng"], shape, keys)
    return {
        "q": q.reshape(*batch, length, *grouped, features),
        "k": k,
        "v": operands["v"],
        **{name: as_scores(x) for name, x in scores.items()},
    }
