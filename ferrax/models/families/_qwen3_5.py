"""Qwen3.5: most layers are a gated delta rule, and the others gated attention."""

from typing import Any

from ferrax.models.decoder import LlamaConfig, Recurrence
from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, Field, Multimodal, fixed
from ferrax.models.pretrained.fields import Fields

_LINEAR = "linear_attention"
# Each argument of Recurrence, its field and transformers' default.
_SIZES = {
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_features": ("linear_key_head_dim", 128),
    "value_features": ("linear_value_head_dim", 128),
    "conv_size": ("linear_conv_kernel_dim", 4),
}


def _read_recurrence(config: Fields) -> tuple[Recurrence | None, ...]:
    def by_interval(layer: int) -> str:
        return _LINEAR if (layer + 1) % config.count("full_attention_interval", 4) else common.FULL

    sizes = Recurrence(**{own: config.count(*field) for own, field in _SIZES.items()})
    types = common.layer_types(config, (common.FULL, _LINEAR), by_interval)
    return tuple(sizes if kind == _LINEAR else None for kind in types)


def _write_recurrence(_: Any, config: LlamaConfig) -> dict[str, Any]:
    each = [layer.recurrence for layer in config.layers]
    fields: dict[str, Any] = {"layer_types": [_LINEAR if x else common.FULL for x in each]}
    if sizes := next(filter(None, each), None):
        fields |= {name: getattr(sizes, own) for own, (name, _) in _SIZES.items()}
    return fields


QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5",
    fields={
        **common.FIELDS,
        **common.ATTENTION_BIAS,
        # Its three sections of positions are for images. For text they are all the same.
        "rotary": common.in_every_layer(lambda config: common.shared_rotary(config, partial=True)),
        "recurrence": Field(_read_recurrence, _write_recurrence),
        "zero_centered_norms": fixed(True),
        "normalize_qk": fixed(True),
        "gate_attention": fixed(True),
    },
    defaults={
        **common.DEFAULTS,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "eos_token_id": None,
    },
    requires={"attn_output_gate": (True,), **common.NO_WINDOW},
    unused=("visual.", "mtp."),
    multimodal=Multimodal("qwen3_5", tied=None, in_adapters=False),
)
