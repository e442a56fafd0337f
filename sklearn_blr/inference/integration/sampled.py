"""Start Markov chains from a mixture of Gaussians, and turn their draws into a posterior."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.special import expit, softmax
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseCovariance
from sklearn_blr.families.fitted import Draws, FittedWeights
from sklearn_blr.inference.integration.chains import N_CHAINS, State, sample
from sklearn_blr.inference.integration.nodes import partition
from sklearn_blr.inference.integration.scales import angles_of
from sklearn_blr.inference.integration.target import Target
from sklearn_blr.inference.integration.thinning import balanced_half, quantile_features
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import Component, FitResult

# The seed is fixed, so that a fit repeats whatever its `random_state`.
_SEED = 0
# A chain must start with a loss at most this many nats above the mode's, and as many again for
# every ten weights. One that started far up a steep wall would reject every move.
_START_NATS = 20.0
_MAX_HALVINGS = 20
# The draws are split by the likelihood's values into this many components, each with one value.
# Ordered classes need more, because their cut points' spread is much of a probability's.
_N_COMPONENTS, _N_ORDERED_COMPONENTS = 3, 24
# Gaussians that summarise the draws. Each then has several times as many draws as weights.
_N_GAUSSIANS = 6
_PROBABILITY_WEIGHT = 6.0  # It gives a probability about twice the spread of the other features.
_N_PROBES = 32  # Thinning preserves so many made-up rows' outputs, and real rows' probabilities.


def _response(mode: Component) -> Array:
    """Return the derivative of the weights' mean in the likelihood's values, (P, d)."""
    if (uncertainty := mode.value_uncertainty) is not None:
        return np.linalg.solve(uncertainty.root.T, uncertainty.shifts.T)
    learnt = mode.likelihood.learnt
    return np.zeros((len(learnt.names) if learnt else 0, mode.q.mean.size))


def _start(target: Target, result: FitResult, rng: np.random.Generator) -> State:
    """Return a draw from the `result`'s Gaussians for each chain."""
    mode, scales = result.mode, target.scales
    chosen = np.searchsorted(np.cumsum(result.weights), (np.arange(N_CHAINS) + 0.5) / N_CHAINS)
    weights, log_scales, angles = [], [], []
    for index, count in zip(*np.unique(chosen, return_counts=True), strict=True):
        q, precisions = result.components[index].gaussian, result.components[index].prior.precisions
        weights.append(q.mean + q.covariance.sample(rng, count).T)
        values = precisions[scales.patterns.argmax(axis=1)] / scales.patterns.max(axis=1)
        log_scales.append(np.tile(np.log(values), (count, 1)))
        angles.append(np.tile(angles_of(result.components[index]), (count, 1)))
    points = mode_point = np.zeros((N_CHAINS, 0))
    if (learnt := mode.likelihood.learnt) is not None:
        mode_point = np.tile(learnt.point, (N_CHAINS, 1))
        stds = [mode.likelihood.log_stds.get(each.name, 1.0) for each in learnt.parameters]
        root = np.diag(stds) if mode.value_uncertainty is None else mode.value_uncertainty.root
        steps = rng.standard_normal(mode_point.shape) @ root.T
        points = np.clip(mode_point + steps, *learnt.bounds())
    start = np.concatenate(weights) + (points - mode_point) @ _response(mode)
    limit = target.loss(mode.q.mean[None], mode_point[:1]) + _START_NATS * (1 + start.shape[1] / 10)
    for _ in range(_MAX_HALVINGS):
        if not (is_far := target.loss(start, mode_point) > limit).any():
            break
        start[is_far] = (start[is_far] + mode.q.mean) / 2
    return State(start, np.concatenate(log_scales), points, np.concatenate(angles))


def _rescaled(weights: Array, target: Target, result: FitResult) -> Array:
    """Return the draws of weighted rows, stretched about their mean to suit the table itself.

    The stretch takes the Gaussian of the target's curvature to the one that the mode reports. That
    corrects a coreset's error in the curvature, and gives class weights their sandwich estimate
    (Williams and Savitsky, 2021).
    """
    mode, scales = result.mode, target.scales
    prior = scales.precision_matrix(scales.values, scales.angles)
    factor = np.linalg.cholesky(target.expected_curvature(mode.gaussian) + prior)
    reported = result.covariance_given_values(mode)
    assert isinstance(reported, DenseCovariance)
    values, vectors = np.linalg.eigh(factor.T @ reported.dense() @ factor)
    stretch = factor @ (vectors * np.sqrt(values)) @ np.linalg.solve(factor.T, vectors).T
    mean = weights.mean(axis=0)
    return mean + (weights - mean) @ stretch


