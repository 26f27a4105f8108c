"""Reading a ResNet's configuration and weights as timm stores them."""

import math
import re
import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple

from flax import nnx

from ferrax._util.arguments import is_count, require_counts
from ferrax.models.pretrained.hub import Pretrained
from ferrax.weights.names import Weights
from ferrax.weights.storage import fill
from ferrax.weights.torch_layout import converted

# These only regularize timm's own training.
_NO_EFFECT = {"drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_TOP_LAYERS = {"conv1": "stem.conv", "bn1": "stem.norm", "fc": "head"}
_BLOCK_LAYERS = {
    **{f"conv{i + 1}": f"branch.{i}.conv" for i in range(3)},
    **{f"bn{i + 1}": f"branch.{i}.norm" for i in range(3)},
    "downsample.0": "shortcut.conv",
    "downsample.1": "shortcut.norm",
}


class Config(NamedTuple):
    depth: int
    num_classes: int
    in_channels: int
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    image_size: tuple[int, ...] | None


def read_config(pretrained: Pretrained, depths: Collection[int], *, needs_head: bool) -> Config:
    """The settings in `config.json`. Any that changes timm's output and not ours is an error."""
    config, where = pretrained.config, f"config.json of {pretrained.name}"
    known = {f"resnet{depth}": depth for depth in depths}
    architecture = config.get("architecture")
    if not isinstance(architecture, str) or architecture not in known:
        if architecture is not None:
            found = f"has the architecture {reprlib.repr(architecture)}"
        elif "model_type" in config:
            found = f"is a {reprlib.repr(config['model_type'])} model of transformers"
        else:
            found = "names no architecture in its config.json"
        raise ValueError(
            f"{pretrained.name} {found}. ResNet loads timm's {', '.join(known)}, "
            "such as 'timm/resnet18.a1_in1k'."
        )

    # Older files have no pretrained_cfg, and keep its fields at the top.
    data, arguments = config.get("pretrained_cfg", config), config.get("model_args") or {}
    if not isinstance(data, dict) or not isinstance(arguments, dict):
        raise ValueError(f"pretrained_cfg and model_args in the {where} must be JSON objects.")
    options = {"global_pool": config.get("global_pool", "avg")} | arguments
    for name in options.keys() - _NO_EFFECT - {"in_chans", "num_classes"}:
        if (name, options[name]) != ("global_pool", "avg"):
            raise ValueError(
                f"The {where} sets {reprlib.repr(name)} to {reprlib.repr(options[name])}, which "
                f"ResNet does not support. Choose a plain {architecture}."
            )

    classes: Any = (data | config | arguments).get("num_classes", 1000)
    if needs_head:
        if classes == 0:
            raise ValueError(f"{pretrained.name} has no head. Pass num_classes= for a new one.")
        require_counts(**{f"num_classes in the {where}": classes})
    size = _numbers(data, "input_size", where)
    if size and (len(size) != 3 or not all(map(is_count, size))):
        raise ValueError(f"input_size in the {where} must be [channels, height, width].")
    channels = arguments.get("in_chans", size[0] if size else 3)
    require_counts(**{f"in_chans in the {where}": channels})
    mean, std = _numbers(data, "mean", where), _numbers(data, "std", where)
    if any(x and len(x) not in (1, channels) for x in (mean, std)) or (std and min(std) <= 0):
        raise ValueError(
            f"mean and std in the {where} must have one number for each of {channels} channels, "
            "and std must be positive."
        )
    return Config(known[architecture], classes, channels, mean, std, size and size[1:])


def load(model: nnx.Module, pretrained: Pretrained, *, with_head: bool) -> None:
    """Fill the model. Without `with_head`, its head stays as it is."""
    weights, tensors = Weights(model), pretrained.tensors()
    if not with_head:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("fc.")}
    found: dict[str, Any] = converted(model, tensors, _own_name, {})
    if not with_head:
        found |= {name: x for name, x in weights.arrays.items() if name.startswith("head.")}
    fill(weights, found, f"The weights of {pretrained.name} do not fit its config.json.")


def _own_name(name: str) -> str:
    """From `layer2.0.bn1.weight` to `stages.1.layers.0.branch.0.norm.weight`."""
    layer, _, weight = name.rpartition(".")
    if (block := re.fullmatch(r"layer([1-4])\.(\d+)\.(.+)", layer)) and block[3] in _BLOCK_LAYERS:
        return f"stages.{int(block[1]) - 1}.layers.{block[2]}.{_BLOCK_LAYERS[block[3]]}.{weight}"
    return f"{_TOP_LAYERS[layer]}.{weight}" if layer in _TOP_LAYERS else name


def _numbers(data: dict[str, Any], name: str, where: str) -> tuple[Any, ...] | None:
    if (values := data.get(name)) is None:
        return None
    listed = values if isinstance(values, list) else []
    if not listed or not all(type(x) in (int, float) and abs(x) < math.inf for x in listed):
        raise ValueError(
            f"{name} in the {where} must be a list of numbers, not {reprlib.repr(values)}."
        )
    return tuple(values)
