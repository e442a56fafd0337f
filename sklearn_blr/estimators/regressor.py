"""Regression with a posterior."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, as_float, checks, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import column_in_memory, is_dask
from sklearn_blr.estimators import state, targets
from sklearn_blr.estimators.base import only_if, requested_quantiles
from sklearn_blr.estimators.lazy import LazyDistribution, LazyRows, distribution_of, lazy_on_dask
from sklearn_blr.estimators.streaming import can_stream
from sklearn_blr.estimators.supervised import SupervisedEstimator
from sklearn_blr.estimators.validation.inputs import (
    check_real_target,
    check_weights,
)
from sklearn_blr.estimators.validation.reserved import split_reserved
from sklearn_blr.estimators.validation.targets import encoded_target
from sklearn_blr.likelihoods import Censored
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.predict import (
    sample_cdfs,
    sample_targets,
    target_distribution,
    target_mean,
    target_moments,
)
from sklearn_blr.predictive.stacked import StackedDistribution


class BLRRegressor(RegressorMixin, SupervisedEstimator):
    """Bayesian regression, linear or by a network, fitted by the Bayesian learning rule.

    Parameters
    ----------
    likelihood : str or an object from `likelihoods`, default="gaussian"
        Also "student_t", "quantile", "heteroscedastic", "poisson", "negative_binomial", "gamma",
        "binomial", "tweedie", "beta", "log_normal", "weibull", a `ZeroInflated` or `Censored`
        object, or your own `likelihoods.Likelihood`. Parameters that an object leaves at None are
        learnt.
    terms : list of objects from `terms`, default=None
        `Linear`, `Group` and `Smooth` give some columns of a linear model a prior of their own. A
        categorical or text column that no term names is a `Group`, or a 0/1 column if it has two
        levels. The other columns share the `prior`.
    hidden_layer_sizes : int or sequence of int, default=()
        Empty is a linear model; otherwise a multilayer perceptron with these hidden layers.
    activation : "tanh", "relu" or "gelu", default="tanh"
    prior : "gaussian", "ard", "horseshoe" or an object from `priors`, default="gaussian"
        ``priors.Gaussian(groups=...)`` learns a precision for each group of features.
    prior_precision : "auto", float, array of shape (n_features,) or dict, default="auto"
        "auto" learns it from the data. A number, or one for each feature in the columns' order,
        fixes it, and 0 is a flat prior. It is not relative to any noise. With groups or a network,
        a dict like `prior_precision_` fixes each part.
    solver : str or an object from `solvers`, default="auto"
        "auto" is "von" for a linear model, "gauss_newton" for a small network and "ivon" for a
        large one. Also "newton", "sgd", "rmsprop", "adam", "vogn", "vadam", "dropout", "bayesbinn",
        "ogd" and "ons".
    covariance_type : "auto", "full", "block" or "diag", default="auto"
        "block" has one block for each class. "auto" is the cheapest structure that gives
        the right standard deviations, which for a large model may be none of these.
    learning_rate : "auto" or float, default="auto"
        A number runs the plain rule at that rate, or starts a minibatch solver's schedule there.
        For the other solvers, "auto" takes a faster path to the same answer.
    temperature : float, default=1.0
        Divides the loss. 1 is Bayes.
    batch_size : "auto" or int, default="auto"
        "auto" is the full batch, unless the solver is a minibatch one. An integer below the number
        of rows means minibatches.
    max_iter : "auto" or int, default="auto"
        Updates, or epochs with minibatches.
    tol : "auto" or float, default="auto"
        The change, in posterior standard deviations, at which to stop.
    fit_intercept : bool, default=True
        The intercept is uncertain too, and is not shrunk. Without it nothing is centred.
    standardize : bool, default=True
        Put the prior on the weights of scaled columns, so that no answer depends on units. False
        puts it on the raw weights. Results are in your units either way.
    half_life : float or None, default=None
        In `partial_fit`, the number of rows after which old evidence counts half.
    exposure_col : str, int or None, default=None
        With a log link, the name or index of the column of X that holds raw exposure. It multiplies
        the expected value and is no feature. For "binomial" it holds the numbers of trials.
    offset_col : str, int or None, default=None
        A column of X that is added to the model's output, and is no feature.
    precision_col : str, int or None, default=None
        A column of X that divides each row's noise variance, as when y is a mean of that many
        values. It is no feature.
    warm_start : bool, default=False
        Start from the last fit's posterior, which needs the same columns and layers. The old rows
        are not remembered.
    random_state : int, RandomState, Generator or None, default=None
        Draws a network's first weights, minibatches and sampled weights. A full-batch linear fit
        draws nothing. `None` uses NumPy's global state.
    verbose : bool, default=False
        Show a progress bar.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None
        Where to fit. `None` is where X lives; "auto" takes a GPU if there is one. A Dask X is
        fitted on CPUs.

    Attributes
    ----------
    coef_, coef_std_ : ndarray of shape (n_features,)
        Posterior means and standard deviations, in the units of X and y.
    intercept_, intercept_std_ : float
    coef_names_ : ndarray of str
        The name of each column of `coef_`. With terms or categories these are not those of X.
    coefs_, intercepts_ : list of ndarray
        In their place for a network: each layer's mean weights, shaped as in scikit-learn's MLPs.
        They lead from raw X to the output. Predictions that average over draws differ from theirs.
    posterior_ : Posterior
        The joint distribution of all weights.
    prior_precision_ : float, ndarray or dict
        In the units of `prior_precision`. Unless that is one number, a network's is a dict with the
        keys "layer_1", "biases_1", "layer_2" and so on. With groups it is a dict by label, and with
        ARD it has a value for each feature or unit.
    likelihood_ : object
        The likelihood with its learnt values.
    solver_, covariance_type_ : str
        The names of what ran. The second is None without a posterior, and "kronecker" for a
        network that solver="auto" fitted by "ivon".
    elbo_ : float or None
        The evidence lower bound at the learnt hyperparameters. It is comparable only at equal
        temperature and with the same unshrunk weights. None for "sgd", "rmsprop", "adam",
        "dropout", "ogd", "ons", the horseshoe, and between a stream's fits; a noisy estimate for
        the other minibatch solvers.
    loss_curve_ : list of float
        The objective after each update or epoch.
    n_iter_, n_rejected_steps_ : int
        The updates or epochs taken, and the trial steps turned down.
    converged_ : bool
        Whether `tol` was met.
    estimators_ : list of BLRRegressor
        Only if y had several columns: the model of each. The attributes above then have one more
        first axis, or are lists, and every prediction has the targets as its second axis.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRRegressor
    >>> model = BLRRegressor().fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4])
    >>> mean, std = model.predict([[2]], return_std=True)
    >>> mean.round(2)
    array([3.])
    """

    # Pickles record this path, which outlives any move of the file.
    __module__ = "sklearn_blr"
    __metadata_request__predict: ClassVar = {
        "return_std": True,
        "quantiles": True,
        "epistemic": True,
    }
    _for_classes: ClassVar = False
    # A user's subclass may have a constructor that does not pass these parameters on.
    offset_col: str | int | None = None
    precision_col: str | int | None = None

    def __init__(
        self,
        likelihood: str | BaseEstimator = "gaussian",
        *,
        terms: Any = None,
        hidden_layer_sizes: int | Sequence[int] = (),
        activation: str = "tanh",
        prior: str | BaseEstimator = "gaussian",
        prior_precision: Any = "auto",
        solver: str | BaseEstimator = "auto",
        covariance_type: str = "auto",
        learning_rate: float | str = "auto",
        temperature: float = 1.0,
        batch_size: int | str = "auto",
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool = True,
        half_life: float | None = None,
        exposure_col: str | int | None = None,
        offset_col: str | int | None = None,
        precision_col: str | int | None = None,
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.terms = terms
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.prior = prior
        self.prior_precision = prior_precision
        self.solver = solver
        self.covariance_type = covariance_type
        self.learning_rate = learning_rate
        self.temperature = temperature
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.half_life = half_life
        self.exposure_col = exposure_col
        self.offset_col = offset_col
        self.precision_col = precision_col
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def _encode_target(
        self, y: Array, weight: Array | None, traits: Traits, class_weights: Array | None
    ) -> tuple[Array, Array | None]:
        return encoded_target(y, traits), weight

    @property
    def _takes_bounds(self) -> bool:
        return isinstance(self.likelihood, Censored)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the posterior. If this fails or is interrupted, the estimator is left as it was.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n, n_features)
            It may be CuPy's or Dask's, and so may y and the weights.
        y : array of shape (n,), or (n, n_targets)
            With a `Censored` likelihood, its two columns are the lower and the upper bound.
        sample_weight : array of shape (n,), default=None
            A weight counts as that many copies of the row.
        """
        columns = targets.columns_of(self, y)
        with state.all_or_nothing(self):
            if len(columns) > 1:
                targets.adopt(self, targets.fitted(self, X, columns, sample_weight))
                return self
            targets.drop(self)
            return super().fit(X, next(iter(columns.values())), sample_weight)

    @only_if(can_stream)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the posterior with more rows. This can also continue from `fit`.

        A batch that is refused leaves the estimator as it was.
        """
        columns = targets.columns_of(self, y)
        if len(columns) == 1 and "_targets" not in vars(self):
            return self._partial_fit(X, next(iter(columns.values())), sample_weight)
        targets.adopt(self, targets.continued(self, X, columns, sample_weight))
        return self

    @targets.stacked
    @lazy_on_dask
    def predict(
        self, X: Any, return_std: bool = False, *, quantiles: Any = None, epistemic: bool = False
    ) -> Any:
        """Return the predictive mean, of shape (n,), and optionally its uncertainty.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n, n_features)
        return_std : bool, default=False
            Return ``(mean, std)``.
        quantiles : sequence of float, default=None
            Return these quantiles instead, of shape (n, len(quantiles)). Not with `return_std`.
        epistemic : bool, default=False
            Describe the expected value of y, without noise, in place of a new y.
        """
        levels = requested_quantiles(quantiles, return_std)
        with self._predicting(X, with_uncertainty=return_std or levels is not None) as X:
            if levels is not None:
                return self._distribution(X, epistemic=epistemic).ppf(levels)
            dtype, rows = self._result_dtype(X), split_reserved(self, X)
            if not return_std:
                return as_float(target_mean(self._result, *rows), dtype)
            moments = target_moments(self._result, *rows, epistemic=epistemic)
            return tuple(as_float(moment, dtype) for moment in moments)

    def predict_dist(self, X: Any) -> RegressionDistribution:
        """Return the predictive distribution of a new y at each row."""
        if "_targets" in vars(self) and not is_dask(X):
            return StackedDistribution([each.predict_dist(X) for each in self.estimators_])
        if is_dask(X):
            return cast(RegressionDistribution, LazyDistribution(self, X))
        with self._predicting(X, with_uncertainty=True) as X:
            return self._distribution(X)

    def _distribution(self, X: Array, *, epistemic: bool = False) -> RegressionDistribution:
        if "_targets" in vars(self):
            return StackedDistribution([each._distribution(X) for each in self.estimators_])
        rows = split_reserved(self, X)
        return target_distribution(self._result, *rows, self._result_dtype(X), epistemic=epistemic)

    @targets.stacked
    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Seed = None, *, epistemic: bool = False
    ) -> Array:
        """Return draws of y, of shape (n, n_samples). Each column uses one draw of the weights.

        ``epistemic=True`` leaves out the noise. ``random_state=None`` draws afresh at each call.
        Before any row has been fitted, the draws come from the prior.
        """
        n_samples, rng = checks.count("n_samples", n_samples), generator(random_state)

        def draw(
            model: Self, X: Any, rng: np.random.Generator, noise: np.random.Generator
        ) -> Array:
            with model._predicting(X, with_uncertainty=True) as checked:
                rows, new_rows = split_reserved(model, checked), model._new_rows(X)
                noise_rng = None if epistemic else noise
                draws = sample_targets(model._result, *rows, n_samples, rng, noise_rng, new_rows)
                return as_float(draws, model._result_dtype(checked))

        if is_dask(X):
            return LazyRows(self, X).draws(draw, rng)
        return draw(self._or_prior(X), X, rng, rng)

    @targets.stacked
    def sample_cdf(
        self, X: Any, values: Any, n_samples: int = 1, random_state: Seed = None
    ) -> Array:
        """Return draws of the probability that a new y is at most each of some `values`.

        The result has the shape (n, len(values), n_samples). Each draw takes one draw of the
        weights and of the likelihood's parameters, so 1 minus it is one plausible survival curve.
        """
        n_samples, rng = checks.count("n_samples", n_samples), generator(random_state)
        values = checks.numbers("values", np.ravel(to_host(values)), (max(np.size(values), 1),))
        if is_dask(X):
            return LazyRows(self, X).draws(
                lambda e, X, r, _: e.sample_cdf(X, values, n_samples, r), rng
            )
        with self._predicting(X, with_uncertainty=True) as checked:
            rows, new_rows = split_reserved(self, checked), self._new_rows(X)
            draws = sample_cdfs(self._result, *rows, values, n_samples, rng, new_rows)
            return as_float(draws, self._result_dtype(checked))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of the predictive mean, averaged over any targets.

        A censored y has no R², so its score is the mean log density or log probability of a row.
        """
        if "_targets" in vars(self):
            pairs = zip(self.estimators_, targets.matching(self, y), strict=True)
            return float(np.mean([each.score(X, own, sample_weight) for each, own in pairs]))
        if self._is_fitted and self._result.traits.has_bounds:
            return _mean_log_density(self, X, y, sample_weight)
        if is_dask(X):
            return _lazy_r2(LazyRows(self, X), y, sample_weight)
        predicted = to_host(self.predict(X))
        weight = check_weights(sample_weight, len(predicted))
        y = check_real_target(column_in_memory("y", y))
        return r2_score(y, predicted, sample_weight=weight)

    # With several targets, the fitted attributes and the checks of X are those of their models.

    @property
    def _needed_to_predict(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if "_targets" in vars(self) else SupervisedEstimator._needed_to_predict

    def _predicting(self, X: Any, *, with_uncertainty: bool = False) -> Any:
        model: Any = self.estimators_[0] if "_targets" in vars(self) else super()
        return model._predicting(X, with_uncertainty=with_uncertainty)

    def __getattr__(self, name: str) -> Any:
        if "_targets" in vars(self) and name in targets.ATTRIBUTES:
            return targets.attribute(vars(self)["_targets"], name)
        return super().__getattr__(name)

    def __sklearn_tags__(self) -> Tags:
        tags, traits = super().__sklearn_tags__(), self._traits
        tags.target_tags.positive_only = traits is not None and traits.link != "identity"
        tags.target_tags.multi_output = not self._takes_bounds
        return tags


def _mean_log_density(model: BLRRegressor, X: Any, y: Any, sample_weight: Any) -> float:
    def logs(model: BLRRegressor, X: Any, y: Any) -> list[Array]:
        return [to_host(distribution_of(model, X).logpdf(y))]

    if is_dask(X):
        return LazyRows(model, X).means(logs, y, sample_weight)[0]
    (values,) = logs(model, X, y)
    return float(np.average(values, weights=check_weights(sample_weight, len(values))))


def _lazy_r2(rows: LazyRows, y: Any, sample_weight: Any) -> float:
    """Return R² over Dask partitions.

    The mean of y takes a pass of its own, because raw sums of squares can lose every digit.
    """
    (mean,) = rows.means(lambda _, X, y: [check_real_target(y)], y, sample_weight)

    def squares(model: BLRRegressor, X: Any, y: Array) -> tuple[Array, Array]:
        y = check_real_target(y)
        return (y - model.predict(X)) ** 2, (y - mean) ** 2

    error, variance = rows.means(squares, y, sample_weight)
    return 1 - error / variance if variance else float(not error)
