"""Scaling and encoding, learned from the training rows alone, and kept as JSON."""

import collections
import dataclasses
import math
import re
from typing import Any

import numpy as np

from ferrax.data._scaling import bounds, is_far, learn_feature, moments, scaled
from ferrax.data.dataset import Dataset, Inputs
from ferrax.data.files import DataError, shown
from ferrax.data.tabular._cells import folded
from ferrax.data.tabular._columns import Categories, Column, categories, missing

MOST_CATEGORIES = 100  # of one column
MOST_CLASSES = 1000
MOST_NUMBERS = 10**9  # in all rows, once encoded
_CLASSES_OF_NUMBERS = 20
_SCALING = ("mean", "scale", "low", "high")


@dataclasses.dataclass
class Encoder:
    """Converts inputs to float32 features. Its field names are keys of the stored predictor.

    Attributes:
        shape: The shape of one row of features.
        columns: For a table, each column's name, with its categories or its mean, scale and bounds.
        mean: For arrays, the mean of each feature, or of each channel of images.
        scale: For arrays, the standard deviations that go with `mean`.
        numbered: The table had no header.
        width: Its number of columns, if it had no header or one of their numbers. Format 1 does
            not count ignored columns at the end.
        decimal: The table's decimal mark, for new rows that do not show their own.
        units: The % or currency of each column that had one.
        low: For arrays, the values at which each feature or channel is clipped from below.
        high: The same from above. Format 1 has no bounds.
    """

    shape: list[int]
    columns: list[dict[str, Any]] | None = None
    mean: list[float] | None = None
    scale: list[float] | None = None
    numbered: bool = False
    width: int = 0
    decimal: str | None = None
    units: dict[str, str] = dataclasses.field(default_factory=dict)
    low: list[float] | None = None
    high: list[float] | None = None

    def __post_init__(self) -> None:
        """Check the fields, as they may come from a damaged file."""
        if self.columns is None:
            return
        kinds = {"name", "categories"}, {"name", "mean", "scale"}, {"name", *_SCALING}
        whole = all(set(spec) in kinds for spec in self.columns)
        if not whole or self.shape != [_feature_count(self.columns)]:
            raise ValueError("The columns do not describe the features.")

    @property
    def used(self) -> list[dict[str, Any]]:
        """The columns that have an effect. New rows need no others."""
        return [spec for spec in self.columns or () if _has_effect(spec)]

    @classmethod
    def learn(cls, inputs: Inputs, dataset: Dataset) -> "Encoder":
        if not isinstance(inputs, dict):
            if not (np.fmin.reduce(inputs) < np.fmax.reduce(inputs)).any():
                raise DataError(
                    "The inputs are constant: every training row has the same numbers, so there is "
                    "nothing to learn from. Is it the right array?"
                )
            return cls(list(inputs.shape[1:]), **_learn_arrays(inputs))
        columns = [{"name": name, **_learn_column(column)} for name, column in inputs.items()]
        if not any(map(_has_effect, columns)):
            raise DataError(
                "No column holds numbers that vary, or text that repeats, so there is nothing to "
                "learn from."
            )
        return cls(
            [_feature_count(columns)],
            columns,
            numbered=dataset.numbered,
            width=dataset.width,
            decimal=dataset.decimal,
            units=dataset.units,
        )

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """A missing number becomes the mean. A missing, rare or new category becomes all zeros."""
        rows = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
        if rows * math.prod(self.shape) > MOST_NUMBERS:
            raise DataError(
                f"Encoded, the data has over {MOST_NUMBERS:,} numbers, the limit. Use part of it."
            )
        if not isinstance(inputs, dict):
            return scaled(inputs, self.mean, self.scale, self.low, self.high)
        out, start = np.zeros((rows, *self.shape), np.float32), 0
        for spec in self.columns or ():
            column = inputs[spec["name"]] if _has_effect(spec) else None
            if isinstance(column, Categories):
                indices = _category_indices(column, spec["categories"])
                out[indices >= 0, start + indices[indices >= 0]] = 1
            elif column is not None:
                out[:, start] = scaled(column, *_scaling(spec))
            start += _feature_count([spec])
        return out

    def notes(self, inputs: Inputs) -> tuple[int, list[str]]:
        """Return the number of missing cells, and notes on how they and rare values are read."""
        if not isinstance(inputs, dict):
            count = int(np.isnan(inputs).sum()) if inputs.dtype.kind == "f" else 0
            far = is_far(inputs, self.mean, self.scale, self.low, self.high)
            far_rows = np.flatnonzero(far.reshape(len(far), -1).any(1))
            notes = [f"{count:,} missing numbers take the training mean"] * bool(count)
            if len(far_rows):
                where = f"{len(far_rows):,} of the rows, the first at index {far_rows[0]}"
                notes.append(_note_on_outliers(where, clipped=self.low is not None))
            return count, notes
        lacking = {name: n for name, x in inputs.items() if (n := int(missing(x).sum()))}
        notes, count = [], sum(lacking.values())
        if count:
            where = ", ".join(f"{shown(name)} {n:,}" for name, n in list(lacking.items())[:6])
            notes.append(
                f"{count:,} missing cell{'s' * (count > 1)} "
                f"({where}{', ...' * (len(lacking) > 6)}): "
                "a number takes the training mean, and text counts as no category"
            )
        used = {spec["name"] for spec in self.used}
        if unused := [name for name in inputs if name not in used]:
            notes.append(
                f"no effect from {_short_list(unused)}: "
                "in the training rows, numbers must vary and text must repeat"
            )
        outliers = []
        for spec in self.used:
            column = inputs[spec["name"]]
            if isinstance(column, Categories):
                other = int(
                    ((_category_indices(column, spec["categories"]) < 0) & ~missing(column)).sum()
                )
                text = f"{other:,} cell{'s' * (other > 1)} of {shown(spec['name'])}"
                notes += [f"{text} with a rare or new value: no category"] * bool(other)
            elif len(far := column[is_far(column, *_scaling(spec))]):
                outliers.append(f"{shown(spec['name'])} ({len(far):,}, such as {far[0]:g})")
        if outliers:
            where = ", ".join(outliers[:6]) + ", ..." * (len(outliers) > 6)
            notes.append(_note_on_outliers(where, any("low" in spec for spec in self.used)))
        return count, notes


