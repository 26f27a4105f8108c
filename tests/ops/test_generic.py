"""What every op must do, driven by the registry: a new op is tested here without a new test."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import chosen, running
from jax.sharding import AxisType, NamedSharding
from support import OPS, assert_close, in_ci, in_float64, normal, quick_jit, wide

import ferrax as fx
from ferrax import ops
from ferrax.rules.samples import drawn
from ferrax.rules.signatures import supply
from ferrax.verify.inputs.samples import calls

P = jax.P
BATCH = 4
TERMS = 24  # the longest sum in any sample

# These kernels of attention take no float32, and none of its small samples.
IN_HALF_PRECISION, HALF = ("cudnn", "splash"), jnp.bfloat16
PACKED = {
    **{"q": (5, 2, 8), "k": (5, 1, 8), "v": (5, 1, 8)},
    **{"is_causal": True, "segment_ids": [1, 1, 1, 2, 2]},
}


@fx.rule(
    grads={
        "x": lambda g, x, w: g * w * ops.sigmoid(x),
        "w": lambda g, x: g * ops.softplus(x),
    },
    elementwise=True,
)
def users_short_form(x, w):
    return w * jax.nn.softplus(x)


def _forward(x, w):
    y = ops.tanh(ops.mul(x, w))
    return y, (x, w, y, jnp.argmax(x, 0))


def _backward(g, saved):
    x, w, y, _ = saved
    h = ops.mul(g, 1 - y * y)
    return {"x": ops.mul(h, w), "w": h * x}


@fx.rule(grads=["x", "w"], forward=_forward, backward=_backward, samples=[{"x": (3, 4), "w": (4,)}])
def users_long_form(x, w):
    return jnp.tanh(x * jnp.broadcast_to(w, x.shape))


def joined(outputs):
    """An op's outputs as one array."""
    first, *rest = jax.tree.leaves(outputs)
    return jnp.concatenate([x.ravel() for x in (first, *rest)]) if rest else first


class Case:
    """An op's first sample, as a function of its float arrays, beside a plain JAX reference."""

    def __init__(self, op, implementation):
        self.op, self.rule, self.implementation = op, op.rule, implementation
        self.arguments = calls(op.rule, np.random.default_rng(0))[0]
        self.options, self.tolerance = {}, {"terms": TERMS}
        if implementation in IN_HALF_PRECISION:
            self.arguments = drawn(op.rule, PACKED, np.random.default_rng(0))
            # The operands, the weights, the output and each result are rounded once.
            self.options, self.tolerance = {"dtype": HALF}, {"terms": 0.5, "dtype": HALF}
        self.names = [n for n, x in self.arguments.items() if getattr(x, "dtype", 0) == np.float32]
        self.xs = tuple(self.arguments[name] for name in self.names)
        self.g = normal(*jax.eval_shape(self.call, *self.xs).shape) / 8
        # The first operand varies along the batch. The others are shared, as weights are.
        step = -1 / 8 if self.rule.domain.get("x", [0])[0] == -1 else 1 / 8
        self.batch = np.stack([self.xs[0] * (1 + i * step) for i in range(BATCH)])

    def bound(self, xs):
        return {**self.arguments, **dict(zip(self.names, xs, strict=True))}

    def call(self, *xs):
        return joined(self.op(**self.bound(xs), **self.options))

    def body(self, *xs):
        return joined(self.rule.body(**self.bound(xs)))

    def loss(self, *xs):
        return jnp.sum(self.g * self.call(*xs))

    def plain_loss(self, *xs):
        if self.rule.surrogate:
            return jnp.sum(supply(self.rule.surrogate, {**self.bound(xs), "g": self.g}))
        return jnp.sum(self.g * self.body(*xs))

    def over_batch(self, loss):
        return lambda xs: jax.vmap(lambda x: loss(x, *xs[1:]))(xs[0]).sum()

    @functools.cached_property
    def batch_gradient(self):
        return in_float64(jax.grad(self.over_batch(self.plain_loss)), (self.batch, *self.xs[1:]))


ALL = {**OPS, "users_short_form": users_short_form, "users_long_form": users_long_form}
# An op with several implementations is a case for each, as in "conv:portable" and "conv:cpu".
CASES = [
    f"{name}:{each}" if op.rule.implementations else name
    for name, op in ALL.items()
    for each in ["portable", *(i.name for i in op.rule.implementations)]
]

ALWAYS = {"tanh", "div", "sum", "softmax", "matmul", "layer_norm:cpu", "users_long_form"}
# CI lowers and checks every op. It puts these, one of each kind, through a third of the rest.
IN_CI = {
    *("gelu", "prelu", "prod", "cross_entropy", "straight_through", "users_short_form"),
    *("dot_product_attention", "conv", "layer_norm", "batch_norm", "group_norm", "lstm"),
    "linear_cross_entropy",
}


