"""A stand-in for cuBLASLt: `activation(alpha * a @ b + beta * c + bias)`, rounded once."""

import numpy as np

from hlo.elementwise import wide
from hlo.strictness import call, choose, require_empty, without
from hlo.sums import PRECISIONS, product


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


_ACTIVATIONS = {"RELU": lambda x: np.maximum(x, 0), "GELU": _gelu}
# Whether each epilogue adds a bias, and its activation.
_EPILOGUES = {
    "DEFAULT": (False, None),
    "BIAS": (True, None),
    **{name: (False, fn) for name, fn in _ACTIVATIONS.items()},
    **{f"BIAS_{name}": (True, fn) for name, fn in _ACTIVATIONS.items()},
}
# XLA derives the strides from the layouts again when it runs the call.
_HINTS = (
    "selected_algorithm",
    "autotune_workspace_size",
    "grad_x",
    "grad_y",
    "lhs_stride",
    "rhs_stride",
)


def matmul(shapes, *operands, gemm_backend_config):
    config = without(
        gemm_backend_config, hints=_HINTS, alpha_imag=0, damax_output=False, scale_mode=0
    )
    return [call(_matmul, shapes[0], *operands, **config)]


def _matmul(
    shape, a, b, *addends, alpha_real, beta, dot_dimension_numbers, precision_config, epilogue
):
    require_empty(without(precision_config, hints=["operand_precision"], algorithm="ALG_UNSET"))
    for precision in precision_config["operand_precision"]:
        choose(PRECISIONS, precision.lower(), "precision")
    has_bias, activation = choose(_EPILOGUES, epilogue, "epilogue")
    if len(addends) != bool(beta) + has_bias:
        raise NotImplementedError(f"{len(addends)} addends with beta={beta} and {epilogue}")

    axes = {name: list(map(int, x)) for name, x in dot_dimension_numbers.items()}
    contracting, batch = (
        (axes.pop(f"lhs_{kind}_dimensions"), axes.pop(f"rhs_{kind}_dimensions"))
        for kind in ("contracting", "batch")
    )
    require_empty(axes)
    y = alpha_real * product(a, b, contracting, batch)
    if beta:
        y = y + beta * wide(addends[0])
    if has_bias:
        y = y + _along_memory(wide(addends[-1]), shape)
    return activation(y) if activation else y


def _along_memory(bias, shape):
    """cuBLAS adds the bias along the axis that is contiguous in memory, whichever that is.

    Where XLA has padded the product, it leaves the bias short. The call then reads past its end,
    for columns that are sliced off afterwards. They are NaN here.
    """
    axis = shape.major_to_minor[-1]
    whole = np.pad(bias, (0, shape.sizes[axis] - len(bias)), constant_values=np.nan)
    return whole.reshape([-1 if i == axis else 1 for i in range(len(shape.sizes))])


CALLS = {"__cublas$lt$matmul": matmul}
