"""64-bit values come back whole from a checkpoint and from a weights file, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from train.job import X, Y, run

import ferrax as fx
from ferrax.train import Checkpoints

WIDE = [np.int64(5_000_000_000), np.uint64(2**64 - 1), np.float64(0.1), np.complex128(0.1 + 1e300j)]
ON_HOST = [*WIDE, *(np.array([x, x]) for x in WIDE), -(2**53) - 1, 0.1, True, np.array(2**40)]


def holder(values):
    return nnx.List([nnx.Variable(x) for x in values])


def blank(values):
    return holder(np.zeros_like(x) if isinstance(x, np.ndarray) else type(x)(0) for x in values)


def assert_holds(state, values):
    for variable, want in zip(state, values, strict=True):
        got = variable.get_raw_value()
        assert type(got) is type(want)
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("saving", "restoring"), [(False, False), (False, True), (True, False)])
def test_numpy_and_python_values(tmp_path, saving, restoring):
    real = [x for x in ON_HOST if not np.iscomplexobj(x)]
    with jax.enable_x64(saving):
        Checkpoints(tmp_path / "run").save(WIDE[0], holder([*ON_HOST, 2**63, 0.1j]), WIDE[1])
        fx.save(holder(real), tmp_path / "weights")
    with jax.enable_x64(restoring):
        state = blank([*ON_HOST, 0, 0j])
        assert Checkpoints(tmp_path / "run").restore(state) == (5_000_000_000, 2**64 - 1)
        assert_holds(state, [*ON_HOST, 2**63, 0.1j])
        fx.load(state := blank(real), tmp_path / "weights")
        assert_holds(state, real)


@pytest.mark.slow
def test_jax_arrays_within_a_block_of_64_bits(tmp_path):
    with jax.enable_x64(True):
        want = [jnp.array([x, x]) for x in WIDE]
        Checkpoints(tmp_path).save(1, holder(want))
        Checkpoints(tmp_path).restore(state := holder(map(jnp.zeros_like, want)))
        assert_holds(state, want)
    with pytest.raises(ValueError, match=r"was int64 \(2,\) and is int32"):
        Checkpoints(tmp_path).restore(holder(jnp.asarray(np.zeros(2, x.dtype)) for x in WIDE))


@pytest.mark.slow
def test_a_value_that_has_moved_between_the_host_and_a_device(tmp_path):
    """The first two are also how formats 1 and 2 stored a value on the host."""
    saved = [jnp.int32(7), jnp.float32(0.5), 7, 5_000_000_000, 0.1]
    Checkpoints(tmp_path).save(1, holder(saved))
    state = holder([np.int64(0), 0.0, jnp.int32(0), jnp.int32(0), jnp.float32(0)])
    Checkpoints(tmp_path).restore(state)
    assert_holds(state, [np.int64(7), 0.5, jnp.int32(7), np.array(5_000_000_000), np.array(0.1)])


def test_what_could_not_come_back_is_refused(tmp_path):
    for state, cause in [
        (holder([2**64]), "holds object values"),
        ({"model": holder([0]), "seen": WIDE[0]}, "number 5000000000 .* nnx.Variable"),
    ]:
        with pytest.raises(TypeError, match=cause):
            Checkpoints(tmp_path / "run").save(1, state)
    with pytest.raises(TypeError, match="complex128, which a weights file cannot hold"):
        fx.save(holder([0.1j]), tmp_path / "weights")
    assert not any(tmp_path.iterdir())
    fx.save(holder([2**53 + 1]), tmp_path / "weights")
    for like in (np.int32(0), np.float64(0)):
        with pytest.raises(ValueError, match=f"int64 values that {like.dtype} cannot hold"):
            fx.load(holder([like]), tmp_path / "weights")


@pytest.mark.parametrize("value", [WIDE[0], np.array([2**32], np.uint64), 2**31, np.float64(1e300)])
def test_fit_refuses_state_that_32_bits_cannot_hold(value):
    model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
    model.seen = nnx.Variable(value)
    with pytest.raises(ValueError, match=r"The model holds .* does not fit the \w+32"):
        run(model, (X, Y))
    assert model.seen.get_raw_value() is value


@pytest.mark.slow
def test_fit_resumes_within_a_block_of_64_bits(tmp_path):
    def fit(**options):
        model = nnx.Linear(8, 2, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
        model.seen = nnx.Variable(WIDE[0])
        return run(model, (X[:16], Y[:16]), **options)

    with jax.enable_x64(True):
        fit(epochs=1, checkpoint_dir=tmp_path)
        got = fit(checkpoint_dir=tmp_path)
        assert (got, got[-1]) == (fit(), [5_000_000_000])
