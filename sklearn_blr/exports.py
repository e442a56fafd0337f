"""Hand a posterior to ArviZ, which the `arviz` extra installs."""

from __future__ import annotations

from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, checks, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.estimators.attributes import reporting_matrix
from sklearn_blr.estimators.validation.inputs import check_target
from sklearn_blr.estimators.validation.reserved import split_reserved
from sklearn_blr.inspection import output_labels, reach, refuse_drift, unwrap, weight_names
from sklearn_blr.models.linear_outputs import noise_variance_ratios
from sklearn_blr.posterior import part_of
from sklearn_blr.predictive.compound import sized
from sklearn_blr.predictive.given_outputs import draws_given, log_likelihoods_given
from sklearn_blr.predictive.predict import sample_outputs

__all__ = ["to_arviz"]

_N_CHAINS = 4  # The draws are independent. They are split because ArviZ's diagnostics need chains.
_MOST_ENTRIES = 2**28  # rows or weights x draws, which is 2 GB for each variable


def to_arviz(
    model: Any, X: Any = None, y: Any = None, *, n_samples: int = 4000, random_state: Seed = 0
) -> Any:
    """Return draws from the posterior as an `arviz.InferenceData`.

    `model` is as in `predict_dist`. The group `posterior` has "coef" by feature, "intercept" and
    each learnt hyperparameter, or a network's "weights". With X, `posterior_predictive` has draws
    of "y". With y too, `log_likelihood` and `observed_data` are there, as `arviz.loo` needs.

    A Gaussian noise's "scale" is drawn together with the weights. Other hyperparameters are drawn
    from their own marginal distributions.
    """
    try:
        import arviz
    except ImportError as error:
        raise ImportError(
            "to_arviz needs ArviZ. Install arviz, or this package's 'arviz' extra."
        ) from error
    transformers, estimator = unwrap(model)
    refuse_drift(estimator, "to_arviz", "Read its coef_path_ and coef_path_std_.")
    if X is None and y is not None:
        raise ValueError("y is of no use without X. Give both, or only X.")
    n_samples = -(-checks.count("n_samples", n_samples) // _N_CHAINS) * _N_CHAINS
    X = None if X is None else to_host(reach(model, X)[1])
    estimator._warn_without_posterior()
    draws, y = _joint_draws(estimator, X, y, n_samples, rng := generator(random_state))
    posterior, dims, coords = _named_weights(transformers, estimator, draws["weights"])
    for marginal in estimator._result.marginals or ():
        name = str(marginal.name)
        name = f"sd({name})" if name in posterior or name == "weights" else name
        posterior[name] = marginal.quantiles(rng.random(n_samples))
    posterior |= {"scale": draws["scale"]} if "scale" in draws else {}

    def by_chain(variables: dict[str, Array]) -> dict[str, Array] | None:
        return {k: v.reshape(_N_CHAINS, -1, *v.shape[1:]) for k, v in variables.items()} or None

    return arviz.from_dict(
        posterior=by_chain(posterior),
        posterior_predictive=by_chain({"y": draws["y"]} if "y" in draws else {}),
        log_likelihood=by_chain({} if y is None else {"y": draws["log_likelihood"]}),
        observed_data=None if y is None else {"y": y},
        coords=coords,
        dims=dims | {"y": ["row"]},
    )


def _joint_draws(
    estimator: Any, X: Any, y: Any, n_samples: int, rng: np.random.Generator
) -> tuple[dict[str, Array], Array | None]:
    """Return draws by name, each along its first axis, and the y that has been validated."""
    result, draws = estimator._result.over_values, defaultdict[str, list[Array]](list)
    matrix = reporting_matrix(result, estimator._encoding)
    rows = new_rows = encoded = None
    if X is not None:
        with estimator._predicting(X) as checked:
            rows, new_rows = split_reserved(estimator, checked), estimator._new_rows(X)
        if y is not None:
            y = check_target(estimator, y, checked.shape[0])
            encoded = estimator._encode_target(y, None, result.traits, None)[0]
    size = max(result.model.n_weights, 0 if rows is None else rows[0].shape[0])
    if size * n_samples > _MOST_ENTRIES:
        raise ValueError(
            f"{n_samples:,} draws of {size:,} rows or weights are more than {_MOST_ENTRIES:,} "
            "numbers. Lower n_samples, or give fewer rows."
        )
    counts = rng.multinomial(n_samples, result.member_weights / result.member_weights.sum())
    for member, count in zip(result.members, counts.tolist(), strict=True):
        if not count:
            continue
        # The weights and the outputs take the same random numbers, so they are the same draws.
        likelihood, (own, noise_rng) = member.component.likelihood, rng.spawn(2)
        draws["weights"].append(part_of(result, member, matrix).sample(count, deepcopy(own)))
        ratios = noise_variance_ratios(likelihood.noise_dof, count, own)
        if likelihood.noise_dof is not None:
            draws["scale"].append(np.sqrt(likelihood.noise_variance * ratios))
        if rows is None:
            continue
        with estimator._predicting(X):
            outputs = sample_outputs(member, *rows, ratios, own, new_rows)
        likelihood = sized(likelihood, rows[1].size)
        draws["y"].append(draws_given(likelihood, outputs, ratios, noise_rng).T)
        if encoded is not None:
            logs = log_likelihoods_given(likelihood, encoded, outputs, ratios)
            draws["log_likelihood"].append(logs.T)
    order = rng.permutation(n_samples)
    joined = {name: np.concatenate(parts)[order] for name, parts in draws.items()}
    if result.n_classes and "y" in joined:
        joined["y"] = estimator.classes_[joined["y"]]
    return joined, y


def _named_weights(
    transformers: list[Any], estimator: Any, weights: Array
) -> tuple[dict[str, Array], dict[str, list[str]], dict[str, Any]]:
    """Return the variables that draws of the `weights` make, their dimensions, and the labels."""
    if not estimator._result.model.is_linear:
        return {"weights": weights}, {}, {}
    names, outputs = weight_names(transformers, estimator), output_labels(estimator)
    leading = [] if outputs is None else [outputs[0]]
    weights = weights.reshape(len(weights), *[-1] * len(leading), len(names))
    has_intercept = estimator._result.scaling.intercept
    features = names[: len(names) - has_intercept]
    variables = {"coef": weights[..., : len(features)]}
    variables |= {"intercept": weights[..., -1]} if has_intercept else {}
    coords = {"feature": features} | dict([outputs] if outputs else [])
    return variables, {"coef": [*leading, "feature"], "intercept": leading}, coords
