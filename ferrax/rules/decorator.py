"""The `rule` decorator, and the list of the ops that it has made."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec

from ferrax.rules._op import Op
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import Implementation

P = ParamSpec("P")

_OPS: weakref.WeakValueDictionary[str, Op[...]] = weakref.WeakValueDictionary()


def rule(
    *,
    grads: Mapping[str, Callable[..., Any]] | Sequence[str],
    value: Callable[..., Any] | None = None,
    forward: Callable[..., tuple[Any, Any]] | None = None,
    backward: Callable[..., Mapping[str, Any]] | None = None,
    elementwise: bool = False,
    discrete: Sequence[str] = (),
    integers: bool = False,
    widen: bool | Literal["if_mixed"] = True,
    validate: Callable[..., Any] | None = None,
    formula: str = "",
    domain: Mapping[str, tuple[float, float]] | None = None,
    kinks: Mapping[str, Sequence[float]] | None = None,
    samples: Sequence[Mapping[str, Any]] = (),
    surrogate: Callable[..., Any] | None = None,
    implementations: Sequence[Implementation] = (),
) -> Callable[[Callable[P, Any]], Op[P]]:
    """Declare an op: decorate its plain JAX body, and state its gradients.

    >>> import jax, jax.numpy as jnp, ferrax as fx
    >>> @fx.rule(grads={"x": lambda g, x: g * jnp.cosh(x)}, elementwise=True)
    ... def sinh(x):
    ...     return jnp.sinh(x)
    >>> float(jax.grad(sinh)(0.0))
    1.0

    Each function in a declaration takes, by name, whichever of the op's arguments it needs.

    Args:
        grads: In the short form, a formula for each differentiable argument. A formula may also
            ask for `g` (the incoming gradient), `y` (the output) and `like` (the shape, dtype
            and sharding of its argument). Only the arrays that it asks for are saved. It need
            not undo broadcasting. In the long form, just the names of those arguments.
        value: Short form: computes the output in place of the body, where the plain body would
            lose digits or time. The body remains the reference.
        forward: Long form: returns `(y, saved)`, where `saved` is any pytree of arrays. It may
            also take `like`, the types that the arrays had before they were promoted.
        backward: Long form: takes `g`, `saved`, `like` (by argument name) and static options,
            and returns a dict of gradients by argument name.
        elementwise: Each output element depends only on the same element of the broadcast
            arguments. Shapes are then checked, a NaN in an array that a formula reads gives a
            NaN gradient, and a zero cotangent gives 0 even where the slope is infinite or NaN.
        discrete: Array arguments, such as labels and masks, that stay integer or boolean and
            take no part in type promotion. Arguments in neither `grads` nor `discrete` are
            static options.
        integers: The op maps integers to integers. Otherwise they are converted to floats.
        widen: Compute float16 and bfloat16 in float32 and round once. With `False` the op gets
            its arguments in their common dtype and chooses the dtype of its output.
            `"if_mixed"` widens only arguments of differing dtypes, for an op such as addition
            that is correctly rounded in any one dtype.
        validate: Raises `ValueError` or `TypeError` on bad arguments. It runs before tracing,
            so it sees concrete values where there are any. The op's name and the shapes are
            added to its message.
        formula: The gradient in words, for `ferrax rules`.
        domain: By argument, the open interval that `ferrax.check` draws from.
        kinks: By argument, the values at which the slope jumps.
        samples: Calls for `ferrax.check`, each a dict of arguments. For an array argument, a
            tuple is a shape to fill with random values, and anything else is the value itself.
        surrogate: For an op whose gradient differs from the derivative on purpose: a function
            of `g` and the arguments, whose sum has the intended gradient as its true one.
        implementations: Other passes for particular platforms, the preferred one first. The rule
            declared here serves every call that none of them takes.
    """
    package = sys._getframe(1).f_globals.get("__name__", "user").partition(".")[0]

    def declare(body: Callable[P, Any]) -> Op[P]:
        op: Op[P] = Op(
            Rule(
                body,
                grads=grads,
                value=value,
                forward=forward,
                backward=backward,
                elementwise=elementwise,
                discrete=discrete,
                integers=integers,
                widen=widen,
                validate=validate,
                formula=formula,
                domain=domain or {},
                kinks=kinks or {},
                samples=samples,
                surrogate=surrogate,
                implementations=implementations,
                package=package,
            )
        )
        _OPS[op.rule.label] = op
        return op

    return declare


def registry(package: str | None = None) -> dict[str, Op[...]]:
    """The ops declared so far, in order and by label, or only those of one top-level package.

    Ferrax's own appear once `ferrax.ops` and `ferrax.losses` are imported. An op whose name
    starts with an underscore is left out, and one that is declared again replaces the first.
    """
    return {
        label: op
        for label, op in _OPS.items()
        if package in (None, op.rule.package) and not op.rule.name.startswith("_")
    }


def lookup(label: Any) -> Op[...] | None:
    """The op that a trace names, listed or not."""
    return _OPS.get(label)
