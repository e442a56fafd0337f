"""Run a minibatch solver, on a network or a linear model."""

from __future__ import annotations

import math
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace, to_host
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import Diagonal, DiagonalCovariance, DiagonalMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import BernoulliWeights, FittedWeights, PointMass
from sklearn_blr.families.stochastic import (
    Bernoulli,
    FixedCovariance,
    MeanField,
    SpikeAndSlab,
    Stochastic,
)
from sklearn_blr.inference.hyperparameters.network import after_epoch
from sklearn_blr.inference.network import first_weights, network_start, prior_values
from sklearn_blr.inference.network_prior import fan_in_strength
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import has_same_covariance
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.result import Component, Diagnostics, FitResult
from sklearn_blr.solvers.minibatch.epochs import Diverged, State, solve
from sklearn_blr.solvers.minibatch.options import MinibatchOptions, StepOptions
from sklearn_blr.solvers.minibatch.tempering import LEAST_SPREAD, hold_out
from sklearn_blr.solvers.table import Exact, Online

_TOLERANCE = 1.0
_LINEAR_STEPS, _NETWORK_STEPS = 3000, 10_000
_LEAST_EPOCHS = 20
_CLASSIFIER_EPOCHS = 160  # On few rows more gain nothing. A regressor's noise may go on falling.
_SMALLEST_BATCH, _LARGEST_BATCH, _BATCHES_PER_EPOCH = 32, 256, 64
_POWER_STEPS = 8


