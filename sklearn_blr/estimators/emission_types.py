"""The values of a hidden Markov model's `likelihood`, with the input and attributes of each.

The estimator looks its type up in `EMISSION_TYPES`, and never compares the name. The mathematics is
in `sklearn_blr.latent`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
from sklearn.utils.validation import validate_data

from sklearn_blr.backend import Array, as_float, checks, device_of, namespace, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.estimators.components import Options, read_covariances
from sklearn_blr.estimators.validation.inputs import refuse_tiny_columns
from sklearn_blr.latent.counts import (
    SYMBOL_PRIOR,
    PoissonRates,
    SymbolProbabilities,
    default_rate_prior,
)
from sklearn_blr.latent.covariances import CovarianceType
from sklearn_blr.latent.emissions import Emissions
from sklearn_blr.latent.gaussians import GaussianComponents, default_prior
from sklearn_blr.latent.markov import MarkovPosterior
from sklearn_blr.latent.markov_start import categorical_start, gaussian_starts, poisson_start
from sklearn_blr.latent.spacing import Spacing, VarianceGuard

Start: TypeAlias = Callable[[], MarkovPosterior]  # Each call draws a new first q.

# The most distinct symbols. Counting them costs rows x symbols, and a column with more is likely to
# hold real numbers.
MAX_SYMBOLS = 10_000
_MISSING_SYMBOL = (
    "The symbols in X must be all finite numbers or all text, and none may be missing (NaN or "
    "masked). Give missing values a symbol of their own."
)


@dataclass(frozen=True)
class TrainingData:
    """The rows of a fit, with what the starts and the default priors need to know about them."""

    rows: Rows
    columns: ColumnStatistics
    spacing: Spacing
    guard: VarianceGuard


@dataclass(frozen=True)
class EmissionType(ABC):
    """Connects one family of emissions to the input and the fitted attributes of a `model`."""

    model: Any
    covariance_type: CovarianceType
    has_covariances: ClassVar[bool] = False
    positive_only: ClassVar[bool] = False  # the scikit-learn tag, which allows zeros

    def read(self, X: Any, read_numbers: Callable[..., Array], *, reset: bool) -> Array:
        """Validate X and return it as numbers. `read_numbers` is the estimator's usual check."""
        return read_numbers(X, reset=reset)

    @abstractmethod
    def prior(self, data: TrainingData) -> Any:
        """Return the prior of the emissions, for variational Bayes."""

    @abstractmethod
    def starts(self, data: TrainingData, options: Options) -> list[Start]:
        """Return a function for each kind of start that is tried."""

    def set_attributes(self, emissions: Any) -> None:
        """Set the model's attributes that describe the emissions."""
        self.model.means_ = emissions.mean

    @abstractmethod
    def from_attributes(self, n_states: int, guard: VarianceGuard | None = None) -> Emissions:
        """Validate the attributes, which the user may have set, and return their emissions.

        A warm start gives the `guard` for its later steps.
        """

    @abstractmethod
    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Draw a row from each of the listed `states`."""

    @property
    @abstractmethod
    def n_parameters(self) -> int:
        """Return the number of free parameters in the emissions."""

    def _checked_means(self, n_states: int) -> Array:
        return checks.numbers("means_", self.model.means_, (n_states, self.model.n_features_in_))


class _Gaussian(EmissionType):
    """Each state emits a multivariate Gaussian."""

    has_covariances = True

    def prior(self, data: TrainingData) -> Any:
        return default_prior(data.rows, data.spacing)

    def starts(self, data: TrainingData, options: Options) -> list[Start]:
        refuse_tiny_columns(self.model, data.columns)
        n_states, seed = options.n_components, options.seed
        return gaussian_starts(
            data.rows, data.spacing, n_states, seed, self.covariance_type, data.guard
        )

    def set_attributes(self, emissions: GaussianComponents) -> None:
        self.model.means_ = emissions.means.copy()
        self.model.covariances_ = self.covariance_type.to_public(emissions.covariances.entries)

    def from_attributes(
        self, n_states: int, guard: VarianceGuard | None = None
    ) -> GaussianComponents:
        means = self._checked_means(n_states)
        n_features = means.shape[1]
        covariances = read_covariances(
            "covariances_", self.model.covariances_, self.covariance_type, n_states, n_features
        )
        floor, least_variances = guard or VarianceGuard.fixed(0.0, n_features)
        components = GaussianComponents.from_parameters(
            means, covariances, self.covariance_type, floor
        )
        return replace(components, least_variances=least_variances)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return self.from_attributes(len(self.model.means_)).sample(states, rng)

    @property
    def n_parameters(self) -> int:
        n_states, n_features = np.shape(self.model.means_)
        return n_states * n_features + self.covariance_type.n_parameters(n_states, n_features)


class _Poisson(EmissionType):
    """Each state emits independent Poisson counts, one for each column."""

    positive_only = True

    def read(self, X: Any, read_numbers: Callable[..., Array], *, reset: bool) -> Array:
        X = read_numbers(X, reset=reset)
        with device_of(X).active():
            least = float(namespace(X).min(as_float(X)))
        if least < 0:
            raise ValueError(
                "Negative values in data: likelihood='poisson' needs counts in X. For other "
                "numbers use likelihood='gaussian'."
            )
        return X

    def prior(self, data: TrainingData) -> Any:
        return default_rate_prior(data.columns.mean, data.rows.n_rows)

    def starts(self, data: TrainingData, options: Options) -> list[Start]:
        refuse_tiny_columns(self.model, data.columns)
        n_states, seed = options.n_components, options.seed
        return [partial(poisson_start, data.rows, data.spacing, n_states, seed, data.columns.mean)]

    def from_attributes(self, n_states: int, guard: VarianceGuard | None = None) -> PoissonRates:
        rates = self._checked_means(n_states)
        if rates.min() < 0:
            raise ValueError("means_ holds Poisson rates, which cannot be negative.")
        return PoissonRates.from_rates(rates)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(np.asarray(self.model.means_)[states])

    @property
    def n_parameters(self) -> int:
        return int(np.size(self.model.means_))


class _Categorical(EmissionType):
    """Each state emits one of the model's `symbols_`."""

    def read(self, X: Any, read_numbers: Callable[..., Array], *, reset: bool) -> Array:
        """Return each row's index in `symbols_`, as one column. `reset` also sets `symbols_`."""
        symbols, indices = self._distinct_symbols(X, reset=reset)
        if reset:
            if symbols.size > MAX_SYMBOLS:
                raise ValueError(
                    f"likelihood='categorical' is limited to {MAX_SYMBOLS:,} symbols, and X has "
                    f"{symbols.size:,}. Merge the rare ones, or for real numbers use 'gaussian'."
                )
            self.model.symbols_ = symbols
        known = {symbol: index for index, symbol in enumerate(self.model.symbols_.tolist())}
        if unseen := [symbol for symbol in symbols.tolist() if symbol not in known]:
            raise ValueError(
                f"X holds the symbol {unseen[0]!r}, which fit did not see. Replace it with one of "
                "symbols_."
            )
        known_indices = np.array([known[symbol] for symbol in symbols.tolist()])
        with (device := device_of(X)).active():
            return device.move(known_indices[indices, None])

    def _distinct_symbols(self, X: Any, *, reset: bool) -> tuple[Array, Array]:
        """Validate X, and return its sorted distinct symbols and each row's index among them."""
        is_list = isinstance(X, list | tuple)
        if np.ma.is_masked(X) or (is_list and any(map(np.ma.is_masked, X))):
            raise ValueError(_MISSING_SYMBOL)
        if is_list:  # scikit-learn would turn a NaN among text into the symbol "nan".
            X = checks.as_numpy("X", X)
        X = validate_data(self.model, to_host(X), reset=reset, dtype=None, ensure_all_finite=False)
        if X.shape[1] != 1:
            raise ValueError(
                f"likelihood='categorical' needs one column of symbols, and X has "
                f"{X.shape[1]}. Join them into one, for example as text."
            )
        try:
            symbols, indices = np.unique(X[:, 0], return_inverse=True)
            if any(s is None or s != s or s in (math.inf, -math.inf) for s in symbols.tolist()):
                raise ValueError(_MISSING_SYMBOL)
        except TypeError as error:  # Sorting mixed types raises this, and so does comparing pd.NA.
            raise ValueError(_MISSING_SYMBOL) from error
        return symbols, indices

    def prior(self, data: TrainingData) -> Any:
        return SYMBOL_PRIOR

    def starts(self, data: TrainingData, options: Options) -> list[Start]:
        n_symbols = self.model.symbols_.size
        return [
            partial(categorical_start, data.rows, n_symbols, options.n_components, options.seed)
        ]

    def from_attributes(
        self, n_states: int, guard: VarianceGuard | None = None
    ) -> SymbolProbabilities:
        shape = (n_states, self.model.symbols_.size)
        return SymbolProbabilities(checks.probabilities("means_", self.model.means_, shape))

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        indices = self.from_attributes(len(self.model.means_)).sample(states, rng)
        return self.model.symbols_[indices, None]

    @property
    def n_parameters(self) -> int:
        return int(np.size(self.model.means_)) - len(self.model.means_)


EMISSION_TYPES: dict[str, type[EmissionType]] = {
    "gaussian": _Gaussian,
    "poisson": _Poisson,
    "categorical": _Categorical,
}
