"""Carry a previous fit's posterior into the coordinates of a new one."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, place_of
from sklearn_blr.families import Gaussian
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Problem, Scaling
from sklearn_blr.likelihoods.softmax import contrasts
from sklearn_blr.models.network import Network
from sklearn_blr.rule import Natural

_IDLE_SHARE = 0.01  # of a typical unit's effect


def _rescaling(old: Scaling, new: Scaling) -> Array:
    """The sparse matrix that takes one output's weights from the old scaling to the new."""
    before, after = old.design, new.design
    matrix = sparse.lil_array((after.width, before.width))
    n_features = after.scale.size
    matrix.setdiag(after.scale / before.scale)
    if after.intercept:
        matrix[-1, :n_features] = (after.center - before.center) / before.scale
    if after.intercept and before.intercept:
        matrix[-1, -1] = 1
    return matrix.tocsr() * (old.target_scale / new.target_scale)


def warm_mean(previous: Fitted, problem: Problem, n_outputs: int) -> Array:
    """The previous mean, as weights that give the same outputs in the new coordinates."""
    old, new = previous.scaling, problem.scaling
    growth = old.target_scale / new.target_scale
    layers = previous.network.layers(previous.mean)
    layers[0] = layers[0] @ _rescaling(old, new).T / growth
    layers[-1] = layers[-1] * growth
    if new.intercept:
        layers[-1][:, -1] += (old.target_center - new.target_center) / new.target_scale
    if n_outputs != previous.n_outputs:
        basis = contrasts(previous.n_classes)
        layers[-1] = (basis.T if previous.has_contrasts else basis) @ layers[-1]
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


def warm_root(previous: Fitted, problem: Problem) -> Array:
    """The previous root, for a problem with as many weights."""
    rescaling, root = _rescaling(previous.scaling, problem.scaling), previous.root
    if root.ndim == 1:
        return np.tile(rescaling.diagonal(), previous.n_outputs) * root
    by_output = root.reshape(previous.n_outputs, problem.shrunk.size, -1)
    return np.stack([rescaling @ block for block in by_output]).reshape(root.shape)


def warm_candidate(previous: Fitted, problem: Problem, q: Gaussian) -> tuple[Gaussian, bool]:
    """A candidate shaped like `q`, and whether the covariance could be carried over too."""
    place, root = place_of(q.mean), previous.root
    n_outputs = q.mean.shape[0] // problem.shrunk.size
    shift = place.move(warm_mean(previous, problem, n_outputs)) - q.mean
    if (
        previous.family != "gaussian"
        or root.shape != q.root.shape
        or n_outputs != previous.n_outputs
    ):
        return q.with_shift(Natural((shift, q.natural().parts[1]))), False
    root = warm_root(previous, problem)
    if root.ndim == 1:
        precision = root**-2
    else:
        inverse = np.linalg.inv(root)
        precision = inverse.mT @ inverse
    return q.with_shift(Natural((shift, place.move(precision)))), True
