"""Gaussian approximate posteriors over a flat vector of weights.

Natural parameters are centred on the current mean: q itself is ``(0, precision)``, and a site is
``(-gradient, curvature)``. That avoids subtracting large products of precision and mean.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from sklearn_blr.backend import Array, Device, device_of, is_device_array, namespace, read_back
from sklearn_blr.families.covariance import Covariance, Structure, SymmetricMatrix
from sklearn_blr.rule import Natural

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # of one standard normal


class Marginals(NamedTuple):
    """What a solver's decisions need of a Gaussian on a device, copied to the host."""

    mean: Array
    variance: Array
    precision_diagonal: Array
    log_det: Array  # of the covariance

    def entropy(self) -> float:
        return float(self.log_det) / 2 + _UNIT_ENTROPY * self.mean.shape[0]


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian `Family`, with a `mean` of shape (d,) and a covariance of any structure."""

    mean: Array
    covariance: Covariance

    @classmethod
    def unit(cls, mean: Array, structure: Structure) -> Self:
        """Return the Gaussian with this mean and the identity covariance."""
        return cls(mean, structure.unit(mean))

    def compact(self) -> Self:
        """Return the same Gaussian without cached factors, as a fitted model stores it."""
        return type(self)(self.mean, self.covariance.compact())

    def to(self, device: Device) -> Self:
        if device_of(self.mean) == device:
            return self
        return type(self)(device.move(self.mean), self.covariance.to(device))

    @property
    def on_host(self) -> Gaussian | Marginals:
        """The Gaussian itself or, if it is on a device, its `Marginals`, which take one read."""
        return self._marginals if is_device_array(self.mean) else self

    @cached_property
    def _marginals(self) -> Marginals:
        log_det = self.covariance.unread_log_det()
        return read_back(Marginals(self.mean, self.variance, self.precision_diagonal, log_det))

    @property
    def precision(self) -> SymmetricMatrix:
        return self.covariance.precision

    @property
    def variance(self) -> Array:
        return self.covariance.diagonal()

    @cached_property
    def precision_diagonal(self) -> Array:
        return self.precision.diagonal()

    def natural(self) -> Natural:
        return Natural((namespace(self.mean).zeros_like(self.mean), self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        covariance = precision.factorize()
        return type(self)(self.mean + covariance.solve(linear), covariance)

    def with_shift(self, value: Natural) -> Self:
        """Return the Gaussian for ``(shift of the mean, precision)``.

        This is `with_natural` for a caller that has already solved for the shift.
        """
        shift, precision = value.parts
        return type(self)(self.mean + shift, precision.factorize())

    def entropy(self) -> float:
        return self.covariance.log_det() / 2 + _UNIT_ENTROPY * self.mean.shape[0]

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        """Return the site of a loss whose curvature is diagonal."""
        return Natural((-gradient, self.covariance.structure.embed(curvature)))

    def whiten(self, difference: Natural) -> Array:
        """Express a difference of natural parameters in whitened coordinates."""
        return self.covariance.whiten(difference)

    def displaced(self, step: Array) -> Natural:
        """Return the argument of `with_shift` for a step in whitened coordinates."""
        return self.covariance.displaced(step)


@dataclass(frozen=True)
class MeanOnlyGaussian(Gaussian):
    """A Gaussian that learns only its mean. The rule is then preconditioned gradient descent."""

    def natural(self) -> Natural:
        return Natural((namespace(self.mean).zeros_like(self.mean),))

    def with_natural(self, value: Natural) -> Self:
        return type(self)(self.mean + self.covariance.solve(value.parts[0]), self.covariance)

    def with_shift(self, value: Natural) -> Self:
        return type(self)(self.mean + value.parts[0], self.covariance)

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        return Natural((-gradient,))

    def whiten(self, difference: Natural) -> Array:
        return self.covariance.whiten_gradient(difference.parts[0])

    def displaced(self, step: Array) -> Natural:
        return Natural((self.covariance.unwhiten_shifts(step),))
