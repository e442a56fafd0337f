"""The objective over the course of a fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inspection import final_estimator
from sklearn_blr.plots.shared import add_legend, axes, joined

_MOST_MARKERS = 40


class ConvergenceDisplay:
    """The objective after each update or epoch.

    Make one with `from_estimator`.

    Parameters
    ----------
    loss_curves : list of 1-D arrays
        One, or one for each component of a mixture that was fitted on its own.
    converged : bool, default=None
        For the legend.

    Attributes
    ----------
    lines_ : list of matplotlib artists
        One for each curve, all in one colour.
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(self, loss_curves: Sequence[Array], *, converged: bool | None = None) -> None:
        self.loss_curves, self.converged = loss_curves, converged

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
        parts = [final] if hasattr(final, "loss_curve_") else getattr(final, "estimators_", [])
        # Components that were fitted jointly share one curve.
        curves = dict.fromkeys(tuple(getattr(part, "loss_curve_", ())) for part in parts)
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
            None makes a new figure.
        excess : bool, default=False
            Draw how far each curve is above its lowest value, on a log scale, which shows the late
            steps. The lowest value itself is left out.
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
        self.ax_ = ax = axes(ax)
        self.figure_, self.lines_, color = ax.figure, [], None
        for curve in curves:
            marker = "o" if curve.size <= _MOST_MARKERS else None
            (line,) = ax.plot(np.arange(curve.size) + 1, curve, marker=marker, ms=4, color=color)
            self.lines_.append(line)
            color = line.get_color()
        if excess:
            ax.set_yscale("log")
        if ax.get_xscale() == "linear":
            ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ylabel = "objective above its lowest value" if excess else "objective"
        ax.set(xlabel="update or epoch", ylabel=ylabel)
        verdict = {True: "converged", False: "not converged", None: None}[self.converged]
        if label := joined(name, verdict):
            add_legend(ax, [(label, self.lines_[0])])
        return self
