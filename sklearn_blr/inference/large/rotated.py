"""The implicit covariance in the eigenbasis of X'X, for many classes on dense features.

All classes see the same rows, so one rotation makes all their precisions nearly diagonal. The basis
is orthogonal after the columns are divided by their prior sds. A prior with one scale therefore
stays diagonal in it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, namespace, to_host
from sklearn_blr.backend.linalg import weighted_gram
from sklearn_blr.data import BlockHint
from sklearn_blr.families.covariance import LowRankCovariance
from sklearn_blr.inference.large.implicit import Implicit, Precision
from sklearn_blr.inference.large.rows import EvaluatedRows
from sklearn_blr.inference.large.structure import Inverse, Inverter
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors.features import FeaturePrior


@dataclass(frozen=True)
class Rotated:
    """The `LargeStructure` whose `inner` one works on the coordinates of a `basis` (d, d)."""

    inner: Implicit
    basis: Array  # on the device of the rows
    dual_basis: Array  # the transposed inverse of the `basis`
    log_det: float  # of the `basis`

    @classmethod
    def of(cls, problem: Problem, inner: Implicit) -> Rotated:
        """Find the basis in one pass. `inner` is given for the weights themselves."""
        device = problem.rows.device
        design, shrunk = problem.scaling.design.to(device), problem.prior.shrunk
        (gram,) = problem.rows.sum(
            lambda batch: (weighted_gram(design.rows(batch.X), batch.weight),),
            BlockHint(16 * design.width, design.width),
        )
        if problem.past is not None:  # Its curvature stands in for the discarded rows' Gram matrix.
            unit = np.tile(np.eye(design.width), problem.likelihood.n_outputs)
            past = unit @ problem.past.site.curvature.times_rows(unit).T
            gram += past * (
                problem.past.weight * np.trace(gram) / problem.rows.total_weight / np.trace(past)
            )
        block, stds = np.ix_(shrunk > 0, shrunk > 0), shrunk[shrunk > 0, None] ** -0.5
        vectors = to_host(device.xp.linalg.eigh(device.move(stds * gram[block] * stds.T))[1])
        basis, dual_basis = np.eye(design.width), np.eye(design.width)
        basis[block], dual_basis[block] = stds * vectors, vectors / stds
        return cls(
            replace(inner, chosen=basis.T @ inner.chosen, known=dual_basis.T @ inner.known),
            device.move(basis),
            device.move(dual_basis),
            float(np.log(stds).sum()),
        )

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        basis, move = self.basis, rows.device.move
        diagonal, squares = move(rows.diagonal(basis)), basis**2

        def times(columns: Array) -> Array:
            return _rotate(basis.T, rows.times(_rotate(basis, columns)))

        def invert(features: FeaturePrior, scale: Array, is_final: bool) -> Inverse:
            prior = features.precisions_at(1.0).reshape(-1, features.width)
            precision = Precision.of(times, diagonal, move(prior) @ squares, scale)
            inverse = self.inner.inverse(precision, is_final=is_final)
            inner = inverse.covariance
            assert isinstance(inner, LowRankCovariance)
            root, dual = _rotate(basis, inner.root), _rotate(self.dual_basis, inner.dual)
            return inverse._replace(
                covariance=replace(inner, root=root, dual=dual, basis=basis),
                # These are right only in their sum, which is all that one scale is learnt from.
                variances=to_host(move(inverse.variances) @ squares.T),
                log_det=inverse.log_det - 2 * rows.n_outputs * self.log_det,
            )

        return invert


def _rotate(matrix: Array, columns: Array) -> Array:
    """Return ``matrix @ columns``, for columns (K, d, m), by one large product."""
    return namespace(columns).tensordot(columns, matrix, axes=((1,), (1,))).mT
