"""`attribute`, and its four methods."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from ferrax._util.arguments import require_whole
from ferrax.graph.attribution._probe import Probe
from ferrax.graph.attribution._result import Attribution

Method = Literal["integrated_gradients", "saliency", "gradient_times_input", "smoothgrad"]

_STEPS = 50  # as in Captum
_NOISE = 0.15  # of an example's range of values
_MOST_STEPS = 2000  # finding the nodes of the quadrature takes time cubic in their number
_OPTIONS = {"integrated_gradients": {"baseline", "steps"}, "smoothgrad": {"noise", "samples"}}


def attribute(
    model: Callable[..., Any],
    x: Any,
    target: Any = None,
    method: Method = "integrated_gradients",
    baseline: Any = None,
    *,
    args: Sequence[Any] = (),
    probability: bool = False,
    steps: int | None = None,
    samples: int | None = None,
    noise: Any = None,
    seed: int = 0,
    batch_size: int = 32,
) -> Attribution:
    """How much each element of `x` counts towards one of the model's outputs.

    >>> weights = jnp.array([[1.0, 0.0], [2.0, -3.0]])
    >>> print(attribute(lambda x: x @ weights, jnp.array([[5.0, 1.0]]), target=0).values)
    [[5. 2.]]

    The gradients are those of `ferrax.grad`, so they keep their tails in plain JAX code too.
    On every device, float32 products keep all their digits, unless you have set their precision.

    Args:
        model: An NNX module, which runs in `eval()` mode and is not changed, or a function. It
            returns `(examples, outputs)` or `(examples,)`. If it returns one number, all of `x` is
            one example.
        x: A float array or a DataFrame, with the examples along its first axis.
        target: The index of the output to explain, or one index for each example. By default it is
            each example's largest output.
        method: `"saliency"` is the gradient's absolute value, and `"smoothgrad"` is the mean of
            that over noisy copies of `x`. `"integrated_gradients"` is `x - baseline` times the
            mean gradient on the line between them. `"gradient_times_input"` is what it says.
        baseline: For integrated gradients, an input that broadcasts to `x`. By default it is 0.
        args: Further arrays for the model, such as masks, with a row for each example.
        probability: Explain the softmax of the outputs, or the sigmoid of a single one.
        steps: The number of Gauss-Legendre points for integrated gradients, 50 by default.
        samples: The number of noisy copies for SmoothGrad, 50 by default.
        noise: Their standard deviation, which broadcasts to `x`. By default it is 0.15 times the
            range of each example's values.
        seed: Sets the noise.
        batch_size: How many gradients to compute at once. It bounds the device's memory, and does
            not affect the result.

    The methods match Captum's `IntegratedGradients`, `Saliency`, `InputXGradient` and, for
    SmoothGrad, `NoiseTunnel(Saliency(model))`.

    For integrated gradients, raise `steps`, to 2,000 at most, until the result's
    `completeness_error` is small beside the change in the output. A model that starts with a layer
    norm jumps near an input of 0, so give it another baseline. For columns with different units,
    pass a `noise` for each. With a DataFrame, a `noise` or `baseline` that names its columns is
    matched to them by name.

    For an output with more axes, pass a function that picks from it, such as
    `lambda x: model(x)[:, -1]`. Token ids have no gradient, so pass their embeddings and a function
    of those. For one node of a graph, pass a function that returns one number.

    If your function closes over a module, call its `eval()` yourself, or for Equinox
    `eqx.nn.inference_mode`. The model sees each example alone, as a batch of one. If that changes
    its outputs, as with batch statistics, there is a warning. Each call compiles the model, so
    explain many examples in one call.
    """
    _check_options(method, baseline=baseline, steps=steps, samples=samples, noise=noise)
    require_whole(batch_size=batch_size)
    require_whole(0, seed=seed)
    names = [str(name) for name in x.columns] if hasattr(x, "columns") else None
    baseline, noise = (_by_column(value, x) for value in (baseline, noise))
    given = _as_floats(x)
    probe = Probe(model, given, args, probability, batch_size)
    x = given[None] if probe.is_scalar else given
    outputs = probe.outputs(x)
    probe.warn_if_examples_mix(x, outputs)
    targets = _targets(target, outputs)

    def explained(outputs: np.ndarray) -> np.ndarray:
        return outputs[np.arange(len(x)), targets]

    error = None
    if method == "integrated_gradients":
        start = _like("baseline", 0 if baseline is None else baseline, x)
        values = _integrated_gradients(probe, x, targets, start, steps or _STEPS)
        change = explained(outputs).astype(float) - explained(probe.outputs(start))
        error = values.reshape(len(x), -1).sum(1) - change
    elif method == "smoothgrad":
        if noise is None:
            noise = _NOISE * np.ptp(x, tuple(range(1, x.ndim)), keepdims=True)
        values = _smoothgrad(probe, x, targets, _like("noise", noise, x), samples or _STEPS, seed)
    else:
        gradients = probe.total(x, targets, 1, lambda rows, _: x[rows], lambda g, _: g)
        values = np.abs(gradients) if method == "saliency" else gradients * x
    each = () if probe.is_scalar else (len(x),)
    return Attribution(
        values=values.astype(x.dtype).reshape(given.shape),
        inputs=given,
        targets=targets.reshape(each),
        outputs=explained(outputs).reshape(each),
        method=method,
        completeness_error=None if error is None else error.reshape(each),
        feature_names=names,
    )


def _integrated_gradients(
    probe: Probe, x: np.ndarray, targets: np.ndarray, start: np.ndarray, steps: int
) -> np.ndarray:
    nodes, weights = np.polynomial.legendre.leggauss(steps)  # on the interval from -1 to 1
    column, path = (steps, *[1] * (x.ndim - 1)), x - start
    shares, weights = ((nodes + 1) / 2).reshape(column), (weights / 2).reshape(column)

    def points(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return start[rows] + shares[indices] * path[rows]

    return path * probe.total(x, targets, steps, points, lambda g, indices: g * weights[indices])


def _smoothgrad(
    probe: Probe, x: np.ndarray, targets: np.ndarray, noise: np.ndarray, samples: int, seed: int
) -> np.ndarray:
    if (noise < 0).any():
        raise ValueError("noise is a standard deviation, so it must not be negative.")
    rng = np.random.default_rng(seed)

    def points(rows: np.ndarray, _: np.ndarray) -> np.ndarray:
        return rng.normal(x[rows], noise[rows])

    return probe.total(x, targets, samples, points, lambda g, _: np.abs(g)) / samples


def _check_options(method: str, **options: Any) -> None:
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}.")
    given = {name: value for name, value in options.items() if value is not None}
    for owner, names in _OPTIONS.items():
        if owner != method and (unused := names & given.keys()):
            raise ValueError(f"{min(unused)}= is for method={owner!r}, and not for {method!r}.")
    require_whole(**{name: given[name] for name in ("steps", "samples") if name in given})
    if given.get("steps", 0) > _MOST_STEPS:
        raise ValueError(f"steps must be at most {_MOST_STEPS}, not {given['steps']}.")


def _as_floats(x: Any) -> np.ndarray:
    """A copy of `x` in float32, or in float64 if it is that and JAX has it enabled."""
    x = np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x must be one array of floats, not of {x.dtype}. Convert pixels with .astype(float). "
            "For token ids, pass their embeddings, and a function of those."
        )
    if not x.size:
        raise ValueError(f"x is empty: its shape is {x.shape}.")
    return x.astype(jax.dtypes.canonicalize_dtype(jnp.promote_types(x.dtype, np.float32)))


def _by_column(value: Any, x: Any) -> Any:
    """A Series or a DataFrame that names the columns of `x`, in their order."""
    columns = list(getattr(x, "columns", ()))
    labels = list(value.keys()) if hasattr(value, "keys") and hasattr(value, "ndim") else columns
    return value[columns] if labels != columns and set(labels) == set(columns) else value


def _like(name: str, value: Any, x: np.ndarray) -> np.ndarray:
    value = np.asarray(value, x.dtype)
    try:
        return np.broadcast_to(value, x.shape)
    except ValueError:
        message = f"{name} has the shape {value.shape}, which does not broadcast to {x.shape}."
        raise ValueError(message) from None


def _targets(target: Any, outputs: np.ndarray) -> np.ndarray:
    if target is None:
        return outputs.argmax(1)
    targets, (examples, count) = np.asarray(target), outputs.shape
    if targets.dtype.kind not in "iu" or targets.shape not in ((), (1,), (examples,)):
        raise ValueError(f"target must be an integer, or one for each of the {examples} examples.")
    if (outside := (targets < 0) | (targets >= count)).any():
        raise ValueError(
            f"target {targets[outside][0]} is out of range: the outputs run from 0 to {count - 1}."
        )
    return np.broadcast_to(targets, examples).astype(int)
