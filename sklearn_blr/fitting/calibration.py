"""A loss that is no likelihood has no true posterior width, so a sandwich estimate supplies one."""

from __future__ import annotations

from sklearn_blr.backend import Array, namespace
from sklearn_blr.control.descent import Result
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.fitting.alternation import row_fit
from sklearn_blr.likelihoods.custom import smoothing_variance
from sklearn_blr.likelihoods.kinked import PinballLoss
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.objective import Objective
from sklearn_blr.rule import Natural

_MOST_LEVERAGE = 0.9


def calibrated_root(objective: Objective, result: Result, link: str) -> Array:
    """A root of ``H^-1 J H^-1``: H is the curvature, and J the variance of the gradient.

    The prior adds its precision to both, so a weight that the rows cannot see keeps its prior.
    """
    model, q = objective.model, result.q
    assert isinstance(model, LinearModel)
    xp, loss, fit = namespace(q.mean), model.loss, row_fit(objective, q)
    curvature = loss.expectation(fit.y, fit.mean, smoothing_variance(link, fit)).curvature
    if isinstance(loss, PinballLoss):
        squares = xp.full_like(curvature, loss.information)
    else:  # Each gradient as it would be, had its row not pulled the fit towards itself.
        leverage = xp.clip(curvature * fit.variance / objective.temperature, 0.0, _MOST_LEVERAGE)
        squares = (loss.expectation(fit.y, fit.mean, fit.variance).gradient / (1 - leverage)) ** 2

    def with_precision(row_values: Array) -> Array:
        site = Natural((0 * q.mean, model.gram(q, objective.rows, row_values)))
        precision = objective.move(q, site, result.strengths).target.parts[1]
        return q.with_shift(Natural((0 * q.mean, precision)))

    try:
        bread, filling = with_precision(curvature), with_precision(squares)
    except InvalidCandidate:  # An exact fit, or a loss that is not convex: q is all there is.
        return q.root
    if q.root.ndim == 1:
        return bread.variance / filling.root
    return bread.root @ (bread.root.mT @ filling.factor)
