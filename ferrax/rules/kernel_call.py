"""A primitive that is lowered as a kernel on one platform, and as portable code anywhere else.

`jax.lax.platform_dependent` cannot do this for a library or FFI kernel. In an export for several
platforms it lowers each branch for all of them, which fails. An export for one platform refuses
custom calls too, as their interface may change. So every export gets the portable code.

XLA cannot divide a TPU's kernel among devices. Only `shard_map` can, which needs the mesh while
tracing, so a program that is spread without one gets the portable code too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

KERNEL_CALL = "ferrax_kernel"
LEFT_OUT = "ferrax_kernel_left_out"  # the scope of portable code that was lowered in its place

_primitive = Primitive(KERNEL_CALL)
_primitive.multiple_results = True


def kernel_call(
    platform: str, kernel: Callable[..., Any], portable: Callable[..., Any], *args: Any
) -> Any:
    """`kernel(*args)` or `portable(*args)`. They return equal types, and close over no tracer."""
    traced, shapes = jax.make_jaxpr(kernel, return_shape=True)(*args)
    outputs = _primitive.bind(
        *jax.tree.leaves(args),
        platform=platform,
        kernel=traced,
        portable=jax.make_jaxpr(portable)(*args),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


@_primitive.def_impl
def _run(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *args: _primitive.bind(*args, **params))(*args)


@_primitive.def_effectful_abstract_eval
def _output_types(*args: Any, platform: str, kernel: Any, portable: Any) -> Any:
    return kernel.out_avals, {*kernel.effects, *portable.effects}


def _lower(context: Any, *args: Any, platform: str, kernel: Any, portable: Any) -> Any:
    module = context.module_context
    fits = tuple(module.platforms) == (platform,) and not module.lowering_parameters.for_export
    if platform == "tpu" and all(x.sharding.mesh.empty for x in context.avals_in):
        fits &= getattr(module.axis_context, "num_devices", None) == 1
    fn = jaxpr_as_fun(kernel) if fits else jax.named_scope(LEFT_OUT)(jaxpr_as_fun(portable))
    return mlir.lower_fun(fn)(context, *args)


def _batch(
    args: Sequence[Any], axes: Sequence[int | None], *, platform: str, kernel: Any, portable: Any
) -> tuple[Any, list[int]]:
    both = (jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)) for jaxpr in (kernel, portable))
    outputs = kernel_call(platform, *both, *args)  # type: ignore[call-arg]
    return outputs, [0] * len(outputs)


mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
