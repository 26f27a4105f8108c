"""Ready-made models, built from `ferrax.nn`."""

from ferrax.models.cnn import CNN
from ferrax.models.gpt import GPT
from ferrax.models.llama import Llama
from ferrax.models.loading import load
from ferrax.models.mlp import MLP
from ferrax.models.pretrained.llama import LlamaConfig
from ferrax.models.resnet import ResNet

__all__ = ["CNN", "GPT", "MLP", "Llama", "LlamaConfig", "ResNet", "load"]
