"""The parameters, checks and restarts that Gaussian mixtures and hidden Markov models share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from sklearn_blr.backend import checks
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.backend.random import generator
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.covariances import COVARIANCE_TYPES, Covariances, CovarianceType
from sklearn_blr.latent.separation import Q, S, separated_run
from sklearn_blr.loop import Progress, Report
from sklearn_blr.solvers.progress import progress_bar

# The number of updates for max_iter="auto". EM converges only linearly, so when components overlap
# it needs more than scikit-learn's default of 100.
_AUTO_MAX_UPDATES = 500
# The most numbers in one array: all full covariances, or a chain's rows x states. That is 1 GiB of
# float64, and a fit holds several such arrays at once.
MAX_ENTRIES = 2**27
_N_SEEDS = 2**32  # `RandomState` accepts the integers below this as seeds.


class Options(NamedTuple):
    """The validated parameters that both estimators have."""

    n_components: int
    covariance_type: CovarianceType
    is_bayesian: bool
    n_init: int
    reg_covar: float | None  # None is "auto".
    max_updates: int
    tolerance: float
    warm_start: bool
    seed: np.random.RandomState  # With this type, k-means starts as in scikit-learn's mixtures.
    verbose: bool

    def check_n_rows(self, n_rows: int) -> None:
        """Raise an error if there are more components than rows."""
        if self.n_components > n_rows:
            raise ValueError(
                f"n_components={self.n_components} needs at least as many rows, and X has "
                f"n_samples={n_rows}. Lower n_components."
            )

    def check_covariance_size(self, n_features: int) -> None:
        """Raise an error if the components' full covariances would need too much memory."""
        is_full = self.covariance_type.structure.has_correlations
        if is_full and self.n_components * n_features**2 > MAX_ENTRIES:
            raise ValueError(
                f"covariance_type={self.covariance_type.name!r} is limited to {MAX_ENTRIES:,} "
                "components x features^2. Use covariance_type='diag', or fewer features."
            )


def read_options(estimator: Any, auto_tolerance: float) -> Options:
    """Validate the estimator's shared parameters. `auto_tolerance` is the value of tol="auto"."""
    solver = checks.one_of(("em", "vb"), "solver", estimator.solver)
    covariance_type = checks.one_of(COVARIANCE_TYPES, "covariance_type", estimator.covariance_type)
    if solver == "vb" and covariance_type != "full":
        raise ValueError(
            f"solver='vb' learns full covariances; got covariance_type={covariance_type!r}. Use "
            "'full', or solver='em'."
        )
    tolerance = checks.tolerance(estimator.tol)
    seed = _random_state(estimator.random_state)
    return Options(
        n_components=checks.count("n_components", estimator.n_components),
        covariance_type=COVARIANCE_TYPES[covariance_type],
        is_bayesian=solver == "vb",
        n_init=checks.count("n_init", estimator.n_init),
        reg_covar=checks.tolerance(estimator.reg_covar, "reg_covar"),
        max_updates=checks.auto_or_count("max_iter", estimator.max_iter) or _AUTO_MAX_UPDATES,
        tolerance=auto_tolerance if tolerance is None else tolerance,
        warm_start=checks.flag("warm_start", estimator.warm_start),
        seed=seed,
        verbose=checks.verbosity(estimator.verbose),
    )


def _random_state(seed: Any) -> np.random.RandomState:
    """Return scikit-learn's `RandomState` for an integer seed, and derive one from other seeds."""
    if isinstance(seed, np.random.RandomState) or (checks.is_count(seed) and seed < _N_SEEDS):
        return check_random_state(seed)
    is_zero = checks.is_number(seed) and seed == 0
    return check_random_state(0 if is_zero else generator(seed).integers(_N_SEEDS))


@contextmanager
def explain_collapse() -> Iterator[None]:
    """Turn a singular covariance into an error that tells the user what to change."""
    try:
        yield
    except InvalidCandidate as error:
        raise ValueError(
            "A component collapsed onto rows without any variance. Raise reg_covar or leave it at "
            "'auto', or lower n_components."
        ) from error


def best_of_runs(
    estimator: Any,
    run_em: Callable[[Q, Report], tuple[S, Progress, list[float]]],
    starts: Sequence[Callable[[], Q]],
    *,
    verbose: bool,
) -> S:
    """Call `run_em` from each start, and return the final state with the lowest objective.

    Each of the `starts` is a function that draws a first q. If a discrete column separates the
    components, a further run without its bound on the variances may replace the best one. The
    estimator's `loss_curve_`, `n_iter_` and `converged_` are set from the run that is kept.
    """
    with explain_collapse(), progress_bar(verbose, "Fitting", "step", None) as report:
        first_q = starts[0]()
        state, progress, curve = run_em(first_q, report)
        for start in starts[1:]:
            first_q = start()
            run = run_em(first_q, report)
            if run[1].value < progress.value:
                state, progress, curve = run
        if not np.isfinite(progress.value):
            raise InvalidCandidate
        # Under the bounds a rare value can lose its component, so the last start is tried again
        # too. It is the one that favours discrete columns.
        if separated := separated_run(state, (state.q, first_q), lambda q: run_em(q, report)):
            state, progress, curve = separated
    estimator.loss_curve_ = curve
    estimator.n_iter_ = len(curve)
    estimator.converged_ = bool(progress.converged)
    if not progress.converged:
        warn_caller(
            f"The fit did not converge in {len(curve)} steps: the last step changed the objective "
            f"by {progress.change:.2g} per row. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    return state


def read_covariances(
    name: str, value: Any, covariance_type: CovarianceType, n_components: int, n_features: int
) -> Covariances:
    """Validate matrices in scikit-learn's shapes, from the parameter or attribute called `name`."""
    shape = covariance_type.public_shape(n_components, n_features)
    array = checks.numbers(name, value, shape, f" for covariance_type={covariance_type.name!r}")
    covariances = covariance_type.from_public(array, n_components, n_features)
    if not covariances.is_valid():
        raise ValueError(f"{name} must be symmetric and positive-definite.")
    return covariances
