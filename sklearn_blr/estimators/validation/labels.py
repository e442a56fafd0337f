"""Check a classifier's labels, and compute its class weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import assert_all_finite
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from sklearn_blr.backend import Array
from sklearn_blr.backend.checks import as_numpy, distinct_labels
from sklearn_blr.inference.plan import MANY_CLASSES, MAX_CLASSES, check_class_count


def known_labels(y: Array, classes: Array) -> Array:
    """Return each label's index in the sorted `classes`. Raise for a label that is not there."""
    if y.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        positions = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
        if (classes[positions] == y).all():
            return positions
    indices = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return np.array([indices[label] for label in y.tolist()])
    except KeyError as error:
        raise ValueError(
            f"y holds the label {error.args[0]!r}, which is not among the model's classes "
            f"{classes.tolist()}. Give every label as `classes` in the first partial_fit."
        ) from None


def check_labels(y: Array) -> Array:
    """Return the sorted classes of y. Raise if labels are missing, of mixed types or continuous."""
    if y.dtype.kind in "OT":
        numbers = all(isinstance(label, Real | np.bool_) for label in y)
        y = np.array(y.tolist(), dtype=None if numbers else object)
    if y.dtype.kind == "f":
        assert_all_finite(y, input_name="y")
    if y.dtype.kind in "mM" and np.isnat(y).any():
        raise ValueError("y has missing labels (NaT). Drop those rows.")
    classes = distinct_labels(y)
    # Checking the classes is quicker than checking y, and gives the same type of target. Each
    # class goes in twice, because scikit-learn warns of a regression target if most values are
    # distinct. Where that warning is due, y itself is checked. With more than MANY_CLASSES
    # classes the warning is needless, because such a y is refused later.
    warns = len(y) < 2 * len(classes) <= 2 * MANY_CLASSES
    if not y.dtype.hasobject:
        try:
            check_classification_targets(y if warns else np.repeat(classes, 2))
        except ValueError as error:
            are_shares = y.dtype.kind == "f" and 0 <= classes[0] <= classes[-1] <= 1
            advice = " with likelihood='binomial', as these look like shares" if are_shares else ""
            raise ValueError(f"{error} For a real target, use BLRRegressor{advice}.") from error
    return classes


def stream_classes(classifier: Any, y: Array, classes: Any, *, is_first: bool) -> Array:
    """Return the classes for `partial_fit`, and check its `classes` argument against them.

    The first call takes them from `classes`, or from y if that is None.
    """
    if isinstance(classifier.class_weight, str):
        raise ValueError(
            f"class_weight={classifier.class_weight!r} needs all of y, which partial_fit never "
            "sees. Give a dict, such as compute_class_weight makes from a sample."
        )
    given = None if classes is None else as_numpy("classes", classes).ravel()
    if given is not None and given.size > MAX_CLASSES:  # Counting is quicker than the checks below.
        check_class_count(len(set(given.tolist())), None)
    if is_first:
        known = _classes_of_first_batch(y) if given is None else check_labels(given)
    else:
        known = classifier.classes_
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


def _classes_of_first_batch(y: Array) -> Array:
    """Return the sorted classes of y. Raise, as `fit` does, if y looks like an identifier."""
    classes = check_labels(y)
    check_class_count(len(classes), None)  # Giving `classes` would not lift this limit.
    try:
        check_class_count(len(classes), len(y))
    except ValueError as error:
        raise ValueError(f"{error} To keep these classes, give them as `classes`.") from None
    return classes


def weights_of_classes(class_weight: Any, classes: Array, totals: Array) -> Array:
    """Return each class's weight, given the parameter and the total weight of each class's rows.

    A class without any rows is not balanced, as its weight would be infinite.
    """
    weights = compute_class_weight(class_weight, classes=classes, y=classes, sample_weight=totals)
    if not isinstance(class_weight, Mapping):
        return np.where(totals > 0, weights, 0.0)
    if not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError(f"class_weight must be finite and not negative; got {class_weight!r}.")
    return weights


def declared_order(y: Any) -> list[Any] | None:
    """Return the categories of a y whose dtype is an ordered categorical, and else None."""
    dtype: Any = getattr(y, "dtype", None)
    if nw.dependencies.is_into_series(y) and nw.is_ordered_categorical(
        series := nw.from_native(y, series_only=True)
    ):
        return series.cat.get_categories().to_list()
    # A bare pandas Categorical, and a Dask series, are no series to Narwhals.
    return dtype.categories.tolist() if getattr(dtype, "ordered", False) else None


def class_ranks(classes: Array, order: Sequence[Any] | None) -> tuple[int, ...]:
    """Return each class's rank from the lowest, by the labels' `order` or else by their numbers."""
    labels = classes.tolist()
    if order is None:
        if any(isinstance(label, str | bytes) for label in labels):
            raise ValueError(
                f"Ordinal needs the order of the classes, and the labels {labels!r:.100} in "
                "all rows of y are unordered text. Make y an ordered categorical, or give "
                "Ordinal(classes=[lowest, ..., highest])."
            )
        return tuple(range(len(labels)))
    positions = {label: index for index, label in enumerate(order)}
    if len(positions) < len(order) or any(label not in positions for label in labels):
        raise ValueError(
            f"likelihood__classes must list each label of y once, {labels!r:.100}, from the lowest "
            f"to the highest; got {list(order)!r:.100}."
        )
    return tuple(np.argsort(np.argsort([positions[label] for label in labels])).tolist())
