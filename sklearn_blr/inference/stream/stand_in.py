"""The loss that a linear model's discarded rows would have if each of their cells were Gaussian.

A site is a quadratic, and so is right only near the weights that it was made at. This *stand-in*
is less exact there, but it can be evaluated at any weights. `past.moved` uses it to carry a site to
new weights.

Within a cell, a row's outputs and its y are a few linear functions of the row. So the expected loss
is a low-dimensional integral, over the same *nodes* for every cell. Given those functions, the rest
of the row is Gaussian, and its part of the gradient and the curvature has a closed form.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from sklearn_blr.backend import HOST, Array, as_float, is_sparse, to_host
from sklearn_blr.backend.quadrature import hermite_rule, normal_points
from sklearn_blr.data import Rows
from sklearn_blr.data.cells import Cells
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.data.target import values_of
from sklearn_blr.families.covariance import Dense, DenseMatrix
from sklearn_blr.inference.stream.cell_targets import cell_values, target_of_cells
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import Traits

# The nodes along each dimension of a product rule, by the number of dimensions. Well separated
# classes have their loss in the tails, so one dimension gets many.
_NODES_PER_DIMENSION = {1: 24, 2: 9}
_LEAST_POINTS, _POINTS_PER_DIMENSION = 64, 8  # of the quasi-Monte Carlo rule in more dimensions
# Nodes would miss the corner of a loss that is not smooth. So this share of a cell's variance is
# left out of them, and the likelihood integrates over it.
_SMOOTHED_SHARE = 0.25
_LEAST_EIGENVALUE = 1e-12  # as a share of the largest. A smaller variance is rounding.


def cell_columns(rows: Rows, traits: Traits, *, keeps_sparse: bool) -> Array:
    """Return what the cells summarise: X, then any offset, and then a regressor's y."""
    X, y, _, offset = (None if part is None else to_host(part) for part in rows.parts)
    assert X is not None
    extras = [] if offset is None else [values_of(offset)[:, None]]
    if not traits.is_for_classes:
        extras.append(cell_values(y, traits)[:, None])
    if is_sparse(X) and keeps_sparse:
        return sparse.hstack([sparse.csr_array(X, dtype=float), *extras], format="csr")
    return np.hstack([as_float(X.toarray() if is_sparse(X) else X), *extras])


def output_functions(weights: Array, scaling: Scaling, traits: Traits, size: int) -> Array:
    """Return the linear functions (R, `size`) of a cell's columns that a row's loss depends on.

    These are the slopes of the K outputs, for `weights` (K, width), and then a regressor's y.
    """
    n_features, is_regressor = scaling.columns.mean.size, not traits.is_for_classes
    functions = np.zeros((len(weights) + is_regressor, size))
    functions[: len(weights), :n_features] = weights[:, :n_features] / scaling.design.scale
    functions[0, n_features : size - is_regressor] = 1.0  # The offset, if there is one.
    functions[len(weights) :, -1] = 1 / scaling.target_scale
    return functions


@lru_cache(maxsize=8)
def _standard_nodes(n_dimensions: int) -> tuple[Array, Array]:
    """Return points (N, n_dimensions) and weights (N,) for a standard normal."""
    if n_dimensions not in _NODES_PER_DIMENSION:
        wanted = max(_LEAST_POINTS, _POINTS_PER_DIMENSION * n_dimensions)
        return normal_points(n_dimensions, 2 ** math.ceil(math.log2(wanted)))
    points, weights = (
        np.stack(np.meshgrid(*[each] * n_dimensions), axis=-1).reshape(-1, n_dimensions)
        for each in hermite_rule(_NODES_PER_DIMENSION[n_dimensions], np.zeros(1))
    )
    return points, weights.prod(axis=1)


