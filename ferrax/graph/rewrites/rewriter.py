"""The list of rewrites, and running a function with some of them applied."""

import dataclasses
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import InconclusiveDimensionOperation, JaxprEqn

from ferrax._util.internals import is_sharding_error
from ferrax._util.nodes import is_node, take
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.ir.delaying import delaying
from ferrax.graph.ir.jaxprs import declared_op, jax_function
from ferrax.graph.ir.splicing import Miss, Proposal, Splice, rewritten, spliced
from ferrax.graph.rewrites import (
    _attention,
    _cross_entropy,
    _functions,
    _fusions,
    _masks,
    _norms,
    _softmaxes,
    _substitutions,
)
from ferrax.graph.rewrites._patterns import Call, NearMiss
from ferrax.graph.rewrites._recomputation import recompute_activations, recompute_gates
from ferrax.graph.rewrites._views import is_float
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
    _cross_entropy.linear_into_cross_entropy,
    _fusions.batch_norm_into_pool,
    _fusions.batch_norm_into_relu,
    _fusions.sigmoid_into_bce,
    _fusions.log_of_softmax,
    _fusions.log_of_sigmoid,
    _fusions.log_of_sum_exp,
    _fusions.softplus_kink,
    _cross_entropy.cross_entropy,
    _softmaxes.softmax,
    _softmaxes.log_softmax,
    _softmaxes.logsumexp,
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
_MEMORY_PASS = (recompute_activations, recompute_gates)
_PASSES = (_MAIN_PASS, _MASK_PASS, _MEMORY_PASS)
# A rewrite that gains on one platform only is listed with it, as an op's implementation is. Its
# result is right on any. `on_platform` would hide that result from later passes, inside a branch.
_PLATFORMS: dict[Callable[[Node], Call | None], str] = {
    _substitutions.conv: "cpu",
    _fusions.batch_norm_into_relu: "cuda",
    recompute_activations: "cuda",
}
_LARGE_PATTERNS = (_attention.attention, _cross_entropy.linear_into_cross_entropy)
_FINDERS: dict[str, Callable[[Node], Call | None]] = {
    finder.__name__: finder for finders in _PASSES for finder in finders
}

REWRITES: Mapping[str, str] = types.MappingProxyType(
    {name: finder.__doc__ or "" for name, finder in _FINDERS.items()}
)
"""What each rewrite looks for, by the name that `rewrites=` takes."""