def pytest_generate_tests(metafunc):
    test = metafunc.function

    def marks(name):
        op, _, implementation = name.partition(":")
        if test is test_passes_the_checker:
            return [] if implementation in ("", "cpu") else [pytest.mark.exhaustive]
        if implementation == "cudnn":  # CI has test_cudnn.py
            return [pytest.mark.exhaustive]
        if name in ALWAYS:
            return []
        if test is test_lowers_for_cpu_cuda_and_tpu:
            return [pytest.mark.slow]
        return in_ci(3) if op in IN_CI else [pytest.mark.exhaustive]

    params = [pytest.param(name, marks=marks(name)) for name in CASES]
    metafunc.parametrize("case", params, indirect=True, scope="module")


@pytest.fixture(scope="module")
def case(request):
    name, _, implementation = request.param.partition(":")
    with running(implementation) if implementation else contextlib.nullcontext():
        case = Case(ALL[name], implementation)
        assert not implementation or chosen(case.call, *case.xs) == {implementation}
        yield case
    jax.clear_caches()


@pytest.fixture(scope="module", autouse=True)
def _mark_what_is_for_cpus():
    choose = jax.lax.platform_dependent

    def marked(*args, **branches):
        if "cpu" in branches:
            branches["cpu"] = jax.named_scope("for_cpu_only")(branches["cpu"])
        return choose(*args, **branches)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", marked)
        yield


def test_is_a_custom_vjp_with_a_scope_for_each_pass(case):
    assert "custom_vjp_call" in str(jax.make_jaxpr(case.call)(*case.xs))

    def both(xs, g):
        y, pullback = jax.vjp(case.call, *xs)
        return y, pullback(g)

    # In half precision every pass has work to do, if only a cast.
    halves = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (case.xs, case.g))
    if case.rule.widen == "if_mixed" and case.xs[1:]:  # it casts only operands of different dtypes
        halves = (halves[0][0], *case.xs[1:]), case.g
    text = jax.jit(both).lower(*halves).as_text(debug_info=True)
    assert f"{case.rule.label}.forward" in text
    assert f"{case.rule.label}.backward" in text


@pytest.mark.slow
def test_vmap_scan_cond_and_checkpoint(case):
    def scanned(xs):
        def step(total, x):
            loss = jax.checkpoint(lambda x: case.loss(x, *xs[1:]))
            return total + jax.lax.cond(total < jnp.inf, loss, lambda x: 0.0, x), None

        return jax.lax.scan(step, 0.0, xs[0])[0]

    def per_example(xs):
        grads = jax.vmap(lambda x: jax.grad(lambda xs: case.loss(*xs))((x, *xs[1:])))(xs[0])
        return (grads[0], *(g.sum(0) for g in grads[1:]))

    ways = [jax.grad(case.over_batch(case.loss)), jax.grad(scanned), per_example]
    for got in quick_jit(lambda xs: [way(xs) for way in ways])((case.batch, *case.xs[1:])):
        assert_close(got, case.batch_gradient, **case.tolerance)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.sampled
def test_vmap_along_the_last_axis_under_jit(case):
    """JAX does not check that a function and its rule give the batch axis the same place."""

    def loss(call, xs):
        axes = (-1, *[None] * (len(xs) - 1))
        return jnp.sum(jnp.sin(jax.jit(jax.vmap(call, axes))(*xs) * normal(BATCH, *case.g.shape)))

    def derivatives(call, xs):
        def of_examples(xs):
            def one(x):
                return jax.grad(lambda x: jnp.sum(jnp.sin(case.g * call(x, *xs[1:]))))(x)

            grads = jax.jit(jax.vmap(one, -1, -1))(xs[0])
            return jnp.sum(grads * normal(*grads.shape))

        return jax.grad(functools.partial(loss, call))(xs), jax.grad(of_examples)(xs)

    if case.rule.surrogate:
        pytest.skip("its gradient is not a derivative")
    xs = (np.moveaxis(case.batch, 0, -1), *case.xs[1:])
    got = quick_jit(functools.partial(derivatives, case.call))(xs)
    want = in_float64(functools.partial(derivatives, case.body), xs)
    assert_close(got, want, **case.tolerance)


@pytest.mark.sampled
def test_two_vmaps_along_the_last_axes_under_jit(case):
    """The batches are of one size, so that their axes could be swapped with no error."""

    def value_and_grad(call, xs):
        axes = (-1, *[None] * (len(xs) - 1))
        mapped = jax.jit(jax.vmap(jax.vmap(call, axes), axes))
        weights = normal(BATCH, BATCH, *case.g.shape)
        y, pullback = jax.vjp(mapped, *xs)
        return [y] if case.rule.surrogate else [y, pullback(weights.astype(y.dtype))]

    square = np.stack([np.roll(case.batch, i, 0) for i in range(BATCH)])
    xs = (np.moveaxis(square, (0, 1), (-2, -1)), *case.xs[1:])
    got = quick_jit(functools.partial(value_and_grad, case.call))(xs)
    want = in_float64(functools.partial(value_and_grad, case.body), xs)
    assert_close(got, want, **case.tolerance)


