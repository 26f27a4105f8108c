"""Dtypes, shapes and shardings on the way into a rule, and gradients on the way out."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def widen(x: ArrayLike) -> jax.Array:
    """`x` in float32 if it is in half precision, and otherwise as it is."""
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if is_float(x) and x.dtype.itemsize < 4 else x


def cast(x: jax.Array, dtype: Any, weak: bool) -> jax.Array:
    """`x` in a float dtype. Results made of Python scalars alone stay weakly typed, as in JAX."""
    if not weak:
        return x.astype(dtype)
    return x if is_float(x) else x * 1.0


def is_sharded(like: Any) -> bool:
    """Whether a type names a mesh with explicit axes, on which JAX checks shardings."""
    return bool(like.sharding.mesh.explicit_axes)


def spread(x: ArrayLike, like: Any) -> jax.Array:
    """`x` with the shape and sharding of the type `like`, which `jnp.where` insists on."""
    x = jnp.broadcast_to(x, like.shape)
    return jax.sharding.reshard(x, like.sharding) if is_sharded(like) else x


def on_mesh_of(x: jax.Array, types: Iterable[Any]) -> jax.Array:
    """An array made outside the explicit mesh of one of `types`, replicated over that mesh."""
    meshes = [like.sharding.mesh for like in types if is_sharded(like)]
    if not meshes or is_sharded(jax.typeof(x)):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(meshes[0], jax.P()))


def vary_with(x: jax.Array, types: Iterable[Any]) -> jax.Array:
    """Under `shard_map`, let `x` vary along every mesh axis that one of `types` varies along.

    The transpose of this cast sums the gradient of a replicated weight over the devices.
    """
    wanted = {axis for like in types for axis in like.manual_axis_type.varying}
    missing = wanted - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def as_cotangent(grad: jax.Array, like: Any, what: str) -> jax.Array:
    """Undo broadcasting, and give `grad` the dtype and sharding of the argument typed `like`."""
    grad = jnp.asarray(grad)
    extra = grad.ndim - like.ndim
    if extra < 0 or any(
        size not in (1, got) for size, got in zip(like.shape, grad.shape[extra:], strict=True)
    ):
        raise ValueError(
            f"{what} has shape {grad.shape}. It must have the argument's shape {like.shape}, "
            "or one that the argument broadcasts to."
        )
    if grad.shape != like.shape:
        stretched = [i for i, size in enumerate(like.shape, extra) if size != grad.shape[i]]
        grad = jnp.sum(widen(grad), (*range(extra), *stretched), keepdims=True)
        grad = jnp.squeeze(grad, tuple(range(extra)))
    return with_weak_type(spread(grad.astype(like.dtype), like), like.weak_type)


def with_weak_type(x: jax.Array, weak: bool) -> jax.Array:
    """`x`, weakly typed or not. A weak type is a Python scalar's: it yields to any other dtype."""
    if jax.typeof(x).weak_type == weak:
        return x
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak, sharding=None)


def like_sharded(fn: Callable[..., Any], like: Any, out_sharding: Any = None) -> Callable[..., Any]:
    """`fn`, with results sharded as `out_sharding`, or as `like` along axes that keep their size.

    On a mesh with explicit axes, JAX has no sharding rule for many reshapes, gathers and scatters.
    """
    if not is_sharded(like):
        return fn

    def run(*args: Any) -> Any:
        def sharding(y: Any) -> Any:
            axes = zip(like.sharding.spec, like.shape, y.shape, strict=True)
            return like.sharding.update(spec=jax.P(*(s if m == n else None for s, m, n in axes)))

        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        shardings = out_sharding
        if shardings is None:
            shardings = jax.tree.map(sharding, jax.eval_shape(fn, *plain))
        axes = like.sharding.mesh.explicit_axes
        with jax.sharding.use_abstract_mesh(like.sharding.mesh):
            return jax.sharding.auto_axes(fn, axes=axes, out_sharding=shardings)(*args)

    return run


def is_spread(x: Any) -> bool:
    """Whether XLA may divide an array, or one of this type, among devices as it sees fit."""
    mesh = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def accumulator(dtype: Any) -> Any:
    """The dtype in which to sum numbers of `dtype`: at least float32 for floats."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
