"""The fields that several families share."""

from collections.abc import Callable, Sequence
from typing import Any

from ferrax.models.decoder import Experts, LlamaConfig, Rotary
from ferrax.models.families import _rope
from ferrax.models.families._family import Field, stored
from ferrax.models.pretrained.fields import ACTIVATIONS, Fields

FULL, SLIDING = "full_attention", "sliding_attention"
_GATES = {name: own for name, own in ACTIVATIONS.items() if own != "relu"}
_GATE_NAMES = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}


def layers(config: Fields) -> range:
    return range(config.layers("num_hidden_layers"))


def head_size(config: Fields) -> int:
    size = config.optional_count("head_dim")
    size = size or config.count("hidden_size") // config.count("num_attention_heads")
    if not 0 < size <= 2**16 or size % 2:
        config.refuse("head_dim", f"A head needs an even size of up to 65,536, not {size}.")
    return size


def activation(name: str) -> Field:
    return Field(
        lambda config: _GATES[config.choice(name, None, _GATES)],
        lambda own, _: {name: _GATE_NAMES[own]},
    )


def layer_types(config: Fields, known: Sequence[str], default: Callable[[int], str]) -> list[str]:
    """Each layer's type: as `layer_types` lists it or, without that, from its index."""
    if (types := config.values.get("layer_types")) is None:
        return [default(i) for i in layers(config)]
    count = len(layers(config))
    if not isinstance(types, list) or len(types) != count or any(x not in known for x in types):
        config.refuse("layer_types", f"Each of the {count} layers needs {' or '.join(known)}.")
    return types


def windows(slides: Callable[[Fields, int], bool] | None, switch: str | None = None) -> Field:
    """A `sliding_window` in some layers.

    Args:
        slides: Whether a layer has it, where no `layer_types` say so. `None` stands for a family
            that has it in every layer, and so cannot follow other `layer_types`.
        switch: A field that must be true for any layer to have it.
    """

    def read(config: Fields) -> tuple[int | None, ...]:
        is_on = switch is None or config.flag(switch, False)
        window = config.optional_count("sliding_window") if is_on else None
        known = [FULL] if window is None else [SLIDING, *[FULL] * (slides is not None)]
        types = layer_types(
            config,
            known,
            lambda i: SLIDING if window and (not slides or slides(config, i)) else FULL,
        )
        return tuple(window if kind == SLIDING else None for kind in types)

    def write(_: Any, config: LlamaConfig) -> dict[str, Any]:
        window = next(filter(None, config.windows), None)
        fields: dict[str, Any] = {"sliding_window": window}
        if slides:
            fields["layer_types"] = [SLIDING if x else FULL for x in config.windows]
        return fields | ({switch: bool(window)} if switch else {})

    return Field(read, write)


def shared_rotary(config: Fields, partial: bool = False) -> Rotary:
    rope = _rope.parameters(config)
    return _rope.read(config, rope, head_size(config), _rope.kind_of(rope, _rope.KINDS), partial)


def write_rotary(_: Any, config: LlamaConfig) -> dict[str, Any]:
    """The positions of the first layer that has any, in the form that transformers 4 and 5 read."""
    rotary = next(filter(None, (layer.rotary for layer in config.layers)), None)
    rope = _rope.write(rotary, config.head_size)
    outside = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    fields = {name: rope.pop(name) for name in outside if name in rope}
    return fields | ({} if rope["rope_type"] == "default" else {"rope_scaling": rope})


def in_every_layer(read: Callable[[Fields], Rotary]) -> Field:
    return Field(lambda config: (read(config),) * len(layers(config)), write_rotary)


def experts_json(experts: Experts) -> dict[str, Any]:
    counts = dict.fromkeys(("num_experts", "num_local_experts"), experts.count)  # for 4 and 5
    return counts | {"num_experts_per_tok": experts.active}


def _router_loss_weight(config: Fields) -> float:
    return config.number("router_aux_loss_coef", 0.001) * config.flag("output_router_logits", False)


ROUTER_LOSS_WEIGHT = Field(
    _router_loss_weight,
    lambda x, _: {"router_aux_loss_coef": x, "output_router_logits": True} if x else {},
)
ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "out_bias"), stored(Fields.flag, "attention_bias"))
MLP_BIAS = stored(Fields.flag, "mlp_bias")
# Where a family has no window, transformers ignores one in a call, but crops the cache to it.
NO_WINDOW = {"sliding_window": (None, 0, False)}

FIELDS = {
    "vocab_size": stored(Fields.count, "vocab_size"),
    "features": stored(Fields.count, "hidden_size"),
    "mlp_features": stored(Fields.count, "intermediate_size"),
    "num_heads": stored(Fields.count, "num_attention_heads"),
    "num_layers": stored(Fields.layers, "num_hidden_layers"),
    "num_kv_heads": stored(Fields.optional_count, "num_key_value_heads"),
    "head_features": Field(head_size, lambda size, _: {"head_dim": size}),
    "epsilon": stored(Fields.number, "rms_norm_eps"),
    "activation": activation("hidden_act"),
    "rotary": in_every_layer(shared_rotary),
    "context_length": Field(_rope.context_length, lambda n, _: {"max_position_embeddings": n}),
    "attention_dropout": stored(Fields.rate, "attention_dropout"),
    "tie_embeddings": stored(Fields.flag, "tie_word_embeddings"),
    "pad_token_id": Field(
        lambda config: config.token("pad_token_id", None, config.count("vocab_size")),
        lambda token, _: {"pad_token_id": token},
    ),
}
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
