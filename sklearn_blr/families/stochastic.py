"""Approximate posteriors for the minibatch solvers, whose steps use draws of the weights.

A Gaussian's natural parameters are divided by the *effective number of rows*: the number of rows,
times the noise's precision, divided by the temperature. A learning rate then means what it does in
other libraries. As in `families.gaussian`, they are centred on the current mean.

These families do not check their natural parameters, because a check at every step would make a GPU
wait. The solver checks the free energy once an epoch instead.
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
from sklearn_blr.families.covariance import DiagonalMatrix, SymmetricMatrix
from sklearn_blr.rule import Natural


class Draw(NamedTuple):
    """A draw of the weights, at which a step differentiates the loss."""

    weights: Array
    # The chain rule's factor from the gradient in the weights to the rule's target. None means 1.
    chain: Array | None = None
    # The gradient times this is an unbiased estimate of the Hessian's diagonal (Stein's lemma).
    score: Array | None = None


class Stochastic(Family, Protocol):
    """What a minibatch step needs beyond `Family`. `n_rows` is the effective number of rows."""

    @property
    def mean(self) -> Array: ...

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        """Draw one vector of weights."""

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        """Return the weights' variances and the entropy, as they enter the free energy."""

    def since(self, earlier: Self) -> Natural:
        """Return the change in natural parameters since `earlier`, centred on the current mean."""


@dataclass(frozen=True)
class FixedCovariance:
    """A Gaussian that learns only its mean. The covariance is None for the identity."""

    mean: Array
    covariance: SymmetricMatrix | None = None
    last_change: Array | float = 0.0  # the precision times the mean's last shift, for momentum

    def natural(self) -> Natural:
        return Natural((0.0,))

    def with_natural(self, value: Natural) -> Self:
        (last_change,) = value.parts
        return replace(
            self, mean=self.mean + self.preconditioned(last_change), last_change=last_change
        )

    def preconditioned(self, vector: Array) -> Array:
        """Return the covariance times `vector`."""
        return vector if self.covariance is None else self.covariance @ vector

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        return Draw(self.mean)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        return 0.0, 0.0

    def since(self, earlier: Self) -> Natural:
        return Natural((self.last_change,))


@dataclass(frozen=True)
class MeanField:
    """A Gaussian with independent weights. `precision` is divided by the effective rows."""

    mean: Array
    precision: Array

    def natural(self) -> Natural:
        return Natural((0.0, self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        return self.moved(linear / precision, precision)

    def moved(self, shift: Array, precision: Array) -> Self:
        """Return the Gaussian with its mean shifted, and with this precision."""
        return replace(self, mean=self.mean + shift, precision=precision)

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        noise = normal_like(rng, self.mean)
        inverse_std = namespace(noise).sqrt(n_rows * self.precision)
        weights = noise / inverse_std
        weights += self.mean
        inverse_std *= noise  # This is the score. In place, it takes half the time.
        return Draw(weights, score=inverse_std)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        precision = DiagonalMatrix(n_rows * as_float(self.precision))
        # A precision that has diverged must give NaN here, where `factorize` would raise.
        q = Gaussian(self.mean, precision.unchecked_inverse())
        return q.variance, q.entropy()

    def since(self, earlier: Self) -> Natural:
        linear = earlier.precision * (self.mean - earlier.mean)
        return Natural((linear, self.precision - earlier.precision))


@dataclass(frozen=True)
class SpikeAndSlab(MeanField):
    """The posterior of dropout: a mixture of a spike at zero and a Gaussian slab.

    Weight j is zero unless ``unit[j]`` is kept. `mean` and `precision` are those of the slab.
    """

    unit: Array  # for each weight, the index of the unit that it leaves
    keep: Array  # each unit's probability of being kept

    def draw(self, rng: np.random.Generator, n_rows: float) -> Draw:
        """Draw a dropout mask. The weights that it keeps are set to the slab's mean."""
        xp = namespace(self.mean)
        kept = xp.astype(uniform_like(rng, self.keep) < self.keep, self.mean.dtype)
        return Draw(self.mean * xp.take(kept, self.unit), xp.take(kept / self.keep, self.unit))

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        return 0.0, 0.0


@dataclass(frozen=True)
class Bernoulli:
    """Binary weights: each is its `gain` times a random sign, whose mean is ``tanh(logit)``.

    The logits are not divided by the effective number of rows. `draw` multiplies the gradient by
    that number instead.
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
        """Draw smoothed signs, because a true sign has no derivative (Meng et al., 2020)."""
        xp = namespace(self.logit)
        uniform = uniform_like(rng, self.logit)
        noisy = (self.logit + 0.5 * xp.log(uniform / (1 - uniform))) / self.relaxation
        # This is (1 - sign^2) / (1 - mean^2). Without logs it would be 0 / 0 for a large logit.
        ratio = xp.exp(2 * (_log_cosh(self.logit) - _log_cosh(noisy)))
        return Draw(self.gain * xp.tanh(noisy), (n_rows / self.relaxation) * self.gain * ratio)

    def dispersion(self, n_rows: float) -> tuple[Array, float]:
        """Return no variance, and the entropy minus that of the uniform prior on the signs."""
        xp, logit = namespace(self.logit), as_float(self.logit)
        return 0.0, float(xp.sum(_log_cosh(logit) - logit * xp.tanh(logit)))

    def since(self, earlier: Self) -> Natural:
        return Natural((self.logit - earlier.logit,))


def _log_cosh(x: Array) -> Array:
    """Return ``log(cosh(x))`` without overflow."""
    xp = namespace(x)
    size = xp.abs(x)
    return size + xp.log1p(xp.exp(-2 * size)) - math.log(2)
