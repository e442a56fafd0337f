"""Rounding takes no probability out of [0, 1], and no log probability above 0."""

from functools import partial

import numpy as np
import pytest

from sklearn_blr.likelihoods.counts import CountModel
from sklearn_blr.likelihoods.gamma import GammaModel
from sklearn_blr.likelihoods.heteroscedastic import HeteroscedasticModel
from sklearn_blr.likelihoods.logistic import LogisticNormal
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomialModel
from sklearn_blr.likelihoods.poisson import PoissonModel
from sklearn_blr.likelihoods.probabilities import SoftmaxDraws
from sklearn_blr.likelihoods.probit import ProbitNormal
from sklearn_blr.likelihoods.softmax import SoftmaxNormal
from sklearn_blr.likelihoods.student_t import StudentTModel
from sklearn_blr.predictive import ClassDistribution, RegressionDistribution
from sklearn_blr.predictive.compound import distribution_of_y
from sklearn_blr.predictive.mixed import MixedProbabilities, MixedRegressionDistribution

DTYPES = ["float64", "float32"]
# Weights whose sum, or whose sum in logs, rounds to more than 1.
WEIGHTS = [np.full(n, 1 / n) for n in (9, 10, 11)] + [np.array([0.1, 0.2, 0.7])]


def assert_in_range(*probabilities):
    for values in probabilities:
        assert 0 <= values.min() <= values.max() <= 1


def certain_rows(n_outputs, n_rows=24):
    """Means and variances of outputs. Most rows leave no doubt."""
    rng = np.random.default_rng(0)
    mean = rng.standard_normal((n_rows, n_outputs)) * np.geomspace(1, 1e3, n_rows)[:, None]
    return mean, 10 ** rng.uniform(-12, 1, mean.shape)


def assert_classes_in_range(link, logits, n_classes, dtype):
    dist = ClassDistribution(link, logits, np.arange(n_classes), dtype)
    assert_in_range(dist.mean(), dist.std(), dist.ppf([0, 1e-9, 0.3, 1 - 1e-9, 1]))
    assert dist.logpdf(dist.mean().argmax(axis=1)).max() <= 0
    assert min(dist.entropy().min(), dist.mutual_information().min()) >= 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_classes", range(3, 13))
def test_softmax(n_classes, dtype):
    mean, variance = certain_rows(n_classes)
    assert_classes_in_range(SoftmaxNormal, (mean, variance), n_classes, dtype)
    draws = np.repeat(mean[..., None], 3 * n_classes, axis=2)
    assert_classes_in_range(SoftmaxDraws, (draws,), n_classes, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", WEIGHTS, ids=len)
@pytest.mark.parametrize("link", [LogisticNormal, ProbitNormal, SoftmaxNormal])
def test_links_and_their_mixtures(link, weights, dtype):
    logits = certain_rows(3 if link is SoftmaxNormal else 1)
    n_classes = max(logits[0].shape[1], 2)
    assert_classes_in_range(link, logits, n_classes, dtype)
    mixed = partial(MixedProbabilities.from_logits, [link] * len(weights), weights)
    assert_classes_in_range(mixed, logits * len(weights), n_classes, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "observation",
    [
        None,
        PoissonModel(),
        *map(NegativeBinomialModel, (1e-6, 1.0, 1e20)),
        *map(GammaModel, (1e-20, 1.0, 1e4)),
        StudentTModel(3.0, 1.0),
        HeteroscedasticModel(),
    ],
    ids=str,
)
def test_regressions_and_their_mixtures(observation, dtype):
    mean, variance = certain_rows(2 if isinstance(observation, HeteroscedasticModel) else 1)
    mean[:, 1:], variance[:, 1:] = 0, 0.01  # A wider noise only takes longer.
    if observation is None:
        part = RegressionDistribution(mean[:, 0], variance[:, 0], 1.0, np.full(len(mean), 5.0))
    else:
        part = distribution_of_y(observation, mean, variance)
    mixtures = [MixedRegressionDistribution([part] * len(w), w, dtype) for w in WEIGHTS]
    for dist in (part, *mixtures):
        assert_in_range(*(dist.cdf(y) for y in (-1e9, 0, 1, 1e9, np.inf)))
        if isinstance(observation, CountModel):
            assert dist.logpdf(0).max() <= 0
