"""Give a stream the two steps of `fit` that read rows: the correction of skew, and calibration.

While the buffer has all rows, each refit gets both, exactly as in `fit`. After that, the last
correction is carried along, and the calibration comes from the rows in the buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, Device, to_host
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.buffer import BUFFER_ROWS, appended, is_large, joined
from sklearn_blr.inference.integration import integrate
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.correction import Correction, Origin, differs
from sklearn_blr.inference.stream.forgetting import with_forgetting
from sklearn_blr.inference.stream.linear import first_problem
from sklearn_blr.inference.stream.stream import REFIT_GROWTH, Stream, has_other_values
from sklearn_blr.inference.stream.summary import Summary
from sklearn_blr.models.calibrated_outputs import Calibration
from sklearn_blr.result import FitResult

# Once rows have been discarded, a correction is carried through at most so many more. That bounds
# the rows that wait for the filter, and the filter's error.
_MOST_CARRIED_ROWS = 2 * BUFFER_ROWS
_FORGOTTEN_SHARE = 1e-4  # of the weight
# A buffer with few rows is scored only if it has this share of the weight.
_LEAST_SCORED_SHARE = 2 / 3
_LEAST_KNOWN_SHARE = 0.8  # of the weight, for the classes' shares to count as known
# Two sets of rows have like classes if no share's log differs by more than this, apart from so many
# standard errors.
_SHARE_TOLERANCE, _SHARE_ERRORS = 0.25, 3.5


@dataclass(frozen=True, kw_only=True)
class CorrectedStream(Stream):
    """The stream of a linear model with the default solver. Its own fields are never saved."""

    calibrate: Callable[[FitResult, Source], FitResult]
    correction: Correction | None = None

    @classmethod
    def of(
        cls,
        stream: Stream,
        last: FitResult | None,
        settings: Settings,
        calibrate: Callable[[FitResult, Source], FitResult],
    ) -> Stream:
        """Return the `stream` with the corrections, if any applies under these settings.

        `last` is the result of the `fit` or the saved model that the stream continues.
        """
        own = {each.name: getattr(stream, each.name) for each in fields(Stream)}
        if not settings.solver_is_auto or settings.hidden_layer_sizes or settings.traits.conjugate:
            return Stream(**own)
        if isinstance(stream, cls):
            return stream
        correction = None
        if last and last.plug_in and stream.result is not None and not stream.recent:
            is_own_fit = last.mode is stream.result.mode
            origin = Origin(lambda: last, stream.result, settings)
            correction = Correction(origin, is_before_refit=not is_own_fit)
        return cls(**own, calibrate=calibrate, correction=correction)

    def including(self, rows: Rows, settings: Settings) -> Self:
        grown = super().including(rows, settings)
        is_refitted = grown.result is not self.result
        correction = self.correction
        if correction is not None and has_other_values(correction.origin.mode, settings):
            correction = None
        n_carried = rows.n_rows + (correction.n_rows if correction else 0)
        if grown.filter_state is not None and not is_refitted:
            return replace(grown, correction=correction and correction.including(rows))
        if self.summary.past is not None:
            is_carried = n_carried <= _MOST_CARRIED_ROWS
        else:  # Forgetting makes refits frequent, and chains at each one would be too slow.
            is_carried = bool(
                settings.half_life is not None
                and is_refitted
                and grown.recent
                and correction
                and n_carried < REFIT_GROWTH * correction.origin.mode.total_weight
            )
        if correction is not None and is_carried:
            correction = replace(correction.including(rows), is_before_refit=True)
        elif self.summary.past is None and is_refitted and grown.result is not None:
            correction = Correction(self._origin(grown.result, grown.recent, rows, settings))
        else:
            correction = None
        return replace(grown, correction=correction)

    def _origin(
        self, mode: FitResult, buffer: Sequence[Rows], newest: Rows, settings: Settings
    ) -> Origin:
        """Return the corrected refit of all rows. The `buffer` is empty if it discarded them."""
        if not buffer and is_large(newest):  # A copy would cost more than to correct it now.
            result = self._corrected(mode, (*self.recent, newest), settings, newest.device)
            return Origin(lambda: result, mode, settings)
        batches = buffer or appended(self.recent, newest)
        # The stream itself is left out, so that an origin does not keep all earlier ones alive.
        find = replace(self, correction=None, filter_state=None)._corrected
        return Origin(partial(find, mode, batches, settings, newest.device), mode, settings)

    def _corrected(
        self, mode: FitResult, batches: Sequence[Rows], settings: Settings, device: Device
    ) -> FitResult:
        """Return what `fit` makes of this `mode`, for the `batches` that are all its rows."""
        with device.active():
            rows = with_forgetting(joined(batches, device), settings)[1]
            if settings.half_life is not None:
                rows = _without_forgotten(rows)
            problem = first_problem(rows, mode.scaling, settings)
            mode = replace(mode, calibration=None)
            result = integrate(mode, problem.settings, problem)
            # With forgetting there is no `fit` to equal, so a slight correction is dropped at once.
            if settings.half_life and not differs(result, rough := integrate(mode, settings)):
                result = rough
            return self.calibrate(result, problem.rows) if settings.calibrates else result

    def posterior(self, settings: Settings, device: Device) -> FitResult:
        correction, has_all_rows = self.correction, self.summary.past is None
        if correction is not None and not correction.n_rows:
            return correction.origin.result
        if correction is not None and correction.is_before_refit and not has_all_rows:
            return correction.or_rough(super().posterior(settings, device))
        if correction is None or (correction.origin.matters and correction.state is None):
            if not has_all_rows:
                return super().posterior(settings, device)
            mode = self._current_mode(settings, device)
            return self._corrected(mode, self.recent, settings, device)
        rough = super().posterior(settings, device)
        return correction.or_rough(replace(rough, calibration=correction.origin.result.calibration))

    def _calibration(
        self, result: FitResult, summary: Summary, rows: Rows, settings: Settings, *, discards: bool
    ) -> Calibration | None:
        """Return the calibration that the buffer's left-out rows ask for, or else the last one.

        The rows must stand for all others. In a stream that is sorted by class they do not, and a
        factor that suits them would favour their classes.
        """
        if not settings.calibrates or (summary.past is None and not discards):
            return None  # While the buffer has all rows, `_corrected` finds it.
        faded = super()._calibration(result, summary, rows, settings, discards=discards)
        is_enough = rows.n_rows >= BUFFER_ROWS or (
            rows.total_weight >= _LEAST_SCORED_SHARE * result.total_weight
        )
        if not is_enough and faded is None:
            return None
        earlier, recent = _class_totals(summary, rows, result.n_classes)
        is_known = earlier.sum() + recent.sum() >= _LEAST_KNOWN_SHARE * result.total_weight
        unit = rows.total_weight / rows.n_rows
        if is_known and not _are_alike(earlier / unit, (earlier + recent) / unit):
            faded = None  # Its base is that of other shares.
        if not (is_enough and _are_alike(recent / unit, (earlier + recent) / unit)):
            return faded
        found = self.calibrate(result, rows).calibration
        if found is None or is_known:
            return found or faded
        # The classes of a `fit` are in no cell, but its calibration has their shares.
        is_alike = faded and np.abs(found.base - faded.base).max() < 2 * _SHARE_TOLERANCE
        return found if is_alike else faded


def _without_forgotten(rows: Rows) -> Rows:
    """Drop the oldest rows if they have next to no weight, which would only slow the chains."""
    totals = np.cumsum(to_host(rows.batch(slice(None)).weight))
    return rows.every(1, int(np.searchsorted(totals, _FORGOTTEN_SHARE * totals[-1])))


def _class_totals(summary: Summary, rows: Rows, n_classes: int) -> tuple[Array, Array]:
    """Return the weight of each class in the summary's cells, and in the `rows`."""
    cells, batch = summary.cells, rows.batch(slice(None))
    earlier = np.bincount(cells.labels, cells.counts, n_classes) if cells else np.zeros(n_classes)
    return earlier, np.bincount(to_host(batch.y).astype(int), to_host(batch.weight), n_classes)


def _are_alike(part: Array, whole: Array) -> bool:
    """Return whether the counts of the classes in a `part` of some rows have the whole's shares."""
    expected = whole * part.sum() / whole.sum()
    gaps = np.abs(np.log((part + 1) / (expected + 1)))
    return bool(np.all(gaps <= _SHARE_TOLERANCE + _SHARE_ERRORS / np.sqrt(expected + 1)))
