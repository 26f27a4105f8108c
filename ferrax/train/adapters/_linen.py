"""A Flax Linen model as an NNX module."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util
from flax.core import meta, unfreeze

from ferrax.train.adapters._groups import insert, lookup
from ferrax.train.loop._precision import (
    cast,
    cast_inputs,
    has_complex,
    is_matrix,
    is_replaced,
    shared_dtype,
)
from ferrax.train.loop._wrapper import Wrapper, is_frozen, parameter_paths

# The usual names for a model's mode, and the value of each in training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_VARIABLE_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "cache": nnx.Cache}


class LinenModel(Wrapper):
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

        def apply(args: Any) -> Any:
            return module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)

        with contextlib.ExitStack() as stack:
            if self.compute_dtype is not None:
                shared = _dtype_of_layers(lambda: apply(cast(args, self.compute_dtype)))
                in_half = _in_precision(self.compute_dtype, shared)
                stack.enter_context(linen.intercept_methods(in_half))
            if self.frozen_paths:
                stack.enter_context(linen.intercept_methods(self._with_frozen_statistics))
            outputs, changed = apply(cast_inputs(apply, args, self.compute_dtype))
        for path, value in traverse_util.flatten_dict(unfreeze(changed)).items():
            if path in self._paths:
                lookup(self, path).set_value(meta.unbox(value))
        return outputs

    def _with_frozen_statistics(
        self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        """A Linen interceptor that has each frozen batch norm use its running statistics."""
        layer, flag = context.module, "use_running_average"
        is_norm = isinstance(layer, linen.BatchNorm) and context.method_name == "__call__"
        if is_norm and is_frozen(("params", *layer.path), parameter_paths(self), self.frozen_paths):
            # Linen takes the flag from either the call or the layer, and refuses both.
            bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
            if bound.arguments.get(flag) is not None:
                bound.arguments[flag] = True
                return call(*bound.args, **bound.kwargs)
            if getattr(layer, flag) is not None:
                object.__setattr__(layer, flag, True)
        return call(*args, **kwargs)


def _dtype_of_layers(apply: Callable[[], Any]) -> Any:
    """The `shared_dtype` of the layers that have kernels. They exist only during a call."""
    found = {}

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, fields = context.module, vars(context.module)
        if layer.scope is not None and not isinstance(layer, linen.Embed):
            own = map(meta.unbox, layer.variables.get("params", {}).values())
            if {"dtype", "kernel_init"} <= fields.keys() or any(map(is_matrix, own)):
                found[layer.path] = fields.get("dtype")
        return call(*args, **kwargs)

    # Until the dtypes are set, a scan may refuse its carry. The call itself raises other errors.
    with linen.intercept_methods(record), contextlib.suppress(TypeError):
        jax.eval_shape(lambda: apply()[1])
    return shared_dtype(found.values())


def _in_precision(dtype: Any, shared: Any) -> Callable[..., Any]:
    """A Linen interceptor that sets the layers' dtypes as `in_precision` does."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, fields = context.module, vars(context.module)
        if "dtype" not in fields or not is_replaced(layer.dtype, shared):
            return call(*args, **kwargs)
        is_complex = jnp.issubdtype(fields.get("param_dtype") or float, jnp.complexfloating)
        own = layer.dtype
        object.__setattr__(layer, "dtype", own if is_complex or has_complex(args) else dtype)
        try:
            return call(*args, **kwargs)
        finally:
            object.__setattr__(layer, "dtype", own)

    return intercept


def _variable(collection: str, value: Any) -> nnx.Variable[Any]:
    kind = _VARIABLE_TYPES.get(collection, nnx.Variable)
    if isinstance(value, meta.Partitioned):
        return kind(value.value, out_sharding=tuple(value.names), eager_sharding=False)
    return kind(meta.unbox(value))
