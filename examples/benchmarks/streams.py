"""Streams beside `fit` in every order of the rows, after a change, and one row at a time."""

from __future__ import annotations

import pickle
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import NO_DATA, binary_tables, preprocessing, read_table, run_parts, table, tall_table
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from statsmodels.datasets import randhie

from sklearn_blr import BLRClassifier, BLRGaussianMixture, BLRKalmanRegressor, BLRRegressor

ORDERS = ("label", "feature", "random")
N_ROWS = 6000  # Larger tables are cut to so many, of which a quarter is held out.


def streamed(model: Any, X: Any, y: Any, size: int, saved_at: int | None = None) -> Any:
    """Return a clone of the model after all rows. It is pickled and loaded at row `saved_at`."""
    model = clone(model)
    keywords = {"classes": np.unique(y)} if is_classifier(model) else {}
    for start in range(0, len(y), size):
        if saved_at is not None and start <= saved_at < start + size:
            model = pickle.loads(pickle.dumps(model))
        model.partial_fit(X[start : start + size], y[start : start + size], **keywords)
    return model


def in_order(X: Any, y: Any, order: str) -> tuple[Any, Any]:
    """Sort shuffled rows by y, or by the column that is most correlated with it, or not at all."""
    values = np.unique(y, return_inverse=True)[1]
    strengths = np.abs((values - values.mean()) @ X) / (X.std(axis=0) + 1e-300)
    key = {"label": values, "feature": X[:, strengths.argmax()], "random": np.arange(len(y))}[order]
    rows = np.argsort(key, kind="stable")
    return X[rows], y[rows]


def split(X: Any, y: Any) -> list[Any]:
    rows = np.random.default_rng(0).permutation(len(y))[:N_ROWS]
    return train_test_split(np.asarray(X, float)[rows], np.asarray(y)[rows], shuffle=False)


def held_out_loss(model: Any, X: Any, y: Any) -> float:
    if is_classifier(model):
        return log_loss(y, model.predict_proba(X), labels=model.classes_)
    return -model.predict_dist(X).logpdf(y).mean()


def distance(model: Any, reference: Any) -> float:
    """Return the median distance of the weights from the reference's, in its sds."""
    return np.median(np.abs(model.coef_ - reference.coef_) / reference.coef_std_)


def linear_cases(data: Path) -> Iterator[tuple[str, Any, Any, Any]]:
    real = binary_tables() | {"adult": read_table(data / "classification" / "adult.csv.gz")}
    for name in ("hmda", "credit", "churn", "caravan", "adult"):
        yield name, BLRClassifier(), preprocessing().fit_transform(real[name][0]), real[name][1]
    yield (
        "wells",
        BLRClassifier("probit"),
        preprocessing().fit_transform(real["wells"][0]),
        real["wells"][1],
    )
    yield "digits", BLRClassifier(), *load_digits(return_X_y=True)
    visits = randhie.load_pandas()
    X, y = visits.exog.to_numpy(), visits.endog.to_numpy()
    yield "visits", BLRRegressor("poisson"), X, y
    yield "visits", BLRRegressor("negative_binomial"), X, y
    yield "visits, if any", BLRRegressor("gamma"), X[y > 0], y[y > 0]
    for name in ("power", "protein"):
        for likelihood in ("student_t", "heteroscedastic"):
            yield name, BLRRegressor(likelihood), *read_table(data / "uci" / f"{name}.csv.gz")


