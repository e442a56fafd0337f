"""The cost that a likelihood's hyperparameters minimise, and its derivatives, from the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data.source import add
from sklearn_blr.likelihoods.learning import (
    DIFFERENCE,
    Coordinates,
    Derivatives,
    Minimum,
    differences,
    minimize_cost,
    stencil,
)
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms


class Learnable(Protocol):
    """What this module needs of an `ObservationModel`."""

    def with_values(self, values: Mapping[str, float]) -> Self: ...

    def terms(self, y: Array, outputs: Array) -> RowTerms: ...

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms: ...

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]: ...


def best_values(model: Learnable, learnt: Coordinates, fits: RowFits) -> Minimum:
    """Return the point of `learnt` that `ObservationModel.updated` moves to."""

    def model_at(point: Array) -> Learnable:
        return model.with_values(learnt.values_at(point))

    def cost(point: Array) -> float:
        losses = _expected_losses if fits.n_effective is None else _laplace_losses
        return losses([model_at(point)], fits)[0] + learnt.hyperprior_derivatives(point)[0]

    def derivatives(point: Array) -> Derivatives:
        if fits.n_effective is None:
            own = model_at(point)
            of_rows = fits.sum(lambda fit: own.value_derivatives(*fit)[:3])
        else:
            losses = _laplace_losses([model_at(point + s) for s in stencil(point.size)], fits)
            gradient, hessian = (matrix @ losses for matrix in differences(point.size))
            of_rows = losses[-1], gradient, hessian.reshape(point.size, -1)
        total, gradient, hessian = add(of_rows, learnt.hyperprior_derivatives(point))
        return total, gradient, hessian

    return minimize_cost(cost, derivatives, learnt)


def differenced_losses(
    model: Learnable, learnt: Coordinates, fit: RowFit, axes: Array | None = None
) -> tuple[Array, Array, Array, Array]:
    """Return what `ObservationModel.value_derivatives` does, by finite differences.

    They are taken along the rows of `axes`, (P, P), which by default are the coordinates' own.
    """
    xp, point, size = namespace(fit.mean), learnt.point, len(learnt.names)
    axes = np.eye(size) if axes is None else axes
    models = (model.with_values(learnt.values_at(point + s)) for s in stencil(size) @ axes)
    terms = [each.expected_terms(fit.y, fit.mean, fit.variance) for each in models]
    losses = xp.stack([fit.weight @ each.loss for each in terms])
    gradient, hessian = (like(matrix, fit.mean) @ losses for matrix in differences(size))
    cross = [terms[k].gradient - terms[size + k].gradient for k in range(size)]
    back = like(np.linalg.inv(axes).T, fit.mean)
    hessian = back.T @ xp.reshape(hessian, (size, size)) @ back
    return losses[-1], gradient @ back, hessian, xp.stack(cross, axis=2) @ back / (2 * DIFFERENCE)


def _expected_losses(models: Sequence[Learnable], fits: RowFits) -> Array:
    """Return each model's expected loss under q, summed over the rows."""

    def block(fit: RowFit) -> tuple[Array, ...]:
        terms = (model.expected_terms(fit.y, fit.mean, fit.variance) for model in models)
        return tuple(fit.weight @ each.loss for each in terms)

    return np.array(fits.sum(block))


def _laplace_losses(models: Sequence[Learnable], fits: RowFits) -> Array:
    """Return minus each model's log evidence by Laplace's approximation, up to a constant.

    Each effective parameter adds half the log of the total curvature to the loss at q's mean. For
    normal noise this gives MacKay's update. An average variance cannot take the place of that term:
    a heavy-tailed loss hardly feels it, and its scale would shrink with the overfitted residuals.
    """

    def block(fit: RowFit) -> tuple[Array, ...]:
        terms = (model.terms(fit.y, fit.mean) for model in models)
        firsts = (
            (t.loss, t.curvature[(slice(None), *[0] * (t.curvature.ndim - 1))]) for t in terms
        )
        return tuple(fit.weight @ part for pair in firsts for part in pair)

    assert fits.n_effective is not None
    losses, curvatures = np.reshape(fits.sum(block), (-1, 2)).T
    return losses + fits.n_effective / 2 * np.log(np.maximum(curvatures, 1e-300))
