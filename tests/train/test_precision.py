"""`precision=` reaches the matrix products, and `frozen=` the batch norms, of any model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import models, nn
from ferrax.graph.ir.jaxprs import equations
from ferrax.train import EquinoxModel, LinenModel, in_precision
from ferrax.train.loop._precision import cast_inputs

X, IDS, IMAGES = normal(8, 4), np.ones((2, 3), np.int32), normal(2, 8, 8, 3)
SIZES = {"features": 8, "mlp_features": 8, "num_heads": 2, "num_layers": 1}
KEY = jax.random.key(0)


def products(model, x, precision):
    """The dtype of each product's operands. An op stands for the products within it."""
    graphdef, state = nnx.split(model)

    def call(state, x):
        return in_precision(nnx.merge(graphdef, state, copy=True), precision)(x)

    traced = jax.make_jaxpr(call)(state, x)
    found = []
    for outer in equations(traced, lambda step: step.primitive.name != "custom_vjp_call"):
        inner = equations(outer.params["call_jaxpr"]) if "bwd" in outer.params else [outer]
        if {"dot_general", "conv_general_dilated"} & {step.primitive.name for step in inner}:
            floats = [v.aval.dtype for v in outer.invars if v.aval.ndim > 1]
            found.append(jnp.result_type(*floats).name)
    return found


def llama(**options):
    return models.Llama(models.LlamaConfig(9, **SIZES), **options)


def with_lora(rngs):
    nn.add_lora(model := llama(rngs=rngs, remat=True), rngs=rngs)
    return model


def under_a_head(rngs):
    encoder = models.Bert(models.BertConfig(9, **SIZES), rngs=rngs)
    return nn.Sequential(encoder, nn.Linear(8, 2, rngs=rngs))


READY_MADE = {
    "GPT": (lambda rngs: models.GPT(9, context_length=4, **SIZES, rngs=rngs), IDS),
    "Llama": (lambda rngs: llama(rngs=rngs), IDS),
    "Llama in float32": (lambda rngs: llama(dtype=jnp.float32, rngs=rngs), IDS),
    "Llama in bfloat16": (lambda rngs: llama(param_dtype=jnp.bfloat16, rngs=rngs), IDS),
    "LoRA": (with_lora, IDS),
    "Bert": (under_a_head, IDS),
    "ViT": (
        lambda rngs: models.ViT(
            models.ViTConfig(image_size=(8, 8), patch_size=(4, 4), **SIZES), 2, rngs=rngs
        ),
        IMAGES,
    ),
    "ResNet": (lambda rngs: models.ResNet(18, 2, rngs=rngs), IMAGES),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READY_MADE)
def test_a_ready_made_model_computes_in_the_precision(name):
    build, x = READY_MADE[name]
    assert set(products(nnx.eval_shape(lambda: build(nnx.Rngs(0))), x, "float16")) == {"float16"}


class Layers(linen.Module):
    dtypes: tuple

    @linen.compact
    def __call__(self, x):
        for dtype in self.dtypes:
            x = linen.Dense(4, dtype=dtype)(linen.LayerNorm()(x) + jnp.ones((1, 4)))
        return x


def of_nnx(dtypes):
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(4, 4, dtype=dtype, rngs=rngs) for dtype in dtypes]
    return nnx.Sequential(nnx.LayerNorm(4, rngs=rngs), *layers)


def of_linen(dtypes):
    return LinenModel(Layers(dtypes), jax.eval_shape(Layers(dtypes).init, KEY, X))


@pytest.mark.slow
@pytest.mark.parametrize("build", [of_nnx, of_linen])
@pytest.mark.parametrize(
    ("dtypes", "want"),
    [
        ((jnp.float32,), ["float32"]),
        ((None, jnp.float32), ["float16", "float32"]),
        ((jnp.float32, jnp.float32), ["float16", "float16"]),
        ((jnp.bfloat16, jnp.float32), ["float16", "float32"]),
    ],
)
def test_a_layer_keeps_a_dtype_that_is_not_the_whole_models(build, dtypes, want):
    assert products(build(dtypes), X, "float16") == want


def equinox_net():
    norm = eqx.nn.BatchNorm(4, "batch", mode="ema")
    layers = [eqx.nn.Linear(4, 4, key=KEY), norm, eqx.nn.Linear(4, 4, key=KEY)]
    return EquinoxModel(*eqx.nn.make_with_state(eqx.nn.Sequential)(layers))


class Tied(nnx.Module):
    def __init__(self):
        self.table = nnx.Embed(5, 4, rngs=nnx.Rngs(0))
        self.kernels = nnx.data([nnx.Param(jnp.eye(4))])

    def __call__(self, ids):
        return self.table.attend(self.table(ids) @ self.kernels[0][...])


