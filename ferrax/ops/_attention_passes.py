"""The kernels of attention, as passes and implementations that take the op's own arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.cpu import attention as cpu
from ferrax.kernels.gpu import attention as gpu
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.tpu import attention as tpu
from ferrax.rules import Implementation
from ferrax.rules.contexts import in_rewritten_code
from ferrax.rules.signatures import supply

Window = int | tuple[int, int] | None


def sides(window: Any) -> tuple[Any, ...]:
    return window if isinstance(window, tuple) else (window, window)


def _settings(
    q: Any,
    scale: float | None,
    is_causal: bool,
    local_window_size: Window,
    dropout_rate: float,
    broadcast_dropout: bool,
    precision: Any,
    mask_value: float | None,
    softcap: float | None,
    assume_finite: bool,
) -> Settings:
    # No sequence reaches the cap, and a position plus the cap still fits an int32.
    behind, ahead = (None if n is None else min(int(n), 2**30) for n in sides(local_window_size))
    return Settings(
        scale=q.shape[-1] ** -0.5 if scale is None else float(scale),
        behind=behind,
        ahead=0 if is_causal else ahead,
        dropout_rate=float(dropout_rate),
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        mask_value=None if mask_value is None else float(mask_value),
        assume_finite=bool(assume_finite),
        as_written=in_rewritten_code.value,
        softcap=None if softcap is None else float(softcap),
    )


DISCRETE = (
    "mask",
    "query_seq_lengths",
    "key_value_seq_lengths",
    "segment_ids",
    "subtree_sizes",
    "query_offset",
    "dropout_rng",
)


def _as_dtype(x: Any, dtype: Any) -> Any:
    """An array in another dtype. An implementation is chosen by the types of the arrays alone."""
    return (
        x.update(dtype=jnp.dtype(dtype)) if isinstance(x, jax.core.ShapedArray) else x.astype(dtype)
    )


def _on_operands(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a kernel function of `operands` and `settings` as one of the op's own arguments."""

    def run(**arguments: Any) -> Any:
        names = ("q", "k", "v", "bias", *DISCRETE)
        operands = {name: arguments[name] for name in names if arguments[name] is not None}
        if (dtype := arguments["dtype"]) is not None:
            operands |= {name: _as_dtype(operands[name], dtype) for name in "qkv"}
        return supply(
            fn, arguments | {"operands": operands, "settings": supply(_settings, arguments)}
        )

    return run


def passes(forward: Callable[..., Any], backward: Callable[..., Any]) -> dict[str, Any]:
    """Builds `forward=` and `backward=` for `rule` or `Implementation` from a kernel's passes."""

    def back(g: Array, saved: dict[str, Array], **options: Any) -> dict[str, Array]:
        return backward(g, saved, supply(_settings, {**options, "q": saved["q"]}))

    return {"forward": _on_operands(forward), "backward": back}


def _two_branches(length: int, shared: int) -> np.ndarray:
    index, middle = np.arange(length), (shared + length) // 2
    return np.where((shared <= index) & (index < middle), middle, length) - index


