"""The base class of the likelihoods that users construct, and of their own losses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator, clone

from sklearn_blr.backend import checks
from sklearn_blr.likelihoods.base import ObservationModel


class Likelihood(BaseEstimator):
    """Subclass this, and define ``loss(self, y, f)``, to fit any loss.

    `loss` takes two 1-D arrays, the targets and the model's outputs, and returns each row's loss.
    The loss needs no derivative, and need not be smooth. A classifier's y is 0 or 1.

    Attributes
    ----------
    link : "identity", "log" or "logit", default="identity"
        For a regressor: whether the prediction is f, exp(f) or sigmoid(f).
    calibrate : bool, default=True
        Whether to estimate the posterior's width from the variance of the rows' gradients (a
        sandwich estimate), because a loss has an arbitrary scale. Set it to False if the loss is
        exactly minus a log-likelihood.
    """

    link: ClassVar[str] = "identity"
    calibrate: ClassVar[bool] = True
    _model: ClassVar[type[ObservationModel]]  # Each built-in likelihood sets this.

    def _given_values(self) -> dict[str, Any]:
        """Return the parameters that are not left to be learnt, after checking them."""
        names = (each.name for each in fields(self._model) if not each.kw_only)
        return {
            name: checks.positive(f"likelihood__{name}", value, "None or ")
            for name in names
            if (value := getattr(self, name, None)) is not None
        }

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these learnt values in place of parameters of None."""
        fitted = clone(self)
        vars(fitted).update({n: v for n, v in values.items() if getattr(self, n, 0) is None})
        return fitted

    def _observation_model(self) -> ObservationModel:
        """Return the observation model, with the given parameters fixed."""
        values = self._given_values()
        return self._model(**values, fixed=frozenset(values))
