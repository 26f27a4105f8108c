"""Ferrax: deep learning on JAX with hand-written, verified gradient rules.

Every name loads on first use, so importing this package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrax import data, graph, losses, models, nn, ops, rules, train, verify, weights
    from ferrax.graph import (
        attribute,
        compile,
        explain,
        export,
        export_onnx,
        find_nan,
        grad,
        rewrite,
        summary,
        target,
        value_and_grad,
    )
    from ferrax.rules import forward_mode, implementation, rule
    from ferrax.train import History, evaluate, fit, predict
    from ferrax.verify import Report, check, check_rewrites
    from ferrax.weights import load, save

__version__ = "0.2.0"

__all__ = [
    "History",
    "Report",
    "attribute",
    "check",
    "check_rewrites",
    "compile",
    "data",
    "evaluate",
    "explain",
    "export",
    "export_onnx",
    "find_nan",
    "fit",
    "forward_mode",
    "grad",
    "graph",
    "implementation",
    "load",
    "losses",
    "models",
    "nn",
    "ops",
    "predict",
    "rewrite",
    "rule",
    "rules",
    "save",
    "summary",
    "target",
    "train",
    "value_and_grad",
    "verify",
    "weights",
]

_SUBPACKAGES = {
    "data": (),
    "graph": (
        "attribute",
        "compile",
        "explain",
        "export",
        "export_onnx",
        "find_nan",
        "grad",
        "rewrite",
        "summary",
        "target",
        "value_and_grad",
    ),
    "losses": (),
    "models": (),
    "nn": (),
    "ops": (),
    "rules": ("forward_mode", "implementation", "rule"),
    "train": ("History", "evaluate", "fit", "predict"),
    "verify": ("Report", "check", "check_rewrites"),
    "weights": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    for subpackage, names in _SUBPACKAGES.items():
        if name == subpackage or name in names:
            module = importlib.import_module(f"{__name__}.{subpackage}")
            globals()[name] = module if name == subpackage else getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
