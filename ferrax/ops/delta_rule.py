"""The gated delta rule: linear attention whose state is corrected, and decays, at each token."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from ferrax._util.arguments import is_count
from ferrax.kernels.cpu import delta_rule as cpu
from ferrax.kernels.portable.delta_rule import FORGET, Passes, Tokens, join, repeated, split
from ferrax.ops.attention import segment_starts, validate_packing
from ferrax.rules import Implementation, rule
from ferrax.rules.arrays import accumulator, is_sharded, vary_with, widen

# A checkpoint that saves this name and y computes the arguments again, but not the recurrence.
RESULTS_OF_LOOP = "gated_delta_rule"


def _state_shape(k: Any, v: Any) -> tuple[int, ...]:
    return (*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1])


def _validate(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any,
    beta: Any,
    initial_state: Any,
    segment_ids: Any,
    scale: Any,
    chunk_size: Any,
) -> None:
    if np.ndim(q) < 3 or np.shape(k) != np.shape(q):
        raise ValueError("q and k must have one shape, (batch..., length, key_heads, features).")
    if np.shape(v)[:-2] != q.shape[:-2]:
        raise ValueError("v must be (batch..., length, heads, features), with the tokens of q.")
    if 0 in q.shape[-2:] or 0 in v.shape[-2:]:
        raise ValueError("q, k and v need at least one head and one feature.")
    if v.shape[-2] % q.shape[-2]:
        raise ValueError("the number of heads of v must be a multiple of that of q and k.")
    for name, x in {"log_decay": log_decay, "beta": beta}.items():
        if np.shape(x) != v.shape[:-1]:
            raise ValueError(f"{name} must have shape {v.shape[:-1]}: one for each head of v.")
    if initial_state is not None and np.shape(initial_state) != _state_shape(k, v):
        raise ValueError(
            f"initial_state must have shape {_state_shape(k, v)}, "
            "which is (batch..., heads, key_features, value_features)."
        )
    if segment_ids is not None:
        validate_packing("segment_ids", segment_ids, q, k)
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise ValueError("scale must be a finite Python number. To learn one, multiply q by it.")
    if chunk_size is not None and not (is_count(chunk_size) and int(chunk_size).bit_count() == 1):
        raise ValueError("chunk_size must be a power of two, or None.")


def _scale(scale: float | None, q: Array) -> float:
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def _laid_out(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, initial_state: Any
) -> tuple[Array, ...]:
    """The arguments with a state of at least float32, all divided alike on an explicit mesh.

    Only the examples and the heads are independent, so any other axis is gathered.
    """
    arrays = tuple(map(jnp.asarray, (q, k, v, log_decay, beta)))
    of_q, of_v = jax.typeof(arrays[0]), jax.typeof(arrays[2])
    zeros = jnp.zeros(_state_shape(k, v), accumulator(of_v.dtype))
    state = vary_with(zeros if initial_state is None else widen(initial_state), [of_v])
    if not is_sharded(of_v):
        return *arrays, state
    *batch, _, heads, _ = of_q.sharding.spec
    heads = heads if heads == of_v.sharding.spec[-2] else None
    specs = *[jax.P(*batch, None, heads)] * len(arrays), jax.P(*batch, heads)
    return jax.sharding.reshard(
        (*arrays, state), tuple(of_v.sharding.update(spec=spec) for spec in specs)
    )


def _final(state: Array, q: Array, initial_state: Any) -> Array:
    # Under vmap each output of a rule must depend on every argument. This sum has no terms.
    state += jnp.sum(q[..., :0, :, :], (-3, -2, -1))[..., None, None, None]
    return state if initial_state is None else state.astype(initial_state.dtype)


def _as_given(x: Array, like: Any) -> Array:
    """Beside a float32 argument, half precision was promoted. It is saved as it was given."""
    return x.astype(like.dtype) if like.dtype in (jnp.float16, jnp.bfloat16) else x


def _forward(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    initial_state: Any,
    segment_ids: Any,
    scale: float | None,
    chunk_size: int | None,
    precision: Any,
    like: Any,
    passes: type[Passes],
) -> Any:
    q, k, v, log_decay, beta, state = _laid_out(q, k, v, log_decay, beta, initial_state)
    length, size = q.shape[-3], int(chunk_size or passes.chunk_size(k.shape[-1]))
    if isinstance(length, int):
        size = min(size, 1 << max(length - 1, 0).bit_length())
    log_decay = jnp.maximum(widen(log_decay), FORGET)
    if segment_ids is not None:
        log_decay = jnp.where(segment_starts(segment_ids)[..., None], FORGET, log_decay)
    arrays = _as_given(q, like["q"]), _as_given(k, like["k"]), log_decay[..., None], beta[..., None]
    tokens = Tokens(*(split(x, size) for x in arrays))
    y, state, saved = passes(_scale(scale, q), precision).forward(tokens, split(v, size), state)
    saved = jax.tree.map(lambda x: checkpoint_name(x, RESULTS_OF_LOOP), saved)
    return (join(y, length).astype(v.dtype), _final(state, q, initial_state)), (tokens, saved)


def _backward(
    g: Any, saved: Any, like: Any, scale: float | None, precision: Any, passes: type[Passes]
) -> dict[str, Array]:
    (dy, dstate), (tokens, saved) = g, saved
    *_, length, key_heads, features = like["q"].shape
    grads, dv, dstate = passes(_scale(scale, tokens.q), precision).backward(
        tokens, saved, split(dy, tokens.q.shape[-3]), widen(dstate)
    )
    dq, dk, dlog_decay, dbeta = (join(x, length) for x in grads)
    grouped = (*dq.shape[:-2], key_heads, dq.shape[-2] // key_heads, features)
    return {
        "q": dq.reshape(grouped).sum(-2),
        "k": dk.reshape(grouped).sum(-2),
        "v": join(dv, length),
        "log_decay": dlog_decay[..., 0],
        "beta": dbeta[..., 0],
        "initial_state": dstate,
    }


def _passes(passes: type[Passes]) -> dict[str, Any]:
    return {
        "forward": functools.partial(_forward, passes=passes),
        "backward": functools.partial(_backward, passes=passes),
    }


@rule(
    grads=["q", "k", "v", "log_decay", "beta", "initial_state"],
    **_passes(Passes),
    implementations=[Implementation("cpu", platform="cpu", **_passes(cpu.Passes), plain_jax=True)],
    formula="back through chunks of tokens, from the state saved before each",
    discrete=["segment_ids"],
    widen=False,
    validate=_validate,
    domain={"k": (-1, 1), "log_decay": (-math.inf, 0), "beta": (0, 1)},
    samples=[
        {
            **{"q": (3, 1, 2), "k": (3, 1, 2), "v": (3, 2, 2), "log_decay": (3, 2)},
            **{"beta": (3, 2), "initial_state": (2, 2, 2), "chunk_size": 2},
        },
        {
            **{"q": (1, 4, 1, 2), "k": (1, 4, 1, 2), "v": (1, 4, 1, 3), "log_decay": (1, 4, 1)},
            **{"beta": (1, 4, 1), "segment_ids": [[1, 1, 2, 2]], "scale": 0.5},
        },
    ],
)
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    initial_state: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    scale: float | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Any:
    """The linear recurrence of Gated DeltaNet and Qwen3.5. Returns `(y, final_state)`.

    Each head has a matrix S as its state, which starts at 0 unless given. At each token:

    - `S = exp(log_decay) * S`
    - `S = S + outer(k, beta * (v - S^T k))`
    - `y = scale * S^T q`, where `scale` is by default `1 / sqrt(key_features)`

    The state stays bounded if `log_decay <= 0` and `0 <= beta * |k|^2 <= 2`, so normalize k first.
    A `log_decay` of -inf forgets everything. Both passes take `chunk_size` tokens at a time, a
    power of two that is by default chosen for the device, and one state is saved for each chunk.
    A positive `log_decay` that multiplies the state by more than 64 within a chunk gives NaN, as
    rounding would grow with it. A smaller `chunk_size` avoids that.

    The state restarts at 0 wherever `segment_ids` changes, so packed examples are independent. The
    exception is a NaN or an infinity, which can reach the other tokens of its row and head.

    Half precision is computed in float32. The results have the dtype that all the arguments
    promote to, but with no `initial_state` the final one is in at least float32.

    Shapes: `q` and `k` are `(batch..., length, key_heads, key_features)`, and `v` and the result
    `y` are `(batch..., length, heads, value_features)`. Each head of k serves `heads / key_heads`
    consecutive ones of v. `log_decay` and `beta` are `(batch..., length, heads)`, `segment_ids` is
    `(batch..., length)`, and a state is `(batch..., heads, key_features, value_features)`.

    >>> one, v = jnp.ones((3, 1, 1)), jnp.array([8.0, 8.0, 0.0]).reshape(3, 1, 1)
    >>> y, state = gated_delta_rule(one, one, v, jnp.zeros((3, 1)), jnp.full((3, 1), 0.5))
    >>> print(y.ravel(), state.ravel())  # each token moves the state half of the way to its v
    [4. 6. 3.] [3.]
    """
    q, k, v, log_decay, beta, state = _laid_out(q, k, v, log_decay, beta, initial_state)
    group, time = v.shape[-2] // k.shape[-2], v.ndim - 3

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        (q, k, v, log_decay, beta), restarts = token
        if restarts is not None:
            state = jnp.where(restarts[..., None, None, None], 0, state)
        state = jnp.exp(log_decay)[..., None, None] * state
        error = v - jnp.sum(state * k[..., None], -2)
        state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
        return state, jnp.sum(state * q[..., None], -2)

    arrays = repeated(q, group, -2), repeated(k, group, -2), v, log_decay, beta
    restarts = None if segment_ids is None else segment_starts(segment_ids)
    tokens = jax.tree.map(lambda x: jnp.moveaxis(widen(x), time, 0), (arrays, restarts))
    state, y = jax.lax.scan(step, state, tokens)
    y = _scale(scale, q) * jnp.moveaxis(y, 0, time)
    return y.astype(v.dtype), _final(state, q, initial_state)
