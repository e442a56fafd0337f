"""Score an estimator's training rows as if each had been left out."""

from __future__ import annotations

from typing import Any

from sklearn_blr.backend import Array, as_float, device_of
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.data import Rows
from sklearn_blr.data.target import as_given, has_sizes
from sklearn_blr.estimators.supervised import SupervisedEstimator
from sklearn_blr.estimators.validation.inputs import check_target, check_weights, result_dtype
from sklearn_blr.families.fitted import Draws
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.predictive import ClassDistribution
from sklearn_blr.predictive.compound import distribution_of_y
from sklearn_blr.predictive.leave_one_out import left_out, left_out_by_draws, reweighted
from sklearn_blr.result import Component, FitResult


def training_rows(
    estimator: SupervisedEstimator, X: Array, y: Any, weight: Any
) -> tuple[Rows, Array]:
    """Return the rows of the fit and their y as it was given, from an X that has been validated."""
    result = estimator._result
    y, weight = check_target(estimator, y, X.shape[0]), check_weights(weight, X.shape[0])
    encoded = estimator._encode_target(
        y, weight, result.traits, estimator._class_weights(y, weight)
    )
    rows = estimator._rows(X, *encoded, device_of(X), result.traits)
    if abs(rows.total_weight / result.total_weight - 1) > 1e-6:
        raise ValueError(
            f"Leaving rows out needs the X, y and sample_weight of the fit, which weighed "
            f"{result.total_weight:g} rows; these weigh {rows.total_weight:g}. It cannot tell "
            "how far a half_life has faded each row. For new rows, use "
            "predict_dist(X).logpdf(y)."
        )
    return rows, y


def left_out_scores(
    estimator: SupervisedEstimator, X: Any, y: Any, weight: Any
) -> dict[str, Array]:
    """Return each row's leave-one-out log density and its influence, as arrays of shape (n,)."""
    with estimator._predicting(X) as X:
        result = estimator._result
        if reason := obstacle(result):
            raise ValueError(reason)
        rows, y = training_rows(estimator, X, y, weight)
        if isinstance(result.components[0].q, Draws):
            log_density, influence = left_out_by_draws(result, rows)
        else:
            log_density, influence = _gaussian_scores(estimator, rows, y)
        scores = {"log_density": log_density, "influence": influence}
        return {name: as_float(values, result_dtype(X)) for name, values in scores.items()}


def left_out_distribution(
    estimator: SupervisedEstimator, component: Component, rows: Rows
) -> tuple[Any, Array, Array]:
    """Return each row's distribution without it, and then the last two results of `left_out`."""
    result, likelihood = estimator._result, component.likelihood
    mean, variance, influence, is_undetermined = left_out(result, component, rows)
    if (calibration := result.calibration_of(component)) is not None:
        mean, variance = calibration.applied(mean, variance)
    distribution: Any
    if result.n_classes:
        link = likelihood.probabilities
        distribution = ClassDistribution(link, (mean, variance), estimator.classes_)
    else:
        variance = variance_inflation(likelihood.noise_dof) * variance
        size = rows.y[:, 1] if has_sizes(rows.y) else None
        distribution = distribution_of_y(likelihood, mean, variance, size=size)
    return distribution, influence, is_undetermined


def _gaussian_scores(estimator: SupervisedEstimator, rows: Rows, y: Array) -> tuple[Array, Array]:
    """Return the log densities and the influences under one Gaussian, or a mixture of them."""
    result, xp = estimator._result, rows.device.xp

    def scores(component: Component) -> tuple[Array, Array, Array]:
        distribution, influence, is_undetermined = left_out_distribution(estimator, component, rows)
        return (
            distribution.logpdf(y if result.n_classes else as_given(rows.y)),
            influence,
            is_undetermined,
        )

    *at_mode, is_undetermined = scores(result.mode)
    if count := int(xp.count_nonzero(is_undetermined)):
        warn_caller(
            f"{count} rows alone determine their own predictions, to within rounding, so their "
            "scores are not to be trusted. The prior is flat, or the fit exact: refit without such "
            "a row to score it.",
            RuntimeWarning,
        )
    result = result.over_values if result.n_classes else result
    if result.plug_in is None and not result.is_mixture:
        return at_mode[0], at_mode[1]
    by_component = zip(*(scores(member.component) for member in result.members), strict=True)
    *own, fails = (xp.stack(columns, axis=1) for columns in by_component)
    # A merged component can be wider than a row's site allows. The mode stands in for it there.
    pairs = zip(at_mode, own, strict=True)
    log_densities, influences = (xp.where(fails, mode[:, None], each) for mode, each in pairs)
    exponents = rows.batch(slice(None)).weight / result.loss_divisor
    return reweighted(result.member_weights, log_densities, influences, exponents)


def obstacle(result: FitResult) -> str | None:
    """Return why this model's rows cannot be left out without refitting, or None if they can."""
    if not result.traits.normalized:
        return (
            f"The {result.traits.name} loss is no likelihood, so it cannot give the log density "
            "that leave_one_out reports. Use cross_val_score."
        )
    # A Kronecker covariance is added to a diagonal fit, and does not know how single rows moved it.
    if not result.mode.q.covariance.keeps_correlations:
        return (
            "leave_one_out needs a fit that learnt the correlations between weights, to tell how "
            "they would move. Use cross_val_score, or covariance_type='full' with solver='auto'."
        )
    return None
