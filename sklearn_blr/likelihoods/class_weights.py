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
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.softmax import contrasts, one_hot

_TINY = 1e-300  # Added to denominators, to avoid 0 / 0 in a row whose class is certain.


def design_effect(class_weights: Array, totals: Array) -> float:
    """Return J / H for a model without features, which is Kish's design effect.

    It is the factor by which the class weights overstate the information in the rows. `totals` (K,)
    holds the total weight of each class's rows, including the class weight. One row is added to
    each class, so that a class which a stream has not yet seen still counts.
    """
    shares = (totals + class_weights) / np.sum(totals + class_weights)
    squared_gradients = 1 - 2 * shares + shares @ shares
    curvatures = shares * squared_gradients
    return float(class_weights @ curvatures / max(curvatures.sum(), _TINY)) or 1.0


@dataclass(frozen=True)
class ScoreVariance(ObservationModel):
    """A classifier's `loss`, with each row's curvature replaced by the variance of its gradient.

    Code that sums the weighted curvatures into H then gives J instead. The variance is taken over
    the model's own class probabilities, so J equals H if all class weights are 1.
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
        """Return the terms of y with J as the curvature. `terms_at` evaluates any labels."""
        terms = terms_at(y)
        n_classes = self.class_weights.size
        weights = like(self.class_weights, terms.gradient)
        if n_classes == 2:
            variance = _two_classes(terms, terms_at(1 - y).gradient, y, weights)
        elif self.loss.traits.is_ordered:
            variance = _ordered_classes(terms_at, y, weights)
        elif not self.is_joint:
            variance = _separate_logits(terms, y, weights)
        else:
            variance = _joint_contrasts(terms, y, weights)
        return terms._replace(curvature=variance)


def _two_classes(terms: RowTerms, other_gradient: Array, y: Array, weights: Array) -> Array:
    """Return each row's J, of shape (n, 1), given also the gradient under the opposite label.

    Under any link the gradient has mean zero. The two gradients therefore give the labels'
    probabilities.
    """
    xp = namespace(y)
    own_slope, other_slope = xp.abs(terms.gradient), xp.abs(other_gradient)
    own_weight = weights[0] + (weights[1] - weights[0]) * y[:, None]
    other_weight = xp.sum(weights) - own_weight
    return (
        terms.curvature
        * (own_weight * own_slope + other_weight * other_slope)
        / (own_slope + other_slope + _TINY)
    )


def _ordered_classes(terms_at: Callable[[Array], RowTerms], y: Array, weights: Array) -> Array:
    """Return each row's J, of shape (n, 1), from its terms under every label."""
    xp = namespace(y)
    by_label = [terms_at(xp.full_like(y, label)) for label in range(weights.shape[0])]
    chances = xp.stack([xp.exp(-each.loss) for each in by_label], axis=1)
    slopes = xp.concat([each.gradient for each in by_label], axis=1)
    curvatures = xp.concat([each.curvature for each in by_label], axis=1)
    # The ratio to the mean curvature makes J equal H if all class weights are 1.
    squares = chances * slopes**2
    ratio = (squares @ weights) / (xp.sum(squares, axis=1) + _TINY)
    return (xp.sum(curvatures * one_hot(y, weights.shape[0]), axis=1) * ratio)[:, None]


def _separate_logits(terms: RowTerms, y: Array, weights: Array) -> Array:
    """Return the diagonal of each row's J, of shape (n, K), for independent logits.

    Each logit is treated as a binary problem: its own class against all others, at their mean
    weight.
    """
    xp = namespace(y)
    n_classes = weights.shape[0]
    probability = clip(terms.gradient + one_hot(y, n_classes), 0.0, 1.0)
    weighted = probability * weights
    others_weight = (xp.sum(weighted, axis=1, keepdims=True) - weighted) / (1 - probability + _TINY)
    # For a class that is almost certain, that ratio is only rounding error, so it is bounded.
    others_weight = xp.minimum(xp.maximum(others_weight, 0.0), xp.max(weights))
    return terms.curvature * (weights * (1 - probability) + others_weight * probability)


def _joint_contrasts(terms: RowTerms, y: Array, weights: Array) -> Array:
    """Return each row's J, of shape (n, K - 1, K - 1), for correlated contrasts.

    With probabilities p and ``M = (I - p 1') diag(weights)^(1/2)``, J is ``M H M' + (M p)(M p)'``.
    Unlike a sum over the classes, this form also applies to a curvature H that is averaged over q.
    """
    xp = namespace(y)
    n_classes = weights.shape[0]
    basis = like(contrasts(n_classes), terms.gradient)
    probability = terms.gradient @ basis + one_hot(y, n_classes)
    transform = (basis - (probability @ basis.T)[:, :, None]) * xp.sqrt(weights)
    on_contrasts, on_probability = transform @ basis.T, transform @ probability[:, :, None]
    return on_contrasts @ terms.curvature @ on_contrasts.mT + on_probability @ on_probability.mT
