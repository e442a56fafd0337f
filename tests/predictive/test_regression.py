import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from sklearn_blr import BLRRegressor
from sklearn_blr.metrics import interval_coverage
from sklearn_blr.predictive import RegressionDistribution
from tests.tables import make_table

MEAN, EPISTEMIC, Y = np.array([0.0, 2.0]), np.array([0.5, 3.0]), np.array([0.4, -3.0])


def pair(dof):
    ours = RegressionDistribution(MEAN, EPISTEMIC, 1.0, None if dof is None else np.full(2, dof))
    std = np.sqrt(EPISTEMIC + 1)
    return ours, stats.norm(MEAN, std) if dof is None else stats.t(
        dof, MEAN, std * (1 - 2 / dof) ** 0.5
    )


@pytest.mark.parametrize("dof", [None, 2.5, 8.0, 500.0, 1e7])
def test_every_method_matches_scipy(dof):
    ours, theirs = pair(dof)
    assert_allclose(ours.std(), theirs.std())
    assert_allclose(ours.epistemic_std() ** 2, EPISTEMIC)
    assert_allclose(ours.cdf(Y), theirs.cdf(Y))
    assert_allclose(ours.logpdf(1.0), theirs.logpdf(1.0))
    assert_allclose(ours.ppf(0.3), theirs.ppf(0.3))
    assert_allclose(ours.ppf([0, 0.9, 1]), theirs.ppf(np.array([[0], [0.9], [1]])).T)
    assert_allclose(ours.interval(0.8), theirs.interval(0.8))
    below = integrate.quad_vec(lambda t: theirs.cdf(Y - t) ** 2, 0, np.inf)[0]
    above = integrate.quad_vec(lambda t: theirs.sf(Y + t) ** 2, 0, np.inf)[0]
    assert_allclose(ours.crps(Y), below + above)
    uniform = theirs.cdf(ours.sample(5000, random_state=0).T).ravel()
    assert stats.kstest(uniform, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("interval", 90, "coverage"),
        ("ppf", 1.5, "q must"),
        ("ppf", [[0.5]], "q must"),
        ("cdf", [1, 2, 3], "each of the 2 rows"),
        ("logpdf", np.nan, "NaN"),
        ("crps", np.inf, "infinity"),
        ("sample", 0, "n_samples"),
    ],
)
def test_bad_arguments_are_named(method, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(pair(5.0)[0], method)(argument)


def test_a_learnt_noise_gives_the_student_t_of_its_prior():
    X, y = make_table("regression", 12, 2)
    y = y + 300 * X[:, 0]  # Far below y's spread, the log variance's prior is variance^(1/4).
    design = np.column_stack([X, np.ones(12)])
    weights, (rss,), *_ = np.linalg.lstsq(design, y)
    leverage = np.sum(design @ np.linalg.inv(design.T @ design) * design, axis=1)
    dof = 12 - 3 - 2 / 4
    exact = stats.t(dof, design @ weights, np.sqrt(rss / dof * (1 + leverage)))
    model = BLRRegressor(prior_precision=0).fit(X, y)
    assert_allclose(model.predict_dist(X).logpdf(y), exact.logpdf(y), atol=1e-4)
    draws = model.sample_y(X, 20_000, random_state=0)
    assert stats.kstest(exact.cdf(draws.T)[:, 0], "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_sets"), [(8, 3, 300), (30, 60, 60), (100, 5, 30)]
)
def test_intervals_cover_at_their_stated_rate(n_rows, n_features, n_sets):
    shares = []
    for seed in range(n_sets):
        X, y = make_table("regression", n_rows + 200, n_features, seed, correlation=0.0)
        dist = BLRRegressor().fit(X[:n_rows], y[:n_rows]).predict_dist(X[n_rows:])
        shares.append(interval_coverage(y[n_rows:], dist, 0.9))
    assert 0.86 <= np.mean(shares) <= 0.94
