"""The updates of the hierarchical priors: groups, ARD and the horseshoe.

Each prior is represented by one Gaussian site for each weight. An update computes new sites from
q's marginals, on the host. Means and variances have the shape ``(outputs, features)``. The weights
of one feature share a precision.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import lambertw

from sklearn_blr.backend import HOST, Array
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.special import softmax
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.priors.correlations import Correlation
from sklearn_blr.priors.hyperpriors import GammaPrior, HalfStudent

# The shape of a nearly flat gamma hyperprior, and its rate in units of the noise variance. It keeps
# the precision of a useless feature finite. Scikit-learn's `ARDRegression` has the same default.
_VAGUE_GAMMA = 1e-6
# The least ARD precision of a weight that acts on a logit or a log. It keeps the weights of
# separable classes finite.
_LEAST_LOGIT_PRECISION = 1e-3
# ARD expects one relevant feature for so many rows, which is the usual rule of thumb for how many
# weights a table supports. That gives the prior odds against a feature.
_ROWS_PER_RELEVANT_FEATURE = 10
# The hyperprior's cost, in nats, of a shared ARD variance that fits all the rows can determine.
# On a wide table such a variance looks like noise, so the evidence alone cannot rule it out. Chance
# rarely gains so much evidence, and dense weights gain far more wherever they can be learnt.
_SHARED_VARIANCE_COST = 4.0
# The shared part's first share of the least variance. With much more it would hide real features
# among the rest, and with much less a few features would win by chance where all of them matter.
_FIRST_SHARED_SHARE = 0.5
# A group's change is counted in tenths of a standard error of its log precision. Users read these
# precisions as variance components, so they should converge more tightly than the rest.
_GROUP_CHANGE_FACTOR = 10
_LEAST_COUNT = 1e-6  # of effective parameters in one direction, which rounding can make negative

# The grid on which a horseshoe's local scale is integrated out, in natural logs. It reaches further
# up than down, because a strong signal can need a very large scale.
_LOG_SCALES = np.linspace(-8, 16, 97)
_LOG_PRIOR = -np.log(np.cosh(_LOG_SCALES))  # the half-Cauchy's log density for a log scale
# The update of the log of the global precision is clipped and damped, because it would oscillate.
_MAX_GLOBAL_STEP = 0.3  # the clip, before damping
_FIRST_RATE = 0.6  # the share of the update that is taken at first
_RATE_DECAY = 0.7  # multiplies that share whenever the update changes sign
_LEAST_RATE = 0.08  # The share stays above this, so that the precision can still converge.
# A site's least precision, as a share of the cavity's. Moment matching can ask for a negative
# precision, which would destabilise the other sites.
_LEAST_SITE_SHARE = 0.01
# The cavity's least precision, as a share of the site's. It is a difference of two precisions, so a
# smaller one is rounding error.
_LEAST_CAVITY_SHARE = 1e-12


@dataclass(frozen=True)
class PriorSites:
    """A Gaussian in place of the prior. Weight j of output k has the mean ``center[k, j]``."""

    precisions: Array  # (features,)
    center: Array  # (outputs, features)
    global_precision: float  # of the horseshoe
    # The damping of the horseshoe's last global update. Its sign is that update's direction.
    rate: float = _FIRST_RATE
    # The part of each ARD variance that all features share, or None before the first update.
    shared_variance: float | None = None
    correlations: tuple[Correlation, ...] = ()  # of random slopes; their columns are the problem's


class PriorUpdate(Protocol):
    """One iteration that learns a hierarchical prior from q's marginals."""

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        """Return the new sites, and the size of any change that q's mean would not show.

        `noise` is the precision of the noise.
        """


def _effective_counts(old: PriorSites, variance: Array) -> Array:
    """Return each feature's effective number of parameters, summed over the outputs."""
    return effective_parameters(old.precisions, variance).sum(axis=0)


