"""Which of a linear model's weights share each learnt scale of the prior."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.priors.features import SHARED_NAME, FeaturePrior, Groups, term_stds
from sklearn_blr.priors.terms import RandomEffects, TermPriors


@dataclass(frozen=True)
class ScaleLayout:
    """Index arrays have an entry for each of the `prior`'s, which is -1 where none applies."""

    prior: FeaturePrior
    shared_labels: list[Any]  # "weights", or the labels of the estimator's groups
    shared_index: Array
    term_labels: list[str]
    term_index: Array
    term_stds: Array  # of each term's weights in the user's units, when its scale is 1
    correlated: tuple[RandomEffects, ...]

    @classmethod
    def of(
        cls, prior: FeaturePrior, scaling: Scaling, groups: Groups | None, terms: TermPriors | None
    ) -> Self:
        """Return the layout in which all outputs share each scale."""
        n_features = scaling.columns.mean.size
        shared_index, term_index = np.full((2, prior.width), -1)
        if groups is not None:
            shared_index[:n_features] = groups.index
        else:
            shared_index[:n_features] = np.where(terms.is_shared, 0, -1) if terms else 0
        labels = [SHARED_NAME] if groups is None else groups.labels
        if terms is None:
            return cls(prior, labels, shared_index, [], term_index, np.zeros(0), ())
        term_index[:n_features] = terms.index
        stds = term_stds(terms, scaling)
        return cls(prior, labels, shared_index, terms.labels, term_index, stds, terms.correlated)

    def by_output(self, names: tuple[str, ...], target_scale: float) -> Self:
        """Return the layout in which each of the outputs with these `names` has its own scales.

        The first output keeps the labels. Only it can be in the units of y.
        """
        outputs = range(len(names))

        def label(shared: Any, output: int) -> Any:
            return f"{shared} ({names[output]})" if output else shared

        def stacked(index: Array, labels: list[Any]) -> tuple[list[Any], Array]:
            indices = [np.where(index < 0, -1, index + k * len(labels)) for k in outputs]
            return [label(each, k) for k in outputs for each in labels], np.concatenate(indices)

        return type(self)(
            self.prior.stacked(len(names)),
            *stacked(self.shared_index, self.shared_labels),
            *stacked(self.term_index, self.term_labels),
            np.concatenate([self.term_stds / (target_scale if k else 1.0) for k in outputs]),
            tuple(
                replace(
                    each, label=label(each.label, k), columns=each.columns + k * self.prior.width
                )
                for k in outputs
                for each in self.correlated
            ),
        )
