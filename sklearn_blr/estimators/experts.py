"""Combine experts' forecasts, with a regret bound that holds on any sequence."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, as_float, checks, like, namespace, resolve_device, to_host
from sklearn_blr.estimators.plain import PlainEstimator
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import (
    check_real_target,
    check_target,
    check_weights,
    result_dtype,
)
from sklearn_blr.latent.experts import LOSSES, Ledger, play


class BLRExpertAggregator(RegressorMixin, PlainEstimator):
    """A weighted average of forecasts that does nearly as well as the best one in hindsight.

    Each column of X is an expert's forecast of y, and rows are in the order of time. The rule on a
    categorical candidate is multiplicative weights.

    Parameters
    ----------
    loss : "squared_error", "absolute_error" or "log_loss", default="squared_error"
        With "log_loss", X holds probabilities and y is from 0 to 1.
    learning_rate : "auto" or float, default="auto"
        The weights are the softmax of minus this times the experts' total losses. "auto" is
        AdaHedge's, which needs no horizon and no range of the losses, made robust to an absurd
        expert and to one wild row. For "log_loss" it is 1.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    weights_ : ndarray of shape (n_experts,)
    regret_ : float
        The total loss of the forecasts made before each row was seen, less the best expert's.
    expert_losses_ : ndarray of shape (n_experts,)
        Their totals.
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
    _loss_parts: tuple[Array, Array] | None = None  # Each expert's largest loss, and the rest.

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
        """Play through the rows from equal weights."""
        return self._play(X, y, is_first=True)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Play on through more rows. How they are cut into batches changes nothing."""
        return self._play(X, y, is_first=not hasattr(self, "weights_"))

    def _play(self, X: Any, y: Any, *, is_first: bool) -> Self:
        loss, device = checks.one_of(LOSSES, "loss", self.loss), resolve_device(self.device, X)
        rate = checks.auto_or_positive("learning_rate", self.learning_rate)
        rate = rate or (1.0 if loss == "log_loss" else None)
        if not is_first and loss != self._loss:
            raise ValueError(f"partial_fit cannot go on from loss={self._loss!r}. Call fit.")
        with all_or_nothing(self), device.active():
            X = as_float(device.move(self._read_rows(X, reset=is_first)))
            y = device.move(check_real_target(check_target(self, y, X.shape[0])))
            if loss == "log_loss":
                _check_probabilities(X=X, y=y)
            zeros = np.zeros(X.shape[1])
            ledger = Ledger(zeros, zeros)
            if not is_first:
                largest, rest = self._loss_parts or (zeros, self.expert_losses_)
                ledger = Ledger(largest, rest, *self._totals)
            ledger = play(ledger, X.T, y, loss, rate)
            self._loss: str = loss
            self._totals: tuple[float, float, int] = ledger[2:]
            self._loss_parts = ledger[:2]
            self.expert_losses_: Array = ledger.expert_losses
            self.weights_ = ledger.weights(rate)
            self.regret_ = ledger.own_loss - float(ledger.expert_losses.min())
        return self

    def predict(self, X: Any) -> Array:
        """The weighted average of each row's forecasts."""
        with self._predicting(X) as X:
            forecasts = as_float(X)
            mixed = forecasts @ like(self.weights_, forecasts)
            if self._loss == "log_loss":
                _check_probabilities(X=forecasts)
                # The weights' sum may round to above one.
                mixed = namespace(mixed).minimum(mixed, namespace(mixed).max(forecasts, axis=1))
            return as_float(mixed, result_dtype(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of `predict`."""
        mixed = to_host(self.predict(X))
        y = check_real_target(check_target(self, y, mixed.size))
        return r2_score(y, mixed, sample_weight=check_weights(sample_weight, mixed.size))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # on features that are no forecasts
        return tags


def _check_probabilities(**arrays: Array) -> None:
    for name, values in arrays.items():
        if not bool(namespace(values).all((values >= 0) & (values <= 1))):
            raise ValueError(
                f"loss='log_loss' needs every value of {name} to be from 0 to 1. For other "
                "forecasts use loss='squared_error'."
            )
