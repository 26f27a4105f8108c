"""Adapters compute what the merged kernel would, train alone, and cost no array of its size."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import nn, ops
from ferrax.nn.lora import adapted_layers


class Net(nnx.Module):
    def __init__(self, library, **options):
        rngs = nnx.Rngs(0)
        self.attention = library.MultiHeadAttention(2, 6, decode=False, rngs=rngs, **options)
        self.last = library.Linear(6, 5, rngs=rngs, **options)

    def __call__(self, x):
        return self.last(self.attention(x))


def with_random_adapters(model, **options):
    nn.add_lora(model, rank=2, alpha=3, rngs=nnx.Rngs(1), **options)
    for i, layer in enumerate(adapted_layers(model).values()):
        layer.lora.lora_b[...] = jnp.asarray(normal(*layer.lora.lora_b.shape, seed=i))
    return model


def run(model, x):
    return quick_jit(lambda model: model(x))(model)


@pytest.mark.slow
@pytest.mark.parametrize("library", [nn, nnx], ids=["ferrax", "flax"])
def test_an_adapted_model_is_the_plain_one_with_updated_kernels(library):
    x, plain, model = normal(2, 3, 6), Net(nnx), with_random_adapters(Net(library))
    layers = adapted_layers(model)
    assert len(layers) == 5
    for name, layer in layers.items():
        twin = getattr(plain.attention, name[10:]) if "." in name else plain.last
        update = 1.5 * np.asarray(layer.lora.lora_a[...]) @ np.asarray(layer.lora.lora_b[...])
        twin.kernel[...] += update.reshape(twin.kernel.shape)
    assert_close(run(model, x), run(plain, x), terms=6)
    nn.merge_lora(model)
    assert_close(run(model, x), run(plain, x), terms=6)
    assert type(model.last) is library.Linear
    assert not nnx.state(model, nnx.LoRAParam)


@pytest.mark.slow
def test_a_new_adapter_changes_no_output_and_keeps_half_precision():
    layer = nn.Linear(6, 5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = normal(3, 6, dtype=jnp.bfloat16)
    before = run(layer, x)
    nn.add_lora(layer, rngs=nnx.Rngs(1))
    after = run(layer, x)
    assert (after.dtype, layer.lora.lora_a.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(after, before)


@pytest.mark.slow
def test_a_seed_gives_the_numbers_of_one_draw_in_the_adapters_shape():
    nn.add_lora(layer := nn.Linear(4, 3, rngs=nnx.Rngs(0)), rank=2, rngs=nnx.Rngs(1))
    want = jax.random.uniform(nnx.Rngs(1).params(), (4, 2), jnp.float32, -0.5, 0.5)
    np.testing.assert_array_equal(layer.lora.lora_a[...], want)


def test_stacked_layers_get_stacked_adapters():
    stack = nnx.vmap(lambda key: nn.Linear(4, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    with_random_adapters(stack)
    assert stack.lora.lora_a.shape == (3, 4, 2)
    through = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    adapted = through(normal(2, 4), stack)
    nn.merge_lora(stack)
    assert_close(through(normal(2, 4), stack), adapted, terms=12)


@pytest.mark.slow
def test_fit_trains_only_the_adapters_unless_told_otherwise():
    def changed(**options):
        model = with_random_adapters(nn.Linear(3, 2, rngs=nnx.Rngs(0)))
        before = {path: np.array(x[...]) for path, x in nnx.to_flat_state(nnx.state(model))}
        data, optimizer = (normal(4, 3), normal(4, 2)), optax.adamw(0.1)
        fx.fit(model, data, loss=fx.losses.mse, optimizer=optimizer, progress=False, **options)
        after = nnx.to_flat_state(nnx.state(model))
        return {path[-1] for path, x in after if np.any(x[...] != before[path])}

    assert changed(epochs=1) == {"lora_a", "lora_b"}
    assert changed(epochs=1, frozen="kernel") == {"lora_a", "lora_b", "bias"}


def test_merging_leaves_alone_a_layer_that_shares_the_kernel():
    model = nn.Sequential(*(nn.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2)))
    first, second = model.layers
    second.kernel, before = first.kernel, np.asarray(first.kernel[...])
    nn.merge_lora(with_random_adapters(model, targets="layers.0"))
    np.testing.assert_array_equal(second.kernel[...], before)
    assert np.all(first.kernel[...] != before)


def test_the_gradient_holds_no_array_of_the_kernels_shape_and_saves_no_wide_one():
    x, kernel, a, b = normal(5, 7), normal(7, 11), normal(7, 2), normal(2, 11)

    def products(argnums):
        gradient = jax.grad(lambda *xs: jnp.sum(ops.lora(*xs) ** 2), argnums)
        text = jax.jit(gradient).lower(x, kernel, a, b).as_text()
        return set(re.findall(r"dot_general.*-> tensor<(\w+)xf32>", text))

    assert not {"7x11", "11x7"} & products((0, 2, 3))
    assert {"7x11", "11x7"} & products((1,))
    saved = jax.eval_shape(lambda *xs: jax.vjp(ops.lora, *xs)[1], x, kernel, a, b)
    shapes = [(2, 11), (5, 2), (5, 7), (7, 2), (7, 11)]
    assert sorted(leaf.shape for leaf in jax.tree.leaves(saved)) == shapes


def test_the_gated_activation_saves_its_inputs_and_keeps_its_tails():
    gate, x = np.float32([-60, -20, 0, 20]), np.float32([2, 3, 4, 5])
    saved = jax.eval_shape(lambda *xs: jax.vjp(ops.gated_activation, *xs)[1], gate, x)
    assert len(jax.tree.leaves(saved)) == 2
    got = quick_jit(jax.grad(lambda *xs: ops.gated_activation(*xs).sum(), (0, 1)))(gate, x)
    want = in_float64(jax.grad(lambda g, x: jnp.sum(jax.nn.silu(g) * x), (0, 1)), gate, x)
    np.testing.assert_allclose(got, want, rtol=8 * np.finfo(np.float32).eps)


@pytest.mark.slow
def test_targets_match_whole_parts_of_a_path():
    model = Net(nn)
    nn.add_lora(model, targets=["query", "attention.out"], rngs=nnx.Rngs(0))
    assert sorted(adapted_layers(model)) == ["attention.out", "attention.query"]
    with pytest.raises(ValueError, match=r"'quer', which matches no layer.*key, last, out"):
        nn.add_lora(model, targets="quer", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"attention\.out already has an adapter"):
        nn.add_lora(model, rngs=nnx.Rngs(0))
    assert len(adapted_layers(model)) == 2


@pytest.mark.slow
def test_a_layer_that_would_ignore_its_adapter_gets_none():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * x @ self.kernel[...]

    rngs = nnx.Rngs(0)
    layers = nn.GRU(2, 2, rngs=rngs), Doubled(2, 2, rngs=rngs), nn.Linear(2, 2, rngs=rngs)
    model = nn.Sequential(*layers)
    with pytest.warns(UserWarning, match=r"^layers.1 cannot take an adapter"):
        nn.add_lora(model, rngs=rngs)
    assert list(adapted_layers(model)) == ["layers.2"]
    with pytest.raises(ValueError, match="no adapters to merge"):
        fx.nn.merge_lora(layers[0])


class Scaled(nn.Linear):
    def __call__(self, x):
        return 2 * x @ (self.kernel[...] / jnp.linalg.norm(self.kernel[...]))


class Both(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) + nnx.Linear.__call__(self, x) ** 2


class Tied(nnx.Module):
    def __init__(self, size, _, *, rngs):
        self.first, self.other = (nnx.Linear(size, size, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        return self.other(self.first(x)) @ self.first.kernel[...].T

    def clear(self):
        self.first.kernel[...] = jnp.zeros(self.first.kernel.shape)


class Unregistered(Tied, pytree=False):
    @nnx.jit
    def __call__(self, x):
        return x @ self.weight + self.other(x)

    @property
    def weight(self):
        return self.first.kernel[...]


def times_kernel(x, layer):
    return x @ layer.kernel[...]


class Indirect(Tied):
    def __call__(self, x):
        return sum(times_kernel(x, layer) for layer in (self.first, self.other))


class Decoder(nnx.Module):
    def __call__(self, x, layer):
        return x @ layer.kernel[...].T


class Passed(Tied):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.decode = Decoder()

    def __call__(self, x):
        return self.decode(self.other(self.first(x)), self.first)

    def variable(self):
        return self.other.kernel


@pytest.mark.slow
def test_a_write_to_a_kernel_that_a_method_returned_is_not_lost():
    model = Passed(3, 3, rngs=nnx.Rngs(0))
    nn.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match=r"Assign to layer\.kernel"):
        model.variable()[...] = jnp.ones((3, 3))
    model.other.kernel[...] = jnp.ones((3, 3))
    np.testing.assert_array_equal(model.variable()[...], 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Scaled, Both, Tied, Unregistered, Indirect, Passed])
def test_a_module_that_reads_a_kernel_itself_sees_the_adapter(kind):
    x, model, plain = normal(4, 3), kind(3, 3, rngs=nnx.Rngs(0)), kind(3, 3, rngs=nnx.Rngs(0))
    nn.add_lora(model, rank=2, alpha=4, rngs=nnx.Rngs(1))
    layers = adapted_layers(model)
    twins = {".".join(path): layer for path, layer in nnx.iter_modules(plain)}
    for path, layer in layers.items():
        layer.lora.lora_b[...] = jnp.asarray(normal(2, 3) / 4)
        twins[path].kernel[...] += 2 * layer.lora.lora_a[...] @ layer.lora.lora_b[...]
    gradient = fx.compile(fx.grad(lambda model: model(x).sum()))
    got, want = (dict(nnx.to_flat_state(gradient(m))) for m in (model, plain))
    for path, layer in layers.items():
        at = tuple(filter(None, path.split(".")))
        slope = 2 * layer.lora.lora_a[...].T @ want[*at, "kernel"][...]
        assert_close(got[*at, "lora", "lora_b"][...], slope, terms=12)
    assert_close(model(x), plain(x), terms=12)
    nn.merge_lora(model)
    assert type(model) is kind
    assert_close(model(x), plain(x), terms=12)


@pytest.mark.slow
def test_fit_trains_the_adapter_of_a_subclass_and_leaves_its_kernel():
    model, x = nn.Sequential(Both(3, 3, rngs=nnx.Rngs(0))), normal(8, 3)
    before = model.layers[0].kernel[...]
    nn.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    options = {"loss": fx.losses.mse, "optimizer": optax.adam(1e-3), "progress": False}
    loss = fx.fit(model, (x, x), epochs=3, **options)["loss"]
    assert loss[-1] < loss[0]
    np.testing.assert_array_equal(model.layers[0].kernel[...], before)


@pytest.mark.slow
def test_a_method_that_writes_a_kernel_sets_what_the_layer_computes():
    model = with_random_adapters(Tied(3, 3, rngs=nnx.Rngs(0)))
    model.clear()
    np.testing.assert_allclose(model.first(jnp.eye(3)), 0, atol=1e-5)


def test_a_normalized_kernel_gets_no_adapter():
    model = nnx.WeightNorm(nn.Linear(2, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="layer_instance cannot take an adapter"):
        nn.add_lora(model, targets="layer_instance", rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_fit_refuses_a_loss_that_goes_around_an_adapter():
    model = nn.Sequential(*(nn.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(3)))
    nn.add_lora(model, 2, rngs=nnx.Rngs(0))
    first, second, _ = model.layers

    def objective(model, batch):  # the third layer is not used at all, which is no fault
        return (model.layers[0](batch) @ model.layers[1].kernel[...]).sum()

    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": 4, "progress": False}
    with pytest.raises(ValueError, match=r"reads layers\.1\.kernel itself"):
        fx.fit(model, normal(4, 3), objective=objective, **options)
    fx.fit(model, normal(4, 3), objective=lambda m, x: m.layers[0](x).sum(), **options)
    assert first.lora.lora_b[...].any()
    assert not second.lora.lora_b[...].any()
