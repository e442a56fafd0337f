"""An estimator's parameters, after they have been validated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import Dense, Diagonal, Structure
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.priors.features import Groups
from sklearn_blr.priors.terms import TermPriors
from sklearn_blr.solvers.table import SolverSpec


@dataclass(frozen=True)
class Settings:
    """The validated parameters of `BLRRegressor` or `BLRClassifier`.

    `None` stands for "auto", or for a value that is learnt. `plan` decides the solver and the
    covariance type. Each driver has its own automatic rate, tolerance and number of iterations.
    """

    hidden_layer_sizes: tuple[int, ...]
    activation: str
    solver: SolverSpec
    solver_is_auto: bool
    covariance_is_auto: bool
    solver_parameters: Any  # the solver's public object
    likelihood: ObservationModel  # with the hyperparameters that the user fixed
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
    n_classes: int = 0  # 0 for regression
    class_weights: Array | None = None  # (classes,); the rows' weights already include them
    class_order: tuple[Any, ...] | None = None  # the labels of ordered classes, if they are given
    class_ranks: tuple[int, ...] | None = None  # of ordered classes, from the lowest
    is_stream: bool = False  # whether the rows come from `partial_fit`
    may_have_past: bool = False  # whether a stream's discarded rows may be part of the fit
    is_partitioned: bool = False  # whether the rows are a Dask collection
    calibration_is_auto: bool = False
    is_large: bool = False  # whether `inference.large` fits the model
    eliminated: Array | None = None  # the columns (levels, k) of a factor that it eliminates
    terms: TermPriors | None = None  # if the columns come from terms, or from categories

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def has_given_prior(self) -> bool:
        """Whether the user fixed `prior_precision`."""
        return self.prior_precision is not None or self.named_precisions is not None

    @property
    def calibrates(self) -> bool:
        """Whether left-out rows may sharpen the predictions, which a user's own choices forbid."""
        is_default = self.solver_is_auto and not self.has_given_prior and self.temperature == 1
        return self.calibration_is_auto and is_default

    @property
    def has_hierarchy(self) -> bool:
        """Whether the prior is ARD, the horseshoe, or has groups or terms with learnt scales."""
        has_groups = self.groups is not None and bool(self.groups.labels)
        has_terms = self.terms is not None and bool(self.terms.labels)
        return (
            self.prior != "gaussian" or has_terms or (has_groups and self.prior_precision is None)
        )

    @property
    def has_correlations(self) -> bool:
        """Whether the prior has correlated random slopes."""
        return self.terms is not None and bool(self.terms.correlated)

    @property
    def group_index(self) -> Array | None:
        """For each feature, a number that is the same for those that share a scale, or else -1."""
        groups, terms = self.groups, self.terms
        if terms is None:
            return None if groups is None else groups.index
        shared = np.where(terms.is_shared, 0 if groups is None else groups.index, -1)
        return np.where(terms.index >= 0, terms.index + shared.max() + 1, shared)

    @property
    def n_outputs(self) -> int:
        """The number of the model's outputs. Under softmax the classes count one each."""
        return self.n_classes if self.traits.is_softmax(self.n_classes) else self.traits.n_outputs

    def minibatch_for(self, n_rows: int) -> int | None:
        """Return the batch size that the user asked for, or None if it does not apply.

        A batch size does not apply to a stream, or if it is at least the number of rows.
        """
        is_wanted = self.batch_size and self.batch_size < n_rows and not self.is_stream
        return self.batch_size if is_wanted else None

    def structure(self, n_outputs: int) -> Structure:
        """Return the structure that `covariance_type` names, once that is decided."""
        if self.covariance_type == "diag":
            return Diagonal()
        return Dense(n_outputs if self.covariance_type == "block" else 1)

    def likelihood_for(self, scaling: Scaling, total_weight: float) -> ObservationModel:
        """Return the likelihood, configured for a fit of rows with this scaling and weight."""
        n_points = getattr(self.solver_parameters, "n_points", "auto")
        context = FitContext(
            scaling,
            total_weight,
            self.n_classes,
            joint=self.covariance_type == "full",
            n_points=None if n_points == "auto" else int(n_points),
            temperature=self.temperature,
            from_gram=bool(self.hidden_layer_sizes) or self.has_hierarchy or self.is_large,
            is_large=self.is_large,
            class_ranks=self.class_ranks,
            has_groups=self.groups is not None,
        )
        return self.likelihood.configured(context)
