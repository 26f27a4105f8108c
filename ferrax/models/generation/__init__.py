"""Generating tokens, for any model that can read a prompt and take a step."""

from ferrax.models.generation._decoding import Decoder
from ferrax.models.generation._loop import generate
from ferrax.models.generation._settings import strategy

__all__ = ["Decoder", "generate", "strategy"]
