"""Running a traced program in float64, whatever dtypes it was written for.

The jaxpr is reinterpreted, not traced again, so casts inside the function cannot spoil the result
and random numbers stay the same. The checker treats these results as exact, up to the rounding
noise that `_rounding` measures.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxprs_in_params, primitives
from jax.sharding import NamedSharding

from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CALLS, RULES, bind, equations
from ferrax.graph.ir.moving import uncommitted
from ferrax.graph.ir.precision import PRODUCTS, Rounding, fixed_rounding, with_full_precision
from ferrax.rules.kernel_call import KERNEL_CALL
from ferrax.verify.numerics import _devices
from ferrax.verify.numerics._numpy_program import NumpyProgram, without_optimization

# The cap on a while_loop, because the search can reach inputs at which it never ends.
MAX_ITERATIONS = 10_000
FLOAT64_EPSILON = 2.0**-52
# On fewer elements than this, a run takes a small fraction of the time of a compilation.
_SMALL = 10_000
# After this many runs, NumPy has taken about as long as a compilation, so the program is compiled.
_NUMPY_RUNS = 1_000


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


EXPONENTIALS = names("exp exp2 expm1 sinh cosh pow")
ARITHMETIC = EXPONENTIALS | names(
    "add add_any sub mul div rem integer_pow square sqrt rsqrt cbrt log log1p logistic sin cos tan "
    "tanh asin acos atan atan2 asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma "
    "bessel_i0e bessel_i1e one_minus_square"
)
# These depend on a float's bit pattern, so their operands are cast back to the traced dtype.
_READS_BITS = names("bitcast_convert_type nextafter")
_OPAQUE = names(
    f"pure_callback io_callback ffi_call pallas_call shard_map custom_partitioning {KERNEL_CALL}"
)
_CALLS_AND_CONTROL_FLOW = frozenset(
    [*CALLS, *RULES, "scan", "while", "cond", "custom_linear_solve"]
)
_JAX_PRIMITIVES = {p for p in vars(primitives).values() if isinstance(p, Primitive)}


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.cache
def _widened(dtype: Any) -> Any:
    if not is_inexact(dtype):
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def is_exact_constant(value: Any) -> bool:
    """Whether a constant is surely what was written, like 0.5 or 6, and not a rounded 0.1.

    That is assumed of a non-finite value, one with at most 4 significant bits, and an integer of
    magnitude below 256.
    """
    value = float(np.real(value))
    return not np.isfinite(value) or (np.frexp(value)[0] * 16) % 1 == 0 or abs(value) in range(256)


def is_opaque(equation: Any) -> bool:
    """Whether an equation cannot be reinterpreted, and so has to run in its own precision."""
    primitive, params = equation.primitive, equation.params
    if primitive.name in _OPAQUE:
        return True
    if primitive in _JAX_PRIMITIVES or primitive.name in _CALLS_AND_CONTROL_FLOW:
        return False
    inputs, outputs = ([v.aval for v in vs] for vs in (equation.invars, equation.outvars))
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in (*inputs, *outputs)):
        return False
    if not all(any(is_inexact(aval.dtype) for aval in avals) for avals in (inputs, outputs)):
        return False
    call = primitive, tuple(inputs), tuple(_widened_params(params).items())
    return not _takes_float64(*call) or (_devices.platform() != "cpu" and _lacks_cpu_code(*call))


@functools.lru_cache(1024)
def _takes_float64(primitive: Any, inputs: Sequence[Any], params: Sequence[Any]) -> bool:
    """Whether a primitive, such as one of cuDNN's or a library's own, gives float64 for float64."""
    wide = [aval.update(dtype=_widened(aval.dtype), weak_type=False) for aval in inputs]
    try:
        with jax.enable_x64(True):
            outputs, _ = primitive.abstract_eval(*wide, **dict(params))
    except Exception:  # it may refuse the dtype with any error
        return False
    return all(aval.dtype == _widened(aval.dtype) for aval in jax.tree.leaves(outputs))


@functools.lru_cache(1024)
def _lacks_cpu_code(primitive: Any, inputs: Sequence[Any], params: Sequence[Any]) -> bool:
    """Whether a primitive has a lowering only for accelerators."""
    call = jax.jit(lambda *args: primitive.bind(*args, **primitive.get_bind_params(dict(params))))
    try:
        call.trace(*inputs).lower(lowering_platforms=("cpu",))
    except Exception as error:  # others say only that it needs its context, such as a named axis
        return isinstance(error, NotImplementedError) and "platform cpu" in str(error)
    return False


def _widened_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _widened(v) if isinstance(v, np.dtype) else v for k, v in params.items()}


def opaque_epsilon(jaxpr: Any) -> float:
    """The epsilon of the coarsest arithmetic that remains in a float64 run of `jaxpr`."""
    kernels = (e for e in equations(jaxpr) if is_opaque(e))
    steps = (step for e in kernels for step in (e, *_inside(with_full_precision(e, overrule=True))))
    return max((2 * each.roundoff for e in steps for each in roundings(e)), default=FLOAT64_EPSILON)


def _inside(equation: Any) -> Iterator[Any]:
    return (step for jaxpr in jaxprs_in_params(equation.params) for step in equations(jaxpr))


def roundings(equation: Any) -> Iterator[Rounding]:
    """The formats that an equation rounds to: its results' dtypes, and any that it asks for."""
    dtypes = (getattr(v.aval, "dtype", bool) for v in equation.outvars)
    yield from map(Rounding.to, filter(is_inexact, dtypes))
    if asked := fixed_rounding(equation):
        yield asked


