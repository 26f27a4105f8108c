"""Attention through cuDNN: which calls it takes, and how they are masked and padded for it.

cuDNN leaves its results at padding unwritten, and is never given a length of 0 or a query that
sees nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels import library_attention as library
from ferrax.kernels.gpu import attention_blocks
from ferrax.kernels.gpu.attention_blocks import Blocks
from ferrax.kernels.gpu.partitioning import by_examples_and_heads
from ferrax.kernels.library_attention import LENGTHS, PACKING, one_batch_axis, padded
from ferrax.kernels.portable.attention import on_auto_axes
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules import Device
from ferrax.rules.arrays import widen

TILE = 128  # keys, in the backward pass on Hopper
# The mask of 8,192 tokens takes 192 MiB, and blocks need nearly as much. The sizes of a block are
# assumed, not measured: a smaller one would leave cores of an H100 idle.
BLOCKS = Blocks(longest_whole=8192, count=32, sizes=range(2048, 8192 + 1, TILE), most_sums=2**27)
_MOST_EXAMPLES = 2**16 - 1  # CUDA's limit on the second and third axis of a grid
_MASK_LOWERS_BY = {"bfloat16": 2.0**41, "float16": 2.0**15}  # JAX gives cuDNN a mask as a bias


def why_unsupported(device: Device, operands: dict[str, Any], settings: Settings) -> str | None:
    q = operands["q"]
    if device.compute_capability < (8, 0):
        return "it needs a GPU of the Ampere generation or newer"
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it needs float16 or bfloat16, not {q.dtype}"
    # JAX also lets wide heads through on Blackwell, where cuDNN's backward pass refuses them.
    widest = 256 if device.compute_capability[0] == 9 else 128
    if reason := library.why_unsupported(operands, settings, widest):
        return reason
    if math.prod(q.shape[:-3]) > _MOST_EXAMPLES:
        return f"it takes at most {_MOST_EXAMPLES} examples"
    if settings.softcap is not None:
        return "JAX gives it no soft cap"
    if "bias" in operands:
        return "it would round the bias, and has its gradient only for some shapes"
    return library.why_jax_refuses(_Cudnn, operands, settings)


def why_slower(operands: dict[str, Any], settings: Settings) -> str | None:
    queries, keys = operands["q"].shape[-3], operands["k"].shape[-3]
    if "query_offset" in operands and queries <= 16:
        return "a step of decoding is bound by reading its cache, which masking would copy"
    if settings.ahead and 8 * ((settings.behind or 0) + settings.ahead) < keys - 2048:
        return "it would compute all the scores outside a narrow two-sided window"
    return None


def _safe_length(length: int) -> int:
    """The next length that cuDNN's backward pass takes, and computes rightly.

    It refuses an odd one. On Hopper it gives the unused half of a last tile the score 0, and so
    NaN to a query whose own scores are all below -89 (pytorch/pytorch#196678).
    """
    length += length % 2
    return length + TILE // 2 if length % TILE == TILE // 2 else length


class _Cudnn(library.LibraryCall):
    def __init__(self, operands: Arrays, settings: Settings) -> None:
        queries, keys = (operands[name].shape[-3] for name in "qk")
        self.sizes, self.masks = (_safe_length(queries), _safe_length(keys)), {}
        self._settings = settings
        self._is_causal = settings.ahead == 0 and "query_offset" not in operands
        # The window that cuDNN knows lies behind a causal query, and needs a key for each query.
        behind = None if settings.behind is None or settings.behind >= queries else settings.behind
        has_enough_keys = queries <= keys and self.sizes[0] <= self.sizes[1]
        by_position = settings.behind is None and settings.ahead is None
        by_position |= self._is_causal and (behind is None or has_enough_keys)
        self._behind = None
        if "mask" in operands or bool(PACKING & operands.keys()) or not by_position:
            self._use_a_mask(operands)
        else:
            self._behind = behind
            self._use_lengths(operands)

    def _use_a_mask(self, operands: Arrays) -> None:
        mask = library.visible(operands, self._settings)
        self.query_has_keys, self.key_is_used = library.in_use(mask, operands["k"].shape[-2])
        # A blind query is shown every key. It is 0, and so is its cotangent, so it adds nothing.
        mask |= ~self.query_has_keys.swapaxes(1, 2)
        self.masks = {"mask": padded(padded(mask, self.sizes[1], 3, False), self.sizes[0], 2, True)}

    def _use_lengths(self, operands: Arrays) -> None:
        """Hide the padding at no cost in memory."""
        queries, keys = (operands[name].shape[-3] for name in "qk")
        rows, columns = library.lengths(operands)
        is_causal = self._is_causal
        if not LENGTHS & operands.keys() and not (is_causal and keys > queries):
            if keys < self.sizes[1] and not (is_causal and keys == queries):
                # Added queries are computed too, so that all of the results are written.
                rows = jnp.full_like(rows, self.sizes[0])
                self.masks = {"query_seq_lengths": rows, "key_value_seq_lengths": columns}
            return
        if self._behind is not None:
            rows = jnp.minimum(rows, columns + self._behind)
        rows = jnp.where(columns == 0, 0, rows)
        columns = jnp.where(rows == 0, 0, jnp.minimum(columns, rows) if is_causal else columns)
        self.query_has_keys, self.key_is_used = (
            jnp.arange(size)[None, :, None, None] < lengths[:, None, None, None]
            for size, lengths in ((queries, rows), (keys, columns))
        )
        lengths = {"query_seq_lengths": rows, "key_value_seq_lengths": columns}
        self.masks = {name: jnp.maximum(n, 1) for name, n in lengths.items()}

    def kernel(self, q: Array, k: Array, v: Array, **masks: Any) -> Array:
        return jax.nn.dot_product_attention(
            *(q, k, v),
            **masks,
            scale=self._settings.scale,
            is_causal=self._is_causal,
            local_window_size=None if self._behind is None else (self._behind, 0),
            implementation="cudnn",
        )

    def run(self, fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]) -> Arrays:
        return by_examples_and_heads(fn, arrays, results)

    def highest_masked_score(self, arrays: Arrays) -> Array | float | None:
        fill = self._settings.mask_value
        if "mask" not in arrays:
            return fill
        q, k = (jnp.linalg.norm(widen(arrays[name]), axis=-1).swapaxes(1, 2) for name in "qk")
        longest_key = jnp.repeat(k.max(-1, keepdims=True), q.shape[1] // k.shape[1], 1)
        lowered = self._settings.scale * q * longest_key - _MASK_LOWERS_BY[arrays["q"].dtype.name]
        return lowered if fill is None else jnp.maximum(lowered, fill)


class _Block(_Cudnn):
    """One block of a long row, whose examples and heads are divided among the devices already."""

    def __init__(self, operands: Arrays, settings: Settings) -> None:
        super().__init__(operands, settings)
        if self.query_has_keys is None:  # a query that is not finite is treated alike in each block
            self.query_has_keys = jnp.ones((1, self.sizes[0], 1, 1), bool)

    def run(self, fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]) -> Arrays:
        return fn(arrays)


def runs_in_blocks(operands: dict[str, Any], settings: Settings, blocks: Blocks = BLOCKS) -> bool:
    """Whether the row is long, and would need a mask of queries by keys that the caller has not."""
    queries, keys = (operands[name].shape[-3] for name in "qk")
    if queries != keys or keys <= blocks.longest_whole:
        return False
    if "query_offset" in operands or settings.mask_value is not None:
        return False
    if "mask" in operands and (1, 1, *operands["mask"].shape)[-2] != 1:
        return False
    is_two_sided = settings.ahead != 0 and (settings.behind, settings.ahead) != (None, None)
    return "mask" in operands or bool(PACKING & operands.keys()) or is_two_sided


def forward(operands: Arrays, settings: Settings, blocks: Blocks = BLOCKS) -> tuple[Array, Arrays]:
    if not runs_in_blocks(operands, settings, blocks):
        return library.forward(_Cudnn, operands, settings)

    def run(operands: Arrays) -> Arrays:
        one_pass = functools.partial(attention_blocks.forward, _Block, settings, blocks)
        found = by_examples_and_heads(one_pass, _for_blocks(operands), ["y", "log_total"])
        return found | {"y": found["y"].reshape(operands["q"].shape), "raw": found["y"]}

    found = on_auto_axes(run, operands, functools.partial(library.forward_shardings, operands["q"]))
    return found.pop("y"), operands | found


def backward(g: Array, saved: Arrays, settings: Settings, blocks: Blocks = BLOCKS) -> Arrays:
    if not runs_in_blocks(saved, settings, blocks):
        return library.backward(_Cudnn, g, saved, settings)

    def run(saved: Arrays) -> Arrays:
        arrays = {"g": one_batch_axis(saved["g"]), "y": saved["raw"]}
        arrays |= {"log_total": saved["log_total"], **_for_blocks(saved)}
        one_pass = functools.partial(attention_blocks.backward, _Block, settings, blocks)
        grads = by_examples_and_heads(one_pass, arrays, "qkv")
        return {name: grad.reshape(saved[name].shape) for name, grad in grads.items()}

    return on_auto_axes(
        run, {**saved, "g": g}, lambda: {name: jax.typeof(saved[name]).sharding for name in "qkv"}
    )


def _for_blocks(operands: Arrays) -> Arrays:
    """The operands with one batch axis. Whatever masks is left as small as it came."""
    arrays = {name: one_batch_axis(operands[name]) for name in "qkv"}
    batch, length = arrays["q"].shape[:2]
    if LENGTHS & operands.keys():
        arrays["query_seq_lengths"], arrays["key_value_seq_lengths"] = library.lengths(operands)
    arrays |= {name: x.reshape(batch, length) for name, x in operands.items() if name in PACKING}
    if "mask" in operands:
        mask = library.given_mask(operands)
        arrays["mask"] = jnp.broadcast_to(mask, (*mask.shape[:3], length))
    return arrays
