"""A family of decoders, as a table that is read in both directions."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ferrax.models.decoder import LlamaConfig
from ferrax.models.pretrained.fields import Fields

_WRAPPERS = re.compile(r"^(model\.|language_model\.)*")


class Field(NamedTuple):
    """How one argument of `LlamaConfig` is read from `config.json`, and written to it.

    `write` gets that argument and the whole configuration. It need not check that the file can
    express them, as what it returns is read back and compared.
    """

    read: Callable[[Fields], Any]
    write: Callable[[Any, LlamaConfig], dict[str, Any]]


def stored(read: Callable[[Fields, str], Any], name: str) -> Field:
    """An argument that is the field `name`, checked by a method of `Fields`."""
    return Field(lambda config: read(config, name), lambda value, _: {name: value})


def fixed(value: Any) -> Field:
    """An argument that is the same in the whole family."""
    return Field(lambda _: value, lambda *_: {})


class Multimodal(NamedTuple):
    """A `model_type` that holds a family's decoder in its `text_config`, beside other parts.

    Attributes:
        tied: The default of its own `tie_word_embeddings`, if that is the one that counts.
        in_adapters: Whether `AutoModelForCausalLM` builds the whole of it, so that PEFT's names
            for the decoder's layers start with `model.language_model`.
        ignored: The fields of `text_config` that have no effect in it.
    """

    model_type: str
    tied: bool | None
    in_adapters: bool
    ignored: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers.

    Attributes:
        classes: The start of the names of its classes in transformers.
        fields: The arguments of `LlamaConfig` that it sets. The others keep their defaults.
        defaults: transformers' value of each field that a `config.json` may leave out.
        requires: Fields that Ferrax does not follow, and the values that it accepts for each.
        ignored: Fields to drop, that would otherwise be refused.
        unused: The starts of the names of stored tensors that the decoder has no use for.
        expert_names: In its files, the name of a mixture of experts, and those of each expert's
            gate, input and output projections.
    """

    model_type: str
    classes: str
    fields: Mapping[str, Field]
    defaults: Mapping[str, Any]
    requires: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    expert_names: tuple[str, str, str, str] = ("mlp", "gate_proj", "up_proj", "down_proj")
    multimodal: Multimodal | None = None

    def read(self, given: Fields) -> LlamaConfig:
        """The configuration. A field that would change the result and is not followed raises."""
        config = Fields({**self.defaults, **given.values}, given.owner)
        config.forbid()
        for name, allowed in {"is_causal": (True, None), **self.requires}.items():
            config.choice(name, allowed[0], allowed)
        arguments = {name: field.read(config) for name, field in self.fields.items()}
        return LlamaConfig(**arguments).canonical()

    def write(self, config: LlamaConfig) -> dict[str, Any]:
        fields: dict[str, Any] = {"model_type": self.model_type}
        for name, field in self.fields.items():
            fields |= field.write(getattr(config, name), config)
        return fields

    def architecture(self, classifies: bool) -> str:
        text = "Text" if self.multimodal else ""
        return self.classes + (f"{text}ForSequenceClassification" if classifies else "ForCausalLM")

    @property
    def architectures(self) -> list[str]:
        """The classes whose checkpoints can be read."""
        tasks = ["ForCausalLM", "Model", "ForSequenceClassification"]
        if self.multimodal:
            tasks += ["ForConditionalGeneration", "TextModel", "TextForSequenceClassification"]
        return [self.classes + task for task in tasks]

    def is_unused(self, name: str) -> bool:
        return _WRAPPERS.sub("", name).startswith(self.unused)

    def renamed(self, name: str) -> str | None:
        """A stored tensor's name as a text-only language model has it, or `None` to skip it."""
        if self.is_unused(name) or name.endswith("rotary_emb.inv_freq"):  # in older files
            return None
        name = _WRAPPERS.sub("", name)
        return name if name.startswith(("lm_head.", "score.")) else f"model.{name}"
