"""An interpreter of jaxprs that adds ONNX nodes for each equation, control flow included."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ferrax._util.text import readable
from ferrax.graph.ir import jaxprs
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.onnx._builder import Builder, Value
from ferrax.graph.onnx._decompositions import DECOMPOSITIONS
from ferrax.graph.onnx._indexing import INDEXING
from ferrax.graph.onnx._operators import OPERATORS, flip

_IN_JAX = DECOMPOSITIONS | INDEXING


class Translator(Interpreter):
    """Its values are those of a `Builder`.

    Attributes:
        trail: The equations that are being translated, the outermost first. After an error, they
            say where it was.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.trail: list[JaxprEqn] = []

    def translate(self, traced: Any, *args: Value) -> list[Value]:
        consts = [self.constant(x) for x in traced.consts]
        return self.run(jaxprs.without_dead_code(traced), *args, consts=consts)

    def whereabouts(self) -> str:
        """The op and the line of the user's code that the trail leads through."""
        op = next(filter(None, map(jaxprs.declared_op, self.trail)), None)
        line = next(filter(None, map(jaxprs.location, self.trail)), None)
        return (f", in {op.rule.name}" if op else "") + (f", at {readable(line)}" if line else "")

    def constant(self, value: Any, name: str = "constant") -> Value:
        like = jax.typeof(value)
        if not isinstance(value, jax.Array):
            value = np.asarray(value, like.dtype)
        return Value(self.builder.constant(value, name), like.shape, like.dtype)

    def equation(self, equation: JaxprEqn, args: list[Any]) -> list[Any]:
        self.trail.append(equation)
        types: list[Any] = [variable.aval for variable in equation.outvars]
        results = self._results(equation, args, types)
        self.trail.pop()
        return [
            Value(getattr(result, "name", result), like.shape, like.dtype)
            for result, like in zip(results, types, strict=True)
        ]

    def _results(self, equation: JaxprEqn, args: list[Value], types: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if (body := jaxprs.body(equation)) is not None:
            return self.run(body, *args)
        if name.startswith("random_"):
            raise NotImplementedError("random numbers (call model.eval() to turn dropout off)")
        for dtype in (like.dtype for like in types):
            if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
                raise NotImplementedError(f"{dtype} (build or load the model with dtype=float32)")
        if name == "scan":
            return self._scan(equation, args)
        if name == "while":
            return self._while(args, **params)
        if name == "cond":
            return self._branch(args[0], list(enumerate(params["branches"])), args[1:])
        if name in _IN_JAX:
            return self._call(functools.partial(_IN_JAX[name], types[0], **params), *args)
        if name not in OPERATORS:
            raise NotImplementedError(name)
        names = OPERATORS[name](self.builder, types[0], *args, **params)
        return [names] if isinstance(names, str) else names

    def _call(self, fn: Callable[..., Any], *args: Value) -> list[Value]:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
        return self.translate(jax.make_jaxpr(fn)(*types), *args)

    def _loop(
        self,
        count: str,
        go_on: Value | str,
        carries: Sequence[Value],
        step: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[str]:
        """`step(index, carries)` returns whether to go on, the carries, and values to stack."""
        b = self.builder
        index, flag = Value(b.fresh("index"), (), np.int64), Value(b.fresh("flag"), (), bool)
        inner = [Value(b.fresh("carry"), x.shape, x.dtype) for x in carries]
        with b.nested():
            body = b.graph([index, flag, *inner], step(index, inner))
        names = [b.fresh("Loop") for _ in body.output[1:]]
        b.node("Loop", [count, go_on, *carries], names, body=body)
        return names

    def _scan(self, equation: JaxprEqn, args: list[Value]) -> list[str]:
        b, params, always = self.builder, equation.params, self.constant(np.array(True))
        fixed, carried = jaxprs.scan_layout(equation)
        consts, carries, xs = args[:fixed], args[fixed:][:carried], args[fixed + carried :]

        def step(index: Value, carries: list[Value]) -> list[Value]:
            at = b.op("Sub", b.constant(np.array(-1)), index) if params["reverse"] else index
            slices = [Value(b.op("Gather", x, at, axis=0), x.shape[1:], x.dtype) for x in xs]
            return [always, *self.run(params["jaxpr"], *consts, *carries, *slices)]

        names = self._loop(b.op("Squeeze", b.ints([params["length"]])), always, carries, step)
        stacks = [flip(b, name, [0]) if params["reverse"] else name for name in names[carried:]]
        return [*names[:carried], *stacks]

    def _while(
        self,
        args: list[Value],
        cond_jaxpr: Any,
        cond_nconsts: int,
        body_jaxpr: Any,
        body_nconsts: int,
    ) -> list[str]:
        if cond_jaxpr.out_avals[0].shape:
            raise NotImplementedError("a while loop under vmap")
        test = functools.partial(self.run, cond_jaxpr, *args[:cond_nconsts])
        rest = args[cond_nconsts:]
        consts, carries = rest[:body_nconsts], rest[body_nconsts:]

        def step(_: Value, carries: list[Value]) -> list[Value]:
            carries = self.run(body_jaxpr, *consts, *carries)
            return [*test(*carries), *carries]

        return self._loop("", test(*carries)[0], carries, step)

    def _branch(self, index: Value, branches: list[Any], args: list[Value]) -> list[Value]:
        """`branches` holds pairs of an index and a jaxpr, and the last serves any other index."""
        b, ((number, first), *others) = self.builder, branches
        if (known := b.constants.get(index.name)) is not None:
            return self.run(dict(branches).get(int(known), branches[-1][1]), *args)
        if not others:
            return self.run(first, *args)
        with b.nested():
            yes = b.graph([], results := self.run(first, *args))
        with b.nested():
            no = b.graph([], self._branch(index, others, args))
        chosen = b.op("Equal", index, b.constant(np.array(number, index.dtype)))
        results = [Value(b.fresh("If"), x.shape, x.dtype) for x in results]
        b.node("If", [chosen], [x.name for x in results], then_branch=yes, else_branch=no)
        return results
