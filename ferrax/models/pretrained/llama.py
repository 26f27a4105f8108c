"""The configuration and the weight names of the Llama family: Llama, Mistral, Qwen2 and Qwen3."""

import dataclasses
from typing import Any

from ferrax._util.arguments import require_counts
from ferrax.models.pretrained import rope
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place

# For each model_type: the start of its class names, and its defaults that are not Llama's.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {}),
    "mistral": (
        "Mistral",
        {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    ),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 128}),
}

_FIELDS = {
    "vocab_size": "vocab_size",
    "features": "hidden_size",
    "mlp_features": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "key_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "context_length": "max_position_embeddings",
    "epsilon": "rms_norm_eps",
    "theta": "rope_theta",
    "out_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "attention_dropout": "attention_dropout",
    "tie_embeddings": "tie_word_embeddings",
    "pad_token_id": "pad_token_id",
}


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """The sizes and the variant of a `Llama`.

    >>> LlamaConfig(32000, features=4096, mlp_features=11008, num_heads=32, num_layers=32).head_size
    128

    Args:
        num_kv_heads: The number of heads of keys and values, by default `num_heads`.
        head_features: The size of a head, by default `features // num_heads`.
        context_length: The most tokens that `generate` lets a sequence have.
        epsilon: Added to the mean square in the norms.
        theta: The base of the rotary positions, as in `ops.rope`.
        rope_scaling: Divides their angles, as `scaling` in `ops.rope`.
        attention_factor: Multiplies the queries and the keys, as in YaRN.
        window: How many tokens a token sees, itself included: `None` for all, one number, or a
            tuple with either for each layer.
        qkv_bias: Whether the queries, keys and values have biases. `out_bias` and `mlp_bias` say
            so for attention's output and for the perceptron.
        normalize_qk: Apply an RMS norm to each head of the queries and keys, as Qwen3 does.
        attention_dropout: The dropout rate on the attention weights, in training.
        tie_embeddings: Compute the logits with the table that embeds the tokens.
        pad_token_id: A token whose lookup gives its embedding no gradient, as in PyTorch.
    """

    vocab_size: int
    _: dataclasses.KW_ONLY
    features: int
    mlp_features: int
    num_heads: int
    num_layers: int
    num_kv_heads: int | None = None
    head_features: int | None = None
    context_length: int = 2048
    epsilon: float = 1e-6
    theta: float = 10000.0
    rope_scaling: float | tuple[float, ...] = 1.0
    attention_factor: float = 1.0
    window: int | tuple[int | None, ...] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    normalize_qk: bool = False
    attention_dropout: float = 0.0
    tie_embeddings: bool = False
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        sizes = "vocab_size features mlp_features num_heads num_layers context_length"
        require_counts(**{name: getattr(self, name) for name in sizes.split()})
        require_counts(num_kv_heads=self.key_heads, head_features=self.head_size)
        if self.num_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.num_heads} heads.")
        if self.head_size % 2:
            raise ValueError(f"Rotary positions need an even head size, not {self.head_size}.")
        if len(self.windows) != self.num_layers:
            raise ValueError(f"window needs one entry for each of the {self.num_layers} layers.")
        for window in set(self.windows) - {None}:
            require_counts(window=window)

    @property
    def key_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_heads if self.num_kv_heads is None else self.num_kv_heads

    @property
    def head_size(self) -> int:
        """`head_features`, or its default."""
        return self.features // self.num_heads if self.head_features is None else self.head_features

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window."""
        return self.window if isinstance(self.window, tuple) else (self.window,) * self.num_layers

    @property
    def score_scale(self) -> float:
        """What multiplies the product of a query and a key."""
        return self.attention_factor**2 * self.head_size**-0.5


def options(config: Fields) -> dict[str, Any]:
    """The arguments of `Llama` for this configuration. One that it cannot follow is an error."""
    kind = config.values["model_type"]
    family, defaults = FAMILIES[kind]
    config = Fields({**defaults, **config.values}, config.owner)
    config.architecture((f"{family}ForCausalLM", f"{family}Model"))
    config.forbid()
    config.choice("hidden_act", "silu", ("silu", "swish"))
    config.choice("is_causal", True, (True, None))
    features, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    head_size = config.optional_count("head_dim") or features // heads
    if not 0 < head_size <= 2**16 or head_size % 2:
        config.refuse("head_dim", f"A head needs an even size of up to 65,536, not {head_size}.")
    layers = config.layers("num_hidden_layers", 32)
    bias = kind in ("llama", "qwen3") and config.flag("attention_bias", False)
    vocab_size = config.count("vocab_size", 32000)
    sizes = LlamaConfig(
        vocab_size,
        features=features,
        mlp_features=config.count("intermediate_size", 11008),
        num_heads=heads,
        num_layers=layers,
        num_kv_heads=config.optional_count("num_key_value_heads"),
        head_features=head_size,
        epsilon=config.number("rms_norm_eps", 1e-6),
        window=_window(config, kind, layers),
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias,
        mlp_bias=kind == "llama" and config.flag("mlp_bias", False),
        normalize_qk=kind == "qwen3",
        attention_dropout=config.number("attention_dropout", 0.0, below=1),
        tie_embeddings=config.flag("tie_word_embeddings", False),
        pad_token_id=config.token("pad_token_id", None, vocab_size),
        **rope.options(config, head_size, config.count("max_position_embeddings", 2048)),
    )
    return {"config": sizes, "eos_token_id": config.tokens("eos_token_id", 2, vocab_size)}


def _window(config: Fields, kind: str, layers: int) -> tuple[int | None, ...] | None:
    if kind == "llama":
        # transformers ignores it in a call, but crops the cache to it when it generates.
        config.forbid("sliding_window")
        return None
    slides = kind == "mistral" or config.flag("use_sliding_window", False)
    window = config.optional_count("sliding_window", 4096) if slides else None
    if (types := config.values.get("layer_types")) is None:
        first = 0 if kind == "mistral" or not window else config.number("max_window_layers", 28)
        return tuple(window if i >= first else None for i in range(layers))
    known = ["full_attention", *["sliding_attention"] * (window is not None)]
    if not isinstance(types, list) or len(types) != layers or any(x not in known for x in types):
        config.refuse("layer_types", f"Each of the {layers} layers needs {' or '.join(known)}.")
    return tuple(window if x == "sliding_attention" else None for x in types)


def to_json(config: LlamaConfig, stops: tuple[int, ...], loaded: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `options`, as changes to the `config.json` that the model was loaded with."""
    if loaded and options(Fields(loaded, "The model"))["config"] == config:
        return {"architectures": [FAMILIES[loaded["model_type"]][0] + "ForCausalLM"]}
    window = next(filter(None, config.windows), None)
    types = ["sliding_attention" if x else "full_attention" for x in config.windows]
    for kind, (family, _) in FAMILIES.items():
        fields: dict[str, Any] = {
            **{name: getattr(config, own) for own, name in _FIELDS.items()},
            "model_type": kind,
            "architectures": [f"{family}ForCausalLM"],
            "eos_token_id": list(stops) or None,
            "sliding_window": None if kind == "llama" else window,
            **(
                {"use_sliding_window": bool(window), "layer_types": types} if "qwen" in kind else {}
            ),
        }
        if isinstance(config.rope_scaling, int | float) and config.rope_scaling != 1:
            fields["rope_scaling"] = {"rope_type": "linear", "factor": float(config.rope_scaling)}
        if _meaning(options(Fields(loaded | fields, "The model"))["config"]) == _meaning(config):
            return fields
    raise ValueError(f"No class of transformers has the settings of {config}. Use fx.save.")


def _meaning(config: LlamaConfig) -> LlamaConfig:
    """The configuration with its defaults written out, for comparisons."""
    sizes = {"num_kv_heads": config.key_heads, "head_features": config.head_size}
    return dataclasses.replace(config, **sizes, window=config.windows)  # type: ignore[arg-type]


def renamed(name: str) -> str | None:
    """A stored tensor's name as `names` has it, or `None` if `Llama` has no use for the tensor."""
    if name.endswith("rotary_emb.inv_freq"):  # in older files
        return None
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def names(config: LlamaConfig) -> dict[str, Place]:
    """The place of each of transformers' layers in a `Llama`."""
    block = [
        "input_layernorm",
        *(f"self_attn.{x}_proj" for x in "qkvo"),
        *(f"self_attn.{x}_norm" for x in "qk" if config.normalize_qk),
        "post_attention_layernorm",
        *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    ]
    places = {f"model.{name}": Place((name,)) for name in ("embed_tokens", "norm")}
    for i in range(config.num_layers):
        places |= {f"model.layers.{i}.{name}": Place((f"layers.{name}",), i) for name in block}
    return places if config.tie_embeddings else places | {"lm_head": Place(("lm_head",))}
