"""The command's store for JAX's persistent compilation cache.

JAX's own store writes in place, never replaces a damaged entry, and with zstd has no checksum. To
bound its size it takes a lock, which one suspended run can hold against all others.
"""

import contextlib
import hashlib
import os
import platform
import re
import stat
from pathlib import Path

import jax

from ferrax._util.files import cache_folder, replacing
from ferrax._util.internals import keep_compiled_programs
from ferrax.cli._workers import usable_cores

_MAX_BYTES = 2**30
_MAX_FILES = 1000  # as each write lists them all
_DIGEST_BYTES = hashlib.sha256().digest_size
# The lines of /proc/cpuinfo that say which code a processor can run, on x86 and ARM.
_CPU_LINES = re.compile(rb"^(?:model name|flags|CPU part|Features)\s*:.*", re.MULTILINE)


def use_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX's variables say otherwise."""
    options = jax.config.values
    # Dozens of small programs add up to seconds.
    _set_default("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not options["jax_enable_compilation_cache"]:
        return
    if (folder := _private_folder()) is None:
        return
    # XLA's own files would have no bound or checksum.
    _set_default("jax_persistent_cache_enable_xla_caches", "none")
    limit = options["jax_compilation_cache_max_size"]
    keep_compiled_programs(Programs(folder, _machine(), _MAX_BYTES if limit < 0 else limit), folder)


def _set_default(option: str, value: object) -> None:
    if option.upper() not in os.environ:
        jax.config.update(option, value)


class Programs:
    """A folder with a file for each compiled program. Any number of processes may share it.

    A file that cannot be read or written, or that fails its checksum, only costs a compilation.

    Args:
        folder: One that nobody else can write to.
        machine: Programs that were stored with another value of this are not found.
        max_bytes: Beyond this size, the files that were used longest ago are deleted.
    """

    def __init__(self, folder: Path, machine: bytes, max_bytes: int) -> None:
        self._folder, self._machine, self._max_bytes = folder, machine, max_bytes

    def get(self, key: str) -> bytes | None:
        file = self._file(key)
        try:
            content = file.read_bytes()
        except OSError:
            return None
        digest, program = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != _digest(file, program):
            return None
        with contextlib.suppress(OSError):
            os.utime(file)
        return program

    def put(self, key: str, program: bytes) -> None:
        file = self._file(key)
        if _DIGEST_BYTES + len(program) <= self._max_bytes:
            with contextlib.suppress(OSError), replacing(file) as draft:
                draft.write_bytes(_digest(file, program) + program)
        with contextlib.suppress(OSError):
            self._evict()

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(self._machine + key.encode()).hexdigest()

    def _evict(self) -> None:
        """The drafts that killed runs have left are counted and deleted too."""
        files = {}
        for file in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another run has deleted it
                files[file] = file.lstat()
        total = 0
        for count, file in enumerate(sorted(files, key=lambda x: -files[x].st_mtime_ns), 1):
            total += files[file].st_size
            if total > self._max_bytes or count > _MAX_FILES:
                with contextlib.suppress(OSError):
                    file.unlink()


def _digest(file: Path, program: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + program).digest()


def _private_folder() -> Path | None:
    """`None` if it cannot be made, or if another user could put code there."""
    try:
        folder = cache_folder() / "programs"
        for path in (folder.parent, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
            found = path.stat()
            is_open = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if os.name == "posix" and (is_open or found.st_uid != os.geteuid()):
                return None
    except (OSError, RuntimeError):  # the latter if the user has no home folder
        return None
    return folder


def _machine() -> bytes:
    """XLA compiles for this processor and its cores, and other machines may share the folder."""
    try:
        lines = set(_CPU_LINES.findall(Path("/proc/cpuinfo").read_bytes()))
    except OSError:
        lines = set()
    return repr((platform.machine(), usable_cores(), sorted(lines) or platform.node())).encode()
