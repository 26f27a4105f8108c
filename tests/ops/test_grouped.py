"""`grouped_matmul` against a NumPy loop over the groups, in float64."""

import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, in_float64, normal, quick_jit, wide

import ferrax as fx
from ferrax import ops

each_form = pytest.mark.parametrize("form", ["portable", "cpu"])
# Rows and groups. A few rows are multiplied one by one, and many in tiles.
FEW, MANY = (5, 7), (296, 9)
OTHERS = [FEW, (1, 1), (11, 3), (300, 1), (260, 300), (999, 24), (2500, 2)]
UNEVEN = {FEW: [0, 1, 0, 2, 1, 0, 0], MANY: [0, 150, 0, 1, 37, 8, 9, 90, 0]}
few_and_many = pytest.mark.parametrize(
    "shape",
    [pytest.param(FEW, marks=pytest.mark.exhaustive), pytest.param(MANY, marks=pytest.mark.slow)],
    ids=str,
)


def looped(g, x, kernels, sizes):
    g, x, kernels = wide((g, x, kernels))
    y, dx, dkernels = np.zeros_like(g), np.zeros_like(x), np.zeros_like(kernels)
    for i, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[i], end)
        y[rows], dx[rows] = x[rows] @ kernels[i], g[rows] @ kernels[i].T
        dkernels[i] = x[rows].T @ g[rows]
    return y, dx, dkernels


@quick_jit
def _passes(g, x, kernels, sizes):
    y, pullback = jax.vjp(functools.partial(ops.grouped_matmul, group_sizes=sizes), x, kernels)
    return y, *pullback(g)


def passes(form, g, x, kernels, sizes):
    with fx.implementation(form):
        return _passes(g, x, kernels, np.asarray(sizes, np.int32))


def arrays(rows, groups):
    return normal(rows, 4), normal(rows, 6), normal(groups, 6, 4)


@each_form
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(MANY, marks=pytest.mark.slow),
        *(pytest.param(shape, marks=pytest.mark.exhaustive) for shape in OTHERS),
    ],
    ids=str,
)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_sizes(form, shape, data):
    rows, groups = shape
    ends = data.draw(st.lists(st.integers(0, rows), min_size=groups, max_size=groups))
    if data.draw(st.booleans()):
        ends[0] = rows
    sizes = np.diff(sorted(ends), prepend=0)
    operands = arrays(rows, groups)
    assert_close(passes(form, *operands, sizes), looped(*operands, sizes), terms=4)


@each_form
@few_and_many
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_group(form, shape, bad):
    sizes = UNEVEN[shape]
    group = np.repeat(np.arange(len(sizes) + 1), [*sizes, shape[0] - sum(sizes)])
    clean = passes(form, *arrays(*shape), sizes)
    for i in range(len(sizes) + 1):  # the last stands for the rows that are in no group
        g, x, kernels = arrays(*shape)
        g[group == i] = x[group == i] = kernels[i : i + 1] = bad
        spoilt = [(group == i) & (i < len(sizes))] * 2
        spoilt.append((np.arange(len(sizes)) == i) & (np.array(sizes) > 0))
        for got, want, at in zip(passes(form, g, x, kernels, sizes), clean, spoilt, strict=True):
            np.testing.assert_array_equal(np.asarray(got)[~at], np.asarray(want)[~at])
            assert not np.isfinite(np.asarray(got)[at]).any()


@each_form
@few_and_many
def test_traced_sizes_that_are_impossible_give_nan(form, shape):
    rows, groups = shape
    for first in ([2, -1], [rows, 1], [2**31 - 1, 2**31 - 1, 3]):  # the last add up to 1
        sizes = np.pad(first, (0, groups - len(first)))
        assert all(np.isnan(x).all() for x in passes(form, *arrays(*shape), sizes))


@pytest.mark.parametrize(
    ("shapes", "sizes", "message"),
    [
        ([(4, 2), (2, 2, 3)], np.array([3, -1]), "holds -1"),
        ([(4, 2), (2, 2, 3)], np.array([3, 2]), "add up to 5, but x has 4 rows"),
        ([(4, 2), (2, 2, 3)], np.array([2**32, 1]), "add up to 4294967297"),
        ([(4, 2), (2, 2, 3)], np.array([4]), "one size for each kernel"),
        ([(4, 2), (2, 2, 3)], np.array([2.0, 2.0]), "must be integers"),
        ([(4, 2), (2, 3, 2)], np.array([2, 2]), r"the kernels \(groups, in, out\)"),
        ([(1, 4, 2), (2, 2, 3)], np.array([2, 2]), "use jax.vmap"),
    ],
)
def test_bad_arguments_are_refused(shapes, sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.grouped_matmul(*(normal(*shape) for shape in shapes), sizes)


def multiplications(jaxpr):
    def of(equation):
        if equation.primitive.name == "dot_general":
            (axis,), _ = equation.params["dimension_numbers"][0]
            return equation.outvars[0].aval.size * equation.invars[0].aval.shape[axis]
        inner = jax.extend.core.jaxprs_in_params(equation.params)
        return equation.params.get("length", 1) * sum(map(multiplications, inner))

    return sum(map(of, jaxpr.eqns))


@pytest.mark.exhaustive
@settings(max_examples=60, deadline=None, derandomize=True)
@given(rows=st.integers(257, 70_000), groups=st.integers(1, 256), width=st.integers(1, 8192))
def test_portable_padding_adds_less_than_three_tenths(rows, groups, width):
    rows = max(rows, 4 * groups)
    types = [jax.ShapeDtypeStruct(s, np.float32) for s in [(rows, width), (groups, width, 4096)]]
    with fx.implementation("portable"):
        traced = jax.make_jaxpr(ops.grouped_matmul)(*types, np.zeros(groups, np.int32))
    assert 1 <= multiplications(traced.jaxpr) / (rows * width * 4096) < 1.3


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [257, 280, 301, 333])
def test_there_are_enough_tiles_for_every_way_to_fill_three_groups(rows):
    ends = np.stack([*np.triu_indices(rows + 1)], 1)
    sizes = np.diff(ends, prepend=0, append=rows)
    kernels = np.arange(1, 4, dtype=np.float32).reshape(3, 1, 1)

    def total(sizes):
        return ops.grouped_matmul(np.ones((rows, 1), np.float32), kernels, sizes).sum()

    with fx.implementation("portable"):
        got = jax.jit(lambda sizes: jax.lax.map(total, sizes))(sizes)
    np.testing.assert_array_equal(got, sizes @ kernels.ravel())


