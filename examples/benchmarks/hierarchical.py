"""Default fits beside long NUTS runs (NumPyro) of the same hierarchical model, on small tables.

NUTS takes minutes. With --cache FILE, its summaries are read from that JSON file, and any that are
missing are computed and added. Delete the file after changing a table or the model. --only WORD
keeps the tables whose name or kind contains that word. --write-test-data rewrites the summaries
that the tests keep, and compares nothing.
"""

from __future__ import annotations

import argparse
import json
import sys
import timeit
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import logistic_cv, run_parts, seconds, table
from hierarchical_tables import Table, all_tables
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, BLRRegressor, priors, summary
from sklearn_blr.families.fitted import Draws

TEST_DATA = Path(__file__).parents[2] / "tests" / "data" / "nuts_hierarchical.json"
# The tests keep small tables of different kinds.
TEST_TABLES = (
    "nodal",
    "mtcars",
    "Cushings",
    "epilepsy",
    "trees",
    "stackloss",
    "attitude",
    "cars",
    "Duncan",
)
# The largest acceptable errors, for ordinary tables and for separable ones.
TARGETS = {
    "median": (0.06, 0.1),
    "width": (0.06, 0.12),
    "probability": (0.01, 0.01),
    "its interval": (0.05, 0.05),
    "hyperparameter": (0.2, 0.3),
}
LEGEND = """\
Each error is the largest in its table, and * marks one above its target. A weight's median is in
NUTS's sds, and the width of its 90% interval is relative. A hyperparameter's 5%, 50% and 95% points
are in sds of its log. NUTS's time includes compilation.
"""


def reference(case: Table, cache: Path | None) -> dict[str, Any]:
    """Return NUTS's summaries of a table, from the cache if it has them."""
    known = json.loads(cache.read_text(encoding="utf-8")) if cache and cache.exists() else {}
    if case.title not in known:
        from hierarchical_nuts import nuts_summaries  # Importing JAX takes seconds.

        known[case.title] = nuts_summaries(case)
        if cache:
            cache.write_text(json.dumps(known) + "\n", encoding="utf-8")
    return known[case.title]


def default_model(case: Table) -> Any:
    estimator = BLRClassifier if case.is_for_classes else BLRRegressor
    model = estimator(likelihood=case.likelihood)
    return model.set_params(prior=priors.Gaussian(groups=case.groups)) if case.groups else model


def weight_errors(model: Any, nuts: dict[str, Any]) -> dict[str, float]:
    ours = summary(model, coverage=0.9)
    median = ours["median"] if "median" in ours else summary(model, coverage=1e-6)["low"]
    ratio = (ours["high"] - ours["low"]) / np.subtract(nuts["high"], nuts["low"])
    return {
        "median": np.abs((median - nuts["median"]) / nuts["std"]).max(),
        "width": np.abs(ratio - 1).max(),
    }


def probability_errors(model: Any, X: Any, nuts: dict[str, Any]) -> dict[str, float]:
    kept = slice(-len(nuts["mean"][0]), None)  # Of two classes, NUTS's summaries keep the second.
    ends = model.predict_proba(X, quantiles=[0.05, 0.95])[:, kept]
    return {
        "probability": np.abs(model.predict_proba(X)[:, kept] - nuts["mean"]).max(),
        "its interval": np.abs(ends - np.dstack([nuts["low"], nuts["high"]])).max(),
    }


def hyperparameter_errors(model: Any, nuts: dict[str, Any]) -> dict[str, float]:
    """Return the largest error of each hyperparameter's three quantiles, by name."""
    ours = summary(model, coverage=0.9, of="hyperparameters")
    errors = {}
    for name, points in nuts.items():
        row = list(ours["feature"]).index(name)
        ratios = [ours[level][row] / points[level] for level in ("low", "median", "high")]
        errors[name] = np.abs(np.log(ratios)).max() / points["log_std"]
    return errors


