"""Fit a linear model under any likelihood, with a pass over the rows at every step."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.backend import HOST, Device, namespace
from sklearn_blr.backend.blocks import borrow_blas_threads
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import Dense, DenseMatrix, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.hyperparameters.coupling import with_coupling
from sklearn_blr.inference.hyperparameters.likelihood import learn_likelihood
from sklearn_blr.inference.hyperparameters.mackay import look_ahead
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.initialize import first_gaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.sandwich import sandwich_covariance
from sklearn_blr.inference.tall import fit_tall
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, Diagnostics, FitResult, PriorValues
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import SOLVE_TOLERANCE, Evaluation, Objective
from sklearn_blr.solvers.options import SolverOptions

# A fit is *large* if a pass over the rows takes more multiplications than this. A large fit is
# worth initialising on a subsample, and gets a tolerance only as tight as the posterior needs.
LARGE_WORK = 1e7

# The values of tol="auto", in posterior standard deviations.
_SMALL_TOLERANCE = 1e-4  # Passes are cheap, so the result may as well repeat to four digits.
_NEWTON_TOLERANCE = 1e-6  # Newton's method converges quadratically, so more digits cost it little.
_LARGE_TOLERANCE = 0.01  # An error so small changes no interval visibly.
_PARTITIONED_TOLERANCE = 0.003  # A fit on Dask counts as large, but must agree with a small one.
_GIVEN_RATE_TOLERANCE = 1e-3  # A large fit at a given rate has no estimate of the remaining error.
_MINIBATCH_TOLERANCE = 0.03  # The noise of minibatches allows no less.

# The values of max_iter="auto", which only stop a fit that does not converge.
_MAX_UPDATES = 500  # at a learning rate of 1. A lower rate gets more, in inverse proportion.
_SLOWEST_RATE = 0.005  # Still lower rates get no further updates, so that every fit ends.
_MAX_EPOCHS = 200  # if the user gave a batch size

# Blocks of rows are converted to float32 only if a pass takes more multiplications than this. In a
# smaller pass the conversion does not pay.
_FLOAT32_WORK = 1e8
# The tightest tolerance, in standard deviations, that is left to float32's rounding.
_FLOAT32_TOLERANCE = 1e-3
# On sparse rows with more stored entries than this, each product with the curvature costs about
# half a pass. Conjugate gradients then stop early, and the fit takes another step instead.
_MANY_ENTRIES = 5e5
_ROUGH_SOLVE = 0.2  # the relative residual at which they then stop
# Up to this many weights in a covariance block, a large fit factorises on one thread. That costs
# less time than BLAS's idle threads would take from the passes.
_ONE_THREAD_WEIGHTS = 1024
_FLOAT64_DIGITS = 16  # decimal digits, roughly
_FEWEST_DIGITS = 2  # If rounding leaves fewer correct digits, the weights count as undetermined.


def fit_full_batch(problem: Problem, start: FitResult | None) -> Component:
    """Fit a linear model by the full-batch solver, and learn its hyperparameters.

    The solver updates the prior's scale and the noise precision within each step. Any other
    hyperparameter of the likelihood is learnt in an outer loop.
    """
    settings, rows, traits = problem.settings, problem.rows, problem.traits
    structure = settings.structure(problem.likelihood.n_outputs)
    n_weights = problem.model.n_weights
    # On Dask even a small pass is slow, because of the round trip to the workers.
    is_large = _multiplications_per_pass(problem) > LARGE_WORK or rows.is_partitioned
    tolerance = _NEWTON_TOLERANCE if settings.solver.at_mean else _SMALL_TOLERANCE
    options = solver_options(problem, tolerance, is_large=is_large)
    # A squared loss has the same site at the mean as in expectation.
    at_mean = settings.solver.at_mean and not traits.conjugate
    objective = linear_objective(problem, options.tolerance, at_mean=at_mean)
    has_given_steps = settings.learning_rate is not None or options.batch_size
    may_subsample = (
        is_large and structure == Dense(1) and not has_given_steps and problem.past is None
    )

    is_small_block = structure.block_size(n_weights) <= _ONE_THREAD_WEIGHTS
    uses_one_thread = is_large and is_small_block and rows.device.is_host
    with borrow_blas_threads() if uses_one_thread else nullcontext():
        device = _posterior_device(problem, structure.block_size(n_weights))
        is_plain = may_subsample and start is None and not settings.has_hierarchy
        if is_plain and device == HOST and (found := fit_tall(problem, objective, options)):
            return with_coupling(_component(problem, *found[:2]), found[2])
        q, scales = first_gaussian(problem, objective, start, device, may_subsample=may_subsample)
        _digits(q)  # Refuse a singular problem before the long work.
        if problem.likelihood.learnt is None:
            run = try_weaker_prior(objective, solve(objective, q, options, scales), options)
        else:
            objective, run = learn_likelihood(problem, objective, q, options, scales)
        return _component(problem, objective, run.on_host())


def _posterior_device(problem: Problem, block_size: int) -> Device:
    """Return where q is kept and factorised during the fit."""
    # Dask's sums arrive on the host. A stream's past and a prior's coupling are kept there.
    if problem.rows.is_partitioned or problem.past is not None or problem.prior.correlations:
        return HOST
    return problem.device_for(max(block_size**2, problem.model.n_weights))


def _component(problem: Problem, objective: Objective, run: Run) -> Component:
    """Return a run's component, after any further passes that its likelihood or weights need."""
    model = objective.model
    q = run.q
    free_energy = run.value
    score_variance = None
    assert isinstance(model, LinearModel)
    if objective.at_mean:  # `elbo_` takes the expected loss even for a Laplace approximation.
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
    if model.likelihood.keeps_observed_curvature and isinstance(site.curvature, DenseMatrix):
        site = replace(site, curvature=site.curvature.positive_part())
    elif problem.traits.has_unreliable_curvature:
        # The stored site must also be usable far from this q, so take the curvature at the mean.
        at_mean = replace(model, row_variance=0.0)
        typical = at_mean.data_term(run.evaluation.q, problem.rows).site.parts[1]
        # At the mean, separable rows may all lie far from the margin and have no curvature.
        if problem.settings.n_classes:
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
    """Return the component that records a run on a linear model.

    `q` and `site` are in the coordinates of the problem, which the run's own need not be.
    """
    prior = problem.prior
    scale, noise = run.scales
    # The ELBO is conditional on the learnt values, so it leaves out their hyperpriors.
    hyperpriors = prior.scale.hyperprior_loss(scale) + objective.noise.hyperprior_loss(noise)
    curve = np.asarray(run.loss_curve)
    return Component(
        q.compact(),
        likelihood.with_noise(noise, 2 * objective.noise_curvature(run.evaluation)),
        prior_values(problem, scale),
        site,
        Diagnostics(hyperpriors - free_energy, curve, run.converged, run.n_rejected, run.change),
    )


