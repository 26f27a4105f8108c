"""Writing a file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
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
    except OSError as error:
        message = f"Nothing was written: {error.strerror or error}"
        raise OSError(error.errno, message, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
