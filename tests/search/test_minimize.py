"""`minimize`, on functions whose minima are known."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from scipy.stats import special_ortho_group

from sklearn_blr import rule
from tests.search.landscapes import (
    BOX,
    MINIMA,
    Recorder,
    himmelblau,
    himmelblau_gradient,
    himmelblau_hessian,
    matches,
    optimizer,
)

DERIVATIVES = {
    "values": {},
    "gradient": {"jac": himmelblau_gradient},
    "hessian": {"jac": himmelblau_gradient, "hess": himmelblau_hessian},
    "products": {"jac": himmelblau_gradient, "hessp": lambda x, v: himmelblau_hessian(x) @ v},
}
PLACES = {"bounds": {"bounds": BOX}, "x0": {"x0": [0, 0]}, "both": {"x0": [1, 1], "bounds": BOX}}


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("given", DERIVATIVES)
def test_every_way_of_asking_finds_all_four_minima(given, where, vectorized):
    fun = Recorder(himmelblau)
    result = optimizer().minimize(fun, vectorized=vectorized, **DERIVATIVES[given], **PLACES[where])
    matches(result.xl, MINIMA)
    assert result.success
    assert result.fun == result.funl[0] == himmelblau(result.x) < 1e-12
    assert_array_equal(result.funl, np.sort(himmelblau(result.xl)))
    assert result.nfev == len(fun.points) < 10_000  # half the budget
    assert (result.nhev > 0) == (given in ("hessian", "products"))


def test_widths_and_masses_are_those_of_a_grid():
    result = optimizer(temperature=2.0).minimize(himmelblau, bounds=BOX, vectorized=True)
    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 241)] * 2), axis=-1).reshape(-1, 2)
    mass = np.exp(-himmelblau(grid) / 2)
    basin = np.linalg.norm(grid[:, None] - result.xl, axis=2).argmin(axis=1)
    assert_allclose(result.mixture.weights, np.bincount(basin, mass) / mass.sum(), atol=0.01)
    for index, covariance in enumerate(result.mixture.covariances):
        exact = np.cov(grid[basin == index].T, aweights=mass[basin == index])
        assert_allclose(np.diag(covariance) ** 0.5, np.diag(exact) ** 0.5, rtol=0.1)


def test_the_rule_fits_the_mixture_but_does_not_find_the_minima(monkeypatch):
    def run():
        # The cones of this function stall BFGS, so the evolution strategy runs too.
        return optimizer().minimize(
            lambda x: himmelblau(x) ** 0.5, bounds=BOX, vectorized=True, maxfev=10**6
        )

    usual = run()
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    without_rule = run()
    matches(without_rule.xl, MINIMA, atol=1e-3)
    assert_array_equal(without_rule.xl, usual.xl)
    assert_allclose(without_rule.mixture.means, usual.xl, rtol=0, atol=1e-12)
    assert np.abs(usual.mixture.means - usual.xl).max() > 1e-6


def test_as_a_method_of_scipy():
    def both(x, shift):
        return himmelblau(x - shift), himmelblau_gradient(x - shift)

    seen = []
    result = optimize.minimize(
        both,
        [0, 0],
        args=(1.0,),
        jac=True,
        bounds=optimize.Bounds(-6, 6),
        tol=1e-14,
        callback=seen.append,
        options={"maxfev": 5000},
        method=optimizer().minimize,
    )
    matches(result.xl, MINIMA + 1)
    assert len(seen) == result.nit
    assert seen[-1].shape == (2,)


def test_a_callback_can_stop_the_search():
    def stop(intermediate_result):
        assert intermediate_result.fun == himmelblau(intermediate_result.x)
        raise StopIteration

    result = optimizer().minimize(himmelblau, bounds=BOX, callback=stop)
    assert (result.nit, result.success) == (1, False)


def test_minimize_is_repeatable_and_leaves_the_optimizer_unchanged():
    model = optimizer()
    before = pickle.dumps(model)
    first, second = (model.minimize(himmelblau, bounds=BOX, vectorized=True) for _ in range(2))
    assert_array_equal(first.xl, second.xl)
    assert_array_equal(first.mixture.weights, pickle.loads(pickle.dumps(second)).mixture.weights)
    assert pickle.dumps(model) == before


def test_n_components_is_a_maximum_and_weights_can_be_fixed():
    arguments = {"fun": himmelblau, "bounds": BOX, "vectorized": True, "maxfev": 2000}
    result = optimizer(n_components=3, learn_weights=False).minimize(**arguments)
    assert_allclose(result.mixture.weights, [1 / 3] * 3)
    assert len(optimizer(n_components=9).minimize(**arguments).xl) == 4


@pytest.mark.parametrize("given", ["values", "gradient"])
@pytest.mark.parametrize("maxfev", [1, 2, 3, 7, 20, 63, 150, 400, 1500])
def test_the_budget_and_the_bounds_hold(maxfev, given):
    fun, bounds = Recorder(himmelblau), [(-0.1, 3.3), (-2, 1.7)]
    result = optimizer().minimize(fun, bounds=bounds, maxfev=maxfev, **DERIVATIVES[given])
    points, (low, high) = np.array(fun.points), np.transpose(bounds)
    assert result.nfev == len(points) <= maxfev
    assert np.all((points >= low) & (points <= high))
    assert result.fun == pytest.approx(himmelblau(points).min())
    assert np.isfinite(result.mixture.covariances).all()
    assert result.success or "maxfev" in result.message


def distance(x):
    """Return the distance to the nearest minimum of Himmelblau's function."""
    return np.linalg.norm(x[..., None, :] - MINIMA, axis=-1).min(axis=-1)


