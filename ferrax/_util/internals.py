"""What Ferrax uses of JAX, Flax and optax that they do not publish, with a self-test for each.

A self-test runs once in a process, when its piece is first needed. If it fails, Ferrax says so and
does without the piece. optax is imported late, as the ops do not need it.
"""

import contextlib
import functools
import importlib.util
import inspect
import logging
import math
import os
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Guard:
    """A self-test of what a library does not promise, and what Ferrax loses if it fails."""

    def __init__(self, test: Callable[[], bool], library: str, loss: str) -> None:
        self._test, self._library, self._loss = test, library, loss
        self._passed: bool | None = None
        self._has_warned = False

    def holds(self) -> bool:
        """Whether the test passes, for a caller that has a fallback. The first failure warns."""
        if not (self._passes() or self._has_warned):
            warnings.warn(self._message(), RuntimeWarning, stacklevel=2)
            self._has_warned = True
        return self._passes()

    def require(self) -> None:
        """Raise unless the test passes."""
        if not self._passes():
            raise RuntimeError(self._message())

    def _passes(self) -> bool:
        if self._passed is None:
            # A new thread has none of the caller's traces or meshes. A pool would refuse the job
            # once the main thread has ended.
            thread = threading.Thread(target=self._run)
            thread.start()
            thread.join()
        return bool(self._passed)

    def _run(self) -> None:
        try:
            with jax.transfer_guard("allow"), jax.debug_infs(False):  # they may be set globally
                self._passed = bool(self._test())
        except Exception:
            self._passed = False

    def _message(self) -> str:
        version = importlib.import_module(self._library).__version__
        return (
            f"{self._library} {version} differs from the versions that Ferrax knows, so "
            f"{self._loss}. Upgrade Ferrax, or install an earlier {self._library}."
        )


def guard(library: str, loss: str) -> Callable[[Callable[[], bool]], Guard]:
    """Make a `Guard` of a self-test, which fails by returning `False` or by raising."""
    return lambda test: Guard(test, library, loss)


# JAX: the tracers of vmap


def split_batch(x: Any) -> tuple[Any, int | None]:
    """Within `vmap`, the batch that `x` is an example of, and its batch axis if it has one."""
    batch_tracers.require()
    return _split_batch(x)


def _split_batch(x: Any) -> tuple[Any, int | None]:
    is_mapped = isinstance(x, jax.core.Tracer) and hasattr(x, "batch_dim")
    return (x.val, x.batch_dim) if is_mapped else (x, None)


def is_mapped_numpy_array(x: Any) -> bool:
    """Whether `vmap` maps `x` over a NumPy array. It needs no guard: a miss gives JAX's error."""
    whole = x
    while (outer := _split_batch(whole)[0]) is not whole:
        whole = outer
    return whole is not x and isinstance(whole, np.ndarray)


@guard("jax", "the checker and higher derivatives cannot follow an op through vmap")
def batch_tracers() -> bool:
    found: list[Any] = []

    def record(*xs: Array) -> None:
        found.extend((whole.shape, axis) for whole, axis in map(_split_batch, xs))

    x = jax.ShapeDtypeStruct((2, 3), np.float32)
    jax.eval_shape(jax.vmap(record, (1, None)), x, x)
    return found == [((2, 3), 1), ((2, 3), None)]


# JAX: leaving the present trace


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """A context with none of the caller's traces, named axes or meshes. Ask `leaving_traces` first.

    A new thread would do, but it loses the caller's other settings, and waits for ever for a
    module that the caller is still importing.
    """
    from jax._src import config, core

    axes = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        with core.eval_context(), config._check_vma(False), jax.set_mesh(None):
            yield
    finally:
        core.trace_ctx.set_axis_env(axes)


def evaluates_while_tracing() -> bool:
    """Whether `jax.ensure_compile_time_eval` is on. It needs no guard: a miss costs only speed."""
    return getattr(jax.config, "eager_constant_folding", False)


