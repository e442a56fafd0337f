"""Warn of doubts about the fit of a `BLRKalmanRegressor`."""

from __future__ import annotations

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.inference.dispersion import warn_of_overdispersed_fits
from sklearn_blr.latent.kalman.fit import KalmanFit

# If an uncentred column's standard deviation is a smaller share of its mean, its square is lost in
# the smoother's rounding.
_LEAST_RELATIVE_STD = 1e-6
# Counts with less than this multiple of the assumed variance draw no warning, as in `BLRRegressor`.
_HARMFUL_RATIO = 1.5


def warn_of_doubts(fit: KalmanFit) -> None:
    """Warn of undetermined weights, and of a fit that did not converge."""
    if not fit.is_determined:
        _warn_of_offsets(fit)
    if not fit.converged:
        advice = "Raise max_iter or tol, or give process_noise."
        warn_caller(f"The fit did not converge. {advice}", ConvergenceWarning)


def warn_of_overdispersion(fit: KalmanFit, hidden_ratio: float = 1.0) -> None:
    """Warn if the process noise has absorbed extra variance, or else if the residuals show some."""
    if hidden_ratio <= _HARMFUL_RATIO:
        warn_of_overdispersed_fits(fit.result.likelihood, fit.row_fits())
        return
    traits = fit.result.traits
    warn_caller(
        f"y is overdispersed: its variance is about {hidden_ratio:.3g} times what "
        f"likelihood={traits.name!r} assumes. The fit has mistaken that for drift, so "
        "process_noise_ is too large and the forecasts follow the noise. "
        f"{traits.overdispersion_advice}",
        UserWarning,
    )


def _warn_of_offsets(fit: KalmanFit) -> None:
    """Warn of an uncentred column that varies too little to be told from a constant."""
    columns = fit.result.scaling.columns
    is_nearly_constant = (columns.low != columns.high) & (
        np.sqrt(columns.variance) < _LEAST_RELATIVE_STD * np.abs(columns.mean)
    )
    if fit.centering is not None:  # Columns that were centred are safe.
        is_nearly_constant &= (
            np.count_nonzero(fit.centering, axis=0)[: is_nearly_constant.size] == 1
        )
    if is_nearly_constant.any():
        warn_caller(
            f"Column {int(is_nearly_constant.argmax())} of X varies by less than a millionth of "
            "its mean, which is too little to determine its weight. Subtract a typical value from "
            "it.",
            UserWarning,
        )
