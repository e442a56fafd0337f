"""Add a few rows to the posterior of the last refit, with that posterior as their prior.

The rule runs on the new rows' sites alone. It works in the space of those rows' outputs, which is
usually far smaller than the space of the weights. The next refit replaces the result, so that only
has to be good enough to predict with meanwhile.

The weights consist of independent *parts*, which are all updated at once. These are the components
of a mixture, or the outputs of a linear model whose covariance does not correlate them. Each
component's weight is multiplied by its evidence for the new rows, as in a Gaussian-sum filter.

A network is linearised, as in an extended Kalman filter. Under a full covariance it stays
linearised at the weights of the last refit. The mean can move far in directions where that
linearisation is constant, but where the network itself is not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.sparse import dense
from sklearn_blr.backend.special import softmax
from sklearn_blr.data import Batch, Rows
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DiagonalCovariance,
    LowRankCovariance,
    RowSpaceCovariance,
    SymmetricMatrix,
)
from sklearn_blr.families.fitted import LowRankGaussian, RowSpaceGaussian
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.class_weights import ScoreVariance
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.loop import step
from sklearn_blr.result import FitResult
from sklearn_blr.rule import Natural

# The largest change of an output at convergence: that of its mean in standard deviations, plus the
# relative change of its variance. It can be loose, because the next refit revises these sites.
_TOLERANCE = 0.1
# The most outputs of one part that are added at once. Each step inverts a matrix of this size.
_MAX_OUTPUTS = 32
_MAX_JACOBIAN_ENTRIES = 2**22  # outputs x weights; so many take 32 MB
# A part with more outputs for each row is not filtered, because a refit would be faster.
_MAX_ROW_OUTPUTS = 256
_MAX_DENSIFIED_WEIGHTS = 1024  # A wider posterior in the row space is not filtered either.


class Effort(NamedTuple):
    """How hard the filter tries to make a batch's sites converge."""

    max_steps: int
    # The rate is halved unless a step shrinks the change to at most this share of the previous one.
    least_contraction: float


_USUAL_EFFORT = Effort(40, 0.8)  # Rows that need more are left to a refit.


def _has_separate_outputs(result: FitResult) -> bool:
    return result.model.is_linear and result.covariance_type != "full"


def can_filter(result: FitResult) -> bool:
    """Return whether rows can be added to this refit's posterior by filtering."""
    mode = result.mode
    if isinstance(mode.q, RowSpaceGaussian):
        return mode.q.mean.size <= _MAX_DENSIFIED_WEIGHTS and mode.score_variance is None
    return _has_separate_outputs(result) or result.model.sizes[-1] <= _MAX_ROW_OUTPUTS


