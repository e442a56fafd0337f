"""Hidden Markov models, by EM or variational Bayes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, Device, as_float, checks, device_of, resolve_device, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data import Rows
from sklearn_blr.data.columns import column_statistics
from sklearn_blr.estimators.components import Options, best_climb, read_options
from sklearn_blr.estimators.emitters import EMITTERS, Emitter
from sklearn_blr.estimators.plain import PlainEstimator
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.inputs import result_dtype
from sklearn_blr.latent.chain import Chain, followed, forward, forward_backward, viterbi
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.markov import Markov, Sequences, climb, started
from sklearn_blr.latent.normals import Normals
from sklearn_blr.latent.spacing import column_spacing

_TOLERANCE = 1e-6
MAX_STATES, MAX_ENTRIES = 256, 2**27  # The latter is steps x states.


class BLRHiddenMarkovModel(DensityMixin, PlainEstimator):
    """A chain of hidden states, each of which emits a row. Rows are time steps.

    Predictions read `startprob_`, `transmat_`, `means_` and `covariances_`, which may be changed.

    Parameters
    ----------
    n_components : int, default=2
        The number of states.
    likelihood : "gaussian", "poisson" or "categorical", default="gaussian"
        Poisson columns are independent given the state. A categorical X is one column of symbols:
        numbers or text.
    covariance_type : "full", "tied", "diag" or "spherical", default="full"
        For Gaussian emissions.
    solver : "em" or "vb", default="em"
        Baum and Welch's algorithm, or variational Bayes, whose attributes are posterior means.
    n_init : int, default=1
        Random starts, of which the best is kept.
    max_iter : "auto" or int, default="auto"
        "auto" is 500.
    tol : "auto" or float, default="auto"
        The change in the objective, for each row, at which to stop. "auto" is 1e-6.
    reg_covar : "auto" or float, default="auto"
        Added to every variance. "auto" adds a tiny amount in each column's own units, and keeps
        the variances of a discrete column from falling below what its resolution can show.
    warm_start : bool, default=False
        Start from the attributes.
    random_state : int, RandomState, Generator or None, default=None
    verbose : bool, default=False
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None

    Attributes
    ----------
    startprob_ : ndarray of shape (n_components,)
    transmat_ : ndarray of shape (n_components, n_components)
        From the row's state to the column's.
    means_ : ndarray of shape (n_components, n_features) or (n_components, n_symbols)
        Each state's means, Poisson rates, or probabilities of the `symbols_`.
    covariances_ : ndarray
        Only for Gaussian emissions. Shaped as in `sklearn.mixture.GaussianMixture`.
    symbols_ : ndarray
        Only for categorical emissions.
    lower_bound_ : float
        The total log-likelihood, or for "vb" the evidence lower bound.
    loss_curve_ : list of float
        Minus that, after each step.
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
        """`lengths` are those of the sequences that follow one another in X. None is one."""
        options, device = read_options(self, _TOLERANCE), resolve_device(self.device, X)
        kind = (checks.one_of(EMITTERS, "likelihood", self.likelihood), options.covariance_type)
        if options.n_components > MAX_STATES:
            raise ValueError(f"n_components is limited to {MAX_STATES}; got {self.n_components}.")
        is_warm = options.warm_start and hasattr(self, "transmat_")
        if is_warm and (kind, options.n_components) != (self._kind, len(self.transmat_)):
            raise ValueError(
                "warm_start=True needs the n_components, likelihood and covariance_type of the "
                "last fit. Set warm_start=False to start afresh."
            )
        with all_or_nothing(self), device.active():
            self._kind: tuple[str, str] = kind
            for name in () if is_warm else ("covariances_", "symbols_"):
                self.__dict__.pop(name, None)
            X = self._read_rows(X, reset=not is_warm)
            options.check_size(X.shape[0], X.shape[1] * (kind[0] == "gaussian"))
            _refuse_lengths_as_y(y, X.shape[0])
            data = _sequences(X, lengths, options.n_components, device)
            self._climb(data, options, is_warm=is_warm)
        return self

    def _climb(self, data: Sequences, options: Options, *, is_warm: bool) -> None:
        emitter, columns = self._emitter, column_statistics(data.rows)
        spacing = column_spacing(data.rows, columns, options.n_components)
        prior = emitter.prior(data.rows, columns, spacing) if options.is_bayesian else None
        weight_prior = 1 / options.n_components if options.is_bayesian else None

        def start() -> Markov:
            if is_warm:
                q = self._markov(options.floor(spacing))
            else:
                q = emitter.start(data, columns, spacing, options)
            if isinstance(q.emissions, Normals):
                least = options.least_variances(spacing)
                q = replace(q, emissions=replace(q.emissions, least_variances=least))
            return started(q, data, weight_prior, prior)

        best = best_climb(
            self,
            lambda report: climb(start(), data, options.max_updates, options.tolerance, report),
            options,
            1 if is_warm else options.n_init,
        )
        self.startprob_, self.transmat_ = best.q.start.mean, best.q.transition.mean
        self.lower_bound_ = best.bound
        emitter.publish(best.q.emissions)

    @property
    def _emitter(self) -> Emitter:
        return EMITTERS[self._kind[0]](self, self._kind[1])

    def _read_rows(self, X: Any, *, reset: bool) -> Array:
        self._refuse_dask(X)  # Reading symbols would load it.
        return self._emitter.read(X, super()._read_rows, reset=reset)

    def _markov(self, floor: Array = None) -> Markov:
        """At the attributes."""
        count = len(self.transmat_)
        return Markov(
            Dirichlet(checks.probabilities("startprob_", self.startprob_, (count,))),
            Dirichlet(checks.probabilities("transmat_", self.transmat_, (count, count))),
            self._emitter.restored(count, floor),
        )

    @contextmanager
    def _chain(self, X: Any, lengths: Any) -> Iterator[tuple[Chain, str]]:
        with self._predicting(X) as X:
            data = _sequences(X, lengths, len(self.transmat_), device_of(X))
            yield data.chain(self._markov()), result_dtype(X)

    def predict(self, X: Any, *, lengths: Any = None) -> Array:
        """The most probable path of states, by Viterbi's algorithm."""
        with self._chain(X, lengths) as (chain, _):
            return viterbi(chain)

    def predict_proba(self, X: Any, *, lengths: Any = None) -> Array:
        """Each row's probabilities of the states, given all rows of its sequence."""
        with self._chain(X, lengths) as (chain, dtype):
            return as_float(forward_backward(chain).states.T, dtype)

    def score(self, X: Any, y: Any = None, *, lengths: Any = None) -> float:
        """The total log-likelihood."""
        with self._chain(X, lengths) as (chain, _):
            _refuse_lengths_as_y(y, chain.is_first.size)
            return float(forward(chain).log_evidence)

    @property
    def _n_parameters(self) -> int:
        return len(self.transmat_) ** 2 - 1 + self._emitter.n_parameters

    def bic(self, X: Any, *, lengths: Any = None) -> float:
        """The Bayesian information criterion. Lower is better."""
        return -2 * self.score(X, lengths=lengths) + self._n_parameters * math.log(np.shape(X)[0])

    def aic(self, X: Any, *, lengths: Any = None) -> float:
        """Akaike's information criterion. Lower is better."""
        return -2 * self.score(X, lengths=lengths) + 2 * self._n_parameters

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """One sequence of this length, and its states. None takes the estimator's seed."""
        check_is_fitted(self)
        rng = generator(self.random_state if random_state is None else random_state)
        q, uniform = self._markov(), rng.random(checks.count("n_samples", n_samples))
        rows = (row.cumsum()[:-1].searchsorted(uniform, "right") for row in q.transition.mean)
        choices = np.stack(list(rows), axis=1)
        choices[0] = rng.choice(q.start.mean.size, p=q.start.mean)
        states = followed(choices)
        return self._emitter.draws(states, rng), states

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.likelihood == "poisson"
        return tags


def _refuse_lengths_as_y(y: Any, n_rows: int) -> None:
    """hmmlearn takes them second."""
    if np.ndim(y := to_host(y)) and np.shape(y)[0] != n_rows:
        raise ValueError(
            "The second argument is y, which is not used. Write lengths=... for those."
        )


def _sequences(X: Array, lengths: Any, n_states: int, device: Device) -> Sequences:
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