def bitcast_epsilon(jaxpr: Any) -> float:
    """The epsilon of the coarsest float whose bits `jaxpr` reads."""
    reading = (e for e in equations(jaxpr) if e.primitive.name in _READS_BITS)
    return _largest_epsilon([e.invars[0].aval.dtype for e in reading])


def constant_epsilon(jaxpr: Any) -> float:
    """The epsilon of the coarsest constant that tracing has rounded."""
    scalars = [
        (v.aval.dtype, v.val) for e in equations(jaxpr) for v in e.invars if hasattr(v, "val")
    ]
    return _largest_epsilon(
        [d for d, value in scalars if is_inexact(d) and not is_exact_constant(value)]
    )


def _largest_epsilon(dtypes: Sequence[Any]) -> float:
    return max((float(jnp.finfo(d).eps) for d in dtypes if is_inexact(d)), default=FLOAT64_EPSILON)


class BoundedInterpreter(Interpreter):
    """Runs a program in its own dtypes. A loop that reaches `MAX_ITERATIONS` gives NaN.

    Products that name no precision get the highest. Of the forms for several platforms, it takes
    that of the default device, wherever the program runs.
    """

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        # The jaxpr is not differentiated again, so only the body of a custom rule matters.
        if name in RULES:
            return self.run(equation.params["call_jaxpr"], *args)
        if name in ("debug_callback", "debug_print"):
            return []
        if name == "custom_linear_solve":
            lengths = equation.params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = [*args[start : start + lengths.solve], *args[sum(lengths) :]]
            return self.run(equation.params["jaxprs"].solve, *operands)
        if name == "while":
            return self._loop(equation.params, args)
        if name == "platform_index":  # which a CPU could not compile if it has no branch
            return [np.int32(_devices.branch(equation.params["platforms"]))]
        if platforms := equation.params.get("branches_platforms"):
            return self.run(equation.params["branches"][_devices.branch(platforms)], *args[1:])
        is_entered = name in _CALLS_AND_CONTROL_FLOW
        return super().equation(equation if is_entered else with_full_precision(equation), args)

    def _loop(self, params: Any, args: list[Any]) -> list[Any]:
        test_end = params["cond_nconsts"]
        body_end = test_end + params["body_nconsts"]

        def running(carry: list[Any]) -> Any:  # under vmap, each example has its own flag
            return self.run(params["cond_jaxpr"], *args[:test_end], *carry)[0]

        def where(flags: Any, a: Any, b: Any) -> Any:
            return jnp.where(jnp.expand_dims(flags, range(jnp.ndim(flags), jnp.ndim(b))), a, b)

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            count, carry = state
            new = self.run(params["body_jaxpr"], *args[test_end:body_end], *carry)
            flags = running(carry)
            return count + 1, [where(flags, a, b) for a, b in zip(new, carry, strict=True)]

        _, carry = jax.lax.while_loop(
            lambda state: (state[0] < MAX_ITERATIONS) & jnp.any(running(state[1])),
            step,
            (0, args[body_end:]),
        )
        return [where(running(carry), jnp.nan, x) if is_inexact(x.dtype) else x for x in carry]


