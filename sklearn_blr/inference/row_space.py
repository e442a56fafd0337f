"""Turn a problem with far more weights than rows into one with a feature for each row, and back."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import HOST, Device, device_of, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.memory import take_columns
from sklearn_blr.data.scaling import Design, Scaling
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseCovariance, RowSpace, RowSpaceCovariance
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.result import Component


def row_space_device(problem: Problem) -> Device:
    """Sparse rows stay sparse only on the host, where rows too large for a device also are."""
    rows = problem.rows_in_memory
    device, (n_rows, n_columns) = device_of(rows.X), rows.X.shape
    # A float64 copy of the rows, and about five square matrices for their eigendecomposition.
    has_room = device.has_room(8 * n_rows * (n_columns + 5 * n_rows))
    return device if has_room and not rows.is_sparse else HOST


def row_space_of(problem: Problem) -> RowSpace:
    device, shrunk = row_space_device(problem), problem.prior.shrunk
    if np.count_nonzero(shrunk == 0) > problem.rows.n_rows:
        raise InvalidCandidate("There are more flat weights than rows.")
    prior_std = device.move(np.where(shrunk > 0, shrunk**-0.5, 0.0))
    X = device.move(problem.rows_in_memory.X)
    return RowSpace.of(problem.scaling.design.to(device).rows(X), prior_std)


def _inner_scaling(scaling: Scaling, space: RowSpace) -> Scaling:
    """Inner features are taken as they are."""
    ones = np.ones(space.rank + space.unshrunk.size - scaling.intercept)
    return replace(scaling, columns=ColumnStatistics(0 * ones, ones, np.nan * ones, np.nan * ones))


def projected(problem: Problem, space: RowSpace) -> Problem:
    rows, design, device = problem.rows_in_memory, problem.scaling.design, problem.rows.device
    features, flat = (
        [device.move(space.training_features())],
        space.unshrunk[space.unshrunk < design.scale.size],
    )
    if flat.size:
        own = Design(design.center[flat], design.scale[flat], intercept=False).to(device)
        features.append(dense(own.features(take_columns(rows.X, flat))))
    offset = rows.offset
    if problem.prior.mean is not None:  # Inner weights are measured from the prior's centre.
        known = design.to(device).outputs(rows.X, device.move(problem.prior.mean[None, :]))
        offset = rows.batch(slice(None)).shifted(known)[:, 0]
    rows = replace(rows, X=device.xp.concat(features, axis=1), offset=offset)
    if offset is not None and problem.traits.conjugate:
        rows = replace(rows, y=rows.y - offset, offset=None)
    prior = replace(
        problem.prior,
        fixed=np.append(np.zeros(space.rank), problem.prior.fixed[space.unshrunk]),
        shrunk=np.append(np.ones(space.rank), np.zeros(space.unshrunk.size)),
        mean=None,
    )
    return replace(problem, rows=rows, scaling=_inner_scaling(problem.scaling, space), prior=prior)


def mapped_back(inner: Component, problem: Problem, space: RowSpace) -> Component:
    """Return the component over all weights of the `problem`. Its site stays in the row space."""
    q, prior, scale = inner.gaussian, problem.prior, float(inner.prior.precisions[0])
    assert isinstance(q.covariance, DenseCovariance)
    mean = to_host(space.to_weights(device_of(space.loadings).move(q.mean[:, None]))[:, 0])
    covariance = RowSpaceCovariance(space.to(HOST), q.covariance, scale)
    return replace(
        inner,
        q=RowSpaceGaussian(mean if prior.mean is None else mean + prior.mean, covariance, q.mean),
        prior=replace(inner.prior, precisions=prior.precisions_at(scale), mean=prior.mean),
    )


def in_row_space(component: Component) -> Component:
    """Reverse `mapped_back`."""
    q = component.q
    assert isinstance(q, RowSpaceGaussian)
    precisions = q.covariance.inner_prior(component.prior.precisions)
    return replace(
        component,
        q=Gaussian(q.inner_mean, q.covariance.inner),
        prior=replace(component.prior, precisions=precisions, mean=None),
    )