@pytest.mark.parametrize(
    "fun",
    [
        pytest.param(lambda x: 1e6 * himmelblau(x), id="large"),
        pytest.param(lambda x: 1e-6 * himmelblau(x), id="small"),
        pytest.param(lambda x: 1e6 + himmelblau(x), id="offset"),
        pytest.param(lambda x: np.where(distance(x) < 0.7, himmelblau(x), np.nan), id="discs"),
        pytest.param(lambda x: np.where(abs(x[..., 0]) < 1, np.inf, himmelblau(x)), id="wall"),
        pytest.param(lambda x: np.minimum(himmelblau(x), 10), id="plateau"),
        pytest.param(lambda x: himmelblau(x) ** 0.5, id="cones"),
        pytest.param(lambda x: himmelblau(x.astype(np.float32)), id="float32"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_awkward_functions(fun, seed):
    result = optimizer(random_state=seed).minimize(fun, bounds=BOX, vectorized=True)
    matches(result.xl, MINIMA, atol=1e-3)
    assert result.success
    assert result.mixture.weights.min() > 0.03


@pytest.mark.parametrize("scale", [(1e-6, 1e6), (1e6, 1e6), (1e-6, 1e-6)])
def test_axes_of_any_scale(scale):
    bounds = np.array(BOX) * np.array(scale)[:, None]
    result = optimizer().minimize(lambda x: himmelblau(x / scale), bounds=bounds, vectorized=True)
    matches(result.xl / scale, MINIMA)


@pytest.mark.parametrize("where", [{"bounds": [(-1e6, 1e6)] * 2}, {"x0": [1e4, 1e4]}], ids=str)
def test_huge_typical_values_do_not_hide_the_minima(where):
    matches(optimizer().minimize(himmelblau, vectorized=True, **where).xl, MINIMA)


def test_least_squares_of_an_exponential():
    t = np.linspace(0, 10, 30)

    def squared_error(p):
        return np.sum((p[:, :1] * np.exp(p[:, 1:] * t) - 2 * np.exp(0.3 * t)) ** 2, axis=1)

    result = optimizer().minimize(squared_error, bounds=[(0, 10)] * 2, vectorized=True)
    matches(result.xl, [(2, 0.3)])


def test_a_large_penalty_is_as_good_as_infinity():
    def weights(penalty):
        def fun(x):
            return np.where(np.vecdot(x, x) > 25, penalty, himmelblau(x))

        return optimizer().minimize(fun, bounds=BOX, vectorized=True).mixture.weights

    assert_array_equal(weights(1e10), weights(np.inf))


def test_minima_on_bounds_and_a_fixed_variable():
    result = optimizer().minimize(
        lambda x: x[2] * x[1] - x[0] ** 2, bounds=[(-1, 1), (0, 1), (2, 2)]
    )
    matches(result.xl, [(-1, 0, 2), (1, 0, 2)], atol=1e-9)
    assert_allclose(result.mixture.weights, 0.5, atol=0.02)
    assert np.all(np.abs(result.mixture.sample(100, 0) - (0, 0.5, 2)) <= (1, 0.5, 0))


@pytest.mark.parametrize("axis_ratio", [1, 30])
def test_a_funnel_of_many_minima(axis_ratio):
    turn, shift = special_ortho_group(6, seed=0).rvs(), np.linspace(-2, 2, 6)

    def rastrigin(x):
        z = (x - shift) @ turn * np.geomspace(1, axis_ratio, 6)
        return np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z), axis=1)

    result = optimizer().minimize(rastrigin, bounds=[(-5, 5)] * 6, vectorized=True, maxfev=30_000)
    assert_allclose(result.x, shift, atol=1e-5)


def test_many_dimensions_without_gradients():
    curvatures = np.linspace(1, 30, 40)
    result = optimizer(temperature=0.1).minimize(
        lambda x: (x - 1) ** 2 @ curvatures / 2, bounds=[(-5, 5)] * 40, vectorized=True
    )
    matches(result.xl, [np.ones(40)])
    assert_allclose(np.diag(result.mixture.covariances[0]), 0.1 / curvatures, rtol=0.05)


def test_noise_gives_a_short_list_and_a_warning():
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match="noisy"):
        result = optimizer().minimize(lambda x: himmelblau(x) + rng.normal(0, 0.3), bounds=BOX)
    assert len(result.xl) <= 20
    assert distance(result.x) < 0.3


