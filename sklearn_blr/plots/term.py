"""A plot of one term of a linear model: its curve, its surface or its levels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.data.table import Table
from sklearn_blr.inspection import linear_estimator, output_labels
from sklearn_blr.plots.shared import PLAIN_TEXT, add_legend, get_axes, join_label, percent
from sklearn_blr.predictive.arguments import central_levels
from sklearn_blr.predictive.predict import weight_distribution
from sklearn_blr.terms.covariates import Splines, level_name
from sklearn_blr.terms.encoding import Block, Encoding

_CURVE_POINTS = 200
_SURFACE_POINTS = 40  # along each axis
_MOST_NAMED_LEVELS = 60  # The names of more levels would overlap.
_MOST_NAMED_CURVES = 10  # Matplotlib's default colours repeat after this many.
_LINE_STDS = 2.0  # A straight term is drawn to so many sds on each side of its column's mean.


class TermDisplay:
    """A term's curve with its band, its surface, or its levels with their intervals.

    Make one with `from_estimator`. Values are in the units of the model's output: those of y, of
    its log, or of a logit. A curve averages to zero over the training rows.

    Parameters
    ----------
    grid : list of one or two arrays
        The m values of a curve's column, the two axes of a surface, or the names of m levels.
    mean, low, high : array of shape (K, m), or (K, m1, m2) for a surface
        The posterior means, and the ends of the intervals. K counts the classes or outputs, times
        the levels of any `by` column.
    names : list of str
        The name of each column in `grid`, and then that of the term.
    labels : sequence of K str, default=None
        For the legend.
    coverage : float, default=0.95

    Attributes
    ----------
    lines_, bands_ : list of matplotlib artists
        The means and the intervals. For a surface they are its filled contours, and the outline of
        where its interval excludes zero.
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(
        self,
        grid: Sequence[Array],
        mean: Array,
        low: Array,
        high: Array,
        *,
        names: Sequence[str],
        labels: Sequence[str] | None = None,
        coverage: float = 0.95,
    ) -> None:
        self.grid = grid
        self.mean = mean
        self.low = low
        self.high = high
        self.names = names
        self.labels = labels
        self.coverage = coverage

    @classmethod
    def from_estimator(
        cls, estimator: Any, term: Any, *, grid: Any = None, coverage: float = 0.95, ax: Any = None
    ) -> Self:
        """Draw one term.

        Parameters
        ----------
        estimator : fitted estimator with terms, or a Pipeline, search or FrozenEstimator around one
        term : str, int or tuple
            The column that the term names, or a tuple of its columns. A name such as
            "school: hours" chooses a group's slopes.
        grid : array of shape (m,), default=None
            The values at which to draw a curve. `None` covers the range of the training rows.
        coverage : float, default=0.95
            The probability within each central interval.
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure.
        """
        levels, (_, final) = central_levels(coverage), linear_estimator(estimator, "TermDisplay")
        result, names = final._result, _column_names(final)
        block, columns = _find(final._encoding, term, names)
        by: Sequence[str | None] | None = None
        if block.factor is not None:
            axes, matrix = _level_rows(final._encoding, block, intercept=result.scaling.intercept)
            titles = [block.factor.name, block.label or block.term]
        else:
            axes, matrix, by = _curve_rows(final, block, columns, grid)
            titles = [*(names[column] for column in columns), block.term]
        distribution, outputs = weight_distribution(result, matrix), output_labels(final)
        shape = (-1, *map(len, axes))
        mean, low, high = (
            v.reshape(shape) for v in (distribution.mean(), *distribution.ppf(levels).T)
        )
        labels = [
            join_label(a, b) for a in (outputs[1] if outputs else [None]) for b in by or [None]
        ]
        shown = labels if len(labels) > 1 else None
        return cls(axes, mean, low, high, names=titles, labels=shown, coverage=coverage).plot(ax)

    def plot(self, ax: Any = None, *, index: int = 0) -> Self:
        """Draw the display on `ax`, or on a new figure. `index` chooses one of several surfaces."""
        has_levels = np.asarray(self.grid[0]).dtype.kind in "OU"
        height = 1.5 + 0.18 * min(len(self.grid[0]), _MOST_NAMED_LEVELS) if has_levels else None
        self.ax_ = ax = get_axes(ax, height)
        self.figure_ = ax.figure
        self.lines_: list[Any] = []
        self.bands_: list[Any] = []
        title = f"{self.names[-1]}, with its {percent(self.coverage)} interval"
        if len(self.grid) == 2:
            self._draw_surface(index)
            return self
        (self._draw_levels if has_levels else self._draw_curves)(title)
        if self.labels is not None and len(self.labels) <= _MOST_NAMED_CURVES:
            add_legend(ax, zip(self.labels, self.lines_, strict=True))
        return self

    def _draw_curves(self, title: str) -> None:
        ax, (x,) = self.ax_, self.grid
        for mean, low, high in zip(self.mean, self.low, self.high, strict=True):
            self.lines_ += ax.plot(x, mean)
            color = self.lines_[-1].get_color()
            self.bands_.append(ax.fill_between(x, low, high, color=color, alpha=0.2, lw=0))
        ax.axhline(0, color="0.4", lw=0.8, zorder=1)
        ax.set_xlabel(self.names[0], **PLAIN_TEXT)
        ax.set_ylabel(title, **PLAIN_TEXT)

    def _draw_levels(self, title: str) -> None:
        ax, order = self.ax_, np.argsort(self.mean[0], kind="stable")
        is_few, rows = order.size <= _MOST_NAMED_LEVELS, np.arange(order.size)
        for k, (mean, low, high) in enumerate(zip(self.mean, self.low, self.high, strict=True)):
            heights = rows + 0.8 * ((k + 0.5) / len(self.mean) - 0.5)
            self.lines_ += ax.plot(mean[order], heights, "o", markersize=4 if is_few else 1)
            style = {"color": self.lines_[-1].get_color(), "alpha": 1.0 if is_few else 0.2}
            self.bands_.append(ax.hlines(heights, low[order], high[order], **style))
        ax.axvline(0, color="0.4", lw=0.8, zorder=1)
        if is_few:
            ax.set_yticks(rows, [str(self.grid[0][i]) for i in order], **PLAIN_TEXT)
        ax.set_ylabel(self.names[0] + ("" if is_few else ", in order"), **PLAIN_TEXT)
        ax.set_xlabel(title, **PLAIN_TEXT)

    def _draw_surface(self, index: int) -> None:
        if index not in range(len(self.mean)):
            raise ValueError(f"index must be from 0 to {len(self.mean) - 1}; got {index!r}.")
        ax, (x, y), mean = self.ax_, self.grid, self.mean[index].T
        size = np.abs(mean).max()
        self.lines_.append(ax.contourf(x, y, mean, 14, cmap="RdBu_r", vmin=-size, vmax=size))
        margin = np.maximum(self.low[index], -self.high[index]).T
        if margin.min() < 0 < margin.max():
            self.bands_.append(ax.contour(x, y, margin, [0], colors="0.2", linestyles="dashed"))
        label = join_label(self.names[-1], self.labels[index] if self.labels else None)
        self.figure_.colorbar(self.lines_[0], ax=ax).set_label(label, **PLAIN_TEXT)
        edge = f"Dashes: where the {percent(self.coverage)} interval reaches zero"
        ax.set_title(edge, fontsize="medium", **PLAIN_TEXT)
        ax.set_xlabel(self.names[0], **PLAIN_TEXT)
        ax.set_ylabel(self.names[1], **PLAIN_TEXT)


