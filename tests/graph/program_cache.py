"""Lets tests share compiled programs, through JAX's compilation cache in a temporary folder.

Each call of `fit`, `check` or `find_nan` traces new functions, so `jit` would compile the same
programs again and again. The folder starts empty in every run.
"""

import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

_FOLDER, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


def _configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="module")
def share_compiled_programs(tmp_path_factory):
    before = {name: jax.config.values[name] for name in (_FOLDER, _MIN_SECONDS)}
    _configure({_FOLDER: str(tmp_path_factory.getbasetemp() / "programs"), _MIN_SECONDS: 0})
    yield
    _configure(before)


def child_environment():
    """For a process that should get the same programs as this one.

    It only reads the cache, because a process that is killed could leave half an entry.
    """
    names = (_FOLDER, "jax_num_cpu_devices", "jax_default_matmul_precision")
    settings = {name.upper(): str(jax.config.values[name]) for name in names}
    sharing_a_gpu = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return os.environ | settings | sharing_a_gpu | {_MIN_SECONDS.upper(): "inf"}
