"""The passes of `grouped_matmul`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from ferrax.kernels.portable import grouped as portable
from ferrax.rules.arrays import accumulator, is_sharded


def product(
    x: Array, kernels: Array, sizes: Array, precision: Any, transpose: bool = False
) -> Array:
    """Each row of `x` times its group's kernel, or times the transpose of that."""

    def run(x: Array, kernels: Array, sizes: Array) -> Array:
        groups = portable.locate(sizes, len(x))
        if not x.size or not kernels.size:
            shape = len(x), kernels.shape[1 if transpose else 2]
            return portable.filled(groups, shape, x.dtype, x)
        return portable.product(x, kernels, groups, transpose, precision)

    return _on_any_mesh(run, jax.typeof(x).sharding.spec[:1], x, kernels, sizes)


def kernels_gradient(x: Array, g: Array, sizes: Array, like: Any, precision: Any) -> Array:
    """The gradient of the kernels, which have the type `like`."""

    def run(x: Array, g: Array, sizes: Array) -> Array:
        groups = portable.locate(sizes, len(x))
        if not x.size or not like.size:
            return portable.filled(groups, like.shape, accumulator(x.dtype), x)
        return portable.kernels_gradient(x, g, groups, precision)

    return _on_any_mesh(run, like.sharding.spec, x, g, sizes)


def _on_any_mesh(fn: Callable[..., Array], spec: Any, *arrays: Array) -> Array:
    """`fn(*arrays)`, sharded as `spec`. Explicit axes have no rules for its gathers."""
    like = jax.typeof(arrays[0])
    if not is_sharded(like):
        return fn(*arrays)
    mesh, sharding = like.sharding.mesh, like.sharding.update(spec=jax.P(*spec))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)