@guard("jax", "a kernel that needs a self-test is not used")
def leaving_traces() -> bool:
    found: list[Any] = []

    def probe(x: Array) -> Array:
        with outside_traces():
            found.append(np.asarray(jax.jit(jnp.negative)(np.float32(1))))
        return jax.lax.psum(x, "rows")

    jax.eval_shape(jax.vmap(probe, axis_name="rows"), jax.ShapeDtypeStruct((2,), np.float32))
    return found == [-1]


# JAX: what a jaxpr records of its source


def origin(function: Any) -> tuple[str, str]:
    """The name and `file:line` of the function behind a jaxpr or a rule, or "?" and ""."""
    origins.require()
    return _origin(function)


def _origin(function: Any) -> tuple[str, str]:
    recorded = getattr(getattr(function, "debug_info", None), "func_src_info", None)
    name, _, place = (recorded or "?").partition(" at ")
    return name, place


def with_outputs(jaxpr: Any, outputs: Any) -> Any:
    """A jaxpr with other outputs, and so without the names of the old ones."""
    return jaxpr.replace(outvars=outputs, debug_info=jaxpr.debug_info._replace(result_paths=None))


def place_of(fn: Any) -> str | None:
    """The `file:line` of a Python function, in the form that `origin` gives."""
    return f"{inspect.getfile(fn)}:{fn.__code__.co_firstlineno}" if inspect.isfunction(fn) else None


@guard("jax", "Ferrax cannot tell which function or rule a part of a program comes from")
def origins() -> bool:
    def probe(x: Array) -> Array:
        return -x

    jaxpr = jax.make_jaxpr(probe)(0.0).jaxpr
    return _origin(with_outputs(jaxpr, jaxpr.invars)) == ("probe", place_of(probe))


def _file(library: str, *parts: str) -> str:
    spec: Any = importlib.util.find_spec(library)
    return os.path.join(os.path.dirname(spec.origin), *parts)


# The custom rules in these files call no code of the user's, and read no state.
RULE_FILES = (
    *(_file("jax", "_src", name) for name in ("nn", "numpy", "ops", "scipy")),
    _file("jax", "_src", "lax", "other.py"),
    _file("optax", "losses", ""),
)
DEFJVPS_FILE = _file("jax", "_src", "custom_derivatives.py")
# The softmaxes and batch norms in these files stop gradients halfway, and return no such value.
PATTERN_FILES = (
    _file("jax", "_src", "nn", "functions.py"),
    _file("jax", "_src", "ops", "special.py"),
    _file("flax", "nnx", "nn", "normalization.py"),
)
# The `jit` calls within these functions have private names. If one changes, a pattern is missed.
PUBLIC_NAMES = {"_take": "take", "_std": "std", "_nanstd": "nanstd"}
# The frames that call a custom_jvp's rule and a custom_vjp. `verify/inputs` has their self-test.
JVP_RULE_CALLER, VJP_CALLER = "_flatten_jvp", "custom_vjp.__call__"
# Equinox wraps each of its custom rules in a function from this file. If that moves, the checker
# gives the wrapper's name for the rule's.
EQUINOX_WRAPPERS = f"{os.sep}equinox{os.sep}_ad.py"


def users_function(fn: Any) -> Any:
    """The function that `jax.custom_gradient` made `fn` from, or else `fn`."""
    wrapper: Any = getattr(fn, "fun", None) if isinstance(fn, jax.custom_vjp) else None
    if not (place_of(wrapper) or "").startswith(DEFJVPS_FILE):
        return fn
    return inspect.getclosurevars(wrapper).nonlocals.get("fun", fn)


@guard("jax", "ferrax check does not find the rules that jax.custom_gradient made in a module")
def custom_gradients() -> bool:
    def probe(x: Array) -> Any:
        return x, lambda g: g

    return users_function(jax.custom_gradient(probe)) is probe


