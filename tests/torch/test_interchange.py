"""PyTorch's files and data loaders work as they are."""

import numpy as np
import optax
import pytest
import safetensors.torch
import torch
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import nn

RNGS = {"rngs": nnx.Rngs(0)}


def loaded(ours, theirs, folder, **options):
    torch.manual_seed(0)
    for name, tensor in theirs.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -0.5, 1)
    safetensors.torch.save_model(theirs, str(folder / "file"))
    fx.load(ours, folder / "file", **{"from_torch": True} | options)
    ours.eval(), theirs.eval().requires_grad_(False)


@pytest.mark.parametrize("flipped", [False, True])
def test_an_image_model(tmp_path, flipped):
    t = torch.nn
    theirs = t.Sequential(
        t.Conv2d(4, 4, (3, 2), groups=2),
        t.BatchNorm2d(4),
        t.PReLU(),
        t.ConvTranspose2d(4, 3, (2, 3), 2),
        t.Flatten(),
        t.Linear(3 * 6 * 7, 5),
        t.LayerNorm(5),
    )
    ours = nn.Sequential(
        nn.Conv(4, 4, (3, 2), padding="VALID", feature_group_count=2, **RNGS),
        nn.BatchNorm(4, **RNGS),
        nn.PReLU(),
        nn.ConvTranspose(4, 3, (2, 3), (2, 2), padding="VALID", transpose_kernel=flipped, **RNGS),
        nn.Flatten(),
        nn.Linear(3 * 6 * 7, 5, **RNGS),
        nn.LayerNorm(5, epsilon=1e-5, **RNGS),
    )
    loaded(ours, theirs, tmp_path, from_torch={"": "layers"}, flattened={"layers.5": (3, 6, 7)})
    x = normal(2, 5, 4, 4)
    assert_close(ours(x), theirs(torch.tensor(x).permute(0, 3, 1, 2)).numpy(), terms=126)
    with pytest.raises(ValueError, match=r"layers\.5 has 126 inputs, so it seems to read a flat"):
        fx.load(ours, tmp_path / "file", from_torch={"": "layers"})
    with pytest.raises(ValueError, match="pass from_torch="):
        fx.load(ours, tmp_path / "file")


@pytest.mark.parametrize(("size", "stride", "dilation"), [(1, 2, 1), (2, 4, 2), (3, 2, 1)])
def test_the_manuals_padding_for_a_transposed_convolution(tmp_path, size, stride, dilation):
    theirs = torch.nn.ConvTranspose2d(2, 3, size, stride, dilation=dilation)
    ours = nn.ConvTranspose(
        *(2, 3, (size, size), stride),
        padding=dilation * (size - 1),
        kernel_dilation=dilation,
        transpose_kernel=True,
        **RNGS,
    )
    loaded(ours, theirs, tmp_path)
    x = normal(2, 4, 4, 2)
    assert_close(ours(x), theirs(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).numpy(), terms=8)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_norm_over_several_axes(tmp_path, name):
    x = normal(5, 2, 3, 4)

    def pair(shape, **options):
        axes = tuple(range(-len(shape), 0))
        axes = {"reduction_axes": axes, "feature_axes": axes}
        ours = getattr(nn, name)(int(np.prod(shape)), epsilon=1e-5, **axes, **RNGS)
        theirs = getattr(torch.nn, name)(shape, eps=1e-5)
        loaded(ours, theirs, tmp_path, **options)
        return ours, theirs(torch.tensor(x))

    ours, want = pair((3, 4))
    assert_close(ours(x), want.numpy(), terms=12)
    ours, want = pair((2, 3, 4), flattened={"": (2, 3, 4)})
    assert_close(ours(np.moveaxis(x, 1, -1)), want.movedim(1, -1).numpy(), terms=24)


def test_sequence_layers(tmp_path):
    x, t = normal(2, 5, 4), torch.nn
    stacked = {"num_layers": 2, "bidirectional": True}
    for ours, theirs in [
        (nn.LSTM(4, 3, **stacked, **RNGS), t.LSTM(4, 3, batch_first=True, **stacked)),
        (nn.SimpleRNN(4, 3, **RNGS), t.RNN(4, 3, batch_first=True)),
        (nn.GRU(4, 3, **RNGS), t.GRU(4, 3, batch_first=True, bias=False)),
    ]:
        loaded(ours, theirs, tmp_path)
        assert_close(ours(x)[0], theirs(torch.tensor(x))[0].numpy(), terms=10)
    with pytest.raises(ValueError, match="bias inside its reset gate"):
        loaded(nn.GRU(4, 3, **RNGS), t.GRU(4, 3), tmp_path)
    ours, theirs = (
        nn.MultiHeadAttention(2, 4, decode=False, **RNGS),
        t.MultiheadAttention(4, 2, batch_first=True),
    )
    loaded(ours, theirs, tmp_path)
    assert_close(ours(x), theirs(*[torch.tensor(x)] * 3)[0].numpy(), terms=10)


def test_a_tied_embedding(tmp_path):
    ours, theirs = nn.Embed(5, 3, **RNGS), torch.nn.ModuleDict({"wte": torch.nn.Embedding(5, 3)})
    theirs["head"] = torch.nn.Linear(3, 5, bias=False)
    theirs["head"].weight = theirs["wte"].weight
    loaded(ours, theirs, tmp_path, from_torch={"wte": "", "head": None})
    np.testing.assert_array_equal(ours.embedding[...], theirs["wte"].weight.numpy())


def test_a_shared_tensor_that_was_stored_once(tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    theirs[1].weight = theirs[0].weight
    safetensors.torch.save_model(theirs, str(tmp_path / "file"))
    ours = nn.Sequential(nn.Embed(5, 3, **RNGS), nn.Linear(3, 5, use_bias=False, **RNGS))
    fx.load(ours, tmp_path / "file", from_torch={"": "layers"})
    assert_close(ours(np.arange(5)), theirs(torch.arange(5)).detach().numpy(), terms=3)


def test_fit_takes_a_data_loader():
    x, y = normal(20, 4), np.arange(20) % 2
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*map(torch.tensor, (x, y))), 8
    )
    options = {"loss": fx.losses.cross_entropy, "optimizer": optax.sgd(0.1), "epochs": 2}
    ours, plain = (
        fx.fit(nn.Linear(4, 2, rngs=nnx.Rngs(0)), data, validation=data, **options)
        for data in (loader, list(fx.data.batches((x, y), 8)))
    )
    assert dict(ours) == dict(plain)
