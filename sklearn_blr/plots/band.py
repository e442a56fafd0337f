"""Plot the prediction along one feature, with separate epistemic and predictive intervals."""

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
    PLAIN_TEXT,
    add_legend,
    get_axes,
    join_label,
    percent,
    refuse_dask,
)
from sklearn_blr.predictive.arguments import central_levels, one_per_row

# With several classes, each class's rows are drawn as a line of points below probability zero.
# This is the distance of the first line below zero, in units of probability.
_RUG_GAP = 0.03
# The lines of all classes share this height, which is small so that the curves keep most room.
_RUG_HEIGHT = 0.1


class PredictiveBandDisplay:
    """A plot of a regressor's prediction, or a classifier's probabilities, along one feature.

    Make one with `from_estimator`. Below, K is the number of classes.

    Parameters
    ----------
    grid : array of shape (m,)
        The feature's values, in rising order.
    mean : array of shape (m,), or (m, K) with `classes`
        The prediction, or the probabilities, at each value of the grid.
    epistemic : (low, high), each shaped as `mean`, default=None
        The interval of y's expected value, or of a probability.
    predictive : (low, high), each of shape (m,), default=None
        The interval of a new y, noise included.
    coverage : float, default=0.9
        The probability within each interval. It is shown in the legend.
    observed : (x, y), each of shape (n,), default=None
        Rows to draw as points.
    classes : array of shape (K,), default=None
        A classifier's labels. With two classes, only the second one's probability is drawn.
    feature_name, target_name : str, default=None
        The axes' labels.

    Attributes
    ----------
    lines_, epistemic_bands_ : list of matplotlib artists
        The curves and their epistemic bands. A regressor or a binary classifier has one of each.
        Otherwise each class has its own.
    predictive_band_, scatter_ : matplotlib artist or None
        The band of a new y, and the observed points, if they were drawn.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that were drawn on.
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
        self.grid = grid
        self.mean = mean
        self.coverage = coverage
        self.epistemic = epistemic
        self.predictive = predictive
        self.observed = observed
        self.classes = classes
        self.feature_name = feature_name
        self.target_name = target_name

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
        """Vary one column of X, fix the others at typical values, and draw the prediction.

        Parameters
        ----------
        estimator : fitted estimator, Pipeline, search or FrozenEstimator
        X : array or data frame of shape (n, n_features)
            Rows as `estimator` takes them. Numeric columns are fixed at their lower median, and
            other columns at their most common value.
        y : array of shape (n,), default=None
            If y is given, the rows are drawn as points. The points vary in all columns, so they may
            scatter more widely than the band.
        feature : int or str, default=None
            The position or name of the column to vary. It may be left out if X has only one.
        grid : int or array of shape (m,), default=200
            The values at which to predict, or their number over the column's range. If the column
            has at most that many distinct values, all whole numbers, only those values are used,
            because they may be category codes.
        coverage : float, default=0.9
            The probability within each central interval.
        name, ax
            As in `plot`.

        Returns
        -------
        PredictiveBandDisplay
        """
        levels = central_levels(coverage)
        device = device_of(X)
        X, names, index = _read_table(X, feature)
        x = _as_floats(_safe_indexing(X, index, axis=1))
        if x is None or not np.isfinite(x).any():
            raise ValueError(
                f"The column {names[index]!r} holds no numbers, so there is no axis to draw along. "
                "Choose another feature, or compare its values with CoefficientDisplay."
            )
        grid = _read_grid(to_host(grid), x)
        rows = _rows_along(X, index, grid)
        with device.active():  # Earlier steps of a pipeline may take only X's kind of array.
            final, rows = reach(estimator, rows if device.is_host else device.move(rows))
        dist = final.predict_dist(rows)
        predictive = None
        if (classes := getattr(dist, "classes", None)) is not None:
            epistemic = tuple(map(to_host, dist.interval(coverage)))
        else:
            epistemic = tuple(to_host(final.predict(rows, quantiles=levels, epistemic=True)).T)
            with suppress(ValueError):  # A loss such as Quantile has no predictive distribution.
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
            The axes to draw on. None makes a new figure.
        name : str, default=None
            The model's name in the legend.

        Returns
        -------
        self
        """
        points = None if self.observed is None else self._points(*self.observed)
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        percentage = percent(self.coverage)
        labels = ["prediction"] if self.classes is None else [f"y = {c}" for c in self.classes]
        # With two classes, the first probability is redundant.
        drawn = slice(int(len(labels) == 2), None)

        def curves(values: Array) -> Array:
            return np.reshape(values, (len(self.grid), -1)).T[drawn]

        def band(low: Array, high: Array, line: Any, alpha: float) -> Any:
            return ax.fill_between(self.grid, low, high, color=line.get_color(), alpha=alpha, lw=0)

        self.lines_ = [ax.plot(self.grid, mean, zorder=3)[0] for mean in curves(self.mean)]
        entries = list(zip(labels[drawn], self.lines_, strict=True))
        self.epistemic_bands_ = []
        self.predictive_band_ = None
        self.scatter_ = None
        if self.epistemic is not None:
            parts = zip(*map(curves, self.epistemic), self.lines_, strict=True)
            self.epistemic_bands_ = [band(low, high, line, 0.3) for low, high, line in parts]
            if len(self.lines_) == 1:
                entries.append((f"{percentage} epistemic", self.epistemic_bands_[0]))
        if self.predictive is not None:
            self.predictive_band_ = band(
                self.predictive[0], self.predictive[1], self.lines_[0], 0.15
            )
            entries.append((f"{percentage} with noise", self.predictive_band_))
        if points is not None:
            x, height, codes = points
            color = "0.2" if codes is None else [self.lines_[k].get_color() for k in codes]
            self.scatter_ = ax.scatter(x, height, s=9, c=color, alpha=0.6, lw=0, zorder=2)
        default_label = "y" if self.classes is None else "probability"
        ax.set_xlabel(self.feature_name, **PLAIN_TEXT)
        ax.set_ylabel(self.target_name or default_label, **PLAIN_TEXT)
        entries = [(join_label(name, label), artist) for label, artist in entries]
        add_legend(ax, entries, title=f"{percentage} epistemic" if len(self.lines_) > 1 else None)
        return self

    def _points(self, x: Array, y: Array) -> tuple[Array, Array, Array | None]:
        """Return the observed points' x and height, and their class indices if colours differ."""
        if self.classes is None:
            return x, np.asarray(y, dtype=np.float64), None
        matches = np.asarray(y)[:, None] == np.asarray(self.classes)
        if not matches.any(axis=1).all():
            raise ValueError(f"y must hold only the classes {np.asarray(self.classes).tolist()}.")
        codes = matches.argmax(axis=1)
        if len(self.classes) == 2:
            return x, codes, None
        return x, -_RUG_GAP - _RUG_HEIGHT * codes / len(self.classes), codes


