"""Candidates for minibatch steps: independent weights, of which each step sees one draw.

Their natural parameters are divided by the number of rows (times the noise's precision, over the
temperature), so that a learning rate means what it does in other libraries. They are checked once
an epoch, because a check at every step would make a GPU wait.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.random import normal_like, uniform_like
from sklearn_blr.families import Gaussian
from sklearn_blr.families.base import Family
from sklearn_blr.families.covariance import DiagonalCovariance, DiagonalMatrix
from sklearn_blr.rule import Natural


class Draw(NamedTuple):
    """Weights at which to differentiate the loss."""

    weights: Array
    # The derivative of the weights in q's mean, where that is not 1.
    chain: Array | None = None
    # The gradient times this is an unbiased estimate of the Hessian's diagonal (Stein's lemma).
    score: Array | None = None


class Stochastic(Family, Protocol):
    """What a minibatch step needs beyond `Family`. `n_rows` is the divisor named above."""

    @property
    def mean(self) -> Array: ...

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw: ...

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        """The variances and the entropy that count in the free energy."""

    def since(self, earlier: Self) -> Natural:
        """The change in natural parameters, in this candidate's coordinates."""


@dataclass(frozen=True)
class FixedCovariance:
    """A Gaussian that learns only its mean. The covariance is None for the identity."""

    mean: Array
    covariance: Array | None = None
    pushed: Array | float = 0.0  # the precision times the mean's last move

    def natural(self) -> Natural:
        return Natural((0.0,))

    def with_natural(self, value: Natural) -> Self:
        (pushed,) = value.parts
        return replace(self, mean=self.mean + self.preconditioned(pushed), pushed=pushed)

    def preconditioned(self, vector: Array) -> Array:
        if self.covariance is None:
            return vector
        return self.covariance * vector if self.covariance.ndim == 1 else self.covariance @ vector

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        return Draw(self.mean)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        return 0.0, 0.0

    def since(self, earlier: Self) -> Natural:
        return Natural((self.pushed,))


@dataclass(frozen=True)
class MeanField:
    """A diagonal Gaussian, centred on its mean as the others are."""

    mean: Array
    precision: Array

    def natural(self) -> Natural:
        return Natural((0.0, self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        return self.moved(linear / precision, precision)

    def moved(self, shift: Array, precision: Array) -> Self:
        return replace(self, mean=self.mean + shift, precision=precision)

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        noise = normal_like(rng, self.mean)
        inverse_std = namespace(noise).sqrt(n_rows * self.precision)
        return Draw(self.mean + noise / inverse_std, score=noise * inverse_std)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        precision = DiagonalMatrix(n_rows * as_float(self.precision))
        # A precision that has diverged must give NaN here, so it is not checked by `factorize`.
        stds = namespace(self.mean).sqrt(1 / precision.entries)
        q = Gaussian(self.mean, DiagonalCovariance(stds, precision))
        return q.variance, q.entropy()

    def since(self, earlier: Self) -> Natural:
        moved = earlier.precision * (self.mean - earlier.mean)
        return Natural((moved, self.precision - earlier.precision))


@dataclass(frozen=True)
class SpikeAndSlab(MeanField):
    """Weight j is zero unless ``unit[j]`` is kept. `mean` and `precision` are the slab's."""

    unit: Array
    keep: Array  # each unit's probability

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        """The delta method within the spike and within the slab leaves only the mask random."""
        xp = namespace(self.mean)
        kept = xp.astype(uniform_like(rng, self.keep) < self.keep, self.mean.dtype)
        return Draw(self.mean * xp.take(kept, self.unit), xp.take(kept / self.keep, self.unit))

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        return 0.0, 0.0


@dataclass(frozen=True)
class Bernoulli:
    """Each weight is its `gain` times -1 or +1, whose mean is ``tanh(logit)``.

    The logits are not divided by the rows: their scale is set by the entropy.
    """

    logit: Array
    gain: Array
    relaxation: float

    @property
    def mean(self) -> Array:
        return self.gain * namespace(self.logit).tanh(self.logit)

    def natural(self) -> Natural:
        return Natural((self.logit,))

    def with_natural(self, value: Natural) -> Self:
        return replace(self, logit=value.parts[0])

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        """A relaxed sign has a derivative, where a true one has none (Meng et al., 2020)."""
        xp, uniform = namespace(self.logit), uniform_like(rng, self.logit)
        noisy = (self.logit + 0.5 * xp.log(uniform / (1 - uniform))) / self.relaxation
        # (1 - sign^2) / (1 - mean^2), which is 0 / 0 for a decided weight unless taken in logs.
        ratio = xp.exp(2 * (_log_cosh(self.logit) - _log_cosh(noisy)))
        return Draw(self.gain * xp.tanh(noisy), (n_rows / self.relaxation) * self.gain * ratio)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        """The entropy is measured from that of the prior, under which both signs are as likely."""
        xp, logit = namespace(self.logit), as_float(self.logit)
        return 0.0, float(xp.sum(_log_cosh(logit) - logit * xp.tanh(logit)))

    def since(self, earlier: Self) -> Natural:
        return Natural((self.logit - earlier.logit,))


def _log_cosh(x: Array) -> Array:
    xp = namespace(x)
    size = xp.abs(x)
    return size + xp.log1p(xp.exp(-2 * size)) - math.log(2)
