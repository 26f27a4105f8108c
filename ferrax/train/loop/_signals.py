"""Delaying Ctrl-C and SIGTERM until a step has ended, so that the run can be saved."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
# A launcher may pass on a SIGTERM that the whole group got, so one this soon is not a second one.
_ECHO_SECONDS = 5
# JAX's sync point needs consecutive numbers for the life of the process, across calls and resumes.
_polls = itertools.count()


class DeferredSignals:
    """Records the first signal for the loop to act on. A second one takes effect at once.

    Attributes:
        is_waiting: The loop must save, and then call `deliver`.
    """

    def __init__(self) -> None:
        self.is_waiting = False
        self._received: int | None = None
        self._worker_error: Exception | None = None
        self._uses_sync_point = self._guards_workers = False
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self, sigterm: bool, data: Sequence[Any]) -> Iterator[None]:
        """Defer SIGINT, and SIGTERM if `sigterm` is set. The user's own handlers stay in place.

        With several processes JAX catches SIGTERM, and any DataLoader in `data` must outlive it.
        """
        with self._cleanup:
            if jax.process_count() > 1:
                self._uses_sync_point = (
                    sigterm and jax.config.values["jax_enable_preemption_service"]
                )
                if self._uses_sync_point:
                    self._cleanup.enter_context(_workers_ignoring_sigterm(data))
            elif threading.current_thread() is threading.main_thread():
                self._guards_workers = sigterm and hasattr(signal, "SIGCHLD")
                self._defer([signal.SIGINT, *[signal.SIGTERM] * sigterm])
            yield

    def _defer(self, numbers: Sequence[int]) -> None:
        first_at = 0.0

        def record(number: int, frame: Any) -> None:
            nonlocal first_at
            if self._received is None:
                self._received, self.is_waiting, first_at = number, True, time.monotonic()
            elif number == signal.SIGINT or time.monotonic() - first_at > _ECHO_SECONDS:
                signal.signal(number, _DEFAULT_HANDLERS[number])
                signal.raise_signal(number)

        for number in numbers:
            if signal.getsignal(number) is _DEFAULT_HANDLERS[number]:
                self._cleanup.callback(signal.signal, number, signal.signal(number, record))

    def poll(self) -> bool:
        """Return `is_waiting`. All processes must call this at the same steps, and then agree."""
        if self._uses_sync_point and multihost_utils.reached_preemption_sync_point(next(_polls)):
            self._received, self.is_waiting = signal.SIGTERM, True
        if self._guards_workers:
            self._defer_worker_errors()
        return self.is_waiting

    def _defer_worker_errors(self) -> None:
        """Wrap the SIGCHLD handler that PyTorch installs with its first DataLoader worker.

        When a worker dies, it raises wherever the main thread is, in a step or in a save too.
        """
        handler = signal.getsignal(signal.SIGCHLD)
        if not callable(handler):
            return

        def on_child_exit(number: int, frame: Any) -> None:
            try:
                handler(number, frame)
            except RuntimeError as error:
                self._worker_error, self.is_waiting = error, True

        self._guards_workers = False
        signal.signal(signal.SIGCHLD, on_child_exit)

        @self._cleanup.callback
        def unwrap() -> None:
            if signal.getsignal(signal.SIGCHLD) is on_child_exit:
                signal.signal(signal.SIGCHLD, handler)

    def deliver(self) -> None:
        """Do what the waiting signal would have done."""
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt from None
        if self._received:
            if not self._uses_sync_point:
                signal.signal(self._received, signal.SIG_DFL)
                signal.raise_signal(self._received)
            raise SystemExit(128 + self._received)  # PID 1 in a container survives the signal
        if self._worker_error:
            raise self._worker_error


@contextlib.contextmanager
def _workers_ignoring_sigterm(data: Sequence[Any]) -> Iterator[None]:
    """Keep DataLoaders' workers alive, as the processes train on until they agree on a step."""
    loaders = {x: x.worker_init_fn for x in data if hasattr(x, "worker_init_fn")}
    is_training = multiprocessing.RawValue("b", True)
    for loader, own in loaders.items():
        loader.worker_init_fn = functools.partial(_start_worker, is_training, own)
    try:
        yield
    finally:
        is_training.value = False  # Python ends the remaining workers with SIGTERM when it exits
        for loader, own in loaders.items():
            loader.worker_init_fn = own


def _start_worker(is_training: Any, own: Any, worker: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: is_training.value or os._exit(0))
    if own is not None:
        own(worker)
