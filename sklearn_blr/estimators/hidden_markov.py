"""Hidden Markov models, by EM or variational Bayes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, Device, as_float, checks, device_of, resolve_device, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data import Rows
from sklearn_blr.data.columns import column_statistics
from sklearn_blr.estimators.base import BLREstimator
from sklearn_blr.estimators.components import MAX_ENTRIES, Options, best_of_runs, read_options
from sklearn_blr.estimators.emission_types import EMISSION_TYPES, EmissionType, TrainingData
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import result_dtype
from sklearn_blr.latent.chain import Chain, forward, forward_backward, viterbi
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.covariances import COVARIANCE_TYPES
from sklearn_blr.latent.markov import (
    MarkovPosterior,
    Sequences,
    State,
    corrected_objective,
    run_em,
    with_priors,
)
from sklearn_blr.latent.spacing import VarianceGuard, column_spacing, variance_guard
from sklearn_blr.loop import Progress, Report

# The value of tol="auto", in nats for each row. Baum-Welch often crosses long plateaus, on which a
# looser tolerance would stop it.
_AUTO_TOLERANCE = 1e-6
# The most states. The forward-backward algorithm here costs rows x states^3.
MAX_STATES = 256


class BLRHiddenMarkovModel(DensityMixin, BLREstimator):
    """A hidden Markov model, in which each row of X is one time step.

    Predictions use `startprob_`, `transmat_`, `means_` and `covariances_`, which you may change.

    Parameters
    ----------
    n_components : int, default=2
        The number of states.
    likelihood : "gaussian", "poisson" or "categorical", default="gaussian"
        The distribution of a row given its state. Poisson columns are independent given the state.
        For "categorical", X is one column of symbols, which are numbers or text.
    covariance_type : "full", "tied", "diag" or "spherical", default="full"
        The form of the covariances. Only Gaussian emissions use it.
    solver : "em" or "vb", default="em"
        The Baum-Welch algorithm, or variational Bayes. With "vb" the attributes are posterior
        means, except that `covariances_` is the inverse of the precision's posterior mean.
    n_init : int, default=1
        The number of random starts. The best fit is kept. With Gaussian emissions, a discrete
        column or one with a very frequent value adds a run to each start.
    max_iter : "auto" or int, default="auto"
        The most steps from each start. "auto" is 500.
    tol : "auto" or float, default="auto"
        Stop when a step changes the objective by less than this per row. "auto" is 1e-6.
    reg_covar : "auto" or float, default="auto"
        Added to every variance. "auto" adds a tiny amount in each column's own units, and keeps
        the variance of a discrete column above a bound set by the gap between its values. The
        bound is lifted if that column separates the states.
    warm_start : bool, default=False
        Whether `fit` starts from the current attributes.
    random_state : int, RandomState, Generator or None, default=None
    verbose : bool, default=False
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    startprob_ : ndarray of shape (n_components,)
    transmat_ : ndarray of shape (n_components, n_components)
        Entry (i, j) is the probability of moving from state i to state j.
    means_ : ndarray of shape (n_components, n_features) or (n_components, n_symbols)
        Each state's means, Poisson rates, or probabilities of the `symbols_`.
    covariances_ : ndarray
        Only for Gaussian emissions. Shaped as in `sklearn.mixture.GaussianMixture`.
    symbols_ : ndarray
        Only for categorical emissions.
    lower_bound_ : float
        The total log-likelihood, or for "vb" the evidence lower bound.
    loss_curve_ : list of float
        The negative of `lower_bound_` after each step.
    n_iter_, n_features_in_ : int
    converged_ : bool
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRHiddenMarkovModel
    >>> X = [[0], [1], [0], [9], [8], [9]]
    >>> model = BLRHiddenMarkovModel(random_state=0).fit(X)
    >>> model.means_[model.predict(X), 0].round().tolist()
    [0.0, 0.0, 0.0, 9.0, 9.0, 9.0]
    """

    __module__ = "sklearn_blr"

    def __init__(
        self,
        n_components: int = 2,
        *,
        likelihood: str = "gaussian",
        covariance_type: str = "full",
        solver: str = "em",
        n_init: int = 1,
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.likelihood = likelihood
        self.covariance_type = covariance_type
        self.solver = solver
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.reg_covar = reg_covar
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None, *, lengths: Any = None) -> Self:
        """Fit the model to one or more sequences. y is ignored.

        `lengths` lists the lengths of the sequences that follow one another in X. With None, all of
        X is one sequence.
        """
        options = read_options(self, _AUTO_TOLERANCE)
        device = resolve_device(self.device, X)
        likelihood = checks.one_of(EMISSION_TYPES, "likelihood", self.likelihood)
        type_names = (likelihood, options.covariance_type.name)
        n_states = options.n_components
        if n_states > MAX_STATES:
            raise ValueError(f"n_components is limited to {MAX_STATES}; got {self.n_components}.")
        is_warm = options.warm_start and hasattr(self, "transmat_")
        if is_warm and (type_names != self._type_names or n_states != len(self.transmat_)):
            raise ValueError(
                "warm_start=True needs the n_components, likelihood and covariance_type of the "
                "last fit. Set warm_start=False to start afresh."
            )
        with all_or_nothing(self), device.active():
            self._type_names: tuple[str, str] = type_names
            if not is_warm:  # An earlier fit may have had another likelihood.
                self.__dict__.pop("covariances_", None)
                self.__dict__.pop("symbols_", None)
            X = self._read_rows(X, reset=not is_warm)
            options.check_n_rows(X.shape[0])
            if self._emission_type.has_covariances:
                options.check_covariance_size(X.shape[1])
            _refuse_lengths_as_y(y, X.shape[0])
            self._fit_sequences(_sequences(X, lengths, n_states, device), options, is_warm=is_warm)
        return self

    def _fit_sequences(self, sequences: Sequences, options: Options, *, is_warm: bool) -> None:
        """Run EM or variational Bayes from each start, and set the attributes from the best."""
        emission_type = self._emission_type
        columns = column_statistics(sequences.rows)
        spacing = column_spacing(sequences.rows, columns, options.n_components)
        if options.reg_covar is not None:  # It replaces every automatic protection.
            spacing = spacing._replace(atoms=())
        guard = variance_guard(spacing, options.reg_covar, options.n_components)
        data = TrainingData(sequences.rows, columns, spacing, guard)
        prior = emission_type.prior(data) if options.is_bayesian else None

        def run_from(q: MarkovPosterior, report: Report) -> tuple[State, Progress, list[float]]:
            if prior is not None:
                q = with_priors(q, sequences, 1 / options.n_components, prior)
            state, progress, curve = run_em(
                q, sequences, options.max_updates, options.tolerance, report
            )
            value = corrected_objective(state, sequences, spacing.atoms)
            return state, progress._replace(value=value), curve

        if is_warm:
            starts = [lambda: self._from_attributes(guard)]
        else:
            starts = emission_type.starts(data, options) * options.n_init
        best = best_of_runs(self, run_from, starts, verbose=options.verbose)
        self.startprob_ = best.q.start.mean
        self.transmat_ = best.q.transition.mean
        self.lower_bound_ = best.lower_bound
        emission_type.set_attributes(best.q.emissions)

    @property
    def _emission_type(self) -> EmissionType:
        """Return the emission type of the last fit, which `set_params` does not change."""
        likelihood, covariance_type = self._type_names
        return EMISSION_TYPES[likelihood](self, COVARIANCE_TYPES[covariance_type])

    def _read_rows(self, X: Any, *, reset: bool) -> Array:
        self._refuse_dask(X)  # This comes first, because reading symbols would compute all of X.
        return self._emission_type.read(X, super()._read_rows, reset=reset)

    def _from_attributes(self, guard: VarianceGuard | None = None) -> MarkovPosterior:
        """Validate the attributes, which the user may have set, and return them as a q."""
        n_states = len(self.transmat_)
        return MarkovPosterior(
            Dirichlet(checks.probabilities("startprob_", self.startprob_, (n_states,))),
            Dirichlet(checks.probabilities("transmat_", self.transmat_, (n_states, n_states))),
            self._emission_type.from_attributes(n_states, guard),
        )

    @contextmanager
    def _chain(self, X: Any, lengths: Any) -> Iterator[tuple[Chain, str]]:
        """Yield the chain of states of new rows and the results' dtype, with X's device active."""
        with self._predicting(X) as X:
            sequences = _sequences(X, lengths, len(self.transmat_), device_of(X))
            yield self._from_attributes().chain(sequences), result_dtype(X)

    def predict(self, X: Any, *, lengths: Any = None) -> Array:
        """Return the most probable path of states, found by the Viterbi algorithm."""
        with self._chain(X, lengths) as (chain, _):
            return viterbi(chain)

    def predict_proba(self, X: Any, *, lengths: Any = None) -> Array:
        """Return each row's state probabilities given its whole sequence, as (n, n_components)."""
        with self._chain(X, lengths) as (chain, dtype):
            return as_float(forward_backward(chain).probabilities.T, dtype)

    def score(self, X: Any, y: Any = None, *, lengths: Any = None) -> float:
        """Return the total log-likelihood of the sequences."""
        with self._chain(X, lengths) as (chain, _):
            _refuse_lengths_as_y(y, chain.is_first.size)
            return float(forward(chain).log_evidence)

    @property
    def _n_parameters(self) -> int:
        # K states have K - 1 free start probabilities and K (K - 1) free transition probabilities.
        return len(self.transmat_) ** 2 - 1 + self._emission_type.n_parameters

    def bic(self, X: Any, *, lengths: Any = None) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        return -2 * self.score(X, lengths=lengths) + self._n_parameters * math.log(np.shape(X)[0])

    def aic(self, X: Any, *, lengths: Any = None) -> float:
        """Return Akaike's information criterion. Lower is better."""
        return -2 * self.score(X, lengths=lengths) + 2 * self._n_parameters

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Draw one sequence of `n_samples` rows, and return the rows and their states.

        If `random_state` is None, the estimator's own `random_state` is used.
        """
        check_is_fitted(self)
        rng = generator(self.random_state if random_state is None else random_state)
        states = self._from_attributes().sample_states(checks.count("n_samples", n_samples), rng)
        return self._emission_type.sample(states, rng), states

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Tags are read before `fit` validates the parameters, so the likelihood may be any object.
        emission_type = EMISSION_TYPES.get(str(self.likelihood), EmissionType)
        tags.input_tags.positive_only = emission_type.positive_only
        return tags


def _refuse_lengths_as_y(y: Any, n_rows: int) -> None:
    """Catch `lengths` passed as the second argument, which is where hmmlearn takes them."""
    y = to_host(y)
    if np.ndim(y) and np.shape(y)[0] != n_rows:
        raise ValueError(
            "The second argument is y, which is not used. Write lengths=... to give the lengths "
            "of the sequences."
        )


def _sequences(X: Array, lengths: Any, n_states: int, device: Device) -> Sequences:
    """Validate `lengths` and the size of the problem, and mark the first row of each sequence."""
    n_rows = X.shape[0]
    if n_rows * n_states > MAX_ENTRIES:
        raise ValueError(
            f"BLRHiddenMarkovModel is limited to {MAX_ENTRIES:,} rows x states in a call; got "
            f"{n_rows:,} x {n_states}. Use fewer sequences, or shorter ones."
        )
    sizes = np.asarray([n_rows] if lengths is None else to_host(lengths))
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or sizes.min(initial=1) < 1:
        shown = reprlib.repr(lengths)
        raise ValueError(f"lengths must be a list of positive integers, or None; got {shown}.")
    if sizes.sum() != n_rows:
        raise ValueError(f"lengths add up to {sizes.sum():,}, but X has {n_rows:,} rows.")
    is_first = np.zeros(n_rows, dtype=bool)
    is_first[sizes.cumsum() - sizes] = True
    return Sequences(Rows.unlabelled(X, None, device), is_first)