def _column_names(estimator: Any) -> list[str]:
    unnamed = (f"x{index}" for index in range(estimator.n_features_in_))
    return list(getattr(estimator, "feature_names_in_", unnamed))


def _find(encoding: Encoding | None, term: Any, names: list[str]) -> tuple[Block, list[int]]:
    """Return the first block of the term that the user means, and that term's numeric columns."""
    parts = term if isinstance(term, tuple | list) else [term]
    parts = [names[p] if isinstance(p, int) and p in range(len(names)) else str(p) for p in parts]
    blocks = [block for block in encoding.blocks if block.term] if encoding else []
    for wanted in (":".join(parts), f"s({', '.join(parts)})"):
        for block in blocks:
            is_slope = block.is_random and not block.has_splines and wanted == block.label
            if wanted == block.term or is_slope:
                own = (each for b in blocks if b.term == block.term for each in b.covariates)
                return block, list(dict.fromkeys(each.columns[0] for each in own))
    raise ValueError(
        f"{term!r} names no term of this model, whose terms are "
        f"{list(dict.fromkeys(block.term for block in blocks))!r:.200}. For any other column, use "
        "PredictiveBandDisplay or CoefficientDisplay."
    )


def _level_rows(encoding: Encoding, block: Block, *, intercept: bool) -> tuple[list[Array], Array]:
    """Return the names of a block's levels, and the matrix that gives their weights."""
    assert block.factor is not None
    before = encoding.blocks[: [each is block for each in encoding.blocks].index(True)]
    first = sum(each.n_reported for each in before)
    matrix = encoding.reporting_matrix(intercept=intercept)[first : first + block.n_reported]
    names = [level_name(level) for level in block.factor.levels[-block.n_reported :]]
    return [np.array(names, dtype=object)], matrix


def _curve_rows(
    estimator: Any, block: Block, columns: list[int], grid: Any
) -> tuple[list[Array], Array, list[str] | None]:
    """Return a curve's axes, the matrix that gives its values, and the names of any levels."""
    encoding, scaling = estimator._encoding, estimator._result.scaling
    own = [(each, span) for each, span in encoding.spans if each.term == block.term]
    splines = {c.column: c for each, _ in own for c in each.covariates if isinstance(c, Splines)}
    if grid is not None:
        axes = [np.asarray(grid, dtype=float)]
        if len(columns) > 1 or axes[0].ndim != 1 or not np.isfinite(axes[0]).all():
            raise ValueError("grid must be a 1-D array of finite numbers, and suits only a curve.")
    elif splines:
        count = _CURVE_POINTS if len(columns) == 1 else _SURFACE_POINTS
        axes = [np.linspace(splines[c].knots[0], splines[c].knots[-1], count) for c in columns]
    else:
        at, steps = own[0][1][0], np.linspace(-_LINE_STDS, _LINE_STDS, _CURVE_POINTS)
        axes = [scaling.columns.mean[at] + scaling.columns.std[at] * steps]
    factor = own[-1][0].factor  # of any `by` column
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    pieces = []
    for level in factor.levels if factor else [None]:
        rows = np.zeros((len(points), estimator.n_features_in_), dtype=object)
        rows[:, columns] = points
        if factor is not None:
            rows[:, factor.columns[0]] = level
        positions, values = encoding.term_columns(block.term, Table.of(rows))
        pieces.append(sparse.csr_array(values - scaling.columns.mean[positions]))
    placement = sparse.eye_array(scaling.design.width, format="csr")[positions]
    names = None if factor is None else list(map(level_name, factor.levels))
    return axes, sparse.vstack(pieces, format="csr") @ placement, names
