"""A short `fit` that is stopped and resumed from its checkpoint, against one that runs through."""

import math
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.extend.backend import get_default_device

from ferrax import data, losses, models, ops, train
from ferrax.cli.device._rows import FAIL, PASS, Row, measured

_ROWS, _BATCH, _EPOCHS, _STOP = 512, 64, 4, 2
_MOMENTUM = 0.75


def rows(seed: int) -> Iterator[Row]:
    images, labels = data.digits()
    # With no kink and no division by a small moment, training does not magnify a rounding error.
    optimizer = optax.sgd(0.1, _MOMENTUM)

    def fit(first_weights: int, **options: Any) -> tuple[list[jax.Array], train.History]:
        rngs = nnx.Rngs(first_weights)
        model = models.MLP(64, 32, 10, activation=ops.tanh, dropout=0.1, rngs=rngs)
        history = train.fit(
            model,
            (images[:_ROWS], labels[:_ROWS]),
            loss=losses.cross_entropy,
            optimizer=optimizer,
            batch_size=_BATCH,
            seed=seed,
            progress=False,
            **options,
        )
        return jax.tree.leaves(nnx.state(model, nnx.Param)), history

    weights, history = fit(seed, epochs=_EPOCHS)
    first, *_, last = history["loss"]
    limit = 2 / 3 * first  # on a CPU it falls to about a third
    yield measured("the loss falls", last, limit, f"from {first:.3g}, in {_EPOCHS} epochs")

    with tempfile.TemporaryDirectory() as folder:
        fit(seed, epochs=_STOP, checkpoint_dir=folder)
        # From other weights, so that a run that began again could not end in the same place.
        resumed, _ = fit(seed ^ 1, epochs=_EPOCHS, checkpoint_dir=folder)

    places = {device for x in (*weights, *resumed) for device in _devices(x)}
    result = PASS if places == {str(get_default_device())} else FAIL
    yield Row("the weights are on the device", result, ", ".join(sorted(places)))

    pairs = zip(jax.device_get(resumed), jax.device_get(weights), strict=True)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    # A GPU may sum a batch in another order each time, and momentum repeats each step's error.
    steps = _EPOCHS * _ROWS // _BATCH
    limit = steps * math.sqrt(_BATCH) * 2.0**-23 / (1 - _MOMENTUM)
    detail = f"share of the largest weight, after a stop at epoch {_STOP}"
    yield measured("a resume ends with the same weights", error, limit, detail)


def _devices(x: Any) -> list[str]:
    return list(map(str, x.devices())) if isinstance(x, jax.Array) else ["the host"]
