"""Each kind of emission of a hidden Markov model: its input, start, prior and attributes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from sklearn_blr.backend import Array, as_float, checks, device_of, namespace, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.estimators.components import Options, compact, n_gaussian_parameters, read_shapes
from sklearn_blr.estimators.validation.inputs import refuse_tiny_columns
from sklearn_blr.latent.counts import Dirichlet, Rates, Symbols
from sklearn_blr.latent.emissions import blank_normals, cluster_centers, data_prior, subsample
from sklearn_blr.latent.markov import Markov, Sequences, clustered
from sklearn_blr.latent.normals import Normals
from sklearn_blr.latent.spacing import Spacing, sample_stride

MAX_SYMBOLS = 10_000
# Smaller correlations may be chance. Larger ones would let a smooth trend outweigh the states.
_CORRELATION_RANGE = (0.1, 0.5)
_LEAST_VARIANCE = 1e-20  # of a column's squared width. Less is the rounding of a constant.
_MISSING_SYMBOL = (
    "The symbols in X must be all finite numbers or all text, and none may be missing (NaN or "
    "masked). Give missing values a symbol of their own."
)


def _start_scale(rows: Rows, spacing: Spacing) -> Array:
    """The units in which k-means compares the columns.

    In standard deviations, a column of coin tosses would split better than one that follows the
    states. Such a column is correlated from row to row, so columns count by that correlation.
    """
    stride, last = sample_stride(rows.n_rows), rows.n_rows - 1
    if not last:
        return spacing.width
    pairs = np.stack([to_host(rows.X[:last:stride, :]), to_host(rows.X[1::stride, :])])
    pairs = spacing.without_outliers(as_float(pairs)) - spacing.median
    pairs -= pairs.mean(axis=(0, 1))
    variance = np.mean(pairs**2, axis=(0, 1))
    variance = np.where(variance > _LEAST_VARIANCE * spacing.width**2, variance, spacing.width**2)
    correlation = np.abs(np.mean(pairs[0] * pairs[1], axis=0)) / variance
    relevance = np.clip(correlation, *_CORRELATION_RANGE)
    return np.sqrt((variance + spacing.least_variances) / relevance)


@dataclass(frozen=True)
class Emitter:
    """Gaussian emissions. The other kinds change what differs."""

    model: Any
    covariance_type: str

    def read(self, X: Any, as_numbers: Callable[..., Array], *, reset: bool) -> Array:
        return as_numbers(X, reset=reset)

    def prior(self, rows: Rows, columns: ColumnStatistics, spacing: Spacing) -> Any:
        return data_prior(rows, spacing)

    def start(
        self, data: Sequences, columns: ColumnStatistics, spacing: Spacing, options: Options
    ) -> Markov:
        refuse_tiny_columns(self.model, columns)
        count, scale = options.n_components, _start_scale(data.rows, spacing)
        centers = cluster_centers(subsample(data.rows, count), count, options.seed, scale, spacing)
        return clustered(self._blank(centers, spacing, options), data, centers, scale)

    def _blank(self, centers: Array, spacing: Spacing, options: Options) -> Any:
        return blank_normals(centers, spacing, self.covariance_type, options.floor(spacing))

    def publish(self, emissions: Any) -> None:
        self.model.means_ = emissions.shapes.means.copy()
        self.model.covariances_ = compact(emissions.shapes.covariances, self.covariance_type)

    def _means(self, count: int) -> Array:
        return checks.numbers("means_", self.model.means_, (count, self.model.n_features_in_))

    def restored(self, count: int, floor: Array = None) -> Any:
        """The reverse of `publish`."""
        means, kind = self._means(count), self.covariance_type
        shapes = read_shapes(means, "covariances_", self.model.covariances_, kind)
        return Normals.at(shapes, kind, np.zeros(means.shape[1]) if floor is None else floor)

    def draws(self, states: Array, rng: np.random.Generator) -> Array:
        return self.restored(len(self.model.means_)).shapes.draws(states, rng)

    @property
    def n_parameters(self) -> int:
        count, size = np.shape(self.model.means_)
        return n_gaussian_parameters(count, size, self.covariance_type)


class _Poisson(Emitter):
    def read(self, X: Any, as_numbers: Callable[..., Array], *, reset: bool) -> Array:
        X = as_numbers(X, reset=reset)
        with device_of(X).active():
            least = float(namespace(X).min(as_float(X)))
        if least < 0:
            raise ValueError(
                "Negative values in data: likelihood='poisson' needs counts in X. For other "
                "numbers use likelihood='gaussian'."
            )
        return X

    def prior(self, rows: Rows, columns: ColumnStatistics, spacing: Spacing) -> Any:
        """Exponential, with each column's mean."""
        return 1.0, 1 / np.maximum(columns.mean, 1 / rows.n_rows)

    def start(
        self, data: Sequences, columns: ColumnStatistics, spacing: Spacing, options: Options
    ) -> Markov:
        """A rate of zero could never grow, so each state is also given one average row."""
        q: Any = super().start(data, columns, spacing, options)
        average = np.minimum(columns.mean, spacing.median + spacing.reach)  # despite outliers
        rates = Rates(q.emissions.totals + average, q.emissions.counts + 1)
        return Markov(q.start, q.transition, rates)

    def _blank(self, centers: Array, spacing: Spacing, options: Options) -> Any:
        return Rates(centers, np.ones((len(centers), 1)))

    def publish(self, emissions: Any) -> None:
        self.model.means_ = emissions.mean

    def restored(self, count: int, floor: Array = None) -> Any:
        if (rates := self._means(count)).min() < 0:
            raise ValueError("means_ holds Poisson rates, which cannot be negative.")
        return Rates(rates, np.ones((count, 1)))

    def draws(self, states: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(np.asarray(self.model.means_)[states])

    @property
    def n_parameters(self) -> int:
        return int(np.size(self.model.means_))


class _Categorical(Emitter):
    def read(self, X: Any, as_numbers: Callable[..., Array], *, reset: bool) -> Array:
        """The symbols' indices."""
        if np.ma.is_masked(X):
            raise ValueError(_MISSING_SYMBOL)
        column = validate_data(
            self.model, to_host(X), reset=reset, dtype=None, ensure_all_finite=False
        )
        if column.shape[1] != 1:
            raise ValueError(
                f"likelihood='categorical' needs one column of symbols, and X has "
                f"{column.shape[1]}. Join them into one, for example as text."
            )
        try:
            found, indices = np.unique(column[:, 0], return_inverse=True)
            if any(s is None or s != s or s in (math.inf, -math.inf) for s in found.tolist()):
                raise TypeError
        except TypeError as error:  # Also from comparing pandas' NA.
            raise ValueError(_MISSING_SYMBOL) from error
        if reset and found.size > MAX_SYMBOLS:
            raise ValueError(
                f"likelihood='categorical' is limited to {MAX_SYMBOLS:,} symbols, and X has "
                f"{found.size:,}. Merge the rare ones, or for real numbers use 'gaussian'."
            )
        if reset:
            self.model.symbols_ = found
        known = {symbol: index for index, symbol in enumerate(self.model.symbols_.tolist())}
        if unseen := [symbol for symbol in found.tolist() if symbol not in known]:
            raise ValueError(
                f"X holds the symbol {unseen[0]!r}, which fit did not see. Map rare symbols to one "
                "that it did."
            )
        with (device := device_of(X)).active():
            return device.move(np.array([known[s] for s in found.tolist()])[indices, None])

    def prior(self, rows: Rows, columns: ColumnStatistics, spacing: Spacing) -> Any:
        return 0.5

    def start(
        self, data: Sequences, columns: ColumnStatistics, spacing: Spacing, options: Options
    ) -> Markov:
        """Each state favours symbols at random, and tends to stay unless the symbols do not.

        On letters, say, states that stay would become alike, and EM would stop at that saddle.
        """
        count, size = options.n_components, self.model.symbols_.size
        indices = to_host(data.rows.X)[:, 0]
        frequencies = np.bincount(indices, minlength=size)
        by_chance = frequencies @ (frequencies / indices.size)
        moves = np.sum(indices[1:] == indices[:-1]) < by_chance - 2 * math.sqrt(by_chance)
        likely = 1 - np.eye(count) if moves else np.eye(count)
        transitions = options.seed.exponential(size=(count, count)) + count * likely
        favours = options.seed.exponential(size=(count, size))
        symbols = Symbols(frequencies * favours / favours.sum(axis=0))
        return Markov(Dirichlet(np.ones(count)), Dirichlet(transitions), symbols)

    def publish(self, emissions: Any) -> None:
        self.model.means_ = emissions.mean

    def restored(self, count: int, floor: Array = None) -> Any:
        shape = (count, self.model.symbols_.size)
        return Symbols(checks.probabilities("means_", self.model.means_, shape))

    def draws(self, states: Array, rng: np.random.Generator) -> Array:
        indices = np.empty_like(states)
        for state, chances in enumerate(self.restored(len(self.model.means_)).mean):
            indices[states == state] = rng.choice(chances.size, np.sum(states == state), p=chances)
        return self.model.symbols_[indices, None]

    @property
    def n_parameters(self) -> int:
        return int(np.size(self.model.means_)) - len(self.model.means_)


EMITTERS = {"gaussian": Emitter, "poisson": _Poisson, "categorical": _Categorical}
