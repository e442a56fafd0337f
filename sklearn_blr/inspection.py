"""Inspect a fitted estimator, even inside pipelines, searches and other wrappers."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, checks
from sklearn_blr.estimators.attributes import reporting_matrix
from sklearn_blr.estimators.kalman import BLRKalmanRegressor
from sklearn_blr.estimators.leave_one_out import left_out_scores
from sklearn_blr.estimators.mixture_optimizer import BLRMixtureOptimizer
from sklearn_blr.estimators.supervised import SupervisedEstimator
from sklearn_blr.estimators.targets import matching
from sklearn_blr.estimators.validation.reserved import feature_names
from sklearn_blr.predictive.arguments import central_levels
from sklearn_blr.predictive.predict import weight_distribution
from sklearn_blr.predictive.stacked import stack_targets
from sklearn_blr.result import FitResult

__all__ = ["Summary", "leave_one_out", "predict_dist", "summary"]


def _split_wrappers(model: Any) -> tuple[list[Any], Any]:
    """Return the transformers that X passes through, in order, and the estimator after them."""
    if isinstance(model, FrozenEstimator):
        return _split_wrappers(model.estimator)
    if isinstance(model, Pipeline):
        *steps, last = (step for _, step in model.steps)
        later, final = _split_wrappers(last)
        # Resamplers, which some pipelines allow, act only during `fit`.
        return [step for step in steps if hasattr(step, "transform")] + later, final
    if isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV):
        # A threshold changes only the decisions, so the inner model's probabilities apply.
        return _split_wrappers(getattr(model, "estimator_", model.estimator))
    if hasattr(model, "best_estimator_"):
        return _split_wrappers(model.best_estimator_)
    if hasattr(model, "refit"):
        check_is_fitted(model)
        raise ValueError("This search kept no best estimator. Fit it with refit=True.")
    return [], model


def final_estimator(model: Any) -> Any:
    """Return the fitted estimator inside any wrappers. It may be of any class."""
    check_is_fitted(final := _split_wrappers(model)[1])
    is_wrapper = isinstance(final, TransformedTargetRegressor)
    return final_estimator(final.regressor_) if is_wrapper else final


def unwrap(model: Any) -> tuple[list[Any], Any]:
    """Return the transformers and the final estimator. Raise unless it has a posterior."""
    transformers, final = _split_wrappers(model)
    if isinstance(final, SupervisedEstimator | BLRKalmanRegressor):
        check_is_fitted(final)
        return transformers, final
    if isinstance(final, BLRMixtureOptimizer):
        return transformers, final._fitted_model()
    if isinstance(final, TransformedTargetRegressor):
        raise TypeError(
            "A TransformedTargetRegressor's posterior is in the transformed units of y. Use "
            "model.predict(X, quantiles=[q]), one quantile a call, or pass model.regressor_."
        )
    raise TypeError(
        "Expected a BLRRegressor, BLRClassifier, BLRKalmanRegressor or BLRMixtureOptimizer, alone "
        f"or at the end of a Pipeline, search or FrozenEstimator; got {type(final).__name__}."
    )


def predict_dist(model: Any, X: Any) -> Any:
    """Return the predictive distribution at each row of X.

    `model` is a fitted estimator of this library, or a `Pipeline`, search object or
    `FrozenEstimator` around one, nested in any order.
    """
    estimator, X = reach(model, X)
    return estimator.predict_dist(X)


def reach(model: Any, X: Any) -> tuple[SupervisedEstimator, Any]:
    """Return the final estimator, and X after the transformers that precede that estimator."""
    transformers, estimator = unwrap(model)
    for transformer in transformers:
        X = transformer.transform(X)
    return estimator, X


def leave_one_out(model: Any, X: Any, y: Any, sample_weight: Any = None) -> dict[str, Array]:
    """Score each training row as if it had been left out, without refitting.

    `model` is as in `predict_dist`, and the other arguments are those that it was fitted on.

    Returns
    -------
    dict of arrays of shape (n,), or (n, n_targets)
        `log_density` is the row's log predictive density under the posterior without that row.
        `influence` is the KL divergence, in nats, from the full posterior to that posterior.
    """
    estimator, X = reach(model, X)
    refuse_drift(estimator, "leave_one_out", "Score each row with predict_dist before partial_fit.")
    if not (models := targets_of(estimator)):
        return left_out_scores(estimator, X, y, sample_weight)
    pairs = zip(models.values(), matching(estimator, y), strict=True)
    scores = [left_out_scores(each, X, own, sample_weight) for each, own in pairs]
    return {name: stack_targets(each[name] for each in scores) for name in scores[0]}


def targets_of(estimator: Any) -> dict[Any, Any]:
    """Return each target's model by name, which is an empty dict unless there are several."""
    return vars(estimator).get("_targets", {})


def refuse_drift(estimator: Any, what: str, instead: str) -> None:
    """Raise if the estimator's weights change from row to row."""
    if isinstance(estimator, BLRKalmanRegressor):
        raise TypeError(
            f"{what} needs fixed weights, but those of a BLRKalmanRegressor drift. {instead}"
        )


