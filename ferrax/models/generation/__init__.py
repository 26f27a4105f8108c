"""Generating tokens, for any model that can read a prompt and take a step."""

from ferrax.models.generation._decoding import Decoder
from ferrax.models.generation._loop import generate, stream
from ferrax.models.generation._settings import settings_in, strategy, unsupported, with_defaults

__all__ = [
    "Decoder",
    "generate",
    "settings_in",
    "strategy",
    "stream",
    "unsupported",
    "with_defaults",
]