def _read_table(X: Any, feature: int | str | None) -> tuple[Any, list[Any], int]:
    """Return X as a frame or an array, the names of its columns, and the position of `feature`."""
    refuse_dask(X)
    if is_sparse(X) or is_cupy_sparse(X):
        raise TypeError("The band needs a dense X. Call toarray() on a sample of the rows.")
    if not hasattr(X, "columns"):
        # If a list mixes numbers and text, NumPy's default would turn the numbers into text.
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


def _as_floats(column: Any) -> Array | None:
    """Return the column as floats, or None if it holds text, dates or other objects."""
    values = np.asarray(column)
    if values.dtype.kind == "O" and all(v is None or isinstance(v, Real) for v in values):
        return values.astype(np.float64)
    return values.astype(np.float64) if values.dtype.kind in "biuf" else None


def _read_grid(grid: Any, x: Array) -> Array:
    """Return the sorted values at which to predict, given the feature's column `x`."""
    if np.ndim(grid):
        values = np.asarray(grid, dtype=np.float64)
        if values.ndim > 1 or values.size < 2 or not np.isfinite(values).all():
            raise ValueError("grid must be an integer, or a 1-D array of two or more numbers.")
        return np.sort(values)
    count = checks.count("grid", grid, least=2)
    distinct = np.unique(x[np.isfinite(x)])
    if distinct.size == 1:
        raise ValueError(f"The feature is always {distinct[0]:g} in X. Give its values in grid.")
    is_coded = distinct.size <= count and np.all(distinct == distinct.round())
    return distinct if is_coded else np.linspace(distinct[0], distinct[-1], count)


def _typical_row(column: Any) -> int:
    """Return the index of a row with the column's lower median, or its most common value.

    The value must occur in the column, because an encoder may refuse any other.
    """
    if (numbers := _as_floats(column)) is not None:
        n_known = int(np.count_nonzero(~np.isnan(numbers)))
        return int(np.argsort(numbers)[max(n_known - 1, 0) // 2])
    texts = list(map(str, np.asarray(column)))
    return texts.index(Counter(texts).most_common(1)[0][0])


def _rows_along(X: Any, index: int, grid: Array) -> Any:
    """Return a table like X, with `grid` in one column and typical values in the others."""
    if isinstance(X, np.ndarray):
        typical = X[[_typical_row(column) for column in X.T], np.arange(X.shape[1])]
        rows = np.tile(typical, (grid.size, 1)).astype(np.result_type(X, grid))
        rows[:, index] = grid
        return rows
    columns = {}
    for name in X.columns:
        repeated = _safe_indexing(X[name], np.full(grid.size, _typical_row(X[name])))
        # The index is dropped, because pandas would align the columns on it.
        columns[name] = getattr(repeated, "array", repeated)
    return type(X)(columns | {X.columns[index]: grid})
