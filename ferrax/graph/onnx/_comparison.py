"""Running a translated model under onnxruntime, and comparing it with the original."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from ferrax._util.host import cpu_device
from ferrax.graph.ir.moving import Moved, uncommitted
from ferrax.graph.ir.precision import with_full_precision

# The bound is this many roundings of the largest output, plus that many times the change that one
# rounding of each weight and input makes. The second term covers an output that cancels.
_ROUNDINGS, _SENSITIVITIES = 256, 32


def compare(
    file: bytes, forward: Callable[..., Any], state: Any, batches: Sequence[list[np.ndarray]]
) -> None:
    """Raise unless the file gives what `forward(state, arrays)` does, for each list of arrays."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised anyway
    try:
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        names = [x.name for x in session.get_inputs()]
        results = [session.run(None, dict(zip(names, arrays, strict=True))) for arrays in batches]
    except Exception as error:  # onnxruntime's errors have no common base
        raise RuntimeError(
            f"onnxruntime cannot run the exported model, so nothing was written: {error}"
        ) from None
    for arrays, outputs in zip(batches, results, strict=True):
        run = _on_the_cpu(jax.make_jaxpr(forward)(state, arrays))
        expected, nearby = run((state, arrays)), run(_nudged((state, arrays)))
        for output, *values in zip(session.get_outputs(), outputs, expected, nearby, strict=True):
            if problem := _difference(*map(np.asarray, values)):
                raise RuntimeError(
                    f"Under onnxruntime, {output.name} {problem}, so nothing was written. If the "
                    "example lies on a jump of the model, such as a tie in an argmax, try another."
                )


def _on_the_cpu(traced: Any) -> Callable[[Any], list[Any]]:
    """The model in plain float32, as the file computes it.

    An accelerator rounds its products, and a TPU's logarithm is off by thousands of roundings.
    """
    compiled = jax.jit(functools.partial(Moved().run, with_full_precision(traced, overrule=True)))

    def run(arguments: Any) -> list[Any]:
        with jax.set_mesh(None), jax.default_device(cpu_device()):
            return compiled(*map(uncommitted, jax.tree.leaves(arguments)))

    return run


def _nudged(tree: Any) -> Any:
    """Each float, moved up or down by one rounding."""
    rng = np.random.default_rng(0)

    def nudge(x: Any) -> Any:
        if not jnp.issubdtype(dtype := jax.typeof(x).dtype, jnp.floating) or dtype.itemsize < 4:
            return x
        signs = 2 * rng.integers(0, 2, np.shape(x), np.int8) - 1
        return np.asarray(x, dtype) * (1 + np.finfo(dtype).eps * signs)

    return jax.tree.map(nudge, tree)


def _difference(got: np.ndarray, want: np.ndarray, nearby: np.ndarray) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {got.shape}, and the model's has {want.shape}"
    if want.dtype.kind != "f":
        return None if np.array_equal(got, want) else "differs from the model's"
    finite = np.isfinite(want)
    if want.size and not finite.any():
        return "cannot be compared, as the model gives no finite number for this example"
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return "lacks a NaN or an infinity that the model gives"
    got, want, nearby = got[finite], want[finite], nearby[finite]
    bound = _ROUNDINGS * np.finfo(want.dtype).eps * np.abs(want).max(initial=0)
    bound += _SENSITIVITIES * np.abs(nearby - want).max(initial=0, where=np.isfinite(nearby))
    error = np.abs(got - want).max(initial=0)
    return None if error <= bound else f"is off by {error:.3g}, where rounding explains {bound:.3g}"
