"""The float32 slopes of each elementwise op against exact values, which mpmath has computed."""

import importlib.resources
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ferrax import ops
from ferrax.cli.device._rows import Row, measured

FILE, VERSION = "slopes.npz", 1
_PROMISED_ULP = 8


class Case(NamedTuple):
    """An op with its options. Each array has a row for each argument, and a column for each point.

    Attributes:
        allowed: The error that does not count, where a slope is ill-conditioned or underflows.
    """

    op: str
    options: dict[str, Any]
    arguments: list[str]
    inputs: np.ndarray
    exact: np.ndarray
    allowed: np.ndarray


def stored() -> list[Case]:
    """What `benchmarks/exact_slopes.py` wrote."""
    path = importlib.resources.files(__package__) / FILE
    with path.open("rb") as file, np.load(file, allow_pickle=False) as data:
        if data["version"] != VERSION:
            raise ValueError(f"{FILE} is of another version of Ferrax. Install Ferrax again.")
        index = json.loads(data["index"].tobytes())
        ends = np.cumsum([len(arguments) for _, _, arguments in index])[:-1]
        arrays = (np.split(data[name], ends) for name in ("inputs", "exact", "allowed"))
        return [Case(*entry, *own) for entry, *own in zip(index, *arrays, strict=True)]


def rows(seed: int) -> Iterator[Row]:
    cases = stored()

    def slopes(case: Case, xs: list[jax.Array], g: jax.Array) -> Any:
        def call(*xs: jax.Array) -> jax.Array:
            named = dict(zip(case.arguments, xs, strict=True))
            return getattr(ops, case.op)(**named, **case.options)

        return jax.vjp(call, *xs)[1](g)

    @jax.jit  # one program for all, as compiling takes nearly all the time
    def all_slopes(inputs: list[list[jax.Array]], g: jax.Array) -> list[Any]:
        return [slopes(case, xs, g) for case, xs in zip(cases, inputs, strict=True)]

    ones = np.ones_like(cases[0].inputs[0])
    results = jax.device_get(all_slopes([list(case.inputs) for case in cases], ones))
    for case, got in zip(cases, results, strict=True):
        yield _row(case, np.array(got, np.float64))


def _row(case: Case, got: np.ndarray) -> Row:
    info = jnp.finfo(np.float32)
    size = np.maximum(np.abs(case.exact), float(info.tiny))
    spacing = 2.0 ** np.floor(np.log2(size)) * float(info.eps)
    errors = np.maximum(np.abs(got - case.exact) - case.allowed, 0) / spacing
    which, point = np.unravel_index(np.argmax(errors), errors.shape)  # a NaN counts as the largest
    values = zip(case.arguments, case.inputs[:, point], strict=True)
    where = f"d/d{case.arguments[which]} at {', '.join(f'{name}={x!s}' for name, x in values)}"
    options = ", ".join(f"{name}={value}" for name, value in case.options.items())
    error = errors[which, point]
    name = f"{case.op}({options})" if options else case.op
    return measured(name, error, _PROMISED_ULP, where if error else "")
