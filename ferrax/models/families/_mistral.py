"""Mistral, which has a sliding window, and Mixtral, which adds experts."""

from typing import Any

from ferrax.models.decoder import Experts, LlamaConfig
from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, Field
from ferrax.models.pretrained.fields import Fields

_DEFAULTS = {
    **common.DEFAULTS,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# transformers takes a Mistral that lists `layer_types` for a Ministral, which follows them.
_WINDOW = Field(common.windows(lambda config, layer: True).read, common.windows(None).write)

MISTRAL = Family(
    "mistral",
    "Mistral",
    fields={**common.FIELDS, "window": _WINDOW},
    defaults={**_DEFAULTS, "sliding_window": 4096},
)


def _read_experts(config: Fields) -> Experts:
    return Experts(
        count=config.count(config.first_of("num_experts", "num_local_experts"), 8),
        active=config.count("num_experts_per_tok", 2),
        features=config.count("intermediate_size"),
        jitter=config.rate("router_jitter_noise", 0.0),
    )


def _write_experts(_: Any, config: LlamaConfig) -> dict[str, Any]:
    experts = config.mixture
    return common.experts_json(experts) | {"router_jitter_noise": experts.jitter} if experts else {}


MIXTRAL = Family(
    "mixtral",
    "Mixtral",
    fields={
        **common.FIELDS,
        "window": common.windows(None),
        "experts": Field(_read_experts, _write_experts),
        "router_loss_weight": common.ROUTER_LOSS_WEIGHT,
    },
    defaults={**_DEFAULTS, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    expert_names=("block_sparse_moe", "w1", "w3", "w2"),
)
