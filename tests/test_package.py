"""The shape of the package: who imports whom, and what importing does."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ferrax as fx

ROOT = Path(fx.__file__).parent
MAY_IMPORT = {
    "_util": set(),
    "kernels": {"rules"},
    "rules": set(),
    "data": set(),
    "ops": {"kernels", "rules"},
    "losses": {"kernels", "ops", "rules"},
    "nn": {"kernels", "ops", "rules"},
    "graph": {"losses", "ops", "rules"},
    "verify": {"graph", "rules"},
    "train": {"graph", "losses", "data", "weights"},
    "weights": set(),
    "models": {"nn", "losses", "ops", "graph", "weights"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", sorted({p.parent.name for p in ROOT.glob("*/*.py")} - {"cli"}))
def test_imports_go_one_way(package):
    used = {
        n[1] for path in (ROOT / package).glob("*.py") for n in imported(path) if n[0] == "ferrax"
    }
    assert used - {package, "_util"} <= MAY_IMPORT[package]


def test_nothing_private_is_imported_from_jax_or_flax():
    names = [n for path in ROOT.rglob("*.py") for n in imported(path) if n[0] in ("jax", "flax")]
    assert names
    assert not [name for name in names if any(part.startswith("_") for part in name)]


def test_one_package_walks_jaxprs():
    walkers = [
        p.parent.name for p in ROOT.rglob("*.py") if ".eqns" in p.read_text(encoding="utf-8")
    ]
    assert set(walkers) == {"ir"}


def test_no_op_looks_at_the_machine_that_traces_it():
    paths = [path for package in ("ops", "losses", "nn") for path in (ROOT / package).glob("*.py")]
    for path in paths:
        assert not re.search(r"default_backend|jax\.devices", path.read_text(encoding="utf-8")), (
            path
        )


def test_every_public_name_loads():
    assert all(getattr(fx, name) is not None for name in fx.__all__)
    assert not hasattr(fx, "no_such_name")


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_package_and_its_help_do_not_import_jax():
    run(
        "import contextlib, runpy, sys, ferrax; sys.argv[1:] = ['--help']\n"
        "with contextlib.suppress(SystemExit): runpy.run_module('ferrax', run_name='__main__')\n"
        "assert 'ferrax.cli' in sys.modules and not {'jax', 'numpy'} & sys.modules.keys()"
    )


def test_importing_changes_no_setting_touches_no_device_and_loads_no_extra():
    run(
        "import sys, jax, optax, flax.nnx; before = dict(jax.config.values); from ferrax import *\n"
        "assert dict(jax.config.values) == before\n"
        "heavy = {'orbax.checkpoint', 'matplotlib', 'huggingface_hub', 'torch'}\n"
        "assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # raises once a device has been touched"
    )
