"""The cross-entropy of logits `z` of shape (batch, tokens, classes), for integer labels `y`."""

import jax
import jax.numpy as jnp
import optax
from jax.nn import log_softmax, logsumexp

from ferrax import losses


def one_hot(z, y):
    return jax.nn.one_hot(y, z.shape[-1], dtype=z.dtype)


def take(table, y, **options):
    return jnp.take_along_axis(table, y[..., None], -1, **options)


def indexed(z, y):
    log_p = log_softmax(z).reshape(y.size, -1)
    return -log_p[jnp.arange(y.size), y.ravel()].mean()


def indexed_twice(z, y):
    return -log_softmax(z)[jnp.arange(len(y))[:, None], jnp.arange(y.shape[1])[None], y].sum()


def of_optax(z, y):
    return optax.softmax_cross_entropy_with_integer_labels(z, y)


CROSS_ENTROPIES = {
    "one-hot": lambda z, y: -(one_hot(z, y) * log_softmax(z)).sum(-1).mean(),
    "one-hot, all at once": lambda z, y: -jnp.sum(log_softmax(z) * one_hot(z, y)) / y.size,
    "one-hot, negated first": lambda z, y: jnp.sum(-log_softmax(z) * one_hot(z, y), -1),
    "a comparison": lambda z, y: jnp.mean(
        (y[..., None] == jnp.arange(z.shape[-1])) * log_softmax(z)
    ),
    "a selection": lambda z, y: -jnp.where(one_hot(z, y) > 0, log_softmax(z), 0).sum(-1),
    "an einsum": lambda z, y: -jnp.einsum("btv,btv->bt", one_hot(z, y), log_softmax(z)),
    "take_along_axis": lambda z, y: -take(log_softmax(z), y).mean(),
    "clipped labels": lambda z, y: -take(log_softmax(z), y, mode="clip")[..., 0].sum(),
    "indexing": indexed,
    "indexing with a grid": indexed_twice,
    "vmap": lambda z, y: -jax.vmap(jax.vmap(lambda row, i: log_softmax(row)[i]))(z, y).mean(),
    "logsumexp": lambda z, y: (logsumexp(z, -1) - take(z, y).squeeze(-1)).mean(),
    "less the logsumexp": lambda z, y: -take(z - logsumexp(z, -1, keepdims=True), y).sum(),
    "the log of a softmax": lambda z, y: -(one_hot(z, y) * jnp.log(jax.nn.softmax(z))).sum(),
    "in float32": lambda z, y: (
        -take(log_softmax(z.astype(jnp.promote_types(z.dtype, "f"))), y).sum()
    ),
    "optax": lambda z, y: of_optax(z, y).mean(),
    "optax, masked": lambda z, y: jnp.where(y > 0, of_optax(z, y), 0).sum() / (y > 0).sum(),
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, one_hot(z, y)).mean(),
    "optax, safe": lambda z, y: optax.safe_softmax_cross_entropy(z, one_hot(z, y)).mean(),
    "optax, smoothed": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(z, y), 0.125)
    ).mean(),
    "ferrax": lambda z, y: losses.cross_entropy(z, y, ignore_index=1),
}
