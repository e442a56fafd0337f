"""The basis of a penalised spline, in which the penalty is an independent normal prior.

The penalty is the integral of the squared second derivative. As a prior, it gives a curve's values
at the knots a known covariance (Wahba, 1990). The basis consists of that covariance's eigenvectors,
each scaled by its standard deviation. Straight lines have no penalty, and are left out.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.terms.covariates import Splines

# A direction with less than this share of the largest prior variance is lost in rounding.
_LEAST_VARIANCE = 1e-13


def penalized_splines(column: int, knots: Array, *, is_periodic: bool) -> Splines:
    """Return the basis, smoothest first. Standard normal weights give a curve of about size 1.

    The last knot of a periodic basis is one period after the first.
    """
    x = (knots - knots[0]) / (knots[-1] - knots[0])
    x = x[:-1] if is_periodic else x
    distances = np.abs(x[:, None] - x)
    covariance = -((distances * (1 - distances)) ** 2) if is_periodic else distances**3
    unpenalized = np.vander(x, 1 if is_periodic else 2)
    rest = np.linalg.qr(unpenalized, mode="complete")[0][:, unpenalized.shape[1] :]
    variances, vectors = np.linalg.eigh(rest.T @ covariance @ rest)
    kept = np.flatnonzero(variances > _LEAST_VARIANCE * variances[-1])[::-1]
    heights = rest @ vectors[:, kept] * np.sqrt(x.size * variances[kept] / variances.sum())
    # An eigenvector's sign depends on rounding. Fixing it makes the weights repeatable.
    heights *= np.where(np.exp(x) @ heights < 0, -1.0, 1.0)
    heights = np.vstack([heights, heights[:1]]) if is_periodic else heights
    return Splines(column, knots, heights, is_periodic)


def smoothest_products(first: Splines, second: Splines, count: int) -> tuple[Splines, Splines]:
    """Return the two factors of the `count` products of basis functions with most prior variance.

    A product of two wiggly functions has so little variance that no table could show it.
    """
    sizes = np.outer(*(np.sum(each.heights**2, axis=0) for each in (first, second)))
    # Rounding keeps the order of equal products the same on every machine.
    order = np.argsort(-np.log(sizes).round(6), axis=None, kind="stable")[:count]
    left, right = np.unravel_index(order, sizes.shape)
    return (
        replace(first, heights=first.heights[:, left]),
        replace(second, heights=second.heights[:, right]),
    )
