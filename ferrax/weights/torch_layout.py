"""Converting the names and layouts of a PyTorch `state_dict` to those of NNX."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from ferrax.weights.names import join, walk

NameMap = bool | Mapping[str, str | None] | Callable[[str], str | None]
Tensors = dict[str, np.ndarray]

_NORM = {"weight": "scale", "running_mean": "mean", "running_var": "var"}
_NORMS_OF_MANY_AXES = (nnx.LayerNorm, nnx.RMSNorm)
_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose)
_WIDTHS = ("out_features", "num_features", "features", "hidden_features")
_RENAMED: dict[Any, Mapping[str, str]] = {
    (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm): _NORM,
    nnx.Embed: {"weight": "embedding"},
    nnx.PReLU: {"weight": "negative_slope"},
    nnx.MultiHeadAttention: {
        "q_proj_weight": "query.weight",
        "k_proj_weight": "key.weight",
        "v_proj_weight": "value.weight",
        "out_proj.weight": "out.weight",
        "out_proj.bias": "out.bias",
    },
}


def converted(
    model: nnx.Module, tensors: Tensors, names: NameMap, flattened: Mapping[str, Sequence[int]]
) -> Tensors:
    """Convert `tensors` for `model`.

    A tensor that fits no layer keeps its name or its shape, so that `load` reports it.
    """
    renamed: Tensors = {}
    for name, x in tensors.items():
        new = _renamed(name, names)
        if new in renamed:
            raise ValueError(f"from_torch= gives two tensors the name {new!r}. Map each apart.")
        if new is not None and not new.endswith("num_batches_tracked"):
            renamed[new] = x
    modules = {path: x for path, x in walk(model) if isinstance(x, nnx.Module)}
    for path in flattened:
        if not isinstance(modules.get(path), (nnx.Linear, *_NORMS_OF_MANY_AXES)):
            raise ValueError(
                f"flattened= names {path!r}, which is no linear layer, layer norm or RMS norm of "
                "the model."
            )
    for path, module in modules.items():
        start = f"{path}." if path else ""
        own = {k[len(start) :]: renamed.pop(k) for k in list(renamed) if k.startswith(start)}
        _convert(module, own, path)
        if path in flattened:
            by_input = {"kernel"} if isinstance(module, nnx.Linear) else {"scale", "bias"}
            for name in by_input & own.keys():
                own[name] = _channels_last(own[name], flattened[path], path)
        renamed |= {join(path, name): x for name, x in own.items()}
    return renamed


def refuse_unnamed_flattening(model: nnx.Module, loaded: Collection[str]) -> None:
    """Raise if a linear layer that is loaded seems to read a flattened image.

    It does if no other layer gives its number of inputs, and that is a multiple of the channels of
    a convolution. Its weights would fit, and be in the wrong order.
    """
    modules = {path: x for path, x in walk(model) if isinstance(x, nnx.Module)}
    channels = {x.out_features for x in modules.values() if isinstance(x, _CONVOLUTIONS)} - {1}
    for path, layer in modules.items() if channels else ():
        if not isinstance(layer, nnx.Linear) or join(path, "kernel") not in loaded:
            continue
        others = (x for x in modules.values() if x is not layer)
        inputs, widths = layer.in_features, [vars(x).get(name) for x in others for name in _WIDTHS]
        if inputs not in widths and any(inputs % count == 0 for count in channels):
            raise ValueError(
                f"{path} has {inputs} inputs, so it seems to read a flattened image, whose order "
                f"differs in PyTorch. Pass flattened={{{path!r}: (channels, height, width)}}, or "
                "flattened={} if no layer reads one. The model is unchanged."
            )


def _renamed(name: str, names: NameMap) -> str | None:
    if isinstance(names, bool):
        return name
    if callable(names):
        return names(name)
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        if (start := ".".join(parts[:length])) in names:
            return None if names[start] is None else join(names[start], *parts[length:])
    return name


def _convert(module: Any, own: Tensors, path: str) -> None:
    for kinds, names in _RENAMED.items():
        if isinstance(module, kinds):
            own.update({new: own.pop(old) for old, new in names.items() if old in own})
    if isinstance(module, nnx.MultiHeadAttention):
        for kind in ("weight", "bias"):
            if f"in_proj_{kind}" in own:
                thirds = np.array_split(own.pop(f"in_proj_{kind}"), 3)
                own.update(
                    zip((f"{p}.{kind}" for p in ("query", "key", "value")), thirds, strict=True)
                )
    elif isinstance(module, nnx.PReLU) and np.size(own.get("negative_slope", ())) == 1:
        own["negative_slope"] = own["negative_slope"].reshape((1,) * module.negative_slope.ndim)
    elif isinstance(module, _NORMS_OF_MANY_AXES):  # NNX keeps the features of all axes in one
        own.update({name: own[name].ravel() for name in {"scale", "bias"} & own.keys()})
    elif hasattr(module, "dense_h") or hasattr(module, "cells"):
        _recurrent(module, own, path)
    elif np.ndim(own.get("weight", 0)) >= 2:
        _kernel(module, own)


def _kernel(module: Any, own: Tensors) -> None:
    spatial = tuple(range(2, own["weight"].ndim))
    if isinstance(module, nnx.Linear):
        own["kernel"] = own.pop("weight").T
    elif isinstance(module, nnx.LinearGeneral):
        own["kernel"] = own.pop("weight").T
        if own["kernel"].shape == (math.prod(module.in_features), math.prod(module.out_features)):
            own["kernel"] = own["kernel"].reshape(*module.in_features, *module.out_features)
        if np.size(own.get("bias", ())) == math.prod(module.out_features):
            own["bias"] = own["bias"].reshape(module.out_features)
    elif isinstance(module, nnx.Conv) or getattr(module, "transpose_kernel", False):
        own["kernel"] = own.pop("weight").transpose(*spatial, 1, 0)
    elif isinstance(module, nnx.ConvTranspose):
        own["kernel"] = np.flip(own.pop("weight"), spatial).transpose(*spatial, 0, 1)


def _recurrent(module: Any, own: Tensors, path: str) -> None:
    """PyTorch has two biases where NNX has one, and the same order of gates."""
    directions = 2 if getattr(module, "bidirectional", False) else 1
    for name in list(own):
        found = re.fullmatch(r"weight_ih(?:_l(\d+)(_reverse)?)?", name)
        suffix = name.removeprefix("weight_ih")
        if not found or f"weight_hh{suffix}" not in own:
            continue
        index = int(found[1] or 0) * directions + bool(found[2])
        cells = getattr(module, "cells", [module])
        if index >= len(cells) or (found[2] and directions == 1):
            continue
        start = f"cells.{index}" if hasattr(module, "cells") else ""
        own[join(start, "dense_i.kernel")] = own.pop(name).T
        own[join(start, "dense_h.kernel")] = hidden = own.pop(f"weight_hh{suffix}").T
        first, second = (
            own.pop(f"bias_{k}{suffix}", np.zeros_like(hidden[0])) for k in ("ih", "hh")
        )
        if hidden.shape[1] == 3 * len(hidden) and second[-len(hidden) :].any():
            raise ValueError(
                f"The GRU {path!r} has a bias inside its reset gate, the last third of bias_hh, "
                "for which NNX's GRU has no place. It loads only if that part is zero."
            )
        owner = "dense_h" if cells[index].dense_i.bias is None else "dense_i"
        own[join(start, owner, "bias")] = first + second


def _channels_last(kernel: np.ndarray, image: Sequence[int], path: str) -> np.ndarray:
    if math.prod(image) != len(kernel):
        raise ValueError(f"{path} reads {len(kernel)} numbers, not an image of {tuple(image)}.")
    return np.moveaxis(kernel.reshape(*image, -1), 0, -2).reshape(kernel.shape)
