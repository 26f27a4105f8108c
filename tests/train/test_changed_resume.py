"""A run that resumes with other arguments is refused, warned of, or goes on rightly."""

import shutil
import zlib

import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close
from train.job import X, Y, run

from ferrax.train import EarlyStopping
from ferrax.train.checkpoints import _provenance
from ferrax.train.checkpoints._provenance import data_checksum, optimizer_change, optimizer_rules
from ferrax.train.loop._source import Source

DATA = X[:32], Y[:32]


def resume(folder, data=DATA, **options):
    defaults = {"optimizer": optax.adam(0.1), "epochs": 2, "checkpoint_dir": folder}
    return run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), data, **defaults | options)


@pytest.fixture(scope="module")
def one_epoch(tmp_path_factory):
    resume(folder := tmp_path_factory.mktemp("run"), epochs=1)
    return folder


@pytest.fixture
def folder(one_epoch, tmp_path):
    return shutil.copytree(one_epoch, tmp_path / "run")


@pytest.mark.slow
def test_another_optimizer_with_the_same_arrays(folder):
    with pytest.raises(ValueError, match="no longer scale_by_adam, now scale_by_adamax"):
        resume(folder, optimizer=optax.adamax(0.1))
    with pytest.warns(UserWarning, match=r"another optimizer \(now add_decayed_weights\)"):
        resume(folder, optimizer=optax.adamw(0.1))


@pytest.mark.slow
def test_clipping_can_be_added_and_removed(folder):
    """No gradient reaches this limit, so Adam's moments must carry over as in an unbroken run."""
    resume(folder, clip_norm=1e9)
    got, want = resume(folder, epochs=3), resume(None, epochs=3)
    assert_close(np.concatenate(got), np.concatenate(want), terms=16)
    with pytest.raises(ValueError, match="another model or optimizer"):
        resume(folder, epochs=4, optimizer=optax.adam(optax.constant_schedule(0.1)), clip_norm=1.0)


def rates_after_a_resume(folder, first, second):
    resume(folder, optimizer=first, epochs=1, metrics=["learning_rate"])
    return resume(folder, optimizer=second, metrics=["learning_rate"])[1]


@pytest.mark.slow
def test_a_new_rate_takes_effect_though_the_state_holds_the_old_one(tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)
    assert rates_after_a_resume(tmp_path, sgd(0.5), sgd(0.125)) == [0.5, 0.125]


@pytest.mark.slow
def test_a_rate_that_the_optimizer_itself_has_changed_is_restored(tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)(0.5)

    def update(grads, state, params):
        halved = {"learning_rate": state.hyperparams["learning_rate"] / 2}
        return sgd.update(grads, state._replace(hyperparams=state.hyperparams | halved), params)

    halving = optax.GradientTransformation(sgd.init, update)
    want = [(1 / 4 + 1 / 8) / 2, (1 / 16 + 1 / 32) / 2]
    assert rates_after_a_resume(tmp_path, halving, halving) == want


