"""The last projection and the cross-entropy as one op, over a chunk of rows at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.cpu.memory import in_memory
from ferrax.kernels.portable.numerics import exponent, power_of_two, times
from ferrax.losses._checks import check_labels, check_option
from ferrax.losses._entropy import Rows, plain_cross_entropy, row_grads, row_losses
from ferrax.losses._weighting import Reduction
from ferrax.rules import rule
from ferrax.rules.arrays import is_float, is_sharded, spread, vary_with, widen

_CHUNK_LOGITS = 2**21  # 8 MiB of float32


def _validate(
    x: Any,
    kernel: Any,
    labels: Any,
    bias: Any,
    ignore_index: Any,
    reduction: str,
    label_smoothing: Any,
    class_weights: Any,
    weights: Any,
    chunk_size: Any,
) -> None:
    if np.ndim(x) == 0 or np.ndim(kernel) != 2 or np.shape(x)[-1] != np.shape(kernel)[0]:
        raise ValueError(
            "x must have shape (..., features) and the kernel (features, classes). "
            "Transpose a kernel that has its classes first, such as a tied embedding."
        )
    classes = np.shape(kernel)[1]
    if bias is not None and np.shape(bias) != (classes,):
        raise ValueError(f"bias must have shape ({classes},), one for each class, or be None.")
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size!r}.")
    check_option("label_smoothing", label_smoothing, 0, 1)
    shape = (*np.shape(x)[:-1], classes)
    check_labels(shape, labels, ignore_index, class_weights, weights, reduction)


def _layout(rows: Any, kernel: Array, chunk_size: int | None) -> tuple[Any, Any]:
    """The rows in a chunk, and the number of chunks."""
    if not isinstance(rows, int):  # a symbolic size
        size = chunk_size or 256
        return size, (rows + size - 1) // size
    if chunk_size is None:
        # Each chunk reads the kernel and rewrites its gradient. With as many rows as features,
        # the chunk's logits are no larger than those.
        features, classes = kernel.shape
        wanted = min(max(256, _CHUNK_LOGITS // classes), math.ceil(rows / 8))
        chunk_size = max(1, min(max(wanted, min(features, 1024)), math.ceil(rows / 2)))
    count = max(1, math.ceil(rows / chunk_size))
    return math.ceil(rows / count), count


def _product(subscripts: str, a: Array, b: Array, precision: Any) -> Array:
    dtype = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def _projection_grads(grad: Array, x: Array, kernel: Array, precision: Any) -> dict[str, Array]:
    """From the gradient of a chunk's logits, those of its x, the kernel and the bias."""
    ones = jnp.ones_like(grad[:, 0])
    bias = jax.lax.platform_dependent(  # on CPU a sum over the leading axis is the slower way
        grad, cpu=lambda grad: ones @ grad, default=lambda grad: jnp.sum(grad, 0)
    )
    unit: Any = 1
    if x.dtype == jnp.float16:  # a probability over the number of rows is below its range
        unit = power_of_two(14 - exponent(jnp.max(jnp.abs(grad), initial=0)), grad.dtype)
    grad = (grad * unit).astype(x.dtype)
    # Left to transpose x within the product, JAX 0.10 takes twice as long on a CPU.
    return {
        "x": _product("rc,fc->rf", grad, kernel, precision) / unit,
        "kernel": _product("fr,rc->fc", in_memory(x.T), grad, precision) / unit,
        "bias": bias,
    }


def _sweep(
    g: Array | None,
    x: Array,
    labels: Array,
    shared: dict[str, Array],
    *,
    smoothing: float,
    chunk_size: int | None,
    precision: Any,
) -> tuple[Array, dict[str, Array]]:
    """The loss of each row and, given their cotangents `g`, the gradients."""
    kernel, bias, class_weights = shared["kernel"], shared.get("bias"), shared.get("class_weights")
    leading = x.shape[:-1]
    rows = math.prod(leading)
    size, count = _layout(rows, kernel, chunk_size)

    def chunked(a: Array) -> Array:
        # A chunk takes every count-th row, and so some from each device of a sharded batch.
        rest = a.shape[len(leading) :]
        padding = [(0, size * count - rows, 0), *[(0, 0, 0)] * len(rest)]
        a = jax.lax.pad(a.reshape(rows, *rest), jnp.zeros((), a.dtype), padding)
        return a.reshape(size, count, *rest).swapaxes(0, 1)

    def whole(a: Array) -> Array:
        rest = a.shape[2:]
        padding = [(0, rows - size * count, 0), *[(0, 0, 0)] * len(rest)]
        a = a.swapaxes(0, 1).reshape(size * count, *rest)
        return jax.lax.pad(a, jnp.zeros((), a.dtype), padding).reshape((*leading, *rest))

    def step(totals: dict[str, Array], chunk: Any) -> Any:
        g, x, labels = chunk
        logits = _product("rf,fc->rc", x, kernel, precision)
        if bias is not None:
            logits += widen(bias)[None]
        losses, summary = row_losses(logits, labels, class_weights, smoothing)
        if g is None:
            return totals, (losses, {})
        grads = row_grads(g, logits, labels, summary, class_weights, smoothing)
        x = jnp.where((g == 0)[:, None] & ~jnp.isfinite(x), 0, x)
        grads |= _projection_grads(grads.pop("logits"), x, kernel, precision)
        totals = {name: total + grads[name] for name, total in totals.items()}
        return totals, (losses, {name: grads[name] for name in ("x", "labels") if name in grads})

    zeros = {
        name: vary_with(jnp.zeros(a.shape, widen(a).dtype), [jax.typeof(x)])
        for name, a in shared.items()
        if g is not None
    }
    totals, stacked = jax.lax.scan(step, zeros, jax.tree.map(chunked, (g, x, labels)))
    losses, grads = jax.tree.map(whole, stacked)
    return losses, {**grads, **totals}


