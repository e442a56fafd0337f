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
from sklearn_blr.families.covariance import (
    Diagonal,
    DiagonalCovariance,
    DiagonalMatrix,
    as_symmetric_matrix,
)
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
from sklearn_blr.inference.kronecker import with_correlations
from sklearn_blr.inference.network import first_weights, network_start, prior_values
from sklearn_blr.inference.network_prior import fan_in_scale
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import has_same_covariance
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.result import Component, Diagnostics, FitResult
from sklearn_blr.solvers.minibatch.epochs import Diverged, State, solve
from sklearn_blr.solvers.minibatch.options import MinibatchOptions, StepOptions
from sklearn_blr.solvers.minibatch.tempering import LEAST_VARIANCE_SCALE, hold_out
from sklearn_blr.solvers.minibatch.transforms import stein
from sklearn_blr.solvers.table import Exact, Online

# The value of tol="auto": the root mean square of the averaged gradient, in standard errors. A
# smaller gradient is within the sampling error of the rows.
_TOLERANCE = 1.0

# max_iter="auto" gives enough epochs for about this many steps, which trades time for accuracy.
_LINEAR_STEPS = 3000  # A refit within a stream also gets this many.
_NETWORK_STEPS = 10_000  # A network must learn its features as well.
_LEAST_EPOCHS = 20  # Hyperparameters are updated between epochs, so even a large table needs some.
# A classifier gets at most this many epochs, once it has had `_LINEAR_STEPS` steps. More gain
# nothing on few rows. A regressor has no such limit, because its noise may go on falling.
_CLASSIFIER_EPOCHS = 160

# batch_size="auto" aims at this many batches in an epoch, within the two limits below.
_BATCHES_PER_EPOCH = 64
_SMALLEST_BATCH = 32  # rows. Smaller batches have noisy gradients, and are hardly faster.
_LARGEST_BATCH = 256  # rows. Larger batches give fewer steps for the same work.

# A short fit takes this many steps, with this many rows in a batch. See `_suits_short_fit`.
_SHORT_FIT_STEPS = 1200
_SHORT_FIT_BATCH = 64
_SHORT_FIT_ROWS = 2048  # the most rows, at which those steps still make about 40 epochs
# With more rows for each feature, a boundary can have fine detail that takes many steps to learn.
_SHORT_FIT_ROWS_PER_FEATURE = 50

# curvature_decay="auto" averages the curvature over 1 / this of all steps, within the two limits
# below. A short average is noisy, and a long one keeps the curvature of the initial weights.
_CURVATURE_MEMORIES_PER_FIT = 10
_SLOWEST_CURVATURE_RATE = 1e-3  # an average over 1,000 steps
_FASTEST_CURVATURE_RATE = 0.1  # an average over 10 steps

# The limit on a row's gradient in a predicted noise, in standard deviations. It is reached by a
# residual of 5.4 times the noise, which normal noise gives in under one row in ten million.
_MAX_SCORE = 20.0

# The largest initial mean of a binary weight, as a share of its magnitude. At 1 its logit would be
# infinite.
_MAX_BINARY_MEAN = 0.99
# Power iterations that estimate the largest curvature. The rate has a margin of 2, so few suffice.
_POWER_STEPS = 8
# The step of a central difference of gradients, in scaled weights. It balances truncation error
# against rounding.
_DIFFERENCE_STEP = 1e-4