class Float64Interpreter(BoundedInterpreter):
    """Runs a program in float64. Products get the highest precision, also inside kernels."""

    def constant(self, value: Any) -> Any:
        return value.astype(_widened(value.dtype)) if is_inexact(value.dtype) else value

    def input_type(self, aval: Any) -> Any:
        return aval.update(dtype=_widened(aval.dtype), weak_type=False)

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in _CALLS_AND_CONTROL_FLOW or name.startswith(("debug_", "platform_index")):
            return super().equation(equation, args)
        if name == "reduce_precision":
            return args
        return self.operation(equation, args)

    def operation(self, equation: Any, args: list[Any]) -> list[Any]:
        """Evaluate an equation that is neither a call nor control flow."""
        params = equation.params
        if is_opaque(equation) or equation.primitive.name in _READS_BITS:
            narrow = [
                jnp.asarray(x).astype(v.aval.dtype) if is_inexact(v.aval.dtype) else x
                for x, v in zip(args, equation.invars, strict=True)
            ]
            return [self.constant(x) for x in bind(with_full_precision(equation, True), narrow)]
        if equation.primitive.name in PRODUCTS:  # an algorithm would narrow float64 operands too
            params = params | {"precision": None}
        return bind(equation, args, **(_widened_params(params) | self.retraced(params)))


def needs_the_device(*jaxprs: Any) -> bool:
    """Whether a run in their own dtypes is of code for the default device in particular.

    That is a kernel, a form for one platform, or a product that names a lower precision or an
    algorithm.
    """
    steps = [equation for jaxpr in jaxprs for equation in equations(jaxpr)]
    return any(map(_is_device_kernel, steps)) or (
        _devices.platform() != "cpu" and any(map(_devices.is_for_one_platform, steps))
    )


