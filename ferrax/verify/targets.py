"""Finding rules and their examples by name, for the command and the pytest plugin."""

import dataclasses
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ferrax._util.internals import custom_gradients, users_function
from ferrax.rules import Op, registry
from ferrax.verify._check import check
from ferrax.verify.implementations import check_implementations
from ferrax.verify.report.results import Report

# The shape of each required argument of a function that comes with no example.
DEFAULT_SHAPE = (4, 4)


@dataclasses.dataclass(frozen=True)
class Target:
    """A function or module to check, with the example that its module gives, if any."""

    name: str
    fn: Callable[..., Any]
    example: Sequence[Any] | None = None

    def check(self, example: Sequence[Any] | None = None, **options: Any) -> Report:
        example = example or self.example
        if example is None and not isinstance(self.fn, Op):
            example = [random_array(DEFAULT_SHAPE, "float32", i) for i in range(self._required())]
        if isinstance(self.fn, Op):
            report = check_implementations(self.fn, example or (), **options)
        else:
            report = check(self.fn, *(example or ()), **options)
        return dataclasses.replace(report, name=self.name)

    def _required(self) -> int:
        parameters = inspect.signature(users_function(self.fn)).parameters.values()
        positional = (
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        )
        return max(1, sum(p.default is p.empty for p in positional))


def random_array(shape: Sequence[int], dtype: Any, seed: int) -> np.ndarray:
    """An array of values between 0.1 and 0.9, which lie inside most functions' domains."""
    return np.asarray(np.random.default_rng(seed).uniform(0.1, 0.9, shape)).astype(dtype)


def built_in() -> list[Target]:
    # Importing these registers their ops. It is done by name, so that the checker's own imports
    # include no op.
    for package in ("ops", "losses"):
        importlib.import_module(f"ferrax.{package}")
    return [Target(op.rule.name, op) for op in registry("ferrax").values()]


def resolve(spec: str) -> list[Target]:
    """The targets named by `MODULE`, `FILE.py`, either with `:NAME`, or a Ferrax op's name."""
    place, colon, name = spec.rpartition(":")
    if not colon or name.endswith(".py"):  # the colon may belong to a Windows drive
        place, name = spec, ""
    if not name and not place.endswith(".py") and place.isidentifier():
        known = {target.name: target for target in built_in()}
        if place in known:
            return [known[place]]
    module = _load(place)
    examples = getattr(module, "FERRAX_EXAMPLES", {})
    names = [name] if name else list(dict.fromkeys([*_rules_in(module), *examples]))
    if not names:
        raise ValueError(
            f"{place} defines no custom_vjp, custom_jvp or op. Name one as {place}:NAME."
        )
    return [Target(n, _attribute(module, place, n), _as_arguments(examples.get(n))) for n in names]


def _as_arguments(example: Any) -> Sequence[Any] | None:
    return example if example is None or isinstance(example, tuple) else (example,)


def _rules_in(module: ModuleType) -> list[str]:
    """The rules that a module or its submodules define, each under one name."""
    found: dict[int, str] = {}
    custom_gradients.holds()  # which warns if it does not
    for name, value in vars(module).items():
        if isinstance(value, Op | jax.custom_vjp | jax.custom_jvp):
            rule = users_function(value)
            homes = [
                getattr(getattr(rule, part, rule), "__module__", None) for part in ("fun", "bwd")
            ]
            if any(f"{home}.".startswith(f"{module.__name__}.") for home in homes):
                found.setdefault(id(value), name)
    return list(found.values())


def _attribute(module: ModuleType, place: str, name: str) -> Any:
    value: Any = module
    for part in name.split("."):
        if not hasattr(value, part):
            others = ", ".join(_rules_in(module)) or "none"
            raise ValueError(f"{place} has no {name!r}. The rules that it defines: {others}.")
        value = getattr(value, part)
    if not callable(value) or inspect.isclass(value):
        raise TypeError(f"{place}:{name} must be a function or an instance of a module.")
    return value


def _load(place: str) -> ModuleType:
    """Import a file with its own folder on `sys.path`, or a module with the working folder."""
    path = Path(place)
    is_file = place.endswith(".py")
    if is_file and not path.is_file():
        raise ValueError(f"There is no file {place}.")
    folder = str(path.resolve().parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _load_file(path) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise ValueError(f"Importing {place} failed: {type(error).__name__}: {error}") from error


def _load_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
