"""Lift the bound on the variances of a discrete column that separates the components.

The bounds of `VarianceGuard` make runs comparable, because no component gains by collapsing onto
one value. They also leave a component with some density at the neighbouring values. If the column
separates the components, each one therefore takes a share of the others' rows, which biases its
mean. So EM runs again without that bound, and a penalised likelihood chooses the fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from scipy.special import entr

from sklearn_blr.backend import Array
from sklearn_blr.latent.gaussians import GaussianComponents
from sklearn_blr.loop import Progress

# The next two variances are in squared gaps between a column's values.
# Below this variance a component has a single value, except in about one row in a thousand.
_SINGLE_VALUE_VARIANCE = 1e-3
# Above this variance a Gaussian's density times the gap is close to a value's probability. It
# exceeds 1/4, so every distribution on two neighbouring values is below it.
_WIDE_VARIANCE = 1 / 3
# The share of a bound that remains if some component has several values in the column. A narrow
# peak would take that component's rows. This share only doubles the peak, and lowers the density at
# a neighbouring value from 4% of the peak to 3e-6.
_REMAINING_SHARE = 0.25


class Posterior(Protocol):
    """The q of a mixture or of a hidden Markov model."""

    @property
    def gaussians(self) -> GaussianComponents | None:
        """Return the components, or None if they are not Gaussian."""

    def with_gaussians(self, gaussians: GaussianComponents) -> Self: ...


class Iterate(Protocol):
    """An iterate of EM."""

    @property
    def q(self) -> Any:
        """Return the `Posterior`."""

    @property
    def total_lower_bound(self) -> float:
        """Return the log-likelihood or the evidence lower bound of all rows."""


Q = TypeVar("Q", bound=Posterior)
S = TypeVar("S", bound=Iterate)


def separated_run(
    best: S, starts: Iterable[Q], run_em: Callable[[Q], tuple[S, Progress, list[float]]]
) -> tuple[S, Progress, list[float]] | None:
    """Return the first run with lifted bounds that should replace `best`, or None.

    A run is tried from each of the `starts` in which a discrete column separates the components.
    """
    for start in starts:
        if (lifted := _with_lifted_bounds(start.gaussians, best.q.gaussians)) is not None:
            run = run_em(start.with_gaussians(lifted))
            if _is_preferred(run[0], best):
                return run
    return None


def _with_lifted_bounds(
    start: GaussianComponents | None, best: GaussianComponents
) -> GaussianComponents | None:
    """Return `start` with lower bounds in the columns that separate it, or None if none does."""
    if start is None or (bounds := best.least_variances) is None:
        return None
    gaps = _gaps(bounds)
    is_narrow = start.sample_covariances.variances < bounds
    separates = is_narrow.any(axis=0) & _means_differ(start, gaps)
    # A bound that biases no mean stays, so that a new row with another value remains possible.
    separates &= ~_has_single_value(best, gaps).all(axis=0)
    if not separates.any():
        return None
    lower_bounds = np.where(is_narrow.all(axis=0), 0.0, _REMAINING_SHARE * bounds)
    return replace(start, least_variances=np.where(separates, lower_bounds, bounds))


def _is_preferred(separated: Iterate, bounded: Iterate) -> bool:
    """Return whether the `separated` fit has the higher penalised likelihood.

    A narrow peak raises the likelihood whether or not the fit is better. So both fits are scored as
    if the lifted columns were categorical. A component with a single value in such a column needs
    fewer parameters.
    """
    gaussians = separated.q.gaussians
    bounds = bounded.q.gaussians.least_variances
    gaps = _gaps(bounds)
    columns = np.flatnonzero(gaussians.least_variances < bounds)
    is_single = _has_single_value(gaussians, gaps) & (gaussians.covariances.variances < bounds)
    n_single = is_single[:, columns].sum(axis=0)
    # The mean of the narrowest component locates a column's values.
    narrowest = gaussians.sample_covariances.variances[:, columns].argmin(axis=0)
    origins = gaussians.sample_means[narrowest, columns]

    def score(fit: Iterate) -> float:
        correction = _categorical_correction(fit.q.gaussians, columns, origins, gaps[columns])
        # The prior's penalty for a narrow peak would not apply to a categorical column.
        return float(fit.total_lower_bound + fit.q.gaussians.divergence() + correction)

    # The bounded fit pays the penalty of BIC for each further probability.
    # Adding one to the count keeps that positive if the weights sum to less than one.
    penalty = n_single.sum() * math.log1p(gaussians.counts.sum()) / 2
    # If the bounded fit splits on a column too, it can also overfit that column's covariances. They
    # cost one each, as in Akaike's criterion, because a larger cost would hide real overlaps.
    n_components, n_features = gaussians.sample_means.shape
    count = partial(gaussians.covariance_type.n_parameters, n_components)
    n_covariances = (count(n_features) - count(n_features - 1)) / n_components
    penalty += n_covariances * (n_single @ _means_differ(bounded.q.gaussians, gaps)[columns])
    return bool(n_single.any() and score(separated) > score(bounded) - penalty)


def _categorical_correction(
    gaussians: GaussianComponents, columns: Array, origins: Array, gaps: Array
) -> float:
    """Return the change in the log-likelihood if the `columns` had categorical distributions.

    A column's values are taken to be its origin plus whole gaps. Each distribution covers the value
    nearest to the component's mean, and its two neighbours. The three probabilities follow from the
    sample mean and variance. The responsibilities stay fixed.
    """
    mean = (gaussians.sample_means[:, columns] - origins) / gaps
    sample_variance = gaussians.sample_covariances.variances[:, columns] / gaps**2
    variance = gaussians.covariances.variances[:, columns] / gaps**2
    # On evenly spaced values the shift is at most twice the variance. The limit is for uneven ones.
    shift = np.minimum(np.abs(mean - np.round(mean)), 2 * sample_variance)
    away = sample_variance + shift**2
    probabilities = np.clip([(away - shift) / 2, 1 - away, (away + shift) / 2], 0, 1)
    categorical = -entr(probabilities).sum(axis=0)
    gaussian = -(np.log(2 * np.pi * variance) + sample_variance / variance) / 2
    change = np.where(sample_variance < _WIDE_VARIANCE, categorical - gaussian, 0.0)
    return float(gaussians.counts @ change.sum(axis=1))


def _has_single_value(gaussians: GaussianComponents, gaps: Array) -> Array:
    """Return whether each component has a single value in each column, with shape (K, d)."""
    return gaussians.sample_covariances.variances < _SINGLE_VALUE_VARIANCE * gaps**2


def _means_differ(gaussians: GaussianComponents, gaps: Array) -> Array:
    """Return whether each column has components whose means are over half a gap apart."""
    return np.ptp(gaussians.sample_means, axis=0) > gaps / 2


def _gaps(least_variances: Array) -> Array:
    """Return the gap between each column's values. This inverts `Spacing.least_variances`."""
    return np.sqrt(2 * np.pi * least_variances)
