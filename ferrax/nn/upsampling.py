"""The upsampling layer."""

from collections.abc import Sequence

from jax import Array

from ferrax._util.windows import frozen
from ferrax.nn.module import Module
from ferrax.ops.upsampling import Mode, upsample


class Upsample(Module):
    """Resizes the spatial axes of `(batch..., *spatial, channels)`, as `ops.upsample` does.

    Give `scale_factor` or `size`, with one entry for each spatial axis. To go from n elements to m,
    `"nearest"` computes y[i] = x[floor(i n / m)], and `"linear"` interpolates.

    >>> import jax.numpy as jnp
    >>> Upsample(scale_factor=(2, 2), mode="linear")(jnp.ones((8, 7, 7, 3))).shape
    (8, 14, 14, 3)
    """

    def __init__(
        self,
        *,
        scale_factor: Sequence[int] | None = None,
        size: Sequence[int] | None = None,
        mode: Mode = "nearest",
        align_corners: bool = False,
    ) -> None:
        self.scale_factor = frozen(scale_factor)
        self.size = frozen(size)
        self.mode = mode
        self.align_corners = align_corners

    def __call__(self, x: Array) -> Array:
        return upsample(
            x,
            scale_factor=self.scale_factor,
            size=self.size,
            mode=self.mode,
            align_corners=self.align_corners,
        )
