"""Several targets in one `BLRRegressor`, which then holds a fitted regressor for each.

Its attribute `_targets` maps each target's name to that model.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from scipy import sparse

from sklearn_blr.backend import namespace
from sklearn_blr.backend.random import generator
from sklearn_blr.data.dask import column_in_memory, is_dask
from sklearn_blr.data.frames import column_names
from sklearn_blr.data.scaling import target_statistics
from sklearn_blr.data.target import Known, values_of
from sklearn_blr.estimators.state import FROM_RESULT
from sklearn_blr.estimators.validation.inputs import check_target
from sklearn_blr.estimators.validation.reserved import RESERVED, split_reserved
from sklearn_blr.estimators.validation.targets import with_known
from sklearn_blr.inference.least_squares import fit_least_squares, suits_gram
from sklearn_blr.inference.linear import linear_driver
from sklearn_blr.inference.problem import Problem, build_problem
from sklearn_blr.models.least_squares import root_by_gram
from sklearn_blr.posterior import JoinedPosterior
from sklearn_blr.predictive.stacked import stack_targets

F = TypeVar("F", bound=Callable[..., Any])

_BLOCK_ROWS = 2048
# What describes the columns of X, which all targets share.
_SHARED = ("n_features_in_", "feature_names_in_", "_encoding", *RESERVED.values())
# How the targets' attributes are joined. Any other becomes a list.
_JOINED: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("coef_", "coef_std_", "intercept_", "intercept_std_"), np.stack),
    **dict.fromkeys(("solver_", "covariance_type_", "_dtype"), lambda values: values[0]),
    "posterior_": JoinedPosterior,
    "elbo_": lambda values: None if None in values else sum(values),
    "n_iter_": max,
    "n_rejected_steps_": sum,
    "converged_": all,
}
ATTRIBUTES = (FROM_RESULT - {"_deferred"}) | {"estimators_"}


class SeveralTargets(AttributeError, TypeError):
    """A function that describes one target was given a model of several."""


def attribute(models: dict[Any, Any], name: str) -> Any:
    """Return one of the `ATTRIBUTES` of a regressor with several targets."""
    if name == "estimators_":
        return list(models.values())
    if name == "_result":
        raise SeveralTargets(
            "This describes one target, and the model has several. Pass the model of one, from its "
            "list estimators_."
        )
    return _JOINED.get(name, list)([getattr(model, name) for model in models.values()])


def columns_of(estimator: Any, y: Any) -> dict[Any, Any]:
    """Return each target's y by its name. A y that is not a table of targets is the only one."""
    if y is None or sparse.issparse(y) or estimator._takes_bounds:
        return {0: y}
    if is_dask(y):
        if not isinstance(y.ndim, int) or y.ndim != 2:
            return {0: y}
        names = list(getattr(y, "columns", range(y.shape[1])))
        return {name: getattr(y, "iloc", y)[:, index] for index, name in enumerate(names)}
    values = column_in_memory("y", y)
    if values.ndim != 2 or not values.shape[1]:
        return {0: y}
    return dict(zip(column_names(y) or range(values.shape[1]), _transposed(values), strict=True))


def _transposed(values: Any) -> Any:
    """Return a contiguous copy of each column. Blocks of rows stay in the cache meanwhile."""
    columns = np.empty(values.shape[::-1], dtype=values.dtype)
    for start in range(0, len(values), _BLOCK_ROWS):
        columns[:, start : start + _BLOCK_ROWS] = values[start : start + _BLOCK_ROWS].T
    return columns


def _check_targets(estimator: Any, names: list[Any]) -> None:
    """Raise unless these are the fitted targets. Names count only if both sides have them."""
    fitted = list(vars(estimator).get("_targets", [0]))
    has_names = all(isinstance(name, str) for name in (*names, *fitted))
    if len(names) != len(fitted) or (has_names and names != fitted):
        raise ValueError(
            f"y has the targets {names!r:.100}, but the model has {fitted!r:.100}. Give the same "
            "ones in the same order, or call fit."
        )


def matching(estimator: Any, y: Any) -> list[Any]:
    """Return the y of each of the estimator's targets."""
    _check_targets(estimator, list(columns := columns_of(estimator, y)))
    return list(columns.values())


def drop(estimator: Any) -> None:
    vars(estimator).pop("_targets", None)


