"""Score an estimator's training rows as if each had been left out."""

from __future__ import annotations

from typing import Any

from sklearn_blr.backend import Array, as_float, device_of
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.estimators.supervised import SupervisedEstimator
from sklearn_blr.estimators.validation.inputs import check_target, check_weights, result_dtype
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.predictive import ClassDistribution
from sklearn_blr.predictive.compound import distribution_of_y
from sklearn_blr.predictive.leave_one_out import left_out
from sklearn_blr.predictive.predict import class_link
from sklearn_blr.result import FitResult


def left_out_scores(
    estimator: SupervisedEstimator, X: Any, y: Any, weight: Any
) -> dict[str, Array]:
    """Return each row's leave-one-out log density and its influence, as arrays of shape (n,)."""
    with estimator._predicting(X) as X:
        result = estimator._result
        _check_model(result)
        y, weight = check_target(estimator, y, X.shape[0]), check_weights(weight, X.shape[0])
        encoded = estimator._encode_target(
            y, weight, result.traits, estimator._class_weights(y, weight)
        )
        rows = estimator._rows(X, *encoded, device_of(X))
        if abs(rows.total_weight / result.total_weight - 1) > 1e-6:
            raise ValueError(
                f"leave_one_out needs the X, y and sample_weight of the fit, which weighed "
                f"{result.total_weight:g} rows; these weigh {rows.total_weight:g}. It cannot tell "
                "how far a half_life has faded each row. For new rows, use "
                "predict_dist(X).logpdf(y)."
            )
        *moments, influence, is_lost = left_out(result, rows)
        if n_lost := int(rows.device.xp.count_nonzero(is_lost)):
            warn_caller(
                f"{n_lost} rows alone determine their own predictions, to within rounding, so "
                "their scores are not to be trusted. The prior is flat, or the fit exact: refit "
                "without such a row to score it.",
                RuntimeWarning,
            )
        if result.n_classes:
            classes = ClassDistribution(class_link(result), moments, estimator.classes_)
            log_density = classes.logpdf(y)
        else:
            variance = variance_inflation(result.likelihood.noise_dof) * moments[1]
            log_density = distribution_of_y(result.likelihood, moments[0], variance).logpdf(rows.y)
        scores = {"log_density": log_density, "influence": influence}
        return {name: as_float(values, result_dtype(X)) for name, values in scores.items()}


def _check_model(result: FitResult) -> None:
    """Refuse a model whose rows cannot be left out without refitting."""
    instead = "Use cross_val_score"
    if not result.model.is_linear or result.is_mixture:
        raise ValueError(
            "leave_one_out is for one linear model, not a mixture or one with hidden_layer_sizes. "
            f"{instead}."
        )
    if not result.traits.normalized:
        raise ValueError(
            f"The {result.traits.name} loss is no likelihood, so it cannot give the log density "
            f"that leave_one_out reports. {instead}."
        )
    if not result.only.q.covariance.keeps_correlations:
        raise ValueError(
            "leave_one_out needs the correlations between weights, to tell how they would move. "
            f"{instead}, or covariance_type='full' with solver='auto'."
        )
