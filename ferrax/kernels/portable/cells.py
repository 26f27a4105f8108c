"""What the loops over time need of a recurrent cell."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import accumulator, spread

Arrays = tuple[Array, ...]


class Features:
    """Where the features of a step's arrays lie: here, on the last axis."""

    axis = -1

    def split(self, x: Array, gates: int) -> list[Array]:
        return jnp.split(x, gates, self.axis)

    def join(self, parts: Sequence[Array]) -> Array:
        return jnp.concatenate(parts, self.axis)


class Cell(Protocol):
    """A state is a tuple that ends in h. A step keeps some sums, and each later gets a gradient.

    Attributes:
        from_input: The sums whose gradients, side by side, are that of x @ input_kernel + bias.
        from_hidden: The same for h @ hidden_kernel.
    """

    from_input: ClassVar[tuple[int, ...]]
    from_hidden: ClassVar[tuple[int, ...]]

    def forward(
        self, of_input: Array, of_hidden: Array, state: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        """The next state and the sums, from the two products."""

    def backward(
        self, sums: Arrays, before: Arrays, after: Arrays, g: Arrays, features: Features
    ) -> tuple[Arrays, Arrays]:
        """The gradients of the state before, less the part through the kernel, and of the sums."""


def product(a: Array, b: Array, dtype: Any) -> Array:
    """a @ b with operands in `dtype`, summed in at least float32."""
    return jnp.dot(a.astype(dtype), b.astype(dtype), preferred_element_type=accumulator(dtype))


def computed_once(x: Array) -> Array:
    """XLA would otherwise repeat the arithmetic of x in each loop that reads it."""
    return jax.lax.optimization_barrier(x)


def choose(valid: Array | None, new: Array, old: Any) -> Array:
    return new if valid is None else jnp.where(spread(valid, jax.typeof(new)), new, old)
