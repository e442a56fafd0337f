"""Streams, devices, Dask, networks, terms and files must agree with a plain fit of each outcome."""

from functools import cache

import array_api_strict
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_blr import leave_one_out, load, save, summary
from sklearn_blr.backend import to_host
from sklearn_blr.terms import Group
from tests.likelihoods.outcomes import OUTCOMES, assert_same_posterior

N_ROWS = 1600
NAMES = ["binomial", "beta", "tweedie", "ordinal", "zero_poisson", "censored_weibull"]
each_outcome = pytest.mark.parametrize("name", NAMES)


@cache
def fitted(name):
    X, y = OUTCOMES[name].table(N_ROWS)
    return X, y, OUTCOMES[name].estimator().fit(X, y)


def log_densities(model, X, y):
    return to_host(model.predict_dist(X[:200, :]).logpdf(y[:200, ...]))


@pytest.mark.parametrize("name", [*NAMES, "zero_negative_binomial", "weighted"])
def test_a_stream_that_is_sorted_by_y(name):
    (X, y, model), stream = fitted(name), OUTCOMES[name].estimator()
    classes = {"classes": range(4)} if name == "ordinal" else {}
    for rows in np.split(np.argsort(y if y.ndim == 1 else y[:, 0], kind="stable"), [1200]):
        stream.partial_fit(X[rows], y[rows], **classes)
    assert np.abs((stream.coef_ - model.coef_) / model.coef_std_).max() < 0.5
    assert_allclose(stream.coef_std_, model.coef_std_, rtol=0.06)


@each_outcome
def test_another_device(name):
    X, y, model = fitted(name)
    moved = [array_api_strict.asarray(a, device=array_api_strict.Device("device1")) for a in (X, y)]
    other = OUTCOMES[name].estimator().fit(*moved)
    assert_same_posterior(other, model, 0.01)
    assert_allclose(log_densities(other, *moved), log_densities(model, X, y), atol=1e-3)


@each_outcome
def test_dask(name):
    X, y, model = fitted(name)
    with dask.config.set(scheduler="synchronous"):
        other = OUTCOMES[name].estimator().fit(*(da.from_array(a, chunks=800) for a in (X, y)))
    assert_same_posterior(other, model, 0.05)


@each_outcome
def test_a_network_predicts_as_well_as_the_true_linear_model(name):
    X, y, model = fitted(name)
    network = OUTCOMES[name].estimator(hidden_layer_sizes=2, random_state=0).fit(X[:400], y[:400])
    ours, linear = (log_densities(each, X[400:], y[400:]).mean() for each in (network, model))
    assert abs(ours - linear) < 0.05


@each_outcome
def test_a_group_recovers_the_slope_that_its_levels_replace(name):
    X, y = OUTCOMES[name].table(3100)  # That is too many rows for Markov chains.
    frame = pd.DataFrame(X).add_prefix("x").assign(x0=np.round(2 * X[:, 0]).astype(int))
    model = OUTCOMES[name].estimator(terms=[Group("x0")]).fit(frame, y)
    means = pd.DataFrame(summary(model)).groupby("feature")["mean"].first()
    assert abs(means["x0[2]"] - means["x0[-2]"] - 1.2) < 0.35


@each_outcome
def test_a_saved_model_predicts_the_same(tmp_path, name):
    X, y, model = fitted(name)
    save(model, tmp_path / "model.npz")
    assert_allclose(log_densities(load(tmp_path / "model.npz"), X, y), log_densities(model, X, y))


@each_outcome
def test_leaving_out_the_most_influential_row_agrees_with_a_refit(name):
    X, y, model = fitted(name)
    scores = leave_one_out(model, X, y)
    row = scores["influence"].argmax()
    refit = OUTCOMES[name].estimator().fit(np.delete(X, row, axis=0), np.delete(y, row, axis=0))
    exact, within = (log_densities(each, X[[row]], y[[row]])[0] for each in (refit, model))
    assert abs(scores["log_density"][row] - exact) < 0.5 * (within - exact)
