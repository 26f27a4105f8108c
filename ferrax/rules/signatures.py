"""Calling the functions of a declaration, each of which takes by name only what it needs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def needs(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names that a declared function asks for: its parameters, less those with defaults."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD)


def supply(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Call a declared function with those of `values` that it names, or with all for `**kwargs`."""
    names = inspect.signature(function).parameters
    if any(p.kind == p.VAR_KEYWORD for p in names.values()):
        return function(**values)
    return function(**{name: values[name] for name in names if name in values})
