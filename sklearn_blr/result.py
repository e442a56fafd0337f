"""All that a fitted model is: numbers, strings and NumPy arrays, in scaled coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DiagonalCovariance,
    StoredCovariance,
    SymmetricMatrix,
)
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.models.network.architecture import Network


@dataclass(frozen=True)
class BernoulliWeights:
    """Weight j is ``on[j]`` with the probability of its switch ``index[j]``, else ``off[j]``."""

    on: Array
    off: Array
    index: Array
    probability: Array

    def moments(self) -> tuple[Array, Array]:
        """Each weight's mean and standard deviation."""
        chance, span = self.probability[self.index], self.on - self.off
        return self.off + chance * span, np.abs(span) * np.sqrt(chance * (1 - chance))

    def weights(self, uniform: Array) -> Array:
        """Draws ``(n, weights)`` from uniform numbers ``(n, switches)``."""
        return np.where((uniform < self.probability)[:, self.index], self.on, self.off)


@dataclass(frozen=True)
class Learnt:
    """The units of a fit, and its likelihood as the fit left it."""

    scaling: Scaling
    total_weight: float
    n_classes: int  # 0 for regression
    likelihood: ObservationModel

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits


@dataclass(frozen=True)
class Fitted(Learnt):
    n_outputs: int  # A full softmax has the K - 1 contrasts as outputs.
    hidden_layer_sizes: tuple[int, ...]
    activation: str
    family: str  # "gaussian", "switches", or "point" if there is no posterior
    mean: Array  # in the order of `Network`
    covariance: StoredCovariance
    switches: BernoulliWeights | None
    data_site: DataSite | None  # only for a Gaussian
    prior_precisions: Array  # of one output's weights in a linear model, else of all
    prior_strengths: dict[str, float]
    prior_precision: Array | dict[Any, Array]  # in the units of the estimator's parameter
    solver: str
    covariance_type: str | None
    elbo: float | None
    loss_curve: Array
    converged: bool
    n_rejected: int
    prior_center: Array | None = None  # of all weights, if it is not zero
    tangent: Array | None = None  # where a network is linearised, if not at the mean
    inner_mean: Array | None = None  # of a fit in the row space, where its `data_site` is too
    temperature: float = 1.0
    design_effect: float = (
        1.0  # of the class weights. It divides the loss, as the temperature does.
    )
    # With class weights: the variance of the rows' gradient, shaped like the site's curvature.
    score_variance: SymmetricMatrix | None = None

    @property
    def loss_divisor(self) -> float:
        return self.temperature * self.design_effect

    @cached_property
    def posterior_covariance(self) -> StoredCovariance:
        """The covariance that is reported: q's, or with class weights a sandwich estimate."""
        if self.score_variance is None:
            return self.covariance
        scores = 1 / (self.loss_divisor * self.design_effect) * self.score_variance
        return self.covariance.sandwich(self.prior_precisions, scores)

    @property
    def q(self) -> Gaussian:
        """The Gaussian over all weights, of a fit that did not run in the row space."""
        assert isinstance(self.covariance, DenseCovariance | DiagonalCovariance)
        return Gaussian(self.mean, self.covariance)

    @property
    def network(self) -> Network:
        sizes = (self.scaling.columns.mean.size, *self.hidden_layer_sizes, self.n_outputs)
        return Network(sizes, self.activation, self.scaling.intercept)

    @property
    def context(self) -> FitContext:
        return FitContext(self.scaling, self.total_weight, self.n_classes, self.likelihood.is_joint)
