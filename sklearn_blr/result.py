"""The result of a fit: weighted components, usually one. Prediction reads nothing else.

Everything here is on the host, in the scaled coordinates of the fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.backend.arrays import suits_float32
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import (
    DenseCovariance,
    LowRankCovariance,
    StoredCovariance,
    SymmetricMatrix,
)
from sklearn_blr.families.covariance.kronecker import KroneckerCovariance
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.directions import with_directions
from sklearn_blr.families.fitted import (
    BernoulliWeights,
    Draws,
    FittedWeights,
    LowRankGaussian,
    PointMass,
    RowSpaceGaussian,
)
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.models.calibrated_outputs import CalibratedOutputs, Calibration
from sklearn_blr.models.linear_outputs import DrawnOutputs, LinearOutputs
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.models.network.outputs import (
    LinearizedOutputs,
    SampledLinearizedOutputs,
    SampledOutputs,
)
from sklearn_blr.models.new_levels import NewLevels
from sklearn_blr.models.outputs import Outputs
from sklearn_blr.priors.correlations import Correlation, coupling
from sklearn_blr.priors.gaussian import coupling_site
from sklearn_blr.priors.marginal import Marginal

# A mixture over a likelihood's values has at least so many pairs of them. Its intervals are then
# within a few percent, and a prediction costs in proportion.
_LEAST_VALUE_PAIRS = 8


@dataclass(frozen=True)
class Diagnostics:
    """The final ELBO of a fit, and the record of its convergence."""

    elbo: float | None
    loss_curve: Array  # the objective after each update or epoch
    converged: bool
    n_rejected: int = 0  # the number of trial steps that were rejected
    # The next two fields only decide which warnings a fit gives, and are not saved.
    change: float = 0.0  # how far a full step would still move q, in standard deviations
    digits: float = math.inf  # roughly how many digits of the weights survive rounding


@dataclass(frozen=True)
class PriorValues:
    """The prior that a component was fitted under."""

    precisions: Array  # of all weights, or of one output's if the outputs share them
    scales: dict[str, float]  # the scale of each `PriorTerm`, by name
    reported: Array | dict[Any, Array]  # in the units of the estimator's `prior_precision`
    mean: Array | None = None  # of all weights, if it is not zero
    correlations: tuple[Correlation, ...] = ()


@dataclass(frozen=True)
class ValueUncertainty:
    """How a likelihood's P learnt values vary, and the weights with them.

    For a standard normal z, the values' logs move by ``root @ z``, and q's mean by ``shifts @ z``.
    """

    names: tuple[str, ...]
    root: Array  # (P, P)
    shifts: Array  # (d, P)


@dataclass(frozen=True)
class Component:
    """An approximate posterior q over the weights, at one value of each hyperparameter."""

    q: FittedWeights
    likelihood: ObservationModel
    prior: PriorValues
    # A quadratic approximation to the rows' loss, for streams and for refits without the rows.
    # After a fit in the row space, it is in the coordinates of that space.
    data_site: DataSite | None
    diagnostics: Diagnostics
    # With class weights: the variance of the rows' gradient, shaped like the site's curvature.
    score_variance: SymmetricMatrix | None = None
    tangent: Array | None = None  # the weights at which a network is linearised, if not q's mean
    # If set, a network predicts with this covariance. A later fit continues from q's diagonal one.
    kronecker: KroneckerCovariance | None = None
    # If set, q is the posterior given the likelihood's values, and the weights vary by more.
    value_uncertainty: ValueUncertainty | None = None

    @property
    def values(self) -> dict[str, float]:
        """The values of the likelihood's and the prior's hyperparameters, by name."""
        return self.likelihood.values | self.prior.scales

    @property
    def gaussian(self) -> Gaussian:
        """The approximate posterior, for code that knows it to be a `Gaussian`."""
        assert isinstance(self.q, Gaussian)
        return self.q

    def varied(self, q: FittedWeights, precisions: Array) -> Component:
        """Return a component of the same linear model, with another q and prior `precisions`.

        The `precisions` are those of all outputs, even if they share them.
        """
        prior = replace(self.prior, precisions=precisions[: self.prior.precisions.size])
        return replace(self, q=q, prior=prior, data_site=None)

    def at_scores(self, scores: Array) -> Component:
        """Return the component at the likelihood's values that have these normal scores (P,)."""
        uncertainty, likelihood = self.value_uncertainty, self.likelihood
        assert uncertainty is not None and isinstance(self.q, Gaussian | LowRankGaussian)
        bounds = {p.name: (p.low, p.high) for p in likelihood.hyperparameters}
        values = {
            name: float(np.clip(likelihood.values[name] * math.exp(change), *bounds[name]))
            for name, change in zip(uncertainty.names, uncertainty.root @ scores, strict=True)
        }
        q = replace(self.q, mean=self.q.mean + uncertainty.shifts @ scores)
        return replace(self, q=q, likelihood=likelihood.with_values(values), value_uncertainty=None)

    def with_diagnostics(self, **changes: Any) -> Component:
        """Return the component with these fields of its `Diagnostics` replaced."""
        return replace(self, diagnostics=replace(self.diagnostics, **changes))


