"""Each rewrite that fires runs beside the subgraph that it replaces, on inputs of its own.

The subgraph is cut out at the arguments of the replacement, so the inputs are whatever could ever
reach it, and not what the program around it happens to compute. Each element of the value and of
the gradients must be what the subgraph gives in float64, or else what it gives as it is.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu
from jax.nn import log_sigmoid, log_softmax, softplus
from spellings import attention, functions, norms
from spellings.losses import CROSS_ENTROPIES
from support import normal

import ferrax as fx
from ferrax.graph.ir.constants import constant_value
from ferrax.graph.ir.jaxprs import bind
from ferrax.graph.rewrites import _cross_entropy, _recomputation, rewriter
from ferrax.graph.rewrites._patterns import Call
from ferrax.rules.contexts import in_rewritten_code
from ferrax.verify.numerics._float64 import BoundedInterpreter, Float64Interpreter, Program

X = functions.X
LABELS = np.array([[0, 4, 2], [1, 3, 3]], np.int32)
LAYER = normal(2, 3, 4), normal(4, 5), normal(5)

# Each is a function, its arrays of floats, and any others.
PROGRAMS = {
    **{
        f"{name} {i}": (fn, (X,), ())
        for name, spellings in functions.SPELLINGS.items()
        for i, fn in enumerate(spellings)
    },
    **{
        f"attention, {name}": (fn, (attention.Q, attention.K, attention.V), ())
        for name, (fn, _) in attention.ATTENTIONS.items()
        if name not in ("annotations", "equinox")
    },
    **{
        f"attention, given a mask and a bias, with {fill}": (
            lambda q, k, v, bias, mask, fill=fill: attention.einsums(
                q, k, v, lambda s: jnp.where(mask, (s + bias) / 2, fill)
            ),
            (attention.Q, attention.K, attention.V, attention.BIAS),
            (attention.CAUSAL,),
        )
        for fill in (-np.inf, -3e4, -1e9)
    },
    **{f"norm, {name}": (fn, (norms.X,), ()) for name, (fn, _) in norms.NORMS.items()},
    **{
        f"loss, {name}": (lambda x, w, b, y, fn=fn: fn(x @ w + b, y), LAYER, (LABELS,))
        for name, fn in CROSS_ENTROPIES.items()
    },
    "sqrt": (lambda x, mask: jnp.where(mask, jnp.sqrt(x), 0), (X,), (X > 0,)),
    "log": (lambda x: jnp.maximum(jnp.log(x), -1).max(1), (X,), ()),
    "a masked softmax": (lambda x, mask: jax.nn.softmax(x, where=mask), (X,), (X > 0,)),
    "gpu, relu": (lambda x: jax.nn.relu(fx.ops.batch_norm(x)), (X,), ()),
    "gpu, recomputed": (lambda x, w: fx.ops.gelu(x) @ w, (X, X.T), ()),
}

# These overflow in float64 too as they are written, or have a kink. Each has a stable equal.
STABLE = {
    "log_of_softmax": [
        log_softmax,
        lambda x: log_softmax(x, 0),
        lambda x: log_softmax(x, 0),
        lambda x: log_softmax(x)[np.arange(4), functions.LABELS],
        lambda x: jnp.take_along_axis(log_softmax(x), functions.LABELS[:, None], 1),
    ],
    "log_of_sigmoid": [log_sigmoid, *[lambda x: log_sigmoid(-x)] * 2, log_sigmoid],
    "log_of_sum_exp": [
        lambda x: x.max(1, keepdims=True) - log_softmax(x).max(1, keepdims=True),
        lambda x: x.max(0) - log_softmax(x, 0).max(0),
        jnp.logaddexp,
        softplus,
    ],
    "sigmoid_into_bce": [
        lambda x: softplus(jnp.where(X > 0, -x, x)).mean(),
        lambda x: (t := abs(X[:, 0]) / 4) * softplus(-x[:, 0]) + (1 - t) * softplus(x[:, 0]),
    ],
    "softplus_kink": [
        softplus,
        lambda x: softplus(jnp.where(X > 0, -x, x)),
        lambda x: softplus(-x) + x / 2,
        log_sigmoid,
        lambda x: softplus(x) - x / 4,
    ],
}
STABLE = {f"{name} {i}": fn for name, fns in STABLE.items() for i, fn in enumerate(fns)}


def splices_in(name, dtype, monkeypatch):
    """Each node that is replaced in a program, with its proposal."""
    fn, floats, others = PROGRAMS[name]
    found, spliced = [], rewriter.spliced

    def recording(node, proposal):
        splice = spliced(node, proposal)
        found.extend([(node, proposal)] * bool(splice))
        return splice

    monkeypatch.setattr(rewriter, "spliced", recording)
    monkeypatch.setattr(_cross_entropy, "LARGE_LOGITS", 0)
    monkeypatch.setattr(_recomputation, "_MIN_BYTES", 0)
    rewrites = [name] if name in ("sqrt", "log") else True
    gradient = fx.grad(lambda xs, ys: fn(*xs, *ys).real.sum(), rewrites=rewrites)
    jax.make_jaxpr(gradient)([x.astype(dtype) for x in floats], others)
    return found


def ancestors(node):
    found, pending = set(), list(node.args)
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += each.args
    return found


def both_sides(node, proposal):
    """The inputs of a subgraph, and it and its replacement as functions of them."""
    free = [arg for arg in proposal.args if constant_value(arg) is None]
    inputs = [arg for arg in free if ancestors(arg).isdisjoint(free)]

    def values(nodes, arrays):
        known = dict(zip(inputs, arrays, strict=True))

        def value(each):
            if each not in known and each.equation:
                results = bind(each.equation, list(map(value, each.args)))
                known.update(zip(each.outputs, results, strict=True))
            # An input of the program would be None here, if the proposal left out what it needs.
            return known.get(each, each.constant if each.literal is None else each.literal)

        return [jnp.asarray(value(each)) for each in nodes]

    def replacement(*arrays):
        with in_rewritten_code(True):
            return jax.tree.leaves(proposal.fn(*values(proposal.args, arrays)))

    return inputs, lambda *arrays: values([node, *proposal.extra_outputs], arrays), replacement


def with_gradients(fn, inputs):
    moving = [i for i, node in enumerate(inputs) if node.active]

    def run(*arrays):
        def of_moving(*xs):
            changed = dict(zip(moving, xs, strict=True))
            return fn(*(changed.get(*pair) for pair in enumerate(arrays)))

        ys, pullback = jax.vjp(of_moving, *(arrays[i] for i in moving))
        cotangents = [jnp.asarray(normal(*y.shape, seed=9).astype(y.dtype)) for y in ys]
        return *ys, *pullback(cotangents)

    return jax.make_jaxpr(run)(*(node.type for node in inputs))


def some(value, share=0.3):
    return lambda x, rng, info: np.where(rng.random(x.shape) < share, value(x, info), x)


def first_row(value):
    def change(x, rng, info):
        return np.where(np.arange(x.size).reshape(x.shape) < (x.shape or (1,))[-1], value(info), x)

    return change


CHANGES = {
    "ordinary": lambda x, rng, info: x,
    "zeros": some(lambda x, info: 0),
    "all zero": lambda x, rng, info: 0 * x,
    "ties": lambda x, rng, info: np.round(x),
    "large": lambda x, rng, info: x * float(info.max) ** 0.25,
    "lowest": some(lambda x, info: float(info.min)),
    "highest": some(lambda x, info: float(info.max), 0.1),
    "a row of the lowest": first_row(lambda info: float(info.min)),
    "a row of -inf": first_row(lambda info: -np.inf),
    "-inf": some(lambda x, info: -np.inf),
    "inf": some(lambda x, info: np.inf, 0.1),
    "nan": some(lambda x, info: np.nan, 0.1),
}


def trials(inputs):
    """Inputs with one change to one array, or to all. Masks hide whole rows."""
    floats = [i for i, node in enumerate(inputs) if jnp.issubdtype(node.type.dtype, jnp.inexact)]
    for seed, (name, change) in enumerate(CHANGES.items()):
        for chosen in [floats, *([i] for i in floats if len(floats) > 1)]:
            rng, arrays = np.random.default_rng([seed, *chosen]), []
            for i, node in enumerate(inputs):
                shape, dtype = node.type.shape, node.type.dtype
                if i not in floats:
                    x = rng.random(shape) < rng.random((*shape[:-1], 1)[: len(shape)]) - 0.2
                    x = x if dtype.kind == "b" else rng.integers(-1 - seed % 2, 5 + seed % 2, shape)
                else:
                    x = rng.normal(size=shape)
                    x = x + 1j * rng.normal(size=shape) if dtype.kind == "c" else x
                    x = change(x, rng, jnp.finfo(dtype)) if i in chosen else x
                arrays.append(np.asarray(x).astype(dtype))
            yield f"{name} in {chosen}", arrays


def distance(x, y):
    return np.where(
        (x == y) | (np.isnan(x) & np.isnan(y)), 0, np.nan_to_num(abs(x - y), nan=np.inf)
    )


def faults(node, proposal, stable=None):
    inputs, original, replacement = both_sides(node, proposal)
    reference = (lambda *xs: [stable(*xs)]) if stable else original
    plain, ours, true = (with_gradients(fn, inputs) for fn in (original, replacement, reference))
    narrow = Program((plain, BoundedInterpreter()), (ours, BoundedInterpreter()))
    exact = Program((true, Float64Interpreter()))
    dtypes = [each.type.dtype for each in (node, *inputs) if each.active]
    eps, tiny = (max(float(getattr(jnp.finfo(t), n)) for t in dtypes) for n in ("eps", "tiny"))
    # Sums have at most as many terms as the largest array, and their errors grow as its root.
    roundings = 8 * max(each.type.size for each in (node, *inputs)) ** 0.5
    rng, count = np.random.default_rng(0), 1 + len(proposal.extra_outputs)

    def nearby(x):
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return x.astype(complex if x.dtype.kind == "c" else float) * (1 - eps * rng.random(x.shape))

    for name, arrays in trials(inputs):
        (theirs, got), (true,) = narrow(*arrays), exact(*arrays)
        others = [exact(*map(nearby, arrays))[0] for _ in range(3)]
        # A value that is not finite in either has no gradient to get right.
        has_gradient = all(
            (np.isfinite(a) | np.isfinite(b)).all()
            for a, b in zip(got[:count], theirs, strict=False)
        )
        for i in range(len(true) if has_gradient else count):
            moved = np.max([distance(other[i], true[i]) for other in others], 0)
            size = np.nan_to_num(abs(true[i]), posinf=0)
            bound = roundings * (
                np.where(np.isfinite(moved), moved, 0) + eps * (size + np.median(size)) + tiny
            )
            error = distance(got[i], true[i])
            is_right = (error <= bound) | (distance(got[i], theirs[i]) <= bound)
            is_right |= error <= np.nan_to_num(
                distance(theirs[i], true[i]), posinf=0
            ) * np.isfinite(theirs[i])
            is_right |= ~np.isfinite(got[i]) & ~np.isfinite(theirs[i])
            is_right |= np.isnan(true[i])
            if not is_right.all():
                where = np.flatnonzero(~is_right)[:3]
                shown = (np.ravel(x[i])[where] for x in (got, theirs, true))
                yield "{}, {}, result {}: got {}, JAX {}, float64 {}".format(
                    proposal.name, name, i, *shown
                )


def assert_no_faults(splices):
    if found := [fault for splice in splices for fault in faults(*splice)]:
        pytest.fail("\n".join(found))


def cases():
    """float32 for each program and half precision for some in CI, and the rest when exhaustive."""
    for i, name in enumerate(PROGRAMS):
        is_quick = name in (
            "softmax 0",
            "sqrt",
            "attention, given a mask and a bias, with -1000000000.0",
        )
        yield pytest.param(name, "float32", marks=[pytest.mark.slow] * (not is_quick))
        for j, dtype in enumerate(("bfloat16", "float16")):
            yield pytest.param(
                name, dtype, marks=pytest.mark.slow if i % 6 == 3 * j else pytest.mark.exhaustive
            )


@pytest.fixture(autouse=True)
def _as_users_run_it():
    with jax.numpy_rank_promotion("allow"), np.errstate(all="ignore"):
        yield


def device_for(name):
    return as_on_a_gpu() if name.startswith("gpu") else contextlib.nullcontext()


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_a_replacement_equals_its_subgraph(name, dtype, monkeypatch):
    with device_for(name):
        found = splices_in(name, jnp.dtype(dtype), monkeypatch)
        assert found
        found = [(*found[0], STABLE[name])] if name in STABLE else found
        assert_no_faults(found)


@pytest.mark.slow
def test_every_rewrite_is_tried_and_only_masks_touch_complex_numbers(monkeypatch):
    names = {"float32": set(), "complex64": set()}
    for name in PROGRAMS:
        with device_for(name), monkeypatch.context() as patch:
            names["float32"] |= {p.name for _, p in splices_in(name, "float32", patch)}
            # JAX and Ferrax's own ops refuse some of the programs.
            with contextlib.suppress(
                TypeError, ValueError, NotImplementedError, DeprecationWarning
            ):
                for node, proposal in splices_in(name, "complex64", patch):
                    if node.type.dtype.kind == "c":
                        names["complex64"].add(proposal.name)
    assert names["float32"] == set(fx.graph.REWRITES)
    assert names["complex64"] <= {"where", "sqrt", "log"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sqrt", "where 0"])
def test_a_mask_of_complex_numbers_equals_its_subgraph(name, monkeypatch):
    found = splices_in(name, "complex64", monkeypatch)
    assert found
    assert_no_faults(found)


def test_a_replacement_that_guesses_the_size_of_its_input_is_caught(monkeypatch):
    def guessing(node):
        is_found = node.primitive == "expm1"
        return Call(lambda x: jnp.expm1(jnp.fmod(x, 1e9)), node.args) if is_found else None

    monkeypatch.setitem(rewriter._FINDERS, "expm1", guessing)
    (splice,) = splices_in("expm1 0", "float32", monkeypatch)
    failed = {fault.split(", ")[1] for fault in faults(*splice)}
    assert "-inf in [0]" in failed
    assert "ordinary in [0]" not in failed
