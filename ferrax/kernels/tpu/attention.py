"""Attention through JAX's splash kernel: which calls it takes, and how they are laid out for it.

The kernel skips the blocks that a causal mask or a window hides, and masks all else by segment
ids. So padding gets an id that no query has.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels import library_attention as library
from ferrax.kernels.library_attention import LENGTHS, padded
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules.arrays import widen

# These three are not measured. Blocks of 512 are MaxText's default, and JAX's own of 128 leave the
# matrix units idle. Below two blocks there is little to skip, and padding may double the work.
BLOCK = 512
_SHORTEST = 2 * BLOCK
_LONGEST = 2**17  # the table of blocks is built on the host, and kept in the small scalar memory

_LANES = 128  # the kernel takes only multiples of this as the size of a block
_MASKED_SCORE = -0.7 * float(jnp.finfo(jnp.float32).max)


def why_unsupported(operands: dict[str, Any], settings: Settings) -> str | None:
    q, k = operands["q"], operands["k"]
    if q.dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {q.dtype}"
    if reason := library.why_unsupported(operands, settings, widest=256):
        return reason
    if max(q.shape[-3], k.shape[-3]) > _LONGEST:
        return f"it takes at most {_LONGEST} tokens"
    if "bias" in operands or "query_offset" in operands:
        return "it takes no bias and no query_offset"
    if "mask" in operands and math.prod(operands["mask"].shape[-3:-1]) > 1:
        return "it takes a mask only with one entry a key, the same for all heads"
    if "subtree_sizes" in operands:
        return "its segment ids cannot describe a tree"
    if "segment_ids" in operands and operands["segment_ids"].dtype.itemsize > 4:
        return "it needs segment ids of at most 32 bits"
    if settings.behind is not None and q.shape[-3] > k.shape[-3]:
        return "a window needs a key for each query"
    return library.why_jax_refuses(_library(q), operands, settings)


def why_slower(operands: dict[str, Any]) -> str | None:
    shortest = min(operands[name].shape[-3] for name in "qk")
    return f"it is for at least {_SHORTEST} queries and keys" if shortest < _SHORTEST else None


def forward(operands: Arrays, settings: Settings) -> tuple[Array, Arrays]:
    return library.forward(_library(operands["q"]), operands, settings)


def backward(g: Array, saved: Arrays, settings: Settings) -> Arrays:
    return library.backward(_library(saved["q"]), g, saved, settings)


def _library(q: Any) -> library.Library:
    """The queries' sharding is read here, as the passes run with every mesh axis automatic."""
    like = q if isinstance(q, jax.core.ShapedArray) else jax.typeof(q)
    return functools.partial(_Splash, like.sharding)


def _rounded_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _unused_id(ids: Array) -> Array:
    """Of n + 1 numbers, n ids leave one free. One below the least might wrap around to another."""
    is_taken = jnp.zeros(len(ids) + 1, bool).at[ids].set(True, mode="drop")
    return jnp.argmin(is_taken).astype(ids.dtype)


