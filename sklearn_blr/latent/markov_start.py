"""The first q of a hidden Markov model, for Gaussian, Poisson and categorical emissions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from sklearn_blr.backend import Array, as_float, read_back, to_host
from sklearn_blr.data import BlockHint, Rows
from sklearn_blr.latent.atoms import with_atom_bounds
from sklearn_blr.latent.counts import Dirichlet, PoissonRates, SymbolProbabilities
from sklearn_blr.latent.covariances import CovarianceType
from sklearn_blr.latent.emissions import Emissions, data_site
from sklearn_blr.latent.gaussians import GaussianComponents
from sklearn_blr.latent.kmeans import cluster_centers, nearest_center, subsample, unit_free_scale
from sklearn_blr.latent.markov import MarkovPosterior
from sklearn_blr.latent.spacing import Spacing, VarianceGuard, sample_stride

# A column's weight in k-means is its absolute lag-one autocorrelation, clipped to this range. A
# smaller correlation may be chance. A larger one would let a smooth trend outweigh the states.
_AUTOCORRELATION_RANGE = (0.1, 0.5)
# The factor by which the second start stretches a standardised discrete column. Doubling is enough
# for k-means to separate a few evenly spaced values before it splits a normal column.
_DISCRETE_STRETCH = 2.0
# Symbols are taken to alternate if they repeat less often than by chance, by this many standard
# deviations. It is the usual threshold of a significance test.
_ALTERNATION_THRESHOLD = 2


def gaussian_starts(
    rows: Rows,
    spacing: Spacing,
    n_states: int,
    seed: np.random.RandomState,
    covariance_type: CovarianceType,
    guard: VarianceGuard,
) -> list[Callable[[], MarkovPosterior]]:
    """Return functions that draw a start in which each state is fitted to a k-means cluster.

    A discrete column may be noise, or it may define the states. k-means cannot tell which, but the
    objective can. So if there are such columns, a second function favours them.
    """

    def placeholder(centers: Array) -> Emissions:
        return GaussianComponents.placeholder(centers, spacing, covariance_type, guard.floor)

    def start(scale: Array) -> MarkovPosterior:
        q = _from_kmeans(rows, spacing, n_states, seed, scale, placeholder)
        components = cast(GaussianComponents, q.emissions)
        return replace(q, emissions=replace(components, least_variances=guard.least_variances))

    variance, autocorrelation = _variance_and_autocorrelation(rows, spacing)
    scales = [_persistence_scale(autocorrelation, spacing)]
    is_discrete = spacing.resolution > 0
    if n_states > 1 and is_discrete.size > 1 and is_discrete.any():
        scales.append(np.sqrt(variance) / np.where(is_discrete, _DISCRETE_STRETCH, 1.0))
    starts: list[Callable[[], MarkovPosterior]] = [partial(start, scale) for scale in scales]
    if n_states > 1 and is_discrete.size > 1 and spacing.atoms:
        starts.insert(1, lambda: with_atom_bounds(spacing.atoms, start(scales[0])))
    return starts


def poisson_start(
    rows: Rows, spacing: Spacing, n_states: int, seed: np.random.RandomState, column_means: Array
) -> MarkovPosterior:
    """Return a start in which each state has the rates of a k-means cluster.

    EM could never raise a rate of zero, so each state is also given one average row.
    """
    scale = _persistence_scale(_variance_and_autocorrelation(rows, spacing)[1], spacing)
    q = _from_kmeans(rows, spacing, n_states, seed, scale, PoissonRates.from_rates)
    clusters = cast(PoissonRates, q.emissions)
    # The bound keeps an outlier from making the average row extreme.
    average = np.minimum(column_means, spacing.median + spacing.outlier_distance)
    return replace(q, emissions=PoissonRates(clusters.totals + average, clusters.counts + 1))


def categorical_start(
    rows: Rows, n_symbols: int, n_states: int, seed: np.random.RandomState
) -> MarkovPosterior:
    """Return a start in which each state favours symbols at random.

    States tend to persist, unless the symbols alternate, as letters do. Persistent states would
    then all become alike, and EM would stop at that saddle point.
    """
    indices = to_host(rows.X)[:, 0]
    frequencies = np.bincount(indices, minlength=n_symbols)
    n_repeats = np.sum(indices[1:] == indices[:-1])
    by_chance = frequencies @ (frequencies / indices.size)
    alternates = n_repeats < by_chance - _ALTERNATION_THRESHOLD * math.sqrt(by_chance)
    favored = 1 - np.eye(n_states) if alternates else np.eye(n_states)
    transitions = seed.exponential(size=(n_states, n_states)) + n_states * favored
    preferences = seed.exponential(size=(n_states, n_symbols))
    symbols = SymbolProbabilities(frequencies * preferences / preferences.sum(axis=0))
    return MarkovPosterior(Dirichlet(np.ones(n_states)), Dirichlet(transitions), symbols)


def _from_kmeans(
    rows: Rows,
    spacing: Spacing,
    n_states: int,
    seed: np.random.RandomState,
    scale: Array,
    placeholder: Callable[[Array], Emissions],
) -> MarkovPosterior:
    """Return the counts that result if each row's state is its nearest k-means centre.

    k-means divides each column by its `scale`. `placeholder` builds emissions at given centres.
    One is added to each transition's count, because EM could never raise a probability of zero.
    """
    centers = cluster_centers(subsample(rows, n_states), n_states, seed, scale, spacing)
    one_hot = nearest_center(centers, scale, rows.device)
    bytes_per_row = 4 * 8 * centers.size  # four temporary arrays of float64
    cache = rows.cache_rows(lambda batch: one_hot(batch.X).T, BlockHint(bytes_per_row))
    states = cast(Rows, cache).X
    transitions = Dirichlet(read_back(states[:-1, :].T @ states[1:, :]) + 1)
    emissions = placeholder(centers)
    site = data_site(emissions, rows, lambda batch: states[batch.rows, :].T)
    return MarkovPosterior(Dirichlet(np.ones(n_states)), transitions, emissions.with_natural(site))


def _persistence_scale(autocorrelation: Array, spacing: Spacing) -> Array:
    """Return what each column is divided by for k-means.

    A column that follows the states is correlated from one row to the next, so each column is
    weighted by that autocorrelation.
    """
    weight = np.clip(autocorrelation, *_AUTOCORRELATION_RANGE)
    return unit_free_scale(spacing) / np.sqrt(weight)


def _variance_and_autocorrelation(rows: Rows, spacing: Spacing) -> tuple[Array, Array]:
    """Return each column's variance and absolute lag-one autocorrelation, without outliers."""
    squared_width = spacing.width**2
    last = rows.n_rows - 1
    if not last:
        return squared_width, np.zeros_like(squared_width)
    stride = sample_stride(rows.n_rows)
    pairs = np.stack([to_host(rows.X[:last:stride, :]), to_host(rows.X[1::stride, :])])
    pairs = spacing.without_outliers(as_float(pairs)) - spacing.median
    pairs -= pairs.mean(axis=(0, 1))
    variance = spacing.variances_or_widths(np.mean(pairs**2, axis=(0, 1)))
    return variance, np.abs(np.mean(pairs[0] * pairs[1], axis=0)) / variance
