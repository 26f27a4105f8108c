"""Losses. Each takes `weights=` and `reduction="mean" | "sum" | "none"`.

A mean or a sum is a scalar. With `"none"` the result is the unreduced loss, to whose shape
`weights` must broadcast. The mean divides by the total weight of the entries that are not ignored,
and an entry of weight 0 contributes exactly 0.
"""

from ferrax.losses.binary import binary_cross_entropy, binary_cross_entropy_with_logits, focal
from ferrax.losses.classification import cross_entropy, kl_divergence, nll
from ferrax.losses.embeddings import contrastive, cosine_embedding, info_nce, triplet
from ferrax.losses.likelihoods import gaussian_nll, poisson_nll
from ferrax.losses.margins import hinge, margin_ranking
from ferrax.losses.overlap import dice
from ferrax.losses.projection import linear_cross_entropy
from ferrax.losses.regression import huber, mae, mse, smooth_l1

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "contrastive",
    "cosine_embedding",
    "cross_entropy",
    "dice",
    "focal",
    "gaussian_nll",
    "hinge",
    "huber",
    "info_nce",
    "kl_divergence",
    "linear_cross_entropy",
    "mae",
    "margin_ranking",
    "mse",
    "nll",
    "poisson_nll",
    "smooth_l1",
    "triplet",
]
