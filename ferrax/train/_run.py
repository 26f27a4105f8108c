"""The loop of `fit`, and what its callbacks see of it."""

import contextlib
import dataclasses
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferrax.train._callbacks import Callback
from ferrax.train._evaluate import Scorer
from ferrax.train._history import History
from ferrax.train.checkpoints._store import Store
from ferrax.train.checkpoints._structure import Layout
from ferrax.train.loop._objective import Count, Means
from ferrax.train.loop._progress import Display
from ferrax.train.loop._sharding import shard_batch
from ferrax.train.loop._source import Source, fingerprint
from ferrax.train.loop._trainer import Trainer

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run is asked to do."""

    source: Source
    validation: Source | None
    scorer: Scorer
    epochs: int
    accumulate: int
    callbacks: Sequence[Callback]
    mesh: Any
    store: Store | None
    checkpoint_every: int | None
    order: dict[str, Any]  # the settings that decide which rows each step sees


class Run:
    """A run of `fit` in progress, as callbacks get it.

    Attributes:
        epoch: The epochs finished.
        step: The batches finished, over all epochs.
        history: The scores of the finished epochs.
    """

    def __init__(self, model: nnx.Module, trainer: Trainer, plan: Plan, /) -> None:
        self.epoch = self.step = 0
        self.history = History()
        self._model, self._trainer, self._plan = model, trainer, plan
        self._place = 0  # batches finished in this epoch
        self._stopped = self._model_was_read = False
        self._kept: Any = None
        self._caller = self._keeper = ""  # the class of the callback that runs, and that kept them
        self._scores: Any = {}
        self._batch: Any = None
        self._expected: int | None = None  # the fingerprint of the batch before a checkpoint
        self._saved = (0, 0, time.monotonic())
        self._signal: int | None = None
        self._rescue: Callable[[], None] | None = None  # saves a state to resume from, if any

    @property
    def model(self) -> Any:
        """The model, with the weights as they are now. Values assigned to it are trained on."""
        self._trainer.check()
        self._model_was_read = True
        return self._model

    @property
    def scores(self) -> dict[str, float]:
        """The loss and metrics of the batch or the epoch that has just ended."""
        if isinstance(self._scores, dict):
            return dict(self._scores)
        pairs = zip(self._trainer.steps.names, np.asarray(self._scores).tolist(), strict=False)
        return {name: value for name, value in pairs if not isinstance(name, Count)}

    def stop(self) -> None:
        """End the run before its next step."""
        self._stopped = True

    def keep_weights(self) -> None:
        """Make the present weights those that the model ends with. Checkpoints hold them too,
        for a resumed run that has the same class of callback."""
        self._trainer.check()
        self._trainer.adopt_changes()
        self._kept, self._keeper = self._trainer.weights(), self._caller

    def _call(self, callbacks: Sequence[Callback], hook: str) -> None:
        # Between epochs the model is up to date, also for a callback that holds it by itself.
        self._model_was_read = bool(callbacks) and hook != "on_step"
        for callback in callbacks:
            self._caller = type(callback).__name__
            getattr(callback, hook)(self)
        if self._model_was_read:
            self._model_was_read = False
            self._trainer.adopt_changes()

    def _go(self, display: Display) -> History:
        plan, trainer = self._plan, self._trainer
        self._resume()
        first, seconds = self.step, 0.0
        with self._signals_deferred(), self._work_kept():
            self._call(plan.callbacks, "on_start")
            while self.epoch < plan.epochs and not self._stopped:
                start = time.perf_counter()
                finished = self._train_epoch(display)
                seconds += time.perf_counter() - start
                if finished:
                    self._end_epoch(display)
                self._rescue = None
                self._save()
                self._obey_signal()
        if self._kept is not None:
            trainer.publish(self._kept)
        for callback in plan.callbacks:
            callback.on_end(self)
        self.history.compile_seconds = trainer.compile_seconds
        if (warm := self.step - first - trainer.compiled_steps) > 0:
            self.history.step_seconds = (seconds - trainer.compile_seconds) / warm
        return self.history

    def _train_epoch(self, display: Display) -> bool:
        plan, trainer = self._plan, self._trainer
        watching = [c for c in plan.callbacks if type(c).on_step is not Callback.on_step]
        self._rescue = save = self._save
        for batch in self._batches():
            placed = batch
            if plan.mesh is not None:
                placed = shard_batch(batch, plan.mesh, local=plan.source.arrays is None)
            self._scores = trainer.train(placed)
            self._batch, self._rescue = batch, None
            self.step, self._place = self.step + 1, self._place + 1
            if plan.accumulate > 1 and self._place % plan.accumulate == 0:
                trainer.update()
            if trainer.is_due:
                trainer.check()
            if watching:
                self._call(watching, "on_step")
            display.step(self.epoch, self._place, trainer.means)
            if self._stopped or self._signal:
                trainer.check()
                return False
            if plan.store and self._is_checkpoint_due() and self._place != plan.source.length:
                self._save()
            self._rescue = save
        self._rescue = None
        if self._place % plan.accumulate:
            trainer.update()
        trainer.check()
        return True

    def _batches(self) -> Iterator[Any]:
        if self._expected is None or not self._place:
            return self._plan.source.epoch(self.epoch, self._place)
        batches = self._plan.source.epoch(self.epoch, self._place - 1)
        if fingerprint(next(batches, None)) != self._expected and jax.process_index() == 0:
            warnings.warn(
                "The batches differ from those before the checkpoint, so this run will not match "
                "an unbroken one. Pass a function of the epoch that seeds its own shuffling.",
                stacklevel=1,
            )
        self._expected = None
        return batches

    def _end_epoch(self, display: Display) -> None:
        plan, scores = self._plan, self._trainer.means.result()
        self._rescue = self._saver()  # a resumed run would validate and call the callbacks again
        if plan.validation is not None:
            scores |= {f"val_{k}": v for k, v in plan.scorer(self._model, plan.validation).items()}
        self.history._append(scores)
        self._trainer.means, self._scores = Means(), scores
        self.epoch, self._place, self._batch = self.epoch + 1, 0, None
        display.epoch(self.epoch, scores)
        self._call(plan.callbacks, "on_epoch")

    def _is_checkpoint_due(self) -> bool:
        if self._plan.checkpoint_every:
            return self.step % self._plan.checkpoint_every == 0
        # The clocks of several processes would disagree.
        waited = time.monotonic() - self._saved[2]
        return waited > _SECONDS_BETWEEN_CHECKPOINTS and jax.process_count() == 1

    def _named(self, kept: Any) -> dict[str, Any]:
        carry = self._trainer.good
        labels = jax.tree.leaves(self._trainer.steps.labels(carry))
        named = dict(zip(labels, jax.tree.leaves(carry), strict=True))
        return named | {f"kept.{k}": x for k, x in zip(labels, jax.tree.leaves(kept), strict=False)}

    def _save(self) -> None:
        self._trainer.check()
        if save := self._saver():
            save()

    def _saver(self) -> Callable[[], None] | None:
        """A function that saves the run as it is now, unless there is no need."""
        store, moment = self._plan.store, (self.epoch, self.step)
        if store is None or self._saved[:2] == moment:
            return None
        notes = {
            "epoch": self.epoch,
            "step": self.step,
            "place": self._place,
            "batch": fingerprint(self._batch),
            "order": self._plan.order,
            "data": self._plan.source.sample(),
            "loader": self._plan.source.random_state(self._place > 0),
            "keeper": self._keeper,
            "means": dataclasses.asdict(self._trainer.means),
            "history": {name: list(values) for name, values in self.history.items()},
        }
        arrays = self._named(self._kept)

        def save() -> None:
            store.save(moment[1], arrays, self._layout(), notes)
            self._saved = *moment, time.monotonic()

        return save

    def _layout(self) -> Layout:
        return Layout.of(self._model, ("model.", "kept.model."))

    def _resume(self) -> None:
        plan, trainer = self._plan, self._trainer
        if plan.store is None:
            return

        def same_order(notes: Any) -> None:
            if not isinstance(notes, dict) or "order" not in notes:
                raise ValueError(f"{plan.store} was not written by fit. Use another folder.")
            for name, value in plan.order.items():
                if (was := notes["order"].get(name)) != value:
                    raise ValueError(
                        f"The run in {plan.store} had {name} {was!r}, and this one has {value!r}. "
                        "Resume it with the same, or use another checkpoint_dir."
                    )

        weights = trainer.weights()
        found = plan.store.restore(self._named(weights), self._layout(), same_order, "kept.")
        if found is None:
            return
        arrays, notes = found
        labels = trainer.steps.labels(trainer.good)
        trainer.reset(jax.tree.map(arrays.__getitem__, labels))
        if notes["data"] != plan.source.sample():
            warnings.warn(
                f"The run in {plan.store} was trained on other arrays. It resumes.", stacklevel=1
            )
        if notes["keeper"] in [type(callback).__name__ for callback in plan.callbacks]:
            self._keeper = notes["keeper"]
            self._kept = jax.tree.map(lambda name: arrays[f"kept.{name}"], tuple(labels[:2]))
        self.epoch, self.step, self._place = notes["epoch"], notes["step"], notes["place"]
        self._expected, self._saved = notes["batch"], (self.epoch, self.step, time.monotonic())
        trainer.means, trainer.checked = Means.restored(notes["means"]), self.step
        self.history = History(notes["history"])
        plan.source.set_random_state(notes.get("loader", []))
        if not self._place:
            self._expected = None

    @contextlib.contextmanager
    def _work_kept(self) -> Iterator[None]:
        """An error in the data, in validation or after an epoch loses no finished step."""
        try:
            yield
        except Exception as error:
            saved = self._saved
            if self._rescue and jax.process_count() == 1:  # other processes would not join in
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self._rescue()
            if self._saved != saved:
                error.add_note(f"The run was saved at step {self.step}, and resumes from there.")
            raise

    @contextlib.contextmanager
    def _signals_deferred(self) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM wait for the end of a step. A second one does not wait."""
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        alone = threading.current_thread() is threading.main_thread() and jax.process_count() == 1
        wanted = [signal.SIGINT, *[signal.SIGTERM] * bool(self._plan.store)] if alone else []
        taken = [number for number in wanted if signal.getsignal(number) is usual[number]]

        def release() -> None:
            for number in taken:
                signal.signal(number, usual[number])  # type: ignore[arg-type]

        def note(number: int, frame: Any) -> None:
            self._signal = number
            release()

        for number in taken:
            signal.signal(number, note)
        try:
            yield
        finally:
            release()

    def _obey_signal(self) -> None:
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal:
            signal.raise_signal(self._signal)
            raise SystemExit(128 + self._signal)  # the first process of a container outlives it
