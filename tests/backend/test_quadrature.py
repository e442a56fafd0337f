import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

from sklearn_blr.backend.quadrature import logistic_normal, normal_points
from sklearn_blr.likelihoods.logistic import LogisticModel

FUNCTIONS = (lambda f: np.logaddexp(0, f), expit, lambda f: expit(f) * expit(-f))


def by_quadrature(function, mean, variance):
    std = np.sqrt(variance)
    kinks = [z for z in (np.array([-20, 0, 20]) - mean) / std if abs(z) < 10]
    return integrate.quad(
        lambda z: function(mean + std * z) * stats.norm.pdf(z), -10, 10, points=kinks or None
    )[0]


@pytest.mark.parametrize("variance", [1e-6, 0.02, 0.15, 0.5, 3.0, 1e4])
@pytest.mark.parametrize("mean", [-9.0, -1.0, 0.3, 4.0])
def test_logistic_expectations_hold_at_any_variance(mean, variance):
    expected = [by_quadrature(function, mean, variance) for function in FUNCTIONS]
    closed = logistic_normal(np.array([mean]), np.array([variance]))
    assert_allclose(np.ravel(closed), expected, rtol=0, atol=1e-7)
    # Beside rows of little variance, which choose the cheapest quadrature.
    variances = np.array([[variance]] + [[1e-3]] * 999)
    for rows in (1, 1000):
        terms = LogisticModel().expected_terms(
            np.zeros(rows), np.full((rows, 1), mean), variances[:rows]
        )
        assert_allclose([term.flat[0] for term in terms[:3]], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("cover_tails", [True, False])
@pytest.mark.parametrize(("n_dimensions", "n_points"), [(2, 64), (9, 1024), (100, 256)])
def test_points_have_a_standard_normal_s_first_moments(n_dimensions, n_points, cover_tails):
    points, weights = normal_points(n_dimensions, n_points, cover_tails=cover_tails)
    assert weights.sum() == pytest.approx(1)
    assert_allclose(weights @ points, 0, atol=1e-12)
    assert_allclose(points.T * weights @ points, np.eye(n_dimensions), atol=1e-12)
