"""A forest plot of a linear model's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, checks
from sklearn_blr.inspection import final_estimator, summary
from sklearn_blr.plots.shared import (
    LITERAL,
    add_legend,
    axes,
    percent,
)

_MARKERS, _N_COLORS = "osD^v", 10
_LONGEST_NAME = 40


class CoefficientDisplay:
    """The posterior mean and credible interval of a linear model's clearest weights.

    Make one with `from_estimator`. Below, K is the number of classes or outputs.

    Parameters
    ----------
    feature_names : sequence of d str
    mean, low, high : array of shape (d,) or (K, d)
    labels : sequence of K, default=None
        The classes or outputs, for the legend.
    coverage : float, default=0.95
        The share that the intervals hold, for the axis label.

    Attributes
    ----------
    shown_ : array of int
        The positions of the features that are drawn, from the top down.
    markers_, intervals_ : list of K matplotlib artists
    ax_, figure_ : matplotlib Axes and Figure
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
        self.feature_names, self.mean, self.low, self.high = feature_names, mean, low, high
        self.labels, self.coverage = labels, coverage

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
            The share that each central interval holds.
        top_k : int, "auto" or None, default="auto"
            As in `plot`.
        include_intercept : bool, default=False
            Treat the intercept as a feature. It is often far larger than the rest.
        ax : matplotlib Axes, default=None
            None makes a new figure.

        Returns
        -------
        CoefficientDisplay
        """
        table = summary(estimator, coverage)
        blocks = table.get("class", table.get("output"))
        labels = None if blocks is None else list(dict.fromkeys(blocks.tolist()))
        # By position, as a feature may be called "intercept" too.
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
            None makes a new figure, as high as its rows need.
        top_k : int, "auto" or None, default="auto"
            How many features to draw: those with a weight farthest from zero, in widths of its
            interval. "auto" is 20, or as few as 5 with many classes. None draws all.

        Returns
        -------
        self
        """
        mean, low, high = np.atleast_2d(self.mean, self.low, self.high)
        n_blocks, n_features = mean.shape
        if top_k == "auto":
            top_k = min(20, max(5, 45 // n_blocks))
        count = None if top_k is None else checks.count("top_k", top_k)
        self.shown_ = shown = _ranking(mean, high - low)[:count]
        self.ax_ = ax = axes(ax, height=1.2 + shown.size * (0.16 + 0.06 * n_blocks))
        self.figure_, self.markers_, self.intervals_ = ax.figure, [], []
        rows = np.arange(shown.size)
        for k in range(n_blocks):
            heights = rows + 0.8 * ((k + 0.5) / n_blocks - 0.5)
            shape = _MARKERS[k // _N_COLORS % len(_MARKERS)]  # for when the colours repeat
            (marker,) = ax.plot(mean[k, shown], heights, shape, markersize=4)
            self.markers_.append(marker)
            self.intervals_.append(
                ax.hlines(heights, low[k, shown], high[k, shown], color=marker.get_color())
            )
        for row in rows[::2]:
            ax.axhspan(row - 0.5, row + 0.5, color="0.5", alpha=0.08, lw=0, zorder=0)
        ax.axvline(0, color="0.4", lw=0.8, zorder=1)
        ax.set_yticks(rows, [_shortened(str(self.feature_names[i])) for i in shown], **LITERAL)
        ax.set_ylim(shown.size - 0.5, -0.5)
        ax.set_xlabel(f"coefficient, with its {percent(self.coverage)} interval", **LITERAL)
        if shown.size < n_features:
            ax.set_ylabel(f"top {shown.size} of {n_features} features")
        if self.labels is not None:
            entries = zip(map(str, self.labels), self.markers_, strict=True)
            add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return self


def _ranking(mean: Array, width: Array) -> Array:
    """Dividing by the width frees the order of units. Point estimates tie, and go by size."""
    size = np.abs(mean)
    clarity = np.divide(size, width, out=np.zeros(size.shape), where=width > 0)
    return np.lexsort((-size.max(axis=0), -clarity.max(axis=0)))


def _shortened(name: str) -> str:
    """A pipeline's names can squeeze the axes to nothing. They differ most at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
