"""The list of rewrites, and running a function with some of them applied."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.extend.core import jaxpr_as_fun

from ferrax._util.nodes import is_node, take
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.eager import is_eager, keeping_arrays_concrete
from ferrax.graph.ir.splicing import Proposal, rewritten
from ferrax.graph.rewrites import _fusions, _substitutions
from ferrax.graph.rewrites._patterns import Call
from ferrax.graph.rewrites._recomputation import recompute_activations
from ferrax.rules.contexts import as_calls
from ferrax.rules.selection import current

Rewrites = bool | Collection[str] | Mapping[str, bool]

_PLACEHOLDER = object()

# A rewrite is a function from a node to the call that replaces it. The first match is used, so a
# larger pattern is listed before its parts.
_FINDERS: dict[str, Callable[[Node], Call | None]] = {
    finder.__name__: finder
    for finder in (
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
        _substitutions.gelu,
        _substitutions.swish,
        _substitutions.sigmoid,
        _substitutions.tanh,
        _substitutions.expm1,
        _substitutions.log,
        _substitutions.sqrt,
        _substitutions.div,
        recompute_activations,
    )
}

REWRITES: Mapping[str, str] = types.MappingProxyType(
    {name: finder.__doc__ or "" for name, finder in _FINDERS.items()}
)
"""What each rewrite looks for, by the name that `rewrites=` takes."""


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """A set of rewrites. Calling it with a node gives their proposals for that node."""

    names: tuple[str, ...]
    enters_checkpoints: bool = True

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

    def __call__(self, node: Node) -> Iterator[Proposal]:
        for name in self.names:
            try:
                found = _FINDERS[name](node)
            except Exception:  # an unexpected primitive or type means that there is no match
                continue
            if found:
                nodes = list(dict.fromkeys(found.nodes()))

                def run(*values: Any, found: Call = found, nodes: list[Node] = nodes) -> Any:
                    return found.run(dict(zip(nodes, values, strict=True)))

                yield Proposal(name, run, nodes, found.extra_outputs)

    def apply(self, traced: Any, active: Sequence[bool]) -> Any:
        """A jaxpr, rewritten wherever it depends on its `active` constants and inputs."""
        # Recomputation is a second pass, because it looks for the ops that the first one puts in.
        last = recompute_activations.__name__
        traced = rewritten(traced, active, Rewriter(tuple(n for n in self.names if n != last)))
        if last not in self.names or current.value.device.platform != "cuda":
            return traced
        # A checkpoint already recomputes its activations, so this would compute them a third time.
        return rewritten(traced, active, Rewriter((last,), enters_checkpoints=False))

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any], differentiated: Sequence[Any]
    ) -> Any:
        """`fn(*args)`, rewritten wherever it depends on the arrays in `differentiated`.

        Only arrays that are already tracers become abstract. Other arguments keep their values.
        """
        nodes, with_nodes = take(args, is_node)
        tag, eager = object(), is_eager()
        rebuilders: list[Any] = []

        def pure() -> list[Any]:
            with nnx.merge_context(tag, True) as merger:
                inner = merger.merge(*before)
            with keeping_arrays_concrete() if eager else contextlib.nullcontext():
                result = fn(*(with_nodes(inner) if nodes else args))
            returned, with_returned = take(result, is_node)
            with nnx.split_context(tag) as splitter:
                graphdef, state = splitter.split((inner, returned))
            flat, tree = jax.tree.flatten(state)
            outputs = with_returned([_PLACEHOLDER] * len(returned)), flat
            tracers, with_tracers = take(outputs, lambda x: isinstance(x, jax.core.Tracer))
            rebuilders[:] = graphdef, tree, with_tracers
            return tracers

        with nnx.update_context(tag):
            with nnx.split_context(tag) as splitter:
                before = splitter.split(nodes)
            # Tracing fails if `fn` branches on a value in Python, and `fn` then runs unchanged. If
            # the cause is an error in `fn`, that second call raises it.
            traced = None
            with contextlib.suppress(Exception), as_calls(True):
                traced = jax.make_jaxpr(pure)()
            if traced is None:
                return fn(*args)
            wanted = set(map(id, differentiated))
            active = [id(const) in wanted for const in traced.consts]
            graphdef, tree, with_tracers = rebuilders
            result, flat = with_tracers(jaxpr_as_fun(self.apply(traced, active))())
            with nnx.merge_context(tag, False) as merger:
                _, returned = merger.merge(graphdef, jax.tree.unflatten(tree, flat))
        return take(result, lambda x: x is _PLACEHOLDER)[1](returned)
