"""Comparing a kernel with the portable rule on the real device, before an op first uses it."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device

from ferrax._util.host import cpu_device
from ferrax._util.internals import evaluates_while_tracing, leaving_traces, outside_traces
from ferrax.rules._call import Call
from ferrax.rules.arrays import is_float, widen
from ferrax.rules.contexts import inside_a_rule, needs_the_body
from ferrax.rules.declaration import Rule
from ferrax.rules.implementations import FAILED_SELF_TEST, Implementation, choose
from ferrax.rules.samples import drawn
from ferrax.rules.selection import PORTABLE, Selection, current
from ferrax.rules.signatures import supply

# Runs the op on its operands and its options.
Apply = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]
Results = Mapping[str, np.ndarray]

_MOST_ELEMENTS = 2**22  # of a call that is tested at its own shapes
# A float32 kernel may use the device's default products: TF32 on a GPU, and bfloat16 on a TPU.
# On a CPU half of float32's digits are left for long and cancelling sums.
_LEAST_TOLERANCE = {"cpu": 2.0**-12, "cuda": 2.0**-10, "rocm": 2.0**-10, "tpu": 2.0**-7}

_faults: dict[tuple[Hashable, ...], str | None] = {}
_warned: set[Implementation] = set()


class KernelWarning(RuntimeWarning):
    """A kernel failed its self-test on this device, so the op uses another implementation."""


class _Test(NamedTuple):
    operands: dict[str, Any]
    options: dict[str, Any]
    cotangents: list[np.ndarray]


def why_it_fails(call: Call, apply: Apply, kernel: Implementation) -> str | None:
    """How a kernel failed its self-test for this kind of call, or `None`. The test runs once."""
    if kernel.plain_jax or not kernel.self_test or not current.value.self_test:
        return None
    if not leaving_traces.holds():
        return f"its self-test cannot run on jax {jax.__version__}"
    device, sample = current.value.device, None
    if callable(kernel.self_test):
        sample = supply(kernel.self_test, call.abstract_arguments())
        kind = _hashable(sample)
    else:
        kind = _hashable({name: x.dtype for name, x in call.types.items()} | dict(call.options))
    key = (kernel, device, call.rule, kind, _settings())
    if key not in _faults:
        with _as_a_program_of_its_own(Selection(current.value.target, kernel.name, None, False)):
            try:
                if test := _test_call(call, kernel, sample):  # if not, a later call may give one
                    _faults[key] = _fault(apply, test, _LEAST_TOLERANCE[kernel.platform])
            except Exception as error:  # compilers and libraries raise errors of every type
                first_line = str(error).strip().partition("\n")[0]
                _faults[key] = f"{type(error).__name__}: {first_line[:300]}"
    if (fault := _faults.get(key)) is None:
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


def failed_self_tests(kernel: Implementation) -> list[str]:
    """Each way in which a kernel has failed on this device so far, as a reason for a fallback."""
    here = (kernel, current.value.device)
    return [f"{FAILED_SELF_TEST}: {x}" for key, x in _faults.items() if x and key[:2] == here]


def _settings() -> Hashable:
    """A kernel may pass under one value of these and fail under another."""
    types = (jax.enable_x64, jax.numpy_dtype_promotion, jax.numpy_rank_promotion)
    return *(x.value for x in (jax.default_matmul_precision, *types)), evaluates_while_tracing()


def _hashable(values: Mapping[str, Any]) -> Hashable:
    def frozen(x: Any) -> Hashable:
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x.dtype
        is_array = isinstance(x, list | np.ndarray | jax.Array)
        return (np.shape(x), np.asarray(x).tobytes()) if is_array else x

    return tuple((name, frozen(x)) for name, x in values.items())


@contextlib.contextmanager
def _as_a_program_of_its_own(selection: Selection) -> Iterator[None]:
    with (
        outside_traces(),
        current(selection),
        inside_a_rule(False),
        needs_the_body(None),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _fault(apply: Apply, test: _Test, least_tolerance: float) -> str | None:
    """Run the kernel on the device and the portable rule in float32, and compare them."""
    got = _both_passes(apply, test, lambda x: x)
    with current(Selection(name=PORTABLE)):
        # The CPU compiles quickly, and shares no fault with the device.
        host = jax.default_device(cpu_device() or get_default_device())
        with host, jax.default_matmul_precision("highest"):
            want = _both_passes(apply, test, widen)
        if difference(got, want, least_tolerance) is None:
            return None
        # The input may be ill-conditioned. The portable rule shows that, if it runs as the kernel
        # did. The last bit of a float32 is changed, so that it rounds otherwise than `want`.
        peer = _both_passes(apply, test, lambda x: x * (1 + 2.0**-23))
    return difference(got, want, least_tolerance, peer)


def _test_call(call: Call, kernel: Implementation, given: Mapping[str, Any] | None) -> _Test | None:
    """A call that the kernel supports, or `None` if none is known."""
    rule, rng = call.rule, np.random.default_rng(0)
    for sample in _samples(call, kernel) if given is None else [given]:
        arguments = drawn(rule, sample, rng)
        if given is None:
            arguments |= {
                name: x.astype(
                    call.types[name].dtype if name in call.differentiable else call.dtype
                )
                for name, x in arguments.items()
                if name in call.promoted and x is not None
            }
        operands, options = _separated(rule, arguments)
        small = Call(rule, operands, options, call.value)
        try:
            if rule.validate:
                supply(rule.validate, operands | options)
            outputs = jax.eval_shape(small.body, *operands.values())
        except Exception:  # the options do not suit the shapes, or name an axis of the caller's
            if given is None:
                continue
            raise
        chosen, choice = choose([kernel], small.abstract_arguments())
        if chosen:
            ys = filter(is_float, jax.tree.leaves(outputs))
            return _Test(operands, options, [rng.normal(size=y.shape).astype(y.dtype) for y in ys])
        if given is not None:
            raise NotImplementedError(f"the test's own call is refused by {choice.reason}")
    return None


def _samples(call: Call, kernel: Implementation) -> Iterator[Mapping[str, Any]]:
    """The declared samples and the call itself with random arrays, the most like the call first."""
    declared = [*kernel.samples, *call.rule.samples]
    shapes = {name: x.shape for name, x in call.types.items()}

    def other_options(sample: Mapping[str, Any]) -> int:
        parameters = call.rule.signature.parameters
        return sum(
            repr(sample.get(name, parameters[name].default)) != repr(x)
            for name, x in call.options.items()
        )

    for sample in sorted(declared, key=other_options):
        if all(sample.get(name) is not None for name in shapes):
            yield {**sample, **call.options}  # which hold `None` for an array that is left out
    sizes = list(map(math.prod, shapes.values()))
    is_small = all(isinstance(n, int) and n for n in sizes) and sum(sizes) <= _MOST_ELEMENTS
    if is_small and len(call.promoted) == len(shapes):  # the range of an index is unknown
        yield shapes | dict(call.options)
    yield from declared


def _separated(rule: Rule, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    bound = rule.signature.bind(**given)
    bound.apply_defaults()
    operands = {n: x for n, x in bound.arguments.items() if n in rule.operands and x is not None}
    return operands, {n: x for n, x in bound.arguments.items() if n not in operands}


def _both_passes(apply: Apply, test: _Test, change: Callable[[Any], Any]) -> Results:
    """The op's outputs and its gradients, under the names that a message gives them."""

    def run(operands: dict[str, Any], cotangents: list[Any]) -> dict[str, Any]:
        def outputs(floats: dict[str, Any]) -> tuple[list[Any], list[Any]]:
            ys = jax.tree.leaves(apply(operands | floats, test.options))
            return list(filter(is_float, ys)), ys

        floats = {name: change(x) for name, x in operands.items() if is_float(x)}
        moved, pullback, ys = jax.vjp(outputs, floats, has_aux=True)
        (grads,) = pullback([g.astype(y.dtype) for g, y in zip(cotangents, moved, strict=True)])
        found = {
            "its output" if len(ys) == 1 else f"its output {i}": y
            for i, y in enumerate(ys)
            if not jnp.issubdtype(y.dtype, jax.dtypes.prng_key)
        }
        return found | {f"its gradient of {name}": grad for name, grad in grads.items()}

    return jax.device_get(jax.jit(run)(test.operands, test.cotangents))


