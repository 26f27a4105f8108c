"""Long rows, in the portable tiles and in cuDNN's blocks. Small budgets make short rows long."""

import contextlib
import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu, chosen, strict_attention
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from support import assert_close, both_passes, in_float64, normal, quick_jit, wide
from trees import branches, paths, subtree_sizes

import ferrax as fx
from ferrax.kernels.cpu import attention as cpu
from ferrax.kernels.gpu import attention as gpu
from ferrax.kernels.gpu.attention_blocks import Blocks
from ferrax.kernels.portable import attention as portable
from ferrax.kernels.portable import tiles
from ferrax.ops import dot_product_attention as attention
from ferrax.ops._attention_passes import passes
from ferrax.rules import KernelWarning, Op, _self_test

plain = attention.rule.body
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
LENGTH = 35
INDEX = np.arange(LENGTH)


def with_passes(kernel, **sizes):
    return passes(*(functools.partial(f, **sizes) for f in (kernel.forward, kernel.backward)))


def in_tiles(like, **others):
    """Two queries and one key head at a time."""
    sizes = {"whole": 0, "tile": 8, "rows": 4, "most_rows": 2, "kept": 0, "long": 4, "long_tile": 8}
    rule = with_passes(portable, budget=dataclasses.replace(like, bands=2, **sizes | others))
    return Op(dataclasses.replace(attention.rule, **rule, implementations=[]))


def in_blocks():
    """Blocks of up to 8 tokens, and one key head at a time."""
    rule = with_passes(gpu, blocks=Blocks(8, count=4, sizes=range(4, 9, 2), most_sums=1))
    cudnn = dataclasses.replace(attention.rule.implementations[0], **rule)
    return Op(dataclasses.replace(attention.rule, implementations=[cudnn]))


# An op, its dtype, the terms of `assert_close`, and the context that selects it. cuDNN rounds the
# weights, each block's results and their sum.
FORMS = {
    "portable": (in_tiles(portable.BUDGET), np.float32, LENGTH**0.5, contextlib.nullcontext),
    "cpu": (in_tiles(cpu.BUDGET), np.float32, LENGTH**0.5, contextlib.nullcontext),
    "cudnn": (in_blocks(), np.float16, 0.5, as_on_a_gpu),
    "short": (
        in_tiles(cpu.BUDGET, long=LENGTH, most_rows=5, rows=5),
        np.float32,
        LENGTH**0.5,
        contextlib.nullcontext,
    ),
}


def draw(form, batch=(2,), length=LENGTH):
    rows, columns = (*batch, length, 4, 8), (*batch, length, 2, 8)
    shapes = enumerate([rows, rows, columns, columns])
    return [normal(*shape, seed=seed, dtype=FORMS[form][1]) for seed, shape in shapes]


def assert_matches(form, transform, *arrays):
    """`transform(op)` agrees with `transform` of the declared body in float64."""
    op, dtype, terms, context = FORMS[form]
    with context():
        got = quick_jit(transform(op))(*arrays)
    assert_close(got, in_float64(transform(plain), *arrays), dtype=dtype, terms=terms)


def packed(op, **options):
    return lambda ids, *arrays: both_passes(op, segment_ids=ids, **options)(*arrays)


@functools.cache
def packed_passes(form):
    return quick_jit(packed(FORMS[form][0], is_causal=True))


def run_packed(form, ids, *arrays):
    with FORMS[form][3]():
        return wide(packed_passes(form)(np.int32(ids), *arrays))


@jax.jit
def packed_reference(ids, *arrays):
    return packed(plain, is_causal=True)(ids, *arrays)


runs = st.lists(st.tuples(st.integers(-2, 9), st.integers(1, 30)), min_size=1, max_size=12)
rows_of_ids = runs.map(lambda found: np.resize(np.repeat(*zip(*found, strict=True)), LENGTH))
each_form = pytest.mark.parametrize(
    "form", ["portable", pytest.param("cpu", marks=exhaustive), "cudnn"]
)


@slow
@each_form
@settings(max_examples=25, deadline=None)
@given(ids=rows_of_ids, other=st.none() | rows_of_ids)
def test_segments_of_any_length_and_order(form, ids, other):
    ids, arrays = np.int32([ids, ids if other is None else other]), draw(form)
    with jax.enable_x64():
        want = wide(packed_reference(ids, *wide(arrays)))
    if (ids[:, 1:] == ids[:, :-1]).any():  # or the gradients of q and k may be 0, with no scale
        assert_close(
            run_packed(form, ids, *arrays), want, dtype=FORMS[form][1], terms=FORMS[form][2]
        )


