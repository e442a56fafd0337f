"""Tests on the residuals of left-out rows. Each returns a sentence that names a problem, or None.

A problem must be both significant and large enough to matter, because on enough rows every model
fails an exact test.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from sklearn_blr.backend import Array, to_host
from sklearn_blr.likelihoods.traits import Traits

# The chance that one test fails on a model that is right. There are about seven tests.
_SIGNIFICANCE = 0.004
COVERAGE = 0.9
_COVERAGE_ERROR = 0.03  # A smaller error in the coverage does not matter.
_SPREAD_ERROR = 0.08  # Nor does a smaller relative error in the scores' standard deviation.
_FAR_SCORE = 3.3  # One row in a thousand has a normal score of a larger size.
_LARGEST_SCORE = 8.0  # Larger ones are lost in the rounding of a cdf.
_N_BINS = 8  # for the mean of the residuals along a column
_LEAST_BIN_ROWS = 10
_TREND_SHARE = 0.01  # A trend matters if it is more than this share of the residuals' variance.
_SPREAD_RATIO = 1.3  # A change of the noise matters if its sd changes by this factor.


def normal_scores(distribution: Any, y: Array) -> Array:
    """Return each y's quantile level as a normal score, which is standard normal under the model.

    A value that has a probability of its own, as a count does, takes a random level from its range.
    """
    low, high = (to_host(each) for each in distribution._level_range(y))
    levels = low + np.random.default_rng(0).random(len(low)) * (high - low)
    return np.clip(stats.norm.ppf(levels), -_LARGEST_SCORE, _LARGEST_SCORE)


def coverage_of(scores: Array) -> float:
    return float(np.mean(np.abs(scores) < stats.norm.ppf((1 + COVERAGE) / 2)))


def _advice(traits: Traits) -> str:
    """Return what to do about rows that vary more than the likelihood allows."""
    if traits.conjugate:
        return "Use likelihood='student_t', or correct those rows."
    return traits.overdispersion_advice or "Try another likelihood, or add a missing Group."


def wrong_width(scores: Array, traits: Traits) -> str | None:
    """Test whether the left-out intervals cover as they should."""
    count, coverage, spread = scores.size, coverage_of(scores), float(np.sqrt(np.mean(scores**2)))
    covered = stats.binomtest(round(coverage * count), count, COVERAGE).pvalue
    is_off = covered < _SIGNIFICANCE and abs(coverage - COVERAGE) > _COVERAGE_ERROR
    is_wide = stats.chi2.sf(count * spread**2, count) < _SIGNIFICANCE and spread > 1 + _SPREAD_ERROR
    if not (is_off or is_wide):
        return None
    found = f"Left-out {COVERAGE:.0%} intervals cover {coverage:.0%} of the rows"
    if is_wide or coverage < COVERAGE:
        return f"{found}, and y varies more than the likelihood allows. {_advice(traits)}"
    return f"{found}, so they are too wide for most rows. Try another likelihood."


def outliers(scores: Array, rows: Array, traits: Traits) -> str | None:
    """Test for more rows far in the tails than the likelihood allows."""
    sizes, chance = np.abs(scores), 2 * stats.norm.sf(_FAR_SCORE)
    n_far = int(np.sum(sizes > _FAR_SCORE))
    is_frequent = stats.binom.sf(n_far - 1, sizes.size, chance) < _SIGNIFICANCE
    is_extreme = 2 * sizes.size * stats.norm.sf(sizes.max()) < _SIGNIFICANCE
    if not (is_extreme or (is_frequent and n_far > 3 * chance * sizes.size)):
        return None
    worst = rows[np.argsort(-sizes)[: min(n_far, 5)]].tolist()
    return (
        f"The likelihood's tails are too light: {n_far} of {sizes.size} rows lie where it expects "
        f"one in a thousand, most of all rows {worst}. {_advice(traits)}"
    )


def _bins(x: Array) -> Array:
    """Return each value's bin. The bins hold about equally many, and never split equal values."""
    n_bins = min(_N_BINS, max(x.size // _LEAST_BIN_ROWS, 1))
    edges = np.quantile(x, np.arange(1, n_bins) / n_bins)
    return np.unique(np.searchsorted(edges, x), return_inverse=True)[1]


def trend(residuals: Array, variances: Array, columns: Mapping[str, Array]) -> str | None:
    """Return the name of a column along which the residuals' mean changes, if there is one."""
    chances = {}
    for name, x in columns.items():
        bins = _bins(x)
        # One more row in each bin keeps a single unlikely event from deciding the test.
        squares = np.bincount(bins, residuals) ** 2 / (np.bincount(bins, variances) + 1)
        if squares.size > 2 and squares.sum() - squares.size > _TREND_SHARE * x.size:
            chances[name] = stats.chi2.sf(squares.sum(), squares.size)
    worst = min(chances, key=chances.__getitem__, default=None)
    return worst if worst is not None and chances[worst] * len(columns) < _SIGNIFICANCE else None


def changing_noise(scores: Array, columns: Mapping[str, Array]) -> str | None:
    """Return the name of a column along which the residuals' size grows or falls, if any."""
    chances = {}
    for name, x in columns.items():
        low, high = np.quantile(x, [1 / 3, 2 / 3])
        first, last = np.abs(scores[x <= low]), np.abs(scores[x >= high])
        is_testable = low < high and min(first.size, last.size) >= _LEAST_BIN_ROWS
        if is_testable and abs(np.log(first.mean() / last.mean())) > np.log(_SPREAD_RATIO):
            chances[name] = stats.mannwhitneyu(first, last).pvalue
    worst = min(chances, key=chances.__getitem__, default=None)
    return worst if worst is not None and chances[worst] * len(columns) < _SIGNIFICANCE else None
