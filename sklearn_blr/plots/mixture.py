"""Plot a mixture's components over the function of two variables that it was fitted to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, checks, to_host
from sklearn_blr.mixture import Mixture
from sklearn_blr.plots.shared import PLAIN_TEXT, add_legend, get_axes, percent
from sklearn_blr.predictive.arguments import central_levels

# With up to this many components, each is labelled with its weight. More labels would overlap.
_MAX_LABELS = 8
# With more components, only those above this weight are labelled, which is fewer than 20.
_MIN_LABELLED_WEIGHT = 0.05
# The number of shades in the contour plot. More greys would be hard to tell apart.
_N_LEVELS = 14
# Without bounds, the plot extends this many standard deviations around each component, which
# includes practically all of its mass.
_MARGIN_STDS = 4


class MixtureDisplay:
    """A contour plot of a function, darker where it is lower, with an ellipse for each component.

    Make one with `from_result`. Below, C is the number of components.

    Parameters
    ----------
    grid : (x, y), of shapes (m1,) and (m2,)
        The coordinates at which the function was evaluated.
    values : array of shape (m2, m1)
        The objective, or minus the log density. Values that are not finite are left blank.
    weights, means, covariances : arrays of shapes (C,), (C, 2) and (C, 2, 2)
        The parameters of the mixture.
    minima : array of shape (n_minima, 2), default=None
        The points to mark. None marks the means.
    variable_names : two str, default=("x[0]", "x[1]")
        The labels of the axes.

    Attributes
    ----------
    contour_ : matplotlib artist
        The filled contours.
    ellipses_ : list of C matplotlib artists
        The ellipse of each component.
    texts_ : list of matplotlib artists
        The labels of the weights. With more than eight components, only those above 0.05 get one.
    markers_ : matplotlib artist
        The markers of the minima, or of the means if there are no minima.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that were drawn on.
    """

    def __init__(
        self,
        grid: Sequence[Array],
        values: Array,
        weights: Array,
        means: Array,
        covariances: Array,
        *,
        minima: Array | None = None,
        variable_names: Sequence[str] = ("x[0]", "x[1]"),
    ) -> None:
        self.grid = grid
        self.values = values
        self.weights = weights
        self.means = means
        self.covariances = covariances
        self.minima = minima
        self.variable_names = variable_names

    @classmethod
    def from_result(
        cls,
        result: Any,
        fun: Callable[..., Any],
        *,
        args: Any = (),
        vectorized: bool = False,
        limits: Any = None,
        grid_resolution: int = 100,
        coverage: float = 0.9,
        ax: Any = None,
    ) -> Self:
        """Evaluate the function on a grid, and draw the mixture over it.

        Parameters
        ----------
        result : OptimizeResult or Mixture
            The result of `BLRMixtureOptimizer.minimize` or `approximate`. Exactly two variables
            must be free. Any others must be fixed by equal bounds.
        fun : callable
            The function or log density that gave `result`. It is called with NumPy arrays, and only
            within the bounds.
        args : tuple, default=()
            Further arguments for `fun`.
        vectorized : bool, default=False
            As in `minimize`.
        limits : two (low, high) pairs, default=None
            The part of the plane to draw. None extends to the bounds. Where there is no bound, it
            extends a little beyond the components.
        grid_resolution : int, default=100
            The number of points along each axis.
        coverage, ax
            As in `plot`.

        Returns
        -------
        MixtureDisplay
        """
        is_density = isinstance(result, Mixture)
        mixture = result if is_density else getattr(result, "mixture", None)
        if not isinstance(mixture, Mixture):
            raise TypeError(
                "result must come from BLRMixtureOptimizer.minimize or approximate; got "
                f"{type(result).__name__}. For a fitted model, use CoefficientDisplay or "
                "PredictiveBandDisplay."
            )
        if (free := mixture._free).size != 2:
            raise ValueError(
                f"MixtureDisplay draws two free variables, and this result has {free.size}. Fix "
                "any others with equal bounds, or plot the mixture's logpdf or samples."
            )
        # Check `coverage` before the function is called, which may take long.
        central_levels(coverage)
        count = checks.count("grid_resolution", grid_resolution, least=2)
        grid = [np.linspace(low, high, count) for low, high in _plot_limits(mixture, limits)]
        points = np.tile(mixture.means[0], (count**2, 1))
        points[:, free] = np.stack(np.meshgrid(*grid), axis=-1).reshape(-1, 2)
        values = _evaluate(fun, points, args if isinstance(args, tuple) else (args,), vectorized)
        return cls(
            grid,
            (-values if is_density else values).reshape(count, count),
            mixture.weights,
            mixture.means[:, free],
            mixture.covariances[:, free[:, None], free],
            minima=None if is_density else result.xl[:, free],
            variable_names=[f"x[{index}]" for index in free],
        ).plot(ax, coverage=coverage)

    def plot(self, ax: Any = None, *, coverage: float = 0.9) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None makes a new figure.
        coverage : float, default=0.9
            The probability within each component's ellipse. Heavier components are more opaque.

        Returns
        -------
        self
        """
        central_levels(coverage)
        values = np.ma.masked_invalid(self.values)
        if not values.count():
            raise ValueError("The function is finite nowhere on the grid. Choose other limits.")
        # Levels at quantiles suit a function of any scale. Squaring puts more near its minima.
        levels = np.unique(np.quantile(values.compressed(), np.linspace(0, 1, _N_LEVELS + 1) ** 2))
        if levels.size == 1:
            levels = np.append(levels, np.nextafter(levels, np.inf))
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        self.ellipses_ = []
        self.texts_ = []
        greys = [f"{shade:.3f}" for shade in np.linspace(0.62, 0.99, levels.size - 1)]
        self.contour_ = ax.contourf(*self.grid, values, levels=levels, colors=greys)
        angles = np.linspace(0, 2 * np.pi, 101)
        circle = np.sqrt(-2 * np.log1p(-coverage)) * np.stack([np.cos(angles), np.sin(angles)])
        for weight, mean, covariance in zip(
            self.weights, self.means, self.covariances, strict=True
        ):
            variances, directions = np.linalg.eigh(covariance)
            outline = mean + (directions * np.sqrt(variances.clip(0)) @ circle).T
            alpha = 0.1 + 0.35 * weight / max(self.weights)
            self.ellipses_ += ax.fill(*outline.T, facecolor=("C0", alpha), edgecolor="C0")
            if len(self.weights) <= _MAX_LABELS or weight > _MIN_LABELLED_WEIGHT:
                self.texts_.append(
                    ax.annotate(f"{weight:.2f}", mean, (6, 6), textcoords="offset points")
                )
        label, points = ("mean", self.means) if self.minima is None else ("minimum", self.minima)
        (self.markers_,) = ax.plot(*np.transpose(points), "k+", markersize=5)
        ax.set(xlim=(self.grid[0][0], self.grid[0][-1]), ylim=(self.grid[1][0], self.grid[1][-1]))
        ax.set_xlabel(self.variable_names[0], **PLAIN_TEXT)
        ax.set_ylabel(self.variable_names[1], **PLAIN_TEXT)
        ellipse = (f"{percent(coverage)} of a component", self.ellipses_[0])
        add_legend(ax, [ellipse, (label, self.markers_)], ncols=2, fontsize="small")
        return self


