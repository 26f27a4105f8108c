"""Computing in half precision with float32 weights."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

M = TypeVar("M", bound=nnx.Module)

_GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24


def half_dtype(precision: Any) -> Any:
    """The dtype that `precision=` names, or None to leave the model's dtypes alone."""
    name = precision if isinstance(precision, str | None) else jnp.dtype(precision).name
    if name not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f"precision must be 'bfloat16', 'float16' or None, not {precision!r}.")
    return None if name in (None, "float32") else jnp.dtype(name)


def cast(tree: Any, dtype: Any) -> Any:
    def one(x: Any) -> Any:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return tree if dtype is None else jax.tree.map(one, tree)


def in_precision(model: M, precision: Any) -> M:
    """Return a view of `model` that computes in `"bfloat16"` or `"float16"`.

    Call it inside the loss function. A layer whose `dtype` is None gets this precision, and a layer
    with its own `dtype` keeps it. A module without a `dtype` attribute has its parameters cast.
    Statistics and random streams are shared with `model`, and those cast parameters are copies.
    """
    dtype = half_dtype(precision)
    if dtype is None:
        return model
    view = nnx.clone(model, variables=False)
    copies: dict[int, nnx.Param] = {}  # so that tied parameters stay tied
    for _, module in list(nnx.iter_modules(view)):
        if "dtype" not in vars(module):
            for name, value in list(vars(module).items()):
                if isinstance(value, nnx.Param):
                    setattr(module, name, copies.setdefault(id(value), cast(value, dtype)))
        elif vars(module)["dtype"] is None:
            module.dtype = dtype  # type: ignore[attr-defined]
    return view


class LossScale(NamedTuple):
    """A dynamic loss scale: a factor on the loss that keeps float16 gradients from underflowing.

    >>> grads, finite, scale = LossScale(4.0).unscale({"w": jnp.array(2.0)})
    >>> print(grads["w"], finite, scale.value)
    0.5 True 4.0
    """

    value: Any = 2.0**15
    good_steps: Any = 0

    def unscale(self, grads: Any) -> tuple[Any, Array, "LossScale"]:
        """Undo the scale on the gradients of `loss * value`.

        Returns the true gradients, whether they are finite, and the scale for the next step. If
        they are not finite, skip the update. The scale then halves, down to 1. It doubles after
        2,000 finite steps in a row.
        """
        grads = jax.tree.map(lambda g: (g / self.value).astype(g.dtype), grads)
        finite = all_finite(grads)
        good = jnp.where(finite, self.good_steps + 1, 0)
        grow = good >= _GROWTH_INTERVAL
        value = self.value * jnp.where(grow, 2.0, jnp.where(finite, 1.0, 0.5))
        return (
            grads,
            finite,
            LossScale(jnp.clip(value, 1, _LARGEST_SCALE), jnp.where(grow, 0, good)),
        )


def all_finite(tree: Any) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]))
