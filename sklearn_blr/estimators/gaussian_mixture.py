"""Gaussian mixtures, by EM or variational Bayes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, Device, as_float, checks, device_of, namespace, to_host
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.dask import is_dask, stand_in
from sklearn_blr.estimators.base import BLREstimator, device_for
from sklearn_blr.estimators.components import Options, best_of_runs, explain_collapse, read_options
from sklearn_blr.estimators.dask import read_unlabelled_partitions
from sklearn_blr.estimators.lazy import LazyRows, lazy_on_dask
from sklearn_blr.estimators.mixture_parameters import (
    explicit_parameters,
    read_initial_values,
    read_regularization,
    with_current_parameters,
)
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import (
    check_weights,
    refuse_tiny_columns,
    result_dtype,
)
from sklearn_blr.latent.covariances import COVARIANCE_TYPES
from sklearn_blr.latent.gaussians import GaussianComponents, NormalWishart
from sklearn_blr.latent.kmeans import subsample
from sklearn_blr.latent.mixture import (
    MixturePosterior,
    State,
    StepOptions,
    corrected_objective,
    responsibilities,
    run_em,
    stream_step,
)
from sklearn_blr.latent.mixture_start import MixtureInitializer
from sklearn_blr.latent.mixture_stream import MixtureStream, in_order_of
from sklearn_blr.latent.spacing import VarianceGuard, column_spacing
from sklearn_blr.loop import Progress, Report

# The value of tol="auto", in nats for each row. scikit-learn's 1e-3 can stop EM on a plateau.
_AUTO_TOLERANCE = 1e-4
# With minibatches the objective is noisy, so it would rarely meet the tolerance above.
_AUTO_MINIBATCH_TOLERANCE = 1e-3


class BLRGaussianMixture(DensityMixin, BLREstimator):
    """A Gaussian mixture like scikit-learn's, which also takes weights, streams, Dask and CuPy.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : "full", "tied", "diag" or "spherical", default="full"
    solver : "em" or "vb", default="em"
        EM or variational Bayes. "vb" needs full covariances, and empties unneeded components.
    batch_size : "auto" or int, default="auto"
        "auto" is all rows. Minibatches give online EM and stochastic variational inference.
    learning_rate : "auto" or float, default="auto"
        At most 1. "auto" is 1 on all rows, and ``(step + 10) ** -0.7`` on minibatches.
    n_init : int, default=1
        The number of starts from k-means. The best fit is kept. If the units of X mislead k-means,
        each start is also tried with unit-free columns.
    max_iter : "auto" or int, default="auto"
        The most steps, or with minibatches the most epochs. "auto" is 500.
    tol : "auto" or float, default="auto"
        The change in `lower_bound_` at which to stop. "auto" is 1e-4, or 1e-3 with minibatches.
    reg_covar : "auto" or float, default="auto"
        Added to every variance. "auto" adds a tiny amount in each column's own units, and keeps
        the variance of a discrete column above a bound set by the gap between its values. The
        bound is lifted if that column separates the components.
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
        The negative of `lower_bound_` after each step of `fit`.
    n_iter_ : int
        The number of steps in the last call of `fit` or `partial_fit`.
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
    _stream: MixtureStream
    # Older saved models lack these two attributes.
    _least_variances: Array | None = None
    _explicit_parameters: tuple[str, ...] = ()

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
        """Fit the mixture to X, which may also be a CuPy array or a Dask collection. y is ignored.

        A sample weight counts as that many copies of the row.
        """
        options, steps = self._read_parameters()
        is_warm = options.warm_start and hasattr(self, "means_")
        device = device_for(self.device, X)
        with all_or_nothing(self), device.active():
            if is_warm:
                self._refuse_new_structure(options, "warm_start=True")
            rows, columns = self._read_source(X, sample_weight, steps, reset=not is_warm)
            options.check_n_rows(rows.n_rows)
            options.check_covariance_size(self.n_features_in_)
            warm = self._posterior if is_warm else None
            if (steps.batch_size or math.inf) >= rows.n_rows:
                steps = steps._replace(batch_size=None)
            best = self._best_run(options, steps, rows, columns, warm, adds_new=not is_warm)
            self._set_attributes(best.q, best.lower_bound, options)
            self.__dict__.pop("_stream", None)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the mixture with more rows, which may come in any order.

        An unfitted model passes its first batch to `fit`, so that batch needs `n_components` rows.
        A new value of `reg_covar` or of a prior applies from the next call. Changing one back to
        "auto" or None needs `fit`.
        """
        options, steps = self._read_parameters()
        device, is_first = device_for(self.device, X), not hasattr(self, "means_")
        # A given rate asks for plain online EM. For one component that is exact.
        refits = steps.rate is None and options.n_components > 1
        with all_or_nothing(self), device.active():
            if is_first and not is_dask(X):
                self.fit(X, y, sample_weight)
            X = self._read_rows(X, reset=False)
            self._refuse_new_structure(options, "partial_fit")
            q = with_current_parameters(self, options, self._posterior, self._explicit_parameters)
            weight = check_weights(sample_weight, X.shape[0], may_be_zero=True)
            rows = Rows.unlabelled(X, weight, device)
            if is_first and refits:
                self._stream = MixtureStream().including(rows, q, 0.0).refitted(q)
            elif not is_first and rows.total_weight:
                self._continue(q, rows, options, steps, refits=refits)
        return self

    def _continue(
        self, q: MixturePosterior, rows: Rows, options: Options, steps: StepOptions, *, refits: bool
    ) -> None:
        """Take a step of online EM on new rows, and then refit if that is due."""
        with explain_collapse():
            stepped, log_density = stream_step(q, rows, steps.rate)
            stream = self.__dict__.pop("_stream", None)
            if refits:
                stream = stream or MixtureStream.after(q)
                self._stream = stream.including(rows, stepped, self.lower_bound_ - log_density)
            if refits and self._stream.is_due(float(stepped.components.counts.sum())):
                return self._refit(stepped, rows.device, options, steps)
            share = rows.total_weight / stepped.components.counts.sum()
            lower_bound = self.lower_bound_ + share * (log_density - self.lower_bound_)
            self._set_attributes(stepped, float(lower_bound), options)
        self.n_iter_ = 1

    def _refit(
        self, q: MixturePosterior, device: Device, options: Options, steps: StepOptions
    ) -> None:
        """Fit all the stream's rows from `q`, and from new starts too. Keep the best."""
        rows = self._stream.rows(device)
        known = None
        # Synthetic rows do not show that a column is discrete or constant, but q's guard does.
        if self._stream.cells and options.reg_covar is None:
            known = VarianceGuard(q.components.floor, q.components.least_variances)
        steps, columns = steps._replace(batch_size=None), column_statistics(rows)
        best = self._best_run(options, steps, rows, columns, q, known, adds_new=True)
        self._set_attributes(in_order_of(best.q, q), best.lower_bound, options)
        self._stream = self._stream.refitted(self._posterior)

    def _read_parameters(self) -> tuple[Options, StepOptions]:
        batch_size = checks.auto_or_count("batch_size", self.batch_size)
        options = read_options(self, _AUTO_MINIBATCH_TOLERANCE if batch_size else _AUTO_TOLERANCE)
        rate = checks.auto_or_positive("learning_rate", self.learning_rate)
        if rate and rate > 1:
            raise ValueError(f"learning_rate must be 'auto' or at most 1; got {rate!r}.")
        return options, StepOptions(rate, batch_size, options.max_updates, options.tolerance)

    def _read_source(
        self, X: Any, weight: Any, steps: StepOptions, *, reset: bool
    ) -> tuple[Source, ColumnStatistics]:
        """Validate the rows, in memory or on Dask, and return them with their column statistics."""
        rows: Source
        if is_dask(X):
            if steps.batch_size:
                raise ValueError("Minibatches cannot run on Dask. Leave batch_size at 'auto'.")
            self._read_rows(stand_in(X), reset=reset)
            rows, columns = read_unlabelled_partitions(self, X, weight, device_for(self.device, X))
        else:
            device = device_for(self.device, X)
            X = self._read_rows(X, reset=reset)
            rows = Rows.unlabelled(X, check_weights(weight, X.shape[0]), device)
            columns = column_statistics(rows)
        refuse_tiny_columns(self, columns)
        return rows, columns

    def _best_run(
        self,
        options: Options,
        steps: StepOptions,
        rows: Source,
        columns: ColumnStatistics,
        warm: MixturePosterior | None,
        guard: VarianceGuard | None = None,
        *,
        adds_new: bool,
    ) -> State:
        """Run EM from each start, and return the best final state.

        A `warm` start keeps its statistics, with the current `reg_covar` and priors. `adds_new`
        adds the starts from k-means. A `guard` on the variances is one that is known to be needed.
        """
        given = read_initial_values(self, options, self.n_features_in_)
        sample = subsample(rows, options.n_components)
        spacing = column_spacing(sample, columns, options.n_components)
        if options.reg_covar is not None:  # It replaces every automatic protection.
            spacing = spacing._replace(atoms=())
        if guard is not None:
            spacing = spacing.with_guard(guard)
        regularization = read_regularization(self, options, rows, spacing)
        # Only minibatches advance the seed, so that full-batch restarts match scikit-learn's.
        rng = np.random.default_rng(options.seed.randint(2**31) if steps.batch_size else 0)
        starts: list[Callable[[], MixturePosterior]] = (
            [] if warm is None else [partial(regularization.applied_to, warm.components)]
        )
        initializer = MixtureInitializer(
            rows=rows,
            sample=sample,
            spacing=spacing,
            n_components=options.n_components,
            covariance_type=options.covariance_type,
            given=given,
            regularization=regularization,
            seed=options.seed,
        )
        with explain_collapse():
            starts += initializer.starts(options.n_init) if adds_new else []
        atoms = spacing.atoms if len(starts) > 1 else ()

        def run_from(q: MixturePosterior, report: Report) -> tuple[State, Progress, list[float]]:
            state, progress, curve = run_em(q, rows, steps, rng, report)
            return state, progress._replace(value=corrected_objective(state, rows, atoms)), curve

        return best_of_runs(self, run_from, starts, verbose=options.verbose)

    def _refuse_new_structure(self, options: Options, caller: str) -> None:
        """Raise an error if the parameters describe another model than the fitted one."""
        components = self._posterior.components
        if (
            options.n_components != components.counts.size
            or options.covariance_type is not components.covariance_type
            or options.is_bayesian != (components.prior is not None)
        ):
            raise ValueError(
                f"{caller} needs the n_components, covariance_type and solver of the last fit. "
                "Start from a clone."
            )

    @property
    def _posterior(self) -> MixturePosterior:
        """Rebuild q from `_statistics`, which holds it as the plain tuple of the saved format."""
        counts, means, covariances, type_name, floor, prior, weight_prior = self._statistics
        covariance_type = COVARIANCE_TYPES[type_name]
        components = GaussianComponents(
            counts=counts,
            sample_means=means,
            sample_covariances=covariance_type.structure(covariances),
            covariance_type=covariance_type,
            floor=floor,
            prior=None if prior is None else NormalWishart(*prior),
            least_variances=self._least_variances,
        )
        return MixturePosterior(components, weight_prior)

    def _set_attributes(self, q: MixturePosterior, lower_bound: float, options: Options) -> None:
        components = q.components
        self._statistics: Any = (
            components.counts,
            components.sample_means,
            components.sample_covariances.entries,
            components.covariance_type.name,
            components.floor,
            None if components.prior is None else tuple(components.prior),
            q.weight_prior,
        )
        self._least_variances = components.least_variances
        self._explicit_parameters = explicit_parameters(self, options)
        self.weights_ = q.weights.mean
        self.means_ = components.means.copy()
        self.lower_bound_ = lower_bound
        to_public = components.covariance_type.to_public
        self.covariances_ = to_public(components.covariances.entries)
        self.precisions_ = to_public(components.covariances.inverse().entries)
        self.precisions_cholesky_ = to_public(components.covariances.precisions_cholesky())
        if components.prior is None:
            for name in ("weight_concentration_", "mean_precision_", "degrees_of_freedom_"):
                self.__dict__.pop(name, None)
        else:
            self.weight_concentration_ = q.weights.concentration
            self.mean_precision_ = components.posterior.count
            self.degrees_of_freedom_ = components.posterior.dof

    def _map_log_joint(
        self, X: Any, function: Callable[[Array], Array], *, predictive: bool = False
    ) -> Array:
        """Apply `function` to each block of rows, and join the results.

        Its argument is each component's log weight plus log density, as (n_components, rows).
        """
        with self._predicting(X) as X:
            device = device_of(X)
            q = self._posterior
            evaluator = q.predictive_evaluator(device) if predictive else q.evaluator(device)

            def block(rows: slice) -> tuple[Array]:
                result = function(evaluator.log_densities(evaluator.features(X[rows, :])))
                is_real = device.xp.isdtype(result.dtype, "real floating")
                return (as_float(result, result_dtype(X)) if is_real else result,)

            blocks = row_blocks(X.shape[0], 8 * evaluator.values_per_row, device)
            return map_blocks(block, blocks, device)[0]

    @lazy_on_dask
    def predict(self, X: Any) -> Array:
        """Return each row's most probable component."""
        return self._map_log_joint(X, lambda logs: namespace(logs).argmax(logs, axis=0))

    @lazy_on_dask
    def predict_proba(self, X: Any) -> Array:
        """Return each component's responsibility for each row, with shape (n, n_components)."""
        return self._map_log_joint(X, lambda logs: responsibilities(logs)[0].T)

    @lazy_on_dask
    def score_samples(self, X: Any) -> Array:
        """Return each row's log density.

        For "vb" this is the posterior predictive density, a mixture of Student-t distributions.
        """
        return self._map_log_joint(X, lambda logs: responsibilities(logs)[1], predictive=True)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit the mixture to X, and return each row's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def _total_score(self, X: Any, weight: Any = None) -> tuple[float, float]:
        """Return the weighted sum of the rows' log densities, and the sum of their weights."""
        if is_dask(X):
            rows = LazyRows(self, X)
            count, (total,) = rows.sums(lambda model, X, _: [model.score_samples(X)], None, weight)
            return float(total), float(count)
        scores = as_float(to_host(self.score_samples(X)))
        weight = check_weights(1.0 if weight is None else weight, scores.size)
        return float(scores @ weight), float(np.sum(weight))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log density of the rows."""
        total, count = self._total_score(X, sample_weight)
        return total / count

    @property
    def _n_parameters(self) -> int:
        n_components, n_features = self.means_.shape
        covariance_type = self._posterior.components.covariance_type
        of_covariances = covariance_type.n_parameters(n_components, n_features)
        return n_components - 1 + n_components * n_features + of_covariances

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        total, count = self._total_score(X)
        return self._n_parameters * math.log(count) - 2 * total

    def aic(self, X: Any) -> float:
        """Return Akaike's information criterion. Lower is better."""
        return -2 * self._total_score(X)[0] + 2 * self._n_parameters

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Draw rows from the fitted mixture, and return the rows and their components.

        If `random_state` is None, the estimator's own `random_state` is used.
        """
        check_is_fitted(self)
        rng = generator(self.random_state if random_state is None else random_state)
        n_samples = checks.count("n_samples", n_samples)
        labels = rng.choice(self.weights_.size, n_samples, p=self.weights_)
        return self._posterior.components.sample(labels, rng), labels