def error_cells(case: Table, model: Any, nuts: dict[str, Any]) -> Iterator[str]:
    """Yield a cell for each of the `TARGETS`, and then the name of the worst hyperparameter."""
    errors = weight_errors(model, nuts["weights"])
    if case.is_for_classes:
        errors |= probability_errors(model, case.X, nuts["probabilities"])
    by_name = hyperparameter_errors(model, nuts["hyperparameters"])
    worst = list(by_name)[np.argmax(list(by_name.values()))]
    errors["hyperparameter"] = by_name[worst]
    for name, targets in TARGETS.items():
        if name in errors:
            yield f"{errors[name]:.3f}" + (
                "" if errors[name] <= targets[case.is_separable] else "*"
            )
        else:
            yield ""
    yield worst


def accuracy(cases: list[Table], cache: Path | None, _: Path | None) -> None:
    def rows() -> Iterator[Any]:
        for case in cases:
            nuts, model = reference(case, cache), default_model(case)
            (ours,) = seconds(partial(model.fit, case.X, case.y), repeats=3, pause=0)
            chain = nuts["seconds"], nuts["divergences"], nuts["least_ess"]
            yield case.title, len(case.y), *error_cells(case, model, nuts), ours, *chain

    print(LEGEND)
    runs = ["ours, s", "NUTS, s", "divergences", "least ESS"]
    table(["table", "rows", *TARGETS, "which", *runs], rows())


def speed(cases: list[Table], _: Path | None) -> None:
    """Time the logistic tables beside scikit-learn, which gets standardised columns."""

    def rows() -> Iterator[Any]:
        for case in cases:
            if case.likelihood != "logistic" or case.groups:
                continue
            X, y = scale(case.X), np.asarray(case.y)
            models = BLRClassifier(), logistic_cv(), LogisticRegression().fit(X, y)
            with warnings.catch_warnings(action="ignore"):  # The peer warns on separable classes.
                ours, peer = seconds(*(partial(each.fit, X, y) for each in models[:2]), repeats=3)
            calls = (partial(each.predict_proba, X[:1]) for each in models[::2])
            row, its_row = seconds(*(partial(timeit.timeit, call, number=200) for call in calls))
            result = models[0]._result
            posterior = (
                "draws" if isinstance(result.components[0].q, Draws) else len(result.components)
            )
            yield case.title, posterior, ours, peer, ours / peer, row / its_row

    fits = ["fit, s", "LogisticRegressionCV", "ratio"]
    table(
        ["table", "Gaussians", *fits, "one row's predict_proba over LogisticRegression's"], rows()
    )


def write_test_data(cache: Path | None) -> None:
    """Write some of the tables with NUTS's summaries, so that the tests need no other package."""
    entries = {
        case.name: {
            "kind": case.kind,
            "source": case.source,
            "estimator": type(default_model(case)).__name__,
            "likelihood": case.likelihood,
            "groups": case.groups,
            "separable": case.is_separable,
            "columns": list(case.X.columns),
            "X": case.X.to_numpy().tolist(),
            "y": case.y.tolist(),
            "nuts": reference(case, cache),
        }
        for case in all_tables()
        if case.name in TEST_TABLES
    }
    TEST_DATA.write_text(json.dumps(entries) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--write-test-data", action="store_true")
    # The remaining arguments are those that every benchmark takes, which `run_parts` reads.
    arguments, sys.argv[1:] = parser.parse_known_args()
    if arguments.write_test_data:
        write_test_data(arguments.cache)
        return
    tables = all_tables()
    cases = [case for case in tables if arguments.only.lower() in case.title.lower()]
    if not cases:
        sys.exit(f"--only matches no table. They are: {'; '.join(case.title for case in tables)}.")
    run_parts(
        __doc__,
        {"accuracy": partial(accuracy, cases, arguments.cache), "speed": partial(speed, cases)},
    )


if __name__ == "__main__":
    main()
