"""`approximate`, against densities whose moments and integrals are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import rule
from tests.search.landscapes import BOX, GaussianModes, Recorder, matches, optimizer


def divergence(mixture, logpdf):
    """Estimate KL(mixture, density) from draws, for a normalised density."""
    draws = mixture.sample(20_000, random_state=0)
    return np.mean(mixture.logpdf(draws) - logpdf(draws))


@pytest.mark.parametrize(("size", "gradients"), [(2, False), (2, True), (5, False), (10, True)])
def test_a_mixture_is_recovered_with_its_normaliser(size, gradients):
    target = GaussianModes(size, 4)
    mixture = optimizer().approximate(
        lambda x: target.logpdf(x) + 7,
        jac=target.gradient if gradients else None,
        bounds=[(-15, 15)] * size,
        vectorized=True,
    )
    order = matches(mixture.means, target.means, atol=0.03)
    assert_allclose(mixture.weights[order], target.weights, atol=0.005)
    assert_allclose(mixture.covariances[order], target.covariances, atol=0.03)
    assert mixture.elbo == pytest.approx(7, abs=0.01)
    assert divergence(mixture, target.logpdf) < 0.005
    assert mixture.converged


def banana(x):
    return stats.norm.logpdf(x[:, 0], 0, 10) + stats.norm.logpdf(x[:, 1] + 0.1 * x[:, 0] ** 2, 10)


def test_components_are_added_along_a_banana():
    mixture = optimizer().approximate(banana, [0, 0], vectorized=True)
    assert divergence(mixture, banana) < 0.03
    assert -0.1 < mixture.elbo < 0  # The integral is 1, and few points estimate each component.


def best_gaussian(energy, start):
    """Return the mean and sd that minimise ``E[energy] - entropy``, by quadrature."""
    z = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    return minimize(
        lambda p: energy(p[0] + p[1] * z).mean() - np.log(abs(p[1])), start, method="Nelder-Mead"
    ).x


def wall(x):
    return np.where(x >= 0, x**2 / 2, 25 * x**2)


def sharp_and_flat(x):
    return x**2 / 20 - 4 * np.exp(-200 * (x + 2) ** 2) - 3 * np.exp(-((x - 2) ** 2) / 2)


@pytest.mark.parametrize(("energy", "x0", "near"), [(wall, 0, 1), (sharp_and_flat, -3, 2)])
def test_one_gaussian_leaves_a_wall_and_passes_a_sharp_minimum(energy, x0, near):
    mixture = optimizer(n_components=1).approximate(lambda x: -energy(x[0]), [x0])
    found = mixture.means[0, 0], mixture.covariances[0, 0, 0] ** 0.5
    assert_allclose(found, best_gaussian(energy, [near, 1]), atol=0.02)


def test_the_flat_minimum_outweighs_the_sharp_one_except_at_a_low_temperature():
    def sharp_weight(temperature):
        model = optimizer(n_components=2, temperature=temperature)
        mixture = model.approximate(lambda x: -sharp_and_flat(x[0]), [0])
        return mixture.weights @ (mixture.means[:, 0] < 0)

    # The expected weights are those of the best pair of Gaussians, found by quadrature.
    assert_allclose([sharp_weight(t) for t in (1, 0.5, 0.1)], [0.1022, 0.2401, 0.9989], atol=0.02)


@pytest.mark.parametrize(
    ("target", "bounds"),
    [
        (stats.beta(2, 5), (0, 1)),
        (stats.truncnorm(0, 3), (0, 3)),
        (stats.expon(), (0, None)),
        (stats.uniform(), (0, 1)),
        (stats.gamma(3), (None, None)),
        (stats.t(4), (None, None)),
        (stats.norm(1e6, 1e3), (None, None)),
        (stats.norm(0, 1e-6), (None, None)),
    ],
    ids=lambda value: value.dist.name if hasattr(value, "dist") else "",
)
def test_textbook_densities(target, bounds):
    log_density = Recorder(lambda x: target.logpdf(x[:, 0]))
    mixture = optimizer().approximate(log_density, [0.5], bounds=[bounds], vectorized=True)
    assert mixture.nfev == len(log_density.points)
    draws = mixture.sample(20_000, random_state=0)[:, 0]
    assert stats.kstest(draws, target.cdf).statistic < 0.025
    assert mixture.elbo == pytest.approx(0, abs=0.03)
    if bounds[0] is not None:
        assert min(np.min(log_density.points), draws.min()) >= 0
        assert mixture.logpdf(-0.01) == -np.inf
        assert quad(lambda x: np.exp(mixture.logpdf(x)), 0, bounds[1] or 50)[0] == pytest.approx(1)


def test_a_mode_in_a_corner_of_many_bounds():
    mixture = optimizer().approximate(
        lambda x: -x.sum(axis=1), np.ones(8), bounds=[(0, None)], vectorized=True
    )
    draws = mixture.sample(5000, random_state=0)
    assert_allclose([draws.mean(), draws.std(), np.exp(mixture.elbo)], 1, atol=0.1)
    assert draws.min() >= 0
    assert np.all(np.diff(mixture.weights) <= 0)


def test_a_box_that_cuts_off_most_of_a_density():
    mixture = optimizer().approximate(
        lambda x: stats.norm.logpdf(x, 0.5).sum(axis=1), bounds=[(0, 1)] * 10, vectorized=True
    )
    assert mixture.elbo == pytest.approx(10 * np.log(2 * stats.norm.cdf(0.5) - 1), abs=0.05)


def test_weights_are_right_for_heavy_tails_where_laplace_weights_are_not():
    parts = [stats.multivariate_t([-5] * 5, df=3), stats.multivariate_t([5] * 5, df=50)]
    mixture = optimizer().approximate(
        lambda x: np.logaddexp(*(part.logpdf(x) for part in parts)),
        bounds=[(-15, 15)] * 5,
        vectorized=True,
    )
    assert mixture.weights @ (mixture.means[:, 0] < 0) == pytest.approx(0.5, abs=0.04)


def test_a_single_gaussian_does_not_move_without_the_rule(monkeypatch):
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    mixture = optimizer(n_components=1).approximate(lambda x: -wall(x[0]), [0])
    assert mixture.means[0, 0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"maxfev": 3000}], ids=str)
def test_stopping_short_warns(limit):
    model = optimizer(max_iter=limit.get("max_iter", "auto"))
    with pytest.warns(ConvergenceWarning, match=f"Raise {next(iter(limit))}"):
        mixture = model.approximate(banana, [0, 0], vectorized=True, maxfev=limit.get("maxfev"))
    assert not mixture.converged
    assert mixture.nfev <= limit.get("maxfev", np.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_density": lambda x: -np.inf, "bounds": BOX, "maxfev": 999}, "NaN or infinite"),
        ({"log_density": lambda x: x @ x, "x0": [1, 1]}, "Check its sign"),
        ({"log_density": lambda x: -(x[0] ** 2), "x0": [1, 1]}, "no finite integral"),
        ({"log_density": lambda x: -x @ x, "x0": [1, 1], "maxfev": 30}, "maxfev=30"),
        ({"log_density": lambda x: x, "x0": [1, 1]}, "log_density must return"),
        ({"log_density": sum}, "Give x0, bounds or both"),
    ],
)
def test_refused_densities(arguments, message):
    with pytest.raises(ValueError, match=message):
        optimizer().approximate(**arguments)
