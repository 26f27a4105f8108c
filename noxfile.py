"""Development tasks. `nox -l` lists them."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.sessions = ["lint", "types", "docs", "oldest", "newest", "peers", "notebooks"]
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
TORCH = "torch==2.13.0"
OLDEST = ["jax==0.10.2", "flax==0.12.8", "optax==0.2.9"]
# Colab's image of August 2026, and a numba that allows no NumPy past 2.2.
COLAB = ["jax==0.7.2", "flax==0.11.2", "numpy==2.1.3", "numba==0.61.2", "matplotlib", "pandas"]

NOTEBOOKS = set(ROOT.glob("notebooks/*.ipynb"))
DOWNLOADING_NOTEBOOKS = {
    path for path in NOTEBOOKS if re.search(rb"from_pretrained\(|models\.load\(", path.read_bytes())
}
# pytest's arguments for each part of a release. With `target` they hold every exhaustive test.
EXHAUSTIVE = {
    "readme": ["tests/pretrained/test_readme.py"],
    "gguf": ["tests/pretrained/test_llama_cpp.py"],
    "checkpoints": [
        *("tests/pretrained", "tests/torch", "--ignore=tests/pretrained/test_readme.py"),
        "--ignore=tests/pretrained/test_llama_cpp.py",
    ],
    "ops": ["-n", "auto", "tests/ops"],
    "checker": ["-n", "auto", "tests/verify"],
    "rest": ["-n", "auto", "--ignore=tests/ops", "--ignore=tests/verify"],
}


def _newer_pythons() -> list[str]:
    """The interpreters that can install a newer JAX than Python 3.11's, newest first."""
    found = [*map(shutil.which, ["python3.13", "python3.12"])]
    found += sorted(Path.home().glob(".pyenv/versions/3.1[23].*/bin/python"), reverse=True)
    works = lambda python: not subprocess.run([python, "-V"], capture_output=True).returncode  # noqa: E731
    return [str(python) for python in found if python and works(python)]


NEWER_PYTHON = next(iter(_newer_pythons()), "3.13")


def _install(session: nox.Session, *packages: str) -> None:
    """Unlike `session.install`, this works under `--no-venv`, with which sessions share one."""
    session.run_install("python", "-m", "pip", "install", *packages, silent=True)


def _install_peers(session: nox.Session) -> None:
    peers = ["bitsandbytes", "captum", "datasets", "peft", "pillow", "torch_geometric", "trl"]
    _install(session, ".[test,all]", TORCH, *peers)
    _install(session, "--no-deps", "timm")  # its ResNet needs no torchvision


@nox.session(python=NEWER_PYTHON)
def newest(session: nox.Session) -> None:
    """On the newest JAX, run the slow tests, and the quick ones that can differ on it."""
    _install(session, ".[test]")
    chosen = "not exhaustive and (slow or not same_on_any_jax)"
    session.run("pytest", "-n", "auto", "-m", chosen, *session.posargs)


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the quick tests on the oldest JAX and Flax, which Python 3.11 also gets by itself."""
    _install(session, ".[test]", *OLDEST)
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def peers(session: nox.Session) -> None:
    """Compare layers, losses and tiny models with PyTorch, transformers, PEFT and timm."""
    _install_peers(session)
    options = ["-m", "not exhaustive", "tests/torch", "tests/pretrained", *session.posargs]
    session.run("pytest", *options, env={"HF_HUB_OFFLINE": "1"})


@nox.session(python=NEWER_PYTHON)
def target(session: nox.Session) -> None:
    """Compile small models for an H100 and a T4, and execute those programs. It needs no GPU."""
    _install(session, ".[test,target]")
    session.run("pytest", "tests/target", *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session
def release(session: nox.Session) -> None:
    """Run all that is too long for CI, or the parts named, as in `-- readme checkpoints`."""
    known = [*EXHAUSTIVE, "notebooks", "target"]
    if unknown := set(session.posargs) - set(known):
        session.error(f"No part is named {', '.join(unknown)}. The parts are {', '.join(known)}.")
    _install_peers(session)
    failed = []
    for part in session.posargs or known:
        try:
            if part == "notebooks":
                _run_notebooks(session, DOWNLOADING_NOTEBOOKS)
            elif part == "target":  # it needs another version of JAX
                session.notify("target", ["-m", "exhaustive"])
            else:
                env = {"PATH": _path_with_servers(session)} if part == "gguf" else {}
                session.run("pytest", "-m", "exhaustive", *EXHAUSTIVE[part], env=env)
        except CommandFailed:
            failed.append(part)
    if failed:
        session.error(f"Failed: {', '.join(failed)}")


def _path_with_servers(session: nox.Session) -> str:
    """The PATH, and after it conda-forge's builds of the servers that it lacks."""
    folders = [os.environ["PATH"]]
    for program, package in {"llama-server": "llama.cpp", "ollama": "ollama"}.items():
        if shutil.which(program):
            continue
        if not shutil.which("micromamba"):
            session.warn(f"The part gguf needs {program} on the PATH, or micromamba to install it.")
            raise CommandFailed
        prefix = Path(session.create_tmp(), package).resolve()
        create = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge"]
        session.run(*create, f"{package}=*=cpu*", external=True, silent=True)
        folders.append(str(prefix / "bin"))
    return os.pathsep.join(folders)


