"""Express an earlier fit's posterior in the scaled coordinates of a new fit."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling, arrow
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import Covariance, Structure
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.softmax import contrasts
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import FitResult
from sklearn_blr.rule import Natural

# A hidden unit counts as unused if its effect is below this share of a typical unit's. Resetting
# such a unit hardly changes the network's outputs.
_UNUSED_SHARE = 0.01


def rescaling(old: Scaling, new: Scaling) -> Array:
    """Return the sparse square matrix that maps one output's weights from `old` to `new`."""
    before, after = old.design, new.design
    target_ratio = old.target_scale / new.target_scale
    width = before.width
    last_row = target_ratio * np.append((after.center - before.center) / before.scale, 1.0)[:width]
    return arrow(
        target_ratio * after.scale / before.scale, last_row if after.intercept else None, width
    )


def carried_weights(network: Network, weights: Array, old: Scaling, new: Scaling) -> list[Array]:
    """Return each layer's weights, changed to give the same predictions under the `new` scaling."""
    layers, n_outputs = network.layers(weights), network.sizes[-1]
    old_scale, old_center = old.output_map(n_outputs)
    scale, center = new.output_map(n_outputs)
    layers[0] = layers[0] @ rescaling(old, new).T * (new.target_scale / old.target_scale)
    layers[-1] = layers[-1] * (old_scale / scale)[:, None]
    if new.intercept:
        layers[-1][:, -1] += (old_center - center) / scale
    return layers


def warm_mean(start: FitResult, problem: Problem) -> Array:
    """Return the weights that give the `start`'s outputs in the coordinates of the problem."""
    component = start.mode
    mean = component.q.mean if component.tangent is None else component.tangent
    layers = carried_weights(start.model, mean, start.scaling, problem.scaling)
    # One fit may have an output for each class, and the other one for each contrast of classes.
    if problem.model.sizes[-1] != start.model.sizes[-1]:
        basis = contrasts(start.n_classes)
        layers[-1] = (basis if start.likelihood.class_basis is None else basis.T) @ layers[-1]
    return np.concatenate([layer.ravel() for layer in layers])


def with_unused_units_reset(network: Network, weights: Array, fresh: Array, sizes: Array) -> Array:
    """Return the weights with each unused hidden unit reinitialised.

    Such a unit takes its incoming weights from `fresh`, and its outgoing weights become zero.
    `sizes` holds each weight's typical magnitude. All three arrays have shape ``(weights,)``.
    """
    weights = weights.copy()
    layers, fresh_layers, typical = map(network.layers, (weights, fresh, sizes))
    for depth, (n_inputs, n_units) in enumerate(pairwise(network.sizes[:-1])):
        incoming = np.abs(layers[depth][:, :n_inputs]).mean(axis=1) / typical[depth][0, 0]
        outgoing = np.abs(layers[depth + 1][:, :n_units]).mean(axis=0) / typical[depth + 1][0, 0]
        unused = np.flatnonzero(np.minimum(incoming, 1) * outgoing < _UNUSED_SHARE)
        layers[depth][unused] = fresh_layers[depth][unused]
        layers[depth + 1][:, unused] = 0
    return weights


def has_same_covariance(start: FitResult, structure: Structure, n_weights: int) -> bool:
    """Return whether the `start` is a Gaussian whose covariance has this structure and size."""
    q = start.mode.q
    return (
        isinstance(q, Gaussian) and q.mean.size == n_weights and q.covariance.structure == structure
    )


def warm_covariance(start: FitResult, problem: Problem) -> Covariance:
    """Return the `start`'s covariance in the coordinates of a problem with as many weights."""
    return start.mode.gaussian.covariance.rescaled(rescaling(start.scaling, problem.scaling))


def warm_gaussian(start: FitResult, problem: Problem, q: Gaussian) -> tuple[Gaussian, bool]:
    """Return `q` moved to the `start`, and whether its covariance could be carried over too."""
    shift = warm_mean(start, problem) - q.mean
    if not has_same_covariance(start, q.covariance.structure, q.mean.size):
        return q.with_shift(Natural((shift, q.precision))), False
    return q.with_shift(Natural((shift, warm_covariance(start, problem).precision))), True
