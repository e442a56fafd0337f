"""Validate the parameters, the target and the size of a `BLRKalmanRegressor`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from sklearn_blr.backend import Array, checks, to_host
from sklearn_blr.estimators.validation.inputs import check_real_target, check_target
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.settings import Settings
from sklearn_blr.latent.kalman.fit import weight_units
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import refuse_other_likelihood
from sklearn_blr.likelihoods.traits import Traits

# The limit on steps times squared weights in one call. Each entry takes about 130 bytes, so this
# is about 5 GB.
MAX_ENTRIES = 40_000_000
# Even a series of this many steps must fit within that limit, or there are too many features.
_SHORTEST_SERIES = 10


def refuse_likelihood(traits: Traits) -> None:
    """Raise if weights cannot drift under a likelihood with these traits."""
    if traits.has_bounds or traits.sizes == "trials":
        raise ValueError(
            f"BLRKalmanRegressor takes neither bounds nor trials, so it cannot fit the "
            f"likelihood {traits.name!r}. Use BLRRegressor with a Smooth of the time."
        )
    if traits.n_outputs > 1:
        raise ValueError(
            "BLRKalmanRegressor needs a likelihood with one output, and "
            f"{traits.name!r} has two. Use likelihood='student_t' for noise with "
            "heavy tails, or 'negative_binomial' for counts with many zeros."
        )


def read_target(estimator: Any, y: Any, n_rows: int) -> Array:
    """Return y as a NumPy array of float64, with NaN where it is missing."""
    if isinstance(y, np.ma.MaskedArray):  # A plain conversion would drop the mask.
        y = np.ma.filled(checks.real_target(y), np.nan)
    y = check_target(estimator, y, n_rows)
    checks.refuse_dates("y", y)
    is_missing = np.array([_is_missing(v) for v in y]) if y.dtype.hasobject else y != y
    y = check_real_target(np.where(is_missing, 1, y) if is_missing.any() else y)
    return np.where(is_missing, np.nan, y)


def _is_missing(value: Any) -> bool:
    """Return whether the value is None, NaN or pandas' NA. A comparison with NA gives NA."""
    return value is None or (same := value == value) is value or not same


def read_drift(estimator: Any) -> Drift:
    """Validate `transition` and `process_noise`, and return them with any intercept added."""
    width = estimator.n_features_in_
    extra = int(estimator.fit_intercept)
    check_size(_SHORTEST_SERIES, width + extra, "Use fewer features")
    transition = np.eye(width) if estimator.transition is None else estimator.transition
    hint = ": a row and a column for each feature, and none for the intercept"
    transition = checks.numbers("transition", transition, (width, width), hint)
    variances = _read_variances(estimator.process_noise, width + extra)
    return Drift(block_diag(transition, np.eye(extra)), variances)


def _read_variances(value: Any, size: int) -> Array:
    """Validate `process_noise`, and return `size` variances with NaN for those to learn."""
    try:
        variances = np.array(np.nan if checks.is_auto(value) else to_host(value), dtype=np.float64)
    except (TypeError, ValueError):
        variances = np.array(-1.0)
    is_valid = value is not None and not np.any((variances < 0) | np.isinf(variances))
    if not is_valid or variances.shape not in ((), (size,)):
        raise ValueError(
            f"process_noise must be 'auto', a variance, or {size} variances: one for each feature "
            f"and then any intercept's, with NaN for one to learn; got {value!r}."
        )
    return np.full(size, variances)


def refuse_change(estimator: Any, likelihood: Likelihood, settings: Settings, drift: Drift) -> None:
    """Raise if a parameter has changed that `partial_fit` must keep as it was fitted."""
    record = estimator._record
    is_same_likelihood = record.likelihood.is_like(settings.likelihood)
    if not is_same_likelihood or record.scaling.intercept != settings.fit_intercept:
        last = {"likelihood": record.traits.name, "fit_intercept": record.scaling.intercept}
        raise ValueError(f"partial_fit cannot go on from a fit with {last}. Call fit.")
    if estimator._has_all_rows:  # These rows are refitted, so any values will do.
        return
    refuse_other_likelihood(likelihood, estimator.likelihood_)
    units = weight_units(record.scaling, estimator._centering)
    is_given = ~np.isnan(drift.variances)
    pairs = {
        "transition": (drift.transition, record.transition * units[:, None] / units),
        "process_noise": (drift.variances[is_given], estimator.process_noise_[is_given]),
    }
    for name, (given, fitted) in pairs.items():
        if not np.allclose(given, fitted, rtol=1e-6, atol=0):
            raise ValueError(f"partial_fit cannot go on with another {name}. Call fit.")


def check_size(n_steps: int, n_weights: int, way_out: str) -> None:
    """Raise if the smoother would need too much memory. `way_out` is the advice to give."""
    if n_steps * n_weights**2 > MAX_ENTRIES:
        raise ValueError(
            f"BLRKalmanRegressor is limited to {MAX_ENTRIES:,} steps x weights^2 in a call, and X "
            f"has {n_weights:,} weights. {way_out}, or use BLRRegressor with half_life."
        )


@contextmanager
def explaining_overflow() -> Iterator[None]:
    """Turn a numerical failure of the smoother into an error that says what to change."""
    try:
        yield
    except InvalidCandidate as error:
        raise ValueError(
            "The weights' variance overflows. Use a transition with no eigenvalue above 1, a "
            "smaller process_noise, or fewer steps without an observation."
        ) from error