@pytest.mark.slow
def test_hessian_inside_scan_and_forward_mode(case):
    if case.rule.surrogate:
        pytest.skip("its gradient is not a derivative")

    def derivatives(call, forward_mode, xs):
        def loss(xs):  # not linear in the output, so that the forward pass is differentiated too
            step = lambda xs: jnp.sum(jnp.sin(case.g * call(*xs)))  # noqa: E731
            return jax.lax.map(step, [x[None] for x in xs])[0]  # constants would be hoisted out

        return jax.hessian(loss)(xs), jax.jacfwd(forward_mode(lambda xs: call(*xs)))(xs)

    got = quick_jit(functools.partial(derivatives, case.call, fx.forward_mode))(case.xs)
    want = in_float64(functools.partial(derivatives, case.body, lambda f: f), case.xs)
    assert_close(got, want, **case.tolerance)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["shard_map", "explicit", "auto"])
def test_a_sharded_batch_with_replicated_weights(case, kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((BATCH,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    specs = (P("data"), *[P()] * (len(case.xs) - 1))
    loss = case.over_batch(case.loss)
    if kind == "shard_map":

        def on_one_device(xs):
            return jax.lax.psum(case.loss(xs[0][0], *xs[1:]), "data")

        loss = jax.shard_map(on_one_device, mesh=mesh, in_specs=(specs,), out_specs=P())
    with jax.set_mesh(mesh):
        xs = jax.device_put(
            (case.batch, *case.xs[1:]), tuple(NamedSharding(mesh, s) for s in specs)
        )
        got = quick_jit(jax.grad(loss))(xs)
    assert_close(got, case.batch_gradient, **case.tolerance)


@pytest.mark.sampled
def test_explicit_sharding_of_any_axis_that_plain_jax_allows(case):
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:1])
    with jax.set_mesh(mesh):
        for axis in range(case.xs[0].ndim):
            sharding = NamedSharding(mesh, P(*[None] * axis, "data"))
            xs = (jax.device_put(case.xs[0], sharding), *case.xs[1:])
            try:
                jax.eval_shape(jax.grad(lambda xs: case.body(*xs).sum()), xs)
            except Exception:
                continue
            traced = jax.make_jaxpr(jax.grad(lambda xs: case.call(*xs).sum()))(xs)
            assert traced.out_avals[0].sharding == jax.typeof(xs[0]).sharding


@pytest.mark.slow
def test_each_float_dtype(case):
    if case.implementation in IN_HALF_PRECISION:
        pytest.skip("the other tests run it in half precision")
    dtypes = [jnp.float16, jnp.bfloat16, jnp.float64]

    def both(call, loss, xs):
        return call(*xs), jax.grad(lambda xs: loss(*xs))(xs)

    # Numbers that all three dtypes hold exactly, so that one reference serves.
    xs = wide(jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float16), case.xs))
    want = in_float64(functools.partial(both, case.body, case.plain_loss), xs)
    with jax.enable_x64(True):
        inputs = [jax.tree.map(lambda x, dtype=dtype: x.astype(dtype), xs) for dtype in dtypes]
        loss = lambda *xs: jnp.sum(case.g.astype(np.float64) * case.call(*xs))  # noqa: E731
        results = quick_jit(lambda inputs: [both(case.call, loss, xs) for xs in inputs])(inputs)
    for dtype, got in zip(dtypes, results, strict=True):
        assert {x.dtype for x in jax.tree.leaves(got)} == {jnp.dtype(dtype)}
        # Half precision rounds the cotangent and the result, and nothing in between.
        assert_close(got, want, dtype=dtype, terms=TERMS if dtype == jnp.float64 else 0.5)


def test_complex_input_is_refused_by_name_and_shape(case):
    with pytest.raises(TypeError, match="complex") as error:
        case.call(case.xs[0].astype(np.complex64), *case.xs[1:])
    assert case.rule.name in str(error.value)
    assert str(case.xs[0].shape) in str(error.value)


def test_lowers_for_cpu_cuda_and_tpu(case):
    step = jax.jit(jax.value_and_grad(lambda xs: case.loss(*xs)))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(case.xs)
    assert [x.shape for x in exported.out_avals[1:]] == [x.shape for x in case.xs]
    accelerators = step.trace(case.xs).lower(lowering_platforms=("cuda", "tpu"))
    assert "for_cpu_only" not in accelerators.as_text(debug_info=True)
    if case.rule.name == "tanh" or case.implementation.startswith("cpu"):
        assert "for_cpu_only" in exported.mlir_module()


@pytest.mark.slow
def test_passes_the_checker(case):
    fx.check(case.op).assert_ok(strict=case.rule.package == "ferrax")
