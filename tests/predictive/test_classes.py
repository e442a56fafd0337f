import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import entr, expit, log_expit, logsumexp, softmax

from sklearn_blr import BLRClassifier
from sklearn_blr.backend import Device, to_host
from sklearn_blr.likelihoods.logistic import LogisticNormal
from sklearn_blr.likelihoods.probit import ProbitNormal
from sklearn_blr.predictive.mixed import MixedProbabilities
from tests.tables import make_table

GRID = np.linspace(-60, 60, 240_001)
LOG_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


@pytest.mark.parametrize("variance", [1e-8, 0.5, 1.9, 2.1, 30, 900])
@pytest.mark.parametrize("mean", [-800, -40, -5, 0.0, 0.7, 25])
def test_two_classes_match_quadrature_far_into_the_tails(mean, variance):
    link = LogisticNormal(np.array([[mean]], dtype=float), np.array([[variance]], dtype=float))
    f, weights = mean + np.sqrt(variance) * GRID, np.exp(LOG_WEIGHTS)
    log_proba = [logsumexp(log_expit(sign * f) + LOG_WEIGHTS) for sign in (-1, 1)]
    assert_allclose(link.log_mean()[0], log_proba, atol=2e-3)
    assert_allclose(link.mean()[0], np.exp(log_proba), atol=1e-7)
    smaller = expit(f if mean < 0 else -f)
    std = np.sqrt(weights @ (smaller - weights @ smaller) ** 2)
    assert_allclose(link.std()[0], std, rtol=1e-3, atol=1e-5)
    assert_allclose(
        link.expected_entropy(), weights @ (entr(expit(f)) + entr(expit(-f))), atol=1e-6
    )


@pytest.mark.parametrize("variance", [1e-8, 0.5, 900])
@pytest.mark.parametrize("mean", [-30, 0.0, 0.7, 8])
def test_the_probit_matches_quadrature_far_into_the_tails(mean, variance):
    link = ProbitNormal(np.array([[mean]], dtype=float), np.array([[variance]], dtype=float))
    f, log_weights = mean + np.sqrt(variance) * GRID[::10], LOG_WEIGHTS[::10] + np.log(10)
    logs = stats.norm.logcdf([-f, f])
    log_proba = logsumexp(logs + log_weights, axis=1)
    assert_allclose(link.log_mean()[0], log_proba, atol=1e-9)
    assert_allclose(link.mean()[0], np.exp(log_proba))
    smaller = np.argmin(log_proba)
    deviation = logsumexp(
        [logs[smaller], 0 * f + log_proba[smaller]], 0, [[1], [-1]], return_sign=True
    )[0]
    assert_allclose(link.std()[0], np.exp(logsumexp(2 * deviation + log_weights) / 2), rtol=1e-6)
    entropy = -np.sum(np.exp(logs + log_weights) * logs)
    assert_allclose(link.expected_entropy(), entropy, rtol=1e-5)


def test_mixed_probits_have_exact_quantiles_on_any_device():
    means, sds, weights = np.array([-1.0, 2.0]), np.array([0.5, 3.0]), np.array([0.3, 0.7])
    place, levels = (
        Device(array_api_strict, array_api_strict.Device("device1")),
        np.array([0.1, 0.6]),
    )
    logits = [place.move(np.array([[x]])) for pair in zip(means, sds**2, strict=True) for x in pair]
    mixed = MixedProbabilities.from_logits([ProbitNormal] * 2, weights, *logits)
    f = stats.norm.ppf(to_host(mixed.quantiles(levels))[0, 1])
    assert_allclose(stats.norm.cdf(f[:, None], means, sds) @ weights, levels)
    for summary in (mixed.mean, mixed.log_mean, mixed.std, mixed.expected_entropy):
        assert np.isfinite(to_host(summary())).all()


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("task", ["binary", "softmax"])
def test_every_summary_matches_draws_of_the_weights(task, covariance_type):
    X, y = make_table(task, 50)
    X = 3 * X + 10
    model = BLRClassifier(covariance_type=covariance_type, solver="von").fit(X, y)
    X, y = X[:6], y[:6]
    weights = model.posterior_.sample(100_000, random_state=0).reshape(100_000, -1, 5)
    logits = np.einsum("nd,skd->nks", np.column_stack([X, np.ones(6)]), weights)
    draws = softmax(logits if task == "softmax" else np.hstack([0 * logits, logits]), axis=1)
    proba, dist, levels = draws.mean(axis=2), model.predict_dist(X), [0.05, 0.5, 0.95]
    quantiles = np.moveaxis(np.quantile(draws, levels, axis=2), 0, 2)

    assert_allclose(dist.mean(), proba, atol=3e-3)
    assert_allclose(dist.std(), draws.std(axis=2), atol=3e-3)
    assert_allclose(dist.ppf(levels), quantiles, atol=0.015)
    assert_allclose(dist.interval(0.9), [quantiles[..., 0], quantiles[..., 2]], atol=0.015)
    assert_allclose(dist.logpdf(y), np.log(dist.mean()[np.arange(6), y]), atol=1e-7)
    assert_allclose(dist.entropy(), entr(proba).sum(axis=1), atol=5e-3)
    information = entr(proba).sum(axis=1) - entr(draws).sum(axis=1).mean(axis=1)
    assert_allclose(dist.mutual_information(), information, atol=3e-3)

    assert_allclose(model.predict_proba(X, return_std=True), [dist.mean(), dist.std()])
    assert_allclose(model.predict_proba(X, quantiles=levels), dist.ppf(levels))
    assert_allclose(np.exp(model.predict_log_proba(X)), dist.mean(), atol=1e-7)
    sampled = model.sample_proba(X, 100_000, random_state=1)
    assert_allclose([sampled.mean(axis=2), sampled.std(axis=2)], [proba, dist.std()], atol=4e-3)


@pytest.mark.parametrize("task", ["binary", "softmax"])
def test_far_rows_keep_finite_log_probabilities(task):
    X, y = make_table(task, 2000)
    model = BLRClassifier().fit(X, y)
    assert np.isfinite(model.predict_log_proba(1e6 * X[:20])).all()
    assert_allclose(model.predict_proba(1e6 * X[:20]).sum(axis=1), 1)


def test_an_unknown_label_is_named():
    X, y = make_table("binary")
    dist = BLRClassifier().fit(X, np.array(["no", "yes"])[y]).predict_dist(X)
    with pytest.raises(ValueError, match="'maybe'"):
        dist.logpdf("maybe")
