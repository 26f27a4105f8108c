"""A model as flat lists of arrays, which `jit` handles far faster than modules."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.devices import Placement
from ferrax._util.nodes import dotted, is_key, is_variable
from ferrax.train.checkpoints._structure import CREATED_BY_CALLS
from ferrax.train.loop._frozen import freeze_statistics
from ferrax.train.loop._narrowing import require_narrowable
from ferrax.train.loop._sharding import Layout, put

_MOMENT_NAME = re.compile(r"(mean|var|variance|std)$")


class RunningMoment(nnx.BatchStat):  # type: ignore[type-arg]
    """A running mean or variance whose name does not say so."""


class FlatModel:
    """Splits a model into `params`, which are trained, and `state`, which is all else.

    Random keys are held as key data.

    Attributes:
        params_tree: The structure of the parameters as the optimizer sees them.
        names: The dotted path of each array, for the parameters and for the state.
        shardings: Likewise, each array's place on the mesh, if there is one.
        placement: The device that the arrays are on, or those of the mesh.
        shapes: The shape, dtype and sharding of each parameter.
        statistics: The indices in the state of the `nnx.BatchStat` arrays.
        moments: The indices of those that are running means or variances.
        counters: The indices of the random streams' counts.
    """

    def __init__(
        self, model: nnx.Module, trained: Collection[tuple[Any, ...]], layout: Layout | None
    ) -> None:
        self._model = model
        self._is_trained: Callable[..., bool] = lambda path, _: path in trained
        # A view that shares the model's variables, and differs from it only in its mode.
        view = nnx.clone(model, variables=False)
        view.train()
        freeze_statistics(view, trained)
        split: Any = nnx.split(view, self._is_trained, ...)
        self._graphdef, parts = split[0], split[1:]
        params, state = parts
        self._trees: Any = [jax.tree.structure(part) for part in parts]
        self._paths = [[path for path, _ in nnx.to_flat_state(part)] for part in parts]
        self._key_impls = key_impls(state)
        self.params_tree: Any = jax.tree.structure(_raw_values(params))
        self.names = [leaf_names(_raw_values(part)) for part in parts]
        self.placement = Placement.of(model, layout.mesh if layout else None)
        self.shardings: Any = layout and [layout.shardings(part) for part in parts]
        arrays = jax.eval_shape(lambda x: x, jax.tree.leaves(params))
        places = self.shardings[0] if self.shardings else [None] * len(arrays)
        self.shapes = list(map(_placed, arrays, places))
        holders = [
            v for v in jax.tree.leaves(state, is_leaf=is_variable) for _ in jax.tree.leaves(v)
        ]
        self.statistics = [i for i, v in enumerate(holders) if isinstance(v, nnx.BatchStat)]
        self.moments = {
            i
            for i in self.statistics
            if isinstance(holders[i], RunningMoment) or _MOMENT_NAME.search(self.names[1][i])
        }
        self.counters = [i for i, v in enumerate(holders) if isinstance(v, nnx.RngCount)]

    def read(self) -> tuple[list[Array], list[Array]]:
        """The model's current `params` and `state`. Arrays that are in place are not copied."""
        params, state = nnx.state(self._model, self._is_trained, ...)
        known = set(self._paths[1])
        # A callback that runs the model may leave caches and sown values in it.
        kept = [
            x
            for path, x in nnx.to_flat_state(state)
            if path in known or not isinstance(x, CREATED_BY_CALLS)
        ]
        parts = [jax.tree.leaves(params), jax.tree.leaves(kept)]
        if [len(part) for part in parts] != [tree.num_leaves for tree in self._trees]:
            raise ValueError("The model's structure changed during fit. Change only its values.")
        places: Any = self.shardings or [[None] * len(part) for part in parts]
        arrays = list(map(_placed, parts[0], places[0])), list(map(_placed, parts[1], places[1]))
        return self.placement.moved(arrays)

    def write(self, params: Sequence[Any], state: Sequence[Array]) -> None:
        nnx.update(self._model, *self._unflattened(params, state))

    def module(self, params: Sequence[Array], state: Sequence[Array]) -> Any:
        """Build a model in training mode that holds these arrays."""
        return nnx.merge(self._graphdef, *self._unflattened(params, state))

    def call(self, fn: Callable[[Any], Any], module: Any) -> tuple[Any, list[Any], list[Any]]:
        """Return `fn(module)`, and the module's `params + state` before and after that call.

        What the call adds to the module, as `sow` does, is left out.
        """
        before = self._arrays_by_variable(module)
        result = fn(module)
        pairs = zip(before, self._arrays_by_variable(module), strict=True)
        after = [new if len(new) == len(old) else old for old, new in pairs]
        return result, jax.tree.leaves(before), jax.tree.leaves(after)

    def _arrays_by_variable(self, module: Any) -> list[list[Any]]:
        variables = dict(nnx.to_flat_state(nnx.state(module)))
        return [jax.tree.leaves(variables.get(path)) for paths in self._paths for path in paths]

    def _unflattened(self, params: Sequence[Array], state: Sequence[Array]) -> tuple[Any, Any]:
        keyed = with_keys_wrapped(state, self._key_impls)
        return self._trees[0].unflatten(params), self._trees[1].unflatten(keyed)


def _placed(x: Any, sharding: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):  # an abstract model can be compiled, if not run
        data = jax.eval_shape(key_data, x)
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding)
    x = key_data(x)
    if not isinstance(x, jax.Array):
        require_narrowable(np.asarray(x), "The model")
    if not isinstance(x, jax.Array) or x.weak_type:  # which would not survive a checkpoint
        x = jnp.array(x, jnp.result_type(x))
    return x if sharding is None else put(x, sharding)


def _raw_values(state: Any) -> Any:
    """Replace each variable by its value, as `nnx.Optimizer` does before it calls optax."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, state, is_leaf=is_variable
    )


def leaf_names(tree: Any) -> list[str]:
    return [dotted(path) for path, _ in jax.tree.leaves_with_path(tree)]


def key_data(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x) else x


def key_impls(tree: Any) -> list[Any]:
    """For each leaf, its dtype if it is a random key."""
    return [x.dtype if is_key(x) else None for x in jax.tree.leaves(tree)]


def with_keys_wrapped(arrays: Sequence[Array], impls: Sequence[Any]) -> list[Array]:
    pairs = zip(arrays, impls, strict=True)
    return [x if impl is None else jax.random.wrap_key_data(x, dtype=impl) for x, impl in pairs]
