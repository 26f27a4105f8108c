"""Computing the loss and metrics of a batch, and averaging them over batches."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.nodes import is_array, positional_names, take
from ferrax.graph.loss_call import LossCall, loss_calls
from ferrax.train.loop._batches import inputs_and_targets, is_encoding, not_a_batch, rows_in_batch
from ferrax.train.loop._metrics import Mean, Metrics, accuracy, resolve
from ferrax.train.loop._precision import cast, cast_inputs
from ferrax.train.loop._weighing import Weighing, declared_call, given_weight, parameters

# The loss, the metrics by name, and what `loss_calls` finds in the loss.
_Scores = tuple[Any, Mapping[str, Any], list[LossCall | None]]

_NO_DIVISOR = (
    "The loss has means with ignore_index or weights, but no single divisor that follows from the "
    "batch. So a batch weighs its rows, and scores and accumulated gradients depend on the batch "
    "size. Pass batch_weight=, as in batch_weight=lambda batch: (batch[1] != -100).sum()."
)


class Count(NamedTuple):
    """A key in a dict of scores, whose value is the batch's weight in the mean of score `name`.

    A score without such an entry is weighted by the batch's number of rows. A weight of NaN says
    that the batch is not valid, and stops a run.
    """

    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """Either a loss of `(predictions, targets)` with metrics, or a function of `(model, batch)`.

    Attributes:
        of_updates: The kind of each metric that a step adds to the scores, such as `"grad_norm"`.
    """

    loss: Callable[..., Any] | None
    function: Callable[..., Any] | None
    metrics: Mapping[str, Callable[..., Any]]
    of_updates: Mapping[str, str]
    batch_weight: Callable[[Any], Any] | None
    _warned: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(
        cls,
        loss: Any,
        objective: Any,
        metrics: Metrics,
        batch_weight: Any = None,
        *,
        training: bool = True,
    ) -> "Objective":
        functions, of_updates = resolve(metrics)
        if of_updates and not training:
            raise ValueError(f"Only fit has the metric {next(iter(of_updates.values()))!r}.")
        if batch_weight is not None and not callable(batch_weight):
            raise TypeError(f"batch_weight must be a function of a batch, not {batch_weight!r}.")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function such as losses.cross_entropy, not {loss!r}.")
        if objective is not None and not callable(objective):
            raise TypeError(f"objective must be a function of (model, batch), not {objective!r}.")
        if objective is not None and (loss is not None or functions):
            raise TypeError(
                "objective= takes the place of loss= and metrics=, apart from 'grad_norm' and "
                "'learning_rate'. "
                "Let it return (loss, {'name': metric})."
            )
        if loss is None and objective is None and (training or not functions):
            raise TypeError(
                "Pass loss=, a function of (predictions, targets), "
                "or objective=, a function of (model, batch)."
            )
        if loss is not None and list(parameters(loss))[:1] == ["model"]:
            raise TypeError("loss= is given (predictions, targets). Pass this one as objective=.")
        return cls(loss, objective, functions, of_updates, batch_weight)

    def rows(self, batch: Any) -> int:
        """The number of examples in a batch. With a loss, that is the number of targets."""
        is_pair = self.function is None and isinstance(batch, tuple | list) and len(batch) == 2
        if not (is_pair and (targets := getattr(batch[1], "shape", ()))):
            return rows_in_batch(batch)
        inputs = getattr(batch[0], "shape", ())
        if len(inputs) == len(targets) == 1 and inputs != targets:
            raise not_a_batch(batch)
        return targets[0]

    def __call__(self, model: Any, batch: Any, dtype: Any = None) -> dict[Any, Array]:
        """Return the scores in this order: the loss if there is one, the metrics, the `Count`s."""
        if self.function is not None:
            loss, metrics, calls = self._of_function(self.function, model, batch)
        else:
            loss, metrics, calls = self._of_predictions(model, batch, dtype)
        if loss is not None and jnp.ndim(loss):
            raise ValueError(
                f"The loss has shape {jnp.shape(loss)}, but must be one number a batch. "
                "Take its mean."
            )
        weight = None if self.batch_weight is None else given_weight(batch, self.batch_weight)
        weighing = Weighing.of_only(calls)
        means = {
            name: _mean_of(x, weighing, weight, lambda: self.rows(batch))
            for name, x in metrics.items()
        }
        if loss is not None:
            total = self._weight(calls, weighing, batch) if weight is None else weight
            means = {"loss": Mean(loss, total), **means}
        # Unlike a dict, this keeps its order as a pytree.
        scores: dict[Any, Array] = collections.OrderedDict()
        for name, (value, count) in means.items():
            if jnp.iscomplexobj(value):
                raise TypeError(
                    f"The score {name!r} is complex, and must be real. For a squared error, use "
                    "abs(predictions - targets) ** 2."
                )
            value = jnp.asarray(value, float)
            # A mean over nothing is often 0 / 0. Where a built-in loss has counted nothing, the
            # other terms remain to be trained on, as with a batch of unlabeled examples.
            rest = jnp.isfinite(value) if name == "loss" and weight is None else np.False_
            scores[name] = value if count is None else jnp.where((count == 0) & ~rest, 0, value)
        counts = {name: x.count for name, x in means.items() if x.count is not None}
        return scores | {Count(name): jnp.asarray(x, float) for name, x in counts.items()}

    def _weight(
        self, calls: list[LossCall | None], only: Weighing | None, batch: Any
    ) -> Array | None:
        """The one divisor of these calls. Without one, the rows, or 0 if no call counts any."""
        if only or not calls:
            return only.total if only else None
        totals = jnp.array([Weighing.of(x).total if x else jnp.nan for x in calls])
        if _NO_DIVISOR not in self._warned:
            self._warned.add(_NO_DIVISOR)
            warnings.warn(_NO_DIVISOR, stacklevel=1)
        return jnp.where(totals.any(), self.rows(batch), 0)

    def _of_function(self, function: Callable[..., Any], model: Any, batch: Any) -> _Scores:
        loss, metrics = _loss_and_metrics(function(model, batch))
        taken = {"loss", *self.of_updates}
        if not (isinstance(metrics, Mapping) and hasattr(loss, "shape")) or taken & {*metrics}:
            raise TypeError(
                "objective must return a loss, or (loss, metrics) with a dict of other names."
            )

        def again(batch: Any, _: None) -> Any:
            return _loss_and_metrics(function(nnx.clone(model), batch))[0]

        return loss, metrics, loss_calls(again, batch) if self.batch_weight is None else []

    def _of_predictions(self, model: Any, batch: Any, dtype: Any) -> _Scores:
        inputs, targets = inputs_and_targets(batch)
        inputs = cast_inputs(lambda x: call_model(nnx.clone(model), x), inputs, dtype)
        predictions = call_model(model, inputs)
        if dtype is not None:
            predictions = cast(predictions, jnp.float32)
        loss = None
        calls: list[LossCall | None] = []
        if (loss_fn := self.loss) is not None:
            loss = loss_fn(predictions, targets)
            arrays, with_arrays = take(predictions, is_array)
            if call := declared_call(loss_fn, targets):
                calls = [call]
            else:
                calls = loss_calls(lambda t, p: loss_fn(with_arrays(p), t), targets, arrays)
        weighing = Weighing.of_only(calls)
        try:
            metrics = {
                name: fn(predictions, targets, *[weighing] * (fn is accuracy))
                for name, fn in self.metrics.items()
            }
        except jax.errors.JAXTypeError as error:
            error.add_note("Metrics are compiled: write them with jax.numpy, not with NumPy.")
            raise
        return loss, metrics, calls


def _loss_and_metrics(result: Any) -> Any:
    return result if isinstance(result, tuple) and len(result) == 2 else (result, {})


def _mean_of(
    metric: Any, weighing: Weighing | None, weight: Array | None, rows: Callable[[], int]
) -> Mean:
    """A metric's mean. If it has a value for each label, only those that the loss kept count."""
    if isinstance(metric, Mean):
        return metric
    values = jnp.asarray(metric, complex if jnp.iscomplexobj(metric) else float)
    if weighing and values.ndim and (kept := weighing.kept_in(values.shape)) is not None:
        return Mean(jnp.mean(values, where=kept), kept.sum() if weight is None else weight)
    mean = jnp.mean(values)
    if weighing and weight is None:  # 0 / 0 in a batch without labels must not spoil the others
        weight = jnp.where(jnp.isnan(mean) & ~weighing.kept.any(), 0, rows())
    return Mean(mean, weight)


