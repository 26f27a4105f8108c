"""Running a program under Ferrax, under JAX, and under JAX in float64."""

import ast
import contextlib
import dataclasses
import functools
import itertools
import re
import types
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from devices import as_on_a_gpu
from flax import linen
from support import quick_jit

import ferrax as fx
from ferrax.graph.ir.jaxprs import equations
from ferrax.graph.rewrites import _cross_entropy, _recomputation
from generated.programs import generate

# Simulated rounding drops this many more bits than the dtype does. A comparison that real rounding
# flips only rarely is then flipped often, so that a few dozen samples show it.
_BITS_COARSER = 2
# JAX's second derivative of a quotient has the fourth power of the divisor, so float64 is no
# reference beyond a quarter of its exponents. Simulated rounding overflows there, which shows it.
_EXPONENT_BITS = 9

_OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
# On jax 0.10.2 these cut the time to compile to a quarter. jax 0.12.1 lacks the first.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


@functools.cache
def _quickest_options():
    quick = quick_jit.keywords["compiler_options"]
    try:
        jax.jit(jnp.negative, compiler_options=_OLDER_EMITTERS)(1.0)
    except jax.errors.JaxRuntimeError:
        return quick
    return quick | _OLDER_EMITTERS


def _jit(fn, optimized):
    return jax.jit(fn, compiler_options=_OPTIMIZED if optimized else _quickest_options())


@contextlib.contextmanager
def _at_any_size():
    """Rewrites that pay only for large arrays apply to small ones too."""
    with (
        mock.patch.object(_recomputation, "_MIN_BYTES", 0),
        mock.patch.object(_cross_entropy, "LARGE_LOGITS", 0),
    ):
        yield


@contextlib.contextmanager
def _settings(wide, cudnn=None):
    with (
        jax.enable_x64(wide),
        jax.numpy_rank_promotion("allow"),
        as_on_a_gpu(cudnn) if cudnn else contextlib.nullcontext(),
        _at_any_size(),
    ):
        yield


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def widened(tree):
    def widen(x):
        x = np.asarray(x)
        return x.astype(complex if np.iscomplexobj(x) else float) if is_inexact(x) else x

    with np.errstate(invalid="ignore"):  # casting a signalling NaN would warn
        return jax.tree.map(widen, tree)


class _Observed(ast.NodeTransformer):
    """Passes each intermediate value through `observe(place, value, first argument of a call)`."""

    def __init__(self):
        self.places = 0

    def visit_FunctionDef(self, node):
        # `observe` may hold a tracer, and a custom rule must not close over one.
        return node if node.name.startswith("rule") else self.generic_visit(node)

    def _observed(self, node):
        node = self.generic_visit(node)
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return node
        self.places += 1
        first = [x for x in getattr(node, "args", [])[:1] if isinstance(x, ast.Name)]
        is_stopped = ast.unparse(node).startswith("lax.stop_gradient(")
        arguments = [ast.Constant(self.places), node, *first * (not is_stopped)]
        return ast.Call(ast.Name("observe", ast.Load()), arguments, [])

    visit_BinOp = visit_Call = visit_Subscript = _observed


class _Traceable(ast.NodeTransformer):
    """Makes an eager program mean the same under `jit`, where it can be run many times quickly."""

    def visit_IfExp(self, node):
        test, *branches = map(ast.unparse, (node.test, node.body, node.orelse))
        test = test.replace("float(", "(")
        return (
            ast.parse("lax.cond({}, lambda: {}, lambda: {})".format(test, *branches)).body[0].value
        )

    def visit_Assign(self, node):
        if isinstance(node.targets[0], ast.Subscript):  # `buffer[:] = 2` becomes `buffer = 2`
            node.targets = [ast.Name(node.targets[0].value.id, ast.Store())]
        return self.generic_visit(node)


def _defined(text, observe=None, make_traceable=False):
    tree, names = ast.parse(text), {"observe": observe}
    if observe:
        tree.body[-1] = _Observed().visit(tree.body[-1])
    if make_traceable:
        tree.body[-1] = _Traceable().visit(tree.body[-1])
    exec(compile(ast.fix_missing_locations(tree), "<generated>", "exec"), names)
    return names["program"]


class Outcome(NamedTuple):
    """What a call returned or raised, and its warnings."""

    result: object
    error: Exception | None
    warnings: set