def fit_by_minibatches(problem: Problem, start: FitResult | None) -> Component:
    """Fit a network or a linear model by a minibatch solver, such as IVON or Adam."""
    settings, rows, traits = problem.settings, problem.rows_in_memory, problem.traits
    model, host_prior, noise = network_start(problem, start)
    past = problem.past_site(problem.likelihood)
    n_rows = rows.n_rows
    batch_size, n_epochs = _batch_size_and_epochs(problem, n_rows)
    steps_per_epoch = -(-n_rows // batch_size)
    validation = None
    if _learns_tempering(problem):
        baseline = _constant_misfit(problem, model)
        validation = hold_out(rows, baseline, fan_in_scale(problem.model), settings.rng)
    options = MinibatchOptions(
        model,
        rows,
        replace(problem.noise, count=problem.noise.count * problem.row_share),
        problem.temperature,
        problem.constant * problem.row_share,
        _step_options(
            problem, n_epochs * steps_per_epoch, LEAST_VARIANCE_SCALE if validation else 1.0
        ),
        min(batch_size, n_rows),
        n_epochs,
        _TOLERANCE if settings.tol is None else settings.tol,
        stops_early=bool(settings.tol),
        validation=validation,
        needs_unit=not (settings.n_classes or traits.conjugate or traits.n_outputs > 1),
        past=past and past.to(rows.device),
    )
    prior = host_prior.to(rows.device)
    weights = first_weights(problem, start)
    unit = options.unit_of(model, weights)
    prior_precision = options.combined_prior(prior, noise)[0] / options.effective_rows(noise, unit)
    q = _first_q(problem, start, host_prior, weights, prior_precision, unit)
    if not options.method.rate:
        rate = _stable_rate(options, q, prior_precision, problem, unit)
        options = replace(options, method=replace(options.method, rate=rate))
    # Binary weights have a uniform prior on their signs. The Gaussian prior only sets their size.
    is_binary = isinstance(q, Bernoulli)
    solver_prior = GaussianPrior(0 * prior.base, (), 0.0) if is_binary else prior
    try:
        state, progress, curve = solve(
            options,
            q,
            solver_prior,
            noise,
            settings.rng,
            partial(after_epoch, options),
            problem.report,
        )
    except Diverged:
        raise ValueError(
            f"The fit diverged: learning_rate={options.method.rate:.3g} is too high for "
            f"solver={settings.solver.name!r} on these data. Try a tenth of it or less"
            + (", or 'auto'." if settings.learning_rate else ".")
        ) from None
    state = replace(state, prior=prior) if is_binary else state
    component = _component(problem, options, state, curve, progress.converged)
    if settings.solver_is_auto and settings.covariance_is_auto and settings.hidden_layer_sizes:
        return with_correlations(problem, model, component, start)
    return component


def _batch_size_and_epochs(problem: Problem, n_rows: int) -> tuple[int, int]:
    """Return the batch size and the number of epochs, with "auto" resolved."""
    if _suits_short_fit(problem, n_rows):
        return _SHORT_FIT_BATCH, math.ceil(_SHORT_FIT_STEPS / math.ceil(n_rows / _SHORT_FIT_BATCH))
    batch_size = problem.settings.batch_size or min(
        max(n_rows // _BATCHES_PER_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH
    )
    steps_per_epoch = -(-n_rows // batch_size)
    return batch_size, problem.settings.max_iter or _automatic_epochs(problem, steps_per_epoch)


def _suits_short_fit(problem: Problem, n_rows: int) -> bool:
    """Return whether this is IVON at its defaults, on a classifier with few rows for each feature.

    So few rows determine only a coarse boundary, which a network finds early. More steps would fit
    their noise. The other solvers take smaller steps, and need more of them.
    """
    settings = problem.settings
    is_given = settings.batch_size or settings.max_iter or settings.learning_rate
    if is_given or settings.is_stream or problem.model.is_linear or not settings.n_classes:
        return False
    most_rows = min(_SHORT_FIT_ROWS, _SHORT_FIT_ROWS_PER_FEATURE * problem.model.sizes[0])
    return settings.solver.curvature is stein and n_rows <= most_rows


def _automatic_epochs(problem: Problem, steps_per_epoch: int) -> int:
    """Return the number of epochs for max_iter="auto"."""
    is_short = problem.model.is_linear or problem.settings.is_stream
    n_steps = _LINEAR_STEPS if is_short else _NETWORK_STEPS
    if problem.settings.n_classes:
        n_steps = min(n_steps, max(_CLASSIFIER_EPOCHS * steps_per_epoch, _LINEAR_STEPS))
    return max(-(-n_steps // steps_per_epoch), _LEAST_EPOCHS)


def _learns_tempering(problem: Problem) -> bool:
    """Return whether the scale factor of q's variance is to be learnt from validation rows.

    A model that predicts its own noise is not tempered. Tempering leaves small residuals on the
    training rows, and that model would mistake them for the noise.
    """
    is_automatic = getattr(problem.settings.solver_parameters, "spread", None) == "auto"
    return is_automatic and not problem.model.is_linear and problem.traits.n_outputs == 1


def _constant_misfit(problem: Problem, model: NetworkModel) -> float:
    """Return the `log_misfit` of the best prediction that ignores X."""
    # A loss that is not a density is always evaluated at the fit's initial hyperparameters.
    likelihood = problem.likelihood if problem.traits.includes_normalizer else model.likelihood
    return likelihood.baseline_misfit(problem.rows_in_memory, problem.first_output)


def _step_options(problem: Problem, n_steps: int, auto_variance_scale: float) -> StepOptions:
    """Return the options of one step, with each "auto" resolved for a fit of `n_steps` steps.

    `auto_variance_scale` is the value of spread="auto". A rate of 0 stands for one that must still
    be estimated from the rows.
    """
    solver, parameters = problem.settings.solver, copy(problem.settings.solver_parameters)
    assert not isinstance(solver.curvature, Exact | Online)
    if getattr(parameters, "curvature_decay", None) == "auto":
        rate = max(_CURVATURE_MEMORIES_PER_FIT / n_steps, _SLOWEST_CURVATURE_RATE)
        parameters.curvature_decay = 1 - min(rate, _FASTEST_CURVATURE_RATE)
    variance_scale = getattr(parameters, "spread", 1.0)
    return StepOptions(
        variance_scale=auto_variance_scale if variance_scale == "auto" else variance_scale,
        n_draws=0 if solver.at_mean else parameters.n_samples,
        curvature=solver.curvature,
        transforms=solver.transforms(parameters),
        schedule=parameters.schedule,
        rate=problem.settings.learning_rate or solver.rate or 0.0,
        max_score=_MAX_SCORE if _has_explosive_gradients(problem) else None,
    )


def _has_explosive_gradients(problem: Problem) -> bool:
    """Return whether IVON fits a network that predicts the log of its noise.

    A draw that predicts too little noise for one row has an exponentially large gradient. In
    Stein's estimate, that one value would dominate the curvature for the rest of the fit.
    """
    settings = problem.settings
    predicts_noise = not settings.n_classes and problem.traits.n_outputs > 1
    return predicts_noise and not problem.model.is_linear and settings.solver.curvature is stein


def _first_q(
    problem: Problem,
    start: FitResult | None,
    prior: GaussianPrior,
    weights: Array,
    prior_precision: Array,
    loss_unit: float,
) -> Stochastic:
    """Return the member of the solver's family at the initial `weights`.

    It is in float32 if X is and the scaling allows that. `prior_precision` is divided by the
    effective number of rows, like every precision in a minibatch solver.
    """
    device, parameters = problem.rows.device, problem.settings.solver_parameters
    family = problem.settings.solver.family
    xp = device.xp
    X = problem.rows_in_memory.X
    is_float32 = X.dtype == namespace(X).float32
    dtype = "float32" if is_float32 and problem.scaling.design.fits_float32 else "float64"
    mean = as_float(device.move(weights), dtype)
    if family is FixedCovariance:
        covariance = _preconditioner(parameters.preconditioner, weights.size)
        if covariance is None:
            return FixedCovariance(mean)
        return FixedCovariance(mean, as_symmetric_matrix(like(covariance, mean)))
    if family is Bernoulli:
        magnitudes = _binary_magnitudes(problem, prior)
        logit = np.arctanh(np.clip(weights / magnitudes, -_MAX_BINARY_MEAN, _MAX_BINARY_MEAN))
        return Bernoulli(like(logit, mean), like(magnitudes, mean), parameters.relaxation)
    if not problem.settings.solver.has_posterior:
        return MeanField(mean, xp.zeros_like(mean))
    precision = as_float(prior_precision + parameters.initial_curvature, dtype)
    if family is SpikeAndSlab:
        units, droppable = _dropout_units(problem.model)
        keep = 1 - parameters.dropout_rate * droppable
        mean = mean if start is None else mean / like(keep[units], mean)
        return SpikeAndSlab(mean, precision, device.move(units), like(keep, mean))
    if start and start.mode.data_site and has_same_covariance(start, Diagonal(), weights.size):
        curvature = start.mode.data_site.curvature.without_negatives().diagonal()
        curvature = curvature / (start.total_weight * loss_unit)
        precision = as_float(prior_precision, dtype) + like(curvature, mean)
    return MeanField(mean, precision)


def _preconditioner(given: Any, size: int) -> Array | None:
    """Validate the user's `solver__preconditioner`, and return it as a float64 array or None."""
    if given is None:
        return None
    array = np.asarray(to_host(given))
    valid = array.dtype.kind in "iuf" and array.shape in ((size,), (size, size))
    if valid and np.isfinite(array).all() and np.allclose(array, array.T):
        eigenvalues = array if array.ndim == 1 else np.linalg.eigvalsh(array)
        if eigenvalues.min() > 0:
            return array.astype(np.float64)
    raise ValueError(
        f"solver__preconditioner must be None, {size} positive numbers (one for each weight), or a "
        f"positive-definite matrix of that size; got an array of shape {array.shape}."
    )


def _dropout_units(network: Network) -> tuple[Array, Array]:
    """Return the unit that each weight leads out of, and whether each unit may be dropped.

    A bias is never dropped, and an input only in a linear model.
    """
    units, droppable = [], list[bool]()
    for depth, (n_units, width) in enumerate(network.shapes):
        units.append(np.tile(len(droppable) + np.arange(width), n_units))
        droppable += [depth > 0 or network.is_linear] * network.sizes[depth]
        droppable += [False] * network.biases
    return np.concatenate(units), np.array(droppable)


def _binary_magnitudes(problem: Problem, prior: GaussianPrior) -> Array:
    """Return the magnitude of each binary weight. Most get their prior standard deviation."""
    network = problem.model
    magnitudes = prior.base**-0.5
    if network.is_linear and problem.prior.scale.is_learnt and not problem.settings.n_classes:
        magnitudes /= math.sqrt(network.sizes[0])  # Their sum then has y's variance.
    if network.biases:  # For a centred y, the intercept is as small as a mean's standard error.
        size = 1.0 if problem.settings.n_classes else min(problem.rows.total_weight**-0.5, 1.0)
        size = max(size, abs(problem.first_output))
        network.layers(magnitudes)[-1][:, -1] = size
    return magnitudes


def _stable_rate(
    options: MinibatchOptions,
    q: Stochastic,
    prior_precision: Array,
    problem: Problem,
    loss_unit: float,
) -> float:
    """Return half the learning rate at which stochastic gradient descent would diverge.

    Two terms limit the rate. One is the largest eigenvalue of the preconditioned Hessian, found by
    power iteration. The other is the noise of minibatches, which grows with that Hessian's trace,
    found by Hutchinson's estimator.
    """
    assert isinstance(q, FixedCovariance)
    rows, mean, xp = options.checked_rows, as_float(q.mean), namespace(q.mean)

    def negative_gradient(weights: Array) -> Array:
        total = rows.sum(
            lambda batch: options.model.backpropagate(weights, batch)[1:2],
            options.model.backprop_hint(rows),
        )
        return (
            rows.device.move(total[0]) / (rows.total_weight * loss_unit) - prior_precision * weights
        )

    def hessian_times(direction: Array) -> Array:
        shift = _DIFFERENCE_STEP * direction
        difference = negative_gradient(mean - shift) - negative_gradient(mean + shift)
        return q.preconditioned(difference / (2 * _DIFFERENCE_STEP))

    direction = like(np.random.default_rng(0).choice([-1.0, 1.0], mean.shape[0]), mean)
    trace = abs(float(direction @ hessian_times(direction)))
    largest = 0.0
    for _ in range(_POWER_STEPS):
        direction = hessian_times(direction / xp.linalg.vector_norm(direction))
        if not (largest := float(xp.linalg.vector_norm(direction))):
            return 1.0
    momentum = problem.settings.solver_parameters.momentum
    return 1 / (largest + trace / (options.batch_size * (1 - momentum))) / 2


def _fitted_weights(
    problem: Problem, options: MinibatchOptions, state: State
) -> tuple[FittedWeights, DataSite | None]:
    """Return q on the host, and the rows' site if q is a Gaussian."""
    q, mean = state.q, to_host(as_float(state.q.mean))
    if isinstance(q, SpikeAndSlab):
        return BernoulliWeights(mean, 0 * mean, to_host(q.unit), to_host(as_float(q.keep))), None
    if isinstance(q, Bernoulli):
        magnitudes = to_host(as_float(q.gain))
        return BernoulliWeights(
            magnitudes, -magnitudes, np.arange(mean.size), (1 + mean / magnitudes) / 2
        ), None
    if not problem.settings.solver.has_posterior:
        return PointMass(mean), None
    assert isinstance(q, MeanField) and state.energy is not None
    precision = options.effective_rows(state.noise, state.unit) * to_host(as_float(q.precision))
    covariance = DiagonalCovariance(np.sqrt(state.variance_scale / precision))
    prior, data_scale = to_host(state.prior.precisions), state.noise / options.temperature
    curvature = DiagonalMatrix((precision - prior) / data_scale)
    loss_at_mean = max(
        state.energy * options.temperature - covariance.trace_with(curvature) / 2, 0.0
    )
    return Gaussian(mean, covariance), DataSite(
        mean, loss_at_mean, prior * mean / data_scale, curvature
    )


def _component(
    problem: Problem, options: MinibatchOptions, state: State, curve: list[float], converged: bool
) -> Component:
    """Return the component that records the solver's last state.

    The ELBO is averaged over the last few epochs, because each epoch's estimate is noisy.
    """
    q, site = _fitted_weights(problem, options, state)
    elbo, dof = None, None
    if site is not None or isinstance(state.q, Bernoulli):
        elbo = problem.noise.hyperprior_loss(state.noise) - float(np.mean(curve[-options.window :]))
    if site is not None:  # The noise's degrees of freedom come from the rows that estimated it.
        dof = (
            options.validation.held_out.total_weight
            if options.validation
            else options.noise.count - 1
        )
    return Component(
        q,
        state.model.likelihood.with_noise(state.noise, dof),
        prior_values(problem, state.prior),
        site,
        Diagnostics(elbo, np.asarray(curve), converged, change=state.change),
    )
