"""SmolLM3: a Llama in which some layers have no positions."""

from typing import Any

from ferrax.models.decoder import LlamaConfig, Rotary
from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, Field
from ferrax.models.pretrained.fields import Fields


def _has_positions(config: Fields, layer: int) -> bool:
    if config.values.get("no_rope_layers") is None:
        return (layer + 1) % config.count("no_rope_layer_interval") != 0
    # Despite the name, it is 1 where a layer has them.
    listed = config.listed("no_rope_layers", lambda x: x in (0, 1))
    if len(listed) <= layer:
        config.refuse("no_rope_layers", "It needs an entry for each layer.")
    return bool(listed[layer])


def _read_rotary(config: Fields) -> tuple[Rotary | None, ...]:
    rotary = common.shared_rotary(config)
    return tuple(rotary if _has_positions(config, i) else None for i in common.layers(config))


def _write_rotary(given: Any, config: LlamaConfig) -> dict[str, Any]:
    listed = [int(layer.rotary is not None) for layer in config.layers]
    return common.write_rotary(given, config) | {"no_rope_layers": listed}


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3",
    fields={
        **common.FIELDS,
        **common.ATTENTION_BIAS,
        "mlp_bias": common.MLP_BIAS,
        "rotary": Field(_read_rotary, _write_rotary),
        "window": common.windows(
            lambda config, layer: not _has_positions(config, layer), "use_sliding_window"
        ),
    },
    defaults={
        **common.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
        "eos_token_id": 128001,
    },
)
