"""The learning-rate range test."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from flax import nnx

from ferrax._util.arguments import require_between, require_whole
from ferrax._util.plots import new_grid
from ferrax.train.adapters._detect import require_nnx_model
from ferrax.train.loop._frozen import trained_paths
from ferrax.train.loop._objective import Objective
from ferrax.train.loop._scores import StepScores
from ferrax.train.loop._source import Source
from ferrax.train.loop._step import Settings, Steps
from ferrax.train.loop._trainer import copied

_SMOOTHING = 0.8


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LearningRates:
    """The result of `find_learning_rate`.

    Attributes:
        rates: The learning rate of each step, until the loss diverged.
        losses: The smoothed loss at each rate.
        suggestion: A tenth of the rate at the lowest loss.
    """

    rates: list[float]
    losses: list[float]
    suggestion: float

    def __repr__(self) -> str:
        return f"LearningRates(suggestion={self.suggestion:.2g}, steps={len(self.rates)})"

    def plot(self) -> Any:
        """Return a Matplotlib figure of the loss against the learning rate."""
        figure, ((panel,),) = new_grid(1, 1, (4, 3))
        panel.semilogx(self.rates, self.losses)
        panel.axvline(self.suggestion, color="gray", ls="--", label=f"{self.suggestion:.2g}")
        panel.set(xlabel="learning rate", ylabel="loss")
        panel.legend(frameon=False)
        return figure


def find_learning_rate(
    model: nnx.Module,
    data: Any,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    objective: Callable[[Any, Any], Any] | None = None,
    optimizer: Callable[[Any], optax.GradientTransformation] = optax.adamw,
    low: float = 1e-6,
    high: float = 10.0,
    steps: int = 100,
    batch_size: int = 64,
    batch_weight: Callable[[Any], Any] | None = None,
    seed: int = 0,
    frozen: Any = (),
) -> LearningRates:
    """Train a copy of the model at rates that grow from `low` to `high`, and record the loss.

    `optimizer` makes a transformation from a schedule, as `optax.sgd` does. The other arguments
    are those of `fit`.
    """
    require_nnx_model(model)
    require_whole(2, steps=steps)
    require_whole(batch_size=batch_size)
    require_between(0, math.inf, high=high)
    require_between(0, high, low=low)
    if hasattr(optimizer, "init") or not callable(optimizer):
        raise TypeError(
            "optimizer must take a learning rate: pass optax.adamw, not optax.adamw(...)."
        )
    schedule = optax.exponential_decay(low, steps - 1, high / low)
    score_fn = Objective.of(loss, objective, (), batch_weight)
    trained = trained_paths(model, frozen)
    compiled = Steps(model, score_fn, optimizer(schedule), trained, Settings())
    placement, total = compiled.model.placement, 0.0
    with placement.as_default():
        carry = compiled.start()
        carry = carry._replace(params=copied(carry.params))
    losses: list[float] = []
    for batch in Source("data", data, batch_size, seed, steps).epoch():
        score_fn.rows(batch)  # raises for what is not a batch
        with placement.as_default():
            carry, values = compiled.train(carry, placement.moved(batch))
        if not (scores := StepScores(0, 0, compiled.names, values)).is_finite():
            break
        if math.isnan(value := scores.values()["loss"]):  # no label counts, so no step was made
            continue
        total = _SMOOTHING * total + (1 - _SMOOTHING) * value
        losses.append(total / (1 - _SMOOTHING ** (len(losses) + 1)))
        if losses[-1] > losses[0] + 2 * abs(losses[0]):
            break
    if not losses:
        raise FloatingPointError(
            "The loss is not finite at the first step, or no label counts. Try fx.find_nan."
        )
    rates = np.geomspace(low, high, steps)[: len(losses)].tolist()
    return LearningRates(rates=rates, losses=losses, suggestion=rates[int(np.argmin(losses))] / 10)
