"""Development tasks. `nox -l` lists them."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "torch", "pretrained", "notebooks", "docs"]
nox.options.error_on_missing_interpreters = False  # such a session is skipped, and says so

ROOT = Path(__file__).parent
NOTEBOOK_SECONDS = 180  # with two cores to itself
TORCH = "torch==2.13.0"
OLDEST = ["jax==0.10.2", "flax==0.12.8", "optax==0.2.9"]
# Colab's image of August 2026, and a numba that allows no NumPy past 2.2.
COLAB = ["jax==0.7.2", "flax==0.11.2", "numpy==2.1.3", "numba==0.61.2", "matplotlib", "pandas"]


def _newer_pythons() -> list[str]:
    """The interpreters that can install a newer JAX than Python 3.11's, newest first."""
    found = [*map(shutil.which, ["python3.13", "python3.12"])]
    found += sorted(Path.home().glob(".pyenv/versions/3.1[23].*/bin/python"), reverse=True)
    works = lambda python: not subprocess.run([python, "-V"], capture_output=True).returncode  # noqa: E731
    return [str(python) for python in found if python and works(python)]


NEWER_PYTHON = next(iter(_newer_pythons()), "3.13")


@nox.session(python=["3.11", "3.12", "3.13"])
def tests(session: nox.Session) -> None:
    """Test the installed package: the oldest JAX on Python 3.11, and the newest on the others."""
    session.install(".[test]", *(OLDEST if session.python == "3.11" else []))
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def exhaustive(session: nox.Session) -> None:
    """Put every op through every transformation, and every gradient through its mutants."""
    session.install(".[test]")
    session.run("pytest", "-n", "auto", "-m", "exhaustive", *session.posargs)


@nox.session
def generated(session: nox.Session) -> None:
    """Compare gradients with JAX's on generated programs, as in `-- --seeds 3000 --first 0`."""
    session.install(".[test]")
    session.run("python", "-m", "generated", *session.posargs, env={"PYTHONPATH": "tests"})


@nox.session
def torch(session: nox.Session) -> None:
    """Compare layers, losses and weight files with PyTorch's."""
    session.install(".[test]", TORCH, "transformers", "datasets", "torch_geometric", "captum")
    session.run("pytest", "-n", "auto", "-o", "addopts=--import-mode=importlib", "tests/torch")


@nox.session
def pretrained(session: nox.Session) -> None:
    """Download real models, and compare them with transformers and timm."""
    session.install(".[test,hub,text]", TORCH, "peft", "pillow")
    session.install("--no-deps", "timm")  # its ResNet needs no torchvision
    paths = ["tests/pretrained", "tests/models/test_hub.py"]  # part of the latter needs the extra
    session.run("pytest", "-o", "addopts=--import-mode=importlib", *paths, *session.posargs)


@nox.session(python=NEWER_PYTHON)
def target(session: nox.Session) -> None:
    """Compile small models for an H100 and a T4. It needs no GPU."""
    session.install(".[test,target]")
    options = ["-o", "addopts=--import-mode=importlib", "tests/target", *session.posargs]
    session.run("pytest", *options, env={"JAX_PLATFORMS": "cpu"})


