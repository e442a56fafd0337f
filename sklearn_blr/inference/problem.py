"""The definition of one fit: its rows, likelihood, prior and settings, in scaled coordinates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, namespace
from sklearn_blr.data import BlockHint, Rows, Source
from sklearn_blr.data.factors import Indicators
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
from sklearn_blr.priors.layout import ScaleLayout
from sklearn_blr.result import Component, FitResult

# The total sample weight, divided by the temperature, must lie within this factor of 1. Precisions
# are proportional to it, and their products must neither overflow nor underflow.
_LARGEST_COUNT = 1e50
# A matrix with fewer entries stays on the host. Its algebra then takes less time there than
# launching the kernels for it would.
_DEVICE_ENTRIES = 128**2


@dataclass(frozen=True)
class AccumulatedSite:
    """A quadratic approximation to the loss of a stream's earlier rows, which are not stored."""

    site: DataSite
    scaling: Scaling  # the coordinates that `site` is in
    weight: float  # the rows' total sample weight, after any forgetting
    likelihood_values: dict[str, float]  # the hyperparameters at which `site` was computed
    design_effect: float = 1.0  # as in `Problem`
    score_variance: SymmetricMatrix | None = None  # as in `Component`

    def faded(self, kept: float) -> AccumulatedSite:
        """Return the site with the weight of every row multiplied by `kept`."""
        scores = None if self.score_variance is None else kept * self.score_variance
        site, weight = self.site.scaled(kept), kept * self.weight
        return replace(self, site=site, weight=weight, score_variance=scores)


@dataclass(frozen=True)
class Problem:
    """Everything that `fit` needs. The `settings` have been through `plan`, and y is scaled."""

    rows: Source
    scaling: Scaling
    settings: Settings
    likelihood: ObservationModel
    prior: FeaturePrior  # A network with hidden layers uses `network_prior` instead.
    first_output: float  # the constant output at which a fit starts
    past: AccumulatedSite | None  # the earlier rows of a stream
    class_weights: Array | None  # (classes,)
    design_effect: float  # the factor by which class weights overstate the rows' information
    # Weighted values of y that stand in for a stream's earlier rows. X has their outputs' moments.
    past_fits: Rows | None = None
    # The gradient of that stand-in's loss in the weights, under any values of the likelihood.
    past_gradient: Callable[[ObservationModel], Array] | None = None
    reduced_rows: Array | None = None  # as from `root_by_gram`, if a pass has been made already
    keeps_prior: bool = False  # Whether a hierarchy stays at the scales of the start.
    report: Report = silent  # shows the progress after each update

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def noise(self) -> Precision:
        """The precision that multiplies the loss, such as that of Gaussian noise."""
        return self.likelihood.noise

    @cached_property
    def model(self) -> Network:
        """The architecture. A linear model is a network without hidden layers."""
        settings, n_features = self.settings, self.scaling.columns.mean.size
        sizes = (n_features, *settings.hidden_layer_sizes, self.likelihood.n_outputs)
        return Network(sizes, settings.activation, self.scaling.intercept)

    @cached_property
    def factors(self) -> tuple[Array, ...]:
        """The columns of each factor of which every row has a level, the largest first.

        Those of terms are left out, because they have columns for a new level.
        """
        groups, terms = self.settings.groups, self.settings.terms
        indicators = Indicators.of(
            self.scaling.columns, groups and groups.index, terms and terms.is_shared
        )
        return indicators.complete_factors(self.rows)

    def device_for(self, n_entries: int) -> Device:
        """Return where to do the algebra of a matrix with so many entries."""
        return self.rows.device if n_entries >= _DEVICE_ENTRIES else HOST

    @property
    def rows_in_memory(self) -> Rows:
        """The rows, for the methods that `plan` refuses on Dask."""
        assert isinstance(self.rows, Rows)
        return self.rows

    @property
    def total_weight(self) -> float:
        """The sum of the sample weights, with those of a stream's earlier rows."""
        return self.rows.total_weight + (self.past.weight if self.past else 0.0)

    @property
    def row_share(self) -> float:
        """The `rows`' share of the total weight. A stream's earlier rows have the rest."""
        return self.rows.total_weight / self.total_weight

    @property
    def temperature(self) -> float:
        """The divisor of the loss: the user's temperature, times the design effect."""
        return self.settings.temperature * self.design_effect

    @cached_property
    def constant(self) -> float:
        """The part of the free energy that no parameter changes."""
        constant = self.likelihood.constant(self.total_weight / self.settings.temperature)
        if self.scaling.mean_size == 1 or not self.traits.conjugate:
            return constant
        # A squared loss is multiplied by the noise's precision, so it cannot hold this term.
        (logs,) = self.rows.sum(
            lambda batch: (batch.weight @ namespace(batch.y).log(batch.y[:, 1]),),
            BlockHint(16, n_sums=1),
        )
        return constant - float(logs) / self.row_share / self.settings.temperature / 2

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """The prior's shared scale, followed by the likelihood's hyperparameters."""
        return (self.prior.scale, *self.likelihood.hyperparameters)

    def fixed_at(self, values: Mapping[str, Array]) -> Problem:
        """Return the problem with the named hyperparameters fixed. The others are still learnt."""
        return replace(
            self, prior=self.prior.fixed_at(values), likelihood=self.likelihood.fixed_at(values)
        )

    def resumed_from(self, start: FitResult | None) -> Problem:
        """Return the problem with the likelihood's learnt values starting at those of `start`."""
        likelihood, learnt = self.likelihood, self.likelihood.learnt
        if learnt is None or start is None or not likelihood.is_like(start.likelihood):
            return self
        return replace(
            self, likelihood=likelihood.moved_to(learnt.point_of(start.likelihood.values))
        )

    def past_site(self, likelihood: ObservationModel) -> DataSite | None:
        """Return the site of a stream's earlier rows, at the `likelihood`'s current values.

        If the learnt noise variance has grown by some factor since those rows were fitted, their
        gradient and curvature are divided by that factor, as for a Gaussian likelihood.
        """
        if self.past is None:
            return None
        site, learnt = self.past.site, likelihood.learnt
        if learnt is None or self.traits.support == "counts":
            return site
        ratio = learnt.noise_ratio(self.past.likelihood_values)
        # A diagonal site keeps its gradient, so that the mean stays where it is. The reason is
        # given in `stream.diagonal`.
        if not site.curvature.keeps_correlations:
            return replace(site, curvature=1 / ratio * site.curvature)
        return replace(site.scaled(1 / ratio), loss=site.loss)

    def score_variance(
        self, of_rows: Callable[[ObservationModel], SymmetricMatrix]
    ) -> SymmetricMatrix | None:
        """Return the variance of the loss's gradient if there are class weights, and else None.

        `of_rows` takes a likelihood, and sums its curvature over this problem's rows. The part of a
        stream's earlier rows is added to that sum.
        """
        if self.class_weights is None:
            return None
        current, past = of_rows(ScoreVariance(self.likelihood, self.class_weights)), self.past
        if past is None:
            return current
        if past.score_variance is None:
            return current + past.design_effect * past.site.curvature
        return current + past.score_variance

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


