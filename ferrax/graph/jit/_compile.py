"""Compiling a function of modules into one XLA program."""

import contextlib
import dataclasses
import functools
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax
from flax import nnx
from jax.extend.core import find_top_trace

from ferrax._util.equinox import for_jit, from_jit, is_equinox
from ferrax._util.nodes import by_name, is_node, is_variable, leaves, positional_names
from ferrax.graph.jit._backends import devices_of, moved, use_persistent_cache
from ferrax.graph.jit._heap import trim_after_compiling
from ferrax.graph.jit._recompiles import Recompiles
from ferrax.graph.jit._snapshot import Snapshot, Snapshots, Structure, snapshots_are_reliable
from ferrax.graph.jit._stages import Calling, Lowered, Traced
from ferrax.graph.jit._variables import assign, copy_shared, if_changed, unshare_variables


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Takes the place of an NNX object in the arguments that `jax.jit` gets."""


_PLACEHOLDER = _Placeholder()


@functools.cache
def _eval_trace() -> Any:
    """The trace that is current outside all transformations."""
    with jax.core.eval_context():
        return find_top_trace(())


class _Restructured(Exception):
    """The function adds, removes or returns parts of its modules, so it needs `nnx.jit`."""


class Compiled:
    """What `compile` returns. Call it as the function, or use `trace`, `lower` or `eval_shape`.

    A call takes one of two paths. The fast one passes the variables' values, as a flat list, to a
    plain `jax.jit`. Calls that it cannot serve go through `nnx.jit`.
    """

    def __init__(
        self, fn: Callable[..., Any], backend: Any, donate: bool, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._devices = None if backend is None else devices_of(backend)
        self._donate = donate
        # A bound module becomes an argument. In a closure, its weights would become constants.
        self._fn, self._owner = unbound(fn)
        self._options = _normalized_options(options, len(self._owner))
        self._recompiles = Recompiles(getattr(fn, "__name__", type(fn).__name__))
        self._snapshots = Snapshots()
        self._flat = self._flat_jit()
        self._nnx_jits: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.RLock()
        # Within `grad` or `vmap` nothing can be donated, as the caller still needs its arrays.
        self._without_donation = Compiled(fn, backend, False, options) if donate else None

    @property
    def recompiles(self) -> list[str]:
        """For each time that the function was traced again, what had changed in its arguments."""
        return list(self._recompiles.reasons)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._without_donation and find_top_trace(()) is not _eval_trace():
            return self._without_donation(*args, **kwargs)
        args, kwargs = for_jit(((*self._owner, *args), kwargs))
        with self._running():
            if self._flat and snapshots_are_reliable.holds():
                with contextlib.suppress(_Restructured):
                    return self._run_flat(self._flat, args, kwargs)
            return self._run_nnx(self._nnx_jit(args, kwargs), args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Traced:
        """Trace without running. The result has the `jaxpr`, and can `lower`."""
        args, kwargs = for_jit(((*self._owner, *args), kwargs))
        with self._running():
            if self._flat and snapshots_are_reliable.holds():
                with contextlib.suppress(_Restructured):
                    _, structure, flat, named = self._flattened(args, kwargs)
                    traced = self._flat.trace(weakref.ref(structure), *flat, **named)
                    run = functools.partial(self._run_executable, structure)
                    return Traced(traced, Calling(run, lambda out: from_jit(out[0])))
            if self._devices:
                args, kwargs = moved((args, kwargs), self._devices)
            jitted = self._nnx_jit(args, kwargs)
            result = from_jit(jitted.eval_shape(*args, **kwargs))
            run = functools.partial(self._run_executable, None)
            return Traced(jitted.trace(*args, **kwargs), Calling(run, lambda _: result))

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Trace and lower without running, to read the text, the costs or the memory needed.

        `.compile()` then gives a function that takes the same modules and updates them.
        """
        with self._running():
            return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result. Nothing is run or changed."""
        return self.trace(*args, **kwargs).out_info

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _running(self) -> Any:
        """The context of a call. A donating one waits for any other, whose results it needs."""
        stack = contextlib.ExitStack()
        if self._donate:
            stack.enter_context(self._lock)
        if self._devices:
            stack.enter_context(jax.default_device(self._devices[0]))
        return stack

    def _run_executable(
        self, expected: Structure | None, executable: Any, args: Any, kwargs: Any
    ) -> Any:
        def run(structure: Any, *flat: Any, **named: Any) -> Any:
            if expected is None or not structure().equals(expected):
                raise TypeError(
                    "The modules differ from those that this program was compiled for, in their "
                    "layers or in a setting such as eval(). Lower and compile it again."
                )
            return executable(*flat, **named)

        args, kwargs = for_jit(((*self._owner, *args), kwargs))
        with self._running():
            if expected is None:
                return self._run_nnx(executable, args, kwargs)
            return self._run_flat(run, args, kwargs)

    def _run_nnx(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._devices:
            args, kwargs = moved((args, kwargs), self._devices)
        if self._donate:
            unshare_variables(leaves((args, kwargs)))
        return from_jit(jitted(*args, **kwargs))

    def _run_flat(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        snapshot, structure, args, kwargs = self._flattened(args, kwargs)
        result, changed = jitted(weakref.ref(structure), *args, **kwargs)
        assign(snapshot.variables, changed)
        return from_jit(result)

    def _flattened(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Snapshot, Structure, tuple[Any, ...], dict[str, Any]]:
        """The snapshot of the NNX objects, and the arguments of the bare `jax.jit`."""
        flat, tree = jax.tree.flatten((args, kwargs), is_leaf=is_node)
        snapshot, structure = self._snapshots.of(list(filter(is_node, flat)))
        if structure.is_changed_by_the_function:
            raise _Restructured
        data = [_PLACEHOLDER if is_node(x) else x for x in flat]
        values, arrays = snapshot.values(), snapshot.arrays
        if self._devices:
            before = values
            values, arrays, data = moved((values, arrays, data), self._devices)
            # Within a transformation, Flax refuses any write to a variable from outside it.
            assign(snapshot.variables, list(map(if_changed, values, map(jax.tree.flatten, before))))
        if self._donate:
            values = copy_shared(values, [*data, *arrays])
        args, kwargs = jax.tree.unflatten(tree, data)
        return snapshot, structure, (values, arrays, *args), kwargs

    def _static_keys(self) -> set[Any]:
        keys = {*self._options.get("static_argnums", ()), *self._options.get("static_argnames", ())}
        return self._with_aliases(keys)

    def _donations(self, count: int) -> tuple[set[Any], bool]:
        """The donated positions and names in a call with `count` positional arguments, and
        whether the variables of all modules and optimizers are donated."""
        numbers = (i % count for i in self._options.get("donate_argnums", ()))
        names = self._options.get("donate_argnames", ())
        return self._with_aliases(
            {*numbers, *([names] if isinstance(names, str) else names)}
        ), self._donate

    def _with_aliases(self, keys: set[Any]) -> set[Any]:
        """`keys`, with the name for each position and the position for each name, as in JAX."""
        pairs = enumerate(positional_names(self._fn))
        return keys.union(*(pair for pair in pairs if not keys.isdisjoint(pair)))

    def _flat_jit(self) -> Any:
        """A bare `jax.jit` over the variables' values. None if the options need `nnx.jit`."""
        names = {key for key in self._static_keys() if isinstance(key, str)}
        numbers = self._static_keys() - names
        if (
            self._options.keys() - {"static_argnums", "static_argnames"}
            or min(numbers, default=0) < 0
        ):
            return None

        # `structure` is a weak reference: `jax.clear_caches` misses one cache of static arguments.
        def step(structure: Any, values: Any, arrays: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._trace(structure(), values, arrays, args, kwargs)

        step.__name__ = step.__qualname__ = getattr(self._fn, "__name__", "step")
        return jax.jit(
            step,
            static_argnums=(0, *(i + 3 for i in numbers)),
            static_argnames=tuple(names),
            donate_argnums=(1,) if self._donate else (),
        )

    def _trace(self, structure: Structure, values: Any, arrays: Any, args: Any, kwargs: Any) -> Any:
        nodes = structure.build(values, arrays)
        before, remaining = Snapshot(nodes), iter(nodes)
        old = [jax.tree.flatten(value) for value in before.values()]
        args, kwargs = jax.tree.map(
            lambda x: next(remaining) if x is _PLACEHOLDER else x,
            (args, kwargs),
            is_leaf=lambda x: x is _PLACEHOLDER,
        )
        result = self._record_and_call(*args, **kwargs)

        # New variables, such as gradients, can be returned as pytrees. A returned module, or a
        # variable of the arguments, must keep its identity, which only `nnx.jit` can do.
        returned = list(filter(is_node, leaves(result)))
        distinct = len({*map(id, returned), *map(id, before.variables)})
        only_new = all(map(is_variable, returned)) and distinct == len(returned) + len(old)
        if not (only_new and (before.is_current() or before.equals(Snapshot(nodes)))):
            structure.is_changed_by_the_function = True
            raise _Restructured

        new = before.values()
        return result, new if self._donate else list(map(if_changed, new, old))

    def _record_and_call(self, *args: Any, **kwargs: Any) -> Any:
        trim_after_compiling()
        self._recompiles.record(by_name(self._fn, args, kwargs))
        args, kwargs = from_jit((args, kwargs))
        return for_jit(self._fn(*args, **kwargs))

    def _nnx_jit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        donated: tuple[Any, ...] = ()
        if self._donate:
            donated = tuple(
                key for key, x in (*enumerate(args), *kwargs.items()) if _holds_only_nodes(x)
            )
        if donated not in self._nnx_jits:
            options = dict(self._options)
            if donated:
                options["donate_argnums"] = [key for key in donated if isinstance(key, int)]
                options["donate_argnames"] = [key for key in donated if isinstance(key, str)]
            fn = functools.wraps(self._fn, updated=())(
                lambda *a, **k: self._record_and_call(*a, **k)
            )
            self._nnx_jits[donated] = nnx.jit(fn, **options)
        return self._nnx_jits[donated]


def unbound(fn: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A plain function, and the module that must go in front of its arguments, if any."""
    if isinstance(fn, nnx.Module) or is_equinox(fn):
        return type(fn).__call__, (fn,)
    if isinstance(fn, types.MethodType) and is_node(fn.__self__):
        return fn.__func__, (fn.__self__,)
    return fn, ()


def _normalized_options(options: dict[str, Any], by: int) -> dict[str, Any]:
    """The options that were given, with positions as tuples that count a bound module too."""
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & {"static_argnums", "donate_argnums"}:
        given = options[name] if isinstance(options[name], Iterable) else [options[name]]
        options[name] = tuple(i + by if i >= 0 else i for i in given)
    if names := options.get("static_argnames"):
        options["static_argnames"] = (names,) if isinstance(names, str) else tuple(names)
    return options


def _holds_only_nodes(argument: Any) -> bool:
    parts = leaves(argument)
    return bool(parts) and all(map(is_node, parts))


Cache = bool | str | os.PathLike[str]


@overload
def compile(
    fn: Callable[..., Any],
    *,
    backend: Any = None,
    donate: bool = False,
    cache: Cache = False,
    **options: Any,
) -> Compiled: ...
@overload
def compile(
    *, backend: Any = None, donate: bool = False, cache: Cache = False, **options: Any
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    backend: Any = None,
    donate: bool = False,
    cache: Cache = False,
    **options: Any,
) -> Any:
    """Compile a function, a module or a module's method into one XLA program, as `nnx.jit` does.

    It is traced once for each structure and shape of its arguments. Changes to the modules and
    optimizers among them are kept. Pass modules as arguments: one that `fn` closes over is
    compiled in as a constant. The result's `recompiles` says why it was traced again.

    Args:
        fn: What to compile. Leave it out to get a decorator.
        backend: `"cpu"`, `"gpu"`, `"tpu"` or a `jax.Device`. Arguments that lie elsewhere are
            moved there. By default JAX chooses.
        donate: Let XLA reuse the memory of the variables in modules and optimizers. Arrays taken
            out of them before the call become invalid. Data is never donated, and nothing is
            within another transformation, such as `grad`.
        cache: Turn on JAX's persistent compilation cache, for the whole process: in this folder
            or, with `True`, in the one that JAX is set to or else `~/.cache/ferrax`. Programs
            are loaded from it and run, so others must not be able to write there.
        **options: Passed to `nnx.jit`: `static_argnums`, `static_argnames`, `in_shardings`, and
            `donate_argnums` for state that is a plain pytree.

    A call costs less than one of `nnx.jit`, because the result of `nnx.split` is cached, and later
    calls only compare the model's attributes by identity. That detects `eval()`, an assigned
    weight, a replaced layer, newly tied weights and an edited list or dict. Replace any other
    object that a module holds, and do not edit it in place. A function that adds attributes to a
    module or returns one has the overhead of `nnx.jit`, and so does one with options other than
    `static_argnums` and `static_argnames`.

    A rebuilt model of the same structure needs no new trace, but a new `optax.adamw(...)` does. The
    fifth recompilation gives a `RecompileWarning`. `.trace`, `.lower` and `.eval_shape` work as for
    `nnx.jit`. `.lower(...).compile()` gives a function that takes the same modules and updates
    them, and refuses ones with other layers or settings.

    An Equinox module may be an argument or a result, with no filter. Its arrays are traced, and its
    other leaves are static. If those are all Python floats, it is a plain pytree to `compile` and
    `grad`, as it is to JAX.

    Threads may share a compiled function. With `donate=True` its calls take turns, so they may
    share a model too. Two functions that share a model across threads need a lock of yours.
    `jax.clear_caches()` frees what a function remembers of its models.

    Caching `nnx.split` relies on behaviour that Flax does not promise, so it is tested at its first
    use in a process. If the test fails, `nnx.jit` is used instead, at more overhead for each call.
    """
    if fn is None:
        return functools.partial(compile, backend=backend, donate=donate, cache=cache, **options)
    if not callable(fn):
        raise TypeError(f"compile takes a function or a module, not {type(fn).__name__}.")
    if donate and {"donate_argnums", "donate_argnames"} & options.keys():
        raise TypeError("Pass either donate=True or the arguments to donate, not both.")
    if cache:
        use_persistent_cache(None if cache is True else cache)
    return Compiled(fn, backend, donate, options)
