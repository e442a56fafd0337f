"""A fit's rows, prior and noise in scaled coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import BlockHint, Rows, Source
from sklearn_blr.data.scaling import Scaling, scaled_target
from sklearn_blr.families.covariance import SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.base import ERRORS_PER_LOG, ObservationModel
from sklearn_blr.likelihoods.class_weights import ScoreVariance, design_effect
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.gaussian import WeightPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.hyperpriors import HalfCauchy
from sklearn_blr.result import Fitted

# Of an intercept or an unshrunk weight that acts on a logit or a log, for a scaled column. An sd of
# 10 leaves any finite effect alone, but keeps that of an empty cell or a separating dummy finite.
WEAK_PRECISION = 0.01
_LARGEST_RATIO = 1e50
_CLOSE_ENOUGH = 0.005  # for the log of a parameter that is only an average over parts of a stream


@dataclass(frozen=True)
class AccumulatedSite:
    """Rows that are gone. Their site is on the host, in the coordinates of `scaling`."""

    site: DataSite
    scaling: Scaling
    weight: float  # that they still have
    likelihood_values: dict[str, float]
    design_effect: float = 1.0
    score_variance: SymmetricMatrix | None = None  # as in `Fitted`

    def faded(self, kept: float) -> AccumulatedSite:
        """Return these rows with only the share `kept` of their weight."""
        scores = None if self.score_variance is None else kept * self.score_variance
        site, weight = self.site.scaled(kept), kept * self.weight
        return replace(self, site=site, weight=weight, score_variance=scores)


@dataclass(frozen=True)
class Problem:
    """`fixed` and `shrunk` are one output's prior precisions, as in `WeightPrior`."""

    rows: Source
    scaling: Scaling
    n_classes: int  # 0 for regression
    fixed: Array
    shrunk: Array
    learns_prior: bool
    prior_unit: float  # turns a learnt strength into the units of `prior_precision`
    flat_normalizer: float
    likelihood: ObservationModel
    offset: float
    first_output: float
    past: AccumulatedSite | None
    class_weights: Array | None
    design_effect: float  # as in `Fitted`
    center: Array | None = None  # of the prior, for all weights

    @property
    def rows_in_memory(self) -> Rows:
        """For the methods that `choose` does not give to partitioned rows."""
        assert isinstance(self.rows, Rows)
        return self.rows

    @property
    def total_weight(self) -> float:
        return self.rows.total_weight + (self.past.weight if self.past else 0.0)

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def noise(self) -> Precision:
        return self.likelihood.noise

    def past_site(self, likelihood: ObservationModel) -> DataSite | None:
        """Where a learnt noise divides the loss, the site follows it as a Gaussian's does."""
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

    def resumed_from(self, previous: Fitted | None) -> Problem:
        """With the loss's unknown parameters starting where a `previous` fit left them."""
        likelihood, learnt = self.likelihood, self.likelihood.learnt
        if learnt is None or previous is None or not likelihood.is_like(previous.likelihood):
            return self
        return replace(
            self, likelihood=likelihood.moved_to(learnt.point_of(previous.likelihood.values))
        )

    def holding(self, shrunk: Array, center: Array | None, noise: float) -> Problem:
        """With this prior and this precision of the noise, and neither to be learnt."""
        likelihood = self.likelihood.fixed_at({"noise_precision": noise})
        return replace(
            self, shrunk=shrunk, center=center, learns_prior=False, likelihood=likelihood
        )

    def relearnt(
        self, likelihood: ObservationModel, fits: RowFits
    ) -> tuple[ObservationModel, float]:
        """As the likelihood's `updated`. Rows that are gone hold its parameters by their weight."""
        best, change = likelihood.updated(fits)
        if self.past is None:
            return best, change
        assert best.learnt is not None and likelihood.learnt is not None
        share = self.rows.total_weight / self.total_weight
        best = best.moved_to(best.learnt.averaged(self.past.likelihood_values, share))
        assert best.learnt is not None
        gap = float(np.abs(best.learnt.point - likelihood.learnt.point).max())
        return best, ERRORS_PER_LOG * gap * (gap > _CLOSE_ENOUGH)

    @property
    def learns(self) -> bool:
        return self.learns_prior or self.noise.hyperprior is not None

    def prior(self, n_outputs: int) -> WeightPrior:
        precisions = self.fixed + self.shrunk
        proper = precisions[precisions > 0]
        normalizer = 0.5 * float(np.sum(np.log(2 * math.pi / proper))) + self.flat_normalizer
        # Vague, but its tail keeps the weights of separable classes finite.
        hyperprior = HalfCauchy() if self.learns_prior else None
        return WeightPrior(
            fixed=np.tile(self.fixed, n_outputs),
            shrunk=np.tile(self.shrunk, n_outputs),
            strength=Precision(
                "prior_scale", 1.0, hyperprior, n_outputs * int(np.count_nonzero(self.shrunk))
            ),
            normalizer=n_outputs * normalizer,
            center=0.0 if self.center is None else self.center,
        )


