"""Tables for the likelihoods of trials, shares, ranks, times and zeros, with SciPy's densities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit, logsumexp

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Censored, ZeroInflated

SLOPES, INTERCEPT = np.array([0.6, -0.4]), 0.3


class Tweedie(NamedTuple):
    """A Poisson sum of gammas, term by term."""

    mean: np.ndarray
    power: float
    dispersion: float

    def parts(self):
        power, dispersion = self.power, self.dispersion
        count = self.mean ** (2 - power) / (dispersion * (2 - power))
        return count, (2 - power) / (power - 1), dispersion * (power - 1) * self.mean ** (power - 1)

    def rvs(self, random_state):
        count, shape, scale = self.parts()
        return random_state.gamma(shape * random_state.poisson(count), scale)

    def logpdf(self, y):
        (count, shape, scale), k = self.parts(), np.arange(1, 25)[:, None]
        densities = stats.gamma.logpdf(np.maximum(y, 1e-300), k * shape, scale=scale)
        return np.where(y > 0, logsumexp(stats.poisson.logpmf(k, count) + densities, 0), -count)

    def cdf(self, y):
        (count, shape, scale), k = self.parts(), np.arange(1, 40)[:, None]
        masses = stats.poisson.pmf(k, count) * stats.gamma.cdf(y, k * shape, scale=scale)
        return np.exp(-count) + masses.sum(axis=0)


class Inflated(NamedTuple):
    counts: object
    chance: np.ndarray

    def rvs(self, random_state):
        is_counted = random_state.random(len(self.chance)) > self.chance
        return self.counts.rvs(random_state=random_state) * is_counted

    def logpmf(self, y):
        return np.log(self.chance * (y == 0) + (1 - self.chance) * self.counts.pmf(y))

    def cdf(self, y):
        return self.chance + (1 - self.chance) * self.counts.cdf(y)


class Ranks(NamedTuple):
    f: np.ndarray
    cuts: list

    def rvs(self, random_state):
        return np.digitize(self.f + random_state.logistic(size=len(self.f)), self.cuts)

    def logpmf(self, y):
        cuts = np.array([-np.inf, *self.cuts, np.inf])
        return np.log(expit(cuts[y + 1] - self.f) - expit(cuts[y] - self.f))


class Outcome(NamedTuple):
    likelihood: object
    # y's distribution, from the output f, the table and the other parameters, which are unbounded.
    given: Callable
    others: tuple
    reserved: str | None = None  # the parameter that names the table's third column

    def estimator(self, **parameters):
        kind = BLRClassifier if self.likelihood == "ordinal" else BLRRegressor
        return kind(self.likelihood, **({self.reserved: 2} if self.reserved else {}), **parameters)

    def table(self, n_rows, seed=0):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((n_rows, 2)) @ [[1, 0.5], [0, 1]]
        if self.reserved:
            X = np.c_[X, rng.integers(1, 9, n_rows)]
        y = self.distribution(X, [*SLOPES, INTERCEPT, *self.others]).rvs(random_state=rng)
        return X, censored(y, rng) if isinstance(self.likelihood, Censored) else y

    def distribution(self, X, parameters):
        return self.given(X[:, :2] @ parameters[:2] + parameters[2], X, *parameters[3:])

    def log_likelihoods(self, X, y, parameters):
        given = self.distribution(X, parameters)
        if y.ndim == 1:
            return given.logpmf(y) if hasattr(given, "logpmf") else given.logpdf(y)
        low, high = y.T
        mass = np.where(low == high, 1.0, given.sf(low) - given.sf(high))
        return np.where(low == high, given.logpdf(low), np.log(mass))


def censored(y, rng):
    """Rows are seen, open on either side, or between two of y's own quantiles."""
    edges = np.r_[-np.inf, np.quantile(y, [0.15, 0.4, 0.6]), np.inf]
    bins = np.digitize(y, edges)
    return np.where(rng.random((len(y), 1)) < 0.5, y[:, None], np.c_[edges[bins - 1], edges[bins]])


def _beta(f, X, log_precision):
    return stats.beta(np.exp(log_precision) * expit(f), np.exp(log_precision) * expit(-f))


def _weibull(f, X, log_shape):
    return stats.weibull_min(np.exp(log_shape), scale=np.exp(f))


def _log_normal(f, X, log_std):
    return stats.lognorm(np.exp(log_std), scale=np.exp(f))


def _negative_binomial(mean, log_size):
    return stats.nbinom(np.exp(log_size), expit(log_size - np.log(mean)))


OUTCOMES = {
    "binomial": Outcome(
        "binomial", lambda f, X: stats.binom(X[:, 2].astype(int), expit(f)), (), "exposure_col"
    ),
    "beta": Outcome("beta", _beta, (2.5,)),
    "weibull": Outcome("weibull", _weibull, (0.4,)),
    "log_normal": Outcome("log_normal", _log_normal, (-0.5,)),
    "tweedie": Outcome(
        "tweedie", lambda f, X, p, d: Tweedie(np.exp(f), 1 + expit(p), np.exp(d)), (0.0, 0.6)
    ),
    "ordinal": Outcome(
        "ordinal", lambda f, X, a, b: Ranks(f, [-np.exp(a), 0.0, np.exp(b)]), (0.0, 0.4)
    ),
    "zero_poisson": Outcome(
        ZeroInflated("poisson"),
        lambda f, X, *w: Inflated(stats.poisson(X[:, 2] * np.exp(f)), _chance(X, w)),
        (0.5, 0.0, -0.7),
        "exposure_col",
    ),
    "zero_negative_binomial": Outcome(
        ZeroInflated("negative_binomial"),
        lambda f, X, *w: Inflated(_negative_binomial(X[:, 2] * np.exp(f), w[3]), _chance(X, w)),
        (0.5, 0.0, -0.7, 1.2),
        "exposure_col",
    ),
    "weighted": Outcome(
        "gaussian",
        lambda f, X, s: stats.norm(f, np.exp(s) / X[:, 2] ** 0.5),
        (0.5,),
        "precision_col",
    ),
    "offset": Outcome("poisson", lambda f, X: stats.poisson(np.exp(f + X[:, 2])), (), "offset_col"),
    "censored_weibull": Outcome(Censored("weibull"), _weibull, (0.4,)),
    "censored_log_normal": Outcome(Censored("log_normal"), _log_normal, (-0.5,)),
    "censored_beta": Outcome(Censored("beta"), _beta, (2.5,)),
    "censored_gaussian": Outcome(
        Censored("gaussian"), lambda f, X, s: stats.norm(f, np.exp(s)), (0.0,)
    ),
    "censored_gamma": Outcome(
        Censored("gamma"), lambda f, X, s: stats.gamma(np.exp(s), scale=np.exp(f - s)), (1.0,)
    ),
}


def _chance(X, weights):
    return expit(X[:, :2] @ weights[:2] + weights[2])


def assert_same_posterior(model, other, tolerance):
    """The slopes differ by at most this many sds, and their sds by at most this share."""
    assert np.abs((model.coef_ - other.coef_) / other.coef_std_).max() <= tolerance
    assert np.abs(model.coef_std_ / other.coef_std_ - 1).max() <= tolerance
