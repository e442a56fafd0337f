"""The posterior of a quantity that follows from the weights: an effect, or a contrast."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, checks, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import is_dask
from sklearn_blr.data.frames import column_names, with_column
from sklearn_blr.data.table import Table
from sklearn_blr.estimators.attributes import reporting_matrix
from sklearn_blr.estimators.validation.inputs import check_values
from sklearn_blr.estimators.validation.reserved import reserved_columns, split_reserved
from sklearn_blr.inspection import linear_estimator, reach, refuse_drift, targets_of, weight_names
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.arguments import central_levels, check_levels
from sklearn_blr.predictive.predict import (
    sample_probabilities,
    sample_targets,
    weight_distribution,
)
from sklearn_blr.terms.covariates import Factor
from sklearn_blr.terms.resolution import column_position

__all__ = ["Estimate", "contrast", "effect"]

# A slope is a central difference over this share of the column's standard deviation.
_RELATIVE_STEP = 1e-4
# An effect that is not linear in the weights takes draws: as many as keep rows x draws within
# `_DRAWN_OUTPUTS`, between these bounds. They give its sd to between 1% and 2%.
_LEAST_DRAWS, _MOST_DRAWS = 1000, 8000
_DRAWN_OUTPUTS = 2e7
_OUTPUTS_AT_ONCE = 2**22  # rows x draws, which bounds the memory


class Estimate:
    """The posterior of a number or, for several classes, outputs or targets, of one for each.

    Results are floats in the first case, and otherwise arrays whose first axis is the class.
    """

    def __init__(self, distribution: RegressionDistribution | _Draws | _Joined) -> None:
        self._distribution = distribution

    def _result(self, values: Array) -> Any:
        if len(values) > 1:
            return values
        return values[0] if values.ndim > 1 else float(values[0])

    def mean(self) -> Any:
        """Return the posterior mean."""
        return self._result(self._distribution.mean())

    def std(self) -> Any:
        """Return the posterior standard deviation."""
        return self._result(self._distribution.std())

    def interval(self, coverage: float = 0.9) -> tuple[Any, Any]:
        """Return the central interval ``(low, high)`` that holds the probability `coverage`."""
        low, high = self._distribution.ppf(central_levels(coverage)).T
        return self._result(low), self._result(high)

    def ppf(self, q: Any) -> Any:
        """Return the quantiles at level `q`. A 1-D `q` adds a last axis."""
        return self._result(self._distribution.ppf(check_levels(q)))

    def cdf(self, x: Any) -> Any:
        """Return the probability that the quantity is at most x. A 1-D x adds a last axis."""
        values = np.asarray(x, dtype=float)
        if values.ndim > 1 or not values.size or np.isnan(values).any():
            raise ValueError(f"x must be a number or a 1-D array of numbers; got {x!r:.60}.")
        masses = np.stack([self._distribution.cdf(each) for each in values.ravel()], axis=1)
        return self._result(masses if values.ndim else masses[:, 0])

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Return draws along the last axis. Those of different classes are independent."""
        return self._result(self._distribution.sample(n_samples, random_state))

    def __repr__(self) -> str:
        mean, std = (np.array2string(np.asarray(v), precision=4) for v in (self.mean(), self.std()))
        return f"Estimate(mean={mean}, std={std})"


class _Draws:
    """The distribution of k quantities, from their `draws` (k, draws)."""

    def __init__(self, draws: Array) -> None:
        self._draws = draws

    def mean(self) -> Array:
        return self._draws.mean(axis=1)

    def std(self) -> Array:
        return self._draws.std(axis=1)

    def ppf(self, levels: Array) -> Array:
        return np.quantile(self._draws, levels, axis=1).T

    def cdf(self, x: float) -> Array:
        return np.mean(self._draws <= x, axis=1)

    def sample(self, n_samples: int, random_state: Seed) -> Array:
        return generator(random_state).choice(
            self._draws, checks.count("n_samples", n_samples), axis=1
        )


