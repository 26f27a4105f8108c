"""Granite: a Llama with constant multipliers."""

from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, Field, stored
from ferrax.models.pretrained.fields import Fields

GRANITE = Family(
    "granite",
    "Granite",
    fields={
        **common.FIELDS,
        **common.ATTENTION_BIAS,
        "mlp_bias": common.MLP_BIAS,
        "embedding_scale": stored(Fields.number, "embedding_multiplier"),
        "residual_scale": stored(Fields.number, "residual_multiplier"),
        "logit_divisor": stored(Fields.positive, "logits_scaling"),
        "attention_scale": Field(
            read=lambda config: config.positive("attention_multiplier"),
            write=lambda _, config: {"attention_multiplier": config.score_scale},
        ),
    },
    defaults={
        **common.DEFAULTS,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
        "attention_multiplier": 1.0,
    },
    requires=common.NO_WINDOW,
)
