import pickle

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_blr import BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.likelihoods import Gaussian


def test_a_mixture_of_many_weights_keeps_their_correlations():
    """Two nearly equal columns stand beside 2,100 levels. Only their sum is well determined."""
    rng, levels = np.random.default_rng(0), np.tile(np.arange(2100), 3)
    pair = rng.standard_normal((levels.size, 1)) + 0.05 * rng.standard_normal((levels.size, 2))
    one_hot = sparse.csr_array((np.ones(levels.size), (np.arange(levels.size), levels)))
    X, y = sparse.hstack([pair, one_hot], format="csr"), rng.normal(pair[:, 0])
    estimator = BLRRegressor(Gaussian(scale=1), prior_precision=1, standardize=False)
    mixture = BLRMixtureOptimizer(estimator, n_components=2).fit(X, y)
    # Integrating out the levels leaves a share of each level's sums.
    sums = one_hot.T @ (centered := pair - pair.mean(axis=0))
    precision = centered.T @ centered - sums.T @ sums / 4 + np.eye(2)
    assert_allclose(mixture.coef_std_[:2], np.sqrt(np.diag(np.linalg.inv(precision))), rtol=0.01)
    expected = estimator.fit(X, y).predict(X[:5], return_std=True)
    assert_allclose(pickle.loads(pickle.dumps(mixture)).predict(X[:5], return_std=True), expected)
