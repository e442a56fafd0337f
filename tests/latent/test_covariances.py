"""Diagonal Gaussians are evaluated in one of two ways, depending on how far apart they are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from sklearn_blr.backend import HOST
from sklearn_blr.latent.covariances import DiagonalCovariances


@pytest.mark.parametrize("gap", [1.0, 90.0, 1e6])
def test_densities_and_sums_keep_their_digits(gap):
    rng = np.random.default_rng(0)
    means, stds = np.array([[0, 0, 0], [gap, 1, -gap]]), rng.uniform(0.5, 2, (2, 3))
    X, shares = means.repeat(20, axis=0) + rng.standard_normal((40, 3)), np.eye(2).repeat(20, 1)
    evaluator = DiagonalCovariances(stds**2).evaluator(means, norm.logpdf(0, 0, stds).sum(1), HOST)
    features, z = evaluator.features(X), (X[:, None] - means) / stds
    expected = norm.logpdf(X[:, None], means, stds).sum(axis=2).T
    assert_allclose(evaluator.log_densities(features), expected, rtol=1e-9)
    _, first, second = evaluator.sums(features, shares)
    assert_allclose([first, second], np.einsum("kn,pnkd->pkd", shares, [z, z**2]), rtol=1e-8)
