"""Steps of the rule on a mixture, limited by a trust region in KL divergence.

A site that is estimated from points around a component is reliable only near that component. Each
component's step is therefore shortened until the component changes by a bounded KL divergence.
"""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural

# The fractions of a step that are tried, all at once. They fall from 1 to about 1e-6 by factors of
# sqrt(2), so the chosen step is at least 70% of the longest allowed one.
_FRACTIONS = 2.0 ** -np.arange(0, 20, 0.5)
# A step with larger whitened entries than this is scaled down first, so that the smallest of the
# fractions still makes it short.
_MAX_STEP_SIZE = 1e4
# The lowest whitened precision after a step. A standard deviation can then at most double.
_MIN_PRECISION = 0.25
# The most that a step changes a log weight, in nats. The weight of a component that does not fit
# yet then falls slowly enough for the component to adapt.
_MAX_LOGIT_STEP = 2.0
# Steps do not aim below this log weight, so that a component can regain weight later.
_MIN_LOG_WEIGHT = -40.0


def trusted_step(q: GaussianMixture, target: Natural, rate: float) -> GaussianMixture:
    """Take a step of the rule in which no component moves by more than `rate` nats of KL.

    `target` holds the precision times mean ``(K, d)`` and the precision ``(K, d, d)``, in each
    component's whitened coordinates, and then the logits of the weights ``(K,)``.
    """
    linear, precision, logits = target.parts
    unit = q.components.natural().parts[1]
    fraction = _allowed_fractions(rate * linear, rate * (precision - unit), rate)
    # Moving a component's target towards the component is the same as lowering its rate.
    nearer_target = Natural(
        (fraction[:, None] * linear, unit + fraction[:, None, None] * (precision - unit))
    )
    components = step(q.components, nearer_target, rate)
    return GaussianMixture(components, reweighted(q.mixing, logits, rate))


def _allowed_fractions(linear: Array, precision_change: Array, radius: float) -> Array:
    """Return the largest fraction ``(K,)`` of each step that keeps KL(new, old) within `radius`."""
    xp = namespace(linear)
    # Along the eigenvectors of the change, the divergence is a sum of one-dimensional terms.
    eigenvalues, eigenvectors = xp.linalg.eigh(precision_change)
    rotated_linear = (linear[:, None, :] @ eigenvectors)[:, 0, :]
    step_size = xp.max(xp.abs(eigenvalues) + xp.abs(rotated_linear), axis=1)
    fractions = like(_FRACTIONS, linear)[:, None] / xp.maximum(step_size / _MAX_STEP_SIZE, 1.0)
    precision = 1 + fractions[..., None] * eigenvalues
    is_valid = xp.all(precision > _MIN_PRECISION, axis=2)
    precision = xp.maximum(precision, _MIN_PRECISION)
    shift = fractions[..., None] * rotated_linear / precision
    divergence = xp.sum(1 / precision - 1 + xp.log(precision) + shift**2, axis=2) / 2
    return xp.max(xp.where(is_valid & (divergence <= radius), fractions, 0.0), axis=0)


def reweighted(mixing: Categorical, logits: Array, rate: float) -> Categorical:
    """Return the mixture weights after a step of the rule towards `logits`, of limited length."""
    xp = namespace(logits)
    rate = min(rate, 1.0)
    change = logits - mixing.log_weights
    # Changes are measured from that of the heaviest component. If they were measured from their
    # mean, one light component with a huge loss would push all the others to the upper limit.
    change = change - xp.take(change, xp.argmax(mixing.log_weights)[None])
    change = xp.clip(change, -_MAX_LOGIT_STEP / rate, _MAX_LOGIT_STEP / rate)
    floor = xp.minimum(mixing.log_weights, _MIN_LOG_WEIGHT)
    return step(mixing, Natural((xp.maximum(mixing.log_weights + change, floor),)), rate)
