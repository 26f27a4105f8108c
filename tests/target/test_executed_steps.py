"""Whole steps as XLA optimizes them for a GPU, executed on the CPU and compared with float64."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hlo import compiled_for
from hlo.workloads import WORKLOADS, parameters
from support import assert_close, in_float64

import ferrax as fx

# As `fit` scales a loss in float16. A power of 2 changes no rounding.
_LOSS_SCALE = 2.0**8


@functools.cache
def arguments(name):
    model = nnx.eval_shape(lambda: WORKLOADS[name].build(jnp.float32))
    return parameters(nnx.to_pure_dict(nnx.state(model, nnx.Param))), *WORKLOADS[name].batch


@functools.cache
def reference(name):
    return in_float64(jax.value_and_grad(WORKLOADS[name].reference, has_aux=True), *arguments(name))


@functools.cache
def program(name, gpu, dtype):
    workload = WORKLOADS[name]

    def scaled_loss(model, *batch):
        loss, others = workload.loss(model, *batch)
        return loss * _LOSS_SCALE, (loss, others)

    def step(params, *batch):
        model = workload.build(dtype)
        nnx.update(model, params)
        grads, values = fx.grad(scaled_loss, has_aux=True)(model, *batch)
        return values, jax.tree.map(lambda g: g / _LOSS_SCALE, nnx.to_pure_dict(grads))

    return compiled_for(gpu, step, *arguments(name))


def assert_right(step, name, dtype):
    """Roundings of half an eps add up as a random walk. From an input to a gradient there are up to
    256 operations in `dtype`, and 16 long sums, which are in float32."""
    eps = float(jnp.finfo(dtype).eps)
    in_sums = math.sqrt(16 * WORKLOADS[name].longest_sum) * float(np.finfo(np.float32).eps) / 2
    terms = (math.sqrt(256) * eps / 2 + in_sums) / (8 * eps)  # `assert_close` allows 8 eps for each
    assert_close(step(*arguments(name)), reference(name), terms=terms, dtype=dtype)


def targets(step):
    return [call.attributes["custom_call_target"] for call in step.library_calls]


_TARGETS = [("h100", jnp.bfloat16), ("h100", jnp.float32), ("t4", jnp.float16), ("t4", jnp.float32)]
# CI has time for one target for each model.
_IN_CI = {"llama": ("h100", jnp.bfloat16), "cnn": ("t4", jnp.float16), "lstm": ("t4", jnp.float32)}


@pytest.mark.parametrize(
    ("name", "gpu", "dtype"),
    [
        pytest.param(name, *target, marks=[] if _IN_CI[name] == target else pytest.mark.exhaustive)
        for name in WORKLOADS
        for target in _TARGETS
    ],
)
def test_values_and_gradients(name, gpu, dtype):
    step = program(name, gpu, dtype)
    assert_right(step, name, dtype)
    fused = [target.endswith("Backward") for target in targets(step) if "fmha" in target]
    uses_cudnn = (name, gpu, dtype) == ("llama", "h100", jnp.bfloat16)
    assert fused == [False, False, True, True] * uses_cudnn  # each pass of each layer, once
    assert ("__cudnn$convBackwardFilter" in targets(step)) == (name == "cnn")
    assert "__cublas$lt$matmul" in targets(step) or gpu == "h100"


@pytest.mark.parametrize(
    ("name", "gpu", "dtype", "old", "new"),
    [
        (
            "llama",
            "h100",
            jnp.bfloat16,
            '"sliding_window_length": 0',
            '"sliding_window_length": 48',
        ),
        ("llama", "h100", jnp.bfloat16, '"fmha_scale": 0.25', '"fmha_scale": 0.22'),
        ("cnn", "t4", jnp.float16, "pad=1_1x1_1", "pad=0_2x1_1"),
        ("cnn", "t4", jnp.float16, '"kRelu"', '"kNone"'),
        ("lstm", "t4", jnp.float32, '"alpha_real":1,', '"alpha_real":1.00001,'),
        pytest.param(
            "llama",
            "t4",
            jnp.float32,
            "constant(1e-06)",
            "constant(1e-05)",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_wrong_program_is_caught(name, gpu, dtype, old, new):
    wrong = program(name, gpu, dtype).edited(old, new)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_right(wrong, name, dtype)
