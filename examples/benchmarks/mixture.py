"""`BLRMixtureOptimizer.approximate` on known densities, and `fit` beside NUTS and one network."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import NO_DATA, run_parts, seconds, table
from joblib import Parallel, delayed
from networks import standard_splits, uci_table
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor

N_RUNS, N_SPLITS, EDGE, REACHED = 10, 5, 15.0, 0.05


class Modes:
    """Rotated Gaussians with sds from 0.3 to 1.5 and weights from 1 to 10.

    It notes after how many evaluations each mode has had a point within `REACHED` sds.
    """

    def __init__(self, size: int, seed: int) -> None:
        rng, count = np.random.default_rng(seed), 8 if size == 2 else 10
        self.means = rng.uniform(-10, 10, (count, size))
        while np.sort(cdist(self.means, self.means), axis=1)[:, 1].min() < 5:
            self.means = rng.uniform(-10, 10, (count, size))
        stds = rng.uniform(0.3, 1.5, (count, size))
        self.whiteners = stats.special_ortho_group(size, seed=rng).rvs(count) / stds[:, None, :]
        self.weights = np.linspace(1, 10, count) / np.linspace(1, 10, count).sum()
        self.peaks = np.log(self.weights / stds.prod(axis=1)) - size / 2 * np.log(2 * np.pi)
        self.bounds, self.count, self.reached = [(-EDGE, EDGE)] * size, 0, np.full(count, np.inf)

    def __call__(self, x: Any) -> tuple[Any, Any]:
        """The log density and its gradient."""
        z = (x - self.means[:, None]) @ self.whiteners
        squares = np.vecdot(z, z)
        times = np.where(squares < REACHED**2, self.count + 1 + np.arange(len(x)), np.inf)
        self.count, self.reached = self.count + len(x), np.minimum(self.reached, times.min(axis=1))
        terms = self.peaks[:, None] - squares / 2
        total = logsumexp(terms, axis=0)
        return total, -np.einsum("kn,knd->nd", np.exp(terms - total), z @ self.whiteners.mT)

    def logpdf(self, x: Any) -> Any:
        return self(x)[0]


def divergence(mixture: Any, logpdf: Any) -> float:
    draws = mixture.sample(50_000, random_state=0)
    return np.mean(mixture.logpdf(draws) - logpdf(draws))


def multistart_evaluations(target: Modes, seed: int, gradients: bool) -> float:
    def loss(x: Any) -> Any:
        value, slope = target(x[None])
        return (-value[0], -slope[0]) if gradients else -value[0]

    rng = np.random.default_rng([seed, 1])
    while np.isinf(target.reached).any() and target.count < 200_000:
        start = rng.uniform(-EDGE, EDGE, len(target.bounds))
        optimize.minimize(loss, start, jac=gradients or None, bounds=target.bounds)
    return target.reached.max()


def modes(_: Path | None) -> None:
    """The worst errors of the runs, and their median evaluations."""

    def run(size: int, gradients: bool, seed: int) -> tuple[float, ...]:
        target = Modes(size, seed)
        mixture = BLRMixtureOptimizer(random_state=seed + 1000).approximate(
            target if gradients else target.logpdf,
            jac=gradients,
            bounds=target.bounds,
            vectorized=True,
        )
        ours, nearest = target.reached.max(), cdist(mixture.means, target.means).argmin(axis=1)
        error = np.abs(np.bincount(nearest, mixture.weights, len(target.weights)) - target.weights)
        peer = multistart_evaluations(Modes(size, seed), seed, gradients)
        return ours, peer, mixture.nfev, error.max(), abs(divergence(mixture, target.logpdf))

    def rows() -> Iterator[Any]:
        for size, gradients in ((2, True), (10, True), (20, True), (2, False), (10, False)):
            results = np.array(
                Parallel(-1)(delayed(run)(size, gradients, s) for s in range(N_RUNS))
            )
            counts = (f"{count:,.0f}" for count in np.median(results[:, :3], axis=0))
            found = f"{np.isfinite(results[:, 0]).sum()} of {N_RUNS}"
            yield size, "yes" if gradients else "no", found, *results[:, 3:].max(axis=0), *counts

    header = ["dimensions", "gradient", "all modes", "weight error", "KL"]
    table([*header, "evaluations to find all", "multistart's", "ours in all"], rows())


def banana(x: Any) -> Any:
    return stats.norm.logpdf(x[:, 0], 0, 10) + stats.norm.logpdf(x[:, 1] + 0.1 * x[:, 0] ** 2, 10)


def wall(x: Any) -> float:
    return -(x[0] ** 2) * (0.5 if x[0] >= 0 else 25)


def sharp_and_flat(x: Any) -> float:
    (x,) = x
    return 4 * np.exp(-200 * (x + 2) ** 2) + 3 * np.exp(-((x - 2) ** 2) / 2) - x**2 / 20


def shapes(_: Path | None) -> None:
    """The references are the best Gaussians by quadrature: means, sds and the first weight."""

    def rows() -> Iterator[Any]:
        optimizers = [BLRMixtureOptimizer(random_state=seed) for seed in range(N_RUNS)]
        fits = [each.approximate(banana, [0, 0], vectorized=True) for each in optimizers]
        worst, cost = max(divergence(fit, banana) for fit in fits), max(fit.nfev for fit in fits)
        yield "banana, KL", worst, cost
        for density, count, x0, reference in (
            (wall, 1, 0, (0.7106, 0.4784, 1)),
            (sharp_and_flat, 2, 0, (1.8621, -1.9998, 0.8347, 0.0326, 0.8978)),
        ):
            fits = [o.set_params(n_components=count).approximate(density, [x0]) for o in optimizers]
            found = [[*f.means.flat, *f.covariances.ravel() ** 0.5, f.weights[0]] for f in fits]
            error = np.abs(np.subtract(found, reference)).max()
            yield f"{density.__name__}, error", error, max(fit.nfev for fit in fits)

    table([f"worst of {N_RUNS} runs", "", "evaluations"], rows())


def linear(_: Path | None) -> None:
    """Breast cancer at a prior precision of 0.04."""
    from nuts import sample

    X, y = load_breast_cancer(return_X_y=True)
    X, model = scale(X), BLRClassifier(prior_precision=0.04)
    std = sample(X, y, 0.04, 25_000, dense_mass=True).std(axis=0).ravel()

    def rows() -> Iterator[Any]:
        for count in (1, 2, 4, 8, 16):
            mixture = BLRMixtureOptimizer(model, n_components=count)
            (elapsed,) = seconds(partial(mixture.fit, X, y), repeats=3)
            errors = np.abs(mixture.posterior_.std / std - 1)
            yield count, errors.mean(), errors.max(), f"{mixture.elbo_:.2f}", elapsed

    table(["components", "sds' mean error", "largest", "ELBO", "s"], rows())


def networks(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def scored(model: Any, X: Any, y: Any, train: Any, test: Any) -> tuple[float, float]:
        start = time.perf_counter()
        model.fit(X[train], y[train])
        return time.perf_counter() - start, model.predict_dist(X[test]).logpdf(y[test]).mean()

    def rows() -> Iterator[Any]:
        for name in ("yacht", "energy", "concrete"):
            (X, y), results = uci_table(data, name), []
            for seed, split in enumerate(standard_splits(len(y), N_SPLITS)):
                single = BLRRegressor(hidden_layer_sizes=50, random_state=seed)
                models = single, BLRMixtureOptimizer(single, n_components=5)
                results.append([scored(model, X, y, *split) for model in models])
            times, densities = np.transpose(results, (2, 1, 0))
            wins = f"{np.sum(densities[1] > densities[0])} of {N_SPLITS}"
            yield name, *densities.mean(axis=1), wins, times[1].sum() / times[0].sum()

    table(["held-out log density", "one", "five", "better in", "cost in fits"], rows())


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (modes, shapes, linear, networks)})