@dataclass(frozen=True)
class StandIn:
    """The C cells' loss at the `weights` (K outputs, width), on the scaled problem.

    Each cell has N nodes in the R dimensions of `output_functions`.
    """

    cells: Cells
    scaling: Scaling
    likelihood: ObservationModel
    weights: Array

    @cached_property
    def _functions(self) -> Array:
        size = self.cells.means.shape[1]
        return output_functions(self.weights, self.scaling, self.likelihood.traits, size)

    def _covariances_with(self, cell: int) -> Array:
        """Return the covariances (R, D) of the functions with the columns, in one cell."""
        return (
            self._shared if self.cells.kind == "tied" else self.cells.times(cell, self._functions)
        )

    @cached_property
    def _shared(self) -> Array:
        return self.cells.times(0, self._functions)

    @cached_property
    def _covariances(self) -> Array:
        """The covariance (C, R, R) of the functions in each cell."""
        cells = range(self.cells.counts.size)
        return np.stack([self._covariances_with(cell) @ self._functions.T for cell in cells])

    @property
    def _smoothed_share(self) -> float:
        traits = self.likelihood.traits
        return 0.0 if traits.smooth or traits.link in ("log", "logit") else _SMOOTHED_SHARE

    @cached_property
    def _duals(self) -> Array:
        """Each node's deviation from its cell's mean is this (C, N, R) times `_covariances_with`.

        The root is the symmetric one, so that nearby weights get nearby nodes and their errors
        cancel.
        """
        values, vectors = np.linalg.eigh(self._covariances)
        values = np.where(values > _LEAST_EIGENVALUE * values[:, -1:] + 1e-100, values, np.inf)
        inverse_roots = vectors / np.sqrt(values)[:, None, :] @ vectors.mT
        points = _standard_nodes(len(self._functions))[0]
        return math.sqrt(1 - self._smoothed_share) * points @ inverse_roots

    @cached_property
    def _node_weights(self) -> Array:
        return np.outer(self.cells.counts, _standard_nodes(len(self._functions))[1]).ravel()

    @cached_property
    def _mean_rows(self) -> Array:
        """The cells' means as rows of the design matrix, (C, width)."""
        return self.scaling.design.rows(self.cells.means[:, : self.scaling.columns.mean.size])

    @cached_property
    def _residual(self) -> Array:
        """The combination (R,) of the functions that a loss with a corner depends on."""
        return np.array([1.0, -1.0])[: len(self._functions)]

    @cached_property
    def _nodes(self) -> tuple[Array, Array, Array]:
        """Each node's y, (C N,), and the mean and the variance of its outputs, (C N, K)."""
        cells, traits, (n_outputs, _) = self.cells, self.likelihood.traits, self.weights.shape
        n_features, n_nodes = self.scaling.columns.mean.size, self._duals.shape[1]
        centers = cells.means[:, n_features:] @ self._functions[:, n_features:].T
        centers[:, :n_outputs] += self._mean_rows @ self.weights.T
        values = (centers[:, None] + self._duals @ self._covariances).reshape(-1, centers.shape[1])
        if traits.is_for_classes:
            y = cells.labels.repeat(n_nodes).astype(float)
        else:
            center = self.scaling.target_center / self.scaling.target_scale
            y = target_of_cells(values[:, -1] - center, cells.labels.repeat(n_nodes), traits)
        variance = np.zeros((len(y), n_outputs))
        if share := self._smoothed_share:
            own = np.maximum(self._residual @ self._covariances @ self._residual, 0.0)
            variance += share * own.repeat(n_nodes)[:, None]
        return y, values[:, :n_outputs], variance

    @cached_property
    def _terms(self) -> RowTerms:
        """The nodes' terms, times their weights. The curvature is of the kind that a site keeps."""
        y, mean, variance = self._nodes
        if self.likelihood.keeps_observed_curvature and self.cells.kind != "diag":
            terms = self.likelihood.expected_terms(y, mean, variance)
        else:
            terms = self.likelihood.terms(y, mean)
        if self._smoothed_share:
            expected = self.likelihood.expected_terms(y, mean, variance)
            terms = expected._replace(curvature=terms.curvature)
        return RowTerms(*((self._node_weights * term.T).T for term in terms[:3]))

    def _by_cell(self, values: Array) -> Array:
        return values.reshape(self.cells.counts.size, -1, *values.shape[1:])

    def _to_design(self, columns: Array) -> Array:
        """Return deviations of the cells' columns, (..., D), as those of the design's."""
        design = self.scaling.design
        scaled = columns[..., : design.scale.size] / design.scale
        return np.pad(scaled, [(0, 0)] * (scaled.ndim - 1) + [(0, int(design.intercept))])

    def _row_sum(self, coefficients: Array, extra: Array = 0.0) -> Array:
        """Return the sum (K, width) of the nodes' rows, times `coefficients` (C N, K).

        Each cell also adds `extra`, (C, K, R), times the covariances of its functions.
        """
        by_cell = self._by_cell(coefficients)
        loadings = by_cell.mT @ self._duals + extra
        deviations = sum(each @ self._covariances_with(c) for c, each in enumerate(loadings))
        return by_cell.sum(axis=1).T @ self._mean_rows + self._to_design(deviations)

    @property
    def loss(self) -> float:
        return float(self._terms.loss.sum())

    @cached_property
    def gradient(self) -> Array:
        """The loss's gradient in the flat weights."""
        extra = 0.0
        if share := self._smoothed_share:  # By Stein's lemma, for the variance left out of nodes.
            curvature = self.likelihood.expected_terms(*self._nodes).curvature[:, 0]
            totals = self._by_cell(self._node_weights * curvature).sum(axis=1)
            extra = share * totals[:, None, None] * self._residual
        return self._row_sum(self._terms.gradient, extra).ravel()

    @cached_property
    def _cell_curvatures(self) -> Array:
        """The sum of each cell's curvatures in the outputs, as matrices (C, K, K)."""
        totals = self._by_cell(self._terms.curvature).sum(axis=1)
        return totals if self.likelihood.is_joint else totals[..., None] * np.eye(totals.shape[1])

    @cached_property
    def totals(self) -> Array:
        """The sum of all rows' curvatures in each output, (K,)."""
        return np.linalg.diagonal(self._cell_curvatures).sum(axis=0)

    @cached_property
    def _node_moments(self) -> Array:
        """The second moment (C, R, R) of each cell's `_duals`."""
        return (self._duals.mT * _standard_nodes(len(self._functions))[1]) @ self._duals

    def times(self, vector: Array) -> Array:
        """Multiply a flat `vector` by the loss's curvature."""
        cells, direction = self.cells, vector.reshape(self.weights.shape)
        size, traits = cells.means.shape[1], self.likelihood.traits
        slopes = output_functions(direction, self.scaling, traits, size)[: len(direction)]
        slopes[:, self.scaling.columns.mean.size :] = 0.0
        cross = np.stack([self._covariances_with(c) @ slopes.T for c in range(cells.counts.size)])
        changes = (self._mean_rows @ direction.T)[:, None] + self._duals @ cross
        changes, curvature = changes.reshape(-1, len(direction)), self._terms.curvature
        products = (
            (curvature @ changes[..., None])[..., 0]
            if self.likelihood.is_joint
            else curvature * changes
        )
        # The rest of each row has the cell's covariance, less the part that the nodes have.
        in_nodes = self._cell_curvatures @ cross.mT @ self._node_moments
        whole = sum(cells.times(c, each @ slopes) for c, each in enumerate(self._cell_curvatures))
        return (self._row_sum(products, -in_nodes) + self._to_design(whole)).ravel()

    def matrix(self, structure: Dense) -> DenseMatrix:
        """Return the loss's curvature. The cells must have covariance matrices."""
        (n_outputs, width), n_cells = self.weights.shape, self.cells.counts.size
        loadings = self._to_design(np.stack([self._covariances_with(c) for c in range(n_cells)]))
        rows = (self._mean_rows[:, None] + self._duals @ loadings).reshape(-1, width)
        forms = structure.unit(self.weights.ravel()).row_forms(n_outputs, HOST)
        of_nodes = forms.assemble(forms.curvature(rows, self._terms.curvature))
        curvatures, is_joint = self._cell_curvatures, structure.n_blocks < n_outputs
        curvatures = curvatures if is_joint else np.linalg.diagonal(curvatures)
        rest = self._to_design(self._to_design(self.cells.combined(curvatures)).mT)
        for curvature, loading, moment in zip(
            curvatures, loadings, self._node_moments, strict=True
        ):
            rest -= np.multiply.outer(curvature, loading.T @ moment @ loading)
        return DenseMatrix(
            of_nodes + (rest.swapaxes(1, 2) if is_joint else rest).reshape(of_nodes.shape)
        )

    @cached_property
    def nonlinear_slopes(self) -> Array:
        """What is left of the nodes' gradients, (C, N, K), after a linear fit within each cell.

        A linear gradient depends only on the cells' moments, so the stand-in's error comes from
        this part alone. Each node is multiplied by the root of its weight.
        """
        points, weights = _standard_nodes(len(self._functions))
        basis = np.linalg.qr(np.sqrt(weights)[:, None] * np.c_[np.ones(len(points)), points])[0]
        slopes = self._by_cell(self._terms.gradient / np.sqrt(self._node_weights)[:, None])
        return slopes - basis @ (basis.T @ slopes)

    def gradient_under(self, likelihood: ObservationModel) -> Array:
        """Return the `gradient` at other values of the likelihood."""
        return replace(self, likelihood=likelihood).gradient

    def row_fits(self) -> Rows:
        """Return the nodes as the rows of `RowFits`, to learn the likelihood from."""
        y, mean, variance = self._nodes
        if self.likelihood.is_joint:  # A fit's own rows then have a covariance matrix each.
            variance = (variance[..., None] * np.eye(mean.shape[1])).reshape(len(y), -1)
        return Rows(np.hstack([mean, variance]), y, self._node_weights)