class NoUpdate:
    """The update of a prior that the user fixed."""

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        return old, 0.0


@dataclass(frozen=True)
class GroupUpdate:
    """MacKay's update of one precision for each group of features.

    With `has_hyperprior`, each group's standard deviation is half-Student-t. Otherwise its
    hyperprior is nearly flat, and the fixed point is the REML estimate.
    """

    index: Array  # each feature's group
    has_hyperprior: bool

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        counts = np.bincount(self.index, _effective_counts(old, variance))
        energies = np.bincount(self.index, np.sum(mean**2, axis=0) / 2)
        if self.has_hyperprior:
            # Take one fixed-point step towards the optimum under the hyperprior. Jumping to that
            # optimum would oscillate for ever in a group with less than one effective parameter.
            denominator = 1 + 2 * energies[self.index] * old.precisions
            prior_count = 1 - 2 * HalfStudent().slope(old.precisions)
            best = old.precisions * (counts[self.index] + prior_count) / denominator
        else:
            vague = GammaPrior(_VAGUE_GAMMA, _VAGUE_GAMMA / noise)
            best = np.array(list(map(vague.best, energies + 1e-100, counts)))[self.index]
        errors = np.abs(np.log(best / old.precisions)) * np.sqrt(counts / 2)[self.index]
        change = _GROUP_CHANGE_FACTOR * float(errors.max())
        return replace(old, precisions=best, center=0 * mean), change


@dataclass(frozen=True)
class SplitUpdate:
    """Applies each of several updates to its own features. Any other feature keeps its site."""

    parts: tuple[tuple[Array, PriorUpdate], ...]  # the features' positions, and their update

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        precisions, center, sites, largest = old.precisions.copy(), old.center.copy(), old, 0.0
        for own, update in self.parts:
            sites = replace(sites, precisions=old.precisions[own], center=old.center[:, own])
            sites, change = update.updated(sites, mean[:, own], variance[:, own], noise)
            precisions[own], center[:, own] = sites.precisions, sites.center
            largest = max(largest, change)
        return replace(sites, precisions=precisions, center=center), largest


def updated_covariance(covariance: Array, means: Array, covariances: Array) -> tuple[Array, float]:
    """Return the prior covariance (k, k) of a level's weights after one update, and its change.

    `means` (levels, k) and `covariances` (levels, k, k) are those of the posterior. This is the
    matrix form of `GroupUpdate` with its hyperprior, which keeps the correlations away from 1.
    """
    root = np.linalg.cholesky(covariance)
    whitening, unit = np.linalg.inv(root), np.eye(len(root))
    whitened = means @ whitening.T
    counts = len(means) * unit - whitening @ covariances.sum(axis=0) @ whitening.T
    variances = np.diagonal(covariance)
    prior_counts = root.T * ((1 - 2 * HalfStudent().slope(1 / variances)) / variances) @ root
    values, vectors = np.linalg.eigh(counts + prior_counts)
    divisor = vectors / np.sqrt(np.maximum(values, _LEAST_COUNT)) @ vectors.T
    growth = divisor @ (whitened.T @ whitened + unit) @ divisor
    logs, axes = np.linalg.eigh(growth)
    errors = np.abs(np.log(logs)) * np.sqrt(np.abs(np.vecdot(axes.T @ counts, axes.T)) / 2)
    return root @ growth @ root.T, _GROUP_CHANGE_FACTOR * float(errors.max())


def odds_against_feature(n_features: int, n_rows: float) -> float:
    """Return ARD's prior odds that a feature is useless. They are even on a narrow table."""
    return max(_ROWS_PER_RELEVANT_FEATURE * n_features / n_rows - 1, 1.0)


def _with_cost(counts: Array, most: float, cost: float) -> Array:
    """Return the counts for MacKay's update under a hyperprior that penalises them.

    The hyperprior's loss is `cost` nats for each effective parameter, of which there can be `most`.
    This is the smoothness prior of Schmolck and Everson (2007).
    """
    return counts * (1 + 2 * cost * np.maximum(1 - counts / most, 0.0))


