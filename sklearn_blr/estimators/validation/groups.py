"""Read a prior's `groups` parameter, which says which features share a precision."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.estimators.validation.reserved import feature_names
from sklearn_blr.inference.settings import Settings
from sklearn_blr.priors.features import Groups


def group_labels(estimator: Any) -> list[Any] | None:
    """Return the group label of each feature, or None if the prior has no groups.

    The label None marks a feature that is not shrunk.
    """
    groups = getattr(estimator.prior, "groups", None)
    if groups is None:
        return None
    if callable(groups):
        if not hasattr(estimator, "feature_names_in_"):
            raise ValueError(
                "prior__groups is a function of feature names, but X has none. Give one label for "
                "each feature, or in a Pipeline call set_output(transform='pandas')."
            )
        groups = list(map(groups, feature_names(estimator, estimator.feature_names_in_)))
    is_list = hasattr(groups, "__len__") and not isinstance(groups, str | Mapping | set)
    if not (is_list and all(isinstance(label, Hashable) for label in groups)):
        raise ValueError(
            "prior__groups must be None, a list with one label for each feature, or a function "
            f"from a feature's name to its label; got {groups!r:.60}."
        )
    if len(groups) != (
        n_features := len(feature_names(estimator, range(estimator.n_features_in_)))
    ):
        raise ValueError(
            f"prior__groups holds {len(groups)} labels, but X has {n_features} features. Give one "
            "for each, and none for exposure_col."
        )
    # pandas stores None as NaN, so NaN also marks a feature without a group.
    plain = (label.item() if isinstance(label, np.generic) else label for label in groups)
    return [None if isinstance(label, float) and label != label else label for label in plain]


def read_groups(estimator: Any) -> Groups | None:
    """Return the distinct labels and each feature's index into them, with -1 for no group."""
    if (labels := group_labels(estimator)) is None:
        return None
    distinct = [label for label in dict.fromkeys(labels) if label is not None]
    positions = {label: index for index, label in enumerate(distinct)}
    return Groups(distinct, np.array([positions.get(label, -1) for label in labels]))


def with_groups(settings: Settings, groups: Groups | None) -> Settings:
    """Return the settings with the `groups`.

    For a linear model, a `prior_precision` that is given by label becomes one for each feature.
    """
    named = settings.named_precisions
    if named is None or settings.hidden_layer_sizes:
        return settings if groups is None else replace(settings, groups=groups)
    labels = [] if groups is None else groups.labels
    if groups is None or named.keys() != set(labels) or any(v.ndim for v in named.values()):
        raise ValueError(
            "For a linear model, a dict for prior_precision must hold one number for each label "
            f"in prior__groups, which are {labels!r:.200}. Otherwise give a number or an array."
        )
    # The index of an unshrunk feature is -1. Its value is ignored, but 0 would mean a flat prior.
    by_group = np.array([*(named[label] for label in labels), 1.0])
    return replace(settings, groups=groups, prior_precision=by_group[groups.index])