class Runner:
    """Runs a program's function, in its own dtypes, with one `value_and_grad`."""

    def __init__(self, program, value_and_grad, function):
        self._program, self._function = program, functools.partial(function, value_and_grad)
        self._jitted = _jit(self._function, program.optimized)

    @contextlib.contextmanager
    def _given(self, arguments):
        program = self._program
        with (
            _settings(program.in_float64, program.on_gpu and program.cudnn),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            arguments = widened(arguments) if program.in_float64 else arguments
            yield jax.tree.map(jnp.asarray, arguments), caught

    def __call__(self, arguments):
        result = error = None
        with self._given(arguments) as (arrays, caught):
            try:
                run = self._function if self._program.eager else self._jitted
                result = jax.tree.map(np.asarray, run(*arrays))
            except Exception as raised:
                error = raised
        return Outcome(result, error, {f"{w.category.__name__}: {w.message}" for w in caught})

    def fired(self, arguments):
        """The names of the rewrites that apply, or `None` if the program cannot be traced."""
        with self._given(arguments) as ((p, d), _):
            try:
                if self._program.eager:  # where d is concrete, and a rewrite can read it
                    traced = jax.make_jaxpr(lambda p: self._function(p, d))(p)
                else:
                    traced = self._jitted.trace(p, d).jaxpr
            except Exception:
                return None
        scopes = " ".join(str(e.source_info.name_stack) for e in equations(traced))
        return set(re.findall(r"rewrite\.(\w+)", scopes))


def under_ferrax(program, value_and_grad=fx.value_and_grad, function=None):
    rewrites = {name: False for name in program.turned_off if name in fx.graph.REWRITES}
    if rewrites:
        value_and_grad = functools.partial(value_and_grad, rewrites=rewrites)
    return Runner(program, value_and_grad, function or _defined(program.text(program.in_float64)))


def _without_the_gradient(fn, **options):
    """A `value_and_grad` for the value of a loss that JAX cannot differentiate."""
    if fn.__name__ != "loss":
        return jax.value_and_grad(fn, **options)
    return lambda p, d: (fn(p, d), None)


class _Step(NamedTuple):
    """How many steps ran before a value, the `finfo` of its own dtype, and its argument."""

    time: int
    limits: object
    argument: object


def _tangent_of(x):
    """0, with the derivatives of `x`."""
    finite = jnp.where(jnp.isfinite(x), x, 0)
    return finite - jax.lax.stop_gradient(finite)


def _rounded(x, step, grid):
    """`x` and its derivatives, rounded to a dtype whose numbers are stretched by 1 / `grid`.

    As with real rounding, equal numbers stay equal, 0 stays 0, and the order is kept.
    """
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_rounded(x.real, step, grid), _rounded(x.imag, step, grid))
    # Slopes that cancel exactly in JAX's formulas need not in others, so each has its own error.
    noise = jnp.sin(1e4 * step.time * grid * (1 + np.arange(x.size).reshape(x.shape)))
    x += noise * float(step.limits.eps) * _tangent_of(x)
    # JAX takes the slope of a saturated function from its value, as in 1 - tanh(x)^2.
    if isinstance(step.argument, jax.Array) and jax.typeof(step.argument) == jax.typeof(x):
        x += noise * 2.0 ** (_BITS_COARSER - 52) * _tangent_of(step.argument)
    bits = step.limits.nmant - _BITS_COARSER
    return jax.lax.reduce_precision(x * grid, _EXPONENT_BITS, bits) / grid


def _overflowing(x, step):
    if jnp.iscomplexobj(x):
        return x
    return jnp.where(jnp.abs(x) > float(step.limits.max), jnp.where(x < 0, -jnp.inf, jnp.inf), x)


def smallest_on_a_cpu(limits):
    """A CPU has no subnormal numbers, except of float16, which it computes in float32."""
    return float(limits.smallest_subnormal if limits.dtype == jnp.float16 else limits.tiny)


def _underflowing(x, step):
    return x - jax.lax.stop_gradient(jnp.where(jnp.abs(x) < smallest_on_a_cpu(step.limits), x, 0))


def _without_nan(x, step, number):
    return jnp.where(jnp.isnan(x), number, x)


def _attention(q, k, v, bias=0, mask=True, is_causal=False, local_window_size=None):
    """`jax.nn.dot_product_attention`, whose own softmax is in float32 whatever it is given."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * q.shape[-1] ** -0.5 + bias
    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    if is_causal:
        mask &= behind >= 0
    if local_window_size:
        mask &= (behind <= local_window_size[0]) & (-behind <= local_window_size[1])
    scores = jnp.where(mask, scores, -0.7 * float(jnp.finfo("float32").max))
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v)


def _with_finfo(function, finfo):
    """Flax's attention fills a mask with `finfo.min`, so in float64 it is another function."""
    replaced = types.SimpleNamespace(**vars(jnp) | {"finfo": finfo})
    return mock.patch.object(linen.attention, "jnp", replaced)(function)


