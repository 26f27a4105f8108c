"""`ferrax train DATA --out DIR`, and then `ferrax predict`."""

import contextlib
import csv
import io
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from ferrax.cli import _bundle, _predict, _train, main
from ferrax.data.preprocessing import Encoder, Target
from ferrax.verify import Report

FIXTURES = Path(__file__).parents[1] / "fixtures"
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 150)).round(2)
COLOR = RNG.choice(["red", "green"], 150)
SCORE = A + (COLOR == "red") - 0.5


@pytest.fixture(autouse=True)
def _in_a_folder_with_no_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_train, "check", lambda op, quick: Report(op.rule.name, ()))


def write(name, **columns):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.mark.slow
def test_a_small_table_trains_to_convergence_and_predicts_by_name(capsys):
    labels = np.where(SCORE > 0, "=1+1", "low")
    write("t.csv", a=1e6 + A / 100, b=["", *B[1:]], color=COLOR, Kind=labels)
    assert main(["train", "t.csv", "--target", "kind", "--out", "m"]) == 0
    out = capsys.readouterr().out
    for phrase in [
        "150 rows of 3 features, 30 held out",
        "1 missing cell",
        "classification into 2",
        "step time",
    ]:
        assert phrase in out
    write(
        "new.csv",
        COLOR=["red", "green", "blue"],
        other=[1, 2, 3],
        b=[0, 0, 0],
        a=1e6 + np.array([0, 0, -0.02]),
    )
    assert main(["predict", "m", "new.csv"]) == 0
    out, err = capsys.readouterr()
    assert [row[0] for row in csv.reader(io.StringIO(out))] == ["prediction", "'=1+1", "low", "low"]
    assert "1 cell of 'color' with a rare or new value" in err
    assert main(["predict", "m", "t.csv", "--json"]) == 0
    assert np.mean(json.loads(capsys.readouterr().out)["predictions"] == labels) > 0.95


