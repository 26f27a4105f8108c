"""Every public op and loss documents its shapes and has an example. test_docs.py runs those."""

import doctest
import inspect
import re

import pytest

from ferrax import losses, ops

PUBLIC = [
    pytest.param(getattr(package, name), id=f"{package.__name__}.{name}")
    for package in (ops, losses)
    for name in package.__all__
]


def required_arrays(function):
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and "jax.Array" in str(parameter.annotation)
    ]


@pytest.mark.parametrize("function", PUBLIC)
def test_an_example_uses_the_function_and_shows_a_result(function):
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(function) or "")
    uses = [e for e in examples if re.search(rf"(?<![\w.]){function.__name__}[(),]", e.source)]
    assert uses, f"add a `>>>` example that uses {function.__name__}"
    assert any(e.want for e in examples), "show what the example prints"


@pytest.mark.parametrize("function", PUBLIC)
def test_the_shapes_of_the_required_arrays_and_the_result_are_stated(function):
    paragraphs = (inspect.getdoc(function) or "").split("\n\n")
    shapes = next((p for p in paragraphs if p.startswith("Shapes: ")), None)
    assert shapes, "add a paragraph that starts with `Shapes: `"
    arrays = required_arrays(function)
    assert arrays, "annotate the array arguments as ArrayLike"
    assert [name for name in arrays if f"`{name}`" not in shapes] == []
    assert "result" in shapes, "state the shape of the result"
