"""Run the rule with a full covariance on a network, linearised afresh at each step."""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn_blr.backend import HOST, Array
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import Dense, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.network_task import NetworkSolution, NetworkTask
from sklearn_blr.inference.warm_start import with_revived_units
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.result import Fitted
from sklearn_blr.solvers.gauss_newton import State, Terrain, free_energy, settle, unexplained_rows

_TOLERANCE = 0.1
_MAX_UPDATES = 400  # at rate 1
_FIRST_DAMPING = 100.0


def solve_by_linearization(task: NetworkTask) -> NetworkSolution:
    problem, settings, rate = task.problem, task.settings, task.settings.learning_rate or 1.0
    terrain = Terrain(
        problem.rows,
        problem.total_weight,
        problem.relearnt,
        problem.noise,
        settings.temperature,
        problem.offset,
        rate,
        settings.max_iter or math.ceil(_MAX_UPDATES / min(max(rate, 0.05), 1.0)),
        _TOLERANCE if settings.tol is None else settings.tol,
    )
    try:
        state, progress, curve = settle(terrain, _start(task), task.report)
    except InvalidCandidate as error:
        raise ValueError(
            "The rows outweigh the prior so far that the network's precision is singular to within "
            "rounding. Raise prior_precision, temperature or likelihood__scale, or lower "
            "sample_weight."
        ) from error

    def curvature(loss: ObservationModel) -> SymmetricMatrix:
        model = replace(state.model, row_loss=loss, past=None)
        return model.linearized(state.mean, problem.rows)[1].parts[1]

    return NetworkSolution(
        loss=state.model.row_loss,
        family="gaussian",
        mean=state.mean,
        covariance=state.shape.covariance,
        switches=None,
        data_site=DataSite(state.mean, state.loss, *state.site.parts),
        prior=state.prior,
        noise=state.noise,
        noise_dof=unexplained_rows(terrain, state),
        free_energy=free_energy(terrain, state),
        loss_curve=curve,
        converged=progress.settled,
        change=progress.change,
        n_rejected=state.n_rejected,
        score_variance=problem.score_variance(curvature),
    )


def _start(task: NetworkTask) -> State:
    """A finished fit resumes in the second phase. A numeric rate is damped only once it harms."""
    problem, previous, weights = task.problem, task.previous, task.first_weights()
    if (
        previous is not None
        and problem.past is None
        and not _has_the_same_rows(task, previous, weights)
    ):
        # What the old rows pruned, and the priors that pruned it, new rows could never bring back.
        task, previous = replace(task, previous=None), None
        weights = with_revived_units(task.network, weights, task.first_weights(), task.sizes)
    model = replace(task.model, past=problem.past_site(problem.likelihood))
    return State(
        model,
        weights,
        Gaussian.unit(weights, Dense()),
        *model.linearized(weights, problem.rows),
        task.first_prior(HOST),
        task.first_noise,
        damping=0.0 if task.settings.learning_rate else _FIRST_DAMPING,
        counts_spread=previous is not None and previous.converged,
    )


def _has_the_same_rows(task: NetworkTask, previous: Fitted, weights: Array) -> bool:
    loss = task.model.loss(weights, task.problem.rows)
    return previous.data_site is not None and math.isclose(
        loss, previous.data_site.loss, rel_tol=1e-6
    )
