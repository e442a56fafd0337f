"""Fit a mixture over a model's weights: jointly if it is linear, from fresh starts if a network."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
from scipy.special import entr
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.covariance import RowSpaceCovariance
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.mixture.components import Components, solve_by_components
from sklearn_blr.inference.mixture.overlap import (
    log_densities,
    log_responsibilities,
    overlap_points,
)
from sklearn_blr.inference.mixture.restarts import separate_modes
from sklearn_blr.inference.mixture.symmetries import images, n_symmetries
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.row_space import lifted, lowered, narrowed, row_space_device
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.solution import Task
from sklearn_blr.loop import step
from sklearn_blr.result import Fitted
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.progress import progress_bar

MAX_COMPONENTS = 256
_N_LINEAR, _N_NETWORKS, _N_WEIGHTED_NETWORKS = 4, 5, 8
_N_WEIGHT_STEPS = 50
_SAME_MODE = 1.0  # standard deviations between two means


def fit_mixture(
    problem: Problem, settings: Settings, count: int | None, learn_weights: bool | None
) -> Components:
    """None means "auto"."""
    if count == 1:
        return _copies(fit(problem, settings, None), 1)
    if settings.hidden_layer_sizes:
        return _fit_networks(problem, settings, count, learn_weights=bool(learn_weights))
    return _fit_linear(problem, settings, count, learn_weights)


def _copies(single: Fitted, count: int) -> Components:
    weights = np.full(count, 1 / count)
    return Components(
        [single] * count, weights, single.elbo, single.loss_curve.size, single.converged
    )


def _fit_linear(
    problem: Problem, settings: Settings, count: int | None, learn_weights: bool | None
) -> Components:
    solver = settings.solver
    if solver.is_stochastic and not (solver.has_posterior and solver.family is MeanField):
        raise ValueError(
            f"A linear model's mixture starts from a Gaussian posterior, which solver="
            f"{solver.name!r} does not learn. Use estimator__solver='auto'."
        )
    if settings.is_partitioned and problem.traits.multimodal:
        raise ValueError(
            "A Student-t mixture looks for its lines in rows held in memory, so it cannot run on "
            f"Dask. Use BLRRegressor({problem.traits.name!r}), or call X.compute() if it fits in "
            "memory."
        )
    single = fit(problem, settings, None)
    is_exact = problem.traits.conjugate and settings.covariance_type != "diag"
    # A sandwich covariance is no posterior that more components could refine.
    if is_exact or problem.traits.needs_sandwich or problem.class_weights is not None:
        return _copies(single, count or 1)
    if found := separate_modes(problem, settings, single, count or _N_LINEAR):
        return _of_modes(*found, count, learn_weights)
    with progress_bar(settings.verbose, "Mixing", "step", settings.max_iter) as report:
        task = Task(problem.resumed_from(single), settings, single, report)
        result = _refined(task, count or _N_LINEAR, learn_weights=learn_weights is not False)
    if not result.converged:
        warn_caller(
            f"The mixture did not converge in {result.n_iter} steps: a full step would still move "
            f"it by {result.change:.2g} standard deviations. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    return result


def _refined(task: Task, count: int, *, learn_weights: bool) -> Components:
    """Components around the single Gaussian, in the coordinates that it was fitted in."""
    single = task.previous
    assert single is not None
    problem = replace(task.problem, center=single.prior_center)
    if not isinstance(single.covariance, RowSpaceCovariance):
        return solve_by_components(
            replace(task, problem=problem), count, learn_weights=learn_weights
        )
    span = single.covariance.space.to(row_space_device(problem))
    inner = replace(task, problem=narrowed(problem, span), previous=lowered(single))
    result = solve_by_components(inner, count, learn_weights=learn_weights)
    records = (lifted(record, problem, span) for record in result.records)
    return result._replace(
        records=[replace(record, prior_precisions=single.prior_precisions) for record in records]
    )


def _of_modes(
    modes: list[Fitted], shares: Array, count: int | None, learn_weights: bool | None
) -> Components:
    """By their evidence one mode would take all the weight. "auto" goes by their rows."""
    elbos = np.array([mode.elbo or 0.0 for mode in modes])
    if learn_weights is not None:
        shares = Categorical.from_logits(elbos * learn_weights).weights
    shares = shares / shares.sum()
    elbo = None if modes[0].elbo is None else float(shares @ elbos + entr(shares).sum())
    index = np.arange(count or len(modes)) % len(modes)
    weights = (shares / np.bincount(index))[index]
    return Components(
        [modes[i] for i in index],
        np.full(index.size, 1 / index.size) if learn_weights is False else weights,
        elbo,
        max(mode.loss_curve.size for mode in modes),
        all(mode.converged for mode in modes),
    )


def _fit_networks(
    problem: Problem, settings: Settings, count: int | None, *, learn_weights: bool
) -> Components:
    """Fresh starts end so far apart that their overlap, and its push, is nothing."""
    if learn_weights and settings.solver.is_stochastic:
        raise ValueError(
            f"learn_weights=True weighs networks by their ELBOs, which solver="
            f"{settings.solver.name!r} does not measure well enough. Use "
            "estimator__solver='gauss_newton', or leave learn_weights at 'auto'."
        )
    count = count or (_N_WEIGHTED_NETWORKS if learn_weights else _N_NETWORKS)
    records = [fit(problem, settings, None) for _ in range(count)]
    n_iter = max(record.loss_curve.size for record in records)
    converged = all(record.converged for record in records)
    if not learn_weights:
        return Components(records, np.full(count, 1 / count), None, n_iter, converged)
    records.sort(key=lambda record: -(record.elbo or 0.0))
    if n_symmetries(records[0].network) <= count:
        records = _with_images(records)
    return Components(records, *_weigh(records), n_iter, converged)


def _with_images(records: list[Fitted]) -> list[Fitted]:
    """As many records: all the images of the best distinct ones, then repeats of those."""
    chosen: list[Fitted] = []
    for record in records:
        q = record.q
        distances = (
            np.linalg.norm(q.covariance.whiten_shift(known.mean - q.mean)) for known in chosen
        )
        has_room = len(chosen) + n_symmetries(record.network) <= len(records)
        if has_room and all(distance > _SAME_MODE for distance in distances):
            chosen += images(record)
    return list(islice(cycle(chosen), len(records)))


def _weigh(records: list[Fitted]) -> tuple[Array, float]:
    """The weights and the ELBO, by the rule on the weights alone."""
    components, z = [record.q for record in records], overlap_points(records[0].mean.size)
    densities = [log_densities(components, own, z)[0] for own in components]
    elbos = np.array([record.elbo for record in records])

    def logits(shares: Categorical) -> Array:
        logs = (log_responsibilities(values, shares.log_weights) for values in densities)
        return elbos + [values[index].mean() for index, values in enumerate(logs)]

    shares = Categorical.from_logits(np.zeros(len(records)))
    for _ in range(_N_WEIGHT_STEPS):
        shares = step(shares, Natural((logits(shares),)), 1.0)
    return shares.weights, float(shares.weights @ (logits(shares) - shares.log_weights))
