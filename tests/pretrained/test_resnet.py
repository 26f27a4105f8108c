"""ResNet beside timm, on timm's own checkpoints."""

import copy

import numpy as np
import pytest
import torch
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax.models import ResNet

RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
LABELS = np.array([3, 999, 417, 0])


def reference(timm, name):
    """In float64, so that all rounding in a comparison is Ferrax's."""
    return timm.create_model(f"hf-hub:{name}", pretrained=True).double().eval()


def channels_first(images):
    return torch.tensor(images).double().movedim(-1, 1)


def paired(model, theirs):
    """Our layers with timm's, by the order in which each runs and not by the loader's names."""
    ours = [model.stem]
    for block in (block for stage in model.stages for block in stage.layers):
        ours += [*block.branch, *([block.shortcut] if block.shortcut else [])]
    convs, norms = (
        [m for m in theirs.modules() if isinstance(m, kind)]
        for kind in (torch.nn.Conv2d, torch.nn.BatchNorm2d)
    )
    return list(zip(ours, convs, norms, strict=True))


def take_the_same_sides(theirs, inputs, terms):
    """Of a million inputs to ReLU, one may be within rounding of 0, where the slope jumps.

    So each ReLU in timm's blocks checks that its input is ours, and then takes our side of 0.
    """
    ours = iter(inputs)

    def relu(x):
        mine = np.moveaxis(np.asarray(next(ours)), -1, 1)
        assert_close(mine, x.detach().numpy(), terms=terms)
        return x * torch.tensor(mine > 0)

    for name, module in theirs.named_modules():
        if name.startswith("layer") and isinstance(module, torch.nn.ReLU):
            module.forward = relu


def sensitivity(theirs, images):
    """How many float32 roundings the logits move by, if each convolution's output moves by one.

    With running statistics that is about sqrt(depth). Those of a small batch magnify it.
    """
    exact, noisy = copy.deepcopy(theirs), copy.deepcopy(theirs)
    eps, generator = float(np.finfo(np.float32).eps), torch.Generator().manual_seed(0)

    def perturb(conv, inputs, y):
        size = y.square().mean((0, 2, 3), keepdim=True).sqrt()  # a sum's error is not relative
        return y + eps * size * torch.randn(y.shape, generator=generator)

    for module in noisy.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(perturb)
    with torch.no_grad():
        want, got = (network(channels_first(images)) for network in (exact, noisy))
    return float((got - want).abs().max() / want.abs().max()) / eps


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "depth", "size"), [(RESNET18, 18, 224), (RESNET50, 50, 45)])
def test_logits_features_and_preprocessing(timm, name, depth, size):
    model, theirs = ResNet.from_pretrained(name), reference(timm, name)
    images = normal(1, size, size, 3)
    logits, features = fx.compile(lambda m, x: (m(x), m.features(x)))(model, images)
    with torch.no_grad():
        maps = theirs.forward_features(channels_first(images))
        # Independent roundings, one lot for each layer, add in quadrature.
        assert_close(logits, theirs.forward_head(maps).numpy(), terms=depth**0.5)
        assert_close(features, theirs.forward_head(maps, pre_logits=True).numpy(), terms=depth**0.5)
    config = theirs.pretrained_cfg
    assert (model.mean, model.std) == (tuple(config["mean"]), tuple(config["std"]))
    assert (3, *model.image_size) == tuple(config["input_size"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_gradients(timm, mode, monkeypatch):
    model, theirs = ResNet.from_pretrained(RESNET18), reference(timm, RESNET18)
    depth, images = 18, normal(4, 45, 35, 3)
    getattr(model, mode)()
    getattr(theirs, mode)()
    roundings = sensitivity(theirs, images)
    norms = [norm for _, _, norm in paired(model, theirs)]
    before, counts = {norm: norm.running_var.numpy().copy() for norm in norms}, {}
    for norm in norms:
        norm.register_forward_pre_hook(lambda m, x: counts.update({m: x[0][:, 0].numel()}))

    def loss(model):
        inputs, relu = [], fx.ops.relu
        with monkeypatch.context() as patch:
            patch.setattr(fx.ops, "relu", lambda x: inputs.append(x) or relu(x))
            logits = model(images)
        return fx.losses.cross_entropy(logits, LABELS), (logits, inputs)

    grads, (logits, inputs) = fx.compile(fx.grad(loss, has_aux=True))(model)
    take_the_same_sides(theirs, inputs[1:], terms=2 * depth)
    expected = theirs(channels_first(images))
    torch.nn.functional.cross_entropy(expected, torch.tensor(LABELS)).backward()

    assert_close(logits, expected.detach().numpy(), terms=roundings)
    terms = 2 * depth  # a gradient has been through each layer twice
    nnx.update(model, grads)  # to reach each gradient by its layer
    assert_close(model.head.kernel[...], theirs.fc.weight.grad.numpy().T, terms=terms)
    assert_close(model.head.bias[...], theirs.fc.bias.grad.numpy(), terms=terms)
    for ours, conv, norm in paired(model, theirs):
        kernel = conv.weight.grad.numpy().transpose(2, 3, 1, 0)
        assert_close(ours.conv.kernel[...], kernel, terms=terms)
        assert_close(ours.norm.scale[...], norm.weight.grad.numpy(), terms=terms)
        assert_close(ours.norm.bias[...], norm.bias.grad.numpy(), terms=terms)
        assert_close(ours.norm.mean[...], norm.running_mean.numpy(), terms=depth**0.5)
        variance = norm.running_var.numpy()
        if mode == "train":  # PyTorch records the batch's variance with Bessel's correction
            variance = variance - (variance - 0.9 * before[norm]) / counts[norm]
        assert_close(ours.norm.var[...], variance, terms=depth**0.5)


@pytest.mark.parametrize("depth", [101, 152])
def test_other_depths_have_the_layout_of_timm(timm, depth):
    with torch.device("meta"):
        theirs = timm.create_model(f"resnet{depth}")
    model = nnx.eval_shape(lambda: ResNet(depth, 1000, rngs=nnx.Rngs(0)))
    for ours, conv, _ in paired(model, theirs):
        assert ours.conv.kernel.shape == conv.weight.permute(2, 3, 1, 0).shape
        assert ((ours.conv.strides,) * 2, (ours.conv.padding,) * 2) == (conv.stride, conv.padding)


def test_a_folder_that_timm_wrote(timm, tmp_path):
    torch.manual_seed(0)
    theirs = timm.create_model("resnet34", in_chans=1, num_classes=7, zero_init_last=False).eval()
    timm.models.save_for_hf(theirs, tmp_path, safe_serialization=True)
    images = normal(2, 33, 40, 1)
    with torch.no_grad():
        expected = theirs.double()(channels_first(images)).numpy()
    assert_close(fx.predict(ResNet.from_pretrained(tmp_path), images), expected, terms=34**0.5)