def prior_values(problem: Problem, scale: float) -> PriorValues:
    """Return the problem's prior at this value of its shared scale."""
    settings, prior = problem.settings, problem.prior
    given, groups = settings.prior_precision, settings.groups
    reported: Any = np.asarray(scale * prior.unit) if given is None else given
    if groups is not None and (settings.named_precisions or not reported.ndim):
        reported = groups.by_label(np.broadcast_to(reported, groups.index.shape))
    precisions = prior.precisions_at(scale)
    return PriorValues(precisions, {SHARED_SCALE: scale}, reported, prior.mean, prior.correlations)


def data_site_at(evaluation: Evaluation) -> DataSite:
    """Return the quadratic approximation to the rows' loss around the evaluated q's mean."""
    term = evaluation.data_term
    return DataSite(evaluation.q.mean, term.loss - term.variance_loss, *term.site.parts)


def _multiplications_per_pass(problem: Problem) -> float:
    """Return roughly how many multiplications one pass over the rows takes."""
    likelihood, rows, n_weights = problem.likelihood, problem.rows, problem.model.n_weights
    block_size = problem.settings.structure(likelihood.n_outputs).block_size(n_weights)
    return min(rows.n_rows, rows.total_weight) * (n_weights * block_size + likelihood.n_logits)


def linear_objective(problem: Problem, tolerance: float, *, at_mean: bool = False) -> Objective:
    """Return the free energy of a linear model, as the full-batch solver takes it.

    `tolerance` decides whether float32 is accurate enough. With `at_mean`, the loss is evaluated at
    q's mean instead of in expectation.
    """
    likelihood, rows = problem.likelihood, problem.rows
    # Under an identity link a residual can be far smaller than float32 resolves.
    float32_suffices = tolerance >= _FLOAT32_TOLERANCE and problem.traits.link != "identity"
    model = LinearModel(
        problem.scaling.design.to(rows.device),
        likelihood,
        row_variance=0.0 if at_mean else None,
        allow_float32=float32_suffices and _multiplications_per_pass(problem) > _FLOAT32_WORK,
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
    """Return the full-batch solver's options, with every "auto" resolved.

    `tolerance` is the value of tol="auto" for a fit that is small and takes no minibatches.
    """
    settings, report = problem.settings, problem.report
    rate = settings.learning_rate or 1.0
    is_automatic = settings.learning_rate is None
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
        tolerance = loose if is_automatic else _GIVEN_RATE_TOLERANCE
    return SolverOptions(
        rate,
        settings.max_iter or math.ceil(_MAX_UPDATES / min(max(rate, _SLOWEST_RATE), 1.0)),
        tolerance,
        accelerate=accelerate,
        anticipate=accelerate and is_large and settings.tol is None,
        report=report,
    )


def _digits(q: Gaussian) -> float:
    """Return the correct digits in q's mean, judged by the largest variance inflation factor."""
    return surviving_digits(float(namespace(q.mean).max(q.variance * q.precision_diagonal)))


def surviving_digits(amplification: float) -> float:
    """Return how many digits stay correct if rounding errors grow by the factor `amplification`.

    Raise `InvalidCandidate` if almost none do.
    """
    if not amplification < 10 ** (_FLOAT64_DIGITS - _FEWEST_DIGITS):
        raise InvalidCandidate("The precision is singular to within rounding.")
    return _FLOAT64_DIGITS - math.log10(max(amplification, 1.0))
