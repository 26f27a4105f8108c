"""The gated delta rule on a CPU, where the arrays of one chunk fit in the cache."""

from typing import Any

import jax
from jax import Array

from ferrax.kernels.portable import delta_rule as portable
from ferrax.kernels.portable.delta_rule import Saved, Tokens, scan


def _alone(chunk: Any) -> Any:
    return jax.tree.map(lambda x: x[None], chunk)


def _only(chunks: Any) -> Any:
    return jax.tree.map(lambda x: x[0], chunks)


class Passes(portable.Passes):
    """All the work on a chunk is done in its turn of the loop.

    With 8 heads of 128 features, the two passes then took two thirds of the time.
    """

    @staticmethod
    def chunk_size(features: int) -> int:
        # With 64 features, chunks of 32 took a tenth less time. With 128 they need more memory.
        return 32 if features <= 64 else 64

    def forward(self, tokens: Tokens, v: Array, state: Array) -> tuple[Array, Array, Saved]:
        def step(state: Array, inputs: Any) -> Any:
            tokens, v = _alone(inputs)
            y, state, saved = portable.Passes.forward(self, tokens, v, state)
            return state, _only((y, saved))

        state, (y, saved) = scan(step, state, (tokens, v))
        return y, state, saved

    def backward(
        self, tokens: Tokens, saved: Saved, dy: Array, dstate: Array
    ) -> tuple[Tokens, Array, Array]:
        def step(dstate: Array, inputs: Any) -> Any:
            tokens, saved, dy = _alone(inputs)
            grads, dv, dstate = portable.Passes.backward(self, tokens, saved, dy, dstate)
            return dstate, _only((grads, dv))

        dstate, (grads, dv) = scan(step, dstate, (tokens, saved, dy), reverse=True)
        return grads, dv, dstate
