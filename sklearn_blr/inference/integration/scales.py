"""The learnt scales of a linear model's prior, in the form that integration needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.problem import feature_prior
from sklearn_blr.inference.settings import Settings
from sklearn_blr.priors.hyperpriors import HalfStudent
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import FitResult

_SHARED_NAME = "weights"


@dataclass(frozen=True)
class PriorScales:
    """G learnt precisions. The d weights' prior precisions are ``fixed + values @ patterns``."""

    names: list[Any]  # "weights", or each group's label
    values: Array  # (G,), at the mode
    patterns: Array  # (G, d); no weight is in two of them
    fixed: Array  # (d,)
    log_unit: float  # Added to minus half a value's log, it gives a log sd in the user's units.
    hyperprior = HalfStudent()

    @classmethod
    def of(cls, result: FitResult, settings: Settings) -> Self:
        prior = feature_prior(result.scaling, settings)
        precisions = result.mode.prior.precisions
        names: list[Any] = []
        patterns = np.zeros((0, prior.width))
        if prior.scale.is_learnt and settings.groups is None:
            names, patterns = [_SHARED_NAME], prior.shrunk[None]
        elif prior.scale.is_learnt and settings.groups is not None:
            index = np.append(settings.groups.index, -1)[: prior.width]
            present = np.unique(index[index >= 0])
            names = [settings.groups.labels[group] for group in present]
            patterns = prior.shrunk * (index == present[:, None])
        firsts = patterns.argmax(axis=1)
        values = precisions[firsts] / patterns.max(axis=1)
        fixed = np.where(patterns.any(axis=0), 0.0, precisions)
        n_outputs = result.model.sizes[-1]
        # With two outputs only one is in the units of y, so the sd stays on the scaled problem.
        is_scaled = settings.standardize and n_outputs == 1
        log_unit = math.log(result.scaling.target_scale) * is_scaled - math.log(prior.unit) / 2
        return cls(names, values, np.tile(patterns, n_outputs), np.tile(fixed, n_outputs), log_unit)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def counts(self) -> Array:
        """The number of weights under each scale."""
        return np.count_nonzero(self.patterns, axis=1)

    def precisions(self, values: Array) -> Array:
        """Return the weights' prior precisions, (..., d), for `values` of shape (..., G)."""
        return self.fixed + values @ self.patterns

    def describes(self, precisions: Array) -> bool:
        """Return whether the scales at their `values` give one output these `precisions`."""
        own = self.precisions(self.values)[: precisions.size]
        return bool(self.values.all()) and np.allclose(own, precisions, rtol=1e-6, atol=0)

    def marginal(self, index: int, log_values: Array, weights: Array) -> Marginal:
        """Return the posterior of one scale's sd, from weighted logs of its precision."""
        return Marginal.of_points(self.names[index], self.log_unit - log_values / 2, weights)
