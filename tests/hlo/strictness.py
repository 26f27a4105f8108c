"""Refusing what the interpreter does not know, so that nothing is ignored in silence."""

import functools
import inspect

_signature = functools.cache(inspect.signature)


def call(fn, /, *args, **options):
    """`fn(*args, **options)`. A function names each attribute that it knows as a keyword."""
    if options and (unknown := options.keys() - _signature(fn).parameters.keys()):
        raise NotImplementedError(f"the attribute {min(unknown)}")
    return fn(*args, **options)


def choose(table, key, what):
    if key not in table:
        raise NotImplementedError(f"the {what} {key}")
    return table[key]


def without(config, *, hints=(), **expected):
    """The other entries of a dict.

    Args:
        hints: The names of entries that affect only the speed, whatever their values.
        expected: For entries of which only one value is implemented, that value.
    """
    for name, value in expected.items():
        if config.get(name, value) != value:
            raise NotImplementedError(f"the value {config[name]!r} of {name}")
    return {name: x for name, x in config.items() if name not in (*hints, *expected)}


def require_empty(config):
    if config:
        raise NotImplementedError(f"the attribute {min(config)}")