def _cost_for_odds(odds: float, n_outputs: int) -> float:
    """Return the cost at which a feature stays only if its Bayes factor exceeds these `odds`.

    A feature whose mean squared z-score is t stays if ``t > 1 + 2 * cost``. Its largest log Bayes
    factor is ``n_outputs * (t - 1 - log(t)) / 2``, which Lambert's W function solves for t.
    """
    threshold = -lambertw(-math.exp(-1 - 2 * math.log(odds) / n_outputs), -1).real
    return float(np.nan_to_num(threshold - 1)) / 2  # W is NaN if rounding passes its branch point.


@dataclass(frozen=True)
class ARDUpdate:
    """Automatic relevance determination: MacKay's update, with each feature as a group.

    Among many features, some fit the noise by chance. A feature must therefore overcome the prior
    odds against it, which grow with the number of features (Scott and Berger, 2010). That would
    also drop weights that are weak but many, so each variance has a part that all features share.
    """

    has_identity_link: bool
    n_rows: float

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        counts = _effective_counts(old, variance)
        energies = np.sum(mean**2, axis=0) / 2
        odds = odds_against_feature(counts.size, self.n_rows)
        shared = None
        if odds > 1:
            best, shared = self._against_odds(old, energies, counts, odds, noise)
        else:
            best = GammaPrior(_VAGUE_GAMMA, _VAGUE_GAMMA / noise).best(energies, counts)
        best = np.maximum(best, 0.0 if self.has_identity_link else _LEAST_LOGIT_PRECISION)
        change = float(np.max(np.abs(np.log(best / old.precisions)) * counts))
        if shared and old.shared_variance:
            # The shared variance acts on all features, so a change too small for each can matter.
            shared_count = old.shared_variance * (old.precisions @ counts)
            change = max(change, abs(math.log(shared / old.shared_variance)) * shared_count**0.5)
        return replace(old, precisions=best, center=0 * mean, shared_variance=shared), change

    def _against_odds(
        self, old: PriorSites, energies: Array, counts: Array, odds: float, noise: float
    ) -> tuple[Array, float]:
        """Return the new precisions, and the variance that the features share.

        A weight is the sum of a shared part and its own part. Its mean and its effective count
        divide between them as its prior variance does.
        """
        n_outputs, n_features = old.center.shape
        shared = old.shared_variance or _FIRST_SHARED_SHARE / old.precisions.max()
        share = np.minimum(shared * old.precisions, 1.0)
        # The rate falls with the odds, or the many useless features would add up to fit the noise.
        vague = GammaPrior(_VAGUE_GAMMA, _VAGUE_GAMMA / noise / odds**2)
        own_counts = _with_cost((1 - share) * counts, n_outputs, _cost_for_odds(odds, n_outputs))
        own = 1 / vague.best((1 - share) ** 2 * energies, own_counts)
        most = n_outputs * min(n_features, self.n_rows)
        shared_count = _with_cost(share @ counts, most, _SHARED_VARIANCE_COST / most)
        shared = 1 / vague.best(share**2 @ energies, shared_count)
        return 1 / (own + shared), float(shared)