def feature_prior(scaling: Scaling, settings: Settings) -> FeaturePrior:
    """Return a linear model's prior in the scaled coordinates, before anything is learnt."""
    prior = FeaturePrior.of(
        scaling,
        settings.prior_precision,
        settings.groups,
        settings.terms,
        standardize=settings.standardize,
        flat_intercept=settings.traits.flat_intercept,
        flat_unshrunk=settings.traits.flat_intercept and settings.traits.link == "identity",
    )
    return prior.with_term_means(settings.terms, scaling, settings.n_outputs)


def scale_layout(
    prior: FeaturePrior, scaling: Scaling, settings: Settings, *, by_output: bool
) -> ScaleLayout:
    """Return the layout of the `prior`'s scales, which are each output's own if `by_output`."""
    layout = ScaleLayout.of(prior, scaling, settings.groups, settings.terms)
    names = settings.traits.output_names
    return layout.by_output(names, scaling.target_scale) if by_output else layout


def build_problem(
    rows: Source, scaling: Scaling, settings: Settings, past: AccumulatedSite | None = None
) -> Problem:
    """Scale the target, and express the likelihood and the prior in the scaled coordinates."""
    total_weight = rows.total_weight + (past.weight if past else 0.0)
    if not 1 / _LARGEST_COUNT < total_weight / settings.temperature < _LARGEST_COUNT:
        raise ValueError(
            f"sample_weight sums to {rows.total_weight:g} at temperature={settings.temperature:g}. "
            "A weight counts copies of a row: rescale it, or bring the temperature nearer 1."
        )
    prior = feature_prior(scaling, settings)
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

    Without this factor, a learnt prior would count each row of a rare class many times, and overfit
    those rows. The factor is 1 if the user gave the prior and a sandwich estimate corrects the
    covariance. The prior then keeps the same proportion to the loss as in scikit-learn.
    """
    weights, solver = settings.class_weights, settings.solver
    if weights is None or not solver.has_posterior:
        return 1.0
    if settings.has_given_prior and not solver.is_stochastic:
        return 1.0
    n_classes = weights.size
    hint = BlockHint(16 * n_classes, n_sums=n_classes)
    (class_totals,) = rows.sum(lambda batch: (batch.weight @ one_hot(batch.y, n_classes),), hint)
    return design_effect(weights, class_totals)
