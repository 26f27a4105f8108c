"""The passes of `grouped_matmul`, from the two products of the portable form or the CPU's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax import Array

from ferrax.kernels.portable.grouped import filled, locate
from ferrax.rules.arrays import accumulator, is_sharded


def forward(
    x: Array, kernels: Array, group_sizes: Array, precision: Any, form: ModuleType
) -> tuple[Array, Any]:
    return _product(x, kernels, group_sizes, False, precision, form), (x, kernels, group_sizes)


def backward(g: Array, saved: Any, precision: Any, form: ModuleType) -> dict[str, Array]:
    """The two gradients share no loop, so that of frozen kernels is dead code."""
    x, kernels, sizes = saved

    def of_kernels(x: Array, g: Array, sizes: Array) -> Array:
        groups = locate(sizes, x.shape[0])
        if not x.size or not kernels.size:
            return filled(groups, kernels.shape, accumulator(x.dtype), x)
        return form.kernels_gradient(x, g, groups, precision=precision)

    return {
        "x": _product(g, kernels, sizes, True, precision, form),
        "kernels": _on_any_mesh(of_kernels, jax.typeof(kernels).sharding.spec, x, g, sizes),
    }


def _product(
    x: Array, kernels: Array, sizes: Array, transpose: bool, precision: Any, form: ModuleType
) -> Array:
    def run(x: Array, kernels: Array, sizes: Array) -> Array:
        groups = locate(sizes, x.shape[0])
        if not x.size or not kernels.size:
            return filled(groups, (x.shape[0], kernels.shape[1 if transpose else 2]), x.dtype, x)
        return form.product(x, kernels, groups, transpose=transpose, precision=precision)

    return _on_any_mesh(run, jax.typeof(x).sharding.spec[:1], x, kernels, sizes)


def _on_any_mesh(fn: Callable[..., Array], spec: Any, *arrays: Array) -> Array:
    """`fn(*arrays)`, sharded as `spec`. Explicit axes have no rules for its gathers."""
    like = jax.typeof(arrays[0])
    if not is_sharded(like):
        return fn(*arrays)
    mesh, sharding = like.sharding.mesh, like.sharding.update(spec=jax.P(*spec))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)
