"""The layout that docs/architecture.md describes: who imports whom, and what lives where."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import ferrax

ROOT = Path(ferrax.__file__).parent
MAY_IMPORT = {
    "_util": set(),
    "rules": set(),
    "data": set(),
    "weights": set(),
    "kernels": {"rules"},
    "ops": {"kernels", "rules"},
    "losses": {"kernels", "ops", "rules"},
    "nn": {"kernels", "ops", "rules"},
    "graph": {"kernels", "losses", "ops", "rules"},
    "verify": {"graph", "rules"},
    "train": {"graph", "losses", "data", "nn", "weights"},
    "models": {"kernels", "nn", "losses", "ops", "graph", "weights"},
}
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text(encoding="utf-8")
    )
    for path in ROOT.rglob("*.py")
}


def imported_names(source):
    """Every import, the late ones and those for type checkers too, as a dotted name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imported_names(source)) for module, source in SOURCES.items()}


def package_of(name):
    return [*name.split("."), ""][1]


def imports_between_packages():
    for module, names in IMPORTS.items():
        for name in names:
            packages = package_of(module), package_of(name)
            if name.startswith("ferrax.") and packages[0] != packages[1]:
                yield module, name


def test_every_folder_is_a_package_that_this_file_knows():
    folders = {path.parent for path in ROOT.rglob("*.py")}
    assert all((folder / "__init__.py").exists() for folder in folders)
    assert {folder.name for folder in folders if folder.parent == ROOT} == {*MAY_IMPORT, "cli"}
    assert "ferrax.kernels.gpu.attention" in SOURCES


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    used = {
        package_of(n) for module, n in imports_between_packages() if package_of(module) == package
    }
    assert used - {"_util", "__version__"} <= MAY_IMPORT[package]


def test_no_package_reaches_into_the_private_parts_of_another():
    private = [
        (module, name)
        for module, name in imports_between_packages()
        if any(part.startswith("_") for part in name.split(".")[2:])
    ]
    assert not private


def test_there_is_no_circle_of_imports():
    def module_of(name):
        return name if name in SOURCES else name.rpartition(".")[0]

    graph = {
        module: {module_of(name) for name in names if name.startswith("ferrax.")}
        - {module, "ferrax"}
        for module, names in IMPORTS.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # its error names a circle
    assert order.index("ferrax.rules") < order.index("ferrax.ops")


def test_nothing_private_is_imported_from_jax_or_flax():
    names = {n for names in IMPORTS.values() for n in names if n.startswith(("jax.", "flax."))}
    assert names
    assert not [name for name in names if "._" in name]


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"\.eqns\b", ("graph.ir",)),
        (r"platform_dependent\(", ("kernels", "rules")),
        (r"optimization_barrier\(", ("kernels", "graph.rewrites")),
        (r"jax\.__version_info__|jax\.__version__ *[=!<>]", ("kernels", "rules")),
    ],
)
def test_what_depends_on_jax_internals_or_the_platform_has_one_home(pattern, homes):
    users = {name.removeprefix("ferrax.") for name, s in SOURCES.items() if re.search(pattern, s)}
    assert users
    assert not [name for name in users if not name.startswith(homes)]


def test_no_op_looks_at_the_machine_that_traces_it():
    for module, source in SOURCES.items():
        if package_of(module) in ("kernels", "ops", "losses", "nn"):
            assert not re.search(r"default_backend|jax\.devices", source), module
