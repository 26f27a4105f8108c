"""Gradients with respect to modules and plain pytrees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferrax._util.equinox import differentiable_part
from ferrax._util.nodes import is_node, is_variable, leaves, positional_names
from ferrax.graph.argnums import Argnums, differentiated, positions_of
from ferrax.graph.jit._compile import unbound
from ferrax.graph.rewrites.rewriter import Rewriter, Rewrites

_DECORATING: Any = object()


def value_and_grad(
    fn: Callable[..., Any] = _DECORATING,
    argnums: Argnums = 0,
    has_aux: bool = False,
    rewrites: Rewrites = True,
    *,
    holomorphic: bool = False,
    allow_int: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Callable[..., Any]:
    """Like `grad`, but the new function returns `(value, grads)`, or `((value, aux), grads)`."""
    options: dict[str, Any] = {
        "has_aux": has_aux,
        "holomorphic": holomorphic,
        "allow_int": allow_int,
    }
    modes: dict[str, Any] = {"graph": graph, "graph_updates": graph_updates}
    if fn is _DECORATING:
        return lambda fn: value_and_grad(fn, argnums, rewrites=rewrites, **options, **modes)
    if not callable(fn):
        raise TypeError(f"Expected a function to differentiate, not {type(fn).__name__}.")
    rewriter = Rewriter.of(rewrites)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        stateful = any(map(_holds_nodes, (*args, *kwargs.values())))
        if stateful and kwargs:  # as in `nnx.grad`, `argnums` may count arguments given by name
            for name in positional_names(fn)[len(args) : max(_indices(argnums), default=0) + 1]:
                if name not in kwargs:
                    break
                args += (kwargs.pop(name),)
        positions = positions_of(argnums, len(args))

        parts = {i: differentiable_part(args[i], allow_int) for i in _indices(positions)}
        args = tuple(parts[i][0] if i in parts else x for i, x in enumerate(args))

        # NNX tracks changes only to modules among the positional arguments.
        def positional(*packed: Any) -> Any:
            whole = (parts[i][1](x) if i in parts else x for i, x in enumerate(packed[:-1]))
            return fn(*whole, **packed[-1])

        def rewritten(*packed: Any) -> Any:
            arrays = differentiated(packed, positions)
            if stateful:
                return rewriter.run(positional, packed, arrays)
            return rewriter.run(lambda: positional(*packed), (), arrays)

        inner = rewritten if rewriter.names else positional
        transform: Any = (
            functools.partial(nnx.value_and_grad, **modes) if stateful else jax.value_and_grad
        )
        return transform(inner, argnums=positions, **options)(*args, kwargs)

    return wrapped


def grad(
    fn: Callable[..., Any] = _DECORATING,
    argnums: Argnums = 0,
    has_aux: bool = False,
    rewrites: Rewrites = True,
    *,
    holomorphic: bool = False,
    allow_int: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Callable[..., Any]:
    """The gradient of a scalar function of modules, arrays or pytrees of them.

    >>> import ferrax as fx
    >>> print(f"{fx.grad(jax.nn.sigmoid)(20.0):.2e}")
    2.06e-09

    The gradient of a module is an `nnx.State` of its `nnx.Param`s, as `nnx.Optimizer` takes it.
    That of an Equinox module is as from `eqx.filter_grad`. What `fn` changes in an NNX module, such
    as batch statistics, stays changed.

    Args:
        fn: Returns a scalar or, with `has_aux`, `(scalar, aux)`. Leave it out to get a decorator.
        argnums: The positional arguments to differentiate. `nnx.DiffState(i, filter)` picks
            some of a module's variables.
        has_aux: Return `(grads, aux)`.
        rewrites: Plain JAX code in `fn` gets Ferrax's rules. `False` turns that off,
            `{"tanh": False}` turns off some of the names in `ferrax.graph.REWRITES`, and a list of
            names allows only those.
        holomorphic: As in `jax.grad`: `fn` is complex, and promised to be holomorphic.
        allow_int: As in `jax.grad`: integer arrays are allowed, and get a `float0` gradient.
        graph: As in `nnx.grad`: with `False`, a module is a plain pytree, and so is its gradient.
        graph_updates: As in `nnx.grad`.

    `fn` runs once. Outside `jit` it may branch on any value, and keep one that carries no gradient,
    such as `y > 0` or `stop_gradient(y)`, as under `jax.grad`. A value that it has inspected is not
    changed by a later rewrite. The exception is a batch norm's new running averages, so read those
    from the model after the call. A NumPy array is read at the moment it is used, so overwriting it
    later in `fn` has no effect, even under `jit`, where JAX would see the new contents.
    """
    options: dict[str, Any] = {"holomorphic": holomorphic, "allow_int": allow_int}
    options |= {"graph": graph, "graph_updates": graph_updates}
    if fn is _DECORATING:
        return lambda fn: grad(fn, argnums, has_aux, rewrites, **options)
    both = value_and_grad(fn, argnums, has_aux, rewrites, **options)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def rewrite(fn: Callable[..., Any] = _DECORATING, rewrites: Rewrites = True) -> Callable[..., Any]:
    """`fn` with the rewrites of `grad`, for `jax.vjp`, `jax.jacrev` and other transformations.

    >>> import ferrax as fx
    >>> slopes = jax.jacrev(fx.rewrite(jax.nn.sigmoid))(jnp.array([0.0, 20.0]))
    >>> print(f"{slopes[1, 1]:.2e}")
    2.06e-09

    It cannot know what will be differentiated, so it rewrites all that depends on a floating-point
    array among the arguments, or on a traced one that `fn` closes over. `fn` may return any pytree,
    and may change the NNX modules that it is given. For `jax.jvp` and `jax.jacfwd`, wrap the result
    in `forward_mode`.

    Args:
        fn: A function or a module. Leave it out to get a decorator.
        rewrites: As in `grad`.

    As all of `fn`'s floating-point arrays count as differentiated, a custom rule in `fn` cannot
    close over a value that `fn` computes from them, unless through `stop_gradient`. `fn` may not
    change a module that it closes over.
    """
    if fn is _DECORATING:
        return lambda fn: rewrite(fn, rewrites)
    if not callable(fn):
        raise TypeError(f"Expected a function to rewrite, not {type(fn).__name__}.")
    rewriter = Rewriter.of(rewrites)
    function, owner = unbound(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not rewriter.names:
            return fn(*args, **kwargs)
        given = list(map(_on_device, [*owner, *args, *kwargs.values()]))
        arrays = [x for argument in given for x in _arrays(argument)]
        places = [i for i, x in enumerate(given) if _holds_nodes(x) and _may_change(x)]

        def call(*stateful: Any) -> Any:
            changed = dict(zip(places, stateful, strict=True))
            values = [changed.get(i, x) for i, x in enumerate(given)]
            count = len(values) - len(kwargs)
            return function(*values[:count], **dict(zip(kwargs, values[count:], strict=True)))

        return rewriter.run(call, [given[i] for i in places], arrays, or_traced=True)

    return wrapped


def _on_device(x: Any) -> Any:
    is_float = isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)
    return jnp.asarray(x) if is_float else x


def _may_change(argument: Any) -> bool:
    """Whether Flax lets the variables in an argument change here. It does not if an enclosing
    transformation closes over them."""
    nodes = filter(is_node, leaves(argument))
    variables = [x for _, x in nnx.iter_graph(list(nodes)) if is_variable(x)]
    try:
        for variable in variables:
            variable.set_raw_value(variable.get_raw_value())
    except flax.errors.TraceContextError:
        return False
    return bool(variables)


def _arrays(argument: Any) -> list[Any]:
    """The arrays in an argument, those of its modules included."""
    try:
        flat = leaves(argument)
    except ValueError:  # unsortable keys
        return []
    return jax.tree.leaves([nnx.state([x]) if is_node(x) else x for x in flat])


def _indices(positions: Any) -> list[int]:
    each: Any = positions if isinstance(positions, Sequence) else [positions]
    return [getattr(position, "argnum", position) for position in each]


def _holds_nodes(argument: Any) -> bool:
    try:
        return any(map(is_node, leaves(argument)))
    except ValueError:  # `jax.grad` allows arguments that cannot be flattened: unsortable keys
        return False
