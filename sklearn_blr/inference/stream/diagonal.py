"""Continue a stream whose linear model has a diagonal covariance.

A diagonal site treats the weights as independent. After a change of the prior or the noise, each
weight would move as if the others stayed still, so correlated weights would overshoot together. The
recent rows are therefore fitted with the hyperparameters fixed. The hyperparameters are updated
afterwards, which changes the posterior's precision but not its mean.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DiagonalMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.fit import fit_quietly
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters, part_way
from sklearn_blr.inference.problem import Problem
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, FitResult, PriorValues


def fit_diagonal(problem: Problem, start: FitResult, *, is_last: bool) -> FitResult:
    """Fit a stream's recent rows with the hyperparameters fixed at those of `start`.

    `is_last` says that these rows are about to be discarded. Only then are the hyperparameters
    updated, because the same rows would otherwise count more than once.
    """
    earlier = start.mode
    noise = problem.noise.value
    if problem.noise.is_learnt:
        noise = earlier.likelihood.noise.value
    values = {
        "prior_precisions": np.maximum(
            earlier.prior.precisions
            - np.resize(problem.prior.fixed, earlier.prior.precisions.size),
            0.0,
        ),
        "prior_mean": earlier.prior.mean,
        "noise_precision": noise,
    }
    settings = replace(problem.settings, prior="gaussian", groups=None, terms=None)
    plain = replace(problem, settings=settings)
    component = fit_quietly(plain.fixed_at(values), start).mode.with_diagnostics(elbo=None)
    likelihood = problem.likelihood.with_values(component.likelihood.values)
    component = replace(
        component,
        likelihood=likelihood.with_noise(noise, earlier.likelihood.noise_dof),
        prior=replace(
            component.prior, reported=earlier.prior.reported, scales=earlier.prior.scales
        ),
    )
    return problem.result(
        _with_updated_hyperparameters(problem, component) if is_last else component
    )


def _with_updated_hyperparameters(problem: Problem, component: Component) -> Component:
    """Return the component with new hyperparameters and the same mean.

    The prior's scale takes half of MacKay's update. The noise variance is averaged over all rows of
    the stream.
    """
    q, site, prior, rows = component.gaussian, component.data_site, component.prior, problem.rows
    assert site is not None
    if problem.prior.scale.is_learnt and not problem.settings.has_hierarchy:
        shrunk = np.resize(problem.prior.shrunk, q.mean.shape)
        old = prior.scales[SHARED_SCALE]
        count = effective_parameters(old * shrunk, q.variance)[shrunk > 0].sum()
        best = problem.prior.scale.best(float(shrunk @ q.mean**2) / 2 + 1e-100, count)
        scale = part_way(old, best, 0.5)
        reported = np.asarray(scale * problem.prior.unit)
        prior = PriorValues(
            problem.prior.precisions_at(scale), {SHARED_SCALE: scale}, reported, prior.mean
        )
    noise, dof = component.likelihood.noise.value, component.likelihood.noise_dof
    if problem.noise.is_learnt:
        model = LinearModel(problem.scaling.design.to(rows.device), problem.likelihood)
        earlier_energy = (problem.total_weight - rows.total_weight) / noise / 2
        noise = problem.noise.best(
            (model.data_term(q, rows).loss + earlier_energy) / problem.temperature
        )
    # The site's gradient is set to cancel the new prior's, so that the mean stays where it is.
    data_scale = noise / problem.temperature
    precisions = np.resize(prior.precisions, q.mean.shape)
    prior_gradient = precisions * (q.mean if prior.mean is None else q.mean - prior.mean)
    curvature = site.curvature.without_negatives()
    precision = DiagonalMatrix(precisions + data_scale * curvature.diagonal())
    return replace(
        component,
        q=Gaussian(q.mean, precision.factorize().compact()),
        prior=prior,
        data_site=DataSite(q.mean, site.loss, prior_gradient / data_scale, curvature),
        likelihood=component.likelihood.with_noise(
            noise, dof and max(dof, problem.noise.count / 2)
        ),
    )
