"""If JAX or Flax changes what a shortcut relies on, Ferrax falls back to a public interface.

Each test imitates such a change, and then checks the results.
"""

import jax.numpy as jnp
import pytest
from flax import nnx

import ferrax as fx
from ferrax.graph.jit._snapshot import snapshots_are_reliable


@pytest.fixture(autouse=True)
def _repeat_the_self_tests():
    snapshots_are_reliable.cache_clear()
    yield
    snapshots_are_reliable.cache_clear()


def test_the_installed_versions_need_no_fallback():
    assert snapshots_are_reliable()


def assert_compile_follows_a_counter(**options):
    @fx.compile(**options)
    def add(model):
        model.count.set_raw_value(model.count.get_raw_value() + model.count.step)

    model = nnx.Module()
    model.count = nnx.Variable(jnp.array(0), step=1)
    for step, want in [(1, 1), (1, 2), (10, 12)]:
        model.count.set_metadata(step=step)
        add(model)
        assert model.count.get_value() == want


@pytest.mark.parametrize("donate", [False, True])
def test_a_flax_whose_split_copies_variables(monkeypatch, donate):
    split = nnx.split
    monkeypatch.setattr(nnx, "split", lambda node: split(nnx.clone(node)))
    assert_compile_follows_a_counter(donate=donate)
    assert not snapshots_are_reliable()


def test_a_flax_that_hands_out_one_dict_of_metadata(monkeypatch):
    dicts, get = {}, nnx.Variable.get_metadata

    def shared_get(variable, *args):
        if args:
            return get(variable, *args)
        shared = dicts.setdefault(id(variable), (variable, {}))[1]
        shared.update(get(variable))
        return shared

    monkeypatch.setattr(nnx.Variable, "get_metadata", shared_get)
    assert_compile_follows_a_counter()
    assert not snapshots_are_reliable()
