"""Helpers that several test files share."""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ferrax import losses, ops, rules  # noqa: F401  (importing them fills the registry)

OPS = {op.rule.name: op for op in rules.registry("ferrax").values()}

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def in_ci(one_in):
    """The marks of slow cases of which CI runs only a sample."""
    return [pytest.mark.slow, pytest.mark.sampled(one_in, rest="exhaustive")]


# An eager gradient compiles each of its primitives on its own, which takes several times as long.
_EAGER = pytest.param(lambda f: f, marks=in_ci(3))
eager_and_jit = pytest.mark.parametrize("run", [_EAGER, jax.jit], ids=["eager", "jit"])


@contextlib.contextmanager
def full_disk(room):
    """Within it, this process can write no file of more than `room` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    option = "jax_persistent_cache_min_compile_time_secs"
    seconds = jax.config.values[option]
    with pytest.MonkeyPatch.context() as patch:
        # An entry that is cut short would stay in either cache.
        patch.setattr(sys, "dont_write_bytecode", True)
        jax.config.update(option, float("inf"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            jax.config.update(option, seconds)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def wide(tree):
    def widen(x):
        x = np.asarray(x)
        return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(widen, tree)


def in_float64(fn, *args):
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return wide(quick_jit(fn)(*wide(args)))


def both_passes(f, **options):
    """A function of a cotangent and of the arrays of `f`, giving the output and the gradients."""

    def run(g, *xs):
        y, pullback = jax.vjp(lambda *xs: f(*xs, **options), *xs)
        return y, *pullback(g.astype(y.dtype))

    return run


def assert_close(got, want, *, terms=1, dtype=np.float32):
    """Each leaf equal to within 8 roundings a term, relative to that leaf's largest element."""
    got, want = (jax.tree.leaves(wide(tree)) for tree in (got, want))
    assert [x.shape for x in got] == [x.shape for x in want]
    for a, b in zip(got, want, strict=True):
        size = np.max(np.abs(b), initial=0, where=np.isfinite(b))
        size = max(size, float(jnp.finfo(dtype).tiny))  # below this the spacing stays the same
        bound = 8 * terms * float(jnp.finfo(dtype).eps) * size
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, equal_nan=False)


def assert_each_close(got, want, *, dtype=np.float32):
    """Each element equal to within 8 roundings of its own size, so a zero must be exact."""
    rtol = 8 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(wide(got), np.asarray(want, float), rtol=rtol, equal_nan=False)


def join_key_bias(attention):
    """In an attention layer's gradients, make the keys' bias one more row of their kernel.

    A softmax ignores a shift of all its keys, so that gradient is 0 and has no scale of its own.
    """
    key = attention["key"]
    if "bias" in key:
        key["kernel"] = np.concatenate([key["kernel"][...], key.pop("bias")[...][None]])
