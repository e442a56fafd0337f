"""Combine experts' forecasts, with a regret bound that holds on any sequence."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, as_float, checks, like, namespace, resolve_device, to_host
from sklearn_blr.estimators.base import BLREstimator
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import (
    check_real_target,
    check_target,
    check_weights,
    result_dtype,
)
from sklearn_blr.latent.experts import LOSSES, CumulativeLosses, add_rows


class BLRExpertAggregator(RegressorMixin, BLREstimator):
    """A weighted average of forecasts that does nearly as well as the best one in hindsight.

    Each column of X is an expert's forecast of y, and rows are in the order of time. The method is
    multiplicative weights, which is the closed form of the learning rule for a categorical
    distribution over the experts.

    Parameters
    ----------
    loss : "squared_error", "absolute_error" or "log_loss", default="squared_error"
        With "log_loss", X holds probabilities and y is from 0 to 1.
    learning_rate : "auto" or float, default="auto"
        The weights are the softmax of minus this times the experts' total losses. "auto" is
        AdaHedge's rate, which needs neither the number of rows nor the range of the losses. It is
        modified to withstand a very poor expert, outliers in y, and one outlying forecast from
        each expert. For "log_loss", "auto" is 1.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    weights_ : ndarray of shape (n_experts,)
    regret_ : float
        The total loss of the forecasts made before each row was seen, less the best expert's.
    expert_losses_ : ndarray of shape (n_experts,)
        Each expert's total loss.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRExpertAggregator
    >>> model = BLRExpertAggregator().fit([[1, 3], [2, 0], [3, 5]], [1, 2, 3])
    >>> model.weights_.round(1)
    array([1., 0.])
    """

    __module__ = "sklearn_blr"
    # These hold `largest` with `rest`, and `first_losses`, of `CumulativeLosses`. Older saved
    # models lack them.
    _loss_parts: tuple[Array, Array] | None = None
    _first_losses: Array | None = None

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        learning_rate: float | str = "auto",
        device: str | None = None,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Start from equal weights, and update them after each row in turn."""
        return self._update(X, y, is_first=True)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Continue with more rows. The result does not depend on how rows are cut into batches."""
        return self._update(X, y, is_first=not hasattr(self, "weights_"))

    def _update(self, X: Any, y: Any, *, is_first: bool) -> Self:
        loss = checks.one_of(LOSSES, "loss", self.loss)
        device = resolve_device(self.device, X)
        rate = checks.auto_or_positive("learning_rate", self.learning_rate)
        if rate is None and loss == "log_loss":
            rate = 1.0  # This is Bayes' rule.
        if not is_first and loss != self._loss:
            raise ValueError(f"partial_fit cannot go on from loss={self._loss!r}. Call fit.")
        with all_or_nothing(self), device.active():
            X = as_float(device.move(self._read_rows(X, reset=is_first)))
            y = device.move(check_real_target(check_target(self, y, X.shape[0])))
            if loss == "log_loss":
                _check_probabilities(X=X, y=y)
            earlier = CumulativeLosses.empty(X.shape[1]) if is_first else self._earlier_losses()
            losses = add_rows(earlier, X.T, y, loss, rate)
            self._loss: str = loss
            self._totals: tuple[float, float, int] = (losses.own_loss, losses.gap, losses.n_rows)
            self._loss_parts = (losses.largest, losses.rest)
            self._first_losses = losses.first_losses
            self.expert_losses_: Array = losses.expert_losses
            self.weights_ = losses.weights(rate)
            self.regret_ = losses.own_loss - float(losses.expert_losses.min())
        return self

    def _earlier_losses(self) -> CumulativeLosses:
        """Rebuild the summary of the rows so far from the saved attributes."""
        totals = self.expert_losses_
        largest, rest = self._loss_parts or (np.zeros_like(totals), totals)
        return CumulativeLosses(totals, largest, rest, *self._totals, self._first_losses)

    def predict(self, X: Any) -> Array:
        """Return the weighted average of each row's forecasts."""
        with self._predicting(X) as X:
            forecasts = as_float(X)
            mixed = forecasts @ like(self.weights_, forecasts)
            if self._loss == "log_loss":
                _check_probabilities(X=forecasts)
                # The weights' sum may round to above one, and so could the probability.
                mixed = namespace(mixed).minimum(mixed, namespace(mixed).max(forecasts, axis=1))
            return as_float(mixed, result_dtype(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of `predict`."""
        mixed = to_host(self.predict(X))
        y = check_real_target(check_target(self, y, mixed.size))
        return r2_score(y, mixed, sample_weight=check_weights(sample_weight, mixed.size))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # scikit-learn's test features are not forecasts.
        return tags


def _check_probabilities(**arrays: Array) -> None:
    """Raise an error that names the array if any of its values is outside [0, 1]."""
    for name, values in arrays.items():
        if not bool(namespace(values).all((values >= 0) & (values <= 1))):
            raise ValueError(
                f"loss='log_loss' needs every value of {name} to be from 0 to 1. For other "
                "forecasts use loss='squared_error'."
            )
