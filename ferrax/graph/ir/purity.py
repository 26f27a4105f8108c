"""Which equations give the same value and derivative whenever they run, and however often."""

import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, primitives

from ferrax.graph.ir.jaxprs import RULES, builtin_op, has_side_effects, jax_function, opened

# Any other primitive may belong to a library whose rules read Python state. Taking a pure one for
# impure costs only the patterns that reach across it.
_EXPORTED = {
    primitive
    for module in (jax.lax, jax.lax.linalg, primitives)
    for primitive in vars(module).values()
    if isinstance(primitive, Primitive) and primitive.name != "custom_lin"
}
_NOT_EXPORTED = {
    *("dim_as_value", "empty", "iota_2x32_shape", "platform_index", "psum_invariant", "pvary"),
    *("random_clone", "random_unwrap", "random_wrap", "reshard", "shard_map"),
}

_PURE_BODIES: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_standard(primitive: Primitive) -> bool:
    """Whether a primitive is one of JAX's own."""
    return primitive in _EXPORTED or primitive.name in _NOT_EXPORTED


def is_pure(equation: JaxprEqn) -> bool:
    """Whether it holds no side effect, no code of the user's that JAX has yet to call, such as a
    custom rule or a callback, and no NumPy array that the user may refill."""
    if has_side_effects(equation) or not is_standard(equation.primitive):
        return False
    if builtin_op(equation):
        return True
    if equation.primitive.name in RULES:
        return jax_function(equation) is not None
    params = jax.tree.leaves(list(equation.params.values()))
    return all(_is_pure_body(x) for x in params if isinstance(x, Jaxpr | ClosedJaxpr))


def _is_pure_body(jaxpr: Any) -> bool:
    if jaxpr not in _PURE_BODIES:
        is_fixed = not any(isinstance(x, np.ndarray) for x in getattr(jaxpr, "consts", ()))
        _PURE_BODIES[jaxpr] = is_fixed and all(map(is_pure, opened(jaxpr).eqns))
    return _PURE_BODIES[jaxpr]
