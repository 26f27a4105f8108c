"""Reading the text of an HLO module."""

import dataclasses
import json
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

_DTYPES = {
    "pred": bool,
    "bf16": jnp.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_BOOLEANS = {"false": False, "true": True, "0": False, "1": True}
_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<shape>.+?) (?P<opcode>[a-z][a-z0-9-]*)"
    r"\((?P<inside>(?:[^()]|\([^()]*\))*)\)(?:, (?P<attributes>.*))?"
)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)\})?")
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*"|[][(){},]')


@dataclasses.dataclass(frozen=True)
class Shape:
    """The type of an array. `major_to_minor` lists its axes in the order that memory has them."""

    dtype: np.dtype
    sizes: tuple[int, ...]
    major_to_minor: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation.

    Attributes:
        shape: A `Shape`, or a tuple of them, which may be nested.
        inside: The text in its parentheses: the operands, a constant's values or an index.
        attributes: Each a number, a tuple of numbers, a dict of JSON, or else its text.
    """

    name: str
    shape: Any
    opcode: str
    inside: str
    operands: tuple[str, ...]
    attributes: dict[str, Any]


@dataclasses.dataclass
class Computation:
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""


def parse(text):
    """The computations by name, and the name of the entry."""
    computations, entry = {}, None
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if found := _COMPUTATION.fullmatch(line):
            current = computations[found["name"]] = Computation()
            entry = found["name"] if found["entry"] else entry
        elif found := _INSTRUCTION.fullmatch(line):
            current.instructions[found["name"]] = _instruction(found)
            current.root = found["name"] if found["root"] else current.root
        elif line not in ("", "}") and not line.startswith("HloModule "):
            raise NotImplementedError(f"the line {line[:200]!r}")
    return computations, entry


def _instruction(found):
    pairs = (part.split("=", 1) for part in _split(found["attributes"] or ""))
    return Instruction(
        name=found["name"],
        shape=_shape(found["shape"]),
        opcode=found["opcode"],
        inside=found["inside"],
        operands=tuple(re.findall(r"%([^\s,]+)", found["inside"])),
        attributes={name: _value(value) for name, value in pairs},
    )


def _split(text):
    """The parts between the commas that are outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for mark in _STRING_OR_MARK.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [part.strip() for part in [*parts, text[start:]] if part]


def _shape(text):
    if text.startswith("("):
        return tuple(map(_shape, _split(text[1:-1])))
    if not (found := _ARRAY.fullmatch(text)) or found[1] not in _DTYPES:
        raise NotImplementedError(f"the shape {text}")
    return Shape(np.dtype(_DTYPES[found[1]]), integers(found[2]), integers(found[3] or "")[::-1])


def _value(text):
    if re.fullmatch(r"\{[\d,]*\}", text):
        return integers(text)
    return json.loads(text) if text.isdecimal() or text.startswith(('"', '{"')) else text


def integers(text):
    return tuple(map(int, re.findall(r"-?\d+", text)))


def literal(text, shape):
    """The array of a constant. A NaN's payload is dropped."""
    words = re.findall(r"[^\s,{}]+", re.sub(r"\(0x\w+\)", "", text))
    read = {"b": _BOOLEANS.__getitem__, "i": int, "u": int}.get(shape.dtype.kind, float)
    return np.array(list(map(read, words)), shape.dtype).reshape(shape.sizes)
