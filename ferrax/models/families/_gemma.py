"""Gemma 2 and 3: norms around each sublayer, windows in most layers, and soft caps."""

from typing import Any

from ferrax.models.decoder import LlamaConfig, Rotary
from ferrax.models.families import _common as common
from ferrax.models.families import _rope
from ferrax.models.families._family import Family, Field, Multimodal, fixed, stored
from ferrax.models.pretrained.fields import Fields

_FIELDS = {
    **common.FIELDS,
    **common.ATTENTION_BIAS,
    "activation": common.activation("hidden_activation"),
    "norms": fixed("around"),
    "zero_centered_norms": fixed(True),
    "embedding_scale": Field(lambda config: config.count("hidden_size") ** 0.5, lambda *_: {}),
    "attention_scale": Field(
        read=lambda config: config.positive("query_pre_attn_scalar") ** -0.5,
        write=lambda _, config: {"query_pre_attn_scalar": round(config.score_scale**-2)},
    ),
    "logit_softcap": stored(Fields.optional_positive, "final_logit_softcapping"),
}
_DEFAULTS = {
    **common.DEFAULTS,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
_CAUSAL = {"use_bidirectional_attention": (False, None)}

GEMMA2 = Family(
    "gemma2",
    "Gemma2",
    fields={
        **_FIELDS,
        "window": common.windows(lambda config, layer: layer % 2 == 0),
        "attention_softcap": stored(Fields.optional_positive, "attn_logit_softcapping"),
    },
    defaults={
        **_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    requires=_CAUSAL,
)

_WINDOW = common.windows(
    lambda config, layer: (layer + 1) % config.count("sliding_window_pattern", 6) != 0
)


def _read_rotary(config: Fields) -> tuple[Rotary, ...]:
    """transformers 5 has parameters for each type of layer. Version 4 has a second base for the
    layers with a window, and scales only the others."""
    by_type, types = config.nested("rope_parameters"), (common.FULL, common.SLIDING)
    for name in by_type.values.keys() - types:
        by_type.refuse(name, f"It needs the parameters of {' and '.join(types)}.")
    full, sliding = map(by_type.nested, types)
    full = Fields({**full.values, **config.nested("rope_scaling").values}, full.owner)
    base = {"rope_theta": config.positive("rope_local_base_freq")}
    sliding = Fields({**base, **sliding.values}, sliding.owner)
    wide, local = (
        _rope.read(config, rope, common.head_size(config), _rope.kind_of(rope, _rope.KINDS))
        for rope in (full, sliding)
    )
    return tuple(local if window else wide for window in _WINDOW.read(config))


def _write_rotary(_: Any, config: LlamaConfig) -> dict[str, Any]:
    found = {bool(layer.window): layer.rotary for layer in config.layers}
    types = {common.FULL: found.get(False), common.SLIDING: found.get(True)}
    return {"rope_parameters": {x: _rope.write(types[x], config.head_size) for x in types}}


# transformers reads `attn_logit_softcapping` for this family too, but never applies it.
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3",
    fields={
        **_FIELDS,
        "window": _WINDOW,
        "rotary": Field(_read_rotary, _write_rotary),
        "normalize_qk": fixed(True),
    },
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    requires=_CAUSAL,
    unused=("vision_tower.", "multi_modal_projector."),
    multimodal=Multimodal(
        "gemma3", tied=True, in_adapters=True, ignored=("final_logit_softcapping",)
    ),
)
