"""How an op is declared and becomes a `jax.custom_vjp`, and how its implementation is chosen."""

from ferrax.rules._forward_mode import forward_mode
from ferrax.rules._op import Op
from ferrax.rules._self_test import KernelWarning
from ferrax.rules._self_test import failed_self_tests as failed_self_tests
from ferrax.rules.decorator import registry, rule
from ferrax.rules.implementations import Implementation
from ferrax.rules.selection import Device, implementation

__all__ = [
    "Device",
    "Implementation",
    "KernelWarning",
    "Op",
    "forward_mode",
    "implementation",
    "registry",
    "rule",
]
