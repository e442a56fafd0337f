"""The prior of a linear model, feature by feature, from the user's parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.priors.gaussian import GaussianPrior, PriorTerm
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.hyperpriors import HalfStudent

# The precision of an intercept or an unshrunk weight that acts on a logit or a log, for a scaled
# column. An sd of 10 hardly changes a finite estimate. It keeps the estimate finite where the rows
# would not, as for a category with no events.
WEAK_PRECISION = 0.01
# The name of the scale that a linear model's shrunk weights share. It is a saved key.
SHARED_SCALE = "layer_1"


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
    """

    fixed: Array
    shrunk: Array
    scale: Precision
    unit: float  # the factor that turns a learnt scale into the units of `prior_precision`
    flat_normalizer: float  # minus the log density of one output's flat weights
    mean: Array | None = None  # of the weights of all outputs, if it is not zero

    @classmethod
    def of(
        cls,
        scaling: Scaling,
        given: Array | None,
        groups: Groups | None,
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
        # The factors that convert each scaled weight to the units that the prior is stated in.
        units = np.append(target_scale / scaling.columns.scale, target_scale)
        units = (np.ones_like(units) if standardize else units)[: scaling.design.width]
        # The hyperprior refers to a feature of typical scale, whatever the units.
        unit = math.exp(-2 * np.mean(np.log(units[:n_features]))) / scaling.target_mean_square
        fixed, shrunk = np.zeros_like(units), np.zeros_like(units)
        shrunk[:n_features] = units[:n_features] ** 2 * (unit if given is None else given)
        is_flat = not shrunk.any()
        if groups is not None:
            shrunk[:n_features] *= groups.index >= 0
        if scaling.intercept and not (is_flat or flat_intercept):
            fixed[-1] = WEAK_PRECISION
        if not (is_flat or flat_unshrunk):
            fixed[:n_features] = WEAK_PRECISION * (shrunk[:n_features] == 0)
        hyperprior = HalfStudent() if given is None and shrunk.any() else None
        flat_normalizer = -float(np.sum(np.log(units[fixed + shrunk == 0])))
        return cls(fixed, shrunk, Precision(SHARED_SCALE, 1.0, hyperprior), unit, flat_normalizer)

    @property
    def width(self) -> int:
        """The number of one output's weights."""
        return self.shrunk.size

    def precisions_at(self, scale: float) -> Array:
        """Return one output's precisions at this value of the shared scale."""
        return self.fixed + scale * self.shrunk

    def fixed_at(self, values: Mapping[str, Array]) -> Self:
        """Return the prior with the hyperparameters that `values` names fixed.

        The key `SHARED_SCALE` fixes the scale. The key "prior_precisions" instead replaces `shrunk`
        and fixes the scale at 1. It may be accompanied by "prior_mean".
        """
        if "prior_precisions" in values:
            shrunk, mean = values["prior_precisions"], values.get("prior_mean")
            return replace(self, shrunk=shrunk, mean=mean, scale=self.scale.fixed_at(1.0))
        if SHARED_SCALE in values:
            return replace(self, scale=self.scale.fixed_at(values[SHARED_SCALE]))
        return self

    def over_outputs(self, n_outputs: int) -> GaussianPrior:
        """Return the prior of the weights of all outputs. Its shrunk weights form one term."""
        indices = np.flatnonzero(np.tile(self.shrunk, n_outputs))
        term = PriorTerm(indices, replace(self.scale, count=indices.size), SHARED_SCALE, self.unit)
        base = np.tile(self.fixed + self.shrunk, n_outputs)
        mean = 0.0 if self.mean is None else self.mean
        return GaussianPrior.of(base, [term], n_outputs * self.flat_normalizer, mean)
