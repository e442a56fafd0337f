"""Fit a `Network`, which for a minibatch solver may have no hidden layer, and record the result."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import to_host
from sklearn_blr.inference.gauss_newton import solve_by_linearization
from sklearn_blr.inference.minibatch import solve_by_minibatches
from sklearn_blr.inference.network_task import NetworkTask
from sklearn_blr.inference.solution import Outcome
from sklearn_blr.result import Fitted


def fit_network(task: NetworkTask) -> Outcome:
    problem, settings, network = task.problem, task.settings, task.network
    solve = solve_by_minibatches if settings.solver.is_stochastic else solve_by_linearization
    solution = solve(task)
    strengths, given = task.layering.strengths(solution.prior), settings.prior_precision
    stated = task.layering.stated(strengths)
    is_single = network.is_linear or (given is not None and not given.ndim)
    precisions = to_host(solution.prior.precisions)
    fitted = Fitted(
        scaling=problem.scaling,
        total_weight=problem.total_weight,
        n_outputs=network.sizes[-1],
        hidden_layer_sizes=settings.hidden_layer_sizes,
        activation=settings.activation,
        family=solution.family,
        mean=solution.mean,
        covariance=solution.covariance.compact(),
        switches=solution.switches,
        data_site=solution.data_site,
        prior_precisions=network.layers(precisions)[0][0] if network.is_linear else precisions,
        prior_strengths=strengths,
        prior_precision=next(iter(stated.values())) if is_single else stated,
        solver=settings.solver.name,
        covariance_type=settings.covariance_type,
        elbo=None
        if solution.free_energy is None
        else problem.noise.hyperprior_loss(solution.noise) - solution.free_energy,
        loss_curve=np.asarray(solution.loss_curve),
        converged=solution.converged,
        n_rejected=solution.n_rejected,
        score_variance=solution.score_variance,
        n_classes=problem.n_classes,
        likelihood=solution.loss.with_noise(solution.noise, solution.noise_dof),
    )
    return Outcome(fitted, solution.change, math.inf)
