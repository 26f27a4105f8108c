"""Reading the text of a program that XLA has compiled."""

import dataclasses
import math
import re
from typing import NamedTuple


class Shape(NamedTuple):
    dtype: str  # as XLA writes it: bf16, f32, pred
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(eq=False)
class Instruction:
    """One line of HLO.

    Attributes:
        shapes: Of its results, with any tuples flattened.
        attributes: The text after its operands.
        called: The computations that it runs, by attribute. Each is a list of instructions that
            ends in its result.
    """

    name: str
    opcode: str
    shapes: list[Shape]
    operands: list["Instruction"]
    attributes: str
    called: dict[str, list["Instruction"]]
    users: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    def find(self, pattern: str) -> str | None:
        """The first group of a regular expression in the attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\((.*?)\)(.*)")
_SHAPE = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
_CALL = re.compile(r"(\w+)=\{?%([^\s,}]+)")


def entry_computation(text: str) -> list[Instruction]:
    """The instructions of a module's entry. XLA prints a computation before its callers."""
    computations: dict[str, list[Instruction]] = {}
    entry: list[Instruction] = []
    current: list[Instruction] = []
    known: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = []
            entry = current if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, shapes, opcode, operands, attributes = found.groups()
            known[name] = Instruction(
                name,
                opcode,
                [
                    Shape(t, tuple(map(int, re.findall(r"\d+", n))))
                    for t, n in _SHAPE.findall(shapes)
                ],
                [known[operand] for operand in re.findall(r"%([^\s,]+)", operands)],
                attributes,
                {k: computations[v] for k, v in _CALL.findall(attributes) if v in computations},
            )
            current.append(known[name])
            for operand in known[name].operands:
                operand.users.append(known[name])
    if not entry:
        raise ValueError("The compiled program's text has no entry computation.")
    return entry