@slow
@each_form
def test_the_keys_of_a_distant_example_are_not_read(form):
    """A value that is read and masked is multiplied by 0, so cuDNN would spread its NaN."""
    ids, arrays = [INDEX // 16] * 2, draw(form)
    want = run_packed(form, ids, *arrays)
    for x in arrays[1:]:
        x[:, :8] = np.nan
    got = run_packed(form, ids, *arrays)
    assert np.isnan(got[0][:, :8]).all()
    for ours, clean in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours[:, 16:], clean[:, 16:])


@slow
@each_form
def test_a_query_that_is_nan_passes_nothing_back_if_its_output_is_not_used(form):
    ids, (g, q, k, v) = [0 * INDEX] * 2, draw(form)
    g[:, 20] = 0
    _, *want = run_packed(form, ids, g, q, k, v)
    q[:, 20] = np.nan
    y, *grads = run_packed(form, ids, g, q, k, v)
    assert (np.isnan(y).any((0, 2, 3)) == (INDEX == 20)).all()
    assert_close(grads, want, dtype=FORMS[form][1])


@slow
def test_very_low_scores_beside_a_block_in_which_a_query_sees_nothing():
    ids, (g, q, k, v) = np.int32([INDEX // 12] * 2), draw("cudnn")
    q[..., 0], k[..., 0] = 128, -2.75  # every score is near -124
    with jax.enable_x64():
        y, _, dk, dv = wide(packed_reference(ids, *wide([g, q, k, v])))
    got = run_packed("cudnn", ids, g, q, k, v)
    assert np.isfinite(got[1]).all()
    assert_close([got[0], *got[2:]], [y, dk, dv], dtype=np.float16, terms=0.5)


IDS = np.int32([INDEX // 20, INDEX // 27])
TREES = np.int32(
    [subtree_sizes([(0, 9), (6, 12), (2, 3), (0, 11)]), subtree_sizes([(0, 30), (3, 5)])]
)
TREE = {"subtree_sizes": TREES, "is_causal": True}
CALLS = {
    "tree": TREE,
    "tree with a window": {**TREE, "local_window_size": (4, 0)},
    "tree with a wide window": {**TREE, "local_window_size": (17, 0)},
    "tree with all else": {**TREE, "segment_ids": IDS, "mask": INDEX != 2, "softcap": 1.5},
    "tree with a bias": {**TREE, "bias": normal(1, 4, LENGTH, LENGTH)},
    "tree with dropout": {**TREE, "dropout_rate": 0.3, "dropout_rng": np.uint32([3, 4])},
    "tree with a mask value": {**TREE, "mask_value": -1.0, "local_window_size": (4, 0)},
    "left padding": {"mask": (np.array([[11], [18]]) <= INDEX)[:, None, None], "is_causal": True},
    "holes for each head": {"mask": (normal(1, 4, 1, LENGTH) > 0) | (INDEX < 16)},
    "not causal": {"segment_ids": IDS},
    "window": {"segment_ids": IDS, "local_window_size": (17, 0)},
    "narrow window": {"segment_ids": IDS, "local_window_size": (2, 0)},
    "two-sided window": {"local_window_size": (18, 3)},
    "lengths": {
        **{"query_seq_lengths": np.int32([30, 17]), "key_value_seq_lengths": np.int32([9, 33])},
        **{"segment_ids": IDS, "is_causal": True},
    },
    "causal": {"is_causal": True},
    "offset": {"segment_ids": IDS, "is_causal": True, "query_offset": 3},
    "dropout": {"segment_ids": IDS, "dropout_rate": 0.3, "dropout_rng": np.uint32([3, 4])},
    "cap and bias": {"segment_ids": IDS, "softcap": 1.5, "bias": normal(1, 4, 1, LENGTH)},
    "mask value": {"segment_ids": IDS, "is_causal": True, "mask_value": -1.0},
}


@exhaustive
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_each_way_of_masking(form, name):
    assert_matches(form, functools.partial(both_passes, **CALLS[name]), *draw(form))


@functools.cache
def tree_passes(form, window):
    def run(sizes, *arrays):
        options = {"subtree_sizes": sizes, "is_causal": True, "local_window_size": window}
        return both_passes(FORMS[form][0], **options)(*arrays)

    return quick_jit(run)


@pytest.mark.parametrize(
    ("form", "window"),
    [
        pytest.param(form, window, marks=slow if (form, window) == ("short", 3) else exhaustive)
        for form in FORMS
        for window in (None, 3)
    ],
)
@settings(max_examples=15, deadline=None)
@given(branches=branches(LENGTH))
def test_a_tree_gives_each_token_what_its_own_path_would(form, window, branches):
    (g, q, k, v), (_, dtype, terms, context) = draw(form, ()), FORMS[form]
    rows = paths(branches)
    index = np.array([np.resize(path, LENGTH) for path in rows])
    is_own = np.array([(start <= INDEX) & (start + n > INDEX) for start, n in branches])

    def one_by_one(q, k, v):
        options = {"is_causal": True, "local_window_size": window}
        return plain(q[index], k[index], v[index], **options)[is_own]

    with context():
        got = tree_passes(form, window)(subtree_sizes(branches), g, q, k, v)
    assert_close(got, in_float64(both_passes(one_by_one), g, q, k, v), dtype=dtype, terms=terms)


@exhaustive
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [9, 32])
def test_other_lengths_with_no_batch(form, length):
    ids = np.int32(np.arange(length) // 7)
    assert_matches(form, functools.partial(packed, is_causal=True), ids, *draw(form, (), length))


@exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_vmap_over_rows_that_are_packed_differently(form):
    ids = np.int32([INDEX // 3, INDEX // 27])
    assert_matches(form, lambda op: jax.vmap(packed(op, is_causal=True)), ids, *draw(form))


@exhaustive
def test_a_backward_pass_on_one_row_of_a_mapped_forward_pass():
    def transform(op):
        def run(ids, g, *xs):
            pullback = lambda ids, *xs: jax.vjp(functools.partial(op, segment_ids=ids), *xs)[1]  # noqa: E731
            return jax.lax.map(lambda x: x[0](x[1]), (jax.vmap(pullback)(ids, *xs), g))

        return run

    assert_matches("portable", transform, np.int32([INDEX // 2, INDEX // 27]), *draw("portable"))


@exhaustive
@pytest.mark.parametrize("form", ["portable", "cudnn"])
def test_second_derivatives_in_both_modes(form):
    def transform(op):
        def run(g, q, k, v):
            call = functools.partial(op, segment_ids=IDS, is_causal=True)
            slope = jax.grad(lambda q: jnp.sum(jnp.sin(call(q, k, v))))
            return jax.jvp(slope, [q], [g])[1], jax.vjp(slope, q)[1](g)

        return run

    op, dtype, _, context = FORMS[form]
    with context():
        got = quick_jit(transform(op))(*draw(form))
    assert_close(got, in_float64(transform(plain), *draw(form)), dtype=dtype, terms=LENGTH**0.5)


@exhaustive
@pytest.mark.parametrize("form", ["portable", "cudnn"])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_mesh_over_examples_and_heads_gathers_no_operand(form, kind):
    if jax.default_backend() != "cpu":
        pytest.skip("it needs four devices")
    op, dtype, terms, context = FORMS[form]
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh, spec = jax.make_mesh((2, 2), ("data", "model"), types), jax.P("data", None, "model")
    arrays, specs = (IDS, *draw(form)), (jax.P("data"), *[spec] * 4)
    options = {"is_causal": True, "mask": INDEX != 2}
    run = packed(op, **options)
    if kind == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=spec)
    with jax.set_mesh(mesh), context():
        sharded = jax.device_put(arrays, specs)
        compiled = quick_jit(run).lower(*sharded).compile()
        got = compiled(*sharded)
    # For a scatter XLA gathers a few numbers for each query of a tile, in short rows too.
    for shape in re.findall(r"\[([\d,]+)\]\S* all-gather\(", compiled.as_text()):
        assert not {"8", str(LENGTH)} & set(shape.split(","))
    assert_close(got, in_float64(packed(plain, **options), *arrays), dtype=dtype, terms=terms)


@settings(max_examples=100)
@given(
    length=st.integers(4097, 600_000),
    group=st.integers(1, 32),
    behind=st.none() | st.integers(0, 100_000),
)
def test_a_long_tile_has_all_its_keys_and_few_scores(length, group, behind):
    shapes = (1, length, 8, group, 128), (1, length, 8, 128)
    q, k = (jax.ShapeDtypeStruct(shape, np.float16) for shape in shapes)
    plan = tiles.plan(q, k, behind, 0, portable.BUDGET)
    assert len(plan.bands) <= 4
    assert [0, *(band.last for band in plan.bands)] == [
        *(band.first for band in plan.bands),
        length,
    ]
    for band in plan.bands:
        assert band.width >= min(band.last, math.inf if behind is None else behind + band.rows)
        scores = dict(plan.steps).get("k", 8) * group * band.rows * band.width
        assert scores <= max(2**26, 256 * length)


@settings(max_examples=100)
@given(st.integers(gpu.BLOCKS.longest_whole + 1, 2**21))
def test_a_block_is_whole_tiles_of_cudnn(length):
    size = gpu.BLOCKS.size(length)
    assert size % gpu.TILE == 0
    assert 1024 < size <= 8192


@slow
@pytest.mark.parametrize("name", [pytest.param("cpu", marks=exhaustive), "portable"])
def test_a_scan_over_layers_does_not_keep_the_masks_of_all_tiles(name):
    def loss(scales, x, ids):
        def layer(x, scale):
            return attention(x * scale, x, x, segment_ids=ids, is_causal=True), None

        return jax.lax.scan(jax.checkpoint(layer), x, scales)[0].sum()

    length = 2**16
    shapes = {(2,): "f4", (1, length, 2, 8): "f4", (1, length): "i4"}
    with fx.implementation(name):
        text = jax.jit(jax.grad(loss)).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes.items()))
    found = set(re.findall(r"tensor<([\dx]+)x\w+>", text.as_text()))
    assert max(math.prod(map(int, shape.split("x"))) for shape in found) <= length**2 // 64


def test_the_weights_of_a_long_row_keep_their_digits_in_float16():
    keys = 3 * 2**16  # 1 / keys is subnormal, and would be rounded by 0.4%
    q, k = np.zeros((1, 1, 1), np.float16), np.zeros((keys, 1, 1), np.float16)
    y, _, _, dv = quick_jit(both_passes(attention))(q + 1024, q, k, k + 1)
    np.testing.assert_allclose(wide(y), 1, rtol=2**-10)
    np.testing.assert_allclose(wide(dv), 1024 / keys, rtol=2**-10)


@exhaustive
@pytest.mark.parametrize("masking", ["segment_ids", "mask"])
def test_the_self_test_of_a_long_row_runs_blocks(masking, monkeypatch):
    monkeypatch.setattr(_self_test, "_warned", set())

    def wrong_without_a_mask(q, *args, mask=None, **options):
        return strict_attention(q * (2 if mask is None else 1), *args, mask=mask, **options)

    x = jax.ShapeDtypeStruct((1, 20_011, 2, 8), np.float16)
    masks = {masking: np.ones((1, 20_011), np.int32)}
    call = functools.partial(attention, is_causal=True, **masks)
    with as_on_a_gpu(self_test=True):
        assert chosen(call, x, x, x) == {"cudnn"}
    with (
        as_on_a_gpu(wrong_without_a_mask, self_test=True),
        pytest.warns(KernelWarning, match="off"),
    ):
        assert chosen(call, x, x, x) == {"portable"}


@exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_with_64_bit_integers(form):
    with jax.enable_x64():
        transform = functools.partial(packed, local_window_size=(2**31 - 1, 0))
        assert_matches(form, transform, np.int64(IDS) << 40, *draw(form))


@exhaustive
def test_an_export_with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("b")
    arrays = IDS, *draw("portable")
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in arrays]
    run = jax.jit(packed(FORMS["portable"][0], is_causal=True))
    exported = jax.export.export(run, platforms=["cpu", "cuda", "tpu"])(*shapes)
    want = in_float64(packed(plain, is_causal=True), *arrays)
    assert_close(exported.call(*arrays), want, terms=LENGTH**0.5)


@exhaustive
@pytest.mark.parametrize("name", ["cpu", "portable"])
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}, {"bias": normal(1, 1, 8192)}])
def test_the_scores_of_a_long_row_keep_their_gradients_in_float16(name, options):
    shapes = enumerate([(300, 2, 8)] * 2 + [(8192, 1, 8)] * 2)
    g, q, k, v = (normal(*shape, seed=seed, dtype=np.float16) for seed, shape in shapes)
    arrays = g / 64, q / 1024, k * 1024, v / 64  # a score's gradient is about 1e-7
    with fx.implementation(name):
        got = quick_jit(both_passes(attention, **options))(*arrays)
    want = in_float64(both_passes(plain, **options), *arrays)
    assert_close(got[1], want[1], dtype=np.float16, terms=0.5)
