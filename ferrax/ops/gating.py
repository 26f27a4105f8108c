"""The activation of a gated MLP."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.ops.activations import _SATURATION, _gelu_slope, _swish_slope, gelu, swish
from ferrax.rules import rule

_Function = Callable[[Array], Array]

# Each activation, with its slope.
ACTIVATIONS: dict[str, tuple[_Function, _Function]] = {
    "silu": (swish, lambda x: _swish_slope(jnp.clip(x, -_SATURATION, _SATURATION))),
    "gelu": (lambda x: gelu(x, False), functools.partial(_gelu_slope, approximate=False)),
    "gelu_tanh": (gelu, functools.partial(_gelu_slope, approximate=True)),
}


def _validate(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}.")


@rule(
    grads={
        "gate": lambda g, gate, x, activation: g * (x * ACTIVATIONS[activation][1](gate)),
        "x": lambda g, gate, activation: g * ACTIVATIONS[activation][0](gate),
    },
    value=lambda gate, x, activation: ACTIVATIONS[activation][0](gate) * x,
    formula="gate: g * x * f'(gate); x: g * f(gate)",
    elementwise=True,
    validate=_validate,
    samples=[{"gate": (8,), "x": (8,), "activation": name} for name in ACTIVATIONS],
)
def gated_activation(
    gate: ArrayLike, x: ArrayLike, activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
) -> Array:
    """f(gate) * x, which is SwiGLU for f = silu and GeGLU for f = gelu.

    The rule saves only the two inputs, and not f(gate). `"gelu"` is the exact form, and
    `"gelu_tanh"` its approximation.

    Shapes: `gate` and `x` broadcast to the shape of the result.

    >>> print(jnp.array_str(gated_activation(jnp.array([0.0, 1.0]), 10.0), precision=3))
    [0.    7.311]
    """
    gate = jnp.asarray(gate)
    if activation == "silu":
        return jax.nn.silu(gate) * x
    return jax.nn.gelu(gate, approximate=activation == "gelu_tanh") * x
