"""A training step of an LSTM or a GRU against PyTorch's, at small, odd and large sizes.

A step is the layer, a linear layer to 10 classes, cross-entropy, the backward pass and AdamW, in
float32. The loss is at every step of the sequences, or at the last. PyTorch runs eagerly, as
`torch.compile` does not trace its recurrent layers, with oneDNN and fused AdamW. It is timed with
one thread and with all, and the faster counts.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from harness import hardware, markdown, take_turns
from workloads import ferrax_gradient, step_with, with_optimizer

import ferrax as fx

CLASSES = 10
# The threads of the contender before keep spinning for some milliseconds. So a turn takes steps
# for this many seconds, and its first one does not count.
TURN = 0.04


class Case(NamedTuple):
    layer: str
    batch: int
    steps: int
    inputs: int
    hidden: int


CASES = [
    Case("LSTM", 1, 100, 32, 128),
    Case("LSTM", 4, 200, 16, 64),
    Case("LSTM", 7, 50, 33, 100),
    Case("LSTM", 16, 100, 64, 128),
    Case("LSTM", 20, 35, 200, 200),
    Case("LSTM", 50, 60, 40, 150),
    Case("LSTM", 5, 40, 128, 512),
    Case("LSTM", 64, 100, 64, 256),
    Case("GRU", 7, 50, 33, 100),
    Case("GRU", 32, 50, 64, 256),
]


class Model(nnx.Module):
    def __init__(self, case: Case, every_step: bool, rngs: nnx.Rngs) -> None:
        self.rnn = getattr(fx.nn, case.layer)(case.inputs, case.hidden, rngs=rngs)
        self.top, self.every_step = fx.nn.Linear(case.hidden, CLASSES, rngs=rngs), every_step

    def __call__(self, x: jax.Array) -> jax.Array:
        outputs = self.rnn(x)[0]
        return self.top(outputs if self.every_step else outputs[:, -1])


def ferrax_step(model: Model, x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    step = fx.compile(step_with(ferrax_gradient), donate=True)
    arguments = *with_optimizer(model), *jax.device_put((x, y))
    return lambda: float(step(*arguments))


def torch_step(case: Case, like: Model, x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    rnn = getattr(torch.nn, case.layer)(case.inputs, case.hidden, batch_first=True)
    top = torch.nn.Linear(case.hidden, CLASSES)
    kernels = {
        rnn.weight_ih_l0: like.rnn.dense_i.kernel,
        rnn.weight_hh_l0: like.rnn.dense_h.kernel,
        top.weight: like.top.kernel,
    }
    parameters = [*rnn.parameters(), *top.parameters()]
    for p in parameters:  # Ferrax's biases start at 0
        p.data.copy_(torch.tensor(np.asarray(kernels[p][...]).T) if p in kernels else 0)
    optimizer = torch.optim.AdamW(parameters, weight_decay=1e-4, fused=True)
    inputs, labels = torch.from_numpy(x), torch.from_numpy(y).long().flatten()

    def step() -> float:
        optimizer.zero_grad()
        outputs = rnn(inputs)[0]
        logits = top(outputs if like.every_step else outputs[:, -1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def turn(step: Callable[[], float], seconds: list[float], threads: int = 0) -> None:
    if threads:
        torch.set_num_threads(threads)
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] < marks[0] + TURN:
        step()
        marks.append(time.perf_counter())
    seconds.append(float(np.median(np.diff(marks)[1:])))


def measure(case: Case, every_step: bool, rounds: int) -> tuple[float, float]:
    """The seconds of Ferrax's step, and of PyTorch's."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(case.batch, case.steps, case.inputs)).astype(np.float32)
    y = rng.integers(0, CLASSES, x.shape[: 1 + every_step], np.int32)
    model = Model(case, every_step, nnx.Rngs(0))
    theirs, ours = torch_step(case, model, x, y), ferrax_step(model, x, y)
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, err_msg="the models differ")
    seconds: dict[int, list[float]] = {threads: [] for threads in (0, 1, os.cpu_count() or 1)}
    turns = {
        str(threads): functools.partial(turn, theirs if threads else ours, found, threads)
        for threads, found in seconds.items()
    }
    take_turns(turns, rounds, warmup=0)
    ferrax, *others = (float(np.median(found)) for found in seconds.values())
    return ferrax, min(others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rows = parser.parse_args().rounds, []
    for case in CASES:
        times = [measure(case, every_step, rounds) for every_step in (True, False)]
        cells = [f"{b / a:.2f}x ({1e3 * a:.1f} / {1e3 * b:.1f})" for a, b in times]
        rows.append([*map(str, case), *cells])
    print(f"{hardware()}, PyTorch {torch.__version__}")
    print("Speed against PyTorch (ms: Ferrax / PyTorch)\n")
    header = ["Layer", "Batch", "Steps", "Inputs", "Hidden", "Loss at every step", "At the last"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
