"""What a model needs of a likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from sklearn.base import BaseEstimator

from sklearn_blr.backend import Array, as_float, namespace, place_of
from sklearn_blr.expectations import hermite_rule
from sklearn_blr.sources import Source

_NODES_UP_TO_VARIANCE = ((1e-10, 2), (1e-3, 4), (0.03, 8), (0.3, 16), (math.inf, 40))
_NORMAL_IQR = 1.349


class Likelihood(BaseEstimator):
    """Subclass this, and define ``loss(self, y, f)``, to fit any loss.

    `loss` takes two 1-D arrays, the targets and the model's outputs, and returns each row's loss.
    It needs no derivative and may have kinks. A classifier's y is 0 or 1.

    Attributes
    ----------
    link : "identity" or "log", default="identity"
        For a regressor: whether the prediction is f or exp(f).
    calibrate : bool, default=True
        Take the posterior's width from how the rows' gradients vary, and not from the loss's
        arbitrary scale. Set it to False if the loss is exactly minus a log-likelihood.
    """

    link: ClassVar[str] = "identity"
    calibrate: ClassVar[bool] = True


class RowTerms(NamedTuple):
    """Each row's loss ``(n,)``, and its gradient ``(n, outputs)`` and curvature in the outputs.

    The curvature is ``(n, outputs, outputs)`` for a loss that is `joint`, else ``(n, outputs)``.
    Where that leaves out how the outputs interact, `coupling` holds what `RowLoss.product` needs.
    """

    loss: Array
    gradient: Array
    curvature: Array
    coupling: Array | None = None


class RowLoss(Protocol):
    """Minus the log-likelihood of a row as a function of its outputs. It sees no X."""

    # By how many nats a sum of expected losses may disagree with its own derivatives.
    slack: ClassVar[float] = 0.0
    # Whether the loss is a log density, and so has no zero that a perfect fit would reach.
    is_density: ClassVar[bool] = False
    # Where they are constant: the slopes of each output's log curvature (rows) in the outputs.
    curvature_slopes: ClassVar[tuple[tuple[float, ...], ...]] = ()

    @property
    def n_outputs(self) -> int:
        return 1

    @property
    def width(self) -> float:
        """The distance in the output over which the curvature changes: 0 at a kink."""
        return 1.0

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        """The terms at the given outputs: the delta method.

        Where the loss's own curvature could be negative or zero, a typical one stands in.
        """

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        """The terms averaged over Gaussian outputs; `variance` is shaped like the curvature.

        The curvature is twice the derivative of the expected loss in the variance. A float32
        `variance` allows the costly work to be float32 too; the terms are float64.
        """

    def product(self, coupling: Array, direction: Array) -> Array:
        """Each row's curvature matrix times a direction ``(n, outputs)``."""
        return coupling * direction

    def first_output(self, rows: Source) -> float:
        """Where every output starts."""
        return 0.0


def log_misfit(loss: RowLoss, mean_loss: float) -> float:
    """The log of something like a residual variance, to compare two fits by."""
    return 2 * mean_loss if loss.is_density else math.log(max(mean_loss, 1e-300))


def one_output(loss: Array, gradient: Array, curvature: Array) -> RowTerms:
    return RowTerms(loss, gradient[:, None], curvature[:, None])


def by_nodes(
    function: Callable[[Array], Sequence[Array]], mean: Array, variance: Array, width: float
) -> RowTerms:
    """The expected terms of a smooth loss. `function` gives it and its slope at ``(nodes, n)``.

    The curvature is the exact derivative of the sum over nodes, so that steps descend that sum.
    """
    xp = namespace(mean)
    std = xp.sqrt(xp.maximum(as_float(variance[:, 0]), (1e-6 * width) ** 2))
    # A device takes the most nodes sooner than it is asked how many it needs.
    widest = (float(xp.max(std)) / width) ** 2 if place_of(std).is_host else math.inf
    n_nodes = next((count for limit, count in _NODES_UP_TO_VARIANCE if widest <= limit), 2)
    nodes, weights = hermite_rule(n_nodes, mean)
    loss, slope, *_ = function(mean[:, 0] + nodes[:, None] * std)
    return one_output(weights @ loss, weights @ slope, (weights * nodes) @ slope / std)


def weighted_quantiles(values: Array, weight: Array, levels: Sequence[float]) -> list[float]:
    return np.quantile(values, levels, weights=weight, method="inverted_cdf").tolist()


def target_quantile(rows: Source, level: float) -> float:
    return weighted_quantiles(*rows.distribution(lambda batch: batch.y), [level])[0]


def robust_spread(values: Array, weight: Array) -> float:
    """A normal's sd from the quartiles or, where those are tied, from the mean deviation."""
    low, middle, high = weighted_quantiles(values, weight, (0.25, 0.5, 0.75))
    deviations = np.abs(values - middle)
    tied = np.average(deviations <= 1e-3 * (high - low), weights=weight)
    if high > low and tied < 0.5:
        return (high - low) / _NORMAL_IQR
    return math.sqrt(math.pi / 2) * float(np.average(deviations, weights=weight))
