"""A small call of every layer and ready-made model, for the tests of `export_onnx`."""

import numpy as np
from flax import nnx
from support import normal

from ferrax import models, nn

R = {"rngs": nnx.Rngs(0)}
ROWS, STEPS, IMAGES = 4 * normal(2, 4), normal(2, 5, 4), normal(2, 7, 6, 4)
IDS, LENGTHS = np.array([[1, 5, 2, 9], [3, 0, 0, 7]]), np.array([5, 2])
GRAPHS = STEPS, np.array([[0, 1, 4, 4], [2, 2, -1, -1]]), np.array([[1, 1, 1, 0], [0, 3, -1, -1]])
SIZES = {"features": 8, "num_heads": 2, "num_layers": 2}
VARIED = models.LlamaConfig(
    10,
    **SIZES,
    **{"mlp_features": 8, "window": (2, None), "rotary": (None, models.Rotary(features=2))},
    **{"attention_softcap": 2.0, "logit_softcap": 3.0, "norms": "around"},
)

# Each entry is a function that builds the model, its arguments, and maybe a dict of keywords.
CASES = {
    **{
        name: (layer, ROWS)
        for name, layer in vars(nn).items()
        if getattr(layer, "__module__", "") == "ferrax.nn.activations"
    },
    "AdaptiveAvgPool": (lambda: nn.AdaptiveAvgPool((3, 4)), IMAGES),
    "AdaptiveMaxPool": (lambda: nn.AdaptiveMaxPool((3, 4)), IMAGES),
    "AvgPool": (lambda: nn.AvgPool((3, 2), strides=2, padding="SAME"), IMAGES),
    "BatchNorm": (lambda: nn.BatchNorm(4, **R), IMAGES),
    "Conv": (lambda: nn.Conv(4, 6, (3, 2), 2, feature_group_count=2, **R), IMAGES),
    "Conv-circular": (lambda: nn.Conv(4, 2, 2, padding="CIRCULAR", kernel_dilation=2, **R), STEPS),
    "Conv-cropped": (lambda: nn.Conv(4, 2, 2, padding=[(-1, 2)], input_dilation=2, **R), STEPS),
    "ConvTranspose": (lambda: nn.ConvTranspose(4, 2, (3, 2), (2, 3), **R), IMAGES),
    "Dropout": (lambda: nn.Dropout(0.5, **R), ROWS),
    "Embed": (lambda: nn.Embed(10, 3, **R), IDS),
    "Flatten": (nn.Flatten, IMAGES),
    "GATConv": (lambda: nn.GATConv(4, 3, 2, **R), *GRAPHS),
    "GCNConv": (lambda: nn.GCNConv(4, 3, **R), *GRAPHS),
    "GRU": (lambda: nn.GRU(4, 3, **R), STEPS),
    "GlobalAvgPool": (nn.GlobalAvgPool, IMAGES),
    "GlobalMaxPool": (nn.GlobalMaxPool, IMAGES),
    "GroupNorm": (lambda: nn.GroupNorm(4, 2, **R), IMAGES),
    "LSTM": (lambda: nn.LSTM(4, 3, bidirectional=True, **R), STEPS, {"seq_lengths": LENGTHS}),
    "LayerNorm": (lambda: nn.LayerNorm(4, **R), STEPS),
    "Linear": (lambda: nn.Linear(4, 3, **R), STEPS),
    "MaxPool": (lambda: nn.MaxPool((3, 2), strides=2, padding="SAME"), IMAGES - 9),
    "MultiHeadAttention": (lambda: nn.MultiHeadAttention(2, 4, **R), STEPS, {"is_causal": True}),
    "RMSNorm": (lambda: nn.RMSNorm(4, **R), STEPS),
    "RoPE": (nn.RoPE, IMAGES),
    "SAGEConv": (lambda: nn.SAGEConv(4, 3, aggr="max", normalize=True, **R), *GRAPHS),
    "Sequential": (lambda: nn.Sequential(nnx.Linear(4, 3, **R), nnx.gelu, nnx.softplus), ROWS),
    "SimpleRNN": (lambda: nn.SimpleRNN(4, 3, reverse=True, **R), STEPS),
    "SinusoidalPositions": (nn.SinusoidalPositions, STEPS),
    "TransformerDecoderBlock": (lambda: nn.TransformerDecoderBlock(4, 2, **R), STEPS, STEPS[:, :3]),
    "TransformerEncoderBlock": (
        lambda: nn.TransformerEncoderBlock(4, 2, **R),
        STEPS,
        {"key_mask": np.arange(5) < LENGTHS[:, None]},
    ),
    "Upsample": (lambda: nn.Upsample(scale_factor=(2, 3)), IMAGES),
    "Upsample-linear": (lambda: nn.Upsample(size=(9, 11), mode="linear"), IMAGES),
    "Bert": (
        lambda: models.Bert(models.BertConfig(10, mlp_features=8, **SIZES), labels=2, **R),
        IDS,
        {"attention_mask": np.array([[1, 1, 1, 1], [1, 1, 0, 0]])},
    ),
    "CNN": (lambda: models.CNN((7, 6, 4), 3, **R), IMAGES),
    "GPT": (lambda: models.GPT(10, context_length=4, **SIZES, **R), IDS),
    "Llama-varied": (lambda: models.Llama(VARIED, **R), IDS),
    "Llama": (lambda: models.Llama(models.LlamaConfig(10, mlp_features=8, **SIZES), **R), IDS),
    "MLP": (lambda: models.MLP(4, [5], 3, **R), ROWS),
    "ResNet": (lambda: models.ResNet(18, 3, **R), normal(2, 16, 16, 3)),
    "ViT": (
        lambda: models.ViT(models.ViTConfig(image_size=(32, 32), **SIZES), labels=3, **R),
        normal(2, 32, 32, 3),
    ),
}
