"""Running a program on the CPU, and only its kernels on the default device.

A TPU has no true float64. Functions are still traced for the default device, so that each op gets
the implementation that it would get there, and only the finished programs are moved.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device
from jax.extend.core import Literal, jaxprs_in_params

from ferrax._util.host import cpu_device
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import bind, equations, opened, scan_layout
from ferrax.graph.ir.moving import Moved, uncommitted
from ferrax.graph.ir.precision import fixed_rounding, names_an_algorithm
from ferrax.rules.selection import Selection

_Function = Callable[..., Sequence[Any]]


def platform() -> str:
    """That of the default device, whatever `ferrax.target` says."""
    return Selection().device.platform


def branch(platforms: Sequence[Any]) -> int:
    """The index of the default device's branch of a `platform_dependent`."""
    for i, named in enumerate(platforms):
        if named is None or platform() in named:
            return i
    raise NotImplementedError(f"platform_dependent has no branch for {platform()}, and no default")


def equations_that_run(jaxpr: Any) -> Iterator[Any]:
    """Every equation, apart from those in the branches for other platforms."""
    for equation in equations(jaxpr, lambda _: False):
        yield equation
        inner = list(jaxprs_in_params(equation.params))
        platforms = equation.params.get("branches_platforms")
        for each in [inner[branch(platforms)]] if platforms else inner:
            yield from equations_that_run(each)


def is_for_one_platform(equation: Any) -> bool:
    """Whether a CPU would compute something else for an equation, or might refuse it."""
    is_choice = equation.primitive.name == "platform_index"
    return is_choice or bool(fixed_rounding(equation)) or names_an_algorithm(equation)


def draws_own_bits(equation: Any) -> bool:
    """Whether it uses XLA's generator, as "rbg" keys do, whose bits depend on the back end."""
    name = equation.primitive.name
    if name in ("random_bits", "random_split", "random_fold_in"):
        return "rbg" in str(equation.invars[0].aval.dtype)
    return bool(name == "rng_bit_generator")


def host() -> Any:
    """The device for float64. Without a CPU back end a GPU will do, as it has true float64."""
    if device := cpu_device():
        return device
    if platform() in ("cuda", "rocm"):
        return get_default_device()
    raise RuntimeError(
        f"The check computes in float64, which a {platform()} lacks, and JAX_PLATFORMS leaves out "
        f"the CPU. Set JAX_PLATFORMS={platform()},cpu before JAX starts."
    )


def is_host_apart() -> bool:
    return bool(host() != get_default_device())


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """New arrays and programs go to the host."""
    mesh = jax.set_mesh(None) if is_host_apart() else contextlib.nullcontext()
    with mesh, jax.default_device(host()):
        yield


def for_the_host(jaxpr: Any) -> Any:
    """A jaxpr without kernels, traced again so that it runs on the host."""
    interpreter = Moved()
    with on_host():
        run = jax.make_jaxpr(lambda *args: interpreter.run(jaxpr, *args))
        return run(*map(interpreter.input_type, jaxpr.in_avals))


