"""How an op is declared and becomes a `jax.custom_vjp`."""

from ferrax.rules._forward_mode import forward_mode
from ferrax.rules._op import Op
from ferrax.rules.decorator import registry, rule

__all__ = ["Op", "forward_mode", "registry", "rule"]
