"""The language commands as whole processes, which keep their programs and import no PyTorch."""

import os
import re
import subprocess
import sys

import jax
import pytest
from flax import nnx
from pretrained.test_finetuning import CHATS, byte_tokenizer, command, write  # noqa: F401

import ferrax as fx

# ruff: noqa: F811


@pytest.fixture
def work(tmp_path, monkeypatch):
    sizes = {"context_length": 64, "features": 8, "num_heads": 1, "num_layers": 1}
    monkeypatch.chdir(tmp_path)
    fx.models.GPT(258, **sizes, rngs=nnx.Rngs(0)).save_pretrained("base", byte_tokenizer())
    write(tmp_path / "chats.jsonl", CHATS)
    return tmp_path


def run(work, *arguments, **variables):
    """What the command prints, and the inode of each stored program, which a miss replaces."""
    env = os.environ | {"XDG_CACHE_HOME": str(work / "cache"), "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "ferrax", *arguments],
        env=env | variables,
        capture_output=True,
        text=True,
    )
    errors = [x for x in done.stderr.splitlines() if not x.startswith(("import time:", "epoch "))]
    assert (done.returncode, errors) == (0, [])
    imported = re.findall(r"\| +(transformers|torch)\.", done.stderr)
    assert set(imported) == {"transformers"}
    return done.stdout, {x: x.stat().st_ino for x in work.glob("cache/ferrax/programs/*")}


def test_a_second_run_compiles_nothing(work):
    printed, programs = run(work, "evaluate", "base", "chats.jsonl")
    assert programs
    assert run(work, "evaluate", "base", "chats.jsonl") == (printed, programs)


@pytest.mark.exhaustive
def test_the_adapter_does_not_depend_on_the_cache(work):
    def tuned(out, **variables):
        arguments = ["finetune", "base", "chats.jsonl", "--max-steps", "2", "--out", out]
        programs = run(work, *arguments, PYTHONHASHSEED=str(len(out)), **variables)[1]
        return (work / out / "adapter_model.safetensors").read_bytes(), programs

    adapter, programs = tuned("off", JAX_ENABLE_COMPILATION_CACHE="false")
    assert not programs
    cold, programs = tuned("cold")
    assert (cold, bool(programs)) == (adapter, True)
    assert tuned("second") == (adapter, programs)
    for file in programs:
        file.write_bytes(file.read_bytes()[:-1])
    damaged, replaced = tuned("damaged")
    assert damaged == adapter
    assert [file for file in programs if replaced[file] == programs[file]] == []


@pytest.mark.exhaustive
def test_the_held_out_loss_is_compiled_once(work, command):
    compiled = []

    def record(event, duration_secs, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        assert command("finetune", "base", "chats.jsonl", "--max-steps", 1, "--out", "out")[0] == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled.count("jit(score)") == 1
