"""`ferrax train --onnx`, and the manual's code that prepares the file's inputs."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from manual import blocks

from ferrax.cli import _train, main
from ferrax.verify import Report


@pytest.fixture(autouse=True)
def _in_a_folder_with_no_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_train, "check", lambda op, quick: Report(op.rule.name, ()))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["price", pytest.param("color", marks=pytest.mark.exhaustive)])
def test_the_manuals_code_predicts_what_the_command_does(target, capsys):
    rng = np.random.default_rng(0)
    size, color = rng.normal(50, 5, 40), rng.choice(["red", "green"], 40)
    columns = {"size": size, "same": 1, "color": color, "price": size + 9 * (color == "red")}
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    train = ["train", "t.csv", "--target", target, "--epochs", "5", "--out", "m"]
    assert main([*train, "--onnx"]) == 0
    rows = [
        {"size": 52.5, "same": 3, "color": "red", "price": 70},
        {"size": None, "same": 1, "color": "blue", "price": 30},
        {"size": 900, "same": 1, "color": "green", "price": None},
    ]
    pd.DataFrame(rows).to_csv("new.csv", index=False)
    capsys.readouterr()
    assert main(["predict", "m", "new.csv", "--json"]) == 0
    want = json.loads(capsys.readouterr().out)["predictions"]
    manual = {"np": np, "onnxruntime": onnxruntime}
    exec(next(code for _, code in blocks("docs/export.md") if "def prepare" in code), manual)
    want = want if target == "color" else pytest.approx(want, rel=2**-20)
    assert list(manual["predict"]("m/model.onnx", rows)) == want
    assert main(train) == 0
    assert "still holds an earlier model" in capsys.readouterr().out


def test_it_needs_a_folder_and_replaces_no_other_file(capsys):
    assert main(["train", "--onnx"]) == 2
    assert "needs --out" in capsys.readouterr().err
    Path("model.onnx").write_text("mine")
    assert main(["train", "--out", ".", "--onnx"]) == 2
    assert "would be lost" in capsys.readouterr().err
    assert Path("model.onnx").read_text() == "mine"
