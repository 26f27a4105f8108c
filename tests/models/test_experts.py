"""The mixture of experts against every expert applied to every token, in float64."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import assert_close, in_float64, normal, quick_jit

from ferrax.models.decoder._experts import Experts, MixtureOfExperts

WIDTH = 6
SPEC = Experts(count=5, active=2, features=4)
TERMS = 8  # three products in a row, of up to 8 terms each


def built(spec=SPEC, dtype=None, activation="silu"):
    options = {"dtype": dtype, "param_dtype": jnp.float32}
    make = functools.partial(MixtureOfExperts, WIDTH, spec, activation, **options)
    return nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0)))


def weights(spec=SPEC):
    return {
        "gate": {"kernel": normal(WIDTH, spec.count)},
        "experts": {
            "gate_up_proj": {"kernel": normal(spec.count, WIDTH, 2 * spec.features) / 2},
            "down_proj": {"kernel": normal(spec.count, spec.features, WIDTH) / 2},
        },
    }


def sparse(block, params, x, real=None):
    graph, state = nnx.split(block)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)(x, real)


def dense(spec, params, x, real=None):
    p = jax.nn.softmax(x @ params["gate"]["kernel"])
    is_chosen = (p[..., None, :] > p[..., None]).sum(-1) < spec.active
    share = p * is_chosen
    share = share / share.sum(-1, keepdims=True) if spec.normalize else share
    both = jnp.einsum("...i,eih->...eh", x, params["experts"]["gate_up_proj"]["kernel"])
    hidden = jax.nn.silu(both[..., : spec.features]) * both[..., spec.features :]
    each = jnp.einsum("...eh,eho->...eo", hidden, params["experts"]["down_proj"]["kernel"])
    counted = 1 if real is None else real[..., None]
    load = [(counted * v).reshape(-1, spec.count).sum(0) for v in (is_chosen, p)]
    return (share[..., None] * each).sum(-2), jnp.stack(load)


def with_gradients(fn, params, x, real=None):
    def loss(params, x):
        y, load = fn(params, x, real)
        return jnp.sum(y * normal(*y.shape, seed=1)) + load[0] @ load[1] / x.size, (y, load)

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (SPEC, (3, 47)),
        pytest.param(Experts(5, 3, 4, normalize=False), (2, 4), marks=pytest.mark.exhaustive),
        pytest.param(Experts(7, 2, 3), (1, 1), marks=pytest.mark.exhaustive),
        pytest.param(Experts(3, 3, 1), (9,), marks=pytest.mark.exhaustive),
    ],
)
def test_output_load_and_gradients(spec, shape):
    inputs = weights(spec), normal(*shape, WIDTH), normal(*shape) < 1
    ours = functools.partial(with_gradients, functools.partial(sparse, built(spec)))
    plain = functools.partial(with_gradients, functools.partial(dense, spec))
    assert_close(quick_jit(ours)(*inputs), in_float64(plain, *inputs), terms=TERMS)
