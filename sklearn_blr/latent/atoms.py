"""Compare Gaussian fits of a continuous column in which one value fills many rows.

Such a value is called an *atom*, and the zeros of rainfall are an example. A component that shrinks
onto an atom has an arbitrarily high density there, so its likelihood beats that of any real
clusters. Runs are therefore compared as if each component gave each atom a probability, and had a
Gaussian for the column's other values. EM can also slide from real clusters onto an atom, so one
run has a lower bound on that column's variances.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import xlogy

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.latent.gaussians import GaussianComponents
from sklearn_blr.latent.rounding import TINY_COUNT
from sklearn_blr.latent.separation import Q
from sklearn_blr.latent.spacing import Atoms

# The bound, as a share of the column's variance. The peak then gains at most 0.35 nats for each row
# at the atom, which is about what it costs to tell those rows from the others.
_BOUND_SHARE = 0.5


def with_atom_bounds(atoms: tuple[Atoms, ...], q: Q) -> Q:
    """Return the start q with bounds that keep its components from shrinking onto the `atoms`."""
    gaussians = q.gaussians
    assert gaussians is not None
    bounds = _bounds(gaussians)
    for each in atoms:
        bounds[each.column] = max(bounds[each.column], _BOUND_SHARE * each.variance)
    return q.with_gaussians(replace(gaussians, least_variances=bounds))


def _bounds(gaussians: GaussianComponents) -> Array:
    """Return a copy of the lower bounds on the variances, with 0 where there is none."""
    bounds = gaussians.least_variances
    return np.zeros_like(gaussians.floor) if bounds is None else bounds.copy()


def atom_correction(
    atoms: tuple[Atoms, ...],
    gaussians: GaussianComponents,
    rows: Source,
    responsibilities: Callable[[Batch], Array],
    hint: BlockHint,
) -> float:
    """Return the change in the total log-likelihood if the atoms had probabilities.

    The `responsibilities` (K, n) of each block stay fixed. Each parameter of these columns pays the
    penalty of BIC, so a component that holds only an atom wins if the fits are otherwise as good.
    """
    device = rows.device
    means, values = device.move(gaussians.means), [device.move(each.values) for each in atoms]

    def block_sums(batch: Batch) -> tuple[Array, ...]:
        shares = responsibilities(batch) * batch.weight
        xp, sums = namespace(shares), []
        for (column, *_), own in zip(atoms, values, strict=True):
            x = as_float(device.move(batch.X[:, column]))
            is_atom = as_float(x[:, None] == own)
            others, errors = shares * (1 - xp.sum(is_atom, axis=1)), x - means[:, column, None]
            moments = [
                xp.sum(part, axis=1) for part in (others, others * errors, others * errors**2)
            ]
            sums.append(xp.concat([xp.stack(moments, axis=1), shares @ is_atom], axis=1))
        return tuple(sums)

    totals = rows.sum(block_sums, hint)
    cost = math.log1p(rows.total_weight) / 2
    return sum(
        _change(each, gaussians, sums, cost) for each, sums in zip(atoms, totals, strict=True)
    )


def _change(atoms: Atoms, gaussians: GaussianComponents, sums: Array, cost: float) -> float:
    """Return one column's part of `atom_correction`. Each parameter has this `cost`.

    Each row of `sums` has a component's three moments of the other values around its mean, and then
    its count of each atom.
    """
    (n_others, first, second), n_atoms = sums[:, :3].T, sums[:, 3:]
    mean = gaussians.means[:, atoms.column]
    variance = gaussians.covariances.variances[:, atoms.column]
    counts = np.column_stack([n_others, n_atoms])
    totals = counts.sum(axis=1)
    squares = second + np.sum(n_atoms * (atoms.values - mean[:, None]) ** 2, axis=1)
    as_fitted = -(totals * np.log(2 * np.pi * variance) + squares / variance) / 2

    divisor = n_others + TINY_COUNT
    bound = _bounds(gaussians)[atoms.column]
    own_variance = second / divisor - (first / divisor) ** 2
    if bound >= _BOUND_SHARE * atoms.variance:
        # The bound blurs this column, so such a run has to win by the other columns alone.
        centers = mean + first / divisor
        spread = (centers - np.average(centers, weights=divisor)) ** 2
        own_variance = np.average(own_variance + spread, weights=divisor)
    own_variance = np.maximum(own_variance, gaussians.floor[atoms.column] + bound)
    # Two rows or fewer would only give the Gaussian of the other values a peak of its own.
    own_variance = np.where(n_others > 2, own_variance, np.maximum(own_variance, variance.max()))
    of_others = -n_others * (np.log(2 * np.pi * own_variance) + 1) / 2
    of_choices = xlogy(counts, counts / (totals[:, None] + TINY_COUNT)).sum()
    n_parameters = np.sum(counts > 0.5) + 2 * np.sum(n_others > 0.5)
    return float(of_choices + np.sum(of_others - as_fitted) - cost * n_parameters)
