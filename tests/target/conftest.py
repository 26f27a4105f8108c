import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _as_users_compile():
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.default_matmul_precision("default"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