def pose(
    rows: Source, scaling: Scaling, settings: Settings, past: AccumulatedSite | None = None
) -> Problem:
    """Scale the target, and express the prior and the noise in the scaled coordinates."""
    count = (rows.total_weight + (past.weight if past else 0.0)) / settings.temperature
    if not 1 / _LARGEST_RATIO < count < _LARGEST_RATIO:
        raise ValueError(
            f"sample_weight sums to {rows.total_weight:g} at temperature={settings.temperature:g}. "
            "A weight counts copies of a row: rescale it, or bring the temperature nearer 1."
        )
    target_scale, given = scaling.target_scale, settings.prior_precision
    # What one unit of each scaled weight is in the units that the prior is stated in.
    units = np.append(target_scale / scaling.columns.scale, target_scale)
    units = (np.ones_like(units) if settings.standardize else units)[: scaling.design.width]
    n_features = scaling.columns.mean.size
    fixed, shrunk = np.zeros_like(units), np.zeros_like(units)
    # The hyperprior refers to a feature of typical scale, whatever the units.
    prior_unit = math.exp(-2 * np.mean(np.log(units[:n_features]))) / scaling.target_mean_square
    shrunk[:n_features] = units[:n_features] ** 2 * (prior_unit if given is None else given)
    kind = settings.traits
    is_flat = not shrunk.any()
    if settings.groups is not None:
        shrunk[:n_features] *= settings.groups.index >= 0
    if scaling.intercept and not (is_flat or kind.flat_intercept):
        fixed[-1] = WEAK_PRECISION
    if not (is_flat or (kind.link == "identity" and kind.flat_intercept)):
        fixed[:n_features] = WEAK_PRECISION * (shrunk[:n_features] == 0)

    rows = scaled_target(rows, scaling)
    likelihood = settings.likelihood_for(scaling, count * settings.temperature)
    first_output = likelihood.initial_output(rows) if scaling.intercept else 0.0
    likelihood = likelihood.initialized(rows, first_output, settings.temperature)
    flat_normalizer = -float(np.sum(np.log(units[fixed + shrunk == 0])))
    class_weights = settings.class_weights
    if class_weights is None and past is not None and past.score_variance is not None:
        class_weights = np.ones(settings.n_classes)  # Earlier rows of the stream had some.
    return Problem(
        rows,
        scaling,
        settings.n_classes,
        fixed,
        shrunk,
        learns_prior=given is None and bool(shrunk.any()),
        prior_unit=prior_unit,
        flat_normalizer=flat_normalizer,
        likelihood=likelihood,
        offset=likelihood.constant(count),
        first_output=first_output,
        past=past,
        class_weights=class_weights,
        design_effect=past.design_effect if past else _design_effect(rows, settings),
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