@dataclass(frozen=True)
class FilterState:
    """The posterior between refits, with the weights of all M components joined end to end."""

    refit: FitResult  # It supplies the scaling and the hyperparameters.
    likelihoods: tuple[ObservationModel, ...]  # one for each component, or one for all
    mean: Array
    covariance: DenseCovariance | DiagonalCovariance | LowRankCovariance
    log_weights: Array  # (M,)
    score_variance: SymmetricMatrix | None  # as in `Component`
    loss: float = 0.0  # minus the log evidence of the rows since the refit
    # The sum of those rows' outputs less the intercepts, and of their squares, by output. Rows that
    # are like the earlier ones have a mean of zero.
    deviations: Array = 0.0

    @classmethod
    def of(cls, refit: FitResult, settings: Settings) -> Self:
        """Return the state at a refit, which may be integrated over its hyperparameters."""
        settings = replace(settings, covariance_type=refit.covariance_type)
        likelihood = settings.likelihood_for(refit.scaling, refit.total_weight)
        parts: list[Any] = [
            each.densified() if isinstance(each, RowSpaceCovariance) else each
            for each in (component.q.covariance for component in refit.components)
        ]
        values = [each.likelihood.values for each in refit.components]
        if not likelihood.learnt or all(each == refit.likelihood.values for each in values):
            values = [refit.likelihood.values]
        return cls(
            refit,
            tuple(map(likelihood.with_values, values)),
            np.concatenate([component.q.mean for component in refit.components]),
            DenseCovariance.stacked(parts) if refit.is_mixture else parts[0],
            np.log(refit.weights),
            refit.components[0].score_variance,
        )

    def result(self, total_weight: float) -> FitResult:
        """Return the last refit with this posterior in place of its own."""
        refit, n_components = self.refit, self.log_weights.size
        covariances: list[Any] = [self.covariance]
        if refit.is_mixture:
            assert isinstance(self.covariance, DenseCovariance)
            covariances = self.covariance.unstacked(n_components)
        family = LowRankGaussian if isinstance(self.covariance, LowRankCovariance) else Gaussian
        diagnostics = replace(refit.diagnostics, elbo=None)
        shared: dict[str, Any] = {
            "data_site": None,
            "diagnostics": diagnostics,
            "tangent": _linearization_point(refit),
            "score_variance": self.score_variance,
        }
        means = self.mean.reshape(n_components, -1)
        components = tuple(
            replace(component, q=family(mean, covariance), **shared)
            for component, mean, covariance in zip(
                refit.components, means, covariances, strict=True
            )
        )
        plug_in = refit.plug_in
        if plug_in is not None and self.score_variance is not None:
            plug_in = replace(plug_in, score_variance=self.score_variance)
        return replace(
            refit,
            components=components,
            weights=np.maximum(softmax(self.log_weights, axis=0), 1e-300),
            diagnostics=diagnostics,
            plug_in=plug_in,
            total_weight=total_weight,
        )

    def including(
        self, rows: Rows, settings: Settings, effort: Effort = _USUAL_EFFORT
    ) -> FilterState:
        """Return the state after these `rows`, which are on the host and in the user's units.

        Raise `InvalidCandidate` if the rows' sites do not converge.
        """
        refit, scaling, state = self.refit, self.refit.scaling, self
        most_outputs = min(_MAX_OUTPUTS, _MAX_JACOBIAN_ENTRIES // self.mean.size)
        row_outputs = 1 if _has_separate_outputs(refit) else refit.model.sizes[-1]
        batch_size = max(most_outputs // row_outputs, 1)
        for start in range(0, rows.n_rows, batch_size):
            batch = rows.batch(slice(start, start + batch_size))
            batch = batch._replace(
                y=scaling.scaled_y(batch.y),
                weight=refit.likelihood.noise.value / refit.loss_divisor * batch.weight,
            )
            state = _with_batch(state, batch, settings, effort)
        return state


class _OutputPosterior(NamedTuple):
    """The Gaussian posterior of the new rows' outputs, measured from their earlier mean.

    In each of B parts, the m outputs of all rows form one column. The natural parameters that the
    rule updates are those of the rows' sites, without the prior.
    """

    prior_covariance: Array  # (B, m, m), before these rows
    sites: Natural  # precision times mean (B, m, 1), and precision (B, m, m)
    dual: Array  # (B, m, 1), the inverse of `prior_covariance` times `shift`
    shift: Array  # (B, m, 1), the posterior mean
    covariance: Array  # (B, m, m)

    def natural(self) -> Natural:
        return self.sites

    def with_natural(self, value: Natural) -> _OutputPosterior:
        linear, curvature = value.parts
        prior = self.prior_covariance
        inverse = np.linalg.inv(np.eye(prior.shape[1]) + curvature @ prior)
        dual = inverse @ linear
        return _OutputPosterior(prior, value, dual, prior @ dual, prior @ inverse)

    @property
    def variances(self) -> Array:
        return self.covariance.diagonal(axis1=1, axis2=2) + 1e-300

    def divergences(self) -> Array:
        """Return each part's KL divergence from its prior."""
        prior, curvature = self.prior_covariance, self.sites.parts[1]
        log_dets = np.linalg.slogdet(np.eye(prior.shape[1]) + curvature @ prior).logabsdet
        squares = (self.dual * self.shift).sum(axis=(1, 2))
        return (squares - (curvature * self.covariance).sum(axis=(1, 2)) + log_dets) / 2


def _linearization_point(result: FitResult) -> Array | None:
    """Return the weights at which a network with a full covariance stays linearised."""
    q = result.mode.q
    return q.mean if not result.model.is_linear and q.covariance.keeps_correlations else None


def _linearized(state: FilterState, X: Array) -> tuple[Array, Array]:
    """Return each part's outputs (B, m), and their Jacobian (m, weights) that all parts share."""
    refit, mean = state.refit, state.mean
    design, network = refit.scaling.design, refit.model
    if network.is_linear:
        jacobian = dense(design.rows(X))
        if network.sizes[-1] > 1 and not _has_separate_outputs(refit):
            by_output = np.eye(network.sizes[-1])[..., None] * jacobian[:, None, None, :]
            jacobian = by_output.reshape(-1, network.n_weights)
        return mean.reshape(-1, jacobian.shape[1]) @ jacobian.T, jacobian
    point = mean if (last_point := _linearization_point(refit)) is None else last_point
    trace = network.forward(point, design.features(X))
    seeds = (np.broadcast_to(seed, trace.outputs.shape) for seed in np.eye(network.sizes[-1]))
    by_output = [network.jacobian(trace, network.backward(trace, seed)) for seed in seeds]
    jacobian = np.stack(by_output, axis=1).reshape(-1, mean.size)
    return (trace.outputs.ravel() + jacobian @ (mean - point))[None], jacobian


def _with_batch(
    state: FilterState, batch: Batch, settings: Settings, effort: Effort
) -> FilterState:
    """Run the rule on one batch's sites until they converge, and add them to the state."""
    outputs, jacobian = _linearized(state, batch.X)
    outputs = outputs if batch.offset is None else outputs + batch.offset.ravel()
    n_parts, size = outputs.shape
    # The covariances (B, m, weights) of the outputs with the weights.
    cross = state.covariance.times_rows(np.tile(jacobian, n_parts))
    cross = cross.reshape(size, n_parts, -1).swapaxes(0, 1)
    covariance, zeros = cross @ jacobian.T, np.zeros((n_parts, size, 1))
    q = _OutputPosterior(covariance, Natural((zeros, 0 * covariance)), zeros, zeros, covariance)
    rate, last_change = 1.0, math.inf
    for _ in range(effort.max_steps):
        before, (target, losses) = q, _target(state, state.likelihoods, q, outputs, batch)
        q = step(q, target, rate)
        variances = q.variances
        changes = np.abs(q.shift - before.shift)[..., 0] / np.sqrt(variances)
        changes += np.abs(variances / before.variances - 1)
        if (change := float(changes.max()) / rate) < _TOLERANCE:
            break
        if not math.isfinite(change):
            raise InvalidCandidate("The rows' sites are not finite.")
        if change > effort.least_contraction * last_change:
            rate /= 2
        last_change = change
    else:
        raise InvalidCandidate("The rows' sites did not converge.")

    # The losses are those of the last step's start, so the divergences must be too.
    log_joint = (
        state.log_weights - losses - before.divergences().reshape(losses.size, -1).sum(axis=1)
    )
    log_evidence = float(np.logaddexp.reduce(log_joint))
    if (scores := state.score_variance) is not None:
        models, weights = state.likelihoods, settings.class_weights
        if weights is not None:
            models = tuple(ScoreVariance(each, weights) for each in models)
        roots = _rows_of(_target(state, models, q, outputs, batch)[0].parts[1], jacobian)
        roots = np.split(roots, losses.size, axis=1)[log_joint.argmax()]
        scores = scores + state.refit.loss_divisor * scores.structure.gram(roots, roots)
    return FilterState(
        state.refit,
        state.likelihoods,
        state.mean + (q.dual.mT @ cross).ravel(),
        state.covariance.with_rows(_rows_of(q.sites.parts[1], jacobian)),
        log_joint - log_evidence,
        scores,
        state.loss - log_evidence,
        state.deviations + _deviations(state, batch),
    )


def _deviations(state: FilterState, batch: Batch) -> Array:
    """Return what a batch adds to the `deviations`, which only a centred linear model has."""
    refit = state.refit
    if not (refit.model.is_linear and refit.scaling.intercept):
        return np.zeros((2, 1))
    weights = refit.mode.q.mean.reshape(refit.model.sizes[-1], -1)
    outputs = refit.scaling.design.outputs(batch.X, weights) - weights[:, -1]
    return np.stack([outputs.sum(axis=0), np.sum(outputs**2, axis=0)])


def _rows_of(curvatures: Array, jacobian: Array) -> Array:
    """Return rows (m, B * weights) whose Gram matrix has each part's curvature as its blocks."""
    values, vectors = np.linalg.eigh(curvatures)
    rows = np.sqrt(np.maximum(values, 0.0))[..., None] * vectors.mT @ jacobian
    return rows.swapaxes(0, 1).reshape(len(jacobian), -1)


def _terms(likelihoods: tuple[ObservationModel, ...], traits: Traits, *columns: Array) -> RowTerms:
    """Return the terms of y and the outputs' moments. The likelihoods share the rows equally."""
    if len(likelihoods) > 1:
        parts = zip(
            likelihoods, *(np.split(each, len(likelihoods)) for each in columns), strict=True
        )
        found = [_terms((likelihood,), traits, *own)[:3] for likelihood, *own in parts]
        return RowTerms(*map(np.concatenate, zip(*found, strict=True)))
    (likelihood,), (y, mean, variance) = likelihoods, columns
    terms = likelihood.expected_terms(y, mean, variance)
    if traits.has_unreliable_curvature:
        return terms._replace(curvature=likelihood.terms(y, mean).curvature)
    return terms


def _target(
    state: FilterState,
    likelihoods: tuple[ObservationModel, ...],
    q: _OutputPosterior,
    outputs: Array,
    batch: Batch,
) -> tuple[Natural, Array]:
    """Return the rule's target for the rows' sites, and each component's expected loss."""
    likelihood = likelihoods[0]
    n_components, n_rows, n_outputs = state.log_weights.size, len(batch.y), likelihood.n_outputs
    is_separate = _has_separate_outputs(state.refit)

    def by_row(values: Array) -> Array:
        return values.T if is_separate else values.reshape(-1, n_outputs)

    def by_part(values: Array) -> Array:
        return values.T if is_separate else values.reshape(outputs.shape)

    mean, row = by_row(outputs + q.shift[..., 0]), np.arange(n_rows)
    y, weight = (np.concatenate([each] * n_components) for each in (batch.y, batch.weight))
    pairs = (n_components, n_rows, n_outputs, n_rows, n_outputs)
    if likelihood.is_joint:
        variance = q.covariance.reshape(pairs)[:, row, :, row, :].swapaxes(0, 1)
        variance = variance.reshape(-1, n_outputs, n_outputs)
    else:
        variance = by_row(q.variances)
    terms = _terms(likelihoods, state.refit.traits, y, mean, variance)
    if likelihood.is_joint:
        blocks, own = np.zeros(pairs), weight[:, None, None] * terms.curvature
        blocks[:, row, :, row, :] = own.reshape(*pairs[:3], n_outputs).swapaxes(0, 1)
        curvature = blocks.reshape(q.covariance.shape)
    else:
        own = by_part(np.maximum(weight[:, None] * terms.curvature, 0.0))
        curvature = own[..., None] * np.eye(own.shape[1])
    linear = curvature @ q.shift - by_part(weight[:, None] * terms.gradient)[..., None]
    return Natural((linear, curvature)), terms.loss.reshape(n_components, -1) @ batch.weight
