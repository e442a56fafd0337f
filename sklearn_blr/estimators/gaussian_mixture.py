"""Gaussian mixtures, by EM or variational Bayes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, as_float, checks, device_of, namespace, to_host
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.dask import is_dask, stand_in
from sklearn_blr.estimators.base import device_for
from sklearn_blr.estimators.components import (
    Options,
    best_climb,
    collapse_explained,
    compact,
    n_gaussian_parameters,
    read_options,
)
from sklearn_blr.estimators.dask import read_unlabelled_partitions
from sklearn_blr.estimators.lazy import LazyRows, lazy_on_dask
from sklearn_blr.estimators.mixture_starts import starter
from sklearn_blr.estimators.plain import PlainEstimator
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import (
    check_weights,
    refuse_tiny_columns,
    result_dtype,
)
from sklearn_blr.latent.mixing import Course, Mixed, absorb, climb, responsibilities
from sklearn_blr.latent.normals import Normals, NormalWishart

_TOLERANCE, _MINIBATCH_TOLERANCE = 1e-4, 1e-3


class BLRGaussianMixture(DensityMixin, PlainEstimator):
    """A Gaussian mixture, as scikit-learn's, that also takes weights, streams, Dask and CuPy.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : "full", "tied", "diag" or "spherical", default="full"
    solver : "em" or "vb", default="em"
        Variational Bayes needs full covariances. It empties components that are not needed.
    batch_size : "auto" or int, default="auto"
        "auto" is all rows. Minibatches give online EM and stochastic variational inference.
    learning_rate : "auto" or float, default="auto"
        At most 1. "auto" is 1 on all rows, and ``(step + 10) ** -0.7`` on minibatches.
    n_init : int, default=1
        Starts from k-means, of which the best is kept.
    max_iter : "auto" or int, default="auto"
        Steps, or epochs with minibatches. "auto" is 500.
    tol : "auto" or float, default="auto"
        The change in `lower_bound_` at which to stop. "auto" is 1e-4, or 1e-3 with minibatches.
    reg_covar : "auto" or float, default="auto"
        Added to every variance. "auto" adds a tiny amount in each column's own units, and keeps
        the variances of a discrete column from falling below what its resolution can show.
    weights_init, means_init, precisions_init : array or None, default=None
        As in `sklearn.mixture.GaussianMixture`.
    weight_concentration_prior, mean_precision_prior, degrees_of_freedom_prior : float or None
    mean_prior, covariance_prior : array or None, default=None
        For "vb", as in `sklearn.mixture.BayesianGaussianMixture` with a Dirichlet distribution.
    warm_start : bool, default=False
    random_state : int, RandomState, Generator or None, default=None
    verbose : bool, default=False
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_ : ndarray
        Shaped as in scikit-learn.
    weight_concentration_, mean_precision_, degrees_of_freedom_ : ndarray of shape (n_components,)
        Only for "vb".
    lower_bound_ : float
        The log-likelihood, or for "vb" the evidence lower bound, for each unit of weight.
    loss_curve_ : list of float
        Minus that, after each step of `fit`.
    n_iter_ : int
        The steps of the last call of `fit` or `partial_fit`.
    n_features_in_ : int
    converged_ : bool
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRGaussianMixture
    >>> model = BLRGaussianMixture(2, random_state=0).fit([[0], [1], [10], [11]])
    >>> sorted(model.means_[:, 0].round(1).tolist())
    [0.5, 10.5]
    """

    __module__ = "sklearn_blr"
    _fits_dask = True
    _least_variances: Array | None = None

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        solver: str = "em",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        n_init: int = 1,
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.solver = solver
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.reg_covar = reg_covar
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """X may be CuPy's or Dask's. A weight counts as that many copies of the row."""
        options, course = self._read_parameters()
        is_warm, device = options.warm_start and hasattr(self, "means_"), device_for(self.device, X)
        with all_or_nothing(self), device.active():
            if is_warm:
                self._refuse_change(options, "warm_start=True")
            rows, columns = self._read_points(X, sample_weight, course, reset=not is_warm)
            options.check_size(rows.n_rows, self.n_features_in_)
            start = starter(self, options, rows, columns, self._mixed if is_warm else None)
            if (course.batch_size or math.inf) >= rows.n_rows:
                course = course._replace(batch_size=None)
            rng = np.random.default_rng(options.seed.randint(2**31) if course.batch_size else 0)
            best = best_climb(
                self,
                lambda report: climb(start(), rows, course, rng, report),
                options,
                1 if is_warm else options.n_init,
            )
            self._publish(best.q, best.bound)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One step of online EM or stochastic VI on more rows.

        It goes on from `fit`, which it calls for a first batch. That should show every component.
        """
        options, course = self._read_parameters()
        if not (hasattr(self, "means_") or is_dask(X)):
            return self.fit(X, y, sample_weight)
        X, device = self._read_rows(X, reset=False), device_for(self.device, X)
        self._refuse_change(options, "partial_fit")
        with all_or_nothing(self), device.active():
            rows = Rows.unlabelled(
                X, check_weights(sample_weight, X.shape[0], may_be_zero=True), device
            )
            if rows.total_weight:
                with collapse_explained():
                    self._publish(*absorb(self._mixed, rows, course.rate))
                self.n_iter_ = 1
        return self

    def _read_parameters(self) -> tuple[Options, Course]:
        batch_size = checks.auto_or_count("batch_size", self.batch_size)
        options = read_options(self, _MINIBATCH_TOLERANCE if batch_size else _TOLERANCE)
        rate = checks.auto_or_positive("learning_rate", self.learning_rate)
        if rate and rate > 1:
            raise ValueError(f"learning_rate must be 'auto' or at most 1; got {rate!r}.")
        return options, Course(rate, batch_size, options.max_updates, options.tolerance)

    def _read_points(
        self, X: Any, weight: Any, course: Course, *, reset: bool
    ) -> tuple[Source, ColumnStatistics]:
        rows: Source
        if is_dask(X):
            if course.batch_size:
                raise ValueError("Minibatches cannot run on Dask. Leave batch_size at 'auto'.")
            self._read_rows(stand_in(X), reset=reset)
            rows, columns = read_unlabelled_partitions(self, X, weight)
        else:
            device, X = device_for(self.device, X), self._read_rows(X, reset=reset)
            rows = Rows.unlabelled(X, check_weights(weight, X.shape[0]), device)
            columns = column_statistics(rows)
        refuse_tiny_columns(self, columns)
        return rows, columns

    def _refuse_change(self, options: Options, what: str) -> None:
        normals = self._mixed.normals
        if (normals.counts.size, normals.covariance_type, normals.prior is not None) != options[:3]:
            raise ValueError(
                f"{what} needs the n_components, covariance_type and solver of the last fit. "
                "Start from a clone."
            )

    @property
    def _mixed(self) -> Mixed:
        *parts, prior, weight_prior = self._candidate
        prior, normals = prior and NormalWishart(*prior), Normals(*parts)
        normals = replace(normals, prior=prior, least_variances=self._least_variances)
        return Mixed(normals, weight_prior)

    def _publish(self, q: Mixed, bound: float) -> None:
        normals, shapes, kind = q.normals, q.normals.shapes, q.normals.covariance_type
        parts = (normals.counts, normals.centers, normals.spreads, kind, normals.floor)
        self._candidate: Any = (*parts, normals.prior and tuple(normals.prior), q.weight_prior)
        self._least_variances = normals.least_variances
        self.weights_, self.means_, self.lower_bound_ = q.weights.mean, shapes.means.copy(), bound
        self.covariances_ = compact(shapes.covariances, kind)
        self.precisions_ = compact(shapes.inverses, kind)
        self.precisions_cholesky_ = compact(shapes.whiteners, kind)
        for name in ("weight_concentration_", "mean_precision_", "degrees_of_freedom_"):
            self.__dict__.pop(name, None)
        if normals.prior is not None:
            self.weight_concentration_ = q.weights.concentration
            _, self.mean_precision_, self.degrees_of_freedom_, _ = normals.posterior

    def _by_blocks(
        self, X: Any, function: Callable[[Array], Array], *, predictive: bool = False
    ) -> Array:
        """`function` takes the components' log weights and densities, ``(components, rows)``."""
        with self._predicting(X) as X:
            device = device_of(X)
            reader = self._mixed.reader(device, predictive=predictive)

            def block(rows: slice) -> tuple[Array]:
                result = function(reader.log_densities(reader.features(X[rows, :])))
                is_real = device.xp.isdtype(result.dtype, "real floating")
                return (as_float(result, result_dtype(X)) if is_real else result,)

            return map_blocks(
                block, row_blocks(X.shape[0], 8 * reader.values_per_row, device), device
            )[0]

    @lazy_on_dask
    def predict(self, X: Any) -> Array:
        """Each row's most probable component."""
        return self._by_blocks(X, lambda logs: namespace(logs).argmax(logs, axis=0))

    @lazy_on_dask
    def predict_proba(self, X: Any) -> Array:
        """Each component's responsibility, of shape (n, n_components)."""
        return self._by_blocks(X, lambda logs: responsibilities(logs)[0].T)

    @lazy_on_dask
    def score_samples(self, X: Any) -> Array:
        """Each row's log density. For "vb" it is the posterior predictive's, a mixture of t's."""
        return self._by_blocks(X, lambda logs: responsibilities(logs)[1], predictive=True)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """`fit`, then `predict`."""
        return self.fit(X, y, sample_weight).predict(X)

    def _total_score(self, X: Any, weight: Any = None) -> tuple[float, float]:
        """With the rows' weight."""
        if is_dask(X):
            rows = LazyRows(self, X)
            count, (total,) = rows.sums(lambda model, X, _: [model.score_samples(X)], None, weight)
            return float(total), float(count)
        scores = as_float(to_host(self.score_samples(X)))
        weight = check_weights(1.0 if weight is None else weight, scores.size)
        return float(scores @ weight), float(np.sum(weight))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density."""
        total, count = self._total_score(X, sample_weight)
        return total / count

    @property
    def _n_parameters(self) -> int:
        (count, size), kind = self.means_.shape, self._mixed.normals.covariance_type
        return count - 1 + n_gaussian_parameters(count, size, kind)

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion. Lower is better."""
        total, count = self._total_score(X)
        return self._n_parameters * math.log(count) - 2 * total

    def aic(self, X: Any) -> float:
        """Akaike's information criterion. Lower is better."""
        return -2 * self._total_score(X)[0] + 2 * self._n_parameters

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Rows and their components, at the fitted attributes. None takes the estimator's seed."""
        check_is_fitted(self)
        rng = generator(self.random_state if random_state is None else random_state)
        which = rng.choice(
            self.weights_.size, checks.count("n_samples", n_samples), p=self.weights_
        )
        return self._mixed.normals.shapes.draws(which, rng), which
