"""The list of rewrites, and running a function with some of them applied."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.extend.core import JaxprEqn, find_top_trace, jaxpr_as_fun

from ferrax._util.nodes import is_node, take
from ferrax.graph.ir.closures import has_rule_that_holds_a_tracer
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.eager import can_run_and_record, is_eager, running_and_recording
from ferrax.graph.ir.jaxprs import jax_function
from ferrax.graph.ir.splicing import Miss, Proposal, rewritten
from ferrax.graph.rewrites import _attention, _functions, _fusions, _masks, _norms, _substitutions
from ferrax.graph.rewrites._patterns import Call, NearMiss
from ferrax.graph.rewrites._recomputation import recompute_activations
from ferrax.rules.contexts import as_calls
from ferrax.rules.selection import current

Rewrites = bool | Collection[str] | Mapping[str, bool]

_PLACEHOLDER = object()

# A rewrite is a function from a node to the call that replaces it. Each pass sees the ops that
# those before it put in. Within a pass the first match is used, so a larger pattern is listed
# before its parts.
_MAIN_PASS = (
    _attention.attention,
    _norms.normalization,
    _norms.variance,
    _norms.norm,
    _fusions.linear_into_cross_entropy,
    _fusions.batch_norm_into_pool,
    _fusions.batch_norm_into_relu,
    _fusions.sigmoid_into_bce,
    _fusions.log_of_softmax,
    _fusions.log_of_sigmoid,
    _fusions.log_of_sum_exp,
    _substitutions.cross_entropy,
    _substitutions.softmax,
    _substitutions.log_softmax,
    _substitutions.logsumexp,
    _substitutions.max_pool,
    _substitutions.conv,
    _substitutions.gelu,
    _substitutions.swish,
    _substitutions.sigmoid,
    _substitutions.tanh,
    _substitutions.expm1,
    _substitutions.div,
    _functions.elementwise,
    _functions.prod,
)
_MASK_PASS = (_masks.where, _masks.sqrt, _masks.log)
_PASSES = (_MAIN_PASS, _MASK_PASS, (recompute_activations,))
_LARGE_PATTERNS = (_attention.attention, _fusions.linear_into_cross_entropy)
_FINDERS: dict[str, Callable[[Node], Call | None]] = {
    finder.__name__: finder for finders in _PASSES for finder in finders
}

REWRITES: Mapping[str, str] = types.MappingProxyType(
    {name: finder.__doc__ or "" for name, finder in _FINDERS.items()}
)
"""What each rewrite looks for, by the name that `rewrites=` takes."""


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """A set of rewrites. Calling it with a node gives their proposals for that node."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, rewrites: Rewrites) -> "Rewriter":
        if not isinstance(rewrites, Collection):
            return cls(tuple(_FINDERS) if rewrites else ())
        given = [rewrites] if isinstance(rewrites, str) else rewrites
        if unknown := [name for name in given if name not in _FINDERS]:
            raise ValueError(
                f"There is no rewrite named {unknown[0]!r}. The names are: {', '.join(_FINDERS)}."
            )
        if isinstance(given, Mapping):
            return cls(tuple(name for name in _FINDERS if given.get(name, True)))
        return cls(tuple(name for name in _FINDERS if name in given))

    def __call__(self, node: Node) -> Iterator[Proposal | Miss]:
        for name in self.names:
            try:
                found = _FINDERS[name](node)
            except NearMiss as miss:
                yield Miss(name, str(miss))
                continue
            except Exception:  # an unexpected primitive or type means that there is no match
                continue
            if found:
                nodes = list(dict.fromkeys(found.nodes()))

                def run(*values: Any, found: Call = found, nodes: list[Node] = nodes) -> Any:
                    return found.run(dict(zip(nodes, values, strict=True)))

                yield Proposal(name, run, nodes, found.extra_outputs, found.keeps_sources)
                if _FINDERS[name] in _LARGE_PATTERNS:
                    yield Miss(name, "the op does not take these arguments or their shardings")

    @property
    def needs_a_cotangent(self) -> bool:
        return _FINDERS[self.names[0]] in _MASK_PASS

    def enters(self, equation: JaxprEqn) -> bool:
        if recompute_activations.__name__ in self.names:
            # A checkpoint already recomputes its activations, so this would be a third time.
            return equation.primitive.name != "remat2"
        if self.needs_a_cotangent:  # JAX's functions guard their own branches
            return equation.primitive.name != "jit" or not jax_function(equation)
        return True

    def apply(self, traced: Any, active: Sequence[bool]) -> Any:
        """A jaxpr, rewritten wherever it depends on its `active` constants and inputs."""
        on_cuda = current.value.device.platform == "cuda"
        for finders in _PASSES if on_cuda else _PASSES[:-1]:
            if names := tuple(f.__name__ for f in finders if f.__name__ in self.names):
                traced = rewritten(traced, active, Rewriter(names))
        return traced

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any], differentiated: Sequence[Any]
    ) -> Any:
        """`fn(*args)`, rewritten wherever it depends on the arrays in `differentiated`.

        Only arrays that are already tracers become abstract. Other arguments keep their values.
        """
        nodes, with_nodes = take(args, is_node)
        tag, eager, outer = object(), is_eager(), find_top_trace(())
        if eager and not can_run_and_record():
            return fn(*args)
        rebuilders: list[Any] = []

        def pure() -> list[Any]:
            with nnx.merge_context(tag, True) as merger:
                inner = merger.merge(*before)
            with running_and_recording(outer) if eager else contextlib.nullcontext():
                result = fn(*(with_nodes(inner) if nodes else args))
            returned, with_returned = take(result, is_node)
            with nnx.split_context(tag) as splitter:
                graphdef, state = splitter.split((inner, returned))
            flat, tree = jax.tree.flatten(state)
            outputs = with_returned([_PLACEHOLDER] * len(returned)), flat
            tracers, with_tracers = take(outputs, lambda x: isinstance(x, jax.core.Tracer))
            rebuilders[:] = graphdef, tree, with_tracers, find_top_trace(())
            return tracers

        with nnx.update_context(tag):
            with nnx.split_context(tag) as splitter:
                before = splitter.split(nodes)
            # Tracing fails if `fn` branches on a value in Python, and `fn` then runs unchanged. If
            # the cause is an error in `fn`, that second call raises it.
            traced = None
            with contextlib.suppress(Exception), as_calls(True):
                traced = jax.make_jaxpr(pure)()
            if traced is None or has_rule_that_holds_a_tracer(traced, rebuilders[-1]):
                return fn(*args)
            wanted = set(map(id, differentiated))
            active = [id(const) in wanted for const in traced.consts]
            graphdef, tree, with_tracers, _ = rebuilders
            result, flat = with_tracers(jaxpr_as_fun(self.apply(traced, active))())
            with nnx.merge_context(tag, False) as merger:
                _, returned = merger.merge(graphdef, jax.tree.unflatten(tree, flat))
        return take(result, lambda x: x is _PLACEHOLDER)[1](returned)