def adopt(estimator: Any, models: dict[Any, Any]) -> None:
    """Make these fitted `models` the estimator's, in place of any earlier fit."""
    first = vars(next(iter(models.values())))
    dropped = {*FROM_RESULT, *_SHARED, "_stream"}
    kept = {name: value for name, value in vars(estimator).items() if name not in dropped}
    shared = {name: first[name] for name in _SHARED if name in first}
    estimator.__dict__ = kept | shared | {"_targets": models}


def _with_parameters(estimator: Any, model: Any = None) -> Any:
    """Return a copy of a target's `model`, or a new one, that has the estimator's parameters."""
    changed, parameters = object.__new__(type(estimator)), estimator.get_params(deep=False)
    # Each target then draws what it would draw in a fit of its own.
    seed = {"random_state": deepcopy(estimator.random_state)}
    vars(changed).update(({} if model is None else vars(model)) | parameters | seed)
    return changed


def continued(estimator: Any, X: Any, columns: dict[Any, Any], weight: Any) -> dict[Any, Any]:
    """Return the targets' models after `partial_fit`. The estimator's own stay as they are."""
    earlier = vars(estimator).get("_targets")
    if earlier is not None or estimator._is_fitted:
        _check_targets(estimator, list(columns))
    earlier = earlier or dict.fromkeys(columns)
    return {
        name: _with_parameters(estimator, model).partial_fit(X, y, weight)
        for (name, model), y in zip(earlier.items(), columns.values(), strict=True)
    }


def fitted(estimator: Any, X: Any, columns: dict[Any, Any], weight: Any) -> dict[Any, Any]:
    """Return a fitted model for each target. Rows in memory are validated and measured once."""
    earlier = vars(estimator).get("_targets", {}) if estimator.warm_start else {}
    if is_dask(X) or earlier:
        models = {name: _with_parameters(estimator, earlier.get(name)) for name in columns}
        return {name: models[name].fit(X, y, weight) for name, y in columns.items()}
    first, models = _with_parameters(estimator), {}
    with first._preparing(X, next(iter(columns.values())), weight) as prepared:
        problem = prepared.problem
        known = split_reserved(first, prepared.X, problem.traits)[1].to(problem.rows.device)
        problems = [_problem_of(first, problem, known, name, y) for name, y in columns.items()]
        for name, problem in zip(columns, _with_one_pass(problems), strict=True):
            models[name] = model = _with_parameters(estimator, first)
            model._fit_prepared(prepared._replace(problem=problem))
    return models


def _problem_of(first: Any, problem: Problem, known: Known, name: Any, y: Any) -> Problem:
    """Return the problem with the y of another target."""
    shared, traits = problem.rows_in_memory, problem.traits
    try:
        y = first._encode_target(check_target(first, y, shared.n_rows), None, traits, None)[0]
        y, _ = with_known(shared.device.move(y), known, traits)
    except ValueError as error:
        error.add_note(f"This happened with the target {name!r}.")
        raise
    rows = replace(shared, y=y)
    scaling = replace(problem.scaling, target=target_statistics(rows, traits.link))
    return build_problem(
        rows, scaling, replace(problem.settings, rng=deepcopy(problem.settings.rng))
    )


def _with_one_pass(problems: list[Problem]) -> list[Problem]:
    """Return least-squares problems with their reduced rows, which one pass gives to all."""
    first, settings = problems[0], problems[0].settings
    is_linear = not (
        settings.hidden_layer_sizes or settings.is_large or settings.solver.is_stochastic
    )
    if not (is_linear and linear_driver(first) is fit_least_squares and suits_gram(first)):
        return problems
    rows, width = first.rows_in_memory, first.scaling.design.width
    targets = namespace(rows.y).stack([values_of(each.rows_in_memory.y) for each in problems]).T
    root = root_by_gram(first.scaling.design.to(rows.device), rows, targets)
    return [
        replace(problem, reduced_rows=root[:, [*range(width), width + index]])
        for index, problem in enumerate(problems)
    ]


def stacked(method: F) -> F:
    """Make a prediction method call each target's model, and stack their results."""
    signature = inspect.signature(method)

    @wraps(method)
    def dispatched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_targets" not in vars(self):
            return method(self, *args, **kwargs)
        arguments = signature.bind(self, *args, **kwargs).arguments
        del arguments["self"]
        if "random_state" in arguments:  # One seed for all would give them the same draws.
            arguments["random_state"] = generator(arguments["random_state"])
        return stack_targets(method(model, **arguments) for model in self.estimators_)

    return cast(F, dispatched)
