"""The options of a minibatch fit, which stay the same throughout it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.data import Rows
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.solvers.minibatch.tempering import Validation
from sklearn_blr.solvers.minibatch.transforms import Curvature, UpdateTransform

# Noisy quantities are averaged over this many steps, which cuts their noise to about a tenth.
SMOOTHING_STEPS = 100
# The most rows on which a fit checks its loss and curvature. They give a mean to about 2%, at a
# cost that does not grow with the table.
_CHECKED_ROWS = 2048
_MIN_WINDOWS = 10  # A fit has at least this many windows, so the last one covers only its end.


@dataclass(frozen=True)
class StepOptions:
    """How each step is computed: the solver's specification, with its parameters filled in."""

    n_draws: int  # of the weights in each step; 0 takes the gradient at the mean
    curvature: Curvature | None
    transforms: tuple[UpdateTransform, ...]
    schedule: str
    rate: float
    variance_scale: float  # the factor on q's variance, or its initial value if it is learnt
    max_score: float | None  # the limit on a row's gradient, as in `NetworkModel.backpropagate`


@dataclass(frozen=True)
class MinibatchOptions:
    """The data, the step's options and the stopping rule of a minibatch fit."""

    model: NetworkModel  # with the likelihood's initial hyperparameters
    rows: Rows
    noise: Precision
    temperature: float
    constant: float  # added to the free energy
    method: StepOptions
    batch_size: int
    n_epochs: int
    tolerance: float
    stops_early: bool  # If not, convergence is tested only after the last epoch.
    validation: Validation | None
    # Whether the loss's curvature can be far from 1, as it is for large counts.
    needs_unit: bool
    past: DataSite | None  # of a stream's discarded rows; its curvature is diagonal

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows.n_rows // self.batch_size)

    @property
    def window(self) -> int:
        """The number of epochs over which gradients are averaged to test convergence."""
        return max(
            1, min(-(-SMOOTHING_STEPS // self.steps_per_epoch), self.n_epochs // _MIN_WINDOWS)
        )

    def rows_for(self, epoch: int) -> Rows:
        """Return the rows that this epoch trains on. Early epochs leave out the validation rows."""
        if self.validation and epoch < self.validation.length(self.n_epochs):
            return self.validation.training
        return self.rows

    def is_tested(self, epoch: int) -> bool:
        """Return whether this epoch belongs to a window that is tested for convergence.

        Windows are counted back from the last epoch, and the last window is always tested. An
        earlier one is tested only if the fit may stop early, and if it is complete and uses all
        rows.
        """
        windows_left = (self.n_epochs - epoch - 1) // self.window
        first = self.n_epochs - (windows_left + 1) * self.window
        is_whole = first >= 0 and self.rows_for(first) is self.rows
        return not windows_left or (self.stops_early and is_whole)

    @cached_property
    def checked_rows(self) -> Rows:
        """An evenly spaced subsample of the rows, or all rows if the subsample has no weight."""
        # An odd stride does not pick one side of rows that alternate.
        subsample = self.rows.every(-(-self.rows.n_rows // _CHECKED_ROWS) | 1)
        return subsample if subsample.total_weight else self.rows

    def effective_rows(self, noise: float, unit: float = 1.0) -> float:
        """Return the factor that turns the steps' mean loss into the free energy's sum."""
        return self.rows.total_weight * noise * unit / self.temperature

    def unit_of(self, model: NetworkModel, weights: Array) -> float:
        """Return the rows' mean curvature at these weights, or 1 unless `needs_unit`.

        Steps divide the loss by this unit, so that a learning rate means the same for every loss.
        """
        if not self.needs_unit:
            return 1.0
        return max(model.row_fits(as_float(weights), self.checked_rows, 1.0)[1], 1e-100)

    def combined_prior(self, prior: GaussianPrior, noise: float) -> tuple[Array, Array | None]:
        """Return the precisions and the mean of the prior combined with the discarded rows' site.

        The mean is None if there is no such site, and is then zero.
        """
        if (past := self.past) is None:
            return prior.precisions, None
        xp = namespace(past.linear)
        data_scale = noise / self.temperature
        precisions = prior.precisions + data_scale * past.curvature.diagonal()
        precision_times_mean = data_scale * (past.linear + past.curvature @ past.anchor)
        return precisions, precision_times_mean / xp.where(precisions > 0, precisions, 1.0)
