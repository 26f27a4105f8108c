"""Telling the user of another library's model how to bring it in."""

from typing import Any

from flax import nnx

from ferrax._util.arguments import require_model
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
    require_narrowable(nnx.to_pure_dict(nnx.state(model)), "The model")
