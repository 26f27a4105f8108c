"""Which values a jaxpr passes on unchanged."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from ferrax.graph.ir.jaxprs import CALLS, opened, scan_layout


def origins(jaxpr: Any, inputs: Sequence[object] | None = None) -> list[object]:
    """A token for each output. Two outputs have the same token only if they are the same value.

    A value keeps its token when a `jit`, a `checkpoint` or a `scan` merely hands it back.
    """
    jaxpr = opened(jaxpr)
    tokens = dict(zip(jaxpr.invars, inputs or (), strict=False))

    def token(variable: Any) -> object:
        return object() if isinstance(variable, Literal) else tokens.setdefault(variable, object())

    for equation in jaxpr.eqns:
        if (name := equation.primitive.name) == "scan":
            found = _through_scan(equation, list(map(token, equation.invars)))
        elif name in CALLS:
            found = origins(equation.params[CALLS[name]], list(map(token, equation.invars)))
        else:
            continue
        tokens.update(zip(equation.outvars, found, strict=True))
    return list(map(token, jaxpr.outvars))


def _through_scan(equation: JaxprEqn, inputs: list[object]) -> list[object]:
    constants, carries = scan_layout(equation)
    within = [object() for _ in inputs]
    outputs = origins(equation.params["jaxpr"], within)
    pairs = list(zip(within, inputs, strict=True))
    stacked = dict(pairs[constants + carries :])
    carried = zip(pairs[constants:], outputs[:carries], strict=False)
    return [
        *(outer if out is inner else object() for (inner, outer), out in carried),
        *(stacked.get(out, object()) for out in outputs[carries:]),
    ]
