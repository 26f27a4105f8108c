"""The scores of one step, which stay on the device until they are read."""

import math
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
        self.step, self.rows = step, rows
        self._parts = [(names, values)]

    def add_update(self, names: Sequence[Any], values: Any) -> None:
        """Add the metrics of the update from accumulated gradients that follows this step."""
        self._parts.append((names, values))

    def is_finite(self) -> bool:
        """Whether the loss was finite, and the gradients did not overflow at every loss scale."""
        values = self._fetched()[0][1]
        return math.isfinite(values[0]) and not values[-1]

    def with_counts(self) -> dict[Any, float]:
        return {k: x for part in self._fetched() for k, x in zip(*part, strict=False)}

    def values(self) -> dict[str, float]:
        return {k: value for k, value in self.with_counts().items() if not isinstance(k, Count)}

    def _fetched(self) -> list[tuple[Sequence[Any], list[float]]]:
        if not isinstance(self._parts[-1][1], list):
            self._parts = [(names, np.asarray(x).tolist()) for names, x in self._parts]
        return self._parts
