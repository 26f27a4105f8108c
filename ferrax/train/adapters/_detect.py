"""Telling the user of another library's model how to bring it in."""

from typing import Any

import jax
from flax import nnx

from ferrax._util.arguments import require_model
from ferrax._util.nodes import dotted
from ferrax.train.loop._narrowing import require_narrowable

_WAYS_IN = {
    "flax.linen": (
        "Linen",
        "model = fx.train.LinenModel(module, module.init(key, x)), and find the trained weights in "
        "model.variables. Unlike nnx.bridge.ToNNX, that switches dropout and updates batch norms",
    ),
    "equinox": (
        "Equinox",
        "model = fx.train.EquinoxModel(module), and find the trained one in model.module",
    ),
}


def require_nnx_model(model: Any) -> None:
    homes = [f"{kind.__module__}." for kind in type(model).__mro__]
    for package, (library, way_in) in _WAYS_IN.items():
        if any(home.startswith(f"{package}.") for home in homes):
            raise TypeError(
                f"{type(model).__name__} is a module of {library}, and this needs one of NNX. "
                f"Wrap it as {way_in}."
            )
    require_model(model)
    arrays = nnx.to_pure_dict(nnx.state(model))
    for path, x in jax.tree.leaves_with_path(arrays):
        if isinstance(x, jax.ShapeDtypeStruct):
            raise TypeError(
                f"The model's {dotted(path)} has a shape but no value, as after nnx.eval_shape. "
                "Build the model for real. Loading weights does not fill its random streams."
            )
    require_narrowable(arrays, "The model")
