"""MacKay's fixed-point update of a precision.

EM sets a precision to ``count / E[sum of squares]``. It converges slowly when the rows determine
few of the weights. MacKay's update has the same fixed point and is much faster. It takes the
squares at q's mean, and counts only the *effective* number of them. `Precision.best` does that last
step, under the precision's hyperprior.
"""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, namespace
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.objective import Evaluation, Objective, Scales, SearchDirection, Update

# A look-ahead multiplies or divides a precision by at most this factor, because it is only a linear
# estimate.
_MAX_LOOK_AHEAD = 3.0
# The least curvature of minus the log evidence, in the log of a precision. MacKay's estimate of
# that curvature vanishes with q's mean, but the true one does not. This floor is half of what one
# well-determined weight gives.
_LEAST_CURVATURE = 0.25


def effective_parameters(prior_precisions: Array, variances: Array) -> Array:
    """Return how far the rows, and not the prior, determine each weight: from 0 to 1.

    The sum over the weights is MacKay's effective number of parameters.
    """
    return namespace(variances).maximum(1 - prior_precisions * variances, 0.0)


def part_way(old: float, new: float, rate: float) -> float:
    """Return the precision that lies the share `rate` of the way to `new`, on a log scale."""
    return old ** (1 - rate) * new**rate


def updated_scales(
    prior: GaussianPrior, squares: Array, counts: Array, rate: float
) -> GaussianPrior:
    """Move each learnt scale of the prior `part_way` to the one that best explains `squares`.

    Expected squares that count once each give EM. The squares of the mean, with the
    `effective_parameters` as `counts`, give MacKay's update.
    """
    if not any(scale.is_learnt for scale in prior.hyperparameters):
        return prior
    sums = zip(
        prior.hyperparameters, prior.energies(squares), prior.term_sums(counts), strict=False
    )
    return prior.with_values(
        {
            scale.name: part_way(scale.value, scale.best(energy, count), rate)
            for scale, energy, count in sums
        }
    )


def look_ahead(
    objective: Objective, evaluation: Evaluation, plain: SearchDirection
) -> SearchDirection:
    """Return the search direction at the scales that the step is predicted to lead to.

    This is MacKay's update inside a full-batch step. The `plain` direction uses the best scales for
    the current q, which amounts to EM. The correction vanishes with the natural gradient, so both
    have the same fixed point.
    """
    q, scales, prior = evaluation.q, evaluation.scales, objective.prior_beside(evaluation.q)
    # For each learnt scale: the part of the target that is proportional to it, and the curvature
    # of minus the log evidence in its log.
    learnt = dict[str, tuple[Natural, float]]()
    if objective.prior_scale.is_learnt:
        energy = objective.energies_at_mean(q)[0]
        curvature = objective.prior_scale.evidence_curvature(scales.prior, energy)
        site = prior.site(q, scales.prior * prior.scaled_base)
        learnt["prior"] = site, max(curvature, _LEAST_CURVATURE)
    if objective.noise.is_learnt:
        site = (scales.noise / objective.temperature) * evaluation.data_term.site
        learnt["noise"] = site, objective.noise_curvature(evaluation)
    target, step, values = plain.update.target, plain.step, scales._asdict()
    for name, (site, curvature) in learnt.items():
        whitened = q.whiten(site)
        change = float(whitened @ plain.negative_gradient) / curvature
        factor = min(1 + abs(change), _MAX_LOOK_AHEAD) ** math.copysign(1, change)
        target, step = target + (factor - 1) * site, step + (factor - 1) * whitened
        values[name] *= factor
    return SearchDirection(Update(target, Scales(**values)), step, plain.negative_gradient)
