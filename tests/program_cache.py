"""Lets tests share compiled programs, through JAX's compilation cache in a temporary folder.

Each call of `fit` or `check` traces new functions, and each test module starts with empty caches,
so the same programs would be compiled again and again. The folder starts empty in every run. Each
worker has its own, because JAX does not write an entry atomically.
"""

import os

import jax
from jax.experimental.compilation_cache import compilation_cache

_FOLDER, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


def keep_programs_in(folder):
    jax.config.update(_FOLDER, str(folder))
    jax.config.update(_MIN_SECONDS, 0)
    compilation_cache.reset_cache()


def child_environment():
    """For a process that should get the same programs as this one.

    It only reads the cache, because a process that is killed could leave half an entry.
    """
    names = (_FOLDER, "jax_num_cpu_devices", "jax_default_matmul_precision")
    settings = {name.upper(): str(jax.config.values[name]) for name in names}
    sharing_a_gpu = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return os.environ | settings | sharing_a_gpu | {_MIN_SECONDS.upper(): "inf"}