WRAPPERS = {
    "alone": lambda alias, rate: alias(rate),
    "scheduled": lambda alias, rate: alias(optax.cosine_decay_schedule(rate, 9)),
    "injected": lambda alias, rate: optax.inject_hyperparams(alias)(rate),
    "accumulated": lambda alias, rate: optax.MultiSteps(alias(rate), 2),
    "partitioned": lambda alias, rate: optax.partition({"a": alias(rate)}, lambda params: "a"),
    "nested": lambda alias, rate: optax.apply_if_finite(optax.chain(alias(rate)), 2),
    "in SAM": lambda alias, rate: optax.contrib.sam(alias(rate), optax.sgd(0.1), opaque_mode=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rules_are_told_apart_and_hyperparameters_are_not(wrapper):
    def change(alias, rate=0.1, **stored):
        old = optimizer_rules(WRAPPERS[wrapper](optax.adam, 0.1)) | stored
        return optimizer_change(old, optimizer_rules(WRAPPERS[wrapper](alias, rate)))

    assert change(optax.adam, 0.5) is None
    assert all(change(alias).alters_state for alias in (optax.adamax, optax.adabelief, optax.yogi))
    assert change(optax.adamax, optax="0.0.1").alters_state is False


def test_parts_that_change_places_or_update_otherwise_are_noticed():
    def change(old, new):
        return optimizer_change(optimizer_rules(old), optimizer_rules(new))

    def groups(a, b):
        return optax.partition({"a": a, "b": b}, "a")

    def own():
        def update(grads, state, params=None):
            return grads, state

        return optax.GradientTransformation(optax.init_empty_state, update)

    adam, adamax, sam = optax.adam(0.1), optax.adamax(0.1), optax.contrib.sam
    for make in (groups, sam):
        assert change(make(adam, adamax), make(adamax, adam)).alters_state
    found = change(sam(adam, adam), sam(optax.adamw(0.1), adam))
    assert found == ("now add_decayed_weights in SAM's optimizer", False)
    assert change(own(), own()) is None
    assert change(optax.chain(adam, own()), adam).text.startswith("no longer your test_parts")


def test_an_optimizer_of_format_2_is_compared_by_what_that_records():
    stored = {"state": ["sam", "scale", "scale_by_adam"], "update": [], "optax": optax.__version__}
    same, other = (optax.contrib.sam(f(0.1), optax.adam(0.1)) for f in (optax.adam, optax.adamax))
    assert optimizer_change(stored, optimizer_rules(same)) is None
    assert optimizer_change(stored, optimizer_rules(other)).text == "now scale_by_adamax"


def test_every_row_of_a_large_array_is_in_the_checksum(monkeypatch):
    monkeypatch.setattr(_provenance, "_SAMPLED_BYTES", 500)
    monkeypatch.setattr(_provenance, "_BYTES_AT_ONCE", 100)
    source = Source("data", np.asfortranarray(X), 8)
    assert data_checksum(source) == zlib.crc32(X.tobytes())
    assert data_checksum(source, sampled=True) == zlib.crc32(X[::3].tobytes())


@pytest.mark.slow
def test_one_changed_label_is_noticed(folder, tmp_path):
    changed = X[:32], np.where(np.arange(32) == 5, 1 - Y[:32], Y[:32])
    with pytest.warns(UserWarning, match="other arrays of inputs or labels"):
        resume(folder, changed)
    resume(tmp_path / "list", [DATA], epochs=1)
    with pytest.warns(UserWarning, match="other arrays of inputs or labels"):
        resume(tmp_path / "list", [changed])


@pytest.mark.slow
def test_validation_and_early_stopping_can_be_added(folder):
    """The held-out labels are flipped, so the first epoch that is validated is the best."""
    options = {"validation": (X[:16], 1 - Y[:16]), "callbacks": [EarlyStopping(patience=1)]}
    loss, val_loss, *weights = resume(folder, epochs=9, **options)
    assert (len(loss), np.isnan(val_loss).tolist()) == (3, [True, False, False])
    assert weights == resume(None)[1:]
    with pytest.warns(UserWarning, match="Nothing was trained: .* stopped by a callback"):
        assert resume(folder, epochs=9, **options)[2:] == weights


@pytest.mark.slow
def test_early_stopping_that_is_added_ends_on_the_best_weights_or_warns(tmp_path):
    """The held-out labels are flipped, so the first epoch is the best."""
    flipped = {"validation": (X[:16], 1 - Y[:16])}
    stopping = flipped | {"epochs": 9, "callbacks": [EarlyStopping(patience=2)]}
    best = resume(tmp_path / "one", epochs=1, **flipped)[2:]
    assert resume(tmp_path / "one", **stopping)[2:] == best
    resume(tmp_path / "two", epochs=2, **flipped)
    with pytest.warns(UserWarning, match="best val_loss was at epoch 1, .* not kept"):
        resume(tmp_path / "two", **stopping)
