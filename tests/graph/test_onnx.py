"""Exported files give the model's outputs under onnxruntime, or nothing is written."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from jax import lax
from onnx_cases import CASES, IDS, IMAGES, ROWS, STEPS, R
from support import assert_close, assert_each_close, normal

import ferrax as fx
from ferrax import models, nn, ops
from ferrax.graph.onnx import _builder, _operators

IN_CI = {"Conv-cropped", "GCNConv", "Llama", "MaxPool"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def _the_same_weights_in_any_order(monkeypatch):
    monkeypatch.setitem(R, "rngs", nnx.Rngs(0))


def run(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_exports(path, model, *args, terms=8, **kwargs):
    """The file is checked on a batch of a size, and floats, that the export did not see."""
    fx.export_onnx(model, *args, path=path, **kwargs)
    onnx.checker.check_model(path, full_check=True)
    fixed = {key: x for key, x in kwargs.items() if isinstance(x, bool)}

    def another(x):
        x = x[[1, 0, 1, 1, 0]]
        return x + normal(*x.shape) if x.dtype == np.float32 else x

    inputs = jax.tree.map(another, (args, {k: x for k, x in kwargs.items() if k not in fixed}))
    if isinstance(model, nnx.Module):
        model.eval()
    want = nnx.jit(lambda owner, args, kwargs: (owner or model)(*args, **kwargs, **fixed))(
        model if isinstance(model, nnx.Module) else None, *inputs
    )
    for got, each in zip(run(path, *jax.tree.leaves(inputs)), jax.tree.leaves(want), strict=True):
        assert got.dtype == each.dtype
        assert_close(got, each, terms=terms if got.dtype.kind == "f" else 0)


def tier(name):
    return [] if name == "MLP" else [pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive]


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in CASES])
def test_each_layer_and_model(name, path):
    build, *args = CASES[name]
    kwargs = args.pop() if isinstance(args[-1], dict) else {}
    model, rng = build(), np.random.default_rng(0)
    # New layers have zeros and ones that would hide a lost bias or scale.
    moved = lambda x: x + rng.uniform(0, 0.02, x.shape).astype(x.dtype)  # noqa: E731
    nnx.update(model, jax.tree.map(moved, nnx.state(model, (nnx.Any(nnx.Param, nnx.BatchStat)))))
    # Rounding grows as the square root of the longest sum, which in ViT is a patch of 768 numbers.
    longest = max((np.prod(x.shape[:-1]) for x in jax.tree.leaves(nnx.state(model))), default=1)
    assert_exports(path, model, *args, terms=max(8, longest**0.5), **kwargs)


def test_no_layer_or_model_lacks_a_case():
    classes = {n for p in (nn, models) for n in p.__all__ if hasattr(getattr(p, n), "eval")}
    assert classes - CASES.keys() == {"Module"}


def control_flow(x):
    x = lax.while_loop(lambda x: jnp.abs(x).sum() > 1, lambda x: x / 2, x)
    branches = [jnp.sin, jnp.cos, jnp.negative]
    return lax.scan(lambda c, i: (lax.switch(i, branches, c), c), x, jnp.arange(4), reverse=True)


def indexing(x):
    at = jnp.argmax(x[0, 0])
    return (
        jnp.take_along_axis(x, jnp.argmin(x, 1, keepdims=True), 1),
        x[:, [0, 3], [2, 1]],
        x[:, ::-2, 1:],
        lax.dynamic_slice_in_dim(x, at + 1, 3, 1),
        lax.dynamic_update_slice_in_dim(x, x[:, :3], at + 1, 1),
        x.at[:, 1:3].set(7.0),
        x.at[:, at + 5, 1:3].set(7.0),
        jax.vmap(lambda x: lax.dynamic_slice(x, x.argmax(0)[:2], (3, 2)))(x),
        x.at[:, jnp.array([1, 1, 9])].add(x[:, :3]),
        *lax.top_k(x, 2),
    )


def sizes(x):
    rows = x.shape[0]
    pairs = jnp.arange(rows * rows) % 3
    return x.mean(0), x.reshape(-1)[: (3 * rows + 1) // 2], pairs, jnp.tile(x, (2, 1)).cumsum(0)


def statistics(x):
    return [op(x, axis=1) for op in (ops.norm, ops.var, ops.std, ops.prod)]


def mapped_statistics(x):
    return [jax.vmap(lambda x, op=op: op(x, axis=0), 2)(x) for op in (ops.norm, ops.std)]


def booleans(x):
    return (x > 0).argmax(1), (x > 0).argmin(1), (x > 1).max(1), (x > -1).min(1)


def elementwise(x):
    tiny = x * 1e-9
    return jnp.expm1(tiny), jnp.log1p(tiny), jnp.exp2(x), x**-3, jnp.round(x), (x > -5).all(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (control_flow, ROWS),
        (indexing, STEPS),
        (sizes, ROWS),
        (statistics, ROWS),
        (mapped_statistics, STEPS),
        (booleans, ROWS),
        (elementwise, ROWS),
    ],
)
def test_plain_jax(fn, x, path):
    assert_exports(path, fn, x)


def test_a_small_probability_keeps_its_digits(path):
    fx.export_onnx(jax.nn.sigmoid, np.float32([0.5, -1]), path=path)
    x = np.float32([-80, -30, -18, -12, 0, 100])
    assert_each_close(run(path, x)[0], 1 / (1 + np.exp(-np.float64(x))))


@pytest.mark.exhaustive
def test_attention_that_is_long_enough_for_tiles(path):
    layer = nn.MultiHeadAttention(2, 8, **R)
    assert_exports(path, layer, normal(2, 2500, 8), is_causal=True, terms=50)


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [5, 2500])
def test_attention_with_a_soft_cap(path, length):
    def model(x):
        return ops.dot_product_attention(x, x, x, is_causal=True, softcap=1.5)

    assert_exports(path, model, normal(2, length, 1, 4), terms=length**0.5)


def test_names_metadata_and_an_output_that_cancels(path):
    def model(batch, scale):
        return {"total": (batch["x"] * scale - batch["x"].mean() * scale).sum()}

    fx.export_onnx(model, {"x": IMAGES}, scale=np.array(3.0), path=path, metadata={"a": "b"})
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in (*session.get_inputs(), *session.get_outputs())]
    assert names == ["input_x", "scale", "output_total"]
    assert session.get_modelmeta().custom_metadata_map == {"a": "b"}


@pytest.mark.slow
def test_an_id_out_of_range_gives_nan(path):
    fx.export_onnx(nn.Embed(10, 3, **R), IDS, path=path)
    (rows,) = run(path, np.array([[9, 10, -1, 0]]))
    assert np.isnan(rows).all(-1).tolist() == [[False, True, True, False]]


def cached():
    layer = nn.MultiHeadAttention(2, 4, decode=True, **R)
    layer.init_cache((2, 9, 4))
    return layer


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jnp.sort, "no ONNX translation for sort"),
        (lambda: lambda x: ops.i0(x), r"for bessel_i0e, in i0, at .*test_onnx.py:\d+"),
        (lambda: nn.Linear(4, 2, dtype=jnp.bfloat16, **R), "bfloat16.*dtype=float32"),
        (lambda: lambda x: ops.dropout(x, jax.random.key(0), 0.5), "random numbers"),
        (lambda: lambda x: x / len(x), "symbolic_batch=False"),
        (lambda: nn.Linear(3, 2, **R), "expects 3 features"),
        (lambda: lambda x: x * jnp.nan, "no finite number"),
        (cached, "changes the model's cache"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(build, message, path):
    path.write_text("old")
    with pytest.raises((ValueError, RuntimeError), match=message):
        fx.export_onnx(build(), STEPS, path=path)
    assert path.read_text() == "old"


def test_a_slightly_wrong_translation_is_not_written(path, monkeypatch):
    def wrong(b, out, x, **_):
        return b.op("Mul", b.op("Tanh", x), b.constant(np.array(1.0002, np.float32)))

    monkeypatch.setitem(_operators.OPERATORS, "tanh", wrong)
    with pytest.raises(RuntimeError, match="output is off by"):
        fx.export_onnx(jnp.tanh, ROWS, path=path)
    assert not path.exists()


def test_weights_past_the_limit_of_a_file(path, monkeypatch):
    monkeypatch.setattr(_builder, "_MOST_BYTES", 40)
    with pytest.raises(ValueError, match="holds under 2 GiB"):
        fx.export_onnx(lambda x: x @ np.ones((4, 3), np.float32), ROWS, path=path)