def linear(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        for name, model, X, y in linear_cases(data):
            X, X_test, y, y_test = split(X, y)
            loss, cells = held_out_loss(model.fit(X, y), X_test, y_test), []
            for order in ORDERS:
                streams = [streamed(model, *in_order(X, y, order), size) for size in (1, 100)]
                gaps = [held_out_loss(each, X_test, y_test) - loss for each in streams]
                cells.append(
                    f"{max(gaps):+.4f}; {max(distance(each, model) for each in streams):.2f}"
                )
            saved = distance(streamed(model, X, y, 100, len(y) // 2), streams[-1])
            yield (
                f"{name}, {model.likelihood}",
                "{:,} x {}".format(*X.shape),
                loss,
                *cells,
                f"{saved:.2f}",
            )

    print("A pair is what a stream adds to `fit`'s held-out loss, and its weights' median distance")
    print(
        "from `fit`'s in sds. Each is the worse of chunks of 1 and of 100. The last column is that"
    )
    print("distance between a stream that was saved midway and one that was not.\n")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y is overdispersed")
        table(
            ["table", "shape", "`fit`'s loss", "by y", "by a feature", "at random", "saved"], rows()
        )


def networks(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        tables = {name: read_table(data / "uci" / f"{name}.csv.gz") for name in ("power", "kin8nm")}
        tables["letter"] = read_table(data / "classification" / "letter.csv.gz")
        for name, (X, y) in tables.items():
            X, X_test, y, y_test = split(X, y)
            kind, size = (BLRClassifier, 100) if name == "letter" else (BLRRegressor, 20)
            model = kind(hidden_layer_sizes=size, random_state=0)
            streams = (streamed(model, *in_order(X, y, order), 100) for order in ORDERS)
            yield name, size, *(each.score(X_test, y_test) for each in (model.fit(X, y), *streams))

    table(["R², or accuracy", "units", "`fit`", "by y", "by a feature", "at random"], rows())


def mixture(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        for name in ("power", "protein"):
            X, X_test, _, _ = split(*read_table(data / "uci" / f"{name}.csv.gz"))
            X, X_test = (
                (X - X.mean(axis=0)) / X.std(axis=0),
                (X_test - X.mean(axis=0)) / X.std(axis=0),
            )
            model = BLRGaussianMixture(5, random_state=0).fit(X)
            keys = model.predict(X), X[:, 0], np.arange(len(X))
            streams = (streamed(model, X[np.argsort(k, kind="stable")], k, 100) for k in keys)
            yield name, *(each.score(X_test) for each in (model, *streams))

    table(["log density, 5 components", "`fit`", "by cluster", "by a feature", "at random"], rows())


def large(_: Path | None) -> None:
    def cases() -> Iterator[Any]:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((7000, 2100))
        yield "dense", BLRRegressor(), X, rng.normal(X @ rng.standard_normal(2100) / 10, 0.3)
        words = rng.zipf(1.2, (45_000, 30)) % 10_000
        X = sparse.csr_array((np.ones(words.size), words.ravel(), np.arange(0, words.size + 1, 30)))
        X.sum_duplicates()
        X = X.log1p()
        yield "words", BLRClassifier(), X, rng.logistic(X @ rng.standard_normal(10_000)) > 0

    def rows() -> Iterator[Any]:
        for name, model, X, y in cases():
            X, X_test, y, y_test = train_test_split(X, y, test_size=2000, shuffle=False)
            by_label = np.argsort(y, kind="stable")
            streams = streamed(model, X[by_label], y[by_label], 500), streamed(model, X, y, 500)
            losses = [held_out_loss(each, X_test, y_test) for each in (model.fit(X, y), *streams)]
            ratio = np.median(streams[1].coef_std_ / model.coef_std_)
            yield (
                f"{name}, {len(y):,} x {X.shape[1]:,}",
                streams[1].covariance_type_,
                *losses,
                ratio,
            )

    table(["held-out loss", "structure", "`fit`", "by y", "at random", "sds over `fit`'s"], rows())


def kalman(_: Path | None) -> None:
    changes = {
        "the slope flips": lambda t: (np.where(t < 0, 1.0, -1.0), 0 * t + 1),
        "the level shifts": lambda t: (0 * t + 1, np.where(t < 0, 1.0, 2.0)),
        "the slope starts to drift": lambda t: (1 - 0.003 * np.maximum(t, 0), 0 * t + 1),
        "nothing": lambda t: (0 * t + 1, 0 * t + 1),
    }
    draws = {
        "gaussian": lambda rng, f: rng.normal(f, 0.5),
        "student_t": lambda rng, f: f + 0.3 * rng.standard_t(3, f.size),
        "poisson": lambda rng, f: rng.poisson(np.exp(f)),
    }

    def coverage(likelihood: str, slope: Any, level: Any) -> str:
        hits = []
        for seed in range(15):
            rng = np.random.default_rng(seed)
            X = rng.standard_normal((slope.size, 1))
            y = draws[likelihood](rng, level + slope * X[:, 0])
            model = streamed(BLRKalmanRegressor(likelihood), X, y, 50)
            hits.append(abs(model.coef_[0] - slope[-1]) < 1.96 * model.coef_std_[0])
            hits.append(abs(model.intercept_ - level[-1]) < 1.96 * model.intercept_std_)
        return f"{np.mean(hits):.0%}"

    print("How often the 95% intervals of the slope and the level hold the truth, 200 rows after a")
    print("change that follows 500 calm ones. There are 15 runs, in chunks of 50.\n")
    time_steps = np.arange(-500.0, 200)
    rows = (
        (name, *(coverage(each, *path(time_steps)) for each in draws))
        for name, path in changes.items()
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y is overdispersed")
        table(["change", *draws], rows)


def one_row(_: Path | None) -> None:
    def microseconds(model: Any, X: Any, y: Any) -> Any:
        keywords, times = {"classes": [0, 1]} if is_classifier(model) else {}, []
        for row in range(len(y)):
            start = time.perf_counter()
            model.partial_fit(X[row : row + 1], y[row : row + 1], **keywords).predict(X[:1])
            times.append(1e6 * (time.perf_counter() - start))
        return np.array(times)

    def rows() -> Iterator[Any]:
        for n_rows, n_features in ((3000, 50), (200, 500)):
            X, labels, real = tall_table(n_rows, n_features, 0.5)
            for name, y, *models in (
                ("logistic", labels, BLRClassifier(), SGDClassifier("log_loss")),
                ("Gaussian", real, BLRRegressor(), SGDRegressor()),
            ):
                ours, peer = (microseconds(model, X, y) for model in models)
                for first, last in ((0, 200), (200, 3000))[: 1 + (n_rows > 200)]:
                    means = ours[first:last].mean(), peer[first:last].mean()
                    yield (
                        name,
                        n_features,
                        f"{first + 1} to {last:,}",
                        *map(round, means),
                        means[0] / means[1],
                    )

    header = ["`partial_fit`, then `predict`", "features", "rows", "ours, µs", "SGD", "ratio"]
    table(header, rows())


if __name__ == "__main__":
    parts = (linear, networks, mixture, large, kalman, one_row)
    run_parts(__doc__, {part.__name__: part for part in parts})
