"""Warn when y varies more than its likelihood allows, which makes every interval too narrow.

The test is Pearson's. It compares the rows' squared gradients with their curvatures, whose means
are equal if the likelihood is right. Their ratio is the factor by which the posterior understates
the variance of the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.target import values_of
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.result import Component

# At this ratio of the true variance to the assumed one, 95% intervals cover 89%.
_HARMFUL_RATIO = 1.5
# Standard errors by which the ratio must exceed 1. So many are needed because squares are skewed.
_SIGNIFICANT_ERRORS = 4.0
# Enough rows to measure the ratio to a few percent, at little cost beside a large fit.
_CHECKED_ROWS = 20_000
# The relative error that a whole number may have after a division and a product in float32.
_WHOLE_TOLERANCE = 1e-6


def warn_of_overdispersion(problem: Problem, component: Component) -> None:
    """Test a fitted linear model or network for overdispersion, at its mean weights."""
    rows = problem.rows
    if not rows.is_partitioned:
        rows = rows.every(math.ceil(rows.n_rows / _CHECKED_ROWS) | 1)
    model = NetworkModel(
        problem.scaling.design.to(rows.device), problem.model, component.likelihood
    )
    weights = rows.device.move(component.q.mean)
    _test_rows(
        rows,
        lambda batch: model.row_terms(weights, batch),
        model.backprop_hint(rows),
        problem.traits,
    )


def warn_of_overdispersed_fits(likelihood: ObservationModel, fits: RowFits) -> None:
    """Test any model for overdispersion, given the mean and variance of each row's output.

    The terms are averaged over the output, whose variance stays large if the weights drift.
    """

    def row_terms(batch: Batch) -> RowTerms:
        fit = RowFit.of(batch)
        return likelihood.expected_terms(fit.y, fit.mean, fit.variance)

    _test_rows(fits.cache, row_terms, fits.block_hint, likelihood.traits)


def _test_rows(
    rows: Source, row_terms: Callable[[Batch], RowTerms], hint: BlockHint, traits: Traits
) -> None:
    """Warn if the rows' squared gradients are significantly larger than their curvatures.

    A sample weight usually counts copies of its row. If y holds rates, the weight is an exposure,
    and the row is the single count ``y * weight``. Rates are recognised by a y that is not whole,
    while that product is whole in every row. One pass sums the statistic for both readings.
    """

    def sums(batch: Batch) -> tuple[Array, ...]:
        terms, weight = row_terms(batch), batch.weight
        gradient, curvature = terms.gradient[:, 0], terms.curvature[:, 0]
        xp = namespace(gradient)
        return (
            weight @ curvature,
            # A weight below 1 is no number of copies, so it is taken as an exposure in any case.
            (weight * xp.minimum(weight, 1.0)) @ gradient**2,
            weight @ _variance_of_square(curvature),
            weight**2 @ gradient**2,
            xp.sum(_variance_of_square(weight * curvature)),
            weight @ _is_fractional(values_of(batch.y)),
            weight @ _is_fractional(values_of(batch.y) * weight),
        )

    totals = map(float, rows.sum(sums, hint))
    expected, observed, variance, *as_rates, fractional_y, fractional_products = totals
    if traits.support == "counts" and fractional_y and not fractional_products:
        observed, variance = as_rates
    significant = expected + _SIGNIFICANT_ERRORS * math.sqrt(variance)
    if observed > max(_HARMFUL_RATIO * expected, significant):
        warn_caller(
            f"y is overdispersed: its variance is about {observed / expected:.2g} times what "
            f"likelihood={traits.name!r} assumes, so the intervals are too narrow. "
            f"{traits.overdispersion_advice}",
            UserWarning,
        )


def _variance_of_square(curvature: Array) -> Array:
    """Return the variance of a squared gradient: exact for a gamma, an upper bound for a count."""
    return 2 * curvature**2 + 6 * curvature


def _is_fractional(values: Array) -> Array:
    """Return 1 where a non-negative value is further from a whole number than rounding explains."""
    xp = namespace(values)
    return as_float(xp.abs(values - xp.round(values)) > _WHOLE_TOLERANCE * values)