class _Joined:
    """The distributions of each target's quantities, one after another."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def mean(self) -> Array:
        return np.concatenate([part.mean() for part in self._parts])

    def std(self) -> Array:
        return np.concatenate([part.std() for part in self._parts])

    def ppf(self, levels: Array) -> Array:
        return np.concatenate([part.ppf(levels) for part in self._parts])

    def cdf(self, x: float) -> Array:
        return np.concatenate([part.cdf(x) for part in self._parts])

    def sample(self, n_samples: int, random_state: Seed) -> Array:
        rng = generator(random_state)
        return np.concatenate([part.sample(n_samples, rng) for part in self._parts])


def contrast(model: Any, weights: Mapping[str, float]) -> Estimate:
    """Return the posterior of a weighted sum of a linear model's coefficients.

    `weights` maps names in `summary(model)`, such as "school[A]" or "intercept", to numbers.
    ``{"b": 1, "a": -1}`` asks by how much b exceeds a. `model` is as in `predict_dist`.
    """
    transformers, estimator = linear_estimator(model, "contrast")
    models = targets_of(estimator).values() or [estimator]
    return _of_targets([_contrast(transformers, each, weights) for each in models])


def _of_targets(parts: list[Any]) -> Estimate:
    return Estimate(parts[0] if len(parts) == 1 else _Joined(parts))


def _contrast(transformers: list[Any], estimator: Any, weights: Mapping[str, float]) -> Any:
    names = weight_names(transformers, estimator)
    is_mapping = isinstance(weights, Mapping) and len(weights) > 0
    if not (is_mapping and all(isinstance(w, Real) and np.isfinite(w) for w in weights.values())):
        raise ValueError(
            "weights must be a dict from names of coefficients to numbers, such as "
            f"{{{names[0]!r}: 1}}; got {weights!r:.100}."
        )
    row = np.zeros((1, len(names)))
    for name, weight in weights.items():
        if names.count(name) != 1:
            raise ValueError(
                f"{name!r} is not the name of exactly one coefficient. Take the names from "
                f"summary(model); the first are {names[:10]}."
            )
        row[0, names.index(name)] = weight
    estimator._warn_without_posterior()
    result, matrix = estimator._result, sparse.csr_array(row)
    if (reporting := reporting_matrix(result, estimator._encoding)) is not None:
        matrix = matrix @ reporting
    return weight_distribution(result, matrix)


def effect(model: Any, X: Any, column: str | int, values: Any = None) -> Estimate:
    """Return the posterior of a column's effect on the prediction, averaged over the rows of X.

    Parameters
    ----------
    model : fitted estimator, or a Pipeline, search or FrozenEstimator around one
    X : array or data frame
        Rows as `model` takes them. The other columns keep the values that they have here.
    column : str or int
        The name or the index of a column of X.
    values : pair, default=None
        The effect is the change when the column goes from ``values[0]`` to ``values[1]`` in every
        row. `None` gives the slope of a numeric column, or the change between two categories.

    Returns
    -------
    Estimate
        The change in the expected y. For a classifier it is that in the probability of the second
        class or, with three or more, of each class.
    """
    if is_dask(X):
        raise TypeError("effect needs its rows in memory. Call compute() on a sample of them.")
    X = to_host(X)
    table, (estimator, reached) = Table.of(X), reach(model, X)
    refuse_drift(estimator, "effect", "Read its coef_path_ and coef_path_std_.")
    position = column_position("column", column, column_names(X), table.shape[-1])
    factors = estimator._encoding.factors if estimator._encoding else []
    # X may hold only some of the model's levels, as the treated rows do.
    levels = next((f.levels for f in factors if reached is X and f.columns == (position,)), None)
    before, after, distance = _column_values(table, position, column, values, levels)
    ends = [reach(model, with_column(X, position, each))[1] for each in (before, after)]
    _refuse_new_levels(factors, reached, ends, column, is_slope=np.ndim(before) > 0)
    models = targets_of(estimator).values() or [estimator]
    return _of_targets([_change(each, ends, distance) for each in models])


def _change(estimator: Any, ends: list[Any], distance: float) -> Any:
    """Return the distribution of the change in the mean prediction, divided by `distance`."""
    estimator._warn_without_posterior()
    result = estimator._result
    is_linear = result.model.is_linear and result.traits.link == "identity"
    if not (is_linear and _has_same_reserved(estimator, ends)):
        return _Draws(_drawn_changes(estimator, ends) / distance)
    first, second = (_mean_row(estimator, rows) for rows in ends)
    row = np.append(second - first, 0.0)[None, : result.scaling.design.width] / distance
    return weight_distribution(result, sparse.csr_array(row), first_output_only=True)


def _column_values(
    table: Table, position: int, column: Any, values: Any, levels: list[Any] | None
) -> tuple[Any, Any, float]:
    """Return the column's values before and after the change, and what to divide the change by."""
    if values is not None:
        if isinstance(values, str) or not np.iterable(values) or len(pair := list(values)) != 2:
            raise ValueError(f"values must be None or a pair, such as (0, 1); got {values!r:.60}.")
        return pair[0], pair[1], 1.0
    if levels is None and table.is_categorical(position):
        levels = table.levels(position)
    elif levels is None and any(isinstance(level, bool) for level in table.levels(position)):
        levels = [False, True]
    if levels is not None:
        if len(levels) != 2:
            raise ValueError(
                f"Column {column!r} holds categories, so it has no slope. Name two of its levels "
                f"{levels!r:.100} as values=(before, after)."
            )
        return levels[0], levels[1], 1.0
    x = table.vector(position)
    step = _RELATIVE_STEP * (float(x.std()) or float(np.abs(x).max()) or 1.0)
    return x - step, x + step, 2 * step


