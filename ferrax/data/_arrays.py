"""Reading arrays: NPZ files, and IDX files as MNIST has them."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ferrax._util.files import PathLike
from ferrax.data.files import MOST_BYTES, DataError, opened, shown, too_large

Pair = tuple[np.ndarray, np.ndarray]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_INPUTS = ("x", "images", "image", "features", "inputs", "data", "arr_0")
_TARGETS = ("y", "labels", "label", "targets", "target", "arr_1")


def read_idx(path: PathLike) -> np.ndarray:
    """The array in an IDX file, gzipped or not, of up to 2 GiB."""
    path = Path(path)
    with opened(path) as file:
        magic = file.read(4)
        if (
            len(magic) < 4
            or magic[:2] != b"\0\0"
            or magic[2] not in _IDX_TYPES
            or not 0 < magic[3] < 9
        ):
            raise DataError(f"{path} is not an IDX file: it starts with the wrong bytes.")
        sizes = file.read(4 * magic[3])
        shape = [int.from_bytes(sizes[i : i + 4]) for i in range(0, 4 * magic[3], 4)]
        dtype = np.dtype(_IDX_TYPES[magic[2]])
        expected = math.prod(max(size, 1) for size in shape) * dtype.itemsize
        if expected > MOST_BYTES:
            raise too_large(path, expected)
        expected *= all(shape)
        content = bytearray()
        while len(content) <= expected and (block := file.read(2**22)):
            content += block
    if len(content) != expected or len(sizes) < 4 * magic[3]:
        fault = "is cut short" if len(content) <= expected else "is too long"
        raise DataError(
            f"{path} {fault}: its header promises an array of {tuple(shape)}. "
            "Copy or download it again."
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays of an NPZ file of up to 2 GiB unpacked. Nothing is unpickled."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if (total := sum(member.file_size for member in members)) > MOST_BYTES:
                raise too_large(path, total)
            if not members or not all(member.filename.endswith(".npy") for member in members):
                raise DataError(f"{path} is a zip archive but no NPZ. Save a spreadsheet as CSV.")
            for member in members:
                with archive.open(member) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read = (
                        np.lib.format.read_array_header_1_0
                        if old
                        else np.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = read(file)
                    name = member.filename.removesuffix(".npy")
                    if dtype.hasobject:
                        raise DataError(
                            f"{shown(name)} in {path} holds pickled objects, and Ferrax unpickles "
                            "nothing. Save it with .astype(float) or .astype(str)."
                        )
                    if (promised := math.prod(shape) * dtype.itemsize) > MOST_BYTES:
                        raise too_large(path, promised)
                    if promised > member.file_size:
                        raise EOFError
                    file.seek(0)
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except DataError:
        raise
    except (
        zipfile.BadZipFile,
        EOFError,
        ValueError,
        RuntimeError,
        zlib.error,
        tokenize.TokenError,
    ):
        raise DataError(
            f"{path} is cut short, damaged or no NPZ file. Save or copy it again."
        ) from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    return arrays


def _named(arrays: dict[str, np.ndarray], names: tuple[str, ...], part: str) -> str | None:
    spellings = [s for n in names for s in ([f"{n}_{part}", f"{part}_{n}"] if part else [n])]
    keys = {key.casefold(): key for key in arrays}
    return next((keys[name] for name in spellings if name in keys), None)


def _unused(arrays: dict[str, np.ndarray], used: list[str]) -> list[str]:
    others = [shown(name) for name in arrays if name not in used]
    text = f"read {', '.join(map(shown, used))}, and left out {', '.join(others[:8])}"
    return [text + ", ..." * (len(others) > 8)] if others else []


def npz_inputs(path: Path) -> tuple[np.ndarray, list[str]]:
    arrays = read_npz(path)
    found = (_named(arrays, _INPUTS, part) for part in ("", "test", "train"))
    name = next(iter(arrays)) if len(arrays) == 1 else next(filter(None, found), None)
    if name is None:
        raise DataError(f"{path} holds {', '.join(map(shown, arrays))}. Name the inputs 'x'.")
    return arrays[name], _unused(arrays, [name])


def npz_parts(path: Path, target: str | None) -> tuple[list[Pair], list[str]]:
    """Return an (inputs, targets) pair for training and one for any test set, and then notes."""
    arrays, parts, used = read_npz(path), [], []
    targets = (
        (target.casefold().removesuffix("_train").removeprefix("train_"),) if target else _TARGETS
    )
    for part in ("train" if _named(arrays, targets, "train") else "", "test"):
        x, y = _named(arrays, _INPUTS, part), _named(arrays, targets, part)
        if y and not x and len(arrays) == 2:
            (x,) = arrays.keys() - {y}
        if x and y and x != y:
            parts.append((arrays[x], arrays[y]))
            used += [x, y]
        elif not parts:
            raise DataError(
                f"{path} holds {', '.join(map(shown, list(arrays)[:8]))}. Name the arrays x and y, "
                "or x_train, y_train, x_test and y_test, or pass the targets' name as --target."
            )
    return parts, _unused(arrays, used)


def _idx_files(folder: Path, kind: str) -> dict[bool, Path]:
    """The files of images or of labels, keyed by whether they are the test set.

    If a file is there both gzipped and unpacked, the unpacked one is used.
    """
    found: dict[bool, Path] = {}
    for path in sorted(folder.iterdir(), key=lambda path: len(path.name)):
        name = path.name.casefold()
        if kind in name and ("idx" in name or "ubyte" in name) and not name.startswith("."):
            if path.is_dir():
                continue
            first = found.setdefault("t10k" in name or "test" in name, path)
            if first.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
                raise DataError(
                    f"{folder} has both {first.name} and {path.name}. Keep one data set there."
                )
    if not found:
        example = "train-images-idx3-ubyte" if kind == "image" else "train-labels-idx1-ubyte"
        raise DataError(f"{folder} has no IDX file of {kind}s, such as {example}.gz.")
    return found


def idx_inputs(folder: Path) -> np.ndarray:
    images = _idx_files(folder, "image")
    return read_idx(images[max(images)])


def idx_parts(folder: Path) -> list[Pair]:
    images, labels = _idx_files(folder, "image"), _idx_files(folder, "label")
    if lone := images.keys() ^ labels.keys():
        path = (images | labels)[lone.pop()]
        raise DataError(f"{path} has no partner. Each file of images needs one of labels.")
    return [(read_idx(images[part]), read_idx(labels[part])) for part in sorted(images)]
