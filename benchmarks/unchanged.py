"""The Flax models of `workloads.py` under `fx.grad` and `fx.compile`, against Flax's own."""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from harness import hardware, markdown, take_turns
from workloads import WORKLOADS, flax_gradient, step_with, with_optimizer

import ferrax as fx

# Two compilations of one program can differ by several percent, so each step is compiled often.
_COPIES = 5


def step_of(name: str, library: Any) -> Callable[[], Any]:
    step = step_with(functools.partial(flax_gradient, library=library))
    if library is fx:
        compiled = fx.compile(step, donate=True)
    else:
        compiled = nnx.jit(step, donate_argnums=(0, 1))
    state, batch = with_optimizer(WORKLOADS[name].model(nnx)), WORKLOADS[name].batch()
    return functools.partial(compiled, *jax.block_until_ready(state), *jax.device_put(batch))


def first_step_seconds(name: str, library: str) -> float:
    """In a new process, so that nothing is traced or compiled yet."""
    command = [sys.executable, __file__, name, f"--first-step={library}"]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def step_milliseconds(name: str, rounds: int) -> list[float]:
    """Ferrax's and Flax's. Each is the median over the copies."""
    steps = {f"{m.__name__} {i}": step_of(name, m) for i in range(_COPIES) for m in (fx, nnx)}
    times = [1e3 * timing.median for timing in take_turns(steps, rounds, warmup=2).values()]
    return [statistics.median(times[0::2]), statistics.median(times[1::2])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--first-step", choices=["ferrax", "flax"], help=argparse.SUPPRESS)
    args, rows = parser.parse_args(), []
    if args.first_step:
        step = step_of(args.names[0], fx if args.first_step == "ferrax" else nnx)
        start = time.perf_counter()
        jax.block_until_ready(step())
        print(time.perf_counter() - start)
        return
    for name in args.names:
        first = [first_step_seconds(name, library) for library in ("ferrax", "flax")]
        later = step_milliseconds(name, args.rounds)
        rows.append([name, *(f"**{a / b:.2f}** ({a:.3g} / {b:.3g})" for a, b in (later, first))])
    print(f"Ferrax / Flax, {hardware()}\n")
    print(markdown(["", "A step, ms", "The first step, s"], rows))


if __name__ == "__main__":
    main()
