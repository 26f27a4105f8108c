"""The interpreter and its stand-ins, against plain JAX in float64 on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo import compiled_for
from support import assert_close, both_passes, in_float64, normal

from ferrax import ops

_EXHAUSTIVE = pytest.mark.exhaustive


def executed(gpu, fn, *args, terms, dtype=np.float32, reference=None):
    program = compiled_for(gpu, fn, *args)
    assert_close(program(*args), in_float64(reference or fn, *args), terms=terms, dtype=dtype)
    return program


def product(a, b):
    return jnp.matmul(a, b)


# A function, the shapes of its arguments, and what the call of cuBLAS must then hold.
_A, _B = (24, 40), (40, 32)
PRODUCTS = {
    "plain": (product, [_A, _B], {"epilogue": "DEFAULT", "beta": 0, "alpha_real": 1}),
    "transposed": (
        lambda a, b: a.T @ b.T,
        [_A[::-1], _B[::-1]],
        {"lhs_contracting_dimensions": ["0"]},
    ),
    "scaled": (lambda a, b: a @ b * 0.25, [_A, _B], {"alpha_real": 0.25}),
    "accumulated": (lambda a, b, c: a @ b + c, [_A, _B, (24, 32)], {"beta": 1}),
    "bias": (lambda a, b, c: a @ b + c[None], [_A, _B, (32,)], {"epilogue": "BIAS"}),
    "bias, transposed": (
        lambda a, b, c: (a @ b + c[:, None]).T,
        [_A, (40, 24), (24,)],
        {"epilogue": "BIAS"},
    ),
    "relu": (lambda a, b: jnp.maximum(a @ b, 0), [_A, _B], {"epilogue": "RELU"}),
    "bias, relu": (
        lambda a, b, c: jnp.maximum(a @ b + c[None], 0),
        [_A, _B, (32,)],
        {"epilogue": "BIAS_RELU"},
    ),
    "gelu": (lambda a, b: jax.nn.gelu(a @ b), [_A, _B], {"epilogue": "GELU"}),
    "bias, gelu": (
        lambda a, b, c: jax.nn.gelu(a @ b + c[None]),
        [_A, _B, (32,)],
        {"epilogue": "BIAS_GELU"},
    ),
    "accumulated, bias": (
        lambda a, b, c, d: a @ b + c[None] + d,
        [_A, _B, (32,), (24, 32)],
        {"epilogue": "BIAS", "beta": 1},
    ),
    "batched": (product, [(3, *_A), (3, *_B)], {"lhs_batch_dimensions": ["0"]}),
    "batched in the middle": (
        functools.partial(jnp.einsum, "ibk,jbk->bji"),
        [(24, 3, 40), (32, 3, 40)],
        {"rhs_batch_dimensions": ["1"]},
    ),
}


def settings(call):
    config = call.attributes["backend_config"]["gemm_backend_config"]
    return config | config["dot_dimension_numbers"]


@pytest.mark.parametrize("name", PRODUCTS)
def test_cublas(name):
    fn, shapes, wanted = PRODUCTS[name]
    args = [normal(*shape, seed=i) / 2 for i, shape in enumerate(shapes)]
    (call,) = executed("t4", fn, *args, terms=1 + 40**0.5 / 16).library_calls
    assert wanted.items() <= settings(call).items()


def test_cublas_with_a_bias_for_columns_that_xla_has_padded():
    args = [normal(*shape, dtype=np.float16) for shape in (_A, (40, 5), (5,))]
    (call,) = executed(
        "t4", PRODUCTS["bias"][0], *args, terms=1 / 8, dtype=np.float16
    ).library_calls
    assert (call.shape[0].sizes, settings(call)["epilogue"]) == ((24, 8), "BIAS")


@pytest.mark.parametrize(
    "geometry",
    [
        {"window_strides": (2, 1), "padding": [(1, 1), (0, 0)], "rhs_dilation": (1, 2)},
        pytest.param({"window_strides": (1, 1), "padding": [(2, 0), (0, 1)]}, marks=_EXHAUSTIVE),
        pytest.param(
            {"window_strides": (1, 1), "padding": [(1, 1)] * 2, "lhs_dilation": (2, 2)},
            marks=_EXHAUSTIVE,
        ),
    ],
)
def test_cudnn_convolutions(geometry):
    conv = functools.partial(jax.lax.conv_general_dilated, **geometry)
    x, kernel = normal(2, 3, 9, 8), normal(5, 3, 3, 2)
    g = normal(*jax.eval_shape(conv, x, kernel).shape)
    program = executed("h100", both_passes(conv), g, x, kernel, terms=1 + g[:, 0].size ** 0.5 / 16)
    assert len(program.library_calls) == 3


def plain_attention(q, k, v, visible):
    scores = jnp.einsum("btnd,bsnd->bnts", q, k.repeat(2, 2)) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bnts,bsnd->btnd", weights, v.repeat(2, 2))


_QUERY, _KEY = np.indices((128, 128))
_LENGTHS = np.array([128, 37], np.int32)


@pytest.mark.parametrize(
    ("options", "visible", "mask_type"),
    [
        (
            {"is_causal": True, "local_window_size": (7, 0)},
            (_KEY <= _QUERY) & (_QUERY - _KEY <= 7),
            "CAUSAL",
        ),
        pytest.param({}, True, "NO_MASK", marks=_EXHAUSTIVE),
        pytest.param(
            {"key_value_seq_lengths": _LENGTHS},
            _LENGTHS.reshape(2, 1, 1, 1) > _KEY,
            "PADDING",
            marks=_EXHAUSTIVE,
        ),
        pytest.param(
            {"key_value_seq_lengths": _LENGTHS, "is_causal": True},
            (_LENGTHS.reshape(2, 1, 1, 1) > _KEY) & (_KEY <= _QUERY),
            "PADDING_CAUSAL",
            marks=_EXHAUSTIVE,
        ),
    ],
    ids=["window", "no mask", "lengths", "causal with lengths"],
)
def test_cudnn_attention(options, visible, mask_type):
    args = [normal(2, 128, n, 16, seed=i, dtype=jnp.bfloat16) for i, n in enumerate((4, 4, 2, 2))]
    ours = both_passes(ops.dot_product_attention, **options)
    plain = both_passes(plain_attention, visible=visible)
    # The output, the slopes of the scores and the result are each rounded by half an eps.
    program = executed("h100", ours, *args, terms=1.5 / 8, dtype=jnp.bfloat16, reference=plain)
    configs = [
        c.attributes["backend_config"]["cudnn_fmha_backend_config"] for c in program.library_calls
    ]
    assert [config["mask_type"] for config in configs] == [mask_type] * 2


def test_instructions_that_the_steps_do_not_reach():
    def fn(x, n):
        exact = jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST)
        branches = [jnp.ceil, lambda x: jax.lax.round(jnp.floor(x * 2) / 2), lambda x: x[::-1]]
        return (
            exact,
            [jax.lax.switch(i, branches, x) for i in n[2:5]],
            [
                jax.lax.div(n, n[0]),
                jax.lax.rem(n, n[0]),
                n ^ n[0],
                jax.lax.shift_right_logical(n, n[3:4]),
            ],
            jax.lax.pad(x, x[0, 0], [(-1, 2, 1), (1, -2, 0)]),
            x.at[n].add(x[0]),
            x.at[n].get(mode="clip"),
            x.argmax(1),
        )

    x, n = normal(6, 8), np.array([-4, 9, 0, 1, 2, 2, -7], np.int32)
    got, want = compiled_for("t4", fn, x, n)(x, n), jax.jit(fn)(x, n)
    assert_close(got[0], np.exp(x.astype(float)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2**-23), got[1:], want[1:])


@pytest.fixture(scope="module")
def small():
    args = normal(*_A), normal(*_B)
    return compiled_for("t4", lambda a, b: jnp.where((y := a @ b) < 1, jnp.exp(y), y), *args), args


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" exponential(", " cbrt(", "instruction cbrt"),
        ("direction=LT", "direction=UP", "direction UP"),
        ("direction=LT", "direction=LT, type=TOTALORDER", "attribute type"),
        ("f32[24,32]{1,0} exp", "f8e5m2[24,32]{1,0} exp", "shape f8e5m2"),
        ("f32[24,32]{1,0} exp", "f32[24,32]{1,0:T(8,128)} exp", "shape f32"),
        ("__cublas$lt$matmul", "__cublas$lt$matmul$f8", "custom call"),
        ('"epilogue":"DEFAULT"', '"epilogue":"GELU_AUX"', "epilogue GELU_AUX"),
        ('"alpha_imag":0', '"alpha_imag":1', "value 1 of alpha_imag"),
        ('"beta":0', '"beta":0,"gamma":2', "attribute gamma"),
        ('"ALG_UNSET"', '"ALG_DOT_BF16_BF16_F32"', "of algorithm"),
        ("ENTRY", "START", "the line"),
    ],
)
def test_what_is_not_known_raises(old, new, message, small):
    program, args = small
    with pytest.raises(NotImplementedError, match=message):
        program.edited(old, new)(*args)
