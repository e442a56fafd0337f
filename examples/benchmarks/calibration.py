"""Simulation-based calibration: draw weights from the prior, simulate, fit, and count coverage.

Under an exact posterior each true weight has a uniform rank. The tables are drawn as follows.

- Columns have mean 0 and sd 1, and `standardize=False`, so the prior is on the weights as drawn.
- An intercept is drawn from its prior, N(0, 10²). Where that is flat, any value gives the same
  ranks, so the same draw serves.
- Most such intercepts give one class, or counts that are all zero or huge, so only some tables are
  kept. Ranks stay uniform, since that choice looks at X and y and never at the weights.
- The heteroscedastic prior is in units of y's sd, so tables are kept where that is within 5% of 1.
- The quantile's noise is asymmetric Laplace, whose log density is the pinball loss.
- Hinge is left out: it has no generative model.
- Cases with as many rows share their seeds, so their errors are not independent.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from common import run_parts, table
from scipy.optimize import linprog

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gamma, Gaussian, NegativeBinomial, Quantile, StudentT
from sklearn_blr.predictive.predict import weight_distribution

# With this many tables, an intercept's 90% coverage has a standard error of 2 points.
N_TABLES, N_FEATURES, N_NEW_ROWS = 250, 4, 20
FEW, SMALL, MODERATE = 8, 20, 200
INTERCEPT_SD = 10.0
DF, QUANTILE, DISPERSION, SHAPE = 4.0, 0.8, 0.5, 2.0
N_BINS = 20  # so that the 50% and 90% intervals are made of whole bins


def ordinary_counts(X: Any, y: Any) -> bool:
    return 1 <= y.mean() <= 100


def low_counts(X: Any, y: Any) -> bool:
    return 1 <= y.sum() <= 5


def no_counts(X: Any, y: Any) -> bool:
    return not y.any()


def no_underflow(X: Any, y: Any) -> bool:
    return 1e-30 < y.min() <= y.max() < 1e30


def unit_spread(X: Any, y: Any) -> bool:
    """With noise that is not lost beside the signal."""
    if abs(y.std() - 1) > 0.05:
        return False
    return np.std(y - X @ np.linalg.lstsq(X, y)[0]) > 0.1


def separable(X: Any, y: Any) -> bool:
    signed = (2 * y - 1)[:, None] * np.c_[X, np.ones(len(X))]
    return linprog(0 * signed[0], -signed, -np.ones(len(X)), bounds=(None, None)).success


@dataclass(frozen=True)
class Case:
    """`noise` is the generator's name. A `prior_sd` of None is drawn from its hyperprior."""

    noise: str
    likelihood: Any
    n_outputs: int = 1
    n_classes: int = 0
    keep: Callable[[Any, Any], bool] = lambda X, y: True
    n_rows: int = SMALL
    prior_sd: float | None = 0.5
    correlation: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)


CASES = {
    "gaussian": Case("gaussian", Gaussian(scale=1.0)),
    "student_t": Case("student_t", StudentT(df=DF, scale=1.0)),
    "heteroscedastic": Case("heteroscedastic", "heteroscedastic", n_outputs=2, keep=unit_spread),
    "quantile": Case("quantile", Quantile(QUANTILE)),
    "poisson": Case("poisson", "poisson", keep=ordinary_counts),
    "negative_binomial": Case(
        "negative_binomial", NegativeBinomial(DISPERSION), keep=ordinary_counts
    ),
    "gamma": Case("gamma", Gamma(SHAPE), keep=no_underflow),
    "logistic": Case("logistic", "logistic", n_classes=2),
    "logistic, 3 classes": Case("softmax", "logistic", n_outputs=3, n_classes=3),
    "probit": Case("probit", "probit", n_classes=2),
}


def observe(case: Case, outputs: Any, rng: np.random.Generator) -> Any:
    """y for outputs of shape (rows, outputs). A dispersion or shape to be learnt is drawn first."""
    f, n = outputs[:, 0], len(outputs)
    match case.noise:
        case "gaussian":
            return f + rng.standard_normal(n)
        case "student_t":
            return f + rng.standard_t(DF, n)
        case "heteroscedastic":
            return f + np.exp(outputs[:, 1]) * rng.standard_normal(n)
        case "quantile":
            return f + rng.exponential(1 / QUANTILE, n) - rng.exponential(1 / (1 - QUANTILE), n)
        case "gamma":
            shape = case.likelihood.shape or rng.standard_cauchy() ** 2
            return np.exp(f) * rng.gamma(shape, 1 / shape, n)
        case "poisson" | "negative_binomial":
            rate = np.exp(f)
            if case.noise == "negative_binomial":
                dispersion = case.likelihood.dispersion or rng.standard_cauchy() ** 2
                rate *= rng.gamma(1 / dispersion, dispersion, n)
            return rng.poisson(np.minimum(rate, 1e15))  # NumPy has a limit, far past what is kept.
        case "logistic":
            return (f + rng.logistic(size=n) > 0).astype(int)
        case "probit":
            return (f + rng.standard_normal(n) > 0).astype(int)
        case "softmax":
            return np.argmax(outputs + rng.gumbel(size=outputs.shape), axis=1)
    raise ValueError(f"No generator for {case.noise}.")


