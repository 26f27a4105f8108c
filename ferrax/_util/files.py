"""Writing a file whole or not at all, and naming the cause if that fails."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_NOT_WRITTEN = "Nothing was written: "
# How TensorStore, and Rust in safetensors and tokenizers, put the system's number in a message.
_ERROR_NUMBER = re.compile(r"(?:\[os_error_code='|\(os error )(\d+)")


def cache_folder() -> Path:
    """Ferrax's part of the user's cache folder. It may not exist yet."""
    root = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))
    return Path(root if os.path.isabs(root) else Path.home() / ".cache", "ferrax")


def error_number(error: BaseException | None) -> int | None:
    """The `errno` behind an error, also if a library has wrapped it or turned it into text."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := _ERROR_NUMBER.search(str(error)):
            return int(found[1])
        error = error.__cause__
    return None


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure to write a draft of `path` into one `OSError` with the cause and `path`."""
    try:
        yield
    except Exception as error:
        number = error_number(error)
        if number is None and not isinstance(error, OSError):
            raise
        cause = os.strerror(number) if number else getattr(error, "strerror", None) or str(error)
        message = _NOT_WRITTEN + cause.removeprefix(_NOT_WRITTEN)
        raise OSError(number, message, os.fspath(path)) from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well.

    A device or a pipe, such as `/dev/stdout`, is not replaced. The draft is copied into it.
    """
    is_stream = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    with writing(path), (_copied_into if is_stream else _renamed_to)(path) as draft:
        yield draft


@contextlib.contextmanager
def _renamed_to(path: PathLike) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        draft.touch()
        mode = (target if target.is_file() else draft).stat().st_mode
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _copied_into(path: PathLike) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (draft := Path(folder, "draft"))
        with open(draft, "rb") as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target)
