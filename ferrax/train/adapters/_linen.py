"""A Flax Linen model as an NNX module."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx, traverse_util
from flax.core import meta, unfreeze

from ferrax.train.adapters._groups import insert, lookup

# The usual names for a model's mode, and the value of each in training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_VARIABLE_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "cache": nnx.Cache}


class LinenModel(nnx.Module):
    """A Flax Linen module and its variables, as an NNX module that `fit` trains in place.

    `train()` and `eval()` set an argument of `__call__`, or else a field of the module, named
    `train`, `training`, `is_training`, `deterministic` or `use_running_average`. The
    collections other than `params` are mutable. Paths are like `params.Dense_0.kernel`.

    >>> from flax import linen
    >>> dense, x = linen.Dense(2), jax.numpy.ones((1, 3))
    >>> model = LinenModel(dense, dense.init(jax.random.key(0), x))
    >>> model(x).shape, model.variables["params"]["kernel"].shape
    ((1, 2), (3, 2))

    Args:
        module: The Linen module.
        variables: What its `init` returned. Annotations of `linen.with_partitioning` are kept.
        rngs: The source of random keys, as for dropout. By default it is `nnx.Rngs(0)`.
    """

    def __init__(
        self, module: Any, variables: Mapping[str, Any], *, rngs: nnx.Rngs | None = None
    ) -> None:
        if not (isinstance(variables, Mapping) and "params" in variables):
            raise TypeError("variables must be what module.init returns, as in {'params': params}.")
        self.module, self.deterministic = nnx.static(module), False
        self.rngs = (rngs or nnx.Rngs(0)).dropout.fork()
        flat = traverse_util.flatten_dict(unfreeze(dict(variables)))
        self._paths = tuple(flat)
        for path, value in flat.items():
            insert(self, path, _variable(path[0], value))

    @property
    def variables(self) -> dict[str, Any]:
        """The current variables as plain arrays, for `module.apply`."""
        flat = {path: lookup(self, path).get_value() for path in self._paths}
        return traverse_util.unflatten_dict(flat)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `module.apply` with these arguments, which may include its `method`."""
        module, variables = self.module, self.variables
        flags = {name: value != self.deterministic for name, value in _MODE_FLAGS.items()}
        method = kwargs.get("method") or "__call__"
        function = getattr(module, method if isinstance(method, str) else method.__name__, None)
        by_keyword = list(inspect.signature(function).parameters) if function else []
        kwargs = {k: flags[k] for k in by_keyword[len(args) :] if k in flags} | kwargs
        fields = [f.name for f in dataclasses.fields(module) if f.name in flags]
        module = module.clone(**{k: flags[k] for k in fields if k not in by_keyword})

        # Linen takes a key from "params" for any stream that it is not given.
        rngs = dict(zip(("params", "dropout"), jax.random.split(self.rngs()), strict=True))
        mutable = [name for name in variables if name != "params"]
        outputs, changed = module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
        for path, value in traverse_util.flatten_dict(unfreeze(changed)).items():
            if path in self._paths:
                lookup(self, path).set_value(meta.unbox(value))
        return outputs


def _variable(collection: str, value: Any) -> nnx.Variable[Any]:
    kind = _VARIABLE_TYPES.get(collection, nnx.Variable)
    if isinstance(value, meta.Partitioned):
        return kind(value.value, out_sharding=tuple(value.names), eager_sharding=False)
    return kind(meta.unbox(value))
