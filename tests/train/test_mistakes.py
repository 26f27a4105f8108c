"""What newcomers get wrong around `fit` either works, or is told how to mend it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses, nn
from ferrax.train import Checkpoints

X = normal(4, 3, 4)


def block(cache_length=None):
    model = nn.TransformerEncoderBlock(4, 1, 4, rngs=nnx.Rngs(0))
    if cache_length:
        model.init_cache((1, cache_length, 4))
    return model


@pytest.mark.sampled
@pytest.mark.parametrize(("saved", "present"), [(5, None), (None, 5), (5, 7)])
def test_a_decoding_cache_does_not_keep_a_checkpoint_from_opening(tmp_path, saved, present):
    old, new = block(saved), block(present)
    old.mlp_in.bias[...] += 1
    Checkpoints(tmp_path).save(3, old)
    assert Checkpoints(tmp_path).restore(new)[0] == 3
    np.testing.assert_array_equal(new.mlp_in.bias[...], 1)
    cache = new.attention.cached_key
    assert (None if cache is None else cache.shape[1]) == present


@pytest.mark.slow
def test_fit_resumes_without_the_cache(tmp_path):
    options = {"loss": losses.mse, "optimizer": optax.sgd(0.1), "checkpoint_dir": tmp_path}
    first = fx.fit(block(5), (X, X), epochs=1, **options)
    assert fx.fit(block(), (X, X), epochs=2, **options)["loss"][:1] == first["loss"]


class Remembering(nn.Linear):
    def __call__(self, x):
        earlier = self.seen.get_value() if hasattr(self, "seen") else ()
        self.seen = nnx.Intermediate((*earlier, x))  # as sow does
        return super().__call__(x)


@pytest.mark.slow
def test_what_a_call_leaves_in_the_model_hinders_neither_fit_nor_resume(tmp_path):
    def leave_a_cache(run):
        run.model.memory = nnx.Cache(jnp.ones(2))

    def fit(model, **options):
        return fx.fit(model, (X, X), loss=losses.mse, optimizer=optax.sgd(0.1), **options)["loss"]

    used, fresh, plain = (kind(4, 4, rngs=nnx.Rngs(0)) for kind in [Remembering] * 2 + [nn.Linear])
    used(X)
    fit(used, epochs=1, checkpoint_dir=tmp_path, callbacks=[leave_a_cache])
    fresh.memory = nnx.Cache(jnp.zeros(3))
    assert_close(fit(fresh, epochs=2, checkpoint_dir=tmp_path), fit(plain, epochs=2), terms=48)


def test_lists_of_numbers_are_arrays():
    np.testing.assert_array_equal(fx.predict(nn.ReLU(), [[1.0, -2], [-3, 4]]), [[1, 0], [0, 4]])
    assert fx.evaluate(nn.ReLU(), ([1.0, -2], [3.0, 0]), loss=losses.mse) == {"loss": 2}


def test_predict_warns_of_a_nan_that_the_model_made():
    with pytest.warns(RuntimeWarning, match="id out of range"):
        fx.predict(nnx.Embed(3, 2, rngs=nnx.Rngs(0)), [0, 3])
    assert np.isnan(fx.predict(nn.Tanh(), [np.nan]))


def embed():
    return nn.Embed(3, 2, rngs=nnx.Rngs(0))


def test_one_metric_needs_no_list():
    def error(predictions, targets):
        return abs(predictions - targets)

    assert fx.evaluate(nn.ReLU(), (-abs(X), np.ones_like(X)), metrics=error) == {"error": 1}


class TwoInputs(nn.Module):
    def __call__(self, x, y):
        return x + y


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: fx.predict(TwoInputs(), (X, X)), "Unpack it in __call__"),
        (lambda: fx.predict(embed(), [0, 3]), "id 3 is out of range"),
        (lambda: fx.evaluate(embed(), ([0, 3], [0, 0]), metrics="accuracy"), "id 3 is out"),
        (lambda: fx.predict(nn.ReLU(), [[1, 2], [3]]), "Pad them"),
        (lambda: fx.predict(nn.ReLU(), [X, X[:, :2]]), "Pad the inputs"),
        (lambda: fx.predict(nn.Linear(4, 2, rngs=nnx.Rngs(0)), list(X[0])), "np.stack"),
        (lambda: fx.evaluate(nn.ReLU(), (X, X, X), loss=losses.mse), "not a tuple of 3"),
        (
            lambda: fx.evaluate(nn.ReLU(), (X, X), metrics=[lambda p, t: np.abs(p)]),
            "with jax.numpy",
        ),
        (lambda: fx.load(nn.ReLU(), "."), "is a folder"),
        (lambda: fx.summary(nn.ReLU(), (2, 4)), r"jnp.zeros\(\(2, 4\)\)"),
        (lambda: block().init_cache((5, 6)), "features last"),
    ],
)
def test_the_error_names_the_fix(mistake, advice):
    with pytest.raises((TypeError, ValueError, OSError), match=advice):
        mistake()


def test_exporting_active_dropout_warns():
    model = nn.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match=r"model.eval\(\)"):
        fx.export(model, X, platforms="cpu")
    model.eval()
    np.testing.assert_array_equal(fx.export(model, X, platforms="cpu").call(X), X)