def _swept(
    g: Array | None, arrays: dict[str, Array], rows: Rows, **options: Any
) -> tuple[Array, dict[str, Array]]:
    """`_sweep`, which under explicit sharding leaves the layout of the chunks to the compiler."""
    shared = {name: arrays[name] for name in ("kernel", "bias", "class_weights") if name in arrays}
    run: Any = functools.partial(_sweep, **options)
    if is_sharded(jax.typeof(arrays["x"])):
        names = [] if g is None else ["x", *shared, *["labels"] * is_float(rows.labels)]
        layouts = {name: jax.typeof(arrays[name]).sharding for name in names}
        of_rows = jax.typeof(jnp.sum(arrays["x"], -1)).sharding
        run = jax.sharding.auto_axes(run, out_sharding=(of_rows, layouts))
    return run(g, arrays["x"], rows.labels, shared)


def _rows(arrays: dict[str, Array], ignore_index: int | None, reduction: Reduction) -> Rows:
    return Rows(
        jnp.sum(widen(arrays["x"]), -1),
        arrays["kernel"].shape[1],
        arrays["labels"],
        ignore_index,
        arrays.get("class_weights"),
        arrays.get("weights"),
        reduction,
    )


def _forward(
    x: Array,
    kernel: Array,
    labels: Array,
    bias: Array | None,
    ignore_index: int | None,
    reduction: Reduction,
    label_smoothing: float,
    class_weights: Array | None,
    weights: Array | None,
    chunk_size: int | None,
    precision: Any,
) -> tuple[Array, Any]:
    """For a mean or a sum, saves the gradients themselves: the backward pass only scales them,
    so the logits are computed once. With one cotangent a row they have to be computed again."""
    small = {"labels": labels, "bias": bias, "class_weights": class_weights, "weights": weights}
    arrays = {"x": x, "kernel": kernel} | {n: widen(a) for n, a in small.items() if a is not None}
    rows = _rows(arrays, ignore_index, reduction)
    options = {"smoothing": label_smoothing, "chunk_size": chunk_size, "precision": precision}
    if reduction == "none":
        losses, _ = _swept(None, arrays, rows, **options)
        return rows.weighting.reduce(losses).astype(x.dtype), arrays
    one = jnp.ones((), widen(x).dtype)
    losses, grads = _swept(rows.weighting.terms_grad(one), arrays, rows, **options)
    return rows.weighting.reduce(losses).astype(x.dtype), rows.completed(grads, one, losses)


def _backward(
    g: Array,
    saved: dict[str, Array],
    ignore_index: int | None,
    reduction: Reduction,
    label_smoothing: float,
    chunk_size: int | None,
    precision: Any,
) -> dict[str, Array]:
    g = widen(g)
    if reduction != "none":
        return {name: times(spread(g, jax.typeof(grad)), grad) for name, grad in saved.items()}
    rows = _rows(saved, ignore_index, reduction)
    options = {"smoothing": label_smoothing, "chunk_size": chunk_size, "precision": precision}
    losses, grads = _swept(rows.weighting.terms_grad(g), saved, rows, **options)
    return rows.completed(grads, g, losses)


@rule(
    grads=["x", "kernel", "labels", "bias", "class_weights", "weights"],
    forward=_forward,
    backward=_backward,
    formula=(
        "x: d @ kernel^T; kernel: x^T @ d; bias: sum(d); "
        "with d the gradient of cross_entropy, made a chunk of rows at a time"
    ),
    discrete=["labels", "weights"],
    widen=False,
    validate=_validate,
    domain={"labels": (0, 1), "class_weights": (0, math.inf), "weights": (0, math.inf)},
    samples=[
        {"x": (3, 2), "kernel": (2, 4), "labels": np.array([0, 3, 1], np.int32), "bias": (4,)},
        {
            "x": (2, 2, 2),
            "kernel": (2, 3),
            "labels": [[0, -1], [2, 1]],
            "ignore_index": -1,
            "reduction": "none",
            "weights": (2,),
        },
        {
            "x": (3, 2),
            "kernel": (2, 3),
            "labels": (3, 3),
            "label_smoothing": 0.2,
            "class_weights": (3,),
        },
    ],
)
def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    *,
    label_smoothing: float = 0.0,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Array:
    """cross_entropy(x @ kernel + bias, labels), with only a chunk of the logits in memory.

    >>> x, kernel = jnp.ones((5, 8)), jnp.zeros((8, 2))
    >>> print(f"{linear_cross_entropy(x, kernel, jnp.array([0, 1, 1, 0, 1])):.4f}")
    0.6931

    The arguments not listed here are those of `cross_entropy`.

    Args:
        x: Shape `(..., features)`.
        kernel: Shape `(features, classes)`.
        bias: Shape `(classes,)`.
        chunk_size: The most rows whose logits exist at once. By default it follows the shapes.
        precision: Of the matrix products, as in `jnp.matmul`.
    """
    dtype = jnp.result_type(x, kernel)
    wide = jnp.promote_types(dtype, jnp.float32)
    logits = jnp.matmul(x, kernel, precision=precision, preferred_element_type=wide)
    if bias is not None:
        logits += jax.lax.broadcast_to_rank(bias, logits.ndim)
    return plain_cross_entropy(
        logits, labels, ignore_index, reduction, label_smoothing, class_weights, weights
    ).astype(dtype)
