"""The specification of a decoder, and of each of its layers."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from ferrax._util.arguments import require_between, require_counts
from ferrax.models.decoder._experts import Experts
from ferrax.models.decoder._recurrence import Recurrence
from ferrax.models.decoder._rotary import Rotary
from ferrax.ops.gating import ACTIVATIONS

_CHOICES = {
    "activation": tuple(ACTIVATIONS),
    "norms": ("before", "after", "around"),
    "normalize_qk": (False, True, "joint"),
}
_POSITIVE = ("attention_softcap", "logit_softcap", "logit_divisor")
_ROTARY = {"theta": "theta", "rope_scaling": "scaling", "attention_factor": "attention_factor"}


class Layer(NamedTuple):
    """What may differ between the layers of one model. See `LlamaConfig`."""

    window: int | None
    rotary: Rotary | None
    recurrence: Recurrence | None
    experts: Experts | None


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """The sizes and the variant of a `Llama`.

    `window`, `recurrence` and `experts` take one value for all layers, or a tuple with one for
    each.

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
        rotary: In place of those three, each layer's `Rotary`, or `None` for no positions.
        window: How many tokens a token sees, itself included, or `None` for all.
        recurrence: A gated delta rule in place of attention.
        experts: A mixture of experts in place of the perceptron.
        router_loss_weight: The multiple of `router_loss` that a mean `loss` includes.
        activation: Of the perceptron's gate: `"silu"`, `"gelu"` or `"gelu_tanh"`.
        norms: Whether the norms come `"before"` each sublayer, `"after"` it or `"around"` it.
            They are always on the residual branch.
        zero_centered_norms: A norm multiplies by 1 + its `scale`.
        qkv_bias: Whether the queries, keys and values have biases. `out_bias` and `mlp_bias` say
            so for attention's output and for the perceptron.
        fused_projections: One layer gives the queries, keys and values, and one the perceptron's
            gate and input.
        normalize_qk: Apply an RMS norm to each head of the queries and keys, or with `"joint"`
            to all their heads together.
        gate_attention: The queries' layer also gives a sigmoid gate for each head's output.
        attention_scale: Multiplies the scores, by default by 1 / sqrt(head_features).
        attention_softcap: Bounds the scores, as `softcap` in `ops.dot_product_attention`.
        attention_dropout: The dropout rate on the attention weights, in training.
        residual_dropout: The rate on each sublayer's output.
        embedding_scale: Multiplies the embedded tokens.
        residual_scale: Multiplies each sublayer's output.
        logit_divisor: Divides the logits.
        logit_softcap: Then bounds them, as `softcap` in `losses.linear_cross_entropy`.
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
    rotary: tuple[Rotary | None, ...] | None = None
    window: int | tuple[int | None, ...] | None = None
    recurrence: Recurrence | tuple[Recurrence | None, ...] | None = None
    experts: Experts | tuple[Experts | None, ...] | None = None
    router_loss_weight: float = 0.0
    activation: str = "silu"
    norms: Literal["before", "after", "around"] = "before"
    zero_centered_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    fused_projections: bool = False
    normalize_qk: bool | Literal["joint"] = False
    gate_attention: bool = False
    attention_scale: float | None = None
    attention_softcap: float | None = None
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    tie_embeddings: bool = False
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        sizes = "vocab_size features mlp_features num_heads num_layers context_length"
        require_counts(**{name: getattr(self, name) for name in sizes.split()})
        require_counts(num_kv_heads=self.key_heads, head_features=self.head_size)
        require_between(0, math.inf, **{name: getattr(self, name) for name in _POSITIVE})
        if self.num_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.num_heads} heads.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if self.rotary is not None and self._shared_rotary != Rotary():
            raise ValueError(f"rotary replaces {', '.join(_ROTARY)}. Set them in each Rotary.")
        for window, rotary, *_ in set(self.layers):
            if window is not None:
                require_counts(window=window)
            turning = (rotary.features or self.head_size) if rotary else 0
            if turning % 2 or turning > self.head_size:
                raise ValueError(
                    f"Rotary positions need an even number of a head's {self.head_size} features, "
                    f"not {turning}."
                )
        if any(layer.experts not in (None, self.mixture) for layer in self.layers):
            raise ValueError("The layers that have experts must all have the same Experts.")
        if self.router_loss_weight and not self.mixture:
            raise ValueError("router_loss_weight would have no effect. Give the model experts.")

    @property
    def key_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_heads if self.num_kv_heads is None else self.num_kv_heads

    @property
    def head_size(self) -> int:
        """`head_features`, or its default."""
        return self.features // self.num_heads if self.head_features is None else self.head_features

    @property
    def score_scale(self) -> float:
        """`attention_scale`, or its default."""
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window."""
        return self._each("window", self.window)

    @property
    def mixture(self) -> Experts | None:
        """The experts of the layers that have any."""
        return next(filter(None, self._each("experts", self.experts)), None)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Each layer's `window`, `rotary`, `recurrence` and `experts`."""
        given = {name: getattr(self, name) for name in Layer._fields}
        given["rotary"] = self._shared_rotary if self.rotary is None else self.rotary
        return tuple(map(Layer, *(self._each(name, x) for name, x in given.items())))

    @property
    def period(self) -> int:
        """The fewest layers whose kinds of parameters repeat through the model."""
        kinds = [(layer.recurrence, layer.experts) for layer in self.layers]
        return next(n for n in range(1, len(kinds) + 1) if kinds == kinds[:n] * (len(kinds) // n))

    def canonical(self) -> "LlamaConfig":
        """The same model in one fixed form, in which two configurations can be compared."""
        fields: dict[str, Any] = {"num_kv_heads": self.key_heads, "head_features": self.head_size}
        if self.score_scale == self.head_size**-0.5:
            fields["attention_scale"] = None
        for name, each in zip(Layer._fields, zip(*self.layers, strict=True), strict=True):
            fields[name] = each[0] if len(set(each)) == 1 and name != "rotary" else each
        first, *others = set(fields["rotary"])
        shared = {own: getattr(first or Rotary(), name) for own, name in _ROTARY.items()}
        if not others and first == Rotary(**{_ROTARY[own]: x for own, x in shared.items()}):
            fields |= shared | {"rotary": None}
        return dataclasses.replace(self, **fields)

    @property
    def _shared_rotary(self) -> Rotary:
        return Rotary(**{name: getattr(self, own) for own, name in _ROTARY.items()})

    def _each(self, name: str, given: Any) -> tuple[Any, ...]:
        each = given if isinstance(given, tuple) else (given,) * self.num_layers
        if len(each) != self.num_layers or isinstance(given, list):
            raise ValueError(f"{name} needs a tuple with an entry for {self.num_layers} layers.")
        return each
