"""Losses that are made of other ops, and so need no rule of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.numerics import times
from ferrax.rules import rule
from ferrax.rules.arrays import is_float, on_mesh_of
from ferrax.rules.signatures import supply

P = ParamSpec("P")


def composed(
    validate: Callable[..., None], *, options: Sequence[str] = (), discrete: Sequence[str] = ()
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Make a function behave as an op does: it checks its arguments, is compiled as a whole,
    computes half precision in float32 and rounds once.

    Args:
        validate: Takes the arguments that it names, and raises on bad ones.
        options: The static arguments other than `reduction`. The others are arrays or None.
        discrete: The arrays that are not converted to floats if they are integer or boolean.
    """

    def decorate(loss: Callable[P, Array]) -> Callable[P, Array]:
        signature = inspect.signature(loss)

        @functools.partial(jax.jit, static_argnums=1, inline=True)
        def run(arrays: dict[str, Array], static: tuple[tuple[str, Any], ...]) -> Array:
            types = [jax.typeof(x) for x in arrays.values()]
            arrays = {name: on_mesh_of(x, types) for name, x in arrays.items()}
            floats = {n: x for n, x in arrays.items() if is_float(x) or n not in discrete}
            dtype = jnp.result_type(1.0, *floats.values())
            wide = jnp.promote_types(dtype, jnp.float32)
            call = {**arrays, **{n: x.astype(wide) for n, x in floats.items()}, **dict(static)}
            with jax.named_scope(f"ferrax.{loss.__name__}"):
                return supply(loss, call).astype(dtype)

        @functools.wraps(loss)
        def checked(*args: P.args, **kwargs: P.kwargs) -> Array:
            try:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                static, arrays = {}, {}
                for name, value in bound.arguments.items():
                    omitted = value is None and signature.parameters[name].default is None
                    if omitted or name in ("reduction", *options):
                        static[name] = tuple(value) if isinstance(value, list) else value
                    else:
                        arrays[name] = _array(name, value)
                supply(validate, {**arrays, **static})
            except (TypeError, ValueError) as error:
                if type(error) in (TypeError, ValueError):
                    error.args = (f"{loss.__name__}: {error}",)
                raise
            return run(arrays, tuple(static.items()))

        return checked

    return decorate


def _array(name: str, value: Any) -> Any:
    if not isinstance(value, jax.Array) and hasattr(value, "__jax_array__"):
        value = value.__jax_array__()
    if not (isinstance(value, int | float) or hasattr(value, "dtype")) or jnp.iscomplexobj(value):
        raise TypeError(
            f"{name} must be a real array or a Python scalar. Convert it with jnp.asarray({name})."
        )
    return value


@rule(
    grads={"weight": lambda g, x: g * x, "x": lambda g, weight: times(weight, g)},
    value=lambda weight, x: times(weight, x),
    elementwise=True,
)
def _weigh(weight: Array, x: Array) -> Array:
    return weight * x


weigh = _weigh  # weight * x, and 0 where the weight is 0, even if x is infinite or NaN
