"""The state of a stream, and the choice between filtering new rows and refitting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy import sparse

from sklearn_blr.backend import Array, Device, as_float, is_sparse, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import scaling_of
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.linear import Undetermined
from sklearn_blr.inference.online import online_scaling
from sklearn_blr.inference.problem import AccumulatedSite, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.diagonal import fit_diagonal
from sklearn_blr.inference.stream.filtering import FilterState, filtered
from sklearn_blr.inference.stream.forgetting import forgetting, kept_share
from sklearn_blr.inference.stream.past import accumulated_site, rescaled_site
from sklearn_blr.result import FitResult

# The size of the buffer, in rows. A larger buffer comes closer to `fit`, but makes each refit
# slower and a saved model larger.
_LINEAR_BUFFER_ROWS = 256  # or twice the features, if that is more
NETWORK_BUFFER_ROWS = 1024  # also for a diagonal covariance. Their sites are rougher.
# A refit is due when the total sample weight has grown by this share. Refits thus become rarer as
# the hyperparameters become better known.
_REFIT_GROWTH = 0.5
# A linear model's batch is filtered only within these two limits. A refit is as fast beyond them.
_FILTERED_ROWS = 128
_FILTERED_ENTRIES = 2**20  # rows x weights
# The filter inverts a matrix over a row's outputs, which past this size costs more than a refit.
_FILTERED_OUTPUTS = 256


@dataclass(frozen=True)
class Stream:
    """What a model keeps between calls of `partial_fit`. All arrays are on the host.

    The current posterior is the `filter_state` if there is one. Otherwise it is `result`, provided
    that no rows have arrived since. Failing both, `posterior` refits.
    """

    structure: dict[str, Any]  # the estimator's parameters that may not change
    past: AccumulatedSite | None = None  # the rows that are no longer stored
    recent: tuple[Rows, ...] = ()  # the buffer, batch by batch
    n_recent: int = 0  # the number of rows in the buffer
    result: FitResult | None = None  # of the last refit
    weight_since_refit: float = 0.0  # the sample weight of the rows that `result` lacks
    filter_state: FilterState | None = None  # the posterior of `result`, with those rows added

    @classmethod
    def after(
        cls, result: FitResult | None, structure: dict[str, Any], settings: Settings
    ) -> Stream:
        """Return a stream with an empty buffer that continues from `result`, if there is one."""
        if result is None or settings.solver.is_online:
            return cls(structure, result=result)
        return cls(structure, accumulated_site(result, settings), result=result)

    def including(self, rows: Rows, settings: Settings) -> Stream:
        """Return the stream with these rows added, by filtering, by a refit, or by storing them."""
        if settings.solver.is_online:
            return self._including_online(rows, settings)
        device = rows.device
        n_recent = self.n_recent + rows.n_rows
        if n_recent >= _capacity(settings, rows.X.shape[1]):
            result = self._refit(_joined((*self.recent, rows), device), settings, is_last=True)
            return Stream.after(result, self.structure, settings)
        rows = _host_copy(rows)
        grown = replace(
            self,
            recent=(*self.recent, rows),
            n_recent=n_recent,
            weight_since_refit=self.weight_since_refit + rows.total_weight,
            filter_state=None,
        )
        # A squared loss's sites do not depend on q, so the refit can wait until it is needed.
        if settings.traits.conjugate and not _uses_network_solver(settings):
            return grown
        if (last := self.result) is not None and self._can_filter(rows, settings):
            with suppress(InvalidCandidate, LinAlgError):
                filter_state = self.filter_state or FilterState.of(last)
                likelihood = settings.likelihood_for(last.scaling, last.total_weight)
                likelihood = likelihood.with_values(last.likelihood.values)
                return replace(
                    grown, filter_state=filtered(filter_state, last, likelihood, rows, settings)
                )
        try:
            return replace(grown, result=grown.posterior(settings, device), weight_since_refit=0.0)
        except Undetermined:  # Under a flat prior, more rows may yet determine the weights.
            return replace(grown, result=None)

    def _including_online(self, rows: Rows, settings: Settings) -> Stream:
        """Return the stream after an online solver has taken these rows.

        Such a solver cannot change its scaling, and the first few rows give a poor one. So it
        starts again on all rows so far whenever their number passes a power of two, until the
        buffer is full.
        """
        previous, recent = self.result, self.recent
        count = self.n_recent + rows.n_rows
        if settings.standardize and (previous is None or recent):
            recent = (*recent, rows)
            if count.bit_length() > self.n_recent.bit_length():
                previous, rows = None, _joined(recent, rows.device)
            recent = (*recent[:-1], _host_copy(recent[-1])) if count < _LINEAR_BUFFER_ROWS else ()
        link, intercept = settings.traits.link, settings.fit_intercept
        scaling = previous.scaling if previous else scaling_of(rows, link, intercept)
        problem = build_problem(rows, online_scaling(scaling, settings, previous), settings)
        result = fit(problem, previous)
        return Stream(self.structure, None, recent, count * bool(recent), result)

    def _can_filter(self, rows: Rows, settings: Settings) -> bool:
        """Return whether these rows can be added by filtering, so that no refit is needed yet."""
        result = self.result
        if (
            result is None
            or isinstance(result.mode.q, RowSpaceGaussian)
            or (self.weight_since_refit and not self.filter_state)
        ):
            return False
        if result.model.sizes[-1] > _FILTERED_OUTPUTS or _has_other_values(result, settings):
            return False
        is_due = self.weight_since_refit + rows.total_weight >= _REFIT_GROWTH * result.total_weight
        is_small = rows.n_rows <= min(
            _FILTERED_ROWS, max(_FILTERED_ENTRIES // result.model.n_weights, 1)
        )
        return not is_due and (is_small or _uses_network_solver(settings))

    def posterior(self, settings: Settings, device: Device) -> FitResult:
        """Return the result for all rows so far. Any refit that this needs runs on `device`."""
        if self.result is not None and self.filter_state is not None:
            kept = kept_share(self.weight_since_refit, settings.half_life)
            weight = kept * self.result.total_weight + self.weight_since_refit
            return replace(self.filter_state.applied_to(self.result), total_weight=weight)
        if self.result is not None and not self.weight_since_refit:
            return self.result
        return self._refit(_joined(self.recent, device), settings)

    def _refit(self, rows: Rows, settings: Settings, *, is_last: bool = False) -> FitResult:
        """Fit the buffer's `rows` together with the accumulated site.

        `is_last` says that the rows are about to be discarded.
        """
        past, weight, previous = self.past, rows.total_weight, self.result
        kept, faded = forgetting(rows.batch(slice(None)), settings)
        past = past and past.faded(kept)
        # Only a linear model's dense site can follow a change of scale.
        if past is not None and (
            _uses_network_solver(settings) or settings.covariance_type == "diag"
        ):
            scaling = past.scaling
        else:
            scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
            if past is not None:
                share = weight / (weight + past.weight)
                forgets = settings.half_life is not None
                scaling = past.scaling.merged(scaling, share, forgets=forgets)
                past = rescaled_site(past, scaling, settings)
        if settings.half_life is not None:
            rows = replace(rows, weight=faded)
        problem = build_problem(rows, scaling, settings, past)
        if (
            past
            and previous
            and previous.model.is_linear
            and not past.site.curvature.keeps_correlations
        ):
            result = fit_diagonal(problem, previous, is_last=is_last)
            return self._with_calibration(replace(result, factors=previous.factors))
        if past is None or (settings.traits.conjugate and not _uses_network_solver(settings)):
            previous = None  # Without a warm start, the result is exactly that of `fit`.
        return self._with_calibration(fit(problem, previous))

    def _with_calibration(self, result: FitResult) -> FitResult:
        """Return a refit with the calibration of the `fit` that began the stream, if it had one.

        The factor's log fades with that fit's share of the rows, because more rows need less of it.
        """
        if self.result is None or (calibration := self.result.calibration) is None:
            return result
        share = min(self.result.total_weight / result.total_weight, 1.0)
        return replace(result, calibration=replace(calibration, factor=calibration.factor**share))


def _has_other_values(result: FitResult, settings: Settings) -> bool:
    """Return whether `set_params` has changed a value that the filter would take from `result`."""
    used, prior = result.likelihood.reported_values, settings.prior_precision
    if not all(math.isclose(used[name], v) for name, v in settings.likelihood.given_values.items()):
        return True
    if prior is not None and not (
        isinstance(result.mode.prior.reported, dict)
        or np.array_equal(prior, result.mode.prior.reported)
    ):
        return True
    return result.temperature != settings.temperature


def _host_copy(rows: Rows) -> Rows:
    """Return a copy of the rows on the host, because the caller may reuse its arrays."""
    return rows.mapped(lambda part: to_host(part).copy())


def _uses_network_solver(settings: Settings) -> bool:
    """Return whether the fit treats the model as a network, as a minibatch solver always does."""
    return bool(settings.hidden_layer_sizes) or settings.solver.is_stochastic


def _capacity(settings: Settings, n_features: int) -> int:
    """Return the number of rows at which the buffer is full."""
    if _uses_network_solver(settings) or settings.covariance_type == "diag":
        return NETWORK_BUFFER_ROWS
    return max(_LINEAR_BUFFER_ROWS, 2 * n_features)


def _joined(parts: Sequence[Rows], device: Device) -> Rows:
    """Concatenate batches of rows, and move them to `device`."""

    def join(values: Sequence[Array]) -> Array:
        if values[0] is None:
            return None
        if len(values) == 1:
            return device.move_if_room(values[0])
        if any(map(is_sparse, values)):
            matrices = [sparse.csr_array(to_host(part)) for part in values]
            return device.move_if_room(sparse.vstack(matrices, format="csr"))
        *kept, newest = values  # Only the newest can be on a device.
        blocks = np.concatenate(kept), newest
        return device.xp.concat([as_float(device.move(block)) for block in blocks])

    if any(part.is_weighted for part in parts):
        parts = [replace(part, weight=part.batch(slice(None)).weight) for part in parts]
    return Rows(*map(join, zip(*(part.parts for part in parts), strict=True)))
