"""The gradient checker.

Its names load on first use, because pytest imports the plugin in this package on every run, and
that must not import JAX. Each subfolder imports only those before it in this order: `numerics`,
`inputs`, `report`, `checks`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrax.verify._check import check
    from ferrax.verify._rewrites import check_rewrites
    from ferrax.verify.report._finding import Finding
    from ferrax.verify.report.results import KernelError, Report
    from ferrax.verify.report.rewrites import Difference, RewriteReport

__all__ = [
    "Difference",
    "Finding",
    "KernelError",
    "Report",
    "RewriteReport",
    "check",
    "check_rewrites",
]
_MODULES = {
    "Difference": "report.rewrites",
    "Finding": "report._finding",
    "KernelError": "report.results",
    "Report": "report.results",
    "RewriteReport": "report.rewrites",
    "check": "_check",
    "check_rewrites": "_rewrites",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
