"""Go on from a linear model's diagonal site.

Such a site takes every weight to answer a change of prior or noise on its own. Correlated weights
would all answer together, and overshoot. So a fit holds the hyperparameters, and afterwards they
change the posterior's precision but not its mean.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.families.covariance import DiagonalCovariance
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.hyperpriors import HalfCauchy
from sklearn_blr.result import Fitted


def fit_diagonal(problem: Problem, settings: Settings, previous: Fitted, *, tunes: bool) -> Fitted:
    """Only the last fit of some rows `tunes`, or they would count more than once."""
    shrunk = np.maximum(previous.prior_precisions - problem.fixed, 0.0)
    noise = previous.likelihood.noise.value if problem.noise.hyperprior else problem.noise.value
    held = problem.holding(shrunk, previous.prior_center, noise)
    plain = replace(settings, prior="gaussian", groups=None)
    fitted = fit(held, plain, previous)
    likelihood = problem.likelihood.with_values(fitted.likelihood.values)
    fitted = replace(
        fitted,
        likelihood=likelihood.with_noise(noise, previous.likelihood.noise_dof),
        prior_precision=previous.prior_precision,
        prior_strengths=previous.prior_strengths,
        elbo=None,
    )
    return _tuned(fitted, problem, settings) if tunes else fitted


def _tuned(fitted: Fitted, problem: Problem, settings: Settings) -> Fitted:
    """Half of MacKay's update for one precision, and the noise's average over all rows."""
    site, mean, noise, rows = (
        fitted.data_site,
        fitted.mean,
        fitted.likelihood.noise.value,
        problem.rows,
    )
    assert site is not None
    if problem.learns_prior and not settings.has_hierarchy:
        shrunk, old = np.resize(problem.shrunk, mean.shape), fitted.prior_strengths["layer_1"]
        determined = np.maximum(1 - old * shrunk * fitted.covariance.diagonal(), 0)[
            shrunk > 0
        ].sum()
        new = math.sqrt(old * HalfCauchy().best(float(shrunk @ mean**2) / 2 + 1e-100, determined))
        fitted = replace(
            fitted,
            prior_precisions=problem.fixed + new * problem.shrunk,
            prior_strengths={"layer_1": new},
            prior_precision=np.asarray(new * problem.prior_unit),
        )
    if problem.noise.hyperprior:
        own = (
            LinearModel(problem.scaling.design.to(rows.device), problem.likelihood)
            .site(fitted.q, rows)
            .loss
        )
        energy = own + (problem.total_weight - rows.total_weight) / noise / 2
        noise = problem.noise.best(energy / settings.temperature)
    strength, precisions = (
        noise / fitted.loss_divisor,
        np.resize(fitted.prior_precisions, mean.shape),
    )
    pull = precisions * (mean if fitted.prior_center is None else mean - fitted.prior_center)
    curvature, dof = site.curvature.without_negatives(), fitted.likelihood.noise_dof
    return replace(
        fitted,
        covariance=DiagonalCovariance((precisions + strength * curvature.diagonal()) ** -0.5),
        data_site=DataSite(mean, site.loss, pull / strength, curvature),
        likelihood=fitted.likelihood.with_noise(noise, dof and max(dof, problem.noise.count / 2)),
    )
