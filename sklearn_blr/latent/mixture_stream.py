"""What a Gaussian mixture keeps between calls of `partial_fit`.

Online EM alone assigns each row to the components that exist when it arrives. If the rows are
sorted, all components then go to the first cluster. So the stream keeps its recent rows in memory
and cells of the earlier ones, and from time to time the mixture is fitted again on both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from sklearn_blr.backend import HOST, Array, Device, as_float, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.buffer import appended, is_full, joined
from sklearn_blr.data.cells import Cells, kind_for
from sklearn_blr.latent.covariances import FullCovariances
from sklearn_blr.latent.mixture import MixturePosterior

_SYNTHETIC_ROWS = 2048  # A cell gets more if it needs them to have its exact covariance.
_REFIT_GROWTH = 0.5  # A refit is due when the total weight has grown by this share.
# It is also due once rows with this share of the weight are surprising. Their log density is then
# below the mixture's average by the second value, times its sd for a Gaussian, in standard errors.
_SURPRISING_SHARE, _SURPRISE = 0.01, 3.0
_CELL_ROWS = 2**16  # The most rows that join the cells at once, which bounds the memory.


@dataclass(frozen=True)
class MixtureStream:
    """All arrays are on the host. Only the `cells` are saved, with the `recent` rows added."""

    cells: Cells | None = None
    recent: tuple[Rows, ...] = ()
    q: MixturePosterior | None = None  # It sorts the recent rows into cells.
    weight_since_refit: float = 0.0
    shortfall: float = 0.0  # of those rows' total log density

    @classmethod
    def after(cls, q: MixturePosterior) -> Self:
        """Return the stream that continues a `fit`, whose components serve as its first cells."""
        components = q.components
        (used,) = np.nonzero(components.counts > 0)
        means, kind = components.sample_means[used], _kind(q)
        covariances = components.sample_covariances.entries[used]
        if kind == "full" and not _has_matrices(q):
            covariances = covariances[..., None] * np.eye(means.shape[1])
        return cls(
            Cells(kind, components.counts[used], components.counts[used], used, means, covariances),
            q=q,
        )

    def including(self, rows: Rows, q: MixturePosterior, shortfall: float) -> Self:
        """Return the stream with these rows, whose mean log density fell short by so much."""
        return replace(
            self,
            recent=appended(self.recent, rows),
            q=q,
            weight_since_refit=self.weight_since_refit + rows.total_weight,
            shortfall=self.shortfall + shortfall * rows.total_weight,
        )

    def is_due(self, total_weight: float) -> bool:
        """Return whether it is time for a refit, given the weight of all rows so far."""
        new, n_features = self.weight_since_refit, self.recent[0].X.shape[1]
        is_surprised = self.shortfall > _SURPRISE * math.sqrt(new * n_features / 2)
        share = _SURPRISING_SHARE if is_surprised else _REFIT_GROWTH
        return new >= share * (total_weight - new) or is_full(self.recent, is_exact=False)

    def rows(self, device: Device) -> Rows:
        """Return the recent rows, after synthetic ones that have the moments of the cells."""
        if self.cells is None:
            return joined(self.recent, device)
        X, weight, _ = self.cells.sample(_SYNTHETIC_ROWS, is_exact=True)
        return joined((Rows.unlabelled(X, weight, HOST), *self.recent), device)

    def refitted(self, q: MixturePosterior) -> MixtureStream:
        """Return the stream after a refit that gave `q`."""
        stream = MixtureStream(self.cells, self.recent, q)
        return (
            MixtureStream(stream._all_cells(), q=q)
            if is_full(self.recent, is_exact=False)
            else stream
        )

    def saved_cells(self) -> Cells:
        return self._all_cells().anonymized() if self.q else self._all_cells()

    def _all_cells(self) -> Cells:
        """Return the cells with the recent rows added. No cell mixes the present components."""
        cells = self.cells
        if self.recent:
            assert self.q is not None
            batch, evaluator = joined(self.recent, HOST).batch(slice(None)), self.q.evaluator(HOST)

            def components(X: Array) -> Array:
                return evaluator.log_densities(evaluator.features(X)).argmax(axis=0)

            cells = cells or Cells.empty(_kind(self.q), batch.X.shape[1])
            for start in range(0, len(batch.X), _CELL_ROWS):
                X, weight = (part[start : start + _CELL_ROWS] for part in (batch.X, batch.weight))
                cells = replace(cells, labels=components(cells.means)) if cells.total else cells
                cells = cells.including(as_float(X), to_host(weight), components(X))
        assert cells is not None
        return cells


def _kind(q: MixturePosterior) -> str:
    """Return the kind of cells: with their own matrices, unless a wide mixture has none itself."""
    components = q.components
    is_small = kind_for(components.floor.size, components.counts.size) == "full"
    return "full" if is_small or _has_matrices(q) else "diag"


def _has_matrices(q: MixturePosterior) -> bool:
    return q.components.covariance_type.structure is FullCovariances


def in_order_of(q: MixturePosterior, earlier: MixturePosterior) -> MixturePosterior:
    """Return q with its components numbered like the `earlier` ones that they are nearest to."""
    evaluator, components = earlier.evaluator(HOST), q.components
    log_joint = evaluator.log_densities(evaluator.features(components.means))
    order = linear_sum_assignment(log_joint * components.counts, maximize=True)[1]
    return q.with_gaussians(components.reordered(order))