def draw_table(case: Case, rng: np.random.Generator) -> tuple[Any, Any, Any]:
    """X and y, with the new rows last, and weights of shape (outputs, features + 1)."""
    n = case.n_rows
    X = (1 - case.correlation) ** 0.5 * rng.standard_normal((n + N_NEW_ROWS, N_FEATURES))
    X += case.correlation**0.5 * rng.standard_normal((len(X), 1))
    X = (X - X[:n].mean(axis=0)) / X[:n].std(axis=0)
    while True:
        weights = rng.standard_normal((case.n_outputs, N_FEATURES + 1))
        weights[:, :-1] *= case.prior_sd or abs(rng.standard_t(4))
        weights[:, -1] *= INTERCEPT_SD
        y = observe(case, X @ weights[:, :-1].T + weights[:, -1], rng)
        if np.unique(y[:n]).size >= case.n_classes and case.keep(X[:n], y[:n]):
            # Softmax cannot see a shift common to all classes, and `summary` leaves it out.
            return X, y, weights - weights.mean(axis=0) * (case.n_classes > 2)


def rank_bins(model: Any, weights: Any) -> Any:
    """The bin of each true weight, among those of equal mass in its marginal posterior."""
    distribution = weight_distribution(model._result, None)  # `summary` reports its quantiles.
    ranks = distribution.cdf(weights.ravel())
    if not np.isfinite(ranks).all():
        raise FloatingPointError("A rank is not finite.")
    return np.minimum(N_BINS * ranks, N_BINS - 1).astype(int).reshape(weights.shape)


def predictive_coverage(case: Case, model: Any, X: Any, y: Any, rng: np.random.Generator) -> float:
    """A count is placed at random within the cdf's jump at its value."""
    if case.n_classes or case.noise == "quantile":
        return np.nan
    dist = model.predict_dist(X)
    pit = dist.cdf(y)
    if case.noise in ("poisson", "negative_binomial"):
        pit = pit - rng.random(len(y)) * (pit - dist.cdf(y - 1))
    return float(np.mean(np.abs(pit - 0.5) < 0.45))


def percent(shares: Any) -> str:
    """The error is over tables, since the weights of one table are not independent."""
    if np.isnan(shares).all():
        return ""
    return f"{100 * np.mean(shares):.1f} ± {100 * np.std(shares, ddof=1) / len(shares) ** 0.5:.1f}"


def covered(bins: Any, coverage: float) -> str:
    inside = np.abs((bins + 0.5) / N_BINS - 0.5) < coverage / 2
    return percent(inside.reshape(len(bins), -1).mean(axis=1))


def rank_gap(bins: Any) -> str:
    """Kolmogorov's distance from the uniform, at the edges of the bins."""
    shares = np.bincount(bins.ravel(), minlength=N_BINS) / bins.size
    return f"{100 * np.abs(np.cumsum(shares - 1 / N_BINS)).max():.1f}"


def measure(case: Case) -> tuple[list[Any], Counter[str]]:
    """A row's cells, and how often each warning or error came. Each table has its own seed."""
    estimator = BLRClassifier if case.n_classes else BLRRegressor
    precision = case.prior_sd**-2 if case.prior_sd else "auto"
    model = estimator(case.likelihood, prior_precision=precision, standardize=False)
    model.set_params(**case.settings)
    n, ranks, predictive, n_warned, troubles = case.n_rows, [], [], 0, Counter[str]()
    for seed in range(N_TABLES):
        rng = np.random.default_rng([n, seed])
        with np.errstate(over="ignore", invalid="ignore"):  # in tables that are not kept
            X, y, weights = draw_table(case, rng)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                bins = rank_bins(model.fit(X[:n], y[:n]), weights)
                predictive.append(predictive_coverage(case, model, X[n:], y[n:], rng))
                ranks.append(bins)
            except (ValueError, ArithmeticError) as error:
                troubles[f"{type(error).__name__}: {error}"] += 1
        n_warned += bool(caught)
        troubles.update({warning.category.__name__ for warning in caught})
    slopes, intercepts = np.split(np.array(ranks), [N_FEATURES], axis=2)
    cells = [covered(slopes, 0.5), covered(slopes, 0.9), rank_gap(slopes)]
    cells += [covered(intercepts, 0.9), rank_gap(intercepts), percent(predictive)]
    return [*cells, f"{n_warned}, {N_TABLES - len(ranks)}"], troubles


