"""A classifier's labels and class weights."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from sklearn_blr.backend import Array, to_host


def known_labels(y: Array, classes: Array) -> Array:
    """Each row's index into the `classes`."""
    if y.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        found = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
        if (classes[found] == y).all():
            return found
    indices = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return np.array([indices[label] for label in y.tolist()])
    except KeyError as error:
        raise ValueError(
            f"y holds the label {error.args[0]!r}, which is not among the model's classes "
            f"{classes.tolist()}. Give every label as `classes` in the first partial_fit."
        ) from None


def check_labels(y: Array) -> Array:
    """The sorted classes."""
    if y.dtype.kind in "OT":
        numbers = all(isinstance(label, Real | np.bool_) for label in y)
        y = np.array(y.tolist(), dtype=None if numbers else object)
    if y.dtype.kind == "f":
        assert_all_finite(y, input_name="y")
    try:
        classes = np.unique(y)
    except TypeError as error:
        raise ValueError(
            "y has missing labels, or mixes text with numbers. Drop those rows, or give every "
            "label the same type."
        ) from error
    # The classes tell the type of y, and are far fewer. A row each would draw a warning.
    if not y.dtype.hasobject:
        try:
            check_classification_targets(y if 2 * len(classes) > len(y) else np.repeat(classes, 2))
        except ValueError as error:
            raise ValueError(f"{error} For a real target, use BLRRegressor.") from error
    return classes


def stream_classes(classifier: Any, y: Array, classes: Any, *, is_first: bool) -> Array:
    """Those of a stream, from `partial_fit`'s arguments."""
    if isinstance(classifier.class_weight, str):
        raise ValueError(
            f"class_weight={classifier.class_weight!r} needs all of y, which partial_fit never "
            "sees. Give a dict, such as compute_class_weight makes from a sample."
        )
    given = None if classes is None else np.asarray(to_host(classes)).ravel()
    known = check_labels(y if given is None else given) if is_first else classifier.classes_
    if len(known) < 2:
        raise ValueError(
            f"There is only one class, {known.tolist()}. Give every label as `classes` in the "
            "first partial_fit."
        )
    if given is not None and set(given.tolist()) != set(known.tolist()):
        raise ValueError(
            f"classes={given.tolist()} is not the same as on last call to partial_fit, "
            f"{known.tolist()}. Call fit, or start from a clone."
        )
    return known


def class_weights(classifier: Any, totals: Array) -> Array:
    """Of each class, given the total weight of its rows. One without any is not to be balanced."""
    given, classes = classifier.class_weight, classifier.classes_
    weights = compute_class_weight(given, classes=classes, y=classes, sample_weight=totals)
    if not isinstance(given, Mapping):
        return np.where(totals > 0, weights, 0.0)
    if not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError(f"class_weight must be finite and not negative; got {given!r}.")
    return weights


def class_weighted(classifier: Any, indices: Array, weight: Array | None) -> Array | None:
    """The rows' weights times those of their classes."""
    if classifier.class_weight is None:
        return weight
    totals = np.bincount(indices, weight, len(classifier.classes_))
    by_class = class_weights(classifier, totals)[indices]
    return by_class if weight is None else by_class * weight
