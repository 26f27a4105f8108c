"""The checker's verdicts where products round, and where the default device has no float64."""

import functools

import emulation
import flash
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import CORRECT, FAULTY, custom, normal
from flax import nnx
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.lax import DotAlgorithmPreset, Precision

import ferrax as fx
from ferrax._util import host
from ferrax.graph.ir.jaxprs import equations
from ferrax.graph.ir.precision import with_full_precision
from ferrax.verify.implementations import check_implementations
from ferrax.verify.numerics import _devices
from ferrax.verify.numerics._float64 import Float64Interpreter, Program, needs_the_device

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
A, B, X = normal(8, 16), normal(16, 8), normal(4, 8)
KINDS = ["tpu", pytest.param("tf32", marks=exhaustive)]


@pytest.fixture(scope="class", params=KINDS)
def device(request):
    platform = {"tpu": "tpu", "tf32": "cuda"}[request.param]
    with emulation.rounding_as(request.param), emulation.accelerator(platform) as played:
        yield played


@pytest.fixture
def programs(device):
    """Those that the test compiles for the device. None may have float64, even if it is caught."""
    device.programs.clear()
    yield device.programs
    assert not device.refused


def pallas(fn, like, *arrays):
    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(kernel, like, interpret=True)(*arrays)


def kernel_dot(a, b, **options):
    like = jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype)
    return pallas(functools.partial(jnp.dot, **options), like, a, b)


def matmul(dot, factor=1, backward_dot=None):
    back = backward_dot or dot
    return custom(dot, lambda g, y, a, b: (back(g, b.T), factor * back(a.T, g)))


def kernel_sine(factor=1):
    def run(fn, *xs):
        return pallas(fn, jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype), *xs)

    return custom(lambda x: run(jnp.sin, x), lambda g, y, x: factor * g * run(jnp.cos, x))


def sine(factor=1):
    return custom(jnp.sin, lambda g, y, x: factor * g * jnp.cos(x))


def verdicts(make, *args, error=1.001, **options):
    """Of the right rule, and of one that is slightly off."""
    return [fx.check(make(f), *args, quick=True, **options).verdict for f in (1, error)]


TOLD_APART = ["pass", "wrong"]


@pytest.mark.parametrize(("kind", "bits"), [("tf32", 10), ("tpu", 7)])
def test_the_emulation_rounds_products_and_is_then_undone(kind, bits):
    x, one = jnp.float32([[1 + 2.0**-bits, 1 + 2.0 ** -(bits + 2)]]).T, jnp.ones((1, 1))

    def convolve(x, one):
        return jax.lax.conv(x[..., None], one[None], (1,), "VALID")[..., 0]

    products = list(map(jax.jit, (jnp.dot, kernel_dot, convolve)))
    with emulation.rounding_as(kind):
        for product in products:
            assert product(x, one).ravel().tolist() == [1 + 2.0**-bits, 1]
        np.testing.assert_array_equal(jnp.dot(x, one, precision="highest"), x)
    with emulation.default_precision(None):
        np.testing.assert_array_equal(products[0](x, one), x)


def test_the_played_device_refuses_float64():
    with emulation.accelerator() as played, jax.enable_x64(True):
        with pytest.raises(RuntimeError, match="no float64"):
            jnp.sin(np.ones(3))
        assert len(played.refused) == 1
    assert jnp.ones(1).device == jax.devices()[0]


