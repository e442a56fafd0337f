"""Add a few rows to a Gaussian posterior: the rule on their sites alone, in their outputs' space.

A network is linearised, as in an extended Kalman filter. Under a full covariance it stays on the
tangent of its last fit: the mean moves far in directions that only that tangent is flat in.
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
from sklearn_blr.result import FitResult
from sklearn_blr.rule import Natural

_TOLERANCE, _MAX_STEPS = 0.05, 40  # The next refit revises these sites in any case.
_MAX_OUTPUTS, _MAX_LOADINGS = 32, 2**22


@dataclass(frozen=True)
class FilterState:
    """A Gaussian over the weights whose precision is never factorised."""

    mean: Array
    precision: SymmetricMatrix
    score_variance: SymmetricMatrix | None = None  # as in `Component`

    @classmethod
    def of(cls, result: FitResult) -> Self:
        component = result.only
        return cls(component.q.mean, component.gaussian.precision, component.score_variance)

    def applied_to(self, result: FitResult) -> FitResult:
        """Return the last refit's `result`, with this posterior in place of its own."""
        component = replace(
            result.only.with_diagnostics(elbo=None),
            q=Gaussian(self.mean, self.precision.factorize().compact()),
            data_site=None,
            tangent=_tangent(result),
            score_variance=self.score_variance,
        )
        return result.with_only(component)

    def natural(self) -> Natural:
        return Natural((0.0, self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        mean = self.mean + precision.solve(linear[:, None])[:, 0]
        return replace(self, mean=mean, precision=precision)

    def gram(self, loadings: Array, curvature: Array) -> SymmetricMatrix:
        """Return ``loadings.T @ curvature @ loadings``, in the structure of the precision."""
        return self.precision.structure.gram(loadings, curvature @ loadings)


class _Outputs(NamedTuple):
    """The rows' outputs, less their earlier mean. The natural parameters are their sites'."""

    prior_covariance: Array
    sites: Natural
    dual: Array  # the earlier precision times `shift`
    shift: Array
    covariance: Array

    def natural(self) -> Natural:
        return self.sites

    def with_natural(self, value: Natural) -> _Outputs:
        (pull, curvature), prior = value.parts, self.prior_covariance
        inverse = namespace(pull).linalg.inv(identity(pull.shape[0], pull) + curvature @ prior)
        dual = inverse @ pull
        return _Outputs(prior, value, dual, prior @ dual, prior @ inverse)


def filtered(
    filter_state: FilterState,
    result: FitResult,
    loss: ObservationModel,
    rows: Rows,
    settings: Settings,
) -> FilterState:
    """`result` supplies the coordinates and hyperparameters. May raise `InvalidCandidate`."""
    n_outputs, scaling = loss.n_outputs, result.scaling
    size = max(min(_MAX_OUTPUTS, _MAX_LOADINGS // filter_state.mean.size) // n_outputs, 1)
    for start in range(0, rows.n_rows, size):
        batch = rows.batch(slice(start, start + size))
        kept, weight = forgetting(batch, settings)
        if kept < 1:
            filter_state = step(filter_state, _prior_site(filter_state, result), 1 - kept)
            if filter_state.score_variance is not None:
                filter_state = replace(
                    filter_state, score_variance=kept * filter_state.score_variance
                )
        strength = result.likelihood.noise.value / result.loss_divisor
        batch = batch._replace(
            y=(batch.y - scaling.target_center) / scaling.target_scale,
            weight=strength * weight,
        )
        filter_state = _updated(filter_state, result, loss, batch, settings)
    return filter_state


def _prior_site(filter_state: FilterState, result: FitResult) -> Natural:
    precisions = np.resize(result.only.prior.precisions, filter_state.mean.shape)
    pull = precisions * (
        (0.0 if result.only.prior.mean is None else result.only.prior.mean) - filter_state.mean
    )
    return Natural((pull, filter_state.precision.structure.embed(precisions)))


def _tangent(result: FitResult) -> Array | None:
    """Return the weights at which a network with a full covariance stays linearised."""
    q = result.only.q
    return q.mean if not result.model.is_linear and q.covariance.keeps_correlations else None


def _linearized(result: FitResult, mean: Array, X: Array) -> tuple[Array, Array]:
    """The outputs ``(rows, outputs)``, and their gradients, one under the other."""
    design, xp = result.scaling.design, namespace(mean)
    if mean.shape[0] == design.width and result.model.is_linear:
        loadings = dense(design.rows(X))
        return (loadings @ mean)[:, None], loadings
    network, point = result.model, mean if (tangent := _tangent(result)) is None else tangent
    trace = network.forward(point, design.features(X))
    seeds = (
        xp.broadcast_to(s, trace.outputs.shape) for s in identity(result.model.sizes[-1], mean)
    )
    jacobians = [network.jacobian(trace, network.backward(trace, seed)) for seed in seeds]
    loadings = xp.stack(jacobians, axis=1)
    return trace.outputs + loadings @ (mean - point), xp.reshape(loadings, (-1, mean.shape[0]))


def _updated(
    filter_state: FilterState,
    result: FitResult,
    loss: ObservationModel,
    batch: Batch,
    settings: Settings,
) -> FilterState:
    outputs, loadings = _linearized(result, filter_state.mean, batch.X)
    outputs, gains = batch.shifted(outputs), filter_state.precision.solve(loadings.T)
    covariance, zeros = loadings @ gains, np.zeros(loadings.shape[0])
    q = _Outputs(covariance, Natural((zeros, 0 * covariance)), zeros, zeros, covariance)
    rate, last_change = 1.0, math.inf
    for _ in range(_MAX_STEPS):
        before, q = q, step(q, _target(q, outputs, loss, batch, settings), rate)
        was, variance = before.covariance.diagonal() + 1e-300, q.covariance.diagonal() + 1e-300
        moves = np.abs(q.shift - before.shift) / np.sqrt(variance) + np.abs(variance / was - 1)
        if (change := float(moves.max()) / rate) < _TOLERANCE:
            precision = filter_state.precision + filter_state.gram(loadings, q.sites.parts[1])
            if (scores := filter_state.score_variance) is not None:
                weights = settings.class_weights
                own = loss if weights is None else ScoreVariance(loss, weights)
                variances = _target(q, outputs, own, batch, settings).parts[1]
                scores = scores + result.loss_divisor * filter_state.gram(loadings, variances)
            return FilterState(filter_state.mean + gains @ q.dual, precision, scores)
        if not math.isfinite(change):
            break
        rate, last_change = rate / 2 if change > 0.8 * last_change else rate, change
    raise InvalidCandidate("The rows' sites did not settle.")


def _target(
    q: _Outputs, outputs: Array, loss: ObservationModel, batch: Batch, settings: Settings
) -> Natural:
    (n_rows, _), kind = outputs.shape, settings.traits
    mean, each = outputs + q.shift.reshape(outputs.shape), np.arange(n_rows)
    is_joint = loss.is_joint
    variance = q.covariance.diagonal().reshape(outputs.shape)
    if is_joint:
        variance = q.covariance.reshape(outputs.shape * 2)[each, :, each, :]
    terms = loss.expected_terms(batch.y, mean, variance)
    if kind.has_unreliable_curvature:
        terms = terms._replace(curvature=loss.terms(batch.y, mean).curvature)
    if is_joint:
        blocks = np.zeros(outputs.shape * 2)
        blocks[each, :, each, :] = batch.weight[:, None, None] * terms.curvature
        curvature = blocks.reshape(q.covariance.shape)
    else:
        curvature = np.diag(np.maximum(batch.weight[:, None] * terms.curvature, 0).ravel())
    descent = -(batch.weight[:, None] * terms.gradient).ravel()
    return Natural((descent + curvature @ q.shift, curvature))
