"""Carry a previous fit's posterior into the coordinates of a new one."""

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
from sklearn_blr.result import Fitted
from sklearn_blr.rule import Natural

_IDLE_SHARE = 0.01  # of a typical unit's effect


def rescaling(old: Scaling, new: Scaling) -> Array:
    """The sparse matrix that takes one output's weights from the old scaling to the new."""
    before, after = old.design, new.design
    growth, width = old.target_scale / new.target_scale, before.width
    last_row = growth * np.append((after.center - before.center) / before.scale, 1.0)[:width]
    return arrow(growth * after.scale / before.scale, last_row if after.intercept else None, width)


def carried_weights(network: Network, weights: Array, old: Scaling, new: Scaling) -> list[Array]:
    """The layers that give the same outputs in the new coordinates."""
    layers, n_outputs = network.layers(weights), network.sizes[-1]
    (old_scale, old_center), (scale, center) = old.output_map(n_outputs), new.output_map(n_outputs)
    layers[0] = layers[0] @ rescaling(old, new).T * (new.target_scale / old.target_scale)
    layers[-1] = layers[-1] * (old_scale / scale)[:, None]
    if new.intercept:
        layers[-1][:, -1] += (old_center - center) / scale
    return layers


def warm_mean(previous: Fitted, problem: Problem, n_outputs: int) -> Array:
    mean = previous.mean if previous.tangent is None else previous.tangent
    layers = carried_weights(previous.network, mean, previous.scaling, problem.scaling)
    if n_outputs != previous.n_outputs:
        basis = contrasts(previous.n_classes)
        layers[-1] = (basis if previous.likelihood.class_basis is None else basis.T) @ layers[-1]
    return np.concatenate([layer.ravel() for layer in layers])


def with_revived_units(network: Network, weights: Array, fresh: Array, sizes: Array) -> Array:
    """Hidden units that add next to nothing get `fresh` inputs, and for now no outputs.

    `sizes` are the weights' typical ones.
    """
    weights = weights.copy()
    layers, fresh_layers, typical = map(network.layers, (weights, fresh, sizes))
    for depth, (n_inputs, n_units) in enumerate(pairwise(network.sizes[:-1])):
        incoming = np.abs(layers[depth][:, :n_inputs]).mean(axis=1) / typical[depth][0, 0]
        outgoing = np.abs(layers[depth + 1][:, :n_units]).mean(axis=0) / typical[depth + 1][0, 0]
        idle = np.flatnonzero(np.minimum(incoming, 1) * outgoing < _IDLE_SHARE)
        layers[depth][idle] = fresh_layers[depth][idle]
        layers[depth + 1][:, idle] = 0
    return weights


def has_same_covariance(previous: Fitted, structure: Structure, n_weights: int) -> bool:
    """Return whether the `previous` fit's covariance has this structure and size."""
    if previous.inner_mean is not None or previous.mean.size != n_weights:
        return False
    return previous.q.covariance.structure == structure


def warm_covariance(previous: Fitted, problem: Problem) -> Covariance:
    """Return the previous covariance in the coordinates of a problem with as many weights."""
    return previous.q.covariance.rescaled(rescaling(previous.scaling, problem.scaling))


def warm_candidate(previous: Fitted, problem: Problem, q: Gaussian) -> tuple[Gaussian, bool]:
    """A candidate shaped like `q`, and whether the covariance could be carried over too."""
    shift = warm_mean(previous, problem, q.mean.size // problem.shrunk.size) - q.mean
    is_alike = has_same_covariance(previous, q.covariance.structure, q.mean.size)
    if previous.family != "gaussian" or not is_alike:
        return q.with_shift(Natural((shift, q.precision))), False
    return q.with_shift(Natural((shift, warm_covariance(previous, problem).precision))), True
