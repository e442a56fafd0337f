"""The prediction methods of `BLRMixtureOptimizer`, which are those of its estimator."""

from __future__ import annotations

from typing import Any, ClassVar

from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array
from sklearn_blr.backend.random import Seed
from sklearn_blr.estimators.base import BLREstimator, only_if
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.predictive import ClassDistribution, RegressionDistribution


def current_estimator(optimizer: Any) -> Any:
    """Return the fitted model if there is one, since `estimator` may have changed after the fit."""
    return vars(optimizer).get("_model", optimizer.estimator)


def is_regression(optimizer: Any) -> bool:
    return isinstance(current_estimator(optimizer), BLRRegressor)


def _is_classification(optimizer: Any) -> bool:
    return not is_regression(optimizer)


def _has_probabilities(optimizer: Any) -> bool:
    estimator = current_estimator(optimizer)
    return estimator is None or hasattr(estimator, "predict_proba")


class MixturePredictions(BLREstimator):
    """Methods that delegate to `_model`, an estimator whose result holds every component."""

    __metadata_request__predict: ClassVar = dict.fromkeys(
        ("return_std", "quantiles", "epistemic"), True
    )
    __metadata_request__predict_proba: ClassVar = {"return_std": True, "quantiles": True}
    _model: Any

    def _fitted_model(self) -> Any:
        check_is_fitted(self, "_model")
        return self._model

    @property
    def coef_names_(self) -> Array:
        """The name of each entry of `coef_`."""
        return self._fitted_model().coef_names_

    def predict(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """Predict as the estimator does, from the mixture. Only a regressor takes more than X."""
        model = self._fitted_model()
        if isinstance(model, BLRRegressor):
            return model.predict(X, return_std, quantiles=quantiles, epistemic=epistemic)
        if return_std or quantiles is not None or epistemic:
            raise ValueError(
                "A classifier's predict takes only X. Give return_std or quantiles to "
                "predict_proba, or use estimator=BLRRegressor()."
            )
        return model.predict(X)

    def predict_dist(self, X: Any) -> ClassDistribution | RegressionDistribution:
        """Return the predictive distribution, as the estimator's `predict_dist` does."""
        return self._fitted_model().predict_dist(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy for a classifier, and R² for a regressor."""
        return self._fitted_model().score(X, y, sample_weight)

    @only_if(_has_probabilities)
    def predict_proba(self, X: Any, return_std: bool = False, *, quantiles: Any = None) -> Any:
        """Return class probabilities, as `BLRClassifier.predict_proba` does."""
        return self._fitted_model().predict_proba(X, return_std, quantiles=quantiles)

    @only_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Array:
        """Return log probabilities, as `BLRClassifier.predict_log_proba` does."""
        return self._fitted_model().predict_log_proba(X)

    @only_if(_is_classification)
    def decision_function(self, X: Any) -> Array:
        """Return scores, as `BLRClassifier.decision_function` does."""
        return self._fitted_model().decision_function(X)

    @only_if(_has_probabilities)
    def sample_proba(self, X: Any, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Return draws of the probabilities, as `BLRClassifier.sample_proba` does."""
        return self._fitted_model().sample_proba(X, n_samples, random_state)

    @only_if(is_regression)
    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Seed = None, *, epistemic: bool = False
    ) -> Array:
        """Return draws of y, as `BLRRegressor.sample_y` does."""
        return self._fitted_model().sample_y(X, n_samples, random_state, epistemic=epistemic)
