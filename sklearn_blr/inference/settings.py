"""An estimator's parameters after checking, and what "auto" means for a given problem."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.solvers.full_batch import SolverOptions
from sklearn_blr.solvers.table import SolverSpec

MAX_FULL_WEIGHTS = 5000
MAX_BLOCK_ENTRIES = 2**25
_AUTO_FULL_WEIGHTS = 2048
_AUTO_FULL_CLASSES = 64  # Each row factorises a classes x classes matrix.
_AUTO_BLOCK_ENTRIES = 2**22
_NARROWED_WEIGHTS = 256  # Up to here nothing is slow, and a model need not keep its rows.

# With more multiplications in a pass than this, a fit is *large*: it is worth a fast start and a
# tolerance that is only as tight as the posterior needs.
LARGE_WORK = 1e7
_LARGE_TOLERANCE = 0.01
_PARTITIONED_TOLERANCE = 0.003  # Such a fit counts as large, and must agree with a small one.
_MINIBATCH_TOLERANCE = 0.03
_PLAIN_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Groups:
    """Feature j has the label ``labels[index[j]]``, or is not shrunk if its index is -1."""

    labels: list[Any]
    index: Array

    def by_label(self, values: Array) -> dict[Any, Array]:
        """From one value for each feature, which is the same within a group."""
        groups, firsts = np.unique(self.index, return_index=True)
        pairs = zip(groups, firsts, strict=True)
        return {
            self.labels[group]: np.asarray(values[first]) for group, first in pairs if group >= 0
        }


@dataclass(frozen=True)
class Settings:
    """`None` stands for "auto", or for a value that is learnt."""

    hidden_layer_sizes: tuple[int, ...]
    activation: str
    solver: SolverSpec
    solver_is_auto: bool
    options: Any  # the solver's object, with checked parameters
    likelihood: ObservationModel  # with the values that are given
    likelihood_class: str  # the name of the public class, for messages
    prior: str
    groups: Groups | None
    prior_precision: Array | None
    covariance_type: str | None
    learning_rate: float | None
    temperature: float
    batch_size: int | None
    max_iter: int | None
    tol: float | None
    fit_intercept: bool
    standardize: bool
    rng: np.random.Generator
    verbose: bool
    half_life: float | None
    # A network's `prior_precision`, if it is a dict like `prior_precision_`.
    named_precisions: dict[Any, Array] | None = None
    n_classes: int = 0  # none for regression
    class_weights: Array | None = None  # of each class. The rows' weights include them.
    is_stream: bool = False  # More rows are to come.
    is_partitioned: bool = False  # The rows are Dask's, and are never in one place.

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def has_given_prior(self) -> bool:
        return self.prior_precision is not None or self.named_precisions is not None

    @property
    def has_hierarchy(self) -> bool:
        """Whether the prior has more to learn than one precision."""
        has_groups = self.groups is not None and bool(self.groups.labels)
        return self.prior != "gaussian" or (has_groups and self.prior_precision is None)

    @property
    def n_outputs(self) -> int:
        return self.n_classes if self.n_classes > 2 else self.traits.n_outputs

    def narrows(self, n_rows: int, n_features: int) -> bool:
        """Whether a full covariance is to be kept in the span of the rows."""
        width = n_features + self.fit_intercept
        is_wide = width > max(min(2 * n_rows, _AUTO_FULL_WEIGHTS), n_rows, _NARROWED_WEIGHTS)
        is_single = self.n_outputs == 1 and self.covariance_type != "diag"
        return is_wide and is_single and not (self.is_stream or self.is_partitioned)

    def covariance_for(self, n_rows: int, n_features: int) -> str:
        """The richest affordable type, or the one asked for if it is within its limit."""
        width, n_blocks = n_features + self.fit_intercept, self.n_outputs
        if self.narrows(n_rows, n_features):
            width = n_rows
        n_weights, n_entries = n_blocks * width, n_blocks * width**2
        if self.covariance_type is None:
            if n_weights <= _AUTO_FULL_WEIGHTS and n_blocks <= _AUTO_FULL_CLASSES:
                return "full"
            return "block" if n_blocks > 1 and n_entries <= _AUTO_BLOCK_ENTRIES else "diag"
        single_block = self.covariance_type == "block" and n_blocks == 1
        if (self.covariance_type == "full" or single_block) and n_weights > MAX_FULL_WEIGHTS:
            raise ValueError(
                f"covariance_type={self.covariance_type!r} is limited to {MAX_FULL_WEIGHTS:,} "
                f"weights (in fit with one output, weights or rows), and this model has "
                f"{n_weights:,}. Use covariance_type='diag'."
            )
        if self.covariance_type == "block" and n_entries > MAX_BLOCK_ENTRIES:
            raise ValueError(
                f"covariance_type='block' is limited to {MAX_BLOCK_ENTRIES:,} entries (classes x "
                f"features^2), and this model has {n_entries:,}. Use covariance_type='diag'."
            )
        return self.covariance_type

    def likelihood_for(self, scaling: Scaling, total_weight: float) -> ObservationModel:
        """Return the likelihood, configured for a fit of rows with this scaling and weight."""
        n_points = getattr(self.options, "n_points", "auto")
        context = FitContext(
            scaling,
            total_weight,
            self.n_classes,
            joint=self.covariance_type == "full",
            n_points=None if n_points == "auto" else int(n_points),
            temperature=self.temperature,
            from_gram=bool(self.hidden_layer_sizes) or self.has_hierarchy,
            has_groups=self.groups is not None,
        )
        return self.likelihood.configured(context)

    @property
    def ordinary_tolerance(self) -> float:
        """Newton's method converges quadratically, so more digits cost it little."""
        return 1e-6 if self.solver.at_mean else 1e-4

    def minibatch_for(self, n_rows: int) -> int | None:
        """A stream's batches are its own, for a solver that can take them whole."""
        is_wanted = self.batch_size and self.batch_size < n_rows and not self.is_stream
        return self.batch_size if is_wanted else None

    def plan(self, n_rows: int, tolerance: float, *, large: bool = False) -> SolverOptions:
        """`tolerance` is what tol="auto" means for a small full-batch fit at the automatic rate."""
        rate, automatic = self.learning_rate or 1.0, self.learning_rate is None
        batch_size = self.minibatch_for(n_rows)
        if batch_size:
            tolerance = _MINIBATCH_TOLERANCE if self.tol is None else self.tol
            return SolverOptions(rate, self.max_iter or 200, tolerance, batch_size=batch_size)
        accelerate = automatic and not self.solver.at_mean
        if self.tol is not None:
            tolerance = self.tol
        elif large and not self.solver.at_mean:
            loose = _PARTITIONED_TOLERANCE if self.is_partitioned else _LARGE_TOLERANCE
            tolerance = loose if automatic else _PLAIN_TOLERANCE
        return SolverOptions(
            rate,
            self.max_iter or math.ceil(500 / min(max(rate, 0.005), 1.0)),
            tolerance,
            accelerate=accelerate,
            anticipate=accelerate and large and self.tol is None,
        )
