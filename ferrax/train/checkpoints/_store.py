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
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from ferrax._util.files import PathLike, error_number
from ferrax.train.checkpoints import _constants, _record, location
from ferrax.train.checkpoints._checksums import checksums, digests
from ferrax.train.checkpoints._processes import on_any
from ferrax.train.checkpoints._record import Damaged, Entry
from ferrax.train.checkpoints._structure import Structure

if TYPE_CHECKING:
    from ferrax.train.checkpoints._orbax import Manager

Arrays = Mapping[str, Any]

# Fewer unchanging bytes than this stay in every checkpoint, which then depends on no other folder.
_FEWEST_SHARED_BYTES = 2**16
_MOST_COMPARED_BYTES = 2**28  # of stored constants that are in memory at a time


class Store:
    """Saves and restores named arrays with JSON notes. Use it within `opened` or `locked`."""

    _manager: "Manager"
    _writer: concurrent.futures.ThreadPoolExecutor

    def __init__(self, folder: PathLike, keep: int = 3) -> None:
        self._location, self._keep = location.location_of(folder), keep
        self._holds_lock = isinstance(folder, location.Reserved)
        self._pending: concurrent.futures.Future[None] | None = None
        self._shared: dict[str, Entry] = {}  # the newest checkpoint's arrays in a shared folder

    def __str__(self) -> str:
        return str(self._location)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open the folder for `restore`."""
        from ferrax.train.checkpoints._orbax import Manager

        with contextlib.closing(Manager(self._location, self._keep)) as self._manager:
            location.require_own(self._manager.folder)
            yield

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Open the folder for `save` too. Leaving the block waits for a background save."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.opened())
            is_free = True
            if jax.process_index() == 0:
                location.mark(self._manager.folder)
                is_free = stack.enter_context(self._lock())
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

    @contextlib.contextmanager
    def _lock(self) -> Iterator[bool]:
        """Yields False if another run has the folder. A bucket has no lock."""
        if self._holds_lock or not isinstance(self._location, Path):
            yield True
            return
        with location.lock(self._location) as self._holds_lock:
            try:
                yield self._holds_lock
            finally:
                self._holds_lock = False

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

        @functools.cache
        def new_entries() -> dict[str, Entry]:
            sums, shared = checksums(list(new.values())), sorted(to_share)
            entries = {
                name: Entry(list(x.shape), str(x.dtype), sums[i], "", str(i))
                for i, (name, x) in enumerate(new.items())
            }
            for name, digest in zip(shared, digests([new[k] for k in shared]), strict=True):
                entries[name] = entries[name]._replace(folder=shared_folder, digest=digest)
            return entries

        if jax.process_count() > 1:
            new_entries()  # it takes collectives, which must come from this thread

        def write() -> None:
            entries = self._shared | new_entries()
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
        except Exception as error:
            number = error_number(error)
            # TensorStore reports a failed write as a ValueError.
            if not (number or isinstance(error, OSError | ValueError)):
                raise
            with contextlib.suppress(OSError):
                self._manager.remove_unfinished()
                self._remove_unused_shared_folders()
            cause = os.strerror(number) if number else " ".join(str(error).split())
            failure = OSError(
                f"The checkpoint of step {step} was not written to {self}: {cause}. "
                "Earlier ones are intact. Make room or fix the folder, and run again to resume."
            )
            failure.errno = number
            raise failure from (None if number else error)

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
        like: Callable[[Any], Arrays],
        structure: Structure,
        constants: Callable[[Any], Collection[str]],
        optional_prefix: str = "\0",
    ) -> tuple[dict[str, Any], Any] | None:
        """Return the arrays and notes of the newest intact checkpoint, or None if there is none.

        Args:
            like: From a checkpoint's record, whose arrays it may rename, to the caller's arrays.
                Each stored one is read with the same kind and sharding.
            structure: That of the model to restore.
            constants: From the notes to the names whose stored values the caller's arrays must
                have. It can also refuse the checkpoint by raising.
            optional_prefix: Names that start with it may be absent from the checkpoint.
        """
        damaged: list[tuple[Any, str]] = []
        for path in self._manager.newest_first():
            try:
                run = _record.read(path)
                own = like(run)
                mismatched = structure.mismatched_caches(run, own, optional_prefix)
                wanted = {
                    k: x
                    for k, x in (dict(own) | mismatched).items()
                    if k in run["arrays"] or not (k.startswith(optional_prefix) or k in mismatched)
                }
                structure.require_same(path, run, wanted)
                arrays = self._read_arrays(path, run["arrays"], wanted, constants(run["notes"]))
            except Damaged as error:
                damaged.append((path, str(error)))
                continue
            self._set_aside(damaged, path)
            return arrays | {k: x for k, x in own.items() if k in mismatched}, run["notes"]
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self} is damaged ({damaged[0][1]}). It was left as it is. "
                "To start again, use another folder."
            )
        return None

    def _read_arrays(
        self, path: Any, entries: Mapping[str, Entry], like: Arrays, constants: Collection[str]
    ) -> dict[str, Any]:
        by_folder: dict[str, Arrays] = {}
        shared: dict[str, Entry] = {}
        for folder in sorted({entry.folder for entry in entries.values()}):
            inside = {name: entry for name, entry in entries.items() if entry.folder == folder}
            first_names = {entry.key: name for name, entry in reversed(inside.items())}
            present = _by_key({name: like[name] for name in first_names.values()}, inside, folder)
            given = {k: like[k] for k, x in inside.items() if k in constants and x.key in present}
            try:
                by_folder[folder] = self._read_folder(path, inside, present, given)
                shared |= {name: inside[name] for name in first_names.values() if folder}
            except Damaged as error:
                # All checkpoints depend on this folder, but a model is built with the same frozen
                # weights again.
                if not (folder and _are_as_recorded(present, inside, with_digests=True)):
                    raise
                warnings.warn(
                    f"{folder} in {self} is damaged ({error}). The model's own frozen weights have "
                    "the same checksums, so they are used instead.",
                    stacklevel=1,
                )
                by_folder[folder] = present
        self._shared = shared
        return {k: by_folder[x.folder].get(x.key, like[k]) for k, x in entries.items()}

    def _read_folder(
        self, path: Any, entries: Mapping[str, Entry], like: Arrays, constants: Arrays
    ) -> Arrays:
        """Read the arrays of one folder, by key, and refuse `constants` that differ from them.

        Those are read a few at a time, and the caller's own are kept, so none is held twice.
        """
        arrays: dict[str, Any] = {}
        keys = {name: entries[name].key for name in constants}
        for group in _groups({key: like[key] for key in keys.values()}):
            part = self._read_part(path, entries, group)
            pairs = {k: (x, part[keys[k]]) for k, x in constants.items() if keys[k] in part}
            identical = _constants.require_same(pairs, self)
            arrays |= part | {keys[name]: constants[name] for name in sorted(identical)}
            del part, pairs
        rest = {key: x for key, x in like.items() if key not in arrays}
        return arrays | (self._read_part(path, entries, rest) if rest else {})

    def _read_part(self, path: Any, entries: Mapping[str, Entry], like: Arrays) -> dict[str, Any]:
        arrays, fault = {}, None
        try:
            arrays = self._manager.read(path, next(iter(entries.values())).folder, like)
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            fault = error
        if on_any(fault is not None):
            why = type(fault).__name__ if fault else "on another process"
            raise Damaged(f"its arrays cannot be read: {why}") from fault
        if not _are_as_recorded(arrays, entries):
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
                # A reader leaves the folder alone if it is read-only, or if a run is using it.
                ignored = () if self._holds_lock else (OSError,)
                with contextlib.suppress(*ignored), self._lock() as is_free:
                    if is_free:
                        path.rename(next(p for p in map(path.with_name, names) if not p.exists()))
        if on_any(bool(damaged)):
            self._manager.reload()


def _by_key(arrays: Arrays, entries: Mapping[str, Entry], folder: str) -> dict[str, Any]:
    """The arrays of one folder, but for the empty ones, which Orbax refuses."""
    pairs = ((entries[name], x) for name, x in arrays.items())
    return {entry.key: x for entry, x in pairs if entry.folder == folder and x.size}


def _groups(arrays: Arrays) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    room = 0
    for key, x in arrays.items():
        if x.nbytes > room:
            groups.append({})
            room = _MOST_COMPARED_BYTES
        groups[-1][key] = x
        room -= x.nbytes
    return groups


def _are_as_recorded(
    arrays: Arrays, entries: Mapping[str, Entry], with_digests: bool = False
) -> bool:
    """`arrays` are by key, and `entries` by name. Format 2 has no digests."""
    stored = sorted({x.key: x for x in entries.values() if x.key in arrays}.items())
    digested = [(key, x) for key, x in stored if with_digests and x.digest is not None]
    found = checksums([arrays[key] for key, _ in stored])
    found += digests([arrays[key] for key, _ in digested])
    return found == [x.checksum for _, x in stored] + [x.digest for _, x in digested]
