"""Giving the memory that XLA's compiler has freed back to the system.

glibc keeps it, 350 to 600 MiB for a small language model. A step on a CPU cannot reuse it, as its
temporaries are one large block that is mapped afresh, so the process would peak that much higher.
"""

import ctypes
import functools
import platform
from typing import Any

import jax

_COMPILED = "/jax/core/compile/backend_compile_duration"
_SECONDS = 1.0  # a shorter compilation leaves little, and is not worth a pass over the heap


@functools.cache
def trim_after_compiling() -> None:
    """From now on, trim the heap between a long compilation and the program's first run."""
    if platform.libc_ver()[0] != "glibc":
        return

    def listener(event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILED and duration_secs >= _SECONDS:
            ctypes.CDLL(None).malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(listener)
