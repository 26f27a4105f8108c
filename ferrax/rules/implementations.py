"""Other implementations of an op than its declared one, and the choice among them."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ferrax._util.text import hiding_paths
from ferrax.rules.selection import PORTABLE, current, declared_names
from ferrax.rules.signatures import supply

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# How the reasons for a fallback start that are faults, and not limits of the kernel.
FAILED_SELF_TEST, REFUSED_BY_JAX = "it failed its self-test", "JAX says"


@dataclasses.dataclass(frozen=True, eq=False)
class Implementation:
    """A forward and a backward pass of an op for one platform, for `ferrax.rule`.

    An op uses the first of its implementations that suits the device and the call. Otherwise it
    uses the rule that it was declared with, which is named `"portable"`.

    Attributes:
        name: How `ferrax.implementation` selects it and `ferrax.explain` shows it.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`.
        forward: As in the long form of `ferrax.rule`. It may save other values than the op does.
        backward: As in the long form of `ferrax.rule`.
        why_unsupported: Returns why it cannot run a call, or `None` if it can. It takes by name
            any of the op's arguments, the arrays with only their shapes and dtypes, and `device`.
        why_slower: The same for calls that it can run, but not faster. Selecting the
            implementation by name overrides this.
        plain_jax: Both passes are ordinary JAX code, which can be differentiated and lowered for
            any platform. Leave it `False` for a Pallas, FFI or library kernel. Higher derivatives
            and exports then use the portable rule, for which the op also saves its arguments.
        samples: Calls that it supports, for `ferrax check`, in the form of those of `ferrax.rule`.
        self_test: Unless it is `plain_jax`, it is compared with the portable rule at its first use
            on a device, for each set of dtypes and options. If it raises or differs, the op gives a
            `KernelWarning` and falls back. The input is the first of its samples, or of the op's,
            that it supports with the call's dtypes, options and optional arrays. Failing that, it
            is random arrays of the call's shapes, and then a sample as it was declared. To
            choose the input, give a function that takes the op's arguments as `why_unsupported`
            does and returns a sample, in which a `jax.ShapeDtypeStruct` also sets a dtype. Each
            distinct sample is then tested once. `False` leaves the test out, as an approximate
            kernel needs.
    """

    name: str
    _: dataclasses.KW_ONLY
    platform: str
    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., Mapping[str, Any]]
    why_unsupported: Callable[..., str | None] = lambda: None
    why_slower: Callable[..., str | None] = lambda: None
    plain_jax: bool = False
    samples: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), compare=False)
    self_test: bool | Callable[..., Mapping[str, Any]] = True

    def __post_init__(self) -> None:
        if self.name == PORTABLE or not re.fullmatch(r"[\w.-]+", self.name):
            raise ValueError(
                f"An implementation cannot be named {self.name!r}. Use letters, digits, '_', '.' "
                f"and '-', and leave {PORTABLE!r} to the op's own rule."
            )
        if self.platform not in PLATFORMS:
            raise ValueError(
                f"platform must be one of {', '.join(PLATFORMS)}, not {self.platform!r}."
            )
        for field in ("forward", "backward", "why_unsupported", "why_slower"):
            if not callable(value := getattr(self, field)):
                raise TypeError(f"{field}= of {self.name!r} must be a function, not {value!r}.")
        declared_names.add(self.name)


def for_a_scope(text: str) -> str:
    """Text without the characters that delimit named scopes, or what they hold in brackets."""
    return re.sub(r"[^\w ,.:;'=<>+-]", " ", text)


class Choice(NamedTuple):
    """The name of the implementation that a call got, and why it got no earlier one."""

    name: str
    reason: str = ""

    def scope(self) -> str:
        """The choice as a named scope, which travels with a cached trace and shows in profiles."""
        return f"implementation={self.name}[{for_a_scope(hiding_paths(self.reason))}]"

    @classmethod
    def in_scope(cls, scope: str) -> "Choice | None":
        found = re.search(r"implementation=([\w.-]+)\[(.*?)\]", scope)
        return cls(*found.groups()) if found else None


def choose(
    candidates: Sequence[Implementation],
    arguments: Mapping[str, Any],
    why_unproven: Callable[[Implementation], str | None] = lambda _: None,
) -> tuple[Implementation | None, Choice]:
    """The implementation for a call, or `None` for the portable one.

    `why_unproven` is asked last, and only about an implementation that would otherwise be chosen.
    """
    wanted, device = current.value.name, current.value.device
    if wanted == PORTABLE:
        return None, Choice(PORTABLE, "selected by name")
    reasons: list[str] = []
    for candidate in candidates:
        if wanted not in (None, candidate.name):
            continue
        if candidate.platform != device.platform:
            if wanted:
                reasons.append(f"{wanted}: it is for {candidate.platform}, not {device.platform}")
            continue
        tests = [candidate.why_unsupported] + [candidate.why_slower] * (wanted is None)
        answers = (supply(test, {"device": device, **arguments}) for test in tests)
        reason = next((answer for answer in answers if answer is not None), None)
        if reason is None and (reason := why_unproven(candidate)) is None:
            return candidate, Choice(candidate.name, "; ".join(reasons))
        if not isinstance(reason, str):
            raise TypeError(
                f"why_unsupported= and why_slower= of {candidate.name!r} must return a reason "
                f"in words, or None to accept the call, not {reason!r}."
            )
        reasons.append(f"{candidate.name}: {reason}")
    return None, Choice(PORTABLE, "; ".join(reasons))
