"""The state of a large fit between its iterations, and what follows from it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, to_host
from sklearn_blr.families.covariance import DenseCovariance
from sklearn_blr.inference.full_batch import surviving_digits
from sklearn_blr.inference.hierarchy import Hierarchy, HierarchyState
from sklearn_blr.inference.hyperparameters.marginals import Marginals
from sklearn_blr.inference.large.rows import EvaluatedRows, RowVariances
from sklearn_blr.inference.large.structure import Inverse, Inverter
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.priors import correlations
from sklearn_blr.priors.features import FeaturePrior
from sklearn_blr.solvers.anderson import Anderson


def uses_variances(problem: Problem) -> bool:
    """Return whether the rows' gradients and curvatures depend on q's covariance."""
    return not (problem.traits.conjugate or problem.settings.solver.at_mean)


@dataclass(frozen=True)
class State:
    """Everything that the next iteration depends on. There are K outputs of d weights each."""

    hierarchy: Hierarchy
    hyper: HierarchyState  # the values of the prior and of the noise
    likelihood: ObservationModel
    mean: Array  # (K, d)
    rows: EvaluatedRows  # at the `mean`, or one small step before it
    inverter: Inverter  # for the curvature of those `rows`
    # The rows' curvatures are scaled to this sum, which is extrapolated with the hyperparameters.
    # It follows them closely, and would otherwise lag one iteration behind.
    total_curvature: float
    last_inverse: Inverse | None = None  # Read it as `inverse`.
    # An approximate covariance's row variances are multiplied by this, which makes their sum right.
    variance_factor: float = 1.0
    # It multiplies the steps of the rows' variances, and unchecked ones of the mean.
    damping: float = 1.0
    memory: Anderson = field(default_factory=Anderson)
    change: float = math.inf  # of the last iteration, in standard deviations or standard errors
    n_rejected: int = 0

    @property
    def problem(self) -> Problem:
        return self.hierarchy.problem

    @property
    def inverse(self) -> Inverse:
        """The inverse of the precision, from the last call of `inverted`."""
        assert self.last_inverse is not None
        return self.last_inverse

    @cached_property
    def prior(self) -> FeaturePrior:
        """The prior at the present hyperparameters."""
        return self.hierarchy.prior(self.hyper.sites)

    @cached_property
    def prior_precisions(self) -> Array:
        return self.prior.precisions_at(1.0)

    @property
    def prior_mean(self) -> Array:
        mean = self.prior.mean
        return np.zeros_like(self.mean) if mean is None else mean.reshape(self.mean.shape)

    def prior_times(self, weights: Array) -> Array:
        """Multiply each output's `weights`, (K, d), by the prior's precision matrix."""
        return self.prior_product(HOST)(weights)

    def prior_product(self, device: Device) -> Callable[[Array], Array]:
        """Return `prior_times` for weights on the `device`."""
        if not self.prior.correlations:
            precisions = device.move(self.prior_precisions.reshape(-1, self.prior.width))
            return lambda weights: precisions * weights
        xp, matrix = device.xp, device.move(self._prior_matrix)
        return lambda weights: xp.reshape(
            (matrix @ xp.reshape(weights, (-1, self.prior.size)).T).T, weights.shape
        )

    @cached_property
    def _prior_matrix(self) -> Array:
        return self.prior.precision_matrix()

    def covariance_times(self, vector: Array) -> Array:
        """Multiply a flat `vector` on the host by the covariance."""
        return to_host(self.inverse.covariance.solve(self.rows.device.move(vector)))

    @property
    def share(self) -> float:
        """The share of the outputs that the loss depends on.

        Softmax ignores a shift that is common to its K outputs. Independent outputs describe the
        other K - 1 directions best if their curvature is divided by this share.
        """
        return 1 - self.likelihood.ignores_common_shift / len(self.mean)

    @property
    def data_scale(self) -> float:
        """The factor on the rows' loss."""
        return float(self.hyper.noise / self.problem.temperature)

    @property
    def curvature_scale(self) -> float:
        """The factor on the rows' cached curvatures in each output's own precision."""
        return self.data_scale / self.share

    @cached_property
    def _independent_marginals(self) -> Marginals:
        """The marginals if the outputs were independent."""
        levels = self.prior.level_covariances(self.inverse.covariance)
        return Marginals(self.mean.ravel(), self.inverse.variances.ravel(), self.rows.loss, levels)

    @property
    def marginals(self) -> Marginals:
        """The weights' marginals, with the prior's variance in a shift that the loss ignores."""
        own, precisions, share = self._independent_marginals, self.prior_precisions, self.share
        prior = np.where(precisions > 0, precisions, np.inf).reshape(-1, self.prior.width)
        levels = zip(own.level_covariances, self.prior.correlations, strict=True)
        return own._replace(
            variance=(share * self.inverse.variances + (1 - share) / prior).ravel(),
            level_covariances=tuple(
                share * covariances + (1 - share) * each.prior_covariances(precisions)
                for covariances, each in levels
            ),
        )

    @property
    def counts(self) -> Array:
        """How far the rows determine the weights of each entry of the prior."""
        return self.marginals.effective_parameters(self.prior).sum(axis=0)

    @property
    def n_effective(self) -> float:
        """The effective number of parameters of all the independent outputs."""
        return float(self._independent_marginals.effective_parameters(self.prior).sum())

    @property
    def penalized_loss(self) -> float:
        """The part of the free energy that depends on the mean."""
        gaps = self.mean - self.prior_mean
        energy = float(np.sum(gaps * self.prior_times(gaps))) / 2
        return self.data_scale * self.rows.loss + energy

    @property
    def free_energy(self) -> float:
        """Minus the evidence lower bound, at the present hyperparameters."""
        problem, prior = self.problem, self.prior_precisions
        value = self.penalized_loss - self.data_scale * self.rows.variance_loss + problem.constant
        value -= problem.noise.count / 2 * math.log(self.hyper.noise)
        log_det = float(np.sum(np.log(np.where(prior > 0, prior, 2 * math.pi))))
        log_det -= 2 * correlations.normalizer(self.prior.correlations)
        normalizer = self.mean.size // prior.size * (self.prior.flat_normalizer - log_det / 2)
        return value + self.share * (normalizer + self.inverse.log_det / 2)

    def inverted(self, factors: Array = 1.0, *, is_final: bool = False) -> State:
        """Return the state with its precision inverted. `factors` multiply the rows' curvature."""
        scale = np.full((len(self.mean), 1), self.curvature_scale) * factors
        inverse = self.inverter(self.prior, scale, is_final)
        surviving_digits(inverse.inflation)  # This refuses a precision that is singular.
        return replace(self, last_inverse=inverse)

    def row_variances(self) -> RowVariances:
        """Return the function that gives the training rows' variances."""
        covariance, dtype = self.inverse.covariance, self.inverse.dtype
        design, device, n_outputs = self.rows.design, self.problem.rows.device, len(self.mean)
        if isinstance(covariance, DenseCovariance):
            return RowVariances(design, covariance.row_forms(n_outputs, device, dtype), dtype)
        forms = covariance.output_variance(n_outputs, device)
        scale = 0.0 if self.inverse.is_exact else self.curvature_scale
        return RowVariances(design, forms, factor=self.variance_factor, curvature_scale=scale)
