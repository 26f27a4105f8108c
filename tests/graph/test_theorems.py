"""Each rewrite that fires runs beside the subgraph that it replaces, on inputs of its own.

The subgraph is cut out at the arguments of the replacement, so the inputs are whatever could ever
reach it, and not what the program around it happens to compute. Each element of the value and of
the gradients must be what the subgraph gives in float64, or else what it gives as it is.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu
from jax.nn import log_sigmoid, log_softmax, softplus
from spellings import attention, functions, norms
from spellings.losses import CROSS_ENTROPIES
from support import in_ci, normal

import ferrax as fx
from ferrax.graph.ir import splicing
from ferrax.graph.ir.constants import constant_value
from ferrax.graph.ir.jaxprs import bind, jax_function
from ferrax.graph.rewrites import _cross_entropy, _recomputation, rewriter
from ferrax.graph.rewrites._patterns import Call
from ferrax.rules.arrays import with_weak_type
from ferrax.rules.contexts import in_rewritten_code
from ferrax.verify.numerics._float64 import BoundedInterpreter, Float64Interpreter, Program

PRODUCTS = ("dot_general", "conv_general_dilated")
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
                q,
                k,
                v,
                lambda s: jnp.where(
                    mask,
                    (s + bias) / 2,
                    max(fill, jnp.finfo(s.dtype).min) if fill > -np.inf else fill,
                ),
            ),
            (attention.Q, attention.K, attention.V, attention.BIAS),
            (attention.CAUSAL,),
        )
        for fill in (-np.inf, -3e4, -1e9)
    },
    "attention, given a mask and a bias, after a cap": (
        lambda q, k, v, bias, mask: attention.einsums(
            q, k, v, lambda s: jnp.where(mask, attention.capped(s, 50) + bias, -3e4)
        ),
        (attention.Q, attention.K, attention.V, attention.BIAS),
        (attention.CAUSAL,),
    ),
    **{f"norm, {name}": (fn, (norms.X,), ()) for name, (fn, _) in norms.NORMS.items()},
    **{
        f"loss, {name}": (lambda x, w, b, y, fn=fn: fn(x @ w + b, y), LAYER, (LABELS,))
        for name, fn in CROSS_ENTROPIES.items()
        if name != "the log of a softmax"  # which overflows in float64 too
    },
    "sqrt": (lambda x, mask: jnp.where(mask, jnp.sqrt(x), 0), (X,), (X > 0,)),
    "log": (lambda x: jnp.maximum(jnp.log(x), -1).max(1), (X,), ()),
    "a masked softmax": (lambda x, mask: jax.nn.softmax(x, where=mask), (X,), (X > 0,)),
    "gates": (lambda x: jax.lax.map(lambda x: jnp.tanh(x) * jax.nn.sigmoid(-x), x), (X,), ()),
    "gpu, relu": (lambda x: jax.nn.relu(fx.ops.batch_norm(x)), (X,), ()),
    "gpu, recomputed": (lambda x, w: fx.ops.gelu(x) @ w, (X, X.T), ()),
}

# These overflow in float64 too as they are written, or have a kink. Each has a stable equal.
STABLE = {
    "log_of_softmax": [
        log_softmax,
        lambda x: log_softmax(x, 0),
        lambda x: log_softmax(x, 0),
        lambda x, indices: log_softmax(x).at[tuple(indices.T)].get(wrap_negative_indices=False),
        lambda x: jnp.take_along_axis(log_softmax(x), functions.LABELS[:, None], 1),
    ],
    "log_of_sigmoid": [
        log_sigmoid,
        *[lambda x: log_sigmoid(-x)] * 2,
        lambda minus_x: log_sigmoid(-minus_x),
    ],
    "log_of_sum_exp": [
        lambda x: x.max(1, keepdims=True) - log_softmax(x).max(1, keepdims=True),
        lambda x: x.max(0) - log_softmax(x, 0).max(0),
        lambda x: x + softplus(x),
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
STABLE["attention, a softmax by hand"] = jax.nn.softmax


def stable_squareplus(x, b):
    root = jnp.hypot(x, jnp.sqrt(b))
    return jnp.where(x > 0, (x + root) / 2, b / (2 * (root - jnp.where(x > 0, 0, x))))


def stable_logaddexp(a, b):
    gap = jnp.where(a > b, b - a, a - b)
    return jnp.where(a > b, a, b) + softplus(gap)


# JAX's own forms of these cancel at large inputs in float64 too.
STABLE_FUNCTIONS = {
    "squareplus": stable_squareplus,
    "logaddexp": stable_logaddexp,
    "logaddexp2": lambda a, b: stable_logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
}


def splices_in(name, dtype, monkeypatch):
    """Each node that is replaced in a program, with its proposal."""
    fn, floats, others = PROGRAMS[name]
    found, spliced = [], rewriter.spliced

    def recording(node, proposal):
        splice = spliced(node, proposal)
        found.extend([(node, proposal)] * bool(splice))
        return splice

    monkeypatch.setattr(rewriter, "spliced", recording)
    monkeypatch.setattr(splicing, "_REWRITTEN", {})  # or the body of a `jit` is rewritten only once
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


def both_sides(node, proposal, stable):
    """The inputs of a subgraph. As functions of them: it, its replacement, and its stable equal."""
    free = [arg for arg in proposal.args if constant_value(arg) is None]
    inputs = [arg for arg in free if ancestors(arg).isdisjoint(free)]

    def values(nodes, arrays):
        known = dict(zip(inputs, arrays, strict=True))

        def value(each):
            if each.literal is not None:
                return each.literal
            if each not in known and (constant := constant_value(each)) is not None:
                rounded = jnp.asarray(np.broadcast_to(constant, each.type.shape))
                return with_weak_type(rounded, each.type.weak_type)  # as the program has it
            if each not in known and each.equation:
                results = bind(each.equation, list(map(value, each.args)))
                known.update(zip(each.outputs, results, strict=True))
            # An input of the program is missing here, if the proposal has left out what it needs.
            return known[each]

        return [jnp.asarray(value(each)) for each in nodes]

    def replacement(*arrays):
        with in_rewritten_code(True):
            return jax.tree.leaves(proposal.fn(*values(proposal.args, arrays)))

    def original(*arrays):
        return values([node, *proposal.extra_outputs], arrays)

    def reference(*arrays):
        if stable:
            return [stable(*arrays)]
        function = STABLE_FUNCTIONS.get(jax_function(node.equation))
        return [function(*values(node.args, arrays))] if function else original(*arrays)

    return inputs, original, replacement, reference


def with_gradients(fn, inputs, outputs):
    """A jaxpr that also takes a cotangent for each output."""
    moving = [i for i, node in enumerate(inputs) if node.active]

    def run(arrays, cotangents):
        def of_moving(*xs):
            changed = dict(zip(moving, xs, strict=True))
            return fn(*(changed.get(*pair) for pair in enumerate(arrays)))

        ys, pullback = jax.vjp(of_moving, *(arrays[i] for i in moving))
        return *ys, *pullback(cotangents)

    return jax.make_jaxpr(run)(*([node.type for node in nodes] for nodes in (inputs, outputs)))


def some(value, share=0.3):
    return lambda x, rng, top: np.where(rng.random(x.shape) < share, value(top), x)


def first_row(value):
    def change(x, rng, top):
        return np.where(np.arange(x.size).reshape(x.shape) < (x.shape or (1,))[-1], value(top), x)

    return change


# `top` is the largest number that the array may hold.
CHANGES = {
    "ordinary": lambda x, rng, top: x,
    "zeros": some(lambda top: 0),
    "all zero": lambda x, rng, top: 0 * x,
    "ties": lambda x, rng, top: np.round(x),
    "large": lambda x, rng, top: x * top**0.45,
    "lowest": some(lambda top: -top),
    "highest": some(lambda top: top, 0.1),
    "a row of the lowest": first_row(lambda top: -top),
    "a row of -inf": first_row(lambda top: -np.inf),
    "-inf": some(lambda top: -np.inf),
    "inf": some(lambda top: np.inf, 0.1),
    "nan": some(lambda top: np.nan, 0.1),
}


def factors_in(node):
    """What is multiplied in the matrix products that lead to a node."""
    products = [each for each in (node, *ancestors(node)) if each.primitive in PRODUCTS]
    return {factor for each in products for factor in ancestors(each)}


def trials(inputs, factors):
    """Inputs with one change to one array, or to all. Masks hide whole rows.

    Whether a matrix product overflows depends on the order in which XLA sums it. So its `factors`
    stay 2^10 below that, together.
    """
    floats = [i for i, node in enumerate(inputs) if jnp.issubdtype(node.type.dtype, jnp.inexact)]
    for seed, (name, change) in enumerate(CHANGES.items()):
        for chosen in [floats, *([i] for i in floats if len(floats) > 1)]:
            rng, arrays = np.random.default_rng([seed, *chosen]), []
            for i, node in enumerate(inputs):
                shape, dtype = node.type.shape, node.type.dtype
                if dtype.kind == "b":
                    x = rng.random(shape) < rng.random((*shape[:-1], 1)[: len(shape)]) - 0.2
                elif i not in floats:
                    x = rng.integers(-1, 6, shape) if seed % 2 else rng.integers(0, 4, shape)
                else:
                    x = rng.normal(size=shape) + (dtype.kind == "c" and 1j * rng.normal(size=shape))
                    top = float(jnp.finfo(dtype).max)
                    top = (top / 2**10) ** (1 / len(chosen)) if node in factors else top
                    x = change(x, rng, top) if i in chosen else x
                arrays.append(np.asarray(x).astype(dtype))
            yield f"{name} in {chosen}", arrays


def distance(x, y):
    gap = np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, gap)


def finite(x):
    """The magnitudes, with 0 for those that are not finite."""
    return np.nan_to_num(abs(np.asarray(x).astype(complex)), posinf=0)


def faults(node, proposal, stable=None):
    inputs, original, replacement, reference = both_sides(node, proposal, stable)
    outputs = [node, *proposal.extra_outputs]
    plain, ours, true = (
        with_gradients(f, inputs, outputs) for f in (original, replacement, reference)
    )
    narrow = Program((plain, BoundedInterpreter()), (ours, BoundedInterpreter()))
    exact = Program((true, Float64Interpreter()))
    dtypes = [each.type.dtype for each in (node, *inputs) if each.active]
    eps, tiny = (max(float(getattr(jnp.finfo(t), n)) for t in dtypes) for n in ("eps", "tiny"))
    # Sums have at most as many terms as the largest array, and their errors grow as its root.
    roundings = 8 * max(each.type.size for each in (node, *inputs)) ** 0.5
    rng, count = np.random.default_rng(0), len(outputs)

    def nearby(x):
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return x.astype(complex if x.dtype.kind == "c" else float) * (1 - eps * rng.random(x.shape))

    factors, moving = factors_in(node), [each for each in inputs if each.active]
    for name, arrays in trials(inputs, factors):
        # A result that is not finite has no gradient to get right, unless a selection drops it.
        gs = [normal(*each.type.shape, seed=9) for each in outputs]
        found = zip(gs, *narrow(*arrays, *gs), strict=False)
        gs = [np.where(np.isfinite(a) | np.isfinite(b), g, 0) for g, a, b in found]
        (theirs, got), (true,) = narrow(*arrays, *gs), exact(*arrays, *gs)
        others = [exact(*map(nearby, arrays), *gs)[0] for _ in range(24)]
        # The gradient is not known where JAX has none and a rounding decides the value: at a tie.
        gap = max(finite(distance(other[0], true[0])).max() for other in others)
        has_gradient = np.isfinite(theirs[0]).all() or gap <= eps**0.5 * finite(true[0]).max()
        sizes = {each: max(finite(x).max(), 1) for each, x in zip(inputs, arrays, strict=True)}
        for i in range(len(true) if has_gradient else count):
            size = np.maximum(finite(true[i]), finite(theirs[i]))
            terms = size + np.median(size)
            if factors:  # the terms of a product may be far larger than their sum
                used = factors.intersection(inputs) - {moving[i - count]} if i >= count else ()
                terms += max(size.max(), math.prod(sizes[each] for each in used))
            moved = np.max([finite(distance(other[i], true[i])) for other in others], 0)
            bound = roundings * (moved + eps * terms + tiny)
            error, jax_error = distance(got[i], true[i]), finite(distance(theirs[i], true[i]))
            is_right = (error <= np.maximum(bound, jax_error)) | np.isnan(true[i])
            is_right |= distance(got[i], theirs[i]) <= bound
            # Where 0 times infinity makes a NaN in a product depends on how that is padded.
            is_spoiled = bool(factors) and i >= count and np.isnan(theirs[i]).any()
            # exp(x) / sum(exp(x)) is NaN at an entry of +inf, and the op is in all of that row.
            is_spoiled |= proposal.name == "softmax" and name.startswith("inf")
            is_right |= ~np.isfinite(got[i]) & (~np.isfinite(theirs[i]) | is_spoiled)
            if not is_right.all():
                where = np.flatnonzero(~is_right)[:3]
                ours, plain, wide = (np.ravel(x[i])[where] for x in (got, theirs, true))
                yield f"{proposal.name}, {name}, result {i}: {ours}, JAX {plain}, float64 {wide}"


def assert_no_faults(splices):
    if found := [fault for splice in splices for fault in faults(*splice)]:
        pytest.fail("\n".join(found))


def cases():
    """CI takes a fifth of the programs in float32, and a twentieth in each half precision."""
    for name in PROGRAMS:
        is_quick = name in (
            "softmax 0",
            "sqrt",
            "attention, given a mask and a bias, with -1000000000.0",
        )
        yield pytest.param(name, "float32", marks=[] if is_quick else in_ci(5))
        # On a CPU, jax 0.10 refuses the products in float16 that these ask for.
        has_float16 = not name.startswith(("attention, nnx", "attention, jax.nn"))
        for dtype in ("bfloat16", "float16")[: 1 + has_float16]:
            yield pytest.param(name, dtype, marks=in_ci(20))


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
        assert found or (name, dtype) == ("norm 5", "float16")  # whose cotangent would overflow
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
