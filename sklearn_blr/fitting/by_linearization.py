"""Run the rule with a full covariance on a network, linearised afresh at each step."""

from __future__ import annotations

import math

from sklearn_blr.backend import to_host
from sklearn_blr.control.damping import State, Terrain, free_energy, settle, unexplained_rows
from sklearn_blr.families import DenseGaussian, InvalidCandidate
from sklearn_blr.fitting.fitted import DataSite
from sklearn_blr.fitting.network_task import NetworkSolution, NetworkTask

_TOLERANCE = 0.1
_MAX_UPDATES = 400  # at rate 1
_FIRST_DAMPING = 100.0


def solve_by_linearization(task: NetworkTask) -> NetworkSolution:
    problem, settings, rate = task.problem, task.settings, task.settings.learning_rate or 1.0
    terrain = Terrain(
        task.model,
        problem.rows,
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
    mean = to_host(state.mean)
    return NetworkSolution(
        family="gaussian",
        mean=mean,
        root=to_host(state.shape.root),
        switches=None,
        data_site=DataSite(mean, state.loss, *map(to_host, state.site.parts)),
        prior=state.prior,
        noise=state.noise,
        noise_dof=unexplained_rows(terrain, state),
        free_energy=free_energy(terrain, state),
        loss_curve=curve,
        converged=progress.settled,
        change=progress.change,
        n_rejected=state.n_rejected,
    )


def _start(task: NetworkTask) -> State:
    """A finished fit resumes in the second phase. A numeric rate is damped only once it harms."""
    problem, previous = task.problem, task.previous
    mean = problem.rows.place.move(task.first_weights())
    return State(
        mean,
        DenseGaussian.unit(mean, 1),
        *task.model.linearized(mean, problem.rows),
        task.first_prior,
        task.first_noise,
        damping=0.0 if task.settings.learning_rate else _FIRST_DAMPING,
        counts_spread=previous is not None and previous.converged,
    )
