"""The notebooks as they are saved, and their install cell. `nox -s notebooks` runs them."""

import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
import traceback
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit
from urllib.request import url2pathname

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
URL = "https://example.invalid/ferrax.git"
WHEEL = "ferrax-0.1.0-py3-none-any.whl"


def cells(path, kind="code"):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == kind]


def outputs(path):
    return [output for cell in cells(path) for output in cell["outputs"]]


INSTALL = "".join(cells(NOTEBOOKS[0])[0]["source"])


@each_notebook
def test_opens_with_the_same_install_cell(path):
    assert "".join(cells(path)[0]["source"]) == INSTALL


@each_notebook
def test_is_saved_after_one_run_from_the_top(path):
    counts = [cell["execution_count"] for cell in cells(path)]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs(path))


@each_notebook
def test_outputs_hold_no_errors_warnings_or_progress_frames(path):
    for output in outputs(path):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        assert not re.search(r"\r|\x1b|Warning:", "".join(output.get("text", "")))


@each_notebook
def test_is_small_and_holds_nothing_of_the_machine(path):
    assert path.stat().st_size < 200_000
    text = path.read_text(encoding="utf-8")
    assert "vnd.jupyter.widget" not in text
    text = re.sub(r'"image/(png|jpeg)": "[^"]*"', "", text)
    paths = r"(?<![\w.])/(?:tmp|home|root|work|usr|var|opt|Users)/|site-packages|ipykernel_\d"
    assert re.findall(paths, text) == []


@each_notebook
def test_links_lead_to_files(path):
    prose = "".join(line for cell in cells(path, "markdown") for line in cell["source"])
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (path.parent / link).exists()] == []


class Machine:
    """An empty folder without Ferrax, and a pip that only records what it is asked for."""

    def __init__(self, monkeypatch):
        self.spec, self.packages, self.pip_error, self.installed = None, set(), "", []
        self.pins, self.numpy_is_too_old, self.folders = [], False, []
        self._monkeypatch = monkeypatch

    def join_colab(self, upload):
        colab = SimpleNamespace(files=SimpleNamespace(upload=upload))
        self._monkeypatch.setitem(sys.modules, "google.colab", colab)

    def run_cell(self, source=""):
        with self._monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: self.spec)
            patch.setattr(importlib.metadata, "distributions", self._distributions)
            patch.setattr(subprocess, "run", self._pip)
            exec(INSTALL.replace('FERRAX_SOURCE = ""', f"FERRAX_SOURCE = {source!r}"), {})

    def _distributions(self, name):
        return [SimpleNamespace(version="2.1.3")] * (name in self.packages)

    def _pip(self, command, **options):
        assert command[:5] == [sys.executable, "-m", "pip", "install", "-q"]
        self.pins.append(command[5:-1])
        if self.numpy_is_too_old and command[5:-1]:
            return subprocess.CompletedProcess(command, 1, "", "ERROR: ResolutionImpossible")
        if isinstance(self.pip_error, BaseException):
            raise self.pip_error
        self.installed.append(command[-1])
        path = Path(url2pathname(urlsplit(command[-1].partition(" @ ")[2]).path))
        self.folders.append(sorted(x.name for x in path.glob("*")))
        return subprocess.CompletedProcess(command, int(bool(self.pip_error)), "", self.pip_error)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    jax.devices()  # so that JAX looks for its plugins before anything is mocked
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "google.colab", raising=False)
    return Machine(monkeypatch)


def test_installs_nothing_if_present_and_names_the_device(machine, capsys):
    machine.spec = importlib.util.find_spec("ferrax")
    machine.run_cell(URL)
    assert machine.installed == []
    assert f"running on: {jax.devices()[0].device_kind}" in capsys.readouterr().out


def test_a_clone_named_ferrax_is_not_an_install(machine):
    machine.spec = importlib.util.spec_from_loader("ferrax", None, is_package=True)
    machine.run_cell(URL)
    assert machine.installed


@pytest.mark.parametrize("source", [URL, f"git+{URL}", f" {URL} "])
def test_a_git_url_comes_before_a_wheel(machine, source):
    Path(WHEEL).touch()
    machine.run_cell(source)
    assert machine.installed == [f"ferrax[text,plots] @ git+{URL}"]


def test_takes_the_latest_wheel_in_the_folder_without_asking(machine):
    machine.join_colab(upload=lambda: pytest.fail("asked for an upload"))
    older = Path("ferrax-0.9.0-py3-none-any.whl")
    older.touch()
    os.utime(older, (0, 0))
    Path(WHEEL).touch()
    machine.run_cell()
    assert machine.installed == [f"ferrax[text,plots] @ {Path(WHEEL).resolve().as_uri()}"]


def test_colab_asks_for_a_wheel(machine):
    machine.join_colab(upload=Path(WHEEL).touch)
    machine.run_cell()
    assert machine.installed == [f"ferrax[text,plots] @ {Path(WHEEL).resolve().as_uri()}"]


@pytest.mark.parametrize("in_colab", [False, True])
def test_says_what_to_do_with_no_source(machine, in_colab):
    if in_colab:
        machine.join_colab(upload=lambda: None)
    with pytest.raises(RuntimeError, match=r"Set FERRAX_SOURCE .* or put a wheel"):
        machine.run_cell()
    assert machine.installed == []


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [("jax-cuda12-plugin", "cuda12"), ("jax-cuda13-plugin", "cuda"), ("libtpu", "tpu")],
)
def test_an_accelerators_plugin_is_upgraded_with_jax(machine, plugin, extra):
    machine.packages = {plugin}
    machine.run_cell(URL)
    assert machine.installed == [f"ferrax[text,plots,{extra}] @ git+{URL}"]
    assert extra in importlib.metadata.metadata("ferrax").get_all("Provides-Extra")


