"""The prediction along one feature, with its noise and its epistemic uncertainty apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing

from sklearn_blr.backend import Array, checks, device_of, is_sparse, to_host
from sklearn_blr.backend.arrays import is_cupy_sparse
from sklearn_blr.inspection import reach
from sklearn_blr.plots.shared import (
    LITERAL,
    add_legend,
    axes,
    joined,
    percent,
    refuse_dask,
)
from sklearn_blr.predictive.arguments import central_levels, one_per_row


class PredictiveBandDisplay:
    """A regressor's prediction, or a classifier's probabilities, along one feature.

    Make one with `from_estimator`. Below, K is the number of classes.

    Parameters
    ----------
    grid : array of shape (m,)
        The feature's values, in rising order.
    mean : array of shape (m,), or (m, K) with `classes`
    epistemic : (low, high), each shaped as `mean`, default=None
        The interval of y's expected value, or of a probability.
    predictive : (low, high), each of shape (m,), default=None
        The interval of a new y, noise included.
    coverage : float, default=0.9
        The share that the intervals hold, for the legend.
    observed : (x, y), each of shape (n,), default=None
        Rows to draw as points.
    classes : array of shape (K,), default=None
        Of two classes, only the second one's probability is drawn.
    feature_name, target_name : str, default=None
        The axes' labels.

    Attributes
    ----------
    lines_, epistemic_bands_ : list of matplotlib artists
        One for a regressor or two classes, else one for each class.
    predictive_band_, scatter_ : matplotlib artist or None
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(
        self,
        grid: Array,
        mean: Array,
        *,
        epistemic: Sequence[Array] | None = None,
        predictive: Sequence[Array] | None = None,
        coverage: float = 0.9,
        observed: Sequence[Array] | None = None,
        classes: Array | None = None,
        feature_name: str | None = None,
        target_name: str | None = None,
    ) -> None:
        self.grid, self.mean, self.coverage = grid, mean, coverage
        self.epistemic, self.predictive = epistemic, predictive
        self.observed, self.classes = observed, classes
        self.feature_name, self.target_name = feature_name, target_name

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        feature: int | str | None = None,
        grid: Any = 200,
        coverage: float = 0.9,
        name: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Vary one column of X, hold the others at typical values, and draw the prediction.

        Parameters
        ----------
        estimator : fitted estimator, Pipeline, search or FrozenEstimator
        X : array or data frame of shape (n, n_features)
            Rows as `estimator` takes them. Columns of numbers are held at their lower median, and
            others at their commonest value.
        y : array of shape (n,), default=None
            Draws the rows as points. They scatter with the other columns too; the band does not.
        feature : int or str, default=None
            The position or name of the column to vary. It may be left out if X has only one.
        grid : int or array of shape (m,), default=200
            The values to predict at, or their number over the column's range. A column of whole
            numbers with fewer distinct values than that keeps to those, as they may be codes.
        coverage : float, default=0.9
            The share that each central interval holds.
        name, ax
            As in `plot`.

        Returns
        -------
        PredictiveBandDisplay
        """
        levels, device = central_levels(coverage), device_of(X)
        X, names, index = _read_table(X, feature)
        x = _numbers(_safe_indexing(X, index, axis=1))
        if x is None or not np.isfinite(x).any():
            raise ValueError(
                f"The column {names[index]!r} holds no numbers, so there is no axis to draw along. "
                "Choose another feature, or compare its values with CoefficientDisplay."
            )
        grid = _read_grid(to_host(grid), x)
        rows = _rows_along(X, index, grid)
        with device.active():  # Earlier steps of a pipeline may take only X's kind of array.
            final, rows = reach(estimator, rows if device.is_host else device.move(rows))
        dist, predictive = final.predict_dist(rows), None
        if (classes := getattr(dist, "classes", None)) is not None:
            epistemic = tuple(map(to_host, dist.interval(coverage)))
        else:
            epistemic = tuple(to_host(final.predict(rows, quantiles=levels, epistemic=True)).T)
            with suppress(ValueError):  # A loss such as Quantile says nothing about a new y.
                predictive = tuple(map(to_host, dist.interval(coverage)))
        target = getattr(y, "name", None) if classes is None else None
        return cls(
            grid,
            to_host(dist.mean()),
            epistemic=epistemic,
            predictive=predictive,
            coverage=coverage,
            observed=None if y is None else (x, one_per_row(y, len(x))),
            classes=classes,
            feature_name=str(names[index]),
            target_name=target if isinstance(target, str) else None,
        ).plot(ax, name=name)

    def plot(self, ax: Any = None, *, name: str | None = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            None makes a new figure.
        name : str, default=None
            The model's name in the legend.

        Returns
        -------
        self
        """
        points = None if self.observed is None else self._points(*self.observed)
        self.ax_ = ax = axes(ax)
        self.figure_, share = ax.figure, percent(self.coverage)
        labels = ["prediction"] if self.classes is None else [f"y = {c}" for c in self.classes]
        drawn = slice(int(len(labels) == 2), None)

        def curves(values: Array) -> Array:
            return np.reshape(values, (len(self.grid), -1)).T[drawn]

        def band(low: Array, high: Array, line: Any, alpha: float) -> Any:
            return ax.fill_between(self.grid, low, high, color=line.get_color(), alpha=alpha, lw=0)

        self.lines_ = [ax.plot(self.grid, mean, zorder=3)[0] for mean in curves(self.mean)]
        entries = list(zip(labels[drawn], self.lines_, strict=True))
        self.epistemic_bands_, self.predictive_band_, self.scatter_ = [], None, None
        if self.epistemic is not None:
            parts = zip(*map(curves, self.epistemic), self.lines_, strict=True)
            self.epistemic_bands_ = [band(low, high, line, 0.3) for low, high, line in parts]
            if len(self.lines_) == 1:
                entries.append((f"{share} epistemic", self.epistemic_bands_[0]))
        if self.predictive is not None:
            self.predictive_band_ = band(
                self.predictive[0], self.predictive[1], self.lines_[0], 0.15
            )
            entries.append((f"{share} with noise", self.predictive_band_))
        if points is not None:
            x, height, owner = points
            color = "0.2" if owner is None else [self.lines_[k].get_color() for k in owner]
            self.scatter_ = ax.scatter(x, height, s=9, c=color, alpha=0.6, lw=0, zorder=2)
        usual = "y" if self.classes is None else "probability"
        ax.set_xlabel(self.feature_name, **LITERAL)
        ax.set_ylabel(self.target_name or usual, **LITERAL)
        entries = [(joined(name, label), artist) for label, artist in entries]
        add_legend(ax, entries, title=f"{share} epistemic" if len(self.lines_) > 1 else None)
        return self

    def _points(self, x: Array, y: Array) -> tuple[Array, Array, Array | None]:
        """Where the rows go and, of three or more classes, whose colour they take."""
        if self.classes is None:
            return x, np.asarray(y, dtype=np.float64), None
        matches = np.asarray(y)[:, None] == np.asarray(self.classes)
        if not matches.any(axis=1).all():
            raise ValueError(f"y must hold only the classes {np.asarray(self.classes).tolist()}.")
        owner, count = matches.argmax(axis=1), len(self.classes)
        return (x, owner, None) if count == 2 else (x, -0.03 - 0.1 * owner / count, owner)


