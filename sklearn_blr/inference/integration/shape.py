"""Judge from a fit's mode whether its posterior is far from Gaussian."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.inference.integration.target import Target
from sklearn_blr.result import Component, FitResult

# Past this skewness of any weight, Gaussians misplace its median by more than 0.06 sds.
_LARGE_SKEWNESS = 0.35
# On a tall table, chains cost many times what the fit does, and a few rare levels are often that
# skewed. Up to this skewness, their intervals are within about a tenth of the chains'.
_LARGE_CORESET_SKEWNESS = 0.8
# If the likelihood's values add this many times its own variance to some direction of the weights,
# that factor is the inverse of a small difference, which the mode's derivatives get wrong.
_TIGHT_COUPLING = 19.0
# No weight is much more skewed than the `largest_informed_std`, in widths of the loss.
_SUSPECT_STD = 0.25
# The posterior can be far from Gaussian although no single weight is skewed. That is so for several
# outputs with fewer rows than this for each weight.
FEW_ROWS_PER_WEIGHT = 15
# It is also so if the variance of the rows' outputs exceeds this multiple of the squared range over
# which the loss is nearly quadratic. The second limit is for more rows, if the classes overlap. Up
# to it, intervals from refits are within about a tenth of the chains'.
_LARGE_VARIANCE, _LARGE_TALL_VARIANCE = 1.2, 5.0
# A likelihood's value whose log has a larger sd than this is too uncertain to be held fixed.
_UNCERTAIN_VALUE = 0.1
# Coupled values are not held fixed, so they may vary more. With this sd in the log of the loss's
# curvature, a Gaussian's 90% intervals are 2% too narrow. The log of a shape, such as a number of
# degrees of freedom, is skewed from the second sd on.
_UNCERTAIN_CURVATURE, _UNCERTAIN_SHAPE = 0.2, 0.3


def _has_uncertain_values(target: Target, mode: Component) -> bool:
    """Return whether the likelihood's values vary by more than a Gaussian over them can show."""
    likelihood, uncertainty = mode.likelihood, mode.value_uncertainty
    if uncertainty is None:
        return max(likelihood.log_stds.values(), default=0.0) > _UNCERTAIN_VALUE
    shapes = [p.name for p in likelihood.hyperparameters if not p.noise_power]
    widest = max((likelihood.log_stds.get(name, 0.0) for name in shapes), default=0.0)
    if widest > _UNCERTAIN_SHAPE and not likelihood.traits.is_ordered:
        return True

    def log_curvature(scores: Array) -> float:
        moved = mode.at_scores(scores)
        own = replace(target, likelihood=moved.likelihood)
        return math.log(np.trace(own.mean_curvature(moved.q.mean[None], np.zeros(0))))

    changes = [log_curvature(axis) - log_curvature(-axis) for axis in np.eye(len(uncertainty.root))]
    return float(np.linalg.norm(changes)) / 2 > _UNCERTAIN_CURVATURE


def is_far_from_gaussian(target: Target, mode: Component, n_rows: float) -> bool:
    """Return whether no mixture over the prior's scales alone would describe the posterior."""
    is_short = n_rows < FEW_ROWS_PER_WEIGHT * mode.q.mean.size
    if (is_short and mode.likelihood.n_outputs > 1) or _has_uncertain_values(target, mode):
        return True
    return _is_skewed(target, mode, _LARGE_SKEWNESS, is_short=is_short)


def may_be_skewed(mode: Component) -> bool:
    """Return whether a tall table is worth the passes that `is_very_skewed` needs."""
    is_wide = largest_informed_std(mode) > _SUSPECT_STD * (mode.likelihood.width or 1.0)
    return is_wide or _is_tightly_coupled(mode)


def is_very_skewed(target: Target, mode: Component) -> bool:
    """Return whether a tall table needs chains, given the `target` of a sample of its rows."""
    return _is_skewed(target, mode, _LARGE_CORESET_SKEWNESS, is_short=False)


def _is_tightly_coupled(mode: Component) -> bool:
    """Return whether weights and values move almost as one, as for separable ordered classes."""
    if (uncertainty := mode.value_uncertainty) is None:
        return False
    whitened = [mode.gaussian.covariance.whiten_shift(each) for each in uncertainty.shifts.T]
    return bool(np.linalg.norm(whitened, 2) ** 2 > _TIGHT_COUPLING)


def _is_skewed(target: Target, mode: Component, most_skewness: float, *, is_short: bool) -> bool:
    """Return whether one weight is skewed, or all are together, as for separable classes."""
    q, likelihood = mode.gaussian, mode.likelihood
    limit = _LARGE_VARIANCE if is_short or _is_nearly_separable(mode) else _LARGE_TALL_VARIANCE
    has_one_width = likelihood.n_outputs == 1 or likelihood.traits.is_for_classes
    # Gaussians then understate the evidence for a weak prior, which matters if it is learnt.
    if len(target.scales) and has_one_width and target.relative_variance(q) > limit:
        return True
    return _is_tightly_coupled(mode) or target.skewness(q) > most_skewness


def _is_nearly_separable(mode: Component) -> bool:
    """Return whether a classifier's rows lose less than a nat for each effective parameter."""
    if mode.data_site is None or not mode.likelihood.traits.is_for_classes:
        return False
    return bool(mode.data_site.loss < _data_shares(mode).sum())


def _data_shares(mode: Component) -> Array:
    """Return the rows' share of each weight's precision. They sum to the effective parameters."""
    variances = mode.gaussian.variance
    return 1 - np.resize(mode.prior.precisions, variances.size) * variances


def typical_output_std(result: FitResult) -> float:
    """Return the sd of a typical row's single output, or infinity if there is no intercept.

    Weighted by their curvatures, the rows' variances sum to the effective number of parameters. The
    sum of those curvatures is the intercept's.
    """
    if not result.scaling.intercept:
        return math.inf
    q = result.mode.gaussian
    n_effective = effective_parameters(result.mode.prior.precisions, q.variance).sum()
    return math.sqrt(n_effective / q.precision_diagonal[-1])


def largest_informed_std(mode: Component) -> float:
    """Return the largest sd of a weight times the rows' share of its precision.

    It shows a rare level, whose few rows have far more uncertain outputs than a typical row.
    """
    return float(np.max(_data_shares(mode) * np.sqrt(mode.gaussian.variance)))
