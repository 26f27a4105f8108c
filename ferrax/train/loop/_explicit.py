"""Running a model that is written for explicit mesh axes, in a step whose axes are automatic."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from ferrax.train.loop._sharding import Layout

Call = Callable[[Any, Any], Any]


def with_axes_as_needed(fn: Call, layout: Layout | None) -> Call:
    """`fn(model, batch)`, with the user's explicit axes if it names one, as in `out_sharding=`.

    Automatic axes come first, as on explicit ones many layers need an annotation that they lack.
    """
    if layout is None or not layout.explicit_axes:
        return fn

    def call(model: Any, batch: Any) -> Any:
        before = jax.tree.map(lambda x: x, nnx.state(model))
        try:
            return fn(model, batch)
        except ValueError as error:
            if "Auto" not in str(error):
                raise
        nnx.update(model, before)
        return _on_explicit_axes(fn, layout, model, batch)

    return call


def _on_explicit_axes(fn: Call, layout: Layout, model: Any, batch: Any) -> Any:
    graphdef, state = nnx.split(model)
    paths, arrays = zip(*jax.tree.leaves_with_path(state), strict=True)
    tree, requested = jax.tree.structure(state), dict(layout.requested)

    def explicit(arrays: Any, batch: Any) -> tuple[Any, dict[int, Any]]:
        inner = nnx.merge(graphdef, jax.tree.unflatten(tree, arrays))
        result = fn(inner, batch)
        after = dict(jax.tree.leaves_with_path(nnx.state(inner)))
        pairs = enumerate(zip(arrays, map(after.get, paths, arrays), strict=True))
        return result, {i: new for i, (old, new) in pairs if new is not old}

    specs = (
        tuple(requested.get(path, jax.P()) for path in paths),
        jax.tree.map(lambda x: layout.batch_sharding(x).spec, batch),
    )
    wrapped = jax.sharding.explicit_axes(explicit, axes=layout.explicit_axes, in_sharding=specs)
    result, assigned = wrapped(arrays, batch)
    nnx.update(model, jax.tree.unflatten(tree, map(assigned.get, range(len(arrays)), arrays)))
    return result
