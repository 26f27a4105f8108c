"""Causal attention as Pallas kernels, with a switch for each fault that such kernels tend to have.

The checker is tested and timed on them. They run in interpret mode, which fills memory past the
end of an array with NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from corpus import normal
from jax import Array
from jax.experimental import pallas as pl

FAULTS = (
    "dq lacks the scale",
    "dk is 10% too large",
    "the backward grid drops a partial block",
    "dq skips the last block of keys",
    "the backward pass is not causal",
    "the maximum is not subtracted",
    "delta is left out",
    "a fully masked row divides by 0",
)


def example(tokens: int, dtype: Any = jnp.bfloat16, features: int = 64) -> tuple[Array, ...]:
    """Queries, keys, values, and a mask that hides nothing."""
    arrays = (normal(tokens, features, seed=seed, dtype=dtype) for seed in range(3))
    return (*arrays, jnp.ones((tokens, tokens), bool))


def reference(q: Array, k: Array, v: Array, mask: Array) -> Array:
    """A row with no key to attend to gives 0."""
    logits = q @ k.T * q.shape[-1] ** -0.5
    return jax.nn.softmax(logits, where=jnp.tril(mask)) @ v


def attention(fault: str | None = None, block: int = 64) -> Callable[..., Array]:
    assert fault is None or fault in FAULTS
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)

    def rows(i: Any) -> Any:
        return pl.ds(i * block, block)

    def logits(q: Any, k: Any, mask: Any, i: Any, j: Any, causal: bool = True) -> Array:
        scores = dot(q[rows(i)], k[rows(j)].T) * q.shape[-1] ** -0.5
        ahead = (j - i) * block + jnp.arange(block)[None] > jnp.arange(block)[:, None]
        return jnp.where(mask[rows(i), rows(j)] & ~(ahead & causal), scores, -jnp.inf)

    def forward_kernel(q: Any, k: Any, v: Any, mask: Any, y: Any, log_total: Any) -> None:
        i = pl.program_id(0)

        def step(j: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, weighted = carry
            s = logits(q, k, mask, i, j)
            new = jnp.maximum(top, s.max(1, keepdims=True))
            new = 0 * new if fault == "the maximum is not subtracted" else new
            p, shrink = jnp.exp(s - new), jnp.exp(top - new)
            weighted = shrink * weighted + dot(p.astype(v.dtype), v[rows(j)])
            return new, shrink * total + p.sum(1, keepdims=True), weighted

        start = jnp.full((block, 1), -1e30), jnp.zeros((block, 1)), jnp.zeros(y.shape)
        top, total, weighted = jax.lax.fori_loop(0, i + 1, step, start)
        if fault != "a fully masked row divides by 0":
            total = jnp.where(total == 0, 1, total)
        y[...], log_total[...] = (weighted / total).astype(y.dtype), top + jnp.log(total)

    def backward_kernel(*refs: Any) -> None:
        q, k, v, mask, g, log_total, delta, dq, dk, dv = refs
        own, scale = pl.program_id(0), q.shape[-1] ** -0.5

        def tile(i: Any, j: Any) -> tuple[Array, Array]:
            s = logits(q, k, mask, i, j, causal=fault != "the backward pass is not causal")
            p = jnp.exp(s - log_total[rows(i)])
            ds = p * (dot(g[rows(i)], v[rows(j)].T) - delta[rows(i)])
            return p.astype(q.dtype), ds.astype(q.dtype)

        def over_keys(j: Any, total: Array) -> Array:
            return total + dot(tile(own, j)[1], k[rows(j)])

        def over_queries(i: Any, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            p, ds = tile(i, own)
            return totals[0] + dot(ds.T, q[rows(i)]), totals[1] + dot(p.T, g[rows(i)])

        zero, count = jnp.zeros(dq.shape), q.shape[0] // block
        end = jnp.minimum(own + 1, count - (fault == "dq skips the last block of keys"))
        for_q = jax.lax.fori_loop(0, end, over_keys, zero)
        for_k, for_v = jax.lax.fori_loop(own, count, over_queries, (zero, zero))
        dq[...] = (for_q * (1 if fault == "dq lacks the scale" else scale)).astype(dq.dtype)
        dk[...] = (for_k * scale * (1.1 if fault == "dk is 10% too large" else 1)).astype(dk.dtype)
        dv[...] = for_v.astype(dv.dtype)

    def call(kernel: Any, outputs: list[Array], count: int, *arrays: Array) -> list[Array]:
        """Each program reads whole arrays, padded with zeros, and writes one block of rows."""
        extra = -len(arrays[0]) % block
        padded = [jnp.pad(x, [(0, extra), (0, extra * (x.dtype == bool))]) for x in arrays]
        return pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs],
            grid=(count,),
            out_specs=[pl.BlockSpec((block, y.shape[1]), lambda i: (i, 0)) for y in outputs],
            interpret=True,
        )(*padded)

    def forward(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, Any]:
        outputs = [q, jnp.zeros((len(q), 1))]
        y, log_total = call(forward_kernel, outputs, pl.cdiv(len(q), block), q, k, v, mask)
        return y, (q, k, v, mask, y, log_total)

    def backward(saved: Any, g: Array) -> tuple[Array | None, ...]:
        q, k, v, mask, y, log_total = saved
        delta = jnp.sum(g.astype(jnp.float32) * y.astype(jnp.float32), 1, keepdims=True)
        delta = 0 * delta if fault == "delta is left out" else delta
        drops = fault == "the backward grid drops a partial block"
        count = len(q) // block if drops else pl.cdiv(len(q), block)
        return *call(backward_kernel, [q, k, v], count, q, k, v, mask, g, log_total, delta), None

    @jax.custom_vjp
    def flash_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
        return forward(q, k, v, mask)[0]

    flash_attention.defvjp(forward, backward)
    return flash_attention