class Program:
    """Traced functions of the same arguments, prepared together on first use.

    It takes and returns NumPy arrays, with floats in float64. `runs` pairs each jaxpr with the
    interpreter for it, and a call returns a list of outputs for each.

    A program in its own dtypes is compiled as `jax.jit` would compile it, because XLA's
    optimizations change its rounding. One in float64 needs none of them, and starts in NumPy if
    it is small, unless `compiled`. NumPy and XLA may differ in the last digits.

    One in float64 runs on the CPU, except for its kernels. So does one in its own dtypes, unless it
    `needs_the_device` or is told to run `on_device`.
    """

    def __init__(
        self, *runs: tuple[Any, Interpreter], compiled: bool = False, on_device: bool = False
    ) -> None:
        self._runs = runs
        self._numpy_runs_left = 0 if compiled else _NUMPY_RUNS
        self._float64 = isinstance(runs[0][1], Float64Interpreter)
        self._consts = [list(map(_movable, jaxpr.consts)) for jaxpr, _ in runs]
        self._dtypes = [aval.dtype for aval in runs[0][0].in_avals]
        if self._float64:
            self._dtypes = list(map(_widened, self._dtypes))
        self._users_x64 = jax.enable_x64.value
        self._small = self._float64 and sum(aval.size for aval in runs[0][0].in_avals) < _SMALL
        self._is_moved = _devices.is_host_apart() and (
            self._float64 or not (on_device or needs_the_device(*(jaxpr for jaxpr, _ in runs)))
        )
        self._compiled: Callable[..., Any] | None = None
        self._in_numpy: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> list[list[np.ndarray]]:
        # An equation that is compiled alone may give a NaN that the program then discards.
        with (
            jax.enable_x64(self._float64 or self._users_x64),
            jax.default_matmul_precision("highest"),  # for products that only lowering traces
            jax.debug_nans(False),
            jax.debug_infs(False),
            np.errstate(over="ignore"),
        ):
            cast = [
                np.asarray(x).astype(dtype) if is_inexact(dtype) else _movable(x)
                for x, dtype in zip(args, self._dtypes, strict=True)
            ]
            if self._numpy_runs_left and self._suits_numpy:
                self._numpy_runs_left -= 1
                self._in_numpy = self._in_numpy or self._numpy_function(cast)
                results = self._in_numpy(*cast)
            else:
                self._compiled = self._compiled or self._compiled_function(cast)
                results = self._compiled(*cast)
            return [[np.asarray(x).astype(_widened(x.dtype)) for x in ys] for ys in results]

    def attempt(self, *args: Any) -> tuple[list[list[np.ndarray]], Exception | None]:
        """The results, or else NaN for each and the error of a callback that refused the inputs."""
        try:
            return self(*args), None
        except Exception as error:  # a callback may raise anything
            jaxprs = [jaxpr for jaxpr, _ in self._runs]
            if not any(is_opaque(e) or _calls_back(e) for j in jaxprs for e in equations(j)):
                raise
            return [[np.full(y.shape, np.nan) for y in j.out_avals] for j in jaxprs], error

    def place(self) -> contextlib.AbstractContextManager[None]:
        """A context in which other work goes to the same device."""
        return _devices.on_host() if self._is_moved else contextlib.nullcontext()

    @functools.cached_property
    def _suits_numpy(self) -> bool:
        return self._small and all(_is_plain(jaxpr) for jaxpr, _ in self._runs)

    def _numpy_function(self, args: Sequence[Any]) -> Callable[..., Any]:
        traced, tree = self._traced(args)
        with self.place():
            program = NumpyProgram(_devices.for_the_host(traced) if self._is_moved else traced)

        def run(*args: Any) -> Any:
            with self.place():
                return jax.tree.unflatten(tree, program(*args))

        return run

    def _compiled_function(self, args: Sequence[Any]) -> Callable[..., Any]:
        with self.place():
            options = without_optimization() if self._small else None
        if not self._is_moved:
            return functools.partial(jax.jit(self._run, compiler_options=options), self._consts)
        traced, tree = self._traced(args)
        program = _devices.SplitProgram(traced, _is_device_kernel, self._users_x64, options)
        return lambda *args: jax.tree.unflatten(tree, program(*map(uncommitted, args)))

    def _traced(self, args: Sequence[Any]) -> tuple[Any, Any]:
        run = functools.partial(self._run, self._consts)
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(*args)
        return traced, jax.tree.structure(shapes)

    def _run(self, consts: list[list[Any]], *args: Any) -> list[list[Any]]:
        return [
            interpreter.run(jaxpr, *args, consts=list(map(interpreter.constant, own)))
            for (jaxpr, interpreter), own in zip(self._runs, consts, strict=True)
        ]


def _movable(x: Any) -> Any:
    """An array that does not pull a program to its device. A mesh is part of a type, and stays."""
    return x if isinstance(getattr(x, "sharding", None), NamedSharding) else uncommitted(x)


def _is_device_kernel(equation: Any) -> bool:
    is_callback = equation.primitive.name in ("pure_callback", "io_callback")
    return (is_opaque(equation) and not is_callback) or _devices.draws_own_bits(equation)


def _calls_back(equation: Any) -> bool:
    """A library's primitive, such as that of a linear solver, may have a callback in its body."""
    return equation.primitive not in _JAX_PRIMITIVES


def _is_plain(jaxpr: Any) -> bool:
    """Whether it is pure, has no kernel, and holds only small real arrays that are on no mesh."""
    steps = list(equations(jaxpr))
    avals = {v.aval for equation in steps for v in (*equation.invars, *equation.outvars)}
    has_kernel = any(is_opaque(e) or _devices.draws_own_bits(e) for e in steps)
    return not (jaxpr.effects or has_kernel) and all(
        isinstance(aval, jax.core.ShapedArray)
        and aval.size < _SMALL
        and aval.sharding.mesh.empty
        and not jnp.issubdtype(aval.dtype, jnp.complexfloating)
        for aval in avals
    )
