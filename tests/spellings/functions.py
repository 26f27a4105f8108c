"""For each rewrite, functions of `X` in which it alone fires."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from support import normal

from ferrax import losses, ops

X = normal(4, 6)
LABELS = np.array([0, 5, -1, 2], np.int32)


def pool(x, *args):
    return nnx.max_pool(x.reshape(1, 4, 3, 2), *args)


def convolve(x, *options):
    layout = ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(
        x[None], x.reshape(2, 6, 2), *options, dimension_numbers=layout
    )


def spelled_softmax(x):
    e = jnp.exp(x - x.max())
    return e / e.sum(0, keepdims=True)


SPELLINGS = {
    "sigmoid": [jax.nn.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))],
    "tanh": [jnp.tanh],
    "expm1": [jax.nn.elu],
    "div": [lambda x: x / (3 + x[:1] ** 2)],
    "where": [lambda x: jnp.where(x > 0, jnp.exp(x), x)],
    "norm": [
        lambda x: jnp.linalg.norm(x, axis=1),
        lambda x: jnp.linalg.norm(x, keepdims=True),
        lambda x: jnp.sqrt(jnp.sum(x**2, 0)),
        lambda x: jnp.std(x, 0, ddof=1, keepdims=True),
        jax.vmap(jnp.std),
        lambda x: jnp.linalg.norm(x, 3, 0) + jnp.nanstd(x, 0),
    ],
    "variance": [
        lambda x: jnp.mean(x * x, 1) - jnp.mean(x, 1) ** 2,
        lambda x: jnp.mean(x**2, 0, keepdims=True) - jnp.square(jnp.mean(x, 0, keepdims=True)),
    ],
    "normalization": [jax.nn.standardize, lambda x: x / jnp.sqrt(jnp.mean(x**2) + 0.1)],
    "attention": [lambda x: jax.nn.softmax(x @ x.T) @ x],
    "conv": [
        lambda x: convolve(x, (1,), "SAME"),
        lambda x: convolve(x, (2,), [(2, -1)], (2,), (2,)),
    ],
    "elementwise": [
        jax.nn.softplus,
        jax.vmap(jnp.sinc),
        lambda x: jnp.arccosh(1.5 + x * x) + jnp.arcsinh(x) + jnp.arcsin(x / 4) * jnp.arccos(x / 4),
        lambda x: jax.nn.mish(x) + jnp.i0(x) + jax.nn.soft_sign(x) + jnp.logaddexp2(x, -x),
        jax.vmap(jax.nn.log_sigmoid, 1),
        lambda x: jnp.logaddexp(x, x[:1]) + jnp.arctan2(x, 2.0) + jax.nn.squareplus(x, 0.5),
    ],
    "prod": [lambda x: jnp.prod(x, 1), lambda x: jnp.cumprod(x, 0)],
    "swish": [jax.nn.silu],
    "gelu": [jax.nn.gelu],
    "softmax": [
        jax.nn.softmax,
        lambda x: jax.nn.softmax(x, (0, 1)),
        lambda x: jax.nn.softmax(x, 0, where=X > -1),
        spelled_softmax,
        jax.vmap(jax.nn.softmax, 1, 1),
        lambda x: jnp.exp(x) / jnp.exp(x).sum(),
        lambda x: jax.nn.softmax(jnp.where(X > -1, x, -jnp.inf) / 2),
    ],
    "log_softmax": [
        jax.nn.log_softmax,
        jax.vmap(jax.nn.log_softmax),
        lambda x: jax.vmap(jax.vmap(jax.nn.log_softmax, 1), 2)(x.reshape(4, 3, 2)).reshape(4, 6),
    ],
    "logsumexp": [
        jax.nn.logsumexp,
        lambda x: jax.nn.logsumexp(x, 1, keepdims=True),
        lambda x: jax.vmap(lambda y: jax.nn.logsumexp(y, 0), 1)(x.reshape(4, 3, 2)),
    ],
    "cross_entropy": [
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS),
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS).mean(),
        lambda x: jnp.take_along_axis(x, LABELS[:, None], 1)[:, 0] - jax.nn.logsumexp(x, 1),
    ],
    "softplus_kink": [
        lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))),
        lambda x: jnp.maximum(x, 0) - x * (X > 0) + jnp.log(1 + jnp.exp(-jnp.abs(x))),
        lambda x: jnp.log1p(jnp.exp(-jnp.abs(x))) + jax.nn.relu(-x) + x / 2,
        lambda x: jnp.minimum(0, x) - jax.nn.softplus(-jnp.abs(x)),
        lambda x: jnp.clip(x, 0) - (x * 0.25 - jnp.log1p(jnp.exp(-jnp.abs(x)))),
    ],
    "max_pool": [lambda x: pool(x, (2, 2), (2, 2)), lambda x: pool(x, (3, 2), (1, 2), "SAME")],
    "log_of_softmax": [
        lambda x: jnp.log(jax.nn.softmax(x)),
        lambda x: ops.log(ops.softmax(x, axis=0)),
        lambda x: jnp.log(jax.vmap(jax.nn.softmax, 1, 1)(x)),
        lambda x: jnp.log(jax.nn.softmax(x)[np.arange(4), LABELS]),
        lambda x: jnp.log(jnp.take_along_axis(ops.softmax(x), LABELS[:, None], 1)),
    ],
    "log_of_sigmoid": [
        lambda x: jnp.log(jax.nn.sigmoid(x)),
        lambda x: jnp.log(1 - ops.sigmoid(x)),
        lambda x: jnp.log1p(-jax.nn.sigmoid(x)),
        lambda x: jnp.log(1 / (1 + jnp.exp(-x))),
    ],
    "log_of_sum_exp": [
        lambda x: jnp.log(jnp.exp(x).sum(1, keepdims=True)),
        lambda x: ops.log(ops.sum(ops.exp(x), 0)),
        lambda x: jnp.log(jnp.exp(x) + jnp.exp(2 * x)),
        lambda x: jnp.log(jnp.exp(x) + 1),
    ],
    "batch_norm_into_pool": [
        lambda x: ops.max_pool(ops.batch_norm(x.reshape(1, 4, 3, 2)), (2, 2)),
        lambda x: nnx.max_pool(nnx.relu(ops.batch_norm(x.reshape(4, 3, 2))), (3,), (2,), "SAME"),
    ],
    "sigmoid_into_bce": [
        lambda x: losses.binary_cross_entropy(jax.nn.sigmoid(x), X > 0),
        lambda x: losses.binary_cross_entropy(ops.sigmoid(x)[:, 0], abs(X[:, 0]) / 4, "none"),
    ],
}