def _features(target: Target, draws: State, rng: np.random.Generator) -> Array:
    """Return what thinning must preserve: each weight, and predictions at rows like the table's."""
    design, width = target.design, target.design.shape[1]
    moments = (design.T * target.row_weights) @ design / target.row_weights.sum()
    root = np.linalg.cholesky(moments + 1e-6 * np.diag(1 + np.diag(moments)))
    probes = root @ rng.standard_normal((width, _N_PROBES // target.likelihood.n_outputs + 1))
    outputs = (draws.weights.reshape(-1, width) @ probes).reshape(len(draws.weights), -1)
    features = [quantile_features(np.hstack([draws.weights, draws.points, outputs]))]
    if target.likelihood.traits.is_for_classes:
        rows = np.unique(design, axis=0)
        doubts = _probabilities(target, draws.weights[:N_CHAINS], rows).var(axis=0).sum(axis=0)
        doubtful = _probabilities(target, draws.weights, rows[np.argsort(-doubts)[:_N_PROBES]])
        features.append(_PROBABILITY_WEIGHT * doubtful.reshape(len(outputs), -1))
    return np.hstack(features)


def _probabilities(target: Target, weights: Array, rows: Array) -> Array:
    """Return a classifier's probabilities, (draws, classes, rows). Two classes need only one."""
    outputs = weights.reshape(-1, rows.shape[1]) @ rows.T
    logits = target.likelihood.to_logits(outputs.reshape(len(weights), -1, len(rows)))
    return expit(logits) if logits.shape[1] == 1 else softmax(logits, axis=1)


def _component(mode: Component, target: Target, draws: State, q: FittedWeights) -> Component:
    """Return a component with this q, and the mean hyperparameters of these draws."""
    variances = np.exp(-draws.log_scales).mean(axis=0)
    component = target.scales.component(mode, q, variances, draws.angles.mean(axis=0))
    component = replace(component, score_variance=None)  # The draws allow for it already.
    if not draws.points.size:
        return component
    likelihood = mode.likelihood.moved_to(draws.points.mean(axis=0))
    return replace(component, likelihood=likelihood, value_uncertainty=None)


def _thinned_clusters(target: Target, draws: State, rng: np.random.Generator) -> list[Array]:
    """Return the indices of half of the draws, clustered by the likelihood's values."""
    kept = balanced_half(_features(target, draws, rng))
    points = draws.points[kept]
    most = _N_ORDERED_COMPONENTS if target.likelihood.traits.is_ordered else _N_COMPONENTS
    clusters = partition(
        points / (points.std(axis=0) + 1e-300), np.full(kept.size, 1 / kept.size), most
    )
    return [kept[cluster] for cluster in clusters]


def _gaussian(weights: Array) -> Gaussian:
    """Return the Gaussian with the moments of these draws of the weights."""
    root = np.linalg.cholesky(np.atleast_2d(np.cov(weights.T)))
    return Gaussian(weights.mean(axis=0), DenseCovariance(root[None]))


def sampled_posterior(
    target: Target, result: FitResult, *, keeps_draws: bool
) -> tuple[FitResult, bool]:
    """Return the `result` with the chains' posterior, and whether the chains converged.

    Its components are draws or, without `keeps_draws`, Gaussians for ranges of the weights' size.
    """
    rng, scales = np.random.default_rng(_SEED), target.scales
    start = _start(target, result, rng)
    draws, converged = sample(target.for_chains(), start, _response(result.mode), rng)
    if target.is_coreset or result.mode.score_variance is not None:
        draws = draws._replace(weights=_rescaled(draws.weights, target, result))
    equal = np.ones(len(draws.weights))
    marginals = scales.marginals(draws.log_scales[:, None], draws.angles, equal[:, None])
    for name, values in target.values(draws.points).items():
        marginals.append(Marginal.of_points(name, np.log(values), equal))
    if keeps_draws:
        clusters = _thinned_clusters(target, draws, rng)
    else:
        clusters = np.array_split(np.argsort(np.linalg.norm(draws.weights, axis=1)), _N_GAUSSIANS)
    family = Draws if keeps_draws else _gaussian
    parts = [State(*(part[cluster] for part in draws)) for cluster in clusters]
    components = tuple(
        _component(result.mode, target, each, family(each.weights)) for each in parts
    )
    sizes = np.array([cluster.size for cluster in clusters])
    return result.integrated(components, sizes / sizes.sum(), tuple(marginals)), converged
