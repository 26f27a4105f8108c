"""How PEFT stores the adapters of a layer's experts.

transformers 5 holds the experts as two parameters of one module, which PEFT wraps once for each.
The tensors are named after that module, and those of the inner wrapper after its `base_layer`. A is
`(experts * rank, in)` and B is `(out, rank * experts)`. Here they become tensors that are named
after their parameter, `(experts, rank, in)` and `(experts, out, rank)`.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrax.nn import lora
from ferrax.nn.linear import GroupedLinear

_INNER, _OUTER = "gate_up_proj", "down_proj"
_STORED = re.compile(r"(.+\.experts)(\.base_layer)?\.lora_A\.weight")
_UNFUSED_LAYER = re.compile(r"\.experts\.\d+\.|\.block_sparse_moe\.")
_UNFUSED = {"gate_proj", "up_proj"}


def target(name: str) -> str:
    """What PEFT's patterns match for a layer. It adapts a router as a parameter."""
    return f"{name}.weight" if name.endswith(".mlp.gate") else name


def to_peft(arrays: Mapping[str, np.ndarray], names: Collection[str]) -> dict[str, np.ndarray]:
    """`arrays`, with the tensors of the parameters `names` as PEFT stores them."""
    stored = dict(arrays)
    for name in names:
        module, _, parameter = name.rpartition(".")
        module += ".base_layer" * (parameter == _INNER and f"{module}.{_OUTER}" in names)
        a, b = (stored.pop(f"{name}.lora_{part}.weight") for part in "AB")
        stored[f"{module}.lora_A.weight"] = a.reshape(-1, a.shape[-1])
        stored[f"{module}.lora_B.weight"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
    return stored


def from_peft(
    stored: Mapping[str, np.ndarray], config: Mapping[str, Any], model: Any, path: Path
) -> dict[str, np.ndarray]:
    """The reverse of `to_peft`. A tensor that fits no layer stays, for the caller to refuse."""
    layers = lora.adaptable_layers(model).items()
    # The two parameters never have the same shape, so that tells which one a tensor is for.
    by_shape = {
        lora.matrix_shape(layer)[-2:]: (own.rpartition(".")[2], lora.matrix_shape(layer)[-3])
        for own, layer in layers
        if isinstance(layer, GroupedLinear)
    }
    if name := next(filter(_UNFUSED_LAYER.search, stored), None):
        raise ValueError(
            f"{path} names its experts and routers as transformers 4 did, such as {name!r}. Load "
            "it with transformers 5 and PEFT, and save it again."
        )
    arrays = dict(stored)
    for match in filter(None, map(_STORED.fullmatch, stored)):
        _require_layout(config, path)
        keys = match[0], match[0].replace("lora_A", "lora_B")
        a, b = (stored.get(key, np.empty(0)) for key in keys)
        parameter, experts = by_shape.get((*a.shape[1:], *b.shape[:1]), ("", 0))
        if experts and len(a) and len(a) % experts == 0 and b.shape[1:] == a.shape[:1]:
            del arrays[keys[0]], arrays[keys[1]]
            name = f"{match[1]}.{parameter}"
            arrays[f"{name}.lora_A.weight"] = a.reshape(experts, -1, a.shape[1])
            arrays[f"{name}.lora_B.weight"] = b.reshape(len(b), -1, experts).transpose(2, 0, 1)
    return arrays


def _require_layout(config: Mapping[str, Any], path: Path) -> None:
    version = re.match(r"0\.(\d+)", str(config.get("peft_version")))
    if version and int(version[1]) < 19:
        raise ValueError(
            f"{path} has adapters for experts from peft_version {config['peft_version']!r}, whose "
            "layout changed in 0.19. Merge it with that version's merge_and_unload, and load the "
            "merged model."
        )


def are_meant(endings: Collection[str], every: Collection[str]) -> bool:
    """Whether PEFT would take one of these targets for the experts, by their older names."""
    return bool(_UNFUSED & set(endings)) and any(
        name.endswith(f"experts.{_INNER}") for name in every
    )
