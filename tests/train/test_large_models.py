"""Sharded models match one device, and the devices hold the state once."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from support import assert_close, normal

import ferrax as fx
from ferrax.train.loop import _host
from ferrax.train.loop._sharding import Layout

X, T = normal(20, 8), normal(20, 4)


def mesh_of(kind=AxisType.Auto, **sizes):
    kinds = (kind,) * len(sizes)
    return jax.make_mesh((*sizes.values(),), (*sizes,), kinds, devices=jax.devices("cpu"))


def mlp(first=None, second=None, eager=False):
    rngs = nnx.Rngs(0)

    def linear(inputs, outputs, spec):
        metadata = {"out_sharding": spec, "eager_sharding": eager} if spec else {}
        return nnx.Linear(inputs, outputs, kernel_metadata=metadata, rngs=rngs)

    return nnx.Sequential(
        linear(8, 16, first),
        nnx.relu,
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        linear(16, 4, second),
    )


def fit(model, data=(X, T), watch=lambda run: None, **options):
    callback = fx.train.Callback()
    callback.on_step = watch
    defaults = {"optimizer": optax.sgd(0.1, 0.9), "epochs": 2, "batch_size": 8, "progress": False}
    history = fx.fit(model, data, loss=fx.losses.mse, callbacks=[callback], **defaults | options)
    return dict(history), nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))


@pytest.fixture(scope="module")
def alone():
    return fit(mlp(), validation=(X, T))


TENSOR, BOTH = ((None, "model"), ("model", None)), (("data", "model"), ("model", "data"))
# The mesh, the annotations, shard_state, and then one device's part of a kernel and of a batch.
LAYOUTS = {
    "tensor and data": ({"data": 2, "model": 2}, TENSOR, False, (8, 8), 4),
    "tensor": ({"model": 4}, TENSOR, False, (8, 4), 8),
    "fully sharded": ({"data": 4}, (), True, (8, 4), 2),
    "tensor and fully sharded": ({"rows": 2, "model": 2}, TENSOR, True, (4, 8), 4),
    "both by annotation": ({"data": 2, "model": 2}, BOTH, False, (4, 8), 4),
}


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [n if n == "tensor and data" else pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS],
)
def test_each_kind_of_parallelism_matches_one_device(name, alone):
    sizes, specs, split, kernel_part, rows = LAYOUTS[name]
    model, mesh, parts = mlp(*specs), mesh_of(**sizes), set()

    def watch(run):
        carry = run._trainer._carry
        kernels = [x for x in (*carry.params, *carry.optimizer) if x.shape == (8, 16)]
        parts.add(tuple(x.addressable_data(0).shape for x in kernels))

    got = fit(model, watch=watch, mesh=mesh, shard_state=split, validation=(X, T))
    assert_close(got, alone, terms=16)
    assert parts == {(kernel_part, kernel_part)}
    assert model.layers[0].kernel[...].addressable_data(0).shape == kernel_part
    assert len(Layout.of(model, mesh).place_batch(X[:8]).addressable_data(0)) == rows


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "named"), [(AxisType.Explicit, True), (AxisType.Auto, False)])
def test_a_model_that_was_built_on_the_mesh_and_resumed(kind, named, alone, tmp_path):
    mesh = mesh_of(kind, data=2, model=2)
    for epochs in 1, 2:
        with jax.set_mesh(mesh):
            model = mlp(*TENSOR, eager=True)
        options = {"mesh": mesh if named else None, "checkpoint_dir": tmp_path, "epochs": epochs}
        got = fit(model, validation=(X, T), **options)
    assert_close(got, alone, terms=16)
    assert model.layers[0].kernel[...].sharding == NamedSharding(mesh, jax.P(None, "model"))


class WithActivationsPlaced(nnx.Module):
    """The MLP, with the annotation on its output that its kind of mesh calls for."""

    def __init__(self, kind):
        self.layers, self.kind = mlp(*TENSOR, eager=True).layers, kind

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = layer(x)
        if self.kind == AxisType.Explicit:
            return self.layers[-1](x, out_sharding=jax.P("data"))
        return jax.lax.with_sharding_constraint(self.layers[-1](x), jax.P("data"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_model_that_places_its_activations(kind, alone):
    mesh = mesh_of(kind, data=2, model=2)
    with jax.set_mesh(mesh):
        model = WithActivationsPlaced(kind)
    assert_close(fit(model, mesh=mesh, shard_state=True, validation=(X, T)), alone, terms=16)
    error = np.mean((fx.predict(model, X, mesh=mesh) - T) ** 2)
    assert_close(error, alone[0]["val_loss"][-1], terms=80)
    assert np.isnan(fx.evaluate(model, (X, T * np.nan), loss=fx.losses.mse, mesh=mesh)["loss"])
    cause = "batch.0 is not finite" if kind == AxisType.Auto else ""
    with pytest.raises(FloatingPointError, match=f"at step 1(.|\n)*{cause}"):
        fit(model, (X * np.inf, T), mesh=mesh)


def test_shard_keeps_annotations_and_placements():
    model, mesh = mlp(TENSOR[0]), mesh_of(data=2, model=2)
    last = model.layers[4].kernel
    last.set_value(jax.device_put(last[...], NamedSharding(mesh, jax.P("model"))))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    fx.train.shard((model, optimizer), mesh, split=True)
    kernels = [x for x in jax.tree.leaves(nnx.state((model, optimizer))) if x.shape == (8, 16)]
    assert [x.sharding.spec for x in kernels] == [jax.P("data", "model")] * 3
    assert last[...].sharding.spec == jax.P("model", "data")
    assert fx.train.shard_batch(X, mesh, data_axes="data").sharding.spec == jax.P("data")


@pytest.mark.parametrize(
    ("sizes", "reason"), [({"data": 4}, "the mesh has the axes"), ({"model": 3}, "not divide")]
)
def test_an_annotation_that_cannot_be_followed_warns(sizes, reason):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[: sum(sizes.values())], (*sizes,))
    with pytest.warns(UserWarning, match=rf"layers\.0\.kernel.*{reason}"):
        fx.train.shard(mlp(*TENSOR), mesh)


WIDE = normal(4, 256)


def wide():
    return nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0))


def kernels_on_devices():
    gc.collect()
    live = (x for x in jax.live_arrays() if x.shape[-2:] == (256, 256))
    return len({x.unsafe_buffer_pointer() for x in live if x.sharding.memory_kind == "device"})


@pytest.fixture(params=["numpy", pytest.param("pinned", marks=pytest.mark.slow)])
def _host_memory(request, monkeypatch):
    """A CPU has pinned memory too, so it can run what an accelerator does."""
    if request.param == "pinned":
        monkeypatch.setattr(_host, "_suits_numpy", lambda x: False)


@pytest.mark.slow
@pytest.mark.usefixtures("_host_memory")
def test_the_devices_hold_each_array_once_and_the_model_stays_usable():
    others, model, counts, kept = kernels_on_devices(), wide(), [], []

    def watch(run):
        counts.append(kernels_on_devices() - others)
        kept.append(np.asarray(model(WIDE)))

    stopping = fx.train.EarlyStopping("loss")
    callback = fx.train.Callback()
    callback.on_step = watch
    options = {"loss": fx.losses.mse, "optimizer": optax.adam(1e-3), "progress": False}
    data = [(WIDE, WIDE)] * 2
    fx.fit(model, data, epochs=2, validation=data, callbacks=[callback, stopping], **options)
    assert counts == [3] * 4  # the kernel and its two moments
    assert_close(kept[0], wide()(WIDE), terms=256)
    assert isinstance(model.kernel.get_value(), jax.Array)
    assert kernels_on_devices() - others == 1


@pytest.mark.slow
@pytest.mark.usefixtures("_host_memory")
def test_a_large_model_is_on_the_device_after_a_nan_or_an_error():
    want = fit(wide(), [(WIDE, WIDE)] * 2, epochs=1)[1]
    with pytest.raises(FloatingPointError, match="at step 3"):
        fit(model := wide(), [(WIDE, WIDE)] * 2 + [(WIDE, WIDE * np.nan)] * 9)
    np.testing.assert_array_equal(model.kernel[...], want["kernel"][...])
    with pytest.raises(ZeroDivisionError):
        fit(model, (WIDE, WIDE), watch=lambda run: 1 / 0)
    model.kernel[...] -= want["kernel"][...]
    assert not model.kernel[...].any()


class Stack(nnx.Module):
    """Flax's transforms write each weight back after a call."""

    def __init__(self):
        self.layers = nnx.vmap(lambda _: wide())(jnp.arange(2))
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        layer = nnx.remat(lambda layer, x: layer(x))
        run = nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return run(self.layers, x * self.gain[...])


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_frozen_weights_are_never_copied(precision):
    model, counts = Stack(), set()
    frozen, others = model.layers.kernel.get_value(), kernels_on_devices()
    options = {"frozen": "layers", "precision": precision, "average": 0.9}
    fit(model, (WIDE, WIDE), lambda run: counts.add(kernels_on_devices()), **options)
    assert (counts, model.layers.kernel.get_value() is frozen) == ({others}, True)
    assert model.gain[...] != 1
