"""What a model remembers of a stream, and when it fits its recent rows again."""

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
from sklearn_blr.inference.stream.past import carried, past_of
from sklearn_blr.result import FitResult

_LINEAR_ROWS, NETWORK_ROWS = 256, 1024  # the most that are kept
_GROWTH = 0.5  # of the evidence, after which the hyperparameters are learnt again
# With more rows, or more entries in their dense form, a linear model is fitted again as quickly.
_FILTERED_ROWS, _FILTERED_ENTRIES = 128, 2**20
# The filter inverts a matrix over a row's outputs, which past this size costs more than a refit.
_FILTERED_OUTPUTS = 256


@dataclass(frozen=True)
class Stream:
    """All on the host. Without a `filter_state`, `result` is up to date unless `unfitted`."""

    structure: dict[str, Any]  # the estimator's parameters that may not change
    past: AccumulatedSite | None = None
    recent: tuple[Rows, ...] = ()
    n_recent: int = 0
    result: FitResult | None = None  # at the last refit
    unfitted: float = 0.0  # the weight that has come since
    filter_state: FilterState | None = None

    @classmethod
    def after(
        cls, result: FitResult | None, structure: dict[str, Any], settings: Settings
    ) -> Stream:
        if result is None or settings.solver.is_online:
            return cls(structure, result=result)
        return cls(structure, past_of(result, settings), result=result)

    def including(self, rows: Rows, settings: Settings) -> Stream:
        if settings.solver.is_online:
            return self._stepped(rows, settings)
        device, n_recent = rows.device, self.n_recent + rows.n_rows
        if n_recent >= _capacity(settings, rows.X.shape[1]):
            result = self._refit(_joined((*self.recent, rows), device), settings, is_last=True)
            return Stream.after(result, self.structure, settings)
        rows = _kept(rows)
        recent, unfitted = (*self.recent, rows), self.unfitted + rows.total_weight
        grown = replace(
            self, recent=recent, n_recent=n_recent, unfitted=unfitted, filter_state=None
        )
        # A squared loss's sites never change, so that fit can wait until it is needed.
        if settings.traits.conjugate and not _is_network(settings):
            return grown
        if (last := self.result) is not None and self._can_filter(rows, settings):
            with suppress(InvalidCandidate, LinAlgError):
                filter_state = self.filter_state or FilterState.of(last)
                loss = settings.likelihood_for(last.scaling, last.total_weight)
                loss = loss.with_values(last.likelihood.values)
                return replace(
                    grown, filter_state=filtered(filter_state, last, loss, rows, settings)
                )
        try:
            return replace(grown, result=grown.posterior(settings, device), unfitted=0.0)
        except Undetermined:  # Under a flat prior, more rows may yet determine the weights.
            return replace(grown, result=None)

    def _stepped(self, rows: Rows, settings: Settings) -> Stream:
        """An online solver's scales are those of the first rows, replayed as they double."""
        previous, recent, count = self.result, self.recent, self.n_recent + rows.n_rows
        if settings.standardize and (previous is None or recent):
            recent = (*recent, rows)
            if count.bit_length() > self.n_recent.bit_length():
                previous, rows = None, _joined(recent, rows.device)
            recent = (*recent[:-1], _kept(recent[-1])) if count < _LINEAR_ROWS else ()
        link, intercept = settings.traits.link, settings.fit_intercept
        scaling = previous.scaling if previous else scaling_of(rows, link, intercept)
        problem = build_problem(rows, online_scaling(scaling, settings, previous), settings)
        result = fit(problem, previous)
        return Stream(self.structure, None, recent, count * bool(recent), result)

    def _can_filter(self, rows: Rows, settings: Settings) -> bool:
        result = self.result
        if (
            result is None
            or isinstance(result.only.q, RowSpaceGaussian)
            or (self.unfitted and not self.filter_state)
        ):
            return False
        if result.model.sizes[-1] > _FILTERED_OUTPUTS or _has_other_values(result, settings):
            return False
        is_due = self.unfitted + rows.total_weight >= _GROWTH * result.total_weight
        is_small = rows.n_rows <= min(
            _FILTERED_ROWS, max(_FILTERED_ENTRIES // result.model.n_weights, 1)
        )
        return not is_due and (is_small or _is_network(settings))

    def posterior(self, settings: Settings, device: Device) -> FitResult:
        if self.result is not None and self.filter_state is not None:
            kept = kept_share(self.unfitted, settings.half_life)
            weight = kept * self.result.total_weight + self.unfitted
            return replace(self.filter_state.applied_to(self.result), total_weight=weight)
        if self.result is not None and not self.unfitted:
            return self.result
        return self._refit(_joined(self.recent, device), settings)

    def _refit(self, rows: Rows, settings: Settings, *, is_last: bool = False) -> FitResult:
        past, weight, previous = self.past, rows.total_weight, self.result
        kept, faded = forgetting(rows.batch(slice(None)), settings)
        past = past and past.faded(kept)
        # Only a linear model's dense site can follow a change of scale.
        if past is not None and (_is_network(settings) or settings.covariance_type == "diag"):
            scaling = past.scaling
        else:
            scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
            if past is not None:
                share, forgets = weight / (weight + past.weight), settings.half_life is not None
                scaling = past.scaling.merged(scaling, share, forgets=forgets)
                past = carried(past, scaling, settings)
        if settings.half_life is not None:
            rows = replace(rows, weight=faded)
        problem = build_problem(rows, scaling, settings, past)
        if (
            past
            and previous
            and previous.model.is_linear
            and not past.site.curvature.keeps_correlations
        ):
            return fit_diagonal(problem, previous, is_last=is_last)
        if past is None or (settings.traits.conjugate and not _is_network(settings)):
            previous = None  # It then ends exactly where `fit` would.
        return fit(problem, previous)


def _has_other_values(result: FitResult, settings: Settings) -> bool:
    """Return whether `set_params` has changed a value that the filter would take from `result`."""
    used, prior = result.likelihood.reported_values, settings.prior_precision
    if not all(math.isclose(used[name], v) for name, v in settings.likelihood.given_values.items()):
        return True
    if prior is not None and not (
        isinstance(result.only.prior.reported, dict)
        or np.array_equal(prior, result.only.prior.reported)
    ):
        return True
    return result.temperature != settings.temperature


def _kept(rows: Rows) -> Rows:
    return rows.mapped(lambda part: to_host(part).copy())


def _is_network(settings: Settings) -> bool:
    return bool(settings.hidden_layer_sizes) or settings.solver.is_stochastic


def _capacity(settings: Settings, n_features: int) -> int:
    if _is_network(settings) or settings.covariance_type == "diag":
        return NETWORK_ROWS
    return max(_LINEAR_ROWS, 2 * n_features)


def _joined(parts: Sequence[Rows], device: Device) -> Rows:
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
