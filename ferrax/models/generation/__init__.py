"""Generating tokens, for any model that can read a prompt and take a step."""

from ferrax.models.generation._decoding import Decoder
from ferrax.models.generation._loop import generate, stream
from ferrax.models.generation._settings import strategy, with_defaults

__all__ = ["Decoder", "generate", "strategy", "stream", "with_defaults"]
