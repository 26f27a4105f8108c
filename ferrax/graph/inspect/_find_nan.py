"""Naming the op at which a NaN or an infinity began."""

import dataclasses
import linecache
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ferrax._util.nodes import by_name, is_array
from ferrax._util.text import printable, readable
from ferrax.graph.argnums import Argnums, differentiated, positions_of
from ferrax.graph.inspect._program import Program, plain_call
from ferrax.graph.inspect._tape import Origin, Tape, is_inexact
from ferrax.graph.rewrites.rewriter import Rewriter, Rewrites


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NanReport:
    """Where a NaN or an infinity began.

    Attributes:
        op: The primitive, op or custom rule that made it, or `"input"` if it was passed in.
        phase: The pass in which that happened.
        location: The `file:line` in the caller's code.
        module: The path of the module that called the op, if one did. The model's own is `""`.
        inputs: The dtype, shape and range of each input, in words.
        within: The JAX function that the op is part of, or the name of the input.
        iterations: The step of each loop around it, outermost first.
    """

    op: str
    phase: Literal["forward", "backward"]
    location: str | None
    module: str | None
    inputs: tuple[str, ...]
    within: str | None = None
    iterations: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if self.op == "input":
            lines = [f"{self.within} is not finite when it is passed in."]
        else:
            name = f"{self.op} (in {self.within})" if self.within else self.op
            lines = [f"{name} makes a NaN or an infinity in the {self.phase} pass."]
        if self.module is not None:
            lines.append(f"  module    {self.module or '(model)'}")
        if self.location:
            file, _, number = self.location.rpartition(":")
            lines += [f"  at        {readable(self.location)}"]
            lines += (
                [f"            {code}"]
                if (code := linecache.getline(file, int(number)).strip())
                else []
            )
        if self.iterations:
            lines.append(f"  loop step {', '.join(map(str, self.iterations))}")
        return "\n".join(map(printable, [*lines, *(f"  {text}" for text in self.inputs)]))


def find_nan(
    fn: Callable[..., Any],
    /,
    *args: Any,
    argnums: Argnums | None = 0,
    rewrites: Rewrites = False,
    **kwargs: Any,
) -> NanReport | None:
    """The first op whose NaN or infinity reaches the result of `fn` or its gradient, if any.

    >>> report = find_nan(lambda x: jnp.sqrt(x).sum(), jnp.array([0.0, 1.0]))
    >>> report.op, report.phase
    ('sqrt', 'backward')

    What is masked away before the result is not reported, nor is the -inf of a mask. The
    arguments do not change.

    Args:
        fn: A loss, a module, or a whole training step, whose updates count as results.
        *args: The arguments of `fn`. Keywords other than those below are passed on too.
        argnums: The arguments whose gradient is examined, as in `grad`: that of the sum of the
            first output. With `None`, or if `fn` changes those arguments itself, there is none.
        rewrites: As in `grad`. By default `fn` is examined as it is written.

    - `fn` must be traceable, as under `jax.jit`. It runs one primitive at a time, and each element
      is tracked separately. Loops are unrolled, so a long one is slow. A custom rule and a
      `shard_map` each count as one op.
    - An infinite literal, or -inf in an argument, is taken for a mask. It is reported only if an op
      turns it into a NaN or the opposite infinity, or if it reaches the loss or a gradient.
    - In a whole training step, a fault in the backward pass is reported as a primitive. Pass the
      loss function to get the op that the primitive belongs to.
    """
    plain, everything = plain_call(fn, args)
    chosen = () if argnums is None or not (everything or kwargs) else argnums
    positions = positions_of(chosen if isinstance(chosen, Sequence) else [chosen], len(everything))
    wanted = set(map(id, differentiated(everything, positions)))

    def is_input(x: Any) -> bool:
        return is_array(x) or (isinstance(x, float) and (id(x) in wanted or math.isnan(x)))

    program = Program(fn, args, kwargs, is_input)
    if shapes := [name for name, x in program.inputs if isinstance(x, jax.ShapeDtypeStruct)]:
        raise TypeError(f"find_nan runs the function, but {shapes[0]} is a shape. Pass an array.")
    # One array may be in several arguments, as in a model and its clone.
    names = list(by_name(plain, everything, {}))
    roots = {names[getattr(position, "argnum", position)] for position in positions}
    active = [
        id(x) in wanted and name.partition(".")[0] in roots and is_inexact(x)
        for name, x in program.inputs
    ]
    if not program.results or not wanted.isdisjoint(program.replaced):
        active = [False] * len(active)
    jaxpr = Rewriter.of(rewrites).apply(program.jaxpr, active, active)

    # If an infinity that was taken for a mask reaches the loss or a gradient, it is a fault. The
    # second run then treats no infinity as a mask.
    for masks in (True, False):
        tape = Tape(masks=masks)
        pairs = zip(program.inputs, active, strict=True)
        inputs = [tape.input(jnp.asarray(x), name, flag) for (name, x), flag in pairs]
        with jax.debug_nans(False), jax.debug_infs(False):
            outputs = tape.run(jaxpr, *inputs)
            first = _earliest_origin([y.origins for y in outputs])
            loss_and_grads = [y for y in outputs[:1] if np.ndim(y.array) == 0]
            if first is None and outputs and outputs[0].active:
                grads = tape.gradients(outputs[0])
                loss_and_grads += [grads[x] for x in inputs if x in grads]
                first = _earliest_origin([y.origins for y in loss_and_grads])
        if first is not None or all(y.origins is None for y in loss_and_grads):
            break
    if first is None:
        return None
    origin = tape.origins[first]
    # In a training step, JAX computes local derivatives during the forward pass. If the results
    # are finite, the origin is one of those, and so belongs to the gradient.
    if "jvp(" in origin.site.scope and all(y.origins is None for y in outputs[: program.results]):
        origin = dataclasses.replace(origin, backward=True)
    return _report(origin, program)


def _earliest_origin(origins: Sequence[np.ndarray | None]) -> int | None:
    return min(
        (int(x[x >= 0].min()) for x in origins if x is not None and (x >= 0).any()), default=None
    )


def _report(origin: Origin, program: Program) -> NanReport:
    site = origin.site
    names = site.operands or [f"input {i}" for i in range(len(origin.inputs))]
    ranges = [f"{name:9} {_range(x)}" for name, x in zip(names, origin.inputs, strict=True)]
    ranges += [f"gradient  {_range(g)}" for g in origin.cotangents]
    phase: Any = "backward" if origin.backward else "forward"
    module = program.module_at(site.scope)
    return NanReport(
        op=site.op,
        phase=phase,
        location=site.location,
        module=module,
        inputs=tuple(ranges),
        within=site.within if site.op == "input" else site.within and site.within.strip("_"),
        iterations=site.iterations,
    )


def _range(x: Any) -> str:
    x = jnp.asarray(x)
    text = f"{x.dtype} {x.shape}"
    if not jnp.issubdtype(x.dtype, jnp.number) or jnp.iscomplexobj(x):
        return text
    values = np.asarray(x).astype(float)
    if (finite := values[np.isfinite(values)]).size:
        low, high = finite.min(), finite.max()
        text += f" from {low:.4g} to {high:.4g}" if low < high else f" equal to {low:.4g}"
    counts = {"NaN": np.isnan(values), "inf": values == np.inf, "-inf": values == -np.inf}
    return text + "".join(f", {n} {name}" for name, bad in counts.items() if (n := bad.sum()))
