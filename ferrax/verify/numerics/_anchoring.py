"""Making finite differences respect `stop_gradient`.

The gradient that a `stop_gradient` asks for is the derivative of another function, in which the
stopped value is a constant. That function is computed under `vmap`, for an anchor and a moved input
side by side, so it works inside loops too: each `stop_gradient` gives both the anchor's value.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.jaxprs import JAX, equations, frames_of
from ferrax.verify.numerics._float64 import BoundedInterpreter, is_inexact, is_opaque

_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", JAX)
_ARRAY_LIBRARIES = {"lax", "numpy", "nn", "ops", "scipy", "stats", "sparse", "random", "random.py"}


@dataclasses.dataclass(frozen=True)
class Anchor:
    """The inputs at which the stopped values are held.

    Attributes:
        libraries: Whether those of libraries are held too. Some ask for another gradient, and some
            only hide the factors of a matrix from a rule that differentiates its solution.
    """

    xs: list[np.ndarray]
    libraries: bool


def is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


def stops(jaxpr: Any, enter: Callable[[Any], bool] = lambda e: not is_opaque(e)) -> list[str]:
    """The `file:line` of each `stop_gradient`, but for JAX's own, which change no gradient."""
    return list(dict.fromkeys(filter(None, map(_place_of_stop, equations(jaxpr, enter)))))


def place_of_call(callers: Iterable[tuple[str, int]]) -> str | None:
    """The first frame outside JAX, or `None` if one of JAX's own functions of arrays comes first.

    Frames such as those of `jax.tree.map` are passed over. A traceback ends at the nearest `jit`.
    """
    for file, line in callers:
        if not file.startswith(JAX):
            return f"{file}:{line}"
        if _ARRAY_LIBRARIES & {*file.removeprefix(JAX).split(os.sep)[-2:]}:
            return None
    return f"{JAX} (under jit)"


def anchored(jaxpr: Any, count: int, libraries: bool) -> Any:
    """A jaxpr that takes an anchor for each of the first `count` inputs, and then all inputs."""
    interpreter = _Anchoring(libraries)

    def run(anchor: list[Any], xs: list[Any], rest: list[Any]) -> list[Any]:
        pairs = [jnp.stack(pair) for pair in zip(anchor, xs, strict=True)]
        return [y[1] for y in jax.vmap(lambda xs: interpreter.run(jaxpr, *xs, *rest))(pairs)]

    types = list(jaxpr.in_avals)
    return jax.make_jaxpr(run)(types[:count], types[:count], types[count:])


def _place_of_stop(equation: Any) -> str | None:
    if equation.primitive.name != "stop_gradient" or not is_inexact(equation.outvars[0].aval.dtype):
        return None
    frames = frames_of(equation)
    # Under vmap, JAX's batching rule calls it again, so the outermost call is the one that counts.
    calls = [i for i, frame in enumerate(frames) if frame.function_name == "stop_gradient"]
    return (
        place_of_call((f.file_name, f.line_num) for f in frames[calls[-1] + 1 :]) if calls else None
    )


@jax.custom_batching.custom_vmap
def _of_the_anchor(x: Any) -> Any:
    return x


_of_the_anchor.def_vmap(lambda _size, _batched, pair: (pair[0], False))


class _Anchoring(BoundedInterpreter):
    def __init__(self, libraries: bool) -> None:
        self._libraries = libraries

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        place = _place_of_stop(equation)
        if place and (self._libraries or not is_installed(place)):
            return [_of_the_anchor(*args)]
        return super().equation(equation, args)