def difference(
    got: Results, want: Results, least_tolerance: float, peer: Results | None = None
) -> str | None:
    """The first of some named results that differs by more than rounding, in words.

    A rounding to a dtype has a root-mean-square error below `eps / sqrt(12)`, so the tolerance of
    `eps` covers twelve independent ones. One element may be off by four times that, of the largest.
    Where `peer`, a right result, takes over half of that, four times its excess is allowed too.
    """
    epsilons = (float(jnp.finfo(x.dtype).eps) for x in got.values() if is_float(x))
    tolerance = max([least_tolerance, *epsilons])
    for name in sorted(got, reverse=True):  # a wrong output explains its gradients
        ours, theirs, exact = (np.asarray(x[name], np.float64) for x in (got, peer or want, want))
        if is_float(got[name]):
            is_known = np.abs(exact) <= float(jnp.finfo(got[name].dtype).max)
            is_known &= np.isfinite(theirs)
            error, noise = (x[is_known] - exact[is_known] for x in (ours, theirs))
            exact, limits = exact[is_known], {2.0: tolerance, math.inf: 4 * tolerance}
        else:  # rounding may turn a few near ties, so the share of other integers counts
            error, noise = ours != exact, theirs != exact
            exact, limits = np.ones_like(exact), {1.0: tolerance}
        if not np.isfinite(error).all():
            return f"{name} is not finite"
        for order, limit in limits.items():
            off, usual, size = (
                np.linalg.norm(np.append(x, 0), order) for x in (error, noise, exact)
            )
            if off > (allowed := limit * size + 4 * max(usual - limit * size / 2, 0)):
                share, limit = (off / size, allowed / size) if size else (math.inf, limit)
                return f"{name} is off by {share:.2g}, and rounding explains {limit:.2g}"
    return None
