"""The norms of Flax and Equinox on `X`, each with the rewrite that it gets."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from support import normal

X = normal(4, 3, 6)
MASK = np.arange(3)[:, None] < 2 + np.zeros((4, 3, 6))
SCALE, SHIFT = 1 + normal(6) / 4, normal(6, seed=1)


def of_nnx(layer, *args, call=(), **options):
    def fn(x):
        norm = layer(6, *args, **options, rngs=nnx.Rngs(0))
        norm.scale[...] = jnp.asarray(SCALE)
        if layer is not nnx.BatchNorm:
            return norm(x)
        norm.mean, norm.var = (nnx.BatchStat(np.float32(0) * x[0, 0]) for _ in range(2))
        return norm(x, **dict(call)) + 100 * norm.var[...]

    return fn


def of_linen(layer):
    def fn(x):
        variables = {**layer.init(jax.random.key(0), X), "params": {"scale": SCALE, "bias": SHIFT}}
        return layer.apply(variables, x, mutable=["batch_stats"])[0]

    return fn


def of_equinox_norm(layer):
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (SCALE, SHIFT))
    return lambda x: jax.vmap(jax.vmap(layer))(x)


def under_vmap(norm):
    return lambda x: jax.vmap(norm, axis_name="data")(x.reshape(2, 2, 3, 6))


NORMS = {
    "nnx.LayerNorm": (of_nnx(nnx.LayerNorm), "normalization"),
    "nnx.RMSNorm": (of_nnx(nnx.RMSNorm), "normalization"),
    "nnx.GroupNorm": (of_nnx(nnx.GroupNorm, 2), "variance"),
    "nnx.BatchNorm": (of_nnx(nnx.BatchNorm), "normalization"),
    "nnx.InstanceNorm": (of_nnx(nnx.InstanceNorm), "normalization"),
    "with a mask": (of_nnx(nnx.BatchNorm, call={"mask": MASK}), "normalization"),
    "under vmap": (under_vmap(of_nnx(nnx.BatchNorm, axis_name="data")), "normalization"),
    "under vmap, with a mask": (
        under_vmap(of_nnx(nnx.BatchNorm, axis_name="data", call={"mask": MASK[:2]})),
        "variance",
    ),
    "with two passes": (of_nnx(nnx.LayerNorm, use_fast_variance=False), "normalization"),
    "over two axes": (of_nnx(nnx.LayerNorm, reduction_axes=(1, 2)), "normalization"),
    "after a jit": (
        lambda x: of_nnx(nnx.LayerNorm)(jnp.pad(x, 1)[1:, 1:, 2:].clip(-9e9)),
        "normalization",
    ),
    "linen.LayerNorm": (of_linen(linen.LayerNorm()), "normalization"),
    "linen.BatchNorm": (of_linen(linen.BatchNorm(use_running_average=False)), "normalization"),
    "eqx.LayerNorm": (of_equinox_norm(eqx.nn.LayerNorm(6)), "normalization"),
    "eqx.RMSNorm": (of_equinox_norm(eqx.nn.RMSNorm(6)), "normalization"),
}
