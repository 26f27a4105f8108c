"""Named scopes that say which module made an equation, and how NNX and Linen modules get them."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from ferrax._util.nodes import is_array, take

_SCOPE = "module#"


class Label(NamedTuple):
    """A module.

    Attributes:
        path: Where it is in its model.
        kind: The name of its class.
        model: What goes in front of the path if the program calls several models.
        settings: What tells two models of one name apart.
    """

    path: str
    kind: str
    model: str = ""
    settings: str = ""


# A scope holds a number, as a user's name could look like the scope of a rewrite. `jit` keeps the
# scopes of its traces, so a label has the same number in every program.
_numbers = itertools.count()
_labels: dict[int, Label] = {}

_calls: contextvars.ContextVar[list[tuple[Label, Any]]] = contextvars.ContextVar("calls")

# The name and the settings of the Linen model that is running, and `None` outside `labelling`.
# It is a part of the key of `jit`'s cache, whose earlier traces have no labels.
_linen_model = jax.make_user_context(default_value=None)


@functools.cache
def _scope(label: Label) -> str:
    number = next(_numbers)
    _labels[number] = label
    return f"{_SCOPE}{number}"


def innermost(scope: str) -> Label | None:
    """The innermost module that a scope names."""
    found = re.findall(rf"{_SCOPE}(\d+)", scope)
    return _labels[int(found[-1])] if found else None


def full_paths(labels: Iterable[Label]) -> dict[Label, str]:
    """The paths that users see. With one model they start inside it."""
    labels = list(labels)
    models = list(dict.fromkeys((label.model, label.settings) for label in labels))

    def full_path(label: Label) -> str:
        place = [m for m in models if m[0] == label.model].index((label.model, label.settings))
        model = f"{label.model}#{place + 1}" if place else label.model
        return ".".join(filter(None, [model, label.path]))

    return {label: label.path if len(models) == 1 else full_path(label) for label in labels}


@functools.cache
def labelled_class(cls: Any, label: Label, **options: Any) -> Any:
    """A subclass whose calls run in the label's scope. Unlike a patched instance, a class survives
    being taken apart and rebuilt, as every transformation does to a module."""
    if not any("__call__" in vars(base) for base in cls.__mro__):
        return cls

    @functools.wraps(cls.__call__, updated=())
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(_scope(label)):
            output = cls.__call__(self, *args, **kwargs)
        arrays = take(output, is_array)[0]
        _calls.get([]).append((label, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]))
        return output

    members = {"__call__": scoped, "__module__": cls.__module__, "_ferrax_label": label}
    return type(cls)(cls.__name__, (cls,), members, **options)


def has_label(module: Any) -> bool:
    return hasattr(type(module), "_ferrax_label")


@contextlib.contextmanager
def labelling() -> Iterator[list[tuple[Label, Any]]]:
    """Label the Linen modules that are called within. The list gets each call of a
    `labelled_class`, in order of return: its label and its output's types."""
    calls: list[tuple[Label, Any]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_calls.reset, _calls.set(calls))
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(_linen_model(("", "")))
            stack.enter_context(linen.intercept_methods(_call_linen))
        yield calls


def _call_linen(method: Callable[..., Any], args: Sequence[Any], kwargs: Any, context: Any) -> Any:
    module, kind = context.module, type(context.module).__name__
    if module.scope is None:  # only a bound module has a path
        return method(*args, **kwargs)
    # A Linen model is no argument, so it has no name but its own.
    model = _linen_model.value if module.path else (module.name or kind, _settings(module))
    with _linen_model(model), jax.named_scope(_scope(Label(".".join(module.path), kind, *model))):
        return method(*args, **kwargs)


def _settings(x: Any) -> str:
    """The sizes and names in a Linen module's fields. Flags, such as `train`, are left out."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = [field.name for field in dataclasses.fields(x)]
        x = [getattr(x, name, None) for name in fields if name not in ("parent", "name")]
    if isinstance(x, list | tuple):
        return f"({','.join(map(_settings, x))})"
    return repr(x) if type(x) in (int, str) else ""
