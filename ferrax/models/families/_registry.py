"""The families that `Llama` reads and writes, and finding the one for a configuration."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from ferrax.models.decoder import LlamaConfig
from ferrax.models.families import (
    _gemma,
    _granite,
    _llama,
    _mistral,
    _olmo2,
    _phi3,
    _qwen,
    _qwen3_5,
    _smollm3,
)
from ferrax.models.families._family import Family
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place

# A model that was not loaded is saved as the first of these that can express it.
_FAMILIES = (
    _llama.LLAMA,
    _mistral.MISTRAL,
    _qwen.QWEN2,
    _qwen.QWEN3,
    _gemma.GEMMA2,
    _gemma.GEMMA3,
    _phi3.PHI3,
    _smollm3.SMOLLM3,
    _olmo2.OLMO2,
    _granite.GRANITE,
    _mistral.MIXTRAL,
    _qwen.QWEN3_MOE,
    _qwen3_5.QWEN3_5,
)
BY_TYPE = {x.model_type: x for x in _FAMILIES}
BY_TYPE |= {x.multimodal.model_type: x for x in _FAMILIES if x.multimodal}
# The fields of a multimodal configuration that also describe its text model.
_OUTER = ("architectures", "eos_token_id", "id2label", "label2id", "num_labels", "problem_type")


def of(config: Mapping[str, Any]) -> Family:
    return BY_TYPE[config["model_type"]]


def text_config(config: Mapping[str, Any], owner: str = "The model") -> dict[str, Any]:
    """A `config.json` as that of its decoder alone. One of another kind of model is unchanged."""
    if not (family := BY_TYPE.get(str(config.get("model_type")))):
        return dict(config)
    ignored = family.ignored
    if (outer := family.multimodal) and config["model_type"] == outer.model_type:
        fields = Fields(config, owner)
        fields.forbid()
        text = fields.nested("text_config")
        text.choice("model_type", family.model_type, [family.model_type])
        shared = {name: config[name] for name in _OUTER if config.get(name) is not None}
        tied = config.get("tie_word_embeddings")
        if tied or outer.tied is not None:
            shared["tie_word_embeddings"] = outer.tied if tied is None else tied
        config = {**text.values, **shared, "model_type": family.model_type}
        ignored += outer.ignored
    return {name: x for name, x in config.items() if name not in ignored}


def options(given: Fields) -> dict[str, Any]:
    """The arguments of `Llama` for this configuration. One that it cannot follow is an error."""
    family, config = of(given.values), Fields(text_config(given.values, given.owner), given.owner)
    classifies = "Classification" in (config.architecture(family.architectures) or "")
    sizes = family.read(config)
    return {
        "config": sizes,
        "labels": config.labels() if classifies else None,
        "eos_token_id": config.tokens(
            "eos_token_id", family.defaults["eos_token_id"], sizes.vocab_size
        ),
    }


def _described(
    config: LlamaConfig, loaded: Mapping[str, Any]
) -> tuple[Family, dict[str, Any]] | None:
    """The family of a configuration, and its changes to the `config.json` that was loaded."""
    config = config.canonical()
    unchanged: list[tuple[Family, dict[str, Any]]] = [(of(loaded), {})] if loaded else []
    for family, fields in [*unchanged, *((x, x.write(config)) for x in _FAMILIES)]:
        with contextlib.suppress(ValueError):
            if family.read(Fields({**loaded, **fields}, "The model")) == config:
                return family, fields
    return None


def to_json(
    config: LlamaConfig, stops: tuple[int, ...], loaded: Mapping[str, Any], classifies: bool
) -> dict[str, Any]:
    """The reverse of `options`, as changes to the `config.json` that the model was loaded with."""
    if not (found := _described(config, loaded)):
        raise ValueError(f"No class of transformers has the settings of {config}. Use fx.save.")
    family, fields = found
    if fields:
        fields["eos_token_id"] = list(stops) or None
    return fields | {"architectures": [family.architecture(classifies)]}


def in_files(
    modules: dict[str, Place], config: LlamaConfig, loaded: Mapping[str, Any]
) -> dict[str, Place]:
    """The places of transformers' modules under the names in its files, where each expert has
    three matrices of its own."""
    if not config.mixture:
        return modules
    family, _ = _described(config, loaded) or (_qwen.QWEN3_MOE, {})
    mixture, *matrices = family.expert_names
    parts = {"experts.gate_up_proj": matrices[:2], "experts.down_proj": matrices[2:]}
    places = {}
    for name, place in modules.items():
        block, _, own = name.partition(".mlp.")
        if own not in parts:
            places[f"{block}.{mixture}.gate" if own == "gate" else name] = place
        for part, matrix in enumerate(parts.get(own, ())):
            for expert in range(config.mixture.count):
                one = place._replace(expert=(expert, part, len(parts[own])))
                places[f"{block}.{mixture}.experts.{expert}.{matrix}"] = one
    return places


def in_adapters(
    modules: dict[str, Place], loaded: Mapping[str, Any], classifies: bool
) -> list[dict[str, Place]]:
    """The names that the modules have alone and within a multimodal model. Those of the model that
    PEFT builds from the loaded `config.json` come first."""
    within, older = (
        {re.sub(r"^model\.", prefix, name): place for name, place in modules.items()}
        for prefix in ("model.language_model.", "language_model.model.")
    )
    outer = of(loaded).multimodal if loaded else None
    is_whole = (
        outer and loaded["model_type"] == outer.model_type and (outer.in_adapters or classifies)
    )
    return [within, modules, older] if is_whole else [modules, within, older]
