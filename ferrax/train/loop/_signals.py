"""Delaying Ctrl-C and SIGTERM until a step has ended, so that the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class DeferredSignals:
    """Records the first signal for the loop to act on. A second one takes effect at once.

    Attributes:
        received: The number of the signal that is waiting, if there is one.
    """

    def __init__(self) -> None:
        self.received: int | None = None

    @contextlib.contextmanager
    def installed(self, sigterm: bool) -> Iterator[None]:
        """Defer SIGINT, and SIGTERM if `sigterm` is set. The user's own handlers stay in place."""
        can_defer = (
            threading.current_thread() is threading.main_thread() and jax.process_count() == 1
        )
        wanted = [signal.SIGINT, *[signal.SIGTERM] * sigterm] if can_defer else []
        replaced = [n for n in wanted if signal.getsignal(n) is _DEFAULT_HANDLERS[n]]

        def restore_handlers() -> None:
            for number in replaced:
                signal.signal(number, _DEFAULT_HANDLERS[number])

        def record(number: int, frame: Any) -> None:
            self.received = number
            restore_handlers()

        for number in replaced:
            signal.signal(number, record)
        try:
            yield
        finally:
            restore_handlers()

    def deliver(self) -> None:
        """Do what the waiting signal would have done."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            signal.raise_signal(self.received)
            raise SystemExit(128 + self.received)  # PID 1 in a container survives the signal
