"""Weights in safetensors files, Ferrax's own or PyTorch's."""

from ferrax.weights.storage import load, save

__all__ = ["load", "save"]
