"""Adding low-rank adapters to a model's linear layers, and folding them into its kernels.

A module may map the names of its children to one of these, in its `_lora_exceptions`:

- `"whole"`: It is trained and saved whole, as the new head of a classifier must be. `quantize`
  leaves it alone.
- `"skip"`: `add_lora` and `quantize` leave it alone, but it takes an adapter from a file.
"""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax._util.arguments import require_between, require_counts, require_model
from ferrax._util.nodes import dotted
from ferrax.nn._kernel_readers import follow_adapters
from ferrax.nn.embedding import trained_rows
from ferrax.nn.linear import (
    Adapter,
    GroupedLinear,
    Linear,
    _Projection,
    adapter_of,
    matrix_shape,
    merged_kernel,
)
from ferrax.nn.quantized_kernel import is_quantized
from ferrax.rules.arrays import accumulator

FIELDS = ("kernel", "bias", "scale")  # the parameters of a layer that may be trained whole


def add_lora(
    model: nnx.Module,
    rank: int = 8,
    alpha: float = 16,
    targets: str | Sequence[str] | None = None,
    *,
    rngs: nnx.Rngs,
) -> None:
    """Give linear layers a low-rank adapter, in place: y = x @ (kernel + alpha / rank * a @ b).

    `a` and `b` are `nnx.LoRAParam`s of at least float32. `b` starts at 0, so the model's outputs
    do not change. From then on `fit` trains only the adapters, unless you pass it `frozen=`. In a
    loop of your own, differentiate with respect to `nnx.LoRAParam`.

    >>> layer = Linear(3, 5, rngs=nnx.Rngs(0))
    >>> add_lora(layer, rank=2, rngs=nnx.Rngs(1))
    >>> layer.lora.lora_a.shape, layer.lora.lora_b.shape
    ((3, 2), (2, 5))

    Args:
        model: Any NNX module. Its `Linear` layers and attention projections may be Ferrax's or
            Flax's, and may be stacked for `nnx.scan`.
        rank: The number of columns of `a`, and of rows of `b`.
        alpha: The update is scaled by `alpha / rank`.
        targets: Parts of the layers' paths, such as `["query", "value"]` or `"blocks.0"`. By
            default every linear layer, and each expert but not their router. The head of a
            pretrained classifier gets no adapter: its own parameters become `nnx.LoRAParam`s, so
            it is trained whole.
        rngs: Draws `a` as PEFT does, uniformly within 1 / sqrt(in_features) of 0.

    An adapted layer runs `ops.lora`. A method of your own that reads `layer.kernel`, in a subclass
    of Ferrax's `Linear` or in a module that holds the layer, gets the kernel plus the update, which
    takes more memory. Outside the model's methods, `layer.kernel` is the base kernel until
    `merge_lora`, so `fit` refuses a loss that reads it in place of calling the layer.
    If you pass `frozen=` to `fit`, it freezes just what that names.
    """
    require_model(model)
    require_counts(rank=rank)
    require_between(0, math.inf, alpha=alpha)
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, not {type(rngs).__name__}. Pass nnx.Rngs(0).")
    layers = selected_layers(model, targets, "take an adapter")
    if taken := [path for path, layer in layers.items() if hasattr(layer, "lora")]:
        raise ValueError(
            f"{taken[0] or 'The layer'} already has an adapter. "
            "Fold it in with merge_lora first, or choose other targets."
        )
    for layer in layers.values():
        *stack, inputs, outputs = matrix_shape(layer)
        dtype, bound = accumulator(layer.kernel.dtype), inputs**-0.5
        # Drawn flat, the numbers are the same, and XLA compiles in a third of the time.
        a = jax.random.uniform(
            rngs.params(), (math.prod(stack) * inputs * rank,), dtype, -bound, bound
        )
        b = jnp.zeros((*stack, rank, outputs), dtype)
        attach(layer, a.reshape(*stack, inputs, rank), b, alpha / rank)
    train_whole(model)
    follow_adapters(model)


def merge_lora(model: nnx.Module) -> None:
    """Add each adapter's update to its kernel and remove the adapter, in place.

    The sum is computed in at least float32 and rounded once, to the kernel's dtype. The rows from
    a language model's `train_tokens` are written into its tables.

    >>> layer = Linear(3, 5, rngs=nnx.Rngs(0))
    >>> add_lora(layer, rngs=nnx.Rngs(1))
    >>> merge_lora(layer)
    >>> sorted(nnx.state(layer))
    ['bias', 'kernel']

    In bfloat16, rounding the sum loses the smallest updates. For the best merged model, load the
    base in float32 and then the adapter. A layer with a 4-bit kernel is refused.
    """
    require_model(model)
    layers = adapted_layers(model)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no adapters to merge. add_lora adds them.")
    if quantized := [path for path, layer in layers.items() if is_quantized(layer)]:
        raise ValueError(
            f"{quantized[0] or 'The layer'} has a 4-bit kernel, which would round most of its "
            "update away. For a pretrained model, fx.models.merge_adapter merges saved ones "
            "into the original weights. Otherwise load them onto the model before it is "
            "quantized, and merge there."
        )
    for layer in layers.values():
        # A new variable, as a layer that shares this kernel does not share the adapter.
        layer.kernel = layer.kernel.replace(merged_kernel(layer))
        detach(layer)
    for table in tables_with_rows(model).values():
        rows = table.trained
        table.embedding = table.embedding.replace(
            rows.written(table.embedding[...], 0, rows.values)
        )
        del table.trained
    follow_adapters(model)
    for _, layer in list(nnx.iter_modules(model)):
        if hasattr(layer, "_has_merged_adapters"):  # its weights are no longer its checkpoint's
            setattr(layer, "_has_merged_adapters", True)  # noqa: B010
        for field in FIELDS:
            if isinstance(getattr(layer, field, None), nnx.LoRAParam):
                _retype(layer, field, nnx.Param)