def _plot_limits(mixture: Mixture, limits: Any) -> Array:
    """Return the range to draw, as a (low, high) row for each free variable."""
    free = mixture._free
    bounds = np.stack([mixture._lower[free], mixture._upper[free]], axis=1)
    if limits is None:
        means = mixture.means[:, free]
        margin = (
            _MARGIN_STDS * np.sqrt(mixture.covariances[:, free, free]) + np.ptp(means, axis=0) / 4
        )
        around = np.stack([(means - margin).min(axis=0), (means + margin).max(axis=0)], axis=1)
        return np.where(np.isfinite(bounds), bounds, around)
    window = np.asarray(to_host(limits), dtype=np.float64)
    if window.shape == (2, 2):
        window = window.clip(bounds[:, :1], bounds[:, 1:])
        if np.isfinite(window).all() and np.all(window[:, 0] < window[:, 1]):
            return window
    raise ValueError(
        f"limits must be two finite (low, high) pairs that overlap the bounds; got {limits!r}."
    )


def _evaluate(fun: Callable[..., Any], points: Array, args: Any, vectorized: bool) -> Array:
    """Return the function's values ``(n,)`` at `points` ``(n, d)``."""

    def call(x: Array) -> Array:
        value = fun(x, *args)
        # With jac=True, a function returns its gradient too.
        return np.ravel(to_host(value[0] if isinstance(value, tuple) else value))

    values = call(points) if vectorized else np.concatenate([call(point) for point in points])
    if values.size != len(points):
        raise ValueError(
            "fun must return one number for each point. Pass the same value of vectorized as to "
            "minimize or approximate."
        )
    return values.astype(np.float64)
