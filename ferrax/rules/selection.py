"""Which device ops choose their implementations for, and which implementation a user asked for."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.extend.backend import get_default_device

T = TypeVar("T")

PORTABLE = "portable"


@dataclasses.dataclass(frozen=True)
class Device:
    """What an implementation may know about the device that a call is traced for.

    Attributes:
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`.
        name: The kind of device, such as `"NVIDIA H100 80GB HBM3"`.
        compute_capability: The generation of an NVIDIA GPU, such as `(9, 0)`, and `(0, 0)` for
            any other device.
    """

    platform: str
    name: str = ""
    compute_capability: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The settings that the choice of an implementation depends on.

    Attributes:
        target: The device to choose for. By default it is JAX's default device.
        name: The implementation that was asked for by name.
        platform: Set in a branch that runs on this platform only, which needs no further branch.
        self_test: Whether a kernel must pass its self-test before an op uses it.
    """

    target: Device | None = None
    name: str | None = None
    platform: str | None = None
    self_test: bool = True

    @property
    def device(self) -> Device:
        return self.target or _describe(get_default_device())


# Part of the key of jit's cache, so a trace made with one selection is never used with another.
current = jax.make_user_context(default_value=Selection())


def selecting(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """A context with some fields of the current selection replaced."""
    return current(dataclasses.replace(current.value, **changes))


@contextlib.contextmanager
def without_self_tests() -> Iterator[None]:
    """For whoever examines a kernel, and so needs it to run even if it is wrong."""
    with selecting(self_test=False):
        yield


def targeting(device: Device) -> contextlib.AbstractContextManager[None]:
    """A context in which ops choose for `device`. Only one of its generation can test a kernel."""
    at_hand = Selection().device
    is_here = dataclasses.replace(at_hand, name="") == Device(
        device.platform, "", device.compute_capability
    )
    return selecting(target=device, self_test=is_here)


def _describe(device: Any) -> Device:
    if device.platform != "gpu":
        return Device(device.platform, device.device_kind)
    if "cuda" not in device.client.platform_version:
        return Device("rocm", device.device_kind)
    major, minor = map(int, device.compute_capability.split("."))
    return Device("cuda", device.device_kind, (major, minor))


# Ferrax's own names are listed, as one may be selected before the op that has it is imported.
BUILT_IN_NAMES = frozenset({PORTABLE, "cpu", "cpu_features_first", "cudnn", "gpu", "splash"})
declared_names = set(BUILT_IN_NAMES)


@contextlib.contextmanager
def implementation(name: str) -> Iterator[None]:
    """Within this context, ops use the implementation of this name.

    `"portable"` is plain XLA with no fused kernel and no form tuned for a CPU. It keeps every
    promise of the manual, on every device. An op that has no implementation of another name, or
    whose call that one does not support, also uses the portable one.

    >>> import jax.numpy as jnp, ferrax as fx
    >>> with fx.implementation("portable"):
    ...     print(fx.ops.rms_norm(jnp.array([3.0, -3.0])).round(3))
    [ 1. -1.]

    A compiled function is traced again inside the context, and its other traces stay as they are.
    """
    if name not in declared_names:
        raise ValueError(
            f"No op has an implementation named {name!r}. "
            f"The names are: {', '.join(sorted(declared_names))}."
        )
    with selecting(name=name):
        yield


def on_platform(
    platform: str,
    tuned: Callable[..., T],
    portable: Callable[..., T],
    *args: Any,
    required: bool = False,
) -> T:
    """`tuned(*args)` in a program for this platform, and `portable(*args)` in any other.

    This is for one step inside a pass. Both functions are plain JAX and return the same types.

    A form that is only faster is left out under `implementation("portable")`, and when tracing for
    another device. One that is `required` for a right result on its platform is never left out.
    """
    if required:
        return jax.lax.platform_dependent(*args, **{platform: tuned}, default=portable)
    selection = current.value
    if selection.platform == platform:
        return tuned(*args)
    if selection.name == PORTABLE or selection.device.platform != platform:
        return portable(*args)
    # The trace may yet be lowered for another platform than the expected one.
    return jax.lax.platform_dependent(
        *args,
        **{platform: selecting_for(tuned, platform=platform)},
        default=selecting_for(portable, name=PORTABLE),
    )


on_cpu = functools.partial(on_platform, "cpu")


def selecting_for(fn: Callable[..., T], **changes: Any) -> Callable[..., T]:
    """`fn`, which runs with the present selection and these changes whenever it is called."""
    selection = dataclasses.replace(current.value, **changes)

    def run(*args: Any) -> T:
        with current(selection):
            return fn(*args)

    return run
