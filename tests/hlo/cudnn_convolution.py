"""Stand-ins for cuDNN's convolutions, as sums over the places in the window.

All calls describe the forward convolution, also those that compute one of its gradients.
"""

import re

import numpy as np

from hlo.elementwise import wide
from hlo.strictness import choose, require_empty, without
from hlo.sums import PRECISIONS, Window

_ACTIVATIONS = {"kNone": lambda x: x, "kRelu": lambda x: np.maximum(x, 0)}
_UNFUSED = {"activation_mode": "kNone", "conv_result_scale": 1, "side_input_scale": 0}


def _orders(dim_labels):
    """The axes of the input, kernel and output: space, then batch and features, or in and out."""
    labels = re.split("_|->", dim_labels)
    spatial = "012"[: len(labels[0]) - 2]
    pairs = zip(labels, ("bf", "io", "bf"), strict=True)
    return [[label.index(axis) for axis in spatial + others] for label, others in pairs]


def _forward(window, sizes, x, kernel):
    x = window.padded(x, 0)
    return sum(x[part] @ kernel[place] for place, part in window.taps(sizes[:-2]))


def _backward_input(window, sizes, g, kernel):
    # Each element of the padded input holds the index of the one that it came from, or -1.
    sources = window.padded(np.arange(np.prod(sizes)).reshape(sizes), -1)
    total = np.zeros(sources.shape, g.dtype)
    for place, part in window.taps(g.shape[:-2]):
        total[part] += g @ kernel[place].T
    result = np.zeros(sizes, g.dtype)
    result.flat[sources[sources >= 0]] = total[sources >= 0]
    return result


def _backward_filter(window, sizes, x, g):
    x, summed = window.padded(x, 0), range(x.ndim - 1)
    taps = [np.tensordot(x[part], g, (summed, summed)) for _, part in window.taps(g.shape[:-2])]
    return np.reshape(taps, sizes)


def _convolution(compute, roles, is_fused=False):
    """`roles` says which of input, kernel and output the two operands and the result are."""

    def run(
        shapes,
        a,
        b,
        *addends,
        window,
        dim_labels,
        cudnn_conv_backend_config,
        operand_precision="{default,default}",
    ):
        for precision in operand_precision.strip("{}").split(","):
            choose(PRECISIONS, precision, "precision")
        config = without(cudnn_conv_backend_config, hints=["algorithm"], leakyrelu_alpha=0)
        first, second, order = (_orders(dim_labels)[role] for role in roles)
        sizes = [shapes[0].sizes[axis] for axis in order]
        y = compute(
            Window.parse(window), sizes, wide(a).transpose(first), wide(b).transpose(second)
        )
        if is_fused:
            (bias,) = addends
            y = choose(_ACTIVATIONS, config.pop("activation_mode"), "activation")(y + wide(bias))
        require_empty(without(config, **_UNFUSED))
        return [np.moveaxis(y, range(y.ndim), order)]

    return run


_INPUT, _KERNEL, _OUTPUT = range(3)
CALLS = {
    "__cudnn$convForward": _convolution(_forward, (_INPUT, _KERNEL, _OUTPUT)),
    "__cudnn$convBiasActivationForward": _convolution(_forward, (_INPUT, _KERNEL, _OUTPUT), True),
    "__cudnn$convBackwardInput": _convolution(_backward_input, (_OUTPUT, _KERNEL, _INPUT)),
    "__cudnn$convBackwardFilter": _convolution(_backward_filter, (_INPUT, _OUTPUT, _KERNEL)),
}
