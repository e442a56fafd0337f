"""Check whether a fitted model can be trusted, and say what to do if it cannot."""

from __future__ import annotations

import html
import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone

from sklearn_blr.backend import Array, to_host
from sklearn_blr.checking import residuals
from sklearn_blr.data.table import Table
from sklearn_blr.estimators.attributes import reporting_matrix
from sklearn_blr.estimators.leave_one_out import left_out_distribution, obstacle, training_rows
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.integration import exact_posterior, integrate, uncorrected_group
from sklearn_blr.inspection import reach, refuse_drift
from sklearn_blr.predictive.predict import weight_distribution

# Two posteriors disagree if a weight's median moves by more than this many standard deviations, or
# the width of its 90% interval by more than this factor. That interval then covers about 80%.
_MEDIAN_ERROR, _WIDTH_ERROR = 0.5, 1.25
_LEVELS = np.array([0.05, 0.5, 0.95])
_INTERVAL_STDS = 3.29  # the width of a normal's 90% interval
# A row dominates if leaving it out moves the posterior by this many nats, which is as much as
# moving one weight by two and a half sds, and by this share of what all rows move it.
_DOMINANT_NATS, _DOMINANT_SHARE = 3.0, 0.3
_N_LISTED_ROWS = 5
_MOST_COLUMNS = 200  # The residuals are compared with so many of the first numeric columns.
_DEFAULT_ADVICE = "Call fit on all rows at once, or give weakly determined weights a prior."
_PREDICTION = "the prediction"
# The parameters that choose how the posterior is approximated, at their defaults.
_DEFAULT_METHOD = {
    **dict.fromkeys(
        ("solver", "covariance_type", "learning_rate", "batch_size", "max_iter", "tol"), "auto"
    ),
    "warm_start": False,
    "verbose": False,
}


