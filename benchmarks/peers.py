"""The functions of `exact.py` as JAX and PyTorch users would call them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def in_jax(name: str) -> Callable[[Any], Any] | None:
    special = {
        "binary_step": None,
        "celu": functools.partial(jax.nn.celu, alpha=1.5),
        "erf": jax.lax.erf,
        "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
        "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
        "neg": jnp.negative,
        "rsqrt": jax.lax.rsqrt,
    }
    return special[name] if name in special else getattr(jax.nn, name, None) or getattr(jnp, name)


def in_torch(name: str) -> Callable[[Any], Any] | None:
    import torch
    from torch.nn import functional

    special = {
        "binary_step": None,
        "celu": functools.partial(functional.celu, alpha=1.5),
        "gelu": functools.partial(functional.gelu, approximate="tanh"),
        "gelu_exact": functional.gelu,
        "leaky_relu": functools.partial(functional.leaky_relu, negative_slope=0.1),
        "squareplus": lambda x: (x + torch.sqrt(x * x + 4)) / 2,
        "swish": functional.silu,
    }
    if name in special:
        return special[name]
    return getattr(torch, name, None) or getattr(functional, name.replace("_", ""))