def _note_on_outliers(where: str, clipped: bool) -> str:
    outcome = "They were clipped" if clipped else "Do not trust the predictions for those rows"
    return f"outliers far outside the range of the training rows in {where}. {outcome}"


def _scaling(spec: dict[str, Any]) -> list[Any]:
    return [spec.get(key) for key in _SCALING]


def _learn_arrays(x: np.ndarray) -> dict[str, Any]:
    if x.ndim == 2:
        features = [learn_feature(column) for column in x.T]
        return {key: [feature[key] for feature in features] for key in _SCALING}
    low, high = zip(*(bounds(channel) for channel in np.moveaxis(x, -1, 0)), strict=True)
    mean, scale = moments(x)
    return {"mean": mean.tolist(), "scale": scale.tolist(), "low": [*low], "high": [*high]}


def _short_list(names: list[Any]) -> str:
    more = f" and {len(names) - 6:,} more" if len(names) > 6 else ""
    return ", ".join(shown(str(name)) for name in names[:6]) + more


def _feature_count(columns: list[dict[str, Any]]) -> int:
    return sum(len(spec.get("categories", [0])) for spec in columns)


def _has_effect(spec: dict[str, Any]) -> bool:
    return bool(spec.get("categories") or spec.get("scale"))


def _learn_column(column: Column) -> dict[str, Any]:
    if not isinstance(column, Categories):
        return learn_feature(column)
    counts = np.bincount(column.codes + 1, minlength=len(column.names) + 1)[1:]
    common = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
    # A value that occurs once, such as a name, could only be memorised.
    return {"categories": [column.names[i] for i in sorted(common) if counts[i] > 1]}


def _category_indices(column: Categories, names: list[str]) -> np.ndarray:
    """Each cell's index in `names`, or -1. The same spelling comes before a similar one."""
    alike = {_plain(name): i for i, name in enumerate(names)}
    exact = {name: i for i, name in enumerate(names)}
    indices = (exact[x] if x in exact else alike.get(_plain(x), -1) for x in column.names)
    return np.array([*indices, -1])[column.codes]


