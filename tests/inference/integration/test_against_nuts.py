"""Default fits beside long NUTS runs of the same hierarchical model, on small real tables.

`examples/benchmarks/hierarchical.py --write-test-data` wrote the tables and NUTS's summaries.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import sklearn_blr
from sklearn_blr import priors, summary

TABLES = json.loads((Path(__file__).parents[2] / "data" / "nuts_hierarchical.json").read_text())
CLASSIFIERS = [name for name, table in TABLES.items() if "probabilities" in table["nuts"]]
# Cushing's three classes in 21 rows are nearly separable.
SEPARABLE = {name for name, table in TABLES.items() if table["separable"]} | {"Cushings"}


@cache
def fitted(name):
    table = TABLES[name]
    prior = priors.Gaussian(groups=table["groups"])
    model = getattr(sklearn_blr, table["estimator"])(likelihood=table["likelihood"], prior=prior)
    return model.fit(table["X"], table["y"])


@pytest.mark.parametrize("name", TABLES)
def test_the_weights(name):
    nuts, ours = TABLES[name]["nuts"]["weights"], summary(fitted(name), coverage=0.9)
    median = summary(fitted(name), coverage=1e-6)["low"]
    ratios = (ours["high"] - ours["low"]) / np.subtract(nuts["high"], nuts["low"])
    assert np.abs((median - nuts["median"]) / nuts["std"]).max() < (
        0.1 if name in SEPARABLE else 0.06
    )
    assert np.abs(ratios - 1).max() < (0.12 if name in SEPARABLE else 0.06)
    assert np.abs((ours["mean"] - nuts["mean"]) / nuts["std"]).max() < 0.06


@pytest.mark.parametrize("name", TABLES)
def test_the_hyperparameters(name):
    nuts = TABLES[name]["nuts"]["hyperparameters"]
    ours = summary(fitted(name), coverage=0.9, of="hyperparameters")
    assert sorted(ours["feature"]) == sorted(nuts)
    for row, feature in enumerate(ours["feature"]):
        ratios = [ours[key][row] / nuts[feature][key] for key in ("low", "median", "high")]
        error = np.abs(np.log(ratios)).max() / nuts[feature]["log_std"]
        assert error < (0.3 if name in SEPARABLE else 0.2), feature


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_probabilities(name):
    nuts, X = TABLES[name]["nuts"]["probabilities"], TABLES[name]["X"]
    kept = slice(-len(nuts["mean"][0]), None)  # Of two classes, only the second was stored.
    ends = fitted(name).predict_proba(X, quantiles=[0.05, 0.95])[:, kept]
    assert np.abs(fitted(name).predict_proba(X)[:, kept] - nuts["mean"]).max() < 0.01
    assert np.abs(ends - np.dstack([nuts["low"], nuts["high"]])).max() < 0.05
