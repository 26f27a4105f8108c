"""How long a checkpoint of 400 MB holds up training, and how long it takes to write."""

import tempfile
import time
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from harness import hardware, markdown

import ferrax as fx

_WIDTH, _LAYERS, _EVERY, _SAVES = 2048, 8, 40, 4  # with Adam, 12 bytes for each of 33.6M weights


class Clock(fx.train.Callback):
    """Records when each step ends. It waits for the step, so none hides a stall."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}

    def on_step(self, run: fx.train.Run) -> None:
        assert np.isfinite(run.scores["loss"])
        self.ends[run.step] = time.time()


def measure(folder: Path) -> list[list[float]]:
    """For each save, the seconds that it adds to the next step, and until it is on the disk."""
    rngs, clock = nnx.Rngs(0), Clock()
    model = nnx.Sequential(*(nnx.Linear(_WIDTH, _WIDTH, rngs=rngs) for _ in range(_LAYERS)))
    x = np.random.default_rng(0).normal(size=(8 * _EVERY * _SAVES + 16, _WIDTH)).astype(np.float32)
    fx.fit(
        model,
        (x, x),
        loss=fx.losses.mse,
        optimizer=optax.adam(1e-5),
        epochs=1,
        batch_size=8,
        callbacks=[clock],
        checkpoint_dir=folder,
        checkpoint_every=_EVERY,
        progress=False,
    )
    usual = np.median(np.diff(list(clock.ends.values())))
    rows = []
    for record in sorted(folder.glob("step-*/run.json"))[:-1]:
        step = int(record.parent.name.removeprefix("step-"))
        start = clock.ends[step]
        rows.append([clock.ends[step + 1] - start - usual, record.stat().st_mtime - start])
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        seconds = measure(Path(temporary))
    table = [
        [f"{stall:.2f} s", f"{whole:.2f} s", f"{stall / whole:.0%}"] for stall, whole in seconds
    ]
    print(hardware(), markdown(["Stall", "Whole save", "Share"], table), sep="\n")
