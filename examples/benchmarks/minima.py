"""`BLRMixtureOptimizer.minimize` beside multistart L-BFGS-B, shgo and CMA-ES."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cma
import ioh
import numpy as np
from common import peak_bytes, run_parts, seconds, table
from joblib import Parallel, delayed
from scipy import optimize
from scipy.spatial.distance import cdist
from scipy.stats import special_ortho_group

from sklearn_blr import BLRMixtureOptimizer

# The CEC 2013 niching suite (Li, Engelbrecht and Epitropakis): dimensions and budgets.
DIMENSIONS = (1, 1, 1, 2, 2, 2, 2, 3, 3, 2, 2, 2, 2, 3, 3, 5, 5, 10, 10, 20)
BUDGETS = (50_000,) * 5 + (200_000,) * 2 + (400_000,) * 2 + (200_000,) * 4 + (400_000,) * 7
ACCURACY, N_RUNS, N_PEER_RUNS = 1e-4, 2, 1
SHGO_POINTS = 2048


class Spent(Exception):
    pass


class Budgeted:
    """A value with its gradient counts once. The gradient is by uncounted differences."""

    def __init__(
        self, function: Callable[[Any], float], bounds: Any, budget: int, goal: float = -np.inf
    ) -> None:
        self.function, self.bounds, self.budget = function, np.asarray(bounds), budget
        self.count, self.best, self.goal = 0, np.inf, goal

    def __call__(self, x: Any) -> float:
        if self.count >= self.budget or self.best < self.goal:
            raise Spent
        value = self.function(x)
        self.count, self.best = self.count + 1, min(self.best, value)
        return value

    def gradient(self, x: Any) -> Any:
        ahead, behind = (np.clip(x + h * np.eye(x.size), *self.bounds.T) for h in (1e-7, -1e-7))
        rises = [self.function(a) - self.function(b) for a, b in zip(ahead, behind, strict=True)]
        return rises / np.diag(ahead - behind)


def ours(f: Budgeted, seed: int, gradient: bool = False) -> Any:
    optimizer, jac = BLRMixtureOptimizer(random_state=seed), f.gradient if gradient else None
    return optimizer.minimize(f, jac=jac, bounds=f.bounds, maxfev=f.budget).xl


def multistart(f: Budgeted, seed: int) -> Any:
    rng, ends = np.random.default_rng(seed), []
    settings = {"bounds": f.bounds, "method": "L-BFGS-B"}
    with suppress(Spent):
        while True:
            ends.append(optimize.minimize(f, rng.uniform(*f.bounds.T), **settings).x)
    return ends


def shgo(f: Budgeted, seed: int) -> Any:
    """It stops by itself. More points would take long to triangulate."""
    f.budget, limit = np.inf, f.budget
    ends = optimize.shgo(f, f.bounds, n=SHGO_POINTS, sampling_method="sobol").xl
    f.budget = limit
    return ends


def cma_es(f: Budgeted, seed: int, growth: int = 1) -> Any:
    """Restarts from random places and widths. A `growth` of the population of 2 is IPOP."""
    rng, (low, high), ends = np.random.default_rng(seed), f.bounds.T, []
    size = max(len(low), 2)  # It needs two variables.
    population = 4 + int(3 * np.log(size))

    def mirrored(unit: Any) -> Any:
        return np.minimum(low + np.abs((unit[: len(low)] + 1) % 2 - 1) * (high - low), high)

    with suppress(Spent):
        while True:
            options = {"verbose": -9, "tolfun": 1e-8, "popsize": population}
            width = 0.25 if growth > 1 else 10 ** rng.uniform(-2, -0.6)
            strategy = cma.CMAEvolutionStrategy(
                rng.random(size), width, options | {"seed": rng.integers(1, 2**31)}
            )
            strategy.optimize(lambda u: f(mirrored(u)))
            ends.append(mirrored(strategy.result.xbest))
            population *= growth
    return ends


def peak_ratio(index: int, method: Callable[..., Any], seed: int) -> tuple[float, float]:
    """The share of the global optima that were found, and of the budget that was used."""
    warnings.simplefilter("ignore")
    problem = ioh.iohcpp.problem.CEC2013.create(1101 + index, 1, DIMENSIONS[index])
    bounds = np.column_stack([problem.bounds.lb, problem.bounds.ub])
    f = Budgeted(lambda x: -problem(x), bounds, BUDGETS[index])
    good = [x for x in method(f, seed) if problem.optimum.y - problem(x) < ACCURACY]
    optima = [optimum.x for optimum in problem.optima]
    n_found = np.unique(cdist(good, optima).argmin(axis=1)).size if good else 0
    return n_found / len(optima), f.count / f.budget


def cec_table(methods: dict[str, Callable[..., Any]], n_runs: int, most: int = 20) -> None:
    def rows() -> Iterator[Any]:
        for name, method in methods.items():
            n_functions = 10 if "gradient" in name else most  # The rest are not differentiable.
            jobs = (delayed(peak_ratio)(i, method, s) for i, s in np.ndindex(n_functions, n_runs))
            results = np.reshape(Parallel(n_jobs=-1)(jobs), (n_functions, n_runs, 2)).mean(axis=1)
            ratios, shares = np.vstack([results, np.full((20 - n_functions, 2), np.nan)]).T
            yield name, *ratios, ratios[:10].mean(), ratios.mean(), np.nanmean(shares)

    table(["peak ratio", *(f"F{i}" for i in range(1, 21)), "F1-10", "all", "budget used"], rows())


def cec(_: Path | None) -> None:
    cec_table({"ours": ours, "ours, gradient": partial(ours, gradient=True)}, N_RUNS)


def peers(_: Path | None) -> None:
    cec_table({"shgo": shgo, "multistart": multistart, "cma": cma_es}, N_PEER_RUNS, most=13)


def rastrigin(z: Any) -> float:
    return np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z))


def ackley(z: Any) -> float:
    ripples = np.exp(np.mean(np.cos(2 * np.pi * z)))
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(z**2))) - ripples


def bohachevsky(z: Any) -> float:
    ripples = 0.3 * np.cos(3 * np.pi * z[:-1]) + 0.4 * np.cos(4 * np.pi * z[1:])
    return np.sum(z[:-1] ** 2 + 2 * z[1:] ** 2 + 0.7 - ripples)


def griewank(z: Any) -> float:
    return 1 + z @ z / 4000 - np.prod(np.cos(z / np.sqrt(np.arange(1, z.size + 1))))


def levy(z: Any) -> float:
    """Levy's function, shifted so that its minimum is at zero."""
    w = z / 4
    weights = np.append(
        1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2, 1 + np.sin(2 * np.pi * w[-1]) ** 2
    )
    return np.sin(np.pi * w[0]) ** 2 + w**2 @ weights


