"""Read the columns of X that are no features: an exposure, an offset and a precision."""

from __future__ import annotations

from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, is_sparse, namespace, to_host
from sklearn_blr.data.source import take_columns
from sklearn_blr.data.target import NOTHING_KNOWN, Known, listed_rows
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.terms.resolution import column_position

# Each parameter that names such a column, with the attribute that keeps the column's position.
RESERVED = {
    "exposure_col": "_exposure_index",
    "offset_col": "_offset_index",
    "precision_col": "_precision_index",
}


def reserved_positions(estimator: Any, traits: Traits) -> dict[str, int | None]:
    """Return the attributes of `RESERVED`, after checking the parameters against the likelihood."""
    given = {name: getattr(estimator, name) for name in RESERVED}
    given = {name: column for name, column in given.items() if column is not None}
    if "exposure_col" in given and traits.link != "log" and traits.sizes != "trials":
        raise ValueError(
            "exposure_col needs 'binomial', or a likelihood with a log link, such as 'poisson', "
            "'negative_binomial' or 'gamma'. Otherwise use precision_col or sample_weight."
        )
    if "precision_col" in given and traits.sizes != "precision":
        raise ValueError(
            "precision_col needs the likelihood 'gaussian', 'student_t', 'gamma', 'tweedie' or "
            "'log_normal'. For counts, use exposure_col."
        )
    if "offset_col" in given and traits.user_defined and traits.link == "identity":
        raise ValueError(
            "offset_col needs a log or a logit link in your own Likelihood. Subtract the offset "
            "from y instead."
        )
    count, names = estimator.n_features_in_, getattr(estimator, "feature_names_in_", None)
    if given and count <= len(given):
        raise ValueError(
            f"X holds only {' and '.join(given)}. Add a feature, if only a constant one."
        )
    positions = {name: column_position(name, each, names, count) for name, each in given.items()}
    if len(set(positions.values())) < len(positions):
        raise ValueError(f"{' and '.join(given)} must name different columns. Add a copy to X.")
    return {attribute: positions.get(name) for name, attribute in RESERVED.items()}


def reserved_columns(estimator: Any) -> dict[int, str]:
    """Return the position of each column of X that is no feature, with the parameter naming it."""
    pairs = ((getattr(estimator, attribute), name) for name, attribute in RESERVED.items())
    return {index: name for index, name in pairs if index is not None}


def split_reserved(estimator: Any, X: Array, traits: Traits | None = None) -> tuple[Array, Known]:
    """Return a validated X without its reserved columns, and what those say about its rows.

    `traits` are by default those of the fitted model.
    """
    if not (reserved := reserved_columns(estimator)):
        return X, NOTHING_KNOWN
    traits = traits or estimator._result.traits
    positions = np.array(list(reserved))
    if estimator._encoding is not None:
        positions = estimator._encoding.width + np.arange(len(reserved))
    offset = size = None
    with device_of(X).active():  # The fit may run on another device.
        columns = take_columns(X, positions)
        columns = as_float(columns.toarray() if is_sparse(columns) else columns)
        xp = namespace(columns)
        for name, values in zip(reserved.values(), xp.unstack(columns, axis=1), strict=True):
            _check_column(estimator, name, values, traits)
            if name == "precision_col" or (name, traits.sizes) == ("exposure_col", "trials"):
                size = values
            else:
                shift = xp.log(values) if name == "exposure_col" else values
                offset = shift if offset is None else offset + shift
        if offset is not None and traits.n_outputs > 1:
            offset = xp.stack([offset, xp.zeros_like(offset)], axis=1)
        return take_columns(X, np.delete(np.arange(X.shape[1]), positions)), Known(offset, size)


def _check_column(estimator: Any, name: str, values: Array, traits: Traits) -> None:
    xp = namespace(values)
    is_valid, expected, advice = xp.isfinite(values), "finite", "Drop those rows."
    if name != "offset_col":
        is_valid, expected = is_valid & (values > 0), "positive and finite"
        advice = "It must be unscaled, so let it bypass any scaler, and drop rows that have none."
    if name == "exposure_col" and traits.sizes == "trials":
        is_valid, expected = is_valid & (values == xp.round(values)), "a positive whole number"
    if not bool(xp.all(is_valid)):
        is_bad = ~to_host(is_valid)
        raise ValueError(
            f"The {name.removesuffix('_col')} in {name}={getattr(estimator, name)!r} must be "
            f"{expected}, but row {is_bad.argmax()} has {float(values[int(is_bad.argmax())]):g}"
            f"{f' (see {listed_rows(is_bad)})' if is_bad.sum() > 1 else ''}. {advice}"
        )


def feature_names(estimator: Any, names: Any) -> list[Any]:
    """Return `names`, which has one item for each column of X, without the reserved columns'."""
    reserved = reserved_columns(estimator)
    return [name for index, name in enumerate(names) if index not in reserved]
