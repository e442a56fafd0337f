import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from sklearn_blr.backend import Device, device_of, resolve_device, to_host
from sklearn_blr.likelihoods.counts import CountModel
from sklearn_blr.likelihoods.custom import CustomModel
from sklearn_blr.likelihoods.gamma import GammaModel
from sklearn_blr.likelihoods.heteroscedastic import HeteroscedasticModel
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomialModel
from sklearn_blr.likelihoods.poisson import PoissonModel
from sklearn_blr.likelihoods.student_t import StudentTModel
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.compound import distribution_of_y, draws_of_y
from sklearn_blr.predictive.mixed import MixedRegressionDistribution

KINDS = [
    StudentTModel(5.0, 0.7),
    PoissonModel(),
    NegativeBinomialModel(2.0),
    GammaModel(3.0),
    HeteroscedasticModel(),
]


def given(observation, f):
    """SciPy's distribution of y given f."""
    match observation:
        case StudentTModel(df, scale):
            return stats.t(df, f, scale)
        case PoissonModel():
            return stats.poisson(np.exp(f))
        case NegativeBinomialModel(dispersion):
            return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * np.exp(f)))
    return stats.gamma(observation.shape, scale=np.exp(f) / observation.shape)


def rows(observation, mean, sd, n=1, **options):
    mean, sd = (np.broadcast_to(x, np.broadcast(mean, sd, np.empty(n)).shape) for x in (mean, sd))
    mean, variance = mean[:, None] * 1.0, sd[:, None] ** 2.0
    if isinstance(observation, HeteroscedasticModel):
        mean, variance = np.hstack([mean, 0 * mean - 0.3]), np.hstack([variance, variance / 4])
    return distribution_of_y(observation, mean, variance, **options)


def brute_force(observation, mean, sd, y):
    """The cdf and log density, on a grid that is fine both over f's spread and around y."""
    f, log_weights = np.array([mean]), np.zeros(1)
    if sd:
        near = y if isinstance(observation, StudentTModel) else np.log(y or 1)
        edges = np.union1d(
            mean + sd * np.linspace(-40, 40, 161), near + 1e-6 * np.sinh(np.linspace(-17, 17, 121))
        )
        nodes, weights = np.polynomial.legendre.leggauss(6)
        half = np.diff(edges)[:, None] / 2
        f = (edges[:-1, None] + half * (1 + nodes)).ravel()
        log_weights = np.log(half * weights).ravel() + stats.norm.logpdf(f, mean, sd)
    law = given(observation, f)
    logs = law.logpmf(y) if hasattr(law.dist, "logpmf") else law.logpdf(y)
    return np.exp(log_weights) @ law.cdf(y), special.logsumexp(logs + log_weights)


@pytest.mark.parametrize("sd", [0.0, 0.3, 3.0])
@pytest.mark.parametrize(
    ("observation", "mean"),
    [
        (StudentTModel(1.0, 1e-3), 2.0),
        (StudentTModel(4.0, 1.0), 2.0),
        (StudentTModel(1e3, 0.1), 2.0),
        (PoissonModel(), -1.0),
        (PoissonModel(), 7.0),
        (NegativeBinomialModel(1e-6), 3.0),
        (NegativeBinomialModel(0.5), 3.0),
        (NegativeBinomialModel(1e3), 3.0),
        (GammaModel(0.03), 1.0),
        (GammaModel(1.0), 1.0),
        (GammaModel(1e8), 1.0),
    ],
    ids=str,
)
def test_cdf_logpdf_and_quantiles_match_brute_force(observation, mean, sd):
    levels = np.array([1e-4, 0.3, 0.95, 1 - 1e-6])
    y = rows(observation, mean, sd).ppf(levels)[0]
    dist = rows(observation, mean, sd, len(y))
    cdf, logpdf = np.transpose([brute_force(observation, mean, sd, value) for value in y])
    assert_allclose(dist.cdf(y), cdf, atol=1e-5, rtol=0)
    assert_allclose(dist.logpdf(y), logpdf, atol=1e-5, rtol=0)
    if isinstance(observation, CountModel):
        assert_array_equal(y, np.round(y))
        assert np.all((dist.cdf(y - 0.5) < levels) & (levels <= dist.cdf(y)))
    else:
        assert_allclose(dist.cdf(y), levels, rtol=1e-6)


