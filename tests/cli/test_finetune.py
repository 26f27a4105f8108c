"""The parts of `ferrax finetune` that need no tokenizer. tests/pretrained runs the command."""

import argparse
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrax.cli import main
from ferrax.cli._finetune import _plan, _split
from ferrax.cli._language import as_bad_input
from ferrax.cli._output import BadInput
from ferrax.cli._run_folder import RunFolder
from ferrax.data import Example

STORED = Path(__file__).parents[1] / "fixtures" / "finetune-1.json"


def test_a_stored_run_resumes_only_with_its_own_settings(tmp_path):
    (tmp_path / "checkpoints/step-1").mkdir(parents=True)
    (tmp_path / "checkpoints/step-1/run.json").touch()
    with pytest.raises(BadInput, match="is from another program"):
        RunFolder(str(tmp_path))
    file = Path(shutil.copy(STORED, tmp_path / "finetune.json"))
    folder = RunFolder(str(tmp_path))
    folder.claim({"rank": 8, "learning_rate": 1e-3, "targets": None, "dtype": "float32"})
    with pytest.raises(BadInput, match=r"started with --learning-rate 0\.001"):
        folder.claim({"learning_rate": 2e-3})
    with pytest.raises(BadInput, match="started with other data"):
        folder.claim({"data": [1, 2]})
    assert file.read_bytes() == STORED.read_bytes()
    file.write_text('{"version": 2}')
    with pytest.raises(BadInput, match="Upgrade Ferrax"):
        folder.claim({})


def test_no_copy_of_a_held_out_record_is_trained_on(tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text("\n".join(json.dumps({"text": f"t{i % 20}"}) for i in range(60)))
    parts = _split(argparse.Namespace(data=path, validation=None, seed=0))
    trained, held = ({record.messages[0]["content"] for record in part} for part in parts)
    assert (len(parts[0]), len(parts[1]), trained & held) == (54, 6, set())


@given(st.integers(2, 2048), st.integers(1, 3000), st.none() | st.integers(1, 100))
def test_a_plan_fits_every_example_and_gives_each_device_equal_rows(size, count, batch_size):
    example, devices = Example(np.zeros(size, int), np.ones(size, bool)), jax.device_count()
    plan = _plan([[example] * count, []], batch_size, 2048)
    assert size <= plan.length <= 2048
    assert plan.rows % devices == 0
    assert plan.rows == devices or plan.rows // devices * plan.length <= 2048
    if batch_size:
        assert batch_size <= plan.rows * plan.accumulate < batch_size + devices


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
