"""What a stream keeps of the rows that it has discarded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, is_sparse, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.cells import Cells
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.inference.problem import AccumulatedSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.cell_targets import cell_labels
from sklearn_blr.inference.stream.stand_in import cell_columns, output_functions
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.result import FitResult

_CELL_ENTRIES = 2**23  # A batch with more entries joins the cells as a subsample of this size.
# A row is extreme if it lies this many scales from the centre in some column, and further out than
# this share of the rows.
_EXTREME_SCALES, _ORDINARY_SHARE = 5.0, 0.98


@dataclass(frozen=True)
class Summary:
    """The summary of some rows. Before the first rows are discarded, both parts are None."""

    past: AccumulatedSite | None = None
    # The rows of a `fit` that began the stream are in no cell. Nor are a linear squared loss's.
    cells: Cells | None = None

    def faded(self, kept: float) -> Summary:
        """Return the summary with the weight of every row multiplied by `kept`."""
        if kept == 1:
            return self
        return Summary(self.past and self.past.faded(kept), self.cells and self.cells.faded(kept))

    def labels_with(self, rows: Rows, traits: Traits) -> Array:
        """Return the `cell_labels` of the discarded rows and of these. A `fit`'s are ordinary."""
        earlier = self.cells.labels if self.cells else np.zeros(int(bool(self.past)), dtype=int)
        return np.append(earlier, cell_labels(to_host(rows.y), traits))


def scaling_with(
    rows: Rows, settings: Settings, earlier: Scaling | None, earlier_weight: float
) -> Scaling:
    """Return the scaling of these `rows` together with earlier ones, if there are any."""
    scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
    if earlier is None:
        return scaling
    share = rows.total_weight / (rows.total_weight + earlier_weight)
    return earlier.merged(scaling, share, forgets=settings.half_life is not None)


def cells_with(cells: Cells, rows: Rows, result: FitResult, per_class: int = 1) -> Cells:
    """Return the `cells` with these `rows` added, which the `result` was fitted to.

    Each class has its own cells, and at least `per_class` on average if it has the rows for them. A
    linear model's cells also resolve its outputs and its residuals.
    """
    total, traits = rows.total_weight, result.traits
    stride = (rows.n_entries or rows.n_rows * rows.X.shape[1]) // _CELL_ENTRIES + 1
    rows = rows.every(stride | 1)  # An odd stride sees both of two alternating classes.
    columns = cell_columns(rows, traits, keeps_sparse=cells.kind == "diag")
    batch = rows.batch(slice(None))
    weight = to_host(batch.weight) * (total / max(rows.total_weight, 1e-300))
    labels = cell_labels(to_host(batch.y), traits)
    directions: Array | None = None
    if result.model.is_linear:
        if not (result.n_classes or is_sparse(columns)):
            weight = weight * ~_is_extreme(columns, result.scaling)
        weights = result.mode.q.mean.reshape(result.model.sizes[-1], -1)
        directions = output_functions(weights, result.scaling, traits, columns.shape[1])
        if traits.link == "identity" or traits.support in ("positive", "shares"):
            directions = np.vstack([directions, directions[0] - directions[-1]])
    elif not result.n_classes:
        directions = np.eye(1, columns.shape[1], columns.shape[1] - 1)
    return cells.including(columns, weight, labels, directions, per_class * result.n_classes)


def _is_extreme(columns: Array, scaling: Scaling) -> Array:
    """Mark the rows that a linear regressor leaves to its site alone.

    Such a row would stretch its cell's Gaussian far to the other side too, where there are no rows.
    A loss that grows exponentially would then be huge there.
    """
    mean, scale = scaling.columns.mean, scaling.columns.scale
    distances = np.max(np.abs(columns[:, : mean.size] - mean) / scale, axis=1)
    return distances > max(
        _EXTREME_SCALES, np.quantile(distances, _ORDINARY_SHARE, method="higher")
    )


def n_cell_columns(rows: Rows, settings: Settings) -> int:
    """Return the width of `cell_columns`."""
    return rows.X.shape[1] + (rows.offset is not None) + (not settings.n_classes)
