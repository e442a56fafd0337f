"""All that defines one fit: its rows, likelihood, prior and settings, in scaled coordinates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import BlockHint, Rows, Source
from sklearn_blr.data.scaling import Scaling, scaled_target
from sklearn_blr.families.covariance import SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.class_weights import ScoreVariance, design_effect
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.loop import Report, silent
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.priors.features import FeaturePrior
from sklearn_blr.priors.hyperparameters import Hyperparameter, Precision
from sklearn_blr.result import Component, FitResult

# The rows' weight over the temperature must lie within this factor of 1, or precisions overflow.
_LARGEST_COUNT = 1e50


@dataclass(frozen=True)
class AccumulatedSite:
    """A stream's earlier rows, which are not stored. Their site is in the units of `scaling`."""

    site: DataSite
    scaling: Scaling
    weight: float  # that the rows still have, after any forgetting
    likelihood_values: dict[str, float]
    design_effect: float = 1.0
    score_variance: SymmetricMatrix | None = None  # as in `Component`

    def faded(self, kept: float) -> AccumulatedSite:
        """Return these rows with only the share `kept` of their weight."""
        scores = None if self.score_variance is None else kept * self.score_variance
        site, weight = self.site.scaled(kept), kept * self.weight
        return replace(self, site=site, weight=weight, score_variance=scores)


@dataclass(frozen=True)
class Problem:
    """What `fit` solves. The `settings` have been through `plan`, and y is scaled."""

    rows: Source
    scaling: Scaling
    settings: Settings
    likelihood: ObservationModel
    prior: FeaturePrior  # A network with hidden layers builds its own.
    first_output: float  # the constant output at which a fit starts
    past: AccumulatedSite | None
    class_weights: Array | None
    design_effect: float  # of the class weights
    report: Report = silent

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def noise(self) -> Precision:
        return self.likelihood.noise

    @cached_property
    def model(self) -> Network:
        settings, n_features = self.settings, self.scaling.columns.mean.size
        sizes = (n_features, *settings.hidden_layer_sizes, self.likelihood.n_outputs)
        return Network(sizes, settings.activation, self.scaling.intercept)

    @property
    def rows_in_memory(self) -> Rows:
        """The rows, for the methods that `plan` refuses on Dask."""
        assert isinstance(self.rows, Rows)
        return self.rows

    @property
    def total_weight(self) -> float:
        return self.rows.total_weight + (self.past.weight if self.past else 0.0)

    @property
    def temperature(self) -> float:
        """What divides the loss: the user's temperature, times the design effect."""
        return self.settings.temperature * self.design_effect

    @property
    def constant(self) -> float:
        """The part of the free energy that no parameter changes."""
        return self.likelihood.constant(self.total_weight / self.settings.temperature)

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        return (self.prior.scale, *self.likelihood.hyperparameters)

    def fixed_at(self, values: Mapping[str, Array]) -> Problem:
        """Return the problem with the named hyperparameters fixed. The others are still learnt."""
        return replace(
            self, prior=self.prior.fixed_at(values), likelihood=self.likelihood.fixed_at(values)
        )

    def resumed_from(self, start: FitResult | None) -> Problem:
        """Return the problem with the likelihood's learnt values starting where a fit left them."""
        likelihood, learnt = self.likelihood, self.likelihood.learnt
        if learnt is None or start is None or not likelihood.is_like(start.likelihood):
            return self
        return replace(
            self, likelihood=likelihood.moved_to(learnt.point_of(start.likelihood.values))
        )

    def past_site(self, likelihood: ObservationModel) -> DataSite | None:
        """Return the site of a stream's earlier rows under the `likelihood`'s present values.

        Where a learnt noise divides the loss, the site follows it as a Gaussian likelihood's does.
        """
        if self.past is None:
            return None
        site, learnt = self.past.site, likelihood.learnt
        if learnt is None or self.traits.support == "counts":
            return site
        ratio = learnt.noise_ratio(self.past.likelihood_values)
        if not site.curvature.keeps_correlations:  # As for its prior, the mean must not move.
            return replace(site, curvature=1 / ratio * site.curvature)
        return replace(site.scaled(1 / ratio), loss=site.loss)

    def score_variance(
        self, of_rows: Callable[[ObservationModel], SymmetricMatrix]
    ) -> SymmetricMatrix | None:
        """Return the variance of the gradient if there are class weights, and otherwise None.

        `of_rows` sums the curvature of the loss that it is given over this problem's rows.
        """
        if self.class_weights is None:
            return None
        own, past = of_rows(ScoreVariance(self.likelihood, self.class_weights)), self.past
        if past is None:
            return own
        if past.score_variance is None:
            return own + past.design_effect * past.site.curvature
        return own + past.score_variance

    def result(self, component: Component) -> FitResult:
        """Return the fitted model that has this one component."""
        settings = self.settings
        return FitResult(
            self.model,
            self.scaling,
            (component,),
            np.ones(1),
            component.diagnostics,
            self.total_weight,
            settings.n_classes,
            settings.solver.name,
            settings.covariance_type,
            settings.temperature,
            self.design_effect,
        )


def build_problem(
    rows: Source, scaling: Scaling, settings: Settings, past: AccumulatedSite | None = None
) -> Problem:
    """Scale the target, and express the likelihood and the prior in the scaled coordinates."""
    total_weight, traits = rows.total_weight + (past.weight if past else 0.0), settings.traits
    if not 1 / _LARGEST_COUNT < total_weight / settings.temperature < _LARGEST_COUNT:
        raise ValueError(
            f"sample_weight sums to {rows.total_weight:g} at temperature={settings.temperature:g}. "
            "A weight counts copies of a row: rescale it, or bring the temperature nearer 1."
        )
    prior = FeaturePrior.of(
        scaling,
        settings.prior_precision,
        settings.groups,
        standardize=settings.standardize,
        flat_intercept=traits.flat_intercept,
        flat_unshrunk=traits.flat_intercept and traits.link == "identity",
    )
    rows, likelihood = scaled_target(rows, scaling), settings.likelihood_for(scaling, total_weight)
    first_output = likelihood.initial_output(rows) if scaling.intercept else 0.0
    likelihood = likelihood.initialized(rows, first_output, settings.temperature)
    class_weights = settings.class_weights
    if class_weights is None and past is not None and past.score_variance is not None:
        class_weights = np.ones(settings.n_classes)  # Earlier rows of the stream had some.
    effect = past.design_effect if past else _design_effect(rows, settings)
    return Problem(
        rows, scaling, settings, likelihood, prior, first_output, past, class_weights, effect
    )


def _design_effect(rows: Source, settings: Settings) -> float:
    """Return the factor that scales class weights down to the information that the rows hold.

    Without it, a learnt prior would take a rare class's rows for many, and overfit them. A given
    prior is left in scikit-learn's proportion to the loss, wherever a sandwich corrects the width.
    """
    weights, solver = settings.class_weights, settings.solver
    if weights is None or not solver.has_posterior:
        return 1.0
    if settings.has_given_prior and not solver.is_stochastic:
        return 1.0
    n_classes = weights.size
    work = BlockHint(16 * n_classes, n_sums=n_classes)
    (totals,) = rows.sum(lambda batch: (batch.weight @ one_hot(batch.y, n_classes),), work)
    return design_effect(weights, totals)
