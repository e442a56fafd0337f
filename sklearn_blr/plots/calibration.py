"""Plot how well predicted probabilities and intervals match the observed frequencies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.stats import binom
from sklearn.calibration import calibration_curve

from sklearn_blr.backend import Array, checks, to_host
from sklearn_blr.inspection import predict_dist
from sklearn_blr.plots.shared import add_legend, get_axes, join_label, refuse_dask
from sklearn_blr.predictive import ClassDistribution, RegressionDistribution
from sklearn_blr.predictive.arguments import one_per_row

_AXIS_LABELS = {
    "coverage": ("stated coverage of the central interval", "share of y inside it"),
    "pit": ("predictive cdf at y", "density"),
    "reliability": ("predicted probability", "observed frequency"),
}
# The coverage curve is drawn in steps of 2%, which look smooth at the usual size of a figure.
_COVERAGES = np.linspace(0, 1, 51)


class CalibrationDisplay:
    """A plot of the calibration of predictive distributions.

    For a regressor, it shows the coverage of intervals, or a histogram of the probability integral
    transform (PIT), which is the predictive cdf at y. For a classifier, it shows reliability.

    Make one with `from_estimator` or `from_predictions`, on rows that the model was not fitted on.

    Parameters
    ----------
    predicted, observed : list of 1-D arrays
        Each list has one array for every curve. For "coverage", they hold the stated and the actual
        coverage. For "pit", they hold the centres of equal bins and their densities. For
        "reliability", they hold each bin's mean probability and the class's frequency in the bin.
    kind : {"coverage", "pit", "reliability"}
        The type of plot.
    labels : sequence, default=None
        The class of each curve. None means that there is one curve.
    n_samples : int, default=None
        The number of rows. If it is given, "coverage" and "pit" shade a pointwise 95% interval for
        the curve of a perfectly calibrated model.

    Attributes
    ----------
    lines_ : list of matplotlib artists
        The curves.
    reference_line_ : matplotlib artist
        The line of perfect calibration.
    chance_band_ : matplotlib artist or None
        The shaded 95% interval, if it was drawn.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that were drawn on.
    """

    def __init__(
        self,
        predicted: Sequence[Array],
        observed: Sequence[Array],
        *,
        kind: str,
        labels: Sequence[Any] | None = None,
        n_samples: int | None = None,
    ) -> None:
        self.predicted = predicted
        self.observed = observed
        self.kind = kind
        self.labels = labels
        self.n_samples = n_samples

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        kind: str = "auto",
        n_bins: int = 10,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Compare the predictions for X with y.

        Parameters
        ----------
        estimator : fitted estimator, Pipeline, search or FrozenEstimator
        X : array, data frame or sparse matrix of shape (n, n_features)
        y, kind, n_bins, strategy, name, ax
            As in `from_predictions`.

        Returns
        -------
        CalibrationDisplay
        """
        refuse_dask(X)
        dist = predict_dist(estimator, X)
        return cls.from_predictions(
            y, dist, kind=kind, n_bins=n_bins, strategy=strategy, name=name, ax=ax
        )

    @classmethod
    def from_predictions(
        cls,
        y: Any,
        dist: RegressionDistribution | ClassDistribution,
        *,
        kind: str = "auto",
        n_bins: int = 10,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Compare predictive distributions with y.

        Parameters
        ----------
        y : array of shape (n,)
        dist : RegressionDistribution or ClassDistribution
            The result of `predict_dist`.
        kind : {"auto", "coverage", "pit", "reliability"}, default="auto"
            "auto" is "coverage" for a regressor and "reliability" for a classifier. With three or
            more classes, each gets a one-versus-rest curve.
        n_bins : int, default=10
            The number of bins for "pit" and "reliability".
        strategy : {"uniform", "quantile"}, default="uniform"
            Whether the bins for "reliability" have equal widths or equal numbers of rows.
        name : str, default=None
            The model's name in the legend.
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure.

        Returns
        -------
        CalibrationDisplay
        """
        kind = _read_kind(kind, dist)
        n_bins = checks.count("n_bins", n_bins)
        y = one_per_row(y, len(dist))
        labels = None
        if isinstance(dist, ClassDistribution):
            dist.logpdf(y)  # This raises an error for labels that the model does not know.
            # With two classes, the first probability is redundant.
            drawn = slice(int(len(dist.classes) == 2), None)
            labels = dist.classes[drawn].tolist()
            columns = to_host(dist.mean()).T[drawn]
            curves = [
                calibration_curve(y == label, column, n_bins=n_bins, strategy=strategy)
                for label, column in zip(labels, columns, strict=True)
            ]
            observed, predicted = map(list, zip(*curves, strict=True))
        elif kind == "pit":
            edges = np.linspace(0, 1, n_bins + 1)
            predicted = [(edges[:-1] + edges[1:]) / 2]
            observed = [n_bins * np.diff(_pit_cdf(dist, y, edges))]
        else:
            below, up_to = _pit_cdf(dist, y, np.stack([1 - _COVERAGES, 1 + _COVERAGES]) / 2)
            predicted = [_COVERAGES.copy()]
            observed = [up_to - below]
        display = cls(predicted, observed, kind=kind, labels=labels, n_samples=len(y))
        return display.plot(ax, name=name)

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
        xlabel, ylabel = _AXIS_LABELS[self.kind]
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        self.lines_ = []
        self.chance_band_ = None
        is_histogram = self.kind == "pit"
        (self.reference_line_,) = ax.plot([0, 1], [int(is_histogram), 1], "--", color="0.4", lw=1)
        entries = [("calibrated", self.reference_line_)]
        if (n := self.n_samples) and self.kind != "reliability":
            x = np.array([0, 1]) if is_histogram else self.predicted[0]
            scale = len(self.predicted[0]) if is_histogram else 1
            low, high = binom.interval(0.95, n, 1 / scale if is_histogram else x)
            self.chance_band_ = ax.fill_between(
                x, low * scale / n, high * scale / n, color="0.5", alpha=0.15, lw=0
            )
            entries.append(("95% by chance", self.chance_band_))
        labels = [None] if self.labels is None else [f"y = {label}" for label in self.labels]
        for x, height, label in zip(self.predicted, self.observed, labels, strict=True):
            if is_histogram:
                edges = np.linspace(0, 1, len(x) + 1)
                (line,) = ax.plot(edges, [*height, height[-1]], drawstyle="steps-post")
                ax.update_datalim([(0, 0)])
            else:
                (line,) = ax.plot(x, height, "o-" if self.kind == "reliability" else "-", ms=4)
            self.lines_.append(line)
            entries.append((join_label(name, label) or "model", line))
        ax.set(xlabel=xlabel, ylabel=ylabel)
        add_legend(ax, entries)
        return self


def _read_kind(kind: str, dist: Any) -> str:
    """Check that `kind` suits the type of `dist`, and resolve "auto"."""
    if not isinstance(dist, RegressionDistribution | ClassDistribution):
        raise TypeError(
            f"dist must be what predict_dist gives for rows in memory; got {type(dist).__name__}. "
            "For bare probabilities, use sklearn.calibration.CalibrationDisplay."
        )
    is_classes = isinstance(dist, ClassDistribution)
    task, kinds = (
        ("classifier", ["reliability"]) if is_classes else ("regressor", ["coverage", "pit"])
    )
    if kind not in ("auto", *kinds):
        raise ValueError(f"For a {task}, kind must be one of {['auto', *kinds]}; got {kind!r}.")
    return kinds[0] if kind == "auto" else kind


def _pit_cdf(dist: RegressionDistribution, y: Array, levels: Array) -> Array:
    """Return the share of rows whose probability integral transform is at most each level.

    For a discrete y, the transform is distributed uniformly over the cdf's jump at y. This is the
    expectation of the randomised transform, so the result is uniform for a calibrated model.
    """
    y = y.astype(np.float64)
    top, bottom = (to_host(dist.cdf(at)).astype(np.float64) for at in (y, np.nextafter(y, -np.inf)))

    def share(level: float) -> float:
        within = (bottom < level) & (level < top)
        partial = (level - bottom[within]) / (top[within] - bottom[within])
        return (np.count_nonzero(top <= level) + partial.sum()) / len(y)

    # A cdf that underflows to zero still belongs to the first bin.
    return np.where(levels > 0, np.vectorize(share)(levels), 0.0)
