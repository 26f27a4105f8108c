"""The linear layer, and the low-rank adapter that it may hold."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax import ops
from ferrax.nn.module import Module


class Adapter(nnx.Module):
    """The update `scale * lora_a @ lora_b` that `add_lora` gives a layer, as its `lora`.

    Attributes:
        layer_class: The class that the layer returns to when the adapter is removed.
    """

    def __init__(self, a: Array, b: Array, scale: float, layer_class: type) -> None:
        self.lora_a, self.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)
        self.scale, self.layer_class = scale, layer_class


def adapter_of(layer: Any) -> Adapter | None:
    adapter = getattr(layer, "lora", None)
    return adapter if isinstance(adapter, Adapter) else None


def merged_kernel(layer: Any) -> Array:
    """A layer's kernel plus the update of its adapter, if it has one."""
    kernel, adapter = layer.kernel[...], adapter_of(layer)
    if adapter is None:
        return kernel
    merged = _updated(kernel, adapter.lora_a[...], adapter.lora_b[...], adapter.scale)
    placed = not isinstance(kernel, jax.core.Tracer) and getattr(kernel, "committed", False)
    return jax.device_put(merged, kernel.sharding) if placed else merged


@jax.jit
def _updated(kernel: Array, a: Array, b: Array, scale: float) -> Array:
    if a.ndim > 2:  # one layer of a stack at a time, as all their float32 updates may not fit
        return jax.lax.map(lambda layer: _updated(*layer, scale), (kernel, a, b))
    update = jnp.matmul(a, b, precision="highest").reshape(kernel.shape)
    return (kernel + scale * update).astype(kernel.dtype)


def project(layer: Any, x: Array, kernel: Array, **options: Any) -> Array:
    """x @ kernel, plus the update of the layer's adapter if it has one."""
    if (adapter := adapter_of(layer)) is None:
        return ops.matmul(x, kernel, precision=layer.precision, **options)
    # A float32 adapter would otherwise widen a half-precision kernel and its product.
    a, b = (p[...].astype(kernel.dtype) for p in (adapter.lora_a, adapter.lora_b))
    sharding = options.get("out_sharding")
    return ops.lora(
        x, kernel, a, b, scale=adapter.scale, precision=layer.precision, out_sharding=sharding
    )


class Linear(Module, nnx.Linear):
    """y = x @ kernel + bias, with the arguments and parameters of `nnx.Linear`.

    It maps `(..., in_features)` to `(..., out_features)`, and the kernel is
    `(in_features, out_features)`. `dot_general=` is not supported.

    >>> Linear(3, 2, rngs=nnx.Rngs(0))(jnp.ones((5, 3))).shape
    (5, 2)
    """

    @functools.wraps(nnx.Linear.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dot_general is not jax.lax.dot_general:
            raise NotImplementedError(
                "Linear does not support dot_general=, which would replace its gradient rule. "
                "Use nnx.Linear for this layer."
            )

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if jnp.shape(inputs)[-1:] != (self.in_features,):
            raise ValueError(
                f"Linear({self.in_features}, {self.out_features}) expects {self.in_features} "
                f"features on the last axis, but the input has shape {jnp.shape(inputs)}. "
                "Reshape the input, or change in_features."
            )
        bias = None if self.bias is None else self.bias[...]
        inputs, kernel, bias = self.promote_dtype(
            (inputs, self.kernel[...], bias), dtype=self.dtype
        )
        y = project(
            self,
            inputs,
            kernel,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )
        return y if bias is None else ops.add(y, bias)
