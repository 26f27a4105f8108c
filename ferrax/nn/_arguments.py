"""The checks that all layers in `ferrax.nn` make of their arguments."""

import difflib
import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

# Argument names of other libraries, each with the name that an error suggests in its place.
_RENAMED = {
    "attn_mask": "mask",
    "bias": "use_bias",
    "d_model": "features",
    "dilation": "kernel_dilation",
    "dim": "axis",
    "dim_feedforward": "mlp_features",
    "dropout": "dropout_rate",
    "dropout_rate": "dropout",
    "embed_dim": "in_features",
    "embedding_dim": "features",
    "eps": "epsilon",
    "groups": "feature_group_count",
    "heads": "num_heads",
    "hidden_size": "hidden_features",
    "in_channels": "in_features",
    "input_size": "in_features",
    "kernel_size": "window_shape",
    "key_padding_mask": "key_mask",
    "layer_norm_eps": "epsilon",
    "memory_key_padding_mask": "memory_key_mask",
    "nhead": "num_heads",
    "nonlinearity": "activation_fn",
    "normalized_shape": "num_features",
    "out_channels": "out_features",
    "output_size": "output_shape",
    "p": "rate",
    "src_key_padding_mask": "key_mask",
    "src_mask": "mask",
    "tgt_key_padding_mask": "key_mask",
    "tgt_mask": "mask",
}
_SIZES = {"num_embeddings", "num_heads", "num_layers"}
_ARRAYS = (Array, Array | None, ArrayLike | None)


def add_argument_checks(cls: Any) -> None:
    """Wrap a layer's `__init__` and `__call__` in checks whose errors say how to fix the call.

    If the constructor forwards `**options` to another class, `_OPTIONS_FOR` names that class.
    """
    if cls.__init__ is not object.__init__:
        forwarded = _keywords(cls._OPTIONS_FOR.__init__) if hasattr(cls, "_OPTIONS_FOR") else []
        cls.__init__ = _checked(cls.__name__, cls.__init__, _checked_option, forwarded)
    if cls.__call__.__module__.startswith("ferrax."):
        cls.__call__ = _checked(f"{cls.__name__}'s call", cls.__call__, _checked_input)


def _keywords(method: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _checked(
    name: str,
    method: Callable[..., Any],
    check: Callable[[str, inspect.Parameter, Any], Any],
    forwarded: Collection[str] = (),
) -> Callable[..., Any]:
    signature = inspect.signature(method)
    known = dict.fromkeys([*_keywords(method), *forwarded])

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for keyword in kwargs:
            if keyword not in known:
                raise TypeError(f"{name} has no {keyword}=. {_advice(keyword, known)}")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            fix = "Pass rngs=nnx.Rngs(0)." if "'rngs'" in str(error) else _usage(signature)
            raise TypeError(f"{name}: {error}. {fix}") from None
        for key, value in bound.arguments.items():
            bound.arguments[key] = check(name, signature.parameters[key], value)
        return method(*bound.args, **bound.kwargs)

    return checked


def _usage(signature: inspect.Signature) -> str:
    _, *parameters = signature.parameters.values()
    names = ", ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    return f"By position it takes {names or 'nothing'}. Pass any options by name."


def _advice(keyword: str, known: Collection[str]) -> str:
    if keyword == "batch_first":
        other = ", or pass time_major=True for (time, batch, features)" * ("time_major" in known)
        return f"The batch comes first by default. Leave it out{other}."
    if (ours := _RENAMED.get(keyword)) in known:
        flip = keyword.endswith("mask")
        return f"Use {ours}=" + (", in which True means attend: invert PyTorch's." if flip else ".")
    if close := difflib.get_close_matches(keyword, known, n=1, cutoff=0.8):
        return f"Did you mean {close[0]}=?"
    return f"It takes {', '.join(known)}."


def _checked_option(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    key, optional = parameter.name, parameter.default is None
    if key == "rngs" and not isinstance(
        value, nnx.Rngs | nnx.RngStream | None if optional else nnx.Rngs
    ):
        raise TypeError(
            f"{name}'s rngs must be an nnx.Rngs, not {type(value).__name__}. "
            "Make one from a seed or a key, as in rngs=nnx.Rngs(0)."
        )
    if (key in _SIZES or key.endswith("features")) and not (value is None and optional):
        try:
            valid = operator.index(value) >= 1
        except TypeError:
            valid = False
        if not valid:
            fix = ""
            if key == "num_features" and isinstance(value, list | tuple):
                fix = " For several axes, pass the product of their sizes and name the axes."
            raise ValueError(f"{name} needs an integer {key} of 1 or more, not {value!r}.{fix}")
    return value


def _checked_input(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    """Convert a list to an array, which stays concrete under `jit` so that ops can check it."""
    if not isinstance(value, list | tuple) or parameter.annotation not in _ARRAYS:
        return value
    try:
        with jax.ensure_compile_time_eval():
            return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        fix = "Pad sequences to one length, and stack them."
        if isinstance(value, tuple):
            fix = "If it comes from a recurrent layer, unpack it: outputs, state = layer(x)."
        raise ValueError(
            f"{name} takes one array as {parameter.name}, but got a {type(value).__name__} whose "
            f"items are not numbers of one shape. {fix}"
        ) from error
