"""Computing the loss and metrics of a batch, and averaging them over batches."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.train.loop._metrics import Metrics, accuracy, resolve
from ferrax.train.loop._precision import cast


class Count(NamedTuple):
    """A key in a dict of scores, whose value is the batch's weight in the mean of score `name`.

    A score without such an entry is weighted by the batch's number of rows.
    """

    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """Either a loss of `(predictions, targets)` with metrics, or a function of `(model, batch)`."""

    loss: Callable[..., Any] | None
    function: Callable[..., Any] | None
    metrics: Mapping[str, Callable[..., Any]]

    @classmethod
    def of(cls, loss: Any, objective: Any, metrics: Metrics, *, needed: bool = True) -> "Objective":
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function such as losses.cross_entropy, not {loss!r}.")
        if objective is not None and not callable(objective):
            raise TypeError(f"objective must be a function of (model, batch), not {objective!r}.")
        if objective is not None and (loss is not None or metrics):
            raise TypeError(
                "objective= takes the place of loss= and metrics=. "
                "Let it return (loss, {'name': metric})."
            )
        if loss is None and objective is None and (needed or not metrics):
            raise TypeError(
                "Pass loss=, a function of (predictions, targets), "
                "or objective=, a function of (model, batch)."
            )
        if loss is not None and list(_parameters(loss))[:1] == ["model"]:
            raise TypeError("loss= is given (predictions, targets). Pass this one as objective=.")
        return cls(loss, objective, resolve(metrics))

    def __call__(self, model: Any, batch: Any, dtype: Any = None) -> dict[Any, Array]:
        """Return the scores in this order: the loss if there is one, the metrics, the `Count`s."""
        counts: dict[Any, Any] = {}
        if self.function is not None:
            result = self.function(model, batch)
            loss, metrics = (
                result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            )
            if not isinstance(metrics, Mapping) or "loss" in metrics or not hasattr(loss, "shape"):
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
        scores = {} if loss is None else {"loss": jnp.asarray(loss, float)}
        means = {name: jnp.mean(x, dtype=float) for name, x in {**metrics, **counts}.items()}
        return scores | means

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
                self.sums[name] = self.sums.get(name, 0.0) + value * count
                self.counts[name] = self.counts.get(name, 0) + count

    def result(self) -> dict[str, float]:
        return {name: total / (self.counts[name] or 1) for name, total in self.sums.items()}
