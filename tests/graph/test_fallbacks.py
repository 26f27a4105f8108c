"""If JAX or Flax changes what a shortcut relies on, Ferrax falls back to a public interface.

Each test imitates such a change, and then checks the results.
"""

import jax.numpy as jnp
import pytest
from flax import nnx

import ferrax as fx
from ferrax.graph.jit._snapshot import snapshots_are_reliable
from ferrax.graph.jit._variables import fastest_setter


@pytest.fixture(autouse=True)
def _repeat_the_self_tests():
    cached = (snapshots_are_reliable, fastest_setter)
    for fn in cached:
        fn.cache_clear()
    yield
    for fn in cached:
        fn.cache_clear()


def test_the_installed_versions_need_no_fallback():
    assert snapshots_are_reliable()
    assert fastest_setter() is not nnx.Variable.set_raw_value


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


def test_a_flax_that_keeps_values_outside_the_slot(monkeypatch):
    values, get, set_ = {}, nnx.Variable.get_raw_value, nnx.Variable.set_raw_value

    def cached_get(variable):
        return values.setdefault(id(variable), (variable, get(variable)))[1]

    def clearing_set(variable, *args, **kwargs):
        values.pop(id(variable), None)
        set_(variable, *args, **kwargs)

    monkeypatch.setattr(nnx.Variable, "get_raw_value", cached_get)
    monkeypatch.setattr(nnx.Variable, "set_raw_value", clearing_set)
    assert fastest_setter() is clearing_set
    assert_compile_follows_a_counter()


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
