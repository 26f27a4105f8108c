"""Logging a run for TensorBoard."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

import jax

from ferrax._util.arguments import require_whole
from ferrax._util.files import PathLike
from ferrax.train._callbacks import Callback
from ferrax.train._run import Run


class TensorBoard(Callback):
    """Write each step's scores as `step/NAME`, and each epoch's as `epoch/NAME`.

    Both are plotted against the step. It needs the extra `tensorboard`, and never makes a step
    wait. With several processes only the first one writes.

    Args:
        folder: The folder to give to `tensorboard --logdir`. A resumed run continues its curves,
            and TensorBoard hides what was logged after the checkpoint. Use one folder for each run.
        every: Log only one step in this many.
    """

    def __init__(self, folder: PathLike, *, every: int = 1) -> None:
        require_whole(every=every)
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise ImportError(
                "This callback needs TensorBoard. Run: pip install tensorboard"
            ) from None
        self._events, self._new_writer = event_pb2, EventFileWriter
        self._folder, self._every = os.fspath(folder), every
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        if jax.process_index() == 0:
            self._writer = self._new_writer(self._folder, max_queue_size=1000, flush_secs=10)
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            self._writer.add_event(self._event(run.step + 1, session_log=start))

    def on_scores(self, run: Run, step: int, scores: dict[str, float]) -> None:
        if step % self._every == 0:
            self._add("step", step, {**scores, "rows_per_second": run.rows_per_second or math.nan})
        # The scores catch up whenever the run may end, as it does on a signal.
        if self._writer and step == run.step:
            self._writer.flush()

    def on_epoch(self, run: Run) -> None:
        self._add("epoch", run.step, run.scores)
        if self._writer:
            self._writer.flush()

    def _close(self) -> None:
        """`fit` calls this however the run ends."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _add(self, group: str, step: int, scores: Mapping[str, float]) -> None:
        if self._writer:
            event = self._event(step)
            for name, value in scores.items():
                if not math.isnan(value):  # as grad_norm is, between two accumulated updates
                    event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
            self._writer.add_event(event)

    def _event(self, step: int, **content: Any) -> Any:
        return self._events.Event(wall_time=time.time(), step=step, **content)