@pytest.mark.parametrize("too_old", [False, True])
def test_numpy_is_held_unless_ferrax_needs_a_newer_one(machine, too_old):
    machine.packages, machine.numpy_is_too_old = {"numpy"}, too_old
    machine.run_cell(URL)
    assert machine.pins == [["numpy==2.1.3"], *[[]] * too_old]
    assert len(machine.installed) == 1


def test_shows_why_pip_failed(machine):
    machine.pip_error = "repository not found"
    with pytest.raises(RuntimeError, match="repository not found"):
        machine.run_cell(URL)


def test_asks_for_a_restart_if_pip_replaced_a_loaded_jax(machine, monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    with pytest.raises(RuntimeError, match=r"newer jax\. Restart"):
        machine.run_cell(URL)


TOKEN = "made-up_T0ken.4n7Qx9ZpL2"


@pytest.mark.parametrize(
    "url",
    [
        f"https://{TOKEN}@example.invalid/ferrax.git",
        f"git+https://me:{TOKEN}@example.invalid/ferrax.git@feature/x",
        f"https://{TOKEN}:x-oauth-basic@example.invalid/ferrax",
        f"https://me:a/b#{TOKEN}@c@example.invalid/ferrax.git",
        f"https://me:a%2F{TOKEN.replace('-', '%2d')}@example.invalid/ferrax.git",
        f"https://example.invalid/ferrax.zip?ref=main&private_token={TOKEN}",
        f"https://example.invalid/ferrax.git?{TOKEN}",
    ],
)
@pytest.mark.parametrize("raises", [False, True])
def test_a_failure_shows_no_token(machine, url, raises):
    said = f"not found: {url} {quote(url)} {unquote(url)} {textwrap.fill(TOKEN, 9)}"
    machine.pip_error = subprocess.TimeoutExpired(["pip", url], 1) if raises else said
    with pytest.raises(RuntimeError, match="timed out" if raises else "not found") as caught:
        machine.run_cell(url)
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value))
    assert "example.invalid/ferrax" in shown
    assert not re.search("made|T0ken|9ZpL2", shown)


@pytest.mark.parametrize("source", [TOKEN, f"{TOKEN}@example.invalid/ferrax.git"])
def test_what_is_no_url_and_no_path_is_not_repeated(machine, source):
    with pytest.raises(RuntimeError, match="no path that exists") as caught:
        machine.run_cell(source)
    assert TOKEN not in str(caught.value)


@pytest.mark.slow
@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text("QZ7é-_.~!$*:/@?#&=+", min_size=1, max_size=30), st.booleans())
def test_no_letter_of_a_password_is_left(password, encoded):
    cell = {}
    exec(INSTALL, cell)
    url = f"https://me:{quote(password, '') if encoded else password}@example.invalid/ferrax.git"
    assert not re.search("[QZé]", cell["masked"](f"{url} {quote(url, '')} {password}", url))


def test_masking_keeps_the_message_readable(machine):
    machine.pip_error = "git: no such name at https://other:secret@index.invalid/"
    with pytest.raises(RuntimeError, match=r"git: no such name at https://\*+@index"):
        machine.run_cell("ssh://git:me@example.invalid/ferrax.git")


PROJECT = ["ferrax/__init__.py", "pyproject.toml"]


def write_zip(path, prefix="ferrax-main/", others=()):
    with zipfile.ZipFile(path, "w") as archive:
        for name in [*(prefix + name for name in PROJECT), *others]:
            archive.writestr(name, "")
    return path


@pytest.mark.parametrize("prefix", ["", "ferrax-main/", "my copy/ferrax-main/"])
@pytest.mark.parametrize("source", ["My Drive/a #1", '"My Drive/a #1/"', "ferrax-main (1).zip", ""])
def test_takes_a_folder_or_a_zip(machine, prefix, source):
    path = write_zip("ferrax-main (1).zip", prefix, ["__MACOSX/._x"] if prefix else [])
    with zipfile.ZipFile(path) as archive:
        archive.extractall("My Drive/a #1")
    machine.run_cell(source)
    assert machine.folders == [["ferrax", "pyproject.toml"]]


def test_colab_takes_an_uploaded_zip_of_any_name(machine):
    machine.join_colab(upload=lambda: {write_zip("my-fork.zip"): b""})
    machine.run_cell()
    assert machine.folders == [["ferrax", "pyproject.toml"]]


def test_colab_mounts_drive_for_a_path_in_it(machine, monkeypatch):
    mounted = []
    machine.join_colab(upload=None)
    monkeypatch.setitem(sys.modules, "google.colab.drive", SimpleNamespace(mount=mounted.append))
    with pytest.raises(RuntimeError, match="no path that exists"):
        machine.run_cell("/content/drive/MyDrive/no such folder")
    assert mounted == ["/content/drive"]


def test_the_url_of_a_zip_is_no_repository(machine):
    machine.run_cell("https://example.invalid/archive/main.zip")
    assert machine.installed == ["ferrax[text,plots] @ https://example.invalid/archive/main.zip"]


def test_refuses_a_zip_without_exactly_one_copy(machine):
    with pytest.raises(RuntimeError, match="2 copies of Ferrax"):
        machine.run_cell(write_zip("two.zip", others=[f"old/{name}" for name in PROJECT]))
    Path("cut.zip").write_bytes(b"PK")
    with pytest.raises(RuntimeError, match=r"cut\.zip is no wheel, and no folder or ZIP"):
        machine.run_cell("cut.zip")
    assert machine.installed == []
