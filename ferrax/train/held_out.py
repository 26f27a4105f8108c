"""Held-out data with the compiled function that scores it."""

from typing import Any

from flax import nnx

from ferrax.train._evaluate import Scorer
from ferrax.train.loop._objective import Objective
from ferrax.train.loop._sharding import layout_for
from ferrax.train.loop._source import Source


class HeldOut:
    """Scores a model before `fit`, and is then its `validation`, so that both run one program.

    The arguments are those of `evaluate`.
    """

    def __init__(
        self,
        model: nnx.Module,
        data: Any,
        *,
        objective: Any,
        batch_weight: Any,
        batch_size: int,
        mesh: Any,
    ) -> None:
        score = Objective.of(None, objective, (), batch_weight, training=False)
        self._model = model
        self.source = Source("validation", data, batch_size)
        self.scorer = Scorer(score, layout_for(model, mesh))

    def scores(self) -> dict[str, float]:
        return self.scorer(self._model, self.source)
