"""Carry a posterior that was corrected with all its rows at hand, while more rows arrive.

A correction of skew can take seconds, so nothing here is computed until a posterior is asked for.
The result does not depend on when that happens.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.linalg import LinAlgError

from sklearn_blr.backend import Array, to_host
from sklearn_blr.data import Rows
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseCovariance
from sklearn_blr.families.fitted import Draws
from sklearn_blr.inference.integration import integrate
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.filtering import Effort, FilterState, can_filter
from sklearn_blr.posterior import Posterior
from sklearn_blr.result import FitResult

_N_GAUSSIANS = 8  # So many summarise the draws, or one for each component if that is more.
# The widest of them converge slowly, and to give up would cost the correction or more chains.
_EFFORT = Effort(max_steps=400, least_contraction=1.0)
# A correction matters if it moves a weight by this many sds, or changes an sd by this factor.
_LEAST_MOVEMENT, _LEAST_WIDENING = 0.1, 1.05
_PRECISE_STD = 0.2  # in widths of the loss. A weight's skewness is at most about that large.
_CLEAR_WIDENING = 1.25  # A smaller factor could be the filter's own error.
# The filter keeps the columns' scales, and so their prior, and the likelihood's values. These are
# the factor and the share by which they may change, and the sds by which a weight may move.
_MOST_RESCALING, _VALUE_TOLERANCE, _MOST_MOVEMENT = 2.0, 0.25, 4.0


def with_gaussians(result: FitResult) -> FitResult:
    """Return the `result` with Gaussians in place of any draws, for ranges of the weights' size."""
    draws = [each.q.values for each in result.components if isinstance(each.q, Draws)]
    if not draws:
        return result
    # The ranges are finer in the tail, to which rows that stay separable move the posterior.
    cuts = 1 - np.linspace(1, 0, math.ceil(_N_GAUSSIANS / len(draws)) + 1)[1:-1] ** 2
    clusters = [
        (component, cluster, weight * len(cluster) / len(values))
        for component, values, weight in zip(result.components, draws, result.weights, strict=True)
        for cluster in np.split(
            values[np.argsort(np.vecdot(values, values))], (cuts * len(values)).astype(int)
        )
        if len(cluster)
    ]
    gaps = [cluster - cluster.mean(axis=0) for _, cluster, _ in clusters]
    scatters = np.stack([each.T @ each for each in gaps])
    # A cluster can have fewer draws than weights, so it borrows a little of the pooled covariance.
    n_weights, pooled = scatters.shape[1], scatters.sum(axis=0) / sum(map(len, gaps))
    components = []
    for (component, cluster, _), scatter in zip(clusters, scatters, strict=True):
        borrowed = min(n_weights / len(cluster), 1.0) ** 2 / 2
        root = np.linalg.cholesky((1 - borrowed) * scatter / len(cluster) + borrowed * pooled)
        q = Gaussian(cluster.mean(axis=0), DenseCovariance(root[None]))
        components.append(replace(component, q=q, value_uncertainty=None))
    weights = np.array([weight for *_, weight in clusters])
    return result.integrated(tuple(components), weights, result.marginals)


def _differences(corrected: FitResult, rough: FitResult) -> tuple[Array, Array]:
    """Return the gaps between the weights' means in `corrected` sds, and the ratios of the sds."""
    first, second = Posterior(corrected), Posterior(rough)
    gaps = np.abs(first.mean - second.mean) / (first.std + 1e-300)
    return gaps, (first.std + 1e-300) / (second.std + 1e-300)


def differs(corrected: FitResult, rough: FitResult) -> bool:
    """Return whether a correction has changed the weights' posterior enough to matter."""
    gaps, ratios = _differences(corrected, rough)
    widening = max(ratios.max(), 1 / ratios.min())
    return bool(gaps.max() > _LEAST_MOVEMENT or widening > _LEAST_WIDENING)


def _is_precise(result: FitResult) -> bool:
    """Return whether the loss is nearly quadratic over the whole range of each weight."""
    std = math.sqrt(result.mode.q.covariance.diagonal().max())
    return std < _PRECISE_STD * (result.likelihood.width or 1.0)


def is_out_of_date(earlier: FitResult, later: FitResult) -> bool:
    """Return whether a `later` refit has changed more than a filter from `earlier` could follow."""
    old, new = earlier.likelihood.values, later.likelihood.values
    rescaling = np.log(earlier.scaling.design.scale / later.scaling.design.scale)
    return bool(
        np.any(np.abs(rescaling) > math.log(_MOST_RESCALING))
        or not all(math.isclose(old[name], new[name], rel_tol=_VALUE_TOLERANCE) for name in old)
        or _differences(earlier, later)[0].max() > _MOST_MOVEMENT
    )


def is_still_better(carried: FitResult, rough: FitResult) -> bool:
    """Return whether a `carried` posterior is to be preferred to that of a later, `rough` refit.

    The refit follows new rows better, but it lacks the tail of a skewed posterior. So the carried
    one is kept only while it is clearly wider, and the refit lies within it. The more of that tail
    the refit lacks, the further off it may lie.
    """
    gaps, ratios = _differences(carried, rough)
    is_wider = ratios.max() > _CLEAR_WIDENING and ratios.min() > 1 / _CLEAR_WIDENING
    return bool(is_wider and np.all(gaps < 1 + ratios)) and not is_out_of_date(carried, rough)


@dataclass(frozen=True)
class Origin:
    """The posterior from which a `Correction` starts."""

    find: Callable[[], FitResult]
    mode: FitResult  # the uncorrected fit of the same rows
    settings: Settings

    @cached_property
    def result(self) -> FitResult:
        return self.find()

    @cached_property
    def matters(self) -> bool:
        """Whether the weights' posterior differs from the one that needs no rows."""
        return differs(self.result, integrate(self.mode, self.settings))


@dataclass(frozen=True)
class Correction:
    """A corrected posterior, and the rows that have arrived since."""

    origin: Origin
    filtered: FilterState | None = None  # the origin with the rows before the `pending` ones
    pending: tuple[Rows, ...] = ()  # batches on the host, which no one has needed yet
    n_rows: int = 0  # since the origin
    is_before_refit: bool = False  # whether the stream has had a refit since, or waits for one

    def including(self, rows: Rows) -> Correction:
        """Return the correction with a copy of these `rows`, as the caller may reuse its arrays."""
        grown = replace(self, n_rows=self.n_rows + rows.n_rows)
        if vars(self.origin).get("matters") is False:
            return replace(grown, pending=())
        rows = rows.mapped(lambda part: to_host(part).copy())
        if (state := vars(self).get("state")) is not None:
            return replace(grown, filtered=state, pending=(rows,))
        return replace(grown, pending=(*self.pending, rows))

    @cached_property
    def state(self) -> FilterState | None:
        """The origin's posterior given all later rows, or None if the filter cannot add them."""
        result, settings = self.origin.result, self.origin.settings
        if not can_filter(result):
            return None
        try:
            state = self.filtered or FilterState.of(with_gaussians(result), settings)
            for rows in self.pending:
                state = state.including(rows, settings, _EFFORT)
        except (InvalidCandidate, LinAlgError):
            return None
        return state

    def or_rough(self, rough: FitResult) -> FitResult:
        """Return the corrected posterior, or the stream's `rough` one if that is as good."""
        if self.is_before_refit and (_is_precise(rough) or is_out_of_date(self.origin.mode, rough)):
            return rough  # The origin need not even be computed.
        if not self.origin.matters or self.state is None:
            return rough
        carried = self.state.result(rough.total_weight)
        return rough if self.is_before_refit and not is_still_better(carried, rough) else carried
