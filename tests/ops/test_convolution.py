"""Every form of the convolution against `jax.vjp` of XLA's, on integers so that sums are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal, quick_jit

from ferrax.kernels.cpu.convolution import Geometry, _by_phases
from ferrax.kernels.cpu.kernel_gradient import _from_shifts
from ferrax.ops.convolution import conv, conv_transpose


def integers(*shape, seed=0):
    return np.clip(normal(*shape, seed=seed) * 2, -3, 3).round()


def plain(x, kernel, bias, *, strides=1, padding="SAME", feature_group_count=1, **dilations):
    rank, axes = kernel.ndim - 2, "XYZ"[: kernel.ndim - 2]
    y = jax.lax.conv_general_dilated(
        x,
        kernel,
        np.broadcast_to(strides, rank).tolist(),
        padding,
        np.broadcast_to(dilations.get("input_dilation", 1), rank).tolist(),
        np.broadcast_to(dilations.get("kernel_dilation", 1), rank).tolist(),
        (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count,
    )
    return y + jnp.broadcast_to(bias, y.shape)


def both(fn, options, g, *operands):
    y, pullback = jax.vjp(functools.partial(fn, **options), *operands)
    return y, *pullback(g)


def problem(x_shape, kernel_shape, options):
    """A cotangent and operands, and the output and gradients that they should give."""
    operands = integers(*x_shape), integers(*kernel_shape), integers(kernel_shape[-1])
    g = integers(*jax.eval_shape(functools.partial(plain, **options), *operands).shape, seed=1)
    return (g, *operands), quick_jit(functools.partial(both, plain, options))(g, *operands)


def assert_equal(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def check(x_shape, kernel_shape, options):
    args, want = problem(x_shape, kernel_shape, options)
    assert_equal(quick_jit(functools.partial(both, conv, options))(*args), want)


UNEVEN = {"strides": (2, 1), "padding": ((2, 0), (-1, 3)), "kernel_dilation": (1, 2)}
FORMS = {
    "one channel": ((2, 5, 6, 1), (3, 2, 1, 4), UNEVEN),
    "patches": ((2, 5, 6, 3), (3, 2, 3, 4), UNEVEN),
    "patches of g": ((2, 4, 3, 4), (3, 2, 4, 2), {**UNEVEN, "input_dilation": (3, 2)}),
    "pointwise": ((2, 5, 6, 3), (1, 1, 3, 4), UNEVEN),
    "depthwise": ((2, 5, 6, 3), (3, 2, 1, 3), {**UNEVEN, "feature_group_count": 3}),
    "multiplier": ((2, 5, 6, 3), (3, 2, 1, 6), {**UNEVEN, "feature_group_count": 3}),
    "few groups": ((2, 5, 6, 6), (3, 2, 3, 4), {**UNEVEN, "feature_group_count": 2}),
    "many groups": ((2, 7, 10), (3, 2, 15), {"feature_group_count": 5}),
    "narrow": ((17, 5, 6, 4), (3, 2, 4, 5), UNEVEN),
    "long": ((2, 90, 2), (83, 2, 3), {"strides": 3}),
    "long groups": ((2, 90, 4), (83, 2, 6), {"strides": 3, "feature_group_count": 2}),
    "volume": ((1, 3, 4, 3, 3), (2, 3, 2, 3, 3), {"strides": (1, 2, 1)}),
    "smaller than its kernel": ((2, 2, 2, 3), (3, 3, 3, 4), {}),
    "thin": ((2, 5, 6, 1), (3, 2, 1, 24), UNEVEN),
    "shifts of both": (
        (2, 6, 5, 17),
        (3, 3, 17, 18),
        {"padding": ((3, -1), (0, 2)), "kernel_dilation": (2, 1)},
    ),
    "shifts in a volume": ((1, 3, 4, 3, 17), (2, 3, 2, 17, 17), {}),
    "even chunks": ((8, 32, 16, 24), (3, 3, 24, 40), {}),
    "chunks and a rest": ((5, 30, 30, 24), (3, 2, 24, 100), {}),
    "rows of one image": ((2, 199, 55, 90), (3, 2, 90, 100), UNEVEN),
    "many channels": ((9, 23, 20, 8), (3, 2, 8, 40), UNEVEN),
    "many channels of g": ((9, 12, 9, 40), (2, 3, 40, 16), {"padding": ((0, 3), (2, -1))}),
    "tiles": ((2, 9, 8, 3), (4, 4, 3, 5), {"strides": 4, "padding": "VALID"}),
    "uneven phases": ((2, 5, 4, 2), (5, 2, 2, 3), {"strides": (2, 3)}),
    "narrow chunks": ((34, 64, 64, 8), (2, 2, 8, 9), {}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FORMS)
def test_each_form(name):
    check(*FORMS[name])


@st.composite
def calls(draw):
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 5]))
    inputs, outputs = draw(st.integers(1, 5)), draw(st.integers(1, 5))

    def each(values):
        return draw(st.tuples(*[values] * rank))

    options = {name: each(st.integers(1, 3)) for name in ["strides", "input_dilation"]}
    options |= {"kernel_dilation": each(st.integers(1, 2)), "feature_group_count": groups}
    options["padding"] = each(st.tuples(st.integers(-1, 4), st.integers(0, 4)))
    x = (draw(st.sampled_from([1, 16])), *each(st.integers(6, 8)), inputs * groups)
    return x, (*each(st.integers(1, 3)), inputs, outputs * groups), options


@pytest.mark.slow
@settings(max_examples=10)
@given(calls())
def test_any_geometry(call):
    check(*call)


@pytest.mark.slow
@settings(max_examples=12)
@given(calls())
def test_shifted_copies_in_any_geometry(call):
    """Small calls take XLA's own form, so this one is called directly."""
    x_shape, kernel_shape, options = call
    kernel_shape = (*kernel_shape[:-2], x_shape[-1], kernel_shape[-1])
    options = options | {"feature_group_count": 1}
    (g, x, _, _), want = problem(x_shape, kernel_shape, options)
    names = "strides", "padding", "input_dilation", "kernel_dilation"
    geometry = Geometry(kernel_shape[:-2], *map(options.get, names), 1, None)
    got = quick_jit(functools.partial(_from_shifts, geometry=geometry))(x, g)
    np.testing.assert_array_equal(got, want[2])


