"""How a linear model's weights depend on its likelihood's learnt values, such as cut points.

With the weights fixed, the values seem better known than they are, and the reverse. One Gaussian
over both gives the right widths, and Newton's step on the values that allows for the weights.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.families import Gaussian
from sklearn_blr.families.fitted import LowRankGaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.learning import DIFFERENCE
from sklearn_blr.likelihoods.row_fits import RowFit
from sklearn_blr.result import Component, FitResult, ValueUncertainty

# The weights may take at most this share of what the rows say about the values. More can only come
# from the approximations here, or from a point that is far from the optimum.
_MOST_SHARED = 0.98
# With so many rows for each weight, the variances of the rows' outputs change no derivative much.
_TALL_ROWS_PER_WEIGHT = 100
_LEAST_CURVATURE = 0.25  # in the log of a value. Every hyperprior gives about that much.


@dataclass(frozen=True)
class Coupling:
    """The P values' curvature with the d weights fixed, and what changes if those follow."""

    conditional: Array  # (P, P)
    root: Array  # (P, P), a square root of the values' posterior covariance
    response: Array  # (d, P), the derivative of the weights' mean in the values
    gradient: Array  # (P,), of the free energy. It leaves out a stream's earlier rows.

    @classmethod
    def of(cls, problem: Problem, likelihood: ObservationModel, q: Any) -> Self:
        """Make one pass over the rows."""
        gradient, hessian, cross = _derivatives(problem, likelihood, q)
        values, vectors = np.linalg.eigh(hessian)
        whitening = vectors / np.sqrt(np.maximum(values, _LEAST_CURVATURE))
        response = -np.stack([q.covariance.solve(column) for column in cross.T], axis=1)
        shared, axes = np.linalg.eigh(-whitening.T @ cross.T @ response @ whitening)
        root = whitening @ axes / np.sqrt(1 - np.clip(shared, 0.0, _MOST_SHARED))
        return cls(np.linalg.inv(whitening @ whitening.T), root, response, gradient)

    def newton_step(self) -> tuple[Array, float]:
        """Return what `joint_step` does, from these derivatives alone."""
        return self.joint_step(-np.linalg.solve(self.conditional, self.gradient))

    def joint_step(self, step: Array) -> tuple[Array, float]:
        """Return Newton's step with the weights following, given the `step` with them fixed.

        The second result is its length in standard errors.
        """
        whitened = self.root.T @ self.conditional @ step
        return self.root @ whitened, float(np.linalg.norm(whitened))


def applies(likelihood: ObservationModel, q: Any) -> bool:
    """Return whether this fit's weights depend on its learnt values, in a way that q can tell."""
    is_correlated = isinstance(q, Gaussian | LowRankGaussian) and q.covariance.keeps_correlations
    learnt = likelihood.learnt
    return (
        likelihood.traits.is_coupled
        and is_correlated
        and learnt is not None
        and not learnt.has_noise_at_bound
    )


def is_tall(problem: Problem) -> bool:
    return problem.total_weight > _TALL_ROWS_PER_WEIGHT * problem.model.n_weights


def _typical_variance(problem: Problem, likelihood: ObservationModel, q: Any) -> float:
    """Return the one variance that best stands in for those of all rows' single outputs.

    Weighted by their curvatures, the rows' variances sum to about the number of weights. The sum of
    those curvatures is the intercept's precision.
    """
    if likelihood.n_outputs > 1 or not (problem.scaling.intercept and isinstance(q, Gaussian)):
        return 0.0
    return q.mean.size / float(q.precision_diagonal[-1])


def _derivatives(problem: Problem, likelihood: ObservationModel, q: Any) -> tuple[Array, ...]:
    """Return the free energy's gradient and Hessian in the values, and its cross derivatives."""
    rows, n_outputs, learnt = problem.rows, likelihood.n_outputs, likelihood.learnt
    assert learnt is not None
    design = problem.scaling.design.to(rows.device)
    weights = rows.device.move(q.mean.reshape(n_outputs, -1))
    forms = None if is_tall(problem) else q.covariance.output_variance(n_outputs, rows.device)
    typical = _typical_variance(problem, likelihood, q) if forms is None else 0.0

    def block(batch: Batch) -> tuple[Array, Array, Array]:
        xp, mean = namespace(weights), batch.shifted(design.outputs(batch.X, weights))
        variance = (
            xp.full_like(mean, typical) if forms is None else forms.variance(design.rows(batch.X))
        )
        _, gradient, hessian, cross = likelihood.value_derivatives(
            batch.y, batch.weight, mean, as_float(variance)
        )
        weighted = batch.weight[:, None] * xp.reshape(cross, (mean.shape[0], -1))
        return gradient, hessian, design.gradient(batch.X, weighted)

    n_sums = design.width if forms is None else forms.sparse_sums(design.width, rows.device)
    row_bytes = 256 if forms is None else 8 * design.width + 512
    gradient, hessian, cross = rows.sum(block, BlockHint(row_bytes, 256, n_sums))
    cross = cross.reshape(n_outputs, -1, design.width).swapaxes(1, 2).reshape(q.mean.size, -1)
    counted = rows.total_weight
    if (earlier := problem.past_fits) is not None and problem.past_gradient is not None:
        hessian = hessian + likelihood.value_derivatives(*RowFit.of(earlier.batch(slice(None))))[2]
        for index, step in enumerate(DIFFERENCE * np.eye(len(hessian))):
            above, below = (
                problem.past_gradient(likelihood.with_values(learnt.values_at(learnt.point + each)))
                for each in (step, -step)
            )
            cross[:, index] += (above - below) / (2 * DIFFERENCE)
        counted += earlier.total_weight
    # Any rows of a stream that have no stand-in are taken to be like the others.
    factor = max(problem.total_weight / counted, 1.0) / problem.temperature
    _, prior_gradient, prior_hessian = learnt.hyperprior_derivatives()
    return factor * gradient + prior_gradient, factor * hessian + prior_hessian, factor * cross


def with_coupling(mode: Component, coupling: Coupling) -> Component:
    """Return the component with the joint uncertainty of its weights and values."""
    assert mode.likelihood.learnt is not None
    names = mode.likelihood.learnt.names
    stds = dict(zip(names, np.linalg.norm(coupling.root, axis=1).tolist(), strict=True))
    likelihood = replace(mode.likelihood, log_stds=stds)
    uncertainty = ValueUncertainty(names, coupling.root, coupling.response @ coupling.root)
    return replace(mode, likelihood=likelihood, value_uncertainty=uncertainty)


def with_value_uncertainty(result: FitResult, problem: Problem) -> FitResult:
    """Return the result of a linear fit, `with_coupling` unless its driver has added that."""
    mode = result.mode
    is_due = mode.value_uncertainty is None and result.diagnostics.converged
    if not (is_due and applies(mode.likelihood, mode.q)):
        return result
    mode = with_coupling(mode, Coupling.of(problem, mode.likelihood, mode.q))
    own = mode.likelihood.marginals()
    # A large fit has listed the values' marginals already, last of all.
    marginals = result.marginals and (*result.marginals[: -len(own)], *own)
    return replace(result, components=(mode,), marginals=marginals)