@pytest.mark.parametrize(
    ("observation", "sd", "y"),
    [
        (StudentTModel(4.0, 0.01), 1.0, 7.0),
        (StudentTModel(1e3, 1.0), 2.0, 90.0),
        (StudentTModel(3.0, 1.0), 1.0, 1e8),
        (PoissonModel(), 0.3, 2000),
        (PoissonModel(), 3.0, 10**8),
        (NegativeBinomialModel(0.1), 0.3, 2000),
        (GammaModel(50.0), 0.5, 1e-4),
    ],
    ids=str,
)
def test_log_densities_hold_far_into_the_tails(observation, sd, y):
    expected = brute_force(observation, 0.0, sd, y)[1]
    assert_allclose(rows(observation, 0.0, sd).logpdf(y), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("correlation", [0.0, -0.6, 0.99])
@pytest.mark.parametrize(("sd", "log_sd"), [(0.0, 2.0), (1.0, 0.0), (0.2, 0.1), (20.0, 1.0)])
def test_varying_noise_matches_brute_force(sd, log_sd, correlation):
    y, covariance = np.array([-300, -4, 1.01, 2.5, 40]), correlation * sd * log_sd
    variance = np.tile([[sd**2, covariance], [covariance, log_sd**2]], (5, 1, 1))
    dist = distribution_of_y(
        HeteroscedasticModel(joint=variance.ndim == 3), np.tile([1, -0.3], (5, 1)), variance
    )
    z = np.linspace(-60, 60, 12_001)[:, None]
    drift = correlation * sd * bool(log_sd)
    law = stats.norm(1 + drift * z, np.sqrt(sd**2 - drift**2 + np.exp(2 * (log_sd * z - 0.3))))
    log_weights = stats.norm.logpdf(z) + np.log(0.01)
    assert_allclose(dist.cdf(y), np.sum(np.exp(log_weights) * law.cdf(y), axis=0), atol=1e-6)
    assert_allclose(dist.logpdf(y), special.logsumexp(log_weights + law.logpdf(y), 0), atol=1e-5)


@pytest.mark.parametrize("sd", [0.0, 1.0])
@pytest.mark.parametrize("mean", [-4.0, 0.5, 3.0])
@pytest.mark.parametrize("observation", [PoissonModel(), NegativeBinomialModel(3.0)], ids=str)
def test_the_crps_of_counts_is_the_sum_over_them(observation, mean, sd):
    counts, y = np.arange(2500), np.array([-1.5, 0, 1, 2.25, 60])
    cdf = rows(observation, mean, sd, len(counts)).cdf(counts)
    below = np.clip(y[:, None] - counts, 0, 1)
    expected = below @ cdf**2 + (1 - below) @ (1 - cdf) ** 2 + np.maximum(-y, 0)
    assert_allclose(rows(observation, mean, sd, len(y)).crps(y), expected, rtol=1e-3)


@pytest.mark.parametrize("sd", [0.0, 3.0])
@pytest.mark.parametrize(
    "observation",
    [StudentTModel(1.0, 0.1), GammaModel(0.01), GammaModel(40.0), HeteroscedasticModel()],
    ids=str,
)
def test_the_crps_of_amounts_is_the_integral(observation, sd):
    u, y = np.linspace(-9, 20, 600), 1.3
    dist = rows(observation, 0.0, sd, len(u))
    gaps = dist.cdf(y - np.exp(u)) ** 2 + (1 - dist.cdf(y + np.exp(u))) ** 2
    if isinstance(observation, GammaModel):  # The cdf is too steep at 0 for that grid.
        left = special.expit(u) * special.expit(-u) * y * dist.cdf(y * special.expit(-u)) ** 2
        gaps = left / np.exp(u) + (1 - dist.cdf(y + np.exp(u))) ** 2
    expected = integrate.trapezoid(gaps * np.exp(u), u) + gaps[0] * np.exp(u[0])
    assert_allclose(rows(observation, 0.0, sd).crps(y), expected, rtol=1e-3)


def test_noise_far_narrower_than_the_spread_of_f():
    dist, y = rows(PoissonModel(), 14.0, 0.3), 1_500_000
    found = [dist.cdf(y)[0], dist.logpdf(y)[0]]
    assert_allclose(found, brute_force(PoissonModel(), 14.0, 0.3, y), atol=1e-6, rtol=0)


@pytest.mark.parametrize("observation", [StudentTModel(3.0, 1.0), PoissonModel()], ids=str)
def test_a_mixture_of_point_estimates_has_no_tails(observation):
    parts = [rows(observation, mean, 0.0, epistemic=True) for mean in (1.0, 2.0)]
    quantiles = MixedRegressionDistribution(parts, np.array([0.5, 0.5])).ppf([0, 0.2, 0.7, 1])[0]
    assert_allclose(quantiles, np.repeat([part.mean()[0] for part in parts], 2))


def test_a_huge_dispersion_keeps_its_zeros_at_any_mean():
    dist = rows(NegativeBinomialModel(1e3), 800.0, 0.0)
    assert_allclose(dist.cdf(0), np.exp(-(800 + np.log(1e3)) / 1e3))


def test_a_rate_is_scored_by_the_gamma_function():
    dist = rows(PoissonModel(), 1.0, 0.0, 3)
    y = np.array([0.4, 2.5, -1.0])
    assert_allclose(dist.logpdf(y), [*(y - np.e - special.gammaln(y + 1))[:2], -np.inf])


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("epistemic", [False, True])
@pytest.mark.parametrize("observation", KINDS, ids=str)
def test_every_summary_matches_draws(observation, epistemic, mixed):
    dist = rows(observation, 1.0, 0.4, epistemic=epistemic)
    if mixed:
        dist = MixedRegressionDistribution(
            [dist, rows(observation, 2.5, 0.1, epistemic=epistemic)], np.array([7.0, 3.0])
        )
    draws = dist.sample(100_000, random_state=0)[0]
    assert_allclose([dist.mean()[0], dist.std()[0]], [draws.mean(), draws.std()], rtol=0.025)
    assert_allclose(dist.ppf([0.2, 0.9])[0], np.quantile(draws, [0.2, 0.9]), rtol=0.05, atol=0.02)
    assert_allclose(dist.cdf(2.0), np.mean(draws <= 2), atol=0.005)
    score = np.abs(draws - 2).mean() - np.abs(draws - np.roll(draws, 1)).mean() / 2
    assert_allclose(dist.crps(2.0), score, rtol=0.03)
    assert (dist.epistemic_std() == dist.std()) == epistemic
    assert isinstance(dist, RegressionDistribution)
    assert repr(dist).endswith("1 rows)")


@pytest.mark.parametrize(
    "observation",
    [
        *KINDS,
        StudentTModel(0.3, 1e-6),
        NegativeBinomialModel(1e-8),
        NegativeBinomialModel(1e3),
        GammaModel(1e-2),
        GammaModel(1e10),
    ],
    ids=str,
)
def test_extreme_rows_stay_orderly_and_leave_the_others_alone(observation):
    mean, sd = np.array([1, -800, -30, 50, 800, 0, 0]), np.array([0.5, 1, 0, 1e-9, 5, 10, 30])
    dist, alone = rows(observation, mean, sd), rows(observation, 1.0, 0.5)
    calls = [("ppf", [0, 1e-9, 0.05, 0.5, 0.95, 1]), ("crps", 2.0), ("std",), ("mean",)]
    calls += [(name, y) for name in ("cdf", "logpdf") for y in (-np.inf, 0, 3, 1e30)]
    for name, *arguments in calls:
        result = getattr(dist, name)(*arguments)
        assert not np.isnan(result).any(), name
        assert_allclose(result[:1], getattr(alone, name)(*arguments), rtol=1e-9)
        if name == "ppf":
            assert np.all(result[:, 1:] >= result[:, :-1])
    assert not np.isnan(dist.sample(5, 0)).any()


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_loss_gives_only_the_prediction_s_own_uncertainty(link):
    loss = CustomModel(link=link)
    law = stats.lognorm(0.5, scale=np.e) if link == "log" else stats.norm(1, 0.5)
    own, single = rows(loss, 1.0, 0.5, epistemic=True), rows(loss, 1.0, 0.5)
    assert_allclose(own.ppf([0, 0.1, 1])[0], law.ppf([0, 0.1, 1]))
    assert_allclose(own.logpdf(2.0), law.logpdf(2.0))
    for dist in (single, MixedRegressionDistribution([single, single], np.array([0.5, 0.5]))):
        assert_allclose([dist.mean()[0], dist.epistemic_std()[0]], [law.mean(), law.std()])
        for name in ("std", "cdf", "ppf", "logpdf", "crps", "interval", "sample"):
            arguments = () if name in ("std", "interval", "sample") else (0.5,)
            with pytest.raises(ValueError, match=r"defines only a loss.*epistemic=True"):
                getattr(dist, name)(*arguments)


@pytest.mark.parametrize("device", ["strict", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("observation", KINDS, ids=str)
def test_a_device_gives_numpy_s_results(observation, device):
    place = Device(array_api_strict, array_api_strict.Device("device1"))
    if device == "cuda" and (place := resolve_device("auto", None)).is_host:
        pytest.skip("No GPU, or no CuPy.")
    k = 1 + isinstance(observation, HeteroscedasticModel)
    mean = np.array([[1.0, 0.2], [3.0, -1.0]])[:, :k]
    variance = np.array([[[0.01, 0.01], [0.01, 0.1]], [[0.5, 0.0], [0.0, 0.0]]])[:, :k, :k]
    variance = variance if k == 2 else variance[:, 0]
    observation = HeteroscedasticModel(joint=True) if k == 2 else observation

    def results(mean, variance):
        dist = MixedRegressionDistribution(
            [distribution_of_y(observation, mean, variance)], np.ones(1), "float32"
        )
        own = distribution_of_y(observation, mean, variance, epistemic=True)
        outputs, rng = mean[..., None], np.random.default_rng(0)
        found = [dist.mean(), dist.std(), dist.epistemic_std(), dist.ppf([0, 0.5]), dist.cdf(2)]
        if isinstance(observation, StudentTModel) or observation == PoissonModel():
            found.append(dist.crps(2))  # The others take the same paths, slowly on this device.
        found += [dist.logpdf(2), dist.sample(2, 0), own.ppf(0.3), own.logpdf(2)]
        return [
            *found,
            draws_of_y(observation, outputs, None),
            draws_of_y(observation, outputs, rng),
        ]

    moved = results(place.move(mean), place.move(variance))
    for ours, expected in zip(moved, results(mean, variance), strict=True):
        assert device_of(ours) == place
        assert to_host(ours).dtype == expected.dtype
        assert_allclose(to_host(ours), expected, rtol=1e-6)
