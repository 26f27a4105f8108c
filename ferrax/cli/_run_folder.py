"""The folder of one run of `ferrax finetune`."""

import contextlib
import datetime
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ferrax._util.files import replacing, writing
from ferrax.cli._output import BadInput
from ferrax.models.pretrained import adapters, hub, identity
from ferrax.train.checkpoints import location
from ferrax.weights import storage

_VERSION = 5
_SETTINGS, _CHECKPOINTS, _MERGED = "finetune.json", "checkpoints", "merged"
_MODEL_FILES = (
    *(adapters.CONFIG, adapters.WEIGHTS, "config.json", _MERGED),
    *(hub.WEIGHTS, hub.INDEX, "model-*-of-*.safetensors", "generation_config.json"),
    *identity.TOKENIZER_FILES,
)
# What a run was started with, if its version does not record that.
_OF_OLDER_VERSIONS = {"quantize": "none", "full": False, "keep_best": False, "token_rows": []}
_OF_THE_MODEL = {
    "config": "another config.json",
    "tokenizer": "another tokenizer or chat template",
    "weights": "other weights",
    "revision": "another commit",
}


class RunFolder:
    """Holds a run's settings, its checkpoints and its results. It overwrites no other run's.

    Nothing is written before `claim`, and from then until `close` no other run gets the folder.

    Attributes:
        stored: The settings of the run to resume. They are empty for a new run.
    """

    def __init__(self, name: str) -> None:
        """Refuses a folder that cannot be used, or that is in use."""
        self.path = path = Path(name).expanduser()
        self.checkpoints, self.merged = path / _CHECKPOINTS, path / _MERGED
        self.logs = path / "logs"
        nearest = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
        if not (name and nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise BadInput(f"--out needs a folder that can be written, and {nearest} is not one.")
        self._reserved: location.Reserved | None = None
        with contextlib.ExitStack() as self._lock:
            if location.is_marked(self.checkpoints):
                self._reserve()
            self._inspect()
            self._lock = self._lock.pop_all()

    def close(self) -> None:
        self._lock.close()

    def _reserve(self) -> location.Reserved:
        if self._reserved is None:
            self._reserved = self._lock.enter_context(location.reserved(self.checkpoints))
        if self._reserved is None:
            raise BadInput(f"Another run is using {self.path}. Wait for it, or use another --out.")
        return self._reserved

    def _inspect(self) -> None:
        """Find the settings of the run to resume, and refuse files that a new one would replace."""
        file = self.path / _SETTINGS
        self.has_progress = any(self.checkpoints.glob("step-*[0-9]/run.json"))
        if self.has_progress and not file.is_file():
            raise BadInput(f"{self.checkpoints} is from another program. Use another --out.")
        taken = [x.relative_to(self.path) for name in _MODEL_FILES for x in self.path.glob(name)]
        if taken and not self.has_progress:
            raise BadInput(f"{self.path} already holds {taken[0]}. To keep it, use another --out.")
        stored = _read(file) if file.exists() else {}
        self.stored = stored if self.has_progress else {}
        if not self.has_progress:
            location.location_of(self.checkpoints)  # which refuses a folder of other files

    def revision_of(self, model: str) -> str | None:
        """The commit on the hub with which the run was started. Its branch may have moved on."""
        on_hub = self.stored.get("model") == model and not os.path.isdir(model)
        return self.stored.get("revision") if on_hub else None

    def require_same(self, settings: dict[str, Any]) -> None:
        """Refuse other settings than those of the run to resume. Older versions lack some."""
        stored = self.stored
        key = next((key for key, x in settings.items() if stored.get(key, x) != x), None)
        if key in _OF_THE_MODEL:
            raise BadInput(
                f"The run in {self.path} was started with {_OF_THE_MODEL[key]} than "
                f"{stored['model']} now has. Restore its files to resume it, or use another --out."
            )
        if key is not None:
            raise BadInput(
                f"The run in {self.path} was started {_as_option(key, stored[key])}. Repeat that "
                "to resume it, or use another --out."
            )

    def claim(self, settings: dict[str, Any]) -> location.Reserved:
        """Lock the folder, and record a new run's settings. Returns `fit`'s `checkpoint_dir`."""
        reserved = self._reserve()
        self._inspect()  # another run may have come and gone while the model was loading
        self.require_same(settings)
        if not self.has_progress:
            with replacing(self.path / _SETTINGS) as draft:
                draft.write_text(json.dumps({"version": _VERSION, **settings}, indent=2), "utf-8")
        return reserved

    def reference(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """DPO's scores of the untuned model. A resumed run reads them, as devices round unalike."""
        file = self.checkpoints / f"reference-{name}.safetensors"
        if not (self.has_progress and file.is_file()):
            storage.write({"reference": compute()}, file, {"format": "np"})
        return storage.read(file)[0]["reference"]

    def save_adapter(self, model: Any, tokenizer: Any) -> None:
        with (
            writing(self.path),
            tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path) as draft,
        ):
            tokenizer.save_pretrained(draft)
            for file in Path(draft).rglob("*"):
                if file.is_file():
                    target = self.path / file.relative_to(draft)
                    target.parent.mkdir(exist_ok=True)
                    os.replace(file, target)
        model.save_adapter(self.path)


def settings_of(folder: Path) -> dict[str, Any]:
    """How the model or the adapter in a folder was trained, if `ferrax finetune` trained it."""
    return _read(file) if (file := folder / _SETTINGS).is_file() else {}


def date_of(settings: dict[str, Any]) -> datetime.datetime:
    """The time that a run's chat template writes as today's. For a new run it is now."""
    if "date" in settings:
        return datetime.datetime.fromisoformat(settings["date"])
    return datetime.datetime.now().replace(microsecond=0)


def _as_option(key: str, value: Any) -> str:
    option = f"--{key.replace('_', '-')}"
    if key in ("data", "model"):
        return "with other data" if key == "data" else f"with the model {value}"
    if value is None or isinstance(value, bool):
        return f"{'with' if value else 'without'} {option}"
    return f"with {option} {' '.join(value) if isinstance(value, list) else value}"


def _read(file: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads(file.read_bytes()))
        if stored["version"] > _VERSION:
            raise BadInput(f"{file} is in a newer format than {_VERSION}. Upgrade Ferrax.")
        if stored.keys() >= {"model", "rank", "alpha", "targets", "seed", "data"}:
            written = datetime.datetime.fromtimestamp(file.stat().st_mtime)  # as the run started
            return _OF_OLDER_VERSIONS | {"date": written.isoformat()} | stored
    except (KeyError, TypeError, ValueError):
        pass
    raise BadInput(f"{file} is damaged, or from another program. Use another --out.")
