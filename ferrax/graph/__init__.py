"""The graph compiler: trace, rewrite, differentiate and compile, and look at the result."""

from ferrax.graph._export import export, state_arrays
from ferrax.graph._grad import grad, rewrite, value_and_grad
from ferrax.graph.attribution._attribute import attribute
from ferrax.graph.attribution._result import Attribution
from ferrax.graph.inspect._explain import Explanation, explain
from ferrax.graph.inspect._find_nan import NanReport, find_nan
from ferrax.graph.inspect._summary import Summary, summary
from ferrax.graph.inspect._target import target
from ferrax.graph.jit._compile import compile
from ferrax.graph.jit._recompiles import RecompileWarning
from ferrax.graph.onnx._export import export_onnx
from ferrax.graph.rewrites.rewriter import REWRITES, RewriteWarning

__all__ = [
    "REWRITES",
    "Attribution",
    "Explanation",
    "NanReport",
    "RecompileWarning",
    "RewriteWarning",
    "Summary",
    "attribute",
    "compile",
    "explain",
    "export",
    "export_onnx",
    "find_nan",
    "grad",
    "rewrite",
    "state_arrays",
    "summary",
    "target",
    "value_and_grad",
]
