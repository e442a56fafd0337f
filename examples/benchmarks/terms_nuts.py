"""The estimators' default mixed model in NumPyro, written without calling the library.

Each sd is half-Student-t with 4 degrees of freedom, in units of the size of its term. A slope's
column is centred at the mean of its distinct values, and the correlation there is uniform. The
other priors are those of hierarchical_nuts.py.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as distributions
from hierarchical_nuts import WEAK_SD, _log_likelihood, _quantiles, _rounded
from jax import numpy as jnp
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from terms_tables import Mixed

N_DRAWS = 20_000
_FLAT_SD = 1e3  # On a standardised y, this is as good as a flat prior.


def _group_outputs(case: Mixed, column: str, y_scale: float) -> Any:
    """Sample one group's weights, and return what they add to each row's output."""
    labels, level = np.unique(case.X[column], return_inverse=True)
    half_t = distributions.FoldedDistribution(distributions.StudentT(4.0))
    normal = distributions.Normal().expand([labels.size])
    first, std = numpyro.sample(f"first {column}", normal), numpyro.sample(f"sd {column}", half_t)
    if (slope := case.groups[column]) is None:
        numpyro.deterministic(f"hyperparameter {column}", std * y_scale)
        return (std * first)[level]
    center = np.unique(case.X[slope]).mean()
    x = case.X[slope].to_numpy() - center
    slope_std = numpyro.sample(f"sd {column} slope", half_t) / np.sqrt(np.mean(x**2))
    correlation = numpyro.sample(f"correlation {column}", distributions.Uniform(-1, 1))
    rest = jnp.sqrt(1 - correlation**2)
    slopes = slope_std * (correlation * first + rest * numpyro.sample(f"second {column}", normal))
    at_zero = jnp.hypot(std - center * slope_std * correlation, center * slope_std * rest)
    for name, value in {
        column: at_zero * y_scale,
        f"{column}: {slope}": slope_std * y_scale,
        f"{column}: corr(intercept, {slope})": (std * correlation - center * slope_std) / at_zero,
    }.items():
        numpyro.deterministic(f"hyperparameter {name}", value)
    return (std * first)[level] + slopes[level] * x


def sampler(case: Mixed, n_draws: int = N_DRAWS, acceptance: float = 0.9) -> MCMC:
    """Return one chain that is ready to run."""
    X, y = case.X[case.fixed].to_numpy(float), np.asarray(case.y, dtype=float)
    is_gaussian = case.likelihood == "gaussian"
    y_center, y_scale = (y.mean(), y.std()) if is_gaussian else (0.0, 1.0)
    center = X.mean(axis=0)
    scale = np.where(case.X[case.fixed].nunique() == 2, np.ptp(X, axis=0), X.std(axis=0))
    design = np.column_stack([(X - center) / scale, np.ones(len(X))])

    def model() -> None:
        prior = distributions.Normal(0, _FLAT_SD if is_gaussian else WEAK_SD)
        scaled = numpyro.sample("scaled", prior.expand([design.shape[1]]))
        slopes = y_scale * scaled[:-1] / scale
        intercept = y_center + y_scale * scaled[-1] - slopes @ center
        numpyro.deterministic("weights", jnp.append(slopes, intercept))
        outputs = design @ scaled + sum(_group_outputs(case, g, y_scale) for g in case.groups)
        target = (y - y_center) / y_scale
        numpyro.factor("y", _log_likelihood(case.likelihood, outputs[:, None], target))

    kernel = NUTS(model, target_accept_prob=acceptance)
    return MCMC(kernel, num_warmup=1000, num_samples=n_draws, progress_bar=False)


def nuts_summaries(case: Mixed) -> dict[str, Any]:
    """Summarise the fixed weights, with the intercept last, and the hyperparameters."""
    mcmc = sampler(case)
    mcmc.run(jax.random.key(0))
    draws = {name: np.asarray(values) for name, values in mcmc.get_samples().items()}
    if case.likelihood == "gaussian":
        draws["hyperparameter scale"] = draws["hyperparameter scale"] * np.std(np.asarray(case.y))
    learnt = {
        name.removeprefix("hyperparameter "): (np.arctanh if "corr(" in name else np.log)(values)
        for name, values in draws.items()
        if name.startswith("hyperparameter ")
    }
    chain = np.column_stack([draws["weights"], *learnt.values()])
    summaries = {
        "weights": _quantiles(draws["weights"]) | {"std": draws["weights"].std(axis=0)},
        "logs": {name: _quantiles(logs) | {"std": logs.std()} for name, logs in learnt.items()},
    }
    return _rounded(summaries) | {"least_ess": int(effective_sample_size(chain[None]).min())}
