"""The convolutional layers against their NNX twins."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, normal, quick_jit

from ferrax.nn import convolution as nn

MASK = (np.arange(18).reshape(3, 2, 3) % 4 > 0).astype(np.float32)


def filled(key, shape, dtype):
    return jnp.asarray(normal(*shape), dtype)


def build(library, name, kernel_size, **options):
    options = {"kernel_init": filled, "bias_init": filled, **options}
    return getattr(library, name)(2, 3, kernel_size, **options, rngs=nnx.Rngs(0))


def output_and_gradients(layer, x):
    graphdef, params, rest = nnx.split(layer, nnx.Param, ...)

    def both(params, x):
        y, pullback = jax.vjp(lambda p, x: nnx.merge(graphdef, p, rest)(x), params, x)
        return y, pullback(normal(*y.shape, seed=1).astype(y.dtype))

    return quick_jit(both)(params, x)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "shape", "kernel_size", "options"),
    [
        ("Conv", (2, 5, 6), (3, 2), {"strides": [2, 1]}),
        ("Conv", (5, 4), (2, 3), {"padding": "CIRCULAR", "kernel_dilation": (3, 1)}),
        ("Conv", (2, 2, 6), 4, {"padding": "REFLECT", "strides": 2, "use_bias": False}),
        ("Conv", (2, 6), 3, {"padding": "CAUSAL", "kernel_dilation": 2, "mask": MASK}),
        ("Conv", (2, 5), 3, {"dtype": jnp.bfloat16, "padding": 2}),
        slow("Conv", (2, 5), 3, {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}),
        slow("Conv", (1, 4, 3), (2, 2), {"padding": [1, (0, 2)], "input_dilation": 2}),
        slow("Conv", (1, 3, 4, 3), (2, 3, 2), {"padding": "VALID", "precision": "highest"}),
        ("ConvTranspose", (2, 3, 4), (3, 2), {"strides": (2, 3)}),
        ("ConvTranspose", (3, 2), (2, 3), {"strides": (3, 2), "padding": "VALID"}),
        ("ConvTranspose", (2, 3), 4, {"padding": "CIRCULAR", "transpose_kernel": True}),
        ("ConvTranspose", (1, 2, 3), (3, 4), {"padding": "CIRCULAR", "strides": (2, 1)}),
        slow("ConvTranspose", (2, 2, 3), 3, {"strides": 2, "kernel_dilation": 2, "mask": MASK}),
        slow("ConvTranspose", (1, 3, 3), (3, 3), {"strides": 2, "padding": [1, (2, 0)]}),
        slow("ConvTranspose", (1, 2, 2, 2), (2, 3, 4), {"strides": 2, "transpose_kernel": True}),
        slow("ConvTranspose", (2, 3), 3, {"padding": "CIRCULAR", "dtype": jnp.bfloat16}),
    ],
)
def test_twin(name, shape, kernel_size, options):
    ours, theirs = (build(library, name, kernel_size, **options) for library in (nn, nnx))
    x = normal(*shape, 2)
    got = output_and_gradients(ours, x)
    dtype = options.get("dtype", np.float32)
    assert got[0].dtype == jax.eval_shape(theirs, x).dtype
    assert {a.dtype for a in jax.tree.leaves(got[1])} == {np.dtype(np.float32)}
    if dtype != np.float32:  # float32 is the better reference for half precision
        theirs.dtype = theirs.preferred_element_type = None
    want = output_and_gradients(theirs, x)
    assert_close(got, want, dtype=dtype, terms=x.size if dtype == np.float32 else 0.5)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_same_arguments_and_initial_state(name):
    ours, theirs = (getattr(library, name) for library in (nn, nnx))
    shown, expected = (
        list(inspect.signature(c.__init__).parameters.values()) for c in (ours, theirs)
    )
    assert shown[: len(expected)] == expected
    assert_close(*(nnx.state(c(2, 3, 2, rngs=nnx.Rngs(0))) for c in (ours, theirs)), terms=0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "options", "kernel_shape"),
    [
        ("Conv", {}, (3, 2, 6)),
        ("ConvTranspose", {}, (3, 2, 6)),
        ("ConvTranspose", {"transpose_kernel": True}, (3, 3, 4)),
    ],
)
def test_groups_are_independent_layers(name, options, kernel_shape):
    options = {"strides": 2, "kernel_init": filled, "rngs": nnx.Rngs(0), **options}
    layer = getattr(nn, name)(4, 6, 3, feature_group_count=2, **options)
    assert layer.kernel.shape == layer.kernel_shape == kernel_shape
    x, half, parts = normal(2, 5, 4), getattr(nnx, name)(2, 3, 3, **options), []
    for xs, kernel in zip(np.split(x, 2, -1), np.split(layer.kernel[...], 2, -1), strict=True):
        half.kernel[...] = kernel
        parts.append(half(xs))
    assert_close(layer(x), np.concatenate(parts, -1), terms=6)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="channels-first"):
        build(nn, "Conv", (3, 3))(normal(4, 2, 5, 5))
    with pytest.raises(ValueError, match=r"2 features on the last axis.*\(4, 5, 7\)"):
        build(nn, "ConvTranspose", 3)(normal(4, 5, 7))
    with pytest.raises(ValueError, match=r"mask must have the kernel's shape \(2, 2, 3\)"):
        build(nn, "Conv", 2, mask=MASK)(normal(4, 5, 2))
    with pytest.raises(ValueError, match="divides both in_features=2 and out_features=3"):
        build(nn, "Conv", 3, feature_group_count=2)
    with pytest.raises(ValueError, match="kernel_size must be a positive integer"):
        build(nn, "ConvTranspose", (3, 0))
    with pytest.raises(NotImplementedError, match="conv_general_dilated"):
        build(nn, "Conv", 3, conv_general_dilated=lambda *args: None)
