"""Attention through cuDNN: which calls it takes, and the padding and masking around it.

cuDNN masks with a large negative number, multiplies masked values by 0, and leaves the results at
padding unwritten. So it is never given a query that sees nothing, a length of 0 or a padded NaN,
and what it returns at padding is never read.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.gpu import cudnn
from ferrax.kernels.gpu.cudnn import Arrays, Kernel
from ferrax.kernels.portable.attention import on_auto_axes
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.rules import Device
from ferrax.rules.arrays import widen

_MOST_EXAMPLES = 2**16 - 1  # CUDA's limit on the second and third axis of a grid
# cuDNN cannot give masked keys a weight. It takes a `mask_value` only so low that a query would
# have to be out of all range to leave them one, and such a query gets NaN.
_HIGHEST_FILL = {"bfloat16": -5e8, "float16": -3e4}
_MASK_LOWERS_BY = {"bfloat16": 2.0**41, "float16": 2.0**15}  # JAX gives cuDNN a mask as a bias
_NO_WEIGHT = 128  # exp(-104) is 0 in float32, and the rest is for a sum over 2^32 keys


def why_unsupported(device: Device, operands: dict[str, Any], settings: Settings) -> str | None:
    q, k, v = (operands[name] for name in "qkv")
    widest = 256 if device.compute_capability >= (9, 0) else 128
    if device.compute_capability < (8, 0):
        return "it needs a GPU of the Ampere generation or newer"
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it needs float16 or bfloat16, not {q.dtype}"
    if not all(isinstance(n, int) and n for n in (*q.shape, *k.shape, *v.shape)):
        return "a size is symbolic or 0"
    if q.shape[-1] % 8 or q.shape[-1] > widest:
        return f"it needs a multiple of 8 features a head, up to {widest}, not {q.shape[-1]}"
    if v.shape[-1] != q.shape[-1]:
        return "it needs values as wide as the keys"
    if math.prod(q.shape[:-3]) > _MOST_EXAMPLES:
        return f"it takes at most {_MOST_EXAMPLES} examples"
    if settings.dropout_rate:
        return "JAX gives it no dropout"
    if "bias" in operands:
        return "it would round the bias, and has its gradient only for some shapes"
    if settings.mask_value is not None and settings.mask_value > _HIGHEST_FILL[q.dtype.name]:
        return f"a score of {settings.mask_value:g} may leave masked keys a weight"
    if not 0 < settings.scale < math.inf:
        return "it needs a positive scale"
    return _why_jax_refuses(operands, settings)


def _why_jax_refuses(operands: dict[str, Any], settings: Settings) -> str | None:
    """JAX raises while it traces a call that its version, or the installed cuDNN, cannot run."""

    def both_passes(operands: Arrays) -> Arrays:
        return backward(*forward(operands, settings), settings)

    try:
        jax.make_jaxpr(both_passes)(operands)
    except Exception as error:
        return f"JAX says: {str(error).partition(chr(10))[0]}"
    return None


def why_slower(operands: dict[str, Any], settings: Settings) -> str | None:
    queries, keys = operands["q"].shape[-3], operands["k"].shape[-3]
    if "query_offset" in operands and queries <= 16:
        return "a step of decoding is bound by reading its cache, which masking would copy"
    if settings.ahead and 8 * ((settings.behind or 0) + settings.ahead) < keys - 2048:
        return "it would compute all the scores outside a narrow two-sided window"
    return None


class _Prepared(NamedTuple):
    """A call in the form that cuDNN takes.

    Attributes:
        options: The static arguments of the kernel.
        seeing: The queries that see a key, `(batch, queries, heads, 1)`. It is `None` if all do,
            and so are the next two if the call masks nothing but by position.
        finite: The queries that hold no NaN or infinity.
        seen: The keys that some query sees, `(batch, keys, key_heads, 1)`.
    """

    arrays: Arrays
    options: dict[str, Any]
    seeing: Array | None = None
    finite: Array | None = None
    seen: Array | None = None


def forward(
    operands: Arrays, settings: Settings, kernel: Kernel = cudnn.attention
) -> tuple[Array, Arrays]:
    """The output, and the operands with the kernel's two results."""

    def run(operands: Arrays) -> Arrays:
        q, call = operands["q"], _prepare(operands, settings)
        masked = _highest_masked_score(call.arrays, settings)
        needs_total = masked is not None
        found = cudnn.forward(functools.partial(kernel, **call.options), call.arrays, needs_total)
        y = found["y"][:, : q.shape[-3]]
        if masked is not None:
            is_clear = found["log_total"] - masked > _NO_WEIGHT
            found["log_total"] = jnp.where(is_clear, found["log_total"], jnp.nan)
            y = jnp.where(is_clear.swapaxes(1, 2)[:, : q.shape[-3], :, None], y, jnp.nan)
        if call.finite is not None:
            y = _only(call.seeing, jnp.where(call.finite, y, jnp.nan))
        if settings.mask_value is not None and call.seeing is not None:
            # A query that sees nothing has equal scores.
            y = jnp.where(call.seeing, y, _mean_value(operands["v"], q.shape[-2]))
        return {"y": y.reshape(q.shape), "raw": found["y"], "log_total": found["log_total"]}

    found = on_auto_axes(run, operands, functools.partial(_forward_shardings, operands["q"]))
    return found.pop("y"), operands | found


