"""Comparing a kernel with the portable rule on the real device, before an op first uses it."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device

from ferrax._util.host import cpu_device
from ferrax.rules._call import Call
from ferrax.rules.arrays import is_float, widen
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import FAILED_SELF_TEST, Implementation, choose
from ferrax.rules.samples import drawn
from ferrax.rules.selection import PORTABLE, Selection, current
from ferrax.rules.signatures import supply

# Runs the op on its operands and its options.
Apply = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]

_MOST_ELEMENTS = 2**22  # of a call that is tested at its own shapes
# A float32 kernel may use the device's default products: TF32 on a GPU, and bfloat16 on a TPU.
# On a CPU half of float32's digits are left for long and cancelling sums.
_LEAST_TOLERANCE = {"cpu": 2.0**-12, "cuda": 2.0**-10, "rocm": 2.0**-10, "tpu": 2.0**-7}

_faults: dict[Hashable, str | None] = {}
_warned: set[Implementation] = set()


class KernelWarning(RuntimeWarning):
    """A kernel failed its self-test on this device, so the op uses another implementation."""


def why_it_fails(call: Call, apply: Apply, kernel: Implementation) -> str | None:
    """How a kernel failed its self-test for this kind of call, or `None`. The test runs once."""
    if kernel.plain_jax or not kernel.self_test or not current.value.self_test:
        return None
    device, sample = current.value.device, None
    if callable(kernel.self_test):
        sample = supply(kernel.self_test, call.abstract_arguments())
        kind = _hashable(sample)
    else:
        kind = _hashable({name: x.dtype for name, x in call.types.items()} | dict(call.options))
    key = (call.rule, kernel, device, jax.default_matmul_precision.value, kind)
    if key not in _faults:
        _faults[key] = _fault(call, apply, kernel, sample)
    if (fault := _faults[key]) is None:
        return None
    if kernel not in _warned:
        _warned.add(kernel)
        warnings.warn(
            f"{call.rule.name} does not use {kernel.name!r} for some calls on {device.name}, as "
            f"{FAILED_SELF_TEST}: {fault}. Results stay right, but may take more time and memory. "
            "`ferrax check` examines a kernel in detail.",
            KernelWarning,
            stacklevel=1,
        )
    return f"{FAILED_SELF_TEST}: {fault}"


def _hashable(values: Mapping[str, Any]) -> Hashable:
    def frozen(x: Any) -> Hashable:
        is_array = isinstance(x, list | np.ndarray | jax.Array)
        return (np.shape(x), np.asarray(x).tobytes()) if is_array else x

    return tuple((name, frozen(x)) for name, x in values.items())


def _fault(
    call: Call, apply: Apply, kernel: Implementation, sample: Mapping[str, Any] | None
) -> str | None:
    """Run the kernel on the device and the portable rule in float32, and compare them."""
    device, x64 = get_default_device(), jax.enable_x64.value
    selected = Selection(current.value.target, kernel.name, self_test=False)
    on_device = _with_settings(device, selected, jax.default_matmul_precision.value, x64)
    # The CPU compiles quickly, and shares no fault with the device.
    exactly = _with_settings(cpu_device() or device, Selection(name=PORTABLE), "highest", x64)
    # A new thread is outside the caller's traces and meshes, so it can run a program.
    with ThreadPoolExecutor(2) as threads:
        try:
            found = threads.submit(on_device, _test_call, call, kernel, sample).result()
            if found is None:
                return None
            operands, options, cotangents = found
            run = functools.partial(_both_passes, apply, options)
            got = threads.submit(on_device, run, lambda x: x, operands, cotangents)
            want = threads.submit(exactly, run, widen, operands, cotangents)
            return difference(got.result(), want.result(), _LEAST_TOLERANCE[kernel.platform])
        except Exception as error:  # compilers and libraries raise errors of every type
            return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _with_settings(
    device: Any, selection: Selection, precision: Any, x64: bool
) -> Callable[..., Any]:
    def run(fn: Callable[..., Any], *args: Any) -> Any:
        with (
            jax.default_device(device),
            current(selection),
            jax.default_matmul_precision(precision),
            jax.enable_x64(x64),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            return fn(*args)

    return run


def _test_call(
    call: Call, kernel: Implementation, given: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any], list[Any]] | None:
    """Operands, options and cotangents that the kernel supports, or `None` if none are known."""
    rule, rng = call.rule, np.random.default_rng(0)
    for sample in _samples(call, kernel) if given is None else [given]:
        operands, options = _separated(rule, drawn(rule, sample, rng))
        small = Call(rule, operands, options, call.value)
        try:
            outputs = jax.eval_shape(small.body, *operands.values())
        except NameError:  # the op sums over a named axis, which exists only in the caller's trace
            continue
        chosen, choice = choose([kernel], small.abstract_arguments())
        if chosen:
            ys = filter(is_float, jax.tree.leaves(outputs))
            return operands, options, [np.asarray(rng.normal(size=y.shape), y.dtype) for y in ys]
        if given is not None:
            raise NotImplementedError(f"the test's own call is refused by {choice.reason}")
    return None


def _samples(call: Call, kernel: Implementation) -> Iterator[Mapping[str, Any]]:
    """The declared samples in the call's dtypes, and then the call itself with random arrays."""
    shapes = {name: x.shape for name, x in call.types.items()}
    size = sum(map(math.prod, shapes.values()))
    is_small = isinstance(size, int) and size <= _MOST_ELEMENTS
    can_be_drawn = len(call.differentiable) == len(shapes)  # the range of an integer is unknown
    own = [shapes | dict(call.options)] * (is_small and can_be_drawn)
    for sample in [*kernel.samples, *call.rule.samples, *own]:
        yield {
            name: jax.ShapeDtypeStruct(x, call.types[name].dtype)
            if name in call.differentiable and isinstance(x, tuple)
            else x
            for name, x in sample.items()
        }


