"""The prior and the first weights of a `Network`, with or without hidden layers."""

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

# Of a first-layer unit's sum, and of a hidden bias. At 1, tanh units stay too smooth to bend.
_FIRST_VARIANCE = 4.0
# Of the weights into the logits, for a minibatch solver. By fan-in no class could be sure.
_LOGIT_WEIGHT_VARIANCE = 3.0
# An input or a unit that explains nothing ends at 100 times its usual precision.
_RELEVANCE = GammaPrior(0.05, 0.0005)
_ONE_WEIGHT = GammaPrior(0.5, 0.5)  # It is worth one more weight of the usual size.


def network_prior(problem: Problem) -> GaussianPrior:
    """Return the prior for a solver that sees the model as a network, on the host."""
    if not problem.model.is_linear:
        return _layered_prior(problem, problem.settings, problem.model)
    prior, given = (
        problem.prior.over_outputs(problem.model.sizes[-1]),
        problem.settings.prior_precision,
    )
    (term,) = prior.terms
    if not learns_prior(problem.settings):
        term = replace(term, scale=term.scale.fixed_at(term.scale.value))
    return replace(prior, terms=(term if given is None else replace(term, unit=given),))


def _sum_variances(problem: Problem, network: Network) -> list[float]:
    """For each layer, the variance of weights that keep its sums in the units' useful range."""
    columns, design = problem.scaling.columns, problem.scaling.design
    squares = (columns.variance + (columns.mean - design.center) ** 2) / design.scale**2
    first = _FIRST_VARIANCE / max(float(squares.sum()), 1.0)
    *hidden, last = (1 / size for size in network.sizes[1:-1])
    return [
        first,
        *(2 * variance for variance in hidden),
        last * problem.scaling.target_mean_square,
    ]


def _widening(problem: Problem, settings: Settings, network: Network) -> float:
    """A regression's prior that is not learnt still gives way where many rows ask for detail."""
    if settings.n_classes or learns_prior(settings) or settings.solver.family is Bernoulli:
        return 1.0
    return max(problem.total_weight / network.n_weights, 1.0)


def _layered_prior(problem: Problem, settings: Settings, network: Network) -> GaussianPrior:
    scaling, given, named = problem.scaling, settings.prior_precision, settings.named_precisions
    precisions, terms = np.zeros(network.n_weights), list[PriorTerm]()
    hyperprior = _RELEVANCE if settings.prior == "ard" else _ONE_WEIGHT
    depth = len(network.shapes)
    has_bold_logits = bool(settings.n_classes) and settings.solver.is_stochastic

    def add(label: str, layer: int, columns: slice, variance: float, units: Array) -> None:
        """`units` is what one scaled weight is in the units that the prior is stated in."""
        units = np.ones(()) if settings.standardize else units
        is_given = given is not None and (not given.ndim or label == "layer_1")
        default = given if is_given else np.exp(-2 * np.mean(np.log(units))) / variance
        is_learnt = learns_prior(settings) or (has_bold_logits and layer == depth - 1)
        is_learnt = is_learnt and not is_given and named is None
        matrix = network.layers(precisions)[layer]
        squared_units = np.broadcast_to(units**2, matrix[0, columns].shape)
        for index, (name, some) in enumerate(_parts(label, columns, settings)):
            members = np.zeros(network.n_weights, dtype=bool)
            network.layers(members)[layer][:, some] = True
            stated = default if named is None else _named(named, name, matrix[0, some].size)
            matrix[:, some] = stated * squared_units[some]
            key = f"{label}[{index}]" if index else label
            indices = np.flatnonzero(members)
            scale = Precision(
                key, 1.0, hyperprior if is_learnt and name is not None else None, indices.size
            )
            terms.append(PriorTerm(indices, scale, name, np.asarray(stated)))

    for layer, variance in enumerate(_sum_variances(problem, network)):
        units = np.asarray(scaling.target_scale if layer == depth - 1 else 1.0)
        units = 1 / scaling.columns.scale if layer == 0 else units
        if has_bold_logits and layer == depth - 1:
            variance = _LOGIT_WEIGHT_VARIANCE
        variance *= _widening(problem, settings, network)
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


def _named(precisions: dict[Any, Array], name: Any, n_inputs: int) -> Array:
    """Return the precision that the user gave for one part of a network."""
    if name not in precisions or precisions[name].shape not in ((), (n_inputs,)):
        raise ValueError(
            f"prior_precision[{name!r}] must be a number, or {n_inputs} numbers, one for each "
            "input. A dict needs every key that prior_precision_ has for the same network."
        )
    return precisions[name]


def _parts(label: str, columns: slice, settings: Settings) -> list[tuple[Any, Any]]:
    """The names and the columns of the groups that part of a layer falls into."""
    if settings.prior == "ard" and label.startswith("layer"):
        return [(label, column) for column in range(columns.stop)]
    if settings.groups is None or not settings.has_hierarchy or label != "layer_1":
        return [(label, columns)]
    index, labels = settings.groups.index, [*settings.groups.labels, None]
    return [(labels[group], np.flatnonzero(index == group)) for group in np.unique(index)]


def fan_in_strength(network: Network) -> float:
    """The strength at which the weights into the logits have the prior of the other layers."""
    return _LOGIT_WEIGHT_VARIANCE * network.sizes[-2]


def typical_sizes(problem: Problem, network: Network) -> Array:
    """The standard deviations of a network's first weights. Those of its output biases are 0."""
    sizes = np.full(network.n_weights, math.sqrt(_FIRST_VARIANCE))
    for layer, n_inputs, variance in zip(
        network.layers(sizes), network.sizes, _sum_variances(problem, network), strict=False
    ):
        layer[:, :n_inputs] = math.sqrt(variance)
    layer[:, n_inputs:] = 0
    return sizes
