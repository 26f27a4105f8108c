"""Compares fx.value_and_grad with JAX on generated programs. Exits with 1 if they differ."""

import argparse
import contextlib
import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

# The tests' settings must be made before JAX is imported, here and in each worker.
_SETTINGS = "conftest"
_SEEDS_A_TASK = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m generated", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes to use")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a seed's script and exit")
    parser.add_argument("--case", type=int, default=0, help="the inputs that this script uses")
    options = parser.parse_args()
    importlib.import_module(_SETTINGS)
    from generated.programs import generate
    from generated.reports import described, judge_seeds, summary

    if options.show is not None:
        print(generate(options.show).script(options.case))
        return 0
    seeds, start, reports = range(options.first, options.first + options.seeds), time.time(), []
    tasks = [seeds[i : i + _SEEDS_A_TASK] for i in range(0, len(seeds), _SEEDS_A_TASK)]
    with contextlib.ExitStack() as stack:
        run = map
        if options.jobs > 1:
            spawn = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(options.jobs, spawn, importlib.import_module, (_SETTINGS,))
            run = stack.enter_context(pool).map
        for finished in run(judge_seeds, tasks):
            reports += finished
            for report in finished:
                if report.differences:
                    print(described(report), flush=True)
            print(f"{len(reports)} of {len(seeds)} in {time.time() - start:.0f} s", file=sys.stderr)
    print(summary(reports))
    return int(any(report.differences for report in reports))


if __name__ == "__main__":
    sys.exit(main())
