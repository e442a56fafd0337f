"""Add a few rows to a Gaussian posterior, with that posterior as their prior.

The rule runs on the new rows' sites alone. It works in the space of those rows' outputs, which is
usually far smaller than the space of the weights.

A network is linearised, as in an extended Kalman filter. Under a full covariance it stays
linearised at the weights of the last refit. The mean can move far in directions where that
linearisation is constant, but where the network itself is not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data import Batch, Rows
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import SymmetricMatrix
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.forgetting import forgetting
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.class_weights import ScoreVariance
from sklearn_blr.loop import step
from sklearn_blr.result import FitResult, PriorValues
from sklearn_blr.rule import Natural

# The largest change of an output at convergence: that of its mean in standard deviations, plus the
# relative change of its variance. It can be loose, because the next refit revises these sites.
_TOLERANCE = 0.05
_MAX_STEPS = 40  # Rows that need more steps than this are left to a refit.
# The rate is halved unless a step shrinks the change to at most this share of the previous one.
_LEAST_CONTRACTION = 0.8
# The most outputs that are added at once. Each step inverts a square matrix of this size.
_MAX_OUTPUTS = 32
_MAX_JACOBIAN_ENTRIES = 2**22  # outputs x weights; so many take 32 MB


@dataclass(frozen=True)
class FilterState:
    """The Gaussian posterior between refits. It stores the precision, and no factor of it."""

    mean: Array
    precision: SymmetricMatrix
    score_variance: SymmetricMatrix | None = None  # as in `Component`

    @classmethod
    def of(cls, result: FitResult) -> Self:
        """Return the posterior of a refit."""
        component = result.mode
        return cls(component.q.mean, component.gaussian.precision, component.score_variance)

    def applied_to(self, result: FitResult) -> FitResult:
        """Return the last refit's `result`, with this posterior in place of its own."""
        component = replace(
            result.mode.with_diagnostics(elbo=None),
            q=Gaussian(self.mean, self.precision.factorize().compact()),
            data_site=None,
            tangent=_linearization_point(result),
            score_variance=self.score_variance,
        )
        return result.with_only(component)

    def faded(self, kept: float, prior: PriorValues) -> Self:
        """Return the posterior with the weight of every row so far multiplied by `kept`.

        Its natural parameters become a weighted average of their own values and the `prior`'s.
        """
        precisions = np.resize(prior.precisions, self.mean.shape)
        linear = precisions * ((0.0 if prior.mean is None else prior.mean) - self.mean)
        precision = kept * self.precision + (1 - kept) * self.precision.structure.embed(precisions)
        mean = self.mean + precision.solve((1 - kept) * linear[:, None])[:, 0]
        scores = None if self.score_variance is None else kept * self.score_variance
        return type(self)(mean, precision, scores)

    def gram(self, jacobian: Array, curvature: Array) -> SymmetricMatrix:
        """Return ``jacobian.T @ curvature @ jacobian``, in the structure of the precision."""
        return self.precision.structure.gram(jacobian, curvature @ jacobian)


class _OutputPosterior(NamedTuple):
    """The Gaussian posterior of the new rows' outputs, measured from their earlier mean.

    The m outputs of all rows form one flat vector. The natural parameters that the rule updates are
    those of the rows' sites, without the prior.
    """

    prior_covariance: Array  # (m, m), before these rows
    sites: Natural  # precision times mean (m,), and precision (m, m)
    dual: Array  # (m,), the inverse of `prior_covariance` times `shift`
    shift: Array  # (m,), the posterior mean
    covariance: Array  # (m, m)

    def natural(self) -> Natural:
        return self.sites

    def with_natural(self, value: Natural) -> _OutputPosterior:
        linear, curvature = value.parts
        prior = self.prior_covariance
        system = identity(linear.shape[0], linear) + curvature @ prior
        inverse = namespace(linear).linalg.inv(system)
        dual = inverse @ linear
        return _OutputPosterior(prior, value, dual, prior @ dual, prior @ inverse)


