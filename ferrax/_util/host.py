"""The CPU, for work that needs true float32 or float64 whatever the default device is."""

from typing import Any

import jax


def cpu_device() -> Any:
    """The first CPU device, or `None` if `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def allow_the_cpu() -> None:
    """Add the CPU to `JAX_PLATFORMS`, last, so that the default device stays the same.

    It is for commands: it changes a global setting, and only works before JAX first uses a device.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
