"""The FLOPs and the modelled time of the epochs of `epochs.py`, compiled for GPUs and not run.

"Before" has rows as long as the longest example, from `fx.data.pack` without `model=`, as a run of
an earlier format still does. "After" has the rows that `ferrax finetune` chooses. The figures are
those of the compiled training step, times the batches of an epoch. They leave out the passes
without gradients, and the update itself where gradients are accumulated.

A loop counts by its trips. Where attention chooses its number of keys at run time, the table gives
the range from always the narrowest choice to always the widest, and the gain is that of the widest.
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import epoch_data
import jax
from harness import markdown

import ferrax as fx
from ferrax.cli import planning
from ferrax.cli._batches import Batches
from ferrax.cli._corpus import Part
from ferrax.cli.planning import Job, Machine, Settings
from ferrax.graph.inspect._gpu_cost import kernels_of


def plan(
    model: str, parts: list[Part], machine: Machine, is_before: bool
) -> tuple[Job, Settings, int]:
    """The command's job and settings, and the batches of an epoch. These rows all fit a T4."""
    longest = max(size for part in parts for size in part.sizes)
    length = max(longest + -longest % 64, 128)
    rows = planning.rows_of_an_update(machine, length, None, sum(parts[0].sizes))
    beta = 0.1 if parts[0].examples[0].rejected else None
    job = Job(model, None, machine.dtype, 8, 16.0, None, length, rows, beta)
    # A stored run that names no row length keeps the rows that share nothing.
    stored = {"version": 4} if is_before else {}
    batches = Batches(parts, job.abstract(Settings(None, False, 1)), 0, stored)

    def allowed(job: Job) -> list[Settings]:
        return [Settings(None, False, job.most_at_a_time(machine))]

    ways = [(x, allowed(x)) for x in batches.jobs(job, machine)]
    chosen, settings, _ = planning.choose(ways, machine, exact=False)
    training, _ = batches.rows(chosen.length, settings.rows, batches.fewest_rows(job, chosen))
    return chosen, settings, len(training["targets"]) // settings.rows


def step_costs(job: Job, settings: Settings, gpu: str) -> list[tuple[int, float]]:
    """The FLOPs and the seconds with the first branch of each conditional, and with the last."""
    with fx.target(gpu) as target:
        text = job.lower(settings, target.devices()[0]).compile().as_text()
    if any(" while(" in x and "known_trip_count" not in x for x in text.splitlines()):
        raise SystemExit("The step has a loop whose trips are not known, so it cannot be counted.")
    with_last = re.sub(r"(branch_computations=\{)[^}]*(%[^}]+\})", r"\1\2", text)
    costs = []
    for kernels in (kernels_of(x, target.gpu) for x in (text, with_last)):
        flops = sum(sum(x.flops.values()) for x in kernels)
        costs.append((flops, sum(x.modelled_seconds for x in kernels)))
    return sorted(costs)


def span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{x:.3g}" for x in values))


def compare(model: str, parts: list[Part], gpu: str) -> list[str]:
    cells, widest = [], []
    for is_before in (True, False):
        job, settings, batches = plan(model, parts, Machine.named(gpu), is_before)
        flops, seconds = zip(*step_costs(job, settings, gpu), strict=True)
        cells += [f"{batches} x {settings.rows} x {job.length:,}"]
        cells += [span([batches * x / 1e12 for x in flops]), span([batches * x for x in seconds])]
        widest.append(batches * seconds[-1])
    return [*cells, f"{widest[0] / widest[1]:.2f}"]


def tokenized(path: Path, tokenizer: Any) -> Part:
    return Part(groups=[[x] for x in fx.data.tokenize(epoch_data.read(path), tokenizer)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    epoch_data.add_options(parser)
    parser.add_argument("--gpus", nargs="+", default=["h100", "t4"])
    args = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(f"jax {jax.__version__}. Compiled, not run.\n{args.model}\n")
    columns = ("batches x rows x tokens", "TFLOP", "modelled s")
    header = [f"{when}, {x}" for when in ("Before", "After") for x in columns]
    print(markdown(["Data", "GPU", *header, "Gain"], []), flush=True)
    for kind in args.files:
        with tempfile.TemporaryDirectory() as folder:
            files = epoch_data.write(Path(folder), kind, args.chats, args.mean, tokenizer)
            parts = [tokenized(path, tokenizer) for path in files]
        for gpu in args.gpus:
            cells = [epoch_data.TITLES[kind], gpu.upper(), *compare(args.model, parts, gpu)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