@pytest.mark.slow
@settings(max_examples=12)
@given(calls())
def test_phases_in_any_geometry(call):
    x_shape, kernel_shape, options = call
    kernel_shape, ones = (*kernel_shape[:-2], x_shape[-1], 2), (1,) * (len(x_shape) - 2)
    options = options | {"feature_group_count": 1, "strides": ones, "kernel_dilation": ones}
    x, kernel = integers(*x_shape), integers(*kernel_shape)
    names = "strides", "padding", "input_dilation", "kernel_dilation"
    geometry = Geometry(kernel_shape[:-2], *map(options.get, names), 1, None)
    got = quick_jit(functools.partial(_by_phases, geometry=geometry))(x, kernel)
    np.testing.assert_array_equal(got, plain(x, kernel, 0, **options))


@pytest.mark.parametrize(
    ("rows", "kernel_shape", "strides", "padding"),
    [(1, (1, 5, 3, 64), 1, (-1, 1)), (1, (1, 5, 3, 64), 2, (1, 0)), (3, (4, 5, 16, 3), 4, (4, 0))],
)
def test_windows_that_hold_only_padding_give_zeros(rows, kernel_shape, strides, padding):
    """XLA's own convolution gets some of these wrong."""
    *_, inputs, outputs = kernel_shape
    options = {"strides": (strides, 1), "padding": (padding, (2, 2))}
    args = integers(1, 1, 6, outputs), integers(1, rows, 6, inputs), integers(*kernel_shape)
    for result in jax.jit(functools.partial(both, conv, options))(*args):
        np.testing.assert_array_equal(result, 0)


def test_groups_with_more_padding_than_the_kernel_spans():
    """XLA's own gradient may hold stray values here."""
    x, kernel, g = integers(8, 3, 5), integers(1, 1, 200), integers(8, 7, 200)
    options = {"padding": ((5, -1),), "feature_group_count": 5}
    want = np.pad((g[:, 5:] * kernel).reshape(8, 2, 5, 40).sum(-1), [(0, 0), (0, 1), (0, 0)])
    got = jax.jit(functools.partial(both, conv, options))(g, x, kernel)[1]
    np.testing.assert_array_equal(got, want)


def test_a_patch_embedding_does_not_spread_its_gradient_out_with_zeros():
    shapes = (2, 4, 4, 64), (2, 64, 64, 3), (16, 16, 3, 64), (64,)
    step = jax.jit(functools.partial(both, conv, {"strides": 16}))
    compiled = step.lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (2 * 64 * 64 * 64)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["patches of g", "few groups"])
def test_a_symbolic_batch_takes_the_native_form_as_accelerators_do(name):
    (g, x, kernel, bias), want = problem(*FORMS[name])
    (batch,) = jax.export.symbolic_shape("b")
    symbolic = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in (g, x)]
    step = jax.jit(functools.partial(both, conv, FORMS[name][2]))
    exported = jax.export.export(step)(*symbolic, kernel, bias)
    assert exported.mlir_module().count("stablehlo.convolution") == 3
    assert_equal(quick_jit(exported.call)(g, x, kernel, bias), want)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_three_convolutions_in_half_precision(platform):
    shapes = (2, 5, 5, 3), (2, 5, 5, 3), (3, 3, 1, 3), (3,)
    step = jax.jit(functools.partial(both, conv, {"feature_group_count": 3}))
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    text = jax.export.export(step, platforms=[platform])(*args).mlir_module()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert [line.count("xbf16>") for line in lines] == [3, 3, 3]
    assert "while" not in text


