"""A trained model with its preprocessing. One file holds both, so they are never out of step."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferrax import graph, models, train, weights
from ferrax.cli._output import BadInput
from ferrax.data.preprocessing import Encoder, Target
from ferrax.weights.storage import read

_FILE, _KEY, _VERSION = "model.safetensors", "ferrax_predictor", 2
_MOST_LAYERS = 16
ONNX_FILE = "model.onnx"


@dataclasses.dataclass
class Bundle:
    """All that a predictor stores besides its weights.

    Attributes:
        layers: The model's arguments other than its input and output sizes. The model is a CNN if
            they include `channels`, and otherwise an MLP.
        version: The format that it was read from.
    """

    encoder: Encoder
    target: Target
    layers: dict[str, Any]
    version: int = _VERSION

    def model(self, seed: int = 0) -> nnx.Module:
        outputs, shape = len(self.target.classes or [0]), self.encoder.shape
        if "channels" in self.layers:
            return models.CNN(shape, outputs, **self.layers, rngs=nnx.Rngs(seed))
        return models.MLP(
            math.prod(shape), out_features=outputs, **self.layers, rngs=nnx.Rngs(seed)
        )

    def save(self, model: nnx.Module, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights.save(model, folder / _FILE, metadata=self._metadata())

    def save_onnx(self, model: nnx.Module, features: np.ndarray, folder: Path) -> None:
        graph.export_onnx(model, features, path=folder / ONNX_FILE, metadata=self._metadata())

    def _metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(dataclasses.asdict(self))}


def predict(model: nnx.Module, features: np.ndarray) -> np.ndarray:
    """The outputs in true float32, so that every device and the ONNX file give the same."""
    with jax.default_matmul_precision("highest"):
        return np.asarray(train.predict(model, features))


def require_writable(folder: Path) -> None:
    """Check the output folder before training, so that no training is wasted."""
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise BadInput(f"--out needs a folder that can be written, and {nearest} is not one.")
    if (folder / _FILE).exists():
        try:
            ours = _KEY in read(folder / _FILE, tensors=False)[1]
        except (OSError, ValueError):
            ours = False
        if not ours:
            raise BadInput(
                f"{folder / _FILE} is not from ferrax train, and would be lost. Use another --out."
            )


def require_onnx_writable(folder: Path) -> None:
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise BadInput(f"--onnx needs {error.name}. Run: pip install 'ferrax[onnx]'") from None
    if not (path := folder / ONNX_FILE).exists():
        return
    try:
        stored = onnx.load(path, load_external_data=False).metadata_props
        ours = any(entry.key == _KEY for entry in stored)
    except Exception:  # whatever stops it from being read, it is not to be replaced
        ours = False
    if not ours:
        raise BadInput(f"{path} is not from ferrax train, and would be lost. Use another --out.")


def load(folder: Path) -> tuple[Bundle, nnx.Module]:
    path = folder if folder.is_file() else folder / _FILE
    try:
        header = read(path, tensors=False)[1]
    except OSError:
        header = {}
    except ValueError as error:
        if path.suffix == ".safetensors":
            raise BadInput(str(error)) from None
        raise BadInput(f"{path} is no model. The order is: ferrax predict DIR DATA") from None
    if _KEY not in header:
        raise BadInput(
            f"{folder} holds no trained model. Make one with: ferrax train DATA --out DIR"
        )
    try:
        stored = json.loads(header[_KEY])
        if stored["version"] > _VERSION:
            raise BadInput(f"{path} is in a newer format than {_VERSION}. Upgrade Ferrax.")
        encoder, target = Encoder(**stored["encoder"]), Target(**stored["target"])
        bundle = Bundle(encoder, target, stored["layers"], stored["version"])
        if encoder.width:
            names = [target.name, *(spec["name"] for spec in encoder.columns or ())]
            if not all(name == str(int(name)) and 0 <= int(name) < encoder.width for name in names):
                raise ValueError
        if any(isinstance(x, list) and len(x) > _MOST_LAYERS for x in bundle.layers.values()):
            raise ValueError
        model = nnx.eval_shape(bundle.model)  # a damaged size must not be allocated
        weights.load(model, path)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadInput(f"{path} is damaged. Copy it again, or train again.") from None
    nnx.update(model, nnx.state(bundle.model(), nnx.RngState))
    return bundle, model
