"""The linear recurrence that takes the place of attention in most layers of Qwen3.5."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax import nn, ops
from ferrax._util.arguments import require_counts
from ferrax.kernels.cpu.memory import in_memory
from ferrax.kernels.portable.delta_rule import FORGET
from ferrax.models.decoder import _parts
from ferrax.ops.attention import segment_positions
from ferrax.ops.delta_rule import RESULTS_OF_LOOP
from ferrax.ops.gating import ACTIVATIONS
from ferrax.ops.short_convolution import short_convolution
from ferrax.rules.arrays import accumulator, widen

State = tuple[Array, ...]  # the last inputs of the convolution, and the recurrent state

_LENGTH_EPSILON = 1e-6  # added to the squared length of each query and key


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The sizes of a Gated DeltaNet layer, which mixes tokens by `ops.gated_delta_rule`.

    In place of keys and values that grow with the text, such a layer keeps one matrix of
    `(key_features, value_features)` for each value head.

    Attributes:
        key_heads: The number of heads of the queries and of the keys.
        value_heads: The number of heads of the values, a multiple of `key_heads`.
        key_features: The size of one head of the queries and of the keys.
        value_features: The size of one head of the values.
        conv_size: How many tokens the causal convolution before the recurrence reads.
    """

    key_heads: int
    value_heads: int
    key_features: int
    value_features: int
    conv_size: int = 4

    def __post_init__(self) -> None:
        require_counts(**dataclasses.asdict(self))
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads, "
                f"but they are {self.value_heads} and {self.key_heads}."
            )


def _widths(spec: Recurrence) -> tuple[int, int]:
    """The features of all heads of the keys, and of the values."""
    return spec.key_heads * spec.key_features, spec.value_heads * spec.value_features


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:-1], count, x.shape[-1] // count)


def _unit_length(x: Array) -> Array:
    features = x.shape[-1]
    return ops.rms_norm(x, epsilon=_LENGTH_EPSILON / features) * features**-0.5


def _isolated(
    recur: Callable[..., tuple[Array, Array]], segments: Array | None, *inputs: Array
) -> tuple[Array, Array]:
    """`recur(*inputs)`, where a NaN or an infinity reaches only the rest of its own segment.

    The products within a chunk would spread it over the row, as 0 * NaN is NaN. In float16, one
    overflow in the padding would be enough. So it goes in as 0, and what it reaches is set to NaN.
    """
    if segments is None:
        return recur(*inputs)
    is_bad = functools.reduce(jnp.logical_or, (~jnp.isfinite(x).all(-1) for x in inputs))
    y, state = recur(*(jnp.where(jnp.isfinite(x), x, 0) for x in inputs))
    index = jax.lax.broadcast_to_rank(jnp.arange(is_bad.shape[-1]), is_bad.ndim)
    last_bad = jax.lax.cummax(jnp.where(is_bad, index, -1), is_bad.ndim - 1)
    is_lost = (index - last_bad <= segment_positions(segments))[..., None, None]
    return jnp.where(is_lost, jnp.nan, y), jnp.where(is_lost[..., -1:, :, :], jnp.nan, state)


class GatedDeltaNet(nn.Module):
    """Projections, a short convolution, the gated delta rule, and a gated norm of each head."""

    def __init__(
        self,
        features: int,
        spec: Recurrence,
        activation: str,
        epsilon: float,
        *,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}.")
        self.spec, self.activation = spec, activation
        self.dtype = dtype  # without one, `precision=` would round A_log and dt_bias
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Callable[..., nn.Linear] = functools.partial(_parts.linear, **common)
        (keys, values), heads = _widths(spec), spec.value_heads
        channels = 2 * keys + values
        self.in_proj_qkv, self.in_proj_z = linear(features, channels), linear(features, values)
        self.in_proj_b, self.in_proj_a = linear(features, heads), linear(features, heads)
        self.conv1d = nn.Conv(
            channels,
            channels,
            spec.conv_size,
            padding="CAUSAL",
            feature_group_count=channels,
            use_bias=False,
            **common,
        )
        # As in Mamba 2, the heads start with memories that last from one token to a thousand.
        rate = jax.random.uniform(rngs.params(), (heads,), minval=1, maxval=16)
        step = 10 ** jax.random.uniform(rngs.params(), (heads,), minval=-3, maxval=-1)
        self.A_log = nnx.Param(jnp.log(rate).astype(param_dtype))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(step)).astype(param_dtype))
        self.norm = nn.RMSNorm(spec.value_features, epsilon=epsilon, **common)
        self.out_proj = linear(values, features)

    def empty_state(self, batch_shape: Sequence[int], dtype: DTypeLike) -> State:
        """The state before the first token, for one layer that computes in `dtype`."""
        spec = self.spec
        keys, values = _widths(spec)
        matrices = spec.value_heads, spec.key_features, spec.value_features
        return (
            jnp.zeros((*batch_shape, spec.conv_size - 1, 2 * keys + values), dtype),
            jnp.zeros((*batch_shape, *matrices), accumulator(dtype)),
        )

    def __call__(
        self,
        x: Array,
        norm: Callable[[Array], Array],
        segments: Array | None = None,
        state: State | None = None,
    ) -> tuple[Array, State]:
        """Mix `norm(x)`, of `(batch..., length, features)`. Returns that and the state after it.

        The first segment goes on from `state`, and each later one starts from nothing.
        """
        spec, (earlier, matrices) = self.spec, state or (None, None)
        layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        mixed, gate, b, a = _parts.projected(norm, x, *layers)
        dtype = mixed.dtype
        rate, bias = (
            jax.lax.broadcast_to_rank(widen(p[...]), a.ndim) for p in (self.A_log, self.dt_bias)
        )
        log_decay, beta = -ops.exp(rate) * ops.softplus(widen(a) + bias), ops.sigmoid(widen(b))
        log_decay = jnp.maximum(log_decay, FORGET)  # -inf is a valid decay, and no overflow

        def delta_rule(y: Array, log_decay: Array, beta: Array) -> Any:
            keys, _ = _widths(spec)
            q, k, v = jnp.split(y, [keys, 2 * keys], -1)
            q, k = (_unit_length(_heads(y, spec.key_heads)) for y in (q, k))
            v = _heads(v, spec.value_heads)
            return ops.gated_delta_rule(q, k, v, log_decay, beta, matrices, segment_ids=segments)

        def recur(mixed: Array) -> tuple[Array, State]:
            kernel = self.conv1d.kernel[...][:, 0].astype(dtype)
            y, last = short_convolution(mixed, kernel, earlier, segments)
            y = ACTIVATIONS[self.activation][0](y)
            y, final = _isolated(delta_rule, segments, y, log_decay, beta)
            return y.astype(dtype), (last if earlier is None else last.astype(earlier.dtype), final)

        def contract(y: Array, gate: Array) -> Array:
            # On a CPU, one loop for the norm and the gate is not vectorized in a scan over layers.
            y = jax.lax.collapse(in_memory(self.norm(y)), y.ndim - 2)
            return self.out_proj(ops.gated_activation(gate, y))

        # The backward pass computes the convolution and the norms again, and no product.
        policy = jax.checkpoint_policies.save_only_these_names(RESULTS_OF_LOOP)
        y, state = jax.checkpoint(recur, policy=policy)(mixed)
        return jax.checkpoint(contract)(y, gate), state
