"""The configuration and the weight names of GPT-2."""

import math
import re
import reprlib
from typing import Any

from ferrax.models.pretrained.fields import ACTIVATIONS
from ferrax.models.pretrained.hub import Pretrained
from ferrax.models.pretrained.tensors import Place

PREFIX = "transformer."  # which the published files leave out
# Each argument of GPT, the fields that set it, and the default of transformers.
_FIELDS: dict[str, tuple[tuple[str, ...], Any]] = {
    "vocab_size": (("vocab_size",), 50257),
    "context_length": (("max_position_embeddings", "n_positions"), 1024),
    "features": (("hidden_size", "n_embd"), 768),
    "num_heads": (("num_attention_heads", "n_head"), 12),
    "num_layers": (("num_hidden_layers", "n_layer"), 12),
    "mlp_features": (("n_inner",), None),
    "activation": (("activation_function",), "gelu_new"),
    "epsilon": (("layer_norm_epsilon",), 1e-5),
    "dropout": (("resid_pdrop",), 0.1),
    "attention_dropout": (("attn_pdrop",), 0.1),
    "embedding_dropout": (("embd_pdrop",), 0.1),
    "tie_embeddings": (("tie_word_embeddings",), True),
}
_MAX_LAYERS = 1024  # each is built before any weight is read
_ARCHITECTURES = ("GPT2LMHeadModel", "GPT2Model")
_UNSUPPORTED = ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map")
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # older files store it
_TOP = {"wte": "tokens", "wpe": "positions", "ln_f": "norm"}
# Each layer of a stored block, and the layers whose parameters lie side by side on its last axis.
_BLOCK = {
    "ln_1": ["attention_norm"],
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.out"],
    "ln_2": ["mlp_norm"],
    "mlp.c_fc": ["mlp_in"],
    "mlp.c_proj": ["mlp_out"],
}


def options(found: Pretrained) -> dict[str, Any]:
    """The arguments of `GPT` for this configuration. One that GPT cannot follow is an error."""
    config = found.config
    _require_gpt2(found)
    chosen = {}
    for name, (fields, default) in _FIELDS.items():
        field = next((field for field in fields if field in config), fields[-1])
        chosen[name] = value = config.get(field, default)
        kinds = {float: (float, int), type(None): (int, type(None))}.get(type(default))
        typed = type(value) in (kinds or (type(default),))
        _require(found, field, typed and (name != "epsilon" or 0 <= value < math.inf))
    for field in ("scale_attn_weights", "scale_attn_by_inverse_layer_idx"):
        _require(found, field, config.get(field) in (True, False, None))
    if chosen["num_layers"] > _MAX_LAYERS:
        raise ValueError(
            f"{found.name} has {chosen['num_layers']} layers, over the limit of {_MAX_LAYERS}. "
            "Correct its config.json."
        )
    if chosen["activation"] not in ACTIVATIONS:
        raise ValueError(
            f"{found.name} has activation_function={chosen['activation']!r}, and GPT supports "
            f"only {', '.join(ACTIVATIONS)}."
        )
    # A small vocabulary often keeps the default stop token, which it then can never generate.
    given = config.get("eos_token_id", 50256)
    stops = [] if given is None else given if isinstance(given, list) else [given]
    _require(found, "eos_token_id", all(type(i) is int for i in stops))
    chosen["eos_token_id"] = [i for i in stops if 0 <= i < chosen["vocab_size"]]
    return chosen | {"activation": ACTIVATIONS[chosen["activation"]]}


def _require(found: Pretrained, field: str, valid: bool) -> None:
    if not valid:
        value = reprlib.repr(found.config[field])
        raise ValueError(f"{found.name} has {field}={value}. Correct its config.json.")


def _require_gpt2(found: Pretrained) -> None:
    config = found.config
    _require(found, "architectures", isinstance(config.get("architectures"), list | None))
    others = [name for name in config.get("architectures") or () if name not in _ARCHITECTURES]
    if config.get("model_type") != "gpt2" or others:
        kind = others[0] if others else config.get("model_type") or config.get("architecture")
        raise ValueError(
            f"{found.name} has the architecture {kind!r}, which is not supported. GPT loads "
            f"model_type 'gpt2' ({' or '.join(_ARCHITECTURES)}), such as 'distilbert/distilgpt2'."
        )
    refused = [field for field in _UNSUPPORTED if config.get(field)]
    if refused := refused + ["is_causal"] * (config.get("is_causal") is False):
        raise ValueError(
            f"{found.name} sets {refused[0]}={config[refused[0]]!r}, which GPT does not support. "
            "Use a checkpoint without it."
        )


def to_json(sizes: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `options`. The scales of the scores are in the weights by now."""
    written = {own: name for name, own in reversed(ACTIVATIONS.items())}
    if sizes["activation"] not in written:
        raise ValueError(
            f"config.json can name the activations {', '.join(written)}, and no function. "
            "Build the model with one of those names, or use fx.save."
        )
    sizes = sizes | {"activation": written[sizes["activation"]]}
    return {field: sizes[name] for name, (fields, _) in _FIELDS.items() for field in fields} | {
        "model_type": "gpt2",
        "architectures": [_ARCHITECTURES[0]],
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


def folds_scales(config: dict[str, Any]) -> bool:
    """Whether this is a GPT-2 whose query weights `fold_score_scales` changes."""
    by_layer = config.get("scale_attn_by_inverse_layer_idx")
    return bool(by_layer) or not config.get("scale_attn_weights", True)


def fold_score_scales(model: Any, found: Pretrained) -> None:
    """Attention divides its scores by sqrt(features). Any other scale goes into the queries."""
    for index, block in enumerate(model.blocks):
        scale = 1.0
        if not found.config.get("scale_attn_weights", True):
            scale *= math.sqrt(block.attention.head_dim)
        if found.config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        if scale != 1:
            block.attention.query.kernel[...] *= scale
            block.attention.query.bias[...] *= scale


def renamed(name: str) -> str | None:
    """A stored tensor's name without `PREFIX`, or `None` if `GPT` has no use for the tensor."""
    name = name.removeprefix(PREFIX)
    return None if _CAUSAL_MASK.fullmatch(name) else name


def names(num_layers: int, tied: bool) -> dict[str, Place]:
    """The place of each of transformers' layers in a `GPT`."""
    places = {name: Place((path,)) for name, path in _TOP.items()}
    for i in range(num_layers):
        for name, parts in _BLOCK.items():
            paths = tuple(f"blocks.{i}.{part}" for part in parts)
            places[f"h.{i}.{name}"] = Place(paths, input_first=True)
    places = {PREFIX + name: place for name, place in places.items()}
    return places if tied else places | {"lm_head": Place(("head",))}