@pytest.mark.slow
def test_every_group_may_need_an_odd_number_of_tiles():
    """Tiles have 8 rows here, and each group has one more after its first."""
    sizes, operands = [9] * MANY[1], arrays(*MANY)
    assert_close(passes("portable", *operands, sizes), looped(*operands, sizes), terms=4)


@pytest.mark.exhaustive
@each_form
def test_the_gradient_of_frozen_kernels_is_not_compiled(form):
    def has_kernels_gradient(argnums):
        loss = lambda x, kernels, sizes: jnp.sum(ops.grouped_matmul(x, kernels, sizes) ** 2)  # noqa: E731
        with fx.implementation(form):
            step = jax.jit(jax.grad(loss, argnums)).lower(*arrays(*MANY)[1:], np.zeros(9, int))
        return "tri,tro->tio" in (text := step.compile().as_text()) or "ri,ro->io" in text

    assert has_kernels_gradient((0, 1))
    assert not has_kernels_gradient(0)


@pytest.mark.exhaustive
@each_form
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("rows", "width"), [(5000, 1), (300, 5000), (1, 5000)])
def test_half_precision_is_rounded_once(form, dtype, rows, width):
    """Sums of positive terms, along the rows or the features, which would stop growing."""
    shapes = [(rows, 2), (rows, width), (2, width, 2)]
    operands = [np.abs(normal(*shape)).astype(dtype) for shape in shapes]
    sizes = [0, rows]
    for got, want in zip(passes(form, *operands, sizes), looped(*operands, sizes), strict=True):
        assert got.dtype == dtype
        # Half a spacing for the rounding, and as much again for the sum in float32.
        tiny = float(jnp.finfo(dtype).tiny)
        np.testing.assert_allclose(wide(got), want, rtol=float(jnp.finfo(dtype).eps), atol=tiny)


@pytest.mark.exhaustive
@each_form
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (3, 0, 3, 4), (3, 2, 0, 4), (3, 2, 3, 0)], ids=str)
def test_an_empty_axis(form, shape):
    rows, groups, width, out = shape
    operands = normal(rows, out), normal(rows, width), normal(groups, width, out)
    sizes = np.full(groups, rows // 2)
    assert_close(passes(form, *operands, sizes), looped(*operands, sizes))


@pytest.mark.exhaustive
@each_form
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64])
def test_sizes_of_any_integer_dtype(form, dtype):
    sizes = np.array([100, 0, 100, 0, 0, 0, 0, 90, 1], dtype)
    with fx.implementation(form), jax.enable_x64(dtype == np.int64):
        got = _passes(*arrays(*MANY), sizes)
    assert_close(got, looped(*arrays(*MANY), sizes.astype(int)), terms=4)


@pytest.mark.exhaustive
@each_form
def test_vmap_over_the_sizes(form):
    sizes = np.stack([np.roll(UNEVEN[MANY], i) for i in range(3)])
    with fx.implementation(form):
        got = jax.vmap(functools.partial(_passes.__wrapped__, *arrays(*MANY)))(sizes)
    for i, each in enumerate(sizes):
        assert_close([x[i] for x in got], looped(*arrays(*MANY), each), terms=4)


@pytest.mark.exhaustive
@each_form
def test_second_derivative_through_tiles_and_remat(form):
    group = np.repeat(np.arange(MANY[1]), UNEVEN[MANY])

    def second(product, x, kernels):
        loss = jax.checkpoint(lambda x, kernels: jnp.sum(jnp.sin(product(x, kernels) / 4)))
        penalty = lambda *xs: sum(jnp.sum(d**2) for d in jax.grad(loss, (0, 1))(*xs))  # noqa: E731
        return jax.grad(penalty, (0, 1))(x, kernels)

    def by_rows(x, kernels):
        return jnp.einsum("ri,rio->ro", x[: len(group)], kernels[group])

    ours = functools.partial(ops.grouped_matmul, group_sizes=np.array(UNEVEN[MANY]))
    with fx.implementation(form):
        got = quick_jit(functools.partial(second, ours))(*arrays(*MANY)[1:])
    want = in_float64(functools.partial(second, by_rows), *arrays(*MANY)[1:])
    assert_close(got, want, terms=8)


def test_the_plain_body_notices_a_sum_that_overflows():
    run = quick_jit(ops.grouped_matmul.rule.body)
    assert np.isnan(run(*arrays(3, 2)[1:], np.array([1, 2**31 - 1], np.int32))).all()
