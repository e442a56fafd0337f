"""Record the results of many fits, to show that a change of the code has changed none of them.

    python -m tests.reference record before.pickle     # before the change
    python -m tests.reference compare before.pickle    # after it

A further argument keeps only the cases whose name contains it. The numbers depend on the machine's
BLAS, so record and compare on one machine. This is a tool for refactoring, and no test.
"""

import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier

from sklearn_blr import (
    BLRClassifier,
    BLRKalmanRegressor,
    BLRMixtureOptimizer,
    BLRRegressor,
    leave_one_out,
    priors,
    summary,
)
from tests.estimators.test_combinations import CELLS
from tests.latent import models as latent
from tests.tables import LIKELIHOODS, TASKS, Pinball, estimator_for, make_table, streamed

TOLERANCE = 1e-7  # relative to the largest value of a result
ATTRIBUTES = "coef_ coef_std_ intercept_ intercept_std_ elbo_ n_iter_ n_rejected_steps_ converged_"


def answers(model, X, y):
    """Everything that the public interface says about a fitted model, or the error it raises."""
    rows = X[:5]
    calls = {name: partial(getattr, model, name) for name in ATTRIBUTES.split()}
    calls |= {
        "loss_curve_": lambda: model.loss_curve_,
        "prior_precision_": lambda: np.hstack(list(np.atleast_1d(values(model.prior_precision_)))),
        "likelihood_": lambda: [v or 0 for v in model.likelihood_.get_params().values()],
        "predict": lambda: model.predict(rows),
        "logpdf": lambda: model.predict_dist(rows).logpdf(y[:5]),
        "interval": lambda: model.predict_dist(rows).interval(0.9),
        "std": lambda: model.predict_dist(rows).std(),
        "posterior std": lambda: model.posterior_.std,
        "posterior covariance": lambda: model.posterior_.covariance()[-9:, -9:],
        "posterior draws": lambda: model.posterior_.sample(3, 0),
        "summary": lambda: summary(model)["low"],
        "left out": lambda: list(leave_one_out(model, X, y).values()),
        "coefs_": lambda: np.concatenate(model.coefs_ + model.intercepts_, axis=None),
        "unpickled": lambda: pickle.loads(pickle.dumps(model)).predict(rows),
    }
    if is_classifier(model):
        calls["decision"] = lambda: model.decision_function(rows)
        calls["draws"] = lambda: model.sample_proba(rows, 3, 0)
    else:
        calls["epistemic"] = lambda: model.predict(rows, True, epistemic=True)
        calls["draws"] = lambda: model.sample_y(rows, 3, 0)
    return {name: outcome(call) for name, call in calls.items()}


def values(precision):
    return np.hstack(list(precision.values()) or [0]) if isinstance(precision, dict) else precision


def outcome(call):
    try:
        return np.asarray(call(), dtype=float)
    except (AttributeError, TypeError, ValueError) as error:
        return type(error).__name__


def fitted(model, X, y, convert=np.asarray, **keywords):
    return answers(clone(model).fit(convert(X), y, **keywords), X, y)


def stream(model, X, y, size, first=0):
    model = clone(model).fit(X[:first], y[:first]) if first else clone(model)
    return answers(streamed(model, X[first:], y[first:], size), X, y)


def warm(model, X, y, **later):
    model = clone(model).fit(2 * X[:70] + 1, y[:70]).set_params(warm_start=True, **later)
    return answers(model.fit(X, y), X, y)


def kalman(likelihood, X, y):
    model = BLRKalmanRegressor(likelihood).fit(X[:-9], y[:-9]).partial_fit(X[-9:], y[-9:])
    names = ("coef_path_", "coef_path_std_", "process_noise_", "elbo_", "n_iter_")
    found = {name: outcome(partial(getattr, model, name)) for name in names}
    return found | {"interval": outcome(lambda: model.predict_dist(X[:5]).interval(0.9))}


def search(method):
    def himmelblau(x):
        return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2

    optimizer, bounds = BLRMixtureOptimizer(random_state=0), [(-6, 6)] * 2
    if method == "minimize":
        result = optimizer.minimize(himmelblau, bounds=bounds)
        return {"minima": result.xl, "calls": np.array(result.nfev)}
    mixture = optimizer.approximate(lambda x: -himmelblau(x), bounds=bounds)
    return {"means": mixture.means, "weights": mixture.weights}


def grid_cases():
    """The supported combinations. Solvers that take all rows at once run until they converge."""
    for cell in CELLS:
        if cell.is_supported():
            cell = cell._replace(input="numpy" if cell.input == "dask" else cell.input)
            is_exact = cell.solver in ("auto", "von", "newton") and cell.model == "linear"
            max_iter = "auto" if is_exact else 30 if cell.solver == "auto" else 4
            model, (X, y) = cell.estimator().set_params(max_iter=max_iter), cell.table()
            yield f"grid {tuple(cell)}", partial(fitted, model, X, y, lambda X: X)


