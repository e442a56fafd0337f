"""Fit a mixture over a model's weights.

A linear model's components are fitted together. A network's are fitted one by one, from different
random weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
from scipy.special import entr
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.mixture.components import fit_components
from sklearn_blr.inference.mixture.overlap import (
    log_densities,
    log_responsibilities,
    overlap_points,
)
from sklearn_blr.inference.mixture.restarts import separate_modes
from sklearn_blr.inference.mixture.symmetries import n_symmetries, symmetric_copies
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.row_space import in_row_space, mapped_back, projected, row_space_device
from sklearn_blr.loop import step
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import Component, Diagnostics, FitResult
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.progress import progress_bar

# The most components. The overlap is computed for every pair, so its cost grows with the square.
MAX_COMPONENTS = 256
# The values of n_components="auto". Each further component costs about one more fit.
_N_LINEAR = 4
_N_NETWORKS = 5
_N_WEIGHTED_NETWORKS = 8  # Learnt weights favour a few networks, so more are tried.
# Steps on the mixture weights of networks. They read no rows, so a generous fixed number is cheap.
_N_WEIGHT_STEPS = 50
# Two networks are the same mode if their means are within this many standard deviations.
_SAME_MODE = 1.0


def fit_mixture(problem: Problem, count: int | None, learn_weights: bool | None) -> FitResult:
    """Fit a mixture of `count` components. For `count` and `learn_weights`, None means "auto"."""
    if count == 1:
        return fit(problem)
    if problem.settings.hidden_layer_sizes:
        return _fit_networks(problem, count, learn_weights=bool(learn_weights))
    return _fit_linear(problem, count, learn_weights)


def _mixed(
    problem: Problem, components: Sequence[Component], weights: Array, elbo: float | None
) -> FitResult:
    """Return the mixture of components that were fitted separately."""
    runs = [component.diagnostics for component in components]
    longest = max((run.loss_curve for run in runs), key=len)
    diagnostics = Diagnostics(elbo, longest, all(run.converged for run in runs))
    return replace(
        problem.result(components[0]),
        components=tuple(components),
        weights=weights,
        diagnostics=diagnostics,
    )


def _fit_linear(problem: Problem, count: int | None, learn_weights: bool | None) -> FitResult:
    """Fit a single Gaussian, and then the mixture that improves on it.

    If the likelihood has separate modes, each becomes a component. Otherwise the Gaussian is split
    into overlapping components, which can follow a skewed posterior.
    """
    settings = problem.settings
    solver = settings.solver
    if solver.is_stochastic and not (solver.has_posterior and solver.family is MeanField):
        raise ValueError(
            f"A linear model's mixture starts from a Gaussian posterior, which solver="
            f"{solver.name!r} does not learn. Use estimator__solver='auto'."
        )
    if settings.is_partitioned and problem.traits.multimodal:
        raise ValueError(
            f"With likelihood={settings.likelihood_class}(), a mixture searches for separate "
            "regression lines in rows held in memory, so it cannot run on Dask. Use "
            f"BLRRegressor({problem.traits.name!r}), or call X.compute() if it fits in memory."
        )
    result = fit(problem)
    is_exact = problem.traits.conjugate and settings.covariance_type != "diag"
    # More components cannot improve an exact posterior, nor a sandwich estimate, which is not a
    # posterior at all. A large model's would have to drop their correlations, and be too narrow.
    # The result is then copies of the single Gaussian.
    is_sandwich = problem.traits.needs_sandwich or problem.class_weights is not None
    if is_exact or is_sandwich or settings.is_large:
        n_copies = count or 1
        return replace(
            result, components=result.components * n_copies, weights=np.full(n_copies, 1 / n_copies)
        )
    if modes_and_shares := separate_modes(problem, result.mode, count or _N_LINEAR):
        return _mixture_of_modes(problem, *modes_and_shares, count, learn_weights)
    with progress_bar(settings.verbose, "Mixing", "step", settings.max_iter) as report:
        problem = replace(problem.resumed_from(result), report=report)
        result = _refined(
            problem, result.mode, count or _N_LINEAR, learn_weights=learn_weights is not False
        )
    if not (diagnostics := result.diagnostics).converged:
        warn_caller(
            f"The mixture did not converge in {diagnostics.loss_curve.size} steps: a full step "
            f"would still move it by {diagnostics.change:.2g} standard deviations. Raise max_iter "
            "or tol.",
            ConvergenceWarning,
        )
    return result


def _refined(problem: Problem, single: Component, count: int, *, learn_weights: bool) -> FitResult:
    """Fit components around the `single` Gaussian, in the coordinates that it was fitted in."""
    problem = replace(problem, prior=replace(problem.prior, mean=single.prior.mean))
    if not isinstance(single.q, RowSpaceGaussian):
        return fit_components(problem, single, count, learn_weights=learn_weights)
    space = single.q.covariance.space.to(row_space_device(problem))
    inner = fit_components(
        projected(problem, space), in_row_space(single), count, learn_weights=learn_weights
    )
    components = tuple(
        replace(mapped_back(each, problem.prior, space), prior=single.prior)
        for each in inner.components
    )
    return replace(inner, model=problem.model, scaling=problem.scaling, components=components)


def _mixture_of_modes(
    problem: Problem,
    modes: list[Component],
    shares: Array,
    count: int | None,
    learn_weights: bool | None,
) -> FitResult:
    """Return the mixture of separate `modes`, which are repeated if `count` is larger.

    With learn_weights="auto", each mode is weighted by the share of the rows that follow it.
    Weights from the evidence would give almost everything to one mode.
    """
    elbos = np.array([mode.diagnostics.elbo or 0.0 for mode in modes])
    if learn_weights is not None:
        shares = Categorical.from_logits(elbos * learn_weights).weights
    shares = shares / shares.sum()
    has_bound = modes[0].diagnostics.elbo is not None
    elbo = float(shares @ elbos + entr(shares).sum()) if has_bound else None
    index = np.arange(count or len(modes)) % len(modes)
    weights = (shares / np.bincount(index))[index]
    if learn_weights is False:
        weights = np.full(index.size, 1 / index.size)
    return _mixed(problem, [modes[i] for i in index], weights, elbo)


def _fit_networks(problem: Problem, count: int | None, *, learn_weights: bool) -> FitResult:
    """Fit each network alone, because networks from different starts hardly overlap."""
    settings, network = problem.settings, problem.model
    if learn_weights and settings.solver.is_stochastic:
        raise ValueError(
            f"learn_weights=True weighs networks by their ELBOs, which solver="
            f"{settings.solver.name!r} does not measure well enough. Use "
            "estimator__solver='gauss_newton', or leave learn_weights at 'auto'."
        )
    count = count or (_N_WEIGHTED_NETWORKS if learn_weights else _N_NETWORKS)
    components = [fit(problem).mode for _ in range(count)]
    result = _mixed(problem, components, np.full(count, 1 / count), None)
    if not learn_weights:
        return result
    components.sort(key=lambda component: -(component.diagnostics.elbo or 0.0))
    if n_symmetries(network) <= count:
        components = _with_symmetric_copies(network, components)
    weights, elbo = _learnt_weights(components)
    diagnostics = replace(result.diagnostics, elbo=elbo)
    return replace(result, components=tuple(components), weights=weights, diagnostics=diagnostics)


def _with_symmetric_copies(network: Network, components: list[Component]) -> list[Component]:
    """Return as many components, made of all symmetric copies of the best distinct ones.

    `components` are sorted from the best to the worst. Any places left over are filled by repeats.
    """
    chosen: list[Component] = []
    for component in components:
        q = component.gaussian
        distances = (
            np.linalg.norm(q.covariance.whiten_shift(known.q.mean - q.mean)) for known in chosen
        )
        has_room = len(chosen) + n_symmetries(network) <= len(components)
        if has_room and all(distance > _SAME_MODE for distance in distances):
            chosen += symmetric_copies(network, component)
    return list(islice(cycle(chosen), len(components)))


def _learnt_weights(fitted: list[Component]) -> tuple[Array, float]:
    """Return the mixture's weights and its ELBO, from the rule on the weights alone."""
    components = [each.gaussian for each in fitted]
    z = overlap_points(fitted[0].q.mean.size)
    densities = [log_densities(components, component, z)[0] for component in components]
    elbos = np.array([each.diagnostics.elbo for each in fitted])

    def logits(shares: Categorical) -> Array:
        logs = (log_responsibilities(values, shares.log_weights) for values in densities)
        return elbos + [values[index].mean() for index, values in enumerate(logs)]

    shares = Categorical.from_logits(np.zeros(len(fitted)))
    for _ in range(_N_WEIGHT_STEPS):
        shares = step(shares, Natural((logits(shares),)), 1.0)
    return shares.weights, float(shares.weights @ (logits(shares) - shares.log_weights))
