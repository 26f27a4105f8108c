"""The folder of one run of `ferrax finetune`."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ferrax._util.files import replacing
from ferrax.cli._output import BadInput
from ferrax.models.pretrained import adapters

_VERSION = 1
_SETTINGS, _CHECKPOINTS, _MERGED = "finetune.json", "checkpoints", "merged"
_MODEL_FILES = (adapters.CONFIG, adapters.WEIGHTS, "config.json", "tokenizer.json", _MERGED)


class RunFolder:
    """Holds a run's settings, its checkpoints and its results. It overwrites no other run's."""

    def __init__(self, name: str) -> None:
        """Refuses a folder that cannot be used, and writes nothing."""
        self.path = path = Path(name).expanduser()
        self.checkpoints, self.merged = path / _CHECKPOINTS, path / _MERGED
        nearest = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
        if not (name and nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise BadInput(f"--out needs a folder that can be written, and {nearest} is not one.")
        self.has_progress = any(self.checkpoints.glob("step-*/run.json"))
        if self.has_progress and not (path / _SETTINGS).is_file():
            raise BadInput(f"{self.checkpoints} is from another program. Use another --out.")
        taken = [file for file in _MODEL_FILES if (path / file).exists()]
        if taken and not self.has_progress:
            raise BadInput(f"{path} already holds {taken[0]}. To keep it, use another --out.")

    def claim(self, settings: dict[str, Any]) -> None:
        """Record a new run's settings, or check that they are those of the run to resume."""
        file = self.path / _SETTINGS
        if not self.has_progress:
            self.path.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                draft.write_text(json.dumps({"version": _VERSION, **settings}, indent=2), "utf-8")
            return
        try:
            stored = dict(json.loads(file.read_bytes()))
        except (TypeError, ValueError):
            raise BadInput(f"{file} is damaged. To start again, use another --out.") from None
        if stored.get("version") != _VERSION:
            raise BadInput(f"{file} is in a newer format than {_VERSION}. Upgrade Ferrax.")
        stored.setdefault("dtype", settings.get("dtype"))  # optional, as the checkpoint has it too
        if changed := [key for key, value in settings.items() if stored.get(key) != value]:
            key = changed[0]
            what = f"--{key.replace('_', '-')} {stored.get(key)}"
            what = {"data": "other data", "model": f"the model {stored.get(key)}"}.get(key, what)
            raise BadInput(
                f"The run in {self.path} was started with {what}. Repeat that to resume it, or "
                "use another --out."
            )

    def save_adapter(self, model: Any, tokenizer: Any) -> None:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path) as draft:
            tokenizer.save_pretrained(draft)
            for file in Path(draft).rglob("*"):
                if file.is_file():
                    target = self.path / file.relative_to(draft)
                    target.parent.mkdir(exist_ok=True)
                    os.replace(file, target)
        model.save_adapter(self.path)

    def save_merged(self, model: Any, tokenizer: Any) -> None:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path) as draft:
            model.save_pretrained(Path(draft, "new"), tokenizer)
            if self.merged.exists():
                shutil.move(self.merged, Path(draft, "old"))
            os.replace(Path(draft, "new"), self.merged)
