"""The variance that class weights add to a classifier's gradient.

A class weight multiplies a row's loss, and so its curvature H, but the row is still one
observation. The variance J of its gradient, the score, grows with the square of the weight. The
weights of such a fit vary as the sandwich ``H^-1 J H^-1``, and not as ``H^-1``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, clip, like, namespace
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms
from sklearn_blr.likelihoods.softmax import contrasts, one_hot

_TINY = 1e-300  # It keeps 0 / 0 out of a row whose class is certain.


def design_effect(class_weights: Array, totals: Array) -> float:
    """Return J / H for a model without features: how far the class weights overstate the rows.

    `totals` holds the weight of each class's rows, including its class weight. Each class gets one
    more row, so that one which a stream has not seen yet still counts.
    """
    shares = (totals + class_weights) / np.sum(totals + class_weights)
    squared_gradients = 1 - 2 * shares + shares @ shares
    curvatures = shares * squared_gradients
    return float(class_weights @ curvatures / max(curvatures.sum(), _TINY)) or 1.0


@dataclass(frozen=True)
class ScoreVariance(ObservationModel):
    """A classifier's `loss`, with each row's curvature replaced by the variance of its gradient.

    A model that sums this curvature over rows, with their weights, gives J in the shape of H. The
    variance is that over the model's own class probabilities, so equal class weights of 1 give H.
    """

    loss: ObservationModel
    class_weights: Array  # on the host, of shape (K,)

    @property
    def n_outputs(self) -> int:
        return self.loss.n_outputs

    @property
    def is_joint(self) -> bool:
        return self.loss.is_joint

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        return self._terms(lambda labels: self.loss.terms(labels, outputs), y)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms(lambda labels: self.loss.expected_terms(labels, mean, variance), y)

    def _terms(self, terms_at: Callable[[Array], RowTerms], y: Array) -> RowTerms:
        terms, n_classes = terms_at(y), self.class_weights.size
        weights = like(self.class_weights, terms.gradient)
        if n_classes == 2:
            variance = _two_classes(terms, terms_at(1 - y).gradient, y, weights)
        elif not self.is_joint:
            variance = _separate_logits(terms, y, weights)
        else:
            variance = _joint_contrasts(terms, y, weights)
        return terms._replace(curvature=variance)


def _two_classes(terms: RowTerms, other_gradient: Array, y: Array, weights: Array) -> Array:
    """Under any link, the gradient's mean is zero, which gives the probability of each label."""
    xp = namespace(y)
    own, other = xp.abs(terms.gradient), xp.abs(other_gradient)
    own_weight = weights[0] + (weights[1] - weights[0]) * y[:, None]
    other_weight = xp.sum(weights) - own_weight
    return terms.curvature * (own_weight * own + other_weight * other) / (own + other + _TINY)


def _separate_logits(terms: RowTerms, y: Array, weights: Array) -> Array:
    """Each logit sees two classes: its own, and all others at their mean weight."""
    xp, n_classes = namespace(y), weights.shape[0]
    probability = clip(terms.gradient + one_hot(y, n_classes), 0.0, 1.0)
    weighted = probability * weights
    others_weight = (xp.sum(weighted, axis=1, keepdims=True) - weighted) / (1 - probability + _TINY)
    # The difference has no digits left for a class that is certain.
    others_weight = xp.minimum(xp.maximum(others_weight, 0.0), xp.max(weights))
    return terms.curvature * (weights * (1 - probability) + others_weight * probability)


def _joint_contrasts(terms: RowTerms, y: Array, weights: Array) -> Array:
    """For probabilities p and M = (I - p 1') diag(weights)^(1/2), J is M H M' + (M p)(M p)'.

    Unlike the plain sum over classes, this form also takes a curvature H that is averaged over q.
    """
    xp, n_classes = namespace(y), weights.shape[0]
    basis = like(contrasts(n_classes), terms.gradient)
    probability = terms.gradient @ basis + one_hot(y, n_classes)
    transform = (basis - (probability @ basis.T)[:, :, None]) * xp.sqrt(weights)
    on_contrasts, on_probability = transform @ basis.T, transform @ probability[:, :, None]
    return on_contrasts @ terms.curvature @ on_contrasts.mT + on_probability @ on_probability.mT
