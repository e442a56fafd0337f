"""The Kalman smoother: the marginals of d drifting weights, given a Gaussian site for each step.

Neighbouring segments of steps are joined in pairs (Sarkka and Garcia-Fernandez, 2021), so the work
is linear in the number of steps T, and the depth of the recursion is logarithmic. The information
from later rows is kept as a precision, so a flat initial distribution is exact. The process noise
is kept as a covariance, so it may be zero.

The first segments are single steps. In a long series of few weights, `sweeps` makes longer ones.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.scan import interleaved
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.segments import Marginals, PathMarginals, Segments, log_of_product
from sklearn_blr.latent.kalman.sweeps import Sweeps
from sklearn_blr.latent.rounding import RELATIVE_ROUNDING

# A weight whose precision is below this, in scaled units, has no data. Its row and column of the
# precision matrix are not rescaled, because that would divide by almost zero.
_LEAST_PRECISION = 1e-100
# The variance, in scaled units, of a direction that no row determines. The exact value is infinite.
# This one is large compared with weights of order 1, and keeps later arithmetic accurate.
_UNSEEN_VARIANCE = 100.0
# With more weights than this, the matrix products of BLAS are faster than those of `Sweeps`.
_MAX_SWEPT_WEIGHTS = 16
# One iteration of the sweeps has the overhead of joining about this many segments. The total time
# is least if there are this many segments for each step in one of them.
_SEGMENTS_PER_STEP = 32
_MIN_SEGMENT_LENGTH = 3  # Shorter segments save less than their sweeps cost.


class Drift(NamedTuple):
    """The state equation ``next weights = transition @ weights + noise``, in NumPy arrays."""

    transition: Array  # (d, d)
    variances: Array  # (d,), of the independent entries of the noise
    # The mean and the covariance of the first step's weights. None is a flat distribution.
    start: tuple[Array, Array] | None = None

    def after(self, mean: Array, covariance: Array) -> Drift:
        """Return this drift, starting one step after weights with this mean and covariance."""
        predicted = self.transition @ covariance @ self.transition.T + np.diag(self.variances)
        return self._replace(start=(self.transition @ mean, predicted))

    def summed_squares(self, factors: Array, n_steps: int) -> Array:
        """Return what each process variance of 1 adds to ``factors @ weights**2`` in `n_steps`."""
        transition, squares = self.transition, np.diag(factors)
        total, power = 0 * squares, np.eye(factors.size)
        for digit in f"{n_steps:b}":  # Each binary digit doubles the number of steps.
            total, power = total + power.T @ total @ power, power @ power
            if digit == "1":
                total, power = squares + transition.T @ total @ transition, power @ transition
        return np.diagonal(total)


class Smoothed(NamedTuple):
    """The result of `smooth`."""

    marginals: PathMarginals
    # The log determinant of the path's posterior precision, minus that of its prior precision. It
    # is NaN if the determinant is negative.
    log_determinant: Array
    n_unseen: int  # the number of directions of the first weights that no row determines


def smooth(drift: Drift, X: Array, information: Array, curvature: Array) -> Smoothed:
    """Return the posterior marginals of the weights at each of the steps in X (T, d).

    Step t has the site ``exp(information[t] * f - curvature[t] * f**2 / 2)``, where f is the output
    ``X[t] @ weights``.
    """
    try:
        if (length := _sweep_length(X)) == 1:
            steps = _single_steps(drift, X, information, curvature)
            return Smoothed(*smooth_segments(drift, steps))
        sweeps = Sweeps(drift.transition, drift.variances, X, information, curvature, length)
        segments, within = sweeps.summaries()
        starts, between, n_unseen = smooth_segments(drift, segments)
        return Smoothed(sweeps.marginals(starts), within + between, n_unseen)
    except np.linalg.LinAlgError as error:
        raise InvalidCandidate("The sites do not define a distribution.") from error


def summarize(
    drift: Drift, X: Array, information: Array, curvature: Array, max_count: int
) -> tuple[Segments, Array]:
    """Return at most `max_count` segments and one for the last step, and the length of each."""
    n_steps, length = X.shape[0], _sweep_length(X)
    n_swept = (n_steps - 1) // length if length > 1 else 0
    end = n_swept * length

    def steps(start: int, stop: int) -> tuple[Array, Array, Array]:
        return X[start:stop, :], information[start:stop], curvature[start:stop]

    segments = _single_steps(drift, *steps(end, n_steps - 1))
    if n_swept:
        swept, _ = Sweeps(drift.transition, drift.variances, *steps(0, end), length).summaries()
        segments = _concatenated(swept, segments)
    lengths = np.repeat([length, 1], [n_swept, n_steps - 1 - end])
    while lengths.size > max_count:
        segments, _ = _paired(segments)
        lengths = np.add.reduceat(lengths, np.arange(0, lengths.size, 2))
    last = _single_steps(drift, *steps(n_steps - 1, n_steps))
    return _concatenated(segments, last), np.append(lengths, 1)


def _sweep_length(X: Array) -> int:
    """Return the number of steps in each of the first segments."""
    n_steps, size = X.shape
    length = math.isqrt(n_steps // _SEGMENTS_PER_STEP)
    return 1 if size > _MAX_SWEPT_WEIGHTS or length < _MIN_SEGMENT_LENGTH else length


def _single_steps(drift: Drift, X: Array, information: Array, curvature: Array) -> Segments:
    """Return a segment for each step."""
    n_steps, size = X.shape
    columns = X[:, :, None]

    def for_each_step(matrix: Array) -> Array:
        return namespace(X).broadcast_to(like(matrix, X), (n_steps, *matrix.shape))

    return Segments(
        gain=for_each_step(drift.transition),
        shift=for_each_step(np.zeros((size, 1))),
        covariance=for_each_step(np.diag(drift.variances)),
        information=information[:, None, None] * columns,
        precision=(curvature[:, None, None] * columns) * columns.mT,
    )


def smooth_segments(drift: Drift, segments: Segments) -> tuple[Marginals, Array, int]:
    """Return the marginals at the start of each segment, by recursion on pairs of segments.

    The other two results are as in `Smoothed`.
    """
    if segments.information.shape[0] == 1:
        return _first_marginal(drift, segments)
    pairs, log_determinant = _paired(segments)
    even, pairs_log_determinant, n_unseen = smooth_segments(drift, pairs)
    odd = _late_marginals(*_halves(segments), even)
    marginals = Marginals(*map(interleaved, even, odd))
    return marginals, log_determinant + pairs_log_determinant, n_unseen


def _halves(segments: Segments) -> tuple[Segments, Segments]:
    """Return the early and the late segment of each pair."""
    count = segments.information.shape[0]
    early = Segments(*(part[: count - 1 : 2, ...] for part in segments))
    return early, Segments(*(part[1::2, ...] for part in segments))


def _paired(segments: Segments) -> tuple[Segments, Array]:
    """Return what `_join` does for neighbouring segments. An odd last one stays as it is."""
    pairs, log_determinant = _join(*_halves(segments))
    if segments.information.shape[0] % 2:
        pairs = _concatenated(pairs, Segments(*(part[-1:, ...] for part in segments)))
    return pairs, log_determinant


def _concatenated(first: Segments, second: Segments) -> Segments:
    xp = namespace(first.information)
    return Segments(*(xp.concat(parts) for parts in zip(first, second, strict=True)))


def _update_matrix(covariance: Array, precision: Array) -> Array:
    """Return ``M = I + covariance @ precision``.

    A Gaussian that is multiplied by a site with this precision has the covariance
    ``inverse(M) @ covariance``. This form needs no inverse of either argument.
    """
    return covariance @ precision + identity(covariance.shape[-1], covariance)


def _join(early: Segments, late: Segments) -> tuple[Segments, Array]:
    """Join each early segment to its late one, by integrating out the weights between them.

    The second result is what those integrals add to the log determinant.
    """
    xp = namespace(early.information)
    update = _update_matrix(early.covariance, late.precision)
    shrinkage = xp.linalg.inv(update)
    late_gain = late.gain @ shrinkage
    early_gain = shrinkage @ early.gain
    residual = late.information - late.precision @ early.shift
    pairs = Segments(
        gain=late.gain @ early_gain,
        shift=late_gain @ (early.shift + early.covariance @ late.information) + late.shift,
        covariance=late_gain @ early.covariance @ late.gain.mT + late.covariance,
        information=early_gain.mT @ residual + early.information,
        precision=early_gain.mT @ (late.precision @ early.gain) + early.precision,
    )
    return pairs, log_of_product(*xp.linalg.slogdet(update))


def _late_marginals(early: Segments, late: Segments, even: Marginals) -> Marginals:
    """Return the marginals at the start of each late segment, from those at each pair's start."""
    xp = namespace(late.information)
    count = late.information.shape[0]

    # Backwards: pass the next pair's site through the late segment. The last pair has no next one.
    information, precision = (
        xp.concat([part, xp.zeros_like(part[:1, ...])])[1 : count + 1, ...]
        for part in (even.information, even.precision)
    )
    gain = xp.linalg.solve(_update_matrix(late.covariance, precision), late.gain)
    information = gain.mT @ (information - precision @ late.shift) + late.information
    precision = gain.mT @ (precision @ late.gain) + late.precision

    # Forwards: pass the pair's first marginal through the early segment, given that site.
    shrinkage = xp.linalg.inv(_update_matrix(early.covariance, precision))
    gain = shrinkage @ early.gain
    shift = shrinkage @ (early.shift + early.covariance @ information)
    mean = gain @ even.mean[:count, ...] + shift
    covariance = gain @ even.covariance[:count, ...] @ gain.mT + shrinkage @ early.covariance
    return Marginals(mean, covariance, information, precision)


