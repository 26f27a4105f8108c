"""The callable that a declaration becomes: it checks its arguments and runs the rule."""

import functools
from collections.abc import Mapping
from typing import Any, Generic, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.rules._custom_vjp import apply_rule
from ferrax.rules.arrays import is_float
from ferrax.rules.contexts import as_calls, inside_a_rule
from ferrax.rules.declaration import Rule
from ferrax.rules.signatures import supply

P = ParamSpec("P")

_ARRAYS = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)


class Op(Generic[P]):
    """A function with a hand-written gradient rule. `ferrax.rule` makes them.

    Attributes:
        rule: Its declaration, of which three parts are public: `name`, the plain JAX `body`, and
            the `formula` of the gradient in words.
    """

    __name__: str
    __qualname__: str

    def __init__(self, rule: Rule, /) -> None:
        functools.update_wrapper(self, rule.body, updated=())
        self.rule = rule

        # A trace holds neither an op's options nor the names of its operands. By the operands'
        # shapes, these are the ones that it has been traced with.
        self._traced: dict[tuple[Any, ...], dict[tuple[Any, ...], None]] = {}

        def run(operands: dict[str, jax.Array], options: tuple[tuple[str, Any], ...]) -> Any:
            return apply_rule(rule, operands, dict(options))

        def call(operands: dict[str, jax.Array], options: tuple[tuple[str, Any], ...]) -> Any:
            shapes = tuple(x.shape for x in operands.values())
            self._traced.setdefault(shapes, {})[tuple(operands), options] = None
            return run(operands, options)

        # An eager call then rounds as a compiled one does, and a model traces each op only once.
        run.__name__, call.__name__ = rule.name, rule.label
        self._inlined = jax.jit(run, static_argnums=1, inline=True)
        self._called = jax.jit(call, static_argnums=1)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> jax.Array:
        rule = self.rule
        try:
            bound = rule.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{rule.name}: {error}") from None
        bound.apply_defaults()
        arguments = {name: _normalize(value) for name, value in bound.arguments.items()}
        try:
            operands, options = _separate(rule, arguments)
            if rule.validate:
                supply(rule.validate, arguments)
            _validate_discrete(rule, operands)  # last, as an op may have better advice of its own
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):
                error.args = (f"{_describe(rule, bound.arguments)}: {error}",)
            raise
        run = self._called if as_calls.value and not inside_a_rule.value else self._inlined
        try:
            return run(operands, tuple(options.items()))
        except Exception as error:
            error.add_note(f"In {_describe(rule, arguments)}")
            raise

    def __repr__(self) -> str:
        return f"<op {self.rule.label}>"

    def __reduce__(self) -> str:
        # Like a function, an op is copied by reference. Models hold ops as attributes.
        return self.__qualname__


def _normalize(value: Any) -> Any:
    """Unwrap an NNX variable, and make lists of axes or paddings hashable."""
    if type(value) in (list, tuple):
        return tuple(_normalize(x) if isinstance(x, list) else x for x in value)
    if not isinstance(value, jax.Array) and hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    return value


def _separate(rule: Rule, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a call into traced arrays and static options, and refuse what is neither."""
    operands, options = {}, {}
    for name, value in arguments.items():
        omitted = value is None and rule.signature.parameters[name].default is None
        if name in rule.operands and not omitted:
            _validate_operand(name, value)
            operands[name] = value
        else:
            _validate_option(name, value)
            options[name] = value
    if rule.elementwise:
        try:
            jnp.broadcast_shapes(*map(np.shape, operands.values()))
        except ValueError:
            raise ValueError(
                "the shapes do not broadcast. Counting from the last axis, "
                "each pair of sizes must be equal or include a 1."
            ) from None
    return operands, options


def _validate_operand(name: str, value: Any) -> None:
    if not isinstance(value, _ARRAYS):
        raise TypeError(
            f"{name} must be an array or a Python scalar. Convert it with jnp.asarray({name})."
        )
    if jnp.iscomplexobj(value):
        raise TypeError(
            f"{name} is complex, and the gradient rule is for real numbers. "
            "Pass the real and imaginary parts separately, or use jax.numpy."
        )


def _validate_discrete(rule: Rule, operands: Mapping[str, Any]) -> None:
    for name, value in operands.items():
        if name not in rule.grads and is_float(value):
            raise TypeError(f"{name} must be integer or boolean. Convert it with .astype.")


def _validate_option(name: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} is a static option, so it must be a hashable Python value, not an array. "
            "Under jit, name it in static_argnames. If you declare this op and mean it to be "
            "an array, add it to grads= or discrete=."
        ) from None


def _describe(rule: Rule, arguments: Mapping[str, Any]) -> str:
    """A call as errors show it, such as `sum(x: float32 (2, 3), axis=5, keepdims=False)`."""

    def show(name: str, value: Any) -> str:
        if isinstance(value, jax.Array | np.ndarray) or hasattr(value, "__jax_array__"):
            return f"{name}: {value.dtype} {value.shape}"
        if name in rule.operands and not isinstance(value, _ARRAYS):
            return f"{name}: {type(value).__name__}"
        return f"{name}={value!r}"

    shown = [show(name, value) for name, value in arguments.items() if value is not None]
    return f"{rule.name}({', '.join(shown)})"
