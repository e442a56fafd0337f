"""The sandwich estimate of the covariance, for a loss that is not a log likelihood.

The scale of such a loss is arbitrary, so the covariance of q does not measure the uncertainty of
the weights. The estimate is computed once, after the fit, and is not a step of the learning rule.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data import Batch
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.covariance import Covariance, SymmetricMatrix
from sklearn_blr.inference.hyperparameters.likelihood import row_fits
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits, smoothing_variance
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.full_batch import Run
from sklearn_blr.solvers.objective import Objective

# A row's gradient is divided by 1 - leverage. This cap keeps that correction to a factor of 10.
_MAX_LEVERAGE = 0.9


def sandwich_covariance(problem: Problem, objective: Objective, run: Run) -> Covariance:
    """Return ``H^-1 J H^-1``: H is the curvature, and J the variance of the gradient.

    The prior adds its precision to both, so a weight that the rows cannot see keeps its prior.
    """
    model, q = objective.model, run.q
    assert isinstance(model, LinearModel)
    fits = row_fits(objective, q)
    terms = _terms_of_rows(problem, model.likelihood, fits)

    def with_prior(gram: SymmetricMatrix) -> SymmetricMatrix:
        return objective.update(q, Natural((0 * q.mean, gram)), run.scales).target.parts[1]

    grams = model.grams(q, objective.rows.with_cache(fits.cache), terms)
    curvature, score_variance = map(with_prior, grams)
    try:
        return curvature.factorize().between(score_variance)
    except InvalidCandidate:
        # After an exact fit, or with a loss that is not convex, there may be no valid estimate.
        return q.covariance


def sandwich_sums(problem: Problem, loss: ObservationModel, fits: RowFits) -> tuple[float, float]:
    """Return the sums of the rows' factors in H and in J."""
    terms = _terms_of_rows(problem, loss, fits)
    curvature, scores = fits.cache.sum(
        lambda batch: tuple(batch.weight @ each[:, 0] for each in terms(batch)), fits.block_hint
    )
    return float(curvature), float(scores)


def _terms_of_rows(
    problem: Problem, loss: ObservationModel, fits: RowFits
) -> Callable[[Batch], tuple[Array, Array]]:
    """Return `_row_terms` as a function of the batch alone."""
    smoothing = smoothing_variance(problem.traits.link, fits)
    weights = problem.class_weights
    weights = None if weights is None else weights / problem.design_effect
    return partial(_row_terms, loss, smoothing, problem.settings.temperature, weights)


def _row_terms(
    loss: ObservationModel,
    smoothing: float,
    temperature: float,
    class_weights: Array | None,
    batch: Batch,
) -> tuple[Array, Array]:
    """Return each row's factor in H and in J, both of shape ``(n, 1)``.

    `smoothing` is a variance added to each row's output, so that a non-smooth loss has a curvature.
    """
    xp, fit = namespace(batch.y), RowFit.of(batch)
    least_variance = loss.least_noise**2
    curvature = loss.expected_terms(
        fit.y, fit.mean, fit.variance + max(smoothing, least_variance)
    ).curvature
    if loss.score_variance is not None:
        return curvature, xp.full_like(curvature, loss.score_variance)
    # A sample weight counts copies of a row, and enters J once. A class weight enters it squared.
    class_weight = 1.0
    if class_weights is not None:
        class_weight = one_hot(fit.y, 2) @ like(class_weights[:, None], fit.y)
    # Dividing by 1 - leverage approximates the gradient with the row left out of the fit (HC3).
    leverage = xp.clip(class_weight * curvature * fit.variance / temperature, 0.0, _MAX_LEVERAGE)
    gradient = loss.expected_terms(fit.y, fit.mean, fit.variance).gradient
    return curvature, class_weight * (
        gradient / (1 - leverage)
    ) ** 2 + least_variance * curvature**2
