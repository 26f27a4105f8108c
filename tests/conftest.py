import gc
import hashlib
import os

os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is most of the time
os.environ["COLUMNS"] = "120"  # tables wrap at the terminal's width

import jax
import pytest
from hypothesis import settings
from program_cache import keep_programs_in

gc.set_threshold(50_000)  # tracing makes many objects that live long
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU rounds operands to TF32

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


# These test files, text and messages, or put together ops and layers that have tests of their own.
SAME_ON_ANY_JAX = {
    *("cli", "data", "models", "weights", "test_docs.py", "test_docstrings.py"),
    *("test_imports.py", "test_mistakes.py", "test_notebooks.py", "test_public_names.py"),
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if SAME_ON_ANY_JAX & {item.path.name, item.path.parent.name}:
            item.add_marker(pytest.mark.same_on_any_jax)
        for mark in list(item.iter_markers("sampled")):
            _sample(item, *mark.args, **mark.kwargs)


def _sample(item, one_in=10, rest="slow"):
    """Choose by the name alone, so that a new case does not change which of the others run."""
    if int(hashlib.sha256(item.name.encode()).hexdigest(), 16) % one_in:
        item.add_marker(rest)


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_programs(tmp_path_factory):
    keep_programs_in(tmp_path_factory.mktemp("programs"))


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of live executables would use up the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _optimize_where_rounding_is_tested(request):
    """An optimizer's contractions and reorderings are part of what these tests measure."""
    before = jax.config.values["jax_disable_most_optimizations"]
    if request.path.name in ("test_accuracy.py", "test_edge_cases.py", "test_edges.py"):
        jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