def _refuse_new_levels(
    factors: list[Factor], X: Any, ends: list[Any], column: Any, *, is_slope: bool
) -> None:
    """Raise if changing the column makes up a level, as a misspelling or a Group's slope would."""
    # Known levels of two columns may form a new combination, which is no mistake.
    for factor in (each for each in factors if is_slope or len(each.columns) == 1):
        known, *changed = (set(factor.codes(Table.of(rows))[1]) for rows in (X, *ends))
        if new := set.union(*changed) - known:
            raise ValueError(
                f"Column {column!r} holds categories, and {new.pop()!r} is none of them. Name two "
                f"of {factor.levels!r:.100} as values=(before, after)."
            )


def _has_same_reserved(estimator: Any, ends: list[Any]) -> bool:
    """Return whether both tables agree in the columns that are no features, such as an offset."""
    before, after = map(Table.of, ends)
    positions = reserved_columns(estimator)
    return all(np.array_equal(before.vector(k), after.vector(k)) for k in positions)


def _mean_row(estimator: Any, X: Any) -> Array:
    """Return the mean of the model's columns over the rows."""
    with estimator._predicting(X) as checked:
        check_values(estimator, checked)
        return np.asarray(split_reserved(estimator, checked)[0].astype(np.float64).mean(axis=0))


def _drawn_changes(estimator: Any, ends: list[Any]) -> Array:
    """Return draws (k, draws) of the change in the mean prediction between two tables."""
    result, n_rows = estimator._result, Table.of(ends[0]).shape[0]
    if result.traits.link == "margin":
        raise ValueError(
            "This likelihood gives no probabilities, so they have no effect. Use contrast, or "
            "likelihood='logistic'."
        )
    n_draws = int(np.clip(_DRAWN_OUTPUTS / n_rows, _LEAST_DRAWS, _MOST_DRAWS))
    at_once = int(np.clip(_OUTPUTS_AT_ONCE // (n_rows * max(result.n_classes, 1)), 1, n_draws))
    means = []
    for X in ends:
        new_rows, batches = estimator._new_rows(X), []
        with estimator._predicting(X) as checked:
            rows = split_reserved(estimator, checked)
            # Both tables get the same seeds, and so the same draws of the weights.
            for rng in map(np.random.default_rng, range(-(-n_draws // at_once))):
                if result.n_classes:
                    draws = sample_probabilities(result, rows[0], at_once, rng, new_rows)
                else:
                    draws = sample_targets(result, *rows, at_once, rng, None, new_rows)[:, None]
                batches.append(draws.mean(axis=0))
        means.append(np.hstack(batches))
    changes = means[1] - means[0]
    if result.model.is_linear:  # Its predictions give the mean without any sampling error.
        predict = estimator.predict_proba if result.n_classes else estimator.predict
        exact = np.mean(predict(ends[1]) - predict(ends[0]), axis=0)
        changes += (exact - changes.mean(axis=1))[:, None]
    return changes[1:] if result.n_classes == 2 else changes
