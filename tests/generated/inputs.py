"""The arrays that a program is called with: ordinary ones, and ones with a hazard."""

import dataclasses

import jax.numpy as jnp
import numpy as np

# A program calls its dtypes by these names, so that they can all be bound to wider ones.
DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "c64": "complex64"}
WIDE_DTYPES = dict.fromkeys(DTYPES, "float64") | {"c64": "complex128"}

# With any of these, masks may also hide whole rows, and labels may be out of range.
HAZARDS = ("masks", "ties", "zeros", "tails", "huge", "offset", "extremes", "infinities", "NaN")


@dataclasses.dataclass(frozen=True)
class Input:
    """An argument of a program.

    Attributes:
        kind: `real`, which hazards apply to; `plain`, which is always ordinary; `target`, from 0
            to 1; `labels`; `mask`; or `padding`, which is 0 where a mask is true.
        number: The scale of real numbers, the count of classes, or the fill of padding.
        axis: The axis along which a mask is padded.
    """

    shape: tuple[int, ...]
    dtype: str
    kind: str = "real"
    number: float = 1.0
    axis: int = -1

    def draw(self, rng, hazard):
        if self.kind == "mask":
            return self._mask(rng, hazard)
        if self.kind == "labels":
            return self._labels(rng, hazard)
        if self.kind == "padding":
            x = np.where(self._mask(rng, hazard), 0, self.number)
        elif self.kind == "target":
            x = rng.random(self.shape)
            x = x.round() if rng.random() < 0.5 else x
        else:
            x = self.number * rng.normal(size=self.shape)
        if self.kind == "real" and hazard:
            x = _with_hazard(rng, x, hazard, jnp.finfo(DTYPES[self.dtype]))
        if self.dtype == "c64":
            x = x + 1j * rng.normal(size=self.shape)
        return np.asarray(x).astype(jnp.dtype(DTYPES[self.dtype]))

    def _mask(self, rng, hazard):
        rows = np.moveaxis(np.empty(self.shape), self.axis, -1).shape
        position, length = np.arange(rows[-1]), rng.integers(1, rows[-1] + 1, (*rows[:-1], 1))
        scattered = (rng.random(rows) < 0.6) | (position == length - 1)
        left_padded = position >= rows[-1] - length
        seen = [scattered, position < length, left_padded, left_padded][rng.integers(4)]
        if hazard == "masks" or (hazard and rng.random() < 0.25):
            seen[tuple(rng.integers(n) for n in rows[:-1])] = False
        return np.ascontiguousarray(np.moveaxis(seen, -1, self.axis))

    def _labels(self, rng, hazard):
        classes = int(self.number)
        labels = rng.integers(classes, size=self.shape, dtype=np.int32)
        if hazard == "masks" or (hazard and rng.random() < 0.25):
            unusual = rng.choice([-1, -1, -100, -classes, -classes - 1, classes])
            labels.flat[rng.integers(labels.size, size=2)] = unusual
        return labels


def _with_hazard(rng, x, hazard, limits):
    some = rng.random(x.shape) < 0.3
    if hazard == "ties":
        return np.round(2 * x) / 2
    if hazard == "zeros":
        rows = rng.random((*x.shape[:-1], 1)[: x.ndim]) < 0.3
        return np.where(some | rows, 0, x)
    if hazard == "huge":  # a product of two is 1e10, which outweighs a mask's fill of -1e9
        return x * (1e5 if limits.maxexp > 16 else 50) if rng.random() < 0.7 else x
    if hazard == "masks" or rng.random() < 0.5:
        return x
    if hazard == "tails":
        return np.where(some, 25 * x, x)
    if hazard == "offset":  # a variance computed in one pass loses most of its digits
        return x + float(limits.eps) ** -0.4
    largest = float(limits.max)
    values = {"extremes": [-largest, largest], "infinities": [-np.inf, np.inf], "NaN": [np.nan]}
    x = np.array(x)
    x.flat[rng.integers(x.size, size=rng.integers(1, 3))] = rng.choice(values[hazard])
    return x
