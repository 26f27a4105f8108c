"""Dispatching steps asynchronously, while still stopping at the first that is not finite.

Steps are queued without waiting for their results. At intervals the trainer waits for the queue,
checks that the state is finite, and writes a copy of it into the model. If the check fails, it
replays the steps since the previous copy one by one, up to the first that was not finite.
"""

import operator
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from flax import nnx

from ferrax import graph
from ferrax._util.nodes import is_variable
from ferrax.train.loop._objective import Means
from ferrax.train.loop._source import rows_in_batch
from ferrax.train.loop._step import Carry, Steps

# The queue is drained after this many steps, or sooner if their batches take much memory.
_MAX_QUEUED, _MIN_QUEUED, _MAX_QUEUED_BYTES = 100, 8, 2**28


class Trainer:
    """Holds the state of a run on its devices, and queues steps on it.

    Attributes:
        last_good: The state at the last check. Steps never overwrite it.
        means: The mean scores of the checked steps, since they were last reset.
        checked_steps: The number of batches up to the last check.
    """

    def __init__(self, model: nnx.Module, steps: Steps, rewrites: Any) -> None:
        self._model, self.steps, self._rewrites = model, steps, rewrites
        # Each entry is (batch, rows, scores). An update from accumulated gradients has no batch.
        self._queue: list[tuple[Any, int, Any]] = []
        self._queued_bytes = 0
        self._written_leaves: list[Any] = []
        self._written_params: list[tuple[Any, Any]] = []  # (variable, the value written to it)
        self.means = Means()
        self.checked_steps = 0
        self.compile_seconds = 0.0
        self.compiled_steps = 0
        self.reset(steps.start())

    def reset(self, carry: Carry) -> None:
        self.last_good, self._carry = carry, self.steps.copy(carry)
        self.write_to_model(self.weights())

    def weights(self) -> tuple[list[Any], list[Any]]:
        """The model's `params` and `state`. With `average=`, the parameters are the averages."""
        pairs = zip(
            self.last_good.average or self.last_good.params, self.last_good.params, strict=False
        )
        return [
            x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in pairs
        ], self.last_good.state

    def write_to_model(self, weights: tuple[list[Any], list[Any]]) -> None:
        self.steps.write(*weights)
        state = nnx.state(self._model)
        self._written_leaves = jax.tree.leaves(state)
        variables = jax.tree.leaves(state, is_leaf=is_variable)
        self._written_params = [
            (x, x.get_raw_value()) for x in variables if isinstance(x, nnx.Param)
        ]

    def adopt_changes(self) -> None:
        """Continue training from any values that a callback has assigned to the model."""
        now = jax.tree.leaves(nnx.state(self._model))
        if len(now) == len(self._written_leaves) and all(
            map(operator.is_, now, self._written_leaves)
        ):
            return
        params, state = self.steps.read()
        if average := self.last_good.average:
            # The model holds the averages, so a parameter is replaced only where the caller
            # has changed its average.
            pairs = zip(params, self.weights()[0], strict=True)
            same = [bool((a == b).all()) for a, b in pairs]
            average = [
                *(
                    old if s else x.astype(old.dtype)
                    for s, old, x in zip(same, average, params, strict=False)
                ),
                average[-1],
            ]
            params = [
                old if s else x
                for s, old, x in zip(same, self.last_good.params, params, strict=True)
            ]
        self.reset(self.last_good._replace(params=params, state=state, average=average))

    def train(self, batch: Any) -> jax.Array:
        rows = rows_in_batch(batch)
        self._carry, scores = self._timed(self.steps.train, self._carry, batch)
        self._queue.append((batch, rows, scores))
        self._queued_bytes += sum(x.nbytes for x in jax.tree.leaves(batch))
        return scores

    def update(self) -> None:
        self._carry = self._timed(self.steps.update, self._carry)
        self._queue.append((None, 0, None))

    def _timed(self, step: Callable[..., Any], *args: Any) -> Any:
        traces, start = self.steps.traces, time.perf_counter()
        result = step(*args)
        if self.steps.traces > traces:
            self.compile_seconds += time.perf_counter() - start
            self.compiled_steps += 1
        return result

    @property
    def is_check_due(self) -> bool:
        queued = len(self._queue)
        return queued >= _MAX_QUEUED or (
            queued >= _MIN_QUEUED and self._queued_bytes >= _MAX_QUEUED_BYTES
        )

    def check(self) -> None:
        """Wait for the queued steps, and write their result to the model. Raises if not finite."""
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        if not queue:
            return
        finite = self.steps.is_finite(self._carry)
        done = [(rows, np.asarray(scores)) for batch, rows, scores in queue if batch is not None]
        if not (finite and all(_step_was_finite(scores) for _, scores in done)):
            self._replay([batch for batch, *_ in queue])
        for rows, scores in done:
            self.means.add(dict(zip(self.steps.names, scores.tolist(), strict=False)), rows)
        self.checked_steps += len(done)
        self.last_good = self.steps.copy(self._carry)
        pairs = ((x.get_raw_value(), written) for x, written in self._written_params)
        was_assigned = any(now is not written and np.any(now != written) for now, written in pairs)
        self.write_to_model(self.weights())
        if was_assigned:
            warnings.warn(
                "Weights that were assigned to the model within an epoch have been dropped. "
                "Assign them through run.model, in a callback's on_step.",
                stacklevel=1,
            )

    def _replay(self, batches: list[Any]) -> NoReturn:
        last, what = None, "weights"
        for batch in batches:
            carry = self.steps.copy(self.last_good)
            if batch is None:
                carry = self.steps.update(carry)
            else:
                last, (carry, scores) = batch, self.steps.train(carry, batch)
                self.checked_steps += 1
                if not _step_was_finite(np.asarray(scores)):
                    what = "gradients" if np.isfinite(np.asarray(scores)[0]) else "loss"
                    break
            if not self.steps.is_finite(carry):
                break
            self.last_good = carry
        self.write_to_model(self.weights())
        raise self._diagnosis(last, what)

    def _diagnosis(self, batch: Any, what: str) -> Exception:
        report = None
        if batch is not None and jax.process_count() == 1:
            params, state, batch = jax.tree.map(
                np.asarray, (self.last_good.params, self.last_good.state, batch)
            )
            with jax.set_mesh(None):
                model = self.steps.module(*jax.device_put((params, state)))
                try:  # outside jit, ops see values and can name a label that is out of range
                    self.steps.scores(nnx.clone(model), batch)
                except ValueError as op_error:
                    op_error.add_note(
                        f"At step {self.checked_steps}. The model has the weights from before it."
                    )
                    return op_error

                def loss(model: Any, batch: Any) -> Any:
                    return self.steps.scores(model, batch)["loss"]

                report = graph.find_nan(loss, model, batch, rewrites=self._rewrites)
        if report and report.phase == "backward":
            what = "gradients"
        advice = "Look for NaN or infinity in the data, or lower the learning rate."
        error = FloatingPointError(
            f"The {what} stopped being finite at step {self.checked_steps}. The model has the "
            f"weights from before that step. {advice}" + (f"\n{report}" if report else "")
        )
        error.report = report  # type: ignore[attr-defined]
        return error


def _step_was_finite(scores: np.ndarray) -> bool:
    return bool(np.isfinite(scores[0]) and not scores[-1])