@dataclass
class Diagnosis:
    """The report of `diagnose`.

    Attributes
    ----------
    ok : bool
        Whether no check found a problem.
    problems : list of str
        Each says what is wrong, and what to do.
    notes : list of str
        What the other checks found, and which could not be made.
    coverage : float or None
        The share of a regressor's rows that lie within their left-out 90% intervals.
    influential_rows : list of int
        The positions of the rows that move the posterior most, in that order.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: float | None = None
    influential_rows: list[int] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        count = len(self.problems)
        head = f"{count} problem{'s' * (count > 1)} found." if count else "No problem found."
        items = [("! ", text) for text in self.problems] + [("- ", text) for text in self.notes]
        lines = (textwrap.fill(mark + text, 100, subsequent_indent="  ") for mark, text in items)
        return "\n".join([head, *lines])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def diagnose(model: Any, X: Any, y: Any, sample_weight: Any = None) -> Diagnosis:
    """Check a model on the rows that it was fitted on. `model` is as in `predict_dist`.

    It checks that the posterior agrees with an exact one, that left-out intervals cover, that the
    residuals look as the likelihood says, and that no row dominates. A linear model is fitted once
    more for the first check.
    """
    estimator, X = reach(model, X)
    refuse_drift(estimator, "diagnose", "Score each row with predict_dist before partial_fit.")
    report, result = Diagnosis(), estimator._result
    with estimator._predicting(X) as checked:
        training_rows(estimator, checked, y, sample_weight)  # Refuse other rows before any work.
    if not result.diagnostics.converged:
        report.problems.append("The fit did not converge. Follow the advice of its warning.")
    if not result.has_posterior:
        report.problems.append(
            f"solver={result.solver!r} learns no posterior, so the weights seem certain. Use "
            "solver='auto'."
        )
    if result.model.is_linear:
        default = _check_posterior(report, estimator, X, y, sample_weight)
        estimator = default if obstacle(result) else estimator
    else:
        report.notes.append("A network's posterior is too large to be compared with an exact one.")
    if reason := obstacle(estimator._result):
        report.notes.append(f"The residuals were not checked. {reason}")
    else:
        _check_rows(report, estimator, X, y, sample_weight)
    return report


def _check_posterior(report: Diagnosis, estimator: Any, X: Any, y: Any, weight: Any) -> Any:
    """Compare the weights' posterior with the best at hand. Return the default method's fit."""
    default = clone(estimator).set_params(**_DEFAULT_METHOD)
    with (
        warnings.catch_warnings(action="ignore"),  # The user's own fit has given them already.
        np.errstate(all="ignore"),
        default._preparing(X, y, weight) as prepared,
    ):
        problem = prepared.problem
        mode = fit(problem)
        exact = exact_posterior(mode, problem)
        default._set_new_result(exact or integrate(mode, problem.settings, problem), prepared)
    if not exact and (group := uncorrected_group(mode, problem)):
        report.problems.append(
            f"Each level of {group!r} has too few rows for a Gaussian posterior, and this model "
            "is beyond the methods that correct for that. The group's sd and the other weights "
            "are probably too small. Use fewer slopes, groups or classes, the default prior and no "
            "class_weight, or check the result with MCMC."
        )
    if not estimator._result.has_posterior or default._model_columns != estimator._model_columns:
        return default
    found, expected = (
        weight_distribution(each._result, reporting_matrix(each._result, each._encoding)).ppf(
            _LEVELS
        )
        for each in (estimator, default)
    )
    widths = expected[:, 2] - expected[:, 0]
    shift = np.max(np.abs(found[:, 1] - expected[:, 1]) / widths) * _INTERVAL_STDS
    ratios = (found[:, 2] - found[:, 0]) / widths
    name = "an exact sampler's" if exact else "the default method's"
    name = "the exact one" if exact and problem.traits.conjugate else name
    sizes = (
        f"its intervals are {ratios.min():.2f} to {ratios.max():.2f} times as wide, and its "
        f"medians are up to {shift:.2f} standard deviations away"
    )
    parameters = estimator.get_params(deep=False)
    chosen = [key for key in _DEFAULT_METHOD if parameters[key] != "auto" == _DEFAULT_METHOD[key]]
    if shift > _MEDIAN_ERROR or np.abs(np.log(ratios)).max() > np.log(_WIDTH_ERROR):
        advice = f"Leave {' and '.join(chosen)} at 'auto'." if chosen else _DEFAULT_ADVICE
        report.problems.append(f"The posterior differs from {name}: {sizes}. {advice}")
    elif exact or chosen:
        report.notes.append(f"The posterior agrees with {name}: {sizes}.")
    else:
        report.notes.append("No exact sampler suits this model, or one of this size.")
    return default


def _numeric_columns(estimator: Any, X: Any, rows: Array) -> dict[str, Array]:
    """Return these rows of the first numeric columns of a dense X, by how to refer to them."""
    table, names = Table.of(X), getattr(estimator, "feature_names_in_", None)
    factors = estimator._encoding.factors if estimator._encoding else ()
    skipped = {column for factor in factors for column in factor.columns}
    count = 0 if table.is_sparse else min(table.shape[1], _MOST_COLUMNS)
    return {
        repr(column if names is None else names[column]): table.vector(column)[rows]
        for column in range(count)
        if column not in skipped
    }


def _check_rows(report: Diagnosis, estimator: Any, X: Any, y: Any, weight: Any) -> None:
    """Check each row against what the model would have predicted without it."""
    result = estimator._result
    with estimator._predicting(X) as checked:
        rows = training_rows(estimator, checked, y, weight)[0]
        distribution, influence, is_undetermined = left_out_distribution(
            estimator, result.mode, rows
        )
        mean, influence, target = map(to_host, (distribution.mean(), influence, rows.y))
        kept = np.flatnonzero(
            ~to_host(is_undetermined) & (to_host(rows.batch(slice(None)).weight) > 0)
        )
        if not kept.size:
            report.notes.append(
                "The residuals were not checked, as the model fits every row exactly."
            )
            return
        columns = _numeric_columns(estimator, X, kept)
        if estimator.get_params().get("class_weight") is not None:
            report.notes.append("The probabilities were not checked, as class_weight shifts them.")
        elif result.n_classes:
            _check_classes(report, mean[kept], target[kept], columns)
        else:
            scores = residuals.normal_scores(distribution, target)[kept]
            _check_scores(report, result.traits, scores, kept, {_PREDICTION: mean[kept]} | columns)
    order = kept[np.argsort(-influence[kept])]
    report.influential_rows = order[:_N_LISTED_ROWS].tolist()
    least = max(_DOMINANT_NATS, _DOMINANT_SHARE * influence[kept].sum())
    if dominant := order[influence[order] > least].tolist():
        report.problems.append(
            f"Rows {dominant} dominate the fit: leaving one out moves the posterior by up to "
            f"{influence[order[0]]:.1f} nats. Check them for errors, or transform a skewed column."
        )
    else:
        report.notes.append(
            f"No row dominates. The most influential are {report.influential_rows}."
        )


def _trend_problem(name: str) -> str:
    if name == _PREDICTION:
        return (
            "The model is too high for some predictions and too low for others. Add a Smooth or "
            "an interaction, or try another likelihood."
        )
    return f"The residuals follow a curve in column {name}. Add Smooth({name}) to terms."


def _check_scores(
    report: Diagnosis, traits: Any, scores: Array, rows: Array, columns: dict[str, Array]
) -> None:
    """Check a regressor's left-out normal scores."""
    report.coverage = residuals.coverage_of(scores)
    if problem := residuals.wrong_width(scores, traits):
        report.problems.append(problem)
    else:
        report.notes.append(
            f"Left-out {residuals.COVERAGE:.0%} intervals cover {report.coverage:.0%} of the rows."
        )
    found = [residuals.outliers(scores, rows, traits)]
    variances = np.full(scores.size, max(np.mean(scores**2), 1.0))
    if name := residuals.trend(scores, variances, columns):
        found.append(_trend_problem(name))
    if name := residuals.changing_noise(scores, columns):
        where = name if name == _PREDICTION else f"column {name}"
        advice = "'heteroscedastic' or 'gamma'" if traits.link == "identity" else None
        found.append(
            f"The size of the residuals changes with {where}. "
            + (f"Use likelihood={advice}." if advice else "Try another likelihood.")
        )
    report.problems += filter(None, found)
    if not any(found):
        report.notes.append("The residuals show no outliers, curves or changes of size.")


def _check_classes(report: Diagnosis, proba: Array, y: Array, columns: dict[str, Array]) -> None:
    """Check the left-out probabilities of the second class or, of more, of the likeliest one."""
    chosen = np.ones(len(y), dtype=int) if proba.shape[1] == 2 else proba.argmax(axis=1)
    chance = proba[np.arange(len(y)), chosen]
    columns = {_PREDICTION: chance} | (columns if proba.shape[1] == 2 else {})
    if name := residuals.trend((y == chosen) - chance, chance * (1 - chance), columns):
        report.problems.append(_trend_problem(name))
    else:
        report.notes.append("Left-out probabilities agree with the classes' frequencies.")
