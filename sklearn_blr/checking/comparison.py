"""Rank models by how well they predict rows that they have not seen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sklearn_blr.backend import to_host
from sklearn_blr.estimators.validation.inputs import check_weights
from sklearn_blr.inspection import Summary, leave_one_out


def compare(models: Mapping[Any, Any], X: Any, y: Any, sample_weight: Any = None) -> Summary:
    """Return a table of fitted models, best first, by their `leave_one_out` scores.

    `models` maps names to models, which must all have been fitted on these rows.

    Returns
    -------
    dict of arrays
        `log_density` is a `model`'s left-out log density, summed over the rows. `difference` is
        that less the best model's, and `std_error` is the standard error of the difference. A
        difference of less than about two standard errors may be chance.
    """
    if not (isinstance(models, Mapping) and models):
        raise ValueError(
            f"models must be a dict from names to fitted models, not empty; got {models!r:.60}."
        )
    by_model = []
    for name, model in models.items():
        try:
            scores = to_host(leave_one_out(model, X, y, sample_weight)["log_density"])
        except (TypeError, ValueError) as error:
            error.add_note(f"This happened with the model {name!r}.")
            raise
        by_model.append(scores.reshape(len(scores), -1).sum(axis=1, dtype=np.float64))
    weight = check_weights(sample_weight, len(by_model[0]))
    weight = np.ones(len(by_model[0])) if weight is None else weight
    scores, weight = np.stack(by_model)[:, weight > 0], weight[weight > 0]
    order = np.argsort(-(scores @ weight), kind="stable")
    gaps = scores[order] - scores[order[0]]
    deviations = gaps - np.average(gaps, axis=1, weights=weight, keepdims=True)
    return Summary(
        model=np.fromiter(models, dtype=object)[order],
        log_density=scores[order] @ weight,
        difference=gaps @ weight,
        # A row is left out with all its weight, so it counts as one observation.
        std_error=np.sqrt(deviations**2 @ weight**2),
    )