def report(cases: Iterable[tuple[str, Case]]) -> None:
    notes = []

    def row(name: str, case: Case) -> list[Any]:
        cells, troubles = measure(case)
        notes.extend(f"- {name}, {case.n_rows} rows: {n} x {what}" for what, n in troubles.items())
        return [name, case.n_rows, *cells]

    header = ["case", "rows", "slopes 50%", "slopes 90%", "gap", "intercept 90%", "gap"]
    table([*header, "new y 90%", "warned, failed"], (row(*case) for case in cases))
    if notes:
        print(*notes, sep="\n", end="\n\n")


def likelihoods(_: Path | None) -> None:
    chance = 136 / N_TABLES**0.5  # Kolmogorov's 95% point, in percent
    print(
        f"{N_TABLES} tables of {N_FEATURES} features; the prior (sd 0.5) and the likelihood's "
        "parameters are given.\nCoverage is in percent, ± its standard error, over the fits that "
        "did not fail. A gap is the ranks'\nlargest distance from a uniform cdf, in percent: by "
        f"chance up to about {chance / N_FEATURES**0.5:.1f} for slopes and {chance:.1f} for\nan "
        "intercept. Counts average 1 to 100, and every class is present. Hinge has no generative "
        "model.\n"
    )
    report(
        (name, replace(case, n_rows=n_rows))
        for name, case in CASES.items()
        for n_rows in (SMALL, MODERATE)
    )


def limits(_: Path | None) -> None:
    def varied(name: str, change: str, **fields: Any) -> tuple[str, Case]:
        return ", ".join(filter(None, [name, change])), replace(CASES[name], **fields)

    newton, diagonal = {"solver": "newton"}, {"covariance_type": "diag"}
    wide = {"prior_sd": 10.0, "keep": separable}
    similar = {"correlation": 0.9, "n_rows": MODERATE}
    sections = {
        "Separable classes, under a prior with sd 10.": [
            varied("logistic", "", **wide),
            varied("logistic", "newton", settings=newton, **wide),
            varied("probit", "", **wide),
        ],
        "Very few rows.": [
            varied(name, "", n_rows=FEW)
            for name in ("student_t", "heteroscedastic", "quantile", "gamma", "logistic")
        ],
        "Low counts.": [
            varied("poisson", "1 to 5 in all", keep=low_counts),
            varied("poisson", "1 to 5 in all, newton", keep=low_counts, settings=newton),
            varied("poisson", "all zero", keep=no_counts),
        ],
        "Learnt hyperparameters, drawn from their priors. Those of Gaussian and Student-t noise\n"
        "depend on y's sd, so there the true values stay as before.": [
            varied("gaussian", "scale", likelihood=Gaussian()),
            varied("student_t", "df and scale", likelihood=StudentT()),
            varied("negative_binomial", "dispersion", likelihood=NegativeBinomial()),
            varied("gamma", "shape", likelihood=Gamma()),
            varied("logistic", "prior", prior_sd=None),
            varied("logistic", "prior", prior_sd=None, n_rows=MODERATE),
            varied("probit", "prior", prior_sd=None),
            varied("logistic, 3 classes", "prior", prior_sd=None),
            varied("poisson", "prior", prior_sd=None),
        ],
        "Features correlated at 0.9.": [
            varied("gaussian", "diag", settings=diagonal, **similar),
            varied("logistic", "diag", settings=diagonal, **similar),
            varied("logistic", "full", **similar),
        ],
        "Laplace's approximation, on the tables of the first part.": [
            varied(name, "newton", settings=newton)
            for name in ("student_t", "heteroscedastic", "gamma", "logistic")
        ],
    }
    for title, cases in sections.items():
        print(f"{title}\n")
        report(cases)


if __name__ == "__main__":
    run_parts(__doc__, {"likelihoods": likelihoods, "limits": limits})
