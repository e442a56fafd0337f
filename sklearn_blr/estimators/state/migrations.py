"""Each migration turns the saved state of one format into that of the next."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

Plain: TypeAlias = dict[str, Any]


def _from_format_1(state: Plain) -> Plain:
    """Format 1 holds only linear models with a Gaussian posterior."""
    if (fit := state["fit"]) is None:
        return state
    record = fit["record"] | {"hidden_layer_sizes": (), "activation": "tanh"}
    record |= {"family": "gaussian", "switches": None}
    record["n_outputs"] = record["mean"].size // record["prior_precisions"].size
    record["prior_strengths"] = {"layer_1": record.pop("prior_strength")}
    if record["noise_dof"] is not None:
        record |= _without_inflation(record)
    return state | {"fit": fit | {"record": record}}


def _without_inflation(record: Plain) -> Plain:
    """Remove the Student-t variance inflation, which format 1 saved and later formats do not.

    Prediction multiplies a column's variance by ``1 + data share * (inflation - 1)``, where the
    share depends on that variance. So the `ratio` that undoes it solves a quadratic.
    """
    root, prior = record["root"], record["prior_precisions"]
    inflation = 1 + 2 / (record["noise_dof"] - 2)
    prior_shares = np.minimum(prior * root**2 if root.ndim == 1 else prior @ root[0] ** 2, 1)
    discriminant = (inflation - 2) ** 2 + 4 * (1 - prior_shares) * (inflation - 1)
    ratio = 2 / (inflation + np.sqrt(discriminant))
    return {"root": root * np.sqrt(ratio), "noise_precision": record["noise_precision"] * inflation}


def _from_format_2(state: Plain) -> Plain:
    """Format 2 holds only Gaussian and logistic likelihoods, and no stream."""
    if (fit := state["fit"]) is not None:
        names = ("logistic", "logit") if fit["record"]["n_classes"] else ("gaussian", "identity")
        added = {"likelihood": names[0], "link": names[1], "likelihood_parameters": {}}
        absent = dict.fromkeys(("prior_center", "tangent", "narrowed"))
        fit = fit | {"record": fit["record"] | added | absent}
    return state | {"fit": fit, "stream": None}


def _from_format_3(state: Plain) -> Plain:
    """Format 3 keeps neither the temperature nor the class weights of the fit itself.

    The parameters stand in for them. It has no sandwich covariance, and does not integrate
    over hyperparameters, so predictions stay the same.
    """
    attributes, fit, stream = state["attributes"], state["fit"], state["stream"]
    unweighted = {"design_effect": 1.0, "score_variance": None}
    plug_in: Plain = {"likelihood_stds": {}, "marginals": None, "integrated": None}

    def record(old: Plain) -> Plain:
        temperature = attributes["temperature"]
        is_valid = isinstance(temperature, Real) and 0 < float(temperature) < math.inf
        added = unweighted | plug_in | {"temperature": temperature if is_valid else 1.0}
        absent = dict.fromkeys(("kronecker", "low_rank", "calibration"))
        return _with_scale(old) | added | absent | {"factors": ()}

    if "classes_" in attributes:
        attributes = attributes | {
            "_class_weight": attributes["class_weight"],
            "calibration": "auto",
        }
    if fit is not None:
        fit = fit | {"record": record(fit["record"])}
    if stream is not None:
        fitted, past = stream["fitted"], stream["past"]
        is_online = stream["structure"]["solver"] in ("ogd", "ons")
        # Its rows are still there, so the next refit replaces the state of its filter.
        stream = {key: stream[key] for key in ("structure", "recent", "unfitted")} | {
            "fitted": fitted and record(fitted),
            "summary": {
                "past": past and _with_scale(past) | unweighted,
                "cells": None,
            },
            "n_first": stream["n_recent"] if is_online else 0,
        }
    return state | {"attributes": attributes, "fit": fit, "stream": stream}


def _kalman_from_format_3(state: Plain) -> Plain:
    if "_last" not in (attributes := state["attributes"]):
        return state
    return state | {"attributes": attributes | {"_last": _with_scale(attributes["_last"])}}


def _with_scale(record: Plain) -> Plain:
    """Keep the scales that format 3 gives a mostly-zero column and a constant target.

    The first is the column's sd, as if it had no zeros. The second is 1, not the target's size.
    """
    columns, target = (
        each and each | {"nonzero": np.ones(np.shape(each["mean"]))}
        for each in (record["scaling"]["columns"], record["scaling"]["target"])
    )
    if target and not np.sqrt(target["variance"][0]) > 2 * np.spacing(abs(target["mean"][0])):
        target = target | {"variance": np.ones(1)}
    return record | {"scaling": record["scaling"] | {"columns": columns, "target": target}}


def _from_format_4(state: Plain) -> Plain:
    """Format 4 has no terms, no sizes of rows, and no ordered classes."""
    uncorrelated = {"prior_correlations": ()}

    def record(old: Plain) -> Plain:
        low_rank, marginals, integrated = old["low_rank"], old["marginals"], old["integrated"]
        return (_without_sizes(old) | uncorrelated) | {
            "value_uncertainty": None,
            "class_ranks": None,
            "low_rank": low_rank and low_rank | {"levels": None},
            "marginals": marginals and tuple(m | {"is_correlation": False} for m in marginals),
            "integrated": integrated and tuple(each | uncorrelated for each in integrated),
        }

    fit, stream = state["fit"], state["stream"]
    fit = fit and fit | {"record": record(fit["record"])}
    if stream is not None:
        fitted, past = stream["fitted"], stream["summary"]["past"]
        summary = stream["summary"] | {"past": past and _without_sizes(past)}
        stream = stream | {"fitted": fitted and record(fitted), "summary": summary}
    attributes = state["attributes"] | {"terms": None}
    if "class_weight" not in attributes:
        attributes |= {"offset_col": None, "precision_col": None}
    return state | {"attributes": attributes, "fit": fit, "stream": stream}


def _kalman_from_format_4(state: Plain) -> Plain:
    if "_last" not in (attributes := state["attributes"]):
        return state
    last = _without_sizes(attributes["_last"]) | {"excess": None}
    return state | {"attributes": attributes | {"_last": last}}


def _without_sizes(record: Plain) -> Plain:
    return record | {"scaling": record["scaling"] | {"mean_size": 1.0}}


# By the format that they start from, and by estimator. One that is not listed did not change.
MIGRATIONS: dict[int, dict[str, Callable[[Plain], Plain]]] = {
    1: {"BLRRegressor": _from_format_1, "BLRClassifier": _from_format_1},
    2: {"BLRRegressor": _from_format_2, "BLRClassifier": _from_format_2},
    3: {
        "BLRRegressor": _from_format_3,
        "BLRClassifier": _from_format_3,
        "BLRKalmanRegressor": _kalman_from_format_3,
    },
    4: {
        "BLRRegressor": _from_format_4,
        "BLRClassifier": _from_format_4,
        "BLRKalmanRegressor": _kalman_from_format_4,
    },
}
