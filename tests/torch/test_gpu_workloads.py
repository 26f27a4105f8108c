"""The three versions of each GPU workload compute one function, so their times can be compared."""

import functools

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from gpu_workloads import SMALL
from support import assert_close, quick_jit
from torch_gpu_workloads import MODELS

from ferrax import nn


def in_torch_layout(name, shape, arrays):
    """The parameter of this name and shape, from Flax's."""
    path, _, kind = name.rpartition(".")
    if path == "rnn":
        dense = "rnn.dense_" + kind.split("_")[1][0]
        return arrays[f"{dense}.kernel"].T if "weight" in kind else np.zeros(shape, np.float32)
    parts = [path.replace("qkv", p) for p in ("query", "key", "value")] if "qkv" in path else [path]
    if kind == "bias":
        return np.hstack([arrays[f"{part}.bias"].ravel() for part in parts])
    if f"{path}.kernel" not in arrays and "qkv" not in path:
        return arrays.get(f"{path}.scale", arrays.get(f"{path}.embedding"))
    if len(shape) == 4:
        return arrays[f"{path}.kernel"].transpose(3, 2, 0, 1)
    return np.hstack([arrays[f"{part}.kernel"].reshape(shape[1], -1) for part in parts]).T


def filled(model):
    """An abstract model with weights drawn from their names, but for biases, which start at 0."""
    arrays = {}
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))):
        name = ".".join(str(part) for part in path if part not in ("layers", "cell"))
        shape, rng = variable.shape, np.random.default_rng(list(name.encode()))
        spread = (
            0 if name.startswith("rnn") and name.endswith("bias") else np.prod(shape[:-1]) ** -0.5
        )
        arrays[name] = np.float32(spread * rng.uniform(-1, 1, shape))
        variable.set_value(arrays[name])
    return arrays


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SMALL)
def test_ferrax_flax_and_pytorch_agree(name):
    workload = SMALL[name].but(dtype=np.float32)
    x, results = workload.batch()[0], []
    for library in (nn, nnx):
        build = functools.partial(workload.model, library)
        model = build() if name == "lstm" else nnx.eval_shape(build)  # nnx.RNN needs real keys
        arrays = filled(model)
        with jax.numpy_rank_promotion("allow"):
            results.append(quick_jit(lambda model, x: nnx.clone(model)(x))(model, x))
    twin = MODELS[name](**workload.sizes).double()
    with torch.no_grad():
        for key, param in twin.named_parameters():
            param.copy_(torch.from_numpy(in_torch_layout(key, param.shape, arrays)))
        x = torch.from_numpy(x if x.dtype == np.int32 else x.astype(float))
        want = twin(x.permute(0, 3, 1, 2) if x.ndim == 4 else x).numpy()
    for got in results:
        assert_close(got, want, terms=max(max(a.shape) for a in arrays.values()))