@nox.session
def generated(session: nox.Session) -> None:
    """Compare gradients with JAX's on generated programs, as in `-- --seeds 3000 --first 0`."""
    session.install(".[test]")
    session.run("python", "-m", "generated", *session.posargs, env={"PYTHONPATH": "tests"})


@nox.session(python=NEWER_PYTHON)
def compiled_for_gpu(session: nox.Session) -> None:
    """Compile the GPU workloads for an H100, in Ferrax and in Flax, and compare their costs."""
    session.install(".[target]")
    script = "benchmarks/compiled_for_gpu.py"
    session.run("python", script, *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session(python=NEWER_PYTHON)
def qlora(session: nox.Session) -> None:
    """Compile the command's 4-bit step for three GPUs, and compare its memory with the targets."""
    session.install(".[target]")
    session.run("python", "benchmarks/qlora.py", *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session(python=NEWER_PYTHON)
def epochs_on_gpu(session: nox.Session) -> None:
    """Compile the epochs of `bench -- epochs` for an H100 and a T4, and model their time."""
    session.install(".[target,text]")
    script = "benchmarks/epochs_on_gpu.py"
    session.run("python", script, *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session
def fashion_mnist(session: nox.Session) -> None:
    """Train the CNN to 90% on Debian's dataset-fashion-mnist, or on the folder given."""
    session.install(".")
    session.run("python", "benchmarks/fashion_mnist.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, tests and notebooks."""
    _install(session, "ruff~=0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the package."""
    _install(session, ".[test]", "mypy~=2.5.0")
    session.run("mypy")


@nox.session
def notebooks(session: nox.Session) -> None:
    """Run the notebooks that download nothing, or those named. With `--save`, keep the outputs."""
    chosen = set()
    for name in set(session.posargs) - {"--save"}:
        if not (matches := [path for path in NOTEBOOKS if Path(name).name in path.name]):
            session.error(f"No notebook has {name} in its name.")
        chosen.update(matches)
    chosen = chosen or NOTEBOOKS - DOWNLOADING_NOTEBOOKS
    _run_notebooks(session, chosen, save="--save" in session.posargs)


def _run_notebooks(session: nox.Session, notebooks: set[Path], *, save: bool = False) -> None:
    """Run each from an empty folder, two at a time."""
    _install(session, ".[all]", "nbconvert", "ipykernel")
    queue = sorted(notebooks, reverse=True)  # the later ones take longer

    def execute(notebook: Path) -> bool:
        command = ["jupyter-nbconvert", "--execute", "--inplace", "--log-level=WARN"]
        command += ["--ExecutePreprocessor.record_timing=False"]
        command += ["--ExecutePreprocessor.timeout=900"]  # only a cell that hangs takes so long
        command += ["--Exporter.preprocessors=nbconvert.preprocessors.CoalesceStreamsPreprocessor"]
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copy(notebook, folder)
            try:
                session.run(*command, copy, log=False)
            except CommandFailed:
                return False
            if save:
                shutil.copy(copy, notebook)
        session.log(f"{notebook.name} ran in {time.monotonic() - start:.0f} s")
        return True

    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(execute, queue))
    if failed := [path.name for path, ok in zip(queue, passed, strict=True) if not ok]:
        session.warn(f"Failed: {', '.join(failed)}")
        raise CommandFailed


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
    _install(session, ".", "sphinx~=9.0", "myst-parser~=5.2", "furo~=2025.12")
    session.run(
        *("sphinx-build", "--fail-on-warning", "--fresh-env", "--quiet", "--conf-dir", "docs"),
        *(".", "build/manual"),
    )
    session.log("Open build/manual/docs/index.html")


@nox.session
def bench(session: nox.Session) -> None:
    """Time the steps for this machine, CPU or GPU, or run one script, as in `-- accuracy`."""
    name, *arguments = session.posargs or [""]
    peers = {name: [TORCH] for name in ("", "steps", "accuracy", "recurrent")}
    has_gpu = bool(shutil.which("nvidia-smi"))
    peers["gpu_steps"] = [TORCH, *[".[cuda]"] * has_gpu]
    name = name or "gpu_steps" * has_gpu
    peers["graphs"] = [TORCH, "torch_geometric"]
    peers["third_party"] = ["diffrax", "lineax", "optimistix", "tokamax"]
    peers["generation"] = [TORCH, "transformers", ".[hub]"]
    peers["quantized_loss"] = [".[text]"]
    peers["families"] = peers["generation"]
    peers["finetuning"] = [*peers["generation"], "peft"]
    peers["epochs"] = [TORCH, ".[text]", "datasets", "peft", "trl"]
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
