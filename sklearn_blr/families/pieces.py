"""Describe draws by a small mixture of Gaussians, so that closed forms for Gaussians apply.

The draws are sorted, and shared among overlapping ranges of their ranks. Each range gives one
Gaussian piece with its mean and variance. The mixture has the draws' own mean and variance, and
follows their skew and tails.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.special import softmax

# The centre of each range and their common width, in normal scores. Ranges that overlap this much
# reproduce a Gaussian's quantiles to about 0.01 standard deviations.
_CENTERS = np.linspace(-2.1, 2.1, 7)
_WIDTH = 0.4
_EXCESS = 0.01  # The pieces may overstate the mean square of exp(output) by this share.


@lru_cache(maxsize=8)
def _shares(n_draws: int) -> Array:
    """Return the share of each sorted draw that goes to each piece, of shape (draws, pieces)."""
    scores = ndtri((np.arange(n_draws) + 0.5) / n_draws)
    return softmax(-(((scores[:, None] - _CENTERS) / _WIDTH) ** 2) / 2, axis=1)


def piece_weights(n_draws: int) -> Array:
    """Return the weight of each piece, on the host."""
    return _shares(n_draws).mean(axis=0)


def piece_moments(draws: Array, *, keep_exp_mean: bool = False) -> tuple[Array, Array]:
    """Return the mean and the variance of each piece, for `draws` of shape (n, outputs, draws).

    The means have shape (n, outputs, pieces). So do the variances of one output; those of several
    have shape (n, outputs, outputs, pieces), and their draws are sorted by the last output.
    `keep_exp_mean` shifts each piece so that it has its draws' mean of exp(output). It also narrows
    a piece whose Gaussian tail would inflate the variance of exp(output).
    """
    xp, n_outputs = namespace(draws), draws.shape[1]
    shares = _shares(draws.shape[2])
    shares = like(shares / shares.sum(axis=0), draws)
    if n_outputs == 1:
        ordered = xp.sort(draws, axis=2, stable=False)
    else:
        order = xp.argsort(draws[:, -1:, :], axis=2, stable=False)
        ordered = xp.take_along_axis(draws, xp.broadcast_to(order, draws.shape), axis=2)
    center = xp.mean(ordered, axis=2, keepdims=True)
    deviations = ordered - center
    means = deviations @ shares
    if n_outputs > 1:
        products = (deviations[:, :, None, :] * deviations[:, None, :, :]) @ shares
        return center + means, products - means[:, :, None, :] * means[:, None, :, :]
    variances = xp.maximum(deviations**2 @ shares - means**2, 0.0)
    if keep_exp_mean:
        top = deviations[..., -1:]
        values = xp.exp(deviations - top)
        log_means = xp.log(xp.maximum(values @ shares, 1e-300))
        most_squares = values**2 @ shares + _EXCESS * xp.mean(values**2, axis=2, keepdims=True)
        variances = xp.minimum(variances, xp.maximum(xp.log(most_squares) - 2 * log_means, 0.0))
        means = top + log_means - variances / 2
    return center + means, variances