def option_cases():
    on_dask = partial(da.from_array, chunks=(70, -1))
    for task in (*TASKS, *LIKELIHOODS):
        (X, y), make = make_table(task), partial(estimator_for, task, random_state=0)
        long, wide = make_table(task, 330, 2), make_table(task, 30, 260)
        for name, parameters in {
            "diag": {"covariance_type": "diag"},
            "block": {"covariance_type": "block"},
            "raw": {"standardize": False, "fit_intercept": False, "prior_precision": 2.0},
            "rate": {"learning_rate": 0.7, "temperature": 2.0},
            "batches": {"batch_size": 40, "max_iter": 4},
        }.items():
            yield f"{name} {task}", partial(fitted, make(**parameters), X, y)
        yield f"weights {task}", partial(fitted, make(), X, y, sample_weight=1 + np.arange(120) % 3)
        yield f"warm {task}", partial(warm, make(), X, y)
        yield f"stream {task}", partial(stream, make(half_life=300), *long, 23)
        yield f"stream diag {task}", partial(stream, make(covariance_type="diag"), *long, 30, 240)
        yield f"mixture {task}", partial(fitted, BLRMixtureOptimizer(make(), n_components=2), X, y)
        if task not in ("softmax", "heteroscedastic"):
            yield f"wide {task}", partial(fitted, make(), *wide)
        if task in ("regression", "binary", "student_t"):
            yield f"dask {task}", partial(fitted, make(), X, y, on_dask)
            yield f"tall {task}", partial(fitted, make(), *make_table(task, 60_000, 45))
            yield f"sparse wide {task}", partial(fitted, make(), *wide, sparse.csr_array)
            yield f"wide ard {task}", partial(fitted, make(prior="ard", max_iter=8), *wide)
            yield f"wide stream {task}", partial(stream, make(), *wide, 3, 24)
            yield (
                f"diag ard {task}",
                partial(fitted, make(prior="ard", covariance_type="diag"), X, y),
            )
        if task in ("regression", "binary", "softmax", "student_t", "heteroscedastic"):
            for solver in ("gauss_newton", "ivon"):
                network = make(hidden_layer_sizes=2, solver=solver, max_iter=25)
                yield f"network {solver} {task}", partial(fitted, network, X, y)
                yield f"network warm {solver} {task}", partial(warm, network, X, y)
                yield f"network stream {solver} {task}", partial(stream, network, X, y, 9, 100)
            yield f"warm diag {task}", partial(warm, make(), X, y, covariance_type="diag")
            yield f"online stream {task}", partial(stream, make(solver="ons"), X, y, 7)
        if task in ("binary", "softmax", "hinge"):
            weighted = make(class_weight={1: 4.0}, half_life=300)
            yield f"class weights {task}", partial(fitted, weighted, X, y)
            yield f"class weights stream {task}", partial(stream, weighted, *long, 23)
        if task in ("regression", "poisson", "student_t", "negative_binomial"):
            name = "gaussian" if task == "regression" else task
            yield f"kalman {task}", partial(kalman, name, X[:60, :1], y[:60])


def other_cases():
    X, y = make_table("regression")
    networks = BLRMixtureOptimizer(BLRRegressor(hidden_layer_sizes=1, max_iter=30), random_state=0)
    lines = BLRMixtureOptimizer(BLRRegressor("student_t"))
    grouped = BLRRegressor(prior=priors.Gaussian(["a", "a", None, "b"]))
    yield "networks", partial(fitted, clone(networks).set_params(n_components=2), X, y)
    networks.set_params(n_components=3, learn_weights=True)
    yield "weighted networks", partial(fitted, networks, X, y)
    yield "two lines", partial(fitted, lines, X[:, :1], 9 * X[:, 0] * np.sign(X[:, 1]) + y / 9)
    yield "groups stream", partial(stream, grouped, *make_table("regression", 330), 50)
    yield "constant", partial(fitted, BLRRegressor(), X[:3], np.full(3, 7.0))
    yield "own loss stream", partial(stream, BLRRegressor(Pinball()), X, y, 9, 90)
    yield (
        "second optimum",
        partial(fitted, BLRRegressor(), X[:, :1] + X[:, 1:3] / 300, X[:, 1] - X[:, 2]),
    )
    counts = make_table("poisson")
    yield (
        "exposure",
        partial(fitted, BLRRegressor("poisson", exposure_col=0), abs(counts[0]) + 1, counts[1]),
    )
    yield (
        "wide mixture",
        partial(
            fitted,
            BLRMixtureOptimizer(BLRClassifier(), n_components=2),
            *make_table("binary", 30, 260),
        ),
    )
    for name in latent.MODELS:
        yield f"latent {name}", lambda name=name: {"answers": latent.answers(latent.fitted(name))}
    for method in ("minimize", "approximate"):
        yield f"search {method}", partial(search, method)


def run(case):
    with warnings.catch_warnings(record=True) as caught, dask.config.set(scheduler="synchronous"):
        warnings.simplefilter("always")
        try:
            results = case()
        except ValueError as error:
            results = {"refused": type(error).__name__}
    return results | {"warnings": " ".join(sorted({each.category.__name__ for each in caught}))}


def difference(new, old):
    if isinstance(new, str) or isinstance(old, str):
        return 0.0 if isinstance(new, str) and isinstance(old, str) and new == old else np.inf
    if new.shape != old.shape:
        return np.inf
    differs = ~((new == old) | (np.isnan(new) & np.isnan(old)))
    size = np.abs(old[np.isfinite(old)]).max(initial=1e-300)
    return np.nan_to_num(np.abs(new[differs] - old[differs]) / size, nan=np.inf).max(initial=0.0)


def main(action, path, only=""):
    cases = {
        name: case
        for source in (grid_cases, option_cases, other_cases)
        for name, case in source()
        if only in name
    }
    if action == "record":
        Path(path).write_bytes(pickle.dumps({name: run(case) for name, case in cases.items()}))
        return 0
    recorded, n_changed = pickle.loads(Path(path).read_bytes()), 0
    for name, case in cases.items():
        new, old = run(case), recorded[name]
        gaps = {key: difference(new.get(key, "absent"), old[key]) for key in old}
        if changed := [f"{key} {gap:.1g}" for key, gap in gaps.items() if gap > TOLERANCE]:
            n_changed += 1
            print(name, "|", ", ".join(changed))
    print(f"{n_changed} of {len(cases)} cases changed.")
    return int(n_changed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
