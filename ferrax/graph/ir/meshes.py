"""Tracing as in the body of a `shard_map`. Types that vary over mesh axes exist only there."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import AxisType

T = TypeVar("T")


def inside(equation: JaxprEqn, fn: Callable[[], T]) -> T:
    """Call `fn` as if in the body of this `shard_map` equation."""
    params = equation.params
    axes = params.get("newly_manual_axes") or params["manual_axes"]
    with equation.ctx.manager:
        return _mapped(fn, params["mesh"], axes, params["check_vma"])


def beside(equation: JaxprEqn, fn: Callable[[], T]) -> T:
    """Call `fn` as if next to this equation, which may come from the body of a `shard_map`."""
    types: list[Any] = [v.aval for v in equation.outvars]
    mesh, here = types[0].sharding.mesh, jax.sharding.get_abstract_mesh()
    if not (axes := set(mesh.manual_axes) - set(here.manual_axes)):
        return fn()
    if here.empty:
        here = mesh.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    return _mapped(fn, here, axes, any(each.manual_axis_type.varying for each in types))


def _mapped(fn: Callable[[], T], mesh: Any, axes: Collection[str], check_vma: bool) -> T:
    results = []
    mapped = jax.shard_map(
        lambda: results.append(fn()),
        mesh=mesh,
        in_specs=(),
        out_specs=None,
        axis_names=frozenset(axes),
        check_vma=check_vma,
    )
    jax.make_jaxpr(mapped)()
    return results[0]
