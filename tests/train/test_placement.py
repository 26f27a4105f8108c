"""The model's device decides where it runs, wherever the data and the default device are."""

import gc
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.extend.backend import get_default_device
from support import assert_close
from train.job import X, Y, build, run

import ferrax as fx
from ferrax._util import devices

pytestmark = pytest.mark.slow

CPUS = jax.devices("cpu")
HOME, ELSEWHERE = CPUS[1], CPUS[3]
BATCHES = [(X[:16], Y[:16]), (X[16:32], Y[16:32])]
FOREIGN = jax.device_put(BATCHES, ELSEWHERE)


def committed(make, part=...):
    model = make()
    nnx.update(model, jax.device_put(nnx.state(model, part), HOME))
    return model


def uncommitted(make):
    with jax.default_device(HOME):
        return make()


def with_foreign_state(make):
    model = uncommitted(make)
    nnx.update(model, jax.device_put(nnx.state(model, nnx.Not(nnx.Param)), ELSEWHERE))
    return model


def places(model):
    return {(*x.devices(), x.committed) for x in jax.tree.leaves(nnx.state(model))}


def linear():
    return nnx.Linear(8, 2, rngs=nnx.Rngs(0))


def same(got, want):
    """At most six steps, each with sums over 16 rows."""
    assert_close(np.concatenate(got), np.concatenate(want), terms=16)


class Spy:
    """A loss that records the device that ops would choose their implementations for."""

    def __init__(self):
        self.traced_for = set()

    def __call__(self, logits, labels):
        self.traced_for.add(get_default_device())
        return fx.losses.cross_entropy(logits, labels)


def every_feature(model, batches, **options):
    stopping = fx.train.EarlyStopping()
    features = {"validation": batches, "accumulate": 2, "average": 0.5, "callbacks": [stopping]}
    return run(model, batches, **features | options)


@pytest.fixture(scope="module")
def on_the_default_device():
    return every_feature(build(), BATCHES)


@pytest.mark.parametrize(
    ("make", "is_committed"),
    [
        (lambda: with_foreign_state(build), False),
        pytest.param(
            lambda: committed(build, nnx.PathContains("kernel")), True, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["uncommitted", "partly committed"],
)
def test_a_run_stays_on_the_device_of_the_model(make, is_committed, on_the_default_device):
    model, loss = make(), Spy()
    with jax.default_device(CPUS[2]):
        same(every_feature(model, FOREIGN, loss=loss), on_the_default_device)
        assert get_default_device() == CPUS[2]
    assert places(model) == {(HOME, is_committed)}
    assert loss.traced_for == {HOME}


@pytest.mark.parametrize(
    "place", [uncommitted, pytest.param(committed, marks=pytest.mark.exhaustive)]
)
def test_a_run_resumes_on_another_device(place, on_the_default_device, tmp_path):
    every_feature(build(), BATCHES, epochs=1, checkpoint_dir=tmp_path)
    model = place(build)
    same(every_feature(model, FOREIGN, checkpoint_dir=tmp_path), on_the_default_device)
    assert {device for device, _ in places(model)} == {HOME}


@pytest.mark.parametrize("data", [FOREIGN, FOREIGN[0]], ids=["batches", "arrays"])
def test_a_model_on_the_default_device_does_not_follow_its_batches(data):
    run(model := linear(), data)
    assert places(model) == {(CPUS[0], False)}


@pytest.mark.parametrize(
    "place", [committed, pytest.param(uncommitted, marks=pytest.mark.exhaustive)]
)
def test_a_dict_with_a_key_and_weights_that_a_callback_assigns(place):
    def objective(model, batch):
        noise = jax.random.normal(batch["key"], batch["x"].shape)
        return fx.losses.cross_entropy(model(batch["x"] + noise), batch["y"])

    def train(model, device):
        def reset(run):
            run.model.bias.set_value(jax.device_put(np.ones(2, np.float32), device))

        batches = jax.device_put([{"x": X, "y": Y, "key": jax.random.key(0)}], device)
        return run(model, batches, loss=None, objective=objective, callbacks=[reset])

    same(train(model := place(linear), ELSEWHERE), train(linear(), CPUS[0]))
    assert places(model) == {(HOME, place is committed)}


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 1}], ids=["whole", "unfinished"])
def test_a_generator_keeps_its_default_device_to_itself(options):
    made_on = set()

    def batches():
        with jax.default_device(ELSEWHERE):
            for x, y in BATCHES:
                made_on.update((x := jnp.asarray(x)).devices())
                yield x, y

    model, loss = uncommitted(linear), Spy()
    run(model, batches, validation=batches, loss=loss, **options)
    gc.collect()
    assert (places(model), loss.traced_for, made_on) == ({(HOME, False)}, {HOME}, {ELSEWHERE})
    assert jax.default_device.value is None


