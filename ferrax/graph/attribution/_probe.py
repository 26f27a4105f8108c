"""A model's outputs and input gradients for many examples, a batch at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax import ops
from ferrax._util.devices import Placement
from ferrax.graph._grad import grad
from ferrax.graph._inference import for_inference
from ferrax.graph.ir.precision import at_full_precision
from ferrax.rules.arrays import widen

# Rounding differs with the size of a batch, but even in bfloat16 by less than this share of the
# largest output.
_ROUNDING = 0.05


class Probe:
    """Runs a copy of a model in `eval()` mode, on each example alone.

    Under `vmap` no example can affect another's gradient, whatever the model does with a batch.

    Attributes:
        is_scalar: The model maps all of `x` to one number, so `x` is a single example.
    """

    def __init__(
        self, model: Any, x: np.ndarray, args: Sequence[Any], probability: bool, batch_size: int
    ) -> None:
        if not isinstance(args, Sequence) or any(np.asarray(a).dtype == object for a in args):
            raise TypeError(
                "args must be a list of arrays, such as args=[mask]. For any other argument, pass "
                "a function that closes over it."
            )
        self._call, state = for_inference(model)
        self._placement = Placement.of(state)
        self._state = self._placement.moved(state)
        self._probability, self._batch_size = probability, batch_size
        y = self._shape(x, *args)
        _check_output(y, x.shape)
        self.is_scalar = not y.shape
        self._args = [np.asarray(a)[None] if self.is_scalar else np.asarray(a) for a in args]
        if not self.is_scalar and any(a.shape[:1] != x.shape[:1] for a in self._args):
            raise ValueError(
                f"Each array in args needs a row for each of the {len(x)} examples. "
                "For an argument that they share, pass a function that closes over it."
            )
        if not self.is_scalar:
            alone = self._shape(x[:1], *(a[:1] for a in self._args))
            if alone.size * len(x) != y.size:
                raise ValueError(
                    f"The model returns {y.shape} for all of x, but {alone.shape} for one example. "
                    "Pass arrays with a row for each example in args=, and do not close over them. "
                    "If x is one example, as a graph is, pass a function that returns one number."
                )
        self._outputs = _compiled(jax.vmap(self._of_one, (None, 0, 0)))
        self._gradients = _compiled(jax.vmap(self._gradient_of_one, (None, 0, 0, 0)))

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """The `(examples, outputs)` of the model."""
        parts = (self._run(self._outputs, rows, x[rows], len(x)) for rows in self._batches(len(x)))
        return np.concatenate(list(parts))

    def warn_if_examples_mix(self, x: np.ndarray, outputs: np.ndarray) -> None:
        """Compare the `outputs` of examples alone with those of the first batch as a whole."""
        count = min(len(x), max(self._batch_size, 2))
        if count < 2:
            return
        with self._placement.as_default():
            y = _compiled(self._call)(self._state, x[:count], *(a[:count] for a in self._args))
            together = np.asarray(self._explained(y.reshape(count, -1)))
        finite = np.isfinite(together) & np.isfinite(outputs[:count])
        together, alone = together[finite], outputs[:count][finite]
        if np.any(np.abs(together - alone) > _ROUNDING * np.abs(together).max(initial=0)):
            warnings.warn(
                "The model gives other outputs for each row of x alone than for a batch, and those "
                "alone are explained. Put the model in inference mode. If x is one example, give "
                "it a batch axis with x[None], or pass a function that returns one number.",
                stacklevel=3,
            )

    def total(
        self,
        x: np.ndarray,
        targets: np.ndarray,
        count: int,
        points: Callable[[np.ndarray, np.ndarray], np.ndarray],
        terms: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """For each example, a sum over its gradients at `count` points.

        `points(examples, indices)` makes one batch of those points, and `terms(gradients, indices)`
        says what each adds.
        """
        totals, pairs = np.zeros(x.shape), len(x) * count
        for batch in self._batches(pairs):
            rows, indices = np.divmod(batch, count)
            at = points(rows, indices).astype(x.dtype)
            gradients = self._run(self._gradients, rows, at, pairs, targets[rows])
            for row, term in zip(rows, terms(gradients, indices), strict=True):
                totals[row] += term
        return totals

    def _shape(self, *args: Any) -> Any:
        with self._placement.as_default():
            return jax.eval_shape(self._call, self._state, *args)

    def _batches(self, count: int) -> Iterator[np.ndarray]:
        for start in range(0, count, self._batch_size):
            yield np.arange(start, min(start + self._batch_size, count))

    def _run(
        self, fn: Callable[..., Any], rows: np.ndarray, x: np.ndarray, count: int, *more: Any
    ) -> np.ndarray:
        """The last batch repeats its last row, so that `fn` compiles once."""
        padded = np.minimum(np.arange(min(self._batch_size, count)), len(rows) - 1)
        batch = jax.tree.map(lambda a: a[padded], (x, [a[rows] for a in self._args], *more))
        with self._placement.as_default():
            return np.asarray(fn(self._state, *batch))[: len(rows)]

    def _of_one(self, state: Any, x: jax.Array, args: Sequence[Any]) -> jax.Array:
        if not self.is_scalar:
            x, args = jax.tree.map(lambda a: a[None], (x, args))
        return self._explained(self._call(state, x, *args).ravel())

    def _explained(self, y: jax.Array) -> jax.Array:
        y = widen(y)
        if not self._probability:
            return y
        return ops.softmax(y) if y.shape[-1] > 1 else ops.sigmoid(y)

    def _gradient_of_one(self, state: Any, x: jax.Array, args: Any, target: Any) -> jax.Array:
        return grad(lambda x: self._of_one(state, x, args)[target])(x)


def _compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Products rounded as on an accelerator would swamp the change from a nearby baseline."""
    return jax.jit(at_full_precision(fn))


def _check_output(y: Any, shape: tuple[int, ...]) -> None:
    if not jnp.issubdtype(getattr(y, "dtype", int), jnp.floating):
        raise TypeError(
            f"The model must return one float array, not {getattr(y, 'dtype', type(y).__name__)}. "
            "Pass a function that picks the output to explain."
        )
    if y.ndim > 2 or y.shape[:1] not in ((), shape[:1]):
        raise ValueError(
            f"For x of shape {shape}, the model returns {y.shape}, and not (examples, outputs), "
            "(examples,) or one number. Give a single example a batch axis, with x[None], or pass "
            "a function that picks the output, such as lambda x: model(x)[:, -1]."
        )
