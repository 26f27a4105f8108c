"""Letting `vmap` and a mesh divide a pass of cuDNN's attention freely.

JAX's own rules for cuDNN raise on many such calls: a key that `vmap` shares, a mask that heads
share, a sharded sequence, or keys that are sharded otherwise than the queries.

Arrays travel in dicts, under the names of `_AXES`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning

from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules.arrays import vary_with

# b: examples, t: queries, s: keys, n: heads, k: key heads, d: features.
_AXES = {
    **dict.fromkeys(("q", "y", "g"), "btnd"),
    **dict.fromkeys(("k", "v"), "bskd"),
    **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), "b"),
    **dict.fromkeys(("segment_ids", "subtree_sizes"), "bt"),
    "mask": "bnts",  # its examples, heads and queries may have size 1
    "log_total": "bnt",
}


def by_examples_and_heads(
    fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]
) -> Arrays:
    """The named results of `fn(arrays)`, which treats examples and key heads independently."""

    @jax.custom_batching.custom_vmap
    def run(arrays: Arrays) -> Arrays:
        types = [jax.typeof(x) for x in arrays.values()]
        return _partitioned(fn, {n: vary_with(x, types) for n, x in arrays.items()}, results)

    @run.def_vmap
    def as_more_examples(count: int, mapped: list[dict[str, bool]], arrays: Arrays) -> Any:
        batch = arrays["q"].shape[-4]

        def joined(name: str, x: Array) -> Array:
            if name == "mask" and not mapped[0][name] and len(x) == 1:
                return x
            x = x if mapped[0][name] else x[None]
            return jax.lax.collapse(jnp.broadcast_to(x, (count, batch, *x.shape[2:])), 0, 2)

        found = run({name: joined(name, x) for name, x in arrays.items()})
        found = {name: x.reshape(count, batch, *x.shape[1:]) for name, x in found.items()}
        return found, dict.fromkeys(found, True)

    return run(arrays)


def _partitioned(fn: Callable[[Arrays], Arrays], arrays: Arrays, results: Sequence[str]) -> Arrays:
    """`fn` on each device's examples and heads, which are divided as those of the queries are."""
    names, key_heads = list(arrays), arrays["k"].shape[2]
    batch, queries, heads, _ = arrays["q"].shape

    def axes_of(name: str) -> str:
        if name != "mask":
            return _AXES[name].replace("k", "n" if heads == key_heads else "k")
        sizes = zip(arrays[name].shape, (batch, heads, queries), "bnt", "xzw", strict=False)
        return "".join(own if size == full else other for size, full, own, other in sizes) + "s"

    def local(*xs: Array) -> list[Array]:
        found = fn(dict(zip(names, xs, strict=True)))
        return [found[name] for name in results]

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        spec = (*arguments[names.index("q")].sharding.spec, None, None, None)

        def if_dividing(part: Any, size: int) -> Any:
            devices = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(part))
            return None if size % devices else part

        parts = {"b": if_dividing(spec[0], batch)}
        parts |= dict.fromkeys("nk", if_dividing(spec[2], key_heads))

        def sharding(name: str) -> jax.NamedSharding:
            return jax.NamedSharding(mesh, jax.P(*map(parts.get, axes_of(name))))

        def on_one_device(*xs: Array) -> list[Array]:
            # This is traced while compiling, where an explicit mesh would annotate every step.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return local(*xs)

        return mesh, on_one_device, list(map(sharding, results)), tuple(map(sharding, names))

    call = custom_partitioning(local)
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=" -> ".join(
            ", ".join(" ".join(axes_of(name)) for name in side) for side in (names, results)
        ),
    )
    return dict(zip(results, call(*arrays.values()), strict=True))
