"""Turn a problem with far more weights than rows into one with a feature for each row, and back."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import HOST, Device, device_of, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.memory import take_columns
from sklearn_blr.data.scaling import Design, Scaling
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.covariance import DenseCovariance, RowSpace, RowSpaceCovariance
from sklearn_blr.inference.problem import Problem
from sklearn_blr.result import Fitted


def row_space_device(problem: Problem) -> Device:
    """Sparse rows stay sparse only on the host, where rows too large for a device also are."""
    rows = problem.rows_in_memory
    device, (n_rows, n_columns) = device_of(rows.X), rows.X.shape
    # A float64 copy of the rows, and about five square matrices for their eigendecomposition.
    has_room = device.has_room(8 * n_rows * (n_columns + 5 * n_rows))
    return device if has_room and not rows.is_sparse else HOST


def span_of(problem: Problem) -> RowSpace:
    device, shrunk = row_space_device(problem), problem.shrunk
    if np.count_nonzero(shrunk == 0) > problem.rows.n_rows:
        raise InvalidCandidate("There are more flat weights than rows.")
    prior_std = device.move(np.where(shrunk > 0, shrunk**-0.5, 0.0))
    X = device.move(problem.rows_in_memory.X)
    return RowSpace.of(problem.scaling.design.to(device).rows(X), prior_std)


def _inner_scaling(scaling: Scaling, span: RowSpace) -> Scaling:
    """Inner features are taken as they are."""
    ones = np.ones(span.rank + span.unshrunk.size - scaling.intercept)
    return replace(scaling, columns=ColumnStatistics(0 * ones, ones, np.nan * ones, np.nan * ones))


def narrowed(problem: Problem, span: RowSpace) -> Problem:
    rows, design, device = problem.rows_in_memory, problem.scaling.design, problem.rows.device
    features, flat = (
        [device.move(span.own_features())],
        span.unshrunk[span.unshrunk < design.scale.size],
    )
    if flat.size:
        own = Design(design.center[flat], design.scale[flat], intercept=False).to(device)
        features.append(dense(own.features(take_columns(rows.X, flat))))
    offset = rows.offset
    if problem.center is not None:  # Inner weights are measured from the prior's centre.
        known = design.to(device).outputs(rows.X, device.move(problem.center[None, :]))
        offset = rows.batch(slice(None)).shifted(known)[:, 0]
    rows = replace(rows, X=device.xp.concat(features, axis=1), offset=offset)
    if offset is not None and problem.traits.conjugate:
        rows = replace(rows, y=rows.y - offset, offset=None)
    return replace(
        problem,
        rows=rows,
        scaling=_inner_scaling(problem.scaling, span),
        fixed=np.append(np.zeros(span.rank), problem.fixed[span.unshrunk]),
        shrunk=np.append(np.ones(span.rank), np.zeros(span.unshrunk.size)),
        center=None,
    )


def lifted(inner: Fitted, problem: Problem, span: RowSpace) -> Fitted:
    """The record of the whole `problem`. Its root and its site stay in inner coordinates."""
    assert isinstance(inner.covariance, DenseCovariance)
    mean = to_host(span.to_weights(device_of(span.loadings).move(inner.mean[:, None]))[:, 0])
    return replace(
        inner,
        scaling=problem.scaling,
        mean=mean if problem.center is None else mean + problem.center,
        prior_precisions=problem.fixed + inner.prior_precisions[0] * problem.shrunk,
        prior_center=problem.center,
        covariance=RowSpaceCovariance(
            span.to(HOST), inner.covariance, float(inner.prior_precisions[0])
        ),
        inner_mean=inner.mean,
    )


def lowered(fitted: Fitted) -> Fitted:
    """The inverse of `lifted`."""
    covariance = fitted.covariance
    assert isinstance(covariance, RowSpaceCovariance)
    return replace(
        fitted,
        scaling=_inner_scaling(fitted.scaling, covariance.space),
        mean=fitted.inner_mean,
        prior_precisions=covariance.inner_prior(fitted.prior_precisions),
        prior_center=None,
        covariance=covariance.inner,
        inner_mean=None,
    )
