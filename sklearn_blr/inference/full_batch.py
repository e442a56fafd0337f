"""Fit a linear model with a pass over the rows at every step. This serves any likelihood."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.backend import namespace
from sklearn_blr.backend.blocks import borrow_blas_threads
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import Dense, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.hyperparameters.likelihood import learn_likelihood
from sklearn_blr.inference.hyperparameters.mackay import look_ahead
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.initialize import first_gaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.sandwich import sandwich_covariance
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, Diagnostics, FitResult, PriorValues
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import SOLVE_TOLERANCE, Evaluation, Objective
from sklearn_blr.solvers.options import SolverOptions

# With more multiplications in a pass than this, a fit is *large*: it is worth a fast start, and a
# tolerance that is only as tight as the posterior needs.
LARGE_WORK = 1e7
# What tol="auto" means, in posterior standard deviations.
_SMALL_TOLERANCE = 1e-4  # Passes are cheap, so the result may as well repeat to four digits.
_NEWTON_TOLERANCE = 1e-6  # Newton's method converges quadratically, so more digits cost it little.
_LARGE_TOLERANCE = 0.01  # An error so small changes no interval visibly.
_PARTITIONED_TOLERANCE = 0.003  # A fit on Dask counts as large, but must agree with a small one.
_PLAIN_TOLERANCE = 1e-3  # A large fit at a given rate has no estimate of the remaining error.
_MINIBATCH_TOLERANCE = 0.03  # The noise of minibatches allows no less.
# What max_iter="auto" means. A lower rate gets more updates in proportion, down to the last number.
_MAX_UPDATES, _MAX_EPOCHS, _SLOWEST_RATE = 500, 200, 0.005
# float32 blocks pay above this many multiplications in a pass, and can meet this tolerance.
_FLOAT32_WORK, _FLOAT32_TOLERANCE = 1e8, 1e-3
# On sparse rows with this many entries a product costs half a pass, so conjugate gradients stop at
# this relative residual, and the fit takes another step.
_MANY_ENTRIES, _ROUGH_SOLVE = 5e5, 0.2
# Up to this block size, factorising on one thread costs less than BLAS's idle threads take from a
# pass.
_ONE_THREAD_WEIGHTS = 1024
_FLOAT64_DIGITS = 16
_FEWEST_DIGITS = 2  # With fewer, the weights count as undetermined.


def fit_full_batch(problem: Problem, start: FitResult | None) -> Component:
    settings, rows, traits = problem.settings, problem.rows, problem.traits
    structure, n_weights = settings.structure(problem.likelihood.n_outputs), problem.model.n_weights
    is_large = _work(problem) > LARGE_WORK or rows.is_partitioned  # A pass then has a fixed cost.
    tolerance = _NEWTON_TOLERANCE if settings.solver.at_mean else _SMALL_TOLERANCE
    options = solver_options(problem, tolerance, is_large=is_large)
    # A squared loss has the same site at the mean as in expectation.
    at_mean = settings.solver.at_mean and not traits.conjugate
    objective = linear_objective(problem, options.tolerance, at_mean=at_mean)
    is_plain = settings.learning_rate is not None or options.batch_size or problem.past is not None
    may_subsample = is_large and structure == Dense(1) and not is_plain

    is_small_block = structure.block_size(n_weights) <= _ONE_THREAD_WEIGHTS
    with (
        borrow_blas_threads()
        if is_large and is_small_block and rows.device.is_host
        else nullcontext()
    ):
        q, scales = first_gaussian(problem, objective, start, may_subsample=may_subsample)
        _digits(q)  # Refuse a singular problem before the long work.
        if problem.likelihood.learnt is None:
            run = try_weaker_prior(objective, solve(objective, q, options, scales), options)
        else:
            objective, run = learn_likelihood(problem, objective, q, options, scales)
        return _component(problem, objective, run)


def _component(problem: Problem, objective: Objective, run: Run) -> Component:
    """Record a run, after any further passes that its likelihood or class weights need."""
    model, q, free_energy, score_variance = objective.model, run.q, run.value, None
    assert isinstance(model, LinearModel)
    if objective.at_mean:  # `elbo_` is the bound of Laplace's approximation.
        exact = replace(objective, model=replace(model, row_variance=None), at_mean=False)
        free_energy = exact.evaluate(q).value

    def curvature(likelihood: ObservationModel) -> SymmetricMatrix:
        other = replace(model, likelihood=likelihood, past=None, allow_float32=False)
        return other.data_term(run.q, problem.rows).site.parts[1]

    if problem.traits.needs_sandwich and problem.past is None:
        q = replace(q, covariance=sandwich_covariance(problem, objective, run))
    else:
        score_variance = problem.score_variance(curvature)
    site = data_site_at(run.evaluation)
    if problem.traits.has_unreliable_curvature:  # The site must also hold away from this q.
        at_mean = replace(model, row_variance=0.0)
        typical = at_mean.data_term(run.evaluation.q, problem.rows).site.parts[1]
        if (
            problem.settings.n_classes
        ):  # At the mean, separable rows may all be far from the margin.
            typical = 0.5 * (typical + site.curvature)
        site = replace(site, curvature=typical)
    component = linear_component(problem, objective, run, q, site, model.likelihood, free_energy)
    return replace(component, score_variance=score_variance).with_diagnostics(digits=_digits(run.q))


def linear_component(
    problem: Problem,
    objective: Objective,
    run: Run,
    q: Gaussian,
    site: DataSite,
    likelihood: ObservationModel,
    free_energy: float,
) -> Component:
    """Record a run on a linear model. `q` and `site` are in the coordinates of the problem."""
    settings, prior, (scale, noise) = problem.settings, problem.prior, run.scales
    given, groups = settings.prior_precision, settings.groups
    reported: Any = np.asarray(scale * prior.unit) if given is None else given
    if groups is not None and (settings.named_precisions or not reported.ndim):
        reported = groups.by_label(np.broadcast_to(reported, groups.index.shape))
    # The bound is that at the learnt values, so their hyperpriors are taken out again.
    hyperpriors = prior.scale.hyperprior_loss(scale) + objective.noise.hyperprior_loss(noise)
    curve = np.asarray(run.loss_curve)
    return Component(
        q.compact(),
        likelihood.with_noise(noise, 2 * objective.noise_curvature(run.evaluation)),
        PriorValues(prior.precisions_at(scale), {SHARED_SCALE: scale}, reported, prior.mean),
        site,
        Diagnostics(hyperpriors - free_energy, curve, run.converged, run.n_rejected, run.change),
    )


def data_site_at(evaluation: Evaluation) -> DataSite:
    term = evaluation.data_term
    return DataSite(evaluation.q.mean, term.loss - term.variance_loss, *term.site.parts)


def _work(problem: Problem) -> float:
    """Return the number of multiplications in a pass."""
    likelihood, rows, n_weights = problem.likelihood, problem.rows, problem.model.n_weights
    block_size = problem.settings.structure(likelihood.n_outputs).block_size(n_weights)
    return min(rows.n_rows, rows.total_weight) * (n_weights * block_size + likelihood.n_logits)


def linear_objective(problem: Problem, tolerance: float, *, at_mean: bool = False) -> Objective:
    likelihood, rows = problem.likelihood, problem.rows
    # Under an identity link a residual can be far smaller than float32 resolves.
    is_coarse = tolerance >= _FLOAT32_TOLERANCE and problem.traits.link != "identity"
    model = LinearModel(
        problem.scaling.design.to(rows.device),
        likelihood,
        row_variance=0.0 if at_mean else None,
        allow_float32=is_coarse and _work(problem) > _FLOAT32_WORK,
        past=problem.past_site(likelihood),
    )
    return Objective(
        model,
        rows,
        problem.prior.over_outputs(likelihood.n_outputs),
        problem.noise,
        problem.temperature,
        at_mean,
        problem.constant,
        look_ahead,
        n_shiftable=likelihood.n_outputs if likelihood.ignores_common_shift else 0,
        solve_tolerance=_ROUGH_SOLVE if (rows.n_entries or 0) > _MANY_ENTRIES else SOLVE_TOLERANCE,
    )


def solver_options(problem: Problem, tolerance: float, *, is_large: bool = False) -> SolverOptions:
    """`tolerance` is what tol="auto" means for a small full-batch fit at the automatic rate."""
    settings, report = problem.settings, problem.report
    rate, is_automatic = settings.learning_rate or 1.0, settings.learning_rate is None
    if batch_size := settings.minibatch_for(problem.rows.n_rows):
        tolerance = _MINIBATCH_TOLERANCE if settings.tol is None else settings.tol
        n_epochs = settings.max_iter or _MAX_EPOCHS
        return SolverOptions(
            rate, n_epochs, tolerance, batch_size=batch_size, rng=settings.rng, report=report
        )
    accelerate = is_automatic and not settings.solver.at_mean
    if settings.tol is not None:
        tolerance = settings.tol
    elif is_large and not settings.solver.at_mean:
        loose = _PARTITIONED_TOLERANCE if settings.is_partitioned else _LARGE_TOLERANCE
        tolerance = loose if is_automatic else _PLAIN_TOLERANCE
    return SolverOptions(
        rate,
        settings.max_iter or math.ceil(_MAX_UPDATES / min(max(rate, _SLOWEST_RATE), 1.0)),
        tolerance,
        accelerate=accelerate,
        anticipate=accelerate and is_large and settings.tol is None,
        report=report,
    )


def _digits(q: Gaussian) -> float:
    return surviving_digits(float(namespace(q.mean).max(q.variance * q.precision_diagonal)))


def surviving_digits(amplification: float) -> float:
    """Return the digits that rounding errors so amplified leave, or raise `InvalidCandidate`."""
    if not amplification < 10 ** (_FLOAT64_DIGITS - _FEWEST_DIGITS):
        raise InvalidCandidate("The precision is singular to within rounding.")
    return _FLOAT64_DIGITS - math.log10(max(amplification, 1.0))
