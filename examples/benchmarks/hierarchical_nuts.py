"""The estimators' default hierarchical model in NumPyro, written without calling the library.

The model is stated for centred and scaled columns, and for a standardised y if the link is the
identity. The shrunk weights are normal, and their sd, or each group's, is half-Student-t with 4
degrees of freedom and scale 1.
"""

from __future__ import annotations

import time
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as distributions
from hierarchical_tables import Table
from jax import numpy as jnp
from jax.scipy.special import gammaln
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy.linalg import helmert
from scipy.special import expit, softmax

N_WARMUP, N_DRAWS = 1500, 20_000
# Short steps avoid divergences in the funnel of an sd, and at the wall that separable classes make.
ACCEPTANCE, HIGH_ACCEPTANCE = 0.9, 0.98
LEVELS = {"low": 0.05, "median": 0.5, "high": 0.95}
WEAK_SD = 10.0  # of an intercept or an unshrunk weight whose prior is not flat
IDENTITY_LINK = ("gaussian", "student_t", "heteroscedastic")
FLAT_INTERCEPT = ("gaussian", "student_t", "gamma")
FLAT_UNSHRUNK = ("gaussian", "student_t")
DF_BOUNDS = 3.0, 1000.0  # The other hyperparameters' bounds are too far out to matter here.

numpyro.enable_x64()


def _flat(name: str, shape: tuple[int, ...]) -> Any:
    return numpyro.sample(
        name, distributions.ImproperUniform(distributions.constraints.real, (), shape)
    )


def _hyperparameter(name: str, value: Any) -> Any:
    return numpyro.deterministic(f"hyperparameter {name}", value)


def _weights(table: Table, n_outputs: int) -> Any:
    """Sample the weights (outputs, features + 1) of the scaled problem, with the intercept last."""
    labels = table.groups or ["weights"] * table.X.shape[1]
    half_t = distributions.FoldedDistribution(distributions.StudentT(4.0))
    sds = {
        label: _hyperparameter(label, numpyro.sample(f"sd {label}", half_t))
        for label in dict.fromkeys(labels)
        if label is not None
    }
    is_shrunk = np.array([label is not None for label in labels] + [False])
    is_flat = ~is_shrunk & (table.likelihood in FLAT_UNSHRUNK)
    is_flat[-1] = table.likelihood in FLAT_INTERCEPT
    sd = jnp.array([sds.get(label, WEAK_SD) for label in labels] + [WEAK_SD])
    unit = 1.0 if table.centered else jnp.where(is_shrunk, sd, 1.0)
    free = _flat("free", (n_outputs, len(labels) + 1))
    numpyro.factor("prior", distributions.Normal(0, sd / unit).log_prob(free) * ~is_flat)
    return numpyro.deterministic("weights", free * unit)


def _log_likelihood(likelihood: str, outputs: Any, y: Any) -> Any:
    """Sample the likelihood's own hyperparameters, and return each row's log density."""
    f = outputs[:, 0]
    if likelihood == "logistic" and outputs.shape[1] == 1:
        return -jnp.logaddexp(0, (1 - 2 * y) * f)
    if likelihood == "logistic":
        return jax.nn.log_softmax(outputs) * np.eye(outputs.shape[1])[y]
    if likelihood == "poisson":
        return y * f - jnp.exp(f)
    if likelihood == "heteroscedastic":
        return distributions.Normal(f, jnp.exp(outputs[:, 1])).log_prob(y)
    if likelihood == "gaussian":
        variance = numpyro.sample("variance", distributions.Gamma(0.25, rate=1 / 8))
        return distributions.Normal(f, _hyperparameter("scale", jnp.sqrt(variance))).log_prob(y)
    half_cauchy = numpyro.sample("half_cauchy", distributions.HalfCauchy(1.0))
    if likelihood == "student_t":
        bounds = distributions.constraints.interval(*DF_BOUNDS)
        df = numpyro.sample("df", distributions.ImproperUniform(bounds, (), ()))
        numpyro.factor("df's prior", distributions.Gamma(2.0, rate=0.1).log_prob(df))
        df, scale = _hyperparameter("df", df), _hyperparameter("scale", half_cauchy)
        return distributions.StudentT(df, f, scale).log_prob(y)
    if likelihood == "gamma":
        shape = _hyperparameter("shape", half_cauchy**2)
        return distributions.Gamma(shape, rate=shape / jnp.exp(f)).log_prob(y)
    # This is the negative binomial. NumPyro's own density is far slower.
    dispersion = _hyperparameter("dispersion", half_cauchy**2)
    r, odds = 1 / dispersion, dispersion * jnp.exp(f)
    return y * jnp.log(odds) - (y + r) * jnp.log1p(odds) + gammaln(y + r) - gammaln(r)