@contextlib.contextmanager
def quiet_callbacks() -> Iterator[None]:
    """JAX logs a traceback for each error in a callback, and then raises it too.

    This needs no guard, as a miss only leaves those tracebacks in the log.
    """

    def keep(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    logger = logging.getLogger("jax._src.callback")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


@guard("jax", "fx.grad does not rewrite across JAX's own rules, such as that of relu")
def source_files() -> bool:
    relu, softmax, logsumexp, defjvps = (
        inspect.getfile(inspect.unwrap(fn))
        for fn in (jax.nn.relu, jax.nn.softmax, jax.nn.logsumexp, jax.custom_jvp.defjvps)
    )
    has_patterns = {softmax, logsumexp} <= set(PATTERN_FILES)
    return has_patterns and relu.startswith(RULE_FILES) and defjvps == DEFJVPS_FILE


# JAX: the rule of a custom_jvp. The self-test in `graph/ir/delaying.py` covers both functions.


def tangent_jaxpr(rule: Any, arguments: int) -> Any:
    """The jaxpr of the `jvp_jaxpr_fun` of an equation, with a tangent for each argument."""
    return rule.call_wrapped(*[False] * arguments)[0]


def forget_calls(rule: Any) -> None:
    """Make the rule that a trace was handed look as if it had never been traced."""
    for store in filter(None, rule.stores):
        store.reset()


# JAX: classes that it does not export. They need no guard: under another name, a collective counts
# as impure, and a rewrite that meets the error gives a RewriteWarning.


def is_named_axis_effect(effect: Any) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def is_sharding_error(error: Exception) -> bool:
    return type(error).__name__ == "ShardingTypeError"


# JAX: where its persistent compilation cache is stored


def keep_compiled_programs(store: Any, folder: os.PathLike[str]) -> None:
    """Turn on the cache, with an object that has `get(key)` and `put(key, value)` as its store."""
    if cache_store.holds():
        from jax._src import compilation_cache

        own: Any = types.SimpleNamespace(get=store.get, put=store.put, _path=folder)
        compilation_cache.get_file_cache = lambda path: (own, path)
        compilation_cache.set_cache_dir(os.fspath(folder))
        compilation_cache.reset_cache()


@guard("jax", "the command keeps no compiled programs")
def cache_store() -> bool:
    from jax._src import compilation_cache

    is_asked = "get_file_cache" in compilation_cache._initialize_cache.__code__.co_names
    return is_asked and compilation_cache.CacheInterface.__abstractmethods__ == {"get", "put"}


# Flax: writing to a variable that belongs to another trace


def write_unchecked(variable: Any, value: Any) -> None:
    object.__setattr__(variable, "_raw_value", value)


@guard("flax", "within grad or vmap, a compiled function cannot update a module from outside")
def unchecked_writes() -> bool:
    from flax import nnx

    variable = nnx.Variable(1)
    jax.eval_shape(lambda: write_unchecked(variable, 2))
    return variable.get_raw_value() == 2


# optax: the learning rate

# For each of optax's wrappers: its variable for the inner optimizer, and the field for its state.
_WRAPPERS = {
    "masked": ("inner", "inner_state"),
    "apply_if_finite": ("inner", "inner_state"),
    "conditionally_transform": ("inner", "inner_state"),
    "conditionally_mask": ("inner", "inner_state"),
    "flatten": ("inner", None),
    "with_extra_args_support": ("tx", None),
    "sam": ("optimizer", "opt_state"),
}


class _Unknown(Exception):
    """A part of the optimizer has a rate that cannot be read."""


def rate_in_closures(optimizer: Any, before: Any, after: Any) -> Array | None:
    """The rate of the update between two states, or `None` if it cannot be read.

    It is the factor of each `scale` and `scale_by_schedule` in the chain. Of several groups of
    weights, it is the largest.
    """
    with contextlib.suppress(_Unknown):
        if optax_rates.holds() and (factors := _factors(optimizer.update, before, after)):
            return _product(factors)
    return None


def _factors(update: Callable[..., Any], before: Any, after: Any) -> list[Any]:
    """The numbers whose product is the rate. There are none if `update` applies no rate."""
    own, maker = _closure(update), _maker(update)
    if "learning_rate" in getattr(after, "hyperparams", ()):
        return [after.hyperparams["learning_rate"]]
    if maker == "inject_hyperparams":
        inner = own["inner_factory"](**own["other_hps"], **after.hyperparams)
        return _factors(inner.update, before.inner_state, after.inner_state)
    if maker in ("scale", "scale_by_schedule"):
        return [update(jnp.ones(()), before)[0]]
    if maker == "reduce_on_plateau":
        return [after.scale]
    if maker == "scale_by_optimistic_gradient":  # `optimistic_adam` passes its rate as alpha
        if callable(own["alpha"]):
            raise _Unknown
        return [own["alpha"]]
    if maker == "chain":
        return _of_members(own["update_fns"], before, after)
    if maker == "named_chain":
        updates = [member.update for _, member in own["transforms"]]
        names = [name for name, _ in own["transforms"]]
        return _of_members(updates, *([state[n] for n in names] for state in (before, after)))
    if maker == "partition":
        return _largest_of_groups(own["transforms"], before.inner_states, after.inner_states)
    if maker == "MultiSteps":
        inner = update.__self__.inner_opt  # type: ignore[attr-defined]
        return _factors(inner.update, before.inner_opt_state, after.inner_opt_state)
    if maker in _WRAPPERS and (name := _WRAPPERS[maker][0]) in own:
        field = _WRAPPERS[maker][1]
        states = (getattr(state, field) if field else state for state in (before, after))
        return _factors(own[name].update, *states)
    names = [*own, *getattr(after, "_fields", ())]
    hides_a_rate = any("learning_rate" in name or "step_size" in name for name in names)
    if hides_a_rate or any(hasattr(x, "update") and hasattr(x, "init") for x in own.values()):
        raise _Unknown
    return []


def _of_members(updates: Any, before: Any, after: Any) -> list[Any]:
    return [x for member in zip(updates, before, after, strict=True) for x in _factors(*member)]


def _largest_of_groups(groups: Any, before: Any, after: Any) -> list[Any]:
    found = [
        _factors(group.update, before[label].inner_state, after[label].inner_state)
        for label, group in groups.items()
    ]
    rates = [_product(factors) for factors in found if factors]
    return [jnp.max(jnp.stack(rates))] if rates else []


def _product(factors: list[Any]) -> Array:
    return abs(jnp.asarray(math.prod(factors), float))


def _closure(fn: Callable[..., Any]) -> dict[str, Any]:
    cells, found = getattr(fn, "__closure__", None) or (), {}
    for name, cell in zip(fn.__code__.co_freevars if cells else (), cells, strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never assigned
            found[name] = cell.cell_contents
    return found


def _maker(fn: Callable[..., Any]) -> str:
    """The name of the function or class within which `fn` is defined."""
    return getattr(fn, "__qualname__", "").partition(".")[0]


def _wrapped(inner: Any) -> list[Any]:
    """An optimizer by itself, and within optax's wrappers."""
    import optax

    return [
        inner,
        optax.named_chain(("a", inner)),
        optax.partition({"a": inner}, "a"),
        optax.MultiSteps(inner, 2),
        optax.masked(inner, True),
        optax.apply_if_finite(inner, 1),
        optax.conditionally_transform(inner, bool),
        optax.conditionally_mask(inner, bool),
        optax.flatten(inner),
    ]


@guard("optax", "the learning rate can be read only from optax.inject_hyperparams")
def optax_rates() -> bool:
    import optax

    def factors(optimizer: Any) -> list[float]:
        state = optimizer.init(np.zeros(1, np.float32))
        return [abs(float(x)) for x in _factors(optimizer.update, state, state)]

    with_a_quarter = [
        *_wrapped(optax.sgd(0.25)),
        optax.contrib.sam(optax.sgd(0.25), optax.identity(), opaque_mode=True),
        optax.sgd(lambda count: 0.25),
        optax.inject_hyperparams(optax.scale)(0.25),
        optax.scale_by_optimistic_gradient(0.25),
    ]
    has_rates = all(factors(each) == [0.25] for each in with_a_quarter)
    return has_rates and factors(optax.contrib.reduce_on_plateau()) == [1]


# optax: which transformations an optimizer is made of

_NOT_RULES = ("chain", "with_extra_args_support", "init_empty_state")
OWN_RULE, RULE_PLACE = "your ", " in "
_SAM_PARTS = {"optimizer": "SAM's optimizer", "adv_optimizer": "SAM's adv_optimizer"}


def transformations(fn: Callable[..., Any]) -> list[str] | None:
    """The sorted names of the transformations behind an optimizer's `init` or `update`.

    Where an optimizer has several parts, each name has its place: `scale_by_adam in group head`.
    A function that is not optax's is `your NAME`. Checkpoints store these names. `None` means that
    they cannot be read.
    """
    return sorted(set(_factories(fn))) if optax_names.holds() else None


def _factories(x: Any, outer: tuple[int, ...] = (), place: str = "") -> Iterator[str]:
    """The names of the functions that `x` was made by, or that it refers to."""
    import optax

    if id(x) in outer:
        return
    inner: list[tuple[Any, str | None]] = []
    if isinstance(x, tuple | list | dict):
        inner = [(each, None) for each in (x.values() if isinstance(x, dict) else x)]
    elif isinstance(x, functools.partial):
        inner = [(x.func, None)]
    elif isinstance(x, optax.MultiSteps):
        inner = [(x.inner_opt, None)]
    elif inspect.ismethod(x):
        inner = [(x.__self__, None)]
    elif inspect.isfunction(x) and _is_rule(x):
        closure, factory = _closure(x), _maker(x)
        if not str(x.__module__).startswith("optax."):
            yield OWN_RULE + factory + place
        elif factory not in _NOT_RULES:
            yield factory + " with Nesterov momentum" * (closure.get("nesterov") is True) + place
        groups = closure.pop("transforms", {}) if factory == "partition" else {}
        inner = [(each, f"group {label}") for label, each in groups.items()]
        inner += [(v, _SAM_PARTS.get(k) if factory == "sam" else None) for k, v in closure.items()]
    for each, part in inner:
        yield from _factories(each, (*outer, id(x)), (RULE_PLACE + part if part else "") + place)


def _is_rule(fn: Any) -> bool:
    """A schedule is not one. `inject_hyperparams` holds an alias, such as `optax.adam`."""
    name = fn.__name__
    is_named_so = name.startswith(("init", "update")) or name.endswith("_update_fn")
    return bool(is_named_so or str(fn.__module__).endswith(".alias"))


@guard("optax", "a resumed run cannot check that its optimizer is the same")
def optax_names() -> bool:
    import optax

    def names(alias: Any, part: str) -> list[set[str]]:
        optimizers = [*_wrapped(alias(0.5)), optax.inject_hyperparams(alias)(0.5)]
        optimizers.append(optax.contrib.sam(alias(0.5), optax.identity()))
        return [set(_factories(getattr(each, part))) for each in optimizers]

    def differ(other: Any, part: str) -> bool:
        return all(a - b for a, b in zip(names(other, part), names(optax.adam, part), strict=True))

    nesterov = set(_factories(optax.nadam(0.5).update)) - names(optax.adam, "update")[0]
    return differ(optax.adamax, "init") and differ(optax.adamw, "update") and bool(nesterov)


# optax: optimizers of per-example gradients, which share no base class


def needs_each_example(optimizer: Any, state: Any) -> bool:
    """Whether an optimizer, or a part of it, aggregates a gradient for each example."""
    return optax_aggregators.holds() and _has_aggregator(optimizer, state)


def _has_aggregator(*trees: Any) -> bool:
    def is_aggregator(x: Any) -> bool:
        return type(x).__name__.startswith(("DifferentiallyPrivate", "Aggregator", "PerElement"))

    return any(map(is_aggregator, jax.tree.leaves(trees, is_leaf=is_aggregator)))


@guard("optax", "fit cannot refuse an optimizer that needs a gradient for each example")
def optax_aggregators() -> bool:
    import optax

    state = jax.eval_shape(lambda: optax.contrib.dpsgd(0.5, 1.0, 1.0, key=0).init(0.0))
    aggregator = optax.experimental.aggregating.Aggregator(*optax.identity())
    return _has_aggregator(state) and _has_aggregator(aggregator)