def _read_table(X: Any, feature: int | str | None) -> tuple[Any, list[Any], int]:
    """X as a frame or an array, its columns' names, and the position of `feature`."""
    refuse_dask(X)
    if is_sparse(X) or is_cupy_sparse(X):
        raise TypeError("The band needs a dense X. Call toarray() on a sample of the rows.")
    if not hasattr(X, "columns"):
        # NumPy would turn the numbers of a list into text, if it holds any.
        X = np.asarray(to_host(X), dtype=object if isinstance(X, list) else None)
    if len(X.shape) != 2 or not all(X.shape):
        raise ValueError(f"X must be a table with rows and columns; got shape {X.shape}.")
    count = X.shape[1]
    names = list(getattr(X, "columns", (f"x{index}" for index in range(count))))
    if feature is None and count == 1:
        return X, names, 0
    if isinstance(feature, Integral) and -count <= int(feature) < count:
        return X, names, int(feature) % count
    if isinstance(feature, str) and feature in names:
        return X, names, names.index(feature)
    raise ValueError(
        f"feature must be the position or name of one of X's {count} columns, such as 0 or "
        f"{names[0]!r}; got {feature!r}."
    )


def _numbers(column: Any) -> Array | None:
    """As floats, or None for text, dates and the like."""
    values = np.asarray(column)
    if values.dtype.kind == "O" and all(v is None or isinstance(v, Real) for v in values):
        return values.astype(np.float64)
    return values.astype(np.float64) if values.dtype.kind in "biuf" else None


def _read_grid(grid: Any, x: Array) -> Array:
    if np.ndim(grid):
        values = np.asarray(grid, dtype=np.float64)
        if values.ndim > 1 or values.size < 2 or not np.isfinite(values).all():
            raise ValueError("grid must be an integer, or a 1-D array of two or more numbers.")
        return np.sort(values)
    count, seen = checks.count("grid", grid, least=2), np.unique(x[np.isfinite(x)])
    if seen.size == 1:
        raise ValueError(f"The feature is always {seen[0]:g} in X. Give its values in grid.")
    is_coded = seen.size <= count and np.all(seen == seen.round())
    return seen if is_coded else np.linspace(seen[0], seen[-1], count)


def _typical_row(column: Any) -> int:
    """Where the column has a typical value. An encoder knows that one, unlike a mean of two."""
    if (numbers := _numbers(column)) is not None:
        n_known = int(np.count_nonzero(~np.isnan(numbers)))
        return int(np.argsort(numbers)[max(n_known - 1, 0) // 2])
    texts = list(map(str, np.asarray(column)))
    return texts.index(Counter(texts).most_common(1)[0][0])


def _rows_along(X: Any, index: int, grid: Array) -> Any:
    """A table like X, with `grid` in one column and typical values in the rest."""
    if isinstance(X, np.ndarray):
        typical = X[[_typical_row(column) for column in X.T], np.arange(X.shape[1])]
        rows = np.tile(typical, (grid.size, 1)).astype(np.result_type(X, grid))
        rows[:, index] = grid
        return rows
    columns = {}
    for name in X.columns:
        held = _safe_indexing(X[name], np.full(grid.size, _typical_row(X[name])))
        columns[name] = getattr(held, "array", held)  # pandas would align on the index
    return type(X)(columns | {X.columns[index]: grid})
