"""The gradient checker.

Its names load on first use, as pytest imports the plugin in this package on every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrax.verify._check import check
    from ferrax.verify.report.results import Finding, Report

__all__ = ["Finding", "Report", "check"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_check" if name == "check" else "report.results"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
