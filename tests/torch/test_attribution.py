"""`attribute` gives Captum's numbers, for the same weights."""

import captum.attr
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import nn

X, TARGETS = normal(3, 5, 5, 2), [2, 0, 1]


def first(x):
    return torch.tensor(x, dtype=torch.float64).movedim(-1, -3).requires_grad_()


def last(x):
    return x.detach().movedim(-3, -1).numpy()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    torch.manual_seed(0)
    t, rngs, path = torch.nn, nnx.Rngs(0), tmp_path_factory.mktemp("weights") / "file"
    theirs = t.Sequential(t.Conv2d(2, 4, 3), t.Tanh(), t.Flatten(), t.Linear(36, 3))
    convolution = nn.Conv(2, 4, (3, 3), padding="VALID", rngs=rngs)
    ours = nn.Sequential(convolution, nn.Tanh(), nn.Flatten(), nn.Linear(36, 3, rngs=rngs))
    safetensors.torch.save_model(theirs, str(path))
    fx.load(ours, path, from_torch={"": "layers"}, flattened={"layers.3": (4, 3, 3)})
    return ours, theirs.double()


@pytest.mark.parametrize(
    ("method", "name"), [("saliency", "Saliency"), ("gradient_times_input", "InputXGradient")]
)
def test_one_gradient(models, method, name):
    want = getattr(captum.attr, name)(models[1]).attribute(first(X), target=TARGETS)
    assert_close(fx.attribute(models[0], X, TARGETS, method).values, last(want), terms=4)


@pytest.mark.parametrize("steps", [2, 50])
def test_integrated_gradients_and_their_error(models, steps):
    baseline = normal(1, 5, 5, 2)
    want, error = captum.attr.IntegratedGradients(models[1]).attribute(
        first(X), first(baseline), TARGETS, n_steps=steps, return_convergence_delta=True
    )
    got = fx.attribute(models[0], X, TARGETS, baseline=baseline, steps=steps)
    assert_close(got.values, last(want), terms=4)
    # The error is what remains of the sum of the attributions, so it is judged on that scale.
    total = np.abs(last(want)).sum((1, 2, 3))
    assert_close(total + got.completeness_error, total + error.detach().numpy())


def test_smoothgrad_within_the_sampling_error(models):
    tunnel, samples = captum.attr.NoiseTunnel(captum.attr.Saliency(models[1])), 1000
    want, variance = (
        last(tunnel.attribute(first(X), kind, samples, stdevs=0.7, target=TARGETS))
        for kind in ("smoothgrad", "vargrad")
    )
    options = {"samples": samples, "noise": 0.7, "batch_size": 500}
    got = fx.attribute(models[0], X, TARGETS, "smoothgrad", **options).values
    assert (np.abs(got - want) < 5 * np.sqrt(2 * variance / samples)).all()
