"""Helpers for the tests of rewrites."""

import re

import jax
import jax.numpy as jnp

import ferrax as fx
from ferrax.graph.ir.jaxprs import equations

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
    traced = jax.make_jaxpr(fx.value_and_grad(fn, **options))(*args)
    scopes = " ".join(str(e.source_info.name_stack) for e in equations(traced))
    return set(re.findall(r"rewrite\.(\w+)", scopes))
