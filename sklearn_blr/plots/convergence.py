"""Plot the objective against the iterations of a fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inspection import final_estimator
from sklearn_blr.plots.shared import add_legend, get_axes, join_label

# A curve with more points than this is drawn without markers, which would overlap.
_MAX_MARKERS = 40


class ConvergenceDisplay:
    """A plot of the objective after each update or epoch.

    Make one with `from_estimator`.

    Parameters
    ----------
    loss_curves : list of 1-D arrays
        The objective's values. A mixture has a curve for each component that was fitted separately.
    converged : bool, default=None
        Whether the fit converged. It is shown in the legend.

    Attributes
    ----------
    lines_ : list of matplotlib artists
        The curves, which all have the same colour.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that were drawn on.
    """

    def __init__(self, loss_curves: Sequence[Array], *, converged: bool | None = None) -> None:
        self.loss_curves = loss_curves
        self.converged = converged

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, excess: bool = False, name: str | None = None, ax: Any = None
    ) -> Self:
        """Draw the final estimator's `loss_curve_`, or those of a mixture's components.

        Parameters
        ----------
        estimator : fitted estimator, Pipeline, search or FrozenEstimator
        excess, name, ax
            As in `plot`.

        Returns
        -------
        ConvergenceDisplay
        """
        final = final_estimator(estimator)
        components = [final] if hasattr(final, "loss_curve_") else getattr(final, "estimators_", [])
        # Components that were fitted jointly share one curve.
        curves = dict.fromkeys(
            tuple(getattr(component, "loss_curve_", ())) for component in components
        )
        if not any(curves):
            raise ValueError(
                f"This {type(final).__name__} has recorded no loss_curve_. Pass an estimator after "
                "its fit, or a search with refit=True."
            )
        converged = getattr(final, "converged_", None)
        display = cls([np.array(curve) for curve in curves], converged=converged)
        return display.plot(ax, excess=excess, name=name)

    def plot(self, ax: Any = None, *, excess: bool = False, name: str | None = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure.
        excess : bool, default=False
            Whether to draw each curve minus its lowest value, on a log scale. This makes the last
            steps visible. The lowest value itself is left out.
        name : str, default=None
            The model's name in the legend.

        Returns
        -------
        self
        """
        curves = [np.asarray(curve, dtype=np.float64) for curve in self.loss_curves]
        if excess:
            curves = [np.where(c > c.min(), c - c.min(), np.nan) for c in curves]
            if all(np.isnan(curve).all() for curve in curves):
                raise ValueError("The objective has only one value to draw. Use excess=False.")
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        self.lines_ = []
        color = None
        for curve in curves:
            marker = "o" if curve.size <= _MAX_MARKERS else None
            (line,) = ax.plot(np.arange(curve.size) + 1, curve, marker=marker, ms=4, color=color)
            self.lines_.append(line)
            color = line.get_color()
        if excess:
            ax.set_yscale("log")
        if ax.get_xscale() == "linear":
            ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ylabel = "objective above its lowest value" if excess else "objective"
        ax.set(xlabel="update or epoch", ylabel=ylabel)
        status = {True: "converged", False: "not converged", None: None}[self.converged]
        if label := join_label(name, status):
            add_legend(ax, [(label, self.lines_[0])])
        return self
