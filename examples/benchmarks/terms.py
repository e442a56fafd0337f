"""Mixed and additive models beside lme4, mgcv, pyGAM, statsmodels and NUTS.

Rscript must be on the PATH, with lme4 and mgcv. NUTS takes minutes. With --cache FILE, its
summaries are read from that JSON file, and any that are missing are computed and added.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import terms_tables as tables
from common import run_parts, seconds, table
from hierarchical import TARGETS
from scipy.special import expit
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict

from sklearn_blr import BLRClassifier, BLRRegressor, diagnose, effect, summary
from sklearn_blr.metrics import log_density_scorer
from sklearn_blr.terms import Group, Linear, Smooth

ENDS = [0.05, 0.95]
_LEVELS = ("low", "median", "high")


def in_r(code: str, frame: pd.DataFrame) -> Any:
    """Run R code in which `d` is the frame, and return the numbers of its last expression."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(Path(folder, "d.csv"), index=False)
        script = f"d <- read.csv('d.csv'); cat(format({{{code}}}, digits=12))"
        Path(folder, "script.R").write_text(script, encoding="utf-8")
        done = subprocess.run(["Rscript", "script.R"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return np.array(done.stdout.split(), dtype=float)


def by_name(model: Any, coverage: float = 0.9, of: str = "weights") -> pd.DataFrame:
    return pd.DataFrame(summary(model, coverage, of=of)).set_index("feature")


def lme4(_: Path | None) -> None:
    case = tables.sleepstudy()
    model = case.model().fit(case.X, case.y)
    found = in_r(
        "m <- lme4::lmer(Reaction ~ Days + (Days | Subject), d);"
        "c(t(coef(summary(m))[, 1:2]), as.data.frame(lme4::VarCorr(m))$sdcor)",
        case.frame,
    )
    ours = by_name(model).loc[["intercept", "Days"]]
    table(
        ["Weight", "lme4", "its se", "Ours", "our sd", "Difference in se (at most 0.1)"],
        (
            (name, mean, se, row["mean"], row["std"], f"{abs(row['mean'] - mean) / se:.3f}")
            for (name, row), (mean, se) in zip(
                ours.iterrows(), found[:4].reshape(2, 2), strict=True
            )
        ),
    )
    pairs = zip(by_name(model, 0.5, "hyperparameters").iterrows(), found[4:], strict=True)
    table(
        ["Hyperparameter", "lme4", "Our 50% interval: low", "high", "Inside"],
        ((n, v, r["low"], r["high"], r["low"] < v < r["high"]) for (n, r), v in pairs),
    )


def _nuts_errors(case: tables.Mixed, nuts: dict[str, Any]) -> Iterator[str]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # epil is overdispersed.
        model, weights = case.model().fit(case.X, case.y), nuts["weights"]
    names = [*case.fixed, "intercept"]
    ours, medians = by_name(model).loc[names], by_name(model, 1e-6).loc[names, "low"]
    ratios = (ours["high"] - ours["low"]) / np.subtract(weights["high"], weights["low"])
    learnt, gaps = by_name(model, of="hyperparameters"), []
    for name, logs in nuts["logs"].items():
        own = (np.arctanh if "corr(" in name else np.log)(learnt.loc[name, list(_LEVELS)])
        gaps.append(np.abs(own - [logs[level] for level in _LEVELS]).max() / logs["std"])
    errors = {
        "median": np.abs((medians - weights["median"]) / weights["std"]).max(),
        "width": np.abs(ratios - 1).max(),
        "hyperparameter": max(gaps),
    }
    return (f"{error:.3f}{'*' * int(error > TARGETS[name][0])}" for name, error in errors.items())


def nuts(cache: Path | None, _: Path | None) -> None:
    known = json.loads(cache.read_text(encoding="utf-8")) if cache and cache.exists() else {}

    def rows() -> Iterator[Any]:
        for name, case in tables.mixed_models().items():
            if name not in known:
                from terms_nuts import nuts_summaries  # Importing JAX takes seconds.

                known[name] = nuts_summaries(case)
                if cache:
                    cache.write_text(json.dumps(known) + "\n", encoding="utf-8")
            yield name, len(case.y), *_nuts_errors(case, known[name]), known[name]["least_ess"]

    header = [f"{name} ({TARGETS[name][0]})" for name in ("median", "width", "hyperparameter")]
    table(["Model", "Rows", *header, "NUTS's effective draws"], rows())


def pairs(_: Path | None) -> None:
    def rows() -> Iterator[Any]:
        for n_groups, std in (100, 1.5), (500, 1.5), (5000, 1.5), (5000, 3.0):
            case = tables.binary_groups(n_groups, 2, std)
            model = case.model().fit(case.X, case.y)
            found = in_r(
                # Without the derivatives, its standard errors would take the sd as known.
                "full <- lme4::glmerControl(calc.derivs=TRUE);"
                "fit <- function(n) lme4::glmer(y ~ x + (1 | group), d, binomial, full, nAGQ=n);"
                "m <- fit(25); c(m@theta, fit(1)@theta, coef(summary(m))[2, 1:2])",
                case.X.assign(y=case.y),
            )
            ours = by_name(model, of="hyperparameters").loc["group", "median"]
            slope = by_name(model).loc["x", ["mean", "std"]]
            yield n_groups, std, ours, *found[:2], *slope, *found[2:]

    stds = ["True sd", "Our median", "glmer, 25 nodes", "glmer's default"]
    table(["Groups", *stds, "Our slope", "its sd", "Slope, 25 nodes", "its se"], rows())


def new_groups(_: Path | None) -> None:
    def rows() -> Iterator[Any]:
        for name, case in tables.grouped_tables().items():
            X, y, labels, covered = case.X, case.y, case.X.iloc[:, -1], 0
            for train, test in GroupKFold(min(labels.nunique(), 30)).split(X, y, labels):
                model = case.model().fit(X.iloc[train], y.iloc[train])
                low, high = model.predict(X.iloc[test], quantiles=ENDS).T
                covered += y.iloc[test].between(low, high).sum()
            yield name, len(y), labels.nunique(), f"{covered / len(y):.1%}"

    table(["Table", "Rows", "Groups", "90% intervals cover (85 to 95%)"], rows())


_MGCV_FOLDS = """
sum(sapply(unique(d$fold), function(k) {{
  train <- d[d$fold != k, ]; test <- d[d$fold == k, ]
  sizes <- sapply(train[-(1:2)], function(x) min(20, length(unique(x))))
  f <- reformulate(sprintf("s(%s, bs='cr', k=%d)", names(sizes), sizes), "y")
  m <- mgcv::gam(f, {family}, train, method="REML")
  p <- predict(m, test, se.fit=TRUE, type="response")
  sum(if (m$family$family == "binomial") dbinom(test$y, 1, p$fit, log=TRUE)
      else dnorm(test$y, p$fit, sqrt(p$se.fit^2 + m$sig2), log=TRUE))
}})) / nrow(d)
"""


def mgcv(_: Path | None) -> None:
    folds, cases = KFold(5, shuffle=True, random_state=0), tables.additive_models()

    def rows() -> Iterator[Any]:
        for name, case in cases.items():
            X, y, fold, ours = case.X, case.y, np.empty(len(case.y), dtype=int), 0.0
            for index, (train, test) in enumerate(folds.split(X)):
                model, fold[test] = case.model().fit(X.iloc[train], y.iloc[train]), index
                ours += log_density_scorer(model, X.iloc[test], y.iloc[test]) * len(test) / len(y)
            family = "binomial" if case.likelihood == "logistic" else "gaussian"
            frame = pd.DataFrame({"y": y, "fold": fold}).join(X)
            (theirs,) = in_r(_MGCV_FOLDS.format(family=family), frame)
            yield name, len(y), f"{ours:.3f}", f"{theirs:.3f}", f"{ours - theirs:+.3f}"

    table(["Table", "Rows", "Held-out log density", "mgcv", "Difference (-0.02 or more)"], rows())
    crash = cases["mcycle"]
    few, many = (
        np.sqrt(
            np.mean((cross_val_predict(crash.model(size), *crash[:2], cv=folds) - crash.y) ** 2)
        )
        for size in (20, 40)
    )
    header = ["mcycle's held-out RMSE, n_basis=20", "n_basis=40", "Difference (under 3%)"]
    table(header, [(few, many, f"{abs(many / few - 1):.2%}")])


def bands(_: Path | None) -> None:
    curves = {
        "wave": lambda x: np.sin(2 * np.pi * x),
        "bump": lambda x: 2 * np.exp(-60 * (x - 0.4) ** 2) - 0.5,
        "growth": lambda x: np.exp(3 * x - 2) - 1,
    }
    grid = np.linspace(0.01, 0.99, 99)

    def coverage(curve: Any, likelihood: str, n_rows: int, seed: int) -> float:
        rng = np.random.default_rng(seed)
        x, model = rng.random(n_rows), tables.estimator(likelihood, [Smooth(0)])
        if likelihood == "logistic":
            model.fit(x[:, None], rng.random(n_rows) < expit(curve(x)))
            ends, truth = (
                model.predict_proba(grid[:, None], quantiles=ENDS)[:, 1],
                expit(curve(grid)),
            )
        else:
            model.fit(x[:, None], rng.normal(curve(x), 0.5))
            ends, truth = model.predict(grid[:, None], quantiles=ENDS, epistemic=True), curve(grid)
        return float(np.mean((ends[:, 0] < truth) & (truth < ends[:, 1])))

    def rows() -> Iterator[Any]:
        for likelihood, n_rows, repeats in ("gaussian", 200, 200), ("logistic", 1000, 60):
            for name, curve in curves.items():
                shares = [coverage(curve, likelihood, n_rows, seed) for seed in range(repeats)]
                error = np.std(shares) / repeats**0.5
                yield name, likelihood, n_rows, repeats, f"{np.mean(shares):.1%}", f"{error:.1%}"

    table(["Curve", "Likelihood", "Rows", "Tables", "90% bands cover (87 to 95%)", "se"], rows())


def effects(_: Path | None) -> None:
    import statsmodels.api as sm

    votes, visits = sm.datasets.anes96.load_pandas().data, sm.datasets.randhie.load_pandas().data
    party = votes[["selfLR", "age", "educ"]], votes["vote"]
    cases = {
        "anes96, logistic": (BLRClassifier(), sm.Logit, *party),
        "anes96, probit": (BLRClassifier(likelihood="probit"), sm.Probit, *party),
        "randhie, Poisson": (
            BLRRegressor(likelihood="poisson"),
            sm.Poisson,
            visits[["lncoins", "lpi", "disea"]],
            visits["mdvis"],
        ),
    }

    def rows() -> Iterator[Any]:
        for name, (model, peer, X, y) in cases.items():
            with warnings.catch_warnings(action="ignore"):  # The visits are overdispersed.
                model.set_params(prior_precision=0).fit(X, y)
            theirs = peer(y, sm.add_constant(X)).fit(disp=0).get_margeff()
            for column, mean, se in zip(X, theirs.margeff, theirs.margeff_se, strict=True):
                ours = effect(model, X, column)
                gap = f"{abs(ours.mean() - mean) / se:.3f}"
                yield name, column, ours.mean(), mean, gap, ours.std() / se

    table(["Model", "Column", "effect", "statsmodels", "Difference in se", "sd / se"], rows())


def _checked_fits(rng: np.random.Generator) -> dict[str, tuple[Any, Any, Any]]:
    """Return a model, X and y for each case. The first three are wrong, and the rest are right."""
    n_rows = 300
    X, noise = rng.normal(size=(n_rows, 4)), rng.normal(size=n_rows)
    f, counts = X @ [0.5, -0.3, 0.2, 0.0], BLRRegressor(likelihood="poisson")
    similar, level = X + 2 * rng.normal(size=(n_rows, 1)), rng.integers(20, size=n_rows)
    overdispersed = rng.poisson(np.exp(1 + f) * rng.gamma(2, 0.5, n_rows))
    spoilt = f + noise * np.where(rng.random(n_rows) < 0.03, 8, 1)
    grouped = f + rng.normal(size=20)[level] + noise
    diagonal = BLRRegressor(covariance_type="diag")
    return {
        "Poisson on overdispersed counts": (counts, X, overdispersed),
        "Gaussian noise with outliers": (BLRRegressor(), X, spoilt),
        "A diagonal on correlated features": (diagonal, similar, f + noise),
        "Right: Gaussian": (BLRRegressor(), X, f + noise),
        "Right: Poisson": (counts, X, rng.poisson(np.exp(1 + f))),
        "Right: logistic": (BLRClassifier(), X, rng.random(n_rows) < expit(2 * f)),
        "Right: a Group": (BLRRegressor(terms=[Group(4)]), np.column_stack([X, level]), grouped),
        "Right: a Smooth": (BLRRegressor(terms=[Smooth(3)]), X, f + np.sin(2 * X[:, 3]) + noise),
    }


def diagnoses(_: Path | None) -> None:
    repeats, flagged = 40, dict[str, int]()
    for seed in range(repeats):
        for name, (model, X, y) in _checked_fits(np.random.default_rng(seed)).items():
            with warnings.catch_warnings(action="ignore"):
                flagged[name] = flagged.get(name, 0) + (not diagnose(model.fit(X, y), X, y).ok)
    table(["Fit of 300 rows", f"Flagged, of {repeats}"], flagged.items())


def _race(model: Any, X: Any, y: Any, peers: dict[str, tuple[float, float]]) -> None:
    """Print our time beside each peer's. `peers` has its seconds, and the target for the ratio."""
    (ours,) = seconds(partial(model.fit, X, y), repeats=3)
    table(
        ["Peer", "Its seconds", "Our seconds", "Ratio", "At most"],
        ((name, time, ours, ours / time, most) for name, (time, most) in peers.items()),
    )


def _r_seconds(package: str, call: str, frame: pd.DataFrame) -> float:
    """Time a call, without starting R, loading the package or reading the rows."""
    return float(in_r(f"library({package}); system.time({call})[['elapsed']]", frame)[0])


def insteval(_: Path | None) -> None:
    frame = tables.r_table("lme4", "InstEval")
    X = frame[["s", "d", "dept", "service"]].astype(dict.fromkeys(["s", "d", "dept"], "category"))
    theirs = _r_seconds("lme4", "lmer(y ~ service + (1 | s) + (1 | d) + (1 | dept), d)", frame)
    _race(BLRRegressor(terms=[Linear("service")]), X, frame["y"], {"lmer": (theirs, 0.5)})


def slopes(_: Path | None) -> None:
    case = tables.many_slopes()
    theirs = _r_seconds("lme4", "lmer(y ~ x + (x | group), d)", case.X.assign(y=case.y))
    _race(case.model(), case.X, case.y, {"lmer": (theirs, 0.5)})


def _bam_seconds(case: tables.Additive, options: str = "") -> float:
    formula = " + ".join(f"s({column}, bs='cr', k=20)" for column in case.X)
    return _r_seconds("mgcv", f"bam(y ~ {formula}, binomial, d{options})", case.X.assign(y=case.y))


def smooths(_: Path | None) -> None:
    case = tables.five_smooths()
    peers: dict[str, Any] = {"mgcv's bam": (_bam_seconds(case), 1.0)}
    peers["bam with discrete=TRUE"] = _bam_seconds(case, ", discrete=TRUE"), ""
    _race(case.model(), case.X, case.y, peers)


def pygam(_: Path | None) -> None:
    from pygam import LogisticGAM

    case = tables.five_smooths()
    # Its default grid has 11 values. Three keep the part short, and can only flatter the peer.
    grid = {"lam": np.logspace(-3, 3, 3), "progress": False}
    search = partial(LogisticGAM().gridsearch, case.X.to_numpy(), case.y, **grid)
    (theirs,) = seconds(search, repeats=1)
    _race(case.model(), case.X, case.y, {"pyGAM's search over 3 penalties": (theirs, 0.1)})


def sampling(_: Path | None) -> None:
    import jax
    from terms_nuts import sampler

    case = tables.sleepstudy()
    kernel = sampler(case, acceptance=0.8).sampler

    @jax.jit
    def chain(key: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            state = kernel.sample(state, (), {})
            return state, state.z

        return jax.lax.scan(step, kernel.init(key, 1000, None, (), {}), length=2000)[1]

    def four_chains() -> Any:
        return [jax.block_until_ready(chain(jax.random.key(seed))) for seed in range(4)]

    four_chains()  # This compiles them.
    (theirs,) = seconds(four_chains, repeats=3)
    _race(case.model(), case.X, case.y, {"NUTS, 4 chains of 1,000 + 1,000": (theirs, 0.1)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--cache", type=Path)
    options, sys.argv[1:] = parser.parse_known_args()
    accuracy = lme4, pairs, new_groups, mgcv, bands, effects, diagnoses
    speed = insteval, slopes, smooths, pygam, sampling
    parts = {part.__name__: part for part in (*accuracy, *speed)}
    run_parts(__doc__, {"nuts": partial(nuts, options.cache)} | parts)