def _output_basis(table: Table) -> Any:
    """Return the matrix that maps the sampled outputs to the reported ones.

    K classes' weights are independent with one sd, so their K - 1 orthonormal contrasts are too.
    Softmax sees only those, and mapping them back gives weights that are centred over the classes.
    """
    if table.is_for_classes and table.y.max() > 1:
        return helmert(table.y.max() + 1).T
    return np.eye(2 if table.likelihood == "heteroscedastic" else 1)


def _quantiles(draws: Any) -> dict[str, Any]:
    return dict(zip(LEVELS, np.quantile(draws, list(LEVELS.values()), axis=0), strict=True))


def _probabilities(weights: Any, design: Any) -> dict[str, Any]:
    """Summarise each row's probabilities (rows, classes), or only the second of two classes."""
    rows = []
    for row in design:
        logits = weights @ row
        draws = expit(logits) if logits.shape[1] == 1 else softmax(logits, axis=1)
        rows.append([draws.mean(axis=0), *np.quantile(draws, [0.05, 0.95], axis=0)])
    return dict(zip(("mean", "low", "high"), np.swapaxes(rows, 0, 1), strict=True))


def _rounded(summaries: Any) -> Any:
    """Convert to JSON's types, with six significant digits."""
    if isinstance(summaries, dict):
        return {key: _rounded(value) for key, value in summaries.items()}
    if np.ndim(summaries):
        return [_rounded(value) for value in summaries]
    return float(f"{summaries:.6g}")


def nuts_summaries(table: Table) -> dict[str, Any]:
    """Run one long chain, and summarise it in the units and the order that `summary` uses."""
    X, basis = table.X.to_numpy(), _output_basis(table)
    center = X.mean(axis=0)
    is_two_valued, nonzero = table.X.nunique().to_numpy() == 2, np.mean(X != 0, axis=0)
    scale = np.where(is_two_valued, np.ptp(X, axis=0), X.std(axis=0))
    if (is_rare := (nonzero < 0.5) & ~is_two_valued).any():
        shares = nonzero[is_rare]
        sizes = np.sqrt(np.mean(X[:, is_rare] ** 2, axis=0) / shares)
        as_words = (shares / np.exp(np.log(shares).mean())) ** 0.2
        fewness = (shares >= 0.02) / (1 + (shares.size / 10) ** 2)
        scale[is_rare] = sizes * shares ** (fewness / 2) * as_words ** (1 - fewness)
    design = np.column_stack([(X - center) / scale, np.ones(len(X))])
    is_scaled = table.likelihood in IDENTITY_LINK
    y_center, y_scale = (table.y.mean(), table.y.std()) if is_scaled else (0, 1)
    y = (table.y - y_center) / y_scale if is_scaled else table.y

    def model() -> None:
        outputs = design @ (basis @ _weights(table, basis.shape[1])).T
        numpyro.factor("y", _log_likelihood(table.likelihood, outputs, y))

    start = time.perf_counter()
    acceptance = HIGH_ACCEPTANCE if table.is_separable or table.groups else ACCEPTANCE
    kernel = NUTS(model, dense_mass=True, target_accept_prob=acceptance)
    mcmc = MCMC(kernel, num_warmup=N_WARMUP, num_samples=N_DRAWS, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = {name: np.asarray(values) for name, values in mcmc.get_samples().items()}
    seconds = time.perf_counter() - start

    scaled = basis @ draws["weights"]
    slopes = scaled[..., :-1] / scale
    weights = np.dstack([slopes, scaled[..., -1] - slopes @ center])
    weights[:, 0] *= y_scale
    weights[:, 0, -1] += y_center
    if table.likelihood == "heteroscedastic":
        weights[:, 1, -1] += np.log(y_scale)
    weights = weights.reshape(N_DRAWS, -1)

    # A heteroscedastic model's two outputs share one sd, which therefore has no unit.
    unit = 1.0 if table.likelihood == "heteroscedastic" else y_scale
    learnt = {
        name.removeprefix("hyperparameter "): values * (1 if name == "hyperparameter df" else unit)
        for name, values in draws.items()
        if name.startswith("hyperparameter ")
    }
    summaries = {
        "weights": _quantiles(weights) | {"mean": weights.mean(axis=0), "std": weights.std(axis=0)},
        "hyperparameters": {
            name: _quantiles(values) | {"log_std": np.log(values).std()}
            for name, values in learnt.items()
        },
    }
    if table.is_for_classes:
        probabilities = _probabilities(scaled, design)
        summaries["probabilities"] = {key: value.round(4) for key, value in probabilities.items()}
    chain = np.column_stack([weights, *map(np.log, learnt.values())])
    return _rounded(summaries) | {
        "draws": N_DRAWS,
        "divergences": int(mcmc.get_extra_fields()["diverging"].sum()),
        "least_ess": int(effective_sample_size(chain[None]).min()),
        "seconds": round(seconds, 1),
    }
