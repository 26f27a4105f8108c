"""What a step is made of and what it costs, without running it."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrax._util.tables import Table, amount, size
from ferrax.graph.inspect._drawing import draw, listed
from ferrax.graph.inspect._folding import first_alike, title
from ferrax.graph.inspect._gpu_cost import Kernel, kernels_of
from ferrax.graph.inspect._program import Program
from ferrax.graph.inspect._steps import Step, steps_of
from ferrax.graph.inspect._target import Gpu, Target, current_target, explaining_failures
from ferrax.graph.jit._compile import Compiled
from ferrax.rules import Device

# JAX reserves this share of a GPU's memory at the start, and allocates only within it.
_RESERVED_SHARE = 0.75


class ImplementationUse(NamedTuple):
    """How many calls of an op got one implementation, and why they got no other one."""

    op: str
    name: str
    reason: str
    calls: int


class NearMiss(NamedTuple):
    """A large pattern that a rewrite found in a module but did not replace, and why."""

    rewrite: str
    module: str | None
    reason: str


class Explanation:
    """What `explain` returns. It prints as a table, and a notebook also draws its graph.

    Both show a run of layers that are alike once, as `blocks.0-11`. `steps` has every layer.

    Attributes:
        steps: Each op and primitive in order, with its `name`, `module`, `phase` (`"forward"`,
            `"backward"` or `"update"`), `rule`, `rewrite`, `flops` and `saved_bytes`.
        rules: The hand-written rules in use, by label.
        rewrites: The names of the rewrites that fired.
        near_misses: Attention or a large cross-entropy that was not replaced: the `rewrite`, the
            `module` and the `reason`.
        saved_bytes: What the forward pass makes and the backward pass reads. XLA may keep less.
        flops: Two for each product in a matmul or a convolution, and one for each element of
            other arithmetic. A `scan` counts every step, a `cond` its dearest branch, and a
            `while` one step.
        peak_bytes: XLA's figure for arguments, outputs and temporaries, on one device. For a
            TPU target nothing is compiled, so it is `None`.
        temporary_bytes: The temporaries among those.
        implementations: For the ops that have several: `op`, `name`, `reason` and `calls`.
        device: Within `ferrax.target`, the name of the GPU or TPU. Otherwise it is `None`.
        device_bytes: The memory of the target. This and the rest are `None` unless that is a GPU.
        kernels: What XLA compiled for it, each with its `name`, `kind`, `launches`,
            `moved_bytes`, `flops` and `modelled_seconds`.
        moved_bytes: What all kernels read and write.
        flops_by_dtype: Of products, convolutions and attention, by the dtype of their operands.
        modelled_seconds: A rough time, from each kernel's bytes and FLOPs. Nothing was run.
    """

    def __init__(self, program: Program, lowered: Any, target: Device | None = None) -> None:
        self.steps = tuple(steps_of(program))
        self.rules = tuple(dict.fromkeys(step.rule for step in self.steps if step.rule))
        self.rewrites = tuple(dict.fromkeys(step.rewrite for step in self.steps if step.rewrite))
        misses = (NearMiss(m.rewrite, s.module, m.reason) for s in self.steps for m in s._misses)
        self.near_misses = tuple(dict.fromkeys(misses))
        self.saved_bytes = sum(step.saved_bytes for step in self.steps)
        self.flops = sum(step.flops for step in self.steps)
        uses = collections.Counter(
            (step.name, *step._choice)
            for step in self.steps
            if step._choice and step.phase != "backward"
        )
        self.implementations = tuple(ImplementationUse(*use, calls) for use, calls in uses.items())
        gpu = target if isinstance(target, Gpu) else None
        self.temporary_bytes: int | None = None
        self.peak_bytes: int | None = None
        if gpu or not target:
            with explaining_failures() if gpu else contextlib.nullcontext():
                compiled = lowered.compile()
            memory = compiled.memory_analysis()
            self.temporary_bytes = memory.temp_size_in_bytes
            outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
            self.peak_bytes = memory.argument_size_in_bytes + outputs + self.temporary_bytes
        self._lowered = lowered

        self.device = target.name if target else None
        self.device_bytes = gpu.memory if gpu else None
        self.kernels: tuple[Kernel, ...] | None = None
        self.moved_bytes: int | None = None
        self.flops_by_dtype: dict[str, int] | None = None
        self.modelled_seconds: float | None = None
        if gpu:
            self.kernels = tuple(kernels_of(compiled.as_text(), gpu))
            self.moved_bytes = sum(kernel.moved_bytes for kernel in self.kernels)
            flops = (collections.Counter(kernel.flops) for kernel in self.kernels)
            self.flops_by_dtype = dict(sum(flops, collections.Counter()).most_common())
            self.modelled_seconds = sum(kernel.modelled_seconds for kernel in self.kernels)

        self._kinds = program.kinds
        self._by_module: dict[Any, list[Step]] = {}
        for step in self.steps:
            if step.phase != "update":
                self._by_module.setdefault(step.module, []).append(step)
        inside = {path: steps for path, steps in self._by_module.items() if path is not None}
        self._first_alike = first_alike(inside, self._kinds)

    def stablehlo(self, *, debug_info: bool = False) -> str:
        """The program that XLA is given. With `debug_info`, with names and source lines."""
        return self._lowered.as_text(debug_info=debug_info)

    def _table(self) -> Table:
        rows = self._rows()
        header = ["Module", "Ops", "Layers", "Saved", "FLOPs"]
        is_folded = any(row[2] for row in rows)
        if not is_folded:
            header, *rows = ([*row[:2], *row[3:]] for row in [header, *rows])
        notes = [
            *["A row of several layers has the ops of one, and the bytes and FLOPs of all."]
            * is_folded,
            f"Rules: {', '.join(self.rules) or 'none'}",
            f"Rewrites: {', '.join(self.rewrites) or 'none'}",
            *self._about_near_misses(),
            f"Saved for the backward pass: {size(self.saved_bytes)}",
            f"FLOPs: {amount(self.flops)}",
            f"Lowered for {self.device}, not compiled or run"
            if self.peak_bytes is None or self.temporary_bytes is None
            else f"Peak memory: {size(self.peak_bytes)} ({size(self.temporary_bytes)} temporary)",
            *(
                f"{use.op} x{use.calls}: {use.name}" + f" ({use.reason})" * bool(use.reason)
                for use in self.implementations
            ),
            *self._about_the_gpu(),
        ]
        return Table(header, rows, len(header) - 2, notes)

    def _rows(self) -> list[list[str]]:
        alike: dict[str | None, list[str | None]] = collections.defaultdict(list)
        for path, first in [*self._first_alike.items(), (None, None)]:
            alike[first].append(path)
        groups = [
            (title(paths, self._kinds), len(paths), self._by_module.get(paths[0], []))
            for paths in alike.values()
        ]
        groups.append(("(update)", 1, [step for step in self.steps if step.phase == "update"]))
        rows = []
        for name, count, steps in groups:
            ops = listed([step for step in steps if step.phase != "backward"])
            saved = count * sum(step.saved_bytes for step in steps)
            flops = count * sum(step.flops for step in steps)
            if ops or saved or flops:
                layers = str(count) if count > 1 else ""
                rows.append([name, ops, layers, size(saved) if saved else "", amount(flops)])
        return rows

    def _about_near_misses(self) -> list[str]:
        places = collections.defaultdict(list)
        for miss in self.near_misses:
            places[miss.rewrite, miss.reason].append(miss.module)
        return [
            f"Not rewritten: {rewrite}"
            + f" in {first}" * bool(first)
            + f" and {len(others)} more" * bool(others)
            + f", as {reason}"
            for (rewrite, reason), (first, *others) in places.items()
        ]

    def _about_the_gpu(self) -> list[str]:
        if self.kernels is None or self.device_bytes is None or self.peak_bytes is None:
            return []
        share = self.peak_bytes / self.device_bytes
        verdict = "it fits" if share <= 1 else "it does not fit"
        if _RESERVED_SHARE < share <= 1:
            verdict += " only if XLA_PYTHON_CLIENT_MEM_FRACTION is raised from 0.75"
        launches = sum(kernel.launches for kernel in self.kernels)
        flops = ", ".join(f"{amount(n)} in {t}" for t, n in (self.flops_by_dtype or {}).items())
        return [
            f"Compiled for {self.device}, not run",
            f"Memory: {share:.0%} of {size(self.device_bytes)}, so {verdict}",
            f"Moved: {size(self.moved_bytes or 0)} in {launches} kernel launches",
            f"FLOPs of products, convolutions and attention: {flops or 'none'}",
            f"Modelled time: {1e3 * (self.modelled_seconds or 0):.3g} ms",
        ]

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html() + draw(self.steps, self._first_alike, self._kinds)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Show the ops of `fn(*args, **kwargs)` by module, with their rules, rewrites and costs.

    `fn` is a training step, a module or any other function, compiled or not. It is traced and
    compiled, but not run, and its arguments do not change. They may be abstract: models from
    `nnx.eval_shape`, and `jax.ShapeDtypeStruct`s. Within `ferrax.target` it is compiled for that
    GPU, or lowered for that TPU.

    The modules are those of the NNX and Equinox models among the arguments, and of any Linen model
    that `fn` applies.

    A module's path is like `blocks.0.attention` or `Block_0.Dense_1`, here and in `find_nan`. With
    several models it starts with the argument's name, or for Linen with the model's class. Layers
    under Linen's `nn.jit` that share a trace are all listed under the first, and a model that
    stacks its layers during its call is not broken down.

    Consecutive layers with the same classes, ops and costs share a row, which has the ops of one
    and the bytes and FLOPs of all. A layer that differs, such as a first one whose input needs no
    gradient, keeps its own rows. Saved bytes and FLOPs are counted in the trace, so XLA may need
    less.
    """
    target = current_target()
    absent_gpu = Target(target).devices()[0] if isinstance(target, Gpu) else None
    program = Program(fn, args, kwargs)
    if target:
        return Explanation(program, program.lower(absent_gpu, target.platform), target)
    if isinstance(getattr(fn, "__func__", None), Compiled):
        fn, args = fn.__func__, (fn.__self__, *args)  # type: ignore[attr-defined]
    if isinstance(fn, Compiled):
        return Explanation(program, fn.lower(*args, **kwargs))
    return Explanation(program, program.lower())
