"""A folder of checkpoints that stays valid if a write is interrupted at any point.

ferrax-checkpoints      an empty file that marks the folder, and that a run locks
step-000001200/         written under another name, and renamed when complete
    run.json            the format version, each array's name, type and checksum, and notes
    arrays/             the arrays, written by Orbax
frozen-000000100/       arrays that do not change, which later checkpoints refer to
"""

import concurrent.futures
import contextlib
import functools
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from ferrax._util.files import PathLike
from ferrax.train.checkpoints import _location, _record
from ferrax.train.checkpoints._checksums import checksums
from ferrax.train.checkpoints._processes import on_any
from ferrax.train.checkpoints._record import Damaged, Entry
from ferrax.train.checkpoints._structure import Structure

if TYPE_CHECKING:
    from ferrax.train.checkpoints._orbax import Manager

Arrays = Mapping[str, Any]

# Fewer unchanging bytes than this stay in every checkpoint, which then depends on no other folder.
_FEWEST_SHARED_BYTES = 2**16


class Store:
    """Saves and restores named arrays with JSON notes. Use it within `opened` or `locked`."""

    _manager: "Manager"
    _writer: concurrent.futures.ThreadPoolExecutor

    def __init__(self, folder: PathLike, keep: int = 3) -> None:
        self._location, self._keep = _location.location_of(folder), keep
        self._pending: concurrent.futures.Future[None] | None = None
        self._shared: dict[str, Entry] = {}  # the newest checkpoint's arrays in a shared folder

    def __str__(self) -> str:
        return str(self._location)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open the folder for `restore`."""
        from ferrax.train.checkpoints._orbax import Manager

        with contextlib.closing(Manager(self._location, self._keep)) as self._manager:
            _location.require_own(self._manager.folder)
            yield

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Open the folder for `save` too. Leaving the block waits for a background save."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.opened())
            is_free = True
            if jax.process_index() == 0:
                _location.mark(self._manager.folder)
                if isinstance(self._location, Path):
                    is_free = stack.enter_context(_location.lock(self._location))
            if on_any(not is_free):
                raise ValueError(f"Another run is using {self}. Use another folder.")
            self._manager.reload()  # the run before may have saved until it released the lock
            self._writer = concurrent.futures.ThreadPoolExecutor(1, "ferrax-checkpoint")
            held = stack.pop_all()
        try:
            yield
        except BaseException as error:
            try:
                self.wait()
            except OSError as failed_write:  # the first error is the one to report
                error.add_note(str(failed_write))
            raise
        else:
            self.wait()
        finally:
            self._writer.shutdown(wait=False)
            if self._pending:  # Ctrl-C has cut the wait short, and the write goes on
                self._pending.add_done_callback(lambda _: held.close())
            else:
                held.close()

    def newest_step(self) -> int:
        return self._manager.newest_step()

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Wait for the background save, if there is one. Raises if it failed."""
        if pending := self._pending:
            pending.exception()
            self._pending = None
            pending.result()

    def save(
        self,
        step: int,
        arrays: Arrays,
        structure: Structure,
        notes: Any,
        *,
        unchanged: Sequence[str] = (),
        in_background: bool = False,
    ) -> None:
        """Write a checkpoint, after any that is still being written.

        Args:
            step: No earlier than that of the newest checkpoint.
            arrays: NumPy or JAX arrays by name.
            structure: That of the model which the arrays belong to.
            notes: Anything that JSON can hold.
            unchanged: The names whose arrays are as they were at the last save or restore. Those
                arrays are written only once, even if they have several names.
            in_background: Return at once. Nothing may overwrite or donate the arrays until `wait`.
        """
        self.wait()
        # Through JSON, keys become strings as they will on reading, which the CRC relies on.
        run = json.loads(_record.encoded({**structure._asdict(), "notes": notes}))["run"]
        if not self._shared.keys() <= set(unchanged):
            self._shared = {}
        first_names = {id(arrays[k]): k for k in reversed([*self._shared, *unchanged])}
        stored_as = {k: first_names.get(id(x), k) for k, x in arrays.items()}
        new = {k: x for k, x in arrays.items() if stored_as[k] == k and k not in self._shared}
        to_share = set() if self._shared else new.keys() & set(unchanged)
        if sum(new[name].nbytes for name in to_share) < _FEWEST_SHARED_BYTES:
            to_share = set()
        shared_folder = self._manager.name_for(step).replace("step", "frozen")
        sums = functools.cache(lambda: checksums(list(new.values())))
        if jax.process_count() > 1:
            sums()  # it takes a collective, which must come from this thread

        def write() -> None:
            entries = dict(self._shared)
            for i, ((name, x), checksum) in enumerate(zip(new.items(), sums(), strict=True)):
                folder = shared_folder if name in to_share else ""
                entries[name] = Entry(list(x.shape), str(x.dtype), checksum, folder, str(i))
            run["arrays"] = {name: entries[first] for name, first in stored_as.items()}
            with self._explaining_failure(step):
                self._manager.remove_unfinished()
                if to_share:
                    self._manager.save_shared(shared_folder, _by_key(new, entries, shared_folder))
                self._manager.save(step, _by_key(new, entries, ""), _record.encoded(run))
            self._shared = {name: entry for name, entry in entries.items() if entry.folder}
            self._remove_unused_shared_folders()

        if in_background:
            self._pending = self._writer.submit(write)
        else:
            write()

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as ValueError
            with contextlib.suppress(OSError):
                self._manager.remove_unfinished()
            raise OSError(
                f"The checkpoint of step {step} was not written to {self}: {str(error)[:300]}. "
                "Earlier ones are intact. Make room or fix the folder, and run again to resume."
            ) from error

    def _remove_unused_shared_folders(self) -> None:
        if jax.process_index():
            return
        names = (path.name for path in self._manager.folder.iterdir())
        unused = {name for name in names if re.fullmatch(r"frozen-[\d.]+", name)}
        for checkpoint in self._manager.newest_first():
            if unused:
                with contextlib.suppress(Damaged):
                    unused -= {x.folder for x in _record.read(checkpoint)["arrays"].values()}
        for name in unused:
            (self._manager.folder / name).rmtree()

    def restore(
        self,
        like: Arrays,
        structure: Structure,
        check_notes: Callable[[Any], None] = lambda notes: None,
        optional_prefix: str = "\0",
        renamed: Callable[[dict[str, Entry]], dict[str, Entry]] = lambda entries: entries,
    ) -> tuple[dict[str, Any], Any] | None:
        """Return the arrays and notes of the newest intact checkpoint, or None if there is none.

        Each array is of the kind and sharding that `like` has. Names that start with
        `optional_prefix` may be absent from the checkpoint. `check_notes` can refuse it by raising.
        `renamed` gives its arrays the names that they have in `like`.
        """
        damaged: list[tuple[Any, str]] = []
        for path in self._manager.newest_first():
            try:
                run = _record.read(path)
                run["arrays"] = renamed(run["arrays"])
                mismatched = structure.mismatched_caches(run, like, optional_prefix)
                wanted = {
                    k: x
                    for k, x in (dict(like) | mismatched).items()
                    if k in run["arrays"] or not (k.startswith(optional_prefix) or k in mismatched)
                }
                structure.require_same(path, run, wanted)
                check_notes(run["notes"])
                arrays = self._read_arrays(path, run["arrays"], wanted)
            except Damaged as error:
                damaged.append((path, str(error)))
                continue
            self._set_aside(damaged, path)
            return arrays | {k: x for k, x in like.items() if k in mismatched}, run["notes"]
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self} is damaged ({damaged[0][1]}). It was left as it is. "
                "To start again, use another folder."
            )
        return None

    def _read_arrays(self, path: Any, entries: Mapping[str, Entry], like: Arrays) -> dict[str, Any]:
        by_folder: dict[str, Arrays] = {}
        shared: dict[str, Entry] = {}
        for folder in sorted({entry.folder for entry in entries.values()}):
            first_names = {x.key: k for k, x in reversed([*entries.items()]) if x.folder == folder}
            inside = {name: entries[name] for name in first_names.values()}
            present = _by_key({name: like[name] for name in inside}, inside, folder)
            sums = {entry.key: entry.checksum for entry in inside.values()}
            try:
                by_folder[folder] = self._read_folder(path, folder, present, sums)
                shared |= inside if folder else {}
            except Damaged as error:
                # All checkpoints depend on this folder, but a model is usually built with the
                # same frozen weights again.
                if not (folder and _has_checksums(present, sums)):
                    raise
                warnings.warn(
                    f"{folder} in {self} is damaged ({error}). The model's own frozen weights have "
                    "the same checksums, so they are used instead.",
                    stacklevel=1,
                )
                by_folder[folder] = present
        self._shared = shared
        return {k: by_folder[x.folder].get(x.key, like[k]) for k, x in entries.items()}

    def _read_folder(self, path: Any, folder: str, like: Arrays, sums: Mapping[str, int]) -> Arrays:
        arrays, fault = {}, None
        try:
            arrays = self._manager.read(path, folder, like)
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            fault = error
        if on_any(fault is not None):
            why = type(fault).__name__ if fault else "on another process"
            raise Damaged(f"its arrays cannot be read: {why}") from fault
        if not _has_checksums(arrays, sums):
            raise Damaged("its arrays fail their checksums")
        return arrays

    def _set_aside(self, damaged: list[tuple[Any, str]], intact: Any) -> None:
        for path, why in damaged:
            warnings.warn(
                f"The checkpoint {path} is damaged ({why}), so {intact.name} is used instead.",
                stacklevel=1,
            )
            if jax.process_index() == 0:
                names = (f"damaged-{path.name}" + f".{i}" * bool(i) for i in itertools.count())
                path.rename(next(p for p in map(path.with_name, names) if not p.exists()))
        if on_any(bool(damaged)):
            self._manager.reload()


def _by_key(arrays: Arrays, entries: Mapping[str, Entry], folder: str) -> dict[str, Any]:
    """The arrays of one folder, but for the empty ones, which Orbax refuses."""
    pairs = ((entries[name], x) for name, x in arrays.items())
    return {entry.key: x for entry, x in pairs if entry.folder == folder and x.size}


def _has_checksums(arrays: Arrays, sums: Mapping[str, int]) -> bool:
    keys = sorted(arrays)
    return checksums([arrays[key] for key in keys]) == [sums[key] for key in keys]