class Summary(dict[str, Array]):
    """A table, as a dict of columns. ``pandas.DataFrame(table)`` converts it."""

    def _rows(self) -> list[tuple[str, ...]]:
        """Return the header and then each row, as formatted cells."""
        columns = (
            [name, *(f"{v:.4g}" if name in _NUMERIC_COLUMNS else str(v) for v in values)]
            for name, values in self.items()
        )
        return list(zip(*columns, strict=True))

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if name in _NUMERIC_COLUMNS else str.ljust for name in self]
        return "\n".join(
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
            for row in rows
        )

    def _repr_html_(self) -> str:
        def line(row: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        head, *body = self._rows()
        cells = "".join(line(row, "td") for row in body)
        return f"<table><thead>{line(head, 'th')}</thead><tbody>{cells}</tbody></table>"


_NUMERIC_COLUMNS = (
    "mean",
    "std",
    "low",
    "high",
    "median",
    "log_density",
    "difference",
    "std_error",
)


def summary(model: Any, coverage: float = 0.95, *, of: str = "weights") -> Summary:
    """Return each weight's posterior mean, standard deviation and central credible interval.

    The columns are `feature`, `mean`, `std`, `low` and `high`. A column `class` comes first for
    three or more classes, `output` for a likelihood with two outputs, and `target` for several
    targets. In a pipeline, the features have the names and the units that the preceding steps give
    them. `model` is as in `predict_dist`, and must be linear.

    With ``of="hyperparameters"`` the table has a row for each value that the fit learnt, and also
    the column `median`. The row "weights" is the sd of the weights' shared prior, the label of a
    group or a term is its sd, and a name such as "scale" is a parameter of the likelihood.

    Returns
    -------
    dict of arrays
        The result prints as a table, and ``pandas.DataFrame(table)`` converts it.
    """
    checks.one_of(("weights", "hyperparameters"), "of", of)
    transformers, estimator = linear_estimator(model, "summary")
    if not (models := targets_of(estimator)):
        return _summary(transformers, estimator, coverage, of)
    tables = [_summary(transformers, each, coverage, of) for each in models.values()]
    names = np.fromiter(models, dtype=object).repeat([len(each["mean"]) for each in tables])
    return Summary(
        target=names, **{key: np.concatenate([t[key] for t in tables]) for key in tables[0]}
    )


def _summary(transformers: list[Any], estimator: Any, coverage: float, of: str) -> Summary:
    result = estimator._result
    if of == "hyperparameters":
        return _hyperparameter_summary(result, coverage)
    estimator._warn_without_posterior()
    names = weight_names(transformers, estimator)
    weights = weight_distribution(result, reporting_matrix(result, estimator._encoding))
    mean, std = weights.mean(), weights.std()
    low, high = weights.interval(coverage)
    n_blocks = mean.size // len(names)
    table = Summary()
    if (outputs := output_labels(estimator)) is not None:
        table[outputs[0]] = np.repeat(outputs[1], len(names))
    features = np.array(names * n_blocks, dtype=object)
    table.update(feature=features, mean=mean, std=std, low=low, high=high)
    return table


def _hyperparameter_summary(result: FitResult, coverage: float) -> Summary:
    levels = np.append(central_levels(coverage), 0.5)
    if (marginals := result.marginals) is None:
        raise ValueError(
            "This model has no posterior over its hyperparameters. That needs a converged fit of a "
            "BLRRegressor or BLRClassifier with solver='auto', prior='gaussian', a full covariance "
            "and a likelihood that is a distribution. A model from an earlier release must be "
            "fitted again. For single values, read prior_precision_ and likelihood_."
        )
    features = np.empty(len(marginals), dtype=object)  # A label may itself be a tuple.
    for row, marginal in enumerate(marginals):
        features[row] = marginal.name
    mean, std = np.reshape([marginal.mean_and_std() for marginal in marginals], (-1, 2)).T
    low, high, median = np.reshape([each.quantiles(levels) for each in marginals], (-1, 3)).T
    return Summary(feature=features, mean=mean, std=std, low=low, high=high, median=median)


def linear_estimator(model: Any, what: str) -> tuple[list[Any], Any]:
    """Return what `unwrap` does. Raise unless the estimator is a linear model of fixed weights."""
    transformers, estimator = unwrap(model)
    refuse_drift(estimator, what, "Read its coef_path_ and coef_path_std_.")
    if not next(iter(targets_of(estimator).values()), estimator)._result.model.is_linear:
        raise ValueError(
            f"{what} describes a linear model, and this one has hidden_layer_sizes. Use effect or "
            "sklearn.inspection for the effects of its features, or posterior_ for its weights."
        )
    return transformers, estimator


def output_labels(estimator: Any) -> tuple[str, Array] | None:
    """Return what a model's outputs are and the label of each, or None if it has only one."""
    result = estimator._result
    if result.n_reported_outputs == 1:
        return None
    if result.n_classes:
        return "class", estimator.classes_
    return "output", np.array(result.traits.output_names, dtype=object)


def weight_names(transformers: list[Any], estimator: Any) -> list[str]:
    """Return the name of each reported weight of one output, with any intercept last."""
    if estimator._encoding is None:
        names = feature_names(estimator, _column_names(transformers, estimator))
    else:
        names = estimator._encoding.names()
    return names + ["intercept"] * estimator._result.scaling.intercept


def _column_names(transformers: list[Any], estimator: Any) -> list[str]:
    """Return the names of the columns that the estimator receives, or x0, x1, ... if unknown."""
    names = getattr(estimator, "feature_names_in_", None)
    if names is None:
        for transformer in transformers:
            # Prefer the names that this step saw in `fit` to those of the step before it.
            input_names = getattr(transformer, "feature_names_in_", names)
            try:
                names = transformer.get_feature_names_out(input_names)
            except AttributeError:  # This step, or one inside it, cannot name its output.
                names = None
    if names is None:
        return [f"x{index}" for index in range(estimator.n_features_in_)]
    return [str(name) for name in names]
