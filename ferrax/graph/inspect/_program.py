"""A call, traced on copies of its modules, with each equation tied to the module that made it."""

import contextlib
import contextvars
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from flax import nnx

from ferrax._util.equinox import for_jit, from_jit
from ferrax._util.nodes import by_name, dotted, is_array, is_node, is_variable, leaves, take
from ferrax.graph.ir.jaxprs import declared_op, donated_inputs, equations
from ferrax.graph.jit._compile import Compiled, unbound
from ferrax.rules.contexts import as_calls

_SCOPE = "module#"
_calls: contextvars.ContextVar[list[tuple[int, Any]]] = contextvars.ContextVar("calls")


def plain_call(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """A function with no module or `compile` around it, and all its positional arguments."""
    if not callable(fn):
        raise TypeError(f"Expected a function or a module, not {type(fn).__name__}.")
    if isinstance(fn, nnx.Module):
        return _call_module, (fn, *args)
    fn, owner = unbound(fn)
    if isinstance(fn, Compiled):
        return plain_call(fn.__wrapped__, (*owner, *args))  # type: ignore[attr-defined]
    return fn, (*owner, *args)


def static_keys(fn: Any, count: int) -> set[Any]:
    """The names, and the positions among `count` arguments, that `compile` treats as static."""
    fn = getattr(fn, "__func__", fn)
    keys = fn._static_keys() if isinstance(fn, Compiled) else ()
    return {key + count if isinstance(key, int) and key < 0 else key for key in keys}


def _call_module(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class Program:
    """`fn(*args, **kwargs)` as a jaxpr. Nothing is run, and the arguments stay as they are.

    Attributes:
        inputs: The arrays of the arguments, by names such as `model.layers.0.kernel`.
        modules: The modules of the arguments, by path.
        calls: For each call of a module, in order of return: its path and its output's types.
        results: How many of the jaxpr's outputs are `fn`'s. The rest is the state that it changed.
        replaced: The ids of the arrays of that state, as they were before.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_input: Callable[[Any], bool] = is_array,
    ) -> None:
        self._fn, args = plain_call(fn, args)
        args, kwargs = for_jit((args, kwargs))
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        static = set(map(id, leaves([given.get(key) for key in static_keys(fn, len(args))])))
        compiled = isinstance(getattr(fn, "__func__", fn), Compiled)

        def traced(x: Any) -> bool:
            scalar = compiled and isinstance(x, int | float | complex)
            return (scalar or is_input(x)) and id(x) not in static

        named = by_name(self._fn, args, kwargs)
        self._nodes, with_nodes = take((args, kwargs), is_node)
        self._graphdef, state = nnx.split(self._nodes)
        data, with_data = take(with_nodes([_PLACEHOLDER] * len(self._nodes)), traced)

        def arguments(nodes: Any, data: Any) -> Any:
            return take(with_data(data), lambda x: x is _PLACEHOLDER)[1](nodes)

        self._arguments = arguments
        ordered = [*list(named.items())[: len(args)], *sorted(kwargs.items())]
        paths = [
            (dotted((name, *path)), leaf)
            for name, argument in ordered
            for path, leaf in jax.tree.leaves_with_path(argument, is_leaf=is_node)
        ]
        roots = [path for path, leaf in paths if is_node(leaf)]
        self.inputs = [
            (dotted((roots[path[0].key], *path[1:])), x)
            for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable)
            for x in jax.tree.leaves(leaf)
        ] + [(path, leaf) for path, leaf in paths if not is_node(leaf) and traced(leaf)]

        self._donated = set()
        if compiled:
            owner: Any = getattr(fn, "__func__", fn)
            keys, nodes = owner._donations(len(args))
            donated = [given.get(key) for key in keys] + [state] * nodes
            self._donated = set(map(id, _arrays(donated, is_array)))

        # With one model, paths start inside it.
        has_one_model = sum(isinstance(node, nnx.Module) for node in self._nodes) == 1
        self.modules = {
            dotted(path[1:] if has_one_model else (roots[path[0]], *path[1:])): module
            for path, module in _modules(self._nodes)
        }
        self.calls: list[tuple[str, Any]] = []
        self.results = 0
        self.replaced: set[int] = set()
        self.jaxpr = self._trace(state, data, labelled=False)
        # Labelling gives each module its own subclass. A function that stacks its layers or tests
        # their class may then fail or trace differently, and keeps the trace without labels.
        with contextlib.suppress(Exception):
            labelled = self._trace(state, data, labelled=True) if self.modules else self.jaxpr
            if _primitives(labelled) == _primitives(self.jaxpr):
                self.jaxpr = labelled

    def _trace(self, state: Any, data: Any, labelled: bool) -> Any:
        def pure(state: Any, data: Any) -> list[Any]:
            nodes = nnx.merge(self._graphdef, state, copy=True)
            for index, (_, module) in enumerate(_modules(nodes) if labelled else ()):
                object.__setattr__(
                    module, "__class__", _labelled(type(module), index, _is_pytree(module))
                )
            args, kwargs = from_jit(self._arguments(nodes, data))
            old = {
                id(x): id(given)
                for x, (_, given) in zip(jax.tree.leaves(state), self.inputs, strict=False)
            }
            result = _arrays(self._fn(*args, **kwargs))
            new = {id(x): x for x in _arrays(nodes)}
            self.results = len(result)
            self.replaced = {given for traced, given in old.items() if traced not in new}
            return result + [x for traced, x in new.items() if traced not in old]

        calls: list[tuple[int, Any]] = []
        token = _calls.set(calls)
        try:
            with as_calls(True):
                jaxpr = jax.make_jaxpr(pure)(state, data)
        finally:
            _calls.reset(token)
        paths = list(self.modules)
        self.calls = [(paths[index], output) for index, output in calls]
        return jaxpr

    def lower(self, absent_device: Any = None) -> Any:
        """Lower with the donations that `fn` asks for. `absent_device` is a device to compile for
        that is not present, so it gets the arguments' types only."""
        inner = donated_inputs(self.jaxpr)
        donated = [i for i, (_, x) in enumerate(self.inputs) if inner[i] or id(x) in self._donated]
        run = jax.jit(jax.extend.core.jaxpr_as_fun(self.jaxpr), donate_argnums=donated)
        arrays = [x for _, x in self.inputs]
        if absent_device is not None:
            arrays = _placed(arrays, self.jaxpr.in_avals, absent_device)
        with warnings.catch_warnings():  # state that does not change is no output here
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return run.lower(*arrays)

    def module_at(self, scope: str) -> str | None:
        """The path of the innermost module that a scope names."""
        found = re.findall(rf"{_SCOPE}(\d+)", scope)
        return list(self.modules)[int(found[-1])] if found else None


_PLACEHOLDER = object()


def _placed(arrays: Sequence[Any], types: Sequence[Any], device: Any) -> list[Any]:
    """The arrays' types on a device, or on the mesh of such devices that some of them name."""
    shardings = [getattr(x, "sharding", None) for x in arrays]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.NamedSharding) and s.mesh.size > 1]
    if any(mesh.abstract_mesh.abstract_device.device_kind != device.device_kind for mesh in meshes):
        raise ValueError(
            "An argument is sharded over other devices than the target's. Give it as a "
            "jax.ShapeDtypeStruct, on a mesh of gpu.devices(n) from `with fx.target(...) as gpu`."
        )
    default = (
        jax.NamedSharding(meshes[0], jax.P())
        if meshes
        else jax.sharding.SingleDeviceSharding(device)
    )
    return [
        jax.ShapeDtypeStruct(
            like.shape,
            like.dtype,
            weak_type=like.weak_type,
            sharding=given if getattr(given, "mesh", None) in meshes else default,
        )
        for like, given in zip(types, shardings, strict=True)
    ]


