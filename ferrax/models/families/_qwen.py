"""Qwen 2 and 3, and Qwen3's mixture of experts."""

from typing import Any

from ferrax.models.decoder import Experts, LlamaConfig
from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, Field, fixed
from ferrax.models.pretrained.fields import Fields

_DEFAULTS = {
    **common.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "eos_token_id": None,
}
_WINDOW = common.windows(
    lambda config, layer: layer >= config.number("max_window_layers", 28), "use_sliding_window"
)

QWEN2 = Family(
    "qwen2",
    "Qwen2",
    fields={**common.FIELDS, "window": _WINDOW, "qkv_bias": fixed(True)},
    defaults=_DEFAULTS,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3",
    fields={
        **common.FIELDS,
        **common.ATTENTION_BIAS,
        "window": _WINDOW,
        "normalize_qk": fixed(True),
    },
    defaults={**_DEFAULTS, "head_dim": 128},
)


def _read_experts(config: Fields) -> tuple[Experts | None, ...]:
    experts = Experts(
        count=config.count(config.first_of("num_local_experts", "num_experts"), 128),
        active=config.count("num_experts_per_tok", 8),
        features=config.count("moe_intermediate_size", 768),
        normalize=config.flag("norm_topk_prob", False),
    )
    step, dense = config.count("decoder_sparse_step", 1), []
    if config.values.get("mlp_only_layers") is not None:
        dense = config.listed("mlp_only_layers", lambda x: type(x) is int)
    return tuple(None if i in dense or (i + 1) % step else experts for i in common.layers(config))


def _write_experts(_: Any, config: LlamaConfig) -> dict[str, Any]:
    if not (experts := config.mixture):
        return {}
    return common.experts_json(experts) | {
        "moe_intermediate_size": experts.features,
        "norm_topk_prob": experts.normalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, layer in enumerate(config.layers) if not layer.experts],
    }


QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3Moe",
    fields={
        **QWEN3.fields,
        "window": common.windows(None, "use_sliding_window"),
        "experts": Field(_read_experts, _write_experts),
        "router_loss_weight": common.ROUTER_LOSS_WEIGHT,
    },
    defaults={
        **_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    },
)