def _plain(category: str) -> str:
    """Spreadsheets write True as TRUE, and pandas writes 3 as 3.0 if its column has a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", folded(category))


@dataclasses.dataclass
class Target:
    """What is predicted: one of `classes`, or else a number that the model sees scaled.

    A predicted number is clipped to `low` and `high`, which format 1 lacks.
    """

    name: str
    classes: list[Any] | None = None
    mean: float = 0.0
    scale: float = 1.0
    low: float | None = None
    high: float | None = None

    @classmethod
    def choose(cls, dataset: Dataset, task: str | None) -> tuple["Target", np.ndarray, str]:
        """Return the target, its values with classes as indices, and why the task was chosen."""
        column, name = dataset.targets, dataset.target_name
        if isinstance(column, Categories):
            if task == "regression":
                raise DataError(f"The target {shown(name)} is text, so it cannot be regressed on.")
            classes: list[Any] = sorted(column.names[i] for i in np.unique(column.codes))
            if not task and len(classes) > len(column) / 2:
                raise DataError(
                    f"The target {shown(name)} is text with {len(classes):,} values in "
                    f"{len(column):,} rows, such as {shown(classes[0])}. If they are numbers, "
                    "remove the words. If they are classes, pass --task classification."
                )
            values, reason = _category_indices(column, classes), "is text"
        else:
            kinds, values = np.unique(column, return_inverse=True)
            whole = bool((kinds == np.round(kinds)).all())
            reason = f"has {len(kinds):,} distinct {'whole ' * whole}numbers"
            # Many distinct numbers are classes only if consecutive and about equally common.
            counts = np.bincount(values)
            numbered = kinds[0] in (0, 1) and kinds[-1] - kinds[0] == len(kinds) - 1
            even = (
                numbered
                and counts.min() >= max(10, counts.max() / 3)
                and len(kinds) <= MOST_CLASSES
            )
            few = len(kinds) <= min(_CLASSES_OF_NUMBERS, len(column) / 3)
            guess = len(kinds) <= 2 or (whole and (few or even))
            classes = [int(k) if whole else float(k) for k in kinds.tolist()]
            if dataset.target_cells is not None and len(kinds) <= MOST_CLASSES:
                classes, values = _as_spelled(kinds, values, dataset.target_cells)
            if len(kinds) < len(classes) <= min(_CLASSES_OF_NUMBERS, len(column) / 3):
                guess, reason = True, "has labels that differ only in spelling, as 3.1 and 3.10 do"
            if task == "regression" or not (task or guess):
                return cls(name), column, reason
            if np.abs(kinds).max() >= 2**53:
                raise DataError(
                    f"The labels in {shown(name)} have too many digits to be told apart as "
                    f"numbers. Store them as text, or in a table pass --text {shown(name)}."
                )
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise DataError(
                f"The target {shown(name)} has {len(classes):,} distinct "
                f"value{'s' * (len(classes) > 1)}, and classification needs from 2 to "
                f"{MOST_CLASSES:,}. Is it the right column?"
            )
        return cls(name, classes), values.astype(np.int32), reason

    def notes(self, values: np.ndarray) -> list[str]:
        """Notes on classes that may be typos, or the last cell of a file that was cut short."""
        if self.classes is None:
            return []
        lone = [self.classes[i] for i in np.flatnonzero(np.bincount(values) == 1)]
        spellings = collections.Counter(folded(str(name)) for name in self.classes)
        alike = [name for name in self.classes if spellings[folded(str(name))] > 1]
        found = {"with only one row": lone, "that differ only in letter case or spaces": alike}
        return [f"classes {kind}: {_short_list(names)}" for kind, names in found.items() if names]

    def learn(self, values: np.ndarray) -> None:
        if self.classes is None:
            self.mean, self.scale = (float(x[0]) for x in moments(values[:, None]))
            self.low, self.high = bounds(values)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values if self.classes else scaled(values[:, None], self.mean, self.scale)

    def numbers(self, outputs: np.ndarray) -> np.ndarray:
        numbers = outputs[:, 0].astype(float) * self.scale + self.mean
        return numbers if self.low is None else np.clip(numbers, self.low, self.high)


def _as_spelled(
    numbers: np.ndarray, indices: np.ndarray, cells: np.ndarray
) -> tuple[list[Any], np.ndarray]:
    """The classes as the cells spell them, in the order of their numbers, and each row's class.

    3.1 and 3.10 are two classes, and so are 7 and 007. 1 and 1.0 are one, under the commoner name.
    The classes are numbers only if those print as the cells do.
    """
    text = categories(cells.tolist())
    number_of = np.zeros(len(text.names), int)
    number_of[text.codes] = indices
    keys = [
        (i, name if numbers[i] % 1 or re.match(r"[-+]?0\d", name) else "")
        for i, name in zip(number_of.tolist(), text.names, strict=True)
    ]
    names = {keys[i]: text.names[i] for i in np.argsort(np.bincount(text.codes), kind="stable")}
    order = {key: i for i, key in enumerate(sorted(names))}
    labels = [names[key] for key in order]
    plain = [float(numbers[i]) if "." in names[i, key] else int(numbers[i]) for i, key in order]
    classes = plain if list(map(str, plain)) == labels else labels
    return [*classes], np.array([order[key] for key in keys])[text.codes]