def _small_call(tile: int, operands: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """A call of about two tiles that takes a library down the same path, for its self-test.

    It keeps the dtype, the size of a head, the grouping of heads, each way of masking, and whether
    a length fills its last tile, fills half of it, is even or is odd.
    """

    def last_tile(length: int) -> int:
        return {0: tile, tile // 2: tile // 2}.get(length % tile, tile * 3 // 4 + length % 2)

    queries, heads, features = operands["q"].shape[-3:]
    keys, key_heads = operands["k"].shape[-3:-1]
    key_heads, group = min(key_heads, 2), min(heads // key_heads, 2)
    queries, keys = (
        tile * (1 + (n > other)) + last_tile(n) for n, other in ((queries, keys), (keys, queries))
    )
    shapes = {"q": (2, queries, key_heads * group), **dict.fromkeys("kv", (2, keys, key_heads))}
    sample: dict[str, Any] = {
        name: jax.ShapeDtypeStruct((*shape, features), operands["q"].dtype)
        for name, shape in shapes.items()
    }
    masks = {
        "query_seq_lengths": [queries, queries // 3],
        "key_value_seq_lengths": [keys // 2 + 1, keys],
        "segment_ids": np.arange(queries) // np.array([[queries // 3], [queries - 9]]),
        "subtree_sizes": np.stack([_two_branches(queries, n) for n in (queries // 3, 9)]),
        "query_offset": 5,
    }
    if "mask" in operands:
        axes = (1, 1, 1, *operands["mask"].shape)
        given = (math.prod(axes[:-3]), *axes[-3:])
        full = (2, key_heads * group, queries, keys)
        shape = [n if size > 1 else 1 for n, size in zip(full, given, strict=True)]
        masks["mask"] = np.random.default_rng(0).random(shape) < 0.75
    sample |= {name: mask for name, mask in masks.items() if name in operands}
    if settings.behind is not None:
        sample["local_window_size"] = (tile // 3, tile // 5 if settings.ahead else 0)
    if settings.softcap is not None:
        sample["softcap"] = 1.0  # random scores are near 1, and would hardly feel a model's own cap
    return sample | {"is_causal": settings.ahead == 0, "mask_value": settings.mask_value}


def _small_cudnn_call(operands: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """For a call in blocks, the shortest such row, with hidden, masked and whole blocks."""
    sample = _small_call(gpu.TILE, operands, settings)
    if not gpu.runs_in_blocks(operands, settings):
        return sample
    length = gpu.BLOCKS.longest_whole + 1
    index = np.arange(length)[None]
    heads, features = sample["q"].shape[2:]
    for name, count in zip("qkv", (heads // sample["k"].shape[2], 1, 1), strict=True):
        sample[name] = jax.ShapeDtypeStruct((1, length, count, features), sample[name].dtype)
    masks = {
        "query_seq_lengths": [length - 9],
        "key_value_seq_lengths": [length - 5],
        "segment_ids": index // (length * 2 // 3),
        "subtree_sizes": _two_branches(length, length // 3)[None],
        "mask": ((index < length // 2) | (index % 4 != 0))[None, None],
    }
    return sample | {name: mask for name, mask in masks.items() if name in operands}


_CUDNN = Implementation(
    "cudnn",
    platform="cuda",
    **passes(gpu.forward, gpu.backward),
    why_unsupported=_on_operands(gpu.why_unsupported),
    why_slower=_on_operands(gpu.why_slower),
    self_test=_on_operands(_small_cudnn_call),
    samples=[
        {**dict.fromkeys("qkv", (1, 256, 2, 64)), "is_causal": True},
        {"q": (2, 200, 4, 64), "k": (2, 136, 2, 64), "v": (2, 136, 2, 64)},
        {
            **dict.fromkeys("qkv", (1, 96, 2, 64)),
            **{"subtree_sizes": [_two_branches(96, 20)], "is_causal": True},
        },
        {**dict.fromkeys("qkv", (1, 65, 2, 64)), "mask": np.tri(65, k=-1, dtype=bool)},
        {
            **dict.fromkeys("qkv", (1, 64, 2, 64)),
            **{"mask": np.tri(64, k=-2, dtype=bool), "mask_value": -6e4},
        },
        {
            **dict.fromkeys("qkv", (2, 128, 2, 64)),
            **{"query_seq_lengths": [128, 77], "key_value_seq_lengths": [100, 128]},
        },
    ],
)
_SPLASH = Implementation(
    "splash",
    platform="tpu",
    **passes(tpu.forward, tpu.backward),
    why_unsupported=_on_operands(tpu.why_unsupported),
    why_slower=_on_operands(tpu.why_slower),
    self_test=_on_operands(functools.partial(_small_call, tpu.BLOCK)),
    samples=[
        {**dict.fromkeys("qkv", (1, 256, 2, 64)), "is_causal": True},
        {
            **{"q": (1, 200, 4, 64), "k": (1, 200, 2, 64), "v": (1, 200, 2, 64)},
            **{"segment_ids": [np.arange(200) // 75], "local_window_size": (50, 0)},
        },
        {
            **{"q": (2, 100, 1, 128), "k": (2, 136, 1, 128), "v": (2, 136, 1, 128)},
            **{"query_seq_lengths": [100, 77], "key_value_seq_lengths": [90, 136]},
        },
        {**dict.fromkeys("qkv", (1, 128, 1, 64)), "is_causal": True, "softcap": 1.5},
    ],
)
_CPU = Implementation(
    "cpu",
    platform="cpu",
    **passes(cpu.forward, cpu.backward),
    why_unsupported=cpu.why_unsupported,
    plain_jax=True,
)
IMPLEMENTATIONS = (_CUDNN, _SPLASH, _CPU)
