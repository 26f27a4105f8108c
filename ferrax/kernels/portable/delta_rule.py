"""The gated delta rule in chunks of tokens, within which it is a few matrix products.

Take one head and one chunk, which starts from the state S. Let D[i, j] be the decay from token j to
token i, and e[i] the error v[i] - S_i^T k[i] that token i corrects. With a token in each row:

    (I + strictly_lower(D * k k^T) * beta^T) e = v - from_start * k S
    y = from_start * q S + (D * q k^T * beta^T) e
    S' = whole * S + (to_end * beta * k)^T e

The passes take and give arrays of (chunks, batch..., tokens, heads, features). Inside them, the
heads come before the tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.accurate import exp
from ferrax.rules.arrays import vary_with, widen

# Its exponential is 0 in every dtype, and unlike -inf it can be multiplied by the 0 of a mask.
FORGET = -1e4
# With a positive log_decay, terms that have grown by some factor must cancel, and rounding grows
# with them. In float32, growth by 600 within a chunk gave errors of 1e-4, and by 4e5 of 4%.
_MOST_GROWTH = 64
_EXACT = jax.lax.Precision.HIGHEST


class Tokens(NamedTuple):
    """What both passes read. `log_decay` is at least `FORGET`, and `beta` has one feature."""

    q: Array
    k: Array
    log_decay: Array
    beta: Array


class Saved(NamedTuple):
    """For each chunk: the state before it, its errors, and the inverse of its system."""

    state: Array
    errors: Array
    inverse: Array


class Chunk(NamedTuple):
    """What a chunk needs that does not depend on the state. q is scaled."""

    q: Array
    k: Array
    beta: Array
    between: Array  # D, which is 0 above the diagonal
    from_start: Array
    to_end: Array
    scores: Array  # D * q k^T
    overlaps: Array  # D * k k^T, below the diagonal

    @property
    def whole(self) -> Array:
        return self.from_start[..., -1:, :]


def _swapped(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(-2, -3), arrays)


def _lower(x: Array, diagonal: int = 0) -> Array:
    size = x.shape[-2]
    keep = jax.lax.broadcast_to_rank(jnp.tri(size, size, diagonal, dtype=bool), x.ndim)
    return jnp.where(keep, x, 0)


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, -1, keepdims=True)


def _by_elements(a: Array, b: Array) -> Array:
    """a @ b where a matrix unit has nothing to gain. XLA fuses it, and rounds no operand."""
    return jnp.sum(a[..., None] * b[..., None, :, :], -2)


def repeated(x: Array, count: int, axis: int) -> Array:
    """`jnp.repeat`, which that function refuses along an axis that is divided among devices."""
    axis %= x.ndim
    shape = (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])
    others = [i for i in range(len(shape)) if i != axis + 1]
    return jax.lax.collapse(jax.lax.broadcast_in_dim(x, shape, others), axis, axis + 2)


def unit_lower_inverse(below: Array) -> Array:
    """The inverse of I + `below`, which is strictly lower triangular and a power of two wide.

    This is substitution by halves, so every intermediate value is of the size of the result. A
    series in powers of `below` has terms near 2^size for repeated keys, which then must cancel.
    """
    half = below.shape[-1] // 2
    if not half:
        return jnp.ones_like(below)
    first, second = unit_lower_inverse(
        jnp.stack([below[..., :half, :half], below[..., half:, half:]])
    )
    corner = -_by_elements(second, _by_elements(below[..., half:, :half], first))
    upper = jnp.concatenate([first, jnp.zeros_like(first)], -1)
    return jnp.concatenate([upper, jnp.concatenate([corner, second], -1)], -2)


class Passes:
    """Only the state goes through a loop. All other products are of all chunks at once."""

    def __init__(self, scale: float, precision: Any) -> None:
        self.scale, self.precision = scale, precision

    @staticmethod
    def chunk_size(features: int) -> int:
        """The default number of tokens in a chunk, for keys with this many features."""
        # Compiled for an H100, with 128 features, the modelled time is 14% below that of 64.
        return 128

    def forward(self, tokens: Tokens, v: Array, state: Array) -> tuple[Array, Array, Saved]:
        """The outputs, the final state and what `backward` needs. Chunks are the first axis."""
        chunk, v = self.prepare(_swapped(tokens)), _swapped(v)
        inverse = self.invert(chunk)

        def step(state: Array, inputs: Any) -> Any:
            after, errors = self.advance(state, *inputs)
            return after, (state, errors)

        state, (states, errors) = scan(step, state, (chunk, inverse, v))
        saved = Saved(states, errors, inverse)
        return _swapped(self.outputs(chunk, saved)), state, saved

    def backward(
        self, tokens: Tokens, saved: Saved, dy: Array, dstate: Array
    ) -> tuple[Tokens, Array, Array]:
        """The gradients of the tokens, of v and of the initial state."""
        chunk, dy = self.prepare(_swapped(tokens)), _swapped(dy)

        def step(dafter: Array, inputs: Any) -> Any:
            dbefore, *others = self.retreat(dafter, *inputs)
            return dbefore, (dafter, *others)

        inputs = chunk, saved.inverse, *self.through_outputs(chunk, dy)
        dstate, (dafter, dupdates, dv) = scan(step, dstate, inputs, reverse=True)
        grads = self.gradients(chunk, saved, dy, dafter, dupdates, dv)
        return _swapped(grads), _swapped(dv), dstate

    def product(self, a: Array, b: Array) -> Array:
        if 1 in a.shape[-2:]:  # a step of decoding
            return _by_elements(a, b)
        return jnp.matmul(a, b, precision=self.precision)

    def inner(self, a: Array, b: Array) -> Array:
        """a @ b^T. On a CPU, XLA would copy a transpose that has two readers."""
        if 1 in a.shape[-2:]:
            return _by_elements(a, b.mT)
        return jnp.einsum("...if,...jf->...ij", a, b, precision=self.precision)

    def prepare(self, tokens: Tokens) -> Chunk:
        q, k, log_decay, beta = map(widen, tokens)
        size, group = q.shape[-2], beta.shape[-3] // q.shape[-3]
        scores, overlaps = self.inner(q, k), self.inner(k, k)
        q, k, scores, overlaps = (repeated(x, group, -3) for x in (q, k, scores, overlaps))

        # Each exponent is a sum of its own terms. A difference of two cumulative sums would lose
        # the digits of every weak decay that follows a strong one.
        so_far = _lower(jnp.broadcast_to(log_decay.mT, scores.shape))
        later = jnp.tri(size, size, -1, dtype=q.dtype)
        between = exp(jnp.tensordot(so_far, later, 1, precision=_EXACT))
        between = _lower(jnp.where(between > _MOST_GROWTH, jnp.nan, between))
        return Chunk(
            self.scale * q,
            k,
            beta,
            between,
            from_start=between[..., :1] * exp(log_decay[..., :1, :]),
            to_end=between[..., -1:, :].mT,
            scores=self.scale * between * scores,
            overlaps=_lower(between * overlaps, -1),
        )

    def invert(self, chunk: Chunk) -> Array:
        return unit_lower_inverse(chunk.overlaps * chunk.beta.mT)

    def advance(self, state: Array, chunk: Chunk, inverse: Array, v: Array) -> tuple[Array, Array]:
        """The state after a chunk, and the chunk's errors."""
        errors = self.product(inverse, widen(v) - chunk.from_start * self.product(chunk.k, state))
        written = self.product((chunk.to_end * chunk.beta * chunk.k).mT, errors)
        return chunk.whole * state + written, errors

    def outputs(self, chunk: Chunk, saved: Saved) -> Array:
        within = self.product(chunk.scores * chunk.beta.mT, saved.errors)
        return chunk.from_start * self.product(chunk.q, saved.state) + within

    def through_outputs(self, chunk: Chunk, dy: Array) -> tuple[Array, Array]:
        """What y adds to the gradients of the updates beta * e, and of the state before."""
        dy = widen(dy)
        return self.product(chunk.scores.mT, dy), self.product((chunk.from_start * chunk.q).mT, dy)

    def retreat(
        self, dafter: Array, chunk: Chunk, inverse: Array, dupdates: Array, dbefore: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of the state before a chunk, of its updates, and of its v."""
        dupdates += chunk.to_end * self.product(chunk.k, dafter)
        dv = self.product((inverse * chunk.beta).mT, dupdates)
        dbefore += chunk.whole * dafter - self.product((chunk.from_start * chunk.k).mT, dv)
        return dbefore, dupdates, dv

    def gradients(
        self, chunk: Chunk, saved: Saved, dy: Array, dafter: Array, dupdates: Array, dv: Array
    ) -> Tokens:
        """The gradients of the tokens, with those of q and k for each head of v."""
        q, k, beta, between = chunk[:4]
        state, errors, dy = saved.state, saved.errors, widen(dy)
        dq_read = chunk.from_start * self.inner(dy, state)
        dk_read = -chunk.from_start * self.inner(dv, state)
        dk_written = chunk.to_end * beta * self.inner(errors, dafter)
        dscores = self.inner(dy, errors) * beta.mT
        dsystem = -self.inner(dv, errors)
        doverlaps = _lower(dsystem * beta.mT, -1)

        dqk, dkk = between * dscores, between * doverlaps
        dq = self.scale * (dq_read + self.product(dqk, k))
        dk = dk_read + dk_written + self.product(dqk.mT, q) + self.product(dkk + dkk.mT, k)
        dbeta = _dot(dupdates, errors) + jnp.sum(dsystem * chunk.overlaps, -2)[..., None]

        # A token's decay scales each path from before it to it or beyond, and its gradient is the
        # sum over just those. The usual difference of sums over all paths cancels.
        size = q.shape[-2]
        paths = dscores * chunk.scores + doverlaps * chunk.overlaps
        is_last = jax.lax.broadcast_to_rank((jnp.arange(size) == size - 1)[:, None], q.ndim)
        paths += jnp.where(is_last, _dot(dk_written, k).mT, 0)
        kept = chunk.whole * jnp.sum(dafter * state, (-2, -1), keepdims=True)
        from_state = jnp.sum(dq_read * q + dk_read * k, -1, keepdims=True) + jnp.where(
            is_last, kept, 0
        )
        earlier = jnp.tri(size, size, -1, dtype=q.dtype).T
        crossing = from_state + jnp.tensordot(paths, earlier, 1, precision=_EXACT)
        return Tokens(dq, dk, jnp.sum(_lower(crossing), -2)[..., None], dbeta)


def scan(step: Callable[..., Any], state: Array, inputs: Any, reverse: bool = False) -> Any:
    """`jax.lax.scan` over chunks, with no loop around a single one."""
    first = jax.tree.leaves(inputs)[0]
    state = vary_with(state, [jax.typeof(first)])
    if len(first) != 1:
        return jax.lax.scan(step, state, inputs, reverse=reverse)
    state, outputs = step(state, jax.tree.map(lambda x: x[0], inputs))
    return state, jax.tree.map(lambda x: x[None], outputs)


def split(x: Array, size: int) -> Array:
    """From (batch..., length, heads, features) to chunks. The padding leaves the state as it is."""
    *batch, length, heads, features = x.shape
    count = -(-length // size)
    x = jnp.pad(x, [*[(0, 0)] * len(batch), (0, count * size - length), (0, 0), (0, 0)])
    return jnp.moveaxis(x.reshape(*batch, count, size, heads, features), -4, 0)


def join(x: Array, length: int) -> Array:
    """The inverse of `split`."""
    x = jnp.moveaxis(x, 0, -4)
    return jax.lax.collapse(x, x.ndim - 4, x.ndim - 2)[..., :length, :, :]
