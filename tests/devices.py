"""Running the implementations for a GPU or a TPU on a machine that has none."""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

import ferrax as fx
from ferrax.rules import Device, _dispatch
from ferrax.rules.selection import selecting

HAS_GPU = jax.default_backend() == "gpu"
HAS_TPU = jax.default_backend() == "tpu"
_attention = jax.nn.dot_product_attention
_make_splash = splash_attention.make_splash_mha_single_device


def xla_attention(q, k, v, *, local_window_size=None, **options):
    """JAX's XLA attention in float32, which is what cuDNN computes in."""
    if local_window_size:  # JAX's own window is a constant, which a partitioned call cannot hold
        options["mask"] = ~jnp.tri(q.shape[1], k.shape[1], -local_window_size[0] - 1, bool)
    return _attention(*(x.astype(jnp.float32) for x in (q, k, v)), **options).astype(q.dtype)


def strict_attention(
    q,
    k,
    v,
    *,
    scale,
    is_causal,
    mask=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    reads_its_output=True,
):
    """Attention with cuDNN's faults, and with the saved values that JAX's rule for it has.

    It refuses odd lengths, adds a mask as a large negative number, multiplies masked values by 0,
    and returns NaN at padding, where cuDNN leaves its results unwritten. Its backward
    pass takes each row's mean from the rounded output, unless `reads_its_output` is false. As
    reported for Hopper, it gives the score 0 to the unused half of a last tile of 128 keys.
    """
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    assert queries % 2 == keys % 2 == 0
    assert local_window_size is None or (is_causal and local_window_size[1] == 0)
    assert (query_seq_lengths is None) == (key_value_seq_lengths is None)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, (1, 1, queries, keys), i) for i in (2, 3))
    seen = (column <= row) | (not is_causal)
    if local_window_size is not None:
        seen &= row - column <= local_window_size[0]
    bias = jnp.zeros((1, 1, 1, 1))
    if mask is not None:
        assert mask.shape in {(b, n, queries, keys) for b in (1, batch) for n in (1, heads)}
        bias = jnp.where(mask, 0, -(2.0**15 if q.dtype == jnp.float16 else 2.0**41))
    real = [jnp.ones((batch, n), bool) for n in (queries, keys)]
    if query_seq_lengths is not None:
        lengths = (query_seq_lengths, key_value_seq_lengths)
        real = [
            jnp.arange(x.shape[1])[None] < n[:, None] for x, n in zip(real, lengths, strict=True)
        ]
        seen &= real[1][:, None, None]
    bias = jnp.where(seen, bias, -jnp.inf).astype(jnp.float32)
    return _strict(scale, reads_its_output, q, k, v, bias, *(x[..., None, None] for x in real))


def unrounded_attention(*args, **options):
    return strict_attention(*args, **options, reads_its_output=False)


def refused_attention(*args, **options):
    raise NotImplementedError("No call is supported.")


def _scores(scale, q, k, bias):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    scores = scale * jnp.einsum("btnd,bsnd->bnts", q, k) + bias
    return jnp.where(jnp.isneginf(bias), jnp.finfo(scores.dtype).min, scores)


def _weighted(weights, v):
    return jnp.einsum("bnts,bsnd->btnd", weights, jnp.repeat(v, weights.shape[1] // v.shape[2], 2))


def _strict_forward(scale, _, q, k, v, bias, rows, columns):
    scores = _scores(scale, q.astype(jnp.float32), k.astype(jnp.float32), bias)
    y = _weighted(jax.nn.softmax(scores), v.astype(jnp.float32))
    y = jnp.where(rows, y, jnp.nan).astype(q.dtype)
    return y, (q, k, v, bias, rows, columns, y, jax.nn.logsumexp(scores, -1))


def _strict_backward(scale, reads_its_output, saved, g):
    q, k, v, bias, rows, columns, y, log_total = saved
    dtype = q.dtype
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    g, y = (jnp.where(rows, x, 0).astype(jnp.float32) for x in (g, y))
    scores, to_inputs = jax.vjp(lambda q, k: _scores(scale, q, k, bias), q, k)
    weights = jnp.exp(scores - log_total[..., None])
    if not reads_its_output:
        weights = jnp.where(jnp.isnan(weights), jnp.nan, jax.nn.softmax(scores))
    dweights, dv = jax.vjp(_weighted, weights, v)[1](g)
    mean = jnp.sum(g * y, -1).swapaxes(1, 2) if reads_its_output else (weights * dweights).sum(-1)
    dq, dk = to_inputs(weights * (dweights - mean[..., None]))
    if k.shape[1] % 128 == 64:
        dq += 0 * jnp.exp(-log_total).swapaxes(1, 2)[..., None]
    grads = zip((rows, columns, columns), (dq, dk, dv), strict=True)
    return *(jnp.where(real, x, jnp.nan).astype(dtype) for real, x in grads), None, None, None


_strict = jax.custom_vjp(lambda *args: _strict_forward(*args)[0], nondiff_argnums=(0, 1))
_strict.defvjp(_strict_forward, _strict_backward)


@contextlib.contextmanager
def _as_on(device, self_test):
    """Ops choose as for a device, and a CPU runs that choice."""

    def for_the_device(*args, default=None, **branches):
        return branches.get(device.platform, default)(*args)

    on_cpu = functools.partial(_dispatch.kernel_call, "cpu")
    with (
        selecting(target=device, self_test=self_test),
        mock.patch.object(jax.lax, "platform_dependent", for_the_device),
        mock.patch.object(_dispatch, "kernel_call", lambda _, *args: on_cpu(*args)),
    ):
        yield


@contextlib.contextmanager
def as_on_a_gpu(cudnn=strict_attention, generation=None, self_test=False):
    """Ops choose as for a GPU, by default an H100, and `cudnn` runs in cuDNN's place.

    On a machine with a GPU the default changes nothing, so the tests run the real kernels.
    """
    if HAS_GPU and cudnn is strict_attention and not generation:
        with jax.default_device(jax.devices()[0]), selecting(self_test=self_test):
            yield
        return

    def attention(*args, implementation=None, **options):
        return (cudnn if implementation == "cudnn" else _attention)(*args, **options)

    with (
        _as_on(Device("cuda", f"a CPU with {cudnn.__name__}", generation or (9, 0)), self_test),
        mock.patch.object(jax.nn, "dot_product_attention", attention),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield


@contextlib.contextmanager
def as_on_a_tpu(self_test=False):
    """Ops choose as for a TPU. Where there is none, Pallas interprets the splash kernel."""
    if HAS_TPU:
        with jax.default_device(jax.devices()[0]), selecting(self_test=self_test):
            yield
        return
    interpreted = functools.partial(_make_splash, interpret=True)
    with (
        _as_on(Device("tpu", "a CPU that interprets Pallas"), self_test),
        mock.patch.object(splash_attention, "make_splash_mha_single_device", interpreted),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield


@contextlib.contextmanager
def running(name):
    """Ops use the implementation of this name, and it really runs on this machine."""
    on_cpu = functools.partial(jax.default_device, jax.devices("cpu")[0])
    elsewhere = {"gpu": as_on_a_gpu, "cudnn": as_on_a_gpu, "splash": as_on_a_tpu}
    device = contextlib.nullcontext if name == "portable" else elsewhere.get(name, on_cpu)
    with device(), fx.implementation(name):
        yield


def chosen(fn, *args):
    """The names of the implementations that the ops in `fn` get."""
    text = jax.jit(lambda *args: fn(*args)).lower(*args).as_text(debug_info=True)
    return set(re.findall(r"implementation=([\w.-]+)\[", text))
