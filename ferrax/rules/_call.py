"""The passes of one call: dtypes and shapes on the way in, and the formulas on the way back."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules._forward_mode import moving, with_some
from ferrax.rules.arrays import (
    as_cotangent,
    cast,
    is_float,
    is_sharded,
    spread,
    vary_with,
    widen,
)
from ferrax.rules.contexts import in_rewritten_code, inside_a_rule
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import Implementation
from ferrax.rules.signatures import supply
from ferrax.rules.tangents import with_jvp


class Call:
    """The passes of one rule, for one set of argument types and static options."""

    def __init__(
        self,
        rule: Rule,
        arrays: Mapping[str, Array],
        options: Mapping[str, Any],
        apply: Callable[..., Any],
    ) -> None:
        """`apply(arrays)` runs the whole op, for a formula that needs its output again."""
        self.rule = rule
        self._apply = apply
        self._forward, self._backward = rule.forward, rule.backward
        self._name = rule.name  # for errors
        self.options = options
        self.types = {name: jax.typeof(x) for name, x in arrays.items()}
        self.differentiable = [name for name, x in arrays.items() if is_float(x)]
        self.promoted = [n for n in arrays if n in self.differentiable or n not in rule.discrete]

        result_type: Any = jax.dtypes.result_type
        self.dtype, self.weak = result_type(
            *(arrays[name] for name in self.promoted), return_weak_type_flag=True
        )
        self.integral = rule.integers and not self.differentiable
        if not self.differentiable:
            self.dtype = jnp.dtype(jnp.float64 if self.dtype.itemsize == 8 else jnp.float32)
        mixed = any(arrays[name].dtype != self.dtype for name in self.promoted)
        widens = mixed if rule.widen == "if_mixed" else rule.widen
        self.widened = widens and self.dtype.itemsize < 4

        self.rank = max(x.ndim for x in arrays.values())
        self.layout = None  # under explicit sharding, that of an elementwise result
        if rule.elementwise and any(map(is_sharded, self.types.values())):
            ranked = (jax.lax.broadcast_to_rank(x, self.rank) for x in arrays.values())
            self.layout = jax.typeof(functools.reduce(jnp.add, ranked))

    def using(self, implementation: Implementation) -> "Call":
        """The same call with the passes of an implementation."""
        other = copy.copy(self)
        other._forward, other._backward = implementation.forward, implementation.backward
        other._name = f"{self.rule.name} (implementation {implementation.name!r})"
        return other

    def abstract_arguments(self) -> dict[str, Any]:
        """The arguments that the declared functions get, with types in place of the arrays."""
        names = sorted(self.types)
        traced = jax.make_jaxpr(self.prepared)(self.types)
        return {**dict(zip(names, traced.out_avals, strict=True)), **self.options}

    def aligned(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Elementwise operands at one rank, so that ops broadcast under strict rank promotion."""
        arrays = {name: jnp.asarray(x) for name, x in arrays.items()}
        if not self.rule.elementwise:
            return arrays
        if self.layout is not None:
            return {name: spread(x, self.layout) for name, x in arrays.items()}
        return {name: jax.lax.broadcast_to_rank(x, self.rank) for name, x in arrays.items()}

    def prepared(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Operands as the declared functions see them: in the working precision."""
        dtype = jnp.float32 if self.widened else self.dtype
        return {
            name: cast(x, dtype, self.weak) if name in self.promoted else x
            for name, x in self.aligned(arrays).items()
        }

    def value(self, arrays: Mapping[str, Array]) -> Any:
        return supply(self.rule.value or self.rule.body, {**arrays, **self.options})

    def forward(self, *xs: Array) -> tuple[Any, Any]:
        arrays = self.prepared(dict(zip(self.types, xs, strict=True)))
        if self._forward:
            result = supply(self._forward, {"like": self.types, **arrays, **self.options})
            if isinstance(result, Array):  # one of two rows would unpack without an error
                raise TypeError(f"{self._name}: forward= must return (output, saved values).")
            y, saved = result
        else:
            y, saved = self.value(arrays), None
        return self.rounded(y), saved

    def body(self, *xs: Array) -> Any:
        arrays = self.prepared(dict(zip(self.types, xs, strict=True)))
        return self.rounded(self.rule.body(**arrays, **self.options))

    def rounded(self, y: Any) -> Any:
        if not self.widened:
            return y
        return jax.tree.map(lambda x: x.astype(self.dtype) if is_float(x) else x, y)

    def save(self, xs: Sequence[Array], y: Any) -> Any:
        """What the short form's backward pass needs: only what the formulas name."""
        arrays = dict(zip(self.types, xs, strict=True))
        named = {name for arg in self.differentiable for name in self._reads(arg)}
        if self.widened and self._is_output("y") and "y" in named:
            return arrays  # a rounded y has lost its tails, so it is computed again
        return {name: x for name, x in {"y": y, **arrays}.items() if name in named}

    def backward(self, saved: Any, g: Any) -> tuple[Array | None, ...]:
        if self.widened:
            g = jax.tree.map(lambda x: widen(x) if is_float(x) else x, g)
        form = self._long_form if self._backward else self._short_form
        grads = form(saved, g)

        def finish(name: str) -> Array:
            what = f"{self._name}: the gradient of {name}"
            grad = as_cotangent(grads[name], self.types[name], what)
            return vary_with(grad, [self.types[name]])

        return tuple(finish(name) if name in self.differentiable else None for name in self.types)

    def _is_output(self, name: str) -> bool:
        return name == "y" and "y" not in self.rule.signature.parameters

    def _reads(self, operand: str) -> list[str]:
        """The arrays that the formula for an operand names."""
        assert isinstance(self.rule.grads, Mapping)
        names = inspect.signature(self.rule.grads[operand]).parameters
        return [name for name in names if name in self.types or self._is_output(name)]

    def _short_form(self, saved: Mapping[str, Any], g: Any) -> dict[str, Array]:
        assert isinstance(self.rule.grads, Mapping)
        operands = {name: x for name, x in saved.items() if name in self.types}
        arrays = {**saved, **self.prepared(operands)}
        grads = {}
        for name in self.differentiable:
            reads = self._reads(name)
            if "y" in reads and "y" not in arrays:
                arrays["y"] = self._apply(arrays)
            static = {"like": self.types[name], **self.options}
            formula = _positional(self.rule.grads[name], reads, static)
            read = [arrays[key] for key in reads]
            if self.rule.elementwise and read:
                grads[name] = _guarded(formula)(g, *read)
            else:
                grads[name] = formula(g, *read)
        return grads

    def _long_form(self, saved: Any, g: Any) -> Mapping[str, Array]:
        backward = self._backward
        assert backward is not None
        grads = supply(backward, {"g": g, "saved": saved, "like": self.types, **self.options})
        for name in self.differentiable:
            if not isinstance(grads, Mapping) or grads.get(name) is None:
                raise TypeError(
                    f"{self._name}: backward= must return a dict with a gradient for {name!r}."
                )
        return grads


def _positional(
    formula: Callable[..., Array], reads: Sequence[str], static: Mapping[str, Any]
) -> Callable[..., Array]:
    def run(g: Any, *arrays: Array) -> Array:
        return supply(formula, {"g": g, **static, **dict(zip(reads, arrays, strict=True))})

    return run


def _guarded(formula: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise formula that passes NaN on, and gives 0 for 0 times a slope not finite.

    In rewritten code that product is NaN, as in JAX.
    """

    def unmasked(g: Array, *arrays: Array) -> Array:
        # A comparison would swallow a NaN. As a factor of g it survives transposition too.
        bad = functools.reduce(jnp.logical_or, map(jnp.isnan, arrays))
        with inside_a_rule(True):  # JAX may call this later, for a higher derivative
            return jnp.where(bad, g * jnp.where(bad, jnp.nan, 0), formula(g, *arrays))

    if in_rewritten_code.value:
        return unmasked

    def masked(g: Array, *arrays: Array) -> Array:
        grad = unmasked(g, *arrays)
        return jnp.where((g == 0) & jnp.isnan(grad), 0, grad)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        # Masking wherever g is 0 would also erase the second derivative at a minimum.
        dead = (primals[0] == 0) & jnp.isnan(unmasked(*map(jax.lax.stop_gradient, primals)))

        def alive(*args: Array) -> Array:
            return jnp.where(dead, 0, unmasked(*(jnp.where(dead, 1, x) for x in args)))

        given = moving(tangents)
        chosen = {i: primals[i] for i in given}
        return guarded(*primals), jax.jvp(with_some(alive, primals), [chosen], [given])[1]

    guarded = with_jvp(masked, jvp, symbolic_zeros=True)
    return guarded
