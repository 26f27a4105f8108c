"""Collecting the nodes and constants of an ONNX graph."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 19, 9
BATCH = "batch"
_MOST_BYTES = 2**31 - 2**24  # a protocol buffer holds 2 GiB, and the nodes need some of that
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of the graph. Its shape may hold JAX's symbolic sizes."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any

    def info(self) -> onnx.ValueInfoProto:
        shape = [int(n) if isinstance(n, int | np.integer) else str(n) for n in self.shape]
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), shape)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
    """A graph in the making.

    Attributes:
        constants: Arrays by name. Only those that a node reads are stored.
        batch: The name of the vector that holds the batch size, if that is symbolic.
    """

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.batch = ""
        self._nodes: list[onnx.NodeProto] = []
        self._read: set[str] = set()
        self._known: dict[Any, str] = {}
        self._numbers = itertools.count()

    def fresh(self, kind: str) -> str:
        return f"{kind}:{next(self._numbers)}"

    def node(
        self, kind: str, inputs: Sequence[Value | str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        names = [x if isinstance(x, str) else x.name for x in inputs]
        self._read.update(names)
        self._nodes.append(helper.make_node(kind, names, outputs, **attributes))

    def op(self, kind: str, *inputs: Value | str, **attributes: Any) -> str:
        """Add a node that has one output, and return that output's name."""
        self.node(kind, inputs, [name := self.fresh(kind)], **attributes)
        return name

    def constant(self, array: Any, name: str = "constant") -> str:
        """Equal small arrays, and the same large one, are stored once."""
        small = isinstance(array, np.ndarray) and array.size <= 8
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._known:
            self._known[key] = self.fresh(name)
            self.constants[self._known[key]] = array
        return self._known[key]

    def ints(self, sizes: Sequence[Any]) -> str:
        """An int64 vector of sizes, which may be expressions in the batch size."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        trees = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self.op("Concat", *map(self._size, trees), axis=0)

    def _size(self, tree: ast.expr) -> str:
        match tree:
            case ast.Constant(int(number)):
                return self.ints([number])
            case ast.Name(name) if name == BATCH:
                return self.batch
            case ast.UnaryOp(ast.USub(), operand):
                return self.op("Neg", self._size(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self.op(_OPERATORS[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return self.op(_FUNCTIONS[name], *map(self._size, arguments))
            case ast.Call(ast.Name("floordiv"), arguments):
                a, b = map(self._size, arguments)  # Div rounds towards 0, and Mod as Python does
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        raise NotImplementedError(f"the size {ast.unparse(tree)}")

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Collect nodes for the body of a loop or a branch, which may read outer values."""
        outer, self._nodes = self._nodes, []
        yield
        self._nodes = outer

    def graph(
        self, inputs: Sequence[Value], outputs: Sequence[Value], names: Sequence[str] = ()
    ) -> onnx.GraphProto:
        """The nodes so far. An output gets a node of its own, as it may be an input or a repeat."""
        names = names or [self.fresh("result") for _ in outputs]
        for value, name in zip(outputs, names, strict=True):
            self.node("Identity", [value], [name])
        results = [Value(n, x.shape, x.dtype).info() for x, n in zip(outputs, names, strict=True)]
        return helper.make_graph(
            self._nodes, self.fresh("graph"), [x.info() for x in inputs], results
        )

    def model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        stored = {name: x for name, x in self.constants.items() if name in self._read}
        if (size := sum(x.nbytes for x in stored.values())) > _MOST_BYTES:
            raise ValueError(
                f"The weights take {size / 2**30:.2f} GiB, and one ONNX file holds under 2 GiB. "
                "Export the model in parts, or use ferrax.export."
            )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ferrax"
        )
        for name, x in stored.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
        return model
