"""Computing in half precision with float32 weights."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array
from jax.extend.core import jaxprs_in_params

from ferrax._util.nodes import is_array, is_node, leaves, take
from ferrax.graph.ir.dataflow import ENTERED, Graph, activity
from ferrax.graph.ir.jaxprs import equations
from ferrax.train.loop._wrapper import Wrapper

M = TypeVar("M", bound=nnx.Module)

_GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24
_PRODUCTS = ("dot_general", "conv_general_dilated")
_ROUNDINGS = ("round", "floor", "ceil")


def half_dtype(precision: Any) -> Any:
    """The dtype that `precision=` names, or None to leave the model's dtypes alone."""
    name = precision if isinstance(precision, str | None) else jnp.dtype(precision).name
    if name not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f"precision must be 'bfloat16', 'float16' or None, not {precision!r}.")
    return None if name in (None, "float32") else jnp.dtype(name)


def cast(tree: Any, dtype: Any) -> Any:
    if dtype is None:
        return tree
    return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, tree)


def _is_float(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def cast_inputs(forward: Callable[[Any], Any], inputs: Any, dtype: Any) -> Any:
    """`cast`, apart from each array that `forward(inputs)` turns into whole numbers.

    Such an array may hold ids, and in bfloat16 the id 301 is 300.
    """
    if dtype is None:
        return inputs
    floats, with_floats = take(inputs, lambda x: _is_float(x) and x.dtype != dtype)
    halves = cast(list(floats), dtype)

    def run(arrays: list[Array]) -> None:
        forward(with_floats(arrays))

    with contextlib.suppress(TypeError):  # the call itself raises it, unless tracing is the cause
        traced = jax.make_jaxpr(run)(halves) if halves else None
        for i, x in enumerate(floats):
            if _is_rounded(traced, [j == i for j in range(len(floats))]):
                halves[i] = x
    return with_floats(halves)


def _is_rounded(jaxpr: Any, active: list[bool]) -> bool:
    """Whether a float that is computed from the `active` inputs is turned into a whole number."""
    for equation, args, made in Graph(jaxpr, active).steps:
        name, flags = equation.primitive.name, [x.active for x in args]
        if not any(flags):
            continue
        if name == "convert_element_type" and jnp.issubdtype(made[0].type.dtype, jnp.integer):
            return True
        bodies = jaxprs_in_params(equation.params) if name in ENTERED else ()
        if name in _ROUNDINGS or any(_is_rounded(x, activity(equation, flags)[0]) for x in bodies):
            return True
    return False


def in_precision(model: M, precision: Any) -> M:
    """Return a view of `model` that computes in `"bfloat16"` or `"float16"`.

    Call it inside the loss function. A layer whose `dtype` is None gets this precision, and so
    does an embedding. A layer with a `dtype` of its own keeps it, as a float32 head does. But if
    several layers have weight matrices and each of them has one, the narrowest is the model's
    dtype, and is replaced wherever it is set. Complex numbers stay as they are.

    A module without a `dtype` attribute has its parameters cast, and its inputs are yours to cast.
    Statistics and random streams are shared with `model`, and those cast parameters are copies.
    """
    dtype = half_dtype(precision)
    if dtype is None:
        return model
    view = nnx.clone(model, variables=False)
    modules: list[Any] = [module for _, module in nnx.iter_modules(view)]
    layers = [x for x in modules if "dtype" in vars(x) and not _has_complex_parameters(x)]
    with_kernels = [x for x in modules if _has_kernel(x) and not _has_complex_parameters(x)]
    shared = shared_dtype(map(_own_dtype, with_kernels or layers))
    for layer in layers:
        if is_replaced(_own_dtype(layer), shared):
            layer.dtype = dtype
            if vars(layer).get("promote_dtype") is promote_dtype and "kernel" in vars(layer):
                layer.promote_dtype = _promote_unless_complex
    copies: dict[int, nnx.Param] = {}  # so that tied parameters stay tied

    def copy(x: Any) -> Any:
        return copies.setdefault(id(x), cast(x, dtype)) if isinstance(x, nnx.Param) else x

    for module in modules:
        for name, value in [] if "dtype" in vars(module) else list(vars(module).items()):
            if _parameters_in(value):
                setattr(module, name, jax.tree.map(copy, value, is_leaf=is_node))
        if isinstance(module, Wrapper):
            module.compute_dtype = dtype
    return view


def shared_dtype(dtypes: Iterable[Any]) -> Any:
    """The dtype of a model whose layers have these: the narrowest, if several all have one."""
    given = list(dtypes)
    if len(given) < 2 or any(x is None for x in given):
        return None
    floats = [jnp.dtype(x) for x in given if jnp.issubdtype(x, jnp.floating)]
    return min(floats, key=lambda x: x.itemsize, default=None)


def is_replaced(own: Any, shared: Any) -> bool:
    """Whether a precision takes the place of a layer's own dtype, given the model's."""
    return own is None or (shared is not None and shared == own)


def _own_dtype(layer: Any) -> Any:
    """The dtype that a layer was given. An embedding that was given none stores its table's."""
    is_default = isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype
    return None if is_default else vars(layer).get("dtype")


def _has_kernel(module: Any) -> bool:
    """Whether it has a weight matrix of its own, under any name. Tables and adapters are none."""
    params = [x for value in vars(module).values() for x in _parameters_in(value)]
    own = [x for x in params if not isinstance(x, nnx.LoRAParam)]
    is_table = isinstance(module, nnx.Embed)
    return "kernel" in vars(module) or (not is_table and any(map(is_matrix, _arrays(own))))


def is_matrix(x: Any) -> bool:
    """A first axis of size 1 marks a parameter that is added to each example, as positions are."""
    return is_array(x) and x.ndim > 1 and x.shape[0] > 1


def _parameters_in(value: Any) -> list[nnx.Param]:
    """The parameters in an attribute, without those of submodules."""
    is_container = isinstance(value, nnx.Param | list | tuple | dict)
    return [x for x in leaves(value) if isinstance(x, nnx.Param)] if is_container else []


def _has_complex_parameters(module: nnx.Module) -> bool:
    return has_complex(list(map(_parameters_in, vars(module).values())))


def has_complex(tree: Any) -> bool:
    return any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in _arrays(tree))


def _arrays(tree: Any) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(tree)))


def _promote_unless_complex(args: Any, /, *, dtype: Any = None, **options: Any) -> Any:
    """A cast to half precision would drop the imaginary part of a layer's input."""
    return promote_dtype(args, dtype=None if has_complex(args) else dtype, **options)


def warn_if_unused(traced: Any, dtype: Any) -> None:
    """Warn if a jaxpr has real matrix products or convolutions, and none of them is in `dtype`."""
    products = (x for x in equations(traced) if x.primitive.name in _PRODUCTS)
    used = {jnp.result_type(*(v.aval.dtype for v in x.invars)) for x in products}
    if dtype not in used and any(jnp.issubdtype(x, jnp.floating) for x in used):
        warnings.warn(
            f"precision={dtype.name!r} has reached none of the model's matrix products, as its "
            "own code gives them wider operands. Cast those to the dtype of its parameters.",
            stacklevel=1,
        )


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
