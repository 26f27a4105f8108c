"""One step of each recurrent cell, forward and backward, without its matrix products.

A step saves the inputs of its gates, not their outputs: from a rounded output, y * (1 - y) would
lose the slope's tail.
"""

import dataclasses
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import OLD_XLA
from ferrax.ops.activations import _sigmoid_slope, sigmoid, tanh
from ferrax.ops.rectifiers import relu
from ferrax.rules.arrays import spread

Arrays = tuple[Array, ...]


class Cell(Protocol):
    """A state is a tuple that ends in h. A step keeps some sums, and each later gets a gradient.

    Attributes:
        from_input: The sums whose gradients, side by side, are that of x @ input_kernel + bias.
        from_hidden: The same for h @ hidden_kernel.
    """

    from_input: ClassVar[tuple[int, ...]]
    from_hidden: ClassVar[tuple[int, ...]]

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        """The next state and the sums, from the two products. Features lie along `axis`."""

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        """The gradients of the state before, less the part through the kernel, and of the sums."""


def product(a: Array, b: Array, dtype: Any) -> Array:
    """a @ b with operands in `dtype`, summed in at least float32."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.dot(a.astype(dtype), b.astype(dtype), preferred_element_type=wide)


def choose(valid: Array | None, new: Array, old: Any) -> Array:
    return new if valid is None else jnp.where(spread(valid, jax.typeof(new)), new, old)


def _joined(parts: list[Array], axis: int) -> Array:
    """The parts side by side. Only a CPU has its features on axis 0."""
    if axis or not OLD_XLA:
        return jnp.concatenate(parts, axis)
    # JAX 0.10 does not vectorize the arithmetic that it fuses into a concatenation.
    which = jax.lax.broadcasted_iota(jnp.int32, (len(parts), *parts[0].shape), 0)
    chosen = jax.lax.select_n(which, *(jnp.broadcast_to(part, which.shape) for part in parts))
    return jax.lax.collapse(chosen, 0, 2)


def _tanh_slope(x: Array) -> Array:
    return 4 * _sigmoid_slope(2 * x)


@dataclasses.dataclass(frozen=True)
class Simple:
    activation: str
    residual: bool
    from_input: ClassVar[tuple[int, ...]] = (0,)
    from_hidden: ClassVar[tuple[int, ...]] = (0,)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        z = of_input + of_hidden + (state[0] if self.residual else 0)
        return (tanh(z) if self.activation == "tanh" else relu(z),), (z,)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        (z,), (dh,) = sums, g
        if self.activation == "tanh":
            dz = dh * _tanh_slope(z)
        else:
            dz = jnp.where(z <= 0, 0, dh * jnp.where(jnp.isnan(z), jnp.nan, 1))
        return (dz if self.residual else jnp.zeros_like(dz),), (dz,)


class LongShortTerm:
    from_input: ClassVar[tuple[int, ...]] = (0,)
    from_hidden: ClassVar[tuple[int, ...]] = (0,)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        z = of_input + of_hidden
        i, f, n, o = jnp.split(z, 4, axis)
        c = sigmoid(f) * state[0] + sigmoid(i) * tanh(n)
        return (c, sigmoid(o) * tanh(c)), (z,)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        i, f, n, o = jnp.split(sums[0], 4, axis)
        c, dh = after[0], g[1]
        dc = g[0] + dh * sigmoid(o) * _tanh_slope(c)
        dz = [
            dc * tanh(n) * _sigmoid_slope(i),
            dc * before[0] * _sigmoid_slope(f),
            dc * sigmoid(i) * _tanh_slope(n),
            dh * tanh(c) * _sigmoid_slope(o),
        ]
        return (dc * sigmoid(f), jnp.zeros_like(dh)), (_joined(dz, axis),)


class Gated:
    from_input: ClassVar[tuple[int, ...]] = (0, 1, 2)
    from_hidden: ClassVar[tuple[int, ...]] = (0, 1, 3)

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(of_input, 3, axis), jnp.split(of_hidden, 3, axis)
        r, z = xr + hr, xz + hz
        n = xn + sigmoid(r) * hn
        # 1 - sigmoid(z) would cancel where the gate is nearly shut.
        return (sigmoid(-z) * tanh(n) + sigmoid(z) * state[0],), (r, z, n, hn)

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, axis: int = -1
    ) -> tuple[Arrays, Arrays]:
        (r, z, n, hn), (dh,) = sums, g
        dn = dh * sigmoid(-z) * _tanh_slope(n)
        dz = dh * (before[0] - tanh(n)) * _sigmoid_slope(z)
        return (dh * sigmoid(z),), (dn * hn * _sigmoid_slope(r), dz, dn, dn * sigmoid(r))