def fit_by_minibatches(problem: Problem, start: FitResult | None) -> Component:
    settings, (model, host_prior, noise) = problem.settings, network_start(problem, start)
    rows, past = problem.rows_in_memory, problem.past_site(problem.likelihood)
    n_rows = rows.n_rows
    batch_size = settings.batch_size or min(
        max(n_rows // _BATCHES_PER_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH
    )
    steps_per_epoch = -(-n_rows // batch_size)
    wanted = _LINEAR_STEPS if problem.model.is_linear or settings.is_stream else _NETWORK_STEPS
    if problem.settings.n_classes:
        wanted = min(wanted, max(_CLASSIFIER_EPOCHS * steps_per_epoch, _LINEAR_STEPS))
    n_epochs = settings.max_iter or max(-(-wanted // steps_per_epoch), _LEAST_EPOCHS)
    cools = (
        getattr(settings.solver_parameters, "spread", None) == "auto"
        and not problem.model.is_linear
    )
    # A cold mean leaves small residuals, which a predicted noise would take at face value.
    cools = cools and problem.traits.n_outputs == 1
    warmest = fan_in_strength(problem.model)
    validation = (
        hold_out(rows, _constant_misfit(problem, model), warmest, settings.rng) if cools else None
    )
    own_share, kind = problem.rows.total_weight / problem.total_weight, problem.traits
    course = MinibatchOptions(
        model,
        rows,
        replace(problem.noise, count=problem.noise.count * own_share),
        problem.temperature,
        problem.constant * own_share,
        _method(problem, n_epochs * steps_per_epoch, LEAST_SPREAD if validation else 1.0),
        min(batch_size, n_rows),
        n_epochs,
        _TOLERANCE if settings.tol is None else settings.tol,
        stops_early=bool(settings.tol),
        validation=validation,
        needs_unit=not (problem.settings.n_classes or kind.conjugate or kind.n_outputs > 1),
        past=past and past.to(rows.device),
    )
    prior, weights = host_prior.to(rows.device), first_weights(problem, start)
    unit = course.unit_of(model, weights)
    prior_precision = course.combined_prior(prior, noise)[0] / course.effective_rows(noise, unit)
    q = _start(problem, start, host_prior, weights, prior_precision, unit)
    if not course.method.rate:
        rate = _stable_rate(course, q, prior_precision, problem, unit)
        course = replace(course, method=replace(course.method, rate=rate))
    # Signs have a uniform prior. The Gaussian one only gave them their size.
    has_signs = isinstance(q, Bernoulli)
    acting = GaussianPrior(0 * prior.base, (), 0.0) if has_signs else prior
    try:
        state, progress, curve = solve(
            course, q, acting, noise, settings.rng, partial(after_epoch, course), problem.report
        )
    except Diverged:
        raise ValueError(
            f"The fit diverged: learning_rate={course.method.rate:.3g} is too high for "
            f"solver={settings.solver.name!r} on these data. Try a tenth of it or less"
            + (", or 'auto'." if settings.learning_rate else ".")
        ) from None
    state = replace(state, prior=prior) if has_signs else state
    return _component(problem, course, state, curve, progress.converged)


def _constant_misfit(problem: Problem, model: NetworkModel) -> float:
    """Return the `log_misfit` of the best prediction that ignores X."""
    # A loss that is no density is compared at the parameters that the fit starts with.
    likelihood = problem.likelihood if problem.traits.includes_normalizer else model.likelihood
    return likelihood.baseline_misfit(problem.rows_in_memory, problem.first_output)


def _method(problem: Problem, n_steps: int, auto_spread: float) -> StepOptions:
    solver, options = problem.settings.solver, copy(problem.settings.solver_parameters)
    assert not isinstance(solver.curvature, Exact | Online)
    if getattr(options, "curvature_decay", None) == "auto":
        options.curvature_decay = 1 - min(max(10 / n_steps, 1e-3), 0.1)
    spread = getattr(options, "spread", 1.0)
    return StepOptions(
        spread=auto_spread if spread == "auto" else spread,
        n_draws=0 if solver.at_mean else options.n_samples,
        curvature=solver.curvature,
        transforms=solver.transforms(options),
        schedule=options.schedule,
        rate=problem.settings.learning_rate or solver.rate or 0.0,
    )


def _start(
    problem: Problem,
    start: FitResult | None,
    prior: GaussianPrior,
    weights: Array,
    prior_precision: Array,
    unit: float,
) -> Stochastic:
    """The solver's family at the first weights, in the dtype of X."""
    device, options = problem.rows.device, problem.settings.solver_parameters
    family = problem.settings.solver.family
    xp = device.xp
    X = problem.rows_in_memory.X
    is_single = X.dtype == namespace(X).float32
    dtype = "float32" if is_single and problem.scaling.design.fits_float32 else "float64"
    mean = as_float(device.move(weights), dtype)
    if family is FixedCovariance:
        covariance = _preconditioner(options.preconditioner, weights.size)
        return FixedCovariance(mean, None if covariance is None else like(covariance, mean))
    if family is Bernoulli:
        gain = _gains(problem, prior)
        logit = np.arctanh(np.clip(weights / gain, -0.99, 0.99))
        return Bernoulli(like(logit, mean), like(gain, mean), options.relaxation)
    if not problem.settings.solver.has_posterior:
        return MeanField(mean, xp.zeros_like(mean))
    precision = as_float(prior_precision + options.initial_curvature, dtype)
    if family is SpikeAndSlab:
        units, droppable = _units(problem.model)
        keep = 1 - options.dropout_rate * droppable
        mean = mean if start is None else mean / like(keep[units], mean)
        return SpikeAndSlab(mean, precision, device.move(units), like(keep, mean))
    if start and start.only.data_site and has_same_covariance(start, Diagonal(), weights.size):
        curvature = start.only.data_site.curvature.without_negatives().diagonal()
        curvature = curvature / (start.total_weight * unit)
        precision = as_float(prior_precision, dtype) + like(curvature, mean)
    return MeanField(mean, precision)


def _preconditioner(given: Any, size: int) -> Array | None:
    if given is None:
        return None
    covariance = np.asarray(to_host(given))
    valid = covariance.dtype.kind in "iuf" and covariance.shape in ((size,), (size, size))
    if valid and np.isfinite(covariance).all() and np.allclose(covariance, covariance.T):
        spectrum = covariance if covariance.ndim == 1 else np.linalg.eigvalsh(covariance)
        if spectrum.min() > 0:
            return covariance.astype(np.float64)
    raise ValueError(
        f"solver__preconditioner must be None, {size} positive numbers (one for each weight), or a "
        f"positive-definite matrix of that size; got an array of shape {covariance.shape}."
    )


def _units(network: Network) -> tuple[Array, Array]:
    """The unit that each weight leaves, and whether each unit may be dropped. Biases may not."""
    units, droppable = [], list[bool]()
    for depth, (n_units, width) in enumerate(network.shapes):
        units.append(np.tile(len(droppable) + np.arange(width), n_units))
        droppable += [depth > 0 or network.is_linear] * network.sizes[depth]
        droppable += [False] * network.biases
    return np.concatenate(units), np.array(droppable)


def _gains(problem: Problem, prior: GaussianPrior) -> Array:
    """The size of each binary weight: the prior's standard deviation, as a rule."""
    network = problem.model
    gains = prior.base**-0.5
    if network.is_linear and problem.prior.scale.is_learnt and not problem.settings.n_classes:
        gains /= math.sqrt(network.sizes[0])  # Together they have y's spread.
    if network.biases:  # A centred y leaves its intercept only the error of a mean.
        size = 1.0 if problem.settings.n_classes else min(problem.rows.total_weight**-0.5, 1.0)
        size = max(size, abs(problem.first_output))
        network.layers(gains)[-1][:, -1] = size
    return gains


def _stable_rate(
    course: MinibatchOptions, q: Stochastic, prior: Array, problem: Problem, unit: float
) -> float:
    """Half the rate at which the loss's sharpest direction, or minibatch noise, would diverge."""
    assert isinstance(q, FixedCovariance)
    rows, mean, xp = course.checked_rows, as_float(q.mean), namespace(q.mean)

    def descent(weights: Array) -> Array:
        total = rows.sum(
            lambda batch: course.model.backpropagate(weights, batch)[1:2],
            course.model.backprop_hint(rows),
        )
        return rows.device.move(total[0]) / (rows.total_weight * unit) - prior * weights

    def curved(direction: Array) -> Array:
        change = (descent(mean - 1e-4 * direction) - descent(mean + 1e-4 * direction)) / 2e-4
        return q.preconditioned(change)

    direction = like(np.random.default_rng(0).choice([-1.0, 1.0], mean.shape[0]), mean)
    trace, largest = abs(float(direction @ curved(direction))), 0.0
    for _ in range(_POWER_STEPS):
        direction = curved(direction / xp.linalg.vector_norm(direction))
        if not (largest := float(xp.linalg.vector_norm(direction))):
            return 1.0
    return (
        1
        / (
            largest
            + trace / (course.batch_size * (1 - problem.settings.solver_parameters.momentum))
        )
        / 2
    )


def _fitted_weights(
    problem: Problem, course: MinibatchOptions, state: State
) -> tuple[FittedWeights, DataSite | None]:
    """Return q on the host, and the rows' site if q is a Gaussian."""
    q, mean = state.q, to_host(as_float(state.q.mean))
    if isinstance(q, SpikeAndSlab):
        return BernoulliWeights(mean, 0 * mean, to_host(q.unit), to_host(as_float(q.keep))), None
    if isinstance(q, Bernoulli):
        gain = to_host(as_float(q.gain))
        return BernoulliWeights(gain, -gain, np.arange(mean.size), (1 + mean / gain) / 2), None
    if not problem.settings.solver.has_posterior:
        return PointMass(mean), None
    assert isinstance(q, MeanField) and state.energy is not None
    precision = course.effective_rows(state.noise, state.unit) * to_host(as_float(q.precision))
    covariance = DiagonalCovariance(np.sqrt(state.spread / precision))
    prior, data_scale = to_host(state.prior.precisions), state.noise / course.temperature
    curvature = DiagonalMatrix((precision - prior) / data_scale)
    at_mean = max(state.energy * course.temperature - covariance.trace_with(curvature) / 2, 0.0)
    return Gaussian(mean, covariance), DataSite(mean, at_mean, prior * mean / data_scale, curvature)


def _component(
    problem: Problem, course: MinibatchOptions, state: State, curve: list[float], converged: bool
) -> Component:
    q, site = _fitted_weights(problem, course, state)
    elbo, dof = None, None
    if site is not None or isinstance(state.q, Bernoulli):
        elbo = problem.noise.hyperprior_loss(state.noise) - float(np.mean(curve[-course.window :]))
    if site is not None:  # The noise is known only as well as the rows that measured it.
        dof = (
            course.validation.held_out.total_weight if course.validation else course.noise.count - 1
        )
    return Component(
        q,
        state.model.likelihood.with_noise(state.noise, dof),
        prior_values(problem, state.prior),
        site,
        Diagnostics(elbo, np.asarray(curve), converged, change=state.change),
    )
