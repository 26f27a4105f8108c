"""SIGTERM to the whole process group saves the run, though it reaches a DataLoader's workers."""

import os
import signal

import jax
import pytest
from flax import nnx
from support import assert_close
from train.preempted import launch, loader, train

import ferrax as fx


@pytest.mark.filterwarnings("ignore:The batches differ")  # one process resumes what two shared
@pytest.mark.parametrize(("processes", "code"), [(1, -signal.SIGTERM), (2, 143)])
def test_sigterm_to_the_group(tmp_path, processes, code):
    codes, steps = launch(tmp_path, processes, signalled=[0, 1], workers=1)
    assert (codes, steps) == ([code] * processes, steps[:1] * processes)
    assert max(tmp_path.glob("run/step-*")).name == f"step-{steps[0]:09d}"
    epochs = steps[0] // 50 + 1
    resumed = train(loader(), checkpoint_dir=tmp_path / "run", epochs=epochs)
    got, want = (jax.tree.leaves(nnx.state(m)) for m in (resumed, train(loader(), epochs=epochs)))
    assert_close(got, want, terms=steps[0])


def test_the_death_of_a_worker_waits_for_the_step_to_end(tmp_path):
    def as_pytorch_does(number, frame):
        raise RuntimeError("DataLoader worker is killed by signal: Killed.")

    class Kill(fx.train.Callback):
        def on_step(self, run):
            if run.step == 3:
                os.kill(os.getpid(), signal.SIGCHLD)

    before = signal.signal(signal.SIGCHLD, as_pytorch_does)
    try:
        with pytest.raises(RuntimeError, match="worker is killed"):
            train(loader(), checkpoint_dir=tmp_path, callbacks=[Kill()])
    finally:
        assert signal.signal(signal.SIGCHLD, before) is as_pytorch_does
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000003"]
