"""Scores of the whole predictive distribution."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.checks import real_target
from sklearn_blr.data.dask import column_in_memory, is_dask
from sklearn_blr.estimators.kalman import BLRKalmanRegressor
from sklearn_blr.estimators.lazy import LazyDistribution, LazyRows, distribution_of
from sklearn_blr.estimators.validation.inputs import check_weights
from sklearn_blr.inspection import reach
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.arguments import one_per_row

__all__ = ["interval_coverage", "log_density_scorer", "neg_crps_scorer"]


class _Scorer:
    """A scikit-learn scorer that returns the weighted mean of a score over rows. Higher is better.

    Call it as ``scorer(model, X, y, sample_weight=None)``. With metadata routing on, the scorer
    receives `sample_weight` unless `set_score_request` says otherwise.
    """

    def __init__(
        self, name: str, row_scores: Callable[[Any, Any], Array], request: bool | str | None = True
    ) -> None:
        self._name = name
        self._row_scores = row_scores
        self._request = request

    def __call__(self, model: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        estimator, X = reach(model, X)
        if isinstance(estimator, BLRKalmanRegressor):  # Score the forecast, as its `score` does.
            dist = estimator.forecast_dist(X)
            y, sample_weight = estimator._scored(y, sample_weight, len(dist))
        elif is_dask(X):
            return _lazy_mean(LazyRows(estimator, X), self._row_scores, y, sample_weight)
        else:
            dist = distribution_of(estimator, X)
        scores = to_host(self._row_scores(dist, y)).astype(np.float64)
        return float(np.average(scores, weights=check_weights(sample_weight, len(scores))))

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Return a copy of this scorer that requests the weights, declines them or renames them."""
        return type(self)(self._name, self._row_scores, sample_weight)

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self._name)
        request.score.add_request(param="sample_weight", alias=self._request)
        return request

    def _accept_sample_weight(self) -> bool:
        """Return True. With routing off, scikit-learn's searches ask this of a dict's scorers."""
        return True

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled search holds its scorer. Record only the public name and the request, so that
        # the pickle still opens after this class changes.
        return _restore_scorer, (self._name, self._request)


def _lazy_mean(rows: LazyRows, scores: Callable[[Any, Any], Array], y: Any, weight: Any) -> float:
    """Return the weighted mean of ``scores(distribution, y)`` over Dask partitions."""
    return rows.means(lambda model, X, y: [scores(distribution_of(model, X), y)], y, weight)[0]


def _restore_scorer(name: str, request: bool | str | None) -> _Scorer:
    """Rebuild a pickled scorer. Pickles refer to this function by name, so do not rename it."""
    return globals()[name].set_score_request(sample_weight=request)


def _require_regression(dist: Any, what: str, instead: str) -> RegressionDistribution:
    if not isinstance(dist, RegressionDistribution):
        raise TypeError(f"{what} needs the predictive distribution of a regressor. {instead}")
    return dist


def _negative_crps(dist: Any, y: Any) -> Array:
    dist = _require_regression(dist, "neg_crps_scorer", "Use log_density_scorer.")
    scores = to_host(dist.crps(y))
    return -scores.reshape(len(scores), -1).mean(axis=1)


def _log_density(dist: Any, y: Any) -> Array:
    logs = to_host(dist.logpdf(y))
    return logs.reshape(len(logs), -1).sum(axis=1)


log_density_scorer = _Scorer("log_density_scorer", _log_density)
"""The mean log density of y under the predictive distribution, or log probability of its label.

Call it as ``scorer(model, X, y, sample_weight=None)``, or give it as `scoring`. Higher is better.
The log densities of several targets are added.
With metadata routing it asks for `sample_weight`, and ``set_score_request(sample_weight=...)``
returns a copy that asks otherwise.
"""
neg_crps_scorer = _Scorer("neg_crps_scorer", _negative_crps)
"""The negative of a regressor's mean continuous ranked probability score.

Use it in the same way as `log_density_scorer`.
"""


def interval_coverage(y: Any, dist: RegressionDistribution, coverage: float = 0.9) -> float:
    """Return the fraction of `y` that lies in the central intervals of `dist`.

    Each interval holds the probability `coverage`, so a calibrated model gives about that value.
    """
    if isinstance(lazy := cast(Any, dist), LazyDistribution):
        return _lazy_mean(lazy._rows, partial(_is_covered, coverage), y, None)
    return float(np.mean(_is_covered(coverage, dist, y)))


def _is_covered(coverage: float, dist: Any, y: Any) -> Array:
    """Return the share of each row's targets that lie in their central intervals, (n,)."""
    _require_regression(dist, "interval_coverage", "Pass predict_dist(regressor, X).")
    low, high = map(to_host, dist.interval(coverage))
    values = column_in_memory("y", y)
    values = real_target(values if values.shape == low.shape else one_per_row(y, len(dist)))
    if np.isnan(values).any():
        raise ValueError("y contains NaN. Drop those rows.")
    return ((low.T <= values.T) & (values.T <= high.T)).reshape(-1, len(low)).mean(axis=0)