# The kinks of maximum(x, 0) + log1p(exp(-abs(x))) cancel, but JAX's slopes at them do not.
_SOFTPLUS = re.compile(r"= ((?:jnp\.maximum|jax\.nn\.relu)\(\w+)(.*jnp\.exp\(-jnp\.abs\()")


class References:
    """What JAX makes of a program. Each variant is compiled when it is first needed.

    Attributes:
        narrow: Runs it in its own dtypes. That must come first, as it notes the dtype of each step.
        step_by_step: The same outside `jit`, where XLA neither merges constants nor reorders.
        wide: Its result in float64.
        rounded: The same, with each step rounded much as in its own dtype. Each `grid` from 0.5 to
            1 gives other errors, and so does each pass through a loop.
        overflowing: The same as `wide`, but a step that is too large for its dtype is infinite.
        underflowing: The same as `wide`, but a step that is too small for its dtype is 0.
        without_nan: The same as `wide`, with a given `number` for each NaN that a step gives.
        corrected: Variants of `wide` without a fault of JAX's that the program may meet. One has
            the true slope of a spelled-out softplus at 0. One has its loops unrolled, as a second
            derivative through a `scan` loses its custom rules before jax 0.12.
    """

    def __init__(self, program):
        self._program, self._limits, text = program, {}, program.text(wide=True)
        function = _defined(program.text(program.in_float64), self._note_dtype)
        self._flax_limits = jnp.finfo(float)
        self.narrow = Runner(program, jax.value_and_grad, _with_finfo(function, self._note_fill))
        eager = dataclasses.replace(program, eager=True)
        self.step_by_step = Runner(eager, jax.value_and_grad, function)
        self.wide = self._in_float64(text)
        self.rounded = self._in_float64(text, _rounded, unrolls=True)
        self.overflowing = self._in_float64(text, _overflowing)
        self.underflowing = self._in_float64(text, _underflowing)
        self.without_nan = self._in_float64(text, _without_nan)
        beside, count = _SOFTPLUS.subn(r"= \1 + 1e-100\g<2>1e-100 + ", text)
        self.corrected = [self._in_float64(beside)] if count else []
        if re.search(r"lax\.(scan|map|fori_loop)", text):
            self.corrected.append(self._in_float64(text, unrolls=True))
        self._values = {
            overflows: self._in_float64(text, change, _without_the_gradient)
            for overflows, change in {False: None, True: _overflowing}.items()
        }

    def loss(self, arguments, overflows):
        """The loss of `wide`, or of `overflowing`."""
        return float(jax.tree.leaves(self._values[overflows](arguments))[0])

    def coarsest_eps(self):
        return max(float(limits.eps) for limits in self._limits.values())

    def _note_dtype(self, place, x, argument=None):
        if isinstance(x, jax.Array) and is_inexact(x):
            seen = jnp.finfo(x.dtype), self._limits.get(place, jnp.finfo(x.dtype))
            self._limits[place] = min(seen, key=lambda limits: limits.nmant)
        return x

    def _note_fill(self, dtype):
        self._flax_limits = min(self._flax_limits, jnp.finfo(dtype), key=lambda x: float(x.max))
        return jnp.finfo(dtype)

    def _narrow_fill(self, dtype):
        return types.SimpleNamespace(min=float(self._flax_limits.min))

    def _in_float64(self, text, change=None, value_and_grad=jax.value_and_grad, unrolls=False):
        def run(arguments, *options):
            times = itertools.count(1)

            def observe(place, x, argument=None):
                if not (change and place in self._limits and isinstance(x, jax.Array)):
                    return x
                return change(x, _Step(next(times), self._limits[place], argument), *options)

            function = _defined(text, observe, self._program.eager)
            with jax.disable_jit(unrolls):
                return _with_finfo(function, self._narrow_fill)(value_and_grad, *arguments)

        # A change after each step leaves no multiply-add to fuse, and takes minutes to optimize.
        compiled = _jit(run, self._program.optimized and not change)

        def call(arguments, *options):
            with (
                _settings(wide=True),
                warnings.catch_warnings(action="ignore"),
                mock.patch.object(jax.nn, "dot_product_attention", _attention),
            ):
                return widened(compiled(widened(arguments), *options))

        return call


def show(function, seed, case):
    """Prints the inputs of a case, and the results of a seed's function, which may be edited."""
    program = dataclasses.replace(generate(seed), optimized=True)
    arguments = program.arguments(case)
    print("p, d =", arguments)
    runners = {
        "JAX": Runner(program, jax.value_and_grad, function),
        "Ferrax": under_ferrax(program, function=function),
    }
    for name, runner in runners.items():
        outcome = runner(arguments)
        print(
            f"\n{name}:",
            repr(outcome.error) if outcome.error else outcome.result,
            *outcome.warnings,
        )
    print("\nRewrites:", runners["Ferrax"].fired(arguments))
