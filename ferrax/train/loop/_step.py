"""The compiled steps of a run, as pure functions of flat lists of arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from ferrax import graph
from ferrax._util.nodes import dotted, is_key, is_variable
from ferrax.data.batching import count_rows
from ferrax.graph.rewrites.rewriter import Rewrites
from ferrax.train.checkpoints._structure import CREATED_BY_CALLS
from ferrax.train.loop._frozen import freeze_statistics
from ferrax.train.loop._objective import Count, Objective
from ferrax.train.loop._precision import LossScale, all_finite, in_precision
from ferrax.train.loop._sharding import put, state_sharding


class Carry(NamedTuple):
    """Everything that a step changes, as flat lists, which `jit` flattens far faster than modules.

    Attributes:
        params: The trained parameters.
        state: The model's other arrays. Random keys are held as key data.
        optimizer: The optimizer's state.
        gradients: With `accumulate`, the weighted sum of each gradient, then that of the loss, and
            then the total weight, which is normally the number of rows.
        average: With `average`, the moving average of each parameter, then the number of updates.
        scale: With float16, the fields of the `LossScale`.
    """

    params: list[Any]
    state: list[Any]
    optimizer: list[Any]
    gradients: list[Any]
    average: list[Any]
    scale: list[Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    accumulate: int = 1
    average: float | None = None
    dtype: Any = None
    mesh: Any = None
    shard_state: bool = False
    rewrites: Rewrites = True


class Steps:
    """Splits a model once, and holds the jitted functions that act on its `Carry`.

    Attributes:
        names: The names of the scores that `train` returns, known once it has been traced.
        traces: How often a step has been traced.
    """

    def __init__(
        self,
        model: nnx.Module,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        trained: Collection[tuple[Any, ...]],
        settings: Settings,
    ) -> None:
        self._model, self._objective, self._settings = model, objective, settings
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._is_trained: Callable[..., bool] = lambda path, _: path in trained
        # A view that shares the model's variables, and differs from it only in its mode.
        view = nnx.clone(model, variables=False)
        view.train()
        freeze_statistics(view, trained)
        parts: Any = nnx.split(view, self._is_trained, ...)
        self._graphdef: Any = parts[0]
        params, state = parts[1:]
        self._trees: Any = jax.tree.structure(params), jax.tree.structure(state)
        self._raw_params_tree: Any = jax.tree.structure(_raw_values(params))
        self._state_key_impls = _key_impls(state)
        self._state_paths = {path for path, _ in nnx.to_flat_state(state)}
        self._is_batch_stat = [
            isinstance(leaf, nnx.BatchStat)
            for leaf in jax.tree.leaves(state, is_leaf=is_variable)
            for _ in jax.tree.leaves(leaf)
        ]
        self._paths = [_names(_raw_values(part)) for part in (params, state)]
        self.names: list[Any] = []
        self.traces = 0
        self._optimizer_tree: Any = None

        shapes = jax.eval_shape(self._start, *self.read())
        self.shardings: Any = None
        if settings.mesh is not None:
            place = functools.partial(
                state_sharding, mesh=settings.mesh, split=settings.shard_state
            )
            self.shardings = jax.tree.map(place, shapes)
        pair = None if self.shardings is None else (self.shardings, place(0))
        self.train = jax.jit(self._train, donate_argnums=0, out_shardings=pair)
        self.update = jax.jit(self._update_from_sum, donate_argnums=0, out_shardings=self.shardings)
        self.copy = jax.jit(
            lambda carry: jax.tree.map(jnp.copy, carry), out_shardings=self.shardings
        )
        self.is_finite = jax.jit(self._is_finite)

    def read(self) -> tuple[list[Array], list[Array]]:
        """The model's current `params` and `state`, flattened and sharded as in a `Carry`."""
        params, state = nnx.state(self._model, self._is_trained, ...)
        flat = nnx.to_flat_state(state)
        # A callback that runs the model may leave caches and sown values in it.
        kept = [
            x
            for path, x in flat
            if path in self._state_paths or not isinstance(x, CREATED_BY_CALLS)
        ]
        parts = [jax.tree.leaves(params), jax.tree.leaves(kept)]
        if [len(part) for part in parts] != [tree.num_leaves for tree in self._trees]:
            raise ValueError("The model's structure changed during fit. Change only its values.")

        def placed(x: Any) -> Array:
            if is_key(x):
                x = jax.random.key_data(x)
            elif not isinstance(x, jax.Array):
                x = jnp.asarray(x)
            mesh = self._settings.mesh
            return (
                x if mesh is None else put(x, state_sharding(x, mesh, self._settings.shard_state))
            )

        return list(map(placed, parts[0])), list(map(placed, parts[1]))

    def write(self, params: Sequence[Array], state: Sequence[Array]) -> None:
        nnx.update(self._model, *self._unflattened(params, state))

    def start(self) -> Carry:
        return jax.jit(self._start, out_shardings=self.shardings)(*self.read())

    def array_names(self, carry: Carry) -> Carry:
        """A `Carry` with each array replaced by its name in a checkpoint."""
        params, state = ([f"model.{name}" for name in names] for names in self._paths)
        trained = self._paths[0]
        return Carry(
            params,
            state,
            [f"optimizer.{name}" for name in self._optimizer_paths],
            [f"gradients.{name}" for name in [*trained, "(loss)", "(rows)"]][
                : len(carry.gradients)
            ],
            [f"average.{name}" for name in [*trained, "(updates)"]][: len(carry.average)],
            [f"scale.{name}" for name in LossScale._fields][: len(carry.scale)],
        )

    def module(self, params: Sequence[Array], state: Sequence[Array]) -> Any:
        """Build a model in training mode that holds these arrays."""
        return nnx.merge(self._graphdef, *self._unflattened(params, state))

    def scores(self, model: Any, batch: Any) -> dict[Any, Array]:
        dtype = self._settings.dtype
        return self._objective(in_precision(model, dtype), batch, dtype)

    def _unflattened(self, params: Sequence[Array], state: Sequence[Array]) -> tuple[Any, Any]:
        return self._trees[0].unflatten(params), self._trees[1].unflatten(
            _with_keys_wrapped(state, self._state_key_impls)
        )

    def _start(self, params: list[Array], state: list[Array]) -> Carry:
        optimizer = self._optimizer.init(self._raw_params_tree.unflatten(params))
        self._optimizer_tree, self._optimizer_paths = (
            jax.tree.structure(optimizer),
            _names(optimizer),
        )
        self._optimizer_key_impls = _key_impls(optimizer)
        settings, zero = self._settings, jnp.zeros((), jnp.int32)
        at_least_float32 = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in params]
        carry = Carry(
            params,
            state,
            _leaves_with_key_data(optimizer),
            [*map(jnp.zeros_like, at_least_float32), 0.0, 0.0] if settings.accumulate > 1 else [],
            [*at_least_float32, zero] if settings.average is not None else [],
            list(LossScale()) if settings.dtype == jnp.float16 else [],
        )
        # The arrays are copied because steps donate them. Weak types are dropped because they
        # would not survive a step or a checkpoint.
        return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), carry)

    def _train(self, carry: Carry, batch: Any) -> tuple[Carry, Array]:
        """Train on one batch. Returns the new carry, and the scores followed by a flag.

        The flag is 1 if the gradients were not finite although the loss scale was at its minimum.
        """
        self.traces += 1
        scale = LossScale(*carry.scale) if carry.scale else None

        def run(params: list[Array]) -> tuple[Array, Any]:
            model = self.module(params, carry.state)
            scores = self.scores(model, batch)
            self.names = list(scores)
            state = dict(nnx.to_flat_state(nnx.state(model, self._is_trained, ...)[1]))
            # What a call adds to the model, as `sow` does, is not kept.
            known = nnx.to_flat_state(self._unflattened(params, carry.state)[1])
            after = _leaves_with_key_data(
                [_if_same_leaf_count(state.get(path, x), x) for path, x in known]
            )
            loss = scores["loss"] if scale is None else scores["loss"] * scale.value
            return loss, (list(scores.values()), after)

        gradient = graph.value_and_grad(run, has_aux=True, rewrites=self._settings.rewrites)
        (_, (scores, state)), grads = gradient(carry.params)
        new, finite, unrecoverable = carry._replace(state=state), None, False
        if scale is not None:
            grads, finite, next_scale = scale.unscale(grads)
            new, unrecoverable = new._replace(scale=list(next_scale)), ~finite & (scale.value <= 1)

        if carry.gradients:
            *sums, rows = carry.gradients
            count = dict(zip(self.names, scores, strict=True)).get(Count("loss"), count_rows(batch))
            sums = [
                total + count * g.astype(total.dtype)
                for total, g in zip(sums, [*grads, scores[0]], strict=True)
            ]
            stepped = new._replace(gradients=[*sums, rows + jnp.asarray(count, rows.dtype)])
        else:

            def value_fn(params: Any) -> Array:
                return self.scores(self.module(jax.tree.leaves(params), carry.state), batch)["loss"]

            stepped = self._updated(new, grads, value=scores[0], value_fn=value_fn)
        stepped = _with_dtypes_of(
            carry, stepped if finite is None else _choose(finite, stepped, new)
        )
        return stepped, jnp.stack([*scores, jnp.asarray(unrecoverable, scores[0].dtype)])

    def _update_from_sum(self, carry: Carry) -> Carry:
        """Apply the accumulated gradients, unless every batch overflowed in float16."""
        self.traces += 1
        *sums, loss, rows = carry.gradients
        grads = [
            (total / rows).astype(x.dtype) for total, x in zip(sums, carry.params, strict=True)
        ]
        cleared = carry._replace(gradients=jax.tree.map(jnp.zeros_like, carry.gradients))
        stepped = self._updated(cleared, grads, value=loss / rows, value_fn=_no_line_search)
        return _with_dtypes_of(carry, _choose(rows > 0, stepped, cleared))

    def _updated(self, carry: Carry, grads: list[Array], **extra: Any) -> Carry:
        params, grad = map(self._raw_params_tree.unflatten, (carry.params, grads))
        state = self._optimizer_tree.unflatten(
            _with_keys_wrapped(carry.optimizer, self._optimizer_key_impls)
        )
        updates, state = self._optimizer.update(grad, state, params, grad=grad, **extra)
        new = jax.tree.leaves(optax.apply_updates(params, updates))
        carry = carry._replace(params=new, optimizer=_leaves_with_key_data(state))
        if (decay := self._settings.average) is None:
            return carry
        *average, count = carry.average
        # This step size includes the bias correction, so the initial weights do not count.
        share = (1 - decay) / -jnp.expm1((count + 1) * math.log(decay))
        return carry._replace(average=[*optax.incremental_update(new, average, share), count + 1])

    def _is_finite(self, carry: Carry) -> Array:
        statistics = [x for x, flag in zip(carry.state, self._is_batch_stat, strict=True) if flag]
        return all_finite([carry.params, statistics, carry.gradients])


def _if_same_leaf_count(new: Any, old: Any) -> Any:
    return new if len(jax.tree.leaves(new)) == len(jax.tree.leaves(old)) else old


def _no_line_search(params: Any) -> Array:
    raise ValueError("This optimizer searches along a line, on one batch. Leave out accumulate=.")


def _raw_values(state: Any) -> Any:
    """Replace each variable by its value, as `nnx.Optimizer` does before it calls optax."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, state, is_leaf=is_variable
    )


def _leaves_with_key_data(tree: Any) -> list[Array]:
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def _key_impls(tree: Any) -> list[Any]:
    return [jax.random.key_impl(x) if is_key(x) else None for x in jax.tree.leaves(tree)]


def _with_keys_wrapped(arrays: Sequence[Array], impls: Sequence[Any]) -> list[Array]:
    pairs = zip(arrays, impls, strict=True)
    return [x if impl is None else jax.random.wrap_key_data(x, impl=impl) for x, impl in pairs]


def _names(tree: Any) -> list[str]:
    return [dotted(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _choose(condition: Array, a: Carry, b: Carry) -> Carry:
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), a, b)


def _with_dtypes_of(old: Carry, new: Carry) -> Carry:
    return jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype), old, new)
