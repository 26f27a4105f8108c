"""OLMo 2: norms after each sublayer, and over all heads of the queries and keys."""

from ferrax.models.families import _common as common
from ferrax.models.families._family import Family, fixed

OLMO2 = Family(
    "olmo2",
    "Olmo2",
    fields={
        **common.FIELDS,
        **common.ATTENTION_BIAS,
        "norms": fixed("after"),
        "normalize_qk": fixed("joint"),
    },
    defaults={
        **common.DEFAULTS,
        "vocab_size": 50304,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
        "eos_token_id": 50279,
    },
    requires=common.NO_WINDOW,
)
