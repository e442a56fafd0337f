"""Warn when y varies more than its likelihood allows, which makes every interval too narrow."""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.data import Batch
from sklearn_blr.inference.problem import Problem
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.result import Component

# At this ratio of the true variance to the assumed one, 95% intervals cover 89%.
_HARMFUL_RATIO = 1.5
# Standard errors by which the ratio must exceed 1. It is many, because squares are skewed.
_SIGNIFICANT = 4.0
# Enough rows to measure the ratio to a few percent, at little cost beside a large fit.
_CHECKED_ROWS = 20_000


def warn_of_overdispersion(problem: Problem, component: Component) -> None:
    """Compare the variance of the rows' gradients with their curvature.

    The two are equal if the likelihood is right. Their ratio is the factor by which the posterior
    understates the variance of the weights.
    """
    rows = problem.rows
    if not rows.is_partitioned:
        rows = rows.every(math.ceil(rows.n_rows / _CHECKED_ROWS) | 1)
    model = NetworkModel(
        problem.scaling.design.to(rows.device), problem.model, component.likelihood
    )
    weights = rows.device.move(component.q.mean)

    def sums(batch: Batch) -> tuple[Array, Array, Array]:
        terms = model.row_terms(weights, batch)
        gradient, curvature = terms.gradient[:, 0], terms.curvature[:, 0]
        # A weight below 1 may be the exposure of a rate, whose variance is larger in proportion.
        square_weight = batch.weight * namespace(gradient).minimum(batch.weight, 1.0)
        # The variance of a squared gradient: exact for a gamma, and an upper bound for a Poisson.
        square_variance = 2 * curvature**2 + 6 * curvature
        return square_weight @ gradient**2, batch.weight @ curvature, batch.weight @ square_variance

    observed, expected, variance = map(float, rows.sum(sums, model.backprop_hint(rows)))
    if observed > max(_HARMFUL_RATIO * expected, expected + _SIGNIFICANT * math.sqrt(variance)):
        warn_caller(
            f"y is overdispersed: its variance is about {observed / expected:.2g} times what "
            f"likelihood={problem.traits.name!r} assumes, so the intervals are too narrow. "
            f"{problem.traits.overdispersion_advice}",
            UserWarning,
        )
