"""The result of a fit: weighted components, usually one. Prediction reads nothing else.

Everything here is on the host, in the scaled coordinates of the fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.arrays import suits_float32
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseCovariance, StoredCovariance, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import BernoulliWeights, FittedWeights, PointMass
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.models.linear_outputs import LinearOutputs
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.models.network.outputs import LinearizedOutputs, SampledOutputs
from sklearn_blr.models.outputs import Outputs


@dataclass(frozen=True)
class Diagnostics:
    """How a fit went."""

    elbo: float | None
    loss_curve: Array  # the objective after each update or epoch
    converged: bool
    n_rejected: int = 0  # trial steps
    # These two only decide what a fit warns of, and are not saved.
    change: float = 0.0  # what a full step would still move q by, in standard deviations
    digits: float = math.inf  # about how many digits of the weights survive rounding


@dataclass(frozen=True)
class PriorValues:
    """The prior that a component was fitted under."""

    precisions: Array  # of one output's weights in a linear model, and of all in a network
    scales: dict[str, float]  # by the name of each term
    reported: Array | dict[Any, Array]  # in the units of the estimator's `prior_precision`
    mean: Array | None = None  # of all weights, if it is not zero


@dataclass(frozen=True)
class Component:
    """An approximate posterior q over the weights, at one value of each hyperparameter."""

    q: FittedWeights
    likelihood: ObservationModel
    prior: PriorValues
    # The rows' quadratic loss, for streams and for refits without the rows. That of a fit in the
    # row space is in the coordinates of that space.
    data_site: DataSite | None
    diagnostics: Diagnostics
    # With class weights: the variance of the rows' gradient, shaped like the site's curvature.
    score_variance: SymmetricMatrix | None = None
    tangent: Array | None = None  # where a network is linearised, if not at q's mean

    @property
    def values(self) -> dict[str, float]:
        """The values of the likelihood's and the prior's hyperparameters, by name."""
        return self.likelihood.values | self.prior.scales

    @property
    def gaussian(self) -> Gaussian:
        """q, for code that knows it to be a Gaussian over all weights."""
        assert isinstance(self.q, Gaussian)
        return self.q

    def with_diagnostics(self, **changes: Any) -> Component:
        return replace(self, diagnostics=replace(self.diagnostics, **changes))


@dataclass(frozen=True)
class FitResult:
    """A fitted model. Its posterior is the mixture of the `components`, with these `weights`."""

    model: Network  # A linear model is one without hidden layers.
    scaling: Scaling
    components: tuple[Component, ...]
    weights: Array
    diagnostics: Diagnostics  # of the whole
    total_weight: float  # of the rows
    n_classes: int  # 0 for regression
    solver: str
    covariance_type: str | None
    temperature: float
    design_effect: float  # of the class weights; it divides the loss, as the temperature does

    @property
    def likelihood(self) -> ObservationModel:
        """The first component's. Those of the others differ only in their values."""
        return self.components[0].likelihood

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def only(self) -> Component:
        """The component of a result that is no mixture."""
        (component,) = self.components
        return component

    @property
    def is_mixture(self) -> bool:
        return len(self.components) > 1

    @property
    def has_posterior(self) -> bool:
        """Whether the weights are uncertain. Several point estimates have a spread between them."""
        return self.is_mixture or not isinstance(self.only.q, PointMass)

    @property
    def loss_divisor(self) -> float:
        return self.temperature * self.design_effect

    def with_only(self, component: Component) -> FitResult:
        """Return the same model with this one component."""
        return replace(
            self, components=(component,), weights=np.ones(1), diagnostics=component.diagnostics
        )

    def reported_covariance(self, component: Component) -> StoredCovariance:
        """Return q's covariance or, with class weights, the sandwich estimate that replaces it."""
        if component.score_variance is None:
            return component.q.covariance
        scores = 1 / (self.loss_divisor * self.design_effect) * component.score_variance
        return component.q.covariance.sandwich(component.prior.precisions, scores)

    def outputs_of(self, component: Component) -> Outputs:
        """Return the distribution of the outputs, under the expectation that the fit took."""
        q, model, scaling = component.q, self.model, self.scaling
        if isinstance(q, PointMass | BernoulliWeights):
            return SampledOutputs(scaling, model, q)
        covariance = self.reported_covariance(component)
        if model.is_linear:
            prior, dof = component.prior.precisions, component.likelihood.noise_dof
            return LinearOutputs(scaling, q.mean, covariance, prior, dof)
        if isinstance(covariance, DenseCovariance):
            return LinearizedOutputs(scaling, model, q.mean, covariance, component.tangent)
        return SampledOutputs(scaling, model, component.gaussian)

    @cached_property
    def members(self) -> list[Member]:
        """The components that have any weight, ready to predict."""
        pairs = zip(self.components, self.weights, strict=True)
        return [Member(c, self.outputs_of(c)) for c, weight in pairs if weight > 0]

    @cached_property
    def member_weights(self) -> Array:
        return self.weights[self.weights > 0]

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32 can hold the predictions without rounding their intervals."""
        if self.n_classes:
            return True
        component, outputs = self.members[0]
        columns = self.scaling.columns
        typical_rows = columns.mean + np.sqrt(columns.variance) * np.array([[0.0], [1.0]])
        mean, variance = outputs.map_moments(typical_rows)
        variance = np.max(variance.reshape(2, -1)[:, 0])
        if isinstance(component.q, PointMass):
            variance = self.scaling.target_scale**2 / component.likelihood.noise.value
        size, std = np.abs(mean[:, 0]).max() + self.scaling.target_scale, np.sqrt(variance)
        if self.traits.link == "log":
            size, std = np.exp(size), np.exp(size) * std
        return suits_float32(float(size), float(std))


class Member(NamedTuple):
    """A component, with the distribution of the model's outputs under it."""

    component: Component
    outputs: Outputs
