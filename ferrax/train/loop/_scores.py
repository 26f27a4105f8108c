"""The scores of one step, which stay on the device until they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrax.train.loop._objective import Count


class StepScores:
    """What one step has returned.

    Attributes:
        step: The number of batches up to and with this one.
        rows: The number of rows in its batch.
    """

    __slots__ = ("_parts", "rows", "step")

    def __init__(self, step: int, rows: int, names: Sequence[Any], values: Any) -> None:
        self.step, self.rows, self._parts = step, rows, [(names, values)]

    def add_update(self, names: Sequence[Any], values: Any) -> None:
        """Add the metrics of the update from accumulated gradients that follows this step."""
        self._parts.append((names, values))

    def is_finite(self) -> bool:
        """Whether the loss was finite, and the gradients did not overflow at every loss scale."""
        values = np.asarray(self._parts[0][1])
        return bool(np.isfinite(values[0]) and not values[-1])

    def with_counts(self) -> dict[Any, float]:
        return {
            name: value
            for names, values in self._parts
            for name, value in zip(names, np.asarray(values).tolist(), strict=False)
        }

    def values(self) -> dict[str, float]:
        return {k: value for k, value in self.with_counts().items() if not isinstance(k, Count)}
