"""Each public layer documents its formula, its shapes and an example, which test_docs.py runs."""

import doctest
import inspect
import re

import pytest

from ferrax import nn


def missing(layer):
    parts = doctest.DocTestParser().parse(inspect.cleandoc(layer.__doc__ or ""))
    prose = "".join(part for part in parts if isinstance(part, str)).partition("Args:")[0]
    examples = [part for part in parts if isinstance(part, doctest.Example)]
    found = {
        "formula": re.search(r"\b[a-z](\[.*?\])? = \S", prose),
        "shapes": re.search(r"`\([^`]*(\.\.\.|batch)[^`]*\)`|\bthe shape\b|\bany shape\b", prose),
        "example": any(f"{layer.__name__}(" in example.source for example in examples),
        "output": any(example.want for example in examples),
    }
    return [part for part, present in found.items() if not present]


@pytest.mark.parametrize("name", [n for n in nn.__all__ if n[0].isupper() and n != "Module"])
def test_a_layer_has_a_formula_shapes_and_an_example(name):
    assert missing(getattr(nn, name)) == []


def test_an_inherited_docstring_or_a_bare_example_is_not_enough():
    class Inherits(nn.Linear):
        pass

    class OnlyAnExample(nn.Module):
        """A layer.

        >>> y = OnlyAnExample()("any shape")
        """

    assert missing(Inherits) == ["formula", "shapes", "example", "output"]
    assert missing(OnlyAnExample) == ["formula", "shapes", "output"]
