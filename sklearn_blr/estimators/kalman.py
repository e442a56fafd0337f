"""Regression whose weights drift: Kalman's filter and smoother."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import block_diag
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, checks, namespace, resolve_device, to_host
from sklearn_blr.backend.arrays import suits_float32
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.estimators.base import BLREstimator, requested_quantiles
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import (
    check_real_target,
    check_support,
    check_target,
    check_weights,
    result_dtype,
)
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.dispersion import warn_of_overdispersed_fits
from sklearn_blr.inference.settings import Settings
from sklearn_blr.latent.kalman.fit import (
    Followed,
    KalmanResult,
    KalmanSettings,
    fit_drift,
    follow_on,
    weight_units,
)
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import with_learnt_values
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.compound import distribution_of_y
from sklearn_blr.solvers.progress import progress_bar

MAX_ENTRIES = 40_000_000  # steps x weights^2. Each takes about 130 bytes.
_FIRST_ROWS = 256  # from which a stream learns its noises
_MOST_KEPT = 4096  # of those, with the missing ones
_LEAST_SPREAD = 1e-6  # of a column, over its mean
_NOTHING_SEEN = "Every y is NaN. At least one row must be observed."


class BLRKalmanRegressor(RegressorMixin, BLREstimator):
    """Linear regression whose weights drift: ``w' = transition @ w + noise``, from a flat start.

    Rows are time steps, and NaN in y is a missing observation.

    Parameters
    ----------
    likelihood : str or an object from `likelihoods`, default="gaussian"
        Any of `BLRRegressor`'s but "heteroscedastic".
    transition : array of shape (n_features, n_features) or None, default=None
        None is a random walk, which the intercept always is.
    process_noise : "auto", float or array, default="auto"
        The variance of each weight's step, the intercept's last. "auto", or NaN in an array, is
        learnt, and 0 holds a weight still.
    fit_intercept : bool, default=True
    max_iter : "auto" or int, default="auto"
        Updates of the learnt noises.
    tol : "auto" or float, default="auto"
        The change, in standard errors, at which to stop.
    verbose : bool, default=False
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    coef_path_, coef_path_std_ : ndarray of shape (n, n_features)
        The smoothed weights at each row of the last `fit` or `partial_fit`.
    intercept_path_, intercept_path_std_ : ndarray of shape (n,)
    coef_, coef_std_, intercept_, intercept_std_ : ndarray or float
        Those at the last row, which are the filter's.
    process_noise_ : ndarray of shape (n_features + fit_intercept,)
    likelihood_ : object
        The likelihood with its learnt values.
    elbo_ : float
        Of all rows so far. For a Gaussian likelihood it is the log-likelihood.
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
    _first_rows: tuple[Array, Array] | None = None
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
    def _still(self) -> BLRRegressor:
        """This model without any drift."""
        shared = ("likelihood", "fit_intercept", "max_iter", "tol", "verbose")
        return BLRRegressor(prior_precision=0, **{name: getattr(self, name) for name in shared})

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A likelihood that is given by name takes nested parameters too."""
        if any(name.startswith("likelihood__") for name in params):
            own = {name: params.pop(name) for name in list(params) if name.startswith("likelihood")}
            params["likelihood"] = self._still.set_params(**own).likelihood
        return super().set_params(**params)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the noises, and smooth. If this fails, the estimator is left as it was."""
        return self._fit(X, y, is_first=True, is_stream=False)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Filter the next time steps in, with the noises as they stand.

        Without an earlier `fit`, it learns them from the first 256 rows, as those come.
        """
        return self._fit(X, y, is_first=not hasattr(self, "coef_"), is_stream=True)

    def _fit(self, X: Any, y: Any, *, is_first: bool, is_stream: bool) -> Self:
        (likelihood, settings), device = self._read_parameters(), resolve_device(self.device, X)
        with all_or_nothing(self), device.active():
            X = self._read_rows(X, reset=is_first)
            y = self._read_target(y, X.shape[0])
            check_support(np.where(np.isnan(y), 1, y), settings.traits)
            drift, n_rows, requested = self._read_drift(), X.shape[0], result_dtype(X)
            _check_size(n_rows, drift.variances.size, "Give partial_fit shorter batches")
            if not is_first:
                self._refuse_change(likelihood, settings, drift)
                if self._first_rows is not None:
                    pairs = zip(self._first_rows, (to_host(X), y), strict=True)
                    X, y = map(np.concatenate, pairs)
            is_flat = is_first or self._first_rows is not None
            if is_flat and np.isnan(y).all():
                raise ValueError(_NOTHING_SEEN)
            own = KalmanSettings(
                settings.likelihood, settings.fit_intercept, settings.tol, settings.max_iter
            )
            with progress_bar(settings.verbose, "Fitting", "step", None) as report, _bounded():
                if is_flat:
                    found = fit_drift(device.move(X), y, drift, own, report)
                else:
                    found = follow_on(device.move(X), y, self._record, self._centering, own, report)
            is_short = np.sum(~np.isnan(y)) < _FIRST_ROWS and (is_stream or not found.is_determined)
            keeps = is_flat and y.size < _MOST_KEPT and (is_short or found.lacks_counts)
            self._first_rows = (np.array(to_host(X)), y.copy()) if keeps else None
            self._publish(found, n_rows, requested)
            if is_flat or hasattr(likelihood, "loss"):
                self.likelihood_ = with_learnt_values(likelihood, found.record.likelihood)
            if not found.is_determined:
                _warn_of_offsets(found)
            if not found.converged:
                advice = "Raise max_iter or tol, or give process_noise."
                warn_caller(f"The fit did not converge. {advice}", ConvergenceWarning)
            # A stream repeats this test without end, so short batches would raise false alarms.
            is_testable = (is_flat or np.sum(~np.isnan(y)) >= _FIRST_ROWS) and found.converged
            if settings.traits.overdispersion_advice and is_testable and not found.lacks_counts:
                warn_of_overdispersed_fits(found.record.likelihood, found.row_fits())
        return self

    def _read_parameters(self) -> tuple[Likelihood, Settings]:
        likelihood, settings = self._still._read_parameters()
        if settings.traits.n_outputs > 1:
            raise ValueError(
                "BLRKalmanRegressor needs a likelihood with one output, and "
                f"{settings.traits.name!r} has two. Use likelihood='student_t' for noise with "
                "heavy tails."
            )
        return likelihood, settings

    def _read_target(self, y: Any, n_rows: int) -> Array:
        """y in float64, with NaN where it is missing."""
        if isinstance(y, np.ma.MaskedArray):  # Converting it would bring back what is masked.
            y = np.ma.filled(y.astype(np.float64), np.nan)
        y = check_target(self, y, n_rows)
        is_missing = np.array([_is_missing(v) for v in y]) if y.dtype.hasobject else y != y
        y = check_real_target(np.where(is_missing, 1, y) if is_missing.any() else y)
        return np.where(is_missing, np.nan, y)

    def _read_drift(self) -> Drift:
        width, extra = self.n_features_in_, int(self.fit_intercept)
        _check_size(10, width + extra, "Use fewer features")
        transition = np.eye(width) if self.transition is None else self.transition
        hint = ": a row and a column for each feature, and none for the intercept"
        transition = checks.numbers("transition", transition, (width, width), hint)
        variances = _read_variances(self.process_noise, width + extra)
        return Drift(block_diag(transition, np.eye(extra)), variances)

    def _refuse_change(self, likelihood: Likelihood, settings: Settings, drift: Drift) -> None:
        record = self._record
        last = {"likelihood": record.traits.name, "fit_intercept": record.scaling.intercept}
        if list(last.values()) != [settings.traits.name, settings.fit_intercept]:
            raise ValueError(f"partial_fit cannot go on from a fit with {last}. Call fit.")
        if self._first_rows is not None:  # Those are fitted afresh, with any drift.
            return
        self._refuse_other_values(likelihood)
        units, is_given = weight_units(record.scaling, self._centering), ~np.isnan(drift.variances)
        pairs = {
            "transition": (drift.transition, record.transition * units[:, None] / units),
            "process_noise": (drift.variances[is_given], self.process_noise_[is_given]),
        }
        for name, (given, held) in pairs.items():
            if not np.allclose(given, held, rtol=1e-6, atol=0):
                raise ValueError(f"partial_fit cannot go on with another {name}. Call fit.")

    def _refuse_other_values(self, likelihood: Likelihood) -> None:
        """The filter holds the likelihood of the fit. A value of None asks for nothing else."""
        held = self.likelihood_
        if type(likelihood) is not type(held):
            raise ValueError(f"partial_fit cannot go on from a fit with {held!r}. Call fit.")
        values = held.get_params()
        for name, given in likelihood.get_params().items():
            # Neither None nor a custom loss's own objects, whose copies may compare unequal.
            is_comparable = isinstance(given, Real | str | list | tuple | np.ndarray)
            if is_comparable and not np.array_equal(given, values[name]):
                raise ValueError(
                    f"partial_fit cannot go on with likelihood__{name}={given!r}, as the fit had "
                    f"{values[name]!r}. Call fit."
                )

    def _publish(self, found: Followed, n_rows: int, requested: str) -> None:
        record, width = found.record, self.n_features_in_
        self._record: KalmanResult = record
        self._centering = found.centering
        dtype = self._result_dtype(requested)
        for suffix, path in (("", found.means[-n_rows:]), ("_std", found.stds[-n_rows:])):
            parts = {"coef": path[:, :width], "intercept": path[:, width:].sum(axis=1)}
            for name, values in parts.items():
                setattr(self, f"{name}_path{suffix}_", values.astype(dtype))
                setattr(self, f"{name}{suffix}_", values[-1].astype(dtype))
        self.process_noise_ = record.variances * weight_units(record.scaling, found.centering) ** 2
        self.elbo_, self.converged_ = record.elbo, found.converged
        self.loss_curve_, self.n_iter_ = found.curve, len(found.curve)

    def _result_dtype(self, requested: str) -> str:
        """X's dtype, unless float32 would round the intervals at typical rows."""
        if requested != "float32":
            return requested
        record, columns = self._record, self._record.scaling.columns
        rows = np.stack([columns.mean, columns.mean + np.sqrt(columns.variance)])
        mean, variance = record.outputs(rows, self._centering, in_turn=False)
        size, std = np.abs(mean).max() + record.scaling.target_scale, np.sqrt(variance.max())
        if record.traits.link == "log":
            size, std = np.exp(size), np.exp(size) * std
        return requested if suits_float32(float(size), float(std)) else "float64"

    def predict(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """As `BLRRegressor.predict`, with every row taken as the next time step."""
        return self._summary(X, return_std, quantiles, epistemic=epistemic, in_turn=False)

    def forecast(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """As `predict`, with the rows taken as the next time steps, one after another."""
        return self._summary(X, return_std, quantiles, epistemic=epistemic, in_turn=True)

    def predict_dist(self, X: Any) -> RegressionDistribution:
        """The distribution of y at the next time step, for each row."""
        with self._predicting(X) as X:
            return self._distribution(X)

    def forecast_dist(self, X: Any) -> RegressionDistribution:
        """The distribution of y at each of the next time steps."""
        with self._predicting(X) as X:
            return self._distribution(X, in_turn=True)

    def _summary(self, X: Any, return_std: bool, quantiles: Any, **options: bool) -> Any:
        levels = requested_quantiles(quantiles, return_std)
        options["epistemic"] |= levels is None and not return_std  # Any loss has that mean.
        with self._predicting(X) as X:
            dist = self._distribution(X, **options)
            if levels is not None:
                return dist.ppf(levels)
            return (dist.mean(), dist.std()) if return_std else dist.mean()

    def _distribution(
        self, X: Array, *, epistemic: bool = False, in_turn: bool = False
    ) -> RegressionDistribution:
        record, dtype, xp = self._record, self._result_dtype(result_dtype(X)), namespace(X)
        _check_size(X.shape[0] * in_turn, record.mean.size, "Forecast fewer steps")
        with _bounded():
            mean, variance = record.outputs(X, self._centering, in_turn=in_turn)
            if not bool(xp.all(xp.isfinite(variance))):
                raise InvalidCandidate
        return distribution_of_y(record.likelihood, mean, variance, dtype, epistemic=epistemic)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of `forecast`, as test rows follow the fitted ones in time. Missing y are left out."""
        forecasts = to_host(self.forecast(X))
        y, weight = self._scored(y, sample_weight, forecasts.size)
        return r2_score(y[weight > 0], forecasts[weight > 0], sample_weight=weight[weight > 0])

    def _scored(self, y: Any, sample_weight: Any, n_rows: int) -> tuple[Array, Array]:
        """y and the weights, where a missing y has another's value and no weight."""
        y = self._read_target(y, n_rows)
        if not (seen := ~np.isnan(y)).any():
            raise ValueError(_NOTHING_SEEN)
        weight = check_weights(1.0 if sample_weight is None else sample_weight, n_rows)
        return np.where(seen, y, y[seen][0]), seen * weight

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        return replace(tags, target_tags=self._still.__sklearn_tags__().target_tags)


def _is_missing(value: Any) -> bool:
    """None, NaN, or pandas' NA, whose comparisons give itself."""
    return value is None or (same := value == value) is value or not same


def _read_variances(value: Any, size: int) -> Array:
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


def _warn_of_offsets(found: Followed) -> None:
    """Some columns cannot be centred, and then one that barely moves passes for a constant."""
    columns = found.record.scaling.columns
    is_faint = (columns.low != columns.high) & (
        np.sqrt(columns.variance) < _LEAST_SPREAD * np.abs(columns.mean)
    )
    if found.centering is not None:
        is_faint &= np.count_nonzero(found.centering, axis=0)[: is_faint.size] == 1
    if is_faint.any():
        warn_caller(
            f"Column {int(is_faint.argmax())} of X varies by less than a millionth of its mean, "
            "which is too little to determine its weight. Subtract a typical value from it.",
            UserWarning,
        )


def _check_size(n_steps: int, n_weights: int, way_out: str) -> None:
    if n_steps * n_weights**2 > MAX_ENTRIES:
        raise ValueError(
            f"BLRKalmanRegressor is limited to {MAX_ENTRIES:,} steps x weights^2 in a call, and X "
            f"has {n_weights:,} weights. {way_out}, or use BLRRegressor with half_life."
        )


@contextmanager
def _bounded() -> Iterator[None]:
    try:
        yield
    except InvalidCandidate as error:
        raise ValueError(
            "The weights' variance overflows. Use a transition with no eigenvalue above 1, a "
            "smaller process_noise, or fewer steps without an observation."
        ) from error
