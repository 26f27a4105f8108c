"""A resumed run ends bit for bit where an unbroken one does."""

import functools
import glob
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from program_cache import child_environment
from train import job
from train.job import X, Y, build, run

from ferrax.train import Callback, Checkpoints, EarlyStopping

FIXTURES = Path(__file__).parents[1] / "fixtures"


@functools.cache
def unbroken(**options):
    return run(build(), **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(build(), epochs=2, checkpoint_dir=folder)
    return folder


@pytest.fixture
def folder(two_epochs, tmp_path):
    return shutil.copytree(two_epochs, tmp_path / "run")


@pytest.mark.slow
def test_ctrl_c_in_the_middle_of_everything(tmp_path, request):
    # A job in the background starts with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def options(*callbacks):
        stopping = EarlyStopping("val_loss", mode="max")  # so the best epoch is an early one
        return {
            "accumulate": 2,
            "average": 0.8,
            "data": (X[:24], Y[:24]),  # batches of one shape, so there is less to compile
            "validation": (X[:8], Y[:8]),
            "batch_size": 8,
            "callbacks": [stopping, *callbacks],
        }

    with pytest.raises(KeyboardInterrupt):
        run(
            build(),
            checkpoint_dir=tmp_path,
            **options(At(4, lambda _: signal.raise_signal(signal.SIGINT))),
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (tmp_path / "step-000000004").exists()
    assert run(build(), checkpoint_dir=tmp_path, **options()) == run(build(), **options())


@pytest.mark.slow
def test_best_weights_do_not_outlive_their_callback(tmp_path):
    run(build(), epochs=1, checkpoint_dir=tmp_path, callbacks=[EarlyStopping("loss")])
    assert run(build(), checkpoint_dir=tmp_path) == unbroken()


@pytest.mark.slow
def test_more_epochs_and_then_nothing_left_to_do(folder):
    assert run(build(), checkpoint_dir=folder) == unbroken()
    before = contents(folder)
    with pytest.warns(UserWarning, match="Nothing was trained: .* has finished 3 epochs"):
        assert run(build(), checkpoint_dir=folder) == unbroken()
    assert contents(folder) == before


@pytest.mark.slow
def test_a_stream_resumes_at_its_place_or_says_that_it_cannot(tmp_path):
    def stream(epoch, seed=0):
        return job.fx.data.batches((X[:32], Y[:32]), 8, seed=(seed, epoch))

    run(build(), stream, checkpoint_dir=tmp_path / "a", callbacks=[At(6, lambda run: run.stop())])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert run(build(), stream, checkpoint_dir=tmp_path / "a") == run(build(), stream)
    with pytest.warns(UserWarning, match="batches differ"):
        run(build(), functools.partial(stream, seed=1), checkpoint_dir=tmp_path / "b", epochs=2)


@pytest.mark.slow
def test_an_error_in_the_users_code_loses_no_step(tmp_path):
    def linear():
        return nnx.Linear(8, 2, rngs=nnx.Rngs(0))

    def batches(epoch=0, broken=False):
        for i, batch in enumerate(job.fx.data.batches((X[:24], Y[:24]), 8, seed=epoch)):
            if broken and i == 1:
                raise RuntimeError("the disk is gone")
            yield batch

    def spoil(run):
        run.model.kernel[...] *= 0
        raise RuntimeError("a slip")

    for step, data, callbacks in [
        (1, functools.partial(batches, broken=True), []),
        (3, batches, [spoil]),
    ]:
        with pytest.raises(RuntimeError, match=f"was saved at step {step},"):
            run(linear(), data, checkpoint_dir=tmp_path, callbacks=callbacks, accumulate=2)
    want = run(linear(), lambda epoch: batches(epoch), accumulate=2)
    assert run(linear(), batches, checkpoint_dir=tmp_path, accumulate=2) == want


def test_sigterm_ends_a_process_that_outlives_the_signal(tmp_path, monkeypatch):
    """The system does not deliver it to the first process of a container."""
    monkeypatch.setattr(signal, "raise_signal", lambda number: None)
    terminate = At(1, lambda _: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None))
    with pytest.raises(SystemExit, match="143"):
        run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), checkpoint_dir=tmp_path, callbacks=[terminate])
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000001"]


