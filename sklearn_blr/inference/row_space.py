"""Fit a linear model with far more weights than rows in the space that the rows span.

The likelihood depends on the weights only through that space. The *inner* problem therefore has at
most one feature for each row, plus the unshrunk features. Outside the row space the posterior
equals the prior, so nothing is approximated.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import HOST, Device, device_of, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.scaling import Design, Scaling
from sklearn_blr.data.source import take_columns
from sklearn_blr.data.target import shifted_values
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseCovariance, RowSpace, RowSpaceCovariance
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors.features import FeaturePrior
from sklearn_blr.result import Component


def row_space_device(problem: Problem) -> Device:
    """Return the device for work in the row space: that of X, if X is dense and there is room.

    Sparse rows use the host, because only there do they stay sparse.
    """
    rows = problem.rows_in_memory
    device = device_of(rows.X)
    n_rows, n_columns = rows.X.shape
    # A float64 copy of the rows, and about five square matrices for their eigendecomposition.
    has_room = device.has_room(8 * n_rows * (n_columns + 5 * n_rows))
    return device if has_room and not rows.is_sparse else HOST


def row_space_of(problem: Problem) -> RowSpace:
    """Return the space spanned by the rows, with each column scaled by its weight's prior sd."""
    device, shrunk = row_space_device(problem), problem.prior.shrunk
    if np.count_nonzero(shrunk == 0) > problem.rows.n_rows:
        raise InvalidCandidate("There are more flat weights than rows.")
    prior_std = device.move(np.where(shrunk > 0, shrunk**-0.5, 0.0))
    X = device.move(problem.rows_in_memory.X)
    return RowSpace.of(problem.scaling.design.to(device).rows(X), prior_std)


def _inner_scaling(scaling: Scaling, space: RowSpace) -> Scaling:
    """Return the scaling of the inner problem, which leaves its features as they are."""
    n_features = space.rank + space.unshrunk.size - scaling.intercept
    return replace(scaling, columns=ColumnStatistics.standard(n_features))


def projected(problem: Problem, space: RowSpace) -> Problem:
    """Return the inner problem, whose features are the rows' coordinates in `space`."""
    rows, design, device = problem.rows_in_memory, problem.scaling.design, problem.rows.device
    features = [device.move(space.training_features())]
    unshrunk_columns = space.unshrunk[space.unshrunk < design.scale.size]
    if unshrunk_columns.size:
        unshrunk_design = Design(
            design.center[unshrunk_columns], design.scale[unshrunk_columns], intercept=False
        ).to(device)
        features.append(dense(unshrunk_design.features(take_columns(rows.X, unshrunk_columns))))
    offset = rows.offset
    if problem.prior.mean is not None:  # Inner weights are measured from the prior's mean.
        prior_outputs = design.to(device).outputs(rows.X, device.move(problem.prior.mean[None, :]))
        offset = rows.batch(slice(None)).shifted(prior_outputs)[:, 0]
    rows = replace(rows, X=device.xp.concat(features, axis=1), offset=offset)
    if offset is not None and problem.traits.conjugate:
        rows = replace(rows, y=shifted_values(rows.y, -offset), offset=None)
    prior = replace(
        problem.prior,
        fixed=np.append(np.zeros(space.rank), problem.prior.fixed[space.unshrunk]),
        shrunk=np.append(np.ones(space.rank), np.zeros(space.unshrunk.size)),
        mean=None,
    )
    return replace(problem, rows=rows, scaling=_inner_scaling(problem.scaling, space), prior=prior)


def mapped_back(inner: Component, prior: FeaturePrior, space: RowSpace) -> Component:
    """Return the component over all weights of the `prior`. Its site stays in the row space."""
    q = inner.gaussian
    scale = float(inner.prior.precisions[0])
    assert isinstance(q.covariance, DenseCovariance)
    mean = to_host(space.to_weights(device_of(space.loadings).move(q.mean[:, None]))[:, 0])
    covariance = RowSpaceCovariance(space.to(HOST), q.covariance, scale)
    return replace(
        inner,
        q=RowSpaceGaussian(mean if prior.mean is None else mean + prior.mean, covariance, q.mean),
        prior=replace(inner.prior, precisions=prior.precisions_at(scale), mean=prior.mean),
    )


def in_row_space(component: Component) -> Component:
    """Return the inner problem's component. This is the inverse of `mapped_back`."""
    q = component.q
    assert isinstance(q, RowSpaceGaussian)
    precisions = q.covariance.inner_prior(component.prior.precisions)
    return replace(
        component,
        q=Gaussian(q.inner_mean, q.covariance.inner),
        prior=replace(component.prior, precisions=precisions, mean=None),
    )
