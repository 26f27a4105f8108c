"""Reading the configuration and the weights of a GPT-2 checkpoint of transformers."""

import math
import re
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferrax.models.pretrained.hub import Pretrained
from ferrax.weights.storage import fitted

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
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **{"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"},
}
_MAX_LAYERS = 1024  # each is built before any weight is read
_ARCHITECTURES = ("GPT2LMHeadModel", "GPT2Model")
_UNSUPPORTED = ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map")
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # older files store it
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
    if chosen["activation"] not in _ACTIVATIONS:
        raise ValueError(
            f"{found.name} has activation_function={chosen['activation']!r}, and GPT supports "
            f"only {', '.join(_ACTIVATIONS)}."
        )
    # A small vocabulary often keeps the default stop token, which it then can never generate.
    given = config.get("eos_token_id", 50256)
    stops = [] if given is None else given if isinstance(given, list) else [given]
    _require(found, "eos_token_id", all(type(i) is int for i in stops))
    chosen["eos_token_id"] = [i for i in stops if 0 <= i < chosen["vocab_size"]]
    return chosen | {"activation": _ACTIVATIONS[chosen["activation"]]}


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


def fill(model: nnx.Module, found: Pretrained) -> None:
    """Give an abstract model, built from `options(found)`, its weights and random streams."""
    sizes = options(found)
    tensors = {name.removeprefix("transformer."): x for name, x in found.tensors().items()}
    if sizes["tie_embeddings"] and "lm_head.weight" in tensors:
        head = tensors.pop("lm_head.weight")
        if not np.array_equal(tensors.setdefault("wte.weight", head), head):
            raise ValueError(
                f"{found.name} ties lm_head.weight to wte.weight, but they differ. "
                "Set tie_word_embeddings to false in its config.json."
            )
    by_path = {".".join(map(str, path)): x for path, x in nnx.iter_graph(model)}
    names = _weight_names(sizes["num_layers"], sizes["tie_embeddings"])
    places: dict[str, list[Any]] = {k: [by_path[path] for path in v] for k, v in names.items()}
    tensors = fitted(
        {k: jax.ShapeDtypeStruct(_stored_shape(k, v), np.float32) for k, v in places.items()},
        {name: name for name in places},
        {name: x for name, x in tensors.items() if not _CAUSAL_MASK.fullmatch(name)},
        f"The weights of {found.name} do not fit its config.json.",
    )
    for name, params in places.items():
        for param, part in zip(params, np.split(tensors.pop(name), len(params), -1), strict=True):
            param.set_value(jnp.asarray(part.reshape(param.shape)))

    for index in range(sizes["num_layers"]):
        # Attention divides its scores by sqrt(features). Any other scale goes into the queries.
        scale = 1.0
        if not found.config.get("scale_attn_weights", True):
            scale *= math.sqrt(sizes["features"] // sizes["num_heads"])
        if found.config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        if scale != 1:
            for kind in ("weight", "bias"):
                query = places[f"h.{index}.attn.c_attn.{kind}"][0]
                query[...] *= scale

    streams = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.RngStream)]
    for stream, key in zip(streams, jax.random.split(jax.random.key(0), len(streams)), strict=True):
        stream.key.set_value(key)
        stream.count.set_value(jnp.zeros((), stream.count.dtype))


def _weight_names(num_layers: int, tied: bool) -> dict[str, list[str]]:
    """For each stored tensor, the paths of the parameters that it holds."""
    names = {"wte.weight": ["tokens.embedding"], "wpe.weight": ["positions.embedding"]}
    if not tied:
        names["lm_head.weight"] = ["head.embedding"]
    layers = {"ln_f": ["norm"]}
    for i in range(num_layers):
        for name, parts in _BLOCK.items():
            layers[f"h.{i}.{name}"] = [f"blocks.{i}.{part}" for part in parts]
    for name, parts in layers.items():
        weight = "scale" if "ln_" in name else "kernel"
        names[f"{name}.weight"] = [f"{part}.{weight}" for part in parts]
        names[f"{name}.bias"] = [f"{part}.bias" for part in parts]
    return names


def _stored_shape(name: str, params: list[Any]) -> tuple[int, ...]:
    if ".attn.c_" not in name:
        return params[0].shape
    size = math.prod(params[0].shape)  # the file has no axis for the heads
    rows = math.isqrt(size)
    return (rows, rows * len(params)) if name.endswith("weight") else (size * len(params),)
