"""Large fits at their real limits, and with everything that a fitted model offers."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out, load, priors, save, summary
from tests.estimators.dask.pieces import cut
from tests.inference.large.tables import CASES, factor_table, fitted_with, force
from tests.tables import mean_and_std, posterior_gap


@pytest.fixture(params=CASES)
def fitted(request, monkeypatch):
    return fitted_with(monkeypatch, request.param)


def test_a_treatment_of_many_units():
    """Its sd is that of a difference between two means of 1,050 units."""
    rng = np.random.default_rng(0)
    units = np.repeat(np.arange(2100), 3)
    X = sparse.hstack([units[:, None] % 2.0, sparse.eye_array(2100, format="csr")[units]], "csr")
    y = units % 2 + rng.standard_normal(2100)[units] + rng.standard_normal(6300)
    model = BLRRegressor(prior=priors.Gaussian([None] + ["unit"] * 2100)).fit(X, y)
    assert model.covariance_type_ == "schur"
    means = y.reshape(2100, 3).mean(axis=1).reshape(-1, 2)
    assert model.coef_[0] == pytest.approx(np.diff(means.mean(axis=0))[0], abs=1e-3)
    assert model.coef_std_[0] == pytest.approx(
        np.sqrt(means.var(axis=0, ddof=1).sum() / 1050), 0.01
    )
    std = model.coef_std_[0]
    assert_allclose(model.partial_fit(X[:1], y[:1]).coef_std_[0], std, rtol=0.02)


def test_sparse_words_cover_without_a_square_matrix():
    rng = np.random.default_rng(0)
    n_rows, n_words = 4000, 6000
    topics = rng.integers(20, size=n_rows).repeat(20)
    words = (rng.zipf(1.3, topics.size) + topics * 300 * (rng.random(topics.size) < 0.5)) % n_words
    X = sparse.csr_array(
        (np.ones(words.size), (np.arange(n_rows).repeat(20), words.astype(int))), (n_rows, n_words)
    )
    weights = 0.3 * rng.standard_normal(n_words)
    y = X @ weights + rng.standard_normal(n_rows)
    tracemalloc.start()
    model = BLRRegressor(standardize=False).fit(X[:3000], y[:3000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.covariance_type_ == "implicit" and peak < 8 * n_words**2 / 2
    assert model.prior_precision_**-0.5 == pytest.approx(0.3, rel=0.1)
    table, is_common = summary(model, 0.9), (X != 0).sum(axis=0) > 5
    covers = (table["low"][:-1] < weights) & (weights < table["high"][:-1])
    assert 0.87 < covers[is_common].mean() < 0.93
    low, high = model.predict_dist(X[3000:]).interval(0.9)
    assert 0.87 < np.mean((low < y[3000:]) & (y[3000:] < high)) < 0.93


def test_draws_agree_with_the_summaries(fitted):
    model, X, _ = fitted
    draws = model.posterior_.sample(4000, 0)
    assert_allclose(draws.std(axis=0), model.posterior_.std, rtol=0.06)
    assert_allclose(np.diag(model.posterior_.covariance()), model.posterior_.std**2, rtol=1e-6)
    X = X[:5]
    is_classifier = isinstance(model, BLRClassifier)
    draws = model.sample_proba(X, 4000, 0) if is_classifier else model.sample_y(X, 4000, 0)
    mean, std = mean_and_std(model, X)
    assert_allclose([draws.mean(axis=-1), draws.std(axis=-1)], [mean, std], atol=0.08 * std.max())


def test_a_saved_model_is_whole(fitted, tmp_path):
    model, X, y = fitted
    save(model, tmp_path / "model.npz")
    for copy in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_allclose(mean_and_std(copy, X), mean_and_std(model, X), rtol=1e-12)
        assert_allclose(copy.coef_std_, model.coef_std_, rtol=1e-12)
        assert str(summary(copy, of="hyperparameters")) == str(summary(model, of="hyperparameters"))
        assert copy.partial_fit(X[:5], y[:5]).coef_std_.all()


def test_a_stream_and_a_warm_start_continue(fitted):
    model, X, y = fitted
    first = clone(model).fit(X[:250], y[:250])
    stream = pickle.loads(pickle.dumps(first)).partial_fit(X[250:], y[250:])
    assert np.median(np.abs(stream.coef_ - model.coef_) / model.coef_std_) < 0.2
    assert posterior_gap(first.set_params(warm_start=True).fit(X, y), model) < 0.15


def test_dask_gives_the_same(fitted):
    model, X, y = fitted
    blocks = cut(X.toarray() if sparse.issparse(X) else X, (100, 200))
    lazy = clone(model).fit(blocks, cut(y, (100, 200)))
    assert lazy.covariance_type_ == model.covariance_type_
    assert posterior_gap(lazy, model) < 0.05


def test_left_out_rows_score_as_new_ones_do(fitted):
    model, X, y = fitted
    ours, refits = leave_one_out(model, X, y)["log_density"], []
    for fold in range(5):
        is_out = np.arange(len(y)) % 5 == fold
        refit = clone(model).fit(X[~is_out], y[~is_out])
        refits.append(refit.predict_dist(X[is_out]).logpdf(y[is_out]).mean())
    optimism = model.predict_dist(X).logpdf(y).mean() - np.mean(refits)
    assert abs(ours.mean() - np.mean(refits)) < 0.35 * optimism


def test_too_few_iterations_say_so(fitted):
    model, X, y = fitted
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not clone(model).set_params(max_iter=1).fit(X, y).converged_


@pytest.mark.parametrize("structure", ["schur", "implicit"])
def test_flat_levels_beside_an_intercept_are_refused(monkeypatch, structure):
    force(monkeypatch, structure)
    monkeypatch.setattr("sklearn_blr.inference.plan.AUTO_FULL_WEIGHTS", 0)
    with pytest.raises(ValueError, match="do not determine the weights"):
        BLRRegressor(prior_precision=0).fit(*factor_table("regression"))


def test_a_weight_that_one_row_informs_does_not_keep_the_fit_from_converging():
    X, y = load_digits(return_X_y=True)  # Once standardised, a rare pixel is 42 sds from its mean.
    model = BLRClassifier().fit(scale(X), y)
    assert model.converged_ and model.n_iter_ < 30
