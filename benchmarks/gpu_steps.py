"""One training step of each GPU workload on Ferrax, Flax NNX and PyTorch, run and timed.

The contenders of a workload compile at the same time, each in its own process, and then take turns.
`tests/torch/test_gpu_workloads.py` confirms that their models compute the same function.
"""

import argparse
import contextlib
import importlib.util
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from gpu_workloads import SMALL, WORKLOADS
from harness import markdown
from steps import TORCH_MODES, Contender, in_turns

from ferrax._util.files import replacing


def warmed_up(contender: Contender) -> float | None:
    """The seconds of its first step, or `None` if it fails, which must not stop the others."""
    try:
        return contender.ask("timed", 4)[0]
    except SystemExit as error:
        print(error, file=sys.stderr)
        return None


def measure(name: str, modes: list[str], small: bool, rounds: int) -> dict[str, Any]:
    """The figures of each contender, or `None` for one that failed."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        workload = f"{'small' if small else 'gpu'}:{name}"
        contenders = [
            stack.enter_context(Contender(sys.executable, mode, workload, folder)) for mode in modes
        ]
        with ThreadPoolExecutor(len(modes)) as pool:
            first = dict(zip(contenders, pool.map(warmed_up, contenders), strict=True))
        running = [each for each in contenders if first[each] is not None]
        results: dict[str, Any] = dict.fromkeys(modes)
        for each, times in zip(running, in_turns(running, rounds, 5), strict=True):
            results[each.mode] = {
                "ran_on": f"{each.ask('describe')} on {each.ask('device_name')}",
                "quartiles_s": np.percentile(times, [25, 50, 75]).tolist(),
                "first_step_s": first[each],
                "peak_bytes": each.ask("peak"),
            }
        return results


def table(name: str, results: dict[str, Any]) -> str:
    def cells(mode: str, result: Any) -> list[str]:
        if result is None:
            return ["failed", "", "", ""]
        low, median, high = np.multiply(result["quartiles_s"], 1e3)
        ours = results["ferrax"] if mode != "ferrax" else None
        return [
            f"{median:.4g} ({low:.4g} to {high:.4g})",
            f"{result['quartiles_s'][1] / ours['quartiles_s'][1]:.2f}x" if ours else "",
            f"{result['first_step_s']:.0f}",
            f"{(result['peak_bytes'] or np.nan) / 2**30:.2f}",
        ]

    header = ["", "", "Step, ms (quartiles)", "Ferrax's speed", "First step, s", "Peak, GiB"]
    rows = [[name, mode, *cells(mode, result)] for mode, result in results.items()]
    machines = dict.fromkeys(result["ran_on"] for result in results.values() if result)
    return f"{'; '.join(machines)}\n\n{markdown(header, rows)}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(SMALL):
        parser.error(f"no workload is named {unknown.pop()!r}")
    modes = ["ferrax", "jit_partial", *TORCH_MODES * bool(importlib.util.find_spec("torch"))]
    results = {}
    for name in args.workloads or WORKLOADS:  # saved one by one, so a time limit loses little
        results[name] = measure(name, modes, args.small, args.rounds)
        print(table(name, results[name]), flush=True)
        if args.json:
            with replacing(args.json) as draft:
                draft.write_text(json.dumps(results, indent=1))
    return int(any(None in each.values() for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
