"""How a regressor's y is kept in Gaussian cells, and is read back from them.

The cells hold a transform of y, so that every Gaussian value maps back to a valid y. What no
Gaussian can describe goes into a cell's label: an extra zero, an open bound, or roughly the size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import expit, logit

from sklearn_blr.backend import Array
from sklearn_blr.data.target import has_sizes, values_and_sizes
from sklearn_blr.likelihoods.traits import Traits

# The transform and its inverse, by y's support. Successes count as shares of their trials.
_ARCSINE = (lambda y: np.arcsin(np.sqrt(y)), lambda value: np.sin(value) ** 2)
_TRANSFORMS: dict[str, Any] = {
    "real": (np.asarray, np.asarray),
    "counts": (np.sqrt, np.square),
    "positive": (np.log, np.exp),
    "amounts": (np.cbrt, lambda value: np.abs(value) ** 3),
    "shares": (logit, lambda value: expit(np.clip(value, -700.0, 36.0))),
    "proportions": _ARCSINE,
}
# A label is its kind, plus `_N_KINDS` times the number of the bin of its size.
_ORDINARY, _ZERO, _ABOVE, _BELOW = range(_N_KINDS := 4)
# Bin 0 means that the rows have no sizes. The others are this far apart in the log of the size,
# around a size of 1 in the middle.
_BIN_WIDTH, _MIDDLE_BIN = np.log(2) / 2, 128
N_LABELS = _N_KINDS * 2 * _MIDDLE_BIN


def _transform(traits: Traits) -> Any:
    return _ARCSINE if traits.sizes == "trials" else _TRANSFORMS[traits.support]


def cell_values(y: Array, traits: Traits) -> Array:
    values, sizes = values_and_sizes(y)
    return _transform(traits)[0](values / sizes if traits.sizes == "trials" else values)


def cell_labels(y: Array, traits: Traits) -> Array:
    if traits.is_for_classes:
        return y.astype(int)
    values, sizes = values_and_sizes(y)
    labels = np.where((values == 0) & traits.has_extra_zeros, _ZERO, _ORDINARY)
    if traits.has_bounds:
        labels = np.select([np.isinf(y[:, 2]), np.isinf(y[:, 1])], [_ABOVE, _BELOW], labels)
    if not has_sizes(y):
        return labels
    bins = np.clip(np.round(np.log(sizes) / _BIN_WIDTH) + _MIDDLE_BIN, 1, 2 * _MIDDLE_BIN - 1)
    return labels + _N_KINDS * bins.astype(int)


def are_one_sided(labels: Array) -> bool:
    """Return whether all rows with these labels are censored on the same side."""
    return any(np.all(labels % _N_KINDS == kind) for kind in (_ABOVE, _BELOW))


def are_extra_zeros(labels: Array) -> bool:
    return bool(np.all(labels % _N_KINDS == _ZERO))


def target_of_cells(values: Array, labels: Array, traits: Traits) -> Array:
    """Return y in the form of the fit, from Gaussian `values` of cells with these `labels`."""
    y = np.where(labels % _N_KINDS == _ZERO, 0.0, _transform(traits)[1](values))
    return with_labels(y, labels, traits)


def with_labels(values: Array, labels: Array, traits: Traits, *, is_seen: bool = False) -> Array:
    """Return y with the sizes or bounds that the `labels` stand for. `is_seen` censors no value."""
    bins, kinds = np.divmod(labels, _N_KINDS)
    if traits.has_bounds:
        low = np.where((kinds == _BELOW) & (not is_seen), -np.inf, values)
        high = np.where((kinds == _ABOVE) & (not is_seen), np.inf, values)
        return np.stack([values, low, high], axis=1)
    if not bins.any():
        return values
    sizes = np.exp(_BIN_WIDTH * (bins - _MIDDLE_BIN))
    return np.stack([values * sizes if traits.sizes == "trials" else values, sizes], axis=1)