class RewriteWarning(RuntimeWarning):
    """A rewrite raised an error, which is a bug in Ferrax. The code that it met stays as it was."""


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """A set of rewrites. Calling it with a node gives their replacements for that node.

    Attributes:
        notes_misses: Whether to name near misses in the jaxpr, for `explain` to find.
        is_in_a_loop: Whether the nodes are in the body of a `scan`.
    """

    names: tuple[str, ...]
    notes_misses: bool = True
    is_in_a_loop: bool = False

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

    def __call__(self, node: Node) -> Iterator[Splice | Miss]:
        if not all(_has_elements(each) for each in (node, *node.args)):
            return
        platform = current.value.device.platform
        for name in self.names:
            if _PLATFORMS.get(_FINDERS[name], platform) != platform:
                continue
            if _FINDERS[name] is recompute_gates and not self.is_in_a_loop:
                continue
            # The ops take real numbers of 16 bits or more. A mask only selects.
            if _FINDERS[name] in _MASK_PASS or is_float(node):
                found = _attempt(name, node)
                if isinstance(found, Splice) or (found and self.notes_misses):
                    yield found

    @property
    def needs_a_cotangent(self) -> bool:
        return _FINDERS[self.names[0]] in _MASK_PASS

    def within(self, equation: JaxprEqn) -> "Rewriter | None":
        name = equation.primitive.name
        if _FINDERS[self.names[0]] in _MEMORY_PASS:
            # A checkpoint already recomputes its activations, so this would be a third time.
            inner = dataclasses.replace(self, is_in_a_loop=self.is_in_a_loop or name == "scan")
            return None if name == "remat2" else inner
        # JAX's functions guard their own branches.
        is_guarded = self.needs_a_cotangent and name == "jit" and jax_function(equation)
        return None if is_guarded or declared_op(equation) else self

    def apply(
        self,
        traced: Any,
        active: Sequence[bool],
        arguments: Sequence[bool] = (),
        notes_misses: bool = True,
    ) -> Any:
        """A jaxpr, rewritten wherever it depends on its `active` inputs. `arguments` says which
        inputs the user's function was given."""
        for finders in _PASSES:
            if names := tuple(f.__name__ for f in finders if f.__name__ in self.names):
                traced = rewritten(traced, active, arguments, Rewriter(names, notes_misses))
        return traced

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        differentiated: Sequence[Any],
        or_traced: bool = False,
    ) -> Any:
        """`fn(*args)`, rewritten wherever it depends on the arrays in `differentiated` or, with
        `or_traced`, on any traced array of floats.

        `fn` may change the NNX objects in `args`. They belong to the trace that made them, so it
        gets copies, and its changes are written back.
        """
        nodes, with_nodes = take(args, is_node)
        tag, given = object(), set(map(id, differentiated))

        def is_differentiated(x: Any) -> bool:
            is_chosen = id(x) in given or (or_traced and isinstance(x, jax.core.Tracer))
            return is_chosen and jnp.issubdtype(x.dtype, jnp.inexact)

        with nnx.update_context(tag):
            with nnx.split_context(tag) as splitter:
                before = splitter.split(nodes)
            with as_calls(True), delaying(is_differentiated, self.apply) as real_values:
                with nnx.merge_context(tag, True) as merger:
                    inner = merger.merge(*before)
                returned, with_returned = take(fn(*with_nodes(inner) if nodes else args), is_node)
                with nnx.split_context(tag) as splitter:
                    graphdef, state = splitter.split((inner, returned))
                flat, tree = jax.tree.flatten(state)
                outputs = with_returned([_PLACEHOLDER] * len(returned)), flat
                arrays, with_arrays = take(outputs, lambda x: isinstance(x, jax.Array))
                result, flat = with_arrays(real_values(arrays))
            with nnx.merge_context(tag, False) as merger:
                _, returned = merger.merge(graphdef, jax.tree.unflatten(tree, flat))
        return take(result, lambda x: x is _PLACEHOLDER)[1](returned)


def _has_elements(node: Node) -> bool:
    """The ops give 0 for a mean of nothing, where JAX gives NaN."""
    return isinstance(node.type, jax.core.ShapedArray) and 0 not in node.type.shape


def _attempt(name: str, node: Node) -> Splice | Miss | None:
    """Try one rewrite on one node."""
    try:
        found = _FINDERS[name](node)
        if found is None:
            return None
        nodes, run = found.as_function()
        proposal = Proposal(name, run, nodes, found.extra_outputs, found.keeps_sources)
        splice = spliced(node, proposal) if all(map(_has_elements, nodes)) else None
        if splice is None and _FINDERS[name] in _LARGE_PATTERNS:
            is_split = any(each.is_inlined for each in nodes)
            raise NearMiss(
                "part of it is inside a jit" if is_split else "its sharding would change"
            )
        return splice
    except NearMiss as miss:
        return Miss(name, str(miss)) if miss.args else None
    except InconclusiveDimensionOperation:
        return Miss(name, "it depends on a symbolic size")
    except Exception as error:
        if is_sharding_error(error):
            return Miss(name, "the op does not take these explicit shardings")
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        warnings.warn(
            f"The rewrite {name!r} failed, so that code keeps JAX's own gradient. This is a bug in "
            f"Ferrax. To turn the rewrite off, pass rewrites={{{name!r}: False}}. {cause}",
            RewriteWarning,
            stacklevel=2,
        )
        return Miss(name, f"a bug in Ferrax raised {cause}")