def _highest_masked_score(arrays: Arrays, settings: Settings) -> Array | float | None:
    """A bound on a masked key's score, in the program or in cuDNN, for each head and query."""
    if "mask" not in arrays:
        return settings.mask_value
    q, k = (jnp.linalg.norm(widen(arrays[name]), axis=-1).swapaxes(1, 2) for name in "qk")
    longest_key = jnp.repeat(k.max(-1, keepdims=True), q.shape[1] // k.shape[1], 1)
    lowered = settings.scale * q * longest_key - _MASK_LOWERS_BY[arrays["q"].dtype.name]
    return lowered if settings.mask_value is None else jnp.maximum(lowered, settings.mask_value)


def _forward_shardings(q: Array) -> dict[str, Any]:
    sharding = jax.typeof(q).sharding
    *batch, _, heads, _ = sharding.spec
    rows = tuple(jax.tree.leaves(batch)) or None
    return {
        "y": sharding,
        "raw": sharding.update(spec=jax.P(rows, None, heads, None)),
        "log_total": sharding.update(spec=jax.P(rows, heads, None)),
    }


def backward(
    g: Array, saved: Arrays, settings: Settings, kernel: Kernel = cudnn.attention
) -> Arrays:
    def run(saved: Arrays) -> Arrays:
        call, g = _prepare(saved, settings), _one_batch_axis(saved["g"])
        if call.finite is not None:
            # A padded query may be NaN. It passes nothing back if its output was not used.
            poisoned = ~call.finite & jnp.any(g != 0, -1, keepdims=True)
            g = _only(call.seeing, jnp.where(poisoned, jnp.nan, g))
        results = {"g": _even(g), "y": saved["raw"], "log_total": saved["log_total"]}
        grads = cudnn.backward(functools.partial(kernel, **call.options), call.arrays | results)
        for name, real in {"q": call.seeing, "k": call.seen, "v": call.seen}.items():
            grad = grads[name][:, : saved[name].shape[-3]]
            grads[name] = _only(real, grad).reshape(saved[name].shape)
        if settings.mask_value is not None and call.seeing is not None:
            blind = jnp.where(call.seeing, 0, widen(_one_batch_axis(saved["g"])))
            _, to_values = jax.vjp(lambda v: _mean_value(v, g.shape[-2]), widen(saved["v"]))
            grads["v"] += to_values(jnp.sum(blind, 1, keepdims=True))[0].astype(g.dtype)
        return grads

    return on_auto_axes(
        run, {**saved, "g": g}, lambda: {name: jax.typeof(saved[name]).sharding for name in "qkv"}
    )


def _mean_value(v: Array, heads: int) -> Array:
    """The mean over the keys, for each query head."""
    mean = jnp.mean(_one_batch_axis(v), 1, keepdims=True)
    return jnp.repeat(mean, heads // v.shape[-2], -2)


def _one_batch_axis(x: Array) -> Array:
    return x.reshape(-1, *x.shape[-3:])


def _only(real: Array | None, x: Array) -> Array:
    return x if real is None else jnp.where(real, x, 0)


def _even(x: Array, axes: tuple[int, ...] = (1,), fill: Any = 0) -> Array:
    """cuDNN's backward pass refuses an odd length."""
    padding = [(0, x.shape[axis] % 2 * (axis in axes)) for axis in range(x.ndim)]
    return jnp.pad(x, padding, constant_values=fill) if any(map(any, padding)) else x


def _prepare(operands: Arrays, settings: Settings) -> _Prepared:
    q, k, v = (_one_batch_axis(operands[name]) for name in "qkv")
    queries, keys = q.shape[1], k.shape[1]
    causal = settings.ahead == 0 and "query_offset" not in operands
    # The window that cuDNN knows lies behind a causal query, and needs a key for each query.
    behind = settings.behind if settings.behind is not None and settings.behind < queries else None
    by_position = settings.behind is None and settings.ahead is None
    by_position |= causal and (behind is None or queries <= keys)
    options: dict[str, Any] = {"scale": settings.scale, "is_causal": causal}
    if "mask" in operands or "segment_ids" in operands or not by_position:
        masks, seeing, seen = _as_mask(operands, settings)
    else:
        masks, seeing, seen = _as_lengths(operands, causal, behind)
        options["local_window_size"] = None if behind is None else (behind, 0)
    finite = None
    if seeing is not None:
        finite = jnp.all(jnp.isfinite(q), -1, keepdims=True)
        q, k, v = _only(seeing & finite, q), _only(seen, k), _only(seen, v)
    arrays = {"q": _even(q), "k": _even(k), "v": _even(v), **masks}
    return _Prepared(arrays, options, seeing, finite, seen)


def _lengths(operands: Arrays) -> list[Array]:
    """The number of real queries and of real keys in each example."""
    batch = math.prod(operands["q"].shape[:-3])
    sizes = {"query_seq_lengths": operands["q"], "key_value_seq_lengths": operands["k"]}
    sizes = {name: x.shape[-3] for name, x in sizes.items()}  # type: ignore[misc]
    return [
        jnp.broadcast_to(
            jnp.clip(jnp.ravel(operands.get(name, size)).astype(jnp.int32), 0, size), (batch,)
        )
        for name, size in sizes.items()
    ]


def _as_lengths(operands: Arrays, causal: bool, behind: int | None) -> tuple[Arrays, Any, Any]:
    """What hides the padding at no cost in memory, with `seeing` and `seen` of `_Prepared`."""
    queries, keys = (operands[name].shape[-3] for name in "qk")
    rows, columns = _lengths(operands)
    given = not {"query_seq_lengths", "key_value_seq_lengths"}.isdisjoint(operands)
    if not given and not (causal and keys > queries):
        if keys % 2 == 0 or (causal and keys == queries):  # no real query sees an added key
            return {}, None, None
        # The added query is computed too, so that all of the results are written.
        return (
            {"query_seq_lengths": rows + queries % 2, "key_value_seq_lengths": columns},
            None,
            None,
        )
    rows = jnp.where(
        columns == 0, 0, rows if behind is None else jnp.minimum(rows, columns + behind)
    )
    columns = jnp.where(rows == 0, 0, jnp.minimum(columns, rows) if causal else columns)
    seeing, seen = (
        jnp.arange(size)[None, :, None, None] < lengths[:, None, None, None]
        for size, lengths in ((queries, rows), (keys, columns))
    )
    lengths = {"query_seq_lengths": rows, "key_value_seq_lengths": columns}
    return {name: jnp.maximum(n, 1) for name, n in lengths.items()}, seeing, seen


def _as_mask(operands: Arrays, settings: Settings) -> tuple[Arrays, Array, Array]:
    """All that masks as one array of scores, with `seeing` and `seen` of `_Prepared`."""
    *batch, queries, heads, _ = operands["q"].shape
    keys, key_heads = operands["k"].shape[-3:-1]
    mask = jax.lax.broadcast_to_rank(jnp.asarray(operands.get("mask", True), bool), len(batch) + 3)
    if math.prod(mask.shape[:-3]) > 1:
        mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
    mask = _one_batch_axis(mask)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, (1, 1, queries, keys), i) for i in (2, 3))
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], queries, keys))
    if not {"query_seq_lengths", "key_value_seq_lengths"}.isdisjoint(operands):
        rows, columns = (n[:, None, None, None] for n in _lengths(operands))
        mask &= (row < rows) & (column < columns)
    if "segment_ids" in operands:
        ids = operands["segment_ids"].reshape(-1, 1, queries)
        mask &= ids[..., None] == ids[..., None, :]
    distance = column - row - jnp.asarray(operands.get("query_offset", 0), jnp.int32)
    if settings.behind is not None:
        mask &= distance >= -settings.behind
    if settings.ahead is not None:
        mask &= distance <= settings.ahead

    seeing, seen = jnp.any(mask, 3, keepdims=True), jnp.any(mask, 2)
    if seen.shape[1] > 1:
        seen = jnp.any(seen.reshape(-1, key_heads, heads // key_heads, keys), 2)
    # A blind query is shown every key. It is 0, and so is its cotangent, so it adds nothing.
    mask = _even(_even(mask | ~seeing, (3,), False), (2,), True)
    return {"mask": mask}, seeing.swapaxes(1, 2), seen.swapaxes(1, 2)[..., None]
