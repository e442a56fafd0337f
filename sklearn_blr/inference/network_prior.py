"""Build the prior of a `Network`, and choose the scale of its initial weights."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.stochastic import Bernoulli
from sklearn_blr.inference.plan import learns_prior
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.priors.features import WEAK_PRECISION
from sklearn_blr.priors.gaussian import GaussianPrior, PriorTerm
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.hyperpriors import GammaPrior

# The prior variance of a first-layer unit's weighted sum, and of a hidden bias. At a variance of 1,
# tanh units would stay in their nearly linear range.
_FIRST_VARIANCE = 4.0
# The prior variance of a weight into a logit, under a minibatch solver. With the usual variance of
# 1 / fan-in, the logits would stay too small for a confident prediction.
_LOGIT_WEIGHT_VARIANCE = 3.0
# The hyperprior of an ARD scale. An input or unit that explains nothing ends at shape / rate, which
# is 100 times its default precision.
_ARD_HYPERPRIOR = GammaPrior(0.05, 0.0005)
# The hyperprior of any other scale. It is as informative as one more weight of the default size.
_LAYER_HYPERPRIOR = GammaPrior(0.5, 0.5)


def network_prior(problem: Problem) -> GaussianPrior:
    """Return the prior for a solver that sees the model as a network, on the host."""
    if not problem.model.is_linear:
        return _layered_prior(problem, problem.settings, problem.model)
    prior = problem.prior.over_outputs(problem.model.sizes[-1])
    given = problem.settings.prior_precision
    (term,) = prior.terms
    if not learns_prior(problem.settings):
        term = replace(term, scale=term.scale.fixed_at(term.scale.value))
    return replace(prior, terms=(term if given is None else replace(term, unit=given),))


def _weight_variances(problem: Problem, network: Network) -> list[float]:
    """Return each layer's default weight variance, which is inversely proportional to its fan-in.

    This keeps each unit's weighted sum in the range where its activation bends. Layers between
    hidden ones get twice the variance, as in He initialisation.
    """
    columns, design = problem.scaling.columns, problem.scaling.design
    squares = (columns.variance + (columns.mean - design.center) ** 2) / design.scale**2
    first = _FIRST_VARIANCE / max(float(squares.sum()), 1.0)
    *hidden, last = (1 / size for size in network.sizes[1:-1])
    return [
        first,
        *(2 * variance for variance in hidden),
        last * problem.scaling.target_mean_square,
    ]


def _variance_factor(problem: Problem, settings: Settings, network: Network) -> float:
    """Return the factor by which the default prior variances are multiplied.

    A regression network whose prior is not learnt gets a wider one when there are more rows than
    weights. Many rows can then still fit fine detail.
    """
    if settings.n_classes or learns_prior(settings) or settings.solver.family is Bernoulli:
        return 1.0
    return max(problem.total_weight / network.n_weights, 1.0)


def _layered_prior(problem: Problem, settings: Settings, network: Network) -> GaussianPrior:
    """Return the prior of a network with hidden layers.

    Each layer's weights form one term, and so do each hidden layer's biases. ARD splits a layer
    into one term for each of its inputs. Groups split the first layer.
    """
    scaling, given, named = problem.scaling, settings.prior_precision, settings.named_precisions
    precisions = np.zeros(network.n_weights)
    terms: list[PriorTerm] = []
    hyperprior = _ARD_HYPERPRIOR if settings.prior == "ard" else _LAYER_HYPERPRIOR
    depth = len(network.shapes)
    has_wide_logit_prior = bool(settings.n_classes) and settings.solver.is_stochastic

    def add(label: str, layer: int, columns: slice, variance: float, units: Array) -> None:
        """Add the terms for these `columns` of a layer, and fill in their `precisions`.

        `variance` is the default. `units` converts a scaled weight to the user's units.
        """
        units = np.ones(()) if settings.standardize else units
        is_given = given is not None and (not given.ndim or label == "layer_1")
        default = given if is_given else np.exp(-2 * np.mean(np.log(units))) / variance
        is_learnt = learns_prior(settings) or (has_wide_logit_prior and layer == depth - 1)
        is_learnt = is_learnt and not is_given and named is None
        matrix = network.layers(precisions)[layer]
        squared_units = np.broadcast_to(units**2, matrix[0, columns].shape)
        for index, (name, group_columns) in enumerate(_column_groups(label, columns, settings)):
            members = np.zeros(network.n_weights, dtype=bool)
            network.layers(members)[layer][:, group_columns] = True
            stated = (
                default
                if named is None
                else _given_precision(named, name, matrix[0, group_columns].size)
            )
            matrix[:, group_columns] = stated * squared_units[group_columns]
            key = f"{label}[{index}]" if index else label
            indices = np.flatnonzero(members)
            scale = Precision(
                key, 1.0, hyperprior if is_learnt and name is not None else None, indices.size
            )
            terms.append(PriorTerm(indices, scale, name, np.asarray(stated)))

    for layer, variance in enumerate(_weight_variances(problem, network)):
        units = np.asarray(scaling.target_scale if layer == depth - 1 else 1.0)
        units = 1 / scaling.columns.scale if layer == 0 else units
        if has_wide_logit_prior and layer == depth - 1:
            variance = _LOGIT_WEIGHT_VARIANCE
        variance *= _variance_factor(problem, settings, network)
        add(f"layer_{layer + 1}", layer, slice(network.sizes[layer]), variance, units)
        if network.biases and layer < depth - 1:
            add(f"biases_{layer + 1}", layer, slice(-1, None), _FIRST_VARIANCE, np.ones(()))
    if named is not None and (unknown := named.keys() - {term.label for term in terms}):
        raise ValueError(
            f"prior_precision has the key {unknown.pop()!r}, which is no part of this network. "
            f"Its parts are {[term.label for term in terms]}."
        )
    flat_normalizer = 0.0
    if network.biases and not problem.traits.flat_intercept and precisions.any():
        network.layers(precisions)[-1][:, -1] = WEAK_PRECISION
    elif network.biases and not settings.standardize:
        flat_normalizer = -math.log(scaling.target_scale)
    return GaussianPrior.of(precisions, terms, flat_normalizer)


def _given_precision(precisions: dict[Any, Array], name: Any, n_inputs: int) -> Array:
    """Return the precision that the user gave for one part of a network."""
    if name not in precisions or precisions[name].shape not in ((), (n_inputs,)):
        raise ValueError(
            f"prior_precision[{name!r}] must be a number, or {n_inputs} numbers, one for each "
            "input. A dict needs every key that prior_precision_ has for the same network."
        )
    return precisions[name]


def _column_groups(label: str, columns: slice, settings: Settings) -> list[tuple[Any, Any]]:
    """Return the name and the columns of each group that shares a scale, within `columns`."""
    if settings.prior == "ard" and label.startswith("layer"):
        return [(label, column) for column in range(columns.stop)]
    if settings.groups is None or not settings.has_hierarchy or label != "layer_1":
        return [(label, columns)]
    index, labels = settings.groups.index, [*settings.groups.labels, None]
    return [(labels[group], np.flatnonzero(index == group)) for group in np.unique(index)]


def fan_in_scale(network: Network) -> float:
    """Return the prior scale that gives the weights into the logits a variance of 1 / fan-in."""
    return _LOGIT_WEIGHT_VARIANCE * network.sizes[-2]


def typical_sizes(problem: Problem, network: Network) -> Array:
    """Return the standard deviation of each initial weight. Those of the output biases are 0."""
    sizes = np.full(network.n_weights, math.sqrt(_FIRST_VARIANCE))
    for layer, n_inputs, variance in zip(
        network.layers(sizes), network.sizes, _weight_variances(problem, network), strict=False
    ):
        layer[:, :n_inputs] = math.sqrt(variance)
    layer[:, n_inputs:] = 0
    return sizes
