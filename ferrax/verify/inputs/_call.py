"""Turning the user's example call into a function of float arrays alone."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferrax._util.equinox import is_equinox
from ferrax._util.internals import users_function
from ferrax._util.nodes import is_node
from ferrax.rules import Op
from ferrax.rules.declaration import Rule
from ferrax.rules.samples import EVERYWHERE, Interval
from ferrax.verify.numerics._traced import Arrays, FlatFunction, Probe, TracedFunction, real_parts

Domain = Interval | Mapping[str | int, Interval] | None


@dataclasses.dataclass(frozen=True)
class Input:
    """One differentiated array, or the real or imaginary part of one.

    Attributes:
        name: Its full name, such as `params['w']`.
        argument: The name of the argument that contains it.
        position: The position of that argument, or -1 if it is not positional.
        role: "parameter" for a module's parameter, "setting" for a Python float that is passed
            beside float arrays, and otherwise "data".
    """

    name: str
    argument: str
    position: int
    value: np.ndarray
    role: str

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.value.dtype)

    @property
    def labels(self) -> tuple[str | int, ...]:
        """What `domain=` may call it."""
        whole = self.name.removesuffix(".real").removesuffix(".imag")
        return self.name, whole, self.argument, self.position


class ExampleCall:
    """A call, split into its float inputs and all the rest, which stays fixed.

    Args:
        fixed: Names of inputs to leave out.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        fixed: Sequence[str] = (),
    ) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        # The names of Python floats that were left out because they get no gradient.
        self.without_gradient: list[str] = []
        self._owner = _module_of(fn)
        self._leaves, self._tree = jax.tree.flatten((self._owner, args, kwargs), is_leaf=is_node)
        self._nodes = [i for i, leaf in enumerate(self._leaves) if is_node(leaf)]
        # All modules are split together, so that shared variables stay shared.
        parts: Any = nnx.split([self._leaves[i] for i in self._nodes], nnx.Param, ...)
        self._graphdef, params, self._state = parts
        self._params, self._params_tree = jax.tree.flatten(params)

        paths = jax.tree.leaves_with_path((self._owner, args, kwargs), is_leaf=is_node)
        places = [self._locate(path) for path, _ in paths]
        roles = _roles((self._owner, args, kwargs))
        found: list[Any] = [
            (*p, *rest) for p, *rest in zip(places, self._leaves, roles, strict=True)
        ]
        for path, leaf in jax.tree.leaves_with_path(params):
            name, argument, position = places[self._nodes[path[0].key]]
            inner = jax.tree_util.keystr(path[1:-1], simple=True, separator=".")
            found.append(
                (".".join(filter(None, [name, inner])), argument, position, leaf, "parameter")
            )

        has_arrays = any(_is_float(leaf) and type(leaf) is not float for *_, leaf, _ in found)
        self._slots: dict[int, bool] = {}  # for each differentiated leaf, whether it is complex
        self.inputs: list[Input] = []
        for slot, (name, argument, position, leaf, role) in enumerate(found):
            if is_node(leaf):  # a layer has a dtype too, but only its parameters are inputs
                continue
            # A Python number in a module, such as a dropout rate, is no parameter.
            is_constant = role == "parameter" and type(leaf) in (float, complex)
            if _is_float(leaf) and name not in fixed and not is_constant:
                role = "setting" if type(leaf) is float and has_arrays else role
                parts = real_parts(np.asarray(leaf))
                self._slots[slot] = len(parts) == 2
                names = [f"{name}.real", f"{name}.imag"] if self._slots[slot] else [name]
                for label, part in zip(names, parts, strict=True):
                    self.inputs.append(Input(label, argument, position, part, role))

    @property
    def example(self) -> Arrays:
        return [x.value.astype(x.dtype).astype(np.float64) for x in self.inputs]

    def flat(self, fn: Callable[..., Any] | None = None) -> FlatFunction:
        """The call as a function of the inputs, or the same call of another function."""

        def run(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            values = [*self._leaves, *self._params]
            given = iter(xs)
            for slot, is_complex in self._slots.items():
                x = next(given)
                values[slot] = jax.lax.complex(x, next(given)) if is_complex else x
            leaves, params = values[: len(self._leaves)], values[len(self._leaves) :]
            # Every call gets fresh copies, so the user's modules keep their state and dropout draws
            # the same mask each time.
            params = jax.tree.unflatten(self._params_tree, params)
            nodes = nnx.merge(self._graphdef, params, self._state, copy=True)
            for i, node in zip(self._nodes, nodes, strict=True):
                leaves[i] = node
            owner, args, kwargs = jax.tree.unflatten(self._tree, leaves)
            if owner is None:
                out = (fn or self.fn)(*args, **kwargs)
            else:
                out = (fn or getattr(self.fn, "__func__", type(owner).__call__))(
                    owner, *args, **kwargs
                )
            floats = filter(_is_float, jax.tree.leaves(out))
            return [part for y in floats for part in real_parts(jnp.asarray(y))]

        return run

    def domains(self, domain: Domain) -> list[Interval]:
        """An interval for each input. A lone interval applies to the data inputs only."""
        if not isinstance(domain, Mapping):
            interval = EVERYWHERE if domain is None else _interval(domain)
            return [interval if x.role == "data" else EVERYWHERE for x in self.inputs]
        chosen = [EVERYWHERE] * len(self.inputs)
        for key, interval in domain.items():
            hits = [i for i, x in enumerate(self.inputs) if key in x.labels]
            if not hits:
                raise ValueError(
                    f"domain= names {key!r}, but the float inputs are: "
                    f"{', '.join(x.name for x in self.inputs)}."
                )
            for i in hits:
                chosen[i] = _interval(interval)
        return chosen

    def source(self) -> str | None:
        """The call as source code with a format field for each input, or `None` if too complex."""
        name, inputs = name_of(self.fn), [x.name for x in self.inputs]
        if not name.isidentifier() or isinstance(self.fn, functools.partial):
            return None
        if self._owner is not None or any(self._slots.values()):
            return None
        named = [(_argument_name(self.fn, i), "", x) for i, x in enumerate(self.args)]
        parts = []
        for argument, prefix, value in [*named, *((k, f"{k}=", x) for k, x in self.kwargs.items())]:
            if argument in inputs:
                parts.append(f"{prefix}{{{inputs.index(argument)}}}")
            elif isinstance(value, bool | int | float | str | None):
                parts.append(prefix + repr(value).replace("{", "{{").replace("}", "}}"))
            else:
                return None
        return f"{name}({', '.join(parts)})"

    def _locate(self, path: tuple[Any, ...]) -> tuple[str, str, int]:
        """A leaf's name, and the name and position of its argument."""
        if path[0].idx == 0:
            return jax.tree_util.keystr(path[1:]).removeprefix("."), "", -1
        position = path[1].idx if path[0].idx == 1 else -1
        argument = _argument_name(self.fn, position) if path[0].idx == 1 else path[1].key
        return argument + jax.tree_util.keystr(path[2:]), argument, position


def _is_equinox(x: Any) -> bool:
    """Whether `x` is an Equinox module, or the state of one."""
    is_state = "equinox" in sys.modules and isinstance(x, sys.modules["equinox"].nn.State)
    return is_state or is_equinox(x)


def is_module(x: Any) -> bool:
    return is_node(x) or _is_equinox(x)


def _module_of(fn: Any) -> Any:
    """The module that `fn` is, or is a method of. `None` for a plain function."""
    owner = fn.__self__ if hasattr(fn, "__self__") and hasattr(fn, "__func__") else fn
    return owner if isinstance(owner, nnx.Module) or _is_equinox(owner) else None


def _roles(tree: Any) -> list[str]:
    """For each leaf, "parameter" if it is in an Equinox module, and otherwise "data"."""
    return [
        "parameter" if _is_equinox(part) else "data"
        for part in jax.tree.leaves(tree, is_leaf=is_module)
        for _ in jax.tree.leaves(part, is_leaf=is_node)
    ]


def example_call_of(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ExampleCall:
    """Split a call, and decide which of its Python floats to differentiate.

    One stays fixed if tracing needs its value, as in `nondiff_argnums`, or if it gets no gradient.
    """
    fixed = _option_names(fn.rule) if isinstance(fn, Op) else ()
    call = ExampleCall(fn, args, kwargs, fixed)
    settings = [x.name for x in call.inputs if x.role == "setting"]
    reached = {
        name: _gets_gradient(
            ExampleCall(fn, args, kwargs, [*fixed, *(set(settings) - {name})]), name
        )
        for name in settings
    }
    call = ExampleCall(
        fn, args, kwargs, [*fixed, *(name for name in settings if not reached[name])]
    )
    call.without_gradient = [name for name in settings if reached[name] is False]
    if not call.inputs:
        raise TypeError(
            f"The example for {name_of(fn)} has nothing to differentiate. Pass float arrays."
        )
    return call


def traced_function_of(call: ExampleCall, min_dtype: Any = None, **options: Any) -> TracedFunction:
    """The call as a `TracedFunction`, with its inputs promoted to at least `min_dtype`."""
    types = [
        jax.ShapeDtypeStruct(
            x.value.shape,
            x.dtype if min_dtype is None else jnp.promote_types(x.dtype, min_dtype),
            weak_type=x.role == "setting",
        )
        for x in call.inputs
    ]
    return TracedFunction(call.flat(), [x.name for x in call.inputs], types, **options)


def _gets_gradient(call: ExampleCall, name: str) -> bool | None:
    """Whether the rules give a setting a gradient. `None` if the call needs its value to trace."""
    traced = traced_function_of(call)
    try:
        ones = [np.ones(y.shape) for y in traced.output_types]
        result = traced.in_working_precision(Probe("example", call.example, ones))
    except Exception:  # the value is needed, as by `if alpha > 0` or nondiff_argnums
        return None
    return isinstance(call.fn, Op) or bool(result.grads[traced.names.index(name)].any())


def _option_names(rule: Rule) -> list[str]:
    return [name for name in rule.signature.parameters if name not in rule.operands]


def name_of(fn: Any) -> str:
    fn = getattr(fn, "func", fn) if isinstance(fn, functools.partial) else fn
    return getattr(users_function(fn), "__name__", type(fn).__name__)


def _argument_name(fn: Callable[..., Any], position: int) -> str:
    try:
        parameters = list(inspect.signature(users_function(fn)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[position] if position < len(names) else f"arg{position}"


def _is_float(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return isinstance(x, float | complex) or (is_array and jnp.issubdtype(x.dtype, jnp.inexact))


def _interval(domain: Any) -> Interval:
    try:
        low, high = (
            edge if given is None else float(given)
            for given, edge in zip(domain, EVERYWHERE, strict=True)
        )
    except (TypeError, ValueError):
        low = high = 0.0
    if not low < high:
        raise ValueError(
            f"A domain is an open interval (low, high), such as (0, math.inf), not {domain!r}. "
            "For several arguments, give a dict of them by name or position."
        )
    return low, high
