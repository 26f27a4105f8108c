"""Forward-mode derivatives of functions that only have a backward pass.

JAX refuses `jax.jvp` of a `custom_vjp`. But a pullback is linear, and its transpose is the
push-forward, with the accuracy of the rule.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core.primitives import custom_lin_p
from jax.interpreters import batching, mlir

from ferrax._util import internals
from ferrax.rules.arrays import is_float

P = ParamSpec("P")
R = TypeVar("R")


def forward_mode(fn: Callable[P, R]) -> Callable[P, R]:
    """Make `jax.jvp` and `jax.jacfwd` work through the `custom_vjp` rules in `fn`.

    >>> import jax, ferrax as fx
    >>> print(f"{jax.jacfwd(fx.forward_mode(fx.ops.sigmoid))(20.0):.3e}")
    2.061e-09

    An outer `jax.grad` reaches the parameters that `fn` closes over. `fn` is traced, as under
    `jax.jit`, and must be differentiable in reverse mode.
    """

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        # With no inputs, every traced value that `fn` touches becomes a constant of the jaxpr,
        # argument or not. `jax.closure_convert` would cache those that are not traced.
        traced, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()

        @jax.custom_jvp
        def run(*consts: Any) -> list[Any]:
            return jax.core.eval_jaxpr(traced.jaxpr, consts)

        run.defjvp(lambda xs, tangents: _jvp_of(run.fun, xs, tangents), symbolic_zeros=True)
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*traced.consts))

    return wrapped


def _jvp_of(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    # An outer `jvp` may move any traced argument. It can pass through a rule's forward pass, but
    # not through a custom_vjp that was left undifferentiated here.
    traced = {i for i, x in enumerate(primals) if isinstance(x, jax.core.Tracer) and is_float(x)}
    chosen = {i: primals[i] for i in traced.union(moving(tangents))}
    out, pullback = jax.vjp(with_some(fn, primals), chosen)
    return out, push_forward(lambda g: pullback(g)[0], out, tangents)


def moving(tangents: Sequence[Any]) -> dict[int, Any]:
    """The tangents that are not known to be zero, by position.

    The others must stay out of a derivative: a slope may be infinite, and 0 * inf is NaN.
    """
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}


def with_some(fn: Callable[..., Any], args: Sequence[Any]) -> Callable[[dict[int, Any]], Any]:
    """`fn(*args)`, as a function of a dict that replaces some arguments by position."""
    return lambda chosen: fn(*(chosen.get(i, x) for i, x in enumerate(args)))


def push_forward(pullback: Callable[[Any], Any], out: Any, tangents: Sequence[Any]) -> Any:
    """The tangent of `out`, given its pullback, whose result is indexed by argument."""
    given = moving(tangents)

    def pull(g: Any) -> dict[int, Any]:
        grads = pullback(g)
        return {i: grads[i] for i in given}

    # At a cotangent of zeros, the rules would mask an infinite slope.
    return jax.vjp(pull, jax.tree.map(_ones_cotangent, out))[1](given)[0]


def _ones_cotangent(x: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return jnp.ones_like(x)
    return np.zeros(np.shape(x), jax.dtypes.float0)


def _refuse_forward_mode(*_: Any, bwd: Any = None, **__: Any) -> NoReturn:
    """JAX's own error, with the way out if the rule is a Ferrax op's."""
    message = "can't apply forward-mode autodiff (jvp) to a custom_vjp function."
    if internals.origins.holds() and internals.origin(bwd)[1].startswith(os.path.dirname(__file__)):
        message += (
            " It is a Ferrax op. Wrap the function that calls it, such as a model or a solver's "
            "vector field, in fx.forward_mode(...)."
        )
    raise TypeError(message)


# The error comes long after the op has returned, from the primitive that stands for its tangent.
custom_lin_p.def_impl(_refuse_forward_mode)
batching.primitive_batchers[custom_lin_p] = _refuse_forward_mode
mlir.register_lowering(custom_lin_p, _refuse_forward_mode, cacheable=False)
