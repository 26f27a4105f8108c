"""Whole training steps for a TPU: lowered for one, and run with the kernel interpreted."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled_for_gpu import explained, explained_unchanged
from devices import running
from flax import nnx
from gpu_workloads import WORKLOADS
from jax.sharding import AxisType
from support import assert_close

import ferrax as fx

pytestmark = pytest.mark.slow
SMALL = {
    "gpt2": WORKLOADS["gpt2"].but(2, length=1100, vocabulary=5501, width=128, heads=2, depth=1),
    "llama": WORKLOADS["llama"].but(
        2, length=2048, vocabulary=4096, width=256, heads=4, key_heads=2, hidden=352, depth=1
    ),
    "resnet": WORKLOADS["resnet50"].but(8, side=32, depth=18),
    "lstm": WORKLOADS["lstm"].but(16, length=9, inputs=32, hidden=64),
}


def attention_uses(report):
    return {use.name for use in report.implementations if "attention" in use.op}


def passes_of_splash(report):
    return set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', report.stablehlo()))


@pytest.mark.parametrize(
    "name",
    ["gpt2", "lstm", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ["llama", "resnet"])],
)
def test_a_step_is_lowered(name):
    with fx.target("v5e"):
        report = explained(SMALL[name], ours=True)
    has_attention = name in ("gpt2", "llama")
    assert passes_of_splash(report) == ({"fwd", "dq", "dkv"} if has_attention else set())
    assert {use.name for use in report.implementations} <= {"portable", "splash"}
    assert "f64" not in re.findall(r"[<x](f\d+)>", report.stablehlo())
    assert (report.device, report.peak_bytes, report.kernels) == ("TPU v5 lite", None, None)
    assert "Lowered for TPU v5 lite, not compiled or run" in repr(report)


def test_unchanged_flax_gets_splash():
    with fx.target("v6e"):
        report = explained_unchanged(SMALL["gpt2"])
    assert passes_of_splash(report) == {"fwd", "dq", "dkv"}


@pytest.mark.parametrize("devices", [1, 4])
def test_a_packed_llama_with_windows_is_lowered(devices):
    config = fx.models.LlamaConfig(
        vocab_size=512,
        features=256,
        num_layers=2,
        num_heads=4,
        num_kv_heads=2,
        mlp_features=256,
        window=(None, 300),
    )

    def build():
        model = fx.models.Llama(config, dtype=jnp.bfloat16, remat=True, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    def step(model, optimizer, ids, segments):
        def loss(model):
            return fx.losses.cross_entropy(model(ids, ids != 0, segments), ids)

        optimizer.update(model, fx.grad(loss)(model))

    state = nnx.eval_shape(build)
    mesh = jax.make_mesh(
        (devices,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:devices]
    )
    ids = jax.ShapeDtypeStruct(
        (4, 1500), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    with fx.target("v6e"), jax.set_mesh(mesh if devices > 1 else None):
        report = fx.explain(step, *state, ids, ids)
    assert attention_uses(report) == {"splash"}
    assert passes_of_splash(report) == {"fwd", "dq", "dkv"}


def test_a_tpu_has_no_devices_to_compile_for():
    with fx.target("v5e") as tpu, pytest.raises(NotImplementedError, match="no compiler"):
        tpu.devices(2)


@pytest.mark.exhaustive
def test_fit_on_a_mesh_moves_the_weights_as_portable_attention_does():
    config = fx.models.LlamaConfig(50, features=32, mlp_features=32, num_heads=2, num_layers=1)
    ids = np.random.default_rng(0).integers(50, size=(4, 140), dtype=np.int32)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])

    def change(implementation):
        model = fx.models.Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        before = jax.device_get(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
        with running(implementation):
            options = {"batch_size": 4, "epochs": 1, "mesh": mesh, "progress": False}
            fx.fit(
                model, (ids, ids), loss=fx.losses.cross_entropy, optimizer=optax.sgd(1.0), **options
            )
        return jax.tree.map(np.subtract, nnx.to_pure_dict(nnx.state(model, nnx.Param)), before)

    got, want = change("splash"), change("portable")
    assert any((a != b).any() for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True))
    assert_close(got, want, dtype=jnp.bfloat16)
