"""The example calls and the surrogate gradient that an op's declaration implies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.jaxprs import equations, scope
from ferrax.rules import Implementation, Op
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import Choice
from ferrax.rules.samples import drawn
from ferrax.rules.selection import PORTABLE
from ferrax.rules.signatures import supply
from ferrax.verify.inputs._call import ExampleCall
from ferrax.verify.numerics._traced import Pullback, TracedFunction

_STRETCHES = (1, 8, 64, 128)
_MOST_ELEMENTS = 1_000_000


def calls(rule: Rule, rng: np.random.Generator, stretch: int = 1) -> list[dict[str, Any]]:
    """The keyword arguments of each example call of a declared op.

    Default calls come first if the op is elementwise or declares no samples. A tuple that is given
    for an operand is a shape, and becomes a random array inside the operand's domain. Each of its
    axes longer than 1 is `stretch` times as long, and samples that grow too large are left out.
    """
    samples = list(rule.samples)
    if rule.elementwise or not samples:
        defaults: list[dict[str, Any]] = [dict.fromkeys(rule.grads, (4, 6))]
        if rule.elementwise and len(rule.grads) > 1:
            # These shapes differ, so that the sums over broadcast axes are tested.
            shapes = [(3, 1, 3), (3, 1), (3,), ()]
            defaults.append({name: shapes[min(i, 3)] for i, name in enumerate(rule.grads)})
        required = {n for n, p in rule.signature.parameters.items() if p.default is p.empty}
        if required <= defaults[0].keys():
            samples = [*defaults, *samples]
        elif not samples:
            missing = ", ".join(sorted(required - defaults[0].keys()))
            raise TypeError(
                f"{rule.name} declares no samples, and there is no default for {missing}. "
                "Add samples= to its declaration, or pass example arguments to check."
            )
    stretched = []
    for sample in samples:
        longer = {
            name: tuple(n * stretch if n > 1 else n for n in given)
            for name, given in sample.items()
            if name in rule.operands and isinstance(given, tuple)
        }
        if stretch == 1 or sum(map(math.prod, longer.values())) <= _MOST_ELEMENTS:
            stretched.append(drawn(rule, {**sample, **longer}, rng))
    return stretched


def supported_calls(
    op: Op[...], implementation: Implementation, rng: np.random.Generator
) -> tuple[list[dict[str, Any]], str]:
    """The example calls that an implementation takes, and if there are none, its reasons.

    Each sample is tried in float32, and if that is refused, in both half precisions. If no sample
    suits it, as with a kernel of a fixed block size, they are tried with longer axes.
    """
    rule, reasons = op.rule, list[str]()
    own = [drawn(rule, sample, rng) for sample in implementation.samples]
    for stretch in _STRETCHES:
        found = []
        for call in [*own, *calls(rule, rng, stretch)]:
            for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
                cast = {
                    name: x.astype(dtype)
                    for name, x in call.items()
                    if name in rule.grads and x is not None and x.dtype == np.float32
                }
                try:
                    choice = choice_for(op, call | cast)
                except (TypeError, ValueError):  # longer axes do not suit the other arguments
                    continue
                if choice.name != implementation.name:
                    reasons.append(choice.reason.partition(": ")[2])
                    continue
                found.append(call | cast)
                if dtype == jnp.float32:
                    break
        if found:
            return found, ""
    # The first sample is the most suitable, so its refusals in the three dtypes say the most.
    return [], "; ".join(dict.fromkeys(reasons[:3]))


def choice_for(op: Op[...], call: Mapping[str, Any]) -> Choice:
    """The implementation that a call gets."""
    bound = op.rule.signature.bind_partial()
    bound.arguments.update(call)
    traced = jax.make_jaxpr(lambda: op(*bound.args, **bound.kwargs))()
    choices = (Choice.in_scope(scope(equation)) for equation in equations(traced))
    return next(filter(None, choices), Choice(PORTABLE))


def surrogate_pullback(rule: Rule, call: ExampleCall, traced: TracedFunction) -> Pullback:
    """The pullback that an op declares with `surrogate`, in place of its true derivative."""
    surrogate = rule.surrogate
    assert surrogate is not None

    def run(xs: Sequence[Any], rest: Sequence[Any], gs: Sequence[Any]) -> list[Any]:
        def objective(*args: Any, **kwargs: Any) -> jax.Array:
            bound = rule.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with jax.numpy_rank_promotion("allow"):
                return jnp.sum(supply(surrogate, {**bound.arguments, "g": gs[0]}))

        grads = jax.grad(lambda xs: call.flat(objective)(xs, rest)[0])(list(xs))
        return [*traced.fn(xs, rest), *grads]

    return run
