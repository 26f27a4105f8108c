import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import losses, nn, ops

X, Y = normal(8, 4), np.arange(8) % 3


def build(library, activation):
    rngs = nnx.Rngs(0)
    model = library.Sequential(
        library.Linear(4, 6, rngs=rngs),
        library.LayerNorm(6, rngs=rngs),
        activation,
        library.Linear(6, 3, rngs=rngs),
    )
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


def step(model, optimizer, x, y):
    loss, grads = fx.value_and_grad(lambda m: losses.cross_entropy(m(x), y))(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"donate": True}, {"backend": "cpu"}])
def test_a_step_is_traced_once_and_follows_flax(options):
    traces = []
    ours = fx.compile(**options)(lambda *args: traces.append(1) or step(*args))

    @nnx.jit
    def theirs(model, optimizer, x, y):
        loss = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean()  # noqa: E731
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    a, b = build(nn, nn.Tanh()), build(nnx, jnp.tanh)
    assert_close([ours(*a, X, Y) for _ in range(5)], [theirs(*b, X, Y) for _ in range(5)], terms=40)
    assert_close(nnx.state(a[0]), nnx.state(b[0]), terms=40)
    assert len(traces) == 1


@pytest.mark.parametrize("by_keyword", [False, True])
def test_state_is_donated_and_data_is_not(by_keyword):
    (model, optimizer), x = build(nn, nn.ReLU()), jnp.asarray(X)
    kernel, moment = model.layers[0].kernel.get_value(), jax.tree.leaves(optimizer)[0]
    compiled = fx.compile(step, donate=True)
    if by_keyword:
        compiled(model, optimizer=optimizer, x=x, y=Y)
    else:
        compiled(model, optimizer, x, Y)
    assert [kernel.is_deleted(), moment.is_deleted(), x.is_deleted()] == [True, True, False]
    assert np.isfinite(model(x)).all()


def test_plain_pytrees_with_optax():
    tx, params = optax.sgd(0.25), {"w": jnp.array(0.0)}

    @fx.compile(static_argnames="target")
    def update(params, state, target):
        grads = fx.grad(lambda p, *, goal: losses.mse(p["w"], goal))(params, goal=float(target))
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    assert update(params, tx.init(params), target="4")[0] == {"w": 2}


def test_a_compiled_module_sees_new_weights():
    layer = nn.Linear(4, 1, rngs=nnx.Rngs(0))
    for compiled in (fx.compile(layer), fx.compile(layer.__call__)):
        compiled(X)
        layer.bias[...] += 1
        assert_close(compiled(X), layer(X), terms=4)


def test_a_method_can_be_decorated():
    class Counter(nn.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.array(0))

        @fx.compile(static_argnums=1)
        def add(self, word):
            self.count[...] += len(word)

    counter = Counter()
    counter.add("abc")
    assert counter.count[...] == 3


def test_lower_gives_one_program_and_runs_nothing():
    model, optimizer = build(nn, nn.ReLU())
    text = fx.compile(step).lower(model, optimizer, X, Y).as_text(debug_info=True)
    assert "ferrax.layer_norm.backward" in text
    assert optimizer.step[...] == 0


@pytest.mark.slow
def test_backend_moves_the_model_and_the_data():
    here, there = jax.devices("cpu")[:2]
    model, optimizer = build(nn, nn.ReLU())
    loss = fx.compile(step, backend=there)(model, optimizer, jax.device_put(X, here), Y)
    assert loss.devices() == model.layers[0].kernel[...].devices() == {there}


@pytest.mark.parametrize(("backend", "extra"), [("tpu", "jax.tpu."), ("gpu", "jax.cuda13.")])
def test_a_missing_backend_says_how_to_install_it(backend, extra):
    if jax.default_backend() == backend:
        pytest.skip("it is there")
    with pytest.raises(RuntimeError, match=f'pip install "{extra}"'):
        fx.compile(step, backend=backend)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="Unknown back end 'cdua'"):
        fx.compile(step, backend="cdua")
    with pytest.raises(TypeError, match="Pass that argument by position"):
        fx.grad(ops.relu)(x=1.0)


@pytest.mark.slow
def test_grad_with_aux_several_arguments_and_changed_state():
    norm, layer = nnx.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0)), nn.Linear(4, 1, rngs=nnx.Rngs(0))

    def loss(layer, x, *, norm):
        return layer(x).sum(), norm(x).shape[0]

    (grads, dx), rows = fx.grad(loss, (0, -1), has_aux=True)(layer, X, norm=norm)
    assert rows == 8
    assert_close(grads["kernel"][...], X.sum(0)[:, None], terms=8)
    assert_close(dx, np.tile(layer.kernel[...].T, (8, 1)))
    assert_close(norm.mean[...], X.mean(0), terms=8)


def test_grad_of_some_parameters():
    only_bias = nnx.DiffState(0, nnx.PathContains("bias"))
    assert list(fx.grad(lambda m: m(X).sum(), only_bias)(nn.Linear(4, 1, rngs=nnx.Rngs(0)))) == [
        "bias"
    ]
