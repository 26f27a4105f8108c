"""Reading a ResNet's configuration and weight names as timm stores them."""

import math
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ferrax._util.arguments import is_count, require_counts
from ferrax.models.pretrained.hub import Pretrained
from ferrax.models.pretrained.tensors import Place

# These only regularize timm's own training.
_NO_EFFECT = {"drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}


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


def to_json(depth: int, classes: int, channels: int, loaded: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `read_config`, as changes to the `config.json` that was loaded."""
    arguments = (loaded.get("model_args") or {}) | {"in_chans": channels, "num_classes": classes}
    fields = {"architecture": f"resnet{depth}", "num_classes": classes, "model_args": arguments}
    return fields if loaded else fields | {"pretrained_cfg": {"num_classes": classes}}


def renamed(name: str) -> str | None:
    """A stored tensor's name as `names` has it, or `None` if `ResNet` has no use for the tensor."""
    return None if name.endswith("num_batches_tracked") else name


def names(counts: Sequence[int], bottleneck: bool) -> dict[str, Place]:
    """The place of each of timm's layers in a `ResNet` with this many blocks in each stage."""
    paths = {"conv1": "stem.conv", "bn1": "stem.norm", "fc": "head"}
    for stage, count in enumerate(counts):
        for block in range(count):
            pairs = {f"branch.{i}": (f"conv{i + 1}", f"bn{i + 1}") for i in range(2 + bottleneck)}
            if block == 0 and (stage or bottleneck):
                pairs["shortcut"] = ("downsample.0", "downsample.1")
            theirs, ours = f"layer{stage + 1}.{block}", f"stages.{stage}.layers.{block}"
            for own, (conv, norm) in pairs.items():
                paths[f"{theirs}.{conv}"] = f"{ours}.{own}.conv"
                paths[f"{theirs}.{norm}"] = f"{ours}.{own}.norm"
    return {name: Place((path,)) for name, path in paths.items()}


def _numbers(data: dict[str, Any], name: str, where: str) -> tuple[Any, ...] | None:
    if (values := data.get(name)) is None:
        return None
    listed = values if isinstance(values, list) else []
    if not listed or not all(type(x) in (int, float) and abs(x) < math.inf for x in listed):
        raise ValueError(
            f"{name} in the {where} must be a list of numbers, not {reprlib.repr(values)}."
        )
    return tuple(values)