@nox.session(python=NEWER_PYTHON)
def compiled_for_gpu(session: nox.Session) -> None:
    """Compile the GPU workloads for an H100, in Ferrax and in Flax, and compare their costs."""
    session.install(".[target]")
    script = "benchmarks/compiled_for_gpu.py"
    session.run("python", script, *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session
def fashion_mnist(session: nox.Session) -> None:
    """Train the CNN to 90% on Debian's dataset-fashion-mnist, or on the folder given."""
    session.install(".")
    session.run("python", "benchmarks/fashion_mnist.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, tests and notebooks."""
    session.install("ruff~=0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the package."""
    session.install(".", "equinox", "pytest", "mypy~=2.5.0")
    session.run("mypy")


@nox.session
def notebooks(session: nox.Session) -> None:
    """Run the notebooks, or those named, as in `-- 1 text`. With `--save`, keep the outputs."""
    every = sorted((ROOT / "notebooks").glob("*.ipynb"))
    chosen = set()
    for name in set(session.posargs) - {"--save"}:
        if not (matches := [path for path in every if Path(name).name in path.name]):
            session.error(f"No notebook has {name} in its name.")
        chosen.update(matches)
    session.install(".[all]", "nbconvert", "ipykernel")
    env = {**os.environ, "PATH": session.bin + os.pathsep + os.environ["PATH"]}

    queue = sorted(chosen or every, reverse=True)  # the later ones take longer
    at_once = min(len(queue), 2)
    limit = NOTEBOOK_SECONDS * at_once

    def execute(notebook: Path) -> bool:
        command = [Path(session.bin, "jupyter-nbconvert"), "--execute", "--inplace"]
        command += ["--ExecutePreprocessor.record_timing=False", "--log-level=WARN"]
        command += ["--Exporter.preprocessors=nbconvert.preprocessors.CoalesceStreamsPreprocessor"]
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copy(notebook, folder)
            try:  # a kernel ends by itself when its parent is killed
                subprocess.run([*command, copy], env=env, timeout=limit, check=True)
            except subprocess.TimeoutExpired:
                session.warn(f"{notebook.name} took more than {limit} s")
                return False
            except subprocess.CalledProcessError:
                return False
            if "--save" in session.posargs:
                shutil.copy(copy, notebook)
        session.log(f"{notebook.name} ran in {time.monotonic() - start:.0f} s")
        return True

    with ThreadPoolExecutor(at_once) as pool:
        passed = list(pool.map(execute, queue))
    if failed := [path.name for path, ok in zip(queue, passed, strict=True) if not ok]:
        session.error(f"Failed: {', '.join(failed)}")


@nox.session(python=NEWER_PYTHON, reuse_venv=False)
def colab(session: nox.Session) -> None:
    """From Colab's versions, install with the first notebook's cell, and run it with no restart."""
    session.install(*COLAB)
    folder = Path(session.create_tmp()).resolve()
    session.run("pip", "wheel", "-q", "--no-deps", "--wheel-dir", folder, ".")
    session.chdir(folder)
    notebook = ROOT / "notebooks/1_quickstart.ipynb"
    session.run(
        "python", ROOT / "tests/colab.py", notebook, env={"MPLBACKEND": "agg", "PYTHONPATH": None}
    )
    session.run("pip", "check")


@nox.session(python="3.11")
def lower_bounds(session: nox.Session) -> None:
    """Run the tests with the oldest allowed version of each dependency, those of `all` included."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["all"]]
    session.install(".[test]", *(need.partition(",")[0].replace(">=", "==") for need in needs))
    session.run("pytest", *(session.posargs or ["-n", "auto", "-m", "not exhaustive"]))


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/manual. A warning, such as a broken link, is an error."""
    session.install(".", "sphinx~=9.0", "myst-parser~=5.2", "furo~=2025.12")
    session.run(
        *("sphinx-build", "--fail-on-warning", "--fresh-env", "--quiet", "--conf-dir", "docs"),
        *(".", "build/manual"),
    )
    session.log("Open build/manual/docs/index.html")


@nox.session
def bench(session: nox.Session) -> None:
    """Time the steps for this machine, CPU or GPU, or run one script, as in `-- accuracy`."""
    name, *arguments = session.posargs or [""]
    peers = {name: [TORCH] for name in ("", "steps", "accuracy")}
    has_gpu = bool(shutil.which("nvidia-smi"))
    peers["gpu_steps"] = [TORCH, *[".[cuda]"] * has_gpu]
    name = name or "gpu_steps" * has_gpu
    peers["graphs"] = [TORCH, "torch_geometric"]
    peers["third_party"] = ["diffrax", "lineax", "optimistix", "tokamax"]
    peers["generation"] = [TORCH, "transformers", ".[hub]"]
    peers["finetuning"] = [*peers["generation"], "peft"]
    session.install(".[plots,test]", "psutil", *peers.get(name, []))
    if name not in ("", "steps"):
        session.run("python", f"benchmarks/{name}.py", *arguments)
        return
    pythons = [*_with_newest_jax(session), str(Path(session.bin, "python"))]
    options = [f"--python={python}" for python in pythons]
    (ROOT / "build").mkdir(exist_ok=True)
    session.run("python", "benchmarks/steps.py", *options, "--json=build/steps.json", *arguments)
    if not name:
        session.run(pythons[0], "benchmarks/layers.py", external=True)


def _with_newest_jax(session: nox.Session) -> list[str]:
    """Python 3.11 installs the oldest JAX, so this makes a second environment with the newest."""
    if sys.version_info >= (3, 12) or not (pythons := _newer_pythons()):
        return []
    folder = Path(session.create_tmp(), "newest").resolve()
    session.run(pythons[0], "-m", "venv", folder, external=True)
    session.run(folder / "bin/pip", "install", "-q", ".", external=True)
    return [str(folder / "bin/python")]