class _Splash(library.LibraryCall):
    def __init__(self, sharding: Any, operands: Arrays, settings: Settings) -> None:
        queries, keys = (operands[name].shape[-3] for name in "qk")
        self._sharding, self._settings = sharding, settings
        self._block = min(BLOCK, _rounded_up(min(queries, keys), _LANES))
        self.sizes = _rounded_up(queries, self._block), _rounded_up(keys, self._block)
        is_padded = bool({"mask", *LENGTHS} & operands.keys())
        if is_padded or (settings.ahead is not None and keys > queries):
            # XLA fuses this mask into its two reductions, so it takes no memory.
            mask = library.visible(operands, settings)
            self.query_has_keys, self.key_is_used = library.in_use(mask, operands["k"].shape[-2])
        sees_added_keys = keys < self.sizes[1] and not (settings.ahead == 0 and queries <= keys)
        needs_ids = is_padded or sees_added_keys or "segment_ids" in operands
        self.masks = self._segment_ids(operands) if needs_ids else {}

    def _segment_ids(self, operands: Arrays) -> Arrays:
        *batch, queries, _, _ = operands["q"].shape
        given = jnp.asarray(operands.get("segment_ids", 0)).astype(jnp.int32)
        query_ids, key_ids = (
            jnp.broadcast_to(given, (*batch, n)).reshape(-1, n)
            for n in (queries, operands["k"].shape[-3])
        )
        unused = jax.vmap(_unused_id)(query_ids)[:, None] if "segment_ids" in operands else 1
        if self.key_is_used is not None:
            key_ids = jnp.where(self.key_is_used[..., 0, 0], key_ids, unused)

        def filled(ids: Array, size: int) -> Array:
            return jnp.where(jnp.arange(size)[None] < ids.shape[1], padded(ids, size), unused)

        query_ids, key_ids = map(filled, (query_ids, key_ids), self.sizes)
        return {"query_ids": query_ids, "key_ids": key_ids}

    def kernel(self, q: Array, k: Array, v: Array, **masks: Array) -> Array:
        """For arrays of `(batch, heads, length, features)`, and queries that are already scaled."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        # A window is capped, as the kernel adds it to 32-bit positions.
        reach = (self._settings.behind, self._settings.ahead)
        window: Any = tuple(None if n is None else min(n, max(self.sizes)) for n in reach)
        is_full = window == (None, None)
        mask = splash.FullMask(self.sizes) if is_full else splash.LocalMask(self.sizes, window, 0)
        blocks: list[Any] = [self._block] * 8  # for the queries and the keys of each pass
        attend = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=splash.BlockSizes(*blocks),
            mask_value=_MASKED_SCORE,
            attn_logits_soft_cap=self._settings.softcap,
        )
        ids = splash.SegmentIds(masks["query_ids"], masks["key_ids"]) if masks else None
        return jax.vmap(attend)(q, k, v, ids)

    def run(self, fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]) -> Arrays:
        def scaled(arrays: Arrays) -> Arrays:
            """The kernel has no scale, so it goes into the queries, and into their gradient."""
            if (q := arrays.get("q")) is None:
                return arrays
            return arrays | {"q": (widen(q) * self._settings.scale).astype(q.dtype)}

        def swapped(arrays: Arrays) -> Arrays:
            return {name: x.swapaxes(1, 2) if x.ndim == 4 else x for name, x in arrays.items()}

        def on_one_device(arrays: Arrays) -> Arrays:
            # Mosaic refuses a higher precision for bfloat16, and splash fails with 64-bit indices.
            with jax.default_matmul_precision(None), jax.enable_x64(False):
                return fn(arrays)

        arrays = swapped(scaled(arrays))
        return scaled(swapped(_divided(on_one_device, arrays, self._sharding)))

    def highest_masked_score(self, arrays: Arrays) -> float:
        return max(_MASKED_SCORE, self._settings.mask_value or -math.inf)


def _divided(fn: Callable[[Arrays], Arrays], arrays: Arrays, sharding: Any) -> Arrays:
    """`fn` on each device's examples and heads, which are the first two axes of its arrays.

    An explicit mesh axis divides what it divides in the queries' `sharding`. What an automatic one
    divides is not known while tracing, so it takes the examples if it can, and else the heads.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    axes = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if not axes:
        return fn(arrays)
    left, parts = list(arrays["k"].shape[:2]), (list[str](), list[str]())
    for axis in axes:
        order = (1, 0) if axis in jax.tree.leaves(sharding.spec[-2]) else (0, 1)
        if (i := next((i for i in order if left[i] % mesh.shape[axis] == 0), None)) is not None:
            left[i] //= mesh.shape[axis]
            parts[i].append(axis)
    examples, heads = (tuple(part) or None for part in parts)
    by_heads = jax.P(examples, heads)
    specs = {name: by_heads if x.ndim > 2 else jax.P(examples) for name, x in arrays.items()}
    return jax.shard_map(
        fn, mesh=mesh, axis_names=set(axes), in_specs=(specs,), out_specs=by_heads, check_vma=False
    )(arrays)
