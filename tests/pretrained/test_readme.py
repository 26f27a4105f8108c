"""The README's shell lines, as a new user types them in a fresh clone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from manual import ROOT, blocks


@pytest.mark.exhaustive
def test_each_line_runs_and_the_tuned_model_knows_the_answer(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in tracked.split("\0")[:-1]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    # Neither this environment nor the settings of these tests.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "PYTEST_"))}
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # or it would write to the home folder
    own = str(Path(sys.executable).parent)
    env["PATH"] = os.pathsep.join(x for x in env["PATH"].split(os.pathsep) if x != own)

    printed = {}
    for kind, code in blocks("README.md"):
        for line in filter(None, code.splitlines()) if kind == "sh" else ():
            printed[line] = subprocess.check_output(
                line, shell=True, cwd=tmp_path, env=env, text=True
            )
    (answer,) = (text for line, text in printed.items() if "ferrax generate" in line)
    assert "Quellmere" in answer
