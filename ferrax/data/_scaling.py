"""Standardizing numbers, so that an outlier neither sets the scale nor reaches the model whole."""

import math
from typing import Any

import numpy as np

_BLOCK = 2**22
_MOST_DEVIATIONS = 1e6  # scaled values are clipped here, so that they cannot overflow the model
# A training value is an outlier if it lies this many times the width of the middle 98% beyond it.
# Lognormal values with a sigma of 1 reach that less than once in a billion.
_OUTLIER_WIDTHS = 50
# Values may leave the training range by this share of its width before they are clipped.
_MARGIN = 0.5


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation for each index of the last axis, in float64, ignoring NaN.

    The deviation of a constant is exactly 0, even if its mean was rounded.
    """
    blocks = np.array_split(x, math.ceil(x.size / _BLOCK) or 1)

    def total(fn: Any) -> Any:
        return sum(
            np.nansum(fn(block.reshape(-1, x.shape[-1]).astype(float)), 0) for block in blocks
        )

    count = np.maximum(total(lambda b: ~np.isnan(b)), 1)
    mean = total(lambda b: b) / count
    spread = np.sqrt(total(lambda b: (b - mean) ** 2) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, 0)


def bounds(x: np.ndarray) -> tuple[float, float]:
    """The range of `x` with a margin, ignoring NaN."""
    low, high = (float(f.reduce(x, None)) for f in (np.fmin, np.fmax))
    margin = _MARGIN * (high - low)
    return (0.0, 0.0) if math.isnan(margin) else (low - margin, high + margin)


def learn_feature(x: np.ndarray) -> dict[str, float]:
    """The mean, scale and bounds of one feature's training values, leaving out outliers."""
    x = x[~np.isnan(x)].astype(float)
    if len(x) > 2:
        trimmed = math.ceil(len(x) / 100)
        low, high = np.partition(x, [trimmed, -1 - trimmed])[[trimmed, -1 - trimmed]]
        reach = _OUTLIER_WIDTHS * (high - low)
        x = x[(low - reach <= x) & (x <= high + reach)] if reach else x
    (mean,), (scale,) = moments(x[:, None])
    low, high = bounds(x) if len(x) else (0.0, 0.0)
    return {"mean": float(mean), "scale": float(scale), "low": low, "high": high}


def scaled(x: np.ndarray, mean: Any, scale: Any, low: Any = None, high: Any = None) -> np.ndarray:
    """Clip and standardize `x`. A scale of 0 gives 0, as the model saw only one value there."""
    scale = np.where(scale, scale, np.inf)
    out, step = np.empty(x.shape, np.float32), max(_BLOCK * len(x) // x.size, 1)
    for i in range(0, len(x), step):
        block = x[i : i + step] if low is None else np.clip(x[i : i + step], low, high)
        block = np.clip((block - np.asarray(mean)) / scale, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        out[i : i + step] = np.nan_to_num(block)
    return out


def is_far(x: np.ndarray, mean: Any, scale: Any, low: Any = None, high: Any = None) -> np.ndarray:
    """Where `x` is out of bounds, in a feature that has an effect.

    A predictor of format 1 has no bounds, so it goes by the distance from the mean.
    """
    if low is None:
        low, high = (mean + sign * _OUTLIER_WIDTHS * np.asarray(scale) for sign in (-1, 1))
    return ((x < low) | (x > high)) & (np.asarray(scale) > 0)
