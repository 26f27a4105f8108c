"""Llama 2 and 3, and the models that keep its `model_type`, such as SmolLM2."""

from ferrax.models.families import _common as common
from ferrax.models.families._family import Family

LLAMA = Family(
    "llama",
    "Llama",
    fields={**common.FIELDS, **common.ATTENTION_BIAS, "mlp_bias": common.MLP_BIAS},
    defaults=common.DEFAULTS,
    requires=common.NO_WINDOW,
)
