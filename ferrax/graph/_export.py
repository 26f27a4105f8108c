"""Lowering a model or a step to a file that needs only JAX."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from ferrax._util.files import replacing
from ferrax._util.nodes import dotted, is_array, is_key, is_node, is_variable, take
from ferrax.graph.inspect._program import plain_call, static_keys
from ferrax.rules.implementations import PLATFORMS
from ferrax.rules.selection import PORTABLE, Device, selecting


def state_arrays(node: Any) -> dict[str, Any]:
    """The state of a module or an optimizer as an exported function takes it: arrays by path.

    A random key is given as its key data.
    """
    return {
        name: jax.random.key_data(x) if is_key(x) else x
        for name, x in _arrays_by_path(node).items()
    }


def _arrays_by_path(node: Any) -> dict[str, Any]:
    state = node if is_variable(node) else nnx.state(node)
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        value = leaf.get_raw_value() if is_variable(leaf) else leaf
        named |= {dotted((*path, *inner)): x for inner, x in jax.tree.leaves_with_path(value)}
    return named


def export(
    fn: Callable[..., Any],
    /,
    *args: Any,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
    symbolic_batch: bool = False,
    path: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> jax.export.Exported:
    """Lower `fn(*args, **kwargs)` to StableHLO, for platforms that need not be present.

    >>> import jax.numpy as jnp
    >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    >>> export(model, jnp.ones((4, 3)), symbolic_batch=True).call(jnp.ones((9, 3))).shape
    (9, 2)

    A module, or a module's method, is exported in the mode that it is in, with its weights as
    constants. Modules and optimizers among the arguments stay arguments: the exported function
    takes `state_arrays(x)` for each, and returns `(result, *their new state arrays)`.

    Args:
        fn: A module, a training step or any other function.
        *args: Arrays or `jax.ShapeDtypeStruct`s, and modules. Keywords other than those below
            are passed on too. A keyword that holds no array, and an argument that `compile` was
            told is static, is fixed at its value and is no argument of the exported function.
        platforms: Any of `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`.
        symbolic_batch: Let the first axis of every data array have any one size.
        path: Write the result there too. `jax.export.deserialize` reads it.
    """
    platforms = [platforms] if isinstance(platforms, str) else list(platforms)
    if not platforms or not set(platforms) <= set(PLATFORMS):
        raise ValueError(f"platforms must be some of {', '.join(PLATFORMS)}, not {platforms}.")
    plain, everything = plain_call(fn, args)
    static = static_keys(fn, len(everything))
    owner = everything[: len(everything) - len(args)]
    if (
        owner
        and not kwargs
        and any(map(_has_active_dropout, (m for _, m in nnx.iter_graph(owner))))
    ):
        warnings.warn(
            "The module is in training mode, so every call of the export drops the same units. "
            "Call model.eval() first.",
            stacklevel=2,
        )
    given: dict[Any, Any] = {**dict(enumerate(args, len(owner))), **kwargs}
    static |= {
        name for name, x in kwargs.items() if not take(x, lambda y: is_array(y) or is_node(y))[0]
    }
    free = {key: x for key, x in given.items() if key not in static}
    positions = [key for key in free if isinstance(key, int)]
    ordered = [free[i] for i in positions], {k: x for k, x in free.items() if k not in positions}
    nodes, with_nodes = take(ordered, is_node)

    def pure(*xs: Any, **named: Any) -> Any:
        owner_copy, copies = nnx.clone((owner, nodes))
        remaining = iter(copies)
        xs_, named = jax.tree.map(
            lambda like, x: _load_arrays(next(remaining), x) if is_node(like) else x,
            ordered,
            (list(xs), named),
            is_leaf=is_node,
        )
        call = given | dict(zip(positions, xs_, strict=True)) | named
        result = plain(
            *owner_copy, *(call.pop(i) for i in range(len(owner), len(everything))), **call
        )
        result = jax.tree.map(
            _as_arrays, result, is_leaf=lambda x: is_node(x) or isinstance(x, nnx.State)
        )
        return (result, *map(state_arrays, copies)) if nodes else result

    pure.__name__ = getattr(fn, "__name__", type(fn).__name__)
    if symbolic_batch:
        _, with_nodes = take(_with_symbolic_batch(ordered), is_node)
    example_args, example_kwargs = with_nodes([state_arrays(node) for node in nodes])
    # An export for one platform gets that platform's implementations if they are plain JAX. Library
    # kernels are never exported.
    selection = {"target": Device(platforms[0])} if len(platforms) == 1 else {"name": PORTABLE}
    with selecting(**selection, self_test=False):
        exported = jax.export.export(jax.jit(pure), platforms=platforms)(
            *example_args, **example_kwargs
        )
    if path is not None:
        with replacing(path) as draft:
            draft.write_bytes(exported.serialize())
    return exported


def _has_active_dropout(layer: Any) -> bool:
    rate = getattr(layer, "rate", 0) or getattr(layer, "dropout_rate", 0)
    return getattr(layer, "deterministic", True) is False and bool(rate)


def _as_arrays(x: Any) -> Any:
    if is_variable(x):
        return x.get_raw_value()
    return state_arrays(x) if is_node(x) or isinstance(x, nnx.State) else x


def _load_arrays(node: Any, arrays: dict[str, Any]) -> Any:
    new = [
        jax.random.wrap_key_data(arrays[name], impl=jax.random.key_impl(x))
        if is_key(x)
        else arrays[name]
        for name, x in _arrays_by_path(node).items()
    ]
    nnx.update([node], jax.tree.unflatten(jax.tree.structure(nnx.state([node])), new))
    return node


def _with_symbolic_batch(tree: Any) -> Any:
    arrays, rebuild = take(tree, lambda x: is_array(x) and x.ndim > 0)
    if len({x.shape[0] for x in arrays}) != 1:
        raise ValueError(
            "symbolic_batch needs data arrays that share their first axis, but their shapes are "
            f"{[x.shape for x in arrays]}. Pass a jax.ShapeDtypeStruct for each batched one, "
            "with a shape from jax.export.symbolic_shape."
        )
    (batch,) = jax.export.symbolic_shape("batch")
    canonical = jax.dtypes.canonicalize_dtype
    return rebuild(
        [jax.ShapeDtypeStruct((batch, *x.shape[1:]), canonical(x.dtype)) for x in arrays]
    )
