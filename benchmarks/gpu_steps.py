"""One training step of each GPU workload on Ferrax, Flax NNX and PyTorch, run and timed.

The contenders of a workload compile at the same time, each in its own process, and then take turns.
`tests/torch/test_gpu_workloads.py` confirms that their models compute the same function.
"""

import argparse
import contextlib
import importlib.util
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gpu_workloads import SMALL, WORKLOADS
from harness import markdown
from steps import TORCH_MODES, Contender, in_turns


def measure(
    name: str, modes: list[str], small: bool, rounds: int
) -> tuple[list[list[str]], list[str]]:
    """The table's rows, and what each contender ran on."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        workload = f"{'small' if small else 'gpu'}:{name}"
        contenders = [
            stack.enter_context(Contender(sys.executable, mode, workload, folder)) for mode in modes
        ]
        with ThreadPoolExecutor(len(modes)) as pool:
            first = list(pool.map(lambda each: each.ask("timed", 4)[0], contenders))
        seconds = in_turns(contenders, rounds, 5)
        rows = []
        for each, first_step, times in zip(contenders, first, seconds, strict=True):
            low, median, high = np.percentile(times, [25, 50, 75]) * 1e3
            speed = f"{np.median(times) / np.median(seconds[0]):.2f}x" * (each.mode != "ferrax")
            step, peak = f"{median:.4g} ({low:.4g} to {high:.4g})", each.ask("peak") or np.nan
            rows.append([name, each.mode, step, speed, f"{first_step:.0f}", f"{peak / 2**30:.2f}"])
        return rows, [f"{each.ask('describe')} on {each.ask('device_name')}" for each in contenders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(SMALL):
        parser.error(f"no workload is named {unknown.pop()!r}")
    modes = ["ferrax", "jit_partial", *TORCH_MODES * bool(importlib.util.find_spec("torch"))]
    header = ["", "", "Step, ms (quartiles)", "Ferrax's speed", "First step, s", "Peak, GiB"]
    for name in args.workloads or WORKLOADS:  # printed one by one, so a time limit loses little
        rows, machines = measure(name, modes, args.small, args.rounds)
        print(
            "; ".join(dict.fromkeys(machines)), "", markdown(header, rows), "", sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
