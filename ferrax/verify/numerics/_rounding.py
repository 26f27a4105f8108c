"""Estimating rounding noise, by running a program with each rounded result slightly perturbed.

The change in the outputs shows how many of their digits are significant, which tells cancellation
in float64 itself from a wrong formula. Real rounding leaves an exact result alone, and gives the
same result when a calculation is repeated. Rules rely on both properties when they compare values,
so the perturbations preserve both.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferrax.verify.numerics._float64 import (
    ARITHMETIC,
    EXPONENTIALS,
    FLOAT64_EPSILON,
    Float64Interpreter,
    is_exact_constant,
    is_inexact,
    is_opaque,
    names,
)

_REDUCTIONS = names("reduce_sum reduce_prod")
ROUNDING = ARITHMETIC | _REDUCTIONS | names(
    "cumsum cumprod cumlogsumexp dot_general conv_general_dilated reduce_window_sum fft cholesky "
    "triangular_solve lu qr eigh svd"
)  # fmt: skip
_FRACTION_BITS = np.uint64(2**52 - 1)  # of a float64: all are 0 in a power of two


class PerturbedInterpreter(Float64Interpreter):
    """Runs a program in float64, with a relative error of 1 to 3 epsilons wherever it can round.

    An exponential that overflows gives NaN, which marks the noise as unknown. With
    `perturb_constants`, each rounded constant is perturbed too, by about one rounding of the dtype
    that it was traced in.
    """

    def __init__(self, rng: np.random.Generator, perturb_constants: bool) -> None:
        self._rng, self._perturb_constants = rng, perturb_constants
        self._multiples: dict[Hashable, float] = {}
        # Value numbering: the same operation on the same operands gets the same number, and so the
        # same perturbation.
        self._value_numbers: dict[Hashable, int] = {}
        # Maps the id of an array to its value number. The array is kept alive here, so that Python
        # cannot reuse the id.
        self._origins: dict[int, tuple[Hashable, Any]] = {}

    def run(self, jaxpr: Any, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
        try:
            return super().run(jaxpr, *args, consts=consts)
        finally:
            # Only the outermost call passes consts. Its tracers must not outlive the trace.
            if consts is not None:
                self._origins.clear()

    def literal(self, literal: Any) -> Any:
        value, dtype = super().literal(literal), literal.aval.dtype
        if self._perturb_constants and is_inexact(dtype) and not is_exact_constant(value):
            factor = self._factor(float(np.abs(value)), float(jnp.finfo(dtype).eps) / 4)
            return np.asarray(value * factor)
        return value

    def operation(self, equation: Any, args: list[Any]) -> list[Any]:
        key = (equation.primitive, *equation.params.items(), *map(self._identity, args))
        number = self._value_numbers.setdefault(key, len(self._value_numbers))
        outputs = [
            self._perturbed(equation, args, y, (number, i)) if is_inexact(y.dtype) else y
            for i, y in enumerate(super().operation(equation, args))
        ]
        for i, y in enumerate(outputs):
            self._origins.setdefault(id(y), ((number, i), y))
        return outputs

    def _identity(self, x: Any) -> Hashable:
        if isinstance(x, np.ndarray | np.generic) and not x.shape:
            return x.dtype, x.tobytes()
        return self._origins.setdefault(id(x), (object(), x))[0]

    def _perturbed(self, equation: Any, args: list[Any], y: Any, key: tuple[int, int]) -> Any:
        name = equation.primitive.name
        if is_opaque(equation):
            dtype = equation.outvars[key[1]].aval.dtype
            return y * self._factor(key, float(jnp.finfo(dtype).eps) / 2)
        if name not in ROUNDING or (name in _REDUCTIONS and y.size == args[0].size):
            return y
        # Tracing an operation of jax.lax takes a fraction of the time of one of jax.numpy.
        perturbed = lax.mul(y, np.asarray(self._factor(key, FLOAT64_EPSILON), y.dtype))
        if jnp.iscomplexobj(y):  # each part is only as accurate as the larger one
            perturbed += 1j * (perturbed - y)
        if name in EXPONENTIALS:
            perturbed = jnp.where(jnp.isinf(y), jnp.nan, perturbed)
        exact = _where_exact(name, args) if y.dtype == np.float64 else None
        return perturbed if exact is None else lax.select(_like(exact, y), y, perturbed)

    def _factor(self, key: Hashable, size: float) -> float:
        """One plus a small random multiple of `size`, which is the same for the same key."""
        if key not in self._multiples:
            self._multiples[key] = float(self._rng.choice([-3, -2, -1, 1, 2, 3]))
        return 1 + size * self._multiples[key]


def _where_exact(name: str, args: Sequence[Any]) -> Any:
    """The elements that an operation gives without rounding. `None` if it can round anywhere."""
    if name in EXPONENTIALS:
        return _is_zero(args[0])
    if name in ("add", "add_any", "sub"):
        return lax.bitwise_or(*map(_is_zero, args))
    if name == "mul":
        return lax.bitwise_or(*map(_is_power_of_two, args))
    return _is_power_of_two(args[1]) if name == "div" else None


def _is_power_of_two(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np.abs(np.frexp(x)[0]) == 0.5
    return _is_zero(lax.bitwise_and(lax.bitcast_convert_type(x, np.uint64), _FRACTION_BITS))


def _is_zero(x: Any) -> Any:
    return x == 0 if isinstance(x, np.ndarray) else lax.eq(x, np.zeros((), x.dtype))


def _like(mask: Any, y: Any) -> Any:
    return mask if mask.shape in ((), y.shape) else jnp.broadcast_to(mask, y.shape)
