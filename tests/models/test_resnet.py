"""ResNet on a made-up checkpoint in timm's layout. tests/pretrained has the real ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_close, normal

import ferrax as fx
from ferrax.models import ResNet

DATA = {"input_size": [3, 40, 30], "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
CONFIG = {"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": DATA}
IMAGES = normal(2, 37, 20, 3)


@pytest.fixture(scope="module")
def tensors():
    rng, made = np.random.default_rng(0), {"fc.weight": normal(5, 512), "fc.bias": normal(5)}

    def add(conv, norm, inputs, outputs, size):
        kernel = rng.standard_normal((outputs, inputs, size, size), np.float32)
        made[f"{conv}.weight"] = (kernel / (size * inputs**0.5)).astype(jnp.bfloat16)
        for name, low in (
            ("weight", 0.5),
            ("running_var", 0.5),
            ("bias", -0.5),
            ("running_mean", -0.5),
        ):
            made[f"{norm}.{name}"] = low + rng.random(outputs, np.float32)
        made[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", 3, 64, 7)
    for layer, inputs, width in ((1, 64, 64), (2, 64, 128), (3, 128, 256), (4, 256, 512)):
        for block, i in np.ndindex(2, 2):
            at = f"layer{layer}.{block}"
            add(f"{at}.conv{i + 1}", f"{at}.bn{i + 1}", width if block or i else inputs, width, 3)
        if layer > 1:
            add(f"layer{layer}.0.downsample.0", f"layer{layer}.0.downsample.1", inputs, width, 1)
    return made


@pytest.fixture(scope="module")
def stored(tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet")
    safetensors.numpy.save_file(tensors, path / "model.safetensors")
    return path


def configured(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return path


def numpy_features(tensors, images):
    def windows(x, size, stride, fill):
        x = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
        return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def layer(x, conv, norm, stride):
        kernel = tensors[f"{conv}.weight"].astype(float)
        x = np.tensordot(windows(x, kernel.shape[-1], stride, 0), kernel, [(3, 4, 5), (1, 2, 3)])
        names = ("running_mean", "running_var", "weight", "bias")
        mean, var, scale, bias = (tensors[f"{norm}.{name}"].astype(float) for name in names)
        return (x - mean) / np.sqrt(var + 1e-5) * scale + bias

    x = windows(layer(images, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for stage, block in np.ndindex(4, 2):
        at, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = layer(x, f"{at}.conv1", f"{at}.bn1", stride).clip(0)
        if stride == 2:
            x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
        x = (x + layer(y, f"{at}.conv2", f"{at}.bn2", 1)).clip(0)
    return x.mean((1, 2))


@pytest.mark.slow
def test_a_checkpoint_computes_what_numpy_does(tensors, stored):
    model = ResNet.from_pretrained(configured(stored, CONFIG))
    logits, features = fx.compile(lambda m, x: (m(x), m.features(x)))(model, IMAGES)
    expected = numpy_features(tensors, IMAGES)
    # Independent roundings, one lot for each layer, add in quadrature.
    assert_close(features, expected, terms=18**0.5)
    assert_close(logits, expected @ tensors["fc.weight"].T + tensors["fc.bias"], terms=18**0.5)
    assert (model.mean, model.std, model.image_size) == ((0.5, 0.4, 0.3), (0.2, 0.3, 0.4), (40, 30))
    assert {x.dtype for x in jax.tree.leaves(model)} == {np.dtype("float32")}
    with pytest.raises(ValueError, match=r"\(batch, height, width, 3\).*moveaxis"):
        model(np.moveaxis(IMAGES, -1, 1))
    with pytest.raises(TypeError, match="not uint8 pixels"):
        model(np.zeros((1, 8, 8, 3), np.uint8))


@jax.custom_vjp
def forward_only(x):
    return x


forward_only.defvjp(lambda x: (x, None), lambda _, g: pytest.fail("went back into frozen layers"))


@pytest.mark.slow
def test_fine_tuning_neither_changes_nor_goes_back_through_frozen_layers(stored):
    older = {"architecture": "resnet18", "num_classes": 0, **DATA}
    model = ResNet.from_pretrained(configured(stored, older), num_classes=2)
    assert (model.head.kernel.shape, model.image_size) == ((512, 2), (40, 30))
    frozen = [model.stem, *model.stages[:3], model.stages[3].layers[0]]
    trained = [model.stages[3].layers[1], model.head]
    model.stages[3] = fx.nn.Sequential(frozen[-1], forward_only, trained[0])
    before = [list(map(np.array, jax.tree.leaves(part))) for part in (frozen, trained)]
    options = {"loss": fx.losses.cross_entropy, "optimizer": optax.sgd(1e-3), "progress": False}
    fx.fit(model, (IMAGES, np.arange(2)), epochs=1, frozen=frozen, **options)
    assert all(map(np.array_equal, before[0], jax.tree.leaves(frozen)))
    assert not any(map(np.array_equal, before[1], jax.tree.leaves(trained)))


@pytest.mark.slow
def test_load_and_save_pretrained_use_timm_s_layout(stored, tensors, tmp_path):
    model = fx.models.load(configured(stored, CONFIG), remat=True)
    same = ResNet.from_pretrained(stored)
    assert all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(same)))
    assert str(jax.make_jaxpr(ResNet.__call__)(model, IMAGES)).count("prevent_cse") == 8
    model.save_pretrained(tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert saved.keys() == {name for name in tensors if "num_batches" not in name}
    assert all(np.array_equal(x, tensors[name]) for name, x in saved.items())
    again = fx.models.load(tmp_path, num_classes=2, param_dtype=jnp.bfloat16)
    assert (again.mean, again.head.kernel.shape) == (model.mean, (512, 2))


@pytest.mark.slow
def test_computing_in_bfloat16(stored):
    model = ResNet.from_pretrained(configured(stored, CONFIG), num_classes=2, dtype=jnp.bfloat16)
    for method in (ResNet.__call__, ResNet.features):
        assert nnx.eval_shape(method, model, IMAGES).dtype == jnp.bfloat16


@pytest.mark.slow
def test_a_new_bottleneck_network_has_the_published_size():
    model = nnx.eval_shape(lambda: ResNet(50, 1000, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == 25_557_032


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnet18d"}, "architecture 'resnet18d'. ResNet loads timm's resnet18,"),
        ({"architecture": "resnext50_32x4d"}, "resnext50_32x4d"),
        ({"architecture": "\x1b[2J"}, r"'\\x1b\[2J'"),
        ({"architecture": ["resnet18"]}, "has the architecture"),
        ({"architecture": None, "model_type": "vit"}, "'vit' model of transformers"),
        ({"architecture": None}, "names no architecture"),
        ({"global_pool": "max"}, "sets 'global_pool' to 'max'"),
        ({"model_args": {"output_stride": 8}}, "sets 'output_stride' to 8"),
        ({"model_args": {"in_chans": "3"}}, "in_chans in the config.json"),
        ({"pretrained_cfg": []}, "must be JSON objects"),
        ({"num_classes": 0}, "no head. Pass num_classes="),
        ({"num_classes": 10**30}, "num_classes in the config.json"),
        ({"pretrained_cfg": {"input_size": [224, 224]}}, r"\[channels, height, width\]"),
        ({"pretrained_cfg": {"mean": [0.5, "0.4", 0.3]}}, "list of numbers"),
        ({"pretrained_cfg": {"mean": [0, 485, 0, 456]}}, "each of 3 channels"),
        ({"pretrained_cfg": {"std": [1, 0, 1]}}, "std must be positive"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_needed(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ResNet.from_pretrained(configured(tmp_path, CONFIG | change))


def test_weights_that_do_not_fit_their_config(stored):
    with pytest.raises(ValueError, match=r"do not fit its config.json.\n.*fc.bias is \(5,\)"):
        ResNet.from_pretrained(configured(stored, CONFIG | {"num_classes": 6}))


def test_bad_arguments():
    with pytest.raises(ValueError, match="depth must be one of"):
        ResNet(20, 10, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="num_classes must be a positive integer"):
        ResNet(18, 0, rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "want"), [(None, list("abcde")), (2, None)])
def test_a_new_head_is_not_saved_with_the_old_one_s_names(classes, want, tensors, tmp_path):
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(CONFIG | {"label_names": list("abcde")}))
    fx.models.load(tmp_path, num_classes=classes).save_pretrained(tmp_path)
    assert json.loads(file.read_text()).get("label_names") == want


@pytest.mark.parametrize("targets", [None, "head"])
def test_the_head_gets_no_adapter(targets):
    model = nnx.eval_shape(lambda: ResNet(18, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="ResNet has no linear layer that can take an adapter"):
        fx.nn.add_lora(model, targets=targets, rngs=nnx.Rngs(0))
