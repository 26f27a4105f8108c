"""cuDNN's attention as two passes over plain arrays, which `vmap` and a mesh may divide freely.

JAX's own rules for it raise on many such calls: a key that `vmap` shares, a mask that heads share,
a sharded sequence, or keys that are sharded otherwise than the queries.

Arrays travel in dicts, under the names of `_AXES`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning

from ferrax.rules.arrays import vary_with

Arrays = dict[str, Array]
Kernel = Callable[..., Array]  # takes the arguments of `jax.nn.dot_product_attention`

# b: examples, t: queries, s: keys, n: heads, k: key heads, d: features.
_AXES = {
    **dict.fromkeys(("q", "y", "g"), "btnd"),
    **dict.fromkeys(("k", "v"), "bskd"),
    **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), "b"),
    "mask": "bnts",  # its examples and heads may have size 1
    "log_total": "bnt",
}
_OPTIONAL = ("mask", "query_seq_lengths", "key_value_seq_lengths")


def attention(*args: Any, **kwargs: Any) -> Array:
    return jax.nn.dot_product_attention(*args, **kwargs, implementation="cudnn")


def forward(kernel: Kernel, arrays: Arrays, needs_total: bool = False) -> Arrays:
    """The output `y`, and `log_total`, the log of each softmax's divisor.

    If JAX does not give the latter, it is 0, or an error if the caller `needs_total`.
    """

    def run(arrays: Arrays) -> Arrays:
        y, _, leaves, places = _linearized(kernel, arrays)
        if places is None and needs_total:
            raise NotImplementedError("the divisor of the softmax is not among the saved values")
        if places is None:
            return {"y": y, "log_total": jnp.zeros_like(y[..., 0], jnp.float32).swapaxes(1, 2)}
        return {"y": y, "log_total": leaves[places[1]]}

    return _by_examples_and_heads(run, arrays, {"y": "btnd", "log_total": "bnt"})


def backward(kernel: Kernel, arrays: Arrays) -> Arrays:
    """The gradients of q, k and v, given also the results of `forward` and the cotangent `g`."""

    def run(arrays: Arrays) -> Arrays:
        _, structure, leaves, places = _linearized(kernel, arrays)
        if places is not None:  # nothing then reads this second forward pass, so XLA drops it
            leaves[places[0]], leaves[places[1]] = arrays["y"], arrays["log_total"]
        return dict(zip("qkv", jax.tree.unflatten(structure, leaves)(arrays["g"]), strict=True))

    return _by_examples_and_heads(run, arrays, {name: _AXES[name] for name in "qkv"})


def _linearized(kernel: Kernel, arrays: Arrays) -> tuple[Array, Any, list[Any], Any]:
    """The output, the pullback's structure and leaves, and the places of `y` and `log_total`.

    JAX has no public backward function. If its pullback ever holds other values, the places are
    `None`, and the backward pass runs the forward one again: that costs time, never correctness.
    """
    options = {name: arrays[name] for name in _OPTIONAL if name in arrays}
    y, pullback = jax.vjp(functools.partial(kernel, **options), *(arrays[name] for name in "qkv"))
    leaves, structure = jax.tree.flatten(pullback)
    batch, queries, heads, _ = y.shape
    outputs = [i for i, leaf in enumerate(leaves) if leaf is y]
    wanted = (batch, heads, queries), jnp.float32
    totals = [i for i, leaf in enumerate(leaves) if (leaf.shape, leaf.dtype) == wanted]
    found = len(outputs) == len(totals) == 1
    return y, structure, leaves, (outputs[0], totals[0]) if found else None


def _by_examples_and_heads(
    fn: Callable[[Arrays], Arrays], arrays: Arrays, results: dict[str, str]
) -> Arrays:
    """`fn(arrays)`, for a function that treats examples and key heads independently."""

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


def _partitioned(fn: Callable[[Arrays], Arrays], arrays: Arrays, results: dict[str, str]) -> Arrays:
    """`fn` on each device's examples and heads, which are divided as those of the queries are."""
    names, (batch, _, heads, _), key_heads = list(arrays), arrays["q"].shape, arrays["k"].shape[2]

    def axes_of(name: str) -> str:
        if name != "mask":
            return _AXES[name].replace("k", "n" if heads == key_heads else "k")
        shape = arrays[name].shape
        return ("b" if shape[0] == batch else "x") + ("n" if shape[1] == heads else "z") + "ts"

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
