"""The configuration and the weight names of the vision transformer."""

import dataclasses
import re
from typing import Any

from ferrax._util.arguments import is_count, require_counts
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place

_CLASSIFIER, _ENCODER = "ViTForImageClassification", "ViTModel"
# For each layer of a block: its name in files, and in the modules of transformers 5.
_BLOCK = {
    "attention_norm": ("layernorm_before", "layernorm_before"),
    "attention.query": ("attention.attention.query", "attention.q_proj"),
    "attention.key": ("attention.attention.key", "attention.k_proj"),
    "attention.value": ("attention.attention.value", "attention.v_proj"),
    "attention.out": ("attention.output.dense", "attention.o_proj"),
    "mlp_norm": ("layernorm_after", "layernorm_after"),
    "mlp_in": ("intermediate.dense", "mlp.fc1"),
    "mlp_out": ("output.dense", "mlp.fc2"),
}
_IN_FILES = {module: stored for stored, module in _BLOCK.values()}
_FIELDS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "in_channels": "num_channels",
    "features": "hidden_size",
    "mlp_features": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "activation": "hidden_act",
    "epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "qkv_bias": "qkv_bias",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig:
    """The sizes of a `ViT`. The defaults are those of ViT-B/16.

    >>> ViTConfig(image_size=(384, 384)).num_patches
    576

    Args:
        image_size: The `(height, width)` of the images.
        patch_size: That of the patches which become tokens.
        activation: As in `nn.TransformerEncoderBlock`, and so is `epsilon`.
        dropout: The dropout rate on the embeddings and on each residual branch, in training.
        attention_dropout: The rate on the attention weights.
        qkv_bias: Whether the queries, keys and values have biases.
        pooler_features: The size of a pooler whose weights a model without a head keeps, unused.
    """

    image_size: tuple[int, int] = (224, 224)
    patch_size: tuple[int, int] = (16, 16)
    in_channels: int = 3
    features: int = 768
    mlp_features: int = 3072
    num_heads: int = 12
    num_layers: int = 12
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.0
    attention_dropout: float = 0.0
    qkv_bias: bool = True
    pooler_features: int | None = None

    def __post_init__(self) -> None:
        for name in ("image_size", "patch_size"):
            size = getattr(self, name)
            if not (isinstance(size, tuple) and len(size) == 2 and all(map(is_count, size))):
                raise ValueError(f"{name} must be a tuple (height, width), not {size!r}.")
        require_counts(num_layers=self.num_layers, **{"The number of patches": self.num_patches})

    @property
    def num_patches(self) -> int:
        """The number of whole patches in an image."""
        (height, width), (rows, columns) = self.image_size, self.patch_size
        return (height // rows) * (width // columns)


def options(config: Fields) -> dict[str, Any]:
    """The arguments of `ViT` for this configuration. One that it cannot follow is an error."""
    classifies = config.architecture((_CLASSIFIER, _ENCODER)) == _CLASSIFIER
    config.forbid("is_causal")
    features, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    config.choice("head_dim", features // heads, [features // heads])
    sizes = ViTConfig(
        image_size=config.size("image_size", 224),
        patch_size=config.size("patch_size", 16),
        in_channels=config.count("num_channels", 3),
        features=features,
        mlp_features=config.count("intermediate_size", 3072),
        num_heads=heads,
        num_layers=config.layers("num_hidden_layers", 12),
        activation=config.activation("hidden_act", "gelu"),
        epsilon=config.number("layer_norm_eps", 1e-12),
        dropout=config.rate("hidden_dropout_prob", 0.0),
        attention_dropout=config.rate("attention_probs_dropout_prob", 0.0),
        qkv_bias=config.flag("qkv_bias", True),
    )
    return {"config": sizes, "labels": config.labels() if classifies else None}


def to_json(config: ViTConfig, classifies: bool) -> dict[str, Any]:
    """The reverse of `options`."""
    fields = {name: getattr(config, own) for own, name in _FIELDS.items()}
    for name in ("image_size", "patch_size"):
        fields[name] = fields[name][0] if len(set(fields[name])) == 1 else list(fields[name])
    return fields | {
        "model_type": "vit",
        "architectures": [_CLASSIFIER if classifies else _ENCODER],
        "hidden_act": "gelu_new" if config.activation == "gelu_tanh" else config.activation,
        "pooler_output_size": config.pooler_features or config.features,
    }


def names(config: ViTConfig, classifies: bool) -> dict[str, Place]:
    """The place of each of transformers' layers in a `ViT`."""
    paths = {
        "embeddings.cls_token": "class_token",
        "embeddings.position_embeddings": "positions",
        "embeddings.patch_embeddings.projection": "patches",
        "layernorm": "norm",
    }
    for i in range(config.num_layers):
        paths |= {f"encoder.layer.{i}.{x[0]}": f"blocks.{i}.{own}" for own, x in _BLOCK.items()}
    if classifies:
        paths = {f"vit.{name}": path for name, path in paths.items()} | {"classifier": "head"}
    elif config.pooler_features:
        paths["pooler.dense"] = "pooler"
    return {name: Place((path,)) for name, path in paths.items()}


def renamed(name: str, classifies: bool) -> str | None:
    """A stored tensor's name as `names` has it, or `None` if `ViT` has no use for the tensor."""
    name = name.removeprefix("vit.")
    if block := re.fullmatch(r"layers\.(\d+)\.(.+)\.(weight|bias)", name):
        name = f"encoder.layer.{block[1]}.{_IN_FILES.get(block[2], block[2])}.{block[3]}"
    if name == "embeddings.mask_token" or (classifies and name.startswith("pooler.")):
        return None
    return f"vit.{name}" if classifies and not name.startswith("classifier.") else name


def as_modules(places: dict[str, Place]) -> dict[str, Place]:
    """The same places under the names of transformers 5, which renamed modules but not tensors."""

    def module(name: str) -> str:
        if block := re.fullmatch(r"(.*)encoder\.layer\.(\d+)\.(.+)", name):
            return f"{block[1]}layers.{block[2]}.{dict(_BLOCK.values())[block[3]]}"
        return name

    return {module(name): place for name, place in places.items()}
