"""Phi-3 and Phi-4: fused projections, and rotary positions that may be partial or LongRoPE."""

from ferrax.models.decoder import Rotary
from ferrax.models.families import _common as common
from ferrax.models.families import _rope
from ferrax.models.families._family import Family, fixed, stored
from ferrax.models.pretrained.fields import Fields


def _rotary(config: Fields) -> Rotary:
    rope = _rope.parameters(config)
    kind = _rope.kind_of(rope, ("default", "longrope", "su", "yarn"))  # three names for LongRoPE
    kind = kind if kind == "default" else "longrope"
    return _rope.read(config, rope, common.head_size(config), kind, partial=True)


PHI3 = Family(
    "phi3",
    "Phi3",
    fields={
        **common.FIELDS,
        "rotary": common.in_every_layer(_rotary),
        "context_length": stored(Fields.count, "max_position_embeddings"),
        "window": common.windows(None),
        "residual_dropout": stored(Fields.rate, "resid_pdrop"),
        "fused_projections": fixed(True),
    },
    defaults={
        **common.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "resid_pdrop": 0.0,
        "pad_token_id": 32000,
        "eos_token_id": 32000,
    },
    # The published checkpoints name the code that they had before transformers had its own.
    ignored=("auto_map",),
)
