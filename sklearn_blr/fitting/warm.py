"""Carry a previous fit's posterior into the coordinates of a new one."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Problem
from sklearn_blr.likelihoods.softmax import contrasts
from sklearn_blr.models.design import arrow
from sklearn_blr.models.network import Network
from sklearn_blr.models.scaling import Scaling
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
    matrix, root = rescaling(previous.scaling, problem.scaling), previous.root
    if root.ndim == 1:
        return np.tile(matrix.diagonal(), previous.n_outputs) * root
    by_output = root.reshape(previous.n_outputs, problem.shrunk.size, -1)
    return np.stack([matrix @ block for block in by_output]).reshape(root.shape)


def warm_candidate(previous: Fitted, problem: Problem, q: Gaussian) -> tuple[Gaussian, bool]:
    """A candidate shaped like `q`, and whether the covariance could be carried over too."""
    root = previous.root
    n_outputs = q.mean.shape[0] // problem.shrunk.size
    shift = warm_mean(previous, problem, n_outputs) - q.mean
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
    return q.with_shift(Natural((shift, precision))), True