def _primitives(jaxpr: Any) -> list[Any]:
    return [equation.primitive for equation in equations(jaxpr, lambda e: not declared_op(e))]


def _modules(nodes: Any) -> list[tuple[Any, nnx.Module]]:
    return [(path, x) for path, x in nnx.iter_graph(nodes) if isinstance(x, nnx.Module)]


def _is_result(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | float)


def _arrays(tree: Any, wanted: Callable[[Any], bool] = _is_result) -> list[Any]:
    flat = take(tree, lambda _: True)[0]
    flat = jax.tree.leaves([nnx.state([x]) if is_node(x) else x for x in flat])
    return list(filter(wanted, flat))


def _is_pytree(module: nnx.Module) -> bool:
    return not jax.tree_util.all_leaves([module])


@functools.cache
def _labelled(cls: Any, index: int, pytree: bool) -> Any:
    """A subclass whose calls run in a named scope. Unlike a patched instance, a class survives
    `nnx.split` and `nnx.merge`."""
    if not any("__call__" in vars(base) for base in cls.__mro__):
        return cls

    @functools.wraps(cls.__call__)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"{_SCOPE}{index}"):
            output = cls.__call__(self, *args, **kwargs)
        arrays = take(output, is_array)[0]
        _calls.get([]).append((index, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]))
        return output

    members = {"__call__": scoped, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members, pytree=pytree)
