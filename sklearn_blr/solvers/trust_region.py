"""For a mixture on any loss: shorten each component's step to what its points can vouch for."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural

_SHORTENINGS = 2.0 ** -np.arange(0, 20, 0.5)
_LEAST_PRECISION = 0.25  # A step may double a width.
_MAX_LOGIT_STEP = 2.0
_LEAST_LOG_WEIGHT = -40.0  # From here a component can still recover.


def trusted_step(q: GaussianMixture, target: Natural, rate: float) -> GaussianMixture:
    """A step at `rate`, or for a component less, so that it moves by at most `rate` nats of KL."""
    linear, precision, logits = target.parts
    unit = q.components.natural().parts[1]
    share = _trusted_shares(rate * linear, rate * (precision - unit), rate)
    near = Natural((share[:, None] * linear, unit + share[:, None, None] * (precision - unit)))
    return GaussianMixture(step(q.components, near, rate), reweighted(q.shares, logits, rate))


def _trusted_shares(linear: Array, change: Array, radius: float) -> Array:
    """The largest share of each component's step that keeps it valid and within `radius`."""
    xp = namespace(linear)
    growth, axes = xp.linalg.eigh(change)
    pull = (linear[:, None, :] @ axes)[:, 0, :]
    size = xp.max(xp.abs(growth) + xp.abs(pull), axis=1)
    shares = like(_SHORTENINGS, linear)[:, None] / xp.maximum(size / 1e4, 1.0)
    precision = 1 + shares[..., None] * growth
    valid = xp.all(precision > _LEAST_PRECISION, axis=2)
    precision = xp.maximum(precision, _LEAST_PRECISION)
    shift = shares[..., None] * pull / precision
    divergence = xp.sum(1 / precision - 1 + xp.log(precision) + shift**2, axis=2) / 2
    return xp.max(xp.where(valid & (divergence <= radius), shares, 0.0), axis=0)


def reweighted(shares: Categorical, logits: Array, rate: float) -> Categorical:
    """The weights' step towards `logits`."""
    xp, rate = namespace(logits), min(rate, 1.0)
    change = logits - shares.log_weights
    # Measured from the mean, one light component with a huge loss would push all the others up.
    change = change - xp.take(change, xp.argmax(shares.log_weights)[None])
    change = xp.clip(change, -_MAX_LOGIT_STEP / rate, _MAX_LOGIT_STEP / rate)
    floor = xp.minimum(shares.log_weights, _LEAST_LOG_WEIGHT)
    return step(shares, Natural((xp.maximum(shares.log_weights + change, floor),)), rate)
