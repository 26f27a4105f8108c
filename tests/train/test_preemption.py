"""SIGTERM to one of several processes makes all save at the same step, and exit."""

import jax
import pytest
from flax import nnx
from support import assert_close
from train.preempted import X, Y, launch, train


@pytest.mark.slow
def test_sigterm_to_one_of_two_processes(tmp_path):
    codes, (step, other) = launch(tmp_path, 2, signalled=[1])
    assert (codes, other) == ([143, 143], step)
    assert max(tmp_path.glob("run/step-*")).name == f"step-{step:09d}"
    epochs = step // 50 + 1
    resumed = train((X, Y), checkpoint_dir=tmp_path / "run", epochs=epochs)
    got, want = (jax.tree.leaves(nnx.state(m)) for m in (resumed, train((X, Y), epochs=epochs)))
    assert_close(got, want, terms=step)
