"""An Equinox model as an NNX module."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ferrax._util.nodes import dotted
from ferrax.train.adapters._groups import insert, lookup
from ferrax.train.loop._flat_model import RunningMoment
from ferrax.train.loop._precision import cast, cast_inputs
from ferrax.train.loop._wrapper import Wrapper, is_frozen, parameter_paths


class EquinoxModel(Wrapper):
    """An Equinox module, as an NNX module that `fit` trains in place.

    A call maps the module over the rows of its arguments, under the axis name `"batch"`. If the
    module takes a `key`, each row gets its own. `train()` and `eval()` set `eqx.nn.inference_mode`.
    Every floating-point array is a parameter, with a path like `params.layers.0.weight`.

    Args:
        module: The Equinox module. It is left as it is: read the trained one from `.module`.
        state: Its `eqx.nn.State`, if it is called as `module(x, state)` and returns both.
        batched: The module takes whole batches, and is not to be mapped.
        rngs: The source of random keys, as for dropout. By default it is `nnx.Rngs(0)`.
    """

    def __init__(
        self, module: Any, state: Any = None, *, batched: bool = False, rngs: nnx.Rngs | None = None
    ) -> None:
        import equinox as eqx

        if not isinstance(module, eqx.Module):
            raise TypeError(f"module must be an Equinox module, not {type(module).__name__}.")
        self.batched, self.deterministic = batched, False
        self.rngs = (rngs or nnx.Rngs(0)).dropout.fork()
        leaves, self._tree = jax.tree.flatten_with_path(module)
        # For each leaf, the path of its variable, or None and the leaf itself if it is no array.
        found = []
        for keys, x in leaves:
            path = _path(keys) if eqx.is_array(x) else None
            found.append((path, None if path else x))
            if path:
                insert(self, path, nnx.Param(x) if eqx.is_inexact_array(x) else nnx.Variable(x))
        self._leaves = nnx.static(tuple(found))
        statistics, self._state_tree = jax.tree.flatten(state)
        moments = set() if state is None else set(map(id, _running_moments(module, state)))
        self.statistics = nnx.List(
            RunningMoment(x) if id(x) in moments else nnx.BatchStat(x) for x in statistics
        )

    @property
    def module(self) -> Any:
        """The Equinox module with the current weights, in the mode that it was given in."""
        leaves = [lookup(self, path).get_value() if path else x for path, x in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)

    @property
    def state(self) -> Any:
        """The current `eqx.nn.State`, or `None` if there is none."""
        return jax.tree.unflatten(self._state_tree, [x.get_value() for x in self.statistics])

    def __call__(self, *args: Any) -> Any:
        import equinox as eqx

        module, state = eqx.nn.inference_mode(self.module, self.deterministic), self.state
        if self.frozen_paths:
            module = self._with_frozen_statistics(module)
        if self.compute_dtype is not None:
            module = _in_precision(module, self.compute_dtype)

        def call(args: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
            if state is None:
                return module(*args, **keywords), None
            return module(*args, self.state, **keywords)  # a State can be used only once

        takes_key = "key" in inspect.signature(module.__call__).parameters
        keywords = {"key": self.rngs()} if takes_key else {}

        def call_on_batch(args: Any) -> tuple[Any, Any]:
            if self.batched:
                return call(args, keywords)
            rows = len(jax.tree.leaves(args)[0])
            each = {name: jax.random.split(key, rows) for name, key in keywords.items()}
            return jax.vmap(call, out_axes=(0, None), axis_name="batch")(args, each)

        outputs, state = call_on_batch(cast_inputs(call_on_batch, args, self.compute_dtype))
        for variable, value in zip(self.statistics, jax.tree.leaves(state), strict=True):
            variable.set_value(value)
        return outputs

    def _with_frozen_statistics(self, module: Any) -> Any:
        """`module` with each frozen batch norm in inference mode."""
        import equinox as eqx

        params = parameter_paths(self)

        def is_norm(x: Any) -> bool:
            return isinstance(x, eqx.nn.BatchNorm)

        def frozen(keys: Any, x: Any) -> Any:
            is_fixed = is_norm(x) and is_frozen(_path(keys), params, self.frozen_paths)
            return eqx.nn.inference_mode(x) if is_fixed else x

        return jax.tree.map_with_path(frozen, module, is_leaf=is_norm)


def _path(keys: Any) -> tuple[str, ...]:
    return ("params", *(dotted([key]) for key in keys))


def _in_precision(module: Any, dtype: Any) -> Any:
    """`module` with layers that cast their inputs, as Equinox's have no dtype to compute in."""
    import equinox as eqx

    def is_layer(x: Any) -> bool:
        return type(x) in (eqx.nn.Linear, eqx.nn.BatchNorm) or isinstance(
            x, eqx.nn.Conv | eqx.nn.ConvTranspose
        )

    def casting(layer: Any) -> Any:
        if not is_layer(layer):
            return layer
        copy = jax.tree.map(lambda x: x, layer)
        # A batch norm computes in the dtype of its statistics.
        inputs = jnp.float32 if isinstance(layer, eqx.nn.BatchNorm) else dtype
        kind: Any = type(layer)
        object.__setattr__(copy, "__class__", _casting(kind, inputs, dtype))
        return copy

    return jax.tree.map(casting, module, is_leaf=is_layer)


@functools.cache
def _casting(kind: Any, inputs: Any, outputs: Any) -> type:
    """A subclass of a layer that casts its first argument and its first result."""

    class Casting(kind):
        def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
            y = super().__call__(cast(x, inputs), *args, **kwargs)
            return (cast(y[0], outputs), *y[1:]) if isinstance(y, tuple) else y

    return Casting


def _running_moments(module: Any, state: Any) -> list[Any]:
    """The floating-point arrays in `state` that belong to the module's batch norms."""
    import equinox as eqx

    def find(kind: type, tree: Any) -> list[Any]:
        found = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
        return [x for x in found if isinstance(x, kind)]

    indices = find(eqx.nn.StateIndex, find(eqx.nn.BatchNorm, module))
    return list(filter(eqx.is_inexact_array, jax.tree.leaves(list(map(state.get, indices)))))
