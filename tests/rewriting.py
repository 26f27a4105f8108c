"""Helpers for the tests of rewrites."""

import jax
import jax.numpy as jnp

import ferrax as fx
from ferrax.graph.ir.splicing import rewrites_in

P = jax.P
MESH = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
NESTINGS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.cos, x),
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    # The gradient reaches the carry only in the second step.
    "carry": lambda f: lambda x: jax.lax.scan(lambda c, _: (x, f(c)), jnp.zeros(2), length=2)[1][1],
    "shard_map": lambda f: jax.shard_map(f, mesh=MESH, in_specs=P("data"), out_specs=P("data")),
}


def fired(fn, *args, **options):
    return set(rewrites_in(jax.make_jaxpr(fx.value_and_grad(fn, **options))(*args)))
