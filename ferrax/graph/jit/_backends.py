"""Choosing a back end, moving arguments to it, and caching compiled programs on disk."""

import os
from typing import Any

import jax
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

from ferrax._util.files import cache_folder
from ferrax._util.nodes import is_node

_CUDA = 'With an NVIDIA GPU, run: pip install "jax[cuda13]" (or "jax[cuda12]" for older drivers).'
_HOW_TO_GET = {
    "cpu": "It comes with JAX. Add cpu to JAX_PLATFORMS, or unset that variable.",
    "gpu": _CUDA,
    "cuda": _CUDA,
    "rocm": "With an AMD GPU, install ROCm and JAX's ROCm plugin.",
    "tpu": 'On a TPU machine, run: pip install "jax[tpu]".',
}


def devices_of(backend: "str | jax.Device") -> "list[jax.Device]":  # type: ignore[valid-type]
    if not isinstance(backend, str):
        return [backend]
    try:
        return jax.local_devices(backend=backend)
    except RuntimeError as error:
        if backend not in _HOW_TO_GET:
            raise ValueError(
                f"Unknown back end {backend!r}. Use one of: {', '.join(_HOW_TO_GET)}."
            ) from None
        raise RuntimeError(
            f"The {backend} back end is not available; JAX is using {jax.default_backend()}. "
            f"{_HOW_TO_GET[backend]} Or leave backend= out to use what is there."
        ) from error


def moved(tree: Any, devices: list[Any]) -> Any:
    """`tree`, with arrays on other devices moved to `devices[0]`. Modules are changed in place."""

    def is_elsewhere(x: Any) -> bool:
        concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return concrete and not x.sharding.addressable_devices <= set(devices)

    def move(x: Any) -> Any:
        if is_node(x):
            state = nnx.state(x)
            if any(map(is_elsewhere, jax.tree.leaves(state))):
                nnx.update(x, jax.tree.map(move, state))
        return jax.device_put(x, devices[0]) if is_elsewhere(x) else x

    return jax.tree.map(move, tree, is_leaf=is_node)


def use_persistent_cache(folder: str | os.PathLike[str] | None) -> None:
    current = jax.config.values["jax_compilation_cache_dir"]
    wanted = os.fspath(folder or current or cache_folder())
    if "://" not in wanted:
        wanted = os.path.abspath(os.path.expanduser(wanted))
        try:
            os.makedirs(wanted, mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"cache= needs a folder that can be written, and {wanted!r} cannot be made: "
                f"{error.strerror}."
            ) from None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if wanted != current:
        compilation_cache.set_cache_dir(wanted)
        compilation_cache.reset_cache()  # JAX looks for the folder only once
