"""Turn a classifier's independent blocks into a full covariance, by one step of the rule.

Blocks are cheap to iterate with, and give nearly the right mean and prior. They miss that similar
classes move together, which makes some weights' sds a tenth too small.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import HOST, Array
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import Dense, DenseMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.large.rows import MEAN, VARIANCE, EvaluatedRows
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.softmax import JointSoftmax, SeparateSoftmax
from sklearn_blr.priors.correlations import precision_root
from sklearn_blr.result import FitResult

# The most weights for which the step costs about as much as the fit before it.
_MAX_WEIGHTS = 1024


def suits_joint(problem: Problem) -> bool:
    """Return whether this large fit ends with a full covariance."""
    settings, is_small = problem.settings, problem.model.n_weights <= _MAX_WEIGHTS
    has_class_blocks = settings.covariance_type == "block" and settings.traits.is_softmax(
        settings.n_classes
    )
    return is_small and has_class_blocks and problem.class_weights is None and not problem.past


def _joint_curvature(rows: EvaluatedRows, basis: Array) -> DenseMatrix:
    """Return the rows' expected curvature in the weights of the contrasts `basis`."""
    separate, design = rows.likelihood, rows.design
    assert isinstance(separate, SeparateSoftmax)
    unit = Dense().unit(np.zeros(len(basis) * design.width))
    forms, moved = unit.row_forms(len(basis), rows.device), rows.device.move(basis)

    def block(batch: Batch) -> tuple[Array]:
        assert batch.cache is not None
        hessians = separate.expected_hessians(batch.cache[:, MEAN, :], batch.cache[:, VARIANCE, :])
        weighted = batch.weight[:, None, None] * (moved @ hessians @ moved.T)
        return (forms.curvature(design.rows(batch.X), weighted),)

    hint = BlockHint(8 * forms.values_per_row, forms.min_rows(design.width))
    return DenseMatrix(unit.row_forms(len(basis), HOST).assemble(rows.rows.sum(block, hint)[0]))


def with_joint_covariance(problem: Problem, result: FitResult, rows: EvaluatedRows) -> FitResult:
    """Return the `result` over the contrasts of the classes, with all their correlations."""
    mode, separate = result.mode, rows.likelihood
    assert isinstance(separate, SeparateSoftmax) and mode.data_site is not None
    likelihood = JointSoftmax(separate.n_classes, separate.n_points)
    basis = likelihood.class_basis
    mean, anchor, linear = (
        (basis @ each.reshape(separate.n_classes, -1)).ravel()
        for each in (mode.q.mean, mode.data_site.anchor, mode.data_site.linear)
    )
    site = DataSite(anchor, mode.data_site.loss, linear, _joint_curvature(rows, basis))
    root = precision_root(mode.prior.correlations, mode.prior.precisions)
    prior = DenseMatrix(np.kron(np.eye(len(basis)), (root.T @ root).toarray())[None])
    covariance = (prior + 1 / problem.temperature * DenseMatrix(site.curvature.entries)).factorize()
    component = replace(
        mode, q=Gaussian(mean, covariance.compact()), likelihood=likelihood, data_site=site
    )
    settings = replace(problem.settings, covariance_type="full")
    joint = replace(problem, likelihood=likelihood, settings=settings).result(component)
    return replace(joint, marginals=result.marginals)
