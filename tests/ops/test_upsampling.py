"""Upsampling at its edges. tests/torch compares its values and gradients with PyTorch's."""

import jax
import numpy as np
import pytest
from support import assert_close, normal, quick_jit

from ferrax import ops


@pytest.mark.sampled
@pytest.mark.parametrize("batch", [(), (2, 1), (0,)])
def test_any_batch_shape_as_jax_resizes(batch):
    def both(x):
        ours = ops.upsample(x, size=(5, 4), mode="linear")
        return ours, jax.image.resize(x, (*batch, 5, 4, 2), "linear")

    assert_close(*quick_jit(both)(normal(*batch, 3, 2, 2)), terms=4)


def test_an_infinity_reaches_only_what_reads_it():
    def both(x, g):
        y, pullback = jax.vjp(
            lambda x: ops.upsample(x, size=(5,), mode="linear", align_corners=True), x
        )
        return y[:, 0], pullback(g)[0][:, 0]

    y, dx = quick_jit(both)(np.c_[[2, np.inf, 4]], np.c_[[np.inf, 2, 1, 2, 1]])
    np.testing.assert_array_equal(y, [2, np.inf, np.inf, np.inf, 4])
    np.testing.assert_array_equal(dx, [np.inf, 3, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of scale_factor and size"),
        ({"scale_factor": (2,), "size": (4,)}, "one of scale_factor and size"),
        ({"scale_factor": 2}, r"each spatial axis, such as \(2, 2\)"),
        ({"scale_factor": (1.5,)}, "positive integer"),
        ({"size": (4, 4, 4)}, "needs an input of 3 spatial axes"),
        ({"size": (4, 4)}, "empty spatial axis"),
        ({"size": (4,), "mode": "bilinear"}, "'nearest' or 'linear'"),
        ({"size": (4,), "align_corners": True}, "needs mode='linear'"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.upsample(np.ones((0, 3, 1)), **options)