@dataclass(frozen=True)
class HorseshoeEP:
    """The horseshoe's update, by damped expectation propagation (EP).

    The rule's own mean-field update would overfit when features outnumber rows. The global scale is
    half-Cauchy, in units of the noise's standard deviation, and follows MacKay's update. On a
    wide table its hyperprior also has a cost for each weight that it expects to be nonzero.
    """

    learns_global_precision: bool
    cost: float  # in nats for each such weight

    def updated(
        self, old: PriorSites, mean: Array, variance: Array, noise: float
    ) -> tuple[PriorSites, float]:
        # Each Gaussian here is a precision and a linear term, which is precision times mean. The
        # cavity is q's marginal with the prior's site divided out.
        linear = old.precisions * old.center
        cavity = np.maximum(1 / variance - old.precisions, _LEAST_CAVITY_SHARE * old.precisions)
        cavity_linear = mean / variance - linear
        global_variance = 1 / old.global_precision
        tilted_mean, tilted_variance, energy, count = map_blocks(
            lambda block: _tilted(cavity[:, block].T, cavity_linear[:, block].T, global_variance),
            row_blocks(mean.shape[1], 64 * _LOG_SCALES.size * mean.shape[0], HOST),
            HOST,
        )

        # Move each site half of the way to the one that matches the tilted moments.
        matched = 1 / tilted_variance.T - cavity
        matched = np.maximum(matched, _LEAST_SITE_SHARE * cavity).mean(axis=0)
        precisions = (old.precisions + matched) / 2
        linear = (linear + tilted_mean.T * (matched + cavity) - cavity_linear) / 2

        prior_count = 2 / (1 + old.global_precision / noise)
        prior_count += self._sparsity_count(cavity.mean(axis=0) * global_variance)
        growth = (count.sum() + prior_count) / (1 + energy.sum())

        # The sites lag behind the global precision. On few rows it would therefore oscillate more
        # and more, unless its rate fell at each change of direction.
        log_step = math.log(growth) if self.learns_global_precision else 0.0
        rate = max(abs(old.rate) * (_RATE_DECAY if log_step * old.rate < 0 else 1.0), _LEAST_RATE)
        clipped = float(np.clip(log_step, -_MAX_GLOBAL_STEP, _MAX_GLOBAL_STEP))
        global_precision = old.global_precision * math.exp(rate * clipped)
        signed_rate = math.copysign(rate, log_step)
        sites = replace(
            old,
            precisions=precisions,
            center=linear / precisions,
            global_precision=global_precision,
            rate=signed_rate,
        )
        return sites, abs(log_step)

    def _sparsity_count(self, variance_ratios: Array) -> float:
        """Return what the cost of the expected nonzero weights adds to MacKay's count.

        On a wide table, the many weights near zero can together fit the noise, and the evidence
        hardly tells them from it. The cost decides for the noise. `variance_ratios` holds the
        global variance over each feature's cavity variance. With r as its square root, the prior
        expects ``r / (1 + r)`` of that weight to be nonzero (Piironen and Vehtari, 2017).
        """
        ratios = np.sqrt(variance_ratios)
        return self.cost * float(np.sum(ratios / (1 + ratios) ** 2))


def _tilted(cavity: Array, linear: Array, global_variance: float) -> tuple[Array, ...]:
    """Return the moments of the tilted distribution: the cavity times the true horseshoe prior.

    `cavity` and `linear` are the cavity's precision and precision times mean, both of shape
    ``(features, outputs)``. The first two results are each weight's mean and variance, of the same
    shape. The last two, of shape ``(features,)``, are for MacKay's update: the squared mean over
    the prior variance, and the effective number of parameters.
    """
    cavity, linear = cavity[..., None], linear[..., None]
    prior_variance = global_variance * np.exp(2 * _LOG_SCALES)
    ratio = 1 + cavity * prior_variance
    means = linear * prior_variance / ratio
    log_evidence = np.sum(linear * means - np.log(ratio), axis=1, keepdims=True) / 2
    probabilities = softmax(_LOG_PRIOR + log_evidence, axis=2)
    mean = np.vecdot(probabilities, means)
    variance = np.vecdot(probabilities, prior_variance / ratio + (means - mean[..., None]) ** 2)
    energy, count = (
        np.vecdot(probabilities, linear * means / ratio),
        np.vecdot(probabilities, 1 - 1 / ratio),
    )
    return mean, variance, energy.sum(axis=1), count.sum(axis=1)
