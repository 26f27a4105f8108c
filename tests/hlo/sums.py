"""Products and reductions, over whole axes or over windows."""

import dataclasses
import math

import numpy as np

from hlo.elementwise import wide
from hlo.movement import padded
from hlo.parsing import integers
from hlo.strictness import call, choose

# Each is computed in full, which is at least what it asks for.
PRECISIONS = dict.fromkeys(("default", "high", "highest"))


def product(a, b, contracting, batch):
    """The axes of the result are the batch, the others of `a`, and then the others of `b`.

    `contracting` and `batch` each hold the axes of `a` and those of `b`.
    """

    def as_matrices(x, summed, shared):
        free = [axis for axis in range(x.ndim) if axis not in (*shared, *summed)]
        sizes = [[x.shape[axis] for axis in axes] for axes in (shared, free, summed)]
        return wide(x).transpose(*shared, *free, *summed).reshape([*map(math.prod, sizes)]), sizes

    a, (examples, rows, _) = as_matrices(a, contracting[0], batch[0])
    b, (_, columns, _) = as_matrices(b, contracting[1], batch[1])
    return (a @ b.mT).reshape([*examples, *rows, *columns])


def _dot(
    shape,
    a,
    b,
    *,
    lhs_contracting_dims=(),
    rhs_contracting_dims=(),
    lhs_batch_dims=(),
    rhs_batch_dims=(),
    operand_precision="{default,default}",
):
    for precision in operand_precision.strip("{}").split(","):
        choose(PRECISIONS, precision, "precision")
    contracting = lhs_contracting_dims, rhs_contracting_dims
    return product(a, b, contracting, (lhs_batch_dims, rhs_batch_dims))


def _folded(terms, initial, combine):
    """Reduce the first axis of each array of `terms`, in a tree as a GPU does."""
    terms = [
        np.concatenate([x, np.full((1, *x.shape[1:]), z)])
        for x, z in zip(terms, initial, strict=True)
    ]
    while half := len(terms[0]) // 2:
        pairs = combine(*(x[:half] for x in terms), *(x[half : 2 * half] for x in terms))
        pairs = pairs if isinstance(pairs, tuple) else (pairs,)
        terms = [np.concatenate([y, x[2 * half :]]) for x, y in zip(terms, pairs, strict=True)]
    return tuple(x[0] for x in terms) if len(terms) > 1 else terms[0][0]


def _reduce(shape, *operands, dimensions, to_apply):
    count = len(operands) // 2
    leading = (np.moveaxis(x, dimensions, range(len(dimensions))) for x in operands[:count])
    terms = [x.reshape(-1, *x.shape[len(dimensions) :]) for x in leading]
    return _folded(terms, operands[count:], to_apply)


@dataclasses.dataclass(frozen=True)
class Window:
    """The window of a pooling or a convolution. Each field has an entry for each axis."""

    size: tuple
    stride: tuple
    pad: tuple  # low and high
    lhs_dilate: tuple  # of the input
    rhs_dilate: tuple  # of the window
    rhs_reversal: tuple

    @classmethod
    def parse(cls, text):
        """From a text such as `{size=3x3 stride=2x2 pad=0_1x0_1}`."""
        given = dict(part.split("=") for part in text.strip("{}").split())
        rank = given["size"].count("x") + 1
        fields = dict.fromkeys(("stride", "lhs_dilate", "rhs_dilate"), (1,) * rank)
        fields["rhs_reversal"] = (0,) * rank
        pad = tuple(map(integers, given.pop("pad", "x".join(["0_0"] * rank)).split("x")))
        return call(cls, pad=pad, **fields | {name: integers(x) for name, x in given.items()})

    def padded(self, x, value):
        """`x` with its leading axes padded and dilated."""
        return padded(
            x, value, [(*p, d - 1) for p, d in zip(self.pad, self.lhs_dilate, strict=True)]
        )

    def taps(self, outputs):
        """Each place in the window, and the part of the padded input that it meets."""
        for place in np.ndindex(self.size):
            offsets = np.where(self.rhs_reversal, np.subtract(self.size, 1) - place, place)
            axes = zip(offsets, self.rhs_dilate, outputs, self.stride, strict=True)
            yield place, tuple(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in axes)


def _reduce_window(shape, *operands, window, to_apply):
    count, window = len(operands) // 2, Window.parse(window)
    outputs = (shape[0] if count > 1 else shape).sizes
    arrays = map(window.padded, operands[:count], operands[count:])
    terms = [np.stack([x[part] for _, part in window.taps(outputs)]) for x in arrays]
    return _folded(terms, operands[count:], to_apply)


INSTRUCTIONS = {"dot": _dot, "reduce": _reduce, "reduce-window": _reduce_window}
