"""The parts of `ferrax finetune` that need no tokenizer. tests/pretrained runs the command."""

import argparse
import datetime
import json
import os
import shutil
import types
from contextlib import closing
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from ferrax.cli import main
from ferrax.cli._corpus import Part
from ferrax.cli._language import as_bad_input
from ferrax.cli._output import BadInput
from ferrax.cli._run_folder import RunFolder, date_of
from ferrax.cli._schedule import Schedule
from ferrax.models.pretrained import hub, identity
from ferrax.train import History

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = json.loads((FIXTURES / "finetune-5.json").read_text())
del SETTINGS["version"], SETTINGS["date"]


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_stored_run_resumes_only_with_its_own_settings(tmp_path, version):
    (tmp_path / "checkpoints/step-1").mkdir(parents=True)
    (tmp_path / "checkpoints/step-1/run.json").touch()
    (tmp_path / "checkpoints/ferrax-checkpoints").touch()
    with pytest.raises(BadInput, match="is from another program"):
        RunFolder(str(tmp_path))
    stored = FIXTURES / f"finetune-{version}.json"
    file = Path(shutil.copy(stored, tmp_path / "finetune.json"))
    if version < 4:  # the file's own time says when the run started
        os.utime(file, (0, datetime.datetime(2027, 1, 2, 12).timestamp()))
    with closing(RunFolder(str(tmp_path))) as folder:
        folder.claim(SETTINGS)
        with pytest.raises(BadInput, match=r"started with --learning-rate 0\.001"):
            folder.claim({"learning_rate": 2e-3})
        with pytest.raises(BadInput, match="started with --quantize none"):
            folder.claim({"quantize": "nf4"})
        with pytest.raises(BadInput, match="started with other data"):
            folder.claim({"data": [1, 2]})
        with pytest.raises(BadInput, match="started without --full"):
            folder.claim({"full": True})
        assert date_of(folder.stored) == datetime.datetime(2027, 1, 2, 12)
        assert folder.revision_of(SETTINGS["model"]) == (
            SETTINGS["revision"] if version > 1 else None
        )
    assert file.read_bytes() == stored.read_bytes()
    file.write_text('{"version": 6}')
    with pytest.raises(BadInput, match="Upgrade Ferrax"):
        RunFolder(str(tmp_path))


def test_the_checksums_of_a_model_are_those_that_version_2_stored(tmp_path):
    """The files have since been saved again by an editor on Windows."""
    (tmp_path / "config.json").write_text('{"size": 3}', "utf-16")
    (tmp_path / "tokenizer.json").write_text('{\r\n"a":1}', "utf-8-sig")
    (tmp_path / "chat_template.jinja").write_bytes(b"a\r\nb")
    safetensors.numpy.save_file({"a": np.arange(3.0)}, tmp_path / "model.safetensors")
    found = hub.locate(tmp_path)
    assert identity.of_config(found.config) == SETTINGS["config"]
    assert identity.of_tokenizer(found) == SETTINGS["tokenizer"]
    assert identity.of_weights(identity.stamps(found)) == SETTINGS["weights"]


def test_of_two_runs_that_start_together_the_second_writes_nothing(tmp_path):
    first, second = (RunFolder(str(tmp_path / "out")) for _ in "ab")
    assert not (tmp_path / "out").exists()
    with closing(first), closing(second):
        first.claim(SETTINGS)
        with pytest.raises(BadInput, match="Another run is using"):
            second.claim(SETTINGS | {"alpha": 64.0})
        (first.checkpoints / "step-1").mkdir()
        (first.checkpoints / "step-1/run.json").touch()
        first.close()
        with pytest.raises(BadInput, match="started with --alpha 16"):
            second.claim(SETTINGS | {"alpha": 64.0})
    assert json.loads((tmp_path / "out/finetune.json").read_text())["alpha"] == 16


