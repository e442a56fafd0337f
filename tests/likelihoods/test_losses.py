"""Each loss against SciPy's density or its definition, by quadrature and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_blr.likelihoods.custom import CustomModel
from sklearn_blr.likelihoods.gamma import GammaModel
from sklearn_blr.likelihoods.heteroscedastic import HeteroscedasticModel
from sklearn_blr.likelihoods.hinge import HingeModel
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomialModel
from sklearn_blr.likelihoods.poisson import PoissonModel
from sklearn_blr.likelihoods.probit import ProbitModel
from sklearn_blr.likelihoods.quantile import QuantileModel
from sklearn_blr.likelihoods.student_t import StudentTModel
from tests.tables import Pinball

REALS, COUNTS = np.array([-1.0, 0.3, 1.1, 9.0]), np.array([0.0, 1, 7, 40])
LABELS, MEAN = np.array([0.0, 1, 1, 0]), np.array([[-0.9], [0.2], [1.0], [3.0]])
PINBALL_FACTOR = stats.norm.pdf(stats.norm.ppf(0.8)) / (0.8 * 0.2)


def pinball(y, f):
    return np.maximum(0.8 * (y - f), 0.2 * (f - y))


SMOOTH = {
    "student_t": (StudentTModel(4.0, 1.5), REALS, lambda y, f: -stats.t.logpdf(y, 4, f, 1.5)),
    "poisson": (PoissonModel(), COUNTS, lambda y, f: -stats.poisson.logpmf(y, np.exp(f))),
    "negative_binomial": (
        NegativeBinomialModel(0.25),
        COUNTS,
        lambda y, f: -stats.nbinom.logpmf(y, 4, 4 / (4 + np.exp(f))),
    ),
    "gamma": (
        GammaModel(3.0),
        COUNTS + 0.5,
        lambda y, f: -stats.gamma.logpdf(y, 3, scale=np.exp(f) / 3),
    ),
    "probit": (ProbitModel(), LABELS, lambda y, f: -stats.norm.logcdf((2 * y - 1) * f)),
}
LOSSES = SMOOTH | {
    "quantile": (QuantileModel(0.8), REALS, lambda y, f: PINBALL_FACTOR * pinball(y, f)),
    "hinge": (HingeModel(), LABELS, lambda y, f: np.maximum(1 - (2 * y - 1) * f, 0)),
}
each_variance = pytest.mark.parametrize("variance", [1e-3, 0.1, 1.0])


def by_quadrature(definition, y, variance):
    z = np.linspace(-9, 9, 6001)[:, None]
    density = stats.norm.pdf(z[:, 0])
    return density @ definition(y, MEAN[:, 0] + np.sqrt(variance) * z) / density.sum()


def slope(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


@each_variance
@pytest.mark.parametrize("name", LOSSES)
def test_the_expected_loss_is_the_integral(name, variance):
    loss, y, definition = LOSSES[name]
    terms = loss.expected_terms(y, MEAN, np.full((4, 1), variance))
    assert_allclose(terms.loss, by_quadrature(definition, y, variance), rtol=0, atol=1e-5)


@each_variance
@pytest.mark.parametrize("name", LOSSES)
def test_the_expected_derivatives_are_those_of_the_expected_loss(name, variance):
    (loss, y, _), variance = LOSSES[name], np.full((4, 1), 0.9 * variance)
    terms = loss.expected_terms(y, MEAN, variance)
    gradient = slope(lambda h: loss.expected_terms(y, MEAN + h, variance).loss)
    curvature = 2 * slope(lambda h: loss.expected_terms(y, MEAN, variance + h).loss, 1e-6)
    assert_allclose(terms.gradient[:, 0], gradient, rtol=1e-6, atol=1e-7)
    assert_allclose(terms.curvature[:, 0], curvature, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SMOOTH)
def test_the_terms_at_a_point(name):
    loss, y, definition = SMOOTH[name]
    terms, f = loss.terms(y, MEAN), MEAN[:, 0]
    assert_allclose(terms.loss, definition(y, f), rtol=1e-10)
    assert_allclose(terms.gradient[:, 0], slope(lambda h: definition(y, f + h)), atol=1e-7)
    assert (terms.curvature > 0).all()
    if name != "student_t":  # Its own is negative at an outlier.
        curvature = slope(lambda h: loss.terms(y, MEAN + h).gradient)
        assert_allclose(terms.curvature, curvature, atol=1e-7)


@each_variance
def test_a_user_s_non_smooth_loss_gets_derivatives_from_its_values_alone(variance):
    terms = CustomModel(Pinball(0.8)).expected_terms(REALS, MEAN, np.full((4, 1), variance))
    error = stats.norm(MEAN[:, 0], std := np.sqrt(variance))
    assert_allclose(terms.loss, by_quadrature(pinball, REALS, variance), atol=0.003 * std)
    assert_allclose(terms.gradient[:, 0], error.sf(REALS) - 0.8, atol=0.003)
    assert_allclose(terms.curvature[:, 0], error.pdf(REALS), atol=0.005 / std)


@pytest.mark.parametrize("joint", [True, False])
def test_the_heteroscedastic_loss_over_two_outputs(joint):
    loss, mean = HeteroscedasticModel(joint=joint), np.c_[MEAN, [-0.5, 0, 0.4, 1]]
    covariance = np.array([[0.3, 0.1 * joint], [0.1 * joint, 0.2]])

    def expected(mean):
        own = covariance if joint else np.diag(covariance)
        return loss.expected_terms(REALS, mean, np.stack([own] * 4))

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    z = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 1, 2)
    f = mean + z @ np.linalg.cholesky(covariance).T
    values = -stats.norm.logpdf(REALS, f[..., 0], np.exp(f[..., 1]))
    terms = expected(mean)
    assert_allclose(terms.loss, np.outer(weights, weights).ravel() @ values / (2 * np.pi))
    for k, axis in enumerate(np.eye(2)):
        above, below = expected(mean + 1e-5 * axis), expected(mean - 1e-5 * axis)
        assert_allclose(terms.gradient[:, k], (above.loss - below.loss) / 2e-5, atol=1e-7)
        curvature = (above.gradient - below.gradient) / 2e-5
        assert_allclose(terms.curvature[:, k], curvature if joint else curvature[:, k], atol=1e-7)


def test_the_limits_of_little_dispersion():
    near_poisson = NegativeBinomialModel(1e-11).terms(COUNTS, MEAN)
    assert_allclose(near_poisson.loss, -stats.poisson.logpmf(COUNTS, np.exp(MEAN[:, 0])), atol=1e-6)
    y = np.exp(MEAN[:, 0]) * 1.001
    expected = -stats.gamma.logpdf(y, 1e5, scale=np.exp(MEAN[:, 0]) / 1e5)
    assert_allclose(GammaModel(1e5).terms(y, MEAN).loss, expected, atol=1e-8)


def test_probit_far_in_the_wrong_tail():
    terms = ProbitModel().terms(np.ones(2), f := np.array([[-40.0], [-300]]))
    assert_allclose(terms.loss, -stats.norm.logcdf(f[:, 0]))
    assert_allclose(terms.gradient, f + 1 / f, rtol=1e-5)
    assert_allclose(terms.curvature, 1, atol=1e-3)
