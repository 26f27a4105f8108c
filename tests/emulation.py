"""Making a CPU behave as an accelerator does: how it rounds products, and what it refuses."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo
from jax.lax import DotAlgorithmPreset, Precision

from ferrax.rules import Device, selection

# The bits of the mantissa that each precision keeps of a float32 operand.
_ON_BOTH = {DotAlgorithmPreset.BF16_BF16_F32: 7, DotAlgorithmPreset.TF32_TF32_F32: 10}
_BITS = {
    "tf32": {Precision.DEFAULT: 10, Precision.HIGH: 10, **_ON_BOTH},
    "tpu": {Precision.DEFAULT: 7, Precision.HIGH: 15, **_ON_BOTH},
}
ROUNDINGS = tuple(_BITS)


def _rounding_rule(original, bits):
    def rule(context, *operands, precision, **params):
        asked = precision if isinstance(precision, tuple) else [precision or Precision.DEFAULT] * 2
        if all(aval.dtype == np.float32 for aval in context.avals_in) and bits.keys() & set(asked):
            operands = [
                hlo.reduce_precision(x, mlir.i32_attr(8), mlir.i32_attr(bits.get(each, 23)))
                for x, each in zip(operands, asked, strict=True)
            ]
            precision = None
        return original(context, *operands, precision=precision, **params)

    return rule


@contextlib.contextmanager
def _fresh_programs():
    """Compiled programs are dropped on both sides. The cache on disk is keyed by their text."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def default_precision(name):
    """The setting for all threads. `None` is JAX's own, which the other tests do not run under."""
    before = jax.config.values["jax_default_matmul_precision"]
    jax.config.update("jax_default_matmul_precision", name)
    try:
        yield
    finally:
        jax.config.update("jax_default_matmul_precision", before)


@contextlib.contextmanager
def rounding_as(kind):
    """float32 products and convolutions round their operands as on Ampere ("tf32") or a "tpu".

    It holds in all threads and for all CPU devices, and in Pallas's interpret mode too.
    """
    rules = mlir._platform_specific_lowerings["cpu"]
    changed = {}
    for primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
        entry = rules.get(primitive) or mlir._lowerings[primitive]
        changed[primitive] = dataclasses.replace(
            entry, rule=_rounding_rule(entry.rule, _BITS[kind])
        )
    with _fresh_programs(), mock.patch.dict(rules, changed), default_precision(None):
        yield


@dataclasses.dataclass
class Accelerator:
    """A CPU device in an accelerator's place, with the text of each program compiled for it."""

    device: jax.Device
    programs: list[str] = dataclasses.field(default_factory=list)

    @property
    def refused(self):
        return [text for text in self.programs if re.search(r"[<x]f64>", text)]


@contextlib.contextmanager
def accelerator(platform="tpu"):
    """The default device is the second CPU device, ops choose as for `platform`, and a program
    with float64 in it fails there. All CPU devices but the first count as such devices."""
    host, device = jax.devices("cpu")[:2]
    played, compile_program = Accelerator(device), compiler.compile_or_get_cached
    described = Device(platform, "emulated", (9, 0) if platform == "cuda" else (0, 0))
    describe = selection._describe

    def refusing(backend, module, devices, *args, **kwargs):
        if set(devices.flat) != {host}:
            played.programs.append(str(module))
            if played.programs[-1] in played.refused[-1:]:
                raise RuntimeError("UNIMPLEMENTED: this device has no float64")
        return compile_program(backend, module, devices, *args, **kwargs)

    before = jax.config.jax_default_device
    with (
        _fresh_programs(),
        mock.patch.object(compiler, "compile_or_get_cached", refusing),
        mock.patch.object(
            selection, "_describe", lambda d: describe(d) if d == host else described
        ),
    ):
        jax.config.update("jax_default_device", device)
        try:
            yield played
        finally:
            jax.config.update("jax_default_device", before)
