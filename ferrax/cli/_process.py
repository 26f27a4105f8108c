"""Settings of the whole process, which make the language commands start and run sooner.

A program that calls `main` keeps its own: only the `ferrax` command gets any that outlast the call.
"""

import atexit
import contextlib
import gc
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from ferrax.cli._workers import is_the_command

_RESTARTED = "FERRAX_RESTARTED"


def is_ours() -> bool:
    """Whether Python was started to run this command, unlike IPython with `%run -m ferrax`."""
    if not (is_the_command() and sys.orig_argv):
        return False
    launcher, *words = sys.orig_argv[-len(sys.argv) :]
    return Path(launcher).stem == "ferrax" and words == sys.argv[1:]


def prepare() -> None:
    """Call this before any work, as it may start the command again in the same process."""
    if not is_ours():
        return
    _restart_with_huge_pages()
    # Importing and tracing make millions of objects that live long. By default Python would search
    # them for garbage every few thousand objects, and again as it exits.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _restart_with_huge_pages() -> None:
    """On a CPU, XLA allocates a step's temporaries at each call, and glibc maps fresh pages.

    In pages of 2 MiB, that takes 512 times fewer faults. Keeping the freed block, as `mallopt`
    can, is no faster, and fragments the heap, which raises the peak by a third or more. glibc
    reads this setting only as a process starts, and ignores it before 2.35.
    """
    # glibc removes GLIBC_TUNABLES for a Python with capabilities, so it cannot mark the restart.
    if os.environ.pop(_RESTARTED, None) or "GLIBC_TUNABLES" in os.environ:
        return
    if platform.libc_ver()[0] == "glibc":
        settings = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", _RESTARTED: "1"}
        with contextlib.suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)


@contextlib.contextmanager
def quiet_libraries(command: str) -> Iterator[None]:
    """Within this, libraries that start leave out misleading messages, unless the user asks."""
    wanted = {"TRANSFORMERS_VERBOSITY": "error"}  # or it says that PyTorch is missing
    if command in ("finetune", "plan"):
        # XLA takes offloaded arrays for the device's, and logs errors about a step that fits.
        wanted["TF_CPP_MIN_LOG_LEVEL"] = "3"
    added = {name: x for name, x in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def without_pytorch() -> Iterator[None]:
    """transformers imports PyTorch if it finds it, which takes seconds and 400 MiB.

    It looks only once, so from then on it acts as if PyTorch were not installed.
    """
    if not is_ours() or "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