@dataclass(frozen=True)
class FitResult:
    """A fitted model. Its posterior is the mixture of the `components`, with these `weights`."""

    model: Network  # A linear model is one without hidden layers.
    scaling: Scaling
    components: tuple[Component, ...]
    weights: Array  # (components,), summing to 1
    diagnostics: Diagnostics  # of the whole mixture
    total_weight: float  # the sum of the rows' sample weights
    n_classes: int  # 0 for regression
    solver: str
    covariance_type: str | None  # None if the solver learns no covariance
    temperature: float
    design_effect: float  # the factor by which class weights overstate the rows' information
    # If the components integrate over hyperparameters: the fit at the most probable values.
    plug_in: Component | None = None
    # The posterior of each learnt hyperparameter, or None if the fit does not estimate them.
    marginals: tuple[Marginal, ...] | None = None
    # The columns of each one-hot factor of which every training row had a level.
    factors: tuple[Array, ...] = ()
    calibration: Calibration | None = None  # It changes the predictions, and not the weights.

    @property
    def likelihood(self) -> ObservationModel:
        """The likelihood of the `mode`. Those of the components differ only in their values."""
        return self.mode.likelihood

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def mode(self) -> Component:
        """The fit at the most probable hyperparameters, from which a later fit continues.

        Of a mixture over several modes of the weights, this is the first.
        """
        return self.plug_in or self.components[0]

    @property
    def n_reported_outputs(self) -> int:
        """The number of outputs that users see: one for each class, even with contrasts."""
        basis = self.likelihood.class_basis
        return self.model.sizes[-1] if basis is None else basis.shape[1]

    @property
    def is_mixture(self) -> bool:
        return len(self.components) > 1

    @property
    def has_posterior(self) -> bool:
        """Whether the weights are uncertain. A mixture of point estimates counts as uncertain."""
        return self.is_mixture or not isinstance(self.mode.q, PointMass)

    @property
    def loss_divisor(self) -> float:
        """The number that the fit divided the loss by."""
        return self.temperature * self.design_effect

    def with_only(self, component: Component) -> FitResult:
        """Return the same model with this one component."""
        return replace(
            self,
            components=(component,),
            weights=np.ones(1),
            diagnostics=component.diagnostics,
            plug_in=None,
            marginals=None,
        )

    def integrated(
        self,
        components: tuple[Component, ...],
        weights: Array,
        marginals: tuple[Marginal, ...] | None,
    ) -> FitResult:
        """Return the same fit, with a posterior that integrates over its hyperparameters."""
        return replace(
            self, components=components, weights=weights, plug_in=self.mode, marginals=marginals
        )

    def without_rows(self, most_entries: float = math.inf) -> FitResult:
        """Return the same fit, in which a row space is known by its basis and not by its rows.

        Sparse rows stay if their basis would have more than `most_entries`.
        """
        if not isinstance(self.mode.q, RowSpaceGaussian):
            return self
        space = self.mode.q.covariance.space.without_rows(most_entries)

        def changed(component: Component) -> Component:
            if not isinstance(q := component.q, RowSpaceGaussian):
                return component
            return replace(component, q=replace(q, covariance=replace(q.covariance, space=space)))

        components, plug_in = tuple(map(changed, self.components)), self.plug_in
        return replace(self, components=components, plug_in=plug_in and changed(plug_in))

    @cached_property
    def over_values(self) -> FitResult:
        """The same posterior, as a mixture over the likelihood's values if those are uncertain.

        Predictions that depend directly on those values need this. Pairs of opposite quasi-Monte
        Carlo points are shared among the components, in proportion to their weights.
        """
        uncertainty = self.components[0].value_uncertainty
        if uncertainty is None or isinstance(self.components[0].q, Draws):
            return self
        size = len(uncertainty.names)
        n_pairs = 2 ** math.ceil(math.log2(max(_LEAST_VALUE_PAIRS, size)))
        points = normal_points(size, 2 * n_pairs, cover_tails=False)[0][:n_pairs]
        counts = np.maximum(np.round(n_pairs * self.weights), 1).astype(int)
        owners = np.arange(counts.size).repeat(counts)
        components = tuple(
            self.components[owner].at_scores(sign * points[index % n_pairs])
            for index, owner in enumerate(owners)
            for sign in (1, -1)
        )
        weights = (self.weights / counts / 2)[owners].repeat(2)
        return self.integrated(components, weights, self.marginals)

    def reported_covariance(self, component: Component) -> StoredCovariance:
        """Return the weights' covariance, with the part that the likelihood's values add."""
        covariance, uncertainty = (
            self.covariance_given_values(component),
            component.value_uncertainty,
        )
        if uncertainty is None or isinstance(component.q, Draws):
            return covariance
        assert isinstance(covariance, DenseCovariance | LowRankCovariance)
        return with_directions(covariance, uncertainty.shifts)

    def covariance_given_values(self, component: Component) -> StoredCovariance:
        """Return q's covariance or, with class weights, the sandwich estimate that replaces it."""
        if component.score_variance is None:
            return component.q.covariance
        assert not isinstance(component.q, LowRankGaussian)  # Its fit applies the class weights.
        scores = 1 / (self.loss_divisor * self.design_effect) * component.score_variance
        prior = component.prior
        if prior.correlations:
            by_output = [coupling(prior.correlations, prior.precisions)] * self.model.sizes[-1]
            scores += coupling_site(sparse.block_diag(by_output, "csr"), component.gaussian).parts[
                1
            ]
        return component.q.covariance.sandwich(prior.precisions, scores)

    def _noise_of(self, component: Component) -> tuple[Array, float | None]:
        """Return the prior precisions that do not scale with the noise, and the noise's dof."""
        # In an integrated component the prior's variance is proportional to the noise's, so the
        # whole covariance shares the noise's uncertainty.
        return component.prior.precisions * (self.plug_in is None), component.likelihood.noise_dof

    def weights_of(self, component: Component) -> LinearOutputs:
        """Return a linear model's own weights, without the corrections of its predictions."""
        noise = component.prior.precisions, None
        is_gaussian = not isinstance(component.q, PointMass | Draws)
        covariance = self.reported_covariance(component) if is_gaussian else component.q.covariance
        return LinearOutputs(
            self.scaling,
            component.q.mean,
            covariance,
            *(self._noise_of(component) if is_gaussian else noise),
        )

    def _linear_outputs(self, component: Component) -> LinearOutputs:
        """Return the outputs that a linear model with a Gaussian q predicts with."""
        covariance, new_levels = self.reported_covariance(component), self._new_levels([component])
        if isinstance(covariance, LowRankCovariance):
            covariance = covariance.for_rows()
        precisions, dof = self._noise_of(component)
        weights = self.scaling, component.q.mean, covariance, precisions
        if (calibration := self.calibration_of(component)) is None:
            return LinearOutputs(*weights, dof, new_levels)
        return CalibratedOutputs(*weights, new_levels, calibration)

    def calibration_of(self, component: Component) -> Calibration | None:
        """Return the `calibration`, which suits the mode, for this component's variances."""
        if self.calibration is None or component is self.mode:
            return self.calibration
        ratio = component.q.covariance.diagonal().sum() / self.mode.q.covariance.diagonal().sum()
        return replace(self.calibration, least_variance=ratio * self.calibration.least_variance)

    def _new_levels(self, components: list[Component]) -> NewLevels | None:
        """Return the variances of new levels, for the outputs of these components in turn."""
        if not self.factors:
            return None
        variances = []
        for component in components:
            q, prior = component.q, component.prior
            shape = (self.model.sizes[-1], self.scaling.design.width)
            precisions = np.resize(prior.precisions, shape)
            # Under a flat prior, or a horseshoe's sites, the known levels show a new one's spread.
            is_known = (precisions > 0) & (prior.mean is None)
            variance = 1 / np.where(is_known, precisions, 1.0)
            if not all(is_known[:, levels].all() for levels in self.factors):
                squares = (q.mean**2 + q.covariance.diagonal()).reshape(shape)
                variance = np.where(is_known, variance, squares)
            variances.append(variance)
        return NewLevels.of(self.scaling, self.factors, np.concatenate(variances))

    def outputs_of(self, component: Component) -> Outputs:
        """Return the distribution of the model's outputs under one component.

        A linear model's outputs are exactly Gaussian under a Gaussian q. A network with a full
        or Kronecker covariance is linearised. All other cases use draws of the weights.
        """
        q, model, scaling = component.q, self.model, self.scaling
        if isinstance(q, PointMass | BernoulliWeights):
            return SampledOutputs(scaling, model, q)
        if isinstance(q, Draws):
            return DrawnOutputs(
                scaling, q, component.prior.precisions, self._new_levels([component])
            )
        if component.kronecker is not None:
            return SampledLinearizedOutputs(scaling, model, component.gaussian, component.kronecker)
        if model.is_linear:
            return self._linear_outputs(component)
        covariance = self.reported_covariance(component)
        if isinstance(covariance, DenseCovariance):
            return LinearizedOutputs(scaling, model, q.mean, covariance, component.tangent)
        return SampledOutputs(scaling, model, component.gaussian)

    @cached_property
    def members(self) -> list[Member]:
        """The components whose weight is positive, each with the distribution of its outputs."""
        pairs = zip(self.components, self.weights, strict=True)
        return [Member(c, self.outputs_of(c)) for c, weight in pairs if weight > 0]

    @cached_property
    def member_weights(self) -> Array:
        """The mixture weights of the `members`."""
        return self.weights[self.weights > 0]

    @cached_property
    def mean_model(self) -> Outputs | None:
        """A linear mixture's `Outputs` at its mean weights, which give its mean outputs at once."""
        if self.calibration or not (self.is_mixture and self.model.is_linear):
            return None
        mean = self.weights @ np.stack([each.q.mean for each in self.components])
        return LinearOutputs(self.scaling, mean, PointMass(mean).covariance, 0.0, None)

    @cached_property
    def stacked_outputs(self) -> Outputs | None:
        """The members of a binary classifier's mixture, as the outputs of one linear model.

        One call then serves them all. This is None unless all have dense Gaussians, uncalibrated.
        """
        components = [
            c for c, weight in zip(self.components, self.weights, strict=True) if weight > 0
        ]
        is_binary = self.n_classes == 2 and self.model.is_linear and self.is_mixture
        is_plain = not self.calibration and all(isinstance(each.q, Gaussian) for each in components)
        if not (is_binary and is_plain):
            return None
        means = [each.q.mean for each in components]
        covariances = list(map(self.reported_covariance, components))
        blocks = [each for each in covariances if isinstance(each, DenseCovariance)]
        if len(blocks) < len(covariances):
            return None
        covariance, new_levels = DenseCovariance.stacked(blocks), self._new_levels(components)
        return LinearOutputs(self.scaling, np.concatenate(means), covariance, 0.0, None, new_levels)

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32's rounding of a typical prediction is small beside its uncertainty."""
        if self.n_classes:
            return True
        component, outputs = self.members[0]
        columns = self.scaling.columns
        typical_rows = columns.mean + np.sqrt(columns.variance) * np.array([[0.0], [1.0]])
        mean, variance = outputs.map_moments(typical_rows)
        variance = np.max(variance.reshape(2, -1)[:, 0])
        if isinstance(component.q, PointMass):
            variance = self.scaling.target_scale**2 / component.likelihood.noise.value
        size = np.abs(mean[:, 0]).max() + self.scaling.target_scale
        std = np.sqrt(variance)
        if self.traits.link != "identity":
            size, std = np.exp(size), np.exp(size) * std
        return suits_float32(float(size), float(std))


class Member(NamedTuple):
    """A component, with the distribution of the model's outputs under it."""

    component: Component
    outputs: Outputs
