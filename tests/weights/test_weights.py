import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import ferrax as fx


class Net(nnx.Module):
    def __init__(self, fill, width=3, tied=True, dtype=jnp.float32):
        rngs, init = nnx.Rngs(0), nnx.initializers.constant(fill)
        self.layers = nnx.List(
            [nnx.Linear(2, width, kernel_init=init, param_dtype=dtype, rngs=rngs) for _ in range(2)]
        )
        if tied:
            self.layers[1].kernel = self.layers[0].kernel
        self.mean = nnx.BatchStat(jnp.full((), fill))
        self.table = jnp.arange(6).reshape(2, 3).T * int(fill)
        self.drop = nnx.Dropout(0.1, rngs=rngs)


def arrays(model):
    return [np.asarray(x).tolist() for x in jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))]


@pytest.fixture
def path(tmp_path):
    fx.save(Net(2.0), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def test_a_round_trip_keeps_ties_and_stores_them_once(path):
    names = ["layers.0.bias", "layers.0.kernel", "layers.1.bias", "mean", "table"]
    assert sorted(safetensors.numpy.load_file(path)) == names
    for source in (path, Path(__file__).parents[1] / "fixtures" / "weights-1.safetensors"):
        fx.load(model := Net(1.0), source)
        assert arrays(model) == arrays(Net(2.0))
        assert model.layers[1].kernel is model.layers[0].kernel
    fx.load(untied := Net(1.0, tied=False), path)
    assert arrays(untied) == arrays(Net(2.0, tied=False))


def test_dtypes_and_devices_are_the_models(path):
    fx.save(Net(2.0, dtype=jnp.bfloat16), path)
    model = Net(1.0, width=3)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    fx.train.shard(model, mesh, split=True)
    before = model.layers[0].kernel[...].sharding
    fx.load(model, path)
    kernel = model.layers[0].kernel[...]
    assert (kernel.dtype, kernel.sharding, arrays(model)) == (np.float32, before, arrays(Net(2.0)))
    fx.save(Net(1e6), path)
    with pytest.raises(ValueError, match="float16 cannot hold"):
        fx.load(Net(1.0, dtype=jnp.float16), path)


def test_a_mismatch_is_listed_and_changes_nothing(path):
    model = Net(1.0, width=4)
    model.new = nnx.Param(jnp.ones(1))
    del model.mean
    before = arrays(model)
    with pytest.raises(
        ValueError, match=r"missing: new\n  extra: mean\n  misshapen: .*\(3,\) and should be \(4,\)"
    ):
        fx.load(model, path)
    assert arrays(model) == before
    model = Net(1.0, tied=False)
    model.layers[1].kernel[...] += 1
    fx.save(model, path)
    with pytest.raises(ValueError, match=r"is tied to layers\.0\.kernel"):
        fx.load(Net(1.0), path)


def holding(value):
    model = nnx.Module()
    model.x = nnx.Variable(value)
    return model


def test_a_numpy_array_keeps_its_precision(path):
    fx.save(holding(np.array([0.1])), path)
    fx.load(model := holding(np.zeros(1)), path)
    assert model.x.get_value().tolist() == [0.1]


@pytest.mark.parametrize(
    ("value", "metadata", "message"),
    [
        (lambda: np.ones(2, jnp.float8_e4m3fn), {}, "x is float8_e4m3fn"),
        (lambda: jax.random.key(0), {}, "x is key"),
        (lambda: jax.ShapeDtypeStruct((2,), np.float32), {}, "no values"),
        (float, {"epoch": 3}, "only text"),
        (float, {"ferrax_version": "7"}, "Ferrax's own"),
    ],
)
def test_what_could_not_be_read_back_is_not_saved(path, value, metadata, message):
    before = path.read_bytes()
    with pytest.raises((TypeError, ValueError), match=message):
        fx.save(holding(value()), path, metadata=metadata)
    assert path.read_bytes() == before


def test_pickles_and_newer_formats_are_refused(path):
    path.write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="unpickles nothing"):
        fx.load(Net(1.0), path)
    path.write_text("version https://example.org/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        fx.load(Net(1.0), path)
    safetensors.numpy.save_file({}, path, {"ferrax_version": "2"})
    with pytest.raises(ValueError, match="Upgrade Ferrax"):
        fx.load(Net(1.0), path)


@given(st.floats(0, 1, exclude_max=True))
def test_a_file_cut_short_is_refused(tmp_path_factory, share):
    path = tmp_path_factory.mktemp("cut") / "net"
    fx.save(Net(2.0), path)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ValueError, match="cut short"):
        fx.load(Net(1.0), path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="Nothing was written: No space"):
        fx.save(Net(3.0), path)
    assert [p.read_bytes() for p in path.parent.iterdir()] == [before]


def test_a_part_of_a_model_is_saved_and_loaded_alone(tmp_path):
    def adapted(seed):
        model = fx.nn.Sequential(*(fx.nn.Linear(2, 2, rngs=nnx.Rngs(seed + i)) for i in (0, 1)))
        fx.nn.add_lora(model, rngs=nnx.Rngs(seed))
        return model

    def same(name):
        ours, theirs = (nnx.state(x, nnx.PathContains(name))["layers"] for x in (model, source))
        return [np.array_equal(*(jax.tree.leaves(x[i]) for x in (ours, theirs))) for i in (0, 1)]

    source, model, path = adapted(0), adapted(5), tmp_path / "part.safetensors"
    fx.save(source, path, only=nnx.LoRAParam)
    with pytest.raises(ValueError, match=r"missing: layers\.0\.bias; layers\.0\.kernel"):
        fx.load(model, path)
    fx.load(model, path, only=nnx.LoRAParam)
    assert (same("lora_a"), same("kernel")) == ([True, True], [False, False])
    fx.save(source, path)
    fx.load(model, path, only=["layers.1"])
    assert same("kernel") == [False, True]
    with pytest.raises(ValueError, match=r"only= has 'layers\.2', which matches no weight"):
        fx.save(source, path, only="layers.2")
