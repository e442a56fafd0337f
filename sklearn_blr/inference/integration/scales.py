"""The learnt hyperparameters of a linear model's prior, in the form that integration needs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.problem import feature_prior, scale_layout
from sklearn_blr.inference.settings import Settings
from sklearn_blr.priors import correlations
from sklearn_blr.priors.correlations import Correlation, correlation_roots
from sklearn_blr.priors.hyperpriors import HalfStudent
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.priors.terms import RandomEffects
from sklearn_blr.result import Component, FitResult

_LARGEST_CORRELATION = 1 - 1e-15  # The inverse hyperbolic tangent of 1 is infinite.


class Correlated(NamedTuple):
    """The k scales of one `Group` whose slopes are correlated."""

    effects: RandomEffects
    scales: Array  # (k,), their positions among all scales
    weights: Array  # (outputs * levels, k), the positions of their weights
    angles: slice  # the positions of their angles among all


@dataclass(frozen=True)
class PriorScales:
    """G learnt precisions, and Q angles of correlations between their weights.

    The d weights' prior precisions are ``fixed + values @ patterns``.
    """

    names: list[Any]  # "weights", or the label of each group or term
    values: Array  # (G,), at the mode
    patterns: Array  # (G, d); no weight is in two of them
    fixed: Array  # (d,)
    log_units: Array  # (G,). Added to minus half a value's log, one gives a log sd for the user.
    angles: Array  # (Q,), at the mode
    correlated: tuple[Correlated, ...] = ()
    mean: Array = 0.0  # the prior's
    hyperprior = HalfStudent()

    @classmethod
    def of(cls, result: FitResult, settings: Settings) -> Self:
        scaling, mode = result.scaling, result.mode.prior
        by_output = mode.precisions.size > scaling.design.width
        layout = scale_layout(
            feature_prior(scaling, settings), scaling, settings, by_output=by_output
        )
        prior, n_outputs = layout.prior, result.model.sizes[-1] // layout.prior.n_stacked
        is_learnt = prior.scale.is_learnt & (layout.shared_index >= 0)
        present = np.unique(layout.shared_index[is_learnt])
        names = [*(layout.shared_labels[index] for index in present), *layout.term_labels]
        members = [layout.shared_index == index for index in present]
        members += [layout.term_index == index for index in range(len(layout.term_labels))]
        # With two outputs only one is in the units of y, so the sd stays on the scaled problem.
        is_scaled = settings.standardize and result.model.sizes[-1] == 1
        log_unit = math.log(scaling.target_scale) * is_scaled - math.log(prior.unit) / 2
        log_units = np.append(np.full(present.size, log_unit), np.log(layout.term_stds))
        correlated, n_angles = [], 0
        for effects in layout.correlated:
            size = effects.columns.shape[1]
            weights = effects.columns + prior.size * np.arange(n_outputs)[:, None, None]
            own = slice(n_angles, n_angles := n_angles + size * (size - 1) // 2)
            scales = present.size + layout.term_index[effects.columns[0]]
            correlated.append(Correlated(effects, scales, weights.reshape(-1, size), own))
        patterns = prior.shrunk * np.reshape(members, (-1, prior.size))
        return cls(
            names,
            mode.precisions[patterns.argmax(axis=1)] / patterns.max(axis=1),
            np.tile(patterns, n_outputs),
            np.tile(np.where(patterns.any(axis=0), 0.0, mode.precisions), n_outputs),
            log_units,
            angles_of(result.mode),
            tuple(correlated),
            0.0 if mode.mean is None else mode.mean,
        )

    def with_scale_for(self, is_given: Array) -> Self:
        """Return the scales with a last one, of the value 1 and no name, for some fixed weights."""
        return replace(
            self,
            names=[*self.names, None],
            values=np.append(self.values, 1.0),
            patterns=np.vstack([self.patterns, self.fixed * is_given]),
            fixed=self.fixed * ~is_given,
            log_units=np.append(self.log_units, 0.0),
        )

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def counts(self) -> Array:
        """The number of weights under each scale."""
        return np.count_nonzero(self.patterns, axis=1)

    @cached_property
    def is_correlated(self) -> Array:
        """Whether each scale's weights are correlated with another's."""
        return np.isin(np.arange(len(self)), [g for each in self.correlated for g in each.scales])

    def precisions(self, values: Array) -> Array:
        """Return the weights' prior precisions, (..., d), for `values` of shape (..., G)."""
        return self.fixed + values @ self.patterns

    def describes(self, precisions: Array) -> bool:
        """Return whether the scales at their `values` give these `precisions`."""
        own = self.precisions(self.values)[: precisions.size]
        return bool(self.values.all()) and np.allclose(own, precisions, rtol=1e-6, atol=0)

    def component(self, mode: Component, q: Any, variances: Array, angles: Array) -> Component:
        """Return a component like the `mode` with this q, and the scales at ``1 / variances``."""
        component = mode.varied(q, self.precisions(1 / variances))
        pairs = zip(mode.prior.correlations, self.correlated, strict=True)
        moved = tuple(old.at(angles[each.angles]) for old, each in pairs)
        return replace(component, prior=replace(component.prior, correlations=moved))

    # The correlations, at M points with `angles` (M, Q).

    def inverses(self, angles: Array) -> Iterator[tuple[Correlated, Array]]:
        """Yield each correlated group, with the inverses (M, k, k) of its correlation matrices."""
        for each in self.correlated:
            whitening = np.linalg.inv(correlation_roots(angles[:, each.angles]))
            yield each, whitening.mT @ whitening

    def angle_loss(self, angles: Array) -> Array:
        """Return minus the log of the hyperprior, and of the prior's normaliser, at each point."""
        total = np.zeros(len(angles))
        for each in self.correlated:
            own = angles[:, each.angles]
            total += correlations.hyperprior_loss(own)
            total += len(each.weights) * correlations.log_det_at(own) / 2
        return total

    def gradient(self, values: Array, angles: Array, weights: Array) -> Array:
        """Return the gradient (M, d) of minus the log prior at `weights`, for `values` (M, G)."""
        precisions = self.precisions(values)
        gradient = precisions * (weights - self.mean)
        for each, inverse in self.inverses(angles):
            roots = np.sqrt(precisions[:, each.weights])
            gradient[:, each.weights] = roots * ((roots * weights[:, each.weights]) @ inverse)
        return gradient

    def precision_matrix(self, values: Array, angles: Array) -> Array:
        """Return the dense precision (d, d) at one point."""
        precisions = self.precisions(values)
        own = [Correlation.none(c.weights).at(angles[c.angles]) for c in self.correlated]
        coupling = correlations.coupling(own, precisions).toarray() if own else 0.0
        return np.diag(precisions) + coupling

    # What users are told.

    def marginal(self, index: int, log_values: Array, weights: Array) -> Marginal:
        """Return the posterior of one scale's sd, from weighted logs of its precision."""
        logs = self.log_units[index] - log_values / 2
        return Marginal.of_points(self.names[index], logs, weights)

    def marginals(self, log_values: Array, angles: Array, weights: Array) -> list[Marginal]:
        """Return all posteriors, from `log_values` (M, B, G) with `weights` (M, B).

        A correlated intercept is reported at the zero of the slopes' columns, and not their centre.
        """
        found = [[self.marginal(g, log_values[..., g], weights)] for g in range(len(self))]
        for each in self.correlated:
            effects, size = each.effects, each.scales.size
            stds = np.exp(self.log_units[each.scales] - log_values[..., each.scales] / 2)
            roots = stds[..., None] * correlation_roots(angles[:, None, each.angles])
            roots[..., 0, :] -= effects.centers @ roots[..., 1:, :]
            stds = np.linalg.norm(roots, axis=-1)
            found[each.scales[0]] = [
                Marginal.of_points(effects.label, np.log(stds[..., 0]), weights)
            ]
            for a, b in combinations(range(size), 2):
                cosines = (
                    np.vecdot(roots[..., a, :], roots[..., b, :]) / stds[..., a] / stds[..., b]
                )
                name = f"{effects.label}: corr({effects.names[a]}, {effects.names[b]})"
                logs = np.arctanh(np.clip(cosines, -_LARGEST_CORRELATION, _LARGEST_CORRELATION))
                marginal = replace(Marginal.of_points(name, logs, weights), is_correlation=True)
                found[each.scales[-1]].append(marginal)
        return [marginal for own in found for marginal in own]


def angles_of(component: Component) -> Array:
    return np.concatenate([np.zeros(0), *(each.angles for each in component.prior.correlations)])
