"""Integrate over one prior scale by running the rule again at each node of a grid.

With few rows the data's site depends on the prior, so it cannot stay fixed. The nodes are fitted
together, as the independent outputs of one model with a block covariance.

The grid is even in ``asinh(sd / knee)``. That is the log of a large sd, and it is linear near zero,
where the posterior is a smooth function of the sd itself. The midpoint rule then converges fast.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import CubicSpline

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.special import softmax
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.inference.integration.nodes import Nodes
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.priors.gaussian import GaussianPrior, PriorTerm
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.marginal import weighted_quantiles
from sklearn_blr.solvers.full_batch import solve
from sklearn_blr.solvers.objective import Objective
from sklearn_blr.solvers.options import SolverOptions

N_NODES = 10  # They then lie about 0.8 standard deviations apart.
# The quantiles of the sd, under a fixed site, that give the grid's start, its knee and its end.
_LEVELS = np.array([0.001, 0.25, 0.999])
# A fixed site understates the upper tail, so the grid's end is multiplied by this. If the last
# node still has more than `_LAST_WEIGHT`, the end is multiplied by its square and all are refitted.
_STRETCH = 1.7
_LAST_WEIGHT = 0.01
_MAX_GRIDS = 3
# The evidence's slope sums over all weights, so their errors must be well below an sd.
_OPTIONS = SolverOptions(rate=1.0, max_updates=100, tolerance=0.05, accelerate=True)
_N_FINE = 200  # points at which the scale's own posterior is interpolated


@dataclass(frozen=True)
class _Replicated(ObservationModel):
    """The sum of a likelihood with one output over several independent outputs."""

    likelihood: ObservationModel
    n_copies: int

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def n_outputs(self) -> int:
        return self.n_copies

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        repeated = xp.broadcast_to(y[:, None, ...], (*mean.shape, *y.shape[1:]))
        repeated = xp.reshape(repeated, (-1, *y.shape[1:]))
        columns = (xp.reshape(moment, (-1, 1)) for moment in (mean, variance))
        terms = self.likelihood.expected_terms(repeated, *columns)
        loss, gradient, curvature = (xp.reshape(term, mean.shape) for term in terms[:3])
        return RowTerms(xp.sum(loss, axis=1), gradient, curvature)


def _fit_together(problem: Problem, rough: Nodes, values: Array) -> tuple[Array, Array]:
    """Return the means (M, d) and the covariances (M, d, d) at these `values` of the scale."""
    mode, precisions = rough.mode.gaussian, rough.scales.precisions(values[:, None])
    no_scale = PriorTerm(np.arange(0), Precision(SHARED_SCALE, 1.0))
    objective = Objective(
        LinearModel(
            problem.scaling.design.to(problem.rows.device),
            _Replicated(rough.mode.likelihood, values.size),
        ),
        problem.rows,
        GaussianPrior.of(
            precisions.ravel(), [no_scale], 0.0, np.resize(rough.scales.mean, precisions.size)
        ),
        problem.noise,
        problem.temperature,
    )
    # Start where the mode's site puts each node. A weaker prior than the mode's could then give
    # variances at which the loss overflows, so those nodes start at the mode.
    rises = np.maximum(precisions - rough.scales.precisions(rough.scales.values), 0.0)
    blocks = mode.precision.dense() + rises[:, :, None] * np.eye(mode.mean.size)
    covariance = DenseMatrix(blocks).factorize()
    mean = np.tile(mode.mean, values.size) - covariance.solve((rises * mode.mean).ravel())
    run = solve(objective, Gaussian(mean, covariance), _OPTIONS)
    if not run.converged:
        raise InvalidCandidate("The nodes did not converge.")
    return run.q.mean.reshape(precisions.shape), np.linalg.inv(run.q.precision.entries)


def refitted_nodes(problem: Problem, rough: Nodes) -> Nodes:
    """Return nodes that are each a fit of their own, given the `rough` ones of a fixed site.

    Raise `InvalidCandidate` if they do not converge, or if the scale's tail is too long for them.
    """
    scales = rough.scales
    low, knee, high = weighted_quantiles(rough.prior_variances**0.5, rough.weights, _LEVELS)
    high *= _STRETCH
    for _ in range(_MAX_GRIDS):
        first, last = np.arcsinh([low / knee, high / knee])
        first *= first > last / N_NODES  # A grid that nearly reaches zero may as well start there.
        grid = first + (np.arange(N_NODES) + 0.5) * (last - first) / N_NODES
        values = (knee * np.sinh(grid)) ** -2
        means, covariances = _fit_together(problem, rough, values)
        variances = np.linalg.diagonal(covariances)
        # At a fixed point of the rule, the evidence's slope in the log sd needs no further pass.
        slopes = values * ((means**2 + variances) @ scales.patterns[0]) - scales.counts[0]
        log_evidence = CubicSpline(grid, slopes / np.tanh(grid)).antiderivative()
        fine = first + (np.arange(_N_FINE) + 0.5) * (last - first) / _N_FINE
        weights, fine_weights = (
            softmax(
                log_evidence(points)
                - scales.hyperprior.loss((knee * np.sinh(points)) ** -2)
                - np.log(np.tanh(points)),
                axis=0,
            )
            for points in (grid, fine)
        )
        if weights[-1] <= _LAST_WEIGHT:
            break
        high *= _STRETCH**2
    else:
        raise InvalidCandidate("The scale's posterior reaches past every grid.")
    mode = rough.mode.gaussian
    whitening = np.linalg.inv(mode.covariance.unwhiten_shifts(np.eye(mode.mean.size)))
    whitened = whitening.T @ covariances @ whitening
    return replace(
        rough,
        weights=weights,
        shifts=(means - mode.mean) @ whitening,
        variances=variances,
        combine=lambda coefficients: np.tensordot(coefficients, whitened, axes=1),
        prior_variances=1 / values[:, None],
        angles=np.zeros((N_NODES, 0)),
        marginals=(
            scales.marginal(0, -2 * (math.log(knee) + np.log(np.sinh(fine))), fine_weights),
        ),
    )
