"""What a step is made of and what it costs, without running it."""

import collections
from collections.abc import Callable
from typing import Any

from ferrax._util.tables import Table, amount, size
from ferrax.graph.inspect._drawing import draw, listed
from ferrax.graph.inspect._program import Program
from ferrax.graph.inspect._steps import steps_of
from ferrax.graph.jit._compile import Compiled


class Explanation:
    """What `explain` returns. It prints as a table, and a notebook also draws its graph.

    Attributes:
        steps: Each op and primitive in order, with its `name`, `module`, `phase` (`"forward"`,
            `"backward"` or `"update"`), `rule`, `rewrite`, `flops` and `saved_bytes`.
        rules: The hand-written rules in use, by label.
        rewrites: The names of the rewrites that fired.
        saved_bytes: What the forward pass makes and the backward pass reads. XLA may keep less.
        flops: Two for each product in a matmul or a convolution, and one for each element of
            other arithmetic. A `scan` counts every step, a `cond` its dearest branch, and a
            `while` one step.
        peak_bytes: XLA's figure for arguments, outputs and temporaries, on one device.
        temporary_bytes: The temporaries among those.
    """

    def __init__(self, program: Program, lowered: Any) -> None:
        self.steps = tuple(steps_of(program))
        self.rules = tuple(dict.fromkeys(step.rule for step in self.steps if step.rule))
        self.rewrites = tuple(dict.fromkeys(step.rewrite for step in self.steps if step.rewrite))
        self.saved_bytes = sum(step.saved_bytes for step in self.steps)
        self.flops = sum(step.flops for step in self.steps)
        memory = lowered.compile().memory_analysis()
        self.temporary_bytes: int = memory.temp_size_in_bytes
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        self.peak_bytes: int = memory.argument_size_in_bytes + outputs + self.temporary_bytes
        self._lowered = lowered

        called = [step.module for step in self.steps if step.phase != "update"]
        self._titles = {
            path: "(outside modules)"
            if path is None
            else f"{path or '(model)'}: {type(program.modules[path]).__name__}"
            for path in sorted(dict.fromkeys(called), key=lambda path: path is None)
        }

    def stablehlo(self, *, debug_info: bool = False) -> str:
        """The program that XLA is given. With `debug_info`, with names and source lines."""
        return self._lowered.as_text(debug_info=debug_info)

    def _table(self) -> Table:
        groups = collections.defaultdict(list)
        for step in self.steps:
            groups["(update)" if step.phase == "update" else self._titles[step.module]].append(step)
        rows = []
        for title in [*self._titles.values(), "(update)"]:
            steps = groups[title]
            ops = listed([step for step in steps if step.phase != "backward"])
            if (saved := sum(step.saved_bytes for step in steps)) or ops:
                flops = amount(sum(step.flops for step in steps))
                rows.append([title, ops, size(saved) if saved else "", flops])
        notes = [
            f"Rules: {', '.join(self.rules) or 'none'}",
            f"Rewrites: {', '.join(self.rewrites) or 'none'}",
            f"Saved for the backward pass: {size(self.saved_bytes)}",
            f"FLOPs: {amount(self.flops)}",
            f"Peak memory: {size(self.peak_bytes)} ({size(self.temporary_bytes)} temporary)",
        ]
        return Table(["Module", "Ops", "Saved", "FLOPs"], rows, 2, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html() + draw(self.steps, self._titles)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Show the ops of `fn(*args, **kwargs)` by module, with their rules, rewrites and costs.

    `fn` is a training step, a module or any other function, compiled or not. It is traced and
    compiled, but not run, and its arguments do not change.
    """
    program = Program(fn, args, kwargs)
    if isinstance(getattr(fn, "__func__", None), Compiled):
        fn, args = fn.__func__, (fn.__self__, *args)  # type: ignore[attr-defined]
    if isinstance(fn, Compiled):
        return Explanation(program, fn.lower(*args, **kwargs))
    return Explanation(program, program.lower())