def _separated(rule: Rule, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    bound = rule.signature.bind(**given)
    bound.apply_defaults()
    operands = {n: x for n, x in bound.arguments.items() if n in rule.operands and x is not None}
    return operands, {n: x for n, x in bound.arguments.items() if n not in operands}


def _both_passes(
    apply: Apply,
    options: Mapping[str, Any],
    cast: Callable[[Any], Any],
    operands: Mapping[str, Any],
    cotangents: list[Any],
) -> dict[str, np.ndarray]:
    """The op's float outputs and its gradients, under the names that a message gives them."""

    def run(operands: dict[str, Any], cotangents: list[Any]) -> dict[str, Any]:
        def outputs(floats: dict[str, Any]) -> list[Any]:
            return list(filter(is_float, jax.tree.leaves(apply(operands | floats, options))))

        ys, pullback = jax.vjp(outputs, {n: cast(x) for n, x in operands.items() if is_float(x)})
        (grads,) = pullback([g.astype(y.dtype) for g, y in zip(cotangents, ys, strict=True)])
        names = ["its output"] if len(ys) == 1 else [f"its output {i}" for i in range(len(ys))]
        found = dict(zip(names, ys, strict=True))
        return found | {f"its gradient of {name}": grad for name, grad in grads.items()}

    return jax.device_get(jax.jit(run)(operands, cotangents))


def difference(
    got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray], least_tolerance: float
) -> str | None:
    """The first of some named results that differs by more than rounding, in words.

    A rounding to a dtype has a root-mean-square error below `eps / sqrt(12)`, so the tolerance of
    `eps` covers twelve independent ones. One element may be off by four times that, of the largest.
    """
    tolerance = max(least_tolerance, *(float(jnp.finfo(x.dtype).eps) for x in got.values()))
    for name in sorted(got, reverse=True):  # a wrong output explains its gradients
        ours, exact = np.asarray(got[name], np.float64), np.asarray(want[name], np.float64)
        is_known = np.abs(exact) <= float(jnp.finfo(got[name].dtype).max)
        error, exact = ours[is_known] - exact[is_known], exact[is_known]
        if not np.isfinite(error).all():
            return f"{name} is not finite"
        for order, allowed in ((2, tolerance), (np.inf, 4 * tolerance)):
            off, size = (np.linalg.norm(np.append(x, 0), order) for x in (error, exact))
            if off > allowed * size:
                share = off / size if size else math.inf
                return f"{name} is off by {share:.2g}, and rounding explains {allowed:.2g}"
    return None
