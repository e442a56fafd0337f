"""The state of a stream, and the choice between filtering new rows and refitting."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.linalg import LinAlgError

from sklearn_blr.backend import HOST, Device, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.buffer import appended, is_full, joined
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.fitted import LowRankGaussian
from sklearn_blr.inference.integration import integrate
from sklearn_blr.inference.linear import Undetermined, explaining_undetermined
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.filtering import FilterState, can_filter
from sklearn_blr.inference.stream.forgetting import kept_share, with_forgetting
from sklearn_blr.inference.stream.linear import has_only_extra_zeros, refit_linear
from sklearn_blr.inference.stream.network import refit_network
from sklearn_blr.inference.stream.online import continue_online
from sklearn_blr.inference.stream.past import accumulated_site
from sklearn_blr.inference.stream.summary import Summary
from sklearn_blr.models.calibrated_outputs import Calibration
from sklearn_blr.result import FitResult

# A refit is due when the total sample weight has grown by this share. Refits thus become rarer as
# the hyperparameters become better known.
REFIT_GROWTH = 0.5
# The filter forgets nothing, so a refit is also due once earlier rows should have faded this far.
_LEAST_KEPT = 0.85
# A linear model's batch is filtered only within these two limits. A refit is as fast beyond them.
_FILTERED_OUTPUTS = 128  # rows x outputs
_FILTERED_ENTRIES = 2**22  # rows x weights
# A smaller batch never leaves its refit until later, as its caller probably predicts after each.
_LEAST_WAITING_ROWS = 8
_BY_ROW_TOLERANCE = 0.1  # in sds, for such a batch's refit. The filter is no more exact.
# The filter assumes that new rows are like the earlier ones. They are *surprising* if their loss
# exceeds the earlier rows' average by this many nats, times the square root of their weight.
_SURPRISE = 3.0
_SHIFT_ERRORS = 3.5  # So are rows whose mean output is this many standard errors from the usual.
# Surprising rows get a refit once they have this share of the weight. A network's is slower.
_SURPRISING_SHARE, _NETWORK_SURPRISING_SHARE = 0.02, 0.1
# So do rows that move a linear model's intercept by both this many sds and this many widths of the
# loss. The earlier rows' curvature, which the filter keeps, is then out of date.
_MOVED_STDS, _MOVED_WIDTHS = 3.0, 0.5


@dataclass(frozen=True)
class Stream:
    """What a model keeps between calls of `partial_fit`. All arrays are on the host.

    The current posterior is the `filter_state` if there is one. Otherwise it is `result`, provided
    that no rows have arrived since. Failing both, `posterior` refits.
    """

    structure: dict[str, Any]  # the estimator's parameters that may not change
    summary: Summary = field(default_factory=Summary)  # of the rows that are no longer stored
    recent: tuple[Rows, ...] = ()  # the buffer, batch by batch
    result: FitResult | None = None  # of the last refit, at its most probable hyperparameters
    weight_since_refit: float = 0.0  # the sample weight of the rows that `result` lacks
    n_first: int = 0  # as in `continue_online`
    filter_state: FilterState | None = None  # the posterior of `result`, with those rows added

    @classmethod
    def after(
        cls, result: FitResult | None, structure: dict[str, Any], settings: Settings
    ) -> Stream:
        """Return a stream with an empty buffer that continues from a fit, if there is one."""
        if result is None or settings.solver.is_online:
            return cls(structure, result=result)
        result = result.with_only(result.mode)
        return cls(structure, Summary(accumulated_site(result, settings)), result=result)

    def including(self, rows: Rows, settings: Settings) -> Self:
        """Return the stream with these rows added, by filtering, by a refit, or by storing them."""
        if settings.solver.is_online:
            result, recent, n_first = continue_online(
                self.result, self.recent, self.n_first, rows, settings
            )
            return replace(self._emptied(Summary(), result), recent=recent, n_first=n_first)
        is_exact = _has_exact_site(settings)
        if is_full((*self.recent, rows), is_exact=is_exact):
            return self._discarding(joined((*self.recent, rows), rows.device), settings)
        grown = replace(
            self,
            recent=appended(self.recent, rows),
            weight_since_refit=self.weight_since_refit + rows.total_weight,
            filter_state=None,
        )
        if is_exact:  # The site does not depend on q, so the refit can wait until it is needed.
            return grown
        last = self.result
        # A refit that is due serves the filter, so it is of no use while batches are too large.
        if last and not (grown._is_due(last, settings) and _suits_filter(rows, last, settings)):
            filter_state = self._filtered(last, rows, settings)
            if filter_state is not None and not grown._is_out_of_date(filter_state):
                return replace(grown, filter_state=filter_state)
            # A refit can wait until it is read, unless these rows might be ones that it refuses.
            is_safe = filter_state is not None or not self._is_current or _rarely_refuses(last)
            if is_safe and rows.n_rows >= _LEAST_WAITING_ROWS:
                return grown
        return grown._refitted(rows, settings)

    def _refitted(self, newest: Rows, settings: Settings) -> Self:
        """Return the stream after a refit that keeps the buffer, with its `newest` rows."""
        is_by_row = newest.n_rows < _LEAST_WAITING_ROWS and not _uses_network_solver(settings)
        if is_by_row and settings.tol is None:
            settings = replace(settings, tol=_BY_ROW_TOLERANCE)
        rows = joined(self.recent, newest.device)
        if has_only_extra_zeros(self.summary, rows, settings.traits):  # It is slow, so it waits.
            return replace(self, result=None)
        try:
            result = self._refit(rows, settings)[0]
        except Undetermined:  # Under a flat prior, more rows may yet determine the weights.
            return replace(self, result=None)
        # A prediction and the next row's filter both need the integrated result.
        starts_filter = is_by_row and can_filter(result)
        state = FilterState.of(integrate(result, settings), settings) if starts_filter else None
        return replace(self, result=result, weight_since_refit=0.0, filter_state=state)

    def posterior(self, settings: Settings, device: Device) -> FitResult:
        """Return the result for all rows so far. Any refit that this needs runs on `device`."""
        if self.filter_state is not None and not self.weight_since_refit:
            return self.filter_state.refit
        if (result := self.result) is not None and self.filter_state is not None:
            kept = kept_share(self.weight_since_refit, settings.half_life)
            return self.filter_state.result(kept * result.total_weight + self.weight_since_refit)
        return integrate(self._current_mode(settings, device), settings)

    def _current_mode(self, settings: Settings, device: Device) -> FitResult:
        """Return the last refit if it has all rows so far, and else a new one."""
        if self.result is not None and not self.weight_since_refit:
            return self.result
        with explaining_undetermined():
            if not self.recent:
                raise InvalidCandidate("The stream was saved before it had a posterior.")
        return self._refit(joined(self.recent, device), settings)[0]

    def without_rows(self, settings: Settings) -> Stream:
        """Return the stream as it is saved: with the buffer's rows moved into the summary."""
        stream = self
        if settings.solver.is_online:
            stream = replace(self, recent=())
        elif self.recent:
            # Saving must not use up the numbers of the user's own generator, or show progress.
            settings = replace(settings, rng=np.random.default_rng(0), verbose=False)
            stream = self._discarding(joined(self.recent, HOST), settings)
        cells = stream.summary.cells
        return replace(stream, summary=replace(stream.summary, cells=cells and cells.anonymized()))

    @property
    def _is_current(self) -> bool:
        """Whether the last refit or the filter has taken all rows so far."""
        return self.filter_state is not None or not self.weight_since_refit

    def _is_due(self, last: FitResult, settings: Settings) -> bool:
        """Return whether it is time for the refit that follows the `last` one."""
        return (
            self.weight_since_refit >= REFIT_GROWTH * last.total_weight
            or kept_share(self.weight_since_refit, settings.half_life) < _LEAST_KEPT
            or has_other_values(last, settings)
        )

    def _filtered(self, last: FitResult, rows: Rows, settings: Settings) -> FilterState | None:
        """Return the filter's state after these rows, or None if they are left to a refit."""
        if _suits_filter(rows, last, settings) and self._is_current and can_filter(last):
            with suppress(InvalidCandidate, LinAlgError):
                state = self.filter_state or FilterState.of(integrate(last, settings), settings)
                return state.including(rows.mapped(to_host), settings)
        return None

    def _is_out_of_date(self, state: FilterState) -> bool:
        """Return whether the rows since the last refit are too unusual to be filtered."""
        refit, weight = state.refit, self.weight_since_refit
        mode, model = refit.mode, refit.model
        assert mode.data_site is not None
        scale = mode.likelihood.noise.value / refit.loss_divisor
        usual = scale * mode.data_site.loss / refit.total_weight
        share = _SURPRISING_SHARE if model.is_linear else _NETWORK_SURPRISING_SHARE
        # A new row's loss also exceeds a fitted row's by chance, most of all in a young stream.
        chance = _SURPRISE * math.sqrt(weight) + weight * min(
            model.n_weights / refit.total_weight, 1
        )
        sums, squares = state.deviations
        is_shifted = np.any(sums**2 > _SHIFT_ERRORS**2 * squares)
        is_surprising = is_shifted or state.loss - weight * usual > chance
        if is_surprising and weight >= share * refit.total_weight:
            return True
        if not (model.is_linear and refit.scaling.intercept):
            return False
        width = refit.scaling.design.width
        first = refit.components[0].q
        moves = np.abs(state.mean[: first.mean.size] - first.mean)[width - 1 :: width]
        stds = np.sqrt(first.covariance.diagonal()[width - 1 :: width])
        return bool(
            np.any((moves > _MOVED_STDS * stds) & (moves > _MOVED_WIDTHS * mode.likelihood.width))
        )

    def _discarding(self, rows: Rows, settings: Settings) -> Self:
        """Return the stream after a refit on the buffer's `rows`, which then join the summary."""
        with suppress(Undetermined):
            result, summary = self._refit(rows, settings, discards=True)
            assert summary is not None
            if result.diagnostics.converged or np.any(result.mode.prior.precisions):
                return self._emptied(summary, result)
        # Under a flat prior the weights are still infinite. A learnt prior gives finite ones, at
        # which to make the site.
        learnt = replace(settings, prior_precision=None, named_precisions=None, groups=None)
        summary = replace(self, result=None)._refit(rows, learnt, discards=True)[1]
        assert summary is not None
        return self._emptied(summary, None)

    def _emptied(self, summary: Summary, result: FitResult | None) -> Self:
        """Return the stream with an empty buffer."""
        return replace(
            self,
            summary=summary,
            recent=(),
            result=result,
            weight_since_refit=0.0,
            filter_state=None,
        )

    def _refit(
        self, rows: Rows, settings: Settings, *, discards: bool = False
    ) -> tuple[FitResult, Summary | None]:
        """Fit the buffer's `rows` together with the summary. See `refit_linear` for the result."""
        kept, rows = with_forgetting(rows, settings)
        earlier = self.summary.faded(kept)
        refit = refit_network if settings.hidden_layer_sizes else refit_linear
        result, summary = refit(earlier, rows, settings, self.result, discards=discards)
        calibration = self._calibration(result, earlier, rows, settings, discards=discards)
        return replace(result, calibration=calibration), summary

    def _calibration(
        self, result: FitResult, summary: Summary, rows: Rows, settings: Settings, *, discards: bool
    ) -> Calibration | None:
        """Return the calibration for a refit of the `summary` and the `rows`: the last one, faded.

        The factor's log fades with the last fit's share of the rows, as more rows need less of it.
        """
        if self.result is None or (calibration := self.result.calibration) is None:
            return None
        share = min(self.result.total_weight / result.total_weight, 1.0)
        least_variance = share * calibration.least_variance  # More rows shrink every variance.
        return replace(calibration, factor=calibration.factor**share, least_variance=least_variance)


def _suits_filter(rows: Rows, last: FitResult, settings: Settings) -> bool:
    """Return whether a batch is small enough for the filter to be faster than a refit."""
    most_rows = min(
        _FILTERED_OUTPUTS // last.model.sizes[-1], _FILTERED_ENTRIES // last.model.n_weights
    )
    return rows.n_rows <= max(most_rows, 1) or _uses_network_solver(settings)


def _rarely_refuses(result: FitResult) -> bool:
    """Return whether any valid rows can be fitted, or a refit is too slow to find that out."""
    is_bounded = result.n_classes and not result.traits.user_defined
    return bool(is_bounded) or isinstance(result.mode.q, LowRankGaussian)


def has_other_values(result: FitResult, settings: Settings) -> bool:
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


def _uses_network_solver(settings: Settings) -> bool:
    """Return whether the fit treats the model as a network, as a minibatch solver always does."""
    return bool(settings.hidden_layer_sizes) or settings.solver.is_stochastic


def _has_exact_site(settings: Settings) -> bool:
    return settings.traits.conjugate and not _uses_network_solver(settings)