def test_a_continuum_gives_a_short_list_and_a_warning():
    with pytest.warns(RuntimeWarning, match="not isolated"):
        result = optimizer().minimize(lambda x: (x @ x - 4) ** 2, bounds=BOX)
    assert 1 < len(result.xl) <= 20
    assert_allclose(np.linalg.norm(result.xl, axis=1), 2, atol=1e-4)


def test_a_constant_function():
    with pytest.warns(RuntimeWarning, match="not isolated"):
        result = optimizer().minimize(lambda x: 3.0, bounds=BOX)
    assert result.funl.tolist() == [3.0]


def test_no_minimum_is_no_success():
    result = optimizer().minimize(lambda x: x[0], [1.0])
    assert not result.success
    assert "without end" in result.message


def test_a_vast_budget_costs_neither_memory_nor_evaluations():
    tracemalloc.start()
    result = optimizer().minimize(himmelblau, bounds=BOX, vectorized=True, maxfev=10**12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nfev < 10_000
    assert peak < 5e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fun": lambda x: np.nan}, "fun was NaN or infinite"),
        ({"fun": lambda x: x}, r"fun must return one real number .* shape \(2,\)"),
        ({"fun": lambda x: None}, "fun must return one real number"),
        ({"fun": lambda x: 1.0, "vectorized": True}, "vectorized=False"),
        ({"fun": 3}, "fun must be a function"),
        ({"jac": lambda x: np.ones(3)}, r"jac must return .* \(2,\)"),
        ({"jac": True}, r"\(value, gradient\)"),
        ({"hess": lambda x: x}, "hess must return"),
        ({"bounds": [(0, 1), (1, 0)]}, r"bounds\[1\] is \(1, 0\)"),
        ({"bounds": [(0, 1), (0, None)]}, r"bounds\[1\] is not finite"),
        ({"bounds": [(1, 1)]}, "fix every variable"),
        ({"bounds": [(0, 1)] * 1001}, "limit is 1000"),
        ({"bounds": (0, 1)}, "pair for each variable"),
        ({"bounds": None}, "Give x0, bounds or both"),
        ({"x0": [0, 0, 0]}, "x0 has 3 numbers"),
        ({"x0": [0, np.nan]}, "x0 must be"),
        ({"constraints": {"type": "eq", "fun": sum}}, "constraints are not supported"),
        ({"maxfev": 0}, "maxfev must be"),
        ({"tol": -1}, "tol must be"),
        ({"callback": 3}, "callback must be"),
    ],
)
def test_refused_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        optimizer().minimize(**{"fun": himmelblau, "bounds": BOX} | arguments)