@pytest.mark.parametrize(
    "name",
    [
        *("finetune.json", "chat_template.jinja", "checkpoints/mine.pt", "vocab.json"),
        "model-00001-of-00002.safetensors",
    ],
)
def test_a_file_of_the_users_is_not_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"version": 1}')
    with pytest.raises((BadInput, ValueError), match=Path(name).name):
        RunFolder(str(tmp_path))


def test_no_copy_of_a_held_out_record_is_trained_on():
    parts = Part([bytes([i % 20]) for i in range(60)], [[i] for i in range(60)]).split(seed=0)
    trained, held = ({i % 20 for i in part.examples} for part in parts)
    assert (len(parts[0].keys), len(parts[1].keys), trained & held) == (54, 6, set())


@given(*[st.integers(1, 9)] * 3, st.none() | st.integers(1, 3), st.integers(1, 30))
def test_a_run_ends_and_validates_after_whole_updates(batches, accumulate, every, epochs, most):
    args = argparse.Namespace(epochs=epochs, max_steps=most, validate_every=every, keep_best=False)
    schedule = Schedule.of(args, batches, 1, accumulate)
    updates, validated, stopped = 0, set(), []
    run = types.SimpleNamespace(step=0, epoch=0, stop=lambda: stopped.append(True))
    run.history = History()
    run.validate = lambda: validated.add(updates)
    for done in list(range(1, batches + 1)) * schedule.epochs:
        run.step += 1
        updates += done % accumulate == 0 or done == batches
        schedule.on_step(run)
        assert schedule.updates_at(run.step) == updates
        if done == batches:
            run.validate()
            run.epoch += 1
        if stopped:
            break
    each = -(-batches // accumulate)
    assert updates == min(most, each * (epochs or most))
    assert validated == {n for n in range(1, updates) if 0 in (n % every, n % each)} | {updates}


@pytest.mark.parametrize(
    ("step", "epoch", "updates", "calls"),
    [
        (10, 2, 6, ["stop"]),  # it has finished
        (10, 1, 6, []),  # the last epoch still has to make an update, and to validate
        (10, 1, 3, ["validate", "stop"]),
        (8, 1, 2, ["validate", "stop"]),
        (7, 1, 9, ["validate"]),  # the validation failed
        (8, 1, 9, []),
    ],
)
def test_a_run_resumes_from_a_checkpoint_that_has_only_the_scores_of_its_epochs(
    step, epoch, updates, calls
):
    history = History({"loss": [4.0, 3.0][:epoch], "val_loss": [2.0, 1.0][:epoch]})
    run = mock.Mock(step=step, epoch=epoch, history=history)
    schedule = Schedule(5, accumulate=2, updates=updates, validate_every=2, keeps_best=False)
    schedule.on_start(run)
    assert [call[0] for call in run.method_calls] == calls
    scores = [(5, {"loss": 4, "val_loss": 2}), (10, {"loss": 3, "val_loss": 1})]
    assert history.validations == dict(scores[:epoch])


def test_a_loss_that_is_not_finite_is_null_in_json(tmp_path, capsys):
    with mock.patch("ferrax.cli._finetune._run", return_value={"a": {1: np.nan, 2: np.inf}}):
        assert main(["finetune", "model", "data", "--out", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"a": {"1": None, "2": None}}


def test_running_out_of_memory_gets_advice_and_other_faults_keep_their_traceback():
    with pytest.raises(BadInput, match=r"out of memory\. Try --remat"), as_bad_input("--remat"):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")
    with pytest.raises(jax.errors.JaxRuntimeError), as_bad_input("--remat"):
        raise jax.errors.JaxRuntimeError("INTERNAL: a fault")


def test_a_bad_record_is_named_before_the_model_is_looked_for(tmp_path, capsys):
    path, out = tmp_path / "chats.jsonl", tmp_path / "out"
    path.write_text('{"text": "a"}\n{"\\u001b[2J": "b"}\n')
    assert main(["finetune", str(tmp_path / "absent"), str(path), "--out", str(out)]) == 2
    assert r"chats.jsonl, line 2: the record has '\x1b[2J'" in capsys.readouterr().err
    assert not out.exists()
