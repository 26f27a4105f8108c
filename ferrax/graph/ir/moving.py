"""Running on a CPU what was traced for another device, or for a mesh of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import new_jaxpr_eqn
from jax.sharding import AbstractMesh, Sharding

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import RULES
from ferrax.kernels.portable.convolution import Geometry, without_cropping

# These only say where their operands should be.
_PLACEMENTS = ("device_put", "sharding_constraint", "reshard", "mesh_cast", "layout_constraint")


def uncommitted(x: Any) -> Any:
    """An array that follows a program to any device."""
    if not (isinstance(x, jax.Array) and x.committed):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data: Any = np.asarray(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return np.asarray(x)


class Moved(Interpreter):
    """Runs a jaxpr without what it says about devices and meshes, and without its custom rules."""

    def constant(self, value: Any) -> Any:
        return uncommitted(value)

    def input_type(self, aval: Any) -> Any:
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in _PLACEMENTS:
            return args
        if name in RULES:
            return self.run(equation.params["call_jaxpr"], *args)
        params: Any = {
            k: None if isinstance(v, Sharding) else v for k, v in equation.params.items()
        }
        if name == "conv_general_dilated" and np.any(np.less(params["padding"], 0)):
            args, params = _padded_first(args[0], args[1], params)
        with equation.ctx.manager, jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            plain = new_jaxpr_eqn(
                equation.invars, equation.outvars, equation.primitive, params, equation.effects
            )
        return super().equation(plain, args)


def _padded_first(x: Any, kernel: Any, params: Any) -> tuple[list[Any], Any]:
    """A convolution's operands and parameters without negative padding, which a CPU miscomputes."""
    spec, padding, dilation = (
        params["dimension_numbers"].lhs_spec,
        params["padding"],
        params["lhs_dilation"],
    )
    order = (spec[0], *spec[2:], spec[1])  # channels last
    sizes = tuple(kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    geometry = Geometry(
        sizes, params["window_strides"], padding, dilation, params["rhs_dilation"], 1, None
    )
    x, geometry = without_cropping(jnp.transpose(x, order), geometry)
    changes = {"padding": geometry.padding, "lhs_dilation": geometry.input_dilation}
    return [jnp.transpose(x, np.argsort(order).tolist()), kernel], params | changes
