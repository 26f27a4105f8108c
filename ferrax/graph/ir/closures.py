"""Finding a custom rule that holds a value of a trace that has ended.

JAX calls a rule's passes only when it differentiates. `jax.grad` does that while the function runs,
so a rule may close over what the function computed. Rewriting does it after the function's trace.
The passes cannot be tried out, as they may have side effects, so their closures are searched.
"""

import gc
import types
from typing import Any

import jax

from ferrax.graph.ir.jaxprs import custom_rule, declared_op, equations, jax_function

_PASSES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd")
# A search that goes further has left the closures for the rest of the program.
_MOST_OBJECTS = 20_000


def has_rule_that_holds_a_tracer(traced: Any, trace: Any) -> bool:
    """Whether a rule of the user's in a jaxpr refers to a tracer of the `trace` that made it."""
    found = equations(traced, lambda e: not (custom_rule(e) or declared_op(e)))
    rules = (e for e in found if custom_rule(e) and not (declared_op(e) or jax_function(e)))
    return any(_holds([rule.params.get(name) for name in _PASSES], trace) for rule in rules)


def _holds(pending: list[Any], trace: Any) -> bool:
    seen = {id(x): x for x in pending}
    for x in pending:  # which grows, so the nearest objects come first
        if isinstance(x, jax.core.Tracer):
            if x._trace is trace:
                return True
        elif len(seen) < _MOST_OBJECTS:
            new = {id(y): y for y in _referents(x, trace) if id(y) not in seen}
            seen |= new
            pending += new.values()
    return False


def _referents(x: Any, trace: Any) -> list[Any]:
    if isinstance(x, types.FunctionType):  # whose globals are left out
        return [x.__closure__, x.__defaults__, x.__kwdefaults__]
    is_end = isinstance(x, type | types.ModuleType | types.FrameType | type(trace))
    return [] if is_end else gc.get_referents(x)