def test_a_nan_is_named_and_leaves_the_model_on_its_device():
    model = uncommitted(linear)
    with pytest.raises(FloatingPointError, match="at step 2") as caught:
        run(model, jax.device_put([BATCHES[0], (X[:16] * np.nan, Y[:16])], ELSEWHERE))
    assert caught.value.report
    assert places(model) == {(HOME, False)}


def from_linen():
    dense = linen.Dense(2)
    return fx.train.LinenModel(dense, jax.device_put(dense.init(jax.random.key(0), X), HOME))


def from_equinox():
    return fx.train.EquinoxModel(jax.device_put(eqx.nn.Linear(8, 2, key=jax.random.key(0)), HOME))


@pytest.mark.parametrize("make", [from_linen, from_equinox])
def test_other_libraries(make):
    same(run(model := make(), FOREIGN), run(make(), BATCHES))
    assert places(model) == {(HOME, True)}


@pytest.mark.exhaustive
def test_batches_and_a_model_from_outside_the_mesh():
    mesh = jax.make_mesh((2,), ("data",), devices=CPUS[2:])
    outside, loss = jax.device_put(BATCHES, CPUS[0]), Spy()
    model, want = committed(build), build()
    same(
        run(model, outside, mesh=mesh, validation=outside, loss=loss),
        run(want, BATCHES, validation=BATCHES),
    )
    assert loss.traced_for == {CPUS[2]}
    # The model is now replicated, and needs no `mesh=` to be used.
    got = fx.predict(model, [x for x, _ in outside])
    assert_close(got, fx.predict(want, X[:32]), terms=16)


def test_batches_stay_split_over_a_mesh_that_is_set():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=CPUS[:2])
    model, batches = linear(), [fx.train.shard_batch(BATCHES[0], mesh), FOREIGN[1]]
    with jax.set_mesh(mesh):
        got = run(model, batches)
    same(got, run(linear(), BATCHES))
    assert model.kernel[...].devices() == set(CPUS[:2])


@pytest.mark.parametrize(
    "place", [with_foreign_state, pytest.param(committed, marks=pytest.mark.exhaustive)]
)
def test_what_only_reads_the_model(place):
    class Watched(nnx.Module):
        def __init__(self):
            self.linear, self.shift = linear(), nnx.Variable(jnp.ones(2))

        def __call__(self, x):
            traced_for.append(get_default_device())
            return self.linear(x) + self.shift[...][None]

    def results(model, batches):
        options = {"loss": fx.losses.cross_entropy}
        return [
            fx.evaluate(model, batches, **options)["loss"],
            fx.predict(model, iter(x for x, _ in batches)),
            np.array(fx.train.find_learning_rate(model, batches, steps=3, **options).losses),
            fx.attribute(model, batches[0][0], method="saliency").values,
        ]

    traced_for = []
    want = results(Watched(), BATCHES)
    model, traced_for = place(Watched), []
    before = places(model)
    assert_close(results(model, FOREIGN), want, terms=16)
    assert set(traced_for) == {HOME}
    assert places(model) == before


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_a_model_predicts_under_a_transformation_of_other_values(transform):
    model = uncommitted(linear)
    slope = transform(lambda scale: scale * fx.predict(model, X)[0, 0])(1.0)
    assert_close(slope, model(X)[0, 0], terms=8)


def test_a_model_that_is_on_no_device_is_refused():
    with pytest.raises(TypeError, match="bias has a shape but no value"):
        run(nnx.eval_shape(linear))


def test_parameters_on_two_devices_are_refused():
    model = committed(linear)
    model.bias.set_value(jax.device_put(model.bias[...], ELSEWHERE))
    with pytest.raises(ValueError, match=r"parameters are on .*1.* and others on .*3.*one device"):
        run(model)


@pytest.mark.parametrize("placed", [committed, uncommitted])
def test_loading_weights_leaves_a_model_where_it_is(placed, tmp_path):
    model = placed(linear)
    before = places(model)
    fx.save(linear(), tmp_path / "weights.safetensors")
    fx.load(model, tmp_path / "weights.safetensors")
    assert places(model) == before


def test_a_model_that_was_only_built_on_the_cpu_beside_an_accelerator_warns(monkeypatch):
    built, moved = uncommitted(linear), committed(linear)
    monkeypatch.setattr(devices, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
    assert devices.Placement.of(moved).devices == {HOME}
    with pytest.warns(UserWarning, match="built on the CPU, so it runs there"):
        assert devices.Placement.of(built).devices == {HOME}
