"""Regression whose weights drift, fitted by the Kalman filter and smoother."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, namespace, resolve_device, to_host
from sklearn_blr.backend.arrays import suits_float32
from sklearn_blr.estimators.base import BLREstimator, requested_quantiles
from sklearn_blr.estimators.kalman_checks import (
    check_size,
    explaining_overflow,
    read_drift,
    read_target,
    refuse_change,
    refuse_likelihood,
)
from sklearn_blr.estimators.kalman_warnings import warn_of_doubts, warn_of_overdispersion
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import check_weights, result_dtype
from sklearn_blr.estimators.validation.targets import check_support
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.adaptation import WINDOW_ROWS, Window, adapt, learns_noises
from sklearn_blr.latent.kalman.dispersion import hidden_variance_ratio
from sklearn_blr.latent.kalman.fit import (
    KalmanFit,
    KalmanResult,
    KalmanSettings,
    continue_filter,
    fit_drift,
    weight_units,
)
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import with_learnt_values
from sklearn_blr.loop import Report
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.compound import distribution_of_y
from sklearn_blr.solvers.progress import progress_bar

# A stream refits all its rows in each call until it has observed as many as a window holds. This is
# the most rows, including missing ones, that it waits for them. It bounds the cost of those refits.
_MAX_FIRST_ROWS = 4096
# A later batch is tested for overdispersion only if it has this many observed rows. A stream
# repeats the test without end, and on short batches it would raise false alarms.
_LEAST_TESTED_ROWS = 256
_NOTHING_SEEN = "Every y is NaN. At least one row must be observed."


class BLRKalmanRegressor(RegressorMixin, BLREstimator):
    """Linear regression whose weights drift: ``next w = transition @ w + process noise``.

    Rows are time steps, and NaN in y is a missing observation. The first step's weights have a
    flat prior.

    Parameters
    ----------
    likelihood : str or an object from `likelihoods`, default="gaussian"
        Any likelihood of `BLRRegressor` except "heteroscedastic", "binomial", `ZeroInflated` and
        `Censored`.
    transition : array of shape (n_features, n_features) or None, default=None
        None makes each weight a random walk. The intercept is always a random walk.
    process_noise : "auto", float or array, default="auto"
        The variance of each weight's change in one step, with the intercept's last. "auto" learns
        them all, and NaN in an array learns that one. 0 gives a weight no process noise.
    fit_intercept : bool, default=True
    max_iter : "auto" or int, default="auto"
        The largest number of updates of the learnt noises.
    tol : "auto" or float, default="auto"
        The change, in standard errors, at which to stop.
    verbose : bool, default=False
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    coef_path_, coef_path_std_ : ndarray of shape (n, n_features)
        The smoothed weights at each row of the last `fit` or `partial_fit`. The standard deviations
        allow for the uncertainty of a learnt process noise, as forecasts do.
    intercept_path_, intercept_path_std_ : ndarray of shape (n,)
    coef_, coef_std_, intercept_, intercept_std_ : ndarray or float
        The values at the last row, where the smoother and the filter agree.
    process_noise_ : ndarray of shape (n_features + fit_intercept,)
        The given variances, and the most likely values of the learnt ones.
    likelihood_ : object
        The likelihood with its learnt values.
    elbo_ : float
        The evidence lower bound of all rows so far. For a Gaussian likelihood it is the
        log-likelihood.
    loss_curve_ : list of float
    n_iter_, n_features_in_ : int
    converged_ : bool
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRKalmanRegressor
    >>> model = BLRKalmanRegressor(transition=[[1, 1], [0, 1]], fit_intercept=False)
    >>> model = model.fit([[1, 0]] * 6, [1, 2, 3, float("nan"), 5, 6])
    >>> model.forecast([[1, 0]] * 2).round(2)
    array([7., 8.])
    """

    __module__ = "sklearn_blr"
    __metadata_request__predict: ClassVar = {
        "return_std": True,
        "quantiles": True,
        "epistemic": True,
    }
    _window: Window | None = None  # It holds the recent rows, and is never saved.
    _centering: Array | None = None

    def __init__(
        self,
        likelihood: str | Likelihood = "gaussian",
        *,
        transition: Any = None,
        process_noise: Any = "auto",
        fit_intercept: bool = True,
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.transition = transition
        self.process_noise = process_noise
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.device = device

    @property
    def _static_model(self) -> BLRRegressor:
        """The same model without drift, which validates the parameters that both share."""
        shared = ("likelihood", "fit_intercept", "max_iter", "tol", "verbose")
        return BLRRegressor(prior_precision=0, **{name: getattr(self, name) for name in shared})

    def set_params(self, **params: Any) -> Self:
        """Set parameters as in scikit-learn.

        Nested parameters such as ``likelihood__df`` also work if the likelihood is given by name.
        """
        if any(name.startswith("likelihood__") for name in params):
            nested = {
                name: params.pop(name) for name in list(params) if name.startswith("likelihood")
            }
            params["likelihood"] = self._static_model.set_params(**nested).likelihood
        return super().set_params(**params)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the noises and smooth the weights. A failed fit leaves the estimator as it was."""
        return self._fit(X, y, is_first=True, is_stream=False)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Run the filter over the next time steps. It keeps learning the noises as it goes."""
        return self._fit(X, y, is_first=not hasattr(self, "coef_"), is_stream=True)

    def _fit(self, X: Any, y: Any, *, is_first: bool, is_stream: bool) -> Self:
        """Fit from the start, refit with the stored first rows, or continue the filter."""
        likelihood, settings = self._static_model._read_parameters()
        refuse_likelihood(settings.traits)
        device = resolve_device(self.device, X)
        with all_or_nothing(self), device.active():
            X = self._read_rows(X, reset=is_first)
            n_rows = X.shape[0]
            y = read_target(self, y, n_rows)
            check_support(np.where(np.isnan(y), 1, y), settings.traits)
            drift = read_drift(self)
            dtype = result_dtype(X)
            check_size(n_rows, drift.variances.size, "Give partial_fit shorter batches")
            if not is_first:
                refuse_change(self, likelihood, settings, drift)
            options = KalmanSettings(
                settings.likelihood, settings.fit_intercept, settings.tol, settings.max_iter
            )
            from_start = is_first or self._has_all_rows
            with (
                progress_bar(settings.verbose, "Fitting", "step", None) as report,
                explaining_overflow(),
            ):
                if from_start:
                    if not is_first and self._window is not None:
                        window = self._window.including(X, y)
                        X, y = window.X, window.y
                    fit = self._fit_from_start(device.move(X), y, drift, options, report, is_stream)
                else:
                    fit = self._continue(device.move(X), y, drift, options, report)
            self._set_fitted_attributes(fit, n_rows, dtype)
            self.likelihood_ = with_learnt_values(likelihood, fit.result.likelihood)
            warn_of_doubts(fit)
            if fit.converged and fit.result.traits.overdispersion_advice and not fit.lacks_counts:
                if from_start:
                    ratio = hidden_variance_ratio(device.move(X), y, drift, options, fit)
                    warn_of_overdispersion(fit, ratio)
                elif np.sum(~np.isnan(y)) >= _LEAST_TESTED_ROWS:
                    warn_of_overdispersion(fit)
        return self

    @property
    def _has_all_rows(self) -> bool:
        """Whether the stream is so young that it still refits its rows from the start."""
        return self._window is not None and self._window.start is None

    def _fit_from_start(
        self,
        X: Array,
        y: Array,
        drift: Drift,
        options: KalmanSettings,
        report: Report,
        is_stream: bool,
    ) -> KalmanFit:
        """Fit all rows so far, and keep them for the next call if they are too few."""
        if not (n_seen := np.sum(~np.isnan(y))):
            raise ValueError(_NOTHING_SEEN)
        fit = fit_drift(X, y, drift, options, report)
        is_young = n_seen < WINDOW_ROWS and (is_stream or not fit.is_determined)
        self.__dict__.pop("_window", None)
        if y.size < _MAX_FIRST_ROWS and (is_young or fit.lacks_counts):
            self._window = Window(None, np.array(to_host(X)), y.copy())
        return fit

    def _continue(
        self, X: Array, y: Array, drift: Drift, options: KalmanSettings, report: Report
    ) -> KalmanFit:
        """Filter the next rows, and revisit the recent ones if later rows can change their fit."""
        record, is_learnt = self._record, np.isnan(drift.variances)
        if not (learns_noises(record, is_learnt, options) or record.traits.multimodal):
            self.__dict__.pop("_window", None)
            return continue_filter(X, y, record, self._centering, options, report)
        window = self._window or Window.after(record, self.n_features_in_)
        fit, self._window = adapt(X, y, record, window, self._centering, is_learnt, options, report)
        return fit

    def _set_fitted_attributes(self, fit: KalmanFit, n_rows: int, requested: str) -> None:
        """Set the fitted attributes. The paths cover the last `n_rows`, which this call added."""
        record = fit.result
        width = self.n_features_in_
        self._record: KalmanResult = record
        self._centering = fit.centering
        dtype = self._result_dtype(requested)
        for suffix, path in (("", fit.means[-n_rows:]), ("_std", fit.stds[-n_rows:])):
            parts = {"coef": path[:, :width], "intercept": path[:, width:].sum(axis=1)}
            for name, values in parts.items():
                setattr(self, f"{name}_path{suffix}_", values.astype(dtype))
                setattr(self, f"{name}{suffix}_", values[-1].astype(dtype))
        self.process_noise_ = record.variances * weight_units(record.scaling, fit.centering) ** 2
        self.elbo_ = record.elbo
        self.converged_ = fit.converged
        self.loss_curve_ = fit.curve
        self.n_iter_ = len(fit.curve)

    def _result_dtype(self, requested: str) -> str:
        """Return the `requested` dtype, or float64 if float32 would round typical intervals."""
        if requested != "float32":
            return requested
        record = self._record
        columns = record.scaling.columns
        rows = np.stack([columns.mean, columns.mean + np.sqrt(columns.variance)])
        mean, variance = record.outputs(rows, self._centering, consecutive=False)
        size = np.abs(mean).max() + record.scaling.target_scale
        std = np.sqrt(variance.max())
        if record.traits.link == "log":
            size, std = np.exp(size), np.exp(size) * std
        return requested if suits_float32(float(size), float(std)) else "float64"

    def predict(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """Predict as `BLRRegressor.predict` does, with every row taken as the next time step."""
        return self._summarize(X, return_std, quantiles, epistemic=epistemic, consecutive=False)

    def forecast(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """Predict as `predict` does, with the rows taken as consecutive future time steps."""
        return self._summarize(X, return_std, quantiles, epistemic=epistemic, consecutive=True)

    def predict_dist(self, X: Any) -> RegressionDistribution:
        """Return the distribution of y at the next time step, for each row."""
        with self._predicting(X) as X:
            return self._distribution(X)

    def forecast_dist(self, X: Any) -> RegressionDistribution:
        """Return the distribution of y at each of the next time steps, one for each row."""
        with self._predicting(X) as X:
            return self._distribution(X, consecutive=True)

    def _summarize(self, X: Any, return_std: bool, quantiles: Any, **options: bool) -> Any:
        """Return the mean, the mean and standard deviation, or quantiles of `_distribution`."""
        levels = requested_quantiles(quantiles, return_std)
        # The epistemic distribution has the same mean, and exists even for a loss without a
        # density.
        options["epistemic"] |= levels is None and not return_std
        with self._predicting(X) as X:
            dist = self._distribution(X, **options)
            if levels is not None:
                return dist.ppf(levels)
            return (dist.mean(), dist.std()) if return_std else dist.mean()

    def _distribution(
        self, X: Array, *, epistemic: bool = False, consecutive: bool = False
    ) -> RegressionDistribution:
        """Return the distribution of y or, if `epistemic`, of its expected value.

        If `consecutive`, the rows are successive time steps. Otherwise each is the next step.
        """
        record = self._record
        dtype = self._result_dtype(result_dtype(X))
        xp = namespace(X)
        check_size(X.shape[0] * consecutive, record.mean.size, "Forecast fewer steps")
        with explaining_overflow():
            mean, variance = record.outputs(X, self._centering, consecutive=consecutive)
            if not bool(xp.all(xp.isfinite(variance))):
                raise InvalidCandidate
        return distribution_of_y(record.likelihood, mean, variance, dtype, epistemic=epistemic)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of `forecast`, which takes the rows to follow the fitted ones in time.

        Rows whose y is missing are left out.
        """
        forecasts = to_host(self.forecast(X))
        y, weight = self._scored(y, sample_weight, forecasts.size)
        return r2_score(y[weight > 0], forecasts[weight > 0], sample_weight=weight[weight > 0])

    def _scored(self, y: Any, sample_weight: Any, n_rows: int) -> tuple[Array, Array]:
        """Return y and the weights for a score. A missing y gets a valid value and weight 0."""
        y = read_target(self, y, n_rows)
        if not (seen := ~np.isnan(y)).any():
            raise ValueError(_NOTHING_SEEN)
        weight = check_weights(1.0 if sample_weight is None else sample_weight, n_rows)
        return np.where(seen, y, y[seen][0]), seen * weight

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        if (rows := self.__dict__.pop("_first_rows", None)) is not None:  # Only format 3 saved any.
            self._window = Window(None, *rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        target_tags = self._static_model.__sklearn_tags__().target_tags
        return replace(tags, target_tags=replace(target_tags, multi_output=False))
