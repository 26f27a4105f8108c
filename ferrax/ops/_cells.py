"""One step of each recurrent cell, forward and backward, without its matrix products.

No step saves the plain outputs of its gates, because y * (1 - y) computed from a rounded output y
would cancel in the tails. `of_input` is x @ input_kernel + bias, and `of_hidden` is
h @ hidden_kernel. The `Cell` protocol in `ferrax.kernels.portable.cells` describes the methods.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.cells import Arrays, Features, computed_once
from ferrax.ops.activations import _sigmoid_slope, sigmoid, tanh
from ferrax.ops.rectifiers import relu


def _tanh_slope(x: Array) -> Array:
    return 4 * _sigmoid_slope(2 * x)


@dataclasses.dataclass(frozen=True)
class SimpleCell:
    activation: str
    residual: bool
    from_input: ClassVar[tuple[int, ...]] = (0,)
    from_hidden: ClassVar[tuple[int, ...]] = (0,)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        z = of_input + of_hidden + (state[0] if self.residual else 0)
        return (tanh(z) if self.activation == "tanh" else relu(z),), (z,)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        (z,), (dh,) = sums, g
        if self.activation == "tanh":
            dz = dh * _tanh_slope(z)
        else:
            dz = jnp.where(z <= 0, 0, dh * jnp.where(jnp.isnan(z), jnp.nan, 1))
        return (dz if self.residual else jnp.zeros_like(dz),), (dz,)


class LSTMCell:
    from_input: ClassVar[tuple[int, ...]] = (0,)
    from_hidden: ClassVar[tuple[int, ...]] = (0,)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        z = of_input + of_hidden
        i, f, n, o = features.split(z, 4)
        c = sigmoid(f) * state[0] + sigmoid(i) * tanh(n)
        return (c, sigmoid(o) * tanh(c)), (z,)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        i, f, n, o = features.split(sums[0], 4)
        c, dh = after[0], g[1]
        dc = g[0] + dh * sigmoid(o) * _tanh_slope(c)
        dz = [
            dc * tanh(n) * _sigmoid_slope(i),
            dc * before[0] * _sigmoid_slope(f),
            dc * sigmoid(i) * _tanh_slope(n),
            dh * tanh(c) * _sigmoid_slope(o),
        ]
        return (dc * sigmoid(f), jnp.zeros_like(dh)), (features.join(dz),)


class GateSavingLSTMCell:
    """An LSTM that saves its three gates, and so takes fewer exponentials on the way back.

    It saves `sigmoid(z)` for z <= 0, and `sigmoid(z) - 1` for z > 0, which is `-sigmoid(-z)`. That
    keeps the digits of both tails, and its sign tells them apart, even when it is 0. The gates are
    saved side by side, and the CPU's loops hand them to `backward` one by one.
    """

    from_input: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)
    from_hidden: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        i, f, n, o = features.split(of_input + of_hidden, 4)
        # n stays a sum, as a tanh made from a sigmoid would cancel near 0.
        gates = computed_once(features.join([_gate(i), _gate(f), n, _gate(o)]))
        i, f, n, o = features.split(gates, 4)
        c = _open(f) * state[0] + _open(i) * tanh(n)
        return (c, _open(o) * tanh(c)), (gates,)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        (i, f, n, o), (c, h), dh = sums, after, g[1]
        dc = computed_once(g[0] + dh * _open(o) * _tanh_slope(c))
        dz = (
            dc * tanh(n) * (_open(i) * _shut(i)),
            dc * before[0] * (_open(f) * _shut(f)),
            dc * _open(i) * _tanh_slope(n),
            dh * h * _shut(o),
        )
        return (dc * _open(f), jnp.zeros_like(dh)), dz


def _gate(z: Array) -> Array:
    sign = jnp.where(z > 0, -1, 1).astype(z.dtype)
    return sign * sigmoid(sign * z)


def _open(gate: Array) -> Array:
    """sigmoid(z), from a saved gate."""
    return jnp.where(jnp.signbit(gate), 1 + gate, gate)


def _shut(gate: Array) -> Array:
    """1 - sigmoid(z), from a saved gate."""
    return jnp.where(jnp.signbit(gate), -gate, 1 - gate)


class GRUCell:
    from_input: ClassVar[tuple[int, ...]] = (0, 1, 2)
    from_hidden: ClassVar[tuple[int, ...]] = (0, 1, 3)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        (xr, xz, xn), (hr, hz, hn) = features.split(of_input, 3), features.split(of_hidden, 3)
        r, z = xr + hr, xz + hz
        n = xn + sigmoid(r) * hn
        # 1 - sigmoid(z) would cancel where sigmoid(z) is near 1.
        return (sigmoid(-z) * tanh(n) + sigmoid(z) * state[0],), (r, z, n, hn)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        (r, z, n, hn), (dh,) = sums, g
        dn = dh * sigmoid(-z) * _tanh_slope(n)
        dz = dh * (before[0] - tanh(n)) * _sigmoid_slope(z)
        return (dh * sigmoid(z),), (dn * hn * _sigmoid_slope(r), dz, dn, dn * sigmoid(r))
