import collections
import itertools
import os
import time

os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is most of the time
os.environ["COLUMNS"] = "120"  # tables wrap at the terminal's width

import jax
import pytest
from hypothesis import settings
from program_cache import keep_programs_in

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU rounds operands to TF32

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


# These test files, text and messages. What they compute with JAX, other tests compute too.
SAME_ON_ANY_JAX = {"cli", "data", "test_hub.py", "test_imports.py", "test_mistakes.py"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    places = collections.defaultdict(itertools.count)
    for item in items:
        if SAME_ON_ANY_JAX & {item.path.name, item.path.parent.name}:
            item.add_marker(pytest.mark.same_on_any_jax)
        marks = {mark.name for mark in item.iter_markers()}
        sampled = marks & {"sampled", "slow", "exhaustive"} == {"sampled"}
        if sampled and next(places[item.path, item.originalname]) % 3:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # before any fixture
def pytest_runtest_setup():
    if time.time() > float(os.environ.get("FERRAX_TEST_DEADLINE", "inf")):
        pytest.skip("NOT RUN, as this machine was too slow for CI's time limit: use .ci/run --all")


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
