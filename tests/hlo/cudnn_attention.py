"""A stand-in for cuDNN's fused attention.

Operands are `(batch, length, heads, features)`, and results `(batch, heads, length, features)`. As
in flash attention, the scores are float32, and are rounded before they enter a product.
"""

import numpy as np
import scipy.special

from hlo.elementwise import wide
from hlo.strictness import call, choose, without

# Whether each kind of mask is causal, and whether it has lengths.
_MASKS = {
    "NO_MASK": (False, False),
    "CAUSAL": (True, False),
    "PADDING": (False, True),
    "PADDING_CAUSAL": (True, True),
}


def _axes(lhs, rhs, lhs_batch):
    return {
        "lhs_contracting_dimensions": [str(lhs)],
        "rhs_contracting_dimensions": [str(rhs)],
        "lhs_batch_dimensions": ["0", str(lhs_batch)],
        "rhs_batch_dimensions": ["0", "2"],
    }


_EXPECTED = {
    "is_flash_attention": True,
    "is_paged_attention": False,
    "dropout_rate": 0,
    "max_seg_per_batch": 1,
    # These say that the operands have the order of axes above.
    "bmm1_dot_dimension_numbers": _axes(3, 3, 2),
    "bmm2_dot_dimension_numbers": _axes(3, 1, 1),
    "bmm1_grad_gemm1_dot_dimension_numbers": _axes(2, 1, 1),
    "bmm1_grad_gemm2_dot_dimension_numbers": _axes(3, 1, 1),
    "bmm2_grad_gemm1_dot_dimension_numbers": _axes(2, 1, 1),
    "bmm2_grad_gemm2_dot_dimension_numbers": _axes(3, 3, 2),
}
_HINTS = ("algorithm", "intermediate_tensor_shape", "seed")  # the seed is for dropout


def _by_heads(x, heads):
    return wide(x).swapaxes(1, 2).repeat(heads // x.shape[2], 1)


def _rounded(x, like):
    return wide(x.astype(like.dtype))


def _scores(q, k, bias, lengths, *, fmha_scale, mask_type, sliding_window_length):
    """They are -inf where a query may not see a key."""
    is_causal, has_lengths = choose(_MASKS, mask_type, "mask")
    if len(lengths) != 2 * has_lengths or (sliding_window_length and not is_causal):
        raise NotImplementedError(f"these operands or this window with the mask {mask_type}")
    scores = fmha_scale * (_by_heads(q, q.shape[2]) @ _by_heads(k, q.shape[2]).mT) + bias
    query, key = np.indices(scores.shape[2:])
    visible = key <= query if is_causal else True
    if sliding_window_length:
        visible &= query - key < sliding_window_length
    if has_lengths:
        queries, keys = (x.reshape(-1, 1, 1, 1) for x in lengths)
        visible = visible & (query < queries) & (key < keys)
    return np.where(visible, scores, -np.inf)


def _weights(scores, log_total):
    return np.where(scores == -np.inf, 0, np.exp(scores - log_total[..., None]))


def _forward(config, bias, q, k, v, *lengths):
    scores = call(_scores, q, k, bias, lengths, **config)
    log_total = scipy.special.logsumexp(scores, -1)
    return [_rounded(_weights(scores, log_total), q) @ _by_heads(v, q.shape[2]), log_total]


def _backward(config, bias, q, k, v, log_total, g, y, *lengths):
    weights = _weights(call(_scores, q, k, bias, lengths, **config), log_total)
    queries, keys, values, g, y = (_by_heads(x, q.shape[2]) for x in (q, k, v, g, y))
    slopes = weights * (g @ values.mT - (g * y).sum(-1, keepdims=True))
    slopes = _rounded(config["fmha_scale"] * slopes, q)

    def summed_over_groups(x):
        return x.reshape(len(x), k.shape[2], -1, *x.shape[2:]).sum(2)

    of_keys_and_values = slopes.mT @ queries, _rounded(weights, q).mT @ g
    return [slopes @ keys, *map(summed_over_groups, of_keys_and_values)]


def _attention(compute, bias_index=None):
    def run(shapes, *operands, cudnn_fmha_backend_config):
        operands = list(operands)
        bias = 0 if bias_index is None else wide(operands.pop(bias_index))
        config = without(cudnn_fmha_backend_config, hints=_HINTS, **_EXPECTED)
        # Without a backward pass, the forward one does not return the divisors.
        return compute(config, bias, *operands)[: len(shapes)]

    return run


CALLS = {
    "__cudnn$fmhaSoftmax": _attention(_forward),
    "__cudnn$fmhaSoftmaxBackward": _attention(_backward),
    "__cudnn$fmhaScaleBiasSoftmax": _attention(_forward, bias_index=3),
    "__cudnn$fmhaScaleBiasSoftmaxBackward": _attention(_backward, bias_index=5),
}