def train_whole(model: nnx.Module, paths: Collection[str] = ()) -> None:
    """Make `nnx.LoRAParam`s of these parameters, and of the layers that are trained whole."""
    modules, heads = list(nnx.iter_modules(model)), _exceptions(model, "whole")
    for path, layer in modules:
        for field in FIELDS:
            chosen = path in heads or dotted((*path, field)) in paths
            if chosen and isinstance(getattr(layer, field, None), nnx.Param):
                _retype(layer, field, nnx.LoRAParam)


def _retype(layer: nnx.Module, field: str, kind: type[nnx.Param]) -> None:
    param = getattr(layer, field)
    setattr(layer, field, kind(param.get_raw_value(), **param.get_metadata()))


def adapted_layers(model: nnx.Module) -> dict[str, Any]:
    """The layers that have an adapter, by path."""
    return {dotted(path): layer for path, layer in nnx.iter_modules(model) if adapter_of(layer)}


def tables_with_rows(model: nnx.Module) -> dict[str, Any]:
    """The embeddings that have trained rows, by path."""
    return {dotted(path): layer for path, layer in nnx.iter_modules(model) if trained_rows(layer)}


def adaptable_layers(model: nnx.Module) -> dict[str, Any]:
    """The linear layers that run an adapter if they are given one, by path."""
    layers = _linear_layers(model, "whole")
    return {path: layer for path, layer in layers.items() if adapted_class(layer)}


def attach(layer: Any, a: Array, b: Array, scale: float) -> None:
    """Give one of the `adaptable_layers` an adapter. Flax's layers know of none, so become ours."""
    own, wanted = type(layer), adapted_class(layer)
    layer.lora = nnx.data(Adapter(a, b, float(scale), None if own is wanted else own))
    object.__setattr__(layer, "__class__", wanted)


def detach(layer: Any) -> None:
    if layer.lora.flax_class and not is_quantized(layer):
        object.__setattr__(layer, "__class__", layer.lora.flax_class)
    del layer.lora


def adapted_class(layer: Any) -> type | None:
    """The class that computes what `layer` does and runs an adapter too, if there is one."""
    if getattr(layer, "preferred_element_type", None) is not None:
        return None
    if isinstance(layer, Linear | _Projection | GroupedLinear):
        return type(layer)
    if type(layer) is nnx.Linear and layer.dot_general is jax.lax.dot_general:
        return Linear
    if type(layer) is nnx.LinearGeneral and not layer.batch_axis:
        over_last_axes = tuple(layer.axis) == tuple(range(-len(layer.axis), 0))
        if over_last_axes and layer.dot_general is None and layer.dot_general_cls is None:
            return _Projection
    return None


def _exceptions(model: nnx.Module, *kinds: str) -> list[tuple[Any, ...]]:
    """The paths that the modules' `_lora_exceptions` map to one of `kinds`."""
    return [
        (*path, name)
        for path, module in nnx.iter_modules(model)
        for name, kind in getattr(module, "_lora_exceptions", {}).items()
        if kind in kinds
    ]


def _linear_layers(model: nnx.Module, *kinds: str) -> dict[str, Any]:
    """Every linear layer by path, but for the exceptions of these kinds."""
    modules, excluded = list(nnx.iter_modules(model)), _exceptions(model, *kinds)
    return {
        dotted(path): module
        for path, module in modules
        if isinstance(module, nnx.Linear | nnx.LinearGeneral)
        and not any(path[: len(prefix)] == prefix for prefix in excluded)
    }


def selected_layers(
    model: nnx.Module, targets: str | Sequence[str] | None, purpose: str
) -> dict[str, Any]:
    """The layers that `targets` names, by path. Errors say that a layer cannot `purpose`."""
    layers = _linear_layers(model, "whole", "skip")
    if targets is not None and layers:
        chosen: set[str] = set()
        for target in [targets] if isinstance(targets, str) else targets:
            if not (matches := {path for path in layers if f".{target}." in f".{path}."}):
                names = sorted({path.rpartition(".")[2] for path in layers})
                raise ValueError(
                    f"targets has {target!r}, which matches no layer that can {purpose}. "
                    f"Their paths end in: {', '.join(names)}."
                )
            chosen |= matches
        layers = {path: layer for path, layer in layers.items() if path in chosen}
    normalized = [  # these rewrite the kernel at each call, so a merged update would act otherwise
        id(layer)
        for _, module in nnx.iter_modules(model)
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
        for _, layer in nnx.iter_modules(module)
    ]
    if others := [
        path for path, x in layers.items() if id(x) in normalized or not adapted_class(x)
    ]:
        message = (
            f"{', '.join(others)} cannot {purpose}: it needs Flax's own class or a subclass "
            "of ferrax.nn.Linear, on the last axes, with no dot_general, preferred_element_type, "
            "WeightNorm or SpectralNorm."
        )
        if targets is not None:
            raise ValueError(f"{message} Choose other targets.")
        warnings.warn(f"{message} To silence this, pass targets=.", stacklevel=3)
    layers = {path: layer for path, layer in layers.items() if path not in others}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no linear layer that can {purpose}.")
    return layers