def schaffer(z: Any) -> float:
    """Schaffer's seventh function."""
    radii = np.hypot(z[:-1], z[1:])
    return np.mean(np.sqrt(radii) * (1 + np.sin(50 * radii**0.2) ** 2)) ** 2


# Each function has the half-width of its box, and the ratio of its longest axis to its shortest.
RUGGED = {
    "Rastrigin": (rastrigin, 5.12, 1),
    "Ackley": (ackley, 32.768, 1),
    "Rastrigin, axes 1:10": (rastrigin, 5.12, 10),
    "Ackley, axes 1:10": (ackley, 32.768, 10),
    "Schaffer, axes 1:10": (schaffer, 100, 10),
    "Bohachevsky, axes 1:10": (bohachevsky, 15, 10),
    "Griewank, axes 1:10": (griewank, 600, 10),
    "Levy, axes 1:10": (levy, 10, 10),
}


def is_solved(name: str, method: Callable[..., Any], seed: int) -> bool:
    warnings.simplefilter("ignore")
    (function, edge, ratio), rng = RUGGED[name], np.random.default_rng(100 + seed)
    shift, turn = rng.uniform(-0.6, 0.6, 10) * edge, special_ortho_group(10, seed=rng).rvs()
    axes = turn * np.geomspace(1, ratio, 10)
    f = Budgeted(lambda x: function((x - shift) @ axes), [(-edge, edge)] * 10, 100_000, ACCURACY)
    with suppress(Spent):
        method(f, seed)
    return f.best < ACCURACY


def rugged(_: Path | None) -> None:
    """Ten dimensions, shifted and rotated, with 100,000 values."""
    methods = {"ours": ours, "multistart": multistart, "IPOP cma": partial(cma_es, growth=2)}

    def solved(name: str, method: Callable[..., Any]) -> int:
        return sum(Parallel(n_jobs=-1)(delayed(is_solved)(name, method, s) for s in range(10)))

    rows = ([name, *(solved(name, method) for method in methods.values())] for name in RUGGED)
    table(["solved, of 10", *methods], rows)


def himmelblau(x: Any) -> Any:
    return (x[:, 0] ** 2 + x[:, 1] - 11) ** 2 + (x[:, 0] + x[:, 1] ** 2 - 7) ** 2


def egg_crate(x: Any, frequency: float) -> Any:
    return np.cos(frequency * x).sum(axis=1)


def overhead(_: Path | None) -> None:
    """Vectorised functions of two variables. The time includes theirs."""
    warnings.simplefilter("ignore")
    cases = [("Himmelblau", himmelblau, None), ("Himmelblau", himmelblau, 10**9)]
    cases += [("100 minima", partial(egg_crate, frequency=5), 10**6)]
    cases += [("5,776 minima", partial(egg_crate, frequency=40), n) for n in (100_000, 400_000)]

    def rows() -> Iterator[Any]:
        for name, function, budget in cases:
            optimizer = BLRMixtureOptimizer(random_state=0)
            run = partial(optimizer.minimize, bounds=[(-6, 6)] * 2, vectorized=True, maxfev=budget)
            result, peak = run(function), peak_bytes(partial(run, function))
            each = 1e6 * seconds(partial(run, function), repeats=3)[0] / result.nfev
            yield name, budget or "default", len(result.xl), result.nfev, each, peak / 1e6

    table(["function", "maxfev", "listed", "evaluations", "µs each", "peak MB"], rows())


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (cec, peers, rugged, overhead)})
