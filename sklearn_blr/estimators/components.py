"""What Gaussian mixtures and hidden Markov models share: options, restarts, and covariances."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from sklearn_blr.backend import Array, checks
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.backend.random import generator
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.normals import COVARIANCE_TYPES
from sklearn_blr.latent.shapes import Shapes
from sklearn_blr.latent.spacing import Spacing
from sklearn_blr.loop import Progress, Report
from sklearn_blr.solvers.progress import progress_bar

S = TypeVar("S")

_AUTO_FLOOR = 1e-9  # of a column's squared width. It keeps a component on duplicates finite.
_MAX_UPDATES = 500
MAX_ENTRIES = 2**27  # components x features^2, of full covariances


class Options(NamedTuple):
    n_components: int
    covariance_type: str
    is_bayesian: bool
    n_init: int
    reg_covar: float | None
    max_updates: int
    tolerance: float
    warm_start: bool
    seed: np.random.RandomState  # k-means takes it as scikit-learn's mixtures give it
    verbose: bool

    def floor(self, spacing: Spacing) -> Array:
        """What is added to each column's variances."""
        if self.reg_covar is None:
            return _AUTO_FLOOR * spacing.width**2
        return np.full(spacing.width.size, self.reg_covar)

    def least_variances(self, spacing: Spacing) -> Array | None:
        """Bounds that keep a component from collapsing onto one value of a discrete column.

        A single component needs none. With a component for each distinct row, collapsing is right.
        """
        can_mislead = self.n_components > 1 and not spacing.has_few_rows
        if self.reg_covar is None and can_mislead and spacing.resolution.any():
            return spacing.least_variances
        return None

    def check_size(self, n_rows: int, n_features: int) -> None:
        if (count := self.n_components) > n_rows:
            raise ValueError(
                f"n_components={count} needs at least as many rows, and X has n_samples={n_rows}. "
                "Lower n_components."
            )
        if self.covariance_type in ("full", "tied") and count * n_features**2 > MAX_ENTRIES:
            raise ValueError(
                f"covariance_type={self.covariance_type!r} is limited to {MAX_ENTRIES:,} "
                "components x features^2. Use covariance_type='diag', or fewer features."
            )


def read_options(estimator: Any, tolerance: float) -> Options:
    """`tolerance` is what tol="auto" means."""
    solver = checks.one_of(("em", "vb"), "solver", estimator.solver)
    covariance_type = checks.one_of(COVARIANCE_TYPES, "covariance_type", estimator.covariance_type)
    if solver == "vb" and covariance_type != "full":
        raise ValueError(
            f"solver='vb' learns full covariances; got covariance_type={covariance_type!r}. Use "
            "'full', or solver='em'."
        )
    seed, tol = estimator.random_state, checks.tolerance(estimator.tol)
    if not (isinstance(seed, np.random.RandomState) or (checks.is_count(seed) and seed < 2**32)):
        seed = 0 if checks.is_number(seed) and seed == 0 else generator(seed).integers(2**32)
    return Options(
        n_components=checks.count("n_components", estimator.n_components),
        covariance_type=covariance_type,
        is_bayesian=solver == "vb",
        n_init=checks.count("n_init", estimator.n_init),
        reg_covar=checks.tolerance(estimator.reg_covar, "reg_covar"),
        max_updates=checks.auto_or_count("max_iter", estimator.max_iter) or _MAX_UPDATES,
        tolerance=tolerance if tol is None else tol,
        warm_start=checks.flag("warm_start", estimator.warm_start),
        seed=check_random_state(seed),
        verbose=checks.verbosity(estimator.verbose),
    )


@contextmanager
def collapse_explained() -> Iterator[None]:
    try:
        yield
    except InvalidCandidate as error:
        raise ValueError(
            "A component collapsed onto rows without any spread. Raise reg_covar or leave it at "
            "'auto', or lower n_components."
        ) from error


def best_climb(
    estimator: Any,
    climb: Callable[[Report], tuple[S, Progress, list[float]]],
    options: Options,
    count: int,
) -> S:
    """The best of `count` runs, whose course the estimator publishes."""
    with collapse_explained(), progress_bar(options.verbose, "Fitting", "step", None) as report:
        runs = (climb(report) for _ in range(count))
        state, progress, curve = min(runs, key=lambda run: run[1].value)
        if not np.isfinite(progress.value):
            raise InvalidCandidate
    estimator.loss_curve_, estimator.n_iter_ = curve, len(curve)
    estimator.converged_ = bool(progress.converged)
    if not progress.converged:
        warn_caller(
            f"The fit did not converge in {len(curve)} steps: the last changed the objective by "
            f"{progress.change:.2g} a row. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    return state


def compact(matrices: Array, covariance_type: str) -> Array:
    """From a matrix or a diagonal for each component to scikit-learn's shapes."""
    if covariance_type == "tied":
        return matrices[0].copy()
    return np.array(matrices[:, 0] if covariance_type == "spherical" else matrices)


def read_shapes(means: Array, name: str, matrices: Any, covariance_type: str) -> Shapes:
    """The reverse of `compact`, for the parameter or attribute with this `name`."""
    count, size = means.shape
    whole = (count, size, size) if covariance_type in ("full", "tied") else (count, size)
    shape = {"tied": whole[1:], "spherical": (count,)}.get(covariance_type, whole)
    matrices = checks.numbers(name, matrices, shape, f" for covariance_type={covariance_type!r}")
    matrices = matrices[:, None] if covariance_type == "spherical" else matrices
    shapes = Shapes(means, np.broadcast_to(matrices, whole))
    try:
        if len(whole) == 3 and np.abs(matrices - matrices.mT).max() > 1e-8 * np.abs(matrices).max():
            raise InvalidCandidate
        _ = shapes.factors
    except InvalidCandidate:
        raise ValueError(f"{name} must be symmetric and positive-definite.") from None
    return shapes


def n_gaussian_parameters(count: int, size: int, covariance_type: str) -> int:
    triangle = size * (size + 1) // 2
    each = {"full": triangle, "tied": triangle / count, "diag": size, "spherical": 1}
    return round(count * (size + each[covariance_type]))
