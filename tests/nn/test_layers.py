"""Each layer against its NNX twin, or against the plain function."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, both_passes, normal

import ferrax as fx
from ferrax import nn, ops

X = normal(2, 3, 4)
MASK = np.array([True, False, True, True])[None, None]


def outputs_and_gradients(layer, x, **kwargs):
    def loss(layer, x):
        y = layer(x, **kwargs)
        return jnp.sum(y * normal(*y.shape, seed=1)), y

    return nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "options", "call"),
    [
        ("Linear", (4, 5), {}, {}),
        ("Linear", (4, 1), {"use_bias": False, "precision": "highest"}, {}),
        ("Linear", (4, 5), {"dtype": jnp.bfloat16}, {}),
        ("Linear", (4, 5), {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}, {}),
        ("LayerNorm", (4,), {}, {}),
        ("LayerNorm", (4,), {"use_bias": False, "epsilon": 0.1}, {}),
        ("LayerNorm", (4,), {"use_scale": False}, {"mask": MASK}),
        ("LayerNorm", (3,), {"reduction_axes": (1, 2), "feature_axes": 1}, {}),
        ("LayerNorm", (12,), {"reduction_axes": [1, 2], "feature_axes": (1, 2)}, {}),
        ("LayerNorm", (4,), {"dtype": jnp.bfloat16}, {}),
        ("PReLU", (), {}, {}),
        ("PReLU", (0.25,), {"dtype": jnp.bfloat16}, {}),
    ],
)
def test_twin(name, args, options, call):
    ours, theirs = (
        getattr(library, name)(
            *args, **options, **({} if name == "PReLU" else {"rngs": nnx.Rngs(0)})
        )
        for library in (nn, nnx)
    )
    assert_close(nnx.state(ours), nnx.state(theirs), terms=0)
    nnx.update(theirs, jax.tree.map(lambda p: p + normal(*p.shape) / 4, nnx.state(theirs)))
    nnx.update(ours, nnx.state(theirs))
    got, want = (outputs_and_gradients(layer, X, **call) for layer in (ours, theirs))
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    dtype = options.get("dtype", np.float32)
    assert_close(got, want, dtype=dtype, terms=X.size if dtype == np.float32 else 0.5)


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "PReLU", "Sequential"])
def test_twins_show_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(library, name).__init__) for library in (nn, nnx))
    assert ours == theirs


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("layer", "plain"),
    [
        (nn.ReLU(), jax.nn.relu),
        (nn.Tanh(), jnp.tanh),
        (nn.Sigmoid(), jax.nn.sigmoid),
        (nn.Swish(), jax.nn.swish),
        (nn.Softmax(), jax.nn.softmax),
        (nn.LogSoftmax(0), lambda x: jax.nn.log_softmax(x, 0)),
        (nn.GELU(approximate=False), lambda x: jax.nn.gelu(x, False)),
        (nn.CELU(0.5), lambda x: jax.nn.celu(x, 0.5)),
        (nn.GLU(), jax.nn.glu),
        *(
            (getattr(nn, layer)(), getattr(jax.nn, function))
            for layer, function in [
                *(("SiLU", "silu"), ("Softplus", "softplus"), ("LogSigmoid", "log_sigmoid")),
                *(("Mish", "mish"), ("SELU", "selu"), ("ReLU6", "relu6")),
                *(("HardSigmoid", "hard_sigmoid"), ("HardSwish", "hard_swish")),
                ("HardTanh", "hard_tanh"),
            ]
        ),
        (nn.Softmax(axis=[0, 1]), lambda x: jax.nn.softmax(x, (0, 1))),
        (nn.LeakyReLU(), lambda x: jax.nn.leaky_relu(x, 0.1)),
        (nn.LeakyReLU(0.3), lambda x: jax.nn.leaky_relu(x, 0.3)),
        (nn.ELU(0.5), lambda x: jax.nn.elu(x, 0.5)),
        (nn.BinaryStep(), lambda x: (x >= 0) * 1.0),
    ],
)
def test_activation(layer, plain):
    g = normal(*jax.eval_shape(plain, X).shape, seed=1)
    want = jax.jit(both_passes(plain))(g, X)
    assert_close((layer.forward(X), layer.backward(g)), want, terms=6)
    assert not layer.grads


def test_a_layer_can_be_checked_on_its_own():
    fx.check(nn.Linear(3, 2, rngs=nnx.Rngs(0)), normal(2, 3), quick=True).assert_ok()


@pytest.mark.slow
def test_layers_train_with_nnx_alone_and_mix_with_its_own():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.Linear(4, 8, rngs=rngs), nn.PReLU(), ops.tanh, nnx.Linear(8, 1, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X) - X[..., :1]) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    history = [step(model, optimizer) for _ in range(60)]
    assert history[-1] < history[0] / 20
    assert abs(model.layers[1].negative_slope[...] - 0.01) > 0.01


def test_mistakes_are_explained():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"expects 3 features.*\(2, 3, 4\)"):
        nn.Linear(3, 2, rngs=rngs)(X)
    with pytest.raises(ValueError, match=r"expects 3 features.*\(2, 3, 4\)"):
        nn.LayerNorm(3, rngs=rngs)(X)
    with pytest.raises(NotImplementedError, match="dot_general"):
        nn.Linear(3, 2, dot_general=lambda *args: None, rngs=rngs)
    with pytest.raises(NotImplementedError, match="axis_name"):
        nn.LayerNorm(3, axis_name="data", rngs=rngs)


def test_sequential_refuses_a_class_and_a_list():
    with pytest.raises(TypeError, match=r"layer 1 is the class ReLU.*ReLU\(\.\.\.\)"):
        nn.Sequential(nn.Tanh(), nn.ReLU)
    with pytest.raises(TypeError, match=r"Sequential\(\*layers\)"):
        nn.Sequential([nn.Tanh(), nn.ReLU()])


def test_sequential_needs_a_function_after_a_recurrent_layer():
    rngs = nnx.Rngs(0)
    gru = nn.GRU(4, 2, recurrent_kernel_init=nnx.initializers.ones, rngs=rngs)
    head = nn.Linear(2, 1, rngs=rngs)
    with pytest.raises(TypeError, match=r"GRU returns \(outputs, state\).*lambda"):
        nn.Sequential(gru, head)
    # A second recurrent layer would start from the first one's final state, and so see the future.
    for pair in ((gru, gru), (gru, ops.leaky_relu), (nn.Sequential(gru), nn.Sequential(gru))):
        with pytest.raises(TypeError, match="GRU returns"):
            nn.Sequential(*pair)
    model = nn.Sequential(gru, lambda outputs, state: outputs, head)
    assert nnx.eval_shape(lambda model: model(X), model).shape == (2, 3, 1)
