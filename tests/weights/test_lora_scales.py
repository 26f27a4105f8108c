"""A weights file records the scale of its adapters, without which their arrays mean nothing."""

import pytest
from flax import nnx

import ferrax as fx
from ferrax.weights import storage

pytestmark = pytest.mark.slow


def adapted(alpha, value=0.0):
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in "ab"))
    fx.nn.add_lora(model, 3, 6, "0", rngs=nnx.Rngs(0))
    fx.nn.add_lora(model, 3, alpha, "1", rngs=nnx.Rngs(0))
    for layer in model.layers:
        layer.lora.lora_b[...] += value
    return model


def filled(model):
    return [bool(layer.lora.lora_b[...].all()) for layer in model.layers]


@pytest.mark.parametrize("only", [None, nnx.LoRAParam])
def test_another_alpha_is_refused(tmp_path, only):
    fx.save(adapted(1, 0.5), path := tmp_path / "a", only=only)
    with pytest.raises(ValueError, match=r"rank of layers\.1\.lora was 0\.333333333 and is 1\."):
        fx.load(other := adapted(3), path, only=only)
    assert filled(other) == [False, False]
    fx.load(other, path, only="layers.0.lora")
    assert filled(other) == [True, False]
    fx.load(same := adapted(1), path, only=only)
    assert filled(same) == [True, True]


def test_a_file_without_scales_loads_and_damaged_ones_are_refused(tmp_path):
    fx.save(adapted(1, 0.5), path := tmp_path / "a")
    arrays, header = storage.read(path)
    storage.write(arrays, path, header | {"ferrax_lora_scales": '{"layers.0.lora": null}'})
    with pytest.raises(ValueError, match="damaged header"):
        fx.load(model := adapted(3), path)
    del header["ferrax_lora_scales"]
    storage.write(arrays, path, header)
    fx.load(model, path)
    assert filled(model) == [True, True]