def test_a_repeated_sigterm_does_not_cut_the_save_short(tmp_path, monkeypatch):
    saved_at_exit = []
    monkeypatch.setattr(
        signal, "raise_signal", lambda _: saved_at_exit.append(any(tmp_path.glob("step-*1")))
    )
    twice = At(1, lambda _: [signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None) for _ in "ab"])
    with pytest.raises(SystemExit):
        run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), checkpoint_dir=tmp_path, callbacks=[twice])
    assert saved_at_exit == [True]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "no record": lambda step: (step / "run.json").unlink(),
    "a bit in the record": lambda step: flip_a_bit(step / "run.json"),
    "cut short": lambda step: [os.truncate(p, 9) for p in contents(step / "arrays")],
    "the arrays of another step": lambda step: (
        shutil.rmtree(step / "arrays"),
        shutil.copytree(step.with_name("step-000000003") / "arrays", step / "arrays"),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Nothing was trained")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, damage):
    DAMAGE[damage](folder / "step-000000006")
    with pytest.warns(UserWarning, match="step-000000006 is damaged.*step-000000003 is used"):
        got = run(build(), checkpoint_dir=folder, epochs=1)
    assert got == unbroken(epochs=1)
    assert (folder / "damaged-step-000000006").exists()


@pytest.mark.slow
def test_what_does_not_belong_is_refused_and_left_untouched(folder, tmp_path):
    before, other = contents(folder), build()
    other.layers.append(nnx.relu)
    for model, options, message in [
        (build(4), {}, r"another model.*was float32 \(8, 8\) and is float32 \(8, 4\)"),
        (other, {}, "layers.4 was absent and is relu"),
        (build(), {"optimizer": optax.adam(0.1)}, "another model or optimizer"),
        (build(), {"batch_size": 8}, "had batch_size 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(model, checkpoint_dir=folder, **options)
    assert contents(folder) == before
    with pytest.raises(ValueError, match="holds other files, such as 'run'"):
        run(build(), checkpoint_dir=tmp_path)
    assert os.listdir(tmp_path) == ["run"]
    for record in folder.glob("*/run.json"):
        record.write_text("{")
    with pytest.raises(ValueError, match="Every checkpoint"):
        run(build(), checkpoint_dir=folder)
    (folder / "step-000000006" / "run.json").write_text('{"version": 4}')
    with pytest.raises(ValueError, match="Upgrade Ferrax"):
        run(build(), checkpoint_dir=folder)


@pytest.mark.slow
def test_a_failing_write_loses_nothing(folder):
    before, options = contents(folder), {"checkpoint_dir": str(folder), "largest_file": 600}
    command = [sys.executable, job.__file__, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, env=child_environment())
    last = done.stderr.decode().partition("\nOSError: ")[2]
    assert last.startswith(f"The checkpoint of step 9 was not written to {folder}: File too large.")
    assert done.stderr.count(b"Traceback") == 1
    assert before.items() <= contents(folder).items()
    assert run(build(), checkpoint_dir=folder) == unbroken()


@pytest.mark.slow
def test_kill_9_at_random_moments_and_during_a_save(tmp_path):
    def found(pattern):  # unlike Path.glob, this allows for a folder that vanishes
        return set(glob.glob(pattern, root_dir=tmp_path))

    # The job cannot finish first, however long this process is kept waiting.
    options, rng = {"checkpoint_dir": str(tmp_path), "checkpoint_every": 2}, random.Random(0)
    command = [sys.executable, job.__file__, json.dumps(options | {"epochs": 10**4})]
    for awaited, delay in [
        ("step-*tmp/*", 0),
        ("step-*", rng.uniform(0, 0.5)),
        ("step-*", rng.uniform(0, 0.5)),
    ]:
        known = found(awaited)
        with subprocess.Popen(command, env=child_environment()) as process:
            try:
                while found(awaited) <= known:
                    assert process.poll() is None
                    time.sleep(0.002)
                time.sleep(delay)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
    epochs = int(max(found("step-*")).removeprefix("step-").partition(".")[0]) // 3 + 3
    assert run(build(), **options, epochs=epochs) == unbroken(epochs=epochs)
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.slow
def test_in_a_loop_of_ones_own(tmp_path):
    def state():
        model = build()
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    checkpoints, old, new = Checkpoints(tmp_path, keep=1), state(), state()
    assert checkpoints.restore(new) == (0, None)
    checkpoints.save(1, old)
    old[0](X)
    old[1].step[...] += 7
    checkpoints.save(old[1].step[...], old, {"note": np.array([0.1])})
    assert checkpoints.restore(new) == (7, {"note": [0.1]})
    assert (new[1].step[...], len(os.listdir(tmp_path))) == (7, 2)
    np.testing.assert_array_equal(*(jax.jit(lambda m: m(X))(model) for model in (new[0], old[0])))
    with pytest.raises(ValueError, match="later than step 3"):
        checkpoints.save(3, old)
    with pytest.raises(TypeError, match=r"Keep optax's state in an nnx\.Optimizer"):
        checkpoints.save(8, (old[0], optax.adam(0.1).init(X)))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_resumes(tmp_path, version):
    """Each holds the first epoch of the job. From the second on, its first layer is frozen."""
    shutil.unpack_archive(FIXTURES / f"checkpoint-{version}.zip", tmp_path)
    (tmp_path / "draft-4").mkdir()
    steps, model, options = [], build(), {"frozen": "layers.0"} if version > 1 else {}
    model.layers[0].kernel[...] *= 0
    if options:
        with pytest.raises(ValueError, match=r"other frozen weights .* layers\.0\.kernel"):
            run(model, checkpoint_dir=tmp_path, **options)
        model = build()
    record = [lambda run: steps.append(run.step)]
    got = run(model, checkpoint_dir=tmp_path, callbacks=record, checkpoint_every=4, **options)
    assert steps == [6, 9]
    kept = sorted(path.name for path in tmp_path.glob("[sd]*"))
    assert kept == ["step-000000006", "step-000000008", "step-000000009"]
    # Another machine or version of XLA rounds sums of 16 rows differently, in each of 3 steps.
    np.testing.assert_allclose(
        np.concatenate(got), np.concatenate(unbroken(**options)), atol=8 * 48 * 2**-23
    )
