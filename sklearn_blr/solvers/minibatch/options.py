"""What stays the same through a fit by minibatches."""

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

# So many steps average out the noise of their draws.
SMOOTHING_STEPS = 100
_CHECKED_ROWS = 2048


@dataclass(frozen=True)
class StepOptions:
    """A minibatch solver's row of the table, with its parameters filled in."""

    n_draws: int  # 0 is the delta method
    curvature: Curvature | None
    transforms: tuple[UpdateTransform, ...]
    schedule: str
    rate: float
    spread: float  # the share of q's variance that its draws keep, or the first such


@dataclass(frozen=True)
class MinibatchOptions:
    """Without `stops_early`, only the last epoch is judged."""

    model: NetworkModel  # with the loss's first parameters
    rows: Rows
    noise: Precision
    temperature: float
    constant: float
    method: StepOptions
    batch_size: int
    n_epochs: int
    tolerance: float
    stops_early: bool
    validation: Validation | None
    # Whether the loss's curvature can be far from 1, as that of large counts is.
    needs_unit: bool
    past: DataSite | None  # of rows that are gone, with a diagonal curvature

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows.n_rows // self.batch_size)

    @property
    def window(self) -> int:
        """The epochs over which gradients are averaged to judge convergence."""
        return max(1, min(-(-SMOOTHING_STEPS // self.steps_per_epoch), self.n_epochs // 10))

    def rows_for(self, epoch: int) -> Rows:
        if self.validation and epoch < self.validation.length(self.n_epochs):
            return self.validation.kept
        return self.rows

    def is_judged(self, epoch: int) -> bool:
        """Windows end with the last epoch. Only a whole one, on all the rows, may end a fit."""
        windows_left = (self.n_epochs - epoch - 1) // self.window
        first = self.n_epochs - (windows_left + 1) * self.window
        is_whole = first >= 0 and self.rows_for(first) is self.rows
        return not windows_left or (self.stops_early and is_whole)

    @cached_property
    def checked_rows(self) -> Rows:
        few = self.rows.every(-(-self.rows.n_rows // _CHECKED_ROWS) | 1)
        return few if few.total_weight else self.rows

    def effective_rows(self, noise: float, unit: float = 1.0) -> float:
        return self.rows.total_weight * noise * unit / self.temperature

    def unit_of(self, model: NetworkModel, weights: Array) -> float:
        """Steps divide the loss by this, so that a learning rate means the same for every loss."""
        if not self.needs_unit:
            return 1.0
        return max(model.row_fits(as_float(weights), self.checked_rows, 1.0)[1], 1e-100)

    def combined_prior(self, prior: GaussianPrior, noise: float) -> tuple[Array, Array | None]:
        """The precisions and the centre of the prior together with the rows that are gone."""
        if (past := self.past) is None:
            return prior.precisions, None
        xp, strength = namespace(past.linear), noise / self.temperature
        precisions = prior.precisions + strength * past.curvature.diagonal()
        pull = strength * (past.linear + past.curvature @ past.anchor)
        return precisions, pull / xp.where(precisions > 0, precisions, 1.0)
