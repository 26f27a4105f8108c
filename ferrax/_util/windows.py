"""The geometry of sliding windows over channels-last arrays, for pooling and convolution."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Sizes = int | Sequence[int] | None
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

ZERO_PADDINGS = ("SAME", "SAME_LOWER", "VALID")


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def frozen(value: Any) -> Any:
    """Nested lists as nested tuples, which a static option has to be."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def per_axis(name: str, value: Sizes, rank: int) -> tuple[int, ...]:
    """One positive size for each spatial axis. `None` means 1."""
    sizes: Any = 1 if value is None else value
    sizes = (sizes,) * rank if is_integer(sizes) else sizes
    if not (
        isinstance(sizes, Sequence)
        and len(sizes) == rank
        and all(is_integer(size) and size > 0 for size in sizes)
    ):
        raise ValueError(
            f"{name} must be a positive integer for each of the {rank} spatial axes, not {value!r}."
        )
    return tuple(map(int, sizes))


def parse_padding(padding: Padding, rank: int, names: Sequence[str]) -> str | Pairs:
    """One of `names`, or a (before, after) pair for each spatial axis."""
    entries: Any = (padding,) * rank if is_integer(padding) else padding
    if isinstance(entries, str):
        if entries.upper() in names:
            return entries.upper()
    elif isinstance(entries, Sequence) and len(entries) == rank:
        pairs = [(p, p) if is_integer(p) else p for p in entries]
        if all(isinstance(p, Sequence) and len(p) == 2 and all(map(is_integer, p)) for p in pairs):
            return tuple((int(before), int(after)) for before, after in pairs)
    raise ValueError(
        f"padding must be one of {', '.join(map(repr, names))}, an integer, or an integer or "
        f"(before, after) pair for each of the {rank} spatial axes, not {padding!r}."
    )


def as_pairs(
    padding: str | Pairs, extent: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> Pairs:
    if not isinstance(padding, str):
        return padding
    return tuple(jax.lax.padtype_to_pads(extent, sizes, strides, padding))


def pad(x: Array, pairs: Sequence[tuple[int, int]], value: float = 0) -> Array:
    """Pad the spatial axes, which come just before the last. Negative amounts crop."""
    if all(pair == (0, 0) for pair in pairs):
        return x
    config = [(0, 0, 0)] * x.ndim
    config[-1 - len(pairs) : -1] = [(before, after, 0) for before, after in pairs]
    return jax.lax.pad(x, np.array(value, x.dtype), config)


def crop(
    x: Array, starts: Sequence[int], counts: Sequence[int], steps: Sequence[int] | None = None
) -> Array:
    """`counts` elements along each spatial axis, `steps` apart."""
    steps = steps or (1,) * len(starts)
    batch = x.ndim - len(starts) - 1
    stops = [i + (n - 1) * step + 1 for i, n, step in zip(starts, counts, steps, strict=True)]
    return jax.lax.slice(
        x,
        (*[0] * batch, *starts, 0),
        (*x.shape[:batch], *stops, x.shape[-1]),
        (*[1] * batch, *steps, 1),
    )


def offsets(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every position in a window, in row-major order."""
    return itertools.product(*map(range, sizes))


class Windows(NamedTuple):
    """Pooling windows over an input with the spatial shape `extent`."""

    extent: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Pairs

    @classmethod
    def over(
        cls, shape: Sequence[int], window_shape: Sequence[int], strides: Sizes, padding: Padding
    ) -> "Windows":
        rank = spatial_rank("window_shape", window_shape, shape)
        extent = tuple(shape[-1 - rank : -1])
        sizes = per_axis("window_shape", window_shape, rank)
        steps = per_axis("strides", strides, rank)
        pairs = as_pairs(parse_padding(padding, rank, ZERO_PADDINGS), extent, sizes, steps)
        # A lone window overlaps nothing, whatever its stride.
        counts = cls(extent, sizes, steps, pairs).counts
        steps = tuple(
            max(s, k) if n == 1 else s for s, k, n in zip(steps, sizes, counts, strict=True)
        )
        return cls(extent, sizes, steps, pairs)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of windows along each axis."""
        return tuple(
            jax.core.max_dim((n + sum(pair) - size) // stride + 1, 0)
            for n, size, stride, pair in zip(*self, strict=True)
        )

    @property
    def overlaps(self) -> tuple[int, ...]:
        """The most windows that share one element, along each axis."""
        return tuple(-(-size // step) for size, step in zip(self.sizes, self.strides, strict=True))

    def by_axis(self) -> Iterator["Windows"]:
        """Windows along one axis each, last axis first, that in turn pool as these do."""

        def only(axis: int, values: tuple[Any, ...], elsewhere: Any) -> tuple[Any, ...]:
            return tuple(v if i == axis else elsewhere for i, v in enumerate(values))

        for axis in reversed(range(self.rank)):
            yield Windows(
                self.extent[: axis + 1] + self.counts[axis + 1 :],
                only(axis, self.sizes, 1),
                only(axis, self.strides, 1),
                only(axis, self.padding, (0, 0)),
            )

    def starts(self, axis: int) -> Array:
        """Where each window begins along one axis, shaped to broadcast with the pooled array."""
        starts = jnp.arange(self.counts[axis], dtype=jnp.int32) * self.strides[axis]
        return (starts - self.padding[axis][0]).reshape(-1, *[1] * (self.rank - axis))

    def taps(self, x: Array, fill: float) -> list[Array]:
        """For each position in the window, that element of every window."""
        x = pad(x, self.padding, fill)
        return [crop(x, offset, self.counts, self.strides) for offset in offsets(self.sizes)]

    def reduce(self, x: Any, initial: Any, combine: Callable[..., Any]) -> Any:
        batch = jax.tree.leaves(x)[0].ndim - self.rank - 1
        return jax.lax.reduce_window(
            x,
            initial,
            combine,
            (*[1] * batch, *self.sizes, 1),
            (*[1] * batch, *self.strides, 1),
            (*[(0, 0)] * batch, *self.padding, (0, 0)),
        )


def spatial_rank(name: str, sizes: Any, shape: Sequence[int]) -> int:
    """The number of spatial axes that `sizes` speaks of, which an input of `shape` must have."""
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or not sizes:
        raise TypeError(
            f"{name} must have one size for each spatial axis, such as (2, 2) for images or (2,) "
            f"for sequences, not {sizes!r}."
        )
    if len(shape) <= len(sizes):
        raise ValueError(
            f"{name}={tuple(sizes)} needs an input of {len(sizes)} spatial axes and then the "
            f"channels, but its shape is {tuple(shape)}. For one channel, pass x[..., None]."
        )
    return len(sizes)
