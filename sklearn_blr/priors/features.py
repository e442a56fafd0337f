"""The prior of a linear model, feature by feature, from the user's parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.priors import correlations
from sklearn_blr.priors.correlations import Correlation
from sklearn_blr.priors.gaussian import GaussianPrior, PriorTerm
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.hyperpriors import HalfStudent
from sklearn_blr.priors.terms import TermPriors

# The precision of an intercept or an unshrunk weight that acts on a logit or a log, for a scaled
# column. An sd of 10 hardly changes a finite estimate. It keeps the estimate finite where the rows
# would not, as for a category with no events.
WEAK_PRECISION = 0.01
# The precision of the weight of an unknown value in a column of two levels. Its sd is half that of
# y, or half a logit, which is as far as either level usually lies from the middle.
_UNKNOWN_PRECISION = 4.0
# The name of the scale that a linear model's shrunk weights share. It is a saved key.
SHARED_SCALE = "layer_1"
SHARED_NAME = "weights"  # the name of that scale for users


@dataclass(frozen=True)
class Groups:
    """Feature j has the label ``labels[index[j]]``, or is not shrunk if its index is -1."""

    labels: list[Any]
    index: Array

    def by_label(self, values: Array) -> dict[Any, Array]:
        """Return each group's value by label, from `values` ``(features,)`` equal within groups."""
        groups, firsts = np.unique(self.index, return_index=True)
        pairs = zip(groups, firsts, strict=True)
        return {
            self.labels[group]: np.asarray(values[first]) for group, first in pairs if group >= 0
        }


