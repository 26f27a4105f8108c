"""Attention on one CPU, in tiles that fit its cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import attention as portable
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays, Budget

# 2^18 scores are 1 MiB. The sizes come from the attention rows of `benchmarks/layers.py`.
BUDGET = Budget(
    whole=2**18,
    tile=2**18,
    rows=128,
    most_rows=256,
    bands=4,
    splits_heads=True,
    kept=512,
    packed_rows=64,  # on chats, 32 was no faster and 128 took a tenth longer
)
# A step of decoding does not loop over the heads, as each turn would copy its part of the cache.
_DECODING = dataclasses.replace(portable.BUDGET, rows=BUDGET.rows, saves_statistics=False)
_MOST_BEAMS = 32


def why_unsupported(q: Any) -> str | None:
    return "a loop over a sharded batch would gather it" if q.sharding.mesh.auto_axes else None


def forward(operands: Arrays, settings: Settings) -> tuple[Array, Arrays]:
    def guarded() -> tuple[Array, Arrays]:
        return portable.forward(operands, settings, BUDGET)

    if not _is_decoding(operands, settings):
        return guarded()
    # With so few queries, the pass that keeps a masked NaN out of the products would dominate.
    # Such a NaN shows in the output, so a finite output needed no such pass.
    hopeful = dataclasses.replace(settings, assume_finite=True)
    y, saved = portable.forward(operands, hopeful, _DECODING)
    if settings.assume_finite:
        return y, saved
    return jax.lax.cond(jnp.all(jnp.isfinite(y)), lambda: y, lambda: guarded()[0]), saved


def _is_decoding(operands: Arrays, settings: Settings) -> bool:
    (queries, heads, _), (keys, key_heads, _) = (operands[name].shape[-3:] for name in "qk")
    if not all(isinstance(n, int) for n in (queries, heads, keys, key_heads)):
        return False
    if settings.assume_finite:
        return queries <= _MOST_BEAMS
    few = 0 < queries * heads // key_heads <= 16 and keys >= 64
    masked = portable.is_masked(operands, settings)
    return few and masked and not portable.keeps_weights(operands, settings, BUDGET)


def backward(g: Array, saved: Arrays, settings: Settings) -> Arrays:
    return portable.backward(g, saved, settings, BUDGET)
