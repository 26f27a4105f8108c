"""The configuration and the weight names of BERT, RoBERTa and DistilBERT."""

import dataclasses
import re
from typing import Any

from ferrax._util.arguments import require_counts
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place

# For each model_type: the start of its class names, and the variant that it is.
FAMILIES = {
    "bert": ("Bert", "bert"),
    "roberta": ("Roberta", "roberta"),
    "xlm-roberta": ("XLMRoberta", "roberta"),
    "distilbert": ("DistilBert", "distilbert"),
}
_PRETRAINING = ("Model", "ForMaskedLM", "ForPreTraining")  # these load as the encoder alone
_OTHER_TASKS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_UNUSED = re.compile(
    r"(cls|lm_head|qa_outputs|vocab_\w+)\..*|embeddings\.(position|token_type)_ids"
)
# For each field of BertConfig: its name for BERT and RoBERTa, and for DistilBERT.
_FIELDS = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "context_length": ("max_position_embeddings", "max_position_embeddings"),
    "features": ("hidden_size", "dim"),
    "mlp_features": ("intermediate_size", "hidden_dim"),
    "num_heads": ("num_attention_heads", "n_heads"),
    "num_layers": ("num_hidden_layers", "n_layers"),
    "activation": ("hidden_act", "activation"),
    "dropout": ("hidden_dropout_prob", "dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
    "head_dropout": ("classifier_dropout", "seq_classif_dropout"),
}
# The same for the layers of a block.
_BLOCK = {
    "attention.query": ("attention.self.query", "attention.q_lin"),
    "attention.key": ("attention.self.key", "attention.k_lin"),
    "attention.value": ("attention.self.value", "attention.v_lin"),
    "attention.out": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "mlp_in": ("intermediate.dense", "ffn.lin1"),
    "mlp_out": ("output.dense", "ffn.lin2"),
    "mlp_norm": ("output.LayerNorm", "output_layer_norm"),
}
# For each variant: the two layers of its classification head.
_HEADS = {
    "bert": ("bert.pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "classifier"),
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The sizes and the variant of a `Bert`. The defaults are those of BERT base.

    >>> BertConfig(30522, num_layers=6, variant="distilbert").features
    768

    Args:
        variant: "bert", "roberta", whose positions start after `pad_token_id`, or "distilbert",
            which has no token types. Each has its own classification head.
        context_length: The number of rows in the table of positions.
        num_token_types: The number of values that `token_type_ids` may take.
        activation: As in `nn.TransformerEncoderBlock`, and so is `epsilon`.
        dropout: The dropout rate on the embeddings and on each residual branch, in training.
        attention_dropout: The rate on the attention weights.
        head_dropout: The rate in the classification head.
        pad_token_id: A token whose embedding gets no gradient, as in PyTorch.
        has_pooler: Keep the pooler's weights in a model without a head, which does not use them.
        pooling: How `embed` reduces the tokens: by their "mean", or to the "first".
    """

    vocab_size: int
    _: dataclasses.KW_ONLY
    variant: str = "bert"
    context_length: int = 512
    features: int = 768
    mlp_features: int = 3072
    num_heads: int = 12
    num_layers: int = 12
    num_token_types: int = 2
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    head_dropout: float = 0.1
    pad_token_id: int | None = None
    has_pooler: bool = False
    pooling: str = "mean"

    def __post_init__(self) -> None:
        require_counts(num_layers=self.num_layers)  # the layers check the other sizes
        if self.variant not in _HEADS:
            raise ValueError(f"variant must be one of {', '.join(_HEADS)}, not {self.variant!r}.")
        if self.pooling not in ("mean", "first"):
            raise ValueError(f"pooling must be 'mean' or 'first', not {self.pooling!r}.")
        if self.variant == "roberta" and self.pad_token_id is None:
            raise ValueError("RoBERTa counts its positions from pad_token_id, so it needs one.")


def options(config: Fields, new_head: bool) -> dict[str, Any]:
    """The arguments of `Bert` for this configuration. One that it cannot follow is an error."""
    family, variant = FAMILIES[config.values["model_type"]]
    tasks = ("ForSequenceClassification", *_PRETRAINING, *_OTHER_TASKS * new_head)
    classifies = config.architecture([family + task for task in tasks]) == family + tasks[0]
    config.forbid("is_decoder", "is_causal")
    config.choice("position_embedding_type", "absolute", ("absolute", None))
    distilled, roberta = variant == "distilbert", variant == "roberta"
    # transformers also reads BERT's names for DistilBERT's sizes.
    aliased = {"features", "num_heads", "num_layers"}
    name = {
        own: names[distilled and not (own in aliased and names[0] in config.values)]
        for own, names in _FIELDS.items()
    }
    vocab_size = config.count("vocab_size", 50265 if roberta else 30522)
    dropout = config.rate(name["dropout"], 0.1)
    head_dropout = 0.2 if distilled else dropout
    if config.values.get(name["head_dropout"]) is not None:
        head_dropout = config.rate(name["head_dropout"])
    sizes = BertConfig(
        vocab_size,
        variant=variant,
        context_length=config.count(name["context_length"], 512),
        features=config.count(name["features"], 768),
        mlp_features=config.count(name["mlp_features"], 3072),
        num_heads=config.count(name["num_heads"], 12),
        num_layers=config.layers(name["num_layers"], 6 if distilled else 12),
        num_token_types=2 if distilled else config.count("type_vocab_size", 2),
        activation=config.activation(name["activation"], "gelu"),
        epsilon=1e-12 if distilled else config.number("layer_norm_eps", 1e-12),
        dropout=dropout,
        attention_dropout=config.rate(name["attention_dropout"], 0.1),
        head_dropout=head_dropout,
        pad_token_id=config.token("pad_token_id", int(roberta), vocab_size),
    )
    return {"config": sizes, "labels": config.labels() if classifies else None}


def pooling(settings: Fields) -> str:
    """How the `1_Pooling/config.json` of sentence-transformers reduces the tokens."""
    known = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "first"}
    if "pooling_mode" in settings.values:
        mode = settings.choice("pooling_mode", None, ("mean", "cls"))
        return "first" if mode == "cls" else mode
    modes = [x for x, on in settings.values.items() if x.startswith("pooling_mode") and on]
    if unknown := [x for x in modes if x not in known] or modes[1:]:
        settings.refuse(unknown[0], "It pools by either the mean or the first token.")
    return known[modes[0]] if modes else "mean"


def pooling_json(config: BertConfig, loaded: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `pooling`. The settings that were loaded are kept if they say the same."""
    if loaded and pooling(Fields(loaded, "The model")) == config.pooling:
        return loaded
    return {
        "word_embedding_dimension": config.features,
        "pooling_mode_cls_token": config.pooling == "first",
        "pooling_mode_mean_tokens": config.pooling == "mean",
    }


def to_json(config: BertConfig, classifies: bool, kind: str | None) -> dict[str, Any]:
    """The reverse of `options`. `kind` is the model_type that the model was loaded as."""
    kind = kind or config.variant
    task = "ForSequenceClassification" if classifies else "Model"
    distilled = config.variant == "distilbert"
    fields = {names[distilled]: getattr(config, own) for own, names in _FIELDS.items()}
    if config.activation == "gelu_tanh":
        fields[_FIELDS["activation"][distilled]] = "gelu_new"
    if not distilled:
        fields |= {"type_vocab_size": config.num_token_types, "layer_norm_eps": config.epsilon}
    elif config.epsilon != 1e-12:
        raise ValueError("transformers' DistilBERT has no setting for an epsilon other than 1e-12.")
    named = {"model_type": kind, "architectures": [FAMILIES[kind][0] + task]}
    return fields | named | {"pad_token_id": config.pad_token_id}


def names(config: BertConfig, classifies: bool) -> dict[str, Place]:
    """The place of each of transformers' layers in a `Bert`."""
    distilled = config.variant == "distilbert"
    paths = {
        "embeddings.word_embeddings": "tokens",
        "embeddings.position_embeddings": "positions",
        **({} if distilled else {"embeddings.token_type_embeddings": "token_types"}),
        "embeddings.LayerNorm": "norm",
    }
    for i in range(config.num_layers):
        start = f"{'transformer' if distilled else 'encoder'}.layer.{i}"
        paths |= {f"{start}.{x[distilled]}": f"blocks.{i}.{own}" for own, x in _BLOCK.items()}
    if classifies:
        paths = {f"{config.variant}.{name}": path for name, path in paths.items()}
        paths |= dict(zip(_HEADS[config.variant], ("pooler", "head"), strict=True))
    elif config.has_pooler:
        paths["pooler.dense"] = "pooler"
    return {name: Place((path,)) for name, path in paths.items()}


def renamed(name: str, variant: str, classifies: bool) -> str | None:
    """A stored tensor's name as `names` has it, or `None` if `Bert` has no use for the tensor."""
    name = name.removeprefix(f"{variant}.")
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")  # old files
    if _UNUSED.fullmatch(name) or (name.startswith("pooler.") and classifies and variant != "bert"):
        return None
    in_head = name.startswith(("classifier.", "pre_classifier."))
    return f"{variant}.{name}" if classifies and not in_head else name