def test_patches_are_never_held_whole():
    x, kernel = (jax.ShapeDtypeStruct(s, np.float32) for s in [(4, 256, 256, 8), (5, 5, 8, 32)])
    g = jax.ShapeDtypeStruct((4, 256, 256, 32), np.float32)
    step = quick_jit(lambda g, x, kernel: both(conv, {}, g, x, kernel)[2])
    assert step.lower(g, x, kernel).compile().memory_analysis().temp_size_in_bytes < 2 * 4 * x.size


def test_sharded_batch_and_features():
    (g, x, kernel, bias), want = problem((4, 5, 2), (3, 2, 4), {})
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    specs = jax.P("data", None, "model"), jax.P("data"), jax.P(None, None, "model"), jax.P("model")
    with jax.set_mesh(mesh):
        args = jax.device_put((g, x, kernel, bias), specs)
        got = quick_jit(functools.partial(both, conv, {"out_sharding": specs[0]}))(*args)
    assert_equal(got, want)
    assert [jax.typeof(a).sharding for a in got] == [jax.typeof(a).sharding for a in args]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_vmap_over_a_sharded_axis_keeps_every_device_in_the_kernels_gradient(groups):
    options = {"feature_group_count": groups}
    (g, x, kernel, bias), want = problem((4, 4, 4, 2), (2, 2, 2 // groups, 2), options)
    each = jax.vmap(functools.partial(both, conv, options), (0, 0, None, None))
    with jax.set_mesh(
        jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    ):
        args = *jax.device_put((g, x), jax.P("data")), kernel, bias
        assert_equal([quick_jit(lambda *args: each(*args)[2].sum(0))(*args)], [want[2]])


def test_chunks_under_shard_map():
    args, want = problem((12, 250, 2), (2, 2, 1024), {})
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = jax.P("data"), jax.P("data"), jax.P(), jax.P()
    step = jax.shard_map(
        functools.partial(both, conv, {}), mesh=mesh, in_specs=specs, out_specs=specs
    )
    assert_equal(quick_jit(step)(*args), want)


def test_an_empty_batch():
    x, kernel = np.ones((0, 4, 2), np.float32), integers(3, 2, 2)
    got = quick_jit(functools.partial(both, conv, {"padding": "REFLECT"}))(
        x, x, kernel, kernel[0, 0]
    )
    assert_equal(got, (x, x, 0 * kernel, np.zeros(2, np.float32)))


def test_half_precision_sums_in_float32():
    x, kernel = np.ones((1, 4096, 1), np.float16), np.ones((1, 1, 1), np.float16)
    _, _, of_kernel, of_bias = quick_jit(functools.partial(both, conv, {}))(x, x, kernel, x[0, 0])
    assert of_kernel.item() == of_bias.item() == 4096
    # The bias is added before the one rounding: 70,000 is past the largest float16.
    assert conv(700 * kernel, 100 * kernel, np.float16([-60_000])).item() == 10_000


def test_transpose_kernel_gives_the_gradient_of_a_grouped_convolution():
    options = {"strides": (2, 3), "feature_group_count": 2}
    (g, _, kernel, _), (_, want, _, _) = problem((2, 4, 6, 4), (3, 4, 2, 6), options)
    assert_equal([conv_transpose(g, kernel, **options, transpose_kernel=True)], [want])


@pytest.mark.parametrize(
    ("op", "x", "kernel", "options", "message"),
    [
        (conv, (8, 3, 9, 9), (3, 3, 3, 4), {}, r"channels-first: pass jnp.moveaxis\(x, -3, -1\)"),
        (conv, (8, 9, 9, 2), (3, 3, 3, 4), {}, r"3 features on the last axis.*\(8, 9, 9, 2\)"),
        (conv, (8, 9, 9), (3, 3, 1, 4), {}, r"pass x\[..., None\]"),
        (conv, (9, 3), (3, 3, 3, 4), {}, "one size for each spatial axis"),
        (conv, (9, 3), (3, 4), {}, r"\(\*spatial, in, out\)"),
        (conv, (9, 4), (3, 2, 3), {"feature_group_count": 2}, "divides the 3"),
        (conv, (9, 2), (3, 2, 3), {"bias": np.ones(2)}, r"the shape \(3,\)"),
        (conv, (2, 2), (3, 2, 3), {"padding": "VALID"}, "does not fit"),
        (conv, (9, 2), (3, 2, 3), {"strides": (1, 1)}, "strides must be"),
        (conv, (9, 2), (3, 2, 3), {"kernel_dilation": 0}, "kernel_dilation must be"),
        (conv, (9, 2), (3, 2, 3), {"input_dilation": 2}, "Give the padding as numbers"),
        (conv, (9, 9, 2), (3, 3, 2, 3), {"padding": "CAUSAL"}, "for one spatial axis"),
        (conv_transpose, (9, 2), (3, 2, 3), {"padding": "REFLECT"}, "padding must be one of"),
        (conv_transpose, (2, 9), (3, 2, 3), {}, "channels-first"),
    ],
)
def test_mistakes_are_explained(op, x, kernel, options, message):
    with pytest.raises(ValueError, match=message):
        op(normal(*x), normal(*kernel), **options)