class SplitProgram:
    """A jaxpr whose kernels run on the default device, and all between them on the host.

    A loop or a branch that holds a kernel runs in Python. A callback could keep the program in one
    piece, but JAX may deadlock if a callback starts another computation.

    Args:
        is_kernel: Whether an equation needs the device.
        x64: The user's setting, for the kernels. Under another, their indices would change dtype.
        options: Those of the host's compiler.
    """

    def __init__(
        self, jaxpr: Any, is_kernel: Callable[[Any], bool], x64: bool, options: Any
    ) -> None:
        self._jaxpr, self._is_kernel, self._x64 = opened(jaxpr), is_kernel, x64
        self._options = options
        self._consts = list(map(uncommitted, getattr(jaxpr, "consts", ())))
        steps = list(equations(jaxpr, lambda _: False))
        last_use = {id(v): i for i, step in enumerate(steps) for v in step.invars}
        last_use |= {id(v): len(steps) for v in self._jaxpr.outvars}
        self._stages: list[tuple[_Function, Sequence[Any], Sequence[Any]]] = []
        end = 0
        for holds_kernel, run in itertools.groupby(steps, self._holds_kernel):
            group = list(run)
            end += len(group)
            if holds_kernel:
                self._stages += [(self._around_kernel(e), e.invars, e.outvars) for e in group]
                continue
            made = dict.fromkeys(v for step in group for v in step.outvars)
            read = (v for step in group for v in step.invars if not isinstance(v, Literal))
            inputs = list(dict.fromkeys(v for v in read if v not in made))
            outputs = [v for v in made if last_use.get(id(v), -1) >= end]
            self._stages.append((_host_stage(group, inputs, outputs, options), inputs, outputs))

    def __call__(self, *args: Any) -> list[Any]:
        variables = [*self._jaxpr.constvars, *self._jaxpr.invars]
        values = dict(zip(variables, [*self._consts, *args], strict=True))
        for function, inputs, outputs in self._stages:
            values.update(zip(outputs, function(*_read(inputs, values)), strict=True))
        return _read(self._jaxpr.outvars, values)

    def _holds_kernel(self, equation: Any) -> bool:
        inner = (e for jaxpr in jaxprs_in_params(equation.params) for e in equations(jaxpr))
        return self._is_kernel(equation) or any(map(self._is_kernel, inner))

    def _around_kernel(self, equation: Any) -> _Function:
        def split(jaxpr: Any) -> SplitProgram:
            return SplitProgram(jaxpr, self._is_kernel, self._x64, self._options)

        name, params = equation.primitive.name, equation.params
        if name == "cond":
            branches = list(map(split, params["branches"]))
            return lambda index, *args: branches[int(index)](*args)
        if name == "while":
            return _while(equation, split(params["cond_jaxpr"]), split(params["body_jaxpr"]))
        if name == "scan" and params["length"]:
            return _scan(equation, split(params["jaxpr"]))
        return _device_stage(equation, self._x64)


def _read(variables: Sequence[Any], values: dict[Any, Any]) -> list[Any]:
    return [Interpreter().literal(v) if isinstance(v, Literal) else values[v] for v in variables]


def _fetched(x: Any) -> Any:
    return np.asarray(x) if isinstance(x.dtype, np.dtype) else uncommitted(x)


def _host_stage(
    steps: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], options: Any
) -> _Function:
    @functools.partial(jax.jit, compiler_options=options)
    def compiled(*args: Any) -> list[Any]:
        values = dict(zip(inputs, args, strict=True))
        for step in steps:
            results = Moved().equation(step, _read(step.invars, values))
            values.update(zip(step.outvars, results, strict=True))
        return _read(outputs, values)

    def run(*args: Any) -> Sequence[Any]:
        with on_host():
            return list(map(_fetched, compiled(*args)))

    return run


def _device_stage(equation: Any, x64: bool) -> _Function:
    def typed(x: Any, like: Any) -> Any:
        is_explicit = isinstance(like, jax.core.ShapedArray) and like.sharding.mesh.explicit_axes
        return jax.sharding.reshard(x, like.sharding.spec) if is_explicit else x

    @jax.jit
    def compiled(*args: Any) -> list[Any]:
        return bind(equation, list(map(typed, args, (v.aval for v in equation.invars))))

    def run(*args: Any) -> Sequence[Any]:
        with jax.enable_x64(x64):
            return list(map(_fetched, compiled(*args)))

    return run


def _while(equation: Any, test: _Function, body: _Function) -> _Function:
    """The checker's own loops have one flag, also under `vmap`."""
    start = equation.params["cond_nconsts"]
    end = start + equation.params["body_nconsts"]

    def run(*args: Any) -> Sequence[Any]:
        carry: Sequence[Any] = args[end:]
        while test(*args[:start], *carry)[0]:
            carry = body(*args[start:end], *carry)
        return carry

    return run


def _scan(equation: Any, body: _Function) -> _Function:
    start, count = scan_layout(equation)
    order = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]

    def run(*args: Any) -> Sequence[Any]:
        carry, scanned = args[start : start + count], args[start + count :]
        rows = {}
        for i in order:
            results = body(*args[:start], *carry, *(x[i] for x in scanned))
            carry, rows[i] = tuple(results[:count]), results[count:]
        columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
        return [*carry, *((jnp if isinstance(c[0], jax.Array) else np).stack(c) for c in columns)]

    return run
