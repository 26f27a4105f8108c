"""One training step of each workload on Ferrax, Flax NNX and PyTorch, from the same weights."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import machine, markdown

# The multiply-adds of one forward pass, by layer. The backward pass takes twice as many, less the
# gradient of the data, which no contender needs. Causal attention counts half of its scores.
_FIRST_AND_OTHER_LAYERS = {
    "mlp": (128 * 784 * 256, 128 * (256 * 128 + 128 * 10)),
    "cnn": (128 * 784 * 9 * 32, 128 * (196 * 288 * 64 + 3136 * 128 + 128 * 10)),
    "lstm": (6400 * 64 * 1024, 6400 * 256 * 1024 + 64 * 256 * 10),
    "gpt": (0, 2048 * (4 * (12 * 256**2 + 256**2) + 256 * 8192)),
}
FLOPS = {name: 2 * (2 * a + 3 * b) for name, (a, b) in _FIRST_AND_OTHER_LAYERS.items()}
STEPS_A_TURN = {"mlp": 40, "cnn": 4, "lstm": 3, "gpt": 1}
JAX_MODES, TORCH_MODES = ("ferrax", "nnx.jit", "jit_partial"), ("torch eager", "torch.compile")


class Contender(contextlib.AbstractContextManager):
    """A process that runs `contender.py`."""

    def __init__(self, python: str, mode: str, workload: str, folder: str) -> None:
        self.python, self.mode = python, mode
        caches = tempfile.mkdtemp(dir=folder)
        cold = {"TMPDIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
        cold |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("contender.py"), mode, workload, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | cold,
        )

    def ask(self, *request: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):  # then it has ended, and gives no answer
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"{self.mode} failed at {request[0]}: its error is above.")
        return json.loads(answer)

    def __exit__(self, *error: object) -> None:
        self.process.communicate()


@dataclasses.dataclass
class Result:
    workload: str
    contender: str
    versions: str
    first_step_s: float
    step_s: float
    quartiles_s: tuple[float, float]
    share_of_matmul_rate: float
    peak_bytes: int | None
    temporary_bytes: int | None


def require_agreement(entries: list[tuple[str, str]], workload: str, folder: str) -> None:
    """Compare each library's loss and gradients with Flax's, without dropout."""
    for python, mode in entries:
        if mode in ("ferrax", "torch eager"):
            with Contender(python, mode, workload, folder) as contender:
                loss, grads = contender.ask("disagreement")
            # A ReLU or a pool that rounds the other way moves single gradients by all their size.
            if not (loss < 1e-5 and grads < 1e-2):
                raise SystemExit(f"{mode} computes another {workload}: errors {loss}, {grads}.")
            print(f"{workload}: {mode} agrees to {loss:.0e} and {grads:.0e}", file=sys.stderr)


def in_turns(contenders: list[Contender], rounds: int, steps: int) -> list[list[float]]:
    """The seconds of each contender's steps, which it takes a few at a time in a shuffled order."""
    seconds: list[list[float]] = [[] for _ in contenders]
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        for i in rng.permutation(len(contenders)):
            time.sleep(0.05)  # until the threads of the last contender stop spinning
            seconds[i] += contenders[i].ask("timed", steps)
    return seconds


def measure(workload: str, entries: list[tuple[str, str]], rounds: int) -> list[Result]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with Contender(entries[0][0], "nnx.jit", workload, folder) as reference:
            reference.ask("write_reference")
        require_agreement(entries, workload, folder)

        contenders = [stack.enter_context(Contender(*e, workload, folder)) for e in entries]
        versions = [each.ask("describe") for each in contenders]  # all are idle after this
        first = [each.ask("timed", 1)[0] for each in contenders]
        for each in contenders:
            each.ask("timed", 3)
            each.ask("forget_peak")
        seconds = in_turns(contenders, rounds, STEPS_A_TURN[workload])
        peaks = [each.ask("peak") for each in contenders]
        rate, results = contenders[0].ask("matmul_rate"), []
        for i, each in enumerate(contenders):
            low, median, high = np.percentile(seconds[i], [25, 50, 75])
            temporaries = each.ask("temporaries") if each.mode in JAX_MODES[:2] else None
            times = first[i], median, (low, high), FLOPS[workload] / rate / median
            results.append(Result(workload, each.mode, versions[i], *times, peaks[i], temporaries))
        return results


def table(results: list[Result]) -> str:
    """Ferrax on one version of JAX, and its peers."""
    ours = {each.workload: each for each in results if each.contender == "ferrax"}

    def mebibytes(size: int | None) -> str:
        return "" if size is None else f"{size / 2**20:.0f}"

    def row(each: Result) -> list[str]:
        step, low, high = (f"{s * 1e3:.4g}" for s in np.round([each.step_s, *each.quartiles_s], 5))
        return [
            *(each.workload, each.contender, f"{step} ({low} to {high})"),
            f"{each.step_s / ours[each.workload].step_s:.2f}x" * (each.contender != "ferrax"),
            *(f"{each.share_of_matmul_rate:.0%}", f"{each.first_step_s:.2f}"),
            *(mebibytes(each.peak_bytes), mebibytes(each.temporary_bytes)),
        ]

    header = ["", "", "Step, ms (quartiles)", "Ferrax's speed", "Share of peak matmul rate"]
    header += ["First step, s", "Peak, MiB", "Temporaries, MiB"]
    text = markdown(header, list(map(row, results)))
    peers = [[r for r in results if r.workload == w and r.contender in TORCH_MODES] for w in ours]
    if all(peers):
        pairs = list(zip(ours.values(), peers, strict=True))
        step = statistics.geometric_mean(min(r.step_s for r in p) / a.step_s for a, p in pairs)
        first = statistics.geometric_mean(p[-1].first_step_s / a.first_step_s for a, p in pairs)
        text += f"\n\nGeometric means: {step:.2f}x the speed of the faster PyTorch mode, "
        text += f"and a first step {first:.1f}x sooner than torch.compile's."
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(FLOPS)}; by default all")
    parser.add_argument("--python", action="append", help="an interpreter with Ferrax; repeatable")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(FLOPS):
        parser.error(f"no workload is named {unknown.pop()!r}")
    entries = [(python, mode) for python in args.python or [sys.executable] for mode in JAX_MODES]
    if importlib.util.find_spec("torch"):
        entries += [(sys.executable, mode) for mode in TORCH_MODES]
    results = [r for name in args.workloads or FLOPS for r in measure(name, entries, args.rounds)]

    print(machine())
    for version in dict.fromkeys(r.versions for r in results if r.contender == "ferrax"):
        chosen = [r for r in results if r.versions == version or r.contender in TORCH_MODES]
        print("", "; ".join(dict.fromkeys(r.versions for r in chosen)), "", table(chosen), sep="\n")
    if args.json:
        report = {"hardware": machine(), "results": list(map(dataclasses.asdict, results))}
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
