"""Learn how X is encoded for an estimator's terms and categories, and set the columns' priors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sklearn_blr.data.frames import may_hold_categories
from sklearn_blr.data.table import Table
from sklearn_blr.estimators.validation.groups import read_groups, with_groups
from sklearn_blr.estimators.validation.reserved import reserved_columns
from sklearn_blr.inference.settings import Settings
from sklearn_blr.priors.features import SHARED_NAME, Groups
from sklearn_blr.terms.blocks import BlockBuilder
from sklearn_blr.terms.covariates import Splines
from sklearn_blr.terms.encoding import Encoding
from sklearn_blr.terms.observed import Observed
from sklearn_blr.terms.resolution import Columns, SmoothTerm, as_list, description, resolved

# A stream's batch has left a smooth's range if most of at least so many rows are outside it.
_ENOUGH_ROWS = 10


def needs_encoding(estimator: Any, X: Any) -> bool:
    return bool(as_list(estimator.terms)) or may_hold_categories(X)


def _columns(estimator: Any) -> Columns:
    names = getattr(estimator, "feature_names_in_", None)
    return Columns(estimator.n_features_in_, names, reserved_columns(estimator))


def learn_encoding(
    estimator: Any, settings: Settings, observe: Callable[[Callable[[Table], Observed]], Observed]
) -> Encoding | None:
    """Return the encoding, or None if all columns turn out to be plain numbers.

    `observe` applies a function to all rows of X, and merges its results.
    """
    columns, solver = _columns(estimator), settings.solver
    terms = resolved(estimator.terms, columns)
    is_exact = not (solver.is_stochastic or solver.is_online)
    if terms and settings.hidden_layer_sizes:
        raise ValueError(
            "terms describe a linear model, and hidden_layer_sizes asks for a network. Drop one of "
            "them. A network encodes categorical columns by itself."
        )
    if terms and not is_exact:
        raise ValueError(
            f"solver={solver.name!r} cannot give each term a prior of its own. Use solver='auto'."
        )
    observed = observe(partial(Observed.of, terms=terms, columns=columns))
    if not (terms or observed.categorical):
        return None
    builder = BlockBuilder(
        columns,
        observed,
        learns_groups=is_exact and not settings.hidden_layer_sizes,
        is_stream=settings.is_stream,
        has_free_noise=settings.traits.support != "counts",
    )
    return Encoding(builder.blocks(terms), tuple(columns.reserved), description(estimator.terms))


def with_priors(estimator: Any, settings: Settings) -> Settings:
    """Return the settings with the priors of the model's columns: their groups and their terms."""
    groups, encoding = read_groups(estimator), estimator._encoding
    if encoding is None:
        return with_groups(settings, groups)
    # Parameters that have a value for each feature of X now need one for each encoded column.
    features = np.setdiff1d(np.arange(estimator.n_features_in_), encoding.passed)
    sources, given = np.searchsorted(features, encoding.sources), settings.prior_precision
    if given is not None and given.ndim:
        settings = replace(settings, prior_precision=given[sources])
    if settings.hidden_layer_sizes or settings.solver.is_stochastic or settings.solver.is_online:
        return with_groups(settings, groups and Groups(groups.labels, groups.index[sources]))
    settings, stds = _with_given_scales(settings, encoding, has_groups=groups is not None)
    terms = encoding.priors(stds)
    if groups is not None:
        index = np.where(terms.is_shared, groups.index[sources], -1)
        present = np.unique(index[index >= 0])
        labels = [groups.labels[group] for group in present]
        groups = Groups(labels, np.where(index >= 0, np.searchsorted(present, index), -1))
    names = [
        *(groups.labels if groups else [SHARED_NAME] * int(terms.is_shared.any())),
        *terms.labels,
    ]
    if repeated := [name for index, name in enumerate(names) if name in names[:index]]:
        raise ValueError(
            f"Two of the prior's scales would both be named {repeated[0]!r}. Rename that column."
        )
    return with_groups(replace(settings, terms=terms), groups)


def _with_given_scales(
    settings: Settings, encoding: Encoding, *, has_groups: bool
) -> tuple[Settings, dict[Any, float]]:
    """Take the terms' entries out of a `prior_precision` that is a dict, and return them as sds."""
    if settings.named_precisions is None:
        return settings, {}
    named, stds = dict(settings.named_precisions), {}
    correlated = {each.label for each in encoding.random_effects if each.is_correlated}
    for block in encoding.blocks:
        if block.is_learnt and (precision := named.pop(block.label, None)) is not None:
            if block.term in correlated or precision.ndim or not precision:
                raise ValueError(
                    f"prior_precision[{block.label!r}] must be one positive number, and cannot fix "
                    "a Group with correlated slopes. Leave it out, or use correlated=False."
                )
            stds[block.label] = float(precision) ** -0.5
    if has_groups:
        return replace(settings, named_precisions=named or None), stds
    shared = named.pop(SHARED_NAME, None)
    if named or np.ndim(shared):
        labels = [SHARED_NAME, *(block.label for block in encoding.blocks if block.is_learnt)]
        raise ValueError(
            f"A dict for prior_precision takes one number for any of {labels!r:.200}; got "
            f"{list(settings.named_precisions)!r:.200}."
        )
    return replace(settings, named_precisions=None, prior_precision=shared), stds


def check_batch(estimator: Any, X: Any) -> None:
    """Raise unless a stream's later batch suits the encoding that its first rows gave."""
    encoding = estimator._encoding
    if description(estimator.terms) != (encoding.terms if encoding else description(None)):
        raise ValueError("terms has changed. Call fit, or start from a clone.")
    if encoding is None or encoding.is_identity:
        return
    table, columns = Table.of(X), _columns(estimator)
    for factor in encoding.factors:
        if new := factor.codes(table)[1]:
            raise ValueError(
                f"Column {factor.name!r} has the level {new[0]!r}, which the stream's first rows "
                "lacked, and partial_fit cannot add a weight. Start again with a categorical dtype "
                f"that lists every level, or with Group({factor.name!r}, levels=[...])."
            )
    covariates = (each for block in encoding.blocks for each in block.covariates)
    splines = {each.column: each for each in covariates if isinstance(each, Splines)}
    smooths = (each for each in resolved(estimator.terms, columns) if isinstance(each, SmoothTerm))
    for term in smooths:
        for column, bounds in zip(term.columns, term.bounds, strict=True):
            if bounds is None and not splines[column].is_periodic:
                _check_range(columns.name(column), table.vector(column), splines[column].knots)


def _check_range(name: str, values: Any, knots: Any) -> None:
    """Raise if a batch lies where a smooth is only a straight line, which would fit it badly."""
    low, high = knots[0], knots[-1]
    distances = np.maximum(low - values, values - high)[np.isfinite(values)]
    has_moved = distances.size >= _ENOUGH_ROWS and np.median(distances) > 0
    if has_moved or np.any(distances > high - low):
        raise ValueError(
            f"Column {name!r} has left the range from {low:g} to {high:g} that the stream's first "
            "rows had, and a smooth cannot bend outside it. Start again with "
            f"Smooth({name!r}, bounds=(low, high))."
        )