@pytest.mark.usefixtures("programs")
class TestPrecision:
    @pytest.mark.parametrize("setting", [None, pytest.param("bfloat16", marks=exhaustive)])
    def test_a_float32_kernel_is_judged_in_float32(self, setting):
        make = functools.partial(matmul, jax.jit(kernel_dot))
        with emulation.default_precision(setting):
            report = fx.check(make(), A, B, reference=jnp.matmul)
            assert (report.verdict, report.errors[0].dtype) == ("pass", "float32")
            assert max(each.error for each in report.errors) < 4 * 2.0**-23
            assert fx.check(make(1.001), A, B, reference=jnp.matmul).verdict == "wrong"

    @pytest.mark.parametrize(
        ("precision", "name"),
        [
            (Precision.DEFAULT, "bfloat16"),
            pytest.param(Precision.HIGH, "TF32", marks=exhaustive),
            pytest.param(DotAlgorithmPreset.BF16_BF16_F32, "bfloat16", marks=exhaustive),
            pytest.param(DotAlgorithmPreset.TF32_TF32_F32, "TF32", marks=exhaustive),
        ],
    )
    def test_a_kernel_that_fixes_a_low_precision_gets_its_tolerance(self, precision, name):
        low = functools.partial(kernel_dot, precision=precision)
        make = functools.partial(matmul, kernel_dot, backward_dot=low)
        report = fx.check(make(), A, B, reference=jnp.matmul, quick=True)
        assert (report.verdict, report.errors[0].dtype) == ("pass", name)
        assert report.errors[-1].error > 16 * 2.0**-23  # it did run as it was written
        assert f"the tolerance of {name}" in str(report)
        assert fx.check(make(1.001), A, B, reference=jnp.matmul, quick=True).verdict == "wrong"

    @pytest.mark.parametrize("precision", [None, "bfloat16"])
    @exhaustive
    def test_a_kernel_with_no_reference(self, precision):
        dot = functools.partial(kernel_dot, precision=precision)
        assert [fx.check(matmul(dot, f), A, B).verdict for f in (1, 1.05)] == TOLD_APART

    @pytest.mark.parametrize(
        ("narrow", "error", "with_no_reference"),
        [
            pytest.param(
                lambda x: jnp.float32(jnp.bfloat16(x)), 1.1, "inconclusive", marks=exhaustive
            ),
            (lambda x: jax.lax.reduce_precision(x, 8, 7), 1.001, None),
        ],
    )
    def test_a_kernel_that_rounds_its_own_operands(self, narrow, error, with_no_reference):
        def product(a, b):
            return narrow(a) @ narrow(b)

        def dot(a, b):
            return pallas(product, jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype), a, b)

        make = functools.partial(matmul, dot)
        assert verdicts(make, A, B, error=error, reference=jnp.matmul) == TOLD_APART
        if with_no_reference:
            assert fx.check(make(), A, B, quick=True).verdict == with_no_reference

    def test_a_precision_around_the_call_holds_for_logits_that_are_computed_again(self):
        def logits(a):
            return kernel_dot(a, np.asarray(B))

        def make(factor):
            def slope(g, y, a):
                return factor * kernel_dot(g * jnp.exp(logits(a) - y), np.asarray(B).T)

            rule = custom(lambda a: jax.nn.logsumexp(logits(a), 1, keepdims=True), slope)
            return jax.default_matmul_precision("bfloat16")(rule)

        def reference(a):
            return jax.nn.logsumexp(a @ B, 1, keepdims=True)

        assert verdicts(make, 8 * A, reference=reference) == TOLD_APART

    def test_the_branch_of_another_platform_does_not_widen_the_tolerance(self):
        def dot(a, b):
            def narrow():
                return jnp.float32(kernel_dot(jnp.bfloat16(a), jnp.bfloat16(b)))

            return jax.lax.platform_dependent(rocm=narrow, default=lambda: kernel_dot(a, b))

        make = functools.partial(matmul, dot)
        assert verdicts(make, A, B, reference=jnp.matmul) == TOLD_APART

    def test_a_plain_rule_that_names_an_algorithm(self):
        dot = functools.partial(jnp.dot, precision=DotAlgorithmPreset.BF16_BF16_F32)
        report = fx.check(matmul(dot), A, B)
        assert report.verdict == "pass"
        assert "the tolerance of bfloat16" in str(report)
        assert fx.check(matmul(dot, 1.001), A, B).verdict == "wrong"

    @exhaustive
    def test_a_rule_that_cannot_be_traced(self):
        def make(factor):
            return matmul(lambda a, b: jnp.asarray(np.float32(a)) @ np.float32(b), factor)

        assert [fx.check(make(f), A[:2, :3], B[:3, :2]).verdict for f in (1, 1.05)] == TOLD_APART

    @exhaustive
    def test_attention_in_float32(self):
        example, kernel = flash.example(40, jnp.float32, 16), flash.attention(block=16)
        report = fx.check(kernel, *example, reference=flash.reference)
        assert (report.verdict, report.errors[0].dtype) == ("pass", "float32")

    @pytest.mark.parametrize("precision", [None, pytest.param("bfloat16", marks=exhaustive)])
    def test_rewrites(self, precision):
        dot = functools.partial(jnp.dot, precision=precision)

        def loss(q, k):
            return jnp.sum(jnp.sin(dot(jax.nn.softmax(dot(q, k.T)), k)))

        report = fx.check_rewrites(loss, A, B.T, argnums=(0, 1))
        assert report.verdict == "pass"
        assert any("attention" in name for name in report.rewrites)

    @exhaustive
    @pytest.mark.parametrize("name", CORRECT)
    def test_correct(self, name):
        fn, args, verdict = CORRECT[name]
        assert fx.check(fn, *args).verdict == verdict

    @exhaustive
    @pytest.mark.parametrize("name", FAULTY)
    def test_faulty(self, name):
        fn, args, phrase = FAULTY[name]
        report = fx.check(fn, *args)
        assert report.verdict == "wrong"
        assert phrase in str(report)


