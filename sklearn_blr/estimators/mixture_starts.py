"""Where a Gaussian mixture starts and what its prior is, from its parameters and its rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, checks
from sklearn_blr.data import Source
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.estimators.components import Options, read_shapes
from sklearn_blr.latent.counts import TRACE
from sklearn_blr.latent.emissions import (
    blank_normals,
    cluster_centers,
    data_prior,
    nearest,
    subsample,
    taught,
)
from sklearn_blr.latent.mixing import Mixed, expect
from sklearn_blr.latent.normals import Normals, NormalWishart
from sklearn_blr.latent.shapes import Shapes
from sklearn_blr.latent.spacing import Spacing, column_spacing


def starter(
    estimator: Any, options: Options, rows: Source, columns: ColumnStatistics, last: Mixed | None
) -> Callable[[], Mixed]:
    """Each call gives another start: k-means', with whatever is given in its place.

    A warm start is the `last` fit, with the floor and the priors that are asked for now.
    """
    given = _given(estimator, options, columns.mean.size)
    sample = subsample(rows, options.n_components)
    spacing = column_spacing(sample, columns, options.n_components)
    floor, least = options.floor(spacing), options.least_variances(spacing)
    kind, scale = options.covariance_type, _start_scale(spacing)
    prior, weight_prior = None, None
    if options.is_bayesian:
        prior, weight_prior = _prior(estimator, rows, spacing), 1 / options.n_components
        if (value := estimator.weight_concentration_prior) is not None:
            weight_prior = checks.positive("weight_concentration_prior", value, "None or ")

    if last is not None:
        resumed = replace(last.normals, floor=floor, prior=prior, least_variances=least)
        return lambda: Mixed(resumed, weight_prior)

    def clustered() -> Normals:
        centers = given.get("means")
        if centers is None:
            centers = cluster_centers(sample, options.n_components, options.seed, scale, spacing)
        shares = nearest(centers, scale, rows.device)
        normals = taught(blank_normals(centers, spacing, kind, floor), rows, lambda b: shares(b.X))
        return replace(normals, least_variances=least)

    def start() -> Mixed:
        normals, parts = None, given
        if len(given) < 3:
            normals = clustered()
            own = (normals.counts + TRACE, normals.centers, normals.shapes.covariances)
            parts = dict(zip(("weights", "means", "covariances"), own, strict=True)) | given
        if given or normals is None:
            normals = Normals.at(Shapes(parts["means"], parts["covariances"]), kind, floor)
            q = Mixed(replace(normals, counts=parts["weights"] + TRACE), None)
            # A posterior starts from responsibilities, and not from parameters.
            normals = (q.moved(expect(q, rows)[0], 1.0) if prior else q).normals
        return Mixed(replace(normals, prior=prior, least_variances=least), weight_prior)

    return start


def _start_scale(spacing: Spacing) -> Array:
    """The units in which k-means compares the columns, which are X's own, as in scikit-learn.

    But one step of a discrete column counts at most as half the spread of the widest continuous
    one. Otherwise k-means would split on a column of coin tosses whenever its units are the larger.
    """
    spreads = spacing.spread[(spacing.resolution == 0) & np.isfinite(spacing.spread)]
    return np.maximum(2 * spacing.resolution / (spreads.max() if spreads.size else np.inf), 1.0)


def _given(estimator: Any, options: Options, size: int) -> dict[str, Any]:
    given, count = {}, options.n_components
    if (value := estimator.weights_init) is not None:
        given["weights"] = checks.probabilities("weights_init", value, (count,))
    if (value := estimator.means_init) is not None:
        given["means"] = checks.numbers("means_init", value, (count, size))
    if (value := estimator.precisions_init) is not None:
        means, kind = np.zeros((count, size)), options.covariance_type
        given["covariances"] = read_shapes(means, "precisions_init", value, kind).inverses
    return given


def _prior(estimator: Any, rows: Source, spacing: Spacing) -> NormalWishart:
    given, size = dict[str, Any](), spacing.median.size
    if (value := estimator.mean_prior) is not None:
        given["mean"] = checks.numbers("mean_prior", value, (size,))
    if (value := estimator.mean_precision_prior) is not None:
        given["count"] = np.asarray(checks.positive("mean_precision_prior", value, "None or "))
    if (value := estimator.degrees_of_freedom_prior) is not None:
        given["dof"] = np.asarray(checks.positive("degrees_of_freedom_prior", value, "None or "))
        if value <= size - 1:
            raise ValueError(f"degrees_of_freedom_prior must be above {size - 1}; got {value!r}.")
    if (value := estimator.covariance_prior) is not None:
        shapes = read_shapes(np.zeros((1, size)), "covariance_prior", value, "tied")
        given["scatter"] = shapes.covariances[0].copy()
    return data_prior(rows, spacing)._replace(**given)