def _first_marginal(drift: Drift, whole: Segments) -> tuple[Marginals, Array, int]:
    """Return the first step's marginal, from the one segment that covers all steps."""
    information, precision = read_back((whole.information[0, :, 0], whole.precision[0, ...]))
    if not np.isfinite(precision).all():
        raise InvalidCandidate("The precision of the first weights is not finite.")
    if drift.start is None:
        covariance, log_determinant, n_unseen = _flat_start((precision + precision.T) / 2)
        mean = covariance @ information
    else:
        prior_mean, prior_covariance = drift.start
        update = _update_matrix(prior_covariance, precision)
        covariance = np.linalg.solve(update, prior_covariance)
        mean = prior_mean + covariance @ (information - precision @ prior_mean)
        sign, log_magnitude = np.linalg.slogdet(update)
        log_determinant = log_magnitude if sign > 0 else math.nan
        n_unseen = 0
    marginals = Marginals(
        mean=like(mean[None, :, None], whole.information),
        covariance=like(covariance[None], whole.information),
        information=whole.information,
        precision=whole.precision,
    )
    return marginals, like(log_determinant, whole.information), n_unseen


def _flat_start(precision: Array) -> tuple[Array, float, int]:
    """Invert the first weights' precision, which may be singular because their prior is flat.

    Return the covariance, the log pseudo-determinant of ``precision / (2 pi)``, and the number of
    directions that no row determines. Those directions get `_UNSEEN_VARIANCE`.
    """
    # With a unit diagonal, one threshold on the eigenvalues suits weights of any scale.
    diagonal = np.abs(np.diagonal(precision))
    norms = np.sqrt(np.where(diagonal > _LEAST_PRECISION, diagonal, 1.0))
    eigenvalues, eigenvectors = np.linalg.eigh(precision / norms / norms[:, None])
    threshold = RELATIVE_ROUNDING * max(eigenvalues[-1], 1.0)
    if eigenvalues[0] < -math.sqrt(threshold):
        raise InvalidCandidate("The precision is not positive-definite.")
    is_seen = eigenvalues > threshold
    directions = eigenvectors / norms[:, None]
    # Undoing the scaling skews the directions, so project the null space out of the others.
    unseen, triangle = np.linalg.qr(directions[:, ~is_seen])
    seen = directions[:, is_seen] - unseen @ (unseen.T @ directions[:, is_seen])
    covariance = seen / eigenvalues[is_seen] @ seen.T + _UNSEEN_VARIANCE * unseen @ unseen.T
    log_determinant = np.log(eigenvalues[is_seen] / (2 * math.pi)).sum() + 2 * np.log(norms).sum()
    log_determinant += 2 * np.log(np.abs(np.diagonal(triangle))).sum()
    return covariance, float(log_determinant), unseen.shape[1]