def test_a_kernel_in_half_precision_is_not_asked_for_float32_products():
    def precisions(left, right, dot=kernel_dot):
        with jax.default_matmul_precision(None):
            traced = jax.make_jaxpr(lambda *xs: dot(*xs))(A.astype(left), B.astype(right))
        steps = equations(with_full_precision(traced))
        return [e.params["precision"] for e in steps if e.primitive.name == "dot_general"]

    wide, half, full = jnp.float32, jnp.bfloat16, [(Precision.HIGHEST, Precision.HIGHEST)]
    assert precisions(wide, wide) == full
    assert precisions(half, half) == precisions(wide, half) == [None]
    assert precisions(half, half, jnp.dot) == [None]
    assert precisions(wide, half, jnp.dot) == full  # or a device would round the wide operand


def ran(programs, operation):
    return any(f"stablehlo.{operation} " in text for text in programs)


@pytest.mark.usefixtures("programs")
class TestPlacement:
    def test_a_plain_rule_never_reaches_the_device(self, programs):
        def my_tanh(slope):
            return fx.rule(grads={"x": lambda g, y: g * slope(y)}, elementwise=True)(
                lambda x: jnp.tanh(x)
            )

        assert fx.check(my_tanh(lambda y: 1 - y)).verdict == "wrong"
        assert fx.check(my_tanh(lambda y: 1 - y**2)).ok()
        assert fx.check(sine(), X).verdict == "pass"
        assert not ran(programs, "tanh")
        assert not ran(programs, "sine")

    def test_only_the_kernel_of_a_float64_program_runs_on_the_device(self, programs):
        def fn(x):
            kernel = kernel_sine()

            def step(carry, row):
                carry = jax.lax.cond(row[0] > 0, kernel, jnp.tanh, carry + row)
                return carry, carry

            last, rows = jax.lax.scan(step, x[0], x, reverse=True)
            return rows, jax.lax.while_loop(lambda y: y.max() > 0.7, kernel, jnp.exp(last))

        results = Program((jax.make_jaxpr(fn)(X), Float64Interpreter()))(X)[0]
        assert ran(programs, "sine")
        assert not ran(programs, "tanh")
        for got, want in zip(results, jax.jit(fn)(X), strict=True):
            np.testing.assert_allclose(got, want, atol=64 * 2.0**-23)

    @exhaustive
    def test_a_kernel_is_checked_by_finite_differences(self, programs):
        assert verdicts(kernel_sine, X, error=1.05) == TOLD_APART
        assert ran(programs, "cosine")

    def test_the_branch_of_the_device_is_the_one_tested(self):
        def make(factor):
            def slope(g, y, x):
                on_cpu, elsewhere = (lambda: 7 * jnp.cos(x)), (lambda: factor * jnp.cos(x))
                return g * jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)

            return custom(jnp.sin, slope)

        assert verdicts(make, X) == TOLD_APART

    def test_a_choice_of_platforms_that_leaves_out_the_cpu(self):
        def fn(x):
            return jax.lax.platform_dependent(x, tpu=jnp.sin, cuda=jnp.sin, rocm=jnp.cos)

        got = Program((jax.make_jaxpr(fn)(X), Float64Interpreter()))(X)[0][0]
        np.testing.assert_allclose(got, np.sin(np.float64(X)), rtol=4 * 2.0**-52)

    @pytest.mark.parametrize(
        ("dtype", "algorithm"), [("float16", "F16_F16_F32"), ("float32", "BF16_BF16_F32_X9")]
    )
    def test_an_algorithm_that_a_cpu_lacks_stays_on_the_device(self, dtype, algorithm):
        dot = functools.partial(jnp.dot, precision=algorithm)
        assert needs_the_device(jax.make_jaxpr(dot)(A.astype(dtype), B.astype(dtype)))

    @pytest.mark.parametrize("impl", ["rbg", pytest.param("unsafe_rbg", marks=exhaustive)])
    def test_bits_that_depend_on_the_back_end_are_drawn_on_the_device(self, programs, impl):
        def fn(x):
            key = jax.random.fold_in(jax.random.key(0, impl=impl), 1)
            return jnp.sin(x) * jax.random.bernoulli(key, 0.5, x.shape)

        got = Program((jax.make_jaxpr(fn)(X), Float64Interpreter()))(X)[0][0]
        assert ran(programs, "rng_bit_generator")
        assert not ran(programs, "sine")
        np.testing.assert_allclose(got, fn(X), rtol=4 * 2.0**-23)

    @exhaustive
    def test_so_is_the_path_that_an_untraceable_rule_takes_there(self, device):
        def slope(g, y, x):
            return g * np.cos(x) * (1.1 if x.device == device.device else 1)

        assert fx.check(custom(jnp.sin, slope), X[0], quick=True).verdict == "wrong"

    @pytest.mark.parametrize("place", [1, *(pytest.param(i, marks=exhaustive) for i in (0, 2))])
    def test_arrays_that_are_committed_elsewhere(self, place):
        put = functools.partial(jax.device_put, device=jax.devices("cpu")[place])
        scale, order, key = put((X[:1], jnp.arange(4)[::-1], jax.random.key(0)))

        def make(factor):
            inner = jax.jit(lambda x: sine(factor)(x * scale))
            return lambda x, key: put(inner(x[order])) * jax.random.bernoulli(key, 0.8, (4, 8))

        assert verdicts(make, put(X), key) == TOLD_APART

    @exhaustive
    def test_a_model_that_is_committed_to_the_device(self, device):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            fx.nn.Linear(8, 3, rngs=rngs),
            fx.nn.BatchNorm(3, rngs=rngs),
            fx.nn.Dropout(0.2, rngs=rngs),
        )
        nnx.update(model, jax.device_put(nnx.state(model), device.device))
        x = jax.device_put(X, device.device)
        assert fx.check(model, x, quick=True).verdict == "pass"
        assert fx.check_rewrites(lambda m, x: jax.nn.sigmoid(m(x)).sum(), model, x).ok()

    @exhaustive
    @pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
    def test_under_a_mesh_of_such_devices(self, axis_type):
        types = (getattr(jax.sharding.AxisType, axis_type),)
        mesh = jax.make_mesh((2,), ("data",), types, devices=jax.devices("cpu")[1:3])
        spread = (
            jax.sharding.reshard if axis_type == "Explicit" else jax.lax.with_sharding_constraint
        )
        rows = jax.P("data")

        def sharded(factor):
            return lambda x: jnp.cumsum(sine(factor)(spread(x, rows)), 1)

        def mapped(factor):
            fn = jax.shard_map(sine(factor), in_specs=rows, out_specs=rows)
            return lambda x: 2 * fn(spread(x, rows))

        with jax.set_mesh(mesh):
            x = jax.device_put(np.asarray(X), rows)
            assert verdicts(sharded, x) == TOLD_APART
            assert verdicts(mapped, x, error=1.05) == TOLD_APART
            assert fx.check_rewrites(lambda x: jax.nn.sigmoid(x).sum(), x).verdict == "pass"

    def test_negative_padding_is_kept_from_the_cpus_convolution(self):
        def crop(x, kernel):
            return jax.lax.conv_general_dilated(x, kernel, (1,), [(-1, 1)])

        x = kernel = np.ones((1, 1, 1), np.float32)
        program = Program((jax.make_jaxpr(crop)(x, kernel), Float64Interpreter()))
        assert program(x, kernel)[0][0].item() == 0

    def test_a_primitive_with_no_code_for_the_cpu_is_a_kernel(self):
        def is_kernel(platform):
            primitive = Primitive("twice")
            primitive.def_abstract_eval(lambda x: x)
            mlir.register_lowering(primitive, mlir.lower_fun(lambda x: 2 * x, False), platform)
            return needs_the_device(jax.make_jaxpr(primitive.bind)(X))

        assert is_kernel("tpu")
        assert not is_kernel(None)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_a_form_for_the_gpu_is_still_the_one_tested(factor, verdict):
    form = fx.rules.Implementation(
        "gpu",
        platform="cuda",
        forward=lambda x: (jnp.sin(x), x),
        backward=lambda saved, g: {"x": factor * g * jnp.cos(saved)},
        plain_jax=True,
    )

    @fx.rule(grads={"x": lambda g, x: g * jnp.cos(x)}, implementations=[form])
    def op(x):
        return jnp.sin(x)

    with emulation.accelerator("cuda") as played:
        report = check_implementations(op, quick=True)
    assert report.implementations == {"portable": "pass", "gpu": verdict}
    assert not played.refused


def test_without_a_cpu_a_gpu_computes_in_float64_and_a_tpu_names_the_fix(monkeypatch):
    monkeypatch.setattr(_devices, "cpu_device", lambda: None)
    monkeypatch.setattr(_devices, "platform", lambda: "cuda")
    assert verdicts(sine, X) == TOLD_APART
    monkeypatch.setattr(_devices, "platform", lambda: "tpu")
    for check in (fx.check, fx.check_rewrites):
        with pytest.raises(RuntimeError, match="Set JAX_PLATFORMS=tpu,cpu"):
            check(jnp.sum, X)


@pytest.mark.parametrize(("given", "used"), [("tpu", "tpu,cpu"), ("cpu,tpu",) * 2, (None, None)])
def test_a_command_adds_the_cpu_to_the_platforms(given, used):
    before = jax.config.values["jax_platforms"]
    try:
        jax.config.update("jax_platforms", given)
        host.allow_the_cpu()
        assert jax.config.values["jax_platforms"] == used
    finally:
        jax.config.update("jax_platforms", before)