@pytest.mark.slow
def test_a_table_in_another_encoding(capsys):
    labels = np.where(A > 0, "высокий", "низкий")
    rows = "".join(f"{a},{label}\n" for a, label in zip(A, labels, strict=True))
    Path("t.csv").write_text(f"рост,label\n{rows}", "cp1251")
    assert main(["train", "t.csv", "--encoding", "cp1251", "--out", "m", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["notes"] == []
    Path("new.csv").write_text("рост\n2\n-2\n", "koi8-r")
    assert main(["predict", "m", "new.csv", "--encoding", "koi8-r", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predictions"] == ["высокий", "низкий"]
    for command in (["train"], ["predict", "m"]):
        assert main([*command, "t.csv", "--encoding", "utf-8"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "is not 'utf-8' text. Pass another --encoding" in line


@pytest.mark.slow
def test_regression_is_in_the_units_of_the_target(capsys):
    write("t.csv", a=A, color=COLOR, price=5e5 + 1e4 * SCORE)
    assert main(["train", "t.csv", "--target", "price", "--out", "m", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["task"], result["classes"]) == ("regression", None)
    assert 1 < result["test_rmse"] < 1e3
    write("new.csv", a=[1e9, -1e9], color=["red", "red"])
    assert main(["predict", "m", "new.csv", "--json"]) == 0
    scores = (np.array(json.loads(capsys.readouterr().out)["predictions"]) - 5e5) / 1e4
    assert (abs(scores - [SCORE.max(), SCORE.min()]) < 0.51 * np.ptp(SCORE)).all()


@pytest.mark.slow
def test_images_get_a_cnn(capsys):
    y = np.arange(40) % 2
    x = RNG.integers(0, 99, (40, 5, 6), np.uint8)
    x[y == 1, 2] = 255
    np.savez("d.npz", images=x, labels=y * 7)
    assert main(["train", "d.npz", "--out", "m", "--epochs", "20", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("model", "features", "test_accuracy")] == ["CNN", 30, 1]
    assert main(["predict", "m", "d.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predictions"] == (y * 7).tolist()


@pytest.mark.parametrize(("version", "note"), [(1, "Do not trust"), (2, "They were clipped")])
def test_a_model_of_each_format_predicts(capsys, version, note):
    """Both were trained on the sign of a + (color == "red") - 0.5."""
    write("new.csv", a=[0, 0, 2, -1e9], color=["red", "green", "green", "red"])
    assert main(["predict", str(FIXTURES / f"predictor-{version}"), "new.csv", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["predictions"] == ["high", "low", "high", "low"]
    assert f"in 'a' (1, such as -1e+09). {note}" in err


def test_a_row_of_empty_cells_gets_its_prediction(capsys):
    Path("new.csv").write_text("a,color\n,\n2,red\n-2,red\n")
    assert main(["predict", str(FIXTURES / "predictor-2"), "new.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predictions"][1:] == ["high", "low"]


def test_a_far_prediction_is_clipped_and_unused_options_are_noted(capsys, monkeypatch):
    target = Target("y")
    target.learn(np.array([10.0, 20.0]))
    bundle = _bundle.Bundle(Encoder([1], mean=[0], scale=[1]), target, {})
    monkeypatch.setattr(_bundle, "load", Mock(return_value=(bundle, None)))
    monkeypatch.setattr(_predict, "predict", lambda model, x: x)
    np.savez("new.npz", x=[-40, 1, 3])
    assert main(["predict", "m", "new.npz", "--no-header"]) == 0
    out, err = capsys.readouterr()
    assert out.split() == ["prediction", "5", "20", "25"]
    assert "--header, --decimal and --encoding have no effect" in err
    assert "clipped 2 of the predictions" in err


@pytest.mark.parametrize(("old", "new"), [(b"categories", b"categorias"), (b"scale", b"scalf")])
def test_damaged_preprocessing_is_refused(capsys, old, new):
    content = (FIXTURES / "predictor-1" / "model.safetensors").read_bytes()
    Path("model.safetensors").write_bytes(content.replace(old, new, 1))
    write("new.csv", a=[0], color=["red"])
    assert main(["predict", ".", "new.csv"]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_output_keeps_small_differences_and_survives_a_narrow_encoding(monkeypatch):
    write("new.csv", a=[1])
    encoder = Encoder([1], [{"name": "a", "mean": 0, "scale": 1}])
    monkeypatch.setattr(_predict, "predict", lambda model, x: np.array([[0.25, 0]]))
    for target, expected in [
        (Target("y", None, 1e9, 1), b"1000000000.25"),
        (Target("y", ["th\xe9", "x"]), b"th\\xe9,0.5622"),
    ]:
        monkeypatch.setattr(
            _bundle, "load", Mock(return_value=(_bundle.Bundle(encoder, target, {}), None))
        )
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
            assert main(["predict", "m", "new.csv"]) == 0
        assert out.buffer.getvalue().split()[1] == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train none.csv", "does not exist"),
        ("train t.csv", "with --target. It has 'a', 'b\\x1b'"),
        ("train t.csv --target a --out t.csv", "needs a folder"),
        ("train t.csv --target a --out other", "would be lost"),
        ("train t.csv --target 1", "has 1 distinct value,"),
        ("train --target a", "need a table"),
        ("train other", "no IDX file"),
        ("predict none t.csv", "no trained model"),
        ("predict t.csv MODEL", "t.csv is no model. The order is"),
        ("predict other t.csv", "cannot be read"),
        ("predict MODEL t.csv", "lacks the column 'color'"),
    ],
)
def test_bad_input_exits_2_with_one_line(capsys, command, message):
    write("t.csv", **{"a": A, "b\x1b": 0 * abs(B)})
    Path("other").mkdir()
    Path("other/model.safetensors").write_text("theirs")
    assert (
        main(
            [str(FIXTURES / "predictor-1") if word == "MODEL" else word for word in command.split()]
        )
        == 2
    )
    err = capsys.readouterr().err
    assert (message in err, len(err.splitlines())) == (True, 1), err
