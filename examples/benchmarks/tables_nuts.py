"""Counts, amounts and probit on small tables, beside long NUTS runs (NumPyro)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as distributions
from common import run_parts, table
from jax import numpy as jnp
from jax.scipy.special import gammaln, log_ndtr
from numpyro.infer import MCMC, NUTS
from sklearn.base import clone
from tables_accuracy import DISPERSION, SHAPE, glm_table

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gamma, NegativeBinomial, Poisson, Probit

N_ROWS, N_FEATURES, N_TABLES, N_DRAWS = 80, 5, 3, 5000

numpyro.enable_x64()


def sample(family: str, parameter: float | None, X: Any, y: Any) -> Any:
    """Draws (draws, tables, features + 1) for a stack of tables, under the estimator's priors.

    A dispersion or a shape that is `None` is sampled. One chain serves all tables, to compile once.
    """
    center, zeros = X.mean(axis=1, keepdims=True), np.zeros((len(X), 1))
    flat = distributions.ImproperUniform(distributions.constraints.real, zeros.shape, ())

    def model() -> None:
        level = numpyro.sample(
            "level", flat if family == "gamma" else distributions.Normal(zeros, 10)
        )
        slopes = numpyro.sample("slopes", distributions.Normal(0 * center, 1))
        f = level + jnp.vecdot(X - center, slopes)
        intercept = level - jnp.vecdot(center, slopes)
        numpyro.deterministic("weights", jnp.hstack([slopes[:, 0], intercept]))
        if family == "probit":
            numpyro.factor("y", log_ndtr((2 * y - 1) * f))
        elif family == "poisson":
            numpyro.sample("y", distributions.Poisson(jnp.exp(f)), obs=y)
        else:
            value = parameter or numpyro.sample("root", distributions.HalfCauchy(1 + zeros)) ** 2
            if family == "gamma":
                numpyro.sample("y", distributions.Gamma(value, value / jnp.exp(f)), obs=y)
            else:
                r, odds = 1 / value, value * jnp.exp(f)  # NumPyro's own density is far slower.
                terms = y * jnp.log(odds) - (y + r) * jnp.log1p(odds)
                numpyro.factor("y", terms + gammaln(y + r) - gammaln(r))

    mcmc = MCMC(
        NUTS(model, dense_mass=True), num_warmup=500, num_samples=N_DRAWS, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    return np.asarray(mcmc.get_samples()["weights"])


def small(_: Path | None) -> None:
    cases = (
        ("poisson", Poisson(), None),
        ("negative_binomial", NegativeBinomial(DISPERSION), DISPERSION),
        ("negative_binomial", NegativeBinomial(), None),
        ("gamma", Gamma(SHAPE), SHAPE),
        ("gamma", Gamma(), None),
        ("probit", Probit(), None),
    )

    def rows() -> Iterator[Any]:
        for family, likelihood, parameter in cases:
            estimator = BLRClassifier if family == "probit" else BLRRegressor
            model = estimator(likelihood, prior_precision=1, standardize=False)
            tables = [glm_table(family, N_ROWS, N_FEATURES, seed) for seed in range(N_TABLES)]
            ours = [clone(model).fit(X, y).posterior_ for X, y in tables]
            draws = sample(family, parameter, *map(np.array, zip(*tables, strict=True)))
            gaps = ([q.mean for q in ours] - draws.mean(axis=0)) / draws.std(axis=0)
            ratios = [q.std for q in ours] / draws.std(axis=0)
            yield likelihood, np.abs(gaps).max(), f"{np.min(ratios):.3f} to {np.max(ratios):.3f}"

    print(f"{N_TABLES} tables of {N_ROWS} x {N_FEATURES}, {N_DRAWS:,} draws. Target: 0.1 sd.\n")
    table(["likelihood", "largest gap, in sds", "our sd over NUTS's"], rows())


if __name__ == "__main__":
    run_parts(__doc__, {"small": small})
