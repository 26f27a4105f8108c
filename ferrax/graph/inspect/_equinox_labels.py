"""Labelling the Equinox models among a call's arguments.

A labelled module has a class of its own, and the class is a part of a pytree's structure. So a
labelled model no longer matches a tree that was made from it earlier and has other labels or none.
There are two ways around that: `label_arguments` and `labelling_calls`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ferrax._util.equinox import is_equinox, is_wrapper
from ferrax._util.nodes import dotted, is_node
from ferrax.graph.inspect._labels import Label, has_label, labelled_class

# Within `labelling_calls`, the labels that it gives. They are a part of the key of `jit`'s cache,
# and other threads do not see them.
_labels_for_calls = jax.make_user_context(default_value=None)
_patching = threading.RLock()


def label_arguments(arguments: Mapping[str, Any]) -> None:
    """Label the modules of some arguments, in place. The trees in an optax state get the labels of
    the module that they were made from."""
    found = modules_in(arguments)
    places = _places_by_structure(found)
    for state in filter(_is_optax_state, jax.tree.leaves(arguments, is_leaf=_is_optax_state)):
        for tree in filter(is_equinox, jax.tree.leaves(state, is_leaf=is_equinox)):
            for place in places(tree)[:1]:
                found += _labels_within(tree, place)
    _relabel(found)


@contextlib.contextmanager
def labelling_calls(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Label a copy of a module when it is called, if it has the structure of one in the arguments.

    The caller sees no labels, so it can combine a model with a static part that it closes over.
    But modules of one structure cannot be told apart until the module that holds them is called.
    """
    found = modules_in(arguments)
    places_of = _places_by_structure(found)
    key = repr([label for label, _ in found])

    def labelled_copy(module: Any) -> Any:
        places = places_of(module)
        if len({place.path for place in places}) != 1:
            return None
        copy = jax.tree.map(lambda x: x, module, is_leaf=is_node)
        models = "|".join(place.model for place in places)
        _relabel(_labels_within(copy, places[0]._replace(model=models)))
        return copy

    def patched(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original, updated=())
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_due = _labels_for_calls.value == key and not has_label(self)
            copy = labelled_copy(self) if is_due else None
            return original(self, *args, **kwargs) if copy is None else copy(*args, **kwargs)

        return call

    owners: set[Any] = {
        next(base for base in type(module).__mro__ if "__call__" in vars(base))
        for _, module in found
        if callable(module)
    }
    with _patching, _labels_for_calls(key), contextlib.ExitStack() as stack:
        for cls in owners:
            stack.callback(setattr, cls, "__call__", vars(cls)["__call__"])
            cls.__call__ = patched(cls.__call__)
        yield


def modules_in(arguments: Mapping[str, Any]) -> list[tuple[Label, Any]]:
    """Each module of the arguments' models, with its label. An optax state holds no model."""
    return [
        pair
        for name, argument in arguments.items()
        for path, model in _outermost(argument)
        for pair in _labels_within(model, Label("", "", dotted((name, *path))))
    ]


def _labels_within(module: Any, place: Label) -> list[tuple[Label, Any]]:
    """A module and those inside it, with the labels that they have if it is at `place`."""
    found = [(place._replace(kind=type(module).__name__), module)]
    for field, value in _one_level(module)[0]:
        for path, child in _outermost(value):
            inner = dotted((place.path, *field, *path))
            found += _labels_within(child, place._replace(path=inner))
    return found


def _outermost(tree: Any) -> Iterator[tuple[Any, Any]]:
    """The outermost modules of a tree, by path. A transformation of one adds nothing to that."""

    def is_leaf(x: Any) -> bool:
        return is_equinox(x) or is_node(x) or _is_optax_state(x)

    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        if is_wrapper(x):
            inner = getattr(x.__wrapped__, "__self__", x.__wrapped__)
            yield from (((*path, *rest), module) for rest, module in _outermost(inner))
        elif is_equinox(x):
            yield path, x


def _one_level(module: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(module, is_leaf=lambda x: x is not module)


def _is_optax_state(x: Any) -> bool:
    return type(x).__module__.startswith("optax.")


def _places_by_structure(found: list[tuple[Label, Any]]) -> Callable[[Any], list[Label]]:
    """A function from a module to the labels of those that have its classes and static fields.
    Leaves do not count, as a filter drops some."""

    def structure(module: Any) -> list[Any]:
        within = _labels_within(module, Label("", ""))
        return [(label.path, _one_level(inner)[1]) for label, inner in within]

    known = [(structure(module), label) for label, module in found]

    def places(module: Any) -> list[Label]:
        wanted = structure(module)
        return [label for other, label in known if other == wanted]

    return places


def _relabel(found: list[tuple[Label, Any]]) -> None:
    for label, module in found:
        object.__setattr__(module, "__class__", labelled_class(module.__class__, label))
