"""A folder of checkpoints that stays valid if a write is interrupted at any point.

ferrax-checkpoints      an empty file that marks the folder, and that a run locks
step-000001200/         written under another name, and renamed when complete
    run.json            the format version, each array's name, type and checksum, and notes
    arrays/             the arrays, written by Orbax
"""

import contextlib
import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from ferrax._util.files import PathLike
from ferrax.train.checkpoints._structure import Structure

_VERSION = 1
_MARKER_FILE = "ferrax-checkpoints"
_IGNORED_FILES = {".DS_Store", ".ipynb_checkpoints", ".gitkeep", "Thumbs.db", "lost+found"}
_MAX_RECORD_BYTES = 2**28


class _Damaged(Exception):
    pass


class Store:
    """Saves and restores named arrays with JSON notes, one checkpoint per step."""

    def __init__(self, folder: PathLike, keep: int = 3) -> None:
        self._folder, self._keep = Path(folder).expanduser().absolute(), keep
        if "://" in os.fspath(folder):
            raise ValueError(f"Checkpoints need a local or mounted folder, not {folder}.")
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError(f"{self} is a file. Checkpoints need a new or empty folder.")
        names = {path.name for path in self._folder.glob("*")} - _IGNORED_FILES
        if names and _MARKER_FILE not in names:
            raise ValueError(
                f"{self} holds other files, such as {min(names)!r}, and was left as it is. "
                "Checkpoints need a new or empty folder."
            )

    def __str__(self) -> str:
        return str(self._folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system releases the lock however the process ends."""
        if jax.process_index():
            yield
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / _MARKER_FILE, "a") as marker:
            try:
                import fcntl

                fcntl.lockf(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise ValueError(f"Another run is using {self}. Use another folder.") from None
            except (ImportError, OSError):
                pass  # this platform or file system has no locks
            yield

    def newest_first(self) -> list[Path]:
        """The checkpoints. If an epoch ends at a step that was already saved, it gets a suffix."""
        found = [
            (re.fullmatch(r"step-(\d+)(?:\.(\d+))?", p.name), p) for p in self._folder.glob("*")
        ]
        return [
            p
            for *_, p in sorted(
                ((int(m[1]), int(m[2] or 0), p) for m, p in found if m), reverse=True
            )
        ]

    def save(self, step: int, arrays: Mapping[str, Any], structure: Structure, notes: Any) -> None:
        import orbax.checkpoint as ocp

        sums = jax.device_get([_checksums([_on_device(x)])[0] for x in arrays.values()])
        types = {
            name: [list(x.shape), str(x.dtype), int(s)]
            for (name, x), s in zip(arrays.items(), sums, strict=True)
        }
        content = json.dumps(
            {"arrays": types, **structure._asdict(), "notes": notes}, default=_to_json
        )
        record = (
            f'{{"version": {_VERSION}, "crc": {zlib.crc32(content.encode())}, "run": {content}}}'
        )
        draft, is_writer = self._folder / f"draft-{step}", jax.process_index() == 0
        try:
            if is_writer:
                for unfinished in self._folder.glob("draft-[0-9]*"):
                    shutil.rmtree(unfinished, ignore_errors=True)
                draft.mkdir()
            _barrier()
            with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
                checkpointer.save(draft / "arrays", _keyed_by_index(arrays))
            if is_writer:
                (draft / "run.json").write_text(record, encoding="utf-8")
                _fsync_files(draft)
                draft.rename(_unused_path(self._folder / f"step-{step:09d}"))
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as ValueError
            if is_writer:
                shutil.rmtree(draft, ignore_errors=True)
            raise OSError(
                f"The checkpoint of step {step} was not written to {self}: {str(error)[:300]}. "
                "Earlier ones are intact. Make room or fix the folder, and run again to resume."
            ) from error
        for old in self.newest_first()[self._keep :] if is_writer else ():
            # Renaming comes first, so that a half-deleted folder never has a checkpoint's name.
            shutil.rmtree(old.rename(draft), ignore_errors=True)
        _barrier()

    def restore(
        self,
        like: Mapping[str, Any],
        structure: Structure,
        check_notes: Callable[[Any], None] = lambda notes: None,
        optional_prefix: str = "\0",
    ) -> tuple[dict[str, Any], Any] | None:
        """Return the arrays and notes of the newest intact checkpoint, or None if there is none.

        The arrays are sharded like those of `like`. Names that start with `optional_prefix` may be
        absent from the checkpoint. `check_notes` can refuse it by raising.
        """
        damaged: list[tuple[Path, str]] = []
        for path in self.newest_first():
            try:
                run = _read_record(path)
                mismatched = structure.mismatched_caches(run, like, optional_prefix)
                wanted = {
                    k: x
                    for k, x in (dict(like) | mismatched).items()
                    if k in run["arrays"] or not (k.startswith(optional_prefix) or k in mismatched)
                }
                structure.require_same(path, run, wanted)
                check_notes(run["notes"])
                arrays = _read_arrays(path, run["arrays"], wanted)
            except _Damaged as error:
                damaged.append((path, str(error)))
                continue
            _barrier()
            for bad, why in damaged:
                warnings.warn(
                    f"The checkpoint {bad} is damaged ({why}), so {path.name} is used instead.",
                    stacklevel=1,
                )
                if jax.process_index() == 0:
                    bad.rename(_unused_path(bad.with_name(f"damaged-{bad.name}")))
            return arrays | {k: x for k, x in like.items() if k in mismatched}, run["notes"]
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self} is damaged ({damaged[0][1]}). It was left as it is. "
                "To start again, use another folder."
            )
        return None


def _to_json(x: Any) -> Any:
    if not hasattr(x, "tolist"):
        raise TypeError(f"Notes hold what JSON can, and arrays, but not a {type(x).__name__}.")
    return x.tolist()


def _read_record(path: Path) -> Any:
    try:
        with open(path / "run.json", "rb") as file:
            record = json.loads(file.read(_MAX_RECORD_BYTES))
        newer = record["version"] > _VERSION
        intact = newer or zlib.crc32(json.dumps(record["run"]).encode()) == record["crc"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        newer = intact = False
    if newer:
        raise ValueError(f"{path} is in a newer format than {_VERSION}. Upgrade Ferrax.")
    if not intact:
        raise _Damaged("run.json cannot be read")
    return record["run"]


def _read_arrays(path: Path, types: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    like = {name: like[name] for name in types}
    abstract: dict[str, Any] = {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None))
        for k, x in _keyed_by_index(like).items()
    }
    abstract |= {k: x for k, x in _keyed_by_index(like).items() if isinstance(x, np.ndarray)}
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            stored = checkpointer.restore(path / "arrays", abstract)
        arrays = {name: stored[str(i)] if x.size else x for i, (name, x) in enumerate(like.items())}
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise _Damaged(f"its arrays cannot be read: {type(error).__name__}") from error
    sums = jax.device_get([_checksums([_on_device(x)])[0] for x in arrays.values()])
    if [int(s) for s in sums] != [recorded for _, _, recorded in types.values()]:
        raise _Damaged("its arrays fail their checksums")
    return arrays


def _keyed_by_index(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Key arrays by index, as Orbax turns keys into paths. Skip empty ones, which it refuses."""
    return {str(i): x for i, x in enumerate(arrays.values()) if x.size}


def _on_device(x: Any) -> Any:
    pinned = isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"
    return jax.device_put(x, x.sharding.with_memory_kind("device")) if pinned else x


@jax.jit
def _checksums(arrays: list[jax.Array]) -> list[jax.Array]:
    """Multiply each word by an odd number that depends on its position, and sum modulo 2^32.

    Integer sums do not depend on their order, so the result is the same on any number of devices.
    """

    def checksum(x: jax.Array) -> jax.Array:
        x = jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
        x = x.astype(jnp.uint8) if x.dtype == bool else x
        words = jax.lax.bitcast_convert_type(x, f"uint{min(8 * x.dtype.itemsize, 32)}")
        words = words.astype(jnp.uint32)
        for axis in range(words.ndim):
            odd = 2 * np.arange(words.shape[axis], dtype=np.uint32) + 1
            words *= np.expand_dims(odd, tuple(i for i in range(words.ndim) if i != axis))
        return words.sum(dtype=jnp.uint32)

    return list(map(checksum, arrays))


def _unused_path(path: Path) -> Path:
    taken = [p.name.removeprefix(path.name) for p in path.parent.glob(f"{path.name}*")]
    numbers = [int(rest[1:] or 0) for rest in taken if re.fullmatch(r"(\.\d+)?", rest)]
    return path.with_name(f"{path.name}.{max(numbers) + 1}") if numbers else path


def _fsync_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())


def _barrier() -> None:
    if jax.process_count() > 1:
        with jax.set_mesh(None):
            multihost_utils.sync_global_devices("ferrax checkpoint")
