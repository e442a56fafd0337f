"""Score an estimator's training rows as if each had been left out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sklearn_blr.backend import Array, as_float, place_of
from sklearn_blr.caller import warn_caller
from sklearn_blr.estimators.base import BLREstimator
from sklearn_blr.estimators.classifier import BLRClassifier
from sklearn_blr.estimators.inputs import check_target, check_weights, result_dtype
from sklearn_blr.estimators.parameters import read_settings
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.predictive import ClassDistribution
from sklearn_blr.predictors import Predictor
from sklearn_blr.predictors.left_out import left_out
from sklearn_blr.predictors.mixture import MixedPredictor
from sklearn_blr.solvers.table import RECIPES


def left_out_scores(estimator: BLREstimator, X: Any, y: Any, weight: Any) -> dict[str, Array]:
    with estimator._predicting(X) as X:
        predictor, fitted = estimator._predictor, estimator._predictor.fitted
        _check_model(predictor)
        # The estimator's own parameters may have been set since the fit, so none is read.
        defaults = BLRClassifier() if fitted.n_classes else BLRRegressor()
        settings = replace(
            read_settings(defaults, estimator.likelihood_, estimator._likelihoods),
            solver=RECIPES[fitted.solver],
            covariance_type=fitted.covariance_type,
        )
        y, weight = check_target(estimator, y, X.shape[0]), check_weights(weight, X.shape[0])
        settings = estimator._with_classes(y, weight, settings)
        rows = estimator._rows(X, *estimator._encode_target(y, weight, settings), place_of(X))
        if abs(rows.total_weight / fitted.total_weight - 1) > 1e-6:
            raise ValueError(
                f"leave_one_out needs the X, y and sample_weight of the fit, which weighed "
                f"{fitted.total_weight:g} rows; these weigh {rows.total_weight:g}. It cannot tell "
                "how far a half_life has faded each row. For new rows, use "
                "predict_dist(X).logpdf(y)."
            )
        *moments, influence, is_lost = left_out(fitted, rows, settings)
        if n_lost := int(rows.place.xp.count_nonzero(is_lost)):
            warn_caller(
                f"{n_lost} rows alone determine their own predictions, to within rounding, so "
                "their scores are not to be trusted. The prior is flat, or the fit exact: refit "
                "without such a row to score it.",
                RuntimeWarning,
            )
        if fitted.n_classes:
            log_density = ClassDistribution(predictor.link, moments, estimator.classes_).logpdf(y)
        else:
            log_density = predictor.distribution_at(*moments).logpdf(rows.y)
        scores = {"log_density": log_density, "influence": influence}
        return {name: as_float(values, result_dtype(X)) for name, values in scores.items()}


def _check_model(predictor: Predictor) -> None:
    fitted, instead = predictor.fitted, "Use cross_val_score"
    if fitted.hidden_layer_sizes or isinstance(predictor, MixedPredictor):
        raise ValueError(
            "leave_one_out is for one linear model, not a mixture or one with hidden_layer_sizes. "
            f"{instead}."
        )
    if fitted.likelihood in ("quantile", "hinge", "custom"):
        raise ValueError(
            f"The {fitted.likelihood} loss is no likelihood, so it cannot give the log density "
            f"that leave_one_out reports. {instead}."
        )
    if not fitted.covariance.keeps_correlations:
        raise ValueError(
            "leave_one_out needs the correlations between weights, to tell how they would move. "
            f"{instead}, or covariance_type='full' with solver='auto'."
        )