def filtered(
    filter_state: FilterState,
    result: FitResult,
    likelihood: ObservationModel,
    rows: Rows,
    settings: Settings,
) -> FilterState:
    """Return the filter state after these `rows`, which are in the user's units.

    `result` is the last refit, and supplies the scaling and the hyperparameters. Raise
    `InvalidCandidate` if the rows' sites do not converge.
    """
    n_outputs, scaling = likelihood.n_outputs, result.scaling
    most_outputs = min(_MAX_OUTPUTS, _MAX_JACOBIAN_ENTRIES // filter_state.mean.size)
    batch_size = max(most_outputs // n_outputs, 1)
    for start in range(0, rows.n_rows, batch_size):
        batch = rows.batch(slice(start, start + batch_size))
        kept, weight = forgetting(batch, settings)
        if kept < 1:
            filter_state = filter_state.faded(kept, result.mode.prior)
        data_scale = result.likelihood.noise.value / result.loss_divisor
        batch = batch._replace(
            y=(batch.y - scaling.target_center) / scaling.target_scale,
            weight=data_scale * weight,
        )
        filter_state = _with_batch(filter_state, result, likelihood, batch, settings)
    return filter_state


def _linearization_point(result: FitResult) -> Array | None:
    """Return the weights at which a network with a full covariance stays linearised."""
    q = result.mode.q
    return q.mean if not result.model.is_linear and q.covariance.keeps_correlations else None


def _linearized(result: FitResult, mean: Array, X: Array) -> tuple[Array, Array]:
    """Return the outputs ``(rows, outputs)`` and their Jacobian ``(rows * outputs, weights)``."""
    design, xp = result.scaling.design, namespace(mean)
    if result.model.is_linear and result.model.sizes[-1] == 1:
        jacobian = dense(design.rows(X))
        return (jacobian @ mean)[:, None], jacobian
    network = result.model
    point = mean if (last_point := _linearization_point(result)) is None else last_point
    trace = network.forward(point, design.features(X))
    seeds = (
        xp.broadcast_to(s, trace.outputs.shape) for s in identity(result.model.sizes[-1], mean)
    )
    by_output = [network.jacobian(trace, network.backward(trace, seed)) for seed in seeds]
    jacobian = xp.stack(by_output, axis=1)
    return trace.outputs + jacobian @ (mean - point), xp.reshape(jacobian, (-1, mean.shape[0]))


def _with_batch(
    filter_state: FilterState,
    result: FitResult,
    likelihood: ObservationModel,
    batch: Batch,
    settings: Settings,
) -> FilterState:
    """Run the rule on one batch's sites until they converge, and add them to the filter state."""
    outputs, jacobian = _linearized(result, filter_state.mean, batch.X)
    outputs = batch.shifted(outputs)
    cross_covariance = filter_state.precision.solve(jacobian.T)  # of the weights with the outputs
    covariance = jacobian @ cross_covariance
    zeros = np.zeros(jacobian.shape[0])
    q = _OutputPosterior(covariance, Natural((zeros, 0 * covariance)), zeros, zeros, covariance)
    rate, last_change = 1.0, math.inf
    for _ in range(_MAX_STEPS):
        before = q
        q = step(q, _target(q, outputs, likelihood, batch, settings), rate)
        old_variance = before.covariance.diagonal() + 1e-300
        variance = q.covariance.diagonal() + 1e-300
        mean_change = np.abs(q.shift - before.shift) / np.sqrt(variance)
        changes = mean_change + np.abs(variance / old_variance - 1)
        if (change := float(changes.max()) / rate) < _TOLERANCE:
            precision = filter_state.precision + filter_state.gram(jacobian, q.sites.parts[1])
            if (scores := filter_state.score_variance) is not None:
                weights = settings.class_weights
                score_loss = likelihood if weights is None else ScoreVariance(likelihood, weights)
                variances = _target(q, outputs, score_loss, batch, settings).parts[1]
                scores = scores + result.loss_divisor * filter_state.gram(jacobian, variances)
            return FilterState(filter_state.mean + cross_covariance @ q.dual, precision, scores)
        if not math.isfinite(change):
            break
        if change > _LEAST_CONTRACTION * last_change:
            rate /= 2
        last_change = change
    raise InvalidCandidate("The rows' sites did not converge.")


def _target(
    q: _OutputPosterior,
    outputs: Array,
    likelihood: ObservationModel,
    batch: Batch,
    settings: Settings,
) -> Natural:
    """Return the rule's target for the rows' sites, from the loss's expected derivatives."""
    mean = outputs + q.shift.reshape(outputs.shape)
    row = np.arange(outputs.shape[0])
    is_joint = likelihood.is_joint
    variance = q.covariance.diagonal().reshape(outputs.shape)
    if is_joint:
        variance = q.covariance.reshape(outputs.shape * 2)[row, :, row, :]
    terms = likelihood.expected_terms(batch.y, mean, variance)
    if settings.traits.has_unreliable_curvature:
        terms = terms._replace(curvature=likelihood.terms(batch.y, mean).curvature)
    if is_joint:
        blocks = np.zeros(outputs.shape * 2)
        blocks[row, :, row, :] = batch.weight[:, None, None] * terms.curvature
        curvature = blocks.reshape(q.covariance.shape)
    else:
        curvature = np.diag(np.maximum(batch.weight[:, None] * terms.curvature, 0).ravel())
    negative_gradient = -(batch.weight[:, None] * terms.gradient).ravel()
    return Natural((negative_gradient + curvature @ q.shift, curvature))
