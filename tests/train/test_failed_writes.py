"""A write that fails gives one error with its cause, prints nothing, and loses nothing."""

import contextlib
import errno
import gc
import os
import sys
import threading

import pytest
from flax import nnx
from support import full_disk
from train.job import X, Y, run

import ferrax as fx
from ferrax._util.files import replacing
from ferrax.cli import main
from ferrax.train import Checkpoints, TensorBoard
from ferrax.train.checkpoints import location


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 600, 20_000])
def test_a_checkpoint_of_many_arrays(tmp_path, room, caplog, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (printed := []).append)
    model = nnx.Sequential(*(nnx.Linear(128, 128, rngs=nnx.Rngs(i)) for i in range(10)))
    (checkpoints := Checkpoints(tmp_path, keep=1)).save(1, model)
    with full_disk(room), pytest.raises(OSError, match=r"step 2 .*: File too large\.") as caught:
        checkpoints.save(2, model)
    assert (caught.value.errno, caught.value.__cause__) == (errno.EFBIG, None)
    assert checkpoints.restore(model) == (1, None)
    gc.collect()
    assert (printed, caplog.records) == ([], [])


def test_weights(tmp_path):
    fx.save(model := nnx.Linear(8, 8, rngs=nnx.Rngs(0)), path := tmp_path / "weights")
    before = path.read_bytes()
    with full_disk(100), pytest.raises(OSError, match="written: File too large") as caught:
        fx.save(model, path)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["weights"])


@pytest.mark.slow
def test_the_same_weights_give_the_same_file(tmp_path):
    model, files = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), set()
    for _ in range(5):
        fx.save(model, tmp_path / "weights", metadata=dict.fromkeys("abcé\n\x7f", '"🙂\x01'))
        files.add((tmp_path / "weights").read_bytes())
    assert len(files) == 1
    fx.load(model, tmp_path / "weights")


@pytest.mark.slow
def test_tensorboard(tmp_path):
    def fill(run):
        if run.epoch == 1:
            stack.enter_context(full_disk(10))

    callbacks = [TensorBoard(tmp_path), fill]
    with contextlib.ExitStack() as stack, pytest.raises(OSError, match=r"too large: '.*events"):
        run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), (X[:16], Y[:16]), callbacks=callbacks)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    got = []
    (reader := threading.Thread(target=lambda: got.append(pipe.read_text()), daemon=True)).start()
    with replacing(pipe) as draft:
        draft.write_text("text")
    assert pipe.is_fifo()
    reader.join()
    assert got == ["text"]


@pytest.mark.slow
def test_a_reader_renames_nothing_in_a_folder_that_is_in_use(tmp_path):
    checkpoints, model = Checkpoints(tmp_path), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    for step in 1, 2:
        checkpoints.save(step, model)
    (tmp_path / "step-000000002/run.json").unlink()
    with location.reserved(tmp_path), pytest.warns(UserWarning, match="is damaged"):
        assert checkpoints.restore(model) == (1, None)
    assert (tmp_path / "step-000000002").exists()
    with pytest.warns(UserWarning, match="is damaged"):
        checkpoints.restore(model)
    assert (tmp_path / "damaged-step-000000002").exists()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_a_command_whose_output_goes_to_a_full_disk(capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["rules"]) == 2
    assert capsys.readouterr().err == "ferrax rules: No space left on device.\n"
