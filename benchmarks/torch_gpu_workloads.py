"""The models of `gpu_workloads.py` in PyTorch, with its best documented settings.

Each takes that file's sizes, and its parameters have the names of the Flax model's, except that
one product makes the queries, keys and values.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, key_heads: int, llama: bool) -> None:
        super().__init__()
        self.counts, self.size, self.rope = (heads, key_heads, key_heads), width // heads, llama
        self.qkv = nn.Linear(width, sum(self.counts) * self.size, bias=not llama)
        self.out = nn.Linear(width, width, bias=not llama)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.counts, 1)
        if self.rope:
            q, k = _rotated(q), _rotated(k)
        grouped = self.counts[0] != self.counts[1]
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        return self.out(y.transpose(1, 2).flatten(2))


def _rotated(x: Tensor) -> Tensor:
    length, half = x.shape[2], x.shape[3] // 2
    positions, features = (torch.arange(n, device=x.device) for n in (length, half))
    angles = positions[:, None] * 1e4 ** (-features / half)
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class _GPTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = _Attention(width, heads, heads, llama=False)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, *, length: int, vocabulary: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_GPTBlock(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        return functional.linear(self.norm(x), self.tokens.weight)


class _LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, key_heads: int, hidden: int) -> None:
        super().__init__()
        self.attention = _Attention(width, heads, key_heads, llama=True)
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        h = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(
        self, *, length: int, vocabulary: int, width: int, depth: int, **sizes: int
    ) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-6)
        self.blocks = nn.Sequential(*(_LlamaBlock(width, **sizes) for _ in range(depth)))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.linear(self.norm(self.blocks(self.tokens(ids))), self.tokens.weight)


class _ConvNorm(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        plan = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1, 1)]
        self.branch = nn.ModuleList(_ConvNorm(*step) for step in plan)
        self.shortcut = (
            nn.Identity() if inputs == outputs else _ConvNorm(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch[0](x)
        for layer in self.branch[1:]:
            y = layer(y.relu_())
        return (y + self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, *, side: int, depth: int) -> None:
        super().__init__()
        assert depth == 50
        self.stem, self.stages, inputs = _ConvNorm(3, 64, 7, 2), nn.Sequential(), 64
        for stage, count in enumerate((3, 4, 6, 3)):
            outputs = 256 * 2**stage
            rest = (_Bottleneck(outputs, outputs, 1) for _ in range(count - 1))
            self.stages.append(nn.Sequential(_Bottleneck(inputs, outputs, 1 + (stage > 0)), *rest))
            inputs = outputs
        self.head = nn.Linear(inputs, 1000)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.stem(images).relu_(), 3, 2, 1)
        return self.head(self.stages(x).mean((2, 3)))


class LSTM(nn.Module):
    def __init__(self, *, length: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.rnn, self.top = nn.LSTM(inputs, hidden, batch_first=True), nn.Linear(hidden, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.top(self.rnn(x)[0][:, -1])


MODELS = {"gpt2": GPT, "llama": Llama, "resnet50": ResNet50, "lstm": LSTM}
