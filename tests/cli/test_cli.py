import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor

import pytest
from support import OPS

from ferrax.cli import _check, _train, _workers, main
from ferrax.rules.selection import current
from ferrax.verify import Finding, Report

RULES = """
import jax, jax.numpy as jnp
from ferrax.ops import relu

print("noise")

@jax.custom_vjp
def good(x):
    return jnp.sin(x)
good.defvjp(lambda x: (good(x), x), lambda x, g: (g * jnp.cos(x),))

@jax.custom_vjp
def bad(a, b):
    return a @ b
bad.defvjp(lambda a, b: (a @ b, (a, b)), lambda s, g: (g @ s[1].T, -s[0].T @ g))

@jax.custom_vjp
def brittle(x):
    return jnp.tanh(x)
brittle.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y * y),))

def needs_a_vector(x):
    return good(x).reshape(3)

FERRAX_EXAMPLES = {"needs_a_vector": jnp.ones(3)}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text(RULES)
    (tmp_path / "broken.py").write_text("raise RuntimeError('first\\nsecond')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def python(*args):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)


@pytest.mark.slow
def test_train_reaches_96_percent_outside_the_checkout(folder):
    done = python("-m", "ferrax", "train", "--json")
    result = json.loads(done.stdout)
    assert [result[key] for key in ("rows", "features", "classes", "test_rows")] == [
        1797,
        64,
        10,
        359,
    ]
    assert result["test_accuracy"] >= 0.96
    assert {"matmul", "add", "dropout", "relu", "cross_entropy"} <= result["rules"].keys()
    assert "epoch 44/44" in done.stderr


@pytest.mark.slow
def test_train_stops_at_a_wrong_rule(monkeypatch, capsys):
    monkeypatch.setattr(_train, "check", lambda op, quick: Report("op", (Finding("wrong", "no"),)))
    assert main(["train"]) == 1
    assert "accuracy" not in capsys.readouterr().out


def test_train_checks_the_implementations_that_its_model_gets(monkeypatch, capsys):
    def only_the_selected_fails(op, quick):
        return Report(op.rule.name, (Finding("wrong", "no"),) * (current.value.name == "cpu"))

    monkeypatch.setattr(_train, "implementations_used", lambda *_: [(OPS["conv"], "cpu")])
    monkeypatch.setattr(_train, "check", only_the_selected_fails)
    assert main(["train"]) == 1
    assert "conv (cpu): wrong" in capsys.readouterr().out


def test_rules_lists_every_op(capsys):
    assert main(["rules"]) == 0
    out = capsys.readouterr().out
    assert all(f"{name} " in out and op.rule.formula in out for name, op in OPS.items())


def test_check_alone_covers_the_registry(monkeypatch, capsys):
    def only_tanh_fails(target, example, **options):
        return Report(target.name, (Finding("wrong", "no"),) * (target.fn is OPS["tanh"]))

    monkeypatch.setattr(_check.Target, "check", only_tanh_fails)
    assert main(["check", "--jobs", "2"]) == 1  # a worker process would not see the change
    assert f"{len(OPS)} rules: {len(OPS) - 1} pass, 1 wrong" in capsys.readouterr().out


@pytest.mark.slow
def test_workers_give_the_same_reports_and_end_with_the_command(monkeypatch, capsys):
    chosen = [target for target in _check.built_in() if target.name in ("relu", "neg")]
    monkeypatch.setattr(_check, "built_in", lambda: chosen)
    monkeypatch.setattr(_check, "is_the_command", lambda: True)
    outputs = []
    for jobs in "12":
        assert main(["check", "--json", "--no-progress", "--jobs", jobs]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert [report["name"] for report in json.loads(outputs[1])["reports"]] == ["neg", "relu"]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("venv/bin/ferrax", True),
        ("venv/Scripts/ferrax.exe/__main__.py", True),
        ("site-packages/ferrax/__main__.py", True),
        ("ferrax/script.py", False),
        ("<stdin>", False),
        (None, False),
    ],
)
def test_only_the_command_itself_starts_workers(monkeypatch, file, expected):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", file, raising=False)
    assert _workers.is_the_command() == expected


def test_a_report_with_findings_can_leave_a_worker(monkeypatch):
    failed = Report("relu", (Finding("wrong", "no", function=lambda x: x),))
    monkeypatch.setattr(_check, "_check", lambda *_: failed)
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        theirs.send(_check._check_built_in("relu", None))
        assert ours.recv().to_dict() == failed.to_dict()


def test_leaving_a_pool_stops_a_worker_in_the_middle_of_its_job():
    with _workers.processes(1) as pool:
        pool.submit(os.getpid).result()
        endless = pool.submit(time.sleep, 1e6)
    assert isinstance(endless.exception(), BrokenExecutor)
    assert not multiprocessing.active_children()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("relu", 0, "relu: pass"),
        ("own_rules.py:good --shape () --dtype float64", 0, "good: pass"),
        ("own_rules:bad --shape 2x3 --shape 3,5", 1, "a flipped sign"),
        ("own_rules.py:brittle", 0, "brittle: fragile"),
        ("own_rules.py:brittle --strict", 1, "brittle: fragile"),
    ],
)
def test_check_one(folder, capsys, arguments, status, text):
    assert main(["check", *arguments.split()]) == status
    assert text in capsys.readouterr().out


@pytest.mark.slow
def test_check_a_whole_file_as_json(folder, capsys):
    assert main(["check", "own_rules.py", "--json"]) == 1
    reports = json.loads(capsys.readouterr().out)["reports"]
    verdicts = {"good": "pass", "bad": "wrong", "brittle": "fragile", "needs_a_vector": "pass"}
    assert {report["name"]: report["verdict"] for report in reports} == verdicts


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("check missing.py:f", "no file missing.py"),
        ("check own_rules.py:gud", "good, bad, brittle"),
        ("check broken.py", "RuntimeError: first second"),
        ("check no_such_module:f", "No module named"),
        ("check own_rules.py:bad --shape 2x3 --shape 2x3", "fails on the example"),
        ("check own_rules.py:good --shape big", "not a shape"),
        ("check own_rules.py:good --shape 99999x99999", "10,000,000"),
        ("check --shape 3", "one function"),
        ("train --epochs 0", "whole number"),
        ("train t.csv --encoding klingon", "'klingon' is not a text encoding. Use a name such"),
        ("predict m t.csv --encoding base64", "'base64' is not a text encoding"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_exits_2_with_one_line(folder, capsys, arguments, text):
    with pytest.raises(SystemExit) as status:
        sys.exit(main(arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert status.value.code == 2
    assert text in line


@pytest.mark.slow
def test_the_pytest_plugin_makes_one_test_a_rule(folder):
    done = python("-m", "pytest", "--ferrax", "own_rules", "-q")
    assert "1 failed, 3 passed" in done.stdout
    assert "a flipped sign" in done.stdout


@pytest.mark.slow
def test_the_pytest_plugin_costs_nothing_unless_used(folder):
    (folder / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'ferrax.verify._pytest' in sys.modules and 'jax' not in sys.modules\n"
    )
    assert "1 passed" in python("-m", "pytest", "-q").stdout
