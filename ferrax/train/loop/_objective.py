"""Computing the loss and metrics of a batch, and averaging them over batches."""

import collections
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.train.loop._batches import not_a_batch, rows_in_batch
from ferrax.train.loop._metrics import Metrics, accuracy, resolve
from ferrax.train.loop._precision import cast


class Count(NamedTuple):
    """A key in a dict of scores, whose value is the batch's weight in the mean of score `name`.

    A score without such an entry is weighted by the batch's number of rows.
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
        if loss is not None and list(_parameters(loss))[:1] == ["model"]:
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
        counts: dict[Any, Any] = {}
        if self.function is not None:
            result = self.function(model, batch)
            loss, metrics = (
                result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            )
            taken = {"loss", *self.of_updates}
            if not (isinstance(metrics, Mapping) and hasattr(loss, "shape")) or taken & {*metrics}:
                raise TypeError(
                    "objective must return a loss, or (loss, metrics) with a dict of other names."
                )
        else:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
                raise TypeError(
                    "With loss=, data and batches must be a pair (inputs, targets), not a "
                    f"{type(batch).__name__}{size}. For any other form, pass objective=."
                )
            predictions = call_model(model, cast(batch[0], dtype))
            if dtype is not None:
                predictions = cast(predictions, jnp.float32)
            loss = None if self.loss is None else self.loss(predictions, batch[1])
            metrics, counts = self._metrics_and_counts(predictions, batch[1])
        if loss is not None and jnp.ndim(loss):
            raise ValueError(
                f"The loss has shape {jnp.shape(loss)}, but must be one number a batch. "
                "Take its mean."
            )
        # Unlike a dict, this keeps its order as a pytree.
        scores = collections.OrderedDict({} if loss is None else {"loss": jnp.asarray(loss, float)})
        scores |= {name: jnp.mean(x, dtype=float) for name, x in metrics.items()}
        if self.batch_weight is not None:
            weight = _weight_of(batch, self.batch_weight)
            for name in [n for n in scores if n == "loss" or Count(n) not in counts]:
                counts[Count(name)] = weight
                # A mean over nothing is often 0 / 0. A weight that is not valid stops the run.
                scores[name] = jnp.where(weight > 0, scores[name], 0 * weight)
        return scores | {name: jnp.mean(x, dtype=float) for name, x in counts.items()}

    def _metrics_and_counts(
        self, predictions: Any, targets: Any
    ) -> tuple[dict[str, Any], dict[Count, Any]]:
        metrics, counts = {}, {}
        options = {name: p.default for name, p in _parameters(self.loss).items()}
        ignored = options.get("ignore_index")
        ignored = int(ignored) if isinstance(ignored, numbers.Integral) else None
        if (total := _total_weight(targets, ignored, options.get("class_weights"))) is not None:
            counts[Count("loss")] = total
        try:
            for name, fn in self.metrics.items():
                if fn is accuracy:
                    metrics[name], counts[Count(name)] = accuracy(predictions, targets, ignored)
                else:
                    metrics[name] = fn(predictions, targets)
        except jax.errors.JAXTypeError as error:
            error.add_note("Metrics are compiled: write them with jax.numpy, not with NumPy.")
            raise
        return metrics, counts


def _weight_of(batch: Any, batch_weight: Callable[[Any], Any]) -> Array:
    """The weight that the user gives a batch, or NaN if that is negative or not finite."""
    try:
        weight = jnp.asarray(batch_weight(batch), float)
    except (
        jax.errors.JAXTypeError,
        jax.errors.JAXIndexError,
    ):  # it needs values, so run it on the host
        like = jax.ShapeDtypeStruct((), jnp.float32)
        weight = jax.pure_callback(lambda x: np.float32(batch_weight(x)), like, batch)
    if weight.ndim:
        raise ValueError(
            f"batch_weight gave the shape {weight.shape}, but must give one number. Take its sum."
        )
    valid = (weight >= 0) & jnp.isfinite(weight)
    if not isinstance(valid, jax.core.Tracer) and not valid:
        raise ValueError(f"batch_weight gave {weight}, but must give a finite number, 0 or more.")
    return jnp.where(valid, weight, jnp.nan)


def _total_weight(labels: Any, ignored: int | None, class_weights: Any) -> Array | None:
    """The total label weight that a classification loss divides by, or None if each weighs 1."""
    weighted = np.ndim(class_weights) == 1
    if not hasattr(labels, "dtype"):
        return None
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        soft = weighted and labels.shape[-1:] == np.shape(class_weights) and labels.ndim > 1
        return jnp.sum(labels @ jnp.asarray(class_weights, float)) if soft else None
    if not weighted and ignored is None:
        return None
    labels = labels.astype(int)
    each = jnp.asarray(class_weights, float)[labels] if weighted else jnp.ones_like(labels)
    return jnp.sum(each, where=None if ignored is None else labels != ignored)


def call_model(model: Any, inputs: Any) -> Any:
    try:
        return model(inputs)
    except TypeError as error:
        if isinstance(inputs, tuple | dict) and "required positional argument" in str(error):
            error.add_note("The model gets all its inputs as one argument. Unpack it in __call__.")
        raise


def _parameters(fn: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of `fn`. Keywords bound by `functools.partial` appear as defaults."""
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return {}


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
        return {name: total / (self.counts[name] or 1) for name, total in self.sums.items()}
