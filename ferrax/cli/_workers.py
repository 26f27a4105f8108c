"""Worker processes that end with the command. A worker loads this before it imports JAX."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_the_command() -> bool:
    """Whether this process is `ferrax` or `python -m ferrax`, and not a program that calls `main`.

    A worker would run such a program again, and would lack the settings and the implementations
    that it has made.
    """
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    launcher = path.parent if path.name == "__main__.py" else path
    return launcher.name in ("ferrax", "ferrax.exe")


@contextlib.contextmanager
def processes(count: int) -> Iterator[Executor]:
    """A pool whose workers stop at once when the block is left, or when this process is killed."""
    # A fork would copy locks that JAX's threads hold.
    context = multiprocessing.get_context("spawn")
    watched, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _start, (watched,))
    with pool, watched, held:
        yield pool


def _start(watched: Any) -> None:
    def exit_when_closed() -> None:
        multiprocessing.connection.wait([watched])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command to handle
    threading.Thread(target=exit_when_closed, daemon=True).start()
    # Tracing makes many objects that live long, and looking for garbage among them at the default
    # rate takes about 5% of the time.
    gc.set_threshold(50_000)