@dataclass(frozen=True)
class FeaturePrior:
    """One output's prior precisions, ``fixed + scale * shrunk``, in scaled coordinates.

    Both arrays have an entry for each feature, followed by one for any intercept. No entry is
    positive in both. A weight with zero in both has a flat prior.

    Usually all outputs share it. A `stacked` prior instead has the entries of each output in turn.
    """

    fixed: Array
    shrunk: Array
    scale: Precision
    unit: float  # the factor that turns a learnt scale into the units of `prior_precision`
    flat_normalizer: float  # minus the log density of one output's flat weights
    mean: Array | None = None  # of the weights of all outputs, if it is not zero
    correlations: tuple[Correlation, ...] = ()
    n_stacked: int = 1

    @classmethod
    def of(
        cls,
        scaling: Scaling,
        given: Array | None,
        groups: Groups | None,
        terms: TermPriors | None,
        *,
        standardize: bool,
        flat_intercept: bool,
        flat_unshrunk: bool,
    ) -> Self:
        """Build the prior from the `given` value of `prior_precision`, which is None if learnt.

        `flat_intercept` and `flat_unshrunk` say whether those weights stay finite under a flat
        prior. Otherwise they get `WEAK_PRECISION`, unless the user asked for a flat prior
        throughout.
        """
        n_features, target_scale = scaling.columns.mean.size, scaling.target_scale
        is_shared = np.ones(n_features, dtype=bool) if terms is None else terms.is_shared
        # The factors that convert each scaled weight to the units that the prior is stated in.
        units = np.append(target_scale / scaling.columns.scale, target_scale)
        units = (np.ones_like(units) if standardize else units)[: scaling.design.width]
        # The hyperprior refers to a feature of typical scale, whatever the units.
        log_unit = np.log(units[:n_features][is_shared]).sum() / max(is_shared.sum(), 1)
        unit = math.exp(-2 * log_unit) / scaling.target_mean_square
        fixed, shrunk = np.zeros_like(units), np.zeros_like(units)
        shrunk[:n_features] = units[:n_features] ** 2 * (unit if given is None else given)
        is_flat = not shrunk.any()
        shrunk[:n_features] *= is_shared if groups is None else is_shared & (groups.index >= 0)
        hyperprior = HalfStudent() if given is None and shrunk.any() else None
        if terms is not None:
            _add_terms(terms, scaling, fixed[:n_features], shrunk[:n_features])
        if scaling.intercept and not (is_flat or flat_intercept):
            fixed[-1] = WEAK_PRECISION
        if not (is_flat or flat_unshrunk):
            fixed[:n_features] += WEAK_PRECISION * ((fixed + shrunk)[:n_features] == 0)
        flat_normalizer = -float(np.sum(np.log(units[fixed + shrunk == 0])))
        return cls(fixed, shrunk, Precision(SHARED_SCALE, 1.0, hyperprior), unit, flat_normalizer)

    def with_term_means(self, terms: TermPriors | None, scaling: Scaling, n_outputs: int) -> Self:
        """Return the prior with any means that the user gave, which are the first output's."""
        if terms is None or not terms.mean.any():
            return self
        mean = np.zeros(n_outputs * self.width)
        mean[: terms.mean.size] = terms.mean * scaling.columns.scale / scaling.target_scale
        return replace(self, mean=mean)

    @property
    def width(self) -> int:
        """The number of one output's weights."""
        return self.size // self.n_stacked

    @property
    def size(self) -> int:
        return self.shrunk.size

    def stacked(self, n_outputs: int) -> Self:
        """Return the same prior with entries for each output. It must have no correlations yet."""
        count = n_outputs // self.n_stacked
        return replace(
            self,
            fixed=np.tile(self.fixed, count),
            shrunk=np.tile(self.shrunk, count),
            flat_normalizer=count * self.flat_normalizer,
            n_stacked=n_outputs,
        )

    def matrices_by_output(self) -> list[Array]:
        """Return the `precision_matrix` of each output, or the one that they share."""
        matrix = self.precision_matrix()
        if self.n_stacked == 1:
            return [matrix]
        parts = (slice(start, start + self.width) for start in range(0, self.size, self.width))
        return [matrix[part, part] for part in parts]

    def level_covariances(self, covariance: Any) -> tuple[Array, ...]:
        """Return each correlation's weights' posterior covariance, (outputs, levels, k, k)."""
        found = []
        for each in self.correlations:
            output = int(each.columns[0, 0]) // self.width
            by_output = covariance.of_levels(each.columns % self.width, self.width)
            found.append(by_output[output : output + 1] if self.n_stacked > 1 else by_output)
        return tuple(found)

    def precisions_at(self, scale: float) -> Array:
        """Return the precisions at this value of the shared scale."""
        return self.fixed + scale * self.shrunk

    def precision_matrix(self) -> Array:
        """Return the sparse precision matrix, at a shared scale of 1."""
        precisions = self.precisions_at(1.0)
        diagonal = sparse.diags_array(precisions, format="csr")
        if not self.correlations:
            return diagonal
        return diagonal + correlations.coupling(self.correlations, precisions)

    def fixed_at(self, values: Mapping[str, Array]) -> Self:
        """Return the prior with the hyperparameters that `values` names fixed.

        The key `SHARED_SCALE` fixes the scale. The key "prior_precisions" instead replaces `shrunk`
        and fixes the scale at 1. It may be accompanied by "prior_mean" and "prior_correlations".
        """
        if "prior_precisions" in values:
            return replace(
                self.stacked(values["prior_precisions"].size // self.width),
                shrunk=values["prior_precisions"],
                mean=values.get("prior_mean"),
                correlations=values.get("prior_correlations", ()),
                scale=self.scale.fixed_at(1.0),
            )
        if SHARED_SCALE in values:
            return replace(self, scale=self.scale.fixed_at(values[SHARED_SCALE]))
        return self

    def over_outputs(self, n_outputs: int) -> GaussianPrior:
        """Return the prior of the weights of all outputs. Its shrunk weights form one term."""
        n_outputs //= self.n_stacked
        indices = np.flatnonzero(np.tile(self.shrunk, n_outputs))
        term = PriorTerm(indices, replace(self.scale, count=indices.size), SHARED_SCALE, self.unit)
        base = np.tile(self.fixed + self.shrunk, n_outputs)
        mean = 0.0 if self.mean is None else self.mean
        normalizer = self.flat_normalizer + correlations.normalizer(self.correlations)
        prior = GaussianPrior.of(base, [term], n_outputs * normalizer, mean)
        if not self.correlations:
            return prior
        coupling = correlations.coupling(self.correlations, self.fixed + self.shrunk)
        return replace(prior, coupling=sparse.block_diag([coupling] * n_outputs, format="csr"))


def _add_terms(terms: TermPriors, scaling: Scaling, fixed: Array, shrunk: Array) -> None:
    """Write the precisions of the terms' columns into `fixed` and `shrunk`."""
    scales, is_given, is_learnt = scaling.columns.scale, terms.std > 0, terms.index >= 0
    fixed[is_given] = (scaling.target_scale / (scales * terms.std)[is_given]) ** 2
    fixed[terms.is_unknown] = _UNKNOWN_PRECISION
    stds = term_stds(terms, scaling)[terms.index[is_learnt]]
    shrunk[is_learnt] = (scaling.target_scale / (scales[is_learnt] * stds)) ** 2


def term_stds(terms: TermPriors, scaling: Scaling) -> Array:
    """Return the sd of each learnt term's weights, in the user's units, when its scale is 1."""
    output_scale = scaling.target_scale * math.sqrt(scaling.target_mean_square)
    return output_scale * terms.unit_stds(scaling.columns)