@pytest.mark.parametrize("error", [KeyError, StopIteration, np.linalg.LinAlgError])
@pytest.mark.parametrize("after", [0, 100, 1200])
def test_the_users_exception_passes_through(error, after):
    fun = Recorder(himmelblau)

    def failing(x):
        if len(fun.points) == after:
            raise error("mine")
        return fun(x)

    with pytest.raises(error, match="mine"):
        optimizer().minimize(failing, bounds=BOX)


@pytest.mark.parametrize("seed", [1, 3, 4])
def test_rounding_in_a_curve_fit_does_not_list_a_minimum_twice(seed):
    rng = np.random.default_rng(0)
    t = np.sort(rng.choice(40, 14, replace=False) + rng.normal(0, 0.04, 14))
    y = np.sin(0.6 * np.pi * t + 1) + rng.normal(0, 0.4, 14)

    def minus_log_evidence(frequency):
        angles = 2 * np.pi * frequency * t
        waves = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        gram, projection = waves @ waves.mT, waves @ y
        explained = np.vecdot(projection, np.linalg.solve(gram, projection[..., None])[..., 0])
        return 6 * np.log(y @ y - explained) + np.linalg.slogdet(gram).logabsdet / 2

    result = optimizer(temperature=1, random_state=seed).minimize(
        minus_log_evidence, bounds=[(0.01, 2)], vectorized=True
    )
    assert np.diff(np.sort(result.xl[:, 0])).min() > 1e-3
    assert_allclose(result.mixture.weights[:2], [0.52, 0.3], atol=0.03)


def through_scipy(method=None, **options):
    method = method or optimizer().minimize
    return optimize.minimize(himmelblau, [0, 0], method=method, bounds=BOX, options=options)


def test_scipy_s_maxiter_replaces_max_iter():
    search = optimizer(max_iter=50)
    results = {maxiter: through_scipy(search.minimize, maxiter=maxiter) for maxiter in (1, 2.0)}
    unlimited = through_scipy(search.minimize)
    for maxiter, result in results.items():
        assert result.nit == maxiter < unlimited.nit
        assert "max_iter" in result.message
    assert search.max_iter == 50


def test_a_bad_maxiter_is_named():
    with pytest.raises(ValueError, match="maxiter must be None or a positive integer"):
        through_scipy(maxiter=-1)


def test_scipy_s_disp_prints_the_outcome(capsys):
    through_scipy(maxfev=500, maxiter=None, disp=False)
    assert not capsys.readouterr().out
    result = through_scipy(maxfev=500, disp=True)
    printed = capsys.readouterr().out
    assert printed.startswith(result.message)
    assert f"Function evaluations: {result.nfev}\n" in printed
    assert result.nfev <= 500


@pytest.mark.parametrize("method", [None, "Nelder-Mead"], ids=["ours", "scipy's"])
def test_an_unknown_option_is_ignored_with_scipy_s_warning(method):
    with pytest.warns(optimize.OptimizeWarning, match="^Unknown solver options: gtol, eps"):
        result = through_scipy(method, maxfev=500, gtol=1e-3, eps=0.1)
    assert_array_equal(result.x, through_scipy(method, maxfev=500).x)
