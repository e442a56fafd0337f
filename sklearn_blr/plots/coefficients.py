"""A forest plot of a linear model's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, checks
from sklearn_blr.inspection import final_estimator, summary
from sklearn_blr.plots.shared import (
    PLAIN_TEXT,
    add_legend,
    get_axes,
    percent,
)

# The length of matplotlib's default colour cycle. Further classes change the marker's shape.
_N_COLORS = 10
_MARKERS = "osD^v"
# The most characters in a feature's label. A pipeline's long names can leave no room for the plot.
_LONGEST_NAME = 40
# With ``top_k="auto"``, about this many intervals are drawn, so that the figure fits on a page.
_AUTO_INTERVALS = 45
# The most features that "auto" draws, so that the ranking can be read at a glance.
_AUTO_MAX_FEATURES = 20
# The fewest features that "auto" draws, so that a model with many classes still shows a ranking.
_AUTO_MIN_FEATURES = 5


class CoefficientDisplay:
    """A plot of the posterior means and credible intervals of a linear model's weights.

    Make one with `from_estimator`. Below, K is the number of classes or outputs.

    Parameters
    ----------
    feature_names : sequence of d str
        The label of each feature.
    mean, low, high : array of shape (d,) or (K, d)
        The posterior means, and the ends of the intervals.
    labels : sequence of K, default=None
        The classes or outputs, for the legend.
    coverage : float, default=0.95
        The probability within each interval. It is shown in the axis label.

    Attributes
    ----------
    shown_ : array of int
        The positions of the features that are drawn, from the top down.
    markers_, intervals_ : list of K matplotlib artists
        The means and the intervals of each class or output.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that were drawn on.
    """

    def __init__(
        self,
        feature_names: Sequence[str],
        mean: Array,
        low: Array,
        high: Array,
        *,
        labels: Sequence[Any] | None = None,
        coverage: float = 0.95,
    ) -> None:
        self.feature_names = feature_names
        self.mean = mean
        self.low = low
        self.high = high
        self.labels = labels
        self.coverage = coverage

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        coverage: float = 0.95,
        top_k: int | str | None = "auto",
        include_intercept: bool = False,
        ax: Any = None,
    ) -> Self:
        """Draw the weights that `summary` lists.

        Parameters
        ----------
        estimator : fitted linear estimator, or a Pipeline, search or FrozenEstimator around one
        coverage : float, default=0.95
            The probability within each central interval.
        top_k : int, "auto" or None, default="auto"
            As in `plot`.
        include_intercept : bool, default=False
            Whether to draw the intercept as a feature. It is often far larger than the weights.
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure.

        Returns
        -------
        CoefficientDisplay
        """
        table = summary(estimator, coverage)
        blocks = table.get("class", table.get("output"))
        labels = None if blocks is None else list(dict.fromkeys(blocks.tolist()))
        # The intercept is removed by position, because a feature may also be called "intercept".
        count = None if include_intercept else final_estimator(estimator).coef_.shape[-1]
        names, mean, low, high = (
            table[key].reshape(len(labels) if labels else 1, -1)[:, :count]
            for key in ("feature", "mean", "low", "high")
        )
        display = cls(list(names[0]), mean, low, high, labels=labels, coverage=coverage)
        return display.plot(ax, top_k=top_k)

    def plot(self, ax: Any = None, *, top_k: int | str | None = "auto") -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure, with a height that suits the features.
        top_k : int, "auto" or None, default="auto"
            The number of features to draw. They are ranked by the absolute mean of their weight,
            divided by the width of its interval. "auto" is 20, or as few as 5 with many classes.
            None draws all.

        Returns
        -------
        self
        """
        mean, low, high = np.atleast_2d(self.mean, self.low, self.high)
        n_blocks, n_features = mean.shape
        if top_k == "auto":
            top_k = min(_AUTO_MAX_FEATURES, max(_AUTO_MIN_FEATURES, _AUTO_INTERVALS // n_blocks))
        count = None if top_k is None else checks.count("top_k", top_k)
        self.shown_ = shown = _ranking(mean, high - low)[:count]
        self.ax_ = ax = get_axes(ax, height=1.2 + shown.size * (0.16 + 0.06 * n_blocks))
        self.figure_ = ax.figure
        self.markers_ = []
        self.intervals_ = []
        rows = np.arange(shown.size)
        for k in range(n_blocks):
            heights = rows + 0.8 * ((k + 0.5) / n_blocks - 0.5)
            shape = _MARKERS[k // _N_COLORS % len(_MARKERS)]
            (marker,) = ax.plot(mean[k, shown], heights, shape, markersize=4)
            self.markers_.append(marker)
            self.intervals_.append(
                ax.hlines(heights, low[k, shown], high[k, shown], color=marker.get_color())
            )
        for row in rows[::2]:
            ax.axhspan(row - 0.5, row + 0.5, color="0.5", alpha=0.08, lw=0, zorder=0)
        ax.axvline(0, color="0.4", lw=0.8, zorder=1)
        ax.set_yticks(rows, [_shortened(str(self.feature_names[i])) for i in shown], **PLAIN_TEXT)
        ax.set_ylim(shown.size - 0.5, -0.5)
        ax.set_xlabel(f"coefficient, with its {percent(self.coverage)} interval", **PLAIN_TEXT)
        if shown.size < n_features:
            ax.set_ylabel(f"top {shown.size} of {n_features} features")
        if self.labels is not None:
            entries = zip(map(str, self.labels), self.markers_, strict=True)
            add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return self


def _ranking(mean: Array, width: Array) -> Array:
    """Return the features' indices, by falling ratio of the absolute mean to the interval's width.

    The ratio does not depend on a feature's units. Point estimates have no width, and are ranked by
    their absolute value.
    """
    size = np.abs(mean)
    ratio = np.divide(size, width, out=np.zeros(size.shape), where=width > 0)
    return np.lexsort((-size.max(axis=0), -ratio.max(axis=0)))


def _shortened(name: str) -> str:
    """Cut the middle out of a long name. A pipeline's names differ most at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
