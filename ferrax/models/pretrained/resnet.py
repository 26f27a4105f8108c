"""The configuration and the weight names of a ResNet as transformers stores it. See also `timm`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place

_CLASSIFIER = "ResNetForImageClassification"


def options(
    config: Fields, layouts: Mapping[int, tuple[Sequence[int], bool]], new_head: bool
) -> dict[str, Any]:
    """The depth and the channels. Only the standard networks in `layouts` are supported."""
    config.architecture((_CLASSIFIER, *["ResNetModel"] * new_head))
    config.forbid("downsample_in_first_stage", "downsample_in_bottleneck")
    config.choice("hidden_act", "relu", ["relu"])
    config.choice("embedding_size", 64, [64])
    bottleneck = config.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "bottleneck"
    widths = [(256 if bottleneck else 64) * 2**stage for stage in range(4)]
    config.choice("hidden_sizes", [256, 512, 1024, 2048], [widths])
    depths = {tuple(counts): n for n, (counts, kind) in layouts.items() if kind == bottleneck}
    counts = config.choice("depths", [3, 4, 6, 3], list(map(list, depths)))
    return {"depth": depths[tuple(counts)], "in_channels": config.count("num_channels", 3)}


def renamed(name: str) -> str | None:
    """A stored tensor's name as `names` has it, or `None` if `ResNet` has no use for the tensor."""
    if name.endswith("num_batches_tracked"):
        return None
    return name if name.startswith(("resnet.", "classifier.")) else f"resnet.{name}"


def names(timm_names: Mapping[str, Place]) -> dict[str, Place]:
    """The same places under the names of transformers, which follow the model's own paths."""

    def name(path: str) -> str:
        if path == "head":
            return "classifier.1"
        path = path.replace("stem", "embedder.embedder").replace("stages", "encoder.stages")
        path = path.replace("branch", "layer")
        return "resnet." + path.replace(".conv", ".convolution").replace(".norm", ".normalization")

    return {name(place.paths[0]): place for place in timm_names.values()}