def call_model(model: Any, inputs: Any) -> Any:
    """`model(inputs)`. A model whose first argument is `input_ids` gets a tokenizer's by name."""
    if is_encoding(inputs) and positional_names(model)[:1] == ["input_ids"]:
        return model(**inputs)
    try:
        return model(inputs)
    except (TypeError, ValueError, AttributeError) as error:
        is_ready_made = type(model).__module__.startswith("ferrax.models.")
        if isinstance(inputs, tuple | list | dict) and not is_ready_made:
            error.add_note("The model gets all its inputs as one argument. Unpack it in __call__.")
        raise


@dataclasses.dataclass
class Means:
    """Running means. They are summed batch by batch, so a resumed run rounds in the same way."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    counts: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Means":
        """Read a checkpoint's means, which have a count for each sum or one row count for all."""
        sums = stored["sums"]
        return cls(sums, stored.get("counts", dict.fromkeys(sums, stored.get("rows"))))

    def add(self, scores: Mapping[Any, float], rows: int) -> None:
        counts = {key.name: n for key, n in scores.items() if isinstance(key, Count)}
        for name, value in scores.items():
            if not isinstance(name, Count):
                count = counts.get(name, rows)
                # A value with no weight may be NaN. It stands only until another one counts.
                if not self.counts.get(name):
                    self.sums[name], self.counts[name] = value * count, count
                elif count:
                    self.sums[name] += value * count
                    self.counts[name] += count

    def result(self) -> dict[str, float]:
        """A mean over nothing is NaN."""
        return {name: total / (self.counts[name] or math.nan) for name, total in self.sums.items()}
