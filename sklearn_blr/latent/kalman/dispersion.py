"""Detect overdispersed counts whose extra variance a learnt process noise has absorbed.

The weights then follow every count, so the residuals are small and Pearson's test finds nothing.
Drift and overdispersion still differ: a step of the weights lasts, and the noise of a count does
not. The test compares the fit with one whose counts are negative binomial.
"""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array, namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.fit import KalmanFit, KalmanSettings, fit_drift
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomialModel
from sklearn_blr.loop import silent

# The second fit runs only if the score statistic exceeds this many standard errors. The limit is
# low, because that statistic is weak once the process noise has been learnt.
_SUSPICIOUS_SCORE = 1.0
# The gain in the ELBO, in nats, that corresponds to four standard errors.
_SIGNIFICANT_GAIN = 8.0


def _has_suspicious_score(q: Path) -> bool:
    """Return whether independent noise in the outputs would raise the evidence of q's sites."""
    information, curvature = q.sites.parts
    mean, variance = (part[:, 0] for part in q.outputs)
    errors = information - curvature * mean
    expected_squares = curvature * (1 - curvature * variance)
    excess = namespace(mean).sum(errors**2 - expected_squares)
    excess, squares = read_back((excess, expected_squares @ expected_squares))
    return bool(excess > _SUSPICIOUS_SCORE * np.sqrt(2 * squares))


def hidden_variance_ratio(
    X: Array, y: Array, drift: Drift, settings: KalmanSettings, fit: KalmanFit
) -> float:
    """Return the counts' variance over the variance that `fit` assumes, or 1 if that is in doubt.

    `fit` is the result of `fit_drift` with the other arguments.
    """
    can_hide = fit.result.traits.support == "counts" and np.isnan(drift.variances).any()
    if not (can_hide and _has_suspicious_score(fit.q)):
        return 1.0
    settings = settings._replace(likelihood=NegativeBinomialModel())
    try:
        other = fit_drift(X, y, drift, settings, silent, needs_intervals=False).result
    except InvalidCandidate:  # The user's own fit is valid, and must not fail with this one.
        return 1.0
    if not other.elbo - fit.result.elbo > _SIGNIFICANT_GAIN:
        return 1.0
    return 1 + float(other.likelihood.values["dispersion"] * np.nanmean(y))