@pytest.mark.slow
def test_equinox_layers_embeddings_and_bare_parameters():
    assert products(equinox_net(), X, "bfloat16") == ["bfloat16"] * 2
    assert products(Tied(), IDS, "bfloat16") == ["bfloat16"] * 2


class Bare(nnx.Module):
    def __init__(self):
        self.w, self.heads = nnx.Param(jnp.eye(4)), of_nnx([jnp.float32] * 2)

    def __call__(self, x):
        return self.heads(x @ self.w[...])


class BareLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        w = self.param("w", lambda _: jnp.eye(4)).astype(x.dtype)
        return Layers([jnp.float32] * 2)(x @ w)


@pytest.mark.slow
def test_float32_heads_on_bare_parameters_keep_their_dtype():
    for model in Bare(), LinenModel(BareLinen(), BareLinen().init(KEY, X)):
        assert products(model, X.astype("float16"), "float16") == ["float16", "float32", "float32"]


def test_a_real_layer_keeps_the_imaginary_part_of_its_input():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    assert_close(in_precision(layer, "bfloat16")(1j * X).imag, X @ layer.kernel[...], terms=4)


def fit(model, data=(X, X), **options):
    defaults = {"loss": fx.losses.mse, "optimizer": optax.sgd(0.1), "epochs": 1, "progress": False}
    return fx.fit(model, data, **defaults | options)


@pytest.mark.slow
def test_fit_warns_if_the_models_own_code_undoes_the_precision():
    class Widening(Tied):
        def __call__(self, x):
            return x.astype(jnp.float32) @ self.kernels[0][...]

    with pytest.warns(UserWarning, match="reached none of the model's matrix products"):
        fit(Widening(), precision="bfloat16")


class Lookup(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(jnp.zeros(400))

    def __call__(self, x):
        return self.table[...][x[:, 0].astype(int)]


class LinenLookup(linen.Module):
    @linen.compact
    def __call__(self, x):
        return self.param("table", lambda _: jnp.zeros(400))[jnp.round(x[:, 0]).astype(int)]


class EquinoxLookup(eqx.Module):
    table: jax.Array

    def __call__(self, x):
        return self.table[jax.jit(lambda x: x[0].astype(int))(x)]


@pytest.mark.exhaustive
def test_ids_in_a_column_of_floats_are_not_rounded():
    x = np.full((2, 2), 301, np.float32)
    in_linen = LinenModel(LinenLookup(), LinenLookup().init(KEY, x))
    for model in Lookup(), in_linen, EquinoxModel(EquinoxLookup(jnp.zeros(400))):
        fit(model, (x, np.ones(2)), precision="bfloat16")
        (table,) = jax.tree.leaves(nnx.state(model, nnx.Param))
        assert np.flatnonzero(table).tolist() == [301]


@pytest.mark.slow
def test_only_an_input_that_holds_ids_is_left_uncast():
    inputs = cast_inputs(lambda x: (x[0].astype(int), 2 * x[1]), (X, X), jnp.dtype("bfloat16"))
    assert [x.dtype.name for x in inputs] == ["float32", "bfloat16"]


class Normalized(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, name="first")(x)
        x = linen.BatchNorm(name="second")(x, not train)
        return linen.Dense(4)(x), linen.BatchNorm(not train, name="trained")(x)


@pytest.mark.slow
def test_a_frozen_linen_batch_norm_uses_and_keeps_its_statistics():
    model = LinenModel(Normalized(), Normalized().init(KEY, X, False))
    options = {"loss": lambda p, t: fx.losses.mse(p[0], t)}
    want = fx.evaluate(model, (X + 3, X), **options)["loss"]
    history = fit(model, (X + 3, X), frozen=["params.first", "params.second"], **options)
    moved = {name: bool(x["mean"].any()) for name, x in model.variables["batch_stats"].items()}
    assert moved == {"first": False, "second": False, "trained": True}
    assert_close(history["loss"][0], want, terms=32)


@pytest.mark.slow
def test_a_frozen_equinox_batch_norm_uses_and_keeps_its_statistics():
    fit(model := equinox_net(), precision="bfloat16")
    before, want = model.state, fx.evaluate(model, (X + 3, X), loss=fx.losses.mse)["loss"]
    history = fit(model, (X + 3, X), frozen="params.layers.1")
    assert eqx.tree_equal(model.state, before)
    assert_close(history["loss"][0], want, terms=32)


@pytest.mark.slow
def test_a_batch_norm_without_parameters_is_frozen_with_the_module_around_it():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_bias=False, use_scale=False, rngs=rngs)
    body = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm)
    fit(nnx.Sequential(body, nnx.Linear(4, 4, rngs=rngs)), frozen=body)
    assert not norm.mean[...].any()
